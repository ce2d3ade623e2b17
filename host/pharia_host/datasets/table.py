"""A CSV file as a data set: its columns fill a skill's fields, and each cell is read by its type.

The separator is the one that makes the header name those fields. A cell that could mean two things
is refused.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice, takewhile
from typing import Any

from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.csi.wire import Json

from ..config.limits import Limits
from ..constraints.written.dates import date_readings, split_moment
from ..errors import InvalidRequest
from ..files.tables import csv_rows, delimiters_of, loose_rows
from ..files.text import Unreadable
from ..json_text import parse_json
from .rows import RowFormat, WrittenRow, check_bytes, sentence
from .schemas import choice_spelled, choices, label, loosely, quoted, required

# In a file of one column, a comma is part of the text.
_NO_SEPARATOR = "\x1f"
_LINES_ABOVE_HEADER = 30
_TRUTH = {"true": True, "yes": True, "y": True, "1": True}
_TRUTH |= {"false": False, "no": False, "n": False, "0": False}
_PLAIN = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([., '’])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?", re.ASCII)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_BETWEEN_ITEMS = re.compile(r"[;|\n]")


@dataclass(frozen=True)
class _Column:
    """`path` begins with `input` or `expected`."""

    index: int
    title: str
    path: tuple[str, ...]
    place: SchemaPlace
    required: bool


def read_table(lines: Iterable[str], format: RowFormat) -> Iterator[WrittenRow]:
    numbered = enumerate(lines, 1)
    top = list(islice((pair for pair in numbered if pair[1].strip()), 1))
    top += islice(numbered, _LINES_ABOVE_HEADER)
    if not top:
        return
    above, separator, header = _find_header([line for _, line in top], format)
    columns = _checked_columns(header, format)
    if above:
        format.note(f"The header is in line {top[above][0]}, and what is above it is left out.")
    reader = _CellReader(separator, format.limits)
    below = chain(top[above + 1 :], numbered)
    for number, cells in csv_rows(below, separator, int(format.limits.request_body)):
        origin = f"Line {number}"
        if isinstance(cells, Unreadable):
            yield WrittenRow(origin, problem=sentence(cells))
        elif cells == header and _cannot_be_data(cells, columns, reader):
            format.note(f"Line {number} repeats the header, and is left out.")
        elif any(map(str.strip, cells)):
            if cells == header:
                format.note(f"Line {number} equals the header, and is read as a row.")
            try:
                _check_width(cells, header, columns)
                check_bytes("".join(cells))
                yield WrittenRow(origin, **_values(cells, columns, reader))
            except InvalidRequest as error:
                yield WrittenRow(origin, problem=str(error))


def _find_header(lines: Sequence[str], format: RowFormat) -> tuple[int, str, list[str]]:
    """The first line that names the most fields. Titles and Excel's `sep=;` stand above it."""
    candidates = [
        (index, separator, next(loose_rows(line, separator), []))
        for index, line in enumerate(lines if format.input.parts else lines[:1])
        for separator in delimiters_of(lines[0])
    ]
    index, separator, header = max(
        candidates, key=lambda c: (len(_known_columns(c[2], format)), -c[0], len(c[2]))
    )
    return index, separator if len(header) > 1 else _NO_SEPARATOR, header


def _cannot_be_data(header: list[str], columns: list[_Column], reader: "_CellReader") -> bool:
    """Files that were joined repeat the header. But `text` may also be a text."""
    try:
        _values(header, columns, reader)
    except InvalidRequest:
        return True
    return any(
        column.path[0] == "expected"
        or (choices(column.place) and not choice_spelled(column.title, column.place))
        for column in columns
    )


def _check_width(cells: list[str], header: list[str], columns: list[_Column]) -> None:
    counts = f"The header has {len(header)} cells, and this row has {len(cells)}."
    if any(map(str.strip, cells[len(header) :])):
        raise InvalidRequest(f"{counts} Put a text that holds the separator in quotation marks.")
    for column in columns:
        if column.index >= len(cells) and (column.required or column.path[0] == "expected"):
            raise InvalidRequest(f"{counts} '{column.title}' is missing.")


