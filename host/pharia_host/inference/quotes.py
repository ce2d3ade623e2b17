"""Searches the sources for the quote that answers a question, which a mask alone often misses."""

import asyncio
import heapq
import json
import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice

from pharia_skill.csi.inference import Message, Role

from ..constraints.json.cursor import Place
from ..constraints.json.grammar import spell
from ..constraints.json.quotes import QuoteSources
from ..constraints.json.shapes import String
from ..engine.client import Engine
from ..engine.jobs import Generate, ScoreTokens, TokenLogprobs
from ..tasks import run_all
from ..text.tokenizer import Tokenizer
from .confidence import logprob_of
from .draft import Increment, JsonPart, ReplyDraft, Revision

_SURE = math.log(0.8)
"""A quote that is this likely stands, whatever the question's words say."""

_LONGEST = 16
"""The tokens of the longest span that is tried. A longer quote is judged by its beginning."""

_ROUNDS = ((20, 3), (5, _LONGEST))
"""How many beginnings each round follows, and for how many tokens."""

_FIRST_TOKENS, _NEXT_TOKENS = 200, 20
_MOST_OCCURRENCES = 100
_SLACK = 1.0
"""A beginning is followed unless it is further behind the best span, as its score may yet rise."""

_NEAR = 12.0
"""The bonus for a span with all of the question's words right beside it."""

_REACH = 100
"""At so many characters, a word counts for about a third."""

_ECHO = 4.0
"""The penalty for a span that has only words of the question."""

_TELLING = 20.0
"""Words that weigh less together, as those of a mere instruction do, earn only part of `_NEAR`."""

_MOST_WORDS = 32
_WORD = re.compile(r"\w+")


def question_in(messages: Sequence[Message], sources: Sequence[str]) -> str:
    """What the user's last message says besides the sources."""
    question = next((m.content or "" for m in reversed(messages) if m.role == Role.User), "")
    for text in filter(None, sources):
        question = question.replace(text, " ")
    return question.strip()


class Relevance:
    """What the words of a question say about where its answer stands in a text, in any language.

    An answer stands near the words that are asked about, and seldom consists of them. A small model
    knows neither well. Both count in units of logprob. The weights were chosen on the development
    half of the accuracy benchmark's XQuAD sample. Making one blocks.
    """

    def __init__(self, question: str, text: str) -> None:
        self._text = text
        self._asked = set(_WORD.findall(question.casefold()))
        starts: dict[str, list[int]] = defaultdict(list)
        for found in _WORD.finditer(text):
            if (word := found[0].casefold()) in self._asked:
                starts[word].append(found.start())
        # Long words and rare ones say the most.
        weighed = [(len(word) / len(own), len(word), own) for word, own in starts.items()]
        self._words = sorted(weighed, reverse=True)[:_MOST_WORDS]
        self._total = max(_TELLING, sum(weight for weight, _, _ in self._words))

    def of(self, start: int, end: int) -> float:
        return self.nearness(start, end) - self._echo(self._text[start:end])

    def nearness(self, start: int, end: int) -> float:
        near = 0.0
        for weight, length, starts in self._words:
            before, after = bisect_left(starts, start), bisect_left(starts, end)
            distance = min(
                start - starts[before - 1] - length if before else math.inf,
                starts[after] - end if after < len(starts) else math.inf,
            )
            near += weight * math.exp(-max(distance, 0) / _REACH)
        return _NEAR * near / self._total

    def _echo(self, quote: str) -> float:
        words = _WORD.findall(quote.casefold())
        asked = sum(len(word) for word in words if word in self._asked)
        return _ECHO * asked / max(sum(map(len, words)), 1)


@dataclass(frozen=True)
class _Branch:
    """The tokens of the sources from `start` on, and the quote that so many of them spell."""

    start: int
    tokens: tuple[int, ...]
    quotes: dict[int, str]
    first_logprob: float
    promise: float


