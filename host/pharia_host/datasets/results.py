"""The file of a batch's results, which a later run can go on with.

A row is appended as soon as it is done, so the file itself says what is left to do. The state
beside it is a journal. It begins with the inputs and the skill that the rows belong to, and gains
a line for each thing that their calls use, and one before a row's call acts. A spreadsheet cannot
be appended to, so it is made from such a file at the end.
"""

import asyncio
import dataclasses
import fcntl
import hashlib
import json
import os
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Literal

from pharia_skill.csi.numerals import loads
from pharia_skill.csi.wire import dumps
from pharia_skill.disk import atomic_write, remove_partial

from ..errors import Conflict, InvalidRequest
from .callee import SkillIdentity

STATE_VERSION = 2
"""Version 1 had only the journal's first entry, over several lines."""
SPREADSHEETS = (".csv", ".xlsx")
ENDINGS = (".jsonl", ".ndjson", *SPREADSHEETS)
_MISSING = -1
_WAY_OUT = "Pass --restart to replace it, or name another file."
_ACCEPT = "Pass --accept-changes to keep its rows and go on, or --restart to replace it."


Retry = Literal["all", "harmless"] | None
"""Which failed rows run again. A harmless one has not acted."""


class OtherBatch(Conflict):
    """The results that are there belong to something else."""

    def __init__(self, path: Path, cause: str, way_out: str = _WAY_OUT) -> None:
        super().__init__(f"Cannot go on with {path}: {cause}. {way_out}")
        self.cause = cause


@dataclass(frozen=True)
class BatchState:
    inputs: str
    rows: int
    skill: SkillIdentity

    def as_json(self) -> dict[str, Any]:
        skill = dataclasses.asdict(self.skill)
        known = {"inputs": self.inputs, "skill": skill["digest"], "models": skill["models"]}
        return {"version": STATE_VERSION, "rows": self.rows, **known}


def state_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.resume")


def rows_path(output: Path) -> Path:
    """Where the results of a batch with this output are appended."""
    is_spreadsheet = output.suffix.lower() in SPREADSHEETS
    return output.with_name(f"{output.name}.jsonl") if is_spreadsheet else output


def own_files(path: Path) -> set[Path]:
    rows = rows_path(path).resolve()
    return {path.resolve(), rows, state_path(rows)}


def check_spreadsheet(path: Path, restart: bool = False) -> str | None:
    """Its hash, if it is there. Refuses to replace one that holds what the batch did not write."""
    if not _has_rows(path):
        return None
    try:
        digest = _digest(path)
        if restart:
            return digest
        entry = json.dumps({"spreadsheet": digest})
        with suppress(FileNotFoundError), state_path(rows_path(path).resolve()).open() as journal:
            if any(line.strip() == entry for line in journal):
                return digest
    except OSError as error:
        raise InvalidRequest(f"Cannot read {error.filename}: {error.strerror}.") from None
    way_out = "Move it away, or pass --restart to replace it and run all rows again."
    raise OtherBatch(path, "it has been edited, or this batch did not write it", way_out)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Results:
    """Holds each row's offset in the file, and no result."""

    def __init__(self, path: Path, rows: int, journal: "_Journal") -> None:
        self.path, self.done, self.failed, self.acted = path, 0, 0, 0
        self.interrupted = set(journal.acting)
        """Of the rows that have no result, these may have acted."""
        self.used = journal.used
        """The versions of what the rows' calls have used."""
        self._journal = journal
        self._offsets = array("q", [_MISSING]) * rows
        self._file: BinaryIO = path.open("a+b")

    def __contains__(self, row: int) -> bool:
        return self._offsets[row - 1] != _MISSING

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(loads, self._lines())

    def add(self, result: dict[str, Any]) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(f"{dumps(result)}\n".encode())
        self._file.flush()
        self._count(result, offset)

    async def will_act(self, row: int) -> None:
        """Records that the row's call is about to act, and returns once that is on the disk."""
        self._journal.add({"acts": row})
        await asyncio.to_thread(os.fsync, self._journal.file.fileno())

    def record_use(self, name: str, version: str) -> None:
        if self.used.get(name) != version:
            self._journal.add({"uses": name, "version": version})

    def may_replace(self, spreadsheet: str) -> None:
        """Makes the spreadsheet with this hash known to `check_spreadsheet`."""
        self._journal.add({"spreadsheet": spreadsheet})

    def export(self, path: Path, write: Callable[[BinaryIO], None]) -> None:
        """Replaces a spreadsheet at once, with one that `check_spreadsheet` knows."""
        # Whoever may not read the old file or the rows may not read this either.
        mode = (path if path.exists() else self.path).stat().st_mode & 0o777
        with atomic_write(path.resolve(), mode) as file:
            write(file)
            file.flush()
            self.may_replace(_digest(Path(file.name)))
            os.fsync(file.fileno())

    def sort(self) -> None:
        """Puts the rows in the order of their inputs, since calls end in any order."""
        if any(a > b for a, b in pairwise(self._offsets)):
            self._rewrite()

    def load(self, retry: Retry) -> None:
        """Reads an earlier run's results, and removes those that are cut off or run again."""
        if retry == "all":
            self.interrupted.clear()
        offset, untidy = self._file.seek(0), False
        for number, line in enumerate(self._file, 1):
            result = self._parse(line)
            whole = line.endswith(b"\n")
            # Only the last line can have been cut off by a kill.
            if result is None and whole and line.strip():
                cause = f"its line {number} is no row of this batch, and must be removed"
                raise OtherBatch(self.path, cause)
            if result and "error" in result and retry and (retry == "all" or "acted" not in result):
                self.interrupted.discard(result["row"])
                untidy = True
            elif result and result["row"] not in self:
                self._count(result, offset)
                untidy |= not whole
            else:
                untidy = True
            offset += len(line)
        if untidy:
            self._rewrite()

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
        state_path(self.path).unlink(missing_ok=True)

    def close(self) -> None:
        self._file.close()

    def _parse(self, line: bytes) -> dict[str, Any] | None:
        try:
            result = json.loads(line)
        except ValueError:
            return None
        match result:
            case {"row": int(row), "output": _} | {"row": int(row), "error": str()}:
                return dict(result) if 1 <= row <= len(self._offsets) else None
        return None

    def _count(self, result: dict[str, Any], offset: int) -> None:
        self._offsets[result["row"] - 1] = offset
        self.done += 1
        self.failed += "error" in result
        self.acted += "acted" in result

    def _lines(self) -> Iterator[bytes]:
        for offset in self._offsets:
            if offset != _MISSING:
                self._file.seek(offset)
                yield self._file.readline().rstrip() + b"\n"

    def _rewrite(self) -> None:
        kept = (index for index, offset in enumerate(self._offsets) if offset != _MISSING)
        with atomic_write(self.path, self.path.stat().st_mode & 0o777) as file:
            for line, index in zip(self._lines(), kept, strict=True):
                self._offsets[index] = file.tell()
                file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._file.close()
        self._file = self.path.open("a+b")


