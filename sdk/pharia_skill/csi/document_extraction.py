"""From a document of any length to an instance of a type.

A document that fits is one extraction. A longer one is read in parts: all of them for a list, and
the likeliest first for a single value. Parts are plain JSON, and only the whole is validated.
"""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, starmap
from typing import Any, Generic

from pydantic import ValidationError
from pydantic.dataclasses import dataclass

from .errors import BAD_REPLY, CsiError, describe
from .extraction import PART, Examples, Extraction, Extractor, Output, OutputType, Value
from .fields import Field, Fields, Path, leaves, pointer, value_at
from .inference.types import (
    ChatParams,
    ChatRequest,
    ChatResponse,
    FinishReason,
    JsonSchema,
    Message,
    TokenUsage,
)
from .numerals import dumps, exact, loads
from .parts import Anchor, Concordance, PagedText, Span
from .quotes import quoting

Chat = Callable[[Sequence[ChatRequest]], list[ChatResponse]]

_AT_ONCE = 16
_FIRST_PASSAGES = 3
_ROWS_AT_ONCE = 15
"""A model that is small enough to have a window skips rows of a longer table."""
_SMALLEST = 500
"""A text of so few characters is not to blame for a failure, and is split no further."""
_LEAST_SCORE = 0.02
"""An answer's score is its confidence times its passage's odds. A small model answers for a passage
that does not say, too, but with less."""
_FORCED = 0.001
"""With less confidence, the model wanted to write something that its text does not hold."""
_NEAR = 12
"""So many lines apart, two items may be views of one record."""
_LONG_REPLIES = range(2_048, 16_000)
_NOWHERE = "Use null for what the text does not say."


@dataclass
class WindowRequest:
    """Asks how many characters of a document a model is to read at once. 0 is no limit."""

    model: str


@dataclass
class CiteRequest:
    """Tells the host the page of each quote in the skill's output, which JSON does not keep."""

    pages: dict[str, int]


@dataclasses.dataclass(frozen=True)
class DocumentExtraction(Extraction[Value]):
    pages: dict[str, int] = dataclasses.field(default_factory=dict, kw_only=True)
    """The page of each value that stands in the text, by its JSON pointer, counted from 1."""


@dataclasses.dataclass(frozen=True)
class _Found:
    """A value, or an item of a list. `confidence` has pointers from it downwards."""

    value: Any
    confidence: dict[str, float]
    spans: list[Span]
    anchor: Anchor | None

    @property
    def line(self) -> int:
        return self.anchor.line if self.anchor else -1


@dataclasses.dataclass(frozen=True)
class _Question:
    part: range
    fields: list[Field]
    is_pointed: bool = False
    """Whether the field is named after the text, which makes the host search for a quote."""
    is_probe: bool = False
    """Whether it asks only for a first item, of a text for which the model may write nonsense."""


_Findings = dict[Path, list[_Found]]


class _TooMuch(Exception):
    """The model could not read the document at once."""


