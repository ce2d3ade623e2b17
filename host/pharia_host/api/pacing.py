"""Lets a burst of requests in a few at a time."""

import asyncio
from collections import deque

from starlette.types import ASGIApp, Receive, Scope, Send

from .guards import PROBES

_PER_ROUND = 8


class Paced:
    """The event loop runs all that is ready before it looks at its sockets again. A thousand
    requests that began together would so hold up everything else for seconds, at each `await`.

    Callers take turns by their `Authorization` header, and probes never wait.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._lines: dict[bytes, deque[asyncio.Future[None]]] = {}
        self._begun = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in PROBES:
            if self._begun < _PER_ROUND:
                self._count()
            else:
                turn = asyncio.get_running_loop().create_future()
                caller = dict(scope["headers"]).get(b"authorization", b"")
                self._lines.setdefault(caller, deque()).append(turn)
                await turn
        await self._app(scope, receive, send)

    def _count(self) -> None:
        if not self._begun:
            asyncio.get_running_loop().call_soon(self._next_round)
        self._begun += 1

    def _next_round(self) -> None:
        self._begun = 0
        while self._lines and self._begun < _PER_ROUND:
            caller = next(iter(self._lines))
            line = self._lines.pop(caller)
            if not (turn := line.popleft()).cancelled():
                turn.set_result(None)
                self._count()
            if line:
                self._lines[caller] = line
