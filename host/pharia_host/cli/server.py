"""Run the app on uvicorn until it is told to stop, or cannot start."""

import asyncio
import gc
import logging
import math
import os
import signal
import socket
import threading
from collections.abc import Callable

import click
import uvicorn
import uvloop
from fastapi import FastAPI

from ..api.state import Host
from ..app import create_app
from ..config.settings import Settings
from .banner import banner
from .connections import http_protocol, raise_descriptor_limit
from .reloading import reload_when_asked

log = logging.getLogger(__name__)

# After the drain: for the calls that it ends to answer, and for the parts to close.
_ANSWER_SECONDS, _EXIT_SECONDS = 1, 4
_ACCEPTS_PER_ROUND = 64
# A full collection stalls the loop in proportion to the open requests, and a burst of them would
# set off several. So it is put off, and made once it is due and few are open.
_GC_THRESHOLDS, _GC_DUE, _FEW_REQUESTS = (5_000, 10, 200), 5, 100


def serve(settings: Settings, read_again: Callable[[], Settings]) -> None:
    gc.freeze()  # Or each full collection would stall all streams to walk through every import.
    gc.set_threshold(*_GC_THRESHOLDS)
    app = create_app(settings)
    with _listen(settings) as listener:
        # After draining, uvicorn raises the signal again. Caught here, it makes a clean exit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        uvloop.run(_Server(app, settings, listener, read_again).run_and_report())


def _listen(settings: Settings) -> socket.socket:
    address = settings.bind.strip("[]")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, settings.port), family=family, backlog=2048)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise click.ClickException(
            f"Cannot listen on {settings.bind}:{settings.port}: {cause}. "
            "Choose another address with --port or --bind."
        ) from None


async def _end_after_drain(host: Host) -> None:
    """What still runs then fails with 503, where uvicorn's own cancelling would give a 500."""
    await asyncio.sleep(host.settings.drain_timeout)
    host.runner.stop()
    await host.services.workers.close()
    await host.services.inference.close()


def _exit() -> None:
    """Python waits for its threads, and cannot stop one that is stuck in a library."""
    log.warning("Exiting without waiting for the work that is still under way.")
    os._exit(0)


class _Server(uvicorn.Server):
    def __init__(
        self,
        app: FastAPI,
        settings: Settings,
        listener: socket.socket,
        read_again: Callable[[], Settings],
    ) -> None:
        config = uvicorn.Config(
            app,
            http=http_protocol(settings.limits, raise_descriptor_limit()),
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            # Longer than the idle timeouts of clients and proxies, so that they close first.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=math.ceil(settings.drain_timeout) + _ANSWER_SECONDS,
        )
        super().__init__(config)
        self._app, self._listener, self._read_again = app, listener, read_again
        self._failure: Exception | None = None

    async def run_and_report(self) -> None:
        # libuv accepts one connection for each socket in a round of the loop. With a single socket,
        # a probe would wait until the whole burst before it had been served.
        copies = [self._listener.dup() for _ in range(_ACCEPTS_PER_ROUND - 1)]
        await self.serve([self._listener, *copies])
        if self._failure:
            raise self._failure

    async def main_loop(self) -> None:
        host, hung_up = self._app.state.host, asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
        reloading = asyncio.create_task(reload_when_asked(host, self._read_again, hung_up))
        announcement = asyncio.create_task(self._announce(host))
        try:
            await super().main_loop()
        finally:
            announcement.cancel()
            reloading.cancel()

    async def on_tick(self, counter: int) -> bool:
        if gc.get_count()[2] >= _GC_DUE and len(self.server_state.tasks) <= _FEW_REQUESTS:
            gc.collect()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = threading.Timer(self._app.state.settings.drain_timeout + _EXIT_SECONDS, _exit)
        deadline.daemon = True
        deadline.start()
        ending = asyncio.create_task(_end_after_drain(self._app.state.host))
        try:
            await super().shutdown(sockets)
        finally:
            ending.cancel()

    async def _announce(self, host: Host) -> None:
        address, port = self._listener.getsockname()[:2]
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        click.echo(f"Starting on {url}")
        try:
            await host.started
        except Exception as error:
            self._failure, self.should_exit = error, True
        else:
            click.echo(await banner(host, url))
