"""The index that replicas share, in PostgreSQL with pgvector."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import psycopg
from pgvector.psycopg import register_vector

from ..databases import Transaction, first
from ..databases.postgres import PostgresDatabase
from ..errors import Unavailable
from . import hnsw
from .database import IndexDatabase
from .entries import Collection, Ids, Query, Vectors
from .filters import Clause
from .keywords import Matches
from .schema import SqlDialect, create_tables, format_of, upgrade
from .search import IndexRow, Ranking, best, numbers

# The planner makes a join of each plain clause, and takes minutes to order hundreds of joins.
_JOINED_CLAUSES = 5
_LEAST_CANDIDATES = 200
# A tsvector keeps no more positions of one word.
_MOST_REPEATS = 255
_POSITIONS = tuple(",".join(map(str, range(1, n + 1))) for n in range(_MOST_REPEATS + 1))

_DIALECT = SqlDialect(
    types={
        "id": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "row": "BIGINT PRIMARY KEY",
        "name": 'TEXT COLLATE "C"',
        "bytes": "BYTEA",
        "vector": "vector",
        "terms": "tsvector",
        "keyed": "",
    },
    full_text=(
        # Rows of up to a page stay as they are, and need no unpacking when a word is counted.
        "ALTER TABLE pharia_words SET (toast_tuple_target = 8160)",
        "CREATE INDEX pharia_words_by_term ON pharia_words USING gin (terms)",
    ),
    refuse_format_1="""ALTER TABLE pharia_chunks
        ADD CONSTRAINT pharia_needs_format_2 CHECK (header IS NOT NULL) NOT VALID""",
    stamps=(),
    vector=lambda vector: vector,
    read_vector=lambda stored: stored if isinstance(stored, np.ndarray) else stored.to_numpy(),
    insert_words=lambda db, rows: _insert_words(db, rows),
)


class PostgresIndex(IndexDatabase):
    dialect = _DIALECT

    def __init__(self, url: str, processes: int = 1) -> None:
        self._server = PostgresDatabase(
            url,
            "index-url",
            "The document index",
            "pharia_format",
            _create,
            _check,
            configure=register_vector,
        )
        super().__init__(self._server, processes)

    def build_graphs(self, collection: Collection, hnsw_from: dict[str, int]) -> None:
        with self._server.session() as db:
            hnsw.maintain(db, collection, hnsw_from)

    def interrupt(self) -> None:
        self._server.end_sessions()

    def _exclude_writers(self, db: Transaction) -> None:
        db.execute("LOCK TABLE pharia_collections IN EXCLUSIVE MODE")

    def _mark(self, db: Transaction) -> Hashable:
        # `pg_restore` makes the table anew, and after a failover the last writes may be lost.
        sql = "SELECT 'pharia_words'::regclass::oid, pg_postmaster_start_time()"
        return tuple(first(db.execute(sql)))

    def _candidates(self, db: Transaction, index: IndexRow, query: Query) -> "_Filtered":
        # Compiling a plan with many filters takes far longer than running it.
        db.execute("SET LOCAL jit = off")
        return _Filtered(db, index, query)

    def _full_text(self, db: Transaction, index: IndexRow) -> "_TextSearch":
        return _TextSearch(db, index.id)


@dataclass(frozen=True)
class _Filtered:
    db: Transaction
    index: IndexRow
    query: Query

    def nearest(self, vector: Vectors, limit: int) -> Ranking:
        count = max(_LEAST_CANDIDATES, limit * (4 if self.query.clauses else 2))
        if not self.query.exact and count <= hnsw.MOST_CANDIDATES:
            near = hnsw.candidates(self.db, self.index, vector, count)
            # If a filter leaves too few of them, only a scan finds the rest.
            if near is not None and len(found := self._scan(vector, limit, near)) == limit:
                return found
        return self._scan(vector, limit, None)

    def best_of(self, matches: Matches, limit: int) -> Ranking:
        if not self.query.clauses:
            return best(matches.chunks, matches.scores, limit)
        # Mostly, enough of the best few pass, and the rest need not be asked about.
        some = np.fromiter(best(matches.chunks, matches.scores, 4 * limit), np.int64)
        passing = self._passing(some)
        if len(passing) < limit and len(some) < len(matches.chunks):
            passing = self._passing(None)
        keep = np.isin(matches.chunks, passing)
        return best(matches.chunks[keep], matches.scores[keep], limit)

    def _scan(self, vector: Vectors, limit: int, among: Ids | None) -> Ranking:
        where, parameters = _where(self.index, self.query.clauses, among)
        rows = self.db.execute(
            f"""SELECT id, embedding <#> ? AS distance FROM pharia_chunks c
            WHERE {where} ORDER BY distance, id LIMIT ?""",
            [vector, *parameters, limit],
        )
        return {key: -distance for key, distance in rows}

    def _passing(self, among: Ids | None) -> Ids:
        where, parameters = _where(self.index, self.query.clauses, among)
        sql = f"SELECT string_agg(id::text, ',') FROM pharia_chunks c WHERE {where}"
        return numbers(first(self.db.execute(sql, parameters))[0])


@dataclass(frozen=True)
class _TextSearch:
    db: Transaction
    index_id: int

    def lengths(self) -> tuple[Ids, Ids]:
        return self._pairs("length", "index_id = ?", self.index_id)

    def postings(self, term: str, after: int) -> tuple[Ids, Ids]:
        lexeme = f"{self.index_id}_{term}"
        count = """(SELECT cardinality(positions)
            FROM unnest(ts_filter(setweight(terms, 'A', ARRAY[?::text]), '{a}')))"""
        return self._pairs(count, "terms @@ ?::tsquery AND chunk > ?", lexeme, f"'{lexeme}'", after)

    def _pairs(self, value: str, where: str, *parameters: object) -> tuple[Ids, Ids]:
        sql = f"SELECT string_agg(chunk || ',' || {value}, ',') FROM pharia_words WHERE {where}"
        chunks, values = numbers(first(self.db.execute(sql, parameters))[0]).reshape(-1, 2).T
        order = chunks.argsort(kind="stable")
        return chunks[order], values[order]


def _insert_words(db: Transaction, rows: Sequence[tuple[int, int, list[str]]]) -> None:
    def tsvector(index_id: int, terms: list[str]) -> str:
        # A term holds no quotation mark. Its positions only tell how often it occurs.
        return " ".join(
            f"'{index_id}_{term}':{_POSITIONS[min(count, _MOST_REPEATS)]}"
            for term, count in Counter(terms).items()
        )

    db.executemany(
        "INSERT INTO pharia_words VALUES (?, ?, ?, ?::tsvector)",
        [(chunk, index, len(terms), tsvector(index, terms)) for chunk, index, terms in rows],
    )


def _where(
    index: IndexRow, clauses: Sequence[Clause], among: Ids | None
) -> tuple[str, list[object]]:
    parameters: list[object]
    if among is None:
        conditions, parameters = ["index_id = ?"], [index.id]
    else:
        conditions = ["id = ANY (?::bigint[])"]
        parameters = ["{" + ",".join(map(str, among.tolist())) + "}"]
    for number, clause in enumerate(clauses):
        tests = []
        for test in clause:
            ranges = " OR ".join(["f.key = ? AND f.value BETWEEN ? AND ?"] * len(test.ranges))
            tests.append(
                f"""{"NOT" if test.negated else ""} EXISTS (SELECT 1 FROM pharia_facts f
                WHERE f.document = c.document AND f.collection = ? AND ({ranges}))"""
            )
            parameters.append(index.collection)
            parameters += [value for r in test.ranges for value in (r.key, r.low, r.high)]
        either = " OR ".join(tests) or "false"
        conditions.append(f"({either})" if number < _JOINED_CLAUSES else f"({either}) IS TRUE")
    return " AND ".join(conditions), parameters


def _create(db: Transaction) -> None:
    try:
        db.execute("CREATE EXTENSION IF NOT EXISTS vector")
    except psycopg.Error as error:
        raise Unavailable(
            f"The database at index-url lacks pgvector ({error.diag.message_primary}). "
            "Install it, and run `CREATE EXTENSION vector` there as a superuser."
        ) from None
    create_tables(db, _DIALECT)
    # A scan reads every vector and few texts, so the texts are what may leave the row.
    db.execute("ALTER TABLE pharia_chunks ALTER embedding SET STORAGE MAIN")


def _check(db: Transaction) -> None:
    upgrade(db, _DIALECT, format_of(db, "PostgreSQL", "database in index-url"))
