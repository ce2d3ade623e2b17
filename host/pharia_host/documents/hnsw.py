"""pgvector's HNSW graphs: one for each large index, so that a search need not read every vector."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..databases import Transaction, first
from ..errors import HostError
from .database import IndexDatabase
from .entries import Collection, Ids, Vectors
from .search import IndexRow

log = logging.getLogger(__name__)

# pgvector's limits: the candidates of one search, and the dimensions in full and half precision.
MOST_CANDIDATES = 1000
_MOST_FULL, _MOST_HALF = 2000, 4000
_BUILD_LOCK = int.from_bytes(b"hnsw")
_MOST_BUILD_MEGABYTES = 2048
_MOST_QUEUED = 16


def candidates(db: Transaction, index: IndexRow, vector: Vectors, count: int) -> Ids | None:
    """About the `count` nearest chunks, or `None` if the index has no graph."""
    if not _is_built(db, index.id):
        return None
    kind = f"{_type(index.dimensions)}({index.dimensions:d})"
    # On poor statistics the planner would sort all vectors instead.
    db.execute(f"SET LOCAL hnsw.ef_search = {count:d}; SET LOCAL enable_sort = off")
    rows = db.execute(
        f"""SELECT id FROM pharia_chunks WHERE index_id = {index.id:d}
        ORDER BY embedding::{kind} <#> ?::{kind} LIMIT {count:d}""",
        (vector,),
    )
    found = np.array([key for (key,) in rows], np.int64)
    db.execute("SET LOCAL enable_sort = DEFAULT")
    return found


def maintain(db: Transaction, collection: Collection, hnsw_from: dict[str, int]) -> None:
    """Build the graphs that are due, and drop those of indexes that have gone.

    `db` is outside any transaction, so that reads and writes go on meanwhile.
    """
    if not first(db.execute("SELECT pg_try_advisory_lock(?)", (_BUILD_LOCK,)))[0]:
        return
    # A build that was interrupted leaves an index that is not valid.
    sql = """SELECT relname FROM pg_index JOIN pg_class c ON c.oid = indexrelid
        WHERE indrelid = 'pharia_chunks'::regclass AND relname ~ '^pharia_hnsw_[0-9]+$'
        AND NOT (indisvalid AND relname IN (SELECT 'pharia_hnsw_' || id FROM pharia_indexes))"""
    for (name,) in list(db.execute(sql)):
        db.execute(f"DROP INDEX CONCURRENTLY {name}")
    sql = """SELECT i.id, i.name, dimensions
        FROM pharia_indexes i JOIN pharia_collections c ON c.id = i.collection
        WHERE namespace = ? AND c.name = ? AND dimensions <= ?"""
    rows = db.execute(sql, (collection.namespace, collection.name, _MOST_HALF))
    for key, name, dimensions in list(rows):
        if hnsw_from.get(name) and not _is_built(db, key):
            sql = "SELECT count(*) FROM pharia_chunks WHERE index_id = ?"
            if (count := first(db.execute(sql, (key,)))[0]) >= hnsw_from[name]:
                _build(db, key, dimensions, count)


def _build(db: Transaction, key: int, dimensions: int, count: int) -> None:
    # A graph that outgrows this memory is built many times more slowly.
    megabytes = min(_MOST_BUILD_MEGABYTES, 64 + (count * (4 * dimensions + 1024) >> 20))
    db.execute(f"SET maintenance_work_mem = '{megabytes}MB'")
    # Parallel workers would need as much shared memory, of which a container has little.
    db.execute("SET max_parallel_maintenance_workers = 0")
    db.execute("SET statement_timeout = 0")
    kind = _type(dimensions)
    db.execute(
        f"""CREATE INDEX CONCURRENTLY pharia_hnsw_{key:d} ON pharia_chunks
        USING hnsw ((embedding::{kind}({dimensions:d})) {kind}_ip_ops) WHERE index_id = {key:d}"""
    )
    db.execute("ANALYZE pharia_chunks, pharia_facts, pharia_words")


def _is_built(db: Transaction, key: int) -> bool:
    sql = "SELECT 1 FROM pg_index WHERE indexrelid = to_regclass(?) AND indisvalid"
    return first(db.execute(sql, (f"pharia_hnsw_{key:d}",))) is not None


def _type(dimensions: int) -> str:
    return "vector" if dimensions <= _MOST_FULL else "halfvec"


class GraphBuilder:
    """Builds graphs on a thread of its own, while searches and writes go on."""

    def __init__(self, database: IndexDatabase, hnsw_from: dict[str, int]) -> None:
        self._database, self._hnsw_from = database, hnsw_from
        self._thread = ThreadPoolExecutor(1, "hnsw")
        self._under_way: set[asyncio.Future[None]] = set()
        self._not_before: dict[Collection, float] = {}
        self._closed = False

    async def build(self, collection: Collection) -> None:
        await asyncio.shield(self._start(collection))

    def schedule(self, collection: Collection) -> None:
        """Build in the background, and at most once a minute, since it counts the chunks."""
        now = asyncio.get_running_loop().time()
        if now >= self._not_before.get(collection, now) and len(self._under_way) < _MOST_QUEUED:
            self._not_before[collection] = now + 60
            self._start(collection)

    async def close(self) -> None:
        self._closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        while running := [work for work in self._under_way if not work.done()]:
            await asyncio.to_thread(self._database.interrupt)
            await asyncio.wait(running, timeout=0.2)

    def _start(self, collection: Collection) -> asyncio.Future[None]:
        work = asyncio.wrap_future(self._thread.submit(self._build, collection))
        self._under_way.add(work)
        work.add_done_callback(self._under_way.discard)
        return work

    def _build(self, collection: Collection) -> None:
        try:
            self._database.build_graphs(collection, self._hnsw_from)
        except HostError as error:
            if not self._closed:
                log.warning("Searches in %s stay exact, and so slower. %s", collection, error)
