"""A skill's files on their way into a guest. Builds and drafts use the same bundle.

It is never stored: the SDK that packs it is the one that unpacks it.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..definition import Kind

SKILL_FOLDER = "/skill"
"""Where the guest sees the author's files."""

PACKAGES_FOLDER = "/packages"
"""Where it sees installed packages."""


class Packed(NamedTuple):
    size: int
    compressed: bytes | memoryview

    @classmethod
    def of(cls, content: bytes, level: int = 6) -> Self:
        return cls(len(content), zlib.compress(content, level))

    def read(self) -> bytes:
        return zlib.decompress(self.compressed)


@dataclass(frozen=True)
class Bundle:
    main: str
    """The module that holds the skill."""
    kind: Kind
    files: Mapping[str, Packed]
    """By their path in the guest."""
    late_imports: Mapping[str, bool]
    """What the source imports inside functions, and whether it can do without."""
    native: Mapping[str, str]
    """Top-level modules whose native code was left out, and the packages that they belong to."""

    def pack(self) -> bytes:
        sizes = {path: (file.size, len(file.compressed)) for path, file in self.files.items()}
        header = json.dumps({**vars(self), "files": sizes}).encode()
        return b"".join([header, b"\n", *(file.compressed for file in self.files.values())])

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        start = data.index(b"\n") + 1
        header, view, files = json.loads(data[:start]), memoryview(data), {}
        for path, (size, length) in header["files"].items():
            files[path] = Packed(size, view[start : start + length])
            start += length
        return cls(**{**header, "files": files})
