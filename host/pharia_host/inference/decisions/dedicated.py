"""Decisions by a Decision 2.0 checkpoint: one forward pass per question."""

import asyncio
import functools
import math
from itertools import accumulate, chain

from pharia_skill.csi.decisions import Answer, Decision, DecisionRequest, Question
from pharia_skill.csi.inference import TokenUsage
from pharia_skill.csi.wire.decisions import as_text, question_type

from ...engine.client import Engine
from ...engine.jobs import Caller, ModelInfo, ModelSpec, Read
from ...errors import InvalidRequest, Unavailable
from ..model import Model, run_all
from ..tokenizer import Tokenizer
from .package import Package

_SUFFIX = "\n\nSelect the single option best supported by the context and instructions.\nDecision:"


def prompt_pieces(state: str, question: Question) -> list[str]:
    """The prefix, the options and the suffix, in the wording that the model was trained on."""
    prefix = (
        f"Context:\n{state}\n\nTask type: {question_type(question)}\n"
        f"Question:\n{as_text(question.instructions)}\nOptions:"
    )
    options = (
        f"\n<option>\n{as_text({'key': key, 'description': description})}\n</option>"
        for key, description in question.criteria.items()
    )
    return [prefix, *options, _SUFFIX]


class DecisionModel(Model):
    purpose = (
        "a decision model: it writes no text, and gives the probabilities of options "
        "through csi.decide and /v1/systemone"
    )

    def __init__(
        self,
        engine: Engine,
        spec: ModelSpec,
        info: ModelInfo,
        tokenizer: Tokenizer,
        package: Package,
    ) -> None:
        self._engine, self._name, self._package = engine, spec.name, package
        self._max_tokens = min(package.max_tokens or info.context_length, info.context_length)
        self._tokenizer = tokenizer

    async def decide(self, request: DecisionRequest, caller: Caller) -> Decision:
        jobs = await asyncio.to_thread(self._jobs, request, caller)
        first, *rest = (
            functools.partial(self._answer, question, job)
            for question, job in zip(request.questions.values(), jobs, strict=True)
        )
        # The first pass leaves the state in the engine's cache for the rest.
        answers = [await first(), *await run_all(ask() for ask in rest)]
        usage = TokenUsage(sum(len(job.tokens) for job in jobs), 0)
        return Decision(dict(zip(request.questions, answers, strict=True)), usage)

    def _jobs(self, request: DecisionRequest, caller: Caller) -> list[Read]:
        state = as_text(request.state)
        jobs = []
        for name, question in request.questions.items():
            if len(question.criteria) > self._package.max_options:
                raise InvalidRequest(
                    f"Question '{name}' has {len(question.criteria)} options, but model "
                    f"'{request.model}' takes at most {self._package.max_options}."
                )
            pieces = list(map(self._tokenizer.encode_plain, prompt_pieces(state, question)))
            tokens = list(chain.from_iterable(pieces))
            check_length(name, len(tokens), request.model, self._max_tokens)
            ends = [length - 1 for length in accumulate(map(len, pieces))]
            jobs.append(Read(self._name, tokens, ends[1:], caller))
        return jobs

    async def _answer(self, question: Question, job: Read) -> Answer:
        states = await self._engine.read(job)
        logits = await asyncio.to_thread(self._package.head.logits, states[:-1], states[-1])
        if not all(map(math.isfinite, logits)):
            raise Unavailable(f"Model '{self._name}' gave scores that are not numbers.")
        kind = question_type(question)
        return question.answer(self._package.calibration.probabilities(kind, logits.tolist()))


def check_length(question: str, tokens: int, model: str, limit: int) -> None:
    if tokens > limit:
        raise InvalidRequest(
            f"Question '{question}' with the state and its options has {tokens:,} tokens, but "
            f"model '{model}' reads at most {limit:,}. Shorten the state, or decide on its chunks."
        )
