"""Speculative decoding without a draft model.

Draft tokens go through the model together with the token before them, and the step samples after
each. What it samples after a draft counts only if it sampled the draft itself, so no text changes.
The `Proposer` drafts for one reply, and the `Speculator` picks the drafts that pay.
"""

from __future__ import annotations

import contextlib
import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from cachetools import LRUCache

from ..errors import InvalidRequest
from .grammars import Matcher, Vocabulary
from .scheduler import DRAFT_ROWS, Scheduler, TokenChunk
from .tasks import Generating, Task

MOST_REPLIES = 32
"""With more replies under way, a step is full enough, and proposing would only hold it up."""

_MATCH_LENGTHS = (2, 3, 4, 6, 9, 14, 24)
"""In bytes, since a word has other tokens after a quotation mark than after a space."""

_LOOKAHEAD = 32
"""The bytes that are tokenised to find the first token among them."""

_OFFERS_AVERAGED = 60
"""A hit rate is that of about so many recent offers."""

_FIELDS_KEPT = 4096

_IRREGULAR_SIZES = 64
"""Kernels work on several tokens at once, so up to this size a fourth token may cost less than a
third, and a seventeenth far more than a sixteenth. Beyond it, a line fits."""

_LONGEST_TIMED = 128
"""A longer step is mostly prompt, whose tokens need no logits."""


class Speculator:
    """Adds draft tokens to a planned step, up to `most` for each reply.

    Unless a network is `precise`, the size of a step changes its rounding enough to tip a near
    tie. Sizes follow the clock, so there a reply that has a seed, and is to be repeatable, takes
    no drafts.
    """

    def __init__(self, vocabulary: Vocabulary | None, most: int, *, precise: bool) -> None:
        self.costs = StepCosts()
        self._vocabulary = vocabulary
        self._most = most
        self._precise = precise
        self._history = DraftHistory()
        self._proposers: dict[Task, Proposer] = {}

    def forget(self, task: Task) -> None:
        self._proposers.pop(task, None)

    def extend(
        self, chunks: list[TokenChunk[Task]], scheduler: Scheduler[Task]
    ) -> list[TokenChunk[Task]]:
        replies = [c.sequence for c in chunks if c.rows and isinstance(c.sequence, Generating)]
        size = sum(chunk.size for chunk in chunks)
        room = min(DRAFT_ROWS, scheduler.budget.step_tokens - size + len(replies))
        forced: dict[Generating, list[int]] = {}
        for task in replies:
            forced[task] = task.forced_ahead(room)
            room -= len(forced[task])
            size += len(forced[task])
        drafts: dict[Generating, list[Draft]] = {}
        # Only pages can take a wrong draft back.
        if self._most and scheduler.budget.rewinds and 0 < len(replies) <= MOST_REPLIES:
            drafts = self._worthwhile(self._propose(forced, room), len(replies), size, room)

        def lengthen(chunk: TokenChunk[Task]) -> TokenChunk[Task]:
            task = chunk.sequence
            if not isinstance(task, Generating) or not (forced.get(task) or drafts.get(task)):
                return chunk
            ahead = [(token, True) for token in forced[task]]
            for draft in drafts.get(task, ()):
                ahead += [(token, at > 0) for at, token in enumerate(draft.tokens)]
            longer = scheduler.lengthen(chunk, len(ahead))
            task.add_drafts(ahead[: longer.end - chunk.end])
            return longer

        return list(map(lengthen, chunks))

    def _propose(
        self, forced: dict[Generating, list[int]], room: int
    ) -> list[tuple[Generating, Draft]]:
        if self._vocabulary is None:
            return []
        # A draft pays if it is right more often than its share of a sampled token's cost. Some
        # sizes cost less than the slope says.
        floor = max(0.1, 0.6 * self.costs.slope * len(forced) / self.costs(len(forced)))
        proposed = []
        for task, tokens in forced.items():
            if task.costly or (task.job.sampling.seed is not None and not self._precise):
                continue
            if task not in self._proposers:
                self._proposers[task] = Proposer(task, self._vocabulary, self._history)
            most = min(self._most, room, task.longest - len(task.tokens) - len(tokens) - 1)
            drafts = self._proposers[task].propose(tokens, most, floor)
            proposed += [(task, draft) for draft in drafts]
        return proposed

    def _worthwhile(
        self, proposed: list[tuple[Generating, Draft]], replies: int, size: int, room: int
    ) -> dict[Generating, list[Draft]]:
        """The likeliest drafts, as many as give the most sampled tokens for the time."""
        ranked = sorted(proposed, key=lambda pair: -pair[1].chance)
        # Prompts, and the forced tokens after a right draft, would be computed in any case.
        unavoidable = self.costs(size) - self.costs(replies)
        best, count = replies / self.costs(replies), 0
        sampled, added = float(replies), 0
        for number, (_, draft) in enumerate(ranked, 1):
            if (added := added + len(draft.tokens)) > room:
                break
            sampled += draft.chance
            unavoidable += draft.chance * (len(draft.tokens) - 1) * self.costs.slope
            speed = sampled / max(self.costs(size + added) - unavoidable, 0.5)
            if speed > best:
                best, count = speed, number
        chosen = defaultdict(list)
        for task, draft in ranked[:count]:
            chosen[task].append(draft)
        return chosen


