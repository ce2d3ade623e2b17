"""The job queue's tables and every change of a job's state, the same in SQLite and PostgreSQL.

A running job has a lease. An act is marked under that lease before it happens, and a job is queued
again only if it has no mark. Both are decided here, one write at a time, so no clock or pause can
make a job act twice.
"""

import hashlib
import json
import random
import secrets
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from ..admission import Shares
from ..caller import Party
from ..calls.held import InputWithFiles
from ..config.settings import Settings
from ..databases import Transaction, first
from ..databases.schema import POSTGRES_NOW, SQLITE_NOW, Schema
from ..errors import Conflict, HostError, NotFound, Overloaded, TooLarge
from .job import Failure, Job, Key, Status

# Inputs and code are apart, since SQLite writes a whole row again for any change to it.
SCHEMA = Schema(
    "jobs",
    "The job queue",
    1,
    """
CREATE TABLE pharia_jobs (
    owner TEXT NOT NULL,
    namespace TEXT NOT NULL,
    skill TEXT NOT NULL,
    digest TEXT NOT NULL,
    origin TEXT NOT NULL,
    key TEXT,
    fingerprint TEXT,
    id TEXT PRIMARY KEY,
    status TEXT NOT NULL,
    acted BOOLEAN NOT NULL,
    approved BOOLEAN NOT NULL,
    attempts INTEGER NOT NULL,
    crashes INTEGER NOT NULL,
    lease TEXT,
    created DOUBLE PRECISION NOT NULL,
    due DOUBLE PRECISION NOT NULL,
    finished DOUBLE PRECISION,
    size BIGINT NOT NULL,
    error TEXT,
    output BYTEA,
    UNIQUE (owner, key)
);
CREATE INDEX pharia_jobs_by_owner ON pharia_jobs (owner, id);
CREATE INDEX pharia_jobs_by_party ON pharia_jobs (status, owner, namespace, due);
CREATE INDEX pharia_jobs_by_due ON pharia_jobs (status, due);
CREATE TABLE pharia_jobs_inputs (
    job TEXT NOT NULL, reference TEXT NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (job, reference)
);
CREATE TABLE pharia_jobs_code (digest TEXT PRIMARY KEY, data BYTEA NOT NULL);
CREATE TABLE pharia_jobs_versions (digest TEXT PRIMARY KEY, used DOUBLE PRECISION NOT NULL);
CREATE TABLE pharia_jobs_usage (
    owner TEXT NOT NULL,
    namespace TEXT NOT NULL,
    unfinished BIGINT NOT NULL,
    inputs BIGINT NOT NULL,
    results BIGINT NOT NULL,
    served DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (owner, namespace)
)""",
)
OVERHEAD = 1024
"""The bytes that a job counts beside its input or result, so that tiny ones fill the queue too."""
MOST_CRASHES = 4
SUSPECT_CRASHES = 2
"""A process runs only one job with so many crashes at a time, so the innocent get no more."""

_NAMES = [field.name for field in fields(Job)]
_JOBS = f"SELECT {', '.join(_NAMES)} FROM pharia_jobs"
_UNFINISHED = "status IN ('queued', 'running')"
_EXPIRED = "status IN ('succeeded', 'failed', 'cancelled', 'interrupted') AND due <= ?"
_LAPSED = "status = 'running' AND due <= ?"
_READY = "status = 'queued' AND due <= ? AND crashes < ?"
_IDLE_VERSIONS = f"""FROM pharia_jobs_versions WHERE used <= ?
    AND digest NOT IN (SELECT digest FROM pharia_jobs WHERE {_UNFINISHED})"""
_CODE_SECONDS = 3600
_SWEPT_AT_ONCE = 200
_CANCELLED = Failure(409, "input", "The job was cancelled.")
_INTERRUPTED = Failure(
    424,
    "acted",
    "The job's host stopped after the job had begun to act, so it was not run again. "
    "Check what it has done before you repeat it.",
)
_CRASHED = Failure(
    500,
    "skill",
    f"The job's host died {MOST_CRASHES} times while it ran, so it is not tried again. "
    "It has not acted.",
)


