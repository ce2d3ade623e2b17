"""The server's handle on the engine: starts the process, talks to it and brings it back."""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import NDArray

from pharia_skill.children import Guard

from ..config.settings import EngineSettings
from ..errors import HostError, Unavailable
from ..tasks import FaultLog, Shared, Tasks, in_background
from .health import INTERVAL, EngineProgress, Vitals
from .jobs import (
    Adapter,
    AdapterMissing,
    EngineStats,
    Generate,
    ImageSize,
    LoadAdapter,
    ModelInfo,
    ModelSpec,
    Preflight,
    Read,
    Scores,
    ScoreTokens,
    Step,
)
from .wire import Answer, Cancel, Job, Log, Report, Submit, Work, frame, read_frames

log = logging.getLogger("pharia_host.engine")

PROCESS = f"{__package__}.process"
ENVIRONMENT = {
    # An idle OpenMP thread spins this often before it sleeps. That spans the gap between two
    # operators, whereas the default holds a core for milliseconds that another process may need.
    "GOMP_SPINCOUNT": "10000",
    "KMP_BLOCKTIME": "1",
    # One heap, so that what one thread has freed can serve another.
    "MALLOC_ARENA_MAX": "1",
    # A step's tensors stay in that heap, and larger ones go back to the system.
    "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(16 << 20),
    # Each step reads all the weights, which goes faster from huge pages.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # Or llama.cpp would start a debugger when it aborts, and hold up the restart.
    "GGML_NO_BACKTRACE": "1",
}
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
_ADAPTER_LOADS = 3
"""How often a job sends its adapter, which others may push out again before the job arrives."""