class Draft(NamedTuple):
    """One drafted token, and those that the grammar then forces. `chance` is that of this draft
    and all before it."""

    tokens: list[int]
    chance: float


class _Offer(NamedTuple):
    """A token, or text whose first token is meant."""

    what: int | bytes
    situation: Hashable
    prior: float


class _Cursor(NamedTuple):
    """The last `matched` bytes of the text also stand before `source`, and the last `streak`
    tokens went on from there. `field` is the last forced tokens, `place` tokens ago."""

    source: int = 0
    matched: int = 0
    streak: int = 0
    field: tuple[int, ...] = ()
    place: int = 0


class Proposer:
    """Drafts how one reply goes on: from its grammar, from text that it repeats, and from how the
    same field ended the last time.

    Each offer is compared with what the model then wrote, whether or not it was tried. So hit
    rates are learned at no cost, and stay known while nothing is drafted.
    """

    def __init__(self, task: Generating, vocabulary: Vocabulary, history: DraftHistory) -> None:
        self._task = task
        self._owner = task.caller.namespace, task.job.adapter
        self._vocabulary = vocabulary
        self._history = history
        self._text = bytearray(vocabulary.text(task.tokens[: task.prompt_length]))
        self._read = task.prompt_length
        self._cursor = _Cursor()
        self._path: list[int] = []
        self._offers: dict[int, list[_Offer]] = {}

    def propose(self, forced: list[int], most: int, floor: float) -> list[Draft]:
        """Up to `most` tokens to follow the `forced` ones, while their chance exceeds `floor`."""
        self._catch_up()
        length, drafts = len(self._text), []
        # The reply itself may never go where the grammar gives up.
        with contextlib.suppress(InvalidRequest):
            for draft in self._walk(forced, most, floor):
                drafts.append(draft)
        del self._text[length:]
        return drafts

    def _walk(self, forced: list[int], most: int, floor: float) -> Iterator[Draft]:
        matcher = own = self._task.matcher
        cursor, chance, most = self._cursor, 1.0, most + len(forced)
        self._path, self._offers = list(forced), {}
        for token in forced:
            cursor = self._advance(cursor, token, forced=True)
            if matcher:
                matcher = matcher.copy() if matcher is own else matcher
                matcher.consume(token)
        while True:
            offers = self._offers[self._read + len(self._path)] = self._offer(cursor, matcher)
            if not (best := self._best(offers, matcher, floor / chance)):
                return
            token, rate = best
            tokens, chance = [token], chance * rate
            if matcher:
                matcher = matcher.copy() if matcher is own else matcher
                matcher.consume(token)
                tokens += matcher.fast_forward(most - len(self._path))
            self._path += tokens
            ends = tokens[-1] in self._task.job.stop_tokens or (matcher and matcher.finished)
            # A draft pays only by the token that is sampled after it.
            if ends or len(self._path) > most:
                return
            yield Draft(tokens, chance)
            for at, token in enumerate(tokens):
                cursor = self._advance(cursor, token, forced=at > 0)

    def _offer(self, cursor: _Cursor, matcher: Matcher | None) -> list[_Offer]:
        offers = []
        ahead = bytes(self._text[cursor.source : cursor.source + _LOOKAHEAD * bool(cursor.matched)])
        # A value tends to end where the words that it copies do.
        kind = 0 if not ahead else 1 if ahead[:1].isalnum() else 2 if ahead[:1] == b" " else 3
        streak = bisect((1, 2, 4, 8, 16), cursor.streak)
        if ahead:
            within = min(cursor.place, 2) if matcher else None
            situation = ("copy", kind, streak, bisect((5, 14), cursor.matched), within)
            offers.append(_Offer(ahead, situation, (cursor.streak + 0.3) / (cursor.streak + 2.3)))
        if matcher is None:
            return offers
        # The end of forced text, such as the quote that opens a string, is left to the model,
        # which may want a longer token that starts with it. Mostly it does not.
        if pending := matcher.pending():
            offers.append(_Offer(pending, ("pending", pending[:2]), 0.7))
        if closer := self._history.closers.get((self._owner, cursor.field)):
            due = max(-2, min(cursor.place - closer.place, 1))
            situation = ("close", kind, streak > 0, due, min(cursor.place, 2))
            offers.append(_Offer(closer.token, situation, 0.5 if due >= 0 else 0.1))
        return offers

    def _best(
        self, offers: list[_Offer], matcher: Matcher | None, floor: float
    ) -> tuple[int, float] | None:
        rated = [(self._history.hit_rate(o.situation, o.prior), o.what) for o in offers]
        for rate, what in sorted(rated, key=lambda pair: -pair[0]):
            if rate < floor:
                break
            token = self._token(what)
            if token is not None and (matcher is None or matcher.allows(token)):
                return token, rate
        return None

    def _token(self, what: int | bytes) -> int | None:
        return what if isinstance(what, int) else self._vocabulary.first_token(what)

    def _catch_up(self) -> None:
        """Reads what the reply has gained, and learns from it."""
        task, start = self._task, self._read
        for position, token in enumerate(task.tokens[start:], start):
            for what, situation, prior in self._offers.get(position, ()):
                likely = isinstance(what, int) or what.startswith(self._vocabulary.text([token]))
                self._history.record(situation, prior, likely and self._token(what) == token)
            if self._path[position - start : position - start + 1] != [token]:
                self._offers = {}
            forced, cursor = position in task.forced, self._cursor
            if forced and cursor.place:
                closer = _Closer(task.tokens[position - 1], cursor.place - 1)
                self._history.closers[self._owner, cursor.field] = closer
            self._cursor = self._advance(cursor, token, forced=forced)
        self._read = len(task.tokens)

    def _advance(self, cursor: _Cursor, token: int, *, forced: bool) -> _Cursor:
        piece = self._vocabulary.text([token])
        self._text += piece
        if cursor.matched and self._text.startswith(piece, cursor.source):
            source, matched = cursor.source + len(piece), cursor.matched + len(piece)
            streak = cursor.streak + 1
        else:
            (source, matched), streak = self._longest_match(), 0
        if forced:
            field = () if cursor.place else cursor.field[-3:]
            return _Cursor(source, matched, 0, (*field, token), 0)
        return _Cursor(source, matched, streak, cursor.field, cursor.place + 1)

    def _longest_match(self) -> tuple[int, int]:
        """Where the end of the text last stood before, and how much of it."""
        source, matched, limit = 0, 0, len(self._text) - 1
        for length in _MATCH_LENGTHS:
            if (start := self._text.rfind(self._text[-length:], 0, limit)) < 0:
                break
            source = limit = start + length
            matched = length
        return source, matched


