"""Backups, files that are swapped, and the upgrade of a released index."""

import dataclasses
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psycopg
import pytest

from pharia_host.config.settings import Settings
from pharia_host.documents import schema
from pharia_host.documents.entries import Collection
from pharia_host.documents.service import open_database
from pharia_host.documents.sqlite import back_up, restore
from pharia_host.errors import Conflict, InvalidRequest, Unavailable
from pharia_skill.csi import EqualTo
from tests.documents.entries import NOTES, by_words, entry, found, nearest, where

RELEASED = Path(__file__).parents[1] / "released/stored"


def connect(settings):
    if settings.index_url:
        return closing(psycopg.connect(settings.index_url, autocommit=True))
    return closing(sqlite3.connect(settings.data_dir / "documents.sqlite", isolation_level=None))


def write_released(settings, format=1):
    with connect(settings) as db:
        if settings.index_url:
            db.execute((RELEASED / "index-1.postgres.sql").read_text("utf-8"))
        else:
            db.executescript((RELEASED / "index-1.sqlite.sql").read_text("utf-8"))
            if format == 2:
                db.executescript((RELEASED / "index-1-to-2.sqlite.sql").read_text("utf-8"))


def test_a_restore_brings_back_all_and_only_what_was_backed_up(store, other, tmp_path):
    def everything(store):
        hits = nearest(store, where("n", EqualTo(1)), words="rent")
        return store.summaries(), store.files(NOTES), store.get(NOTES, "bare"), hits

    bare = dataclasses.replace(entry("bare"), indexes={})
    store.put(NOTES, [entry("a", "Rent\t9", {"n": 1}, header="Item\tOut\n"), bare])
    store.put(NOTES, [entry(str(n), vectors=[[0, 1]] * (n % 3)) for n in range(120)])
    store.put(Collection("team", "empty"), [])
    store.set_files(NOTES, {"a": b"/docs/\xff"})
    before = everything(store)
    for _ in range(2):
        back_up(other, tmp_path / "backup")
    store.put(NOTES, [entry("a", "Rent rose", {"n": 1})])
    store.put(Collection("team", "later"), [entry("b")])
    assert everything(store) != before
    restore(other, tmp_path / "backup")
    assert everything(store) == before
    with closing(open_database(Settings(data_dir=tmp_path / "elsewhere"))) as elsewhere:
        restore(elsewhere, tmp_path / "backup")
        assert everything(elsewhere) == before


