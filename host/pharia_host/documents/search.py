"""A search in any of its modes, as far as it is the same in SQLite and in PostgreSQL."""

import json
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar, cast

import numpy as np
import psutil

from pharia_skill.csi.document_index import Cursor, DocumentPath, SearchResult

from ..databases import Database, Transaction, first
from .entries import Collection, Ids, Mismatch, Query, Vectors
from .keywords import Bm25, FullTextIndex, Matches, Scores, query_terms

Ranking = dict[int, float]
"""Scores by chunk id, best first."""

_HYBRID_DEPTH = 100
"""The least number of chunks that a hybrid search takes from each of its parts."""


@dataclass(frozen=True)
class IndexRow:
    id: int
    collection: int
    revision: str
    dimensions: int


class Candidates(Protocol):
    """An index's chunks that pass a search's filters."""

    def nearest(self, vector: Vectors, limit: int) -> Ranking: ...

    def best_of(self, matches: Matches, limit: int) -> Ranking: ...


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


Cache = TypeVar("Cache", bound=_Sized)


class IndexSearch(ABC):
    """The half of an index's database that searches, with the caches that it keeps in memory."""

    def __init__(self, database: Database, processes: int) -> None:
        self._database = database
        self._index_locks: dict[tuple[Collection, str], threading.Lock] = defaultdict(
            threading.Lock
        )
        self._caches: dict[Hashable, tuple[_Sized, Hashable]] = {}
        self._caches_lock = threading.Lock()
        # Each of a host's processes has caches of its own.
        self._memory = psutil.virtual_memory().total // 4 // processes

    def close(self) -> None:
        self._database.close()

    def _transaction(self, *, write: bool = False) -> AbstractContextManager[Transaction]:
        return self._database.transaction(write=write)

    @abstractmethod
    def _mark(self, db: Transaction) -> Hashable:
        """Identifies the state of the database that `db` sees."""

    def _continues(self, db: Transaction, mark: Hashable) -> bool:
        """Whether `db` descends from that state. In another database, ids mean other rows."""
        return self._mark(db) == mark

    @abstractmethod
    def _candidates(self, db: Transaction, index: IndexRow, query: Query) -> Candidates: ...

    @abstractmethod
    def _full_text(self, db: Transaction, index: IndexRow) -> FullTextIndex: ...

    def search(self, collection: Collection, index: str, query: Query) -> list[SearchResult]:
        """The best passages, best first. Of equals, the one stored earlier comes first."""
        terms = None if query.text is None else query_terms(query.text)
        with self._caches_lock:
            index_lock = self._index_locks[collection, index]
        with self._transaction() as db:
            # A transaction's view is fixed by its first read. With that under the lock, a cache
            # is never shown a state older than its own.
            with index_lock:
                if (row := _find_index(db, collection, index, query.vector)) is None:
                    return []
                candidates, matches = self._candidates(db, row, query), None
                if terms is not None:
                    bm25 = self._cache(db, ("words", row.id), Bm25)
                    matches = bm25.matches(self._full_text(db, row), row.revision, terms)
            return _results(db, collection, _ranking(candidates, query, matches))

    def _cache(self, db: Transaction, name: Hashable, make: Callable[[], Cache]) -> Cache:
        """The cache of that name. The least recently used go when all take too much memory."""
        with self._caches_lock:
            wanted, mark = self._caches.pop(name, (None, None))
        if wanted is None or not self._continues(db, mark):
            wanted = make()
        mark = self._mark(db)
        with self._caches_lock:
            while self._caches and (
                wanted.size + sum(other.size for other, _ in self._caches.values()) > self._memory
            ):
                del self._caches[next(iter(self._caches))]
            self._caches[name] = wanted, mark
        return cast(Cache, wanted)


