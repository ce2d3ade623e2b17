"""Files that several processes share: where they are, and how they are written and pruned."""

import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"
"""Ends the name of a file or a folder that is still being written."""

_ABANDONED_SECONDS = 3600
# Folders of the user's are swept too, so only names that we make are touched.
_STAGED = re.compile(rf"\.[0-9a-f]{{32}}\{PARTIAL}")


def cache_dir() -> Path:
    return _folder("PHARIA_CACHE_DIR", "XDG_CACHE_HOME", ".cache")


def data_dir() -> Path:
    return _folder("PHARIA_DATA_DIR", "XDG_DATA_HOME", ".local/share")


@contextmanager
def atomic_write(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends well, and otherwise vanishes."""
    with _staged(path.parent, lambda new: new.touch(mode, exist_ok=False)) as staged:
        with staged.open("wb") as file:
            yield file
        # Replace, never rewrite: a host may be reading the old file, or have it mapped.
        staged.replace(path)


def scratch_folder(parent: Path) -> AbstractContextManager[Path]:
    """A hidden folder that vanishes when the block ends, or after a kill with the next writer."""
    return _staged(parent, lambda new: new.mkdir(0o700))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One process makes `path` while the others wait. Rely on it only to save work."""
    # Late, as it is slow to import and most commands lock nothing.
    from filelock import FileLock

    lock = path.with_name(f".{path.name}.lock")
    try:
        with FileLock(lock):
            yield
    finally:
        _remove(lock)


def prune(
    folder: Path,
    pattern: str,
    budget: int,
    *,
    keep: Collection[Path] = (),
    last: Collection[Path] = (),
    cost: Callable[[os.stat_result], int] = lambda status: status.st_size,
) -> bool:
    """Remove the oldest entries that match `pattern` until the rest fit, and tell if they do.

    Those in `last` go only after all others, and those in `keep` never.
    """
    remove_abandoned(folder)
    found = _statuses(folder, pattern)
    excess = sum(map(cost, found.values())) - budget
    for path in sorted(found.keys() - set(keep), key=lambda p: (p in last, found[p].st_mtime)):
        if excess > 0 and _remove(path):
            excess -= cost(found[path])
    return excess <= 0


def remove_abandoned(folder: Path) -> None:
    """In a folder of our own, remove all that writers which were killed have left."""
    remove_partial(folder)
    for path, status in (_statuses(folder, f"*{PARTIAL}") | _statuses(folder, "*.lock")).items():
        if time.time() - status.st_mtime > _ABANDONED_SECONDS:
            _remove(path)


def remove_partial(folder: Path) -> None:
    """Remove the partial copies whose writers have died, as their locks show."""
    for path in folder.glob(f".*{PARTIAL}"):
        if _STAGED.fullmatch(path.name):
            with suppress(OSError), _claimed(path) as free:
                if free:
                    _remove(path)


@contextmanager
def _staged(folder: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    remove_partial(folder)
    while True:
        create(path := folder / f".{uuid.uuid4().hex}{PARTIAL}")
        with ExitStack() as stack:
            stack.callback(_remove, path)
            try:
                # Another writer's sweep may come between the making and the lock.
                if stack.enter_context(_claimed(path)) is False or not path.exists():
                    continue
            except FileNotFoundError:
                continue
            yield path
            return


@contextmanager
def _claimed(path: Path) -> Iterator[bool | None]:
    """Whether we got the lock on `path`, or `None` where there are no locks."""
    if sys.platform == "win32":
        yield None
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            got: bool | None = True
        except OSError as error:
            got = False if isinstance(error, BlockingIOError) else None
        yield got
    finally:
        os.close(descriptor)


def _folder(variable: str, xdg_variable: str, below_home: str) -> Path:
    if chosen := os.environ.get(variable):
        return Path(chosen).expanduser().absolute()
    xdg = Path(os.environ.get(xdg_variable, ""))
    return (xdg if xdg.is_absolute() else Path.home() / below_home) / "pharia-local"


def _statuses(folder: Path, pattern: str) -> dict[Path, os.stat_result]:
    found = {}
    for path in folder.glob(pattern):
        with suppress(OSError):  # Another process is pruning too.
            found[path] = path.stat()
    return found


def _remove(path: Path) -> bool:
    try:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
