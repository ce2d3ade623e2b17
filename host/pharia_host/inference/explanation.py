"""Explanations by omission: a part's score is what the target's logprob loses without it."""

import asyncio
import math
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass

from pharia_skill.csi.inference import ExplanationRequest, Granularity, TextScore

from ..caller import Caller
from ..config.limits import Limits
from ..engine.client import Engine
from ..engine.jobs import ScoreTokens
from ..errors import InvalidRequest, PromptTooLong
from ..tasks import run_all
from ..text.tokenizer import Tokenizer

Span = tuple[int, int]
_AUTO_AIM = 30
# Chinese and Japanese have no spaces, so each ideograph stands alone.
_IDEOGRAPHS = "\u3400-\u9fff"
_PATTERNS = {
    Granularity.WORD: re.compile(rf"[{_IDEOGRAPHS}]|[^\s{_IDEOGRAPHS}]+"),
    Granularity.SENTENCE: re.compile(r"""\S.*?(?:[.!?…]["'”’)\]]*(?=\s)|[。！？]+|$)""", re.M),
    Granularity.PARAGRAPH: re.compile(r"\S.*(?:\n[^\S\n]*\S.*)*"),
}


@dataclass(frozen=True)
class Explainer:
    engine: Engine
    model: str
    context_length: int
    tokenizer: Tokenizer
    limits: Limits

    async def explain(self, request: ExplanationRequest, caller: Caller) -> list[TextScore]:
        target, spans = await asyncio.to_thread(self._prepare, request)
        if not spans:
            return []

        async def logprob(prompt: str) -> float:
            tokens = await asyncio.to_thread(self._encode, prompt)
            scores = await self.engine.score(
                ScoreTokens(self.model, tokens + target, len(tokens), caller=caller)
            )
            return sum(token.logprob for token in scores.tokens)

        # The whole prompt goes first: the others then find their beginnings in the cache.
        whole = await logprob(request.prompt)
        reduced = await run_all(logprob(without(request.prompt, span)) for span in spans)
        return [
            TextScore(start, end - start, whole - rest)
            for (start, end), rest in zip(spans, reduced, strict=True)
        ]

    def _prepare(self, request: ExplanationRequest) -> tuple[list[int], list[Span]]:
        if self.tokenizer.overflows(text := request.prompt + request.target, self.context_length):
            raise self._too_long(request, f"{len(text):,} characters")
        prompt = self._encode(request.prompt)
        # On its own, the target may get a leading space that it does not have after the prompt.
        joined = self._encode(text)
        target = joined[len(prompt) :] if joined[: len(prompt)] == prompt else []
        target = target or self.tokenizer.encode(request.target)
        if (length := len(prompt) + len(target)) > self.context_length:
            raise self._too_long(request, f"{length:,} tokens")
        spans = find_spans(request.prompt, request.granularity, self.tokenizer.markers)
        if len(spans) > self.limits.batch_size:
            raise InvalidRequest(
                f"The prompt has {len(spans):,} parts, more than "
                f"{self.limits.describe('batch_size')}. Choose a coarser granularity."
            )
        return target, spans

    def _too_long(self, request: ExplanationRequest, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"The prompt and the target have {size}, but the context of model "
            f"'{request.model}' holds {self.context_length:,} tokens. Shorten the prompt."
        )

    def _encode(self, prompt: str) -> list[int]:
        # The target's first token needs something to follow.
        return self.tokenizer.encode(prompt, framed=True) or self.tokenizer.encode("\n")


def find_spans(text: str, granularity: Granularity, markers: Collection[str] = ()) -> list[Span]:
    """The parts of `text`, in order. `markers`, such as special tokens, belong to no part."""
    for marker in sorted(markers, key=len, reverse=True):
        text = text.replace(marker, "\n" * len(marker))
    if granularity != Granularity.AUTO:
        return _spans(text, granularity)
    candidates = (_spans(text, unit) for unit in _PATTERNS)
    return min(candidates, key=lambda spans: abs(math.log(max(len(spans), 1) / _AUTO_AIM)))


def _spans(text: str, unit: Granularity) -> list[Span]:
    def is_edge(character: str) -> bool:
        punctuation = unicodedata.category(character).startswith("P")
        return character.isspace() or (punctuation and unit == Granularity.WORD)

    spans = []
    for match in _PATTERNS[unit].finditer(text):
        start, end = match.span()
        while start < end and is_edge(text[start]):
            start += 1
        while start < end and is_edge(text[end - 1]):
            end -= 1
        if start < end:
            spans.append((start, end))
    return spans


def without(text: str, span: Span) -> str:
    """`text` as if the span had never been written: its space or line break goes with it."""
    before, after = text[: span[0]], text[span[1] :]
    gap_before = before[len(before.rstrip()) :]
    gap_after = after[: len(after) - len(after.lstrip())]
    if not before:
        return after.lstrip()
    # Of two gaps, the wider one is the text's structure.
    keep_first = gap_after and gap_before.count("\n") > gap_after.count("\n")
    return before.rstrip() + (gap_before if keep_first else gap_after) + after.lstrip()
