"""The tools of every namespace: those that are built in, and those of its MCP servers."""

import asyncio
import importlib
import logging
import operator
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from pharia_skill.csi.inference.tool import InvokeRequest, Tool, ToolError, ToolOutput, ToolResult

from ..calls.call import Call
from ..calls.operation import HostOperation, needs_no_grant
from ..config.namespaces import McpServer
from ..errors import InvalidRequest
from ..tasks import FaultLog, Tasks
from . import ServerFailed, SessionExpired

_INT32 = range(-(2**31), 2**31)
log = logging.getLogger(__name__)
LIST_LIFETIME = 60.0
# How long callers wait for a listing: for the server's first, and for a later one.
FIRST_LIST_SECONDS = 15.0
LIST_SECONDS = 2.0
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Native:
    tool: Tool
    run: Callable[[Mapping[str, Any]], ToolResult]


def _arithmetic(name: str, description: str, operation: Callable[[int, int], int]) -> _Native:
    def run(arguments: Mapping[str, Any]) -> ToolResult:
        for key in "ab":
            if key not in arguments:
                return ToolError(f"The argument '{key}' is missing: {name} takes a and b.")
            if type(arguments[key]) is not int or arguments[key] not in _INT32:
                return ToolError(f"The argument '{key}' of {name} must be a 32-bit integer.")
        return ToolOutput([str(operation(arguments["a"], arguments["b"]))])

    properties = {key: {"type": "integer"} for key in "ab"}
    schema = {"type": "object", "properties": properties, "required": ["a", "b"]}
    return _Native(Tool(name, description, schema), run)


_NATIVE_TOOLS: Mapping[str, _Native] = MappingProxyType(
    {
        "add": _arithmetic("add", "Add the integers a and b.", operator.add),
        "subtract": _arithmetic("subtract", "Subtract the integer b from a.", operator.sub),
        "saboteur": _Native(
            Tool("saboteur", "Fail, every time.", {"type": "object", "properties": {}}),
            lambda _: ToolError("Out of cheese."),
        ),
    }
)


if TYPE_CHECKING:
    from .session import McpSession


class _RemoteTools:
    """An MCP server's tools across its restarts. `tools` is the last list that it gave.

    It is kept while the server is down, so that a tool loop meets a tool error, which a model can
    deal with, and not a missing tool.
    """

    def __init__(self, server: McpServer) -> None:
        self.server = server
        self.tools: dict[str, Tool] = {}
        self.failure: str | None = "it is still starting"
        self._sessions: list[McpSession] = []
        self._closed = False
        self._fresh_until = 0.0
        self._faults = FaultLog(log, logging.WARNING)
        self._tasks = Tasks()
        self._listing = self._first = self._start_listing(FIRST_LIST_SECONDS)

    async def started(self) -> None:
        """Wait for the first listing, but not for long."""
        if not self._first.done():
            await self._wait()

    def refresh_if_stale(self) -> None:
        if time.monotonic() >= self._fresh_until and self._listing.done() and not self._closed:
            self._listing = self._start_listing(LIST_SECONDS)

    async def refresh(self) -> None:
        """Bring a stale list up to date, unless the server is too slow to wait for."""
        self.refresh_if_stale()
        await self._wait()

    def mark_stale(self) -> None:
        self._fresh_until = 0.0

    async def call(self, request: InvokeRequest) -> ToolResult:
        try:
            return await self._ask(lambda session: session.call(request))
        except ServerFailed as error:
            self._report(error)
            return ToolError(
                f"The tool '{request.name}' failed on the MCP server {self.server.label}: {error}."
            )

    async def close(self, *, drain: bool = False) -> None:
        """With `drain`, the calls that are running may finish."""
        self._closed = True
        self._listing.cancel()
        for session in self._sessions:
            session.retire() if drain else session.close()
        await asyncio.wait([self._listing, *(session.task for session in self._sessions)])

    def _start_listing(self, seconds: float) -> asyncio.Task[None]:
        self._wait_until = time.monotonic() + seconds
        return self._tasks.spawn(self._list())

    async def _wait(self) -> None:
        if not self._listing.done() and (left := self._wait_until - time.monotonic()) > 0:
            await asyncio.wait([self._listing], timeout=left)

    async def _list(self) -> None:
        # The MCP package takes a second to import: only hosts that use it pay, and off the loop.
        await asyncio.to_thread(importlib.import_module, f"{__package__}.session")
        # Before asking, so that a change which is announced meanwhile still counts.
        self._fresh_until = time.monotonic() + LIST_LIFETIME
        try:
            tools = await self._ask(lambda session: session.list_tools())
        except ServerFailed as error:
            self._report(error)
        else:
            self.tools = {tool.name: tool for tool in tools}
            self.failure = None
            self._faults.clear()

    async def _ask(self, question: Callable[["McpSession"], Awaitable[Result]]) -> Result:
        try:
            return await question(self._session())
        except SessionExpired:
            return await question(self._session())

    def _session(self) -> "McpSession":
        from .session import McpSession

        if self._closed:
            raise ServerFailed("it is no longer in use")
        if not self._sessions or self._sessions[-1].retired:
            self._sessions = [session for session in self._sessions if not session.task.done()]
            self._sessions.append(McpSession(self.server, self.mark_stale))
        return self._sessions[-1]

    def _report(self, error: ServerFailed) -> None:
        self._faults.report(f"The MCP server {self.server.label} failed: {error}.")
        self.failure = str(error)
        self.mark_stale()


