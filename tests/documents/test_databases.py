"""One suite for SQLite and PostgreSQL, on vectors that the tests choose."""

import dataclasses
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import psycopg
import pytest

from pharia_host.config.settings import Settings
from pharia_host.documents.entries import Collection, IndexRecipe, Mismatch, Query, entry_of
from pharia_host.documents.filters import clauses_of
from pharia_host.documents.service import open_database
from pharia_host.errors import Conflict, Unavailable
from pharia_skill.csi import (
    After,
    AtOrAfter,
    AtOrBefore,
    Before,
    Document,
    DocumentPath,
    EqualTo,
    GreaterThan,
    GreaterThanOrEqualTo,
    Image,
    IsNull,
    LessThan,
    LessThanOrEqualTo,
    MetadataFilter,
    Text,
    With,
    WithOneOf,
    Without,
)
from tests.documents.entries import EAST, NOTES, entry, found, nearest, where
from tests.support.postgres import PASSWORD, running_postgres

NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)


METADATA = {
    "a": {
        "n": 1,
        "tag": "red",
        "at": "2024-05-01T12:00:00Z",
        "flag": True,
        "by": {"name": "Ada"},
        "parts": [{"size": 1}, {"size": 9}],
        "tags": ["x", "y"],
        "big": 2**62 + 1,
    },
    "b": {
        "n": 2.5,
        "tag": "Red",
        "at": "2024-05-01T14:00:00.000001+02:00",
        "flag": 1,
        "by": {"name": None},
        "parts": [{"size": 9}],
        "grid": [[1, 2], [3, 4]],
        "big": 2**62,
    },
    "c": {
        "n": 3.0,
        "tag": "it's\0%?",
        "at": "2024-05-01",
        "flag": False,
        "tags": [],
        "big": 10**400,
    },
    "d": {"n": "3", "tag": None, "at": "2024-13-45", "by.name": "Dot"},
    "e": None,
    "f": "just text",
}
IS_RED, IS_THREE = MetadataFilter("tag", EqualTo("red")), MetadataFilter("n", EqualTo(3))
IS_POSITIVE = MetadataFilter("n", GreaterThan(0))
FILTERS = [
    ([], "abcdef"),
    ([where("n", GreaterThan(2.5))], "c"),
    ([where("n", GreaterThanOrEqualTo(2.5))], "bc"),
    ([where("n", LessThan(2.5))], "a"),
    ([where("n", LessThanOrEqualTo(2.5))], "ab"),
    ([where("n", LessThan(float("inf")))], "abc"),
    ([where("flag", GreaterThan(0))], "b"),
    ([where("big", GreaterThan(1e300))], "c"),
    ([where("at", After(NOON))], "b"),
    ([where("at", AtOrAfter(NOON))], "ab"),
    ([where("at", Before(NOON))], "c"),
    ([where("at", AtOrBefore(NOON.astimezone(timezone(timedelta(hours=-7)))))], "ac"),
    ([where("n", After(datetime(1, 1, 1, tzinfo=UTC)))], ""),
    ([where("tag", EqualTo("red"))], "a"),
    ([where("tag", EqualTo("it's\0%?"))], "c"),
    ([where("n", EqualTo(3))], "c"),
    ([where("n", EqualTo("3"))], "d"),
    ([where("flag", EqualTo(True))], "a"),
    ([where("flag", EqualTo(1))], "b"),
    ([where("flag", EqualTo(False))], "c"),
    ([where("big", EqualTo(2**62 + 1))], "a"),
    ([where("tag", IsNull())], "def"),
    ([where("tags", IsNull())], "bdef"),
    ([where("by.name", IsNull())], "bcef"),
    ([where("by.name", EqualTo("Ada"))], "a"),
    ([where("by.name", EqualTo("Dot"))], "d"),
    ([where("parts[].size", EqualTo(9))], "ab"),
    ([where("parts[1].size", EqualTo(9))], "a"),
    ([where("parts[0].size", GreaterThan(5))], "b"),
    ([where("tags[]", EqualTo("y"))], "a"),
    ([where("tags", EqualTo("y"))], ""),
    ([where("grid[][1]", EqualTo(4))], "b"),
    ([where("grid[0][]", EqualTo(4))], ""),
    ([With([IS_POSITIVE, IS_RED])], "a"),
    ([WithOneOf([IS_RED, IS_THREE])], "ac"),
    ([WithOneOf([IS_THREE, MetadataFilter("n", IsNull())])], "cef"),
    ([Without([IS_RED, IS_THREE])], "bdef"),
    ([Without([MetadataFilter("tag", IsNull())])], "abc"),
    ([Without([MetadataFilter("parts[].size", EqualTo(1))])], "bcdef"),
    ([With([IS_POSITIVE]), Without([IS_RED]), WithOneOf([IS_RED, IS_THREE])], "c"),
    ([With([]), Without([])], "abcdef"),
    ([WithOneOf([])], ""),
    ([where("n", LessThan(n)) for n in range(3, 1027)], "ab"),
    ([WithOneOf([MetadataFilter("n", EqualTo(n)) for n in range(2, 1026)])], "c"),
    ([Without([MetadataFilter("n", EqualTo(n)) for n in range(2, 1026)])], "abdef"),
]