def _values(cells: list[str], columns: list[_Column], reader: "_CellReader") -> dict[str, Any]:
    row: dict[str, Any] = {"input": {}, "expected": {}}
    for column in columns:
        text = cells[column.index].strip() if column.index < len(cells) else ""
        try:
            values = [reader.value(text, column.place)] if text else _meaning_of_empty(column)
        except InvalidRequest as error:
            raise InvalidRequest(f"In the column '{column.title}', {error}") from None
        for value in values:
            holder = row
            for name in column.path[:-1]:
                holder = holder.setdefault(name, {})
            holder[column.path[-1]] = value
    return row


def _meaning_of_empty(column: _Column) -> list[Any]:
    """No value at all leaves an input's field to its default, and a label unscored."""
    is_label = column.path[0] == "expected"
    if not (is_label or column.required):
        return []
    if column.place.takes("null"):
        return [None]
    if column.place.takes("array"):
        return [[]]
    return [""] if column.place.takes("string") and not is_label else []


def _known_columns(header: Sequence[str], format: RowFormat) -> list[_Column]:
    found = (_column(index, title.strip(), format) for index, title in enumerate(header))
    return [column for column in found if column]


def _checked_columns(header: Sequence[str], format: RowFormat) -> list[_Column]:
    """Refuses a header that no row could satisfy, and tells which columns are left out."""
    columns = _known_columns(header, format)
    titles = {index: title.strip() for index, title in enumerate(header) if title.strip()}
    has = f"its columns: {_listed(list(titles.values()))}"
    for number, column in enumerate(columns):
        for other in columns[:number]:
            if all(a == b for a, b in zip(column.path, other.path, strict=False)):
                raise InvalidRequest(
                    f"The columns {quoted(other.title)} and {quoted(column.title)} "
                    "fill the same field. Remove one."
                )
    filled = {column.path[1] for column in columns if column.path[0] == "input"}
    if missing := [name for name in required(format.input) if name not in filled]:
        raise InvalidRequest(f"The file has no column for {_listed(missing)} ({has}).")
    if format.input.names and not filled:
        raise InvalidRequest(f"The file has no column for {_listed(format.input.names)} ({has}).")
    used = {column.index for column in columns}
    unused = [title for index, title in titles.items() if index not in used]
    labels = [title for title in unused if loosely(title.partition(".")[0]) == "expected"]
    if format.labelled and labels:
        raise InvalidRequest(
            f"The column {quoted(labels[0])} names no field of the output "
            f"(it has: {_listed(format.output.names)}). Write expected.FIELD."
        )
    if (
        format.labelled
        and not format.blank_labels
        and all(column.path[0] == "input" for column in columns)
    ):
        raise InvalidRequest(f"The file has no column called expected.FIELD ({has}).")
    if ignored := [title for title in unused if title not in labels]:
        format.note(f"The skill has no field for these columns: {_listed(ignored)}.")
    return columns


def _column(index: int, title: str, format: RowFormat) -> _Column | None:
    if not title:
        return None
    head, _, rest = title.partition(".")
    if found := _field(title, format.input):
        return _Column(index, title, ("input", *found[0]), *found[1:])
    if loosely(head) == "input" and (found := _field(rest, format.input)):
        return _Column(index, title, ("input", *found[0]), *found[1:])
    if loosely(head) != "expected":
        # A skill without a schema gets each column as text.
        schemaless = not format.input.parts
        return _Column(index, title, ("input", title), format.input, False) if schemaless else None
    if not format.labelled:
        return None
    if found := _field(rest, format.output):
        return _Column(index, title, ("expected", *found[0]), found[1], False)
    if rest and (format.free_labels or not format.output.names):
        return _Column(index, title, ("expected", rest), format.output.member(rest), False)
    if not rest and not format.output.names:
        return _Column(index, title, ("expected",), format.output, False)
    return None


def _field(title: str, place: SchemaPlace) -> tuple[tuple[str, ...], SchemaPlace, bool] | None:
    """The path that a title such as `Address.City` names, its place, and if it is required."""
    head, _, rest = title.partition(".")
    for part, below in ((title, ""), (head, rest)):
        names = [name for name in place.names if name == part]
        names = names or [name for name in place.names if _bare(name) == _bare(part)]
        if len(names) != 1:
            continue
        name, needed = names[0], names[0] in required(place)
        if not below:
            return (name,), place.member(name), needed
        if inner := _field(below, place.member(name)):
            always_there = needed and not place.member(name).takes("null")
            return (name, *inner[0]), inner[1], always_there and inner[2]
    return None