class _Journal:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.state: dict[str, Any] = {}
        self.used: dict[str, str] = {}
        self.acting: set[int] = set()

    def read(self, results: Path) -> None:
        text = self.file.read()
        try:
            self.state, end = json.JSONDecoder().raw_decode(text.decode("latin-1"))
            if (version := self.state["version"]) not in (1, STATE_VERSION):
                cause = f"its state has version {version}, and this release reads {STATE_VERSION}"
                raise OtherBatch(results, cause)
            # A kill may have cut off the last line, and then its call has not acted.
            *lines, cut = text[end:].split(b"\n")
            for line in filter(bytes.strip, lines):
                self._apply(json.loads(line))
        except (ValueError, KeyError, TypeError):
            raise OtherBatch(results, f"{state_path(results).name} is damaged") from None
        self.file.truncate(len(text) - len(cut))

    def begin(self, state: BatchState) -> None:
        self.file.truncate(0)
        self.add(state.as_json())
        os.fsync(self.file.fileno())

    def add(self, entry: dict[str, Any]) -> None:
        self.file.write(f"{json.dumps(entry)}\n".encode())
        self.file.flush()
        self._apply(entry)

    def _apply(self, entry: dict[str, Any]) -> None:
        if "acts" in entry:
            self.acting.add(entry["acts"])
        elif "uses" in entry:
            self.used[entry["uses"]] = entry["version"]
        else:
            self.state |= entry


@contextmanager
def open_results(
    path: Path,
    state: BatchState,
    *,
    restart: bool = False,
    retry: Retry = None,
    accept_changes: bool = False,
) -> Iterator[Results]:
    """Raises `OtherBatch` rather than add to results that are not of `state`."""
    try:
        with ExitStack() as stack:
            if path.exists() and not path.is_file():
                raise InvalidRequest(f"{path} is no regular file, which a batch needs to go on.")
            real = path.resolve()
            if _has_rows(real) and not state_path(real).exists() and not restart:
                raise OtherBatch(path, f"it has no {state_path(real).name} beside it")
            real.parent.mkdir(parents=True, exist_ok=True)
            remove_partial(real.parent)
            journal = _Journal(stack.enter_context(_locked(state_path(real), path)))
            # A run may have been killed after it acted and before it had any result.
            if restart or not (_has_rows(real) or has_acted(real)):
                # In this order, a kill never leaves old rows under a new state.
                real.write_bytes(b"")
                journal.begin(state)
            else:
                journal.read(path)
                _check_state(path, journal, state.as_json(), accept_changes)
            results = Results(real, state.rows, journal)
            stack.callback(results.close)
            results.load(retry)
            yield results
    except OSError as error:
        raise InvalidRequest(f"Cannot write {path}: {error.strerror}.") from None


def changed(path: Path, what: list[str]) -> OtherBatch:
    return OtherBatch(path, f"{' and '.join(what)} changed since its rows were written", _ACCEPT)


def has_acted(path: Path) -> bool:
    """Whether a call may have acted in the run that has written these results."""
    with suppress(FileNotFoundError), state_path(path).open("rb") as journal:
        return path.exists() and any(line.startswith(b'{"acts"') for line in journal)
    return False


def _has_rows(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


@contextmanager
def _locked(state: Path, results: Path) -> Iterator[BinaryIO]:
    with state.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"Another run is writing to {results}.") from None
        file.seek(0)
        yield file


def _check_state(path: Path, journal: _Journal, now: dict[str, Any], accept: bool) -> None:
    if journal.state.get("inputs") != now["inputs"]:
        raise OtherBatch(path, "the inputs changed since its rows were written")
    if other := {
        key: now[key] for key in ("skill", "models") if journal.state.get(key) != now[key]
    }:
        if not accept:
            raise changed(path, [f"the {key}" for key in other])
        journal.add(other)