class KeyReused(HostError):
    status = 422
    kind = "input"


class NoCode(HostError):
    """The queue does not have the code of a job's version yet."""


@dataclass(frozen=True)
class Survey:
    queued: int = 0
    running: int = 0
    stored_bytes: int = 0
    longest_wait_seconds: float = 0
    needs_sweep: bool = False


class JobQueue:
    """Every method blocks."""

    def __init__(self, settings: Settings, *, one_machine: bool = True) -> None:
        self.limits, self._one_machine = settings.limits, one_machine
        self.file = _file(settings)
        self._database = SCHEMA.open(settings, self.file)
        self._now = SQLITE_NOW if self.file else POSTGRES_NOW
        # SQLite makes a second writer sleep and try again, which is slow and takes no turns.
        self._writer = threading.Lock()

    @property
    def exists(self) -> bool:
        """Ask this before reading, so that a host without jobs makes no file."""
        try:
            return self.file is None or (self._one_machine and self.file.exists())
        except OSError:
            return True  # Opening it will say what is wrong with its folder.

    def close(self) -> None:
        self._database.close()

    def add(
        self, job: Job, input: bytes, code: bytes | None, *, start: bool, needs_code: bool = True
    ) -> Job:
        """Gives the stored job, or the earlier one with its key. With `start`, it is running.

        Without `code`, the queue must have that of the job's version if it `needs_code`."""
        parts = {"": bytes(input), **(input.files if isinstance(input, InputWithFiles) else {})}
        size = OVERHEAD + sum(map(len, parts.values()))
        with self._writing() as (db, now):
            if job.key is not None:
                for old in _select(db, "owner = ? AND key = ?", job.owner, job.key):
                    if old.finished is None or old.due > now:
                        return _repeated(old, job.fingerprint)
                    _delete(db, old)
            self._require_room(db, job.party, size)
            if needs_code:
                _keep_code(db, job.digest, code, now)
            job = replace(job, created=now, due=now, size=size)
            marks = ", ".join("?" * len(_NAMES))
            db.execute(f"INSERT INTO pharia_jobs VALUES ({marks}, NULL)", _row(job))
            rows = [(job.id, *part) for part in parts.items()]
            db.executemany("INSERT INTO pharia_jobs_inputs VALUES (?, ?, ?)", rows)
            _count(db, job, unfinished=1, inputs=size)
            return self._start(db, job, now) if start else job

    def earlier(self, owner: str, key: Key) -> Job | None:
        found = self._visible(owner, "key = ?", key.text)
        return _repeated(found[0], key.fingerprint) if found else None

    def get(self, owner: str, id: str) -> Job:
        if found := self._visible(owner, "id = ?", id):
            return found[0]
        raise self.unknown()

    def page(
        self,
        owner: str,
        namespaces: Collection[str] | None,
        status: Status | None,
        after: str | None,
        size: int,
    ) -> list[Job]:
        """The newest first. `None` stands for all."""
        given = {"status = ?": status, "id < ?": after}
        where = [sql for sql, value in given.items() if value]
        if namespaces is not None:
            where.append(f"namespace IN (NULL{', ?' * len(namespaces)})")
        values = *filter(None, given.values()), *(namespaces or ()), size
        sql = f"{' AND '.join(where) or 'TRUE'} ORDER BY id DESC LIMIT ?"
        return self._visible(owner, sql, *values)

    def output(self, job: Job) -> bytes:
        with self._database.transaction() as db:
            if row := first(db.execute("SELECT output FROM pharia_jobs WHERE id = ?", (job.id,))):
                return bytes(row[0])
        raise self.unknown()

    def input(self, job: Job) -> bytes:
        with self._database.transaction() as db:
            sql = "SELECT reference, data FROM pharia_jobs_inputs WHERE job = ?"
            files = dict(db.execute(sql, (job.id,)))
        if not files:
            raise self.unknown()
        text: bytes = files.pop("")
        return InputWithFiles.of(text, files) if files else text

    def code(self, digest: str) -> bytes:
        with self._database.transaction() as db:
            row = first(db.execute("SELECT data FROM pharia_jobs_code WHERE digest = ?", (digest,)))
        return bytes(row[0]) if row else b""

    def cancel(self, id: str) -> Job:
        """From now on it cannot act. One that has finished stays as it is."""
        with self._writing() as (db, now):
            if (job := first(_select(db, "id = ?", id))) is None:
                raise self.unknown()
            if job.finished is None and job.approved:
                raise Conflict("The job is running an approved tool, and so runs to its end.")
            found: Job = job if job.finished else self._end(db, job, now, "cancelled", _CANCELLED)
            return found

    def waiting(self, crashes: int) -> list[Party]:
        """Who has a job that may start, with whoever was served longest ago first.

        A result has no known size, so jobs wait while their owner's results fill the storage."""
        sql = f"""SELECT owner, namespace FROM pharia_jobs_usage AS party
            WHERE unfinished > 0 AND results <= ? AND EXISTS (SELECT 1 FROM pharia_jobs
                WHERE owner = party.owner AND namespace = party.namespace AND {_READY})
            ORDER BY served"""
        with self._database.transaction() as db:
            return list(db.execute(sql, (int(self.limits.job_storage), self._time(db), crashes)))

    def claim(self, party: Party, crashes: int) -> Job | None:
        """Start the party's next job with fewer than `crashes`, unless another host was quicker."""
        with self._writing() as (db, now):
            where = f"owner = ? AND namespace = ? AND {_READY} ORDER BY due LIMIT 1"
            job = first(_select(db, where, *party, now, crashes))
            return self._start(db, job, now) if job else None

    def renew(self, leases: Collection[str]) -> set[str]:
        """Gives those that are still held."""
        with self._writing() as (db, now):
            sql = f"""UPDATE pharia_jobs SET due = ? WHERE status = 'running'
                AND lease IN ({", ".join("?" * len(leases))}) RETURNING lease"""
            return {row[0] for row in db.execute(sql, (now + self.limits.job_lease_time, *leases))}

    def mark_act(self, job: Job, approved: bool) -> bool:
        """Whether the attempt may act. If so, the mark is on disk."""
        with self._writing() as (db, now):
            if held := _held(db, job):
                _update(
                    db, held, acted=True, approved=approved, due=now + self.limits.job_lease_time
                )
            return held is not None

    def finish(self, job: Job, result: bytes | Failure) -> Job | None:
        """Like `release`, it does nothing if the attempt has lost its lease."""
        with self._writing() as (db, now):
            status: Status = "failed" if isinstance(result, Failure) else "succeeded"
            return self._end(db, held, now, status, result) if (held := _held(db, job)) else None

    def release(self, job: Job, delay: float, *, counts: bool) -> Job | None:
        """The attempt ended with no result. If it `counts`, the job has one attempt less left."""
        with self._writing() as (db, now):
            if (held := _held(db, job)) is None:
                return None
            return self._requeue(
                db, replace(held, attempts=held.attempts - (not counts)), now, delay
            )

    def survey(self) -> Survey:
        if not self.exists:
            return Survey()
        with self._database.transaction() as db:
            now = self._time(db)
            sql = f"""SELECT
                (SELECT count(*) FROM pharia_jobs WHERE status = 'queued'),
                (SELECT count(*) FROM pharia_jobs WHERE status = 'running'),
                (SELECT sum(inputs + results) FROM pharia_jobs_usage),
                (SELECT min(due) FROM pharia_jobs WHERE status = 'queued'),
                EXISTS (SELECT 1 FROM pharia_jobs WHERE {_LAPSED})
                    OR EXISTS (SELECT 1 FROM pharia_jobs WHERE {_EXPIRED})
                    OR EXISTS (SELECT 1 {_IDLE_VERSIONS})"""
            row = first(db.execute(sql, (now, now, now - _CODE_SECONDS)))
        queued, running, size, oldest, overdue = row
        return Survey(queued, running, int(size or 0), max(0, now - (oldest or now)), bool(overdue))

    def sweep(self) -> list[Job]:
        """Delete what has expired, and take back the jobs of hosts that died. Gives the latter."""
        with self._writing() as (db, now):
            for job in _select(db, f"{_EXPIRED} LIMIT ?", now, _SWEPT_AT_ONCE):
                _delete(db, job)
            db.execute("DELETE FROM pharia_jobs_usage WHERE inputs + results = 0")
            db.execute(f"DELETE {_IDLE_VERSIONS}", (now - _CODE_SECONDS,))
            db.execute(
                """DELETE FROM pharia_jobs_code
                WHERE digest NOT IN (SELECT digest FROM pharia_jobs_versions)"""
            )
            # Spread out, so that a job which kills hosts takes other ones with it the next time.
            return [
                self._requeue(db, replace(job, crashes=job.crashes + 1), now, random.random())
                for job in _select(db, _LAPSED, now)
            ]

    def unknown(self) -> NotFound:
        return NotFound(
            "You have no such job. Only its caller can see a job, and a finished one only for "
            f"{self.limits.describe('job_keep_time')}."
        )

    @contextmanager
    def _writing(self) -> Iterator[tuple[Transaction, float]]:
        if self.file and not self._one_machine:
            raise HostError(
                "The job queue would be a file on each machine of this cluster, so they would not "
                "see each other's jobs. Set `store-url` to a PostgreSQL database."
            )
        with self._writer, self._database.transaction(write=True) as db:
            if self.file is None:
                # One writer at a time, as in SQLite. One that freezes is thrown out.
                db.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
                db.execute("SELECT 1 FROM pharia_jobs_format FOR UPDATE")
            yield db, self._time(db)

    def _time(self, db: Transaction) -> float:
        return float(first(db.execute(f"SELECT {self._now}"))[0])

    def _visible(self, owner: str, where: str, *values: object) -> list[Job]:
        if not self.exists:
            return []
        with self._database.transaction() as db:
            where = f"owner = ? AND (finished IS NULL OR due > ?) AND {where}"
            return _select(db, where, owner, self._time(db), *values)

    def _require_room(self, db: Transaction, party: Party, size: int) -> None:
        limits = self.limits
        if size > limits.job_storage:
            raise TooLarge(f"The job's input is over {limits.describe('job_storage')}.")
        places, storage = Shares(limits.queued_jobs), Shares(limits.job_storage)
        sql = "SELECT owner, namespace, unfinished, inputs + results FROM pharia_jobs_usage"
        for owner, namespace, unfinished, stored in db.execute(sql):
            places.add((owner, namespace), unfinished)
            storage.add((owner, namespace), stored)
        for name, shares, amount in (("queued_jobs", places, 1), ("job_storage", storage, size)):
            if not shares.admits(party, amount):
                raise Overloaded(f"The job queue is at {limits.describe(name)}. Try again later.")

    def _start(self, db: Transaction, job: Job, now: float) -> Job:
        sql = "UPDATE pharia_jobs_usage SET served = ? WHERE owner = ? AND namespace = ?"
        db.execute(sql, (now, *job.party))
        lease, due = secrets.token_hex(16), now + self.limits.job_lease_time
        return _update(db, job, status="running", lease=lease, due=due, attempts=job.attempts + 1)

    def _requeue(self, db: Transaction, job: Job, now: float, delay: float) -> Job:
        if job.acted:
            return self._end(db, job, now, "interrupted", _INTERRUPTED)
        if job.crashes >= MOST_CRASHES:
            return self._end(db, job, now, "failed", _CRASHED)
        return _update(db, job, status="queued", lease=None, due=now + delay)

    def _end(
        self, db: Transaction, job: Job, now: float, status: Status, result: bytes | Failure
    ) -> Job:
        error = result if isinstance(result, Failure) else None
        size = OVERHEAD + len(result.message if isinstance(result, Failure) else result)
        db.execute("DELETE FROM pharia_jobs_inputs WHERE job = ?", (job.id,))
        _count(db, job, unfinished=-1, inputs=-job.size, results=size)
        # A call that failed without acting may be tried again under its key.
        key = job.key if job.acted or not error else None
        expires = now + self.limits.job_keep_time
        job = replace(job, status=status, error=error, key=key, size=size)
        job = _update(db, job, lease=None, finished=now, due=expires)
        if not error:
            db.execute("UPDATE pharia_jobs SET output = ? WHERE id = ?", (result, job.id))
        return job


