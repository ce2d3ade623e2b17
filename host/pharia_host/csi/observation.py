"""Reports each CSI request: as a metric, as a span, and to the call's observer.

An admin may also see its details, which are JSON of bounded size with no secret in it.
"""

import asyncio
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import TracebackType
from typing import Any, Self

from opentelemetry.trace import SpanKind, StatusCode

from pharia_skill.csi import (
    ChatRequest,
    ChatResponse,
    Completion,
    CompletionRequest,
    Decision,
    File,
    Message,
    ToolError,
)
from pharia_skill.csi.files import to_base64
from pharia_skill.csi.http import HttpRequest, HttpResponse
from pharia_skill.csi.inference import Assessment, FinishReason, TokenUsage
from pharia_skill.csi.inference.streams import join_message
from pharia_skill.csi.skills import SkillRequest, SkillResult
from pharia_skill.csi.spans import describe_request, describe_result
from pharia_skill.csi.store import StoreRequest
from pharia_skill.csi.wire import dumps, encode

from ..calls.call import Call, DetailBudget
from ..config.credentials import CREDENTIAL, REDACTED
from ..inference.attempts import Attempt, watch_attempts
from .dependencies import dependencies
from .operations import Services

_FIRST_PROGRESS_SECONDS = 0.2
_LONGEST_TEXT = 50_000
_LARGEST_PART = 250_000
_MOST_ITEMS = 200
_PICTURE_BYTES = 1 << 20
_MOST_NUMBERS = 8
_MOST_ATTEMPTS = 16
_DEEPEST = 50
# Counted for each value, so that many small ones use the room up too.
_VALUE_OVERHEAD = 16


