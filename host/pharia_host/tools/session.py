"""One connection to an MCP server, over Streamable HTTP or a child's standard streams."""

import asyncio
import contextvars
import json
import os
import shutil
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import Client, types
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import SecretStr

from pharia_skill.csi.inference.tool import InvokeRequest, Tool, ToolError, ToolOutput, ToolResult
from pharia_skill.http_clients import async_client, explain

from ..config.credentials import Redactor, expand
from ..config.namespaces import McpServer
from ..telemetry import quieten_clients
from . import ServerFailed, SessionExpired

_SUBSCRIBE_SECONDS, _RESUBSCRIBE_SECONDS = 1, 5
_WATCHDOG = Path(__file__).with_name("watchdog.py")
_LARGEST_EVENT = 50 << 20
_Streams = tuple[Any, Any]


class McpSession:
    """Calls share it. After a failure it is `retired`, and closes when the last of them ends."""

    def __init__(self, server: McpServer, on_tools_changed: Callable[[], None]) -> None:
        self.retired = False
        self._server = server
        named = {name: v.get_secret_value() for name, v in (server.headers | server.env).items()}
        self._redact = Redactor.of(server.url or "", named, server.args).text
        self._on_tools_changed = on_tools_changed
        self._users = 0
        self._client: Client | None = None
        self._failure = "the connection was closed"
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope()
        self._done = asyncio.Event()
        # The client must be entered and left by one task, which belongs to no request.
        self.task = asyncio.create_task(self._hold(), context=contextvars.Context())

    async def list_tools(self) -> list[Tool]:
        tools: list[Tool] = []
        cursor = None
        async with self._use() as client:
            while True:
                page = await client.list_tools(cursor=cursor)
                for tool in page.tools:
                    # A parameter's default may be the server's own key.
                    schema = json.loads(self._redact(json.dumps(tool.input_schema)))
                    tools.append(Tool(tool.name, self._redact(tool.description or ""), schema))
                if not (cursor := page.next_cursor):
                    return tools

    async def call(self, request: InvokeRequest) -> ToolResult:
        async with self._use() as client:
            try:
                result = await client.call_tool(request.name, request.arguments)
            except (ConnectionClosedError, SessionNotFoundError):
                raise
            except MCPError as error:
                # Some servers report a session that they have forgotten as an ordinary error.
                if self._server.url and error.code != types.INVALID_PARAMS:
                    self.retire()
                return ToolError(self._redact(error.message))
        texts = [_text(block) for block in result.content]
        if not texts and result.structured_content is not None:
            texts = [json.dumps(result.structured_content, ensure_ascii=False)]
        texts = list(map(self._redact, texts))
        if result.is_error:
            return ToolError("\n\n".join(texts) or f"The tool '{request.name}' failed.")
        return ToolOutput(texts)

    def retire(self) -> None:
        self.retired = True
        if not self._users:
            self.close()

    def close(self) -> None:
        self.retired = True
        self._done.set()
        if self._client is None:
            self._scope.cancel()

    @asynccontextmanager
    async def _use(self) -> AsyncIterator[Client]:
        self._users += 1
        try:
            async with asyncio.timeout(self._server.timeout):
                await self._settled.wait()
                if self._client is None:
                    raise ServerFailed(self._failure)
                yield self._client
        except Exception as error:
            self.retired = True
            kind = SessionExpired if isinstance(error, SessionNotFoundError) else ServerFailed
            raise kind(self._cause(error)) from None
        finally:
            self._users -= 1
            if self.retired:
                self.retire()

    async def _hold(self) -> None:
        server = self._server
        if server.url:
            transport = _over_http(server, server.url)
        else:
            transport = _over_stdio(server, server.command or "", on_exit=self.retire)
        client = Client(
            transport, message_handler=self._notice, cache=None, validate_tool_results=False
        )
        try:
            with self._scope:
                async with client, anyio.create_task_group() as tasks:
                    if _announces_on_request(client):
                        tasks.start_soon(self._listen, client, subscribed := anyio.Event())
                        with anyio.move_on_after(_SUBSCRIBE_SECONDS):
                            await subscribed.wait()
                    self._client = client
                    self._settled.set()
                    await self._done.wait()
                    tasks.cancel_scope.cancel()
                    # A server that hangs must not hold up the farewell.
                    self._scope.deadline = anyio.current_time() + 1
        except Exception as error:
            self._failure = self._cause(error)
        finally:
            self.retired = True
            self._client = None
            self._settled.set()

    async def _listen(self, client: Client, subscribed: anyio.Event) -> None:
        while True:
            # Calls report what is wrong with a server, and a list also ages by itself.
            with suppress(Exception):
                async with client.listen(tools_list_changed=True) as changes:
                    if self._settled.is_set():
                        self._on_tools_changed()  # What was announced before is not repeated.
                    subscribed.set()
                    async for _ in changes:
                        self._on_tools_changed()
            subscribed.set()
            await anyio.sleep(_RESUBSCRIBE_SECONDS)

    async def _notice(self, message: Any) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_tools_changed()

    def _cause(self, error: BaseException) -> str:
        """What went wrong. Libraries' own messages can quote a URL or a header."""
        match error:
            case BaseExceptionGroup():
                return self._cause(error.exceptions[0])
            case ServerFailed() | _Unreachable():
                return str(error)
            case TimeoutError() | httpx2.TimeoutException():
                return f"it did not answer within {self._server.timeout:g} s (its `timeout`)"
            case httpx2.ConnectError() | httpx2.ProxyError():
                return f"it cannot be reached: {explain(error)}"
            case ConnectionClosedError(__cause__=BaseException() as cause):
                return self._cause(cause)
            case ConnectionClosedError() | httpx2.TransportError():
                return "the connection was lost" if self._server.url else "its process ended"
            case MCPError():
                return f"it answered '{self._redact(error.message)}'"
        return f"the exchange failed with {type(error).__name__}"


