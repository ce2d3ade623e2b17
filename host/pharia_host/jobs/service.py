"""What a caller can do with jobs: submit one, wait for it, read it, list them and cancel one."""

import asyncio
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from opentelemetry.propagate import inject

from ..admission import Capacity
from ..calls.access import Access
from ..calls.audit import AuditLog
from ..calls.call import Call, refuse_act
from ..calls.runner import Runner
from ..calls.skill import Target
from ..catalog.catalog import Catalog
from ..config.settings import Settings
from ..errors import ShuttingDown, Unavailable
from ..tasks import Shared, Tasks
from ..telemetry import Metrics, request_id
from ..workers.pool import Workers
from .executor import Executor, Prepared
from .job import ID_PATTERN, Job, Key, Status
from .queue import JobQueue, NoCode
from .validation import InputCheck

Result = TypeVar("Result")

_POLL_SECONDS = 0.25


class Jobs:
    """A job belongs to the token or the user that submitted it. Callers without one are alike."""

    def __init__(
        self,
        settings: Settings,
        current: Callable[[], Settings],
        catalog: Catalog,
        runner: Runner,
        workers: Workers,
        capacity: Capacity,
        metrics: Metrics,
        *,
        one_machine: bool,
    ) -> None:
        self._catalog, self._runner, self._metrics = catalog, runner, metrics
        self._queue = JobQueue(settings, one_machine=one_machine)
        self.executor = Executor(self._queue, current, catalog, runner, capacity, metrics)
        self._inputs = InputCheck(runner, workers)
        self._threads = ThreadPoolExecutor(4, "jobs-ask")
        self._tasks = Tasks()
        self._waits: Shared[Job] = Shared()
        self._audit = AuditLog(settings.audit_log)
        self._copying = asyncio.Lock()

    async def close(self) -> None:
        await self.executor.close()
        await self._tasks.close()
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        self._queue.close()

    async def submit(
        self,
        access: Access,
        call: Call,
        target: Target,
        input: bytes,
        key: Key | None,
        *,
        awaited: bool,
    ) -> tuple[Job, bool]:
        """Gives the job once it is on disk, and whether it is an earlier one with this key.

        One that is `awaited` starts at once, and in this process.
        """
        if not awaited:
            await self._inputs.check(target, input, call)
        trace: dict[str, str] = {}
        inject(trace)
        origin = {
            "identity": access.identity,
            "may_act": refuse_act not in call.acts.listeners,
            "request_id": request_id.get(),
            "trace": trace,
        }
        version = target.namespace, target.name, target.skill.digest
        job = Job(_owner(access), *version, json.dumps(origin), *(key or (None, None)))
        # Apart from the request, so that a job which is stored as running does run.
        adding = self._tasks.spawn(self._add(job, Prepared(target, input), awaited))
        stored = await asyncio.shield(adding)
        if stored.id == job.id:
            self._record("accepted", job, call)
        return stored, stored.id != job.id

    async def earlier(self, access: Access, key: Key) -> Job | None:
        """The job that has this key. Raises `KeyReused` if that came with another request."""
        return await self._ask(self._queue.earlier, _owner(access), key)

    async def get(self, access: Access, id: str) -> Job:
        if not re.fullmatch(ID_PATTERN, id):
            raise self._queue.unknown()
        job = await self._ask(self._queue.get, _owner(access), id)
        access.require_namespace(job.namespace)
        return job

    async def page(
        self, access: Access, status: Status | None, after: str | None, size: int
    ) -> list[Job]:
        names = access.namespaces.names
        return await self._ask(self._queue.page, _owner(access), names, status, after, size)

    async def output(self, job: Job) -> bytes:
        return await self._ask(self._queue.output, job)

    async def cancel(self, access: Access, job: Job) -> Job:
        if job.finished is None:
            job = await self._ask(self._queue.cancel, job.id)
            if job.status == "cancelled":
                self._record("cancelled", job, Call.of(access))
                self.executor.stop(job.id)
                self._metrics.job_ended(job.namespace, job.status)
        return job

    async def finished(self, job: Job) -> Job:
        """Wait until the job has ended, wherever it runs."""
        return job if job.finished else await self._waits.get(job.id, partial(self._poll, job))

    async def _poll(self, job: Job) -> Job:
        while job.finished is None:
            stopped = self._runner.stopped
            await self.executor.pause(job.id, _POLL_SECONDS)
            job = await self._ask(self._queue.get, job.owner, job.id)
            if stopped and job.finished is None:
                raise ShuttingDown()
        return job

    async def _add(self, job: Job, prepared: Prepared, awaited: bool) -> Job:
        store = partial(self._queue.add, job, prepared.input, start=awaited)
        add = partial(self._ask, store)
        try:
            stored = await add(None)
        except NoCode:
            # A burst of first jobs would otherwise hold a copy each.
            async with self._copying:
                try:
                    stored = await add(None)
                except NoCode:
                    code = await self._copy(prepared.target, awaited)
                    stored = await self._ask(partial(store, code, needs_code=code is not None))
        if awaited and stored.id == job.id:
            self.executor.run(stored, prepared)
        elif stored.status == "queued":
            self.executor.wake()
        return stored

    async def _copy(self, target: Target, awaited: bool) -> bytes | None:
        """A job that starts at once can do without, since its version is in memory."""
        try:
            return await self._catalog.copy(target)
        except Unavailable:
            if awaited:
                return None
            raise

    def _record(self, outcome: str, job: Job, call: Call) -> None:
        skill = f"{job.namespace}/{job.skill}"
        self._audit.record("job", outcome, call, job=job.id, skill=skill, digest=job.digest)

    async def _ask(self, method: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, method, *arguments)


def _owner(access: Access) -> str:
    """No token's name can be that of the callers who have none."""
    return json.dumps(access.token)