class Observation:
    """Spans one request. Its result, or each event of its stream, goes to `saw`."""

    def __init__(self, services: Services, call: Call, function: str, request: object) -> None:
        self._services, self._call, self._request = services, call, request
        name, attributes = describe_request(function, request)
        # Never made current: a stream may be closed in another context than it started in.
        self._span = services.tracer.start_span(name, kind=SpanKind.CLIENT, attributes=attributes)
        self._capture = services.settings.otel_gen_ai_content_capture and self._span.is_recording()
        self._keep = self._capture or call.observer is not None
        self._seen: list[Any] = []
        self._attempts = watch_attempts() if call.details else []
        self._started = time.monotonic()
        self._summary: dict[str, Any] = {
            "function": function,
            "subject": _subject(request, attributes),
        }
        self._room_taken = 0
        self._next_progress = self._progress_in(_FIRST_PROGRESS_SECONDS) if call.details else None
        services.metrics.csi_request(function)
        if call.observer:
            for name in dependencies(request):
                call.observer("uses", {"name": name})

    def __enter__(self) -> Self:
        return self

    def saw(self, result: object) -> None:
        if self._keep:
            self._seen.append(result)
        if isinstance(result, ToolError):
            self._failed(result)
        elif isinstance(result, HttpResponse):
            self._summary["status"] = result.status_code
        elif isinstance(result, SkillResult) and result.status:
            self._summary["status"] = result.status
        if isinstance(result, Assessment | ChatResponse | Decision) and result.sure is not None:
            self._summary["sure"] = result.sure
        if isinstance(reason := getattr(result, "finish_reason", result), FinishReason):
            self._summary["finish_reason"] = reason.value
        if isinstance(usage := getattr(result, "usage", result), TokenUsage):
            self._summary["usage"] = encode(usage)
            self._services.metrics.tokens(self._summary["subject"], usage.prompt, usage.completion)
        if self._span.is_recording():
            self._span.set_attributes(describe_result(result))

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._next_progress:
            self._next_progress.cancel()
        if isinstance(error, Exception):
            self._failed(error)
        finished = "finish_reason" in self._summary
        if self._capture and isinstance(self._request, (ChatRequest, CompletionRequest)):
            self._capture_content(self._request, finished)
        self._span.end()
        if self._call.observer and finished and isinstance(self._request, ChatRequest):
            self._summary["tool_calls"] = encode(self._reply().tool_calls or [])
        self._report("csi")

    def _progress_in(self, seconds: float) -> asyncio.TimerHandle:
        """Reports a request that is still open, since a client that stops it hears no more."""

        def report() -> None:
            self._report("progress")
            self._next_progress = self._progress_in(2 * seconds)

        return asyncio.get_running_loop().call_later(seconds, report)

    def _report(self, event: str) -> None:
        if self._call.observer:
            data = {**self._summary, "start": self._started - self._call.started}
            data["seconds"] = time.monotonic() - self._started
            if room := self._call.details:
                data["details"] = self._details(room)
            self._call.observer(event, data)

    def _details(self, room: DetailBudget) -> dict[str, Any]:
        # Each report takes the place of the one before it.
        room.left += self._room_taken
        self._room_taken = 0
        if room.left <= 0:
            limit = self._services.settings.limits.describe("debug_details")
            return {"omitted": f"The details of the earlier calls have reached {limit}."}
        found = details(self._request, self._result(), self._attempts)
        self._room_taken = len(dumps(found).encode())
        room.left -= self._room_taken
        return found

    def _result(self) -> object:
        if not self._seen or not self._summary["function"].endswith("_stream"):
            return self._seen[0] if self._seen else None
        if isinstance(self._request, CompletionRequest):
            return {"text": self._reply().content}
        assessment = next((vars(e) for e in self._seen if isinstance(e, Assessment)), {})
        # As if cut off, since a stream that was closed early may end inside a tool call.
        return {"message": join_message([*self._seen, FinishReason.LENGTH]), **assessment}

    def _failed(self, error: Exception) -> None:
        self._summary["error"] = str(error)
        # The type alone: a message may quote the prompt.
        self._span.set_attribute("error.type", type(error).__name__)
        self._span.set_status(StatusCode.ERROR)

    def _reply(self) -> Message:
        match self._seen:
            case [ChatResponse(message=message)]:
                return message
            case [Completion(text=text)]:
                return Message.assistant(text)
        if isinstance(self._request, ChatRequest):
            return join_message(self._seen)
        return Message.assistant("".join(getattr(event, "text", "") for event in self._seen))

    def _capture_content(self, request: ChatRequest | CompletionRequest, finished: bool) -> None:
        asked = (
            request.messages if isinstance(request, ChatRequest) else [Message.user(request.prompt)]
        )
        self._span.set_attribute("gen_ai.input.messages", dumps(list(map(_parts, asked))))
        if finished:
            reply = {**_parts(self._reply()), "finish_reason": self._summary["finish_reason"]}
            self._span.set_attribute("gen_ai.output.messages", dumps([reply]))


def _subject(request: object, attributes: dict[str, Any]) -> Any:
    """For an admin's eyes. A path or a key may name a person, so no span has it."""
    match request:
        case HttpRequest(service=service, method=method, path=path):
            return f"{service} {method} {path[:200]}"
        case StoreRequest(action=action, key=key):
            return f"{action} {key[:200]}"
        case SkillRequest(name=name):
            return name
    return attributes.get("gen_ai.request.model") or attributes.get("gen_ai.tool.name")


def _parts(message: Message) -> dict[str, Any]:
    texts = {"reasoning": message.reasoning_content, "text": message.content}
    parts = [{"type": kind, "content": text} for kind, text in texts.items() if text]
    calls = [{"type": "tool_call", **encode(call)} for call in message.tool_calls or ()]
    return {"role": message.role, "parts": parts + calls}