def _bare(name: str) -> str:
    return loosely(name).replace(" ", "").replace("-", "")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:20])) + ", ..." * (len(names) > 20) or "none"


@dataclass(frozen=True)
class _CellReader:
    """`separator` tells the locale: a file with semicolons may write a thousand as 1.000."""

    separator: str
    limits: Limits

    def value(self, text: str, place: SchemaPlace) -> Json:
        """`text` is not empty. Raises `InvalidRequest` with a cause that follows the column."""
        if spelled := choice_spelled(text, place):
            return spelled[0] if len(spelled) == 1 else text
        if place.takes("date") or place.takes("date-time"):
            return text if _ISO_DATE.match(text) else _moment(text)
        if place.takes("file") or place.item(0).takes("file"):
            text = text if text.startswith("[") else text.replace("\\", "/")
        if place.takes("file"):
            return text
        if place.takes("string"):
            return self._decimal(text) if _may_be_decimal(place) else text
        if place.takes("array"):
            return self._json(text) if text.startswith("[") else self._items(text, place)
        if place.takes("object"):
            return self._json(text)
        if place.takes("boolean") and text.lower() in _TRUTH:
            return _TRUTH[text.lower()]
        if place.takes("number") or place.takes("integer"):
            return self._numeric(text, place)
        if place.takes("boolean"):
            raise InvalidRequest(f"{quoted(text)} is not true or false.")
        return text

    def _decimal(self, text: str) -> str:
        """As a string, since only that keeps its digits, and the zeros of a code such as 007."""
        number = self._number(text, whole=False)
        return (
            text if number is None or (_PLAIN.fullmatch(text) and "," not in text) else str(number)
        )

    def _numeric(self, text: str, place: SchemaPlace) -> int | float:
        whole = not place.takes("number")
        number = self._number(text, whole)
        if number is None or not (whole or math.isfinite(number)):
            raise InvalidRequest(f"{quoted(text)} is not a number.")
        if number == number.to_integral_value() and number.adjusted() < 1000:
            return int(number)
        if whole:
            raise InvalidRequest(f"{quoted(text)} is not a whole number.")
        return float(number)

    def _number(self, written: str, whole: bool) -> Decimal | None:
        text = unicodedata.normalize("NFKC", written).replace("−", "-")
        if not all(character.isdecimal() for character in written if character.isdigit()):
            return None  # Normalising would turn 10² into 102.
        plain, grouped = _PLAIN.fullmatch(text), _GROUPED.fullmatch(text)
        if plain and grouped and (whole or "," in text or self.separator == ";"):
            if not (whole and self.separator == "," and "," in text):
                raise InvalidRequest(
                    f"{quoted(written)} could be {re.sub('[.,]', '', text)} or "
                    f"{text.replace(',', '.')}0. Write one of these."
                )
            plain = None
        if not plain and grouped:
            text = text.replace(grouped[1], "")
        return Decimal(text.replace(",", ".")) if plain or grouped else None

    def _items(self, text: str, place: SchemaPlace) -> list[Json]:
        parts = _BETWEEN_ITEMS.split(text)
        if len(parts) == 1 and "," in text:
            known = choices(place.item(0))
            if not known or any("," in label(choice) for choice in known):
                raise InvalidRequest(
                    f"{quoted(text)} could be one item or several. "
                    "Put a semicolon after each, or write a JSON array."
                )
            parts = text.split(",")
        items = filter(None, map(str.strip, parts))
        return [self.value(item, place.item(index)) for index, item in enumerate(items)]

    def _json(self, text: str) -> Json:
        return parse_json(text.encode(), self.limits, quoted(text))


def _may_be_decimal(place: SchemaPlace) -> bool:
    """In an input's schema, a `Decimal` is a number or else a string."""
    kinds = [option.get("type") for option in place.parts]
    return place.takes("decimal") or "number" in takewhile(lambda kind: kind != "string", kinds)


def _moment(text: str) -> str:
    day, time = split_moment(text) or ("", None)
    # Pydantic would take a spreadsheet's serial number for seconds since 1970.
    if not (days := sorted({found.isoformat() for found in date_readings(day).values()})):
        raise InvalidRequest(f"{quoted(text)} is not a date such as 2030-01-31.")
    if len(days) > 1:
        raise InvalidRequest(f"{quoted(text)} could be {' or '.join(days)}. Write one of these.")
    return days[0] if time is None else f"{days[0]}T{time.isoformat()}"