class Engine:
    """Jobs that are under way when the process dies or hangs raise `Unavailable`. Later ones wait
    for the new process, which loads the same models."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._specs: dict[str, ModelSpec] = {}
        self._weights: dict[str, object] = {}
        self._ids = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[Answer]] = {}
        self._unsent: dict[int, bytes] = {}
        self._prompts: dict[int, int] = {}
        # For each model that the process lacks: why its last reload failed, once that is known.
        self._missing: dict[str, asyncio.Future[str | None]] = {}
        self._adapter_loads = Shared[Answer]()
        self._progress = EngineProgress(settings)
        self._writer: asyncio.StreamWriter | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._pid: int | None = None
        self._closed = False
        self._earlier = self._stats = EngineStats()

    @property
    def stats(self) -> EngineStats:
        return self._stats

    @property
    def pid(self) -> int | None:
        return self._pid

    @property
    def fault(self) -> str | None:
        """Why a model that was loaded cannot answer now. It names no model and no path."""
        if any(attempt.done() for attempt in self._missing.values()):
            return "a model cannot be loaded again"
        if self._missing:
            return "the engine is restarting"
        if self._specs and self._pid and Vitals.of(self._pid).stopped:
            return "the engine is stopped"
        return None

    async def start(self) -> None:
        """Starts the process without waiting for it. The first `load` would do so too."""
        if self._closed:
            raise Unavailable("The engine has been shut down.")
        self._begin()

    async def close(self) -> None:
        self._closed = True
        if self._supervisor is not None:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        self._fail_all("The engine has been shut down.")

    async def preflight(self, spec: ModelSpec) -> None:
        await self._ask(Preflight(spec))

    async def load(self, spec: ModelSpec) -> ModelInfo:
        info = cast(ModelInfo, await self._ask(spec))
        self._specs[spec.name] = spec
        self._weights.setdefault(spec.name, spec.weights())
        return info

    async def generate(self, job: Generate) -> AsyncGenerator[Step, None]:
        """Closing the generator cancels the job."""
        for loads in itertools.count():
            await self._prepare(job)
            try:
                with self._submitted(job) as inbox:
                    while True:
                        step = cast(Step, await _next(inbox))
                        yield step
                        if step.finish:
                            return
            except AdapterMissing as error:
                await self._supply_adapter(job, loads, error)

    async def check_adapter(self, model: str, adapter: Adapter | None) -> None:
        """Raises `AdapterRefused`. A job loads its adapter by itself, so this is only a check."""
        try:
            await self._ask(LoadAdapter(model, adapter and Adapter(adapter.digest)))
        except AdapterMissing as error:
            await self._supply_adapter(LoadAdapter(model, adapter), 0, error)

    async def placeholder(self, size: ImageSize) -> str:
        return cast(str, await self._ask(size))

    async def score(self, job: ScoreTokens) -> Scores:
        loads = itertools.count()
        while True:
            try:
                return cast(Scores, await self._ask(job))
            except AdapterMissing as error:
                await self._supply_adapter(job, next(loads), error)

    async def read(self, job: Read) -> NDArray[np.float32]:
        """One row for each position, or a single vector for the mean."""
        return cast(NDArray[np.float32], await self._ask(job))

    async def relay(self, connection: socket.socket) -> None:
        """Serves a `RelayedEngine` as the process itself would. Its jobs end when it has gone."""
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        jobs: dict[int, asyncio.Task[None]] = {}
        answers: list[tuple[int, Answer]] = []

        def flush() -> None:
            if not writer.is_closing():
                writer.write(frame(Report(answers, self._stats)))
            answers.clear()

        def answer(number: int, given: Answer) -> None:
            if not answers:
                asyncio.get_running_loop().call_soon(flush)
            answers.append((number, given))

        async def run(number: int, work: Work) -> None:
            try:
                if isinstance(work, Generate):
                    async with contextlib.aclosing(self.generate(work)) as steps:
                        async for step in steps:
                            answer(number, step)
                else:
                    asked = self.load(work) if isinstance(work, ModelSpec) else self._ask(work)
                    answer(number, await asked)
            except HostError as error:
                answer(number, error)

        def receive(message: Submit | Cancel | None) -> None:
            self._begin()
            if isinstance(message, Submit):
                job = jobs[message.id] = asyncio.create_task(run(message.id, message.work))
                job.add_done_callback(partial(jobs.pop, message.id))
            elif message and message.id in jobs:
                jobs[message.id].cancel()

        try:
            await read_frames(reader, receive)
        finally:
            writer.transport.abort()
            for job in jobs.values():
                job.cancel()

    def _begin(self) -> None:
        if self._supervisor is None and not self._closed:
            self._supervisor = asyncio.create_task(self._supervise(), name="engine")

    async def _ask(self, work: Work) -> Answer:
        await self._prepare(work)
        with self._submitted(work) as inbox:
            return await _next(inbox)

    async def _supply_adapter(
        self, job: Generate | ScoreTokens | LoadAdapter, loads: int, error: AdapterMissing
    ) -> None:
        # A relayed job has only the digest, and the process that it came from has the weights.
        if not (job.adapter and job.adapter.weights) or loads == _ADAPTER_LOADS:
            raise error
        work = LoadAdapter(job.model, job.adapter)
        await self._adapter_loads.get(work, lambda: self._ask(work))

    async def _prepare(self, work: Work) -> None:
        await self.start()
        attempt = None if isinstance(work, ModelSpec | Preflight) else self._missing.get(work.model)
        if attempt and (failure := await asyncio.shield(attempt)):
            raise Unavailable(failure)

    @contextlib.contextmanager
    def _submitted(self, work: Work) -> Iterator[asyncio.Queue[Answer]]:
        number = next(self._ids)
        if isinstance(work, Generate | ScoreTokens) and work.adapter:
            work = replace(work, adapter=Adapter(work.adapter.digest))
        self._unsent[number] = frame(Submit(number, work))
        inbox = self._inboxes[number] = asyncio.Queue[Answer]()
        self._prompts[number] = _prompt_length(work)
        # Not at once, so that jobs which are submitted together share their first step.
        asyncio.get_running_loop().call_soon(self._flush)
        try:
            yield inbox
        finally:
            del self._prompts[number]
            unanswered = self._inboxes.pop(number, None) is not None
            if self._unsent.pop(number, None) is None and unanswered:
                self._write(frame(Cancel(number)))

    def _flush(self) -> None:
        if self._unsent and self._write(b"".join(self._unsent.values())):
            self._unsent.clear()

    def _write(self, data: bytes) -> bool:
        if self._writer is None or self._writer.is_closing():
            return False
        self._writer.write(data)
        return True

    async def _supervise(self) -> None:
        pause = 0.0
        while True:
            began = time.monotonic()
            try:
                cause = await self._run_process()
            except OSError as error:
                cause = f"could not be started ({error})"
            log.error("The engine's process %s. Starting a new one.", cause)
            self._fail_all(f"The engine's process {cause}. It is being restarted; try again.")
            loop = asyncio.get_running_loop()
            self._missing = {name: loop.create_future() for name in self._specs}
            restarts = self._stats.restarts + 1
            self._earlier = self._stats = replace(
                self._stats, running=0, waiting=0, restarts=restarts
            )
            # Back off only while it keeps dying young.
            young = time.monotonic() - began < LONGEST_PAUSE
            pause = min(2 * pause + 0.1, LONGEST_PAUSE) if young else 0.0
            await asyncio.sleep(pause)

    async def _run_process(self) -> str:
        """Returns how it ended."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = _spawn(theirs, self._settings)
            self._pid, self._progress, tasks = process.pid, EngineProgress(self._settings), Tasks()
            with contextlib.closing(Guard(process.pid)):
                watching = tasks.spawn(self._kill_if_hung(process))
                for name in self._missing:
                    tasks.spawn(self._reload(self._specs[name]))
                try:
                    await self._converse(ours)
                finally:
                    self._pid = None
                    process.kill()
                    await tasks.close()
                    status = await in_background(process.wait)
        if not watching.cancelled():
            return watching.result()
        return describe_exit(status)

    async def _kill_if_hung(self, process: subprocess.Popen[bytes]) -> str:
        while True:
            await asyncio.sleep(INTERVAL)
            prompts = [self._prompts[number] for number in self._inboxes]
            if cause := self._progress.look(Vitals.of(process.pid), prompts):
                process.kill()
                return f"{cause}, and was killed"

    async def _reload(self, spec: ModelSpec) -> None:
        """Jobs wait for the first attempt. If that fails, they are refused until one succeeds."""
        attempt, pause, faults = self._missing[spec.name], FIRST_PAUSE, FaultLog(log)
        while True:
            try:
                # The server still has the old model's tokenizer, template and vectors.
                if spec.weights() not in ({}, self._weights[spec.name]):
                    raise Unavailable(
                        f"The weights of model '{spec.name}' have changed since it was loaded. "
                        "Restart the host to serve the new ones."
                    )
                await self._ask(spec)
                break
            except HostError as error:
                faults.report(str(error), "It will be tried again.")
                if not attempt.done():
                    attempt.set_result(f"{error} It will be tried again.")
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)
        del self._missing[spec.name]
        if not attempt.done():
            attempt.set_result(None)

    async def _converse(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        self._writer = writer
        try:
            self._flush()
            await read_frames(reader, self._receive)
        finally:
            self._writer = None
            writer.transport.abort()

    def _receive(self, message: Report | Log) -> None:
        if isinstance(message, Log):
            log.log(message.level, "%s", message.text)
            return
        self._progress.reported()
        now, earlier = message.stats, self._earlier
        self._stats = replace(
            now,
            prompt_tokens=earlier.prompt_tokens + now.prompt_tokens,
            cached_tokens=earlier.cached_tokens + now.cached_tokens,
            generated_tokens=earlier.generated_tokens + now.generated_tokens,
            steps=earlier.steps + now.steps,
            restarts=earlier.restarts,
        )
        for number, answer in message.answers:
            if inbox := self._inboxes.get(number):
                inbox.put_nowait(answer)
                if not isinstance(answer, Step) or answer.finish:
                    del self._inboxes[number]

    def _fail_all(self, reason: str) -> None:
        for inbox in self._inboxes.values():
            inbox.put_nowait(Unavailable(reason))
        self._inboxes.clear()
        self._unsent.clear()
        for attempt in self._missing.values():
            if not attempt.done():
                attempt.set_result(reason)


class RelayedEngine(Engine):
    """The engine of another process, which runs `Engine.relay` and sees to its health."""

    def __init__(self, settings: EngineSettings, connection: socket.socket) -> None:
        super().__init__(settings)
        self._connection = connection

    async def _supervise(self) -> None:
        self._connection.sendall(frame(None))  # Any message starts the engine's process.
        await self._converse(self._connection)
        self._closed = True
        self._fail_all("The engine has been shut down.")


def describe_exit(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with {status}"


def _prompt_length(work: Work) -> int:
    if isinstance(work, Generate):
        return len(work.prompt)
    return len(work.tokens) if isinstance(work, Job) else 0


async def _next(inbox: asyncio.Queue[Answer]) -> Answer:
    answer = await inbox.get()
    if isinstance(answer, HostError):
        raise answer
    return answer


def _spawn(connection: socket.socket, settings: EngineSettings) -> subprocess.Popen[bytes]:
    """A plain subprocess, since `multiprocessing` is not available inside a Ray worker. It has a
    session of its own, so that Ctrl-C reaches only the host, which can then drain."""
    arguments = [str(connection.fileno()), settings.model_dump_json()]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", PROCESS, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=2,  # The host's own standard output may be a command's result.
        pass_fds=[connection.fileno()],
        start_new_session=True,
        env={**ENVIRONMENT, **os.environ},
    )
