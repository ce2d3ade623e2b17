"""Answers a skill's `extract` and `decide` calls with what they have learnt."""

import asyncio
import heapq
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import numpy as np

from pharia_skill.csi import (
    Answer,
    ChatRequest,
    ChatResponse,
    Decision,
    DecisionRequest,
    JsonSchema,
)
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
from ..tasks import run_after_first
from .confidence import Curve
from .examples import Example, chat_with, decision_with, fewer, room_in
from .format import TunedCall
from .head import Floats
from .refusal import EMBEDDER, adapter_of, base_embedder, base_model, tuned_call
from .signature import Request, rejections, text_of

__all__ = ["OPERATIONS", "answer", "base_embedder", "base_model", "confidence_of", "embed"]

_TEXTS_AT_ONCE = 256
_LONGEST_TEXT = 20_000
_QUESTIONS_AT_ONCE = 16
_DEEPEST_RANK = 16


async def embed(inference: Inference, texts: Sequence[str], caller: Caller) -> Floats:
    """A row for each text, as heads and examples get them."""
    rows: list[list[float]] = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = [t.strip()[:_LONGEST_TEXT] or "-" for t in texts[start : start + _TEXTS_AT_ONCE]]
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
    """Each head's tempered probabilities, and the examples to show."""
    if not (tuned.heads or tuned.examples):
        return {}, []
    point = (await embed(inference, [text_of(request)], caller))[0] if vector is None else vector
    examples, window = tuned.examples if tuned.needs_model else None, None
    if examples and isinstance(request, ChatRequest):
        window = await inference.window(request.model)

    def compute() -> tuple[dict[str, list[float]], list[Example]]:
        spreads = {
            at: _tempered(tuned, at, head.predict(point).tolist())
            for at, head in tuned.heads.items()
        }
        room = None
        if window and isinstance(request, ChatRequest):
            room = room_in(window.length, request, window.default_max_tokens)
        return spreads, examples.nearest(point, room) if examples else []

    return await asyncio.to_thread(compute)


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
    # A question that had no labels is answered as it was before the tuning.
    learnt = {*(tuned.calibration.fields or pointers.values()), *spreads}

    async def ask(name: str) -> tuple[Answer, TokenUsage]:
        question, at = request.questions[name], pointers[name]
        if at in spreads:
            # The skill may list the options in another order than they were learnt in.
            keys = [option.value for option in tuned.signature.choices[at]]
            by_key = dict(zip(keys, spreads[at], strict=True))
            return question.answer([by_key[key] for key in question.criteria]), TokenUsage(0, 0)
        adapter = adapter_of(tuned) if at in learnt else None
        for shown in fewer(examples):
            try:
                asked = decision_with(request, name, shown)
                decision = await inference.decide(asked, caller, adapter=adapter)
                break
            except PromptTooLong:
                if not shown:
                    raise
        spread = _tempered(tuned, at, list(decision[name].probabilities.values()))
        return question.answer(spread) if at in learnt else decision[name], decision.usage

    results = await run_after_first(map(ask, pointers), _QUESTIONS_AT_ONCE)
    answers = {name: answer for name, (answer, _) in zip(pointers, results, strict=True)}
    verdict = tuned.calibration.judge(
        {at: max(answers[name].probabilities.values()) for name, at in pointers.items()}
    )
    for name, at in pointers.items():
        if at in learnt:
            is_judged = verdict.sure is not None and at in tuned.calibration.fields
            sure = at not in verdict.unsure if is_judged else None
            answers[name] = replace(answers[name], confidence=verdict.confidence[at], sure=sure)
    usage = sum((usage for _, usage in results), TokenUsage(0, 0))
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
    # If only heads answer, asking again would bring the answer that a validator has rejected.
    picks = _ranked(spreads, 0 if tuned.needs_model else rejections(request))
    values = {at: tuned.signature.choices[at][pick].value for at, pick in picks.items()}
    if tuned.needs_model:
        events = _generate(
            inference, tuned, _pinned(tuned, request, values), examples, caller, live
        )
    else:
        whole = values.get("", {name: values[at] for at, name in tuned.signature.fields.items()})
        events = _written(json.dumps(whole, ensure_ascii=False), Assessment(), TokenUsage(0, 0))
    async with aclosing(events):
        async for event in events:
            if not isinstance(event, Assessment):
                yield event
            elif request.params.confidence:
                raw = event.confidence | {at: spreads[at][pick] for at, pick in picks.items()}
                found = tuned.calibration.judge(raw)
                # The thresholds were tested on first attempts, and with one prompt.
                is_untested = rejections(request) or tuned.has_other_prompt(request)
                if found.sure is not None and is_untested:
                    judged = [at for at in raw if tuned.calibration.curve(at)]
                    found = replace(found, sure=False, unsure=sorted({*judged, *found.unsure}))
                yield Assessment(
                    found.confidence, event.closed, sure=found.sure, unsure=found.unsure
                )
            elif request.params.on_limit:
                yield event