def test_every_filter_keeps_exactly_the_documents_that_it_describes(store):
    store.put(NOTES, [entry(name, metadata=metadata) for name, metadata in METADATA.items()])
    for filters, expected in FILTERS:
        assert "".join(found(store, *filters)) == expected, filters
        for vector in (None, EAST) if len(filters) < 9 else (None,):
            hits = store.search(NOTES, "default", Query(vector, "text", clauses_of(filters), 9))
            assert "".join(hit.document_path.name for hit in hits) == expected, filters


def test_searches_equal_a_plain_model_while_another_process_writes(store, other):
    rng, vectors, model = random.Random(7), np.random.default_rng(7), {}

    def unit(count):
        rows = vectors.normal(size=(count, 8)).astype("f4")
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    for _ in range(60):
        names = [f"d{n}" for n in rng.sample(range(60), rng.randint(1, 8))]
        if rng.random() < 0.25:
            other.remove(NOTES, names)
            model = {name: value for name, value in model.items() if name not in names}
        else:
            model |= {name: (rng.randrange(20), unit(rng.randrange(4))) for name in names}
            other.put(NOTES, [entry(n, "t", {"n": model[n][0]}, model[n][1]) for n in names])
        (query,), bound, limit = unit(1), rng.randrange(20), rng.randint(1, 12)
        scored = [
            (float(row @ query), name)
            for name, (n, rows) in model.items()
            for row in rows
            if n <= bound
        ]
        expected = sorted(scored, reverse=True)[:limit]
        keep = Without([MetadataFilter("n", GreaterThan(bound))])
        hits = nearest(store, keep, query=query, limit=limit)
        assert [hit.document_path.name for hit in hits] == [name for _, name in expected]
        assert [hit.score for hit in hits] == pytest.approx([s for s, _ in expected], abs=1e-5)


def test_any_text_and_metadata_come_back_as_they_went_in(store):
    name = "a/ü ?%s'.md"
    metadata = {"z": [1.0, 2**70, None], "a\0": "\0🧀"}
    document = Document(DocumentPath("team", "notes", name), [Image(), Text("\0\r\n🧀")], metadata)
    store.put(NOTES, [entry_of(document), entry("nul", "\0\r\n🧀")])
    assert repr(store.get(NOTES, name)) == repr(document)
    assert [hit.content for hit in nearest(store)] == ["\0\r\n🧀"]


def test_collections_are_apart_and_listed_in_order(store):
    elsewhere = Collection("other", "notes")
    store.put(NOTES, [entry(name, metadata={"n": 1}) for name in ("b", "ä", "Z", "a")])
    store.put(elsewhere, [entry("a", "other", {"n": 1})])
    assert [listed.name for listed in store.listing(NOTES, "", 3)] == ["Z", "a", "b"]
    assert [listed.name for listed in store.listing(NOTES, "b", 3)] == ["ä"]
    assert [(s.namespace, s.documents) for s in store.summaries()] == [("other", 1), ("team", 4)]
    store.remove_collection(NOTES)
    assert (store.state(NOTES), store.get(NOTES, "a"), found(store)) == (None, None, [])
    assert found(store, where("n", EqualTo(1)), collection=elsewhere) == ["a"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"recipe": IndexRecipe("b/model", None, 0)}, "model a/model.*model b/model"),
        ({"vectors": [[1, 0, 0]]}, "2 dimensions.*one of 3"),
    ],
)
def test_vectors_of_another_model_are_refused_and_nothing_is_lost(store, change, cause):
    store.put(NOTES, [entry("a", "old")])
    with pytest.raises(Mismatch, match=cause):
        store.put(NOTES, [entry("a", "new", **change)])
    assert [hit.content for hit in nearest(store)] == ["old"]


