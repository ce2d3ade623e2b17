"""`[namespaces.NAME]`: a team's skills and tools."""

from pathlib import Path

from .section import Section
from .tools import McpServer


class NamespaceSettings(Section):
    directory: Path | None = None
    mcp_servers: list[McpServer] = []
    native_tools: list[str] = []
