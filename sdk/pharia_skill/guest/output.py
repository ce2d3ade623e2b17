"""The writer of a streaming skill."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel

from ..message_stream.writer import (
    MessageAppend,
    MessageBegin,
    MessageEnd,
    MessageItem,
    MessageWriter,
    Reasoning,
)

ItemKind = Literal["begin", "reasoning", "append", "end"]


class TextWriter(MessageWriter[Any]):
    """Sends each item as a kind and a text. A missing role or payload is an empty text."""

    def __init__(self, send: Callable[[ItemKind, str], None]) -> None:
        self._send = send

    def append_to_message(self, text: str) -> None:
        # This runs for every token, so it builds no item.
        self._send("append", _text(text))

    def write(self, item: MessageItem[Any]) -> None:
        if isinstance(item, MessageAppend):
            self.append_to_message(item.text)
        elif isinstance(item, Reasoning):
            self._send("reasoning", _text(item.content))
        elif isinstance(item, MessageBegin):
            self._send("begin", _text(item.role or ""))
        elif isinstance(item, MessageEnd):
            self._send("end", _payload(item.payload))
        else:
            raise TypeError(
                f"A writer takes the items of pharia_skill.message_stream, not {item!r}."
            )


def _text(value: object) -> str:
    """Raise here what would trap at the component's boundary."""
    if not isinstance(value, str):
        raise TypeError(f"A writer takes text, not {type(value).__name__}.")
    value.encode()
    return value


def _payload(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, BaseModel):
        raise TypeError(f"A payload must be a pydantic model or None, not {type(value).__name__}.")
    return value.model_dump_json()
