"""Reconsiders an option of an enum, or a tool's name, that the model was not sure of.

Under a mask the first token decides: a model that starts on a word which is not on offer ends up
with whichever option begins alike.
"""

import asyncio
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pharia_skill.csi.inference import Tool

from ...constraints.json.cursor import Place, Value
from .draft import Increment, JsonPart, ReplyDraft, Revision
from .options import options_of
from .weighing import OptionScorer, best, in_words, mentions

SURE = 0.7
"""An option stands if the model gave it this probability, before the mask."""

CLEAR_LEAD = 3.0
"""A tool whose name is ahead by this logprob wins, since descriptions take many tokens to score."""

FINALISTS = 6
_MOST_GAINS = 100
TOOL_QUESTION = "What function is needed?"


@dataclass(frozen=True)
class _Choice:
    """The reply has the option numbered `written` at the offset `at`, and then `after`.

    An option's gain is that of its wording as the answer to `question`. Gains are not needed if
    one option is likelier than all others by `clear_lead`.
    """

    at: int
    spellings: list[str]
    written: int
    after: str
    question: str | None
    wordings: list[str]
    clear_lead: float = math.inf


class Chooser:
    """`tools` are those among which a call's name may be revised."""

    def __init__(self, scorer: OptionScorer, tools: Sequence[Tool]) -> None:
        self.confidence: dict[str, float] = {}
        self._scorer = scorer
        self._tools = tools
        self._decided: set[int] = set()

    def holds(self, draft: ReplyDraft) -> bool:
        part = draft.parts[-1] if draft.parts else None
        return bool(part and part.offset is not None and options_of(part.cursor.place.expected))

    async def review(self, draft: ReplyDraft, added: Increment) -> Revision | None:
        for part in added.calls if len(self._tools) > 1 else ():
            choice = self._of_tool(draft, part)
            if choice and choice.at not in self._decided:
                revision, _ = await self._weigh(draft, choice)
                if revision:
                    return revision
        for part, value in added.values:
            if (choice := self._of_value(draft, part, value)) and choice.at not in self._decided:
                revision, share = await self._weigh(draft, choice)
                self.confidence[part.pointer + value.place.pointer] = share
                if revision:
                    return revision
        return None

    def _of_tool(self, draft: ReplyDraft, part: JsonPart) -> _Choice | None:
        names = [tool.name for tool in self._tools]
        name = part.call.name if part.call else None
        # The parser knows a name only once it has ended, and the markup may spell it too.
        start = draft.end_of(part.markup)
        found = re.search(rf"(?<![\w-]){re.escape(name or '')}(?![\w-])", draft.text[start:])
        if not found or name not in names or draft.text.count(name, start) > 1:
            return None
        at, end = start + found.start(), start + found.end()
        written = names.index(name)
        if _probability(draft, at, end + _begins_another(names, written)) >= SURE:
            return None
        after = draft.text[end : draft.end_of(draft.before(end) + 1)]
        after = "" if after in self._scorer.tokenizer.markers else after
        # The request as a whole cannot tell which tool comes second.
        question = TOOL_QUESTION if part is draft.parts[0] else None
        wordings = list(map(wording, self._tools))
        return _Choice(at, names, written, after, question, wordings, CLEAR_LEAD)

    def _of_value(self, draft: ReplyDraft, part: JsonPart, value: Value) -> _Choice | None:
        if part.offset is None or not (options := options_of(value.place.expected)):
            return None
        spellings, at, end = list(options), part.offset + value.start, part.offset + value.end
        if (written := draft.text[at:end]) not in options:
            return None
        index, quoted = spellings.index(written), written.startswith('"')
        # What ends an option mostly says what comes next, so it counts only where it has to.
        last = end - quoted + _begins_another(spellings, index)
        if (probability := _probability(draft, at + quoted, last)) >= SURE:
            return None
        wordings = ["unknown" if o is None else in_words(str(o)) for o in options.values()]
        if probability >= SURE / 2 and len(options) <= _MOST_GAINS:
            state = self._scorer.state
            if [n for n, words in enumerate(wordings) if mentions(state, words)] == [index]:
                return None
        return _Choice(at, spellings, index, draft.text[end:], _question(value.place), wordings)

    async def _weigh(self, draft: ReplyDraft, choice: _Choice) -> tuple[Revision | None, float]:
        self._decided.add(choice.at)
        scorer, kept = self._scorer, draft.before(choice.at)
        reply = [token.id for token in draft.tokens[:kept]]
        lead = draft.text[draft.end_of(kept) : choice.at]
        answers = await asyncio.to_thread(
            lambda: [
                scorer.tokenizer.encode_onward(lead + s + choice.after) for s in choice.spellings
            ]
        )
        # An option that would not fit could not be finished, nor perhaps be scored.
        fit = [n for n, own in enumerate(answers) if kept + len(own) <= scorer.job.max_tokens]
        if choice.written not in fit:
            return None, 0.0

        async def likelihoods(options: list[int], tokens: int | None = None) -> list[float]:
            found = await scorer.logprobs(reply, [answers[n][:tokens] for n in options])
            return list(map(sum, found))

        async def gains(options: list[int]) -> list[float]:
            wordings = [choice.wordings[n] for n in options]
            found = await scorer.gains(choice.question, wordings) if choice.question else None
            return found or []

        def narrowed(weights: Sequence[float], count: int) -> list[int]:
            return sorted({choice.written, *(fit[at] for at in best(weights, count))})

        if len(fit) > (most := _MOST_GAINS if choice.question else 2 * FINALISTS):
            # A string's first token is mostly its quote, so two are needed to tell.
            fit = narrowed(await likelihoods(fit, 2), most // 2)
        if len(fit) > FINALISTS and (found := await gains(fit)):
            gained, fit = dict(zip(fit, found, strict=True)), narrowed(found, FINALISTS)
            weights = [own + gained[n] for n, own in zip(fit, await likelihoods(fit), strict=True)]
        else:
            weights = await likelihoods(fit)
            if _lead(weights) < choice.clear_lead and (found := await gains(fit)):
                weights = [own + gain for own, gain in zip(weights, found, strict=True)]
        picked, share = scorer.pick(weights, kept)
        if fit[picked] == choice.written:
            return None, share
        return Revision(choice.at, _insertion(choice, fit[picked])), share


def _lead(weights: Sequence[float]) -> float:
    first, second, *_ = sorted([*weights, -math.inf], reverse=True)
    return first - second


def wording(tool: Tool) -> str:
    return in_words(tool.name) + (f" ({tool.description})" if tool.description else "")


def _question(place: Place) -> str | None:
    """The request as a whole says nothing about one item of a list."""
    if (keys := place.keys) is None:
        return None
    return f"What is the {' '.join(map(in_words, keys)) or 'answer'}?"


def _probability(draft: ReplyDraft, start: int, end: int) -> float:
    return math.exp(sum(token.likelihood.logprob for token in draft.tokens_between(start, end)))


def _begins_another(spellings: list[str], number: int) -> bool:
    stem = spellings[number].removesuffix('"')
    return sum(other.startswith(stem) for other in spellings) > 1


def _insertion(choice: _Choice, number: int) -> str:
    """A closing quote is left to the model, whose token for it takes in what follows."""
    spelling = choice.spellings[number]
    if not _begins_another(choice.spellings, number):
        return spelling.removesuffix('"')
    return spelling if spelling.endswith('"') else spelling + choice.after[:1]
