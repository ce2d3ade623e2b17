"""Takes jobs from the queue, runs them under their leases, and stores how each attempt ended."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TypeVar

from opentelemetry import context as trace_context
from opentelemetry.propagate import extract

from ..admission import Capacity
from ..caller import Caller
from ..calls.access import restore
from ..calls.audit import AuditLog
from ..calls.call import ActRefused, Call, refuse_act
from ..calls.held import COPIES
from ..calls.runner import Runner
from ..calls.skill import Target
from ..catalog.catalog import Catalog
from ..config.limits import MIB
from ..config.settings import Settings
from ..errors import HostError, Overloaded, ShuttingDown
from ..tasks import FaultLog, Tasks
from ..telemetry import Metrics, request_id
from .job import Failure, Job
from .queue import MOST_CRASHES, SUSPECT_CRASHES, JobQueue, Survey

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_IDLE_TICKS = 5
_LONGEST_DELAY = 60
_BUSY_DELAY = 2
_CLOSING_SECONDS = 2
_GAUGES = {
    "queued": "Jobs that wait, on all hosts.",
    "running": "Jobs that are running, on all hosts.",
    "stored_bytes": "The inputs and results of all jobs.",
    "longest_wait_seconds": "How long the next job has waited to start.",
}


class _Draining(ActRefused):
    """The job can still run elsewhere, which it could not once it had acted."""


@dataclass(frozen=True)
class Prepared:
    """What a request that waits for its job has at hand already."""

    target: Target
    input: bytes


@dataclass(frozen=True)
class _Attempt:
    job: Job
    work: asyncio.Task[bytes]
    ended: asyncio.Task[None]
    """It ends once the outcome of `work` is stored."""


class Executor:
    """Each server process has one. `settings` gives those of the moment."""

    def __init__(
        self,
        queue: JobQueue,
        settings: Callable[[], Settings],
        catalog: Catalog,
        runner: Runner,
        capacity: Capacity,
        metrics: Metrics,
    ) -> None:
        self._queue, self._settings, self._catalog, self._runner = queue, settings, catalog, runner
        self._limits, self._capacity, self._metrics = queue.limits, capacity, metrics
        self._places = capacity.shares("running_jobs")
        # Apart from those of requests, so that a flood of them cannot make a lease run out.
        self._threads = ThreadPoolExecutor(4, "jobs-run")
        self._tasks, self._fault = Tasks(), FaultLog(log)
        self._attempts: dict[str, _Attempt] = {}
        self._wanted = asyncio.Event()
        self._draining = False
        self._survey = Survey()
        for name, meaning in _GAUGES.items():
            metrics.watch(f"pharia_jobs_{name}", meaning, partial(self._gauge, name))

    def start(self, ready: asyncio.Task[None]) -> None:
        self._tasks.spawn(self._watch())
        self._tasks.spawn(self._dispatch(ready))

    def wake(self) -> None:
        self._wanted.set()

    def drain(self) -> None:
        """Take no more jobs, and give back each running one that comes to its first act."""
        self._draining = True

    async def close(self) -> None:
        self.drain()
        for seconds in (self._settings().drain_timeout, _CLOSING_SECONDS):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while self._attempts:
                        await asyncio.wait([each.ended for each in self._attempts.values()])
            self._runner.stop()
            for attempt in self._attempts.values():
                attempt.work.cancel()
        await self._tasks.close()
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)

    def run(self, job: Job, prepared: Prepared | None = None) -> None:
        """Run a job whose lease this process has taken."""
        lease = str(job.lease)
        work = self._tasks.spawn(self._work(job, prepared))
        ended = self._tasks.spawn(self._settle(job, work, awaited=prepared is not None))
        self._attempts[lease] = _Attempt(job, work, ended)

        def forget(_: object) -> None:
            del self._attempts[lease]
            if prepared is None:
                self._places.add(job.party, -1)
                self.wake()

        ended.add_done_callback(forget)

    def stop(self, id: str) -> None:
        for attempt in self._of(id):
            attempt.work.cancel()

    async def pause(self, id: str, seconds: float) -> None:
        """Sleep, but not past the end of the job if it runs here."""
        if ending := [attempt.ended for attempt in self._of(id)]:
            await asyncio.wait(ending, timeout=seconds)
        else:
            await asyncio.sleep(seconds)

    def _of(self, id: str) -> list[_Attempt]:
        return [attempt for attempt in self._attempts.values() if attempt.job.id == id]

    def _gauge(self, name: str) -> float:
        return float(getattr(self._survey, name))

    async def _ask(self, method: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, method, *arguments)

    async def _watch(self) -> None:
        """Renews this process's leases, and looks for what other hosts have queued or left."""
        for tick in count():
            busy = self._attempts or self._survey.queued or self._survey.running
            try:
                if busy or self._survey.needs_sweep or not tick % _IDLE_TICKS:
                    await self._look()
                    self._fault.clear("The job queue can be used again.")
            except HostError as error:
                self._fault.report(str(error))
            except Exception:
                log.exception("Looking at the job queue failed. It will be tried again.")
            await asyncio.sleep(min(1, self._limits.job_lease_time / 5))

    async def _look(self) -> None:
        if attempts := dict(self._attempts):
            held = await self._ask(self._queue.renew, list(attempts))
            for lease in attempts.keys() - held:
                attempts[lease].work.cancel()
        self._survey = await self._ask(self._queue.survey)
        if self._survey.needs_sweep:
            for job in await self._ask(self._queue.sweep):
                log.warning("The host of the job %s has died. It is now %s.", job.id, job.status)
                self._count(job)
        if self._survey.queued:
            self.wake()

    async def _dispatch(self, ready: asyncio.Task[None]) -> None:
        await asyncio.wait([ready])
        if ready.cancelled() or ready.exception():
            return
        while await self._wanted.wait():
            self._wanted.clear()
            try:
                while not self._draining and await self._claim():
                    pass
            except HostError as error:
                self._fault.report(str(error))
            except Exception:
                log.exception("Starting a job failed. It will be tried again.")

    async def _claim(self) -> bool:
        """A free place goes to whoever runs the fewest jobs."""
        has_suspect = any(each.job.crashes >= SUSPECT_CRASHES for each in self._attempts.values())
        crashes = SUSPECT_CRASHES if has_suspect else MOST_CRASHES
        waiting = await self._ask(self._queue.waiting, crashes)
        for party in sorted(waiting, key=lambda party: sum(self._places.held(party))):
            if not self._draining and self._places.try_take(party):
                job = None
                try:
                    job = await self._ask(self._queue.claim, party, crashes)
                finally:
                    if job is None:
                        self._places.add(party, -1)
                if job:
                    self.run(job)
                    return True
        return False

    async def _work(self, job: Job, prepared: Prepared | None) -> bytes:
        origin = json.loads(job.origin)
        request_id.set(origin["request_id"])
        trace_context.attach(extract(origin["trace"]))
        mark = partial(self._mark, job, prepared is not None)
        async with AsyncExitStack() as stack:
            try:
                access = restore(self._settings(), origin["identity"])
                access.require("skills")
                access.require_namespace(job.namespace)
                call = Call.of(access, job=job.id)
                call.acts.listeners.append(mark if origin["may_act"] else refuse_act)
                with call.answering():
                    prepared = prepared or await self._prepare(job, call, stack)
            except HostError as error:
                log.warning("The job %s is not run: %s", job.id, error)
                self._audit("refusal", "refused", job, error.status)
                raise
            return await self._runner.run(prepared.target, prepared.input, call)

    async def _prepare(self, job: Job, call: Call, stack: AsyncExitStack) -> Prepared:
        code = partial(self._ask, self._queue.code, job.digest)
        skill = await self._catalog.version(job.namespace, job.skill, job.digest, code)
        if job.size >= MIB:
            memory = self._capacity.queue("file_memory")
            share = Caller(job.namespace, job.id, call.token), COPIES * job.size
            await memory.take(*share)
            stack.callback(memory.give_back, *share)
        input = await self._ask(self._queue.input, job)
        return Prepared(Target(job.namespace, job.skill, skill), input)

    async def _mark(self, job: Job, awaited: bool, call: Call, *act: object) -> None:
        if self._draining and not (awaited or call.acts.begun):
            raise _Draining(str(ShuttingDown()))
        try:
            held = await self._ask(self._queue.mark_act, job, call.acts.approved)
        except HostError as error:
            raise ActRefused(f"The job's act could not be recorded first. {error}") from None
        if not held:
            raise ActRefused("The job was cancelled, or another host has taken it over.")

    async def _settle(self, job: Job, work: asyncio.Task[bytes], *, awaited: bool) -> None:
        await asyncio.wait([work])
        store = self._outcome(job, work, awaited)
        while True:
            try:
                self._count(await self._ask(store))
                return
            except HostError as error:
                self._fault.report(str(error))
                await asyncio.sleep(1)

    def _outcome(
        self, job: Job, work: asyncio.Task[bytes], awaited: bool
    ) -> Callable[[], Job | None]:
        """What to tell the queue. Where a request waits, it is for its client to try again."""
        release = partial(self._queue.release, job)
        if work.cancelled():
            return partial(release, 0, counts=False)
        if (error := work.exception()) is None:
            return partial(self._queue.finish, job, work.result())
        if not isinstance(error, HostError):
            error = HostError("The host failed. Its log has the cause.")
        if self._runner.stopped or isinstance(error, _Draining):
            if error.kind == "acted" or not (awaited or error.acted):
                return partial(release, 0, counts=False)
        elif error.kind == "transient" and not (awaited or error.acted):
            if isinstance(error, Overloaded):
                if time.time() < job.created + self._limits.job_keep_time:
                    return partial(release, _BUSY_DELAY, counts=False)
            elif job.attempts < self._limits.job_attempts:
                return partial(release, min(2**job.attempts, _LONGEST_DELAY), counts=True)
        return partial(self._queue.finish, job, Failure.of(error))

    def _count(self, job: Job | None) -> None:
        if job and job.finished:
            self._metrics.job_ended(job.namespace, job.status)
            # A host that has died wrote no line for the call.
            if job.error and (job.status == "interrupted" or job.crashes >= MOST_CRASHES):
                self._audit("job", job.status, job, job.error.status)

    def _audit(self, event: str, outcome: str, job: Job, status: int) -> None:
        address = json.loads(job.origin)["identity"].get("address")
        who = {"caller": json.loads(job.owner), "address": address}
        what = {"job": job.id, "skill": f"{job.namespace}/{job.skill}", "digest": job.digest}
        audit = AuditLog(self._settings().audit_log)
        audit.record(event, outcome, None, **who, **what, status=status)
