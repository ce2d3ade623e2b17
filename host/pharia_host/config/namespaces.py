"""`[namespaces.NAME]`: a team's skills, tools and HTTP services, and the team's own file."""

import re
from collections import Counter
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    SecretStr,
    field_validator,
    model_validator,
)

from pharia_skill.registry import RegistryError
from pharia_skill.registry.reference import Reference
from pharia_skill.registry.signatures import BadKey, public_key

from .credentials import variables_in, without_secrets
from .section import Duration, Section

# Not TRACE, which would show a skill the operator's headers, nor CONNECT.
Method = Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
NativeTool = Literal["add", "subtract", "saboteur"]
TEST_NAMESPACE = "test-beta"
"""PhariaEngine's namespace of diagnostic skills, which is there without being configured."""


class HttpService(Section):
    """In `url` and the values of `headers`, `${NAME}` is a variable of the host's environment."""

    model_config = ConfigDict(hide_input_in_errors=True)

    url: str = Field(repr=False)
    headers: dict[str, SecretStr] = {}
    methods: list[Method] = ["GET"]
    timeout: Annotated[Duration, Field(gt=0)] = 30
    """For one request, from connecting to the last byte of the response."""

    @field_validator("url")
    @classmethod
    def _is_a_base(cls, url: str) -> str:
        if not variables_in(url):
            check_base_url(url)
        return url

    @field_validator("headers")
    @classmethod
    def _have_names(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        if not all(map(HEADER_NAME.fullmatch, headers)):
            raise ValueError('a header is written as NAME = "VALUE", with no space or ":" in NAME')
        return headers

    @field_validator("methods", mode="before")
    @classmethod
    def _in_any_case(cls, given: Any) -> Any:
        return [str(method).upper() for method in given] if isinstance(given, list) else given


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def check_base_url(url: str) -> None:
    """Raises a `ValueError` that does not quote the URL."""
    if not _is_http_url(url) or re.search(r"\s", url):
        raise ValueError("a service's url looks like https://HOST/PATH")
    if "@" in urlsplit(url).netloc or "?" in url or "#" in url:
        raise ValueError("a service's url has no login, query or fragment; put keys in `headers`")


class McpServer(Section):
    """A URL alone, or a table. Only the operator's own config may give a table.

    In the values of `headers` and `env`, `${NAME}` stands for a variable of the host's environment.
    """

    model_config = ConfigDict(hide_input_in_errors=True)

    url: str | None = Field(default=None, repr=False)
    headers: dict[str, SecretStr] = {}
    command: str | None = None
    args: list[str] = Field(default=[], repr=False)
    env: dict[str, SecretStr] = {}
    cwd: Path | None = None
    timeout: PositiveFloat = 60
    """Seconds for one tool call, connecting included."""

    @property
    def label(self) -> str:
        """What logs and callers may see: a URL's login and query, or arguments, can be secret."""
        return Path(self.command or "").name if self.url is None else without_secrets(self.url)

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if url is not None and not _is_http_url(url):
            raise ValueError("an MCP server's url looks like http://HOST:PORT/PATH")
        return url

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError("an MCP server needs either `url` or `command`, and not both")
        if self.url and (self.args or self.env or self.cwd):
            raise ValueError("`args`, `env` and `cwd` go with `command`, not with `url`")
        if self.command and self.headers:
            raise ValueError("`headers` go with `url`; give a command its secrets in `env`")
        return self


def joke_model(aliases: Container[str]) -> str:
    """The one model that the skills of `TEST_NAMESPACE` use."""
    theirs = "llama-3.1-8b-instruct"
    return theirs if theirs in aliases else "default"


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


NamespaceName = Annotated[
    str,
    _matching(
        r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*",
        "a namespace's name has up to 64 lower-case letters, digits and inner hyphens",
    ),
]
SkillName = Annotated[
    str, _matching(r"\w[\w.-]{0,127}", "a skill's name has letters, digits, '_', '-' and '.'")
]
Tag = Annotated[
    str,
    _matching(
        r"(?a)\w[\w.-]{0,127}",
        "a tag has letters, digits, '_', '-' and '.' (to pin a digest, use the key `digest`)",
    ),
]
Digest = Annotated[
    str, _matching(r"sha256:[0-9a-f]{64}", "write `sha256:` and 64 lower-case hex digits")
]


def _public_key(given: str) -> str:
    """A file is read here, so that a reload notices another key under the same name."""
    is_text = "-----" in given
    try:
        pem = given.encode() if is_text else Path(given).read_bytes()
        public_key(pem)
    except OSError as error:
        raise ValueError(f"cannot read {given}: {error.strerror}") from None
    except BadKey as error:
        raise ValueError(str(error) if is_text else f"{given} is of no use: {error}") from None
    return pem.decode(errors="replace")


class SkillEntry(Section):
    """An item of `skills`: a component in the namespace's registry, or a code-free chat skill."""

    name: SkillName
    type: Literal["programmable", "chat"] = "programmable"
    tag: Tag = "latest"
    digest: Digest | None = None
    """Wins over `tag`."""
    model: str | None = None
    system_prompt: str | None = None
    version: str | int | None = None
    """A label for the team's own use."""

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        chat_keys = (self.model, self.system_prompt)
        if self.type == "chat" and None in chat_keys:
            raise ValueError("a chat skill needs `model` and `system-prompt`")
        if self.type != "chat" and chat_keys != (None, None):
            raise ValueError('`model` and `system-prompt` need `type = "chat"`')
        return self


def _distinct(skills: list[SkillEntry]) -> list[SkillEntry]:
    for name, count in Counter(skill.name for skill in skills).items():
        if count > 1:
            raise ValueError(f"'{name}' is listed {count} times")
    return skills


Skills = Annotated[list[SkillEntry], AfterValidator(_distinct)]


class NamespaceFile(Section):
    """What a team writes in the file at `config-url`. It can add no command or HTTP service."""

    skills: Skills
    mcp_servers: list[str] = []
    native_tools: list[NativeTool] = []

    @model_validator(mode="before")
    @classmethod
    def _no_services(cls, given: object) -> object:
        if isinstance(given, dict) and "http" in given:
            raise ValueError("`http` services are the operator's to name, in config.toml")
        return given

    @field_validator("mcp_servers", mode="before")
    @classmethod
    def _addresses_alone(cls, given: object) -> object:
        if isinstance(given, list) and not all(isinstance(item, str) for item in given):
            raise ValueError("list URLs alone; commands and headers are the operator's to set")
        return given


class NamespaceSettings(Section):
    """Skills come from `directory`, or are listed in `skills` or in the file at `config-url`."""

    directory: Path | None = None
    skills: Skills | None = None
    config_url: str | None = None
    config_access_token: SecretStr | None = None

    path: Path | None = None
    """A folder of `NAME.wasm` files that stands in for a registry."""
    registry: str | None = None
    base_repository: str = ""
    registry_user: str | None = None
    registry_password: SecretStr | None = None
    registry_plain_http: bool = False
    trusted_keys: list[Annotated[str, AfterValidator(_public_key)]] | None = Field(
        default=None, min_length=1
    )
    """Public keys in PEM, or their files. One of them must have signed a component."""

    mcp_servers: list[McpServer] = []
    allowed_mcp_servers: list[str] = []
    """The addresses that the file at `config-url` may name."""
    native_tools: list[NativeTool] = []
    http: dict[str, HttpService] = {}
    models: list[str] | None = None
    document_namespaces: list[str] | None = None

    def has_source_of(self, other: "NamespaceSettings") -> bool:
        """Whether the two differ at most in their list of skills, their tools and their grants."""
        keys = {"skills", "native_tools", "http", "models", "document_namespaces"}
        # A team's file is checked against the servers.
        keys |= set() if self.config_url else {"mcp_servers"}
        return self.model_copy(update={key: getattr(other, key) for key in keys}) == other

    @property
    def names_skills(self) -> bool:
        return bool(self._given("directory", "skills", "config_url"))

    @field_validator("config_url")
    @classmethod
    def _readable(cls, url: str | None) -> str | None:
        if url is not None and urlsplit(url).scheme not in ("http", "https", "file"):
            raise ValueError("write a URL that starts with https://, http:// or file://")
        return url

    @field_validator("allowed_mcp_servers")
    @classmethod
    def _addresses(cls, urls: list[str]) -> list[str]:
        try:
            for url in urls:
                McpServer(url=url)
        except ValueError:
            raise ValueError("list URLs such as http://HOST:PORT/PATH") from None
        return urls

    @model_validator(mode="after")
    def _names_a_repository(self) -> Self:
        try:
            if self.registry is not None:
                Reference.join(self.registry, self.base_repository, "skill")
        except RegistryError as error:
            raise ValueError(str(error)) from None
        return self

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = self._given("directory", "skills", "config_url")
        registries = self._given("path", "registry")
        for rivals in (forms, registries):
            if len(rivals) > 1:
                raise ValueError(f"{' and '.join(rivals)} exclude each other; keep one")
        if registries and self.skills is None and self.config_url is None:
            raise ValueError(f"{registries[0]} needs `skills` or `config-url` to name the skills")
        if not registries and any(skill.type != "chat" for skill in self.skills or []):
            raise ValueError("`skills` needs `registry` or `path` to find the components")
        if self.trusted_keys and self.registry is None:
            raise ValueError("`trusted-keys` needs `registry`, which is where signatures are kept")
        if len(self._given("registry_user", "registry_password")) == 1:
            raise ValueError("give both `registry-user` and `registry-password`, or neither")
        return self

    def _given(self, *names: str) -> list[str]:
        return [f"`{name.replace('_', '-')}`" for name in names if getattr(self, name) is not None]
