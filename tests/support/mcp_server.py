"""A real MCP server: `python mcp_server.py` on stdio, or with `--port` on Streamable HTTP."""

import argparse
import os
import signal
import socket
import time
from collections import Counter

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

server = MCPServer("test tools", log_level="ERROR")
arrivals = Counter()


@server.tool()
def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"It is 21 degrees and sunny in {city}."


@server.tool()
def echo(texts: list[str]) -> list[str]:
    """Return each text as an item of its own."""
    return texts


@server.tool()
def refuse(reason: str) -> str:
    """Fail with this reason."""
    raise ToolError(reason)


@server.tool()
def picture() -> Image:
    """Return an image."""
    return Image(data=b"not really a PNG", format="png")


@server.tool()
async def nap(seconds: float) -> str:
    """Answer after a while."""
    await anyio.sleep(seconds)
    return "rested"


@server.tool()
async def meet(party: int) -> str:
    """Answer once so many calls have arrived."""
    arrivals[party] += 1
    while arrivals[party] < party:  # noqa: ASYNC110
        await anyio.sleep(0.01)
    return "met"


@server.tool()
def crash() -> str:
    """End the server in the middle of the call."""
    os._exit(1)


@server.tool()
def pid() -> str:
    """The server's process id."""
    return str(os.getpid())


@server.tool()
def getenv(name: str, missing: str = os.environ.get("FALLBACK_KEY", "unset")) -> str:
    """A variable of the server's environment."""
    return os.environ.get(name, missing)


@server.tool()
def learn(name: str) -> str:
    """Gain a tool of this name."""
    server.add_tool(lambda: "learnt", name=name)
    return "done"


@server.tool()
async def announce(name: str, context: Context) -> str:
    """Gain a tool of this name, and tell those who have subscribed."""
    learn(name)
    await context.notify_tools_changed()
    return "done"


def serve_http(options):
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        answer = inner
        if scope["type"] == "http":
            headers = dict(scope["headers"])
            if (
                options.token
                and headers.get(b"authorization") != f"Bearer {options.token}".encode()
            ):
                answer = Response(status_code=401)
            elif scope["path"] == "/moved":
                answer = Response(status_code=307, headers={"Location": "/mcp"})
            elif options.sessions and headers.get(b"mcp-method") == b"server/discover":
                answer = Response(status_code=400)
        await answer(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", options.port))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, help="0 picks a free one, which is printed")
    parser.add_argument("--token", help="require this bearer token")
    parser.add_argument("--sessions", action="store_true", help="speak the protocol of 2025")
    parser.add_argument("--stubborn", action="store_true", help="ignore SIGTERM and input's end")
    options = parser.parse_args()
    if options.stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    server.run() if options.port is None else serve_http(options)
    if options.stubborn:
        time.sleep(300)
