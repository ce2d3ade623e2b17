"""The store's tables and statements, which are the same in SQLite and in PostgreSQL."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from pharia_skill.csi.store import version_of

from ..config.limits import Limits
from ..config.settings import Settings
from ..databases import Transaction, first
from ..databases.backups import Backups
from ..databases.schema import POSTGRES_NOW, SQLITE_NOW, Schema
from ..databases.sqlite import SqliteFile, new_stamp
from ..errors import NotFound, TooLarge
from . import approvals

ENTRY_OVERHEAD = 64
"""The bytes that an entry counts beside its key and value, so that tiny ones fill a quota too."""

_TABLES = """
CREATE TABLE pharia_store_usage (namespace TEXT PRIMARY KEY, size BIGINT NOT NULL);
CREATE TABLE pharia_store (
    namespace TEXT NOT NULL,
    key TEXT NOT NULL,
    size INTEGER NOT NULL,
    expires DOUBLE PRECISION,
    value TEXT NOT NULL,
    PRIMARY KEY (namespace, key)
);
CREATE INDEX pharia_store_by_expiry ON pharia_store (namespace, expires)
"""
_SCHEMA = Schema("store", "The store", 1, _TABLES)
_ENTRY = "FROM pharia_store WHERE namespace = ? AND key = ?"
_EXPIRED = "FROM pharia_store WHERE namespace = ? AND expires <= ?"
_ENTRIES_AT_ONCE = 50
# No key is longer, so every key with a prefix lies between that and the prefix followed by this.
_LAST = "\U0010ffff" * 256
_BACKUPS = Backups("the store", _SCHEMA.format_table, "pharia-host store backup")


class StoreTables:
    """Values are JSON text. Every method blocks, and nothing is created until one is used."""

    def __init__(self, settings: Settings) -> None:
        self._limits: Limits = settings.limits
        file = _SCHEMA.file(settings)
        self._database = _SCHEMA.open(settings, file, _index_by_code_point)
        # PostgreSQL's own order follows a language, in which keys with one prefix are not adjacent.
        self._now, self._key = (SQLITE_NOW, "key") if file else (POSTGRES_NOW, 'key COLLATE "C"')

    def close(self) -> None:
        self._database.close()

    def read(self, namespace: str, key: str) -> str | None:
        with self._database.transaction() as db:
            sql = f"SELECT value {_ENTRY} AND (expires IS NULL OR expires > {self._now})"
            row = first(db.execute(sql, (namespace, key)))
        return row[0] if row else None

    def namespaces(self) -> list[str]:
        """Those that were ever written to."""
        with self._database.transaction() as db:
            return sorted(
                name for (name,) in db.execute("SELECT namespace FROM pharia_store_usage")
            )

    def keys(
        self, namespace: str, prefix: str, after: str, limit: int, hidden: str | None = None
    ) -> list[str]:
        """One page, in the order of code points, without the keys that begin with `hidden`."""
        key = self._key
        sql = f"""SELECT key FROM pharia_store WHERE namespace = ? AND {key} BETWEEN ? AND ?
            AND key <> ? AND substr(key, 1, ?) <> ? AND (expires IS NULL OR expires > {self._now})
            ORDER BY {key} LIMIT ?"""
        hiding = (len(hidden), hidden) if hidden else (1, "")
        parameters = (namespace, max(prefix, after), prefix + _LAST, after, *hiding, limit)
        with self._database.transaction() as db:
            return [found for (found,) in db.execute(sql, parameters)]

    def erase(self, namespace: str, keys: Iterable[str], prefixes: Iterable[str]) -> int:
        """Delete in one transaction, with all that has expired. Gives the number of entries."""
        ranges = [(key, key) for key in keys] + [(prefix, prefix + _LAST) for prefix in prefixes]
        matching = f"FROM pharia_store WHERE namespace = ? AND {self._key} BETWEEN ? AND ?"
        erased = 0
        with self._database.transaction(write=True) as db:
            self._begin_write(db, namespace)
            for ends in ranges:
                parameters = (namespace, *ends)
                count, size = first(
                    db.execute(f"SELECT count(*), sum(size) {matching}", parameters)
                )
                db.execute(f"DELETE {matching}", parameters)
                _count(db, namespace, -(size or 0))
                erased += count
        if isinstance(self._database, SqliteFile):
            self._database.compact()
        return erased

    def write(
        self, namespace: str, key: str, value: str | None, ttl: float | None, version: str | None
    ) -> bool:
        """With a `version`, only if the value has it, and then no `ttl` keeps the old expiry."""
        size = 0 if value is None else len(key.encode()) + len(value.encode()) + ENTRY_OVERHEAD
        with self._database.transaction(write=True) as db:
            now, used = self._begin_write(db, namespace)
            old = first(db.execute(f"SELECT value, size, expires {_ENTRY}", (namespace, key)))
            old_value, old_size, expires = old or (None, 0, None)
            if version is not None and version != version_of(old_value):
                return False
            # A namespace that is over a lowered quota can still shrink.
            if size > old_size and used + size - old_size > self._limits.store_quota:
                raise TooLarge(
                    f"The store of the namespace '{namespace}' would be over "
                    f"{self._limits.describe('store_quota')}. Delete values, or give them a ttl."
                )
            if ttl is not None or version is None:
                expires = None if ttl is None else now + ttl
            db.execute(f"DELETE {_ENTRY}", (namespace, key))
            if value is not None:
                row = (namespace, key, size, expires, value)
                db.execute("INSERT INTO pharia_store VALUES (?, ?, ?, ?, ?)", row)
            _count(db, namespace, size - old_size)
        return True

    def back_up(self, file: Path) -> int:
        """Write all namespaces as they are at one moment. Gives the number of entries."""
        with (
            _BACKUPS.writing(file) as staged,
            closing(sqlite3.connect(staged)) as copy,
            copy,
            self._database.transaction() as db,
        ):
            _SCHEMA.create(copy)
            new_stamp(copy)
            if not first(db.execute("SELECT 1 FROM pharia_store_usage LIMIT 1")):
                raise NotFound(
                    "This store was never written to. Give the host's --data-dir or --config."
                )
            return _copy(db, copy)

    def restore(self, file: Path) -> int:
        """The backup takes the place of all but the approvals, in one transaction."""
        with _BACKUPS.reading(file) as backup:
            _SCHEMA.require_format(backup, str(file))
            with self._database.transaction(write=True) as db:
                if self._now == POSTGRES_NOW:
                    db.execute("LOCK TABLE pharia_store_usage IN EXCLUSIVE MODE")
                # An approval that became pending again would let its call run twice.
                sql = "DELETE FROM pharia_store WHERE substr(key, 1, ?) <> ?"
                db.execute(sql, (len(approvals.PREFIX), approvals.PREFIX))
                return _copy(backup, db)

    def _begin_write(self, db: Transaction, namespace: str) -> tuple[float, int]:
        """Take the namespace's lock and drop what has expired. Gives the time and the size used."""
        db.execute(
            """INSERT INTO pharia_store_usage VALUES (?, 0)
            ON CONFLICT (namespace) DO UPDATE SET size = pharia_store_usage.size""",
            (namespace,),
        )
        sql = f"SELECT {self._now}, size FROM pharia_store_usage WHERE namespace = ?"
        now, used = first(db.execute(sql, (namespace,)))
        (freed,) = first(db.execute(f"SELECT sum(size) {_EXPIRED}", (namespace, now)))
        if freed:
            db.execute(f"DELETE {_EXPIRED}", (namespace, now))
            _count(db, namespace, -freed)
        return now, used - (freed or 0)


