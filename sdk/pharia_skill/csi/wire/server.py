"""Answer JSON calls from any blocking `Csi`: the other end of `JsonCsi`."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from ..csi import Csi
from ..inference.streams import chat_events, completion_events
from ..inference.types import ChatRequest
from .events import STREAMS
from .operations import OPERATIONS
from .values import Json, WireError, decode


def serve_call(csi: Csi, name: str, body: Json) -> Json:
    if (operation := OPERATIONS.get(name)) is None:
        raise _unknown(name)
    arguments = operation.arguments(body)
    return operation.reply(arguments, getattr(csi, operation.method)(*arguments))


def serve_stream(csi: Csi, name: str, body: Json) -> Generator[tuple[str, Json], None, None]:
    if (stream := STREAMS.get(name)) is None:
        raise _unknown(name)
    request = decode(stream.request, body)
    events: Generator[Any, None, None]
    if isinstance(request, ChatRequest):
        events = chat_events(csi.chat_stream(request.model, request.messages, request.params))
    else:
        response = csi.completion_stream(request.model, request.prompt, request.params)
        events = completion_events(response)
    with closing(events):
        yield from map(stream.encode_event, events)


def _unknown(name: str) -> WireError:
    return WireError(f"This host has no CSI function '{name}'. A later version may have it.")