class SpanSearch:
    """Searches the sources for the span that answers a question, where the model was not sure.

    The likeliest first token often opens a sentence that restates the question, which the mask then
    turns into the wrong words of the source. The span that is best as a whole may begin elsewhere.
    """

    def __init__(self, engine: Engine, tokenizer: Tokenizer, job: Generate, question: str) -> None:
        self._engine, self._tokenizer, self._job = engine, tokenizer, job
        self._question = question
        self._mark = tokenizer.encode_onward('"')[0]
        self._decided: set[str] = set()

    def may_revise(self, draft: ReplyDraft) -> bool:
        return any(self._open_quote(part, part.cursor.place) for part in draft.parts[-1:])

    async def review(self, draft: ReplyDraft, added: Increment) -> Revision | None:
        due = [(part, value.place, value.start, value.end) for part, value in added.values]
        for part in draft.parts[-1:]:
            start = part.cursor.string
            if start is not None and len(draft.tokens) - draft.before_json(part, start) > _LONGEST:
                due.append((part, part.cursor.place, start, part.cursor.read))
        for part, place, start, end in due:
            if (shape := self._open_quote(part, place)) and part.cursor.text[start] == '"':
                self._decided.add(part.pointer + place.pointer)
                if revision := await self._reconsider(draft, part, shape, start, end):
                    return revision
        return None

    def _open_quote(self, part: JsonPart, place: Place) -> String | None:
        """The one kind of string that an undecided value can be, if that is any quote. A question
        says nothing about one item of a list."""
        if part.offset is None or part.pointer + place.pointer in self._decided:
            return None
        within = place
        while within.parent and within.key is not None:
            within = within.parent
        match [leaf for leaf in place.expected if isinstance(leaf, String)]:
            case [String(sources=QuoteSources(exact=False)) as quote] if not within.parent:
                return quote
        return None

    async def _reconsider(
        self, draft: ReplyDraft, part: JsonPart, shape: String, start: int, end: int
    ) -> Revision | None:
        assert shape.sources and part.offset is not None
        sources, text, is_whole = shape.sources, part.cursor.text, part.cursor.string != start
        if (logprob := logprob_of(draft, part, start + 1, end)) >= _SURE:
            return None
        written = " ".join(json.loads(text[start:end] + '"' * (not is_whole)).split())
        relevance = await asyncio.to_thread(Relevance, self._question, sources.flat)

        def own_relevance() -> float:
            starts = islice(sources.starts_of(written), _MOST_OCCURRENCES)
            return max((relevance.of(at, at + len(written)) for at in starts), default=0.0)

        bar = logprob + await asyncio.to_thread(own_relevance)
        kept = draft.before(at := part.offset + start + 1)
        reply = [token.id for token in draft.tokens[:kept]]
        reply += self._tokenizer.encode_onward(draft.text[draft.end_of(kept) : at])
        scores = await self._search(reply, sources, relevance, bar)
        lengths = range(shape.min_length, (shape.max_length or len(sources.flat)) + 1)
        fitting = [q for q in scores if len(q) in lengths and spell(q) not in text[:start]]
        best = max(fitting, key=scores.__getitem__, default=written)
        if best == written or scores[best] <= bar:
            return None
        # The model's token for the closing mark took in what follows, and that still holds.
        return Revision(at, spell(best)[1:] + draft.text[part.offset + end :] * is_whole)

    async def _search(
        self, reply: list[int], sources: QuoteSources, relevance: Relevance, bar: float
    ) -> dict[str, float]:
        """A beam search after the mark that opens the quote. It gives the scores of some spans."""
        scores: dict[str, float] = {}
        # The closing mark, and what it takes in, have to fit too.
        if (longest := min(_LONGEST, self._job.max_tokens - len(reply) - 4)) < 1:
            return scores

        def advance(branch: _Branch, rows: list[TokenLogprobs]) -> _Branch:
            totals = list(accumulate([branch.first_logprob, *(row.logprob for row in rows[:-1])]))
            start = end = branch.start
            for count, quote in branch.quotes.items():
                if count <= len(rows):
                    end = start + len(quote)
                    score = totals[count - 1] + self._ending(rows[count - 1])
                    score += relevance.of(start, end)
                    scores[quote] = max(score, scores.get(quote, score))
            return replace(branch, promise=totals[-1] + relevance.nearness(start, end))

        (first,) = await self._score(reply, [self._mark], _FIRST_TOKENS)
        begun = self._branches(dict(first.top), sources, relevance, longest)
        branches, done = await asyncio.to_thread(lambda: list(begun)), 0
        for width, depth in _ROUNDS:
            least = max([bar, *scores.values()]) - _SLACK
            alive = (b for b in branches if b.promise > least and len(b.tokens) > done)
            branches, done = heapq.nlargest(width, alive, key=lambda b: b.promise), depth
            stems = list(dict.fromkeys(branch.tokens[:depth] for branch in branches))
            following = (
                self._score([*reply, opener], [*rest, self._mark], _NEXT_TOKENS)
                for opener, *rest in stems
            )
            rows = dict(zip(stems, await run_all(following), strict=True))
            branches = [advance(branch, rows[branch.tokens[:depth]]) for branch in branches]
        return scores

    def _branches(
        self, openers: dict[int, float], sources: QuoteSources, relevance: Relevance, longest: int
    ) -> Iterator[_Branch]:
        tokenizer, places = self._tokenizer, []
        for opener, logprob in openers.items():
            opening = tokenizer.token_bytes(opener).decode(errors="ignore")
            for start in islice(sources.starts_of(opening), _MOST_OCCURRENCES):
                nearness = relevance.nearness(start, start + len(opening))
                places.append((logprob + nearness, start, opener))
        # Some of them are not how the tokenizer would begin the word.
        for promise, start, opener in heapq.nlargest(8 * _ROUNDS[0][0], places):
            spans = sources.spans_from(start, 8 * _LONGEST)
            tokens = tokenizer.encode_onward(spell(spans[-1])[1:-1])[:longest] if spans else []
            if tokens[:1] == [opener]:
                by_size = {len(spell(span).encode()) - 2: span for span in spans}
                sizes = accumulate(len(tokenizer.token_bytes(token)) for token in tokens)
                quotes = {n: by_size[size] for n, size in enumerate(sizes, 1) if size in by_size}
                yield _Branch(start, tuple(tokens), quotes, openers[opener], promise)

    async def _score(self, reply: list[int], tokens: list[int], top: int) -> list[TokenLogprobs]:
        """For each of the `tokens` after `reply`: its logprob, and the likeliest in its place."""
        job, before = self._job, self._job.prompt + reply
        score = ScoreTokens(
            job.model, before + tokens, len(before), top, [], job.caller, job.images
        )
        return (await self._engine.score(score)).tokens

    def _ending(self, row: TokenLogprobs) -> float:
        """The logprob of all tokens that end a string, be it with a full stop of their own."""
        spelling = self._tokenizer.token_bytes
        ends = (p for token, p in row.top if spelling(token).startswith((b'"', b'."')))
        return math.log(chance) if (chance := sum(map(math.exp, ends))) else -math.inf
