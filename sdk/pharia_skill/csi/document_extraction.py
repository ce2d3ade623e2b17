"""From a document of any length to an instance of a type.

A document that fits is one extraction. A longer one is read in parts: all of them for a list, and
the likeliest first for a single value. Parts are plain JSON, and only the whole is validated.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice, starmap
from typing import Generic

from pydantic import ValidationError
from pydantic.dataclasses import dataclass

from .errors import CsiError, describe
from .extraction import Examples, Extraction, Extractor, Output, OutputType, Value
from .fields import Field, Fields, Path, leaves, pointer, value_at
from .gathering import drop_strays, gathered
from .inference.types import (
    ChatParams,
    ChatRequest,
    ChatResponse,
    Message,
)
from .numerals import dumps, exact, loads
from .part_reader import AT_ONCE, SMALLEST, Chat, Findings, Found, PartReader, Question
from .parts import PagedText
from .quotes import quoting

_FIRST_PASSAGES = 3
_ROWS_AT_ONCE = 15
"""A model that is small enough to have a window skips rows of a longer table."""
_LEAST_SCORE = 0.02
"""An answer's score is its confidence times its passage's odds. A small model answers for a passage
that does not say, too, but with less."""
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
        self._model, self._document = model, PagedText(pages)
        self._output = OutputType(output)
        self._fields = Fields(self._output.format.schema or {})
        system = " ".join(filter(None, [instructions, _NOWHERE]))
        params = dataclasses.replace(params or ChatParams(), confidence=True)
        if params.on_limit:
            raise ValueError("extract_document takes no on_limit: it reads a long list in parts.")
        messages = [Message.system(system), Message.user("\n\n".join(pages))]
        self._whole = Extractor(
            messages, output, params, max_attempts, pages, examples, None, locale
        )
        self._reader = PartReader(
            chat,
            model,
            self._document,
            self._fields,
            self._output,
            dataclasses.replace(params, locale=locale or params.locale),
            system,
            instructions or "",
            [(text, loads(self._output.spell(value))) for text, value in examples],
        )

    def run(self, window: int) -> DocumentExtraction[Output]:
        if not self._document.lines:
            return self._merged({})
        size = sum(map(len, self._document.pages))
        self._reader.is_small = bool(window)
        has_list = any(field.is_list for field in self._fields.all)
        rows = len(self._document.wide_rows) if has_list else 0
        if not window or (size <= window and rows <= _ROWS_AT_ONCE):
            with suppress(_TooMuch):
                return self._at_once(size)
        return self._merged(gathered(self._reader) | self._searched())

    def _at_once(self, size: int) -> DocumentExtraction[Output]:
        fields, found = self._fields.all, Findings()
        asked = Question(range(len(self._document.lines)), fields)

        def chat(messages: list[Message], params: ChatParams) -> ChatResponse:
            params = self._reader.asking(fields, params, self._output.format.name)
            has_limit = params.max_tokens or params.max_completion_tokens
            if any(f.is_list for f in fields) and size // 2 > _LONG_REPLIES.start and not has_limit:
                params = dataclasses.replace(params, max_tokens=min(size // 2, _LONG_REPLIES.stop))
            try:
                (reply,) = self._reader.send([ChatRequest(self._model, messages, params)])
                found.update(self._reader.values(asked, reply))
            except CsiError:
                # Only trying tells what fits another server. Any other failure recurs in the parts.
                if size <= SMALLEST:
                    raise
                raise _TooMuch from None
            drop_strays(self._reader, found)
            return dataclasses.replace(reply, message=Message.assistant(self._json(found)))

        # The extractor shows the model what the validators object to.
        return self._merged(found, self._whole.run(chat))

    def _searched(self) -> Findings:
        """Reads ever less likely passages for each single value, until none is left that could
        give a much better answer."""
        fields = [field for field in self._fields.all if not field.is_list]
        odds = {field.path: self._odds(field) for field in fields}
        unread = {
            path: dict.fromkeys(sorted(self._document.passages, key=lambda p: -own[p.start]))
            for path, own in odds.items()
        }
        best: dict[Path, tuple[float, float, Found]] = {}  # Each score, odds and answer.
        # A quote is found best when it is asked for alone, and a sum when it is told from others.
        questions, together = [], defaultdict[range, list[Field]](list)
        for field in fields:
            for passage in islice(unread[field.path], _FIRST_PASSAGES):
                if field.place.takes("quote"):
                    questions.append(Question(passage, [field], is_pointed=True))
                else:
                    together[passage].append(field)
        questions += starmap(Question, together.items())
        while questions:
            for question in questions:
                for field in question.fields:
                    del unread[field.path][question.part]
            read = list(self._reader.read(questions))
            if not read and questions[1:]:
                raise self._reader.failed[-1][1]
            for passage, findings in read:
                for path, found in ((p, one) for p, own in findings.items() for one in own):
                    score = found.confidence.get("", 1.0) * odds[path][passage.start]
                    if score > best.get(path, (_LEAST_SCORE,))[0]:
                        best[path] = score, odds[path][passage.start], found
            for path, (score, _, _) in best.items():
                if unread[path] and 2 * score >= odds[path][next(iter(unread[path])).start]:
                    unread[path].clear()
            # From here on, a passage is read once for all values that are still open.
            likeliest = chain(*(islice(own, AT_ONCE // 2) for own in unread.values()))
            questions = [
                Question(passage, [field for field in fields if passage in unread[field.path]])
                for passage in dict.fromkeys(likeliest)
            ]
        # A failure counts unless a passage that is as likely has given the answer.
        for asked, error in self._reader.failed:
            for path in (field.path for field in asked.fields):
                if path not in best or best[path][1] < odds[path][asked.part.start]:
                    raise error
        return {path: [found] for path, (_, _, found) in best.items()}

    def _odds(self, field: Field) -> list[float]:
        """For each line, how likely its part is to hold the value, by the words for that value.
        Parties, dates and sums stand at a document's ends, and sums below its last table."""
        shown = [value_at(answer, field.path) for _, answer in self._reader.examples]
        query = " ".join(
            [field.about or self._reader.query, *(v for v in shown if isinstance(v, str))]
        )
        parts, relevance = self._document.passages, self._document.relevance(query)
        odds = [0.03 + share**2 for share in relevance]
        for end in {0, len(parts) - 1}:
            odds[end] += 0.04
        if field.has_numerals and (rows := self._document.wide_rows):
            below = max(rows) + 1
            odds = [own + 0.1 * (below in part) for part, own in zip(parts, odds, strict=True)]
        return [own for part, own in zip(parts, odds, strict=True) for _ in part]

    def _json(self, found: Findings) -> str:
        values = {path: [one.value for one in own] for path, own in found.items()}
        try:
            return dumps(self._fields.joined(values))
        except LookupError as missing:
            raise CsiError(
                f"The document does not give {missing}, which {self._output.name} requires. "
                "Let it be None, or say in its description how the document words it."
            ) from None

    def _merged(
        self, found: Findings, whole: Extraction[Output] | None = None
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
            value, confidence, [], self._reader.usage, sure=sure, unsure=unsure, pages=pages
        )

    def _place(self, quote: str, found: Found) -> tuple[int, int] | None:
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
