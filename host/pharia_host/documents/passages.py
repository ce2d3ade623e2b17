"""Cutting a document into passages. It runs in worker processes, so it imports little."""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from pharia_skill.csi.document_index import Document, Text

from ..text.chunking import chunk
from ..text.headings import Heading, headings_in

_PARAGRAPH = re.compile("[^\n]+(?:\n[^\n]+)*")
_PAGED = (".pdf", ".pptx", ".xlsx", ".xlsm")


@dataclass(frozen=True)
class Passage:
    """A chunk, which starts at character `position` of the document's `contents[item]`.

    A part of a long table has that table's `header` line. `page` and `headings` are as in a hit.
    """

    item: int
    position: int
    text: str
    header: str = ""
    page: int | None = None
    headings: tuple[str, ...] = ()

    @property
    def content(self) -> str:
        return self.header + self.text


class Outline:
    """Where a document's sections begin, and the headings that each stands under."""

    def __init__(self, name: str, texts: Sequence[str | None]) -> None:
        self._paged = len(texts) > 1 or name.lower().endswith(_PAGED)
        self._texts = texts
        self._starts: list[tuple[int, int]] = []
        self._headings: list[tuple[str, ...]] = []
        above: list[Heading] = []
        for item, text in enumerate(texts):
            # A section goes on over a page's end, but not over a slide's.
            above = [] if name.lower().endswith(".pptx") else above
            self._begin(item, 0, above)
            body = len(text or "") - len((text or "").lstrip())
            for heading in headings_in(text or ""):
                if level := heading.level:
                    above = [*(outer for outer in above if (outer.level or 0) < level), heading]
                    start = heading.start
                    # Headings in a row share the section of the last.
                    if start <= body:
                        (_, start), _ = self._starts.pop(), self._headings.pop()
                    self._begin(item, start, above)
                    body = heading.body

    def sections(self) -> Iterator[tuple[int, int, str]]:
        """Each one's item, its position in that, and its text."""
        ends = [*self._starts[1:], (-1, 0)]
        for (item, start), (next_item, end) in zip(self._starts, ends, strict=False):
            yield item, start, (self._texts[item] or "")[start : end if next_item == item else None]

    def placed(self, passage: Passage) -> Passage:
        section = bisect.bisect_right(self._starts, (passage.item, passage.position)) - 1
        page = passage.item + 1 if self._paged else None
        return replace(passage, page=page, headings=self._headings[section])

    def _begin(self, item: int, start: int, above: Sequence[Heading]) -> None:
        self._starts.append((item, start))
        self._headings.append(tuple(heading.title for heading in above if heading.title))


def passages_of(document: Document, tokenizer: Tokenizer, size: int, overlap: int) -> list[Passage]:
    """No passage spans two sections, and each part of a long table gets the table's header."""
    texts = [item.text if isinstance(item, Text) else None for item in document.contents]
    outline = Outline(document.path.name, texts)
    return [
        outline.placed(Passage(item, start + position, text, header))
        for item, start, section in outline.sections()
        for position, text, header in _cut(section, tokenizer, size, overlap)
    ]


def _cut(
    text: str, tokenizer: Tokenizer, size: int, overlap: int
) -> Iterator[tuple[int, str, str]]:
    def pieces(start: int, end: int, room: int) -> Iterator[tuple[int, str]]:
        for piece in chunk(text[start:end], tokenizer, room, min(overlap, room - 1)):
            yield start + piece.character_offset, piece.text

    # Where the headings begin that stand right above each position.
    leads: dict[int, int] = {}
    for heading in headings_in(text) if "\t" in text else ():
        leads[heading.body] = leads.get(heading.start, heading.start)
    done = 0
    for table in _PARAGRAPH.finditer(text) if "\t" in text and size > 1 else ():
        first = max(done, leads.get(table.start(), table.start()))
        if not _is_table(table[0]) or _fits(text[first : table.end()], tokenizer, size):
            continue
        rows = text.index("\n", table.start()) + 1
        header = text[table.start() : rows]
        if not _fits(text[first:rows], tokenizer, size // 2):
            first = table.start()
        yield from ((*piece, "") for piece in pieces(done, first, size))
        done, lead = table.end(), text[first : table.start()]
        if not (opens := _fits(header, tokenizer, size // 2)):
            # Of a very wide table, the first names must do. The whole header is a passage too.
            yield from ((*piece, "") for piece in pieces(table.start(), rows, size))
            start, names = next(pieces(table.start(), rows, size // 2))
            header = text[table.start() : start] + names + "\n"
        room = max(1, size - _count(lead + header, tokenizer))
        for position, piece in pieces(rows, done, room):
            # A tab that was trimmed from the start of a row is an empty cell.
            start = position
            while text[start - 1] == "\t":
                start -= 1
            start = start if text[start - 1] == "\n" else position
            piece = text[start:position] + piece
            if opens:
                yield first, text[first:start] + piece, ""
                opens = False
            else:
                yield start, piece, header
    for position, piece in pieces(done, len(text), size):
        yield position, piece, ""


def _is_table(paragraph: str) -> bool:
    """Its lines have the same number of tabs, and not as indentation."""
    lines = paragraph.split("\n")
    tabs = lines[0].count("\t")
    return (
        len(lines) > 1
        and tabs > 0
        and all(line.count("\t") == tabs for line in lines)
        and not all(line.startswith("\t") for line in lines)
    )


def _fits(text: str, tokenizer: Tokenizer, size: int) -> bool:
    # No token is this long, so the start of a huge table already says no.
    return _count(text[: 256 * size], tokenizer) <= size


def _count(text: str, tokenizer: Tokenizer) -> int:
    return len(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0])
