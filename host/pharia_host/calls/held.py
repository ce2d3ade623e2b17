"""Files that stay in the host while a skill runs.

In JSON, a reference stands in the place of such a file's base64. A skill that only passes a file
on, to be read, drawn or shown to a model, so never has its bytes.
"""

import binascii
import hashlib
import io
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from pharia_skill.csi import File
from pharia_skill.csi.files import HELD, to_base64
from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.csi.wire import Json, WireError, encode

from ..config.limits import MIB, Limits
from ..errors import TooLarge

COPIES = 8
"""About how often JSON is copied on its way into a skill. A file comes back out in CSI requests."""

_SLICE = 1 << 16
_REFERENCE = re.compile(rf"({HELD}[0-9a-f]{{32}})".encode())
# A shorter file stays as base64, which costs less than asking the skill for its metadata.
_LONG_DATA = re.compile(rb'"data"\s*:\s*"(data:[\w/\\.+=;-]{0,200};base64,)?(?=[\w+/\\]{65536})')
# Encoders of base64 wrap its lines, and some of JSON escape its signs. A backslash is no base64.
_ESCAPES = {rb"\\": b"!", rb"\n": b"", rb"\r": b"", rb"\/": b"/"}
_ESCAPES |= {rb"\u002B": b"+", rb"\u003d": b"="}


def new_reference() -> str:
    return HELD + secrets.token_hex(16)


class InputWithFiles(bytes):
    """A skill's input as JSON, and the bytes of each reference in it."""

    files: Mapping[str, bytes]
    as_sent: bytes | None
    """The JSON that the files were taken from, until it is clear that the skill takes them so."""

    @classmethod
    def of(cls, text: bytes, files: Mapping[str, bytes], as_sent: bytes | None = None) -> Self:
        input = cls(text)
        input.files, input.as_sent = files, as_sent
        return input

    @property
    def inlined_size(self) -> int:
        return len(self) + sum(len(data) for data in self.files.values()) * 4 // 3

    def fits(self, value: Json, place: SchemaPlace) -> bool:
        """Whether all references in `value`, which is this text parsed, will become a `File`."""
        return set(_references_in_files(value, place)) >= self.files.keys()


def inlined(input: bytes) -> bytes:
    """The input as plain JSON, with each file's base64 in its place."""
    if not isinstance(input, InputWithFiles):
        return input
    if input.as_sent:
        return input.as_sent
    pieces = []
    for number, piece in enumerate(_REFERENCE.split(input)):
        if number % 2 and (reference := piece.decode()) in input.files:
            piece = binascii.b2a_base64(input.files[reference], newline=False)
        pieces.append(piece)
    return b"".join(pieces)


def with_files_hashed(input: bytes) -> bytes:
    """The same for equal inputs, which random references are not."""
    files = input.files if isinstance(input, InputWithFiles) else {}

    def hashed(found: re.Match[bytes]) -> bytes:
        data = files.get(found[0].decode())
        return found[0] if data is None else hashlib.sha256(data).hexdigest().encode()

    return _REFERENCE.sub(hashed, input)


def with_files_apart(text: bytes) -> bytes:
    """The reverse of `inlined`. It parses nothing else, so numbers keep their spelling."""
    pieces: list[bytes] = []
    files: dict[str, bytes] = {}
    done = after = 0
    while (found := _LONG_DATA.search(text, after)) and (end := text.find(b'"', found.end())) > 0:
        after, reference = end, new_reference()
        try:
            files[reference] = _decoded(memoryview(text)[found.end() : end])
        except binascii.Error:
            continue
        pieces += text[done : found.end() - len(found[1] or b"")], reference.encode()
        done = end
    return InputWithFiles.of(b"".join([*pieces, text[done:]]), files, text) if files else text


def _decoded(spelling: memoryview) -> bytes:
    """In slices, between which other threads get their turn."""
    data, rest = io.BytesIO(), b""
    for start in range(0, len(spelling), _SLICE):
        rest += spelling[start : start + _SLICE]
        for escape, meaning in _ESCAPES.items() if b"\\" in rest else ():
            rest = rest.replace(escape, meaning)
        # The slice may end within an escape.
        whole = max(len(rest) - 6, 0) // 4 * 4
        data.write(binascii.a2b_base64(rest[:whole], strict_mode=True))
        rest = rest[whole:]
    data.write(binascii.a2b_base64(rest, strict_mode=True))
    return data.getvalue()


def _references_in_files(value: Json, place: SchemaPlace) -> Iterator[str]:
    if isinstance(value, list) and place.parts:
        for at, item in enumerate(value):
            yield from _references_in_files(item, place.item(at))
    elif isinstance(value, dict) and place.parts:
        objects = [option for option in place.parts if option.get("type") == "object"]
        is_file = objects and all(option.get("format") == "file" for option in objects)
        if is_file and isinstance(value.get("data"), str):
            yield value["data"]
        for name, item in value.items():
            yield from _references_in_files(item, place.member(name))


@dataclass
class HeldFiles:
    """The files of one call, by their references. It cannot reach those of another call."""

    limits: Limits
    files: dict[str, bytes] = field(default_factory=dict)

    def piece(self, request: Json) -> str:
        """For `[reference, offset]`, the next bytes in base64, which are none at the end."""
        match request:
            case [str(reference), int(offset)]:
                return to_base64(self._bytes(reference)[offset : offset + MIB // 4])
        raise WireError("The request to 'held_bytes' must be a reference and an offset.")

    def resolve(self, request: Json) -> None:
        """Put the bytes into each file of a CSI request. They are shared, and not copied."""
        size, values = 0, [request]
        for value in values:
            if isinstance(value, list):
                values += value
            elif isinstance(value, dict):
                values += value.values()
                for file in (value.get("file"), *_list(value.get("images"))):
                    if isinstance(file, dict) and _is_reference(file.get("data")):
                        file["data"] = self._bytes(file["data"])
                        size += len(file["data"])
        if size > self.limits.skill_memory:
            limit = self.limits.describe("skill_memory")
            raise TooLarge(f"The batch's files together are over {limit}. Send fewer at once.")

    def keep(self, file: File) -> Json:
        """Holds a file that the host has made, and gives its JSON. Past the limit, it is base64."""
        if self.size + len(file.data) > self.limits.skill_memory // 2:
            return encode(file)
        self.files[reference := new_reference()] = file.data
        return {"name": file.name, "data": reference}

    @property
    def size(self) -> int:
        return sum(map(len, self.files.values()))

    def _bytes(self, reference: str) -> bytes:
        if reference not in self.files:
            raise WireError("A file's data must be its bytes in base64.")
        return self.files[reference]


def _is_reference(value: Json) -> bool:
    return isinstance(value, str) and value.startswith(HELD)


def _list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else []
