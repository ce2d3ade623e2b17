"""Replies that are read while the model writes them."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Generic, Self, TypeVar, cast

from .assembly import join_message
from .tool import ToolCallRequest
from .types import (
    ChatEvent,
    CompletionAppend,
    CompletionEvent,
    FinishReason,
    Message,
    MessageAppend,
    MessageBegin,
    Reasoning,
    TokenUsage,
    ToolCall,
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
        written = json.loads(text)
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
