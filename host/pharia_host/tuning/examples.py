"""The cases that are nearest to a request, shown to the model before it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from pharia_skill.csi import ChatRequest, DecisionRequest, Message, Role
from pharia_skill.csi.wire.decisions import as_text

from .head import Floats

Example = tuple[str, Any]
"""A request's `text_of`, and its answer: the JSON value, or each question's key by its name."""

MOST_SHOWN = 16
_MOST_CHARACTERS = 12_000


@dataclass(frozen=True, eq=False)
class Examples:
    """`vectors` has a row for each case. Keeping them is all the fitting there is."""

    cases: Sequence[Example]
    vectors: Floats
    shown: int = 6

    def nearest(self, vector: Floats, without: str | None = None) -> list[Example]:
        """The nearest comes last, next to the request. Long ones give way to those that fit."""
        found: list[Example] = []
        room = _MOST_CHARACTERS
        for index in np.argsort(-(self.vectors @ vector), kind="stable")[: 4 * self.shown]:
            text, answer = self.cases[index]
            size = len(text) + len(json.dumps(answer, ensure_ascii=False))
            if size <= room and text != without and len(found) < self.shown:
                found.append((text, answer))
                room -= size
        return found[::-1]


def chat_with(request: ChatRequest, examples: Sequence[Example]) -> ChatRequest:
    """As past turns after the instructions. Nothing can be quoted or copied from them."""
    if not examples:
        return request
    messages, params = request.messages, request.params
    opening = list(takewhile(lambda m: m.role in (Role.System, Role.Developer), messages))
    turns = [
        message
        for text, answer in examples
        for message in (
            Message.user(text),
            Message.assistant(json.dumps(answer, ensure_ascii=False)),
        )
    ]
    return ChatRequest(request.model, [*opening, *turns, *messages[len(opening) :]], params)


def decision_with(request: DecisionRequest, examples: Sequence[Example]) -> DecisionRequest:
    """As part of the state, which every kind of model reads."""
    if not examples:
        return request
    shown = [f"{text}\nAnswer: {', '.join(map(str, keys.values()))}" for text, keys in examples]
    state = "\n\nText:\n".join([*shown, as_text(request.state)])
    return DecisionRequest(request.model, state, request.questions)