class DocumentExtractor(Generic[Output]):
    def __init__(
        self,
        chat: Chat,
        model: str,
        pages: Sequence[str],
        output: type[Output],
        params: ChatParams | None,
        instructions: str | None,
        examples: Examples,
        locale: str | None,
        max_attempts: int,
    ) -> None:
        self._chat, self._model, self._document = chat, model, PagedText(pages)
        self._output = OutputType(output)
        self._fields = Fields(self._output.format.schema or {})
        self._instructions = " ".join(filter(None, [instructions, _NOWHERE]))
        self._query = instructions or ""
        self._usage = TokenUsage(0, 0)
        self._is_small = False
        """Whether the model has a window. Its known mistakes are then made up for."""
        self._failed: list[tuple[_Question, CsiError]] = []
        params = dataclasses.replace(params or ChatParams(), confidence=True)
        if params.on_limit:
            raise ValueError("extract_document takes no on_limit: it reads a long list in parts.")
        messages = [Message.system(self._instructions), Message.user("\n\n".join(pages))]
        self._whole = Extractor(
            messages, output, params, max_attempts, pages, examples, None, locale
        )
        self._params = dataclasses.replace(params, locale=locale or params.locale)
        self._examples = [(text, loads(self._output.spell(value))) for text, value in examples]

    def run(self, window: int) -> DocumentExtraction[Output]:
        if not self._document.lines:
            return self._merged({})
        size = sum(map(len, self._document.pages))
        self._is_small = bool(window)
        has_list = any(field.is_list for field in self._fields.all)
        rows = len(self._document.wide_rows) if has_list else 0
        if not window or (size <= window and rows <= _ROWS_AT_ONCE):
            with suppress(_TooMuch):
                return self._at_once(size)
        return self._merged(self._gathered() | self._searched())

    def _at_once(self, size: int) -> DocumentExtraction[Output]:
        fields, found, rows = self._fields.all, _Findings(), self._document.wide_rows
        asked = _Question(range(len(self._document.lines)), fields)

        def chat(messages: list[Message], params: ChatParams) -> ChatResponse:
            params = self._asking(fields, params, self._output.format.name)
            has_limit = params.max_tokens or params.max_completion_tokens
            if any(f.is_list for f in fields) and size // 2 > _LONG_REPLIES.start and not has_limit:
                params = dataclasses.replace(params, max_tokens=min(size // 2, _LONG_REPLIES.stop))
            try:
                (reply,) = self._send([ChatRequest(self._model, messages, params)])
                found.update(self._values(asked, reply))
            except CsiError:
                # Only trying tells what fits another server. Any other failure recurs in the parts.
                if size <= _SMALLEST:
                    raise
                raise _TooMuch from None
            for path, own in found.items():
                if self._is_of_a_table(own[:1]):
                    found[path] = _without_strays(own, rows)
            return dataclasses.replace(reply, message=Message.assistant(self._json(found)))

        # The extractor shows the model what the validators object to.
        return self._merged(found, self._whole.run(chat))

    def _gathered(self) -> _Findings:
        """Tables come first, since they tell what to make of a small model's other finds."""
        lists = [field for field in self._fields.all if field.is_list]
        parts = self._document.parts(self._is_small) if lists else []
        rows = self._document.wide_rows
        without_strays = partial(_without_strays, rows=rows)
        items, tabled = defaultdict[Path, list[tuple[_Found, range]]](list), set[Path]()
        for has_rows in (True, False):
            own = [part for part in parts if rows.isdisjoint(part) != has_rows]
            if len(tabled) == len(lists):
                probes = self._read([_Question(part, lists, is_probe=True) for part in own])
                own = [p for p, got in probes if any(map(without_strays, got.values()))]
            for part, findings in self._read([_Question(part, lists) for part in own]):
                for path, found in findings.items():
                    if path in tabled or self._is_of_a_table(found):
                        tabled.add(path)
                        findings[path] = without_strays(found)
                for path, found in self._with_skipped(part, findings, lists).items():
                    items[path] += [(item, part) for item in found]
        return {
            path: list(_without_doubles(sorted(own, key=lambda item: item[1].start)))
            for path, own in items.items()
        }

    def _is_of_a_table(self, items: list[_Found]) -> bool:
        """Whether a small model has read records off a table's rows."""
        rows = self._document.wide_rows if self._is_small else ()
        return any(one.line in rows and isinstance(one.value, dict) for one in items)

    def _with_skipped(self, part: range, findings: _Findings, lists: list[Field]) -> _Findings:
        """A small model may skip rows of a table or stop in its middle, and is shown them anew."""
        given = [item.line for item in chain(*findings.values())]
        questions = [_Question(rows, lists) for rows in self._document.skipped(part, given)]
        for rows, more in self._read(questions):
            for path, items in self._with_skipped(rows, more, lists).items():
                known = findings[path]
                at = next((n for n, one in enumerate(known) if one.line >= rows.stop), len(known))
                known[at:at] = [item for item in items if item.line in rows]
        return findings

    def _searched(self) -> _Findings:
        """Reads ever less likely passages for each single value, until none is left that could
        give a much better answer."""
        fields = [field for field in self._fields.all if not field.is_list]
        odds = {field.path: self._odds(field) for field in fields}
        unread = {
            path: dict.fromkeys(sorted(self._document.passages, key=lambda p: -own[p.start]))
            for path, own in odds.items()
        }
        best: dict[Path, tuple[float, float, _Found]] = {}  # Each score, odds and answer.
        # A quote is found best when it is asked for alone, and a sum when it is told from others.
        questions, together = [], defaultdict[range, list[Field]](list)
        for field in fields:
            for passage in islice(unread[field.path], _FIRST_PASSAGES):
                if field.place.takes("quote"):
                    questions.append(_Question(passage, [field], is_pointed=True))
                else:
                    together[passage].append(field)
        questions += starmap(_Question, together.items())
        while questions:
            for question in questions:
                for field in question.fields:
                    del unread[field.path][question.part]
            read = list(self._read(questions))
            if not read and questions[1:]:
                raise self._failed[-1][1]
            for passage, findings in read:
                for path, found in ((p, one) for p, own in findings.items() for one in own):
                    score = found.confidence.get("", 1.0) * odds[path][passage.start]
                    if score > best.get(path, (_LEAST_SCORE,))[0]:
                        best[path] = score, odds[path][passage.start], found
            for path, (score, _, _) in best.items():
                if unread[path] and 2 * score >= odds[path][next(iter(unread[path])).start]:
                    unread[path].clear()
            # From here on, a passage is read once for all values that are still open.
            likeliest = chain(*(islice(own, _AT_ONCE // 2) for own in unread.values()))
            questions = [
                _Question(passage, [field for field in fields if passage in unread[field.path]])
                for passage in dict.fromkeys(likeliest)
            ]
        # A failure counts unless a passage that is as likely has given the answer.
        for asked, error in self._failed:
            for path in (field.path for field in asked.fields):
                if path not in best or best[path][1] < odds[path][asked.part.start]:
                    raise error
        return {path: [found] for path, (_, _, found) in best.items()}

    def _odds(self, field: Field) -> list[float]:
        """For each line, how likely its part is to hold the value, by the words for that value.
        Parties, dates and sums stand at a document's ends, and sums below its last table."""
        shown = [value_at(answer, field.path) for _, answer in self._examples]
        query = " ".join([field.about or self._query, *(v for v in shown if isinstance(v, str))])
        parts, relevance = self._document.passages, self._document.relevance(query)
        odds = [0.03 + share**2 for share in relevance]
        for end in {0, len(parts) - 1}:
            odds[end] += 0.04
        if field.has_numerals and (rows := self._document.wide_rows):
            below = max(rows) + 1
            odds = [own + 0.1 * (below in part) for part, own in zip(parts, odds, strict=True)]
        return [own for part, own in zip(parts, odds, strict=True) for _ in part]

    def _read(self, questions: Sequence[_Question]) -> Iterator[tuple[range, _Findings]]:
        for start in range(0, len(questions), _AT_ONCE):
            batch = questions[start : start + _AT_ONCE]
            replies: Sequence[ChatResponse | None] = [None] * len(batch)
            # A batch fails as a whole, and then each part is read alone.
            with suppress(CsiError):
                replies = self._send(list(map(self._request, batch))) if batch[1:] else replies
            for question, reply in zip(batch, replies, strict=True):
                yield from self._read_one(question, reply)

    def _read_one(
        self, asked: _Question, reply: ChatResponse | None
    ) -> Iterator[tuple[range, _Findings]]:
        """A part that is too much for the context, or for one reply, is read in halves."""
        part, middle = asked.part, len(asked.part) // 2
        try:
            reply = reply or self._send([self._request(asked)])[0]
            findings = self._values(asked, reply)
        except CsiError as error:
            is_list = asked.fields[0].is_list
            is_runaway = reply and reply.finish_reason != FinishReason.STOP and not is_list
            if middle and self._document.size(part) > _SMALLEST and not is_runaway:
                for half in (part[:middle], part[middle:]):
                    yield from self._read_one(dataclasses.replace(asked, part=half), None)
            elif is_list and not (asked.is_probe and (reply or BAD_REPLY in str(error))):
                raise
            elif not is_list:
                # A small model may write nonsense for a passage that does not say.
                self._failed.append((asked, error))
        else:
            yield part, findings

    def _request(self, asked: _Question) -> ChatRequest:
        document, fields = self._document, asked.fields
        sources = list(map(document.text, document.spans(document.shown(asked.part))))
        text = "\n".join(sources)
        task = f"\n\nExtract {fields[0].about or self._query}" if asked.is_pointed else ""
        messages = [Message.system(self._instructions)]
        for example, answer in self._examples:
            shown = json.dumps(self._fields.narrowed(answer, fields), ensure_ascii=False)
            messages += [Message.user(example + task), Message.assistant(shown)]
        if not self._params.locale and any(field.has_numerals for field in fields):
            others = [sample for sample in document.spellings if sample not in text]
            sources = ["\n".join(others), *sources] if others else sources
        # Under its own name, so that what was tuned for whole documents is not applied to it.
        params = self._asking(fields, self._params, self._output.format.name + PART, asked.is_probe)
        params = dataclasses.replace(params, sources=sources)
        return ChatRequest(self._model, [*messages, Message.user(text + task)], params)

    def _asking(
        self, fields: Sequence[Field], params: ChatParams, name: str, is_probe: bool = False
    ) -> ChatParams:
        format = JsonSchema(name, schema=self._fields.schema(fields, is_probe), strict=True)
        return dataclasses.replace(params, response_format=format)

    def _send(self, requests: Sequence[ChatRequest]) -> list[ChatResponse]:
        replies = self._chat(requests)
        self._usage = sum((reply.usage for reply in replies), self._usage)
        return replies

    def _answer(self, reply: ChatResponse) -> Any:
        name = self._output.name
        if reply.finish_reason != FinishReason.STOP:
            raise CsiError(
                f"The {name} was not finished after {reply.usage.completion} tokens "
                f"({reply.finish_reason}), even for a few lines. Raise max_tokens in `params` or "
                "limits.default-max-tokens, or bound its strings."
            )
        try:
            return loads(reply.message.content or "")
        except ValueError as error:
            raise CsiError(f"No valid {name}: the reply is no JSON ({error}).") from None

    def _values(self, asked: _Question, reply: ChatResponse) -> _Findings:
        """Each field's value or items, with their places, and without what was made up."""
        answer, lines = self._answer(reply), self._document.shown(asked.part)
        spans, concordance = self._document.spans(lines), Concordance(self._document, lines)
        findings = _Findings()
        doubts_zero = self._is_small and len(asked.part) < len(self._document.lines)
        for field in asked.fields:
            given = value_at(answer, field.path)
            values = {} if given in (None, "") else field.items(given, pointer(field.path))
            confidence = defaultdict[str, dict[str, float]](dict)
            for name, number in reply.confidence.items():
                own = "/".join(name.split("/")[: len(field.path) + field.is_list + 1])
                confidence[own][name.removeprefix(own)] = number
            label = "" if field.is_list else field.about
            anchors = concordance.anchors(map(_text_of, values.values()), label)
            findings[field.path] = [
                _Found(value, confidence[name], spans, anchor)
                for (name, value), anchor in zip(values.items(), anchors, strict=True)
                if not _is_made_up(field, confidence[name].get("", 1.0), anchor)
                and (anchor or not (doubts_zero and _is_zero(field, value)))
            ]
        return findings

    def _json(self, found: _Findings) -> str:
        values = {path: [one.value for one in own] for path, own in found.items()}
        try:
            return dumps(self._fields.joined(values))
        except LookupError as missing:
            raise CsiError(
                f"The document does not give {missing}, which {self._output.name} requires. "
                "Let it be None, or say in its description how the document words it."
            ) from None

    def _merged(
        self, found: _Findings, whole: Extraction[Output] | None = None
    ) -> DocumentExtraction[Output]:
        """Validates the whole, with each quote at the place where it was found."""
        confidence: dict[str, float] = {}
        pages: dict[str, int] = {}
        places = defaultdict[str, list[tuple[int, int]]](list)
        for field in self._fields.all:
            for index, one in enumerate(found.get(field.path, ())):
                at = pointer(field.path) + field.step(index, one.value)
                confidence |= {at + name: number for name, number in one.confidence.items()}
                for path, leaf, place in leaves(*field.content(one.value)):
                    is_quote = isinstance(leaf, str) and place.takes("quote")
                    if where := self._place(leaf, one) if is_quote else None:
                        places[leaf].append(where)
                        pages[at + pointer(path)] = where[0] + 1
                    elif one.anchor:
                        pages[at + pointer(path)] = one.anchor.page + 1
        adapter = self._output.adapter
        try:
            with quoting(self._document.pages, dict(places)):
                value = adapter.validate_json(exact(self._json(found), adapter))
        except ValidationError as error:
            objection = f"The document's {self._output.name} is not valid: {describe(error)}"
            raise CsiError(objection) from None
        sure, unsure = (whole.sure, whole.unsure) if whole else (None, [])
        return DocumentExtraction(
            value, confidence, [], self._usage, sure=sure, unsure=unsure, pages=pages
        )

    def _place(self, quote: str, found: _Found) -> tuple[int, int] | None:
        """The page and the offset of a quote: of those in its part, the nearest to its record."""
        line, home, offset = found.anchor or (0, 0, 0)
        _, left, right = self._document.lines[line]

        def distance(place: tuple[int, int]) -> tuple[int, bool, bool, int]:
            page, start = place
            text, end = self._document.pages[page], start + len(quote)
            in_word = any(
                text[at - 1 : at + 1].isalnum() for at in (start, end) if 0 < at < len(text)
            )
            gap = max(offset - end + 1, start - offset, 0)
            return abs(page - home), in_word, end <= left or start >= right, gap

        places = (
            (span.page, span.start + at.start())
            for span in found.spans
            for at in re.finditer(re.escape(quote), self._document.text(span))
        )
        return min(places, key=distance, default=None)


def _is_made_up(field: Field, confidence: float, anchor: Anchor | None) -> bool:
    if field.place.takes("quote"):
        return confidence < _FORCED
    # What the text has no word of may be worked out, if the model is sure. An option always is.
    is_copied = field.has_numerals or (field.place.takes("string") and not _is_option(field))
    return is_copied and not anchor and confidence < 0.5


def _is_option(field: Field) -> bool:
    return any(part.keys() & {"enum", "const"} for part in field.place.parts)


def _is_zero(field: Field, value: Any) -> bool:
    """It is how a small model says that a passage does not give a number."""
    return not _is_option(field) and bool(re.fullmatch(r"0(\.0+)?", str(value)))


def _text_of(value: Any) -> str:
    return " ".join(str(leaf) for _, leaf, _ in leaves(value) if not isinstance(leaf, bool))


def _without_strays(items: list[_Found], rows: set[int]) -> list[_Found]:
    """A small model takes a table's sums for items, but hesitates over each. In a letterhead or
    in prose it hesitates over the first, and then goes on by habit."""
    lines = [one.line for one in items if one.line in rows]
    if not lines:
        return items if items and items[0].confidence.get("", 1.0) >= 0.1 else []
    table = range(min(lines), max(lines) + 1)
    return [one for one in items if one.line in table or one.confidence.get("", 1.0) >= 0.5]


def _without_doubles(items: list[tuple[_Found, range]]) -> Iterator[_Found]:
    """An item belongs to the part that has its line. One in a margin counts only if that part has
    found nothing near it, and one with no line is taken from the first part that gives it."""
    owned = {item.anchor.line for item, part in items if item.anchor and item.anchor.line in part}
    first_part: dict[int | str, range] = {}
    for item, part in items:
        if item.anchor is None:
            counts = first_part.setdefault(dumps(item.value), part) == part
        elif not (counts := (line := item.anchor.line) in part):
            is_alone = owned.isdisjoint(range(line - _NEAR, line + _NEAR))
            counts = is_alone and first_part.setdefault(line, part) == part
        if counts:
            yield item
