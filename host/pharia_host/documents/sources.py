"""Finding the documents in files and folders, and naming them."""

import dataclasses
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..files.readers import RECORD_SUFFIXES, SUFFIXES, read_content, suffix_of
from ..files.records import Record, read_records
from ..files.text import FileContent, Unreadable


@dataclass(frozen=True)
class SourceFile:
    """The file that a document was added from. Its path follows no link below the given folder."""

    file: Path
    identity: str = ""
    """It stays the same if the given folder is renamed or moved on its disk."""
    mounted: bool = False
    """Whether the file is on another disk than the given folder."""

    @classmethod
    def of(cls, file: Path, root: Path) -> Self:
        try:
            own, top = file.stat(), root.stat()
        except OSError:
            return cls(file)
        return cls(file, f"{top.st_ino}:{own.st_ino}:{own.st_mtime_ns}", own.st_dev != top.st_dev)

    def pack(self) -> bytes:
        return b"\0".join([os.fsencode(self.file), self.identity.encode(), b"m" * self.mounted])

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Format 2 has only the path."""
        file, identity, mounted, *_ = *packed.split(b"\0"), b"", b""
        return cls(Path(os.fsdecode(file)), identity.decode(), bool(mounted))


@dataclass(frozen=True)
class Found:
    """A document, or the reason why there is none. `weight` is its share of the whole job."""

    origin: str
    name: str
    content: FileContent | Unreadable
    weight: float
    source: SourceFile | None = None


@dataclass(frozen=True)
class Files:
    """`wanted` pairs each file with its document's name: its path below the given folder."""

    wanted: Sequence[tuple[Path, str]]
    ignored: Sequence[Path]
    sources: Mapping[Path, SourceFile]
    """Of each wanted file."""
    folders: Mapping[Path, Sequence[Path]]
    """Each given folder's absolute path, and the wanted files in it."""

    def read(self, encoding: str | None = None) -> Iterator[Found]:
        sizes = [_size(path) + 1 for path, _ in self.wanted]
        total = sum(sizes)
        for (path, name), size in zip(self.wanted, sizes, strict=True):
            for found in _read(path, name, size / total, encoding):
                yield dataclasses.replace(found, source=self.sources[path])


def find_files(paths: Sequence[Path]) -> Files:
    """A folder gives its files of known kinds, hidden ones aside. A named file is always tried."""
    wanted: list[tuple[Path, str]] = []
    ignored: list[Path] = []

    def visit(folder: Path, root: Path, above: frozenset[Path]) -> None:
        try:
            children = sorted(folder.iterdir())
        except OSError:
            # Reading it fails in the same way, and is reported in its turn.
            wanted.append((folder, folder.name))
            return
        for child in children:
            if child.name.startswith((".", "~$")):
                continue
            if os.path.isdir(child):  # noqa: PTH112 (`Path.is_dir` raises if it may not look)
                if child.resolve() not in above:
                    visit(child, root, above | {child.resolve()})
            elif suffix_of(child.name) in SUFFIXES:
                wanted.append((child, child.relative_to(root).as_posix()))
            else:
                ignored.append(child)

    sources: dict[Path, SourceFile] = {}
    folders: dict[Path, list[Path]] = {}
    for path in paths:
        known = len(wanted)
        if os.path.isdir(path):  # noqa: PTH112
            visit(path, path, frozenset([root := path.resolve()]))
            folders[root] = [file for file, _ in wanted[known:]]
            sources |= {f: SourceFile.of(root / f.relative_to(path), root) for f in folders[root]}
        else:
            wanted.append((path, path.name))
            root = Path(os.path.realpath(path.parent))
            sources[path] = SourceFile.of(root / path.name, root)
    # macOS may hand out a name in decomposed form, which nobody would type.
    unique = {(os.path.realpath(p), unicodedata.normalize("NFC", name)): p for p, name in wanted}
    left_out = [path for path in ignored if path not in paths]
    return Files([(path, name) for (_, name), path in unique.items()], left_out, sources, folders)


def holds_records(name: str) -> bool:
    return suffix_of(name) in (*RECORD_SUFFIXES, ".json")


def found_records(
    data: bytes, origin: str, file: str | None, weight: float, encoding: str | None = None
) -> list[Found]:
    """A record without a name is called after its `file`, if there is one: `faq.jsonl#3`."""
    records = list(read_records(data, encoding))
    found = []
    for number, (place, record) in enumerate(records, 1):
        name, content = "", record.content if isinstance(record, Record) else record
        if isinstance(record, Record):
            name = record.name or f"{file}#{number}"
            if not (record.name or file):
                content = Unreadable('it has no "name"')
        found.append(Found(f"{origin}, {place}", name, content, weight / len(records)))
    return found


def _read(path: Path, name: str, weight: float, encoding: str | None) -> Iterator[Found]:
    try:
        if path.is_fifo() or path.is_char_device():
            raise Unreadable("it is not a regular file")
        data = path.read_bytes()
        if holds_records(name):
            yield from found_records(data, str(path), name, weight, encoding)
        else:
            yield Found(str(path), name, read_content(name, data, encoding=encoding), weight)
    except OSError as error:
        yield Found(str(path), name, Unreadable((error.strerror or "unreadable").lower()), weight)
    except Unreadable as problem:
        yield Found(str(path), name, problem, weight)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
