"""A skill's input from more than JSON: from a form's parts, and from files on disk."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from pharia_skill.csi import File
from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.csi.wire import Json, encode

from ..config.limits import Limits
from ..errors import InvalidRequest, TooLarge
from ..json_text import parse_json


def takes_files(place: SchemaPlace) -> bool:
    return place.takes("file") or place.item(0).takes("file")


def read_file(path: Path, limits: Limits) -> File:
    try:
        if path.stat().st_size > limits.request_body:
            raise TooLarge(f"The file {path} is over {limits.describe('request_body')}.")
        return File.from_path(path)
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InvalidRequest(f"Cannot read {str(path)[:200]!r}: {error}.") from None


def with_paths_read(
    value: Json, place: SchemaPlace, folder: Path, read: Callable[[Path], File]
) -> Json:
    """A string in the place of a `File` is its path, from `folder`.

    This is only for what a command's own user wrote. No route may read the host's disk.
    """
    match value:
        case str() if place.takes("file") and not place.takes("string"):
            path = Path(value).expanduser() if value.startswith("~/") else folder / value
            return encode(read(path))
        case list() if place.parts:
            return [with_paths_read(v, place.item(i), folder, read) for i, v in enumerate(value)]
        case dict() if place.parts:
            return {k: with_paths_read(v, place.member(k), folder, read) for k, v in value.items()}
    return value


def with_parts(
    input: Json, parts: Iterable[tuple[str, File | str]], place: SchemaPlace, limits: Limits
) -> Json:
    """Each part sets the field of its name. Several parts of one name make a list."""
    grouped: dict[str, list[File | str]] = {}
    for name, part in parts:
        grouped.setdefault(name, []).append(part)
    if grouped and not isinstance(input, dict):
        raise InvalidRequest(f"The input must be a JSON object, to take '{next(iter(grouped))}'.")
    for name, given in grouped.items():
        if name in input:
            raise InvalidRequest(f"The field '{name}' is given twice: by itself, and in the JSON.")
        field = place.member(name)
        if given == [""] and field.parts and not field.takes("string"):
            continue  # A form's box that was left empty.
        has_files = any(isinstance(part, File) for part in given)
        if has_files and place.parts and not takes_files(field):
            known = ", ".join(n for n in place.names if takes_files(place.member(n))) or "none"
            raise InvalidRequest(f"The input has no file field '{name}' (it has: {known}).")
        input = {**input, name: _field(name, given, field, limits)}
    return input


def _field(name: str, parts: list[File | str], place: SchemaPlace, limits: Limits) -> Json:
    first = parts[0]
    if place.takes("array") or (len(parts) > 1 and not place.parts):
        if len(parts) == 1 and isinstance(first, str):
            with suppress(InvalidRequest):
                if isinstance(whole := parse_json(first.encode(), limits, name), list):
                    return whole
        return [_value(name, part, place.item(at), limits) for at, part in enumerate(parts)]
    if len(parts) > 1:
        raise InvalidRequest(f"The field '{name}' takes one value, and {len(parts)} are given.")
    return _value(name, first, place, limits)


def _value(name: str, part: File | str, place: SchemaPlace, limits: Limits) -> Json:
    if isinstance(part, File):
        return encode(part)
    if place.takes("string") or not place.parts:
        return part
    try:
        return parse_json(part.encode(), limits, name)
    except InvalidRequest:
        if place.takes("file"):
            raise InvalidRequest(
                f"The field '{name}' takes a file, and its part has no file name. "
                f"With curl, write -F {name}=@PATH."
            ) from None
        return part  # The skill's own validation says what is wrong with it.
