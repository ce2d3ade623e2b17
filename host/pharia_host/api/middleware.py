"""The ASGI middleware that every request passes through.

It paces bursts, reports each request, checks its origin and bounds the bodies that go in and out.
"""

import asyncio
import ctypes
import logging
import platform
import re
import time
import uuid
from contextlib import ExitStack
from urllib.parse import urlsplit

from opentelemetry.propagate import extract
from opentelemetry.trace import SpanKind, StatusCode
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pharia_skill.loopback import is_loopback

from ..admission import Capacity, FairQueue, Shares
from ..caller import Caller, Party
from ..calls.call import Acts
from ..config.limits import MIB, Limits
from ..config.settings import Settings
from ..errors import Forbidden, HostError, Overloaded, ShuttingDown, TooLarge
from ..telemetry import caller_name, request_id
from .state import Host, address_of
from .transport import SKILL_DIGEST, error_response

log = logging.getLogger(__name__)

_PROBES = ("/health", "/ready")
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_PER_ROUND = 8
# The server buffers this much for any connection, so refusing it would save nothing.
_SMALL = 64 << 10
_SLICE = MIB // 4
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Paced:
    """Lets a burst of requests in a few at a time, in turns by their `Authorization` header.

    The event loop runs all that is ready before it looks at its sockets again, so a thousand
    requests that began together would hold up everything else for seconds. Probes never wait.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._round = FairQueue(Shares(_PER_ROUND, stretches=False))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in _PROBES:
            header = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1")
            await self._round.take(caller := Caller(header, token=header))
            asyncio.get_running_loop().call_soon(self._round.give_back, caller)
        await self._app(scope, receive, send)


class Reported:
    """Gives each request an id, a span, a log record and its metrics."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        host: Host = scope["app"].state.host
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        identity = given if re.fullmatch(r"[\w.-]{1,64}", given, re.ASCII) else uuid.uuid4().hex
        method = scope["method"] if scope["method"] in _METHODS else "_OTHER"
        started, status = time.monotonic(), 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    (b"x-request-id", identity.encode()),
                    (b"x-content-type-options", b"nosniff"),
                ]
                if digest := _digest(scope):
                    message["headers"].append((SKILL_DIGEST.lower().encode(), digest.encode()))
            await send(message)

        token, named = request_id.set(identity), caller_name.set(None)
        parent = extract(headers) if "traceparent" in headers else None
        with host.services.tracer.start_as_current_span(
            method, parent, SpanKind.SERVER, record_exception=False, set_status_on_exception=False
        ) as span:
            try:
                await self._app(scope, receive, send_with_id)
            finally:
                seconds = time.monotonic() - started
                # The pattern, so that made-up paths cannot add labels without end.
                route = getattr(scope.get("route"), "path", "unmatched")
                host.services.metrics.request(method, route, status, seconds)
                span.update_name(f"{method} {route}")
                span.set_attribute("http.request.method", method)
                span.set_attribute("http.route", route)
                span.set_attribute("http.response.status_code", status)
                if status >= 500:
                    span.set_status(StatusCode.ERROR)
                _log(method, scope["path"], status, seconds, _digest(scope))
                # A stream has the status 200 even if it is refused.
                if (meant := scope.get("state", {}).get("refused_with", status)) >= 400:
                    _audit_refusal(host, scope, f"{method} {route}", meant)
                request_id.reset(token)
                caller_name.reset(named)


def _audit_refusal(host: Host, scope: Scope, route: str, status: int) -> None:
    """For a caller who was turned away, and a call that ended before its skill ran."""
    state, names = scope.get("state", {}), scope.get("path_params", {})
    if status == 499 or getattr(state.get("acts"), "audited", False):
        return
    skill = None
    if "/v1/skills/" in route and {"namespace", "name"} <= names.keys():
        skill = f"{names['namespace']}/{names['name']}"
    if status in (401, 403) or state.get("identifying") or (skill and scope["method"] == "POST"):
        who = {"caller": state.get("token"), "address": address_of(scope)}
        what = {"route": route, "skill": skill, "digest": _digest(scope) or None}
        host.services.audit.record("refusal", "refused", None, **who, **what, status=status)


def _digest(scope: Scope) -> str:
    """The digest of the skill that the route has found, even if its call then failed."""
    digest: str = scope.get("state", {}).get("skill_digest", "")
    return digest


def _log(method: str, path: str, status: int, seconds: float, digest: str) -> None:
    level = logging.DEBUG if path in _PROBES else logging.INFO
    fields = {"method": method, "path": path, "status": status, "seconds": round(seconds, 4)}
    fields |= {"digest": digest} if digest else {}
    log.log(level, "%s %s %d in %.0f ms", method, path, status, seconds * 1000, extra=fields)


class SameMachineOnly:
    """Keeps web pages away from a host on loopback, be it by DNS rebinding or a plain POST."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(Headers(scope=scope))):
            await error_response(Forbidden(refusal))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host = headers.get("host", "")
        if not is_own_name(host, self._settings):
            return f"The Host '{host}' is not this machine. List it in access.allowed-hosts."
        return foreign_origin(headers, self._settings)


def foreign_origin(headers: Headers, settings: Settings) -> str | None:
    """Why a request from another site's page is refused."""
    host, origin = headers.get("host", ""), headers.get("origin")
    allowed = settings.access.cors_origins
    if origin is None or origin.partition("://")[2] == host or {origin, "*"} & set(allowed):
        return None
    return f"The Origin '{origin}' is foreign. List it in access.cors-origins."


