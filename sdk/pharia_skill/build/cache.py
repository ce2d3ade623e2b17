"""Things that are slow to make, kept on disk under a hash of what they are made from."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import BuildError


def cache_dir() -> Path:
    if chosen := os.environ.get("PHARIA_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pharia-local"


def digest(parts: Iterable[str | bytes]) -> str:
    whole = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        whole.update(len(data).to_bytes(8) + data)
    return whole.hexdigest()[:32]


def cached(shelf: Path, key: str, fill: Callable[[Path], None], keep: int) -> Path:
    """The folder `shelf/key`, which `fill` writes unless it exists.

    A folder appears whole or not at all. The `keep` most recently used ones stay.
    """
    entry = shelf / key
    if not entry.is_dir():
        try:
            shelf.mkdir(parents=True, exist_ok=True)
            with _locked(shelf / f".{key}.lock"):
                if not entry.is_dir():
                    _make(entry, fill)
                    _prune(shelf, keep)
        except OSError as error:
            raise BuildError(
                f"Cannot write to the cache: {error}. Set PHARIA_CACHE_DIR to a folder with room."
            ) from error
    with suppress(OSError):
        os.utime(entry)
    return entry


def _make(entry: Path, fill: Callable[[Path], None]) -> None:
    with tempfile.TemporaryDirectory(prefix=".", dir=entry.parent) as scratch:
        staged = Path(scratch) / entry.name
        staged.mkdir()
        fill(staged)
        if not entry.is_dir():
            staged.rename(entry)


def _prune(shelf: Path, keep: int) -> None:
    with suppress(FileNotFoundError):  # Another process is pruning too.
        entries = [path for path in shelf.iterdir() if not path.name.startswith(".")]
        for path in sorted(entries, key=lambda path: path.stat().st_mtime)[:-keep]:
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Let one process do the work while the others wait. Only time depends on this."""
    try:
        with path.open("w") as file:
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX)
            yield
    finally:
        with suppress(OSError):
            path.unlink()
