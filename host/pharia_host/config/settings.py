"""All settings as one value, with the tables `[access]`, `[engine]` and `[indexes]`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args
from urllib.parse import urlsplit

from pydantic import (
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from pharia_skill import disk
from pharia_skill.loopback import is_loopback

from .limits import Limits, Size
from .models import ModelSettings, RemoteServer
from .namespaces import NamespaceName, NamespaceSettings
from .section import Address, Duration, Section

MIN_SECRET_LENGTH = 16

Use = Literal["skills", "tools", "models", "documents"]
USES: frozenset[Use] = frozenset(get_args(Use))
DEFAULT_INDEX = "default"
Scoped = TypeVar("Scoped", bound="Token | Role")


class Token(Section):
    """`[access.tokens.NAME]`. An admin may use every namespace; others only the listed ones."""

    secret: SecretStr
    admin: bool = False
    namespaces: list[str] = []
    allow: list[Use] = ["documents", "models", "skills"]
    """What the token itself may ask for. It does not limit the skills that it calls.

    `tools` must be asked for, since it goes round a skill's checks and approvals.
    """

    @field_validator("secret")
    @classmethod
    def _hard_to_guess(cls, secret: SecretStr) -> SecretStr:
        text = secret.get_secret_value()
        if len(text) < MIN_SECRET_LENGTH or not all("!" <= character <= "~" for character in text):
            raise ValueError(
                f"must be {MIN_SECRET_LENGTH} or more ASCII characters without spaces; "
                "make one with: openssl rand -hex 24"
            )
        return secret

    @model_validator(mode="after")
    def _has_one_scope(self) -> Self:
        return _with_one_scope(self)


class Role(Section):
    """`[access.oidc.roles.NAME]`: what a user gets whose token has all of `claims`."""

    claims: Annotated[dict[str, str | bool], Field(min_length=1)]
    """A claim matches if it has the value, or is a list that holds it."""
    admin: bool = False
    namespaces: list[str] = []

    @field_validator("claims", mode="before")
    @classmethod
    def _dotted(cls, given: Any) -> Any:
        """TOML reads `realm.roles = "a"` as a table in a table."""
        if not isinstance(given, dict):
            return given
        flat: dict[str, Any] = {}
        for name, value in given.items():
            inner = cls._dotted(value) if value and isinstance(value, dict) else None
            flat |= {f"{name}.{k}": v for k, v in inner.items()} if inner else {name: value}
        return flat

    @model_validator(mode="after")
    def _has_one_scope(self) -> Self:
        return _with_one_scope(self)


def _with_one_scope(rights: Scoped) -> Scoped:
    if rights.admin == bool(rights.namespaces):
        raise ValueError("needs either `admin = true` or a list of `namespaces`")
    return rights


class OidcSettings(Section):
    """`[access.oidc]`: the OpenID Connect provider whose users may call the host."""

    issuer: str
    audience: Annotated[str, Field(min_length=1)]
    id_claim: str = "sub"
    groups_claim: str = "groups"
    allow: list[Use] = ["skills"]
    roles: dict[str, Role] = {}

    @field_validator("issuer")
    @classmethod
    def _cannot_be_impersonated(cls, issuer: str) -> str:
        if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", issuer):
            raise ValueError("write the provider's URL as its tokens have it in `iss`")
        if "/.well-known/" in issuer:
            raise ValueError("leave out /.well-known/ and what follows it")
        if issuer.startswith("http:") and not is_loopback(urlsplit(issuer).hostname or ""):
            raise ValueError("needs https://, since the keys that it serves decide who gets in")
        return issuer


class AccessSettings(Section):
    """`[access]`: who may call the host."""

    tokens: dict[str, Token] = {}
    oidc: OidcSettings | None = None
    no_auth: bool = False
    cors_origins: list[str] = []
    allowed_hosts: list[str] = []
    """Names under which a proxy in front of a host on loopback is reached."""

    @property
    def knows_callers(self) -> bool:
        return bool(self.tokens or self.oidc)

    @model_validator(mode="after")
    def _callers_are_distinct(self) -> Self:
        if self.oidc and any("://" in name for name in self.tokens):
            raise ValueError("a token's name cannot hold ://, as only the names of users do")
        if len({token.secret for token in self.tokens.values()}) < len(self.tokens):
            raise ValueError("two tokens have the same secret")
        return self


CPU_BATCH_SIZE, GPU_BATCH_SIZE = 64, 256
"""The defaults of `engine.batch-size`."""


class EngineSettings(Section):
    """`[engine]`: where and how local models run. What is left unset is chosen for the device."""

    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    threads: PositiveInt | None = None
    cache_size: Annotated[ByteSize, Field(gt=0)] | None = None
    adapter_memory: Annotated[ByteSize, Field(gt=0)] = ByteSize(1 << 30)
    batch_size: PositiveInt | None = None
    step_tokens: PositiveInt | None = None
    guess_tokens: NonNegativeInt = 32
    mask_time: Annotated[Duration, Field(gt=0)] = 2
    gpu_layers: NonNegativeInt | None = None
    cuda_graphs: bool = True
    kernels: bool = True
    stall_timeout: Annotated[Duration, Field(gt=0)] = 60
    step_timeout: Annotated[Duration, Field(gt=0)] = 300

    @field_validator("device")
    @classmethod
    def _known(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError(f"'{device}' is not a device; use auto, cpu, cuda or cuda:N")
        return device


class IndexSettings(Section):
    """`[indexes.NAME]`: how documents are cut and embedded."""

    model: str = "embedding"
    max_tokens: PositiveInt | None = None
    """The size of a chunk. Unset, it is 256 or as much as the model reads, whichever is less."""
    overlap: NonNegativeInt = 0
    hnsw_from: NonNegativeInt = 20_000
    """In PostgreSQL, the number of chunks from which a search is approximate. 0 is never."""

    @model_validator(mode="after")
    def _overlap_fits(self) -> Self:
        if self.max_tokens is not None and self.overlap >= self.max_tokens:
            raise ValueError("`overlap` must be less than `max-tokens`")
        return self


class SkillCacheSettings(Section):
    """`[skill-cache]`: how much of the skills is kept at hand, counted in component bytes."""

    memory: Size = ByteSize(1 << 30)
    disk: Size = ByteSize(4 << 30)


class Settings(Section):
    bind: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8081
    processes: Annotated[int, Field(ge=1, le=64)] | None = None
    data_dir: Path = Field(default_factory=disk.data_dir)
    cache_dir: Path = Field(default_factory=disk.cache_dir)
    drafts: bool | None = None
    drain_timeout: Duration = 30
    namespace_update_interval: Annotated[Duration, Field(gt=0)] = 10

    log_level: Literal["debug", "info", "warning", "error", "critical"] = "info"
    log_format: Literal["auto", "text", "json"] = "auto"
    audit_log: Path | None = None
    metrics_address: Address | None = "127.0.0.1:9000"
    otel_endpoint: str | None = None
    otel_sampling_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    otel_gen_ai_content_capture: bool = False

    access: AccessSettings = Field(default_factory=AccessSettings)
    limits: Limits = Field(default_factory=Limits)
    skill_cache: SkillCacheSettings = Field(default_factory=SkillCacheSettings)
    engine: EngineSettings = Field(default_factory=EngineSettings)
    models: dict[str, ModelSettings] = {}
    openai_inference: RemoteServer | None = None
    indexes: dict[str, IndexSettings] = {}
    index_url: str | None = Field(default=None, repr=False)
    store_url: str | None = Field(default=None, repr=False)
    namespaces: dict[NamespaceName, NamespaceSettings] = {}

    _file: Path | None = None

    @property
    def file(self) -> Path | None:
        """The settings file that was read, if one was."""
        return self._file

    @property
    def loopback(self) -> bool:
        """Whether only this machine can reach the host."""
        return is_loopback(self.bind)

    @property
    def serves_drafts(self) -> bool:
        return self.loopback if self.drafts is None else self.drafts

    @field_validator("log_level", mode="before")
    @classmethod
    def _any_spelling(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        # PhariaEngine takes filters such as `info,hyper=off`, whose plain item is the level.
        level = next((item for item in given.split(",") if "=" not in item), "info").strip().lower()
        return {"trace": "debug", "warn": "warning", "off": "critical"}.get(level, level)

    @field_validator(
        "audit_log", "metrics_address", "otel_endpoint", "index_url", "store_url", mode="before"
    )
    @classmethod
    def _empty_means_off(cls, given: Any) -> Any:
        return given or None
