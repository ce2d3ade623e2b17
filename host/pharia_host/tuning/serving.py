"""Answers a skill's `extract` and `decide` calls with what they have learnt."""

import dataclasses
import heapq
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

import numpy as np

from pharia_skill.csi import ChatRequest, ChatResponse, Decision, DecisionRequest, JsonSchema
from pharia_skill.csi.inference import (
    Assessment,
    ChatEvent,
    EmbeddingRequest,
    FinishReason,
    MessageAppend,
    MessageBegin,
    TokenUsage,
)
from pharia_skill.csi.inference.streams import join_chat

from ..caller import Caller
from ..calls.call import Call
from ..calls.operation import HostOperation
from ..constraints.json.cursor import pointer_to
from ..errors import PromptTooLong
from ..inference.model import changed
from ..inference.service import OPERATIONS as UNTUNED
from ..inference.service import Inference
from .confidence import Curve
from .examples import Example, chat_with, decision_with
from .format import Base, TunedCall, Tuning
from .head import Floats
from .signature import Request, rejections, signature_of, text_of

EMBEDDER = "embedding"
_TEXTS_AT_ONCE = 256


async def base_model(inference: Inference, alias: str) -> Base:
    return Base(source=inference.source(alias), fingerprint="")


async def base_embedder(inference: Inference) -> Base:
    fingerprint = await inference.embedding_fingerprint(EMBEDDER)
    return Base(source=inference.source(EMBEDDER), fingerprint=fingerprint)


async def embed(inference: Inference, texts: Sequence[str], caller: Caller) -> Floats:
    """A row for each text, as heads and examples get them."""
    rows: list[list[float]] = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = [text if text.strip() else "-" for text in texts[start : start + _TEXTS_AT_ONCE]]
        rows += (await inference.embed(EmbeddingRequest(EMBEDDER, some), caller)).vectors
    return np.array(rows, np.float32)


async def answer(
    inference: Inference,
    tuned: TunedCall,
    request: Request,
    caller: Caller,
    vector: Floats | None = None,
) -> ChatResponse | Decision:
    """As a skill would be answered, with confidence. `vector` saves embedding `text_of` again."""
    if isinstance(request, DecisionRequest):
        return await _decide(inference, tuned, request, caller, vector)
    request = changed(request, params=changed(request.params, confidence=True))
    events = _extract(inference, tuned, request, caller, vector, live=False)
    return join_chat([event async for event in events])


def confidence_of(reply: ChatResponse | Decision) -> dict[str, float]:
    """By pointer. Under a `Calibration()`, which changes nothing, this is the raw confidence."""
    if isinstance(reply, ChatResponse):
        return reply.confidence
    return {pointer_to("", name): answer.confidence for name, answer in reply.items()}


async def _look_up(
    inference: Inference, tuned: TunedCall, request: Request, caller: Caller, vector: Floats | None
) -> tuple[dict[str, list[float]], list[Example]]:
    """Each head's probabilities, and the examples to show."""
    if not (tuned.heads or tuned.examples):
        return {}, []
    if vector is None:
        (vector,) = await embed(inference, [text_of(request)], caller)
    spreads = {pointer: head.predict(vector).tolist() for pointer, head in tuned.heads.items()}
    return spreads, tuned.examples.nearest(vector) if tuned.examples else []


def _tempered(tuned: TunedCall, pointer: str, probabilities: Sequence[float]) -> list[float]:
    return (tuned.calibration.curve(pointer) or Curve()).tempered(probabilities)


async def _decide(
    inference: Inference,
    tuned: TunedCall,
    request: DecisionRequest,
    caller: Caller,
    vector: Floats | None = None,
) -> Decision:
    spreads, examples = await _look_up(inference, tuned, request, caller, vector)
    pointers = {name: pointer_to("", name) for name in request.questions}
    # The skill may list the options in another order than they were learnt in.
    for name, at in pointers.items():
        if at in spreads:
            keys = [option.value for option in tuned.signature.choices[at]]
            by_key = dict(zip(keys, spreads[at], strict=True))
            spreads[at] = [by_key[key] for key in request.questions[name].criteria]
    usage = TokenUsage(0, 0)
    if left := {n: q for n, q in request.questions.items() if pointers[n] not in spreads}:
        while True:
            try:
                asked = decision_with(changed(request, questions=left), examples)
                decision = await inference.decide(asked, caller)
                break
            except PromptTooLong:
                if not examples:
                    raise
                examples = examples[(len(examples) + 1) // 2 :]
        spreads |= {pointers[n]: list(a.probabilities.values()) for n, a in decision.items()}
        usage = decision.usage
    spreads = {at: _tempered(tuned, at, spread) for at, spread in spreads.items()}
    verdict = tuned.calibration.judge({at: max(spread) for at, spread in spreads.items()})
    answers = {}
    for name, at in pointers.items():
        is_judged = verdict.sure is not None and at in tuned.calibration.fields
        answers[name] = dataclasses.replace(
            request.questions[name].answer(spreads[at]),
            confidence=verdict.confidence[at],
            sure=at not in verdict.unsure if is_judged else None,
        )
    return Decision(answers, usage, sure=verdict.sure)


async def _extract(
    inference: Inference,
    tuned: TunedCall,
    request: ChatRequest,
    caller: Caller,
    vector: Floats | None = None,
    *,
    live: bool,
) -> AsyncGenerator[ChatEvent, None]:
    spreads, examples = await _look_up(inference, tuned, request, caller, vector)
    spreads = {at: _tempered(tuned, at, spread) for at, spread in spreads.items()}
    # If only heads answer, asking again would bring the answer that a validator has rejected.
    picks = _ranked(spreads, 0 if tuned.needs_model else rejections(request))
    values = {at: tuned.signature.choices[at][pick].value for at, pick in picks.items()}
    if tuned.needs_model:
        events = _generate(inference, _pinned(tuned, request, values), examples, caller, live)
    else:
        whole = values.get("", {name: values[at] for at, name in tuned.signature.fields.items()})
        events = _written(json.dumps(whole, ensure_ascii=False), Assessment(), TokenUsage(0, 0))
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Assessment):
                raw = event.confidence | {at: spreads[at][pick] for at, pick in picks.items()}
                found = tuned.calibration.judge(raw)
                yield Assessment(
                    found.confidence, event.closed, sure=found.sure, unsure=found.unsure
                )
            else:
                yield event


