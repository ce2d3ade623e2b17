"""The process that `pharia-host run` starts when it has several server processes.

It answers no request. It hands each connection to a server, replaces one that dies, and owns what
the host has only once: the engine, the queues, the workers, the tools and the metrics' port.
"""

import asyncio
import logging
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import click
from prometheus_client.core import Metric

from pharia_skill.children import Guard

from ..admission import SharedCapacity, new_shared_memory
from ..api.metrics import serve_metrics
from ..app import Core
from ..caller import Caller
from ..config.namespaces import McpServer
from ..config.settings import Settings
from ..engine.client import describe_exit
from ..engine.health import Vitals
from ..errors import ShuttingDown, Unavailable
from ..tasks import FaultLog, Tasks, in_background
from ..telemetry import Metrics, add_up, counters
from .connections import raise_descriptor_limit
from .link import ProcessLink
from .server import exit_after_drain, reload_when_asked, url_of

log = logging.getLogger(__name__)

_SERVER = f"{__package__}.supervised"
# Seconds without an answer. They are counted by polls, so that a suspended host kills nothing.
_STOPPED_AFTER, _HUNG_AFTER = 2, 60
_SCRAPE_SECONDS = 3
_LONGEST_PAUSE = 30.0


@dataclass(eq=False)
class _Child:
    process: subprocess.Popen[bytes]
    link: ProcessLink
    handover: socket.socket
    answers: bool = False
    ready: bool = False
    late: bool = False
    """Whether it has kept the supervisor waiting for a second or more."""
    failure: Exception | None = None
    metrics: list[Metric] = field(default_factory=list)
    """As of the last scrape."""
    tools: dict[str, tuple[Sequence[McpServer], Sequence[str]]] = field(default_factory=dict)


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        processes: int,
        listener: socket.socket,
        read_again: Callable[[], Settings],
    ) -> None:
        self._settings, self._processes = settings, processes
        self._listener, self._read_again = listener, read_again
        self._descriptor = new_shared_memory(processes + 1)
        self._capacity = SharedCapacity(settings.limits, self._descriptor, 0)
        self._core = Core.of(settings, self._capacity)
        self._children: list[_Child] = []
        """The one whose turn it is to get a connection comes first."""
        self._ready, self._stopping = asyncio.Event(), asyncio.Event()
        self._failure: Exception | None = None
        self._metrics, self._restarts = Metrics(), 0
        self._counted: list[Metric] = []
        """What the processes that have ended had counted."""

    async def run(self) -> None:
        """Serves until it is told to stop, and raises why the host could not start."""
        loop, hung_up, tasks = asyncio.get_running_loop(), asyncio.Event(), Tasks()
        loop.add_signal_handler(signal.SIGHUP, hung_up.set)
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop, number)
        raise_descriptor_limit()
        self._core.export(self._metrics)
        self._metrics.watch(
            "pharia_server_restarts_total", "Server processes replaced.", lambda: self._restarts
        )

        def scrape() -> list[Metric]:
            return asyncio.run_coroutine_threadsafe(self._collect(), loop).result()

        with serve_metrics(lambda: self._settings, scrape):
            click.echo(f"Starting on {(url := url_of(self._listener))}")
            keepers = [tasks.spawn(self._keep(row + 1)) for row in range(self._processes)]
            accepting = tasks.spawn(self._accept())
            tasks.spawn(self._announce(url))
            tasks.spawn(reload_when_asked(self._settings, self._read_again, self._apply, hung_up))
            await self._stopping.wait()
            exit_after_drain(self._settings)
            accepting.cancel()
            await asyncio.wait([accepting])
            self._listener.close()
            await asyncio.wait(keepers)
            await tasks.close()
            await self._core.close()
        if self._failure:
            raise self._failure

    def _stop(self, number: int = signal.SIGTERM) -> None:
        self._stopping.set()
        for child in self._children:
            child.process.send_signal(number)

    async def _announce(self, url: str) -> None:
        await self._ready.wait()
        while True:
            for child in [child for child in self._children if child.ready]:
                with suppress(ShuttingDown):
                    click.echo(await child.link.call("banner", url))
                    return
            await asyncio.sleep(0.1)

    async def _accept(self) -> None:
        """Hands out connections in turns, or one process would accept a client's whole pool."""
        loop, faults = asyncio.get_running_loop(), FaultLog(log)
        self._listener.setblocking(False)
        while True:
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except OSError as error:
                faults.report(f"Cannot accept a connection: {error.strerror}.")
                await asyncio.sleep(0.1)
                continue
            with connection:
                while not self._hand_over(connection):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)

    def _hand_over(self, connection: socket.socket) -> bool:
        answering = [child for child in self._children if child.answers]
        for child in sorted(answering, key=lambda child: (child.late, not child.ready)):
            with suppress(OSError):
                socket.send_fds(child.handover, [b"."], [connection.fileno()])
                self._children.remove(child)
                self._children.append(child)
                return True
        return False

    async def _keep(self, row: int) -> None:
        pause = 0.0
        while not self._stopping.is_set():
            began = time.monotonic()
            try:
                cause, failure = await self._run_child(row)
            except OSError as error:
                cause, failure = f"could not be started ({error})", None
            if self._stopping.is_set():
                return
            if not self._ready.is_set():
                self._failure = failure or Unavailable(f"Server process {row} {cause}.")
                self._stop()
                return
            log.error("Server process %d %s. Starting a new one.", row, cause)
            self._restarts += 1
            # Back off only while it keeps dying young.
            young = time.monotonic() - began < _LONGEST_PAUSE
            pause = min(2 * pause + 0.1, _LONGEST_PAUSE) if young else 0.0
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)

    async def _run_child(self, row: int) -> tuple[str, Exception | None]:
        """Returns how it ended, and why it could not start if it said so."""
        with ExitStack() as stack:
            with ExitStack() as theirs:
                ours, passed = [], [self._descriptor]
                for _ in range(3):
                    near, far = socket.socketpair()
                    ours.append(stack.enter_context(near))
                    passed.append(theirs.enter_context(far).fileno())
                to_child, to_engine, handover = ours
                handover.setblocking(False)
                process = _spawn(row, passed)
            stack.enter_context(closing(Guard(process.pid)))
            link = await ProcessLink.open(to_child)
            child, tasks = _Child(process, link, handover), Tasks()
            self._children.append(child)
            if self._stopping.is_set():
                process.terminate()
            tasks.spawn(link.serve(self._handlers(child)))
            tasks.spawn(self._core.engine.relay(to_engine))
            tasks.spawn(self._await_start(child))
            watching = tasks.spawn(self._kill_if_hung(child))
            try:
                status = await in_background(process.wait)
            finally:
                process.kill()
                self._children.remove(child)
                self._counted = add_up([self._counted, counters(child.metrics)])
                self._capacity.clear(row)
                await tasks.close()
        if child.failure:
            return f"could not start ({child.failure})", child.failure
        return describe_exit(status) if watching.cancelled() else watching.result(), None

    async def _await_start(self, child: _Child) -> None:
        try:
            await child.link.call("ping")
            child.answers = True
            await child.link.call("started")
        except ShuttingDown:
            return
        except Exception as error:
            child.failure = error
            child.process.terminate()
            return
        child.ready = True
        for namespace, tools in list(child.tools.items()):
            await self._core.tools.configure(namespace, *tools)
        if sum(each.ready for each in self._children) == self._processes:
            self._ready.set()

    async def _kill_if_hung(self, child: _Child) -> str:
        while True:
            await asyncio.sleep(1)
            ping, silent = asyncio.ensure_future(_ask(child, "ping")), 0
            while not (await asyncio.wait([ping], timeout=1))[0]:
                child.late, silent = True, silent + 1
                if silent >= _STOPPED_AFTER and Vitals.of(child.process.pid).stopped:
                    child.process.kill()
                    return "was stopped by a signal, and was killed"
                if silent >= _HUNG_AFTER and child.answers:
                    child.process.kill()
                    return f"did not answer for {_HUNG_AFTER} s, and was killed"
            child.late = False

    def _handlers(self, child: _Child) -> dict[str, Callable[..., Any]]:
        """What a server process may ask."""
        return {
            "settings": self._current_settings,
            "fault": self._fault,
            "take": self._take,
            "work": self._core.workers.perform,
            "tools": partial(self._configure_tools, child),
            "list_tools": self._core.tools.list_tools,
            "invoke": self._core.tools.invoke,
            "cached": partial(self._ask_all, "cached"),
            "evict": partial(self._ask_all, "evict"),
        }

    async def _current_settings(self) -> Settings:
        return self._settings.model_copy(update={"processes": self._processes})

    async def _fault(self) -> str | None:
        return self._core.engine.fault if self._ready.is_set() else "starting"

    @asynccontextmanager
    async def _take(
        self, name: str, waiting: str | None, caller: Caller, amount: int
    ) -> AsyncIterator[None]:
        queue = self._capacity.queue(name, waiting)
        await queue.take(caller, amount)
        try:
            yield
        finally:
            queue.give_back(caller, amount)

    async def _configure_tools(
        self, child: _Child, namespace: str, servers: Sequence[McpServer], native: Sequence[str]
    ) -> list[str]:
        child.tools[namespace] = servers, native
        # One that is starting has yet to read the teams' files, and would take their tools away.
        if child.ready or not any(each.ready for each in self._children):
            await self._core.tools.configure(namespace, servers, native)
        return list(dict.fromkeys(server.label for server in servers if server.url))

    async def _apply(self, settings: Settings) -> None:
        self._settings = settings
        # Also to those that are starting, which may have been given the old ones.
        await asyncio.gather(*(_ask(child, "apply_settings", settings) for child in self._children))

    async def _ask_all(self, name: str, *arguments: object) -> list[Any]:
        asked = [_ask(child, name, *arguments) for child in self._children if child.answers]
        return [answer for answer in await asyncio.gather(*asked) if answer is not None]

    async def _collect(self) -> list[Metric]:
        async def refresh(child: _Child) -> None:
            with suppress(TimeoutError):
                fresh = await asyncio.wait_for(_ask(child, "metrics"), _SCRAPE_SECONDS)
                child.metrics = fresh or child.metrics

        await asyncio.gather(*(refresh(child) for child in self._children if child.answers))
        own = self._metrics.registry.collect()
        return add_up([own, self._counted, *(child.metrics for child in self._children)])


def _spawn(row: int, descriptors: list[int]) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C reaches it only once, through the supervisor."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", _SERVER, *map(str, [row, *descriptors])],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
    )


async def _ask(child: _Child, name: str, *arguments: object) -> Any:
    """`None` if it ends before it has answered."""
    with suppress(ShuttingDown):
        return await child.link.call(name, *arguments)
    return None
