"""A live write-ahead log must never be taken for that of a replaced file."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from pharia_host.databases import sqlite
from pharia_host.databases.sqlite import SqliteFile
from tests.support.hosts import eventually


def open_file(path):
    return closing(SqliteFile(path, "", "t", lambda db: db.execute("CREATE TABLE t (n)"), id))


def insert(db, count):
    for number in range(count):
        with db:
            db.execute("INSERT INTO t VALUES (?)", (number,))
            sqlite.new_stamp(db)


@pytest.fixture
def other(tmp_path):
    """Another process's connection to the file `db`."""
    with open_file(tmp_path / "db") as file, file.transaction():
        pass
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        yield db


def test_a_log_that_is_emptied_while_it_is_examined_stays_in_use(other, tmp_path, monkeypatch):
    class Interrupted:
        size, frames = sqlite._FRAME_START.size, 0

        def unpack(self, data, unpack=sqlite._FRAME_START.unpack):
            self.frames += 1
            if self.frames == 6:
                other.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                insert(other, 1)
            return unpack(data)

    insert(other, 20)
    other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
    monkeypatch.setattr(sqlite, "_FRAME_START", Interrupted())
    with open_file(tmp_path / "db") as file, file.transaction() as db:
        assert not list(tmp_path.glob("*.replaced"))
        assert db.execute("SELECT count(*) FROM t").fetchone() == (21,)


def test_a_read_outlasts_a_checkpoint_and_a_write_that_changes_no_row(other, tmp_path):
    insert(other, 1)
    with open_file(tmp_path / "db") as file, file.transaction() as db:
        other.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        other.execute("BEGIN")
        sqlite.new_stamp(other)
        other.commit()
        assert db.execute("SELECT count(*) FROM t").fetchone() == (1,)


def test_processes_that_keep_opening_and_closing_the_file_lose_no_write(other, tmp_path):
    script = """if True:
        import pathlib, sys
        from pharia_host.databases import sqlite
        sqlite._IDLE_SECONDS = 0.005
        file = sqlite.SqliteFile(pathlib.Path(sys.argv[1]), "", "t", id, id)
        for number in range(50):
            with file.transaction(write=True) as db:
                db.execute("INSERT INTO t VALUES (?)", (number,))
            with file.transaction() as db:
                db.execute("SELECT max(n) FROM t").fetchall()"""
    writers = [subprocess.Popen([sys.executable, "-c", script, tmp_path / "db"]) for _ in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert other.execute("SELECT count(*) FROM t").fetchone() == (200,)


def test_the_log_is_emptied_after_a_write_though_another_process_has_the_file_open(other, tmp_path):
    other.execute("SELECT * FROM t").fetchall()
    with open_file(tmp_path / "db") as file:
        with file.transaction(write=True) as db:
            db.execute("INSERT INTO t VALUES (7)")
        eventually(lambda: not (tmp_path / "db-wal").stat().st_size, 20)
        subprocess.run(["cp", tmp_path / "db", tmp_path / "copy"], check=True)
    with closing(sqlite3.connect(tmp_path / "copy")) as copy:
        assert copy.execute("SELECT n FROM t").fetchall() == [(7,)]
