"""One SQLite file, which any number of threads and processes on a machine may share.

SQLite pairs a file with its write-ahead log by name alone, and so corrupts a file that was put in
another's place. To notice that, each write gives the file a new random stamp and records the one
before it. Both are in the file's header, which the log then holds too.
"""

import fcntl
import logging
import secrets
import shutil
import sqlite3
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import HostError, Unavailable
from . import Transaction, first

log = logging.getLogger(__name__)

_BUSY_SECONDS = 60
# Idle connections are closed, since each keeps the log and its index alive for all processes.
_IDLE_SECONDS = 0.2
# A file that is cut short and has changed so recently is probably being copied.
_COPYING_SECONDS = 1
# See "The Write-Ahead Log" and "The Database Header" in sqlite.org/fileformat.html.
_LOG_HEADER = struct.Struct(">8xI4x8s8x")
_FRAME_START = struct.Struct(">II8s8x60xi4xi")
_FRAME_HEADER_SIZE = 24


class _Status(NamedTuple):
    inode: int
    size: int
    changed: int


class SqliteFile:
    """`create` runs once, when the file lacks `table`, and `check` for each new connection.

    A moment after a write, the log is emptied into the file. So an idle file is whole by itself,
    for whoever copies it or puts another in its place.
    """

    def __init__(
        self,
        file: Path,
        subject: str,
        table: str,
        create: Callable[[Transaction], None],
        check: Callable[[Transaction], None],
        *,
        page_size: int = 4096,
    ) -> None:
        self._file, self._subject, self._table = file, subject, table
        self._create, self._check, self._page_size = create, check, page_size
        self._lock = threading.RLock()
        self._idle: list[sqlite3.Connection] = []
        self._known: _Status | None = None
        """The file as the idle connections know it."""
        self._closing: threading.Timer | None = None

    def close(self) -> None:
        with self._lock:
            if self._closing:
                self._closing.cancel()
            idle, self._idle, self._closing = self._idle, [], None
            if idle:
                self._close(*idle)

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            with self._connection() as (db, status), db:
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield db
                self._require_same_file(db, status)
                if write:
                    new_stamp(db)
        except (sqlite3.Error, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise Unavailable(
                f"{self._subject} in {self._file} cannot be used: {cause}. Check the file and "
                "its disk, or choose another --data-dir."
            ) from error

    def checkpoint(self) -> None:
        """Empty the log into the file now. The writes are safe already, so this may give up."""
        with suppress(sqlite3.Error, OSError, HostError):
            if self._file.exists() and Path(f"{self._file.resolve()}-wal").stat().st_size:
                with self._connection() as (db, _):
                    # A long read, such as a backup, is not waited for.
                    db.execute("PRAGMA busy_timeout = 200")
                    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                    db.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")

    def compact(self) -> None:
        """Write the file anew, since SQLite leaves copies of rows behind when it moves them."""
        with self.transaction() as db:
            db.commit()
            db.execute("VACUUM")
        self.checkpoint()

    def _go_idle(self) -> None:
        self.checkpoint()
        self.close()

    @contextmanager
    def _connection(self) -> Iterator[tuple[sqlite3.Connection, _Status | None]]:
        with self._lock:
            # If another file has taken its place, open connections go on with pages of the old one.
            if self._status() != self._known:
                self.close()
            db = self._idle.pop() if self._idle else self._open_when_whole()
            status = self._known
        try:
            yield db, status
        except BaseException:
            self._close(db)
            raise
        with self._lock:
            if not self._status() == status == self._known:
                self._close(db)
                return
            self._idle.append(db)
            if not self._closing:
                self._closing = threading.Timer(_IDLE_SECONDS, self._go_idle)
                self._closing.daemon = True
                self._closing.start()

    def _status(self) -> _Status | None:
        try:
            found = self._file.stat()
        except FileNotFoundError:
            return None
        return _Status(found.st_ino, found.st_size, found.st_ctime_ns)

    def _require_same_file(self, db: sqlite3.Connection, before: _Status | None) -> None:
        """A checkpoint changes the file too, but only to a state that its log or `db` has."""
        if (now := self._status()) == before:
            return
        if now and before and now.inode == before.inode:
            own, found = stamp_of(db), _stamp_on_disk(self._file)
            # The second look is for a log that was begun anew since the first.
            if found in {own, *_logged_stamps(self._file)[0]} or _stamp_on_disk(self._file) == own:
                return
        raise Unavailable(f"{self._file} was replaced while it was in use. Try again.")

    def _close(self, *connections: sqlite3.Connection) -> None:
        """The last connection to close empties the log into whatever file is there."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(_matching_log(self._file))
            for db in connections:
                db.close()

    def _open_when_whole(self) -> sqlite3.Connection:
        while True:
            status = self._status()
            copying = (
                status is not None
                and self._known is not None
                and status.inode == self._known.inode
                and abs(time.time() - status.changed / 1e9) < _COPYING_SECONDS
            )
            try:
                # `cp` begins by emptying the file, which must not be taken for a new one.
                if not (copying and status and status.size == 0):
                    return self._open()
            except sqlite3.DatabaseError:
                if not copying:
                    raise
            time.sleep(0.02)

    def _open(self) -> sqlite3.Connection:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with _matching_log(self._file):
            db = sqlite3.connect(
                self._file, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare(db)
            except BaseException:
                db.close()
                raise
        self._known = self._status()
        return db

    def _prepare(self, db: sqlite3.Connection) -> None:
        def is_new() -> bool:
            sql = "SELECT 1 FROM sqlite_master WHERE name = ?"
            return not db.execute(sql, (self._table,)).fetchall()

        db.execute("PRAGMA foreign_keys = ON")
        # Some builds default to less, with which a commit may not outlast a power cut.
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = ON")
        db.execute(f"PRAGMA journal_size_limit = {64 << 20}")
        if new := is_new():
            db.execute(f"PRAGMA page_size = {self._page_size}")
        _use_write_ahead_log(db)
        if new:
            with db:
                db.execute("BEGIN IMMEDIATE")
                if is_new():
                    self._create(db)
                    new_stamp(db)
        self._check(db)


def _use_write_ahead_log(db: sqlite3.Connection) -> None:
    """So that readers and the writer never block each other. SQLite does not wait for this lock."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def stamp_of(db: Transaction) -> int:
    return int(first(db.execute("PRAGMA user_version"))[0])


def new_stamp(db: Transaction) -> None:
    db.execute(f"PRAGMA application_id = {stamp_of(db)}")
    db.execute(f"PRAGMA user_version = {secrets.randbits(31)}")


def _stamp_on_disk(file: Path) -> int | None:
    """The stamp of the file without its log, or `None` if it is no database."""
    # Through SQLite, since closing a file in any other way gives up this process's locks on it.
    uri = f"{file.absolute().as_uri()}?mode=ro&immutable=1"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as db:
        db.execute("PRAGMA writable_schema = ON")  # It is cut short while the log goes into it.
        return stamp_of(db)
    return None


def _logged_stamps(file: Path) -> tuple[set[int], bool]:
    """The stamps that the file can have with this log, and whether that is sure to be all."""
    stamps, certain = set[int](), False
    path = Path(f"{file.resolve()}-wal")
    with suppress(FileNotFoundError, struct.error), path.open("rb", buffering=0) as wal:
        page_size, salt = _LOG_HEADER.unpack(header := wal.read(_LOG_HEADER.size))
        while len(frame := wal.read(_FRAME_START.size)) == _FRAME_START.size:
            page, commit, own_salt, new, old = _FRAME_START.unpack(frame)
            if own_salt != salt:
                break
            # The last frame may be half written, so a header counts once a commit follows it.
            certain |= bool(commit and stamps)
            if page == 1:
                stamps |= {old, new}
            wal.seek(_FRAME_HEADER_SIZE + page_size - _FRAME_START.size, 1)
        # If another process has restarted the log meanwhile, only a part of it was read.
        wal.seek(0)
        certain &= wal.read(_LOG_HEADER.size) == header
    return stamps, certain


@contextmanager
def _matching_log(file: Path) -> Iterator[None]:
    """Open or close `file` inside this. The log of a file that it has replaced is put aside first.

    A note beside the file says which log belongs to which file, by their inodes. It has its own
    inode too, so that a folder which was copied as a whole is not taken for a swap.
    """
    file = file.resolve()
    wal, shared, note = (Path(f"{file}-{ending}") for ending in ("wal", "shm", "owner"))
    with note.open("a+") as opened:
        fcntl.flock(opened, fcntl.LOCK_EX)
        opened.seek(0)
        noted, now = opened.read().split(), _inodes(note, wal, file)
        if wal.exists() and ((noted[:2] == now[:2] and noted != now) or _was_overwritten(file)):
            if wal.stat().st_size:
                aside = shutil.copy(wal, f"{wal}.replaced")
                log.warning("%s was replaced. The old file's log is now %s.", file, aside)
            # Emptied, or a connection that still has it open would apply it as it closes.
            wal.write_bytes(b"")
            wal.unlink()
            shared.unlink(missing_ok=True)
        try:
            yield
        finally:
            if (now := _inodes(note, wal, file)) != noted:
                opened.truncate(0)
                opened.write(" ".join(now))


def _was_overwritten(file: Path) -> bool:
    with suppress(FileNotFoundError):
        if Path(f"{file}-wal").stat().st_size:
            before, (stamps, certain) = _stamp_on_disk(file), _logged_stamps(file)
            # If the stamp has moved meanwhile, another process has begun a new log.
            return certain and before not in {*stamps, None} and before == _stamp_on_disk(file)
    return False


def _inodes(*files: Path) -> list[str]:
    def inode(file: Path) -> int:
        try:
            return file.stat().st_ino
        except FileNotFoundError:
            return 0

    return [str(inode(file)) for file in files]