def test_a_document_replaced_while_an_index_was_built_keeps_no_stale_vectors(store):
    store.put(NOTES, [dataclasses.replace(entry(name, "old"), indexes={}) for name in "ab"])
    pending = store.pending(NOTES, "default", 0, 10)
    store.put(NOTES, [entry("a", "new")])
    for _ in range(2):
        store.fill(NOTES, "default", dict.fromkeys(pending, entry("x", "old").indexes["default"]))
    assert [(h.document_path.name, h.content) for h in nearest(store)] == [
        ("a", "new"),
        ("b", "old"),
    ]
    assert store.pending(NOTES, "default", 0, 10) == {}


def test_many_may_create_the_store_and_write_one_document_at_once(settings):
    def write(number):
        with closing(open_database(settings)) as store:
            for _ in range(5):
                store.put(NOTES, [entry("shared", str(number)), entry(str(number))])
                assert found(store).count("shared") == 1

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(write, range(6)))
    with closing(open_database(settings)) as store:
        assert sorted(found(store)) == [*"012345", "shared"]


def test_a_replacement_is_whole_or_absent_when_its_writer_is_killed(settings, store):
    writer = [sys.executable, Path(__file__).with_name("endless_writer.py")]

    def version():
        hits = nearest(store)
        assert len(hits) == 500
        (text,) = {hit.content for hit in hits}
        return int(text)

    for delay in (0.0, 0.05, 0.2):
        command = [*writer, settings.data_dir, settings.index_url or ""]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                end = time.monotonic() + delay
                while version() and time.monotonic() < end:
                    pass
            finally:
                process.kill()
        # A commit that was sent just before the kill may still be on its way. This waits for it.
        store.remove(NOTES, [])
        last = version()
        document = store.get(NOTES, "a")
        assert (document.text, document.metadata) == (str(last), {"version": last})
        assert len(found(store, where("version", EqualTo(last)))) == 500


def test_another_format_is_refused_with_the_way_out(settings, store, other):
    store.put(NOTES, [entry("a")])
    if settings.index_url:
        db = psycopg.connect(settings.index_url)
    else:
        db = sqlite3.connect(settings.data_dir / "documents.sqlite")
    with closing(db):
        db.execute("UPDATE pharia_format SET version = 5")
        db.commit()
    with pytest.raises(Conflict, match=r"has format 5.*only formats 1 to 4\. Use the release"):
        other.summaries()


def test_a_deleted_sqlite_file_is_not_served_from_memory(tmp_path):
    settings = Settings(data_dir=tmp_path / "data")
    with closing(open_database(settings)) as store, closing(open_database(settings)) as other:
        store.put(NOTES, [entry("old")])
        assert found(store) == ["old"]
        shutil.rmtree(settings.data_dir)
        other.put(NOTES, [entry("new", vectors=[[0, 1]])])
        assert [(hit.document_path.name, hit.score) for hit in nearest(store)] == [("new", 0)]


def test_a_file_that_is_no_database_is_named_and_left_alone(tmp_path):
    file = tmp_path / "documents.sqlite"
    file.write_text("my notes " * 100)
    with pytest.raises(Unavailable, match=r"documents\.sqlite cannot be used.*not a database"):
        open_database(Settings(data_dir=tmp_path)).summaries()
    assert file.read_text() == "my notes " * 100


@pytest.mark.parametrize("url", ["postgresql://me:hush%zz@127.0.0.1/db", "mysql://me:hush@db"])
def test_a_malformed_index_url_is_refused_without_its_password(url):
    with pytest.raises(Unavailable, match="index-url is not valid") as refusal:
        open_database(Settings(index_url=url))
    assert "hush" not in str(refusal.value)


@pytest.mark.services
def test_postgres_failures_are_clear_and_a_restart_heals_them():
    with running_postgres() as server:
        url = server.new_database()
        with pytest.raises(Unavailable, match="password authentication failed") as refusal:
            open_database(Settings(index_url=url.replace(PASSWORD, "hush"))).summaries()
        assert "hush" not in str(refusal.value)
        with closing(open_database(Settings(index_url=url))) as store:
            store.put(NOTES, [entry("a")])
            server.stop()
            server.start()
            assert found(store) == ["a"]
            server.stop()
            with pytest.raises(Unavailable, match=r"PostgreSQL \(index-url\).*refused"):
                found(store)
            server.start()
            assert found(store) == ["a"]