def _file(settings: Settings) -> Path | None:
    """All of an account's projects share the default folder, and must not run each other's jobs."""
    if (file := SCHEMA.file(settings)) and "data_dir" not in settings.model_fields_set:
        project = bytes((settings.file or Path("config.toml")).absolute())
        return file.with_stem(f"{file.stem}-{hashlib.sha256(project).hexdigest()[:12]}")
    return file


def _select(db: Transaction, where: str, *values: object) -> list[Job]:
    return [
        Job(*row[:-1], error=row[-1] and Failure(**json.loads(row[-1])))  # type: ignore[misc]
        for row in db.execute(f"{_JOBS} WHERE {where}", values)
    ]


def _row(job: Job) -> Sequence[Any]:
    values = asdict(job)
    return list((values | {"error": job.error and json.dumps(values["error"])}).values())


def _update(db: Transaction, job: Job, **changes: Any) -> Job:
    job = replace(job, **changes)
    columns = ", ".join(f"{name} = ?" for name in _NAMES)
    db.execute(f"UPDATE pharia_jobs SET {columns} WHERE id = ?", (*_row(job), job.id))
    return job


def _held(db: Transaction, job: Job) -> Job | None:
    held: Job | None = first(_select(db, "id = ? AND lease = ?", job.id, job.lease))
    return held


