"""MCP clients and native tools."""


class ServerFailed(Exception):
    """The message completes "The server failed: ..." and holds no secret."""


class SessionExpired(ServerFailed):
    """The server has forgotten the session. It did not run the request, so a retry is safe."""
