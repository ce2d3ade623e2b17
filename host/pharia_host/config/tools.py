"""The entries of `mcp-servers` and `native-tools`."""

from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, PositiveFloat, SecretStr, field_validator, model_validator

from .section import Section

NativeTool = Literal["add", "subtract", "saboteur"]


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
        if self.url is None:
            return Path(self.command or "").name
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if url is not None:
            try:
                parts = urlsplit(url)
                valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            except ValueError:
                valid = False
            if not valid:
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
