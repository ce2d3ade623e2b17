"""Reading and writing the index, in the SQL that is the same in SQLite and in PostgreSQL."""

import dataclasses
import json
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from pharia_skill.csi.document_index import Document, DocumentPath, Image, Text

from ..databases import Transaction, first
from .entries import (
    Collection,
    Contents,
    Embedded,
    Entry,
    IndexRecipe,
    ListedDocument,
    State,
    Summary,
    Vectors,
)
from .filters import terms_of
from .passages import Outline
from .schema import SqlDialect, describe_chunks, passage_of
from .search import IndexSearch, require_dimensions

_DOCUMENTS_AT_ONCE = 100
_COLLECTION = "(SELECT id FROM pharia_collections WHERE namespace = ? AND name = ?)"


class IndexDatabase(IndexSearch):
    """Each method blocks, is one transaction, and may be called from any thread."""

    dialect: ClassVar[SqlDialect]

    def summaries(self) -> list[Summary]:
        with self._transaction() as db:
            rows = db.execute(
                """SELECT id, namespace, name,
                    (SELECT count(*) FROM pharia_documents WHERE collection = c.id)
                FROM pharia_collections c ORDER BY namespace, name"""
            )
            return [
                Summary(namespace, name, count, _recipes(db, key))
                for key, namespace, name, count in list(rows)
            ]

    def state(self, collection: Collection) -> State | None:
        with self._transaction() as db:
            sql = f"SELECT id, revision FROM pharia_collections WHERE id = {_COLLECTION}"
            row = first(db.execute(sql, _path(collection)))
            return None if row is None else State(row[1], _recipes(db, row[0]))

    def listing(self, collection: Collection, after: str, limit: int) -> list[ListedDocument]:
        """The first documents whose names sort after `after`."""
        with self._transaction() as db:
            rows = db.execute(
                f"""SELECT name, metadata FROM pharia_documents
                WHERE collection = {_COLLECTION} AND name > ? ORDER BY name LIMIT ?""",
                (*_path(collection), after, limit),
            )
            return [ListedDocument(name, json.loads(metadata)) for name, metadata in rows]

    def digests(self, collection: Collection, names: Sequence[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        with self._transaction() as db:
            for start in range(0, len(names), 500):
                some = names[start : start + 500]
                sql = f"""SELECT name, digest FROM pharia_documents
                    WHERE collection = {_COLLECTION} AND name IN ({",".join("?" * len(some))})"""
                found.update(list(db.execute(sql, (*_path(collection), *some))))
        return found

    def get(self, collection: Collection, name: str) -> Document | None:
        with self._transaction() as db:
            sql = f"""SELECT name, contents, metadata FROM pharia_documents
                WHERE collection = {_COLLECTION} AND name = ?"""
            row = first(db.execute(sql, (*_path(collection), name)))
        return None if row is None else _document(collection, *row)

    def metadata(self, collection: Collection, name: str) -> ListedDocument | None:
        with self._transaction() as db:
            sql = f"""SELECT metadata FROM pharia_documents
                WHERE collection = {_COLLECTION} AND name = ?"""
            row = first(db.execute(sql, (*_path(collection), name)))
        return None if row is None else ListedDocument(name, json.loads(row[0]))

    def put(self, collection: Collection, entries: Sequence[Entry]) -> None:
        """Add or replace documents. The collection and its indexes are created as needed."""
        with self._transaction(write=True) as db:
            self._put(db, collection, entries)

    def files(self, collection: Collection) -> dict[str, bytes]:
        """The packed `Source` of each document that was added from a file."""
        with self._transaction() as db:
            sql = f"""SELECT name, file FROM pharia_sources JOIN pharia_documents ON id = document
                WHERE collection = {_COLLECTION}"""
            return {name: bytes(file) for name, file in db.execute(sql, _path(collection))}

    def set_files(self, collection: Collection, files: Mapping[str, bytes]) -> None:
        with self._transaction(write=True) as db:
            # No search depends on this, so the revision stays.
            sql = f"UPDATE pharia_collections SET name = name WHERE id = {_COLLECTION} RETURNING id"
            if row := first(db.execute(sql, _path(collection))):
                _set_files(db, row[0], files)

    @contextmanager
    def contents(self) -> Iterator[Contents]:
        with self._transaction() as db:
            yield read_contents(db, self.dialect)

    def replace_all(self, contents: Contents) -> None:
        """Every row gets a new id, so a running host follows this as it does any other write."""
        with self._transaction(write=True) as db:
            self._exclude_writers(db)
            db.execute("DELETE FROM pharia_collections")
            for collection, entries, files in contents:
                _set_files(db, self._put(db, collection, entries), files)

    def pending(
        self, collection: Collection, index: str, after: int, limit: int
    ) -> dict[int, Document]:
        """The first documents that `index` lacks, by rising id. A replacement has a new id."""
        with self._transaction() as db:
            rows = db.execute(
                f"""SELECT id, name, contents, metadata FROM pharia_documents d
                WHERE collection = {_COLLECTION} AND id > ? AND NOT EXISTS (
                    SELECT 1 FROM pharia_members WHERE document = d.id AND index_id = (
                        SELECT id FROM pharia_indexes WHERE collection = {_COLLECTION} AND name = ?
                    )
                ) ORDER BY id LIMIT ?""",
                (*_path(collection), after, *_path(collection), index, limit),
            )
            return {key: _document(collection, *row) for key, *row in rows}

    def fill(self, collection: Collection, index: str, documents: Mapping[int, Embedded]) -> None:
        """Add pending documents to an index, apart from those that have since gone or got in."""
        with self._transaction(write=True) as db:
            if (key := _lock(db, collection)) is None:
                return
            sql = """SELECT 1 FROM pharia_documents d WHERE id = ? AND NOT EXISTS (
                SELECT 1 FROM pharia_members JOIN pharia_indexes i ON i.id = index_id
                WHERE document = d.id AND i.name = ?)"""
            if lacking := {
                d: e for d, e in documents.items() if first(db.execute(sql, (d, index)))
            }:
                self._insert_chunks(db, collection, key, index, lacking)

    def samples(self, collection: Collection, index: str) -> list[tuple[str, Vectors]]:
        """The oldest and the newest chunk, with their vectors."""
        sql = f"""SELECT header, content, embedding FROM pharia_chunks WHERE index_id = (
            SELECT id FROM pharia_indexes WHERE collection = {_COLLECTION} AND name = ?
        ) ORDER BY id {{}} LIMIT 1"""
        with self._transaction() as db:
            return [
                ((bytes(header or b"") + content).decode(), self.dialect.read_vector(vector))
                for order in ("ASC", "DESC")
                for header, content, vector in db.execute(
                    sql.format(order), (*_path(collection), index)
                )
            ]

    def set_fingerprint(
        self, collection: Collection, index: str, recipe: IndexRecipe | None
    ) -> None:
        """Give an index that has no fingerprint this recipe, or with `None` remove it."""
        with self._transaction(write=True) as db:
            key = _lock(db, collection)
            # Another process may have been first.
            if key is None or not (stored := _recipes(db, key).get(index)) or stored.fingerprint:
                return
            where = "WHERE collection = ? AND name = ?"
            if recipe is None:
                db.execute(f"DELETE FROM pharia_indexes {where}", (key, index))
            else:
                text = json.dumps(dataclasses.asdict(recipe))
                db.execute(f"UPDATE pharia_indexes SET recipe = ? {where}", (text, key, index))

    def remove(self, collection: Collection, names: Sequence[str]) -> None:
        with self._transaction(write=True) as db:
            _delete(db, _lock(db, collection), names)

    def remove_index(self, collection: Collection, index: str) -> None:
        with self._transaction(write=True) as db:
            sql = "DELETE FROM pharia_indexes WHERE collection = ? AND name = ?"
            db.execute(sql, (_lock(db, collection), index))

    def remove_collection(self, collection: Collection) -> None:
        with self._transaction(write=True) as db:
            db.execute("DELETE FROM pharia_collections WHERE id = ?", (_lock(db, collection),))

    def build_graphs(self, collection: Collection, hnsw_from: dict[str, int]) -> None:
        """Build the HNSW graphs that are due, in a database that has them. It may take minutes."""

    def interrupt(self) -> None:
        """Make a `build_graphs` that is under way fail soon."""

    def _exclude_writers(self, db: Transaction) -> None:
        """For a database in which several may write at once."""

    def _put(self, db: Transaction, collection: Collection, entries: Sequence[Entry]) -> int:
        sql = """INSERT INTO pharia_collections (namespace, name, revision) VALUES (?, ?, ?)
            ON CONFLICT (namespace, name) DO UPDATE SET revision = excluded.revision
            RETURNING id"""
        (key,) = first(db.execute(sql, (*_path(collection), uuid.uuid4().hex)))
        _delete(db, key, [entry.name for entry in entries])
        db.executemany(
            """INSERT INTO pharia_documents (collection, name, digest, metadata, contents)
            VALUES (?, ?, ?, ?, ?)""",
            [(key, e.name, e.digest, e.metadata, e.contents) for e in entries],
        )
        # Nobody else can write to the collection now, so its newest rows are these.
        sql = "SELECT name, id FROM pharia_documents WHERE collection = ? ORDER BY id DESC LIMIT ?"
        ids = dict(list(db.execute(sql, (key, len(entries)))))
        terms: list[tuple[object, ...]] = []
        indexes: dict[str, dict[int, Embedded]] = {}
        for entry in entries:
            document = ids[entry.name]
            terms += [(key, term, document, value) for term, value in entry.terms]
            for index, embedded in entry.indexes.items():
                indexes.setdefault(index, {})[document] = embedded
        db.executemany("INSERT INTO pharia_facts VALUES (?, ?, ?, ?)", terms)
        for index, documents in indexes.items():
            self._insert_chunks(db, collection, key, index, documents)
        return int(key)

    def _insert_chunks(
        self,
        db: Transaction,
        collection: Collection,
        key: int,
        index: str,
        documents: Mapping[int, Embedded],
    ) -> None:
        """Put documents into an index. The first ones fix its recipe and its dimensions."""
        recipe = next(iter(documents.values())).recipe
        width = next((e.vectors.shape[1] for e in documents.values() if e.passages), None)
        sql = """INSERT INTO pharia_indexes (collection, name, recipe, dimensions)
            VALUES (?, ?, ?, ?) ON CONFLICT (collection, name)
            DO UPDATE SET dimensions = coalesce(pharia_indexes.dimensions, excluded.dimensions)
            RETURNING id, recipe, dimensions"""
        row = (key, index, json.dumps(dataclasses.asdict(recipe)), width)
        index_id, stored, dimensions = first(db.execute(sql, row))
        _recipe(stored).require(recipe, collection, index)
        if width is not None:
            require_dimensions(collection, index, dimensions, width)
        members = [(document, index_id) for document in documents]
        db.executemany("INSERT INTO pharia_members VALUES (?, ?)", members)
        chunks = [
            (document, passage, vector)
            for document, embedded in documents.items()
            for passage, vector in zip(embedded.passages, embedded.vectors, strict=True)
        ]
        stored_as = self.dialect.vector
        db.executemany(
            """INSERT INTO pharia_chunks
                (index_id, document, item, position, embedding, content, header)
            VALUES (?, ?, ?, ?, ?, ?, ?)""",
            (
                (index_id, d, p.item, p.position, stored_as(v), p.text.encode(), p.header.encode())
                for d, p, v in chunks
            ),
        )
        sql = "SELECT id FROM pharia_chunks WHERE index_id = ? ORDER BY id DESC LIMIT ?"
        ids = sorted(key for (key,) in db.execute(sql, (index_id, len(chunks))))
        keyed = [(key, index_id, p) for key, (_, p, _) in zip(ids, chunks, strict=True)]
        describe_chunks(db, self.dialect, keyed)


def _path(collection: Collection) -> tuple[str, str]:
    return collection.namespace, collection.name


def _lock(db: Transaction, collection: Collection) -> int | None:
    """Every write starts by changing the revision, so a collection's writers take turns."""
    sql = "UPDATE pharia_collections SET revision = ? WHERE namespace = ? AND name = ? RETURNING id"
    row = first(db.execute(sql, (uuid.uuid4().hex, *_path(collection))))
    return None if row is None else int(row[0])


def _delete(db: Transaction, key: int | None, names: Sequence[str]) -> None:
    sql = "DELETE FROM pharia_documents WHERE collection = ? AND name = ?"
    db.executemany(sql, [(key, name) for name in names])


def _set_files(db: Transaction, key: int, files: Mapping[str, bytes]) -> None:
    sql = """INSERT INTO pharia_sources
        SELECT id, ? FROM pharia_documents WHERE collection = ? AND name = ?
        ON CONFLICT (document) DO UPDATE SET file = excluded.file"""
    db.executemany(sql, [(file, key, name) for name, file in files.items()])


def _recipes(db: Transaction, key: int) -> dict[str, IndexRecipe]:
    sql = "SELECT name, recipe FROM pharia_indexes WHERE collection = ? ORDER BY name"
    return {name: _recipe(recipe) for name, recipe in db.execute(sql, (key,))}


def _recipe(stored: str) -> IndexRecipe:
    return IndexRecipe(**json.loads(stored))


def _document(collection: Collection, name: str, contents: str, metadata: str) -> Document:
    items = [Image() if text is None else Text(text) for text in json.loads(contents)]
    path = DocumentPath(collection.namespace, collection.name, name)
    return Document(path, items, json.loads(metadata))


def read_contents(db: Transaction, dialect: SqlDialect, *, headers: bool = True) -> Contents:
    """All that `db` holds, as it was put. Format 1 has no `headers` and no sources."""
    sql = "SELECT id, namespace, name FROM pharia_collections ORDER BY id"
    for key, namespace, name in list(db.execute(sql)):
        collection, after = Collection(namespace, name), 0
        # A collection may be empty.
        yield collection, [], {}
        sql = """SELECT id, name, digest, contents, metadata FROM pharia_documents
            WHERE collection = ? AND id > ? ORDER BY id LIMIT ?"""
        while rows := list(db.execute(sql, (key, after, _DOCUMENTS_AT_ONCE))):
            after = rows[-1][0]
            ids = ",".join(f"{row[0]:d}" for row in rows)
            files = _files(db, ids) if headers else {}
            yield collection, list(_entries(db, dialect, rows, ids, headers)), files


def _entries(
    db: Transaction, dialect: SqlDialect, rows: list[Any], ids: str, headers: bool
) -> Iterator[Entry]:
    passages, vectors = defaultdict(list), defaultdict(list)
    outlines = {key: Outline(name, json.loads(contents)) for key, name, _, contents, _ in rows}
    column = "header" if headers else "NULL"
    sql = f"""SELECT document, index_id, item, position, content, embedding, {column}
        FROM pharia_chunks WHERE document IN ({ids}) ORDER BY id"""
    for document, index, item, position, content, vector, header in db.execute(sql):
        passage = passage_of(item, position, content, header)
        passages[document, index].append(outlines[document].placed(passage))
        vectors[document, index].append(dialect.read_vector(vector))
    indexes: dict[int, dict[str, Embedded]] = defaultdict(dict)
    sql = f"""SELECT document, id, name, recipe FROM pharia_members
        JOIN pharia_indexes ON id = index_id WHERE document IN ({ids})"""
    for document, index, name, recipe in db.execute(sql):
        indexes[document][name] = Embedded(
            _recipe(recipe),
            passages[document, index],
            np.array(vectors[document, index], np.float32),
        )
    for key, name, digest, contents, metadata in rows:
        yield Entry(name, digest, contents, metadata, terms_of(json.loads(metadata)), indexes[key])


def _files(db: Transaction, ids: str) -> dict[str, bytes]:
    sql = f"""SELECT name, file FROM pharia_sources JOIN pharia_documents ON id = document
        WHERE document IN ({ids})"""
    return {name: bytes(file) for name, file in db.execute(sql)}