def details(request: object, result: object, attempts: Sequence[Attempt]) -> dict[str, Any]:
    """Each part has room of its own, so that a long request cannot crowd out its result."""
    found = {"request": _Excerpt().of(request), "result": _Excerpt().of(result)}
    if attempts:
        room = _Excerpt()
        # The last attempt is the one that counted, so it is the first to get room.
        latest = reversed(attempts[-_MOST_ATTEMPTS:])
        found["attempts"] = [
            {name: room.of(side) for name, side in describe().items()}
            for describe in latest
            if room.left > 0
        ][::-1]
    return found


class _Excerpt:
    """Copies values until its room is used up, and says what it left out."""

    def __init__(self) -> None:
        self.left = _LARGEST_PART
        self._picture_bytes = _PICTURE_BYTES

    def of(self, value: object, depth: int = 0) -> Any:
        self.left -= _VALUE_OVERHEAD
        if value is None or isinstance(value, int | float):
            return value
        if depth > _DEEPEST:
            return "[… nested too deeply]"
        if isinstance(value, File):
            return {"name": self._text(value.name), "data": f"[{len(value.data):,} bytes]"}
        if isinstance(value, bytes):
            return self._bytes(value)
        if isinstance(value, list | tuple):
            return self._items(value, depth + 1)
        if isinstance(value, Mapping):
            return self._members(value, depth + 1)
        if not dataclasses.is_dataclass(value):
            return self._text(str(value))
        fields = {name: self.of(inner, depth + 1) for name, inner in _fields(value)}
        if isinstance(value, Message) and value.images:
            fields["images"] = [self._picture(image) for image in value.images[:_MOST_ITEMS]]
        return fields

    def _picture(self, image: File) -> dict[str, str]:
        """With its bytes while there is room, since the skill may have made it itself."""
        shown: dict[str, str] = self.of(image)
        if len(image.data) <= self._picture_bytes:
            self._picture_bytes -= len(image.data)
            shown["base64"] = to_base64(image.data)
        return shown

    def _text(self, text: str) -> str:
        # Both ends stay, since a prompt has its instructions at one and its question at the other.
        half = max(min(self.left, _LONGEST_TEXT) // 2, 100)
        if len(text) > 2 * half:
            text = f"{text[:half]}[… {len(text) - 2 * half:,} characters left out]{text[-half:]}"
        self.left -= len(text)
        return text

    def _bytes(self, data: bytes) -> str:
        try:
            return self._text(data.decode())
        except UnicodeDecodeError:
            return f"[{len(data):,} bytes]"

    def _items(self, items: Sequence[object], depth: int) -> list[Any]:
        most = _MOST_NUMBERS if items and isinstance(items[0], float) else _MOST_ITEMS
        # From both ends towards the middle, for the same reason.
        head: list[Any] = []
        tail: list[Any] = []
        while (taken := len(head) + len(tail)) < min(len(items), most) and self.left > 0:
            if taken % 2:
                tail.append(self.of(items[-1 - len(tail)], depth))
            else:
                head.append(self.of(items[len(head)], depth))
        gap = [f"[… {len(items) - taken:,} items left out]"] if taken < len(items) else []
        return head + gap + tail[::-1]

    def _members(self, members: Mapping[Any, object], depth: int) -> dict[str, Any]:
        kept = {}
        for name, value in islice(members.items(), _MOST_ITEMS):
            if self.left <= 0:
                break
            kept[self._text(str(name))] = self.of(value, depth)
        if left := len(members) - len(kept):
            kept["…"] = f"[{left:,} members left out]"
        return kept


def _fields(value: Any) -> Iterator[tuple[str, object]]:
    """Those that say something. Logprobs would take all the room, and nobody reads them here."""
    for field in dataclasses.fields(value):
        inner = getattr(value, field.name)
        if field.name == "logprobs" or inner is None or inner in ([], {}, b""):
            continue
        if isinstance(value, HttpRequest | HttpResponse) and field.name == "headers":
            # The operator's never get here, but a skill may pass on a login of its caller's.
            inner = {n: REDACTED if CREDENTIAL.search(n) else v for n, v in inner.items()}
        yield field.name, inner
