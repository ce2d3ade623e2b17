"""Replies that are read while the model writes them, and how their events join into one."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Generic, Self, TypeVar, cast

from ..errors import CsiError
from ..numerals import numeral
from .tool import ToolCallRequest
from .types import (
    Assessment,
    ChatEvent,
    ChatResponse,
    Completion,
    CompletionAppend,
    CompletionEvent,
    FinishReason,
    Message,
    MessageAppend,
    MessageBegin,
    Reasoning,
    TokenUsage,
    ToolCall,
    ToolCallChunk,
    ToolCallEvent,
)

Event = TypeVar("Event")


class _StreamResponse(ABC, Generic[Event]):
    _finish_reason: FinishReason | None = None
    _usage: TokenUsage | None = None

    @abstractmethod
    def next(self) -> Event | None:
        """The next raw event, or `None` at the end."""

    def close(self) -> None:
        """Stop the generation, if it is still running."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def finish_reason(self) -> FinishReason:
        """Why the reply ended. Reads and drops what is left of it."""
        self._drain()
        if self._finish_reason is None:
            raise ValueError("The stream ended without a finish reason.")
        return self._finish_reason

    def usage(self) -> TokenUsage:
        """The tokens that the reply took. Reads and drops what is left of it."""
        self._drain()
        if self._usage is None:
            raise ValueError("The stream ended without its usage.")
        return self._usage

    def _drain(self) -> None:
        if self._usage is None:
            deque(self._remaining(), maxlen=0)

    def _remaining(self) -> Iterator[Event]:
        if self._usage is not None:
            raise RuntimeError("The stream has already been consumed.")
        while (event := self.next()) is not None:
            # `isinstance` is slow on an enum, and this runs for every token.
            if type(event) is FinishReason:
                self._finish_reason = cast(FinishReason, event)
            elif isinstance(event, TokenUsage):
                self._usage = event
            yield event


class CompletionStreamResponse(_StreamResponse[CompletionEvent]):
    """A completion in the making. A subclass implements `next`."""

    def stream(self) -> Generator[CompletionAppend, None, None]:
        """The pieces of text, as they come."""
        return (event for event in self._remaining() if isinstance(event, CompletionAppend))


class ChatStreamResponse(_StreamResponse[ChatEvent]):
    """A chat reply in the making. A subclass implements `_next`, then calls `__init__`."""

    def __init__(self) -> None:
        self.buffer: list[ChatEvent] = []
        first = self._next()
        if not isinstance(first, MessageBegin):
            raise ValueError(f"A chat stream must start with MessageBegin, not {first!r}.")
        self.role = first.role

    @abstractmethod
    def _next(self) -> ChatEvent | None:
        """The next event from the source, or `None` at the end."""

    def next(self) -> ChatEvent | None:
        return self.buffer.pop(0) if self.buffer else self._next()

    def stream(self) -> Generator[MessageAppend | Reasoning, None, None]:
        """The pieces of reasoning and of content, as they come."""
        return (e for e in self._remaining() if isinstance(e, (MessageAppend, Reasoning)))

    def consume_message(self) -> Message:
        """Read the rest of the reply as one message."""
        return join_message(self._remaining())

    def tool_calls(self) -> list[ToolCall] | None:
        """The reply's finished calls. Reads ahead to the end, and keeps the text for `stream`."""
        while self._peek() is not None:
            pass
        return join_message(self.buffer).tool_calls

    def tool_call(self) -> ToolCallRequest | None:
        """The reply's first call, be it native or written out as Llama's JSON."""
        if calls := self.tool_calls():
            return ToolCallRequest(calls[0].name, calls[0].arguments)
        return _written_call(join_message(self.buffer).content or "")

    def _peek(self) -> ChatEvent | None:
        if (event := self._next()) is not None:
            self.buffer.append(event)
        return event


def _written_call(text: str) -> ToolCallRequest | None:
    text = text.strip().removeprefix("```").removeprefix("json").removesuffix("```")
    try:
        written = json.loads(text, parse_float=numeral)
    except ValueError:
        return None
    match written:
        case {"type": "function", "function": {"name": str(name), "parameters": dict(given)}}:
            return ToolCallRequest(name, given)
        case {"type": "function", "name": str(name), "parameters": dict(given)}:
            return ToolCallRequest(name, given)
    return None


