"""Runs a function in another process, within a budget of time and memory."""

import asyncio
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, TypeVarTuple, cast

import psutil

from pharia_skill.children import Guard

from ..admission import FairQueue, Shares
from ..caller import Caller
from ..config.limits import MIB, Limits
from ..errors import InvalidRequest, ShuttingDown
from . import jobs

_ENVIRONMENT = {
    # The pool decides when a worker holds too much.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
    # Or glibc keeps the memory of a large file or image after it was freed.
    "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(8 << 20),
    # One core for each worker, and no memory for threads on the others.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_starting = threading.Lock()
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")
TimeLimit = Literal["worker_time", "constraint_time"]
# A job is brief while it stays below all of these.
_BRIEF_INPUT = 256 << 10
_BRIEF_SECONDS = 0.5
_BRIEF_GROWTH = 100 * MIB
_CHECK_EVERY = 0.02
# A worker that uses no CPU, because it is stopped, gets this many times its budget by the clock.
_IDLE_FACTOR = 20
# About what an interpreter takes with our modules. The rest was left by earlier jobs.
_EMPTY_WORKER = 96 * MIB


class OverBudget(InvalidRequest):
    pass


class _Again(Exception):
    """The job was stopped for no fault of its own."""


@dataclass(frozen=True)
class _Usage:
    seconds: float = 0
    memory: int = 0


class _Worker:
    """One process, with an executor to itself, so that killing it harms no other job.

    Its methods raise `BrokenExecutor` once the process has ended.
    """

    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._started = asyncio.get_running_loop().run_in_executor(None, self._start)

    async def load(self, module: str) -> None:
        """Wait until a job from `module` can begin, so that its budget pays for no import."""
        await asyncio.shield(self._started)
        if module not in self._modules:
            await self._submit(jobs.load, module)
            self._modules.add(module)

    def perform(self, job: list[bytes]) -> asyncio.Future[bytes]:
        return self._submit(jobs.perform, job)

    def usage(self) -> _Usage:
        """The CPU time of its whole life, and the memory that it holds now."""
        with suppress(psutil.Error), self._process.oneshot():
            times = self._process.cpu_times()
            return _Usage(times.user + times.system, self._process.memory_info().rss)
        return _Usage()

    def kill(self) -> None:
        if self._started.done() and not self._started.exception():
            with suppress(psutil.Error):
                self._process.kill()

    async def close(self) -> None:
        await asyncio.wait([self._started])
        if not self._started.exception():
            self.kill()
            await asyncio.to_thread(self._clean_up)

    def _submit(self, function: Callable[[Any], Any], argument: object) -> asyncio.Future[Any]:
        try:
            return asyncio.wrap_future(self._executor.submit(function, argument))
        except RuntimeError as error:
            raise BrokenExecutor from error

    def _start(self) -> None:
        # Unlike `multiprocessing`, loky does not run the program's main module again, which
        # neither a Ray worker nor a script that embeds the host could bear.
        from loky import ProcessPoolExecutor

        with _starting, _safe_path():
            executor = ProcessPoolExecutor(1, initializer=jobs.initialize, env=_ENVIRONMENT)
            executor.submit(int)
        (pid,) = executor._processes
        self._executor, self._guard, self._process = executor, Guard(pid), psutil.Process(pid)
        # loky keeps the worker's ends of both pipes open. It would then wait for ever for a worker
        # that was killed in the middle of a message.
        executor._call_queue._reader.close()
        executor._result_queue._writer.close()

    def _clean_up(self) -> None:
        self._guard.close()
        self._executor.shutdown(kill_workers=True)


@contextmanager
def _safe_path() -> Iterator[None]:
    """loky's processes must not import from the current folder, which may hold skills."""
    if "PYTHONSAFEPATH" in os.environ:
        yield
        return
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        yield
    finally:
        del os.environ["PYTHONSAFEPATH"]


@dataclass
class Job:
    what: str
    module: str
    payload: list[bytes]
    time_limit: TimeLimit
    caller: Caller
    brief: bool
    """Whether it has, or needs, the place that is kept for brief jobs."""


class Workers:
    """The host's pool, which is `Services.workers`. A process starts only when a job needs it.

        pages = await workers.run("Reading a.pdf", read_pdf, data, caller=call.caller)

    `limits.workers` jobs run at once, and callers take turns. One more place is kept for brief
    jobs, so that they never wait for long ones. A job that turns out not to be brief leaves it.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._brief = FairQueue(Shares(1, stretches=False))
        self._long = FairQueue(Shares(limits.workers, stretches=False))
        self._all: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._leaving: set[asyncio.Task[None]] = set()
        self._closed = False

    async def run(
        self,
        what: str,
        function: Callable[[*Arguments], Result],
        *arguments: *Arguments,
        caller: Caller,
        time_limit: TimeLimit = "worker_time",
        brief: bool = False,
    ) -> Result:
        """`function(*arguments)`, or what it raises. Cancelling this kills the work.

        `what` begins the sentence of a refusal, as in "Chunking the text". A job that goes over
        `time_limit` or `limits.worker-memory` raises `OverBudget`, and one that crashes or panics
        `InvalidRequest`. Once the pool is closed, jobs raise `Unavailable`. `brief` says that a
        job is likely to be brief though its input is large.

        The function must be defined at the top of a module, and must change nothing outside its
        process, since it may be started again. It may cache. Its arguments and result are pickled,
        so pass bytes or text rather than many small objects.
        """
        payload = jobs.pack(function, arguments)
        module = getattr(function, "__module__", "builtins")
        brief = brief or sum(map(len, payload)) < _BRIEF_INPUT
        result = await self.perform(Job(what, module, payload, time_limit, caller, brief))
        if len(result) < _BRIEF_INPUT:
            return cast(Result, pickle.loads(result))
        return cast(Result, await asyncio.to_thread(jobs.unpack, result))

    async def close(self) -> None:
        self._closed = True
        for worker in list(self._all):
            self._retire(worker)
        if self._leaving:
            await asyncio.wait(self._leaving)

    async def perform(self, job: Job) -> bytes:
        """`run`, from the pickled job to the pickled result."""
        crashes, fresh = 0, False
        while crashes < 2:
            await self._lane(job).take(job.caller)
            try:
                return await self._attempt(job, fresh)
            except _Again:
                fresh = not job.brief
            except BrokenExecutor:
                # The first may have another cause, such as a worker that was killed while idle.
                crashes, fresh = crashes + 1, True
                continue
            except jobs.Failed:
                break
            finally:
                self._lane(job).give_back(job.caller)
            job.brief = False
        self._check_open()
        raise InvalidRequest(f"{job.what} failed, as the input is too complex or is damaged.")

    def _lane(self, job: Job) -> FairQueue:
        return self._brief if job.brief else self._long

    async def _attempt(self, job: Job, fresh: bool) -> bytes:
        self._check_open()
        if fresh and self._idle:
            self._retire(self._idle.pop(0))
        worker = self._idle.pop() if self._idle and not fresh else _Worker()
        self._all.add(worker)
        outcome, usable = None, False
        try:
            await worker.load(job.module)
            outcome = worker.perform(job.payload)
            await self._watch(job, worker, outcome, fresh)
            usable = not isinstance(outcome.exception(), BrokenExecutor | jobs.Failed)
            usable &= worker.usage().memory < self.limits.worker_memory * 3 // 4
            return outcome.result()
        except asyncio.CancelledError:
            usable = outcome is None
            raise
        except Exception:
            self._check_open()
            raise
        finally:
            if outcome:
                outcome.cancel()
            if usable and not self._closed:
                self._idle.append(worker)
            else:
                self._retire(worker)

    async def _watch(
        self, job: Job, worker: _Worker, outcome: asyncio.Future[bytes], fresh: bool
    ) -> None:
        limits, before = self.limits, worker.usage()
        allowed = getattr(limits, job.time_limit)
        deadline = time.monotonic() + allowed * _IDLE_FACTOR
        while not (await asyncio.wait([outcome], timeout=_CHECK_EVERY))[0]:
            now = worker.usage()
            seconds, growth = now.seconds - before.seconds, now.memory - before.memory
            if seconds > allowed or time.monotonic() > deadline:
                raise OverBudget(f"{job.what} takes longer than {limits.describe(job.time_limit)}.")
            if job.brief and (seconds > _BRIEF_SECONDS or growth > _BRIEF_GROWTH):
                if not self._long.try_take(job.caller):
                    raise _Again
                self._brief.give_back(job.caller)
                job.brief = False
            if now.memory > limits.worker_memory:
                if before.memory > _EMPTY_WORKER and not fresh:
                    raise _Again
                raise OverBudget(
                    f"{job.what} takes more memory than {limits.describe('worker_memory')}."
                )

    def _retire(self, worker: _Worker) -> None:
        if worker in self._all:
            self._all.remove(worker)
            worker.kill()
            self._leaving.add(task := asyncio.create_task(worker.close()))
            task.add_done_callback(self._leaving.discard)

    def _check_open(self) -> None:
        if self._closed:
            raise ShuttingDown()
