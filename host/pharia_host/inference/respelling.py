"""Writes amounts, dates and times as their schema demands, and quotes as their source has them,
however a model spelled them.

It works on a reply's events, so it serves local and remote models, answers and calls alike. Only
the value that is being written is held back. Logprobs and confidence stay those of the spelling.
"""

import datetime
import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from pharia_skill.csi.errors import BAD_REPLY
from pharia_skill.csi.inference import (
    Assessment,
    ChatEvent,
    Distribution,
    FinishReason,
    MessageAppend,
    ToolCallChunk,
    ToolCallEvent,
)

from ..constraints.contract import Contract
from ..constraints.json.cursor import JsonCursor, Place, Value
from ..constraints.json.grammar import allows, spell
from ..constraints.json.quotes import QuoteSources
from ..constraints.json.schema import Schema
from ..constraints.json.shapes import Literals, Number, String
from ..constraints.written.loosening import DATES, MOMENTS, TIMES
from ..constraints.written.source import PLAIN_NUMBER, Source
from ..errors import Unsatisfied

# The grammar bounds the digits of a number, where a schema may allow more.
_MOST_DIGITS = 15


def needs_respelling(contract: Contract) -> bool:
    schemas = (
        one for one in (contract.answer, *contract.tools.values()) if isinstance(one, Schema)
    )
    quoted = (schema.check.sources for schema in schemas)
    return bool(contract.source) or any(own and own.needs_restoring for own in quoted)


async def respelled(
    events: AsyncGenerator[ChatEvent, None], contract: Contract
) -> AsyncGenerator[ChatEvent, None]:
    """Raises `Unsatisfied` for a value with two readings, or one that its schema rules out."""

    def begin(schema: object) -> _Respeller | None:
        if not isinstance(schema, Schema):
            return None
        return _Respeller(JsonCursor(schema.shape), contract.source)

    answer = begin(contract.answer)
    calls: dict[int, _Respeller | None] = {}
    logprobs: list[Distribution] = []
    assessments: list[Assessment] = []
    async with aclosing(events):
        async for event in events:
            match event:
                case MessageAppend(text, more) if answer:
                    logprobs += more
                    if text := answer.feed(text):
                        yield MessageAppend(text, logprobs)
                        logprobs = []
                case ToolCallEvent(chunks):
                    passed = []
                    for chunk in chunks:
                        if chunk.name:
                            calls[chunk.index] = begin(contract.tools.get(chunk.name))
                        if (call := calls.get(chunk.index)) and chunk.arguments:
                            chunk = replace(chunk, arguments=call.feed(chunk.arguments))
                        passed += [chunk] if chunk.arguments or chunk.name or chunk.id else []
                    if passed:
                        yield ToolCallEvent(passed)
                case Assessment():
                    assessments.append(event)
                case FinishReason():
                    rest = answer.end(event == FinishReason.STOP) if answer else ""
                    if rest or logprobs:
                        yield MessageAppend(rest, logprobs)
                    for index, call in calls.items():
                        if call and (rest := call.end(False)):
                            yield ToolCallEvent([ToolCallChunk(index, arguments=rest)])
                    for assessment in assessments:
                        yield assessment
                    yield event
                case _:
                    yield event


