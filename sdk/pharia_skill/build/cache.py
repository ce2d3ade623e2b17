"""Things that are slow to make, kept on disk under a hash of what they are made from."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ..disk import locked, prune, scratch_folder
from . import BuildError

CHECKSUM = ".checksum"
"""The file in an entry that holds the digest of all its others."""


def digest(parts: Iterable[str | bytes]) -> str:
    whole = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        whole.update(len(data).to_bytes(8) + data)
    return whole.hexdigest()[:32]


def cached(folder: Path, key: str, fill: Callable[[Path], None], keep: int) -> Path:
    """The folder `folder/key`, which `fill` writes unless it is there and intact.

    A folder appears whole or not at all. The `keep` most recently used ones stay.
    """
    entry = folder / key
    if not _intact(entry):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with locked(entry):
                if not _intact(entry):
                    _make(entry, fill)
                    prune(folder, "[!.]*", keep, cost=lambda _: 1)
        except OSError as error:
            raise BuildError(
                f"Cannot write to the cache: {error}. Set PHARIA_CACHE_DIR to a folder with room."
            ) from error
    with suppress(OSError):
        os.utime(entry)
    return entry


def _make(entry: Path, fill: Callable[[Path], None]) -> None:
    with scratch_folder(entry.parent) as scratch:
        staged = scratch / entry.name
        staged.mkdir()
        fill(staged)
        (staged / CHECKSUM).write_bytes(_checksum(staged))
        if not _intact(entry):
            with suppress(FileNotFoundError):
                entry.rename(scratch / ".damaged")
            staged.rename(entry)


def _intact(entry: Path) -> bool:
    try:
        return (entry / CHECKSUM).read_bytes() == _checksum(entry)
    except OSError:
        return False


def _checksum(entry: Path) -> bytes:
    files = (path for path in sorted(entry.rglob("*")) if path.is_file() and path.name != CHECKSUM)
    return digest(
        part for path in files for part in (path.relative_to(entry).as_posix(), path.read_bytes())
    ).encode()
