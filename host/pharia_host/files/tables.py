"""Tables: the rows of a CSV file, and a table as text with a tab between its cells."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from pharia_skill.csi.document_index import Text

from .text import Encoding, FileContent, Unreadable, document_text

_MOST_CELLS = 20_000_000
_DELIMITERS = "\t;,|"
# Excel's way to name the delimiter in a first line.
_NAMED_DELIMITER = re.compile(r'"?sep=(.)"?\n')
_SAMPLE = 65_536

Line = tuple[int, str]
"""A line's number and its text."""


def delimiters_of(text: str) -> str:
    """The delimiters that a file may have, if it begins with `text`."""
    return named[1] if (named := _NAMED_DELIMITER.match(text)) else _DELIMITERS


def loose_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    """Rows that are good enough to try a delimiter on. `text` may end anywhere."""
    return csv.reader(io.StringIO(text[:_SAMPLE]), delimiter=delimiter, skipinitialspace=True)


def csv_rows(
    lines: Iterator[Line], delimiter: str, longest_cell: int
) -> Iterator[tuple[int, list[str] | Unreadable]]:
    """Each row with its first line's number. A stray quotation mark costs only its own line."""
    csv.field_size_limit(max(longest_cell, _SAMPLE))
    reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True, strict=True)
    taken: list[Line] = []

    def take(again: list[Line]) -> Iterator[str]:
        for line in itertools.chain(again, lines):
            taken.append(line)
            yield line[1]

    def alone(line: str) -> list[str] | Unreadable:
        try:
            return next(reader([line]))
        except csv.Error:
            # Between tabs, quotation marks are often plain text.
            if delimiter == "\t":
                return line.rstrip("\n").split("\t")
            return Unreadable("its quotation marks do not pair up; write one in a text twice")

    again: list[Line] = []
    while True:
        try:
            for cells in reader(take(again)):
                if len(taken) > 1 and delimiter == "\t" and _are_rows(taken, cells):
                    yield from ((number, alone(line)) for number, line in taken)
                else:
                    yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error:
            # A quoted cell that began in any but the last of these lines would fail as this one.
            again = [taken.pop()] if len(taken) > 1 else []
            yield from ((number, alone(line)) for number, line in taken)
            taken.clear()


def _are_rows(lines: Sequence[Line], cells: Sequence[str]) -> bool:
    """Whether a stray quotation mark has paired up with a later one, such as that of 12"."""
    widths = [line.count("\t") for _, line in lines if line.strip()]
    swallowed = any("\n" in cell and "\t" in cell for cell in cells)
    return swallowed and (len(set(widths)) == 1 or min(widths) > 0)


def read_csv(data: bytes, encoding: Encoding) -> FileContent:
    text = document_text(data, encoding)
    delimiters = delimiters_of(text)
    delimiter = max(delimiters, key=partial(_fit, text))
    # One character beyond Latin-1 makes a whole text two or four times as large as its UTF-8.
    lines = enumerate(map(bytes.decode, io.BytesIO(text.encode())), 1)
    del text
    if delimiters != _DELIMITERS:
        next(lines)
    if not (table := table_text(itertools.starmap(_valid, csv_rows(lines, delimiter, len(data))))):
        raise Unreadable("its cells are all empty")
    return FileContent([Text(table)])


def _valid(number: int, cells: list[str] | Unreadable) -> list[str]:
    if isinstance(cells, Unreadable):
        raise Unreadable(f"line {number} is not valid CSV, as {cells}")
    return cells


def _fit(text: str, delimiter: str) -> tuple[int, int]:
    """How many rows have the same number of cells, and that number, unless most have one cell."""

    def fit(rows: Iterable[list[str]]) -> tuple[int, int]:
        widths = Counter(len(row) for row in rows if row)
        best = max(((n, width) for width, n in widths.items() if width > 1), default=(0, 0))
        return best if 4 * best[0] >= widths[1] else (0, 0)

    # Between tabs, quotation marks are often plain text.
    lines = text[:_SAMPLE].split("\n") if delimiter == "\t" else ()
    return max(fit(loose_rows(text, delimiter)), fit(line.split("\t") for line in lines if line))


def table_text(rows: Iterable[Sequence[str]]) -> str:
    """Empty rows and columns go, and titles above the header become paragraphs."""
    # One buffer holds all rows, since an object for each cell takes thirty times the file's size.
    lines, columns, count, seen = io.BytesIO(), set[int](), 0, 0
    for row in rows:
        _check_cells(seen := seen + len(row))
        cells = [" ".join(cell.split()) for cell in row]
        if any(cells):
            columns.update(itertools.compress(itertools.count(), cells))
            lines.write("\t".join(cells).rstrip("\t").encode(errors="surrogatepass") + b"\n")
            count += 1
    _check_cells(count * len(columns))
    kept, table, in_titles = sorted(columns), io.BytesIO(), len(columns) > 1
    lines.seek(0)
    for line in lines:
        found = line[:-1].split(b"\t")
        if in_titles := in_titles and len(found) == kept[0] + 1:
            table.write(found[-1] + b"\n\n")
        else:
            table.write(b"\t".join([found[n] if n < len(found) else b"" for n in kept]) + b"\n")
    lines.close()
    return str(table.getbuffer()[:-1], errors="surrogatepass")


def _check_cells(count: int) -> None:
    if count > _MOST_CELLS:
        raise Unreadable(f"it has a table of more than {_MOST_CELLS:,} cells, empty ones included")