def _close(events: object) -> None:
    if close := getattr(events, "close", None):
        close()


class CompletionEvents(CompletionStreamResponse):
    """A completion stream over any iterable of events. Closing it closes the iterable."""

    def __init__(self, events: Iterable[CompletionEvent]) -> None:
        self._events = iter(events)

    def next(self) -> CompletionEvent | None:
        return next(self._events, None)

    def close(self) -> None:
        _close(self._events)


class ChatEvents(ChatStreamResponse):
    """A chat stream over any iterable of events. Closing it closes the iterable."""

    def __init__(self, events: Iterable[ChatEvent]) -> None:
        self._events = iter(events)
        super().__init__()

    def _next(self) -> ChatEvent | None:
        return next(self._events, None)

    def close(self) -> None:
        _close(self._events)


def chat_events(response: ChatStreamResponse) -> Generator[ChatEvent, None, None]:
    """Every event of a fresh response, including the first one, which its constructor read."""
    with response:
        yield MessageBegin(response.role)
        yield from iter(response.next, None)


def completion_events(response: CompletionStreamResponse) -> Generator[CompletionEvent, None, None]:
    with response:
        yield from iter(response.next, None)


def join_completion(events: Iterable[CompletionEvent]) -> Completion:
    events = list(events)
    appends = [event for event in events if isinstance(event, CompletionAppend)]
    reason, usage = _ending(events)
    logprobs = [entry for append in appends for entry in append.logprobs]
    return Completion("".join(append.text for append in appends), reason, logprobs, usage)


def join_chat(events: Iterable[ChatEvent]) -> ChatResponse:
    events = list(events)
    reason, usage = _ending(events)
    logprobs = [entry for e in events if isinstance(e, MessageAppend) for entry in e.logprobs]
    assessment = next((e for e in reversed(events) if isinstance(e, Assessment)), Assessment())
    return ChatResponse(join_message(events), reason, logprobs, usage, **vars(assessment))


def join_message(events: Iterable[ChatEvent]) -> Message:
    """The assistant's message. A call that was cut off is not among its calls."""
    content: list[str] = []
    reasoning: list[str] = []
    chunks: dict[int, list[ToolCallChunk]] = {}
    cut_off = False
    for event in events:
        match event:
            case MessageAppend():
                content.append(event.content)
            case Reasoning():
                reasoning.append(event.content)
            case ToolCallEvent():
                for chunk in event.tool_calls:
                    chunks.setdefault(chunk.index, []).append(chunk)
            case FinishReason.LENGTH | FinishReason.CONTENT_FILTER:
                cut_off = True
    joined = (_join_call(chunks[index], cut_off) for index in sorted(chunks))
    calls = [call for call in joined if call]
    text = "".join(content)
    return Message.assistant(
        None if calls and not text else text, calls or None, "".join(reasoning) or None
    )


def _join_call(chunks: list[ToolCallChunk], cut_off: bool) -> ToolCall | None:
    name = "".join(chunk.name or "" for chunk in chunks)
    text = "".join(chunk.arguments or "" for chunk in chunks)
    try:
        arguments = json.loads(text if text or cut_off else "{}", parse_float=numeral)
    except ValueError:
        arguments = None
    if isinstance(arguments, dict):
        return ToolCall(next((chunk.id for chunk in chunks if chunk.id), ""), name, arguments)
    if cut_off:
        return None
    raise CsiError(f"The arguments of the call to '{name}' are no JSON object: {text[:200]}")


def _ending(events: Iterable[object]) -> tuple[FinishReason, TokenUsage]:
    reason = usage = None
    for event in events:
        if isinstance(event, FinishReason):
            reason = event
        elif isinstance(event, TokenUsage):
            usage = event
    if reason is None or usage is None:
        raise CsiError("The stream ended before its finish reason and usage.")
    return reason, usage
