"""Cutting a document into passages. It runs in worker processes, so it imports little."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tokenizers import Tokenizer

from pharia_skill.csi.document_index import Document, Text

from ..text.chunking import chunk

_PARAGRAPH = re.compile("[^\n]+(?:\n[^\n]+)*")


@dataclass(frozen=True)
class Passage:
    """A chunk, which starts at character `position` of the document's `contents[item]`.

    A part of a long table has that table's `header` line.
    """

    item: int
    position: int
    text: str
    header: str = ""

    @property
    def content(self) -> str:
        return self.header + self.text


def passages_of(document: Document, tokenizer: Tokenizer, size: int, overlap: int) -> list[Passage]:
    """Each part of a long table gets the table's header."""
    return [
        Passage(number, position, text, header)
        for number, item in enumerate(document.contents)
        if isinstance(item, Text)
        for position, text, header in _cut(item.text, tokenizer, size, overlap)
    ]


def _cut(
    text: str, tokenizer: Tokenizer, size: int, overlap: int
) -> Iterator[tuple[int, str, str]]:
    def pieces(start: int, end: int, room: int) -> Iterator[tuple[int, str]]:
        for piece in chunk(text[start:end], tokenizer, room, min(overlap, room - 1)):
            yield start + piece.character_offset, piece.text

    done = 0
    for table in _PARAGRAPH.finditer(text) if "\t" in text and size > 1 else ():
        if not _is_table(table[0]) or _fits(table[0], tokenizer, size):
            continue
        yield from ((*piece, "") for piece in pieces(done, table.start(), size))
        done, rows = table.end(), text.index("\n", table.start()) + 1
        header = text[table.start() : rows]
        if not _fits(header, tokenizer, size // 2):
            # Of a very wide table, the first names must do. The whole header is a passage too.
            yield from ((*piece, "") for piece in pieces(table.start(), rows, size))
            start, names = next(pieces(table.start(), rows, size // 2))
            header = text[table.start() : start] + names + "\n"
        room = max(1, size - _count(header, tokenizer))
        for position, piece in pieces(rows, done, room):
            # A tab that was trimmed from the start of a row is an empty cell.
            start = position
            while text[start - 1] == "\t":
                start -= 1
            start = start if text[start - 1] == "\n" else position
            piece = text[start:position] + piece
            if start - len(header) == table.start():
                yield table.start(), header + piece, ""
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
