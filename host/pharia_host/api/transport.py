"""Reading bodies, sending JSON, events and errors, and noticing that a client has left."""

import asyncio
import codecs
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar, overload

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pharia_skill.csi import CsiError
from pharia_skill.csi.wire import WireError, dumps, encode

from ..caller import Caller
from ..calls.call import ACTED, WouldAct
from ..calls.skill import SkillRefused
from ..errors import ErrorKind, HostError, Overloaded, Unauthorized
from ..json_text import discard, is_quick, keep, parse_json, read_json_apart, write_json_apart

log = logging.getLogger(__name__)
Result = TypeVar("Result")

SKILL_DIGEST = "X-Skill-Digest"
ERROR_KIND = "X-Error-Kind"
MOST_UNSENT = 1 << 16
"""In characters. Beyond this, the stream waits for its reader."""


class UnsupportedMediaType(HostError):
    status = 415
    kind = "input"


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
    require_json(request)
    body = (await request.body()).removeprefix(codecs.BOM_UTF8)
    return body, await parse_body(request, body, read)


def require_json(request: Request) -> None:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and not media_type.endswith("+json"):
        raise UnsupportedMediaType("Send JSON, with the header `Content-Type: application/json`.")


async def parse_body(request: Request, body: bytes, read: Callable[[Any], Any] = discard) -> Any:
    host, what = request.app.state.host, "The request body"
    if is_quick(body):
        return read(parse_json(body, host.settings.limits, what))
    caller = Caller(id=str(id(request)), token=request.state.token)
    work = read_json_apart(body, read, what, host.settings.limits, host.services.workers, caller)
    return await until_hang_up(request.receive, work)


def json_body(example: dict[str, Any] | None = None) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body."""
    schema = {"type": "object", "examples": [example]} if example else {}
    content = {"application/json": {"schema": schema}}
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
    if isinstance(error, HostError) and error.acted:
        headers[ACTED] = "true"
    elif isinstance(error, Overloaded):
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


async def send_in_batches(
    frames: AsyncIterator[str], write: Callable[[str], Awaitable[None]]
) -> None:
    """Each write takes all the frames that are ready, and holds none back.

    A write costs more than making a token's frame, so this lets a server that is behind catch up.
    """
    unsent: list[str] = []
    size = 0
    arrived, taken = asyncio.Event(), asyncio.Event()

    async def collect() -> None:
        nonlocal size
        async for text in frames:
            unsent.append(text)
            size += len(text)
            arrived.set()
            if size > MOST_UNSENT:
                taken.clear()
                await taken.wait()

    collecting = asyncio.create_task(collect())
    collecting.add_done_callback(lambda _: arrived.set())
    try:
        while unsent or not collecting.done():
            await arrived.wait()
            arrived.clear()
            batch, size = "".join(unsent), 0
            unsent.clear()
            if batch:
                await write(batch)
            taken.set()
        collecting.result()
    finally:
        collecting.cancel()
        await asyncio.wait([collecting])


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
    acted = {"acted": True} if isinstance(error, HostError) and error.acted else {}
    stopped = {"would_act": True} if isinstance(error, WouldAct) else {}
    return frame({"message": str(error), **status, **busy, **acted, **stopped, **details}, "error")
