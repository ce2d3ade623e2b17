"""Calls between the supervisor and a server process, in both directions.

They are pickled, which is safe because both ends are ours and the socket pair has no address.
"""

import asyncio
import itertools
import socket
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from ..engine.wire import frame, read_frames
from ..errors import HostError, ShuttingDown


class ProcessLink:
    """A handler gives an awaitable for `call`, or an asynchronous context manager for `hold`.

    A caller that is cancelled cancels its handler, and a link that ends cancels them all.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._ids = itertools.count()
        self._awaited: dict[int, asyncio.Future[tuple[Any, Exception | None]]] = {}
        self._handling: dict[int, asyncio.Task[None]] = {}

    @classmethod
    async def open(cls, connection: socket.socket) -> "ProcessLink":
        return cls(*await asyncio.open_unix_connection(sock=connection))

    async def call(self, name: str, *arguments: object) -> Any:
        """Raises what the handler raises, or `ShuttingDown` if the other end has gone."""
        return await self._request(next(self._ids), name, arguments)

    async def hold(self, name: str, *arguments: object) -> Callable[[], None]:
        """Enters the handler's context. The result leaves it, as does the end of this process."""
        await self._request(number := next(self._ids), name, arguments)
        return partial(self._send, "cancel", number)

    async def serve(self, handlers: Mapping[str, Callable[..., Any]]) -> None:
        """Returns when the other end has gone."""
        try:
            await read_frames(self._reader, partial(self._receive, handlers))
        finally:
            self._writer.transport.abort()
            for task in self._handling.values():
                task.cancel()
            for reply in self._awaited.values():
                if not reply.done():
                    reply.set_result((None, ShuttingDown()))

    def _receive(self, handlers: Mapping[str, Callable[..., Any]], message: Any) -> None:
        match message:
            case "call", number, name, arguments:
                work = self._handle(number, partial(handlers[name], *arguments))
                task = self._handling[number] = asyncio.create_task(work)
                task.add_done_callback(partial(self._handling.pop, number))
            case "cancel", number if number in self._handling:
                self._handling[number].cancel()
            case "reply", number, value, error if number in self._awaited:
                if not (reply := self._awaited[number]).done():
                    reply.set_result((value, error))

    async def _request(self, number: int, name: str, arguments: tuple[object, ...]) -> Any:
        if self._writer.is_closing():
            raise ShuttingDown()
        self._send("call", number, name, arguments)
        reply = self._awaited[number] = asyncio.get_running_loop().create_future()
        try:
            value, error = await reply
        except asyncio.CancelledError:
            self._send("cancel", number)
            raise
        finally:
            del self._awaited[number]
        if error:
            raise error
        return value

    async def _handle(self, number: int, handler: Callable[[], Any]) -> None:
        try:
            if isinstance(work := handler(), AbstractAsyncContextManager):
                async with work:
                    self._send("reply", number, None, None)
                    await asyncio.Future()
            else:
                self._send("reply", number, await work, None)
        except Exception as error:
            try:
                self._send("reply", number, None, error)
            except Exception:
                self._send("reply", number, None, HostError(f"{type(error).__name__}: {error}"))

    def _send(self, *message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))
