"""A data set's rows, numbered and ready to send, from JSON Lines, a CSV file or a folder."""

import hashlib
import json
import os
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path

from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.csi.wire import Json, dumps

from ..calls.inputs import takes_files, with_paths_read
from ..errors import Conflict, InvalidRequest, TooLarge
from ..files.records import json_values
from ..files.text import Unreadable, decode_text, detect_encoding, read_lines, sample_of
from ..json_text import parse_json
from .rows import RowFormat, WrittenRow, check_bytes, check_labels, sentence
from .schemas import choices, required
from .table import read_table


@dataclass(frozen=True)
class DataRow:
    """`id` is a hash of what the row means, whichever way it was saved."""

    number: int
    id: str
    written: WrittenRow
    input: bytes
    problem: str | None


class DataSet:
    """The data is read once to count and hash its rows, and again for each use. No row is kept."""

    def __init__(self, path: Path, format: RowFormat, own: Collection[Path] = ()) -> None:
        self.path, self._format, self._own = path, format, own
        self._checksums = array("I")
        whole, problems = hashlib.sha256(), 0
        first_problem = None
        for row in self._read():
            whole.update(row.id.encode())
            self._checksums.append(zlib.crc32(row.id.encode()))
            problems += row.problem is not None
            first_problem = first_problem or row.problem
        self.digest = whole.hexdigest()
        if not self._checksums:
            raise InvalidRequest(f"{path} has no {'files' if path.is_dir() else 'rows'}.")
        if problems == len(self) and format.labelled:
            raise InvalidRequest(f"No case of {path} can be used. {first_problem}")

    def __len__(self) -> int:
        return len(self._checksums)

    def __iter__(self) -> Iterator[DataRow]:
        for row, checksum in zip_longest(self._read(), self._checksums):
            if row is None or zlib.crc32(row.id.encode()) != checksum:
                raise Conflict(f"{self.path} has changed while it was being read.")
            yield row

    def _read(self) -> Iterator[DataRow]:
        try:
            folder = self.path if self.path.is_dir() else self.path.parent
            for number, written in enumerate(self._written(), 1):
                yield self._row(number, written, folder)
        except OSError as error:
            raise InvalidRequest(f"Cannot read {error.filename}: {error.strerror}.") from None
        except Unreadable as cause:
            raise InvalidRequest(
                f"Cannot read {self.path}: {cause}. A data set is CSV, JSON Lines or a folder."
            ) from None

    def _written(self) -> Iterator[WrittenRow]:
        path, format = self.path, self._format
        if path.is_dir():
            return _read_folder(path, format, self._own)
        if path.exists() and not path.is_file():
            raise InvalidRequest(f"{path} is no regular file, and must be read twice. Save it.")
        lines = _lines(path, format)
        top = list(islice(lines, 20))
        suffix, start = path.suffix.lower(), "".join(top).lstrip()[:1]
        named_json = suffix in (".jsonl", ".ndjson", ".json")
        is_json = named_json or start == "{" or (start == "[" and suffix not in (".csv", ".tsv"))
        return (_read_json_lines if is_json else read_table)(chain(top, lines), format)

    def _row(self, number: int, written: WrittenRow, folder: Path) -> DataRow:
        format, problem, whole, input = self._format, written.problem, None, b""
        if problem is None:
            try:
                if format.labelled:
                    check_labels(written.expected, format)
                read = partial(format.read_file, folder)
                whole = with_paths_read(written.input, format.input, folder, read)
                input = dumps(whole).encode()
                if len(input) > format.limits.request_body:
                    raise TooLarge(f"The input is over {format.limits.describe('request_body')}.")
            except (InvalidRequest, TooLarge) as error:
                problem = str(error).encode(errors="replace").decode()
        # Without the problem, whose words hold the path as the user happened to type it.
        meaning = [whole, written.expected if format.labelled else None, written.file]
        id = hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:24]
        return DataRow(number, id, written, input, problem and f"{written.origin}: {problem}")


def _lines(path: Path, format: RowFormat) -> Iterator[str]:
    encoding = detect_encoding(sample_of(path), format.encoding)
    if encoding.guess:
        format.note(f"{path} is read as {encoding.guess}. If that is wrong, pass --encoding.")
    for line in read_lines(path, encoding, format.limits.request_body + 1):
        if len(line) > format.limits.request_body:
            raise TooLarge(f"A line of {path} is over {format.limits.describe('request_body')}.")
        yield line


