"""A beam search among the spans of the sources, for the one that a reply should quote."""

import asyncio
import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, islice

from ...constraints.json.grammar import spell
from ...constraints.json.quotes import QuoteSources
from ...engine.jobs import TokenLogprobs
from ...tasks import run_all
from .relevance import Relevance
from .weighing import OptionScorer

LONGEST = 16
"""The tokens of the longest span that is tried."""

TOKEN_BONUS = 0.125
"""Each token costs some probability, so without it the first item would beat a whole list."""

MOST_OCCURRENCES = 100

_ROUNDS = ((20, 3), (5, LONGEST))
"""How many beginnings each round follows, and for how many tokens."""

_FIRST_TOKENS, _NEXT_TOKENS = 200, 20
_SLACK = 1.0
"""A beginning is followed unless it is further behind the best span, as its score may yet rise."""


@dataclass(frozen=True)
class Span:
    """Its `score` has its `logprob`, its relevance and the bonus for its tokens."""

    score: float
    logprob: float


@dataclass(frozen=True)
class _Branch:
    """The tokens of the sources from `start` on, and the quote that so many of them spell."""

    start: int
    tokens: tuple[int, ...]
    quotes: dict[int, str]
    first_logprob: float
    promise: float


class SpanSearch:
    """`reply` has the tokens so far, up to the mark that opens the quote."""

    def __init__(
        self, scorer: OptionScorer, reply: list[int], sources: QuoteSources, relevance: Relevance
    ) -> None:
        self._scorer, self._reply = scorer, reply
        self._sources, self._relevance = sources, relevance
        self._mark = scorer.tokenizer.encode_onward('"')[0]
        self._longest = min(LONGEST, scorer.job.max_tokens - len(reply) - 4)
        self._found: dict[str, Span] = {}

    async def above(self, bar: float) -> dict[str, Span]:
        """The quotes that score more than `bar`."""
        if self._longest < 1:
            return {}
        (first,) = await self._scorer.distributions(self._reply, [self._mark], _FIRST_TOKENS)
        branches = await asyncio.to_thread(lambda: list(self._branches(dict(first.top))))
        done = 0
        for width, depth in _ROUNDS:
            least = max([bar, *(span.score for span in self._found.values())]) - _SLACK
            alive = (b for b in branches if b.promise > least and len(b.tokens) > done)
            branches, done = heapq.nlargest(width, alive, key=lambda b: b.promise), depth
            stems = list(dict.fromkeys(branch.tokens[:depth] for branch in branches))
            rows = dict(zip(stems, await run_all(map(self._follow, stems)), strict=True))
            branches = [self._note(branch, rows[branch.tokens[:depth]]) for branch in branches]
        return {quote: span for quote, span in self._found.items() if span.score > bar}

    def _branches(self, openers: dict[int, float]) -> Iterator[_Branch]:
        tokenizer, sources = self._scorer.tokenizer, self._sources
        places = []
        for opener, logprob in openers.items():
            opening = tokenizer.token_bytes(opener).decode(errors="ignore")
            for start in islice(sources.starts_of(opening), MOST_OCCURRENCES):
                nearness = self._relevance.nearness(start, start + len(opening))
                places.append((logprob + nearness, start, opener))
        # Some of them are not how the tokenizer would begin the word.
        for promise, start, opener in heapq.nlargest(8 * _ROUNDS[0][0], places):
            spans = sources.spans_from(start, 8 * LONGEST)
            tokens = tokenizer.encode_onward(spell(spans[-1])[1:-1]) if spans else []
            if (tokens := tokens[: self._longest])[:1] == [opener]:
                by_size = {len(spell(span).encode()) - 2: span for span in spans}
                sizes = accumulate(len(tokenizer.token_bytes(token)) for token in tokens)
                quotes = {n: by_size[size] for n, size in enumerate(sizes, 1) if size in by_size}
                yield _Branch(start, tuple(tokens), quotes, openers[opener], promise)

    async def _follow(self, stem: tuple[int, ...]) -> list[TokenLogprobs]:
        """What the model expects after each token."""
        rest = [*stem[1:], self._mark]
        return await self._scorer.distributions([*self._reply, stem[0]], rest, _NEXT_TOKENS)

    def _note(self, branch: _Branch, rows: list[TokenLogprobs]) -> _Branch:
        """Scores its quotes as far as the rows go, and gives it the promise that it has then."""
        totals = list(accumulate([branch.first_logprob, *(row.logprob for row in rows[:-1])]))
        start = end = branch.start
        for count, quote in branch.quotes.items():
            if count <= len(rows):
                logprob, end = totals[count - 1] + self._ending(rows[count - 1]), start + len(quote)
                score = logprob + TOKEN_BONUS * count + self._relevance.of(start, end)
                if quote not in self._found or score > self._found[quote].score:
                    self._found[quote] = Span(score, logprob)
        bonus = TOKEN_BONUS * len(rows) + self._relevance.nearness(start, end)
        return replace(branch, promise=totals[-1] + bonus)

    def _ending(self, row: TokenLogprobs) -> float:
        """The logprob of all tokens that end a string, be it with a full stop of their own."""
        spelling = self._scorer.tokenizer.token_bytes
        ends = (p for token, p in row.top if spelling(token).startswith((b'"', b'."')))
        return math.log(chance) if (chance := sum(map(math.exp, ends))) else -math.inf