def _delete(db: Transaction, job: Job) -> None:
    db.execute("DELETE FROM pharia_jobs WHERE id = ?", (job.id,))
    _count(db, job, results=-job.size)


def _count(
    db: Transaction, job: Job, unfinished: int = 0, inputs: int = 0, results: int = 0
) -> None:
    db.execute(
        """INSERT INTO pharia_jobs_usage AS used VALUES (?, ?, ?, ?, ?, 0)
        ON CONFLICT (owner, namespace) DO UPDATE SET
            unfinished = used.unfinished + excluded.unfinished,
            inputs = used.inputs + excluded.inputs,
            results = used.results + excluded.results""",
        (*job.party, unfinished, inputs, results),
    )


def _keep_code(db: Transaction, digest: str, code: bytes | None, now: float) -> None:
    sql = "UPDATE pharia_jobs_versions SET used = ? WHERE digest = ? RETURNING digest"
    if first(db.execute(sql, (now, digest))) is None:
        if code is None:
            raise NoCode(digest)
        db.execute("INSERT INTO pharia_jobs_versions VALUES (?, ?)", (digest, now))
        db.execute("INSERT INTO pharia_jobs_code VALUES (?, ?)", (digest, code))


def _repeated(job: Job, fingerprint: str | None) -> Job:
    if job.fingerprint != fingerprint:
        raise KeyReused(
            f"This Idempotency-Key was used for another request, which is the job {job.id}. "
            "Send a new key with each new input."
        )
    return job