def _ranked(spreads: Mapping[str, Sequence[float]], rank: int) -> dict[str, int]:
    """The picks of the likeliest answer or, with `rank`, of one of those that follow it."""
    best: list[tuple[float, list[int]]] = [(1.0, [])]
    for spread in spreads.values():
        longer = ((p * q, [*picks, n]) for p, picks in best for n, q in enumerate(spread))
        best = heapq.nlargest(min(rank, _DEEPEST_RANK) + 1, longer, key=lambda entry: entry[0])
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
    tuned: TunedCall,
    request: ChatRequest,
    examples: Sequence[Example],
    caller: Caller,
    live: bool,
) -> AsyncGenerator[ChatEvent, None]:
    """A remote model tells its context only by refusing a prompt, before its first event."""
    for shown in fewer(examples):
        begun = False
        try:
            asked = chat_with(request, shown)
            events = await inference.chat_stream(
                asked, caller, live=live, adapter=adapter_of(tuned)
            )
            async with aclosing(events):
                async for event in events:
                    begun = True
                    yield event
            return
        except PromptTooLong:
            if begun or not shown:
                raise


async def _written(
    text: str, assessment: Assessment, usage: TokenUsage
) -> AsyncGenerator[ChatEvent, None]:
    begin = MessageBegin("assistant")
    for event in (begin, MessageAppend(text), assessment, FinishReason.STOP, usage):
        yield event


async def _serve_stream(
    inference: Inference, call: Call, request: ChatRequest, *, live: bool = True
) -> AsyncGenerator[ChatEvent, None]:
    if call.stand_in and (reply := await call.stand_in(call, request)):
        assessment = Assessment(
            reply.confidence, reply.closed, sure=reply.sure, unsure=reply.unsure
        )
        return _written(reply.message.content or "", assessment, reply.usage)
    if not (tuned := tuned_call(call, request)):
        return await inference.chat_stream(request, call.caller, live=live)
    # A stream's result says whether it is sure, though the request does not ask for confidence.
    if live and tuned.calibration.target is not None:
        request = changed(request, params=changed(request.params, confidence=True))
    return _extract(inference, tuned, request, call.caller, live=live)


async def _serve_chat(inference: Inference, call: Call, request: ChatRequest) -> ChatResponse:
    if call.stand_in and (reply := await call.stand_in(call, request)):
        return reply  # type: ignore[no-any-return]
    events = await _serve_stream(inference, replace(call, stand_in=None), request, live=False)
    return join_chat([event async for event in events])


async def _serve_decision(inference: Inference, call: Call, request: DecisionRequest) -> Decision:
    if call.stand_in and (reply := await call.stand_in(call, request)):
        return reply  # type: ignore[no-any-return]
    if not (tuned := tuned_call(call, request)):
        return await inference.decide(request, call.caller)
    return await _decide(inference, tuned, request, call.caller)


_HANDLERS: dict[str, Any] = {
    "chat": _serve_chat,
    "chat_stream": _serve_stream,
    "decide": _serve_decision,
}
OPERATIONS: list[HostOperation[Inference]] = [
    replace(row, handler=_HANDLERS[row.name]) for row in UNTUNED if row.name in _HANDLERS
]