def _find_index(
    db: Transaction, collection: Collection, index: str, query: Vectors | None
) -> IndexRow | None:
    """The index, if it has ever held a vector."""
    sql = """SELECT i.id, c.id, revision, dimensions
        FROM pharia_indexes i JOIN pharia_collections c ON c.id = i.collection
        WHERE namespace = ? AND c.name = ? AND i.name = ? AND dimensions IS NOT NULL"""
    if (row := first(db.execute(sql, (collection.namespace, collection.name, index)))) is None:
        return None
    if query is not None:
        require_dimensions(collection, index, row[3], len(query))
    return IndexRow(*row)


def require_dimensions(collection: Collection, index: str, stored: int, given: int) -> None:
    if stored != given:
        raise Mismatch(collection, index, f"a model of {stored} dimensions", f"one of {given}")


def numbers(joined: str | None) -> Ids:
    """Many numbers come as one string, since a tuple for each would take most of the time."""
    return np.fromstring(joined or "", np.int64, sep=",")


def _results(
    db: Transaction, collection: Collection, scores: Mapping[int, float]
) -> list[SearchResult]:
    """The passages with these chunk ids, in the same order."""
    found = {}
    rows = db.execute(
        f"""SELECT c.id, name, item, position, content, header, page, headings
        FROM pharia_chunks c JOIN pharia_documents d ON d.id = c.document
        LEFT JOIN pharia_places ON chunk = c.id
        WHERE c.id IN ({",".join(f"{key:d}" for key in scores) or "NULL"})"""
    )
    for key, name, item, position, content, header, page, headings in rows:
        text = bytes(content).decode()
        found[key] = SearchResult(
            DocumentPath(collection.namespace, collection.name, name),
            bytes(header or b"").decode() + text,
            scores[key],
            Cursor(item, position),
            Cursor(item, position + len(text) - 1),
            page,
            json.loads(headings or "[]"),
        )
    return [found[key] for key in scores]


def _ranking(candidates: Candidates, query: Query, matches: Matches | None) -> Ranking:
    if query.vector is None:
        return candidates.best_of(matches, query.limit) if matches else {}
    depth = max(query.limit, _HYBRID_DEPTH) if matches else query.limit
    cosines = candidates.nearest(query.vector, depth)
    semantic = {chunk: max(-1.0, min(1.0, cosine)) for chunk, cosine in cosines.items()}
    if matches is None:
        return semantic
    return _fuse(semantic, candidates.best_of(matches, depth), matches.full_score, query.limit)


def best(chunks: Ids, scores: Scores, limit: int) -> Ranking:
    """Of equals, the one that comes first in `chunks` wins."""
    if limit < len(chunks):
        keep = np.flatnonzero(scores >= np.partition(scores, -limit)[-limit])
        chunks, scores = chunks[keep], scores[keep]
    order = np.argsort(-scores, kind="stable")[:limit]
    return dict(zip(chunks[order].tolist(), scores[order].tolist(), strict=True))


def _fuse(semantic: Ranking, keyword: Ranking, full_score: float, limit: int) -> Ranking:
    """The mean of both scores, each on a scale from 0 to 1.

    Fusing by rank would lose how clear a lead is: the only chunk that holds a name would fall
    behind all that are middling in both lists.
    """
    ceiling = max(full_score, next(iter(keyword.values()), 0))
    parts = _scaled(semantic, 1), _scaled(keyword, ceiling)
    fused = {chunk: sum(part.get(chunk, 0) for part in parts) / 2 for chunk in semantic | keyword}
    return dict(sorted(fused.items(), key=lambda pair: -pair[1])[:limit])


def _scaled(ranking: Ranking, ceiling: float) -> Ranking:
    """0 is the score of an also-ran, since some models give a cosine of 0.7 to any two texts."""
    scores = list(ranking.values())
    floor = scores[_HYBRID_DEPTH - 1] if len(scores) >= _HYBRID_DEPTH else 0
    # Where a hundred chunks match as well as any can, none of them is an also-ran.
    floor = min(floor, 0.9 * ceiling)
    return {chunk: max(0, score - floor) / (ceiling - floor) for chunk, score in ranking.items()}