def _ranked(spreads: Mapping[str, Sequence[float]], rank: int) -> dict[str, int]:
    """The picks of the likeliest answer or, with `rank`, of one of those that follow it."""
    best: list[tuple[float, list[int]]] = [(1.0, [])]
    for spread in spreads.values():
        longer = ((p * q, [*picks, n]) for p, picks in best for n, q in enumerate(spread))
        best = heapq.nlargest(min(rank, 16) + 1, longer, key=lambda entry: entry[0])
    return dict(zip(spreads, best[-1][1], strict=True))


def _pinned(tuned: TunedCall, request: ChatRequest, values: Mapping[str, Any]) -> ChatRequest:
    """The model writes the heads' picks too, so that its own fields agree with them."""
    wanted = request.params.response_format
    if not values or not isinstance(wanted, JsonSchema) or not wanted.schema:
        return request
    pins = {tuned.signature.fields[at]: {"const": value} for at, value in values.items()}
    schema = {
        **wanted.schema,
        "properties": wanted.schema.get("properties", {}) | pins,
        "required": list(dict.fromkeys([*wanted.schema.get("required", ()), *pins])),
    }
    params = changed(request.params, response_format=changed(wanted, schema=schema))
    return changed(request, params=params)


async def _generate(
    inference: Inference,
    request: ChatRequest,
    examples: Sequence[Example],
    caller: Caller,
    live: bool,
) -> AsyncGenerator[ChatEvent, None]:
    events = await inference.chat_stream(chat_with(request, examples), caller, live=live)
    async with aclosing(events):
        async for event in events:
            yield event


async def _written(text: str, *ending: ChatEvent) -> AsyncGenerator[ChatEvent, None]:
    *before, usage = ending
    for event in (
        MessageBegin("assistant"),
        MessageAppend(text),
        *before,
        FinishReason.STOP,
        usage,
    ):
        yield event


def _tuned_call(call: Call, request: Request) -> TunedCall | None:
    if not isinstance(call.tuning, Tuning) or not (signature := signature_of(request)):
        return None
    return call.tuning.by_key.get(signature.key)


async def _serve_stream(
    inference: Inference, call: Call, request: ChatRequest, *, live: bool = True
) -> AsyncGenerator[ChatEvent, None]:
    if call.stand_in and (reply := await call.stand_in(call, request)):
        assessment = Assessment(
            reply.confidence, reply.closed, sure=reply.sure, unsure=reply.unsure
        )
        return _written(reply.message.content or "", assessment, reply.usage)
    if not (tuned := _tuned_call(call, request)):
        return await inference.chat_stream(request, call.caller, live=live)
    # A stream's result says whether it is sure, though the request does not ask for confidence.
    if live and tuned.calibration.target is not None:
        request = changed(request, params=changed(request.params, confidence=True))
    return _extract(inference, tuned, request, call.caller, live=live)


async def _serve_chat(inference: Inference, call: Call, request: ChatRequest) -> ChatResponse:
    if call.stand_in and (reply := await call.stand_in(call, request)):
        return reply  # type: ignore[no-any-return]
    events = await _serve_stream(
        inference, dataclasses.replace(call, stand_in=None), request, live=False
    )
    return join_chat([event async for event in events])


async def _serve_decision(inference: Inference, call: Call, request: DecisionRequest) -> Decision:
    if call.stand_in and (reply := await call.stand_in(call, request)):
        return reply  # type: ignore[no-any-return]
    if not (tuned := _tuned_call(call, request)):
        return await inference.decide(request, call.caller)
    return await _decide(inference, tuned, request, call.caller)


_HANDLERS: dict[str, Any] = {
    "chat": _serve_chat,
    "chat_stream": _serve_stream,
    "decide": _serve_decision,
}
OPERATIONS: list[HostOperation[Inference]] = [
    dataclasses.replace(row, handler=_HANDLERS[row.name])
    for row in UNTUNED
    if row.name in _HANDLERS
]
