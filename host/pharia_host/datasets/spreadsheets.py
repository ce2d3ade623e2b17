"""A batch's results as a CSV file or a workbook. Nested fields are columns, and records rows."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from pharia_skill.csi.fields import pointer
from pharia_skill.csi.numerals import Numeral
from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.csi.wire import Json, dumps
from pharia_skill.disk import scratch_folder

from ..errors import InvalidRequest

Cell = str | bool | int | float | Decimal | date | time
Column = tuple[str, ...]
"""The names that lead to a value. Those of the output's begin with `output`."""
Row = dict[Column, Cell]
Notes = dict[str, dict[str, Json]]
"""By their names, dicts that speak of the output's values by JSON pointers, like `confidence`."""

# Excel's own limits.
_ROWS, _COLUMNS, _CHARACTERS, _DIGITS = 1_048_576, 16_384, 32_767, 15
_FIRST_DAY = date(1900, 3, 1)
_OWN = ("row", "file", "error", "acted")
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")
_MOMENTS: dict[str, Callable[[str], Cell]] = {
    "date": date.fromisoformat,
    "date-time": datetime.fromisoformat,
    "time": time.fromisoformat,
}


def write_spreadsheet(
    file: BinaryIO, path: Path, results: Iterable[dict[str, Any]], output: SchemaPlace
) -> None:
    """In the format that `path` names. `results` are read twice, and none is kept."""
    is_workbook = path.suffix.lower() == ".xlsx"

    def rows() -> Iterator[Row]:
        every = (row for result in results for row in _rows_of(result, output))
        return map(_within_cells, every) if is_workbook else every

    used = dict.fromkeys([("row",), ("error",), *_declared(output, ("output",), [])])
    for row in rows():
        used |= dict.fromkeys(row)
        if len(used) > _COLUMNS:
            raise InvalidRequest(
                f"The results have more than {_COLUMNS:,} columns, which no spreadsheet holds. "
                "Return a list of records in place of a dict."
            )
    columns = _in_order(used)
    table = ([row.get(column) for column in columns] for row in rows())
    if is_workbook:
        with scratch_folder(path.parent) as folder:
            _write_workbook(file, list(map(_title, columns)), table, folder)
    else:
        _write_csv(file, list(map(_title, columns)), table)


def _rows_of(result: dict[str, Any], place: SchemaPlace) -> Iterator[Row]:
    """Each row repeats what stands outside its list. Two lists follow one another."""
    output, notes = result.get("output"), Notes()
    if isinstance(output, dict):
        notes = {name: value for name, value in output.items() if _is_note(value, output)}
        output = {name: value for name, value in output.items() if name not in notes}
    notes["page"] = result.get("pages", {}) | notes.get("page", {})
    own: Row = {(name,): result[name] for name in _OWN if name in result}
    cells, below = _flattened(output, place, ("output",), "", notes)
    return (own | cells | row for row in below or [{}])


def _is_note(value: Json, output: dict[str, Json]) -> bool:
    if not isinstance(value, dict) or not value:
        return False
    return all(isinstance(n, int | float) and _points_into(output, at) for at, n in value.items())


def _points_into(value: Json, key: str) -> bool:
    try:
        for step in key.split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            value = value[int(name) if isinstance(value, list) else name]
    except (LookupError, TypeError, ValueError):
        return False
    return key.startswith("/")


def _flattened(
    value: Json, place: SchemaPlace, column: Column, at: str, notes: Notes
) -> tuple[Row, list[Row]]:
    """The value's own cells, and the rows of the lists in it."""
    cells: Row = {}
    rows: list[Row] = []
    if isinstance(value, dict):
        for name, member in value.items():
            inner = (place.member(name), (*column, name), at + pointer((name,)))
            more, below = _flattened(member, *inner, notes)
            cells |= more
            rows += below
    elif isinstance(value, list) and _takes_rows(value, at, notes):
        for index, item in enumerate(value):
            own, below = _flattened(item, place.item(index), column, f"{at}/{index}", notes)
            rows += [own | row for row in below or [{}]]
    elif value is not None and value != []:
        cells[column] = _cell(value, place)
        cells |= {(*column, name): own[at] for name, own in notes.items() if at in own}
    return cells, rows


def _takes_rows(items: list[Json], at: str, notes: Notes) -> bool:
    """Plain items share a cell, unless each has a page to show."""
    has_records = any(isinstance(item, dict) for item in items)
    return has_records or any(f"{at}/{index}" in notes["page"] for index in range(len(items)))


def _cell(value: Json, place: SchemaPlace) -> Cell:
    if isinstance(value, list):
        is_plain = all(isinstance(item, str) and item and ";" not in item for item in value)
        return "; ".join(value) if is_plain else dumps(value)
    if isinstance(value, Numeral):
        if not _NUMBER.fullmatch(value.text):
            return float(value)
        # Python spells a very small or large float otherwise than JSON, with the same digits.
        is_float = Decimal(value.text).as_tuple() == Decimal(repr(float(value))).as_tuple()
        return float(value) if is_float else Decimal(value.text)
    # Where a plain string is allowed too, the value may be one.
    strings = [part.get("format") for part in place.parts if part.get("type") == "string"]
    if isinstance(value, str) and None not in strings:
        if "decimal" in strings and _NUMBER.fullmatch(value):
            return Decimal(value)
        for read in filter(None, (_MOMENTS.get(str(format)) for format in strings)):
            with suppress(ValueError):
                return read(value)
    cell: Cell = value
    return cell


