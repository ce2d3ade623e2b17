"""The index's tables, and the upgrades from earlier formats."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..databases import Transaction, first
from ..errors import Conflict
from .entries import Vectors
from .keywords import index_terms
from .passages import Outline, Passage

FORMAT = 4
_DOCUMENTS_AT_ONCE = 100
_CHUNKS_AT_ONCE = 1000


@dataclass(frozen=True)
class SqlDialect:
    """Where the databases differ. `types` fill in the names in braces."""

    types: Mapping[str, str]
    full_text: Sequence[str]
    """The statements that index `pharia_words`."""
    refuse_format_1: str
    """Refuses a chunk whose header is null."""
    stamps: Sequence[str]
    vector: Callable[[Vectors], object]
    read_vector: Callable[[Any], Vectors]
    insert_words: Callable[[Transaction, Sequence[tuple[int, int, list[str]]]], None]
    """Takes a chunk's id, its index's id and its terms."""


_DOCUMENT_TABLES = """
CREATE TABLE pharia_format (version INTEGER NOT NULL);

CREATE TABLE pharia_collections (
    id {id},
    namespace {name} NOT NULL,
    name {name} NOT NULL,
    revision TEXT NOT NULL,
    UNIQUE (namespace, name)
);

-- A row never changes, and an id is never used again: a replacement is a new row.
CREATE TABLE pharia_documents (
    id {id},
    collection BIGINT NOT NULL REFERENCES pharia_collections ON DELETE CASCADE,
    name {name} NOT NULL,
    digest TEXT NOT NULL,
    metadata TEXT NOT NULL,
    contents TEXT NOT NULL,
    UNIQUE (collection, name)
);
CREATE INDEX pharia_documents_by_age ON pharia_documents (collection, id);

-- The index terms of each document's metadata, which filters look up.
CREATE TABLE pharia_facts (
    collection BIGINT NOT NULL,
    key {bytes} NOT NULL,
    document BIGINT NOT NULL REFERENCES pharia_documents ON DELETE CASCADE,
    value DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (collection, key, document, value)
) {keyed};
CREATE INDEX pharia_facts_by_document ON pharia_facts (document);

CREATE TABLE pharia_indexes (
    id {id},
    collection BIGINT NOT NULL REFERENCES pharia_collections ON DELETE CASCADE,
    name {name} NOT NULL,
    recipe TEXT NOT NULL,
    dimensions INTEGER,
    UNIQUE (collection, name)
);

-- The documents that an index has taken in, including those without any text.
CREATE TABLE pharia_members (
    document BIGINT NOT NULL REFERENCES pharia_documents ON DELETE CASCADE,
    index_id BIGINT NOT NULL REFERENCES pharia_indexes ON DELETE CASCADE,
    PRIMARY KEY (document, index_id)
) {keyed};

CREATE TABLE pharia_chunks (
    id {id},
    index_id BIGINT NOT NULL REFERENCES pharia_indexes ON DELETE CASCADE,
    document BIGINT NOT NULL REFERENCES pharia_documents ON DELETE CASCADE,
    item INTEGER NOT NULL,
    position INTEGER NOT NULL,
    embedding {vector} NOT NULL,
    content {bytes} NOT NULL,
    header {bytes}
);
CREATE INDEX pharia_chunks_by_index ON pharia_chunks (index_id, id);
CREATE INDEX pharia_chunks_by_document ON pharia_chunks (document)
"""

_ADDED_IN_FORMAT_2 = """
-- Each term starts with its index's id, so that one full-text index keeps all of them apart.
CREATE TABLE pharia_words (
    chunk {row} REFERENCES pharia_chunks ON DELETE CASCADE,
    index_id BIGINT NOT NULL,
    length INTEGER NOT NULL,
    terms {terms} NOT NULL
);
CREATE INDEX pharia_words_by_index ON pharia_words (index_id, chunk, length);

CREATE TABLE pharia_sources (
    document {row} REFERENCES pharia_documents ON DELETE CASCADE,
    file {bytes} NOT NULL
)
"""

_ADDED_IN_FORMAT_4 = """
-- Apart from the chunks, since changing a row of theirs would also write to an HNSW graph.
CREATE TABLE pharia_places (
    chunk {row} REFERENCES pharia_chunks ON DELETE CASCADE,
    page INTEGER,
    headings TEXT NOT NULL
)
"""


def create_tables(db: Transaction, dialect: SqlDialect) -> None:
    tables = f"{_DOCUMENT_TABLES};{_ADDED_IN_FORMAT_2};{_ADDED_IN_FORMAT_4}".format(**dialect.types)
    for statement in (*tables.split(";"), *dialect.full_text, *dialect.stamps):
        db.execute(statement)
    db.execute("INSERT INTO pharia_format VALUES (?)", (FORMAT,))


def describe_chunks(
    db: Transaction, dialect: SqlDialect, chunks: Sequence[tuple[int, int, Passage]]
) -> None:
    """Store the terms and the place of chunks, given each one's id and its index's id."""
    for start in range(0, len(chunks), _CHUNKS_AT_ONCE):
        some = chunks[start : start + _CHUNKS_AT_ONCE]
        dialect.insert_words(db, [(key, index, index_terms(p.content)) for key, index, p in some])
        places = [(key, p.page, json.dumps(p.headings)) for key, _, p in some]
        db.executemany("INSERT INTO pharia_places VALUES (?, ?, ?)", places)


def format_of(db: Transaction, where: str, elsewhere: str) -> int:
    (version,) = first(db.execute("SELECT max(version) FROM pharia_format"))
    if version not in range(1, FORMAT + 1):
        raise Conflict(
            f"The document index in {where} has format {version}, and this release reads only "
            f"formats 1 to {FORMAT}. Use the release that wrote it, or choose another {elsewhere}."
        )
    return int(version)


def upgrade(db: Transaction, dialect: SqlDialect, version: int) -> None:
    """Upgrade from `version`, within the caller's transaction. No vector is touched."""
    if version == FORMAT:
        return
    if version == 1:
        db.execute(f"ALTER TABLE pharia_chunks ADD COLUMN header {dialect.types['bytes']}")
        tables = _ADDED_IN_FORMAT_2.format(**dialect.types)
        # A process of that release which is still running would write chunks without their words.
        for statement in (*tables.split(";"), *dialect.full_text, dialect.refuse_format_1):
            db.execute(statement)
    # In format 3, a recipe may have a fingerprint, and a source may say more than its path.
    for statement in dialect.stamps if version < 3 else ():
        db.execute(statement)
    # Format 4 also has other terms.
    db.execute(_ADDED_IN_FORMAT_4.format(**dialect.types))
    db.execute("DELETE FROM pharia_words")
    after = 0
    sql = "SELECT id, name, contents FROM pharia_documents WHERE id > ? ORDER BY id LIMIT ?"
    while documents := list(db.execute(sql, (after, _DOCUMENTS_AT_ONCE))):
        outlines = {key: Outline(name, json.loads(texts)) for key, name, texts in documents}
        rows = db.execute(
            """SELECT id, index_id, document, item, position, content, header FROM pharia_chunks
            WHERE document > ? AND document <= ? ORDER BY id""",
            (after, documents[-1][0]),
        )
        chunks = [(key, index, outlines[d].placed(passage_of(*r))) for key, index, d, *r in rows]
        describe_chunks(db, dialect, chunks)
        after = documents[-1][0]
    db.execute("UPDATE pharia_format SET version = ?", (FORMAT,))


def passage_of(item: int, position: int, content: bytes, header: bytes | None) -> Passage:
    return Passage(item, position, bytes(content).decode(), bytes(header or b"").decode())
