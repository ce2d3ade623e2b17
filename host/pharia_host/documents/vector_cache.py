"""An SQLite index's vectors and metadata in memory, where a search is one matrix product."""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .entries import Ids, Vectors
from .filters import Clause, Range
from .keywords import Matches
from .search import IndexRow, Ranking, best, numbers

Mask = NDArray[np.bool_]

_TERM = np.dtype([("document", np.int64), ("value", np.float64)])
# Copying rows out costs several times as much as scoring them, so it pays only for a few.
_WORTH_GATHERING = 0.15


@dataclass(frozen=True)
class FilteredRows:
    """The rows that passed a filter. Later changes to the cache do not touch them."""

    vectors: Vectors
    chunks: Ids
    passed: Mask

    def nearest(self, vector: Vectors, limit: int) -> Ranking:
        rows = np.flatnonzero(self.passed)
        if len(rows) < _WORTH_GATHERING * len(self.vectors):
            scores = self.vectors[rows] @ vector
        else:
            scores = (self.vectors @ vector)[rows]
        return best(self.chunks[rows], scores, limit)

    def best_of(self, matches: Matches, limit: int) -> Ranking:
        keep = _among(matches.chunks, self.chunks[self.passed])
        return best(matches.chunks[keep], matches.scores[keep], limit)


class VectorCache:
    """Follows the database by reading only what is new. One thread at a time may use it.

    Stored rows never change and ids only rise, so following means to append and to mark as dead.
    """

    def __init__(self, dimensions: int) -> None:
        self._dimensions = dimensions
        self._revision = ""
        self._clear()

    @property
    def size(self) -> int:
        return self._vectors.nbytes

    def select(
        self, db: sqlite3.Connection, index: IndexRow, clauses: Sequence[Clause]
    ) -> FilteredRows:
        """`db` must not see an earlier state of the database than it did in the last call."""
        if index.revision != self._revision:
            self._drop_dead(db, index)
            self._append_new(db, index)
            self._revision = index.revision
        passed = self._alive.copy()
        for clause in clauses:
            passed &= self._passing(db, index, clause)
        return FilteredRows(self._vectors[: len(passed)], self._chunks, passed)

    def _clear(self) -> None:
        self._vectors: Vectors = np.empty((0, self._dimensions), np.float32)
        self._chunks: Ids = np.empty(0, np.int64)
        self._documents: Ids = np.empty(0, np.int64)
        self._alive: Mask = np.empty(0, np.bool_)
        self._terms: dict[bytes, tuple[Ids, NDArray[np.float64]]] = {}

    def _drop_dead(self, db: sqlite3.Connection, index: IndexRow) -> None:
        if len(self._chunks):
            sql = "SELECT group_concat(id) FROM pharia_documents WHERE collection = ?"
            (ids,) = db.execute(sql, (index.collection,)).fetchone()
            self._alive = _among(self._documents, numbers(ids))
            if self._alive.mean() < 0.7:
                self._clear()

    def _append_new(self, db: sqlite3.Connection, index: IndexRow) -> None:
        old = len(self._chunks)
        new = "FROM pharia_chunks WHERE index_id = ? AND id > ?"
        parameters = (index.id, int(self._chunks[-1]) if old else 0)
        (count,) = db.execute(f"SELECT count(*) {new}", parameters).fetchone()
        if old + count > len(self._vectors):
            grown = np.empty(((old + count) * 5 // 4, self._dimensions), np.float32)
            grown[:old] = self._vectors[:old]
            self._vectors = grown
        ids = np.empty((2, count), np.int64)
        cursor = db.execute(f"SELECT id, document, embedding {new} ORDER BY id", parameters)
        done = 0
        while rows := cursor.fetchmany(1024):
            chunks, documents, blobs = zip(*rows, strict=True)
            ids[:, done : done + len(rows)] = chunks, documents
            vectors = np.frombuffer(b"".join(blobs), "<f4").reshape(len(rows), -1)
            self._vectors[old + done : old + done + len(rows)] = vectors
            done += len(rows)
        self._chunks = np.concatenate([self._chunks, ids[0]])
        self._documents = np.concatenate([self._documents, ids[1]])
        self._alive = np.concatenate([self._alive, np.ones(count, np.bool_)])

    def _passing(self, db: sqlite3.Connection, index: IndexRow, clause: Clause) -> Mask:
        passed = np.zeros(len(self._documents), np.bool_)
        for test in clause:
            having = np.concatenate([self._having(db, index, wanted) for wanted in test.ranges])
            passed |= _among(self._documents, having) != test.negated
        return passed

    def _having(self, db: sqlite3.Connection, index: IndexRow, wanted: Range) -> Ids:
        """The documents with a term in the range. A key's terms load at its first use."""
        documents, values = self._terms.get(wanted.key) or (np.empty(0, np.int64), np.empty(0))
        rows = db.execute(
            """SELECT document, value FROM pharia_facts
            WHERE collection = ? AND key = ? AND document > ? ORDER BY document""",
            (index.collection, wanted.key, int(documents[-1]) if len(documents) else 0),
        )
        if len(new := np.fromiter(rows, _TERM)):
            documents = np.concatenate([documents, new["document"]])
            values = np.concatenate([values, new["value"]])
            self._terms[wanted.key] = documents, values
        inside = (values >= wanted.low) & (values <= wanted.high)
        return documents if inside.all() else np.compress(inside, documents)


def _among(ids: Ids, wanted: Ids) -> Mask:
    # Twice as fast as `np.isin`. Of a large table, only the pages that are touched exist.
    table = np.zeros(wanted.max(initial=0) + 2, np.bool_)
    table[wanted] = True
    return table.take(ids, mode="clip")