def _announces_on_request(client: Client) -> bool:
    """Since protocol 2026-07-28, a server announces changes only to those who subscribe."""
    tools = client.server_capabilities.tools
    return client.protocol_version in MODERN_PROTOCOL_VERSIONS and bool(
        tools and tools.list_changed
    )


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return str(block.uri)
    return f"[{block.type} left out: only text is passed on]"


quieten_clients()


class _Unreachable(httpx2.RequestError):
    """A cause in our own words, so it holds no secret. The MCP client passes this kind on."""


@asynccontextmanager
async def _over_http(server: McpServer, url: str) -> AsyncIterator[_Streams]:
    headers = {name: value.strip() for name, value in _expanded(server.headers).items()}
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()):
            raise _Unreachable(f"its header {name} holds a character that HTTP does not allow")
    home = _place(httpx2.URL(url))

    async def check(response: httpx2.Response) -> None:
        if response.status_code in (401, 403):
            raise _Unreachable(f"it answered HTTP {response.status_code}; check its `headers`")
        # The operator allowed this address and gave these headers for it, and for no other.
        if response.has_redirect_location:
            target = response.url.join(response.headers["location"])
            if _place(target) != home:
                raise _Unreachable("it redirects to another address, which is not followed")

    async with (
        async_client(
            headers=headers,
            timeout=httpx2.Timeout(server.timeout, read=None),
            event_hooks={"response": [check]},
        ) as http,
        streamable_http_client(
            url,
            http_client=http,
            max_sse_event_size=_LARGEST_EVENT,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


@asynccontextmanager
async def _over_stdio(
    server: McpServer, command: str, on_exit: Callable[[], None]
) -> AsyncIterator[_Streams]:
    env = _expanded(server.env)
    if server.cwd and not server.cwd.is_dir():
        raise _Unreachable("its `cwd` is not a folder")
    wanted = str((server.cwd or Path()).absolute() / command) if "/" in command else command
    program = shutil.which(wanted, path=env.get("PATH"))
    if program is None:
        raise _Unreachable(
            "its `command` is not a program on this machine (arguments go in `args`)"
        )
    parameters = StdioServerParameters(
        command=sys.executable,
        args=["-I", "-S", str(_WATCHDOG), str(os.getpid()), program, *server.args],
        env=env,
        cwd=server.cwd,
    )
    sender, receiver = anyio.create_memory_object_stream[Any]()

    async def relay(output: Any) -> None:
        # The client would notice an exit only by failing the next call.
        with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in output:
                await sender.send(message)
        on_exit()

    with sender, receiver:
        async with (
            stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr) as (output, writer),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(relay, output)
            yield receiver, writer
            tasks.cancel_scope.cancel()


def _place(url: httpx2.URL) -> tuple[object, ...]:
    """An address, apart from the closing slash that many servers redirect to."""
    return url.scheme, url.host, url.port, url.path.rstrip("/")


def _expanded(values: Mapping[str, SecretStr]) -> dict[str, str]:
    try:
        return {name: expand(value.get_secret_value()) for name, value in values.items()}
    except KeyError as error:
        name = error.args[0]
        raise _Unreachable(f"it needs the environment variable {name}, which is not set") from None