def _declared(place: SchemaPlace, column: Column, within: list[list[str]]) -> Iterator[Column]:
    """The schema's columns, so that a field has one even if no row fills it."""
    inner = place.item(0) if place.item(0).names else place
    if inner.names and inner.names not in within:
        for name in inner.names:
            yield from _declared(inner.member(name), (*column, name), [*within, inner.names])
    elif inner.parts and not inner.takes("object"):
        yield column


def _in_order(columns: Iterable[Column]) -> list[Column]:
    """Those of one field stand together, in the order in which they came."""
    rank: dict[Column, int] = {(name,): number for number, name in enumerate(_OWN)}

    def key(column: Column) -> list[int]:
        return [rank.setdefault(column[: n + 1], len(rank)) for n in range(len(column))]

    return sorted(columns, key=key)


def _title(column: Column) -> str:
    is_plain = column[0] == "output" and column[1:] and not (column[1] in _OWN and not column[2:])
    return ".".join(column[1:] if is_plain else column)


def _write_csv(file: BinaryIO, titles: list[str], rows: Iterable[Sequence[Cell | None]]) -> None:
    # Without the byte order mark, Excel would not read it as UTF-8.
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    writer = csv.writer(text)
    writer.writerow(map(_as_text, titles))
    writer.writerows(map(_as_text, row) for row in rows)
    text.detach()


def _as_text(cell: Cell | None) -> str:
    if isinstance(cell, str):
        # A spreadsheet would run it as a formula. In many locales, a semicolon begins a cell too.
        cell = re.sub(r";(?=[-+=@])", ";'", cell)
        return f"'{cell}" if _FORMULA.match(cell) else cell
    if isinstance(cell, bool):
        return str(cell).upper()
    return "" if cell is None else str(cell)


def _within_cells(row: Row) -> Row:
    """A text that is too long for a cell goes on in further columns."""
    # Excel counts a character beyond the basic plane twice.
    for column, cell in list(row.items()):
        if isinstance(cell, str) and len(cell.encode("utf-16-le")) > 2 * _CHARACTERS:
            size = _CHARACTERS // 2 if max(cell) > "\uffff" else _CHARACTERS
            for number, start in enumerate(range(0, len(cell), size), 1):
                row[(*column, str(number)) if start else column] = cell[start : start + size]
    return row


def _write_workbook(
    file: BinaryIO, titles: list[str], rows: Iterable[Sequence[Cell | None]], scratch: Path
) -> None:
    book = xlsxwriter.Workbook(
        file, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
    )
    bold, formats = book.add_format({"bold": True}), {}
    for count, row in enumerate(rows):
        if not count % (_ROWS - 1):
            sheet = book.add_worksheet(
                f"Results {count // (_ROWS - 1) + 1}" if count else "Results"
            )
            sheet.freeze_panes(1, 0)
            sheet.set_column(1, len(titles) - 1, 20)
            for index, title in enumerate(titles):
                sheet.write_string(0, index, title, bold)
        for index, cell in enumerate(row):
            if cell is not None:
                value, shown = _for_excel(cell)
                if shown not in formats:
                    formats[shown] = book.add_format({"num_format": shown})
                # `write` would make a formula or a link of a text.
                write = sheet.write_string if isinstance(value, str) else sheet.write
                write(count % (_ROWS - 1) + 1, index, value, formats[shown])
    try:
        book.close()
    except FileCreateError as error:
        raise error.args[0] from None


def _for_excel(cell: Cell) -> tuple[Cell, str]:
    """The value and its number format. What Excel would change, it gets as text."""
    if isinstance(cell, bool | float):
        return cell, "General"
    if isinstance(cell, int | Decimal):
        _, digits, exponent = Decimal(cell).as_tuple()
        places = -int(exponent)
        if len("".join(map(str, digits)).rstrip("0")) <= _DIGITS and -30 <= places <= 30:
            is_small = len(digits) - places <= _DIGITS
            return (cell, f"0.{'0' * places}".rstrip(".")) if is_small else (str(cell), "@")
    elif isinstance(cell, datetime):
        if not (cell.utcoffset() or cell.microsecond % 1000) and cell.date() >= _FIRST_DAY:
            zone = ' "UTC"' if cell.tzinfo else ""
            return cell.replace(tzinfo=None), f"yyyy-mm-dd hh:mm:ss{zone}"
    elif isinstance(cell, date) and cell >= _FIRST_DAY:
        return cell, "yyyy-mm-dd"
    elif isinstance(cell, time) and not (cell.tzinfo or cell.microsecond % 1000):
        return cell, "hh:mm:ss"
    # Under the format for text, Excel shows a long one as hashes.
    text = str(cell)
    return text, "@" if len(text) < 256 else "General"
