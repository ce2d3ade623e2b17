"""A PostgreSQL server of the tests' own, with pgvector, on a free loopback port."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg

from .hosts import eventually

PASSWORD = "tests-only-password"


class Postgres:
    def __init__(self, folder):
        initdb = shutil.which("initdb")
        assert initdb, "These tests need PostgreSQL's initdb, with pgvector, on PATH."
        self._programs, self._folder, self._as_user = Path(initdb).resolve().parent, folder, {}
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        flags = ["-U", "pharia", "--pwfile", "password", "-A", "scram-sha-256", "--no-sync"]
        made = self._spawn("initdb", *flags, "-E", "UTF8", "--no-locale")
        assert made.wait() == 0, self._log()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def start(self):
        listen = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._process = self._spawn("postgres", *listen, "-c", "fsync=off")

        def answers():
            assert self._process.poll() is None, self._log()
            try:
                psycopg.connect(self.url("postgres")).close()
            except psycopg.OperationalError:
                return False
            return True

        eventually(answers)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(60)

    def url(self, database):
        return f"postgresql://pharia:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database, for `index-url`."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _spawn(self, program, *flags):
        with (self._folder / "log").open("a") as log:
            command = [self._programs / program, "-D", "data", *flags]
            return subprocess.Popen(
                command, cwd=self._folder, stdout=log, stderr=log, **self._as_user
            )

    def _log(self):
        return (self._folder / "log").read_text()


@contextmanager
def running_postgres():
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="pharia-postgres-") as folder:
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
