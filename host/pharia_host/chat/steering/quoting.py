"""Reconsiders a quote that the model was not sure of.

The likeliest first token often opens a sentence that restates the question, which the mask then
turns into the wrong words of the source. The span that is best as a whole may begin elsewhere.
"""

import asyncio
import json
import math
from itertools import islice

from ...constraints.json.cursor import Place
from ...constraints.json.grammar import spell
from ...constraints.json.shapes import String
from .declining import may_decline
from .draft import Increment, JsonPart, ReplyDraft, Revision, chosen_logprob
from .relevance import Relevance
from .span_search import LONGEST, MOST_OCCURRENCES, TOKEN_BONUS, SpanSearch
from .weighing import OptionScorer

_SURE = math.log(0.5)
"""No other quote can be likelier."""


class Quoter:
    """A quote of more than `LONGEST` tokens is judged by its beginning, and then streams."""

    def __init__(self, scorer: OptionScorer) -> None:
        self.confidence: dict[str, float] = {}
        self._scorer = scorer
        self._decided: set[str] = set()
        self._relevance: dict[str, Relevance] = {}

    def holds(self, draft: ReplyDraft) -> bool:
        return any(self._is_open(part, part.cursor.place) for part in draft.parts[-1:])

    async def review(self, draft: ReplyDraft, added: Increment) -> Revision | None:
        due = [(part, value.place, value.start, value.end) for part, value in added.values]
        for part in draft.parts[-1:]:
            start, place = part.cursor.string, part.cursor.place
            # One that may yet give way to null has to be judged as the model wrote it.
            if start is None or may_decline(place.expected):
                continue
            if len(draft.tokens) - draft.before_json(part, start) > LONGEST:
                due.append((part, place, start, part.cursor.read))
        for part, place, start, end in due:
            if self._is_open(part, place) and part.cursor.text[start] == '"':
                self._decided.add(part.pointer + place.pointer)
                if revision := await self._weigh(draft, part, place, start, end):
                    return revision
        return None

    def _is_open(self, part: JsonPart, place: Place) -> bool:
        if part.offset is None or not _free_quote(place):
            return False
        return part.pointer + place.pointer not in self._decided

    async def _weigh(
        self, draft: ReplyDraft, part: JsonPart, place: Place, start: int, end: int
    ) -> Revision | None:
        scorer, shape, text = self._scorer, _free_quote(place), part.cursor.text
        if part.offset is None or not shape or not (sources := shape.sources):
            return None
        is_whole = part.cursor.string != start
        written = json.loads(text[start:end] + '"' * (not is_whole))
        tokens = draft.tokens_of(part, start + 1, end)
        # The question says nothing about one item of a list.
        question = "" if place.keys is None else scorer.state
        if question not in self._relevance:
            self._relevance[question] = await asyncio.to_thread(Relevance, question, sources)
        relevance, logprob = self._relevance[question], chosen_logprob(tokens)
        if logprob - relevance.echo(written) >= _SURE:
            return None

        def own_relevance() -> float:
            starts = islice(sources.starts_of(written), MOST_OCCURRENCES)
            return max((relevance.of(at, at + len(written)) for at in starts), default=0.0)

        bar = logprob + TOKEN_BONUS * (len(tokens) - is_whole)
        bar += await asyncio.to_thread(own_relevance)
        kept = draft.before(at := part.offset + start + 1)
        reply = [token.id for token in draft.tokens[:kept]]
        reply += scorer.tokenizer.encode_onward(draft.text[draft.end_of(kept) : at])
        found = await SpanSearch(scorer, reply, sources, relevance).above(bar)
        lengths = range(shape.min_length, (shape.max_length or len(sources.joined)) + 1)
        quotes = [q for q in found if len(q) in lengths and spell(q) not in text[:start]]
        picked, _ = scorer.pick([bar, *(found[quote].score for quote in quotes)], kept)
        if not picked or (quote := quotes[picked - 1]) == written:
            return None
        self.confidence[part.pointer + place.pointer] = math.exp(found[quote].logprob)
        # The model's token for the closing mark took in what follows, and that still holds.
        return Revision(at, spell(quote)[1:] + draft.text[part.offset + end :] * is_whole)


def _free_quote(place: Place) -> String | None:
    """The one kind of string that a value can be, if that is any quote of a fitting length."""
    match [leaf for leaf in place.expected if isinstance(leaf, String)]:
        case [String(patterns=(), excluded_patterns=(), excluded=()) as text] if text.sources:
            return text
    return None