def _read_json_lines(lines: Iterable[str], format: RowFormat) -> Iterator[WrittenRow]:
    limits = format.limits
    for place, value in json_values(
        lines, limits.request_body, of_arrays=format.input.takes("array")
    ):
        origin = place.capitalize()
        try:
            if isinstance(value, Unreadable):
                raise InvalidRequest(sentence(value))
            # What a host would refuse as a call's input.
            check_bytes(text := json.dumps(value, ensure_ascii=False))
            parse_json(text.encode(), limits, "It")
        except InvalidRequest as error:
            yield WrittenRow(origin, problem=str(error))
        else:
            yield _json_row(origin, value, format)


def _json_row(origin: str, value: Json, format: RowFormat) -> WrittenRow:
    is_case = isinstance(value, dict) and value.keys() >= {"input", "expected"}
    if is_case and (format.labelled or "input" not in format.input.names):
        return WrittenRow(origin, value["input"], value["expected"])
    if format.blank_labels:
        is_wrapped = isinstance(value, dict) and "input" in value.keys() - format.input.names
        return WrittenRow(origin, value["input"] if is_wrapped else value)
    if format.labelled:
        return WrittenRow(origin, value, problem='It is not {"input": ..., "expected": ...}.')
    return WrittenRow(origin, value)


def _read_folder(folder: Path, format: RowFormat, own: Collection[Path]) -> Iterator[WrittenRow]:
    """`own` are the files that the run itself writes, as resolved paths."""
    if format.labelled:
        raise InvalidRequest(
            f"{folder} is a folder, and says nothing of what is expected. "
            "List the cases in a CSV or JSON Lines file, in which a cell may name a file."
        )
    field = _field(format)
    place = format.input.member(field)
    for path in _files(folder.resolve()):
        if path in own:
            continue
        relative = path.relative_to(folder.resolve()).as_posix()
        name = os.fsencode(relative).decode(errors="replace")
        try:
            value = (
                relative
                if takes_files(place)
                else _text(format.read_file(folder, path).data, format)
            )
        except (InvalidRequest, TooLarge) as error:
            yield WrittenRow(name, problem=str(error), file=name)
        else:
            yield WrittenRow(name, {field: [value] if place.takes("array") else value}, file=name)


def _files(folder: Path) -> Iterator[Path]:
    for name in sorted(entry.name for entry in folder.iterdir()):
        path = folder / name
        # Hidden files, and what Windows and Office leave behind.
        if name.startswith((".", "~$")) or name.lower() in ("thumbs.db", "desktop.ini"):
            continue
        if not path.is_dir():
            yield from [path] * (path.is_file() or not path.exists())
        elif not path.is_symlink():
            yield from _files(path)


def _field(format: RowFormat) -> str:
    input, needed = format.input, required(format.input)
    files = [name for name in input.names if takes_files(input.member(name))]
    texts = [name for name in input.names if _takes_text(input.member(name))]
    fitting = [format.field] if format.field else [n for n in needed if n in files + texts]
    fitting = fitting or files or texts
    known = ", ".join(files + texts) or "none"
    if len(fitting) != 1 or (input.parts and fitting[0] not in files + texts):
        raise InvalidRequest(
            f"Name the field that takes each file with --field (those that can: {known})."
            if len(needed) < 2
            else f"A file fills one field, and the skill needs {', '.join(needed)}. "
            "Write a CSV file, in which a cell may name a file."
        )
    if others := [name for name in needed if name != fitting[0]]:
        raise InvalidRequest(
            f"A file fills '{fitting[0]}', and the skill also needs {', '.join(others)}. "
            "Write a CSV file, in which a cell may name a file."
        )
    return fitting[0]


def _takes_text(place: SchemaPlace) -> bool:
    return place.takes("string") and not choices(place)


def _text(data: bytes, format: RowFormat) -> str:
    try:
        encoding = detect_encoding(data, format.encoding)
        if encoding.guess:
            format.note(f"Files are read as {encoding.guess}. If that is wrong, pass --encoding.")
        return decode_text(data, encoding)
    except Unreadable as cause:
        raise InvalidRequest(f"The skill takes text, and {cause}.") from None
