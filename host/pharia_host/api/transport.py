"""Reading bodies, sending JSON, events and errors, and noticing that a client has left."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar, overload

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pharia_skill.csi import CsiError
from pharia_skill.csi.wire import WireError, dumps, encode

from ..caller import Caller
from ..calls.access import authenticate
from ..calls.skill import SkillRefused
from ..errors import ErrorKind, HostError, Overloaded, Unauthorized
from ..json_text import discard, is_quick, keep, parse_json, read_json_apart, write_json_apart
from .batches import send_in_batches

log = logging.getLogger(__name__)
Result = TypeVar("Result")

SKILL_DIGEST = "X-Skill-Digest"
ERROR_KIND = "X-Error-Kind"


class UnsupportedMediaType(HostError):
    status = 415
    kind = "input"


async def read_body(request: Request) -> bytes:
    """`Transfers` raises if the body is too large, or stalls."""
    return await request.body()


@overload
async def read_json(request: Request) -> Any: ...
@overload
async def read_json(request: Request, read: Callable[[Any], Result]) -> Result: ...
async def read_json(request: Request, read: Callable[[Any], Any] = keep) -> Any:
    """The parsed body, after `read`, which for a large one runs in a worker."""
    return (await read_json_text(request, read))[1]


async def read_json_text(
    request: Request, read: Callable[[Any], Any] = discard
) -> tuple[bytes, Any]:
    """The body as it was sent, once it is known to be valid, and what `read` makes of it."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and not media_type.endswith("+json"):
        raise UnsupportedMediaType("Send JSON, with the header `Content-Type: application/json`.")
    body = (await read_body(request)).removeprefix(b"\xef\xbb\xbf")
    settings, what = request.app.state.settings, "The request body"
    if is_quick(body):
        return body, read(parse_json(body, settings.limits, what))
    token = authenticate(settings, request.headers.get("authorization")).token
    caller, workers = (
        Caller(id=str(id(request)), token=token),
        request.app.state.host.services.workers,
    )
    work = read_json_apart(body, read, what, settings.limits, workers, caller)
    return body, await until_hang_up(request.receive, work)


def json_body(schema: dict[str, Any] | None = None) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body."""
    content = {"application/json": {"schema": schema or {}}}
    return {"requestBody": {"required": True, "content": content}}


def json_response(value: Any, status: int = 200) -> Response:
    return Response(dumps(value), status, media_type="application/json")


async def result_response(result: Result, write: Callable[[Result], Any] = encode) -> Response:
    """For a result whose size depends on the request. `write` gives it the reply's form."""
    return Response(await write_json_apart(result, write), media_type="application/json")


def for_caller(error: Exception) -> CsiError:
    if isinstance(error, CsiError):
        return error
    log.error("A request failed", exc_info=error)
    return HostError("The host failed. Its log has the cause.")


def error_status(error: CsiError) -> int:
    if isinstance(error, HostError):
        return error.status
    return 400 if isinstance(error, WireError) else 500


def error_kind(error: CsiError) -> ErrorKind:
    if isinstance(error, HostError):
        return error.kind
    return "input" if isinstance(error, WireError) else "host"


def error_headers(error: CsiError) -> dict[str, str]:
    headers: dict[str, str] = {ERROR_KIND: error_kind(error)}
    if isinstance(error, Overloaded):
        headers["Retry-After"] = "1"
    elif isinstance(error, Unauthorized):
        headers["WWW-Authenticate"] = "Bearer"
    return headers


def error_response(error: CsiError, status: int | None = None) -> Response:
    return PlainTextResponse(str(error), status or error_status(error), error_headers(error))


async def until_hang_up(receive: Receive, work: Awaitable[Result]) -> Result:
    """Await `work`, and cancel it if the client leaves. Call it after the body was read."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task = asyncio.ensure_future(work)
    watcher = asyncio.create_task(hang_up())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


def frame(data: Any, event: str | None = None) -> str:
    """One server-sent event. JSON holds no raw line break, so the data is a single line."""
    text = dumps(data)
    if not text.isascii():
        # Some clients split lines as `str.splitlines` does.
        text = text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
        text = text.replace("\x85", "\\u0085")
    return f"event: {event}\ndata: {text}\n\n" if event else f"data: {text}\n\n"


class EventStream(Response):
    """Sends ready-made frames and no keep-alives, which crash Pharia's client.

    The generator is closed as soon as the client leaves.
    """

    media_type = "text/event-stream"

    def __init__(self, frames: AsyncGenerator[str, None], status_code: int = 200) -> None:
        self._frames = frames
        self.status_code = status_code
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def forward() -> None:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send_in_batches(self._frames, write)

        with suppress(ClientDisconnect):
            async with aclosing(self._frames):
                await until_hang_up(receive, forward())
            await send({"type": "http.response.body"})


async def named_frames(
    events: AsyncGenerator[Any, None],
    encode: Callable[[Any], tuple[str, Any] | None] | None = None,
    *,
    tracebacks: bool = False,
) -> AsyncGenerator[str, None]:
    """Frames for (name, data) pairs. A failure becomes a last `error` event.

    `encode` makes such a pair of each event, or `None` to leave the event out.
    """
    try:
        async with aclosing(events):
            async for event in events:
                if named := encode(event) if encode else event:
                    yield frame(named[1], named[0])
    except Exception as error:
        yield error_frame(for_caller(error), tracebacks)


def error_frame(error: CsiError, traceback: bool) -> str:
    details = {"traceback": getattr(error, "traceback", "")} if traceback else {}
    status = {"status": error.status} if isinstance(error, SkillRefused) else {}
    busy = {"retry_after": 1} if isinstance(error, Overloaded) else {}
    return frame({"message": str(error), **status, **busy, **details}, "error")