def test_a_bad_backup_changes_nothing_and_no_other_file_is_overwritten(store, tmp_path):
    store.put(NOTES, [entry("a")])
    back_up(store, file := tmp_path / "backup")
    whole = file.read_bytes()
    for data in (whole[: len(whole) // 2], b"", b"My notes"):
        file.write_bytes(data)
        with pytest.raises(InvalidRequest, match=r"damaged|not a whole backup"):
            restore(store, file)
    assert found(store) == ["a"]
    for taken in (file, *tmp_path.glob("documents.sqlite")):
        with pytest.raises(Conflict, match="not an earlier backup"):
            back_up(store, taken)
    with pytest.raises(InvalidRequest, match="cannot be written: No such file"):
        back_up(store, tmp_path / "missing/backup")


@pytest.mark.parametrize("swap", [shutil.move, shutil.copy])
def test_a_file_that_is_copied_or_swapped_beside_a_host_is_whole(tmp_path, swap):
    live = tmp_path / "documents.sqlite"
    with closing(open_database(Settings(data_dir=tmp_path))) as store:
        store.put(NOTES, [entry("old", "old")])
        (tmp_path / "copy").mkdir()
        # In another process, since closing a file gives up this process's locks on it.
        subprocess.run(["cp", live, tmp_path / "copy"], check=True)
        with closing(open_database(Settings(data_dir=tmp_path / "copy"))) as copy:
            assert found(copy) == ["old"]
            copy.put(NOTES, [entry(str(n), "saved " * 99, vectors=[[0, 1]]) for n in range(200)])
            back_up(copy, tmp_path / "backup")
        store.put(NOTES, [entry("new", "saved")])
        assert by_words(store, "saved") == ["new"]
        swap(tmp_path / "backup", live)
        assert by_words(store, "saved") == found(store)[1:] == [str(n) for n in range(200)]
        store.put(NOTES, [entry("later", "later")])
        assert by_words(store, "later") == ["later"]


def kill_after_a_write(file):
    killed = """if True:
        import os, pathlib, sys
        from pharia_host.databases import sqlite
        file = sqlite.SqliteFile(pathlib.Path(sys.argv[1]), "", "pharia_format", id, id)
        with file.transaction(write=True) as db:
            db.execute("UPDATE pharia_documents SET name = 'logged', digest = random()")
        os._exit(0)"""
    subprocess.run([sys.executable, "-c", killed, file], check=True)
    assert Path(f"{file}-wal").stat().st_size


def test_the_log_of_a_killed_writer_stays_with_its_own_file(tmp_path):
    data = tmp_path / "data"
    with closing(open_database(Settings(data_dir=data))) as store:
        store.put(NOTES, [entry("a")])
        back_up(store, tmp_path / "backup")
    kill_after_a_write(data / "documents.sqlite")
    copied = shutil.copytree(data, tmp_path / "copied")
    (tmp_path / "backup").replace(data / "documents.sqlite")
    for folder, name in ((copied, "logged"), (data, "a")):
        with closing(open_database(Settings(data_dir=folder))) as store:
            assert found(store) == [name]


def test_an_upgrade_is_whole_or_absent_and_keeps_the_vectors(settings, store, monkeypatch):
    def stored():
        with connect(settings) as db:
            tables = ("version FROM pharia_format", "id, embedding FROM pharia_chunks ORDER BY id")
            return [db.execute(f"SELECT {table}").fetchall() for table in tables]

    write_released(settings)
    _, vectors = stored()
    with monkeypatch.context() as patch:
        patch.setattr(schema, "index_terms", lambda text: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            store.summaries()
    assert stored() == [[(1,)], vectors]
    assert by_words(store, "telescope") == ["sky/moons"]
    assert stored() == [[(schema.FORMAT,)], vectors]
    as_released = """INSERT INTO pharia_chunks
        (index_id, document, item, position, embedding, content)
        SELECT index_id, document, item, position, embedding, content FROM pharia_chunks"""
    with connect(settings) as db, pytest.raises(Exception, match=r"format_2|newer release"):
        db.execute(as_released)


def test_the_file_of_a_released_index_is_a_backup_too(store, tmp_path):
    (folder := tmp_path / "released").mkdir()
    write_released(Settings(data_dir=folder))
    before = (folder / "documents.sqlite").read_bytes()
    restore(store, folder / "documents.sqlite")
    assert by_words(store, "telescope") == ["sky/moons"]
    assert (folder / "documents.sqlite").read_bytes() == before


def test_a_backup_with_any_bit_flipped_is_refused(store, tmp_path):
    store.put(NOTES, [entry("a")])
    back_up(store, file := tmp_path / "backup")
    store.put(NOTES, [entry("b")])
    whole = file.read_bytes()
    anywhere = random.Random(0).sample(range(len(whole)), 40)
    for at in [*range(100), *anywhere, *range(len(whole) - 100, len(whole))]:
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        with pytest.raises(InvalidRequest, match="is damaged"):
            restore(store, file)
    assert found(store) == ["a", "b"]


def test_an_index_of_format_2_and_its_backup_open_whole(settings, store, tmp_path):
    def check(store):
        assert by_words(store, "telescope") == ["sky/moons"]
        assert found(store, query=np.ones(384, "f4"), limit=9).count("bread") == 1
        assert store.files(NOTES) == {"bread": b"/docs/bread.txt"}

    if not settings.index_url:
        write_released(settings, 2)
        check(store)
        store.remove_collection(NOTES)
    (folder := tmp_path / "released").mkdir()
    write_released(Settings(data_dir=folder), 2)
    restore(store, folder / "documents.sqlite")
    check(store)


def copy_over(source, target):
    # In another process, since closing a file gives up this process's locks on it.
    subprocess.run(["cp", source, target], check=True)


def test_a_copy_that_has_gone_its_own_way_is_not_searched_by_the_old_vectors(tmp_path):
    live, forked = (Settings(data_dir=tmp_path / name) for name in ("live", "forked"))
    with closing(open_database(live)) as store:
        store.put(NOTES, [entry("first", vectors=[[0.6, 0.8]])])
        forked.data_dir.mkdir()
        copy_over(live.data_dir / "documents.sqlite", forked.data_dir)
        store.put(NOTES, [entry("east", "sunrise")])
        assert (found(store), by_words(store, "sunrise")) == (["east", "first"], ["east"])
        with closing(open_database(forked)) as fork:
            fork.put(NOTES, [entry("north", "pole", vectors=[[0, 1]])])
        copy_over(forked.data_dir / "documents.sqlite", live.data_dir)
        assert (found(store), by_words(store, "sunrise")) == (["first", "north"], [])


@pytest.fixture
def two_files(tmp_path):
    """An open index that holds `old`, its file, and the file of one that holds `new`."""
    with closing(open_database(Settings(data_dir=tmp_path / "new"))) as store:
        store.put(NOTES, [entry("new")])
    with closing(open_database(Settings(data_dir=tmp_path))) as store:
        store.put(NOTES, [entry("old")])
        yield store, tmp_path / "documents.sqlite", tmp_path / "new/documents.sqlite"


def test_a_search_waits_for_a_copy_that_is_under_way(two_files):
    store, live, new = two_files
    data = new.read_bytes()
    with ThreadPoolExecutor() as threads, live.open("wb", buffering=0) as copy:
        search = threads.submit(found, store)
        for piece in (data[:40_000], data[40_000:]):
            time.sleep(0.1)
            copy.write(piece)
        assert search.result() == ["new"]


@pytest.mark.parametrize("write", [False, True])
def test_a_transaction_under_which_the_file_is_overwritten_fails(two_files, write):
    store, live, new = two_files
    with pytest.raises(Unavailable, match="replaced"), store._transaction(write=write) as db:
        db.execute("SELECT * FROM pharia_documents").fetchall()
        copy_over(new, live)
    assert found(store) == ["new"]


def test_a_killed_writers_log_is_not_applied_to_a_file_that_was_copied_over_its_own(two_files):
    store, live, new = two_files
    store.close()
    kill_after_a_write(live)
    live.touch()
    assert found(store) == ["logged"]
    store.close()
    kill_after_a_write(live)
    copy_over(new, live)
    assert found(store) == ["new"]