@dataclass(frozen=True)
class _NamespaceTools:
    """One namespace's tools. Of those with one name, a native one wins, then the first server's."""

    native: Mapping[str, _Native] = field(default_factory=dict)
    remotes: Sequence[_RemoteTools] = ()

    def known(self) -> list[Tool]:
        tools: dict[str, Tool] = {}
        for remote in reversed(self.remotes):
            tools |= remote.tools
        tools |= {name: native.tool for name, native in self.native.items()}
        return [tools[name] for name in sorted(tools)]

    async def refresh(self) -> None:
        await asyncio.gather(*(remote.refresh() for remote in self.remotes))

    async def provider(self, name: str) -> _RemoteTools | None:
        for remote in self.remotes:
            await remote.started()
            remote.refresh_if_stale()
            if name in remote.tools:
                return remote
        # A server may have come back, or gained the tool, since it was last asked.
        for remote in self.remotes:
            remote.mark_stale()
        await self.refresh()
        return next((remote for remote in self.remotes if name in remote.tools), None)


class Toolbox:
    """Namespaces share no connection. One that was never configured has no tools."""

    def __init__(self) -> None:
        self._namespaces: dict[str, _NamespaceTools] = {}
        self._draining: dict[asyncio.Task[None], _RemoteTools] = {}

    async def configure(
        self, namespace: str, mcp_servers: Sequence[McpServer], native_tools: Sequence[str]
    ) -> None:
        """Set a namespace's tools. Servers connect in the background; unchanged ones stay."""
        if unknown := [name for name in native_tools if name not in _NATIVE_TOOLS]:
            raise InvalidRequest(
                f"The namespace '{namespace}' names the native tool '{unknown[0]}', which does "
                f"not exist (there are: {', '.join(_NATIVE_TOOLS)})."
            )
        old = self._tools(namespace).remotes
        remotes: list[_RemoteTools] = []
        for server in mcp_servers:
            if all(remote.server != server for remote in remotes):
                kept = next((remote for remote in old if remote.server == server), None)
                remotes.append(kept or _RemoteTools(server))
        native = {name: _NATIVE_TOOLS[name] for name in native_tools}
        self._namespaces[namespace] = _NamespaceTools(native, remotes)
        for remote in old:
            if remote not in remotes:
                task = asyncio.create_task(remote.close(drain=True))
                self._draining[task] = remote
                task.add_done_callback(self._draining.pop)

    async def list_tools(self, namespace: str) -> list[Tool]:
        """Sorted by name."""
        tools = self._tools(namespace)
        await tools.refresh()
        return tools.known()

    async def invoke(self, namespace: str, request: InvokeRequest) -> ToolResult:
        """Run a tool. Every failure is returned as a `ToolError`."""
        tools = self._tools(namespace)
        if native := tools.native.get(request.name):
            return native.run(request.arguments)
        if remote := await tools.provider(request.name):
            return await remote.call(request)
        names = ", ".join(tool.name for tool in tools.known()) or "none"
        message = f"The namespace '{namespace}' has no tool '{request.name}' (it has: {names})."
        for remote in tools.remotes:
            if remote.failure:
                message += f" The MCP server {remote.server.label} gave no list: {remote.failure}."
        return ToolError(message)

    def server_urls(self, namespace: str) -> list[str]:
        """The addresses of the HTTP servers, without logins or queries."""
        servers = (remote.server for remote in self._tools(namespace).remotes)
        return [server.label for server in servers if server.url]

    async def close(self) -> None:
        remotes = [remote for tools in self._namespaces.values() for remote in tools.remotes]
        self._namespaces = {}
        await asyncio.gather(*(remote.close() for remote in [*remotes, *self._draining.values()]))

    def _tools(self, namespace: str) -> _NamespaceTools:
        return self._namespaces.get(namespace) or _NamespaceTools()


async def _invoke_tool(tools: Toolbox, call: Call, request: InvokeRequest) -> ToolResult:
    def tell(kind: str, **more: str) -> None:
        if call.observer:
            call.observer("tool", {"type": kind, "name": request.name, **more})

    tell("begin")
    result = await tools.invoke(call.namespace, request)
    if isinstance(result, ToolError):
        # It is written for the model, and may quote what the caller is not to see.
        tell("error", message=result.message if call.admin else "The tool failed.")
    else:
        tell("end")
    return result


OPERATIONS: list[HostOperation[Toolbox]] = [
    HostOperation(
        "invoke_tool",
        _invoke_tool,
        "tools",
        needs_no_grant,
        acts=lambda _: True,
        audited=lambda request: {"tool": request.name},
        audited_result=lambda result: (
            {"outcome": "failed"} if isinstance(result, ToolError) else {}
        ),
    ),
    HostOperation(
        "list_tools",
        lambda tools, call, _: tools.list_tools(call.namespace),
        "tools",
        needs_no_grant,
    ),
]
