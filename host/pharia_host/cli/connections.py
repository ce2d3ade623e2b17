"""Ends the connections whose client keeps the server waiting, which uvicorn would keep for ever."""

import asyncio
import logging
import math
import resource
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..config.limits import Limits

log = logging.getLogger(__name__)

# The second is all that macOS may grant, whatever its hard limit says.
_DESCRIPTORS = (65_536, 10_240)


def raise_descriptor_limit() -> int:
    """Returns the new limit. Many systems start a process with 1,024, and allow far more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _DESCRIPTORS:
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft == resource.RLIM_INFINITY or soft >= wanted:
            return max(soft, wanted)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return soft


def http_protocol(limits: Limits, descriptors: int, processes: int = 1) -> type[asyncio.Protocol]:
    """A class for one server. A quarter of the descriptors is kept for files and outgoing calls."""
    most = descriptors * 3 // 4
    if most * processes < limits.running_calls + limits.waiting_calls + limits.direct_requests:
        log.warning(
            "The system allows only %d open files, which is too few for the calls that [limits] "
            "lets in. Raise the hard limit, as with `ulimit -Hn` or systemd's LimitNOFILE.",
            descriptors,
        )

    class Bound(_TimedProtocol):
        _limits, _most, _idle = limits, most, {}
        # The processes get connections in turns, so each has an equal part.
        _most_idle = math.ceil(limits.idle_connections / processes)

    return Bound


class _TimedProtocol(HttpToolsProtocol):
    """It is idle while it waits for a request, or for the rest of one."""

    _limits: Limits
    _most: int
    _most_idle: int
    _idle: dict["_TimedProtocol", None]
    """Of all connections, the one that has been silent for longest first."""

    _reading: asyncio.TimerHandle | None = None
    _writing: asyncio.TimerHandle | None = None
    _head: int | None = None
    """The bytes so far of a request's line and headers, while they are incomplete."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        crowded = len(self.connections) > self._most
        if self._idle and (crowded or len(self._idle) >= self._most_idle):
            next(iter(self._idle))._drop()
        self._close_after(self._limits.read_timeout)
        self._note_activity()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._idle.pop(self, None)
        self._close_after(None)
        if self._writing:
            self._writing.cancel()

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            room = self._limits.request_head - (self._head or 0)
            super().data_received(data[:room])
            if self._head is not None and not self.transport.is_closing():
                self._head += min(room, len(data))
                if self._head >= self._limits.request_head:
                    limit = self._limits.describe("request_head")
                    self.send_400_response(f"The request's line and headers are over {limit}.")
            data = data[room:]
        # Not renewed by more data, which is a head that trickles in or the body of a refusal.
        if not self._answering and self._reading is None:
            self._close_after(self._limits.read_timeout)
        self._note_activity()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head = 0

    def on_headers_complete(self) -> None:
        self._head = None
        self._close_after(None)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not self._answering:
            self._close_after(self.timeout_keep_alive)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._note_activity()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reader(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._writing:
            self._writing.cancel()

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _note_activity(self) -> None:
        self._idle.pop(self, None)
        if self in self.connections and (not self._answering or self.cycle.more_body):
            self._idle[self] = None

    def _close_after(self, seconds: float | None) -> None:
        if self._reading:
            self._reading.cancel()
        self._reading = None if seconds is None else self.loop.call_later(seconds, self._drop)

    def _check_reader(self, before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == before:
            self._drop()
        else:
            wait = self._limits.write_timeout
            self._writing = self.loop.call_later(wait, self._check_reader, unsent)

    def _drop(self) -> None:
        # `close` would wait for the client to take what is unsent.
        self._idle.pop(self, None)
        self.transport.abort()