class _Closer(NamedTuple):
    """The token that ended a free stretch of a constrained reply, and its place in the stretch."""

    token: int
    place: int


class DraftHistory:
    """What a model's replies have shown so far about which drafts are accepted."""

    def __init__(self) -> None:
        self._rates: dict[Hashable, tuple[float, int]] = {}
        self.closers: LRUCache[Hashable, _Closer] = LRUCache(_FIELDS_KEPT)

    def hit_rate(self, situation: Hashable, prior: float) -> float:
        return self._rates.get(situation, (prior, 0))[0]

    def record(self, situation: Hashable, prior: float, hit: bool) -> None:
        # The prior counts as two offers.
        rate, count = self._rates.get(situation, (prior, 2))
        count = min(count + 1, _OFFERS_AVERAGED)
        self._rates[situation] = rate + (hit - rate) / count, count


class StepCosts:
    """What a step costs by its number of tokens, learned from the steps that run anyway.

    It learns only from the ratio of one step to the next, since a busy machine or a long context
    slows both alike.
    """

    def __init__(self) -> None:
        # What a further token adds to a step of one. Too low a start only makes it try drafts.
        self.slope = 0.05
        self._log_excess = defaultdict[int, float](float)
        self._seen = defaultdict[int, int](int)
        self._last: tuple[int, float] | None = None

    def __call__(self, tokens: int) -> float:
        return self._line(tokens) * math.exp(self._log_excess.get(tokens, 0))

    def observe(self, tokens: int, seconds: float) -> None:
        last, self._last = self._last, (tokens, seconds)
        for size in self._log_excess:
            self._log_excess[size] *= 0.999  # So that a size which once looked slow is tried again.
        if last is None or last[0] == tokens or max(last[0], tokens) > _LONGEST_TIMED:
            return
        before, measured = last[0], math.log(seconds / last[1])

        def error() -> float:
            return max(-0.5, min(measured - math.log(self(tokens) / self(before)), 0.5))

        # The gradient of that ratio by the slope, both as logarithms.
        gradient = self.slope * (
            (tokens - 1) / self._line(tokens) - (before - 1) / self._line(before)
        )
        self._seen[0] += 1
        self.slope *= math.exp(max(0.3, 12 / (self._seen[0] + 2)) * gradient * error())
        self.slope = max(0.005, min(self.slope, 1))
        left = error()
        for size, sign in ((tokens, 1), (before, -1)):
            if 1 < size <= _IRREGULAR_SIZES:
                self._seen[size] += 1
                self._log_excess[size] += sign * left / min(self._seen[size] + 1, 10)

    def _line(self, tokens: int) -> float:
        return 1 + self.slope * (tokens - 1)
