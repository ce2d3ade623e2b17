"""The index in one SQLite file. That is also the form of a backup, from either database."""

import sqlite3
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from ..databases import Transaction, first
from ..databases.backups import Backups
from ..databases.sqlite import SqliteFile, new_stamp, stamp_of
from .database import IndexDatabase, read_contents
from .entries import Ids, Query
from .schema import FORMAT, SqlDialect, create_tables, format_of, upgrade
from .search import IndexRow, numbers
from .vector_cache import FilteredRows, VectorCache

_BACKUPS = Backups("a document index", "pharia_format", "pharia-host index backup")
_REMEMBERED_WRITES = 10_000
_DIALECT = SqlDialect(
    types={
        "id": "INTEGER PRIMARY KEY AUTOINCREMENT",
        "row": "INTEGER PRIMARY KEY",
        "name": "TEXT",
        "bytes": "BLOB",
        "vector": "BLOB",
        "terms": "TEXT",
        "keyed": "WITHOUT ROWID",
    },
    full_text=(
        """CREATE VIRTUAL TABLE pharia_fts USING fts5 (terms, content = pharia_words,
        content_rowid = chunk, columnsize = 0, tokenize = "ascii tokenchars '_-.'")""",
        "CREATE VIRTUAL TABLE pharia_postings USING fts5vocab (pharia_fts, instance)",
        """CREATE TRIGGER pharia_words_deleted AFTER DELETE ON pharia_words BEGIN
            INSERT INTO pharia_fts (pharia_fts, rowid, terms)
            VALUES ('delete', old.chunk, old.terms);
        END""",
    ),
    refuse_format_1="""CREATE TRIGGER pharia_needs_format_2 BEFORE INSERT ON pharia_chunks
        WHEN new.header IS NULL BEGIN
            SELECT RAISE(ABORT, 'a newer release has upgraded it');
        END""",
    # The stamps that the file has had, by which a process knows that it is still the same one.
    stamps=("CREATE TABLE pharia_stamps (id INTEGER PRIMARY KEY, stamp INTEGER NOT NULL)",),
    vector=lambda vector: vector.astype("<f4").tobytes(),
    read_vector=lambda stored: np.frombuffer(stored, "<f4"),
    insert_words=lambda db, rows: _insert_words(db, rows),
)


class SqliteIndex(IndexDatabase):
    dialect = _DIALECT

    def __init__(self, file: Path, processes: int = 1) -> None:
        self._file = SqliteFile(
            file,
            "The document index",
            "pharia_format",
            lambda db: create_tables(db, _DIALECT),
            lambda db: _check(cast(sqlite3.Connection, db), file),
            page_size=16384,
        )
        super().__init__(self._file, processes)

    def copy_to(self, file: Path) -> None:
        with self._file.transaction() as db, closing(sqlite3.connect(file)) as copy:
            db.backup(copy)
            new_stamp(copy)

    @contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[Transaction]:
        with self._file.transaction(write=write) as db:
            yield db
            if write:
                row = db.execute("INSERT INTO pharia_stamps (stamp) VALUES (?)", (stamp_of(db),))
                sql = "DELETE FROM pharia_stamps WHERE id <= ? - ?"
                db.execute(sql, (row.lastrowid, _REMEMBERED_WRITES))
        if write:
            # Beside the embedding that a write takes, this costs little.
            self._file.checkpoint()

    def _mark(self, db: Transaction) -> Hashable:
        return stamp_of(db)

    def _continues(self, db: Transaction, mark: Hashable) -> bool:
        sql = "SELECT 1 FROM pharia_stamps WHERE stamp = ? ORDER BY id DESC LIMIT 1"
        return stamp_of(db) == mark or first(db.execute(sql, (mark,))) is not None

    def _candidates(self, db: Transaction, index: IndexRow, query: Query) -> FilteredRows:
        cache = self._cache(db, ("vectors", index.id), lambda: VectorCache(index.dimensions))
        return cache.select(cast(sqlite3.Connection, db), index, query.clauses)

    def _full_text(self, db: Transaction, index: IndexRow) -> "_Fts5":
        return _Fts5(db, index.id)


@dataclass(frozen=True)
class _Fts5:
    db: Transaction
    index_id: int

    def lengths(self) -> tuple[Ids, Ids]:
        sql = """SELECT group_concat(chunk), group_concat(length)
            FROM pharia_words WHERE index_id = ?"""
        chunks, lengths = map(numbers, first(self.db.execute(sql, (self.index_id,))))
        order = chunks.argsort(kind="stable")
        return chunks[order], lengths[order]

    def postings(self, term: str, after: int) -> tuple[Ids, Ids]:
        sql = "SELECT group_concat(doc) FROM pharia_postings WHERE term = ? AND doc > ?"
        (joined,) = first(self.db.execute(sql, (f"{self.index_id}_{term}", after)))
        return np.unique(numbers(joined), return_counts=True)


def _insert_words(db: Transaction, rows: Sequence[tuple[int, int, list[str]]]) -> None:
    stored = [
        (chunk, index_id, len(terms), f"{index_id}_" + f" {index_id}_".join(terms))
        for chunk, index_id, terms in rows
    ]
    db.executemany("INSERT INTO pharia_words VALUES (?, ?, ?, ?)", stored)
    # From a trigger, FTS5 would write a segment for each row.
    sql = "INSERT INTO pharia_fts (rowid, terms) VALUES (?, ?)"
    db.executemany(sql, [(chunk, terms) for chunk, _, _, terms in stored])


def _check(db: sqlite3.Connection, file: Path) -> None:
    if format_of(db, str(file), "--data-dir") != FORMAT:
        with db:
            db.execute("BEGIN IMMEDIATE")
            upgrade(db, _DIALECT, format_of(db, str(file), "--data-dir"))
            new_stamp(db)


def back_up(database: IndexDatabase, file: Path) -> None:
    with _BACKUPS.writing(file) as staged:
        if isinstance(database, SqliteIndex):
            database.copy_to(staged)
        else:
            with closing(SqliteIndex(staged.with_name("index"))) as copy:
                with database.contents() as contents:
                    copy.replace_all(contents)
                copy.copy_to(staged)


def restore(database: IndexDatabase, file: Path) -> None:
    """The backup takes the place of all collections, in one transaction."""
    with _BACKUPS.reading(file) as db:
        headers = format_of(db, str(file), "backup") > 1
        database.replace_all(read_contents(db, SqliteIndex.dialect, headers=headers))
