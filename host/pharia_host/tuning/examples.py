"""The cases that are nearest to a request, shown to the model before it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from pharia_skill.csi import ChatRequest, DecisionRequest, JsonSchema, Message, Role, Score, YesNo
from pharia_skill.csi.quotes import sources_of
from pharia_skill.csi.schemas import has_quotes
from pharia_skill.csi.wire.decisions import as_text

from .head import Floats

Example = tuple[str, Any]
"""A request's `text_of`, and its answer: the JSON value, or each question's key by its name."""

MOST_SHOWN = 16
_MOST_BYTES = 12_000
_TOKENS_AROUND_A_TURN = 12


@dataclass(frozen=True, eq=False)
class Examples:
    """`vectors` has a row for each case. Keeping them is all the fitting there is."""

    cases: Sequence[Example]
    vectors: Floats
    shown: int = 6

    def nearest(self, vector: Floats, room: int | None = None) -> list[Example]:
        """The nearest comes last, next to the request. Long ones give way to those that fit.

        `room` is in tokens. No text has more of those than bytes.
        """
        found: list[Example] = []
        room = _MOST_BYTES if room is None else min(room, _MOST_BYTES)
        for index in np.argsort(-(self.vectors @ vector), kind="stable")[: 4 * self.shown]:
            text, answer = self.cases[index]
            size = _size(text) + _size(json.dumps(answer, ensure_ascii=False))
            if size <= room and len(found) < self.shown:
                found.append((text, answer))
                room -= size
        return found[::-1]


def room_in(context: int, request: ChatRequest, reply: int) -> int:
    """The tokens that examples may take, without crowding out the request or its reply."""
    params = request.params
    wanted = params.max_completion_tokens or params.max_tokens or min(reply, context // 2)
    own = sum(_size(message.content or "") for message in request.messages)
    # A picture's tokens are not known before the model's processor has seen it.
    pictures = context // 2 if any(message.images for message in request.messages) else 0
    return context - wanted - own - pictures - _size(repr(params.response_format))


def _size(text: str) -> int:
    return len(text.encode(errors="replace")) + _TOKENS_AROUND_A_TURN


def fewer(examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
    """All, then the nearer half, and so on down to none: for a prompt that proves too long."""
    while examples:
        yield examples
        examples = examples[(len(examples) + 1) // 2 :]
    yield ()


def chat_with(request: ChatRequest, examples: Sequence[Example]) -> ChatRequest:
    """As past turns after the instructions. Nothing can be quoted from them."""
    if not examples:
        return request
    messages, params = request.messages, request.params
    if isinstance(wanted := params.response_format, JsonSchema) and has_quotes(wanted.schema or {}):
        params = replace(params, sources=sources_of(messages, params))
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


def decision_with(
    request: DecisionRequest, name: str, examples: Sequence[Example]
) -> DecisionRequest:
    """One question. Its examples are part of the state, which every kind of model reads."""
    question, state = request.questions[name], request.state
    said = {"false": "No", "true": "Yes"} if isinstance(question, YesNo) else {}
    if isinstance(question, Score):
        said = {key: as_text(level) for key, level in question.criteria.items()}
    shown = [
        f"{text}\nAnswer: {said.get(str(keys[name]), keys[name])}"
        for text, keys in examples
        if name in keys
    ]
    if shown:
        state = "\n\nText:\n".join([*shown, as_text(state)])
    return DecisionRequest(request.model, state, {name: question})
