"""What a model was really sent and really wrote, for an admin who looks inside a request."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from pharia_skill.csi.inference import MessageAppend, Reasoning, ToolCallEvent

from ..text.tokenizer import Tokenizer

Attempt = Callable[[], dict[str, Any]]
"""Describes an attempt as far as it has come. Nothing is decoded until it is called."""

_watched: ContextVar[list[Attempt] | None] = ContextVar("attempts", default=None)


def watch_attempts() -> list[Attempt]:
    """The list gains each attempt that the current task makes from now on."""
    attempts: list[Attempt] = []
    _watched.set(attempts)
    return attempts


def note_local(tokenizer: Tokenizer, prompt: list[int], written: list[int] | None = None) -> None:
    """`written` may still grow. A prompt that is only scored has none."""

    def describe() -> dict[str, Any]:
        sides = {"prompt": prompt} if written is None else {"prompt": prompt, "reply": written}
        return {n: tokenizer.raw.decode(ids, skip_special_tokens=False) for n, ids in sides.items()}

    if (attempts := _watched.get()) is not None:
        attempts.append(describe)


def note_remote(body: object) -> list[object] | None:
    """The list for the events of the server's reply, if anyone is watching."""
    if (attempts := _watched.get()) is None:
        return None
    events: list[object] = []
    attempts.append(lambda: {"body": body, "reply": _text(events)})
    return events


def _text(events: Sequence[object]) -> str:
    pieces = []
    for event in events:
        match event:
            case MessageAppend(text) | Reasoning(text):
                pieces.append(text)
            case ToolCallEvent(chunks):
                pieces += [(f"\n{c.name} " if c.name else "") + (c.arguments or "") for c in chunks]
    return "".join(pieces)
