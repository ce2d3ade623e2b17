"""A PostgreSQL database, which replicas share."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg_pool import ConnectionPool

from ..errors import Unavailable
from . import Transaction, first

_SET_UP_LOCK = int.from_bytes(b"pharia")
# More than a room has threads, so that nobody waits for a connection that is in use.
_CONNECTIONS = 32
_CONNECT_SECONDS = 5
# A server that has vanished should fail a call within seconds. The URL may say otherwise.
_DEFAULTS = (
    ("connect_timeout", str(_CONNECT_SECONDS)),
    ("tcp_user_timeout", "15000"),
    ("keepalives_idle", "10"),
    ("application_name", "pharia-host"),
)


@dataclass(frozen=True)
class _PostgresTransaction:
    raw: psycopg.Connection

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Iterable[Any]:
        return self.raw.execute(sql.replace("?", "%s"), parameters or None)

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        self.raw.cursor().executemany(sql.replace("?", "%s"), rows)


class PostgresDatabase:
    """`create` runs once, when the database lacks `table`, and `check` on each first contact."""

    def __init__(
        self,
        url: str,
        setting: str,
        subject: str,
        table: str,
        create: Callable[[Transaction], None],
        check: Callable[[Transaction], None],
        *,
        configure: Callable[[psycopg.Connection], None] | None = None,
    ) -> None:
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:
            # The parser's message would quote the password.
            raise Unavailable(
                f"{setting} is not valid. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE,"
                " with special characters in the password percent-encoded."
            ) from None
        self._conninfo = make_conninfo(url, **{k: v for k, v in _DEFAULTS if k not in given})
        self._subject, self._table = f"{subject} in PostgreSQL ({setting})", table
        self._create, self._check, self._configure = create, check, configure
        self._opening = threading.Lock()
        self._pool = self._new_pool(open=False)
        self._sessions: set[psycopg.Connection] = set()

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Transaction]:
        mode = "READ COMMITTED" if write else "REPEATABLE READ READ ONLY"
        try:
            with ExitStack() as stack:

                def begin(pool: ConnectionPool) -> _PostgresTransaction:
                    # The pool commits or rolls back when it gets the connection back.
                    db = _PostgresTransaction(stack.enter_context(pool.connection()))
                    db.execute(f"BEGIN ISOLATION LEVEL {mode}")
                    return db

                try:
                    db = begin(pool := self._pool)
                except psycopg.OperationalError:
                    db = begin(self._reopen(pool))
                yield db
        except psycopg.Error as error:
            raise self._unavailable(error) from None

    @contextmanager
    def session(self) -> Iterator[Transaction]:
        """A connection of its own, for statements that cannot run inside a transaction."""
        try:
            with psycopg.connect(self._conninfo, autocommit=True) as connection:
                self._sessions.add(connection)
                try:
                    yield _PostgresTransaction(connection)
                finally:
                    self._sessions.discard(connection)
        except psycopg.Error as error:
            raise self._unavailable(error) from None

    def end_sessions(self) -> None:
        """Cancel the statements that they are running."""
        for connection in list(self._sessions):
            with suppress(psycopg.Error):
                connection.cancel_safe(timeout=_CONNECT_SECONDS)

    def _unavailable(self, error: psycopg.Error) -> Unavailable:
        cause = str(error).partition("\n")[0]
        return Unavailable(f"{self._subject} cannot be used: {cause}")

    def _reopen(self, failed: ConnectionPool) -> ConnectionPool:
        """A pool in place of one that was never opened, or whose server has gone or restarted."""
        failed.close()
        # A pool connects in the background, and would tell only of a timeout and not its cause.
        with psycopg.connect(self._conninfo, autocommit=True) as connection:
            self._prepare(_PostgresTransaction(connection))
        with self._opening:
            if self._pool is failed:
                self._pool = self._new_pool(open=True)
            return self._pool

    def _new_pool(self, *, open: bool) -> ConnectionPool:
        return ConnectionPool(
            self._conninfo,
            # No prepared statements: the best plan for a search depends on its filters' values.
            kwargs={"autocommit": True, "prepare_threshold": None},
            configure=self._configure,
            min_size=1,
            max_size=_CONNECTIONS,
            timeout=_CONNECT_SECONDS,
            open=open,
        )

    def _prepare(self, db: _PostgresTransaction) -> None:
        with db.raw.transaction():
            # Replicas start at the same time.
            db.execute("SELECT pg_advisory_xact_lock(?)", (_SET_UP_LOCK,))
            if first(db.execute("SELECT to_regclass(?)", (self._table,))) == (None,):
                self._create(db)
            self._check(db)
