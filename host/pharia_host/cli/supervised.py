"""One server process. It has its own skills and threads, and asks the supervisor for the rest."""

import asyncio
import os
import signal
import socket
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import uvloop
from prometheus_client.core import Metric

from pharia_skill.csi.inference.tool import InvokeRequest, Tool, ToolResult

from ..admission import FairQueue, SharedCapacity
from ..api.state import Host
from ..app import Core, create_app
from ..caller import Caller, Party
from ..config.limits import Limits
from ..config.namespaces import McpServer
from ..config.settings import Settings
from ..engine.client import RelayedEngine
from ..errors import Overloaded, ShuttingDown
from ..tasks import Tasks
from ..telemetry import configure_logging
from ..tools.toolbox import Toolbox
from ..workers.pool import Job, Workers
from .banner import banner
from .link import ProcessLink
from .server import Server, apply_settings, prepare_process


class _RelayedQueue(FairQueue):
    """Stands in for the supervisor's queue, where the callers of all processes wait."""

    def __init__(self, queue: FairQueue, link: ProcessLink, names: tuple[str, str | None]) -> None:
        super().__init__(queue.taken, queue._waiting, queue._busy)
        self._link, self._names = link, names
        self._releases: defaultdict[tuple[Party, int], list[Callable[[], None]]] = defaultdict(list)

    def check(self, party: Party) -> None:
        if self._waiting and self._full and not self.taken.admits(party):
            pairs = zip(self._waiting.most(), self._waiting.held(party), strict=True)
            if all(most - own <= 1 for most, own in pairs):
                raise Overloaded(self._busy)

    def try_take(self, caller: Caller, amount: int = 1) -> bool:
        return False

    async def take(self, caller: Caller, amount: int = 1) -> None:
        release = await self._link.hold("take", *self._names, caller, amount)
        self._releases[caller.party, amount].append(release)

    def give_back(self, caller: Caller, amount: int = 1) -> None:
        key = caller.party, amount
        self._releases[key].pop()()
        if not self._releases[key]:
            del self._releases[key]


class _RelayedCapacity(SharedCapacity):
    def __init__(self, limits: Limits, descriptor: int, row: int, link: ProcessLink) -> None:
        super().__init__(limits, descriptor, row)
        self._link = link

    def _new_queue(self, name: str, waiting: str | None) -> FairQueue:
        return _RelayedQueue(super()._new_queue(name, waiting), self._link, (name, waiting))


class RelayedWorkers(Workers):
    def __init__(self, limits: Limits, link: ProcessLink) -> None:
        super().__init__(limits)
        self._link = link
        self._jobs: set[asyncio.Task[Any]] = set()

    async def perform(self, job: Job) -> Any:
        self._check_open()
        self._jobs.add(task := asyncio.create_task(self._relay(job)))
        task.add_done_callback(self._jobs.discard)
        try:
            return await task
        except asyncio.CancelledError:
            self._check_open()
            raise

    async def close(self) -> None:
        await super().close()
        for task in self._jobs:
            task.cancel()

    async def _relay(self, job: Job) -> Any:
        if job.brief:
            return await self._link.call("work", job)
        # The supervisor gets a copy of its files, so it waits here, where they are shared.
        await self._long.take(job.caller)
        try:
            return await self._link.call("work", job)
        finally:
            self._long.give_back(job.caller)


class _RelayedToolbox(Toolbox):
    def __init__(self, link: ProcessLink) -> None:
        super().__init__()
        self._link = link
        self._urls: dict[str, list[str]] = {}

    async def configure(
        self, namespace: str, mcp_servers: Sequence[McpServer], native_tools: Sequence[str]
    ) -> None:
        self._urls[namespace] = await self._link.call("tools", namespace, mcp_servers, native_tools)

    async def list_tools(self, namespace: str) -> list[Tool]:
        tools: list[Tool] = await self._link.call("list_tools", namespace)
        return tools

    async def invoke(self, namespace: str, request: InvokeRequest) -> ToolResult:
        result: ToolResult = await self._link.call("invoke", namespace, request)
        return result

    def server_urls(self, namespace: str) -> list[str]:
        return self._urls.get(namespace, [])


class _Supervised(Server):
    """It does not listen, but is handed its connections."""

    def __init__(
        self, settings: Settings, core: Core, handover: socket.socket, host: asyncio.Future[Host]
    ) -> None:
        super().__init__(create_app(settings, core), settings, settings.processes or 1)
        self._handover, self._host, self._adopting = handover, host, Tasks()

    async def main_loop(self) -> None:
        loop = asyncio.get_running_loop()
        self._handover.setblocking(False)
        loop.add_reader(self._handover, self._adopt)
        self._host.set_result(self.app.state.host)
        try:
            await super().main_loop()
        finally:
            loop.remove_reader(self._handover)
            self._handover.close()

    def _adopt(self) -> None:
        with suppress(OSError):
            while (received := socket.recv_fds(self._handover, 1, 1))[0]:
                for descriptor in received[1]:
                    os.set_inheritable(descriptor, False)
                    self._adopting.spawn(self._connect(socket.socket(fileno=descriptor)))

    async def _connect(self, connection: socket.socket) -> None:
        def protocol() -> asyncio.Protocol:
            create: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
            return create(self.config, self.server_state, self.lifespan.state)

        try:
            await asyncio.get_running_loop().connect_accepted_socket(protocol, connection)
        except OSError:
            connection.close()


def _handlers(host: asyncio.Future[Host]) -> dict[str, Callable[..., Awaitable[object]]]:
    """What the supervisor may ask. Each gets the host, once that exists."""

    async def ping(host: Host) -> None:
        pass

    async def started(host: Host) -> None:
        await asyncio.wait([host.started])
        if host.started.cancelled():
            raise ShuttingDown()
        host.started.result()

    async def metrics(host: Host) -> list[Metric]:
        return await asyncio.to_thread(list, host.services.metrics.registry.collect())

    async def cached(host: Host) -> list[str]:
        return host.catalog.cached()

    async def evict(host: Host, namespace: str, name: str, keep: str | None) -> bool:
        return await host.catalog.evict(namespace, name, keep)

    def given_host(handler: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
        async def handle(*arguments: object) -> object:
            return await handler(await asyncio.shield(host), *arguments)

        return handle

    handlers: list[Callable[..., Awaitable[object]]]
    handlers = [ping, started, metrics, cached, evict, banner, apply_settings]
    return {handler.__name__: given_host(handler) for handler in handlers}


async def _serve(row: int, memory: int, to_supervisor: int, to_engine: int, handover: int) -> None:
    link = await ProcessLink.open(socket.socket(fileno=to_supervisor))
    host: asyncio.Future[Host] = asyncio.Future()
    serving = asyncio.create_task(link.serve(_handlers(host)))
    # Without the supervisor nothing can be answered.
    serving.add_done_callback(lambda task: task.cancelled() or os._exit(1))
    settings = await link.call("settings")
    configure_logging(settings.log_level, settings.log_format, server=row)
    core = Core(
        _RelayedCapacity(settings.limits, memory, row, link),
        RelayedEngine(settings.engine, socket.socket(fileno=to_engine)),
        RelayedWorkers(settings.limits, link),
        _RelayedToolbox(link),
        link.call,
    )
    await _Supervised(settings, core, socket.socket(fileno=handover), host).run_on([])


if __name__ == "__main__":
    # It is for the supervisor to read the settings again.
    signal.signal(signal.SIGHUP, lambda *_: None)
    prepare_process()
    uvloop.run(_serve(*map(int, sys.argv[1:])))
