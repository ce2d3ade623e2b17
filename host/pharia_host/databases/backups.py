"""A backup is an SQLite database in one file, followed by its checksum, which SQLite ignores."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pharia_skill.disk import scratch_folder

from ..errors import Conflict, InvalidRequest

# The header says so too, so that no damage to one place makes it pass for a file without a sum.
_APPLICATION_ID = b"PHBK"
_APPLICATION_ID_AT = 68
_SEAL = b"\npharia-local backup 1, SHA-256 "
_SEAL_SIZE = len(_SEAL) + 64
# Only a database that was in use has these bytes, which say that it has a log.
_IN_USE, _IN_USE_AT = b"\2\2", 18


@dataclass(frozen=True)
class Backups:
    """Writes and reads the backups of `subject`. They hold `table`, and `command` makes them."""

    subject: str
    table: str
    command: str

    @contextmanager
    def writing(self, file: Path) -> Iterator[Path]:
        """Yields a path for the database, which is then sealed and moved to `file`."""
        try:
            if file.exists() and file.stat().st_size and not self._is_backup(file):
                raise Conflict(f"{file} exists and is not an earlier backup. Choose another name.")
            with scratch_folder(file.parent) as folder:
                yield (staged := folder / "backup")
                with closing(sqlite3.connect(staged)) as db:
                    db.execute("PRAGMA journal_mode = DELETE")
                    db.execute(f"PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)}")
                with staged.open("r+b") as written:
                    written.write(_seal(written, staged.stat().st_size))
                    written.flush()
                    os.fsync(written.fileno())
                staged.replace(file)
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InvalidRequest(f"{file} cannot be written: {cause}.") from None

    @contextmanager
    def reading(self, file: Path) -> Iterator[sqlite3.Connection]:
        """Also opens a backup without a checksum, and a plain copy of the database's file."""
        try:
            summed = _check_sum(file)
            with closing(_connect(file)) as db:
                db.execute("BEGIN")
                db.execute(f"SELECT version FROM {self.table}").fetchall()
                (verdict,) = (
                    ("ok",) if summed else db.execute("PRAGMA integrity_check(1)").fetchone()
                )
                if verdict != "ok":
                    raise InvalidRequest(f"{file} is damaged ({verdict.splitlines()[-1]}).")
                yield db
        except (OSError, sqlite3.Error, ValueError) as error:
            raise InvalidRequest(
                f"{file} is not a whole backup of {self.subject} ({error}). "
                f"Make one with: {self.command} FILE"
            ) from None

    def _is_backup(self, file: Path) -> bool:
        try:
            with closing(_connect(file)) as db:
                db.execute(f"SELECT version FROM {self.table}").fetchall()
                return bool(db.execute("PRAGMA journal_mode").fetchone() == ("delete",))
        except sqlite3.Error:
            return False


def _connect(file: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)


def _check_sum(file: Path) -> bool:
    """Refuses a file whose checksum is wrong, and tells whether it has one."""
    with file.open("rb") as opened:
        header, size = opened.read(100), max(0, file.stat().st_size - _SEAL_SIZE)
        opened.seek(size)
        seal = opened.read()
        marked = header.startswith(_APPLICATION_ID, _APPLICATION_ID_AT) or seal.startswith(_SEAL)
        if not marked or header.startswith(_IN_USE, _IN_USE_AT):
            return False
        if seal != _seal(opened, size):
            raise InvalidRequest(
                f"{file} is damaged: it is cut short, or has changed since it was written. "
                "Nothing was restored. Use another copy."
            )
    return True


def _seal(opened: BinaryIO, size: int) -> bytes:
    """The seal of the first `size` bytes. It leaves the file's position just after them."""
    digest = hashlib.sha256()
    opened.seek(0)
    while piece := opened.read(min(1 << 20, size - opened.tell())):
        digest.update(piece)
    return _SEAL + digest.hexdigest().encode()
