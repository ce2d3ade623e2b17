"""Runs the app on uvicorn until it is told to stop or cannot start, and reloads it on SIGHUP."""

import asyncio
import gc
import logging
import math
import os
import signal
import socket
import threading
from collections.abc import Awaitable, Callable
from functools import partial

import click
import uvicorn
import uvloop
from fastapi import FastAPI

from ..api.state import Host
from ..app import check_settings, create_app
from ..calls.audit import AuditLog
from ..config.layers import ConfigError
from ..config.settings import Settings
from ..errors import HostError
from .banner import banner
from .connections import http_protocol, raise_descriptor_limit

log = logging.getLogger(__name__)

# After the drain: for the calls that it ends to answer, and for the parts to close.
_ANSWER_SECONDS, _EXIT_SECONDS = 1, 4
_ACCEPTS_PER_ROUND = 64
# A full collection stalls the loop in proportion to the open requests, and a burst of them would
# set off several. So it is put off, and made once it is due and few are open.
_GC_THRESHOLDS, _GC_DUE, _FEW_REQUESTS = (5_000, 10, 200), 5, 100


def serve(settings: Settings, read_again: Callable[[], Settings]) -> None:
    """As the host's only server process."""
    prepare_process()
    app = create_app(settings)
    with listen(settings) as listener:
        uvloop.run(_OnlyServer(app, settings, listener, read_again).run_and_report())


def prepare_process() -> None:
    gc.freeze()  # Or each full collection would stall all streams to walk through every import.
    gc.set_threshold(*_GC_THRESHOLDS)


def listen(settings: Settings) -> socket.socket:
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


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


async def _end_after_drain(host: Host) -> None:
    """What still runs then fails with 503, where uvicorn's own cancelling would give a 500."""
    host.jobs.executor.drain()
    await asyncio.sleep(host.settings.drain_timeout)
    host.runner.stop()
    await host.services.workers.close()
    await host.services.inference.close()


def exit_after_drain(settings: Settings) -> None:
    """Python waits for its threads, and cannot stop one that is stuck in a library."""

    def exit_now() -> None:
        log.warning("Exiting without waiting for the work that is still under way.")
        os._exit(0)

    deadline = threading.Timer(settings.drain_timeout + _EXIT_SECONDS, exit_now)
    deadline.daemon = True
    deadline.start()


class Server(uvicorn.Server):
    """One of the host's `processes`."""

    def __init__(self, app: FastAPI, settings: Settings, processes: int = 1) -> None:
        config = uvicorn.Config(
            app,
            http=http_protocol(settings.limits, raise_descriptor_limit(), processes),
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
        self.app = app

    async def run_on(self, listeners: list[socket.socket]) -> None:
        # After draining, uvicorn raises the signal again. Caught here, it makes a clean exit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        await self.serve(listeners)

    async def on_tick(self, counter: int) -> bool:
        if gc.get_count()[2] >= _GC_DUE and len(self.server_state.tasks) <= _FEW_REQUESTS:
            gc.collect()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        exit_after_drain(self.app.state.host.settings)
        ending = asyncio.create_task(_end_after_drain(self.app.state.host))
        try:
            await super().shutdown(sockets)
        finally:
            ending.cancel()


class _OnlyServer(Server):
    def __init__(
        self,
        app: FastAPI,
        settings: Settings,
        listener: socket.socket,
        read_again: Callable[[], Settings],
    ) -> None:
        super().__init__(app, settings)
        self._listener, self._read_again = listener, read_again
        self._failure: Exception | None = None

    async def run_and_report(self) -> None:
        # libuv accepts one connection for each socket in a round of the loop. With a single socket,
        # a probe would wait until the whole burst before it had been served.
        copies = [self._listener.dup() for _ in range(_ACCEPTS_PER_ROUND - 1)]
        await self.run_on([self._listener, *copies])
        if self._failure:
            raise self._failure

    async def main_loop(self) -> None:
        host, hung_up = self.app.state.host, asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
        reloading = asyncio.create_task(
            reload_when_asked(
                host.settings, self._read_again, partial(apply_settings, host), hung_up
            )
        )
        announcement = asyncio.create_task(self._announce(host))
        try:
            await super().main_loop()
        finally:
            announcement.cancel()
            reloading.cancel()

    async def _announce(self, host: Host) -> None:
        click.echo(f"Starting on {(url := url_of(self._listener))}")
        try:
            await host.started
        except Exception as error:
            self._failure, self.should_exit = error, True
        else:
            click.echo(await banner(host, url))


async def reload_when_asked(
    settings: Settings,
    read: Callable[[], Settings],
    apply: Callable[[Settings], Awaitable[None]],
    asked: asyncio.Event,
) -> None:
    """One reload at a time. Requests that come during one are served by the next."""
    while await asked.wait():
        asked.clear()
        try:
            with AuditLog(settings.audit_log).outcome_of("reload", None):
                given = await asyncio.to_thread(read)
                await apply(settings := _reloaded(settings, given))
        except HostError as error:
            log.error("The settings were not reloaded, and the old ones stay. %s", error)
        except Exception:
            log.exception("Reloading the settings failed.")
        else:
            if keys := [key for key, value in given if value != getattr(settings, key)]:
                ignored = ", ".join(keys).replace("_", "-")
                log.warning("The changes to %s take effect only after a restart.", ignored)
            log.info("Reloaded the namespaces and the tokens.")


def _reloaded(old: Settings, given: Settings) -> Settings:
    access = old.access.model_copy(
        update={key: getattr(given.access, key) for key in ("tokens", "oidc", "no_auth")}
    )
    new = old.model_copy(update={"namespaces": given.namespaces, "access": access})
    # A file that is being saved may be empty for a moment.
    if old.access.knows_callers and not access.knows_callers and not access.no_auth:
        raise ConfigError("They have no token, which would let everyone in. That takes a restart.")
    check_settings(new, reloading=True)
    return new


async def apply_settings(host: Host, settings: Settings) -> None:
    # At once, since a token that is withdrawn must not wait for skills to compile.
    host.settings = settings
    host.authenticator.expire_keys()
    host.services.outbound.update(settings)
    await asyncio.wait([host.started])
    await host.catalog.update(settings)
