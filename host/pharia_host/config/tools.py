"""An entry of `mcp-servers`."""

from typing import Any

from pydantic import model_validator

from .section import Section


class McpServer(Section):
    """A URL alone, or a table. Only the operator's own config may give a table."""

    url: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given
