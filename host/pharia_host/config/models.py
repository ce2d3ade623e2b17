"""`[models.ALIAS]`: what each model name stands for."""

from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, model_validator

from .section import Duration, Section

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DOCUMENT_WINDOWS = {DEFAULT_MODEL: 2_000}
"""For the models that are known to read a long text badly, although their context would hold it."""


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a URL such as http://localhost:8000/v1")
    if parts.username or parts.password:
        raise ValueError("must not hold a password, as it appears in errors: set `token`")
    return url.rstrip("/")


def _header_value(token: SecretStr) -> SecretStr:
    text = token.get_secret_value().strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("may hold only printable ASCII characters")
    return SecretStr(text)


_BaseUrl = Annotated[str, AfterValidator(_base_url)]
_Name = Annotated[str, Field(min_length=1)]


class _Connection(Section):
    token: Annotated[SecretStr, AfterValidator(_header_value)] | None = None
    timeout: Annotated[Duration, Field(gt=0)] = 120
    """The seconds for which the server may stay silent."""
    retries: Annotated[int, Field(ge=0, le=10)] = 3


def embedding_alias(name: str) -> str:
    """Where a model is asked to embed, `default` means the default embedding model."""
    return "embedding" if name == "default" else name


class RemoteServer(_Connection):
    """`[openai-inference]`: the OpenAI-compatible server that gets every name without an alias."""

    url: _BaseUrl


class ModelSettings(_Connection):
    """`source` is a hub id, a folder or a GGUF file; with `url`, its name on that server."""

    source: _Name
    revision: _Name | None = None
    format: str | None = None
    url: _BaseUrl | None = None
    tokenizer: _Name | None = None
    """The hub id or folder whose tokenizer stands for a remote model's, or for a GGUF file's."""
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    document_window: Annotated[int, Field(ge=0)] | None = None
    """`extract_document` reads a text of more characters in parts. With 0, the context decides."""

    @property
    def server(self) -> RemoteServer | None:
        if self.url is None:
            return None
        return RemoteServer(
            url=self.url, token=self.token, timeout=self.timeout, retries=self.retries
        )

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, given: Any) -> Any:
        return {"source": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _local_or_remote(self) -> Self:
        if self.source.startswith(("http://", "https://")):
            raise ValueError(
                "`source` is a hub id such as Qwen/Qwen3-4B, or a path. For a remote model, "
                "put the server's address in `url` and its name for the model in `source`"
            )
        foreign = ("revision", "format") if self.url else ("token",)
        if stray := [name for name in foreign if getattr(self, name) is not None]:
            kind = "local" if self.url else "remote"
            raise ValueError(f"`{stray[0]}` applies only to a {kind} model")
        return self