def is_own_name(host_header: str, settings: Settings) -> bool:
    try:
        name = urlsplit(f"//{host_header}").hostname or "localhost"
    except ValueError:
        return False
    return is_loopback(name) or name in map(str.lower, settings.access.allowed_hosts)


class LoopbackOnly:
    """Refuses what arrives at another address, for a host that trusts all since it is on loopback.

    Ray Serve needs this, as a Serve config listens on all addresses unless it says otherwise.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reached_at, _ = scope.get("server") or ("", None)
        if scope["type"] == "lifespan" or is_loopback(reached_at):
            await self._app(scope, receive, send)
            return
        refusal = Forbidden(
            "This host is set up for loopback only. To serve other machines, "
            "set `bind` in its config.toml to Serve's `http_options.host`, and add tokens."
        )
        await error_response(refusal)(scope, receive, send)


class RequestTimeout(HostError):
    status = 408
    kind = "transient"


class Transfers:
    """Bounds the size, the pauses and the total memory of bodies and replies.

    A refusal is raised from `receive`, so that each route gives it its own error shape.
    """

    def __init__(self, app: ASGIApp, limits: Limits, capacity: Capacity) -> None:
        self._app, self._limits = app, limits
        self._memory = capacity.shares("transfer_memory")
        _return_freed_memory()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        transfer = _Transfer(self._limits, self._memory, scope, receive, send)
        # For what a route takes on behalf of a reply that may outlast it.
        at_end = scope.setdefault("state", {})["at_end"] = ExitStack()
        try:
            await self._app(scope, transfer.receive, transfer.send)
        except asyncio.CancelledError:
            # The server cancels what outlasts the drain, and would answer it with 500.
            if not scope["app"].state.host.runner.stopped:
                raise
            if not transfer.answered:
                await transfer.refuse(ShuttingDown())
        finally:
            transfer.close()
            at_end.close()


class _Transfer:
    """One request. Its body counts until it ends, and its reply until the client has taken it."""

    def __init__(
        self, limits: Limits, memory: Shares, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._limits, self._memory = limits, memory
        self._scope, self._receive, self._send = scope, receive, send
        self._received = self._held = 0
        self._uploading = True
        self._stalled = self._refused = self.answered = False

    async def receive(self) -> Message:
        if not self._uploading:
            return await self._receive()
        if not self._received:
            self._check_size(_declared_length(self._scope))
        try:
            async with asyncio.timeout(self._limits.read_timeout):
                message = await self._receive()
        except TimeoutError:
            self._stalled = True
            limit = self._limits.describe("read_timeout")
            raise RequestTimeout(f"The request body paused for longer than {limit}.") from None
        self._uploading = message.get("more_body", False)
        size = len(message.get("body", b""))
        self._received += size
        self._check_size(self._received)
        self._hold(size, small=self._received <= _SMALL)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            await self._start(message)
        elif not self._refused:
            await self._write(message)

    async def refuse(self, error: HostError) -> None:
        self._refused = True
        await error_response(self._acts.failure(error))(self._scope, self._receive, self._send)

    def close(self) -> None:
        self._memory.add(self._party, -self._held)

    @property
    def _party(self) -> Party:
        # The token is known before any body is read.
        return self._scope.get("state", {}).get("token"), ""

    @property
    def _acts(self) -> Acts:
        return self._scope.get("state", {}).get("acts") or Acts()

    async def _start(self, message: Message) -> None:
        self.answered = True
        # A stream declares no length. It has `limits.unread-output`.
        length = _declared_length(message)
        try:
            # A call that has acted cannot be made again, so its reply is never dropped.
            self._hold(length, small=length <= _SMALL or self._acts.begun)
        except Overloaded as error:
            await self.refuse(error)
            return
        if self._stalled:
            message["headers"] = [*message["headers"], (b"connection", b"close")]
        await self._send(message)

    async def _write(self, message: Message) -> None:
        """Sends a body in slices, since uvicorn waits for a slow client only between messages."""
        body, start = message.get("body", b""), 0
        while len(body) - start > _SLICE:
            await self._send({**message, "body": body[start : start + _SLICE], "more_body": True})
            await asyncio.sleep(0)  # Each slice is compressed on the loop.
            start += _SLICE
        await self._send({**message, "body": body[start:]} if start else message)

    def _check_size(self, size: int) -> None:
        if size > self._limits.request_body:
            raise TooLarge(f"The request body is over {self._limits.describe('request_body')}.")

    def _hold(self, size: int, *, small: bool) -> None:
        alone = self._memory.used == self._held
        if not (small or alone or self._memory.admits(self._party, size)):
            raise Overloaded(
                "The host is busy: the bodies and replies that it holds are at "
                f"{self._limits.describe('transfer_memory')}. Try again shortly."
            )
        self._memory.add(self._party, size)
        self._held += size


def _declared_length(head: Scope | Message) -> int:
    declared = Headers(raw=list(head.get("headers", ()))).get("content-length", "")
    return int(declared) if declared.isdecimal() else 0


def _return_freed_memory() -> None:
    """By default, glibc keeps freed blocks of up to 32 MiB for each thread."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 8 * MIB)
