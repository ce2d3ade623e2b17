"""JSON Lines: the values in such a file, and the documents that they stand for."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pharia_skill.csi.document_index import Image, Modality, Text
from pharia_skill.csi.numerals import numeral

from .text import FileContent, Unreadable, detect_encoding, document_text

# In order of preference. The others are what common exports and data sets call them.
_NAME_KEYS = ("name", "id", "_id")
_TEXT_KEYS = ("text", "contents", "content", "page_content", "body")
_BETWEEN = re.compile(r"[\s,]*")


def _constant(name: str) -> None:
    """Python and pandas write NaN for a missing value."""
    if name != "NaN":
        raise json.JSONDecodeError(f"JSON has no {name}", "", 0)


_DECODER = json.JSONDecoder(parse_float=numeral, parse_constant=_constant)


def json_values(
    lines: Iterable[str], longest: int, *, of_arrays: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each value with its place in the file, or an `Unreadable` that costs no other value.

    It also takes what people save under the same name: indented objects and, unless the values
    are arrays themselves, one array. Neither may have more than `longest` characters.
    """
    numbered = itertools.dropwhile(lambda line: not line[1].strip(), enumerate(lines, 1))
    block: list[str] = []
    first, size, is_array, is_open = 0, 0, False, False
    for number, line in numbered:
        if not first:
            first, is_array = number, line.lstrip().startswith("[") and not of_arrays
        elif not is_array and (line.startswith("{") or not is_open):
            yield from _values_in("".join(block), first)
            block, first, size = [], number, 0
        is_open = is_open if block else _is_open(line)
        block.append(line)
        if (size := size + len(line)) > longest:
            raise Unreadable(
                f"the value in line {first} has over {longest:,} characters; write one row a line"
            )
    yield from (_items_in if is_array else _values_in)("".join(block), first)


def _is_open(line: str) -> bool:
    """Whether the line begins an object that goes on in the next."""
    closed = line.rstrip(", \t\n").endswith("}") and line.count("{") <= line.count("}")
    return line.lstrip().startswith("{") and not closed


def _values_in(block: str, line: int) -> Iterator[tuple[str, Any]]:
    start = end = 0
    while (gap := _BETWEEN.match(block, end)) and gap.end() < len(block):
        line += block.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = _DECODER.raw_decode(block, start)
        except (ValueError, RecursionError) as error:
            last = line + block.rstrip().count("\n", start)
            place = f"line {line}" if last == line else f"lines {line} to {last}"
            yield place, Unreadable(f"it is not valid JSON ({_cause(error)})")
            return
        yield f"line {line}", value


def _items_in(array: str, line: int) -> Iterator[tuple[str, Any]]:
    try:
        items = _DECODER.decode(array)
    except (ValueError, RecursionError) as error:
        where = ""
        if isinstance(error, json.JSONDecodeError) and error.doc:
            where = f" in line {line + error.lineno - 1}"
        raise Unreadable(f"it is not a valid JSON array ({_cause(error)}{where})") from None
    return ((f"item {number}", item) for number, item in enumerate(items, 1))


def _cause(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "a value is too deep or too long"
    return error.msg.removesuffix(" at").removesuffix(" starting")


@dataclass(frozen=True)
class Record:
    name: str | None
    content: FileContent


def read_records(
    data: bytes, encoding: str | None = None
) -> Iterator[tuple[str, Record | Unreadable]]:
    """Each record with its place in the file. A bad one does not cost the others."""
    found = detect_encoding(data, encoding)
    text = document_text(data, found)
    for place, value in json_values(map(bytes.decode, io.BytesIO(text.encode())), len(text)):
        try:
            yield place, value if isinstance(value, Unreadable) else record_of(value, found.guess)
        except Unreadable as problem:
            yield place, problem


def record_of(value: Any, guessed_encoding: str | None = None) -> Record:
    """Keys that are neither the name nor the text join the metadata."""
    if not isinstance(value, dict):
        raise Unreadable('it is not an object such as {"name": "...", "text": "..."}')
    rest = dict(value)
    name, text = _take(rest, _NAME_KEYS), _take(rest, _TEXT_KEYS)
    if text is None:
        raise Unreadable(f'it has no "text" (its keys: {", ".join(value)[:200] or "none"})')
    if isinstance(name, float) and name.is_integer():
        name = int(name)
    if name is not None and type(name) not in (str, int):
        raise Unreadable("its name is not a string or a whole number")
    metadata = _take(rest, ("metadata",))
    rest.pop("metadata", None)
    if rest and metadata is not None and not isinstance(metadata, dict):
        metadata = {"metadata": metadata}
    metadata = rest | (metadata or {}) if rest else metadata
    content = FileContent(_items(text), metadata, guessed_encoding)
    return Record(None if name is None else str(name), content)


def _take(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        for spelling, value in record.items():
            if value is not None and spelling.strip().lower() == key:
                return record.pop(spelling)
    return None


def _items(text: Any) -> list[Modality]:
    items: list[Modality] = []
    for item in text if isinstance(text, list) else [text]:
        match item:
            case str(words) | {"text": str(words)}:
                items.append(Text(words))
            case {"modality": "image"}:
                items.append(Image())
            case _:
                raise Unreadable("its text is not a string or a list of strings")
    return items