def _copy(source: Transaction, target: Transaction) -> int:
    sql = """SELECT namespace, key, size, expires, value FROM pharia_store
        WHERE (namespace, key) > (?, ?) ORDER BY namespace, key LIMIT ?"""
    after: Iterable[Any] = ("", "")
    count = 0
    while rows := list(source.execute(sql, (*after, _ENTRIES_AT_ONCE))):
        insert = "INSERT INTO pharia_store VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        target.executemany(insert, rows)
        after, count = rows[-1][:2], count + len(rows)
    target.execute("DELETE FROM pharia_store_usage")
    target.execute(
        """INSERT INTO pharia_store_usage
        SELECT namespace, sum(size) FROM pharia_store GROUP BY namespace"""
    )
    return count


def _count(db: Transaction, namespace: str, change: int) -> None:
    if change:
        sql = "UPDATE pharia_store_usage SET size = size + ? WHERE namespace = ?"
        db.execute(sql, (change, namespace))


def _index_by_code_point(db: Transaction) -> None:
    """Only for speed, so releases that do not know it can share the store."""
    if first(db.execute("SELECT to_regclass('pharia_store_by_key')")) == (None,):
        db.execute('CREATE INDEX pharia_store_by_key ON pharia_store (namespace, key COLLATE "C")')