@dataclass
class _Respeller:
    """Respells one JSON text. Its first `passed` characters have gone out."""

    cursor: JsonCursor
    source: Source | None
    passed: int = 0
    dates: set[datetime.date] = field(default_factory=set)
    is_json: bool = True

    def feed(self, text: str) -> str:
        cursor, pieces = self.cursor, []
        try:
            for value in cursor.feed(text) if self.is_json else ():
                if _is_held(value.place) and value.start >= self.passed:
                    pieces += [cursor.text[self.passed : value.start], self._value(value)]
                    self.passed = value.end
        except ValueError:
            # Another server may send anything, and the final check says what is wrong with it.
            self.is_json, text = False, ""
        end = len(cursor.text)
        if self.is_json and _is_held(cursor.place):
            end = cursor.read if cursor.string is None else cursor.string
        pieces += [cursor.text[self.passed : end], "" if self.is_json else text]
        self.passed = max(self.passed, end)
        return "".join(pieces)

    def end(self, is_whole: bool) -> str:
        """What is still held. A value that was cut off goes out as it was written."""
        if not self.is_json or self.passed == len(self.cursor.text):
            return ""
        done = self.feed("\n") if is_whole else ""
        return (done + self.cursor.text[self.passed :]).removesuffix("\n" * is_whole)

    def _value(self, value: Value) -> str:
        spelled, place = self.cursor.text[value.start : value.end], value.place
        if spelled[0] == '"' and (restored := _restored(place, spelled)):
            return restored
        leaves = _strict_leaves(place)
        if not self.source or spelled[0] in "[{tfn" or _is_option(place, spelled):
            return spelled
        quoted = spelled[0] == '"'
        text = json.loads(spelled, strict=False) if quoted else spelled
        meant = [(leaf, one) for leaf in leaves for one in self._meant(text, leaf, leaves, quoted)]
        if fitting := [one for leaf, one in meant if allows(leaf, one)]:
            return spelled if spelled in fitting else fitting[0]
        # A value of the model's own goes on to the final check, and may be sampled again.
        is_plain = PLAIN_NUMBER.fullmatch(text) or any(one == spelled for _, one in meant)
        is_copy = text in self.source.iso_dates or text in self.source.numbers
        if meant and (not is_plain or (is_copy and len(text) <= _MOST_DIGITS)):
            raise Unsatisfied(
                f"{BAD_REPLY} '{text}' for {place.pointer or 'the answer'}, which means "
                f"{meant[0][1]}. The schema does not allow that value. Loosen it, or say in the "
                "prompt which value is wanted."
            )
        return meant[0][1] if meant else spelled

    def _meant(
        self, text: str, leaf: Number | String, others: list[Number | String], quoted: bool
    ) -> Iterator[str]:
        """The ways in which JSON can write the value for this leaf, the most faithful first."""
        assert self.source
        if isinstance(leaf, Number) or leaf.format == "decimal":
            whole = all(isinstance(other, Number) and not other.decimals for other in others)
            for digits in _numerals(self.source, text, whole, quoted):
                yield digits if isinstance(leaf, Number) else f'"{digits}"'
            return
        date, time = self.source.moment(text, self.dates) or (None, None)
        self.dates.update(filter(None, [date]))
        if (not date or text.startswith(date.isoformat())) and allows(leaf, json.dumps(text)):
            yield json.dumps(text)
        if time and leaf.format in ("time-local", "date-time-local"):
            time = time.replace(tzinfo=None)
        if date and leaf.format in MOMENTS:
            yield f'"{datetime.datetime.combine(date, time or datetime.time()).isoformat()}"'
        elif date and not time and leaf.format in DATES:
            yield f'"{date.isoformat()}"'
        elif time and not date and leaf.format in TIMES:
            yield f'"{time.isoformat()}"'


def _numerals(source: Source, text: str, whole: bool, quoted: bool) -> Iterator[str]:
    if (amount := source.amount(text, whole=whole, quoted=quoted)) is None:
        yield from filter(PLAIN_NUMBER.fullmatch, [text])  # It has an exponent.
        return
    # Where the schema takes no negative amount, the size is what it asks for.
    for signed in [amount.copy_negate()] * source.is_debt(text) + [amount]:
        yield (digits := f"{signed:f}")
        yield digits.rstrip("0").removesuffix(".") if "." in digits else digits


def _is_held(place: Place) -> bool:
    return bool(_strict_leaves(place) or _loose_quotes(place))


def _loose_quotes(place: Place) -> list[tuple[String, QuoteSources]]:
    """The quotes that the value here can be, if their whitespace may be spelled otherwise."""
    if place.in_object and place.key is None:
        return []
    strings = (leaf for leaf in place.expected if isinstance(leaf, String))
    return [(leaf, own) for leaf in strings if (own := leaf.sources) and own.needs_restoring]


def _restored(place: Place, spelled: str) -> str | None:
    """The quote in its source's own characters, if those differ and it is nothing but a quote."""
    for leaf, sources in _loose_quotes(place):
        written = json.loads(spelled, strict=False)
        if (quote := sources.restore(written, leaf.max_length)) != written:
            others = (o for o in place.expected if isinstance(o, Literals | String))
            if not any(allows(o, spelled) for o in others if not getattr(o, "sources", None)):
                return spell(quote)
    return None


def _strict_leaves(place: Place) -> list[Number | String]:
    """What the value here has to be in the end, if it may be spelled otherwise."""
    if place.in_object and place.key is None:
        return []
    scalars = (leaf for leaf in place.expected if isinstance(leaf, Number | String))
    return [leaf.written.strict for leaf in scalars if leaf.written]


def _is_option(place: Place, spelled: str) -> bool:
    """Whether it is valid as something else than an amount, a date or a time."""
    others = (
        leaf
        for leaf in place.expected
        if isinstance(leaf, Literals) or (isinstance(leaf, String) and not leaf.written)
    )
    return any(allows(leaf, spelled) for leaf in others)
