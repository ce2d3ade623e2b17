"""Admits calls, and runs each on a thread of its own until it ends, times out or is cancelled.

A skill that another calls runs here too, in its caller's slot.
"""

import asyncio
import contextvars
import dataclasses
import logging
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import anyio
from opentelemetry.trace import StatusCode, Tracer

from pharia_skill.csi import Csi
from pharia_skill.csi.numerals import loads
from pharia_skill.csi.skills import SkillRequest, SkillResult
from pharia_skill.csi.wire import dumps
from pharia_skill.guest.handlers import NoHost

from ..admission import Capacity
from ..caller import Caller
from ..config.limits import Limits
from ..errors import HostError, InvalidRequest, ShuttingDown, TooLarge, Unavailable
from ..json_text import discard, keep, read_json_apart
from ..telemetry import Metrics, caller_name, skill_digest
from ..workers.pool import Workers
from .access import Grants
from .audit import AuditLog
from .call import ActRefused, Call, DetailBudget, Interrupted
from .output import Event, Outbox, Prints
from .skill import (
    STACK_SIZE,
    Context,
    OutputItem,
    Skill,
    SkillDescription,
    SkillMisbehaved,
    SkillRaised,
    SkillRefused,
    Target,
    TunedSkill,
    UnfitInput,
)

log = logging.getLogger(__name__)
Result = TypeVar("Result")
FindSkill = Callable[[str, str], Awaitable[Skill]]
"""From a namespace and a name to the version that is served."""

_TRIAL_SECONDS = 3


class CallCsi(Csi, Protocol):
    """The CSI of one call, for the skill's thread."""

    def close(self) -> None:
        """End the call: its work is cancelled, and whoever waits for it gets `Interrupted`."""

    def check_tuning(self) -> None:
        """Raise unless the models that are served are those that the skill was tuned with."""


class Runner:
    """A skill has the `grants` of its own namespace, whoever calls it."""

    def __init__(
        self,
        limits: Limits,
        grants: Callable[[str], Grants],
        open_csi: Callable[[Call], CallCsi],
        metrics: Metrics,
        tracer: Tracer,
        workers: Workers,
        capacity: Capacity,
        audit: AuditLog,
    ) -> None:
        self._workers, self._audit = workers, audit
        self._limits, self._grants, self._open_csi = limits, grants, open_csi
        self._metrics, self._tracer = metrics, tracer
        self._places = capacity.queue("running_calls", "waiting_calls")
        # Python has only this process-wide setting. It reserves address space, not memory.
        threading.stack_size(STACK_SIZE)
        # A thread is started only when none is idle. Fair shares may double the running calls.
        self._threads = ThreadPoolExecutor(2 * limits.running_calls * limits.skill_depth, "skill")
        self._running: set[CallCsi] = set()
        self.stopped = False

    @property
    def running(self) -> int:
        return len(self._running)

    def stop(self) -> None:
        """End the running calls, and refuse those that wait or come."""
        self.stopped = True
        for csi in self._running:
            csi.close()

    async def close(self) -> None:
        self.stop()
        await asyncio.to_thread(self._threads.shutdown)

    def check_capacity(self, token: str | None, namespace: str) -> None:
        self._places.check((token, namespace))

    async def metadata(self, target: Target, call: Call | None = None) -> SkillDescription:
        call = call or Call()
        with call.answering():
            return await self._execute(target, target.skill.metadata, call)

    async def check_input(self, target: Target, input: bytes, call: Call) -> None:
        """Raises what `run` would for an input that the skill refuses.

        Only the skill can tell, so it is started for a moment, with no CSI to act through.
        """

        def trial(context: Context) -> None:
            brief = dataclasses.replace(context.call, deadline=time.monotonic() + _TRIAL_SECONDS)
            try:
                target.skill.run(input, Context(brief, NoHost(), context.write, lambda _: None))
            except HostError as error:
                if isinstance(error, SkillRaised) and error.kind == "input":
                    raise

        with call.answering():
            await self._execute(target, trial, call)

    async def run(self, target: Target, input: bytes, call: Call | None = None) -> bytes:
        """The JSON output of a function skill. `call` says who asks, and learns if it acts."""
        call = call or Call()
        with call.answering():
            return await self.run_within(call, target, input)

    async def run_within(self, parent: Call, target: Target, input: bytes) -> bytes:
        """Like `run`, within the deadline of `parent`, and with a failure's whole text.

        A parent that is a skill waits meanwhile, so this runs in its slot: if it queued for one,
        a host full of parents would stand still. A parent must run only one at a time.
        """
        with self._reported(target, parent):
            output = await self._execute(target, partial(target.skill.run, input), parent)
            if target.skill.kind == "function":
                await self.read_output(output, discard, parent.caller)
            return output

    def stream(
        self, target: Target, input: bytes, shown: Container[str] = (), call: Call | None = None
    ) -> AsyncGenerator[Event, None]:
        """The call's `message` and `reasoning` events, or a function's `result`.

        `shown` may add `tool`, `uses`, `print`, `csi`, `progress` and the `details` of `csi`. A
        failure is raised after the events before it.
        """
        call = call or Call()
        caller = Caller(target.namespace, token=call.token)
        read = partial(self.read_output, read=keep, caller=caller)
        outbox = Outbox(self._limits, read)

        def observe(name: str, data: dict[str, Any]) -> None:
            if name in shown:
                outbox.post(name, data)

        async def execute() -> None:
            with call.answering(), self._reported(target, call):
                work = partial(target.skill.run, input)
                room = DetailBudget(self._limits.debug_details) if "details" in shown else None
                parent = dataclasses.replace(call, observer=observe, details=room)
                output = await self._execute(target, work, parent, outbox)
                if target.skill.kind == "function":
                    outbox.post("result", {"output": await read(output)})

        return outbox.read(execute)

    async def read_output(self, output: bytes, read: Callable[[Any], Any], caller: Caller) -> Any:
        try:
            return await read_json_apart(
                output, read, "The skill's output", self._limits, self._workers, caller
            )
        except InvalidRequest as error:
            raise SkillMisbehaved(str(error)) from None

    async def _execute(
        self,
        target: Target,
        work: Callable[[Context], Result],
        parent: Call,
        outbox: Outbox | None = None,
    ) -> Result:
        party = Caller(target.namespace, token=parent.token)
        if not parent.depth:
            await self._admit(party)
        loop, now, observer = asyncio.get_running_loop(), time.monotonic(), parent.observer
        call = dataclasses.replace(
            parent,
            grants=self._grants(target.namespace),
            started=parent.started if parent.depth else now,
            deadline=min(parent.deadline, now + self._limits.timeout),
            time_limit=self._limits.describe("timeout"),
            cancelled=threading.Event(),
            depth=parent.depth + 1,
            skill=str(target),
            digest=target.skill.digest,
            tuning=target.skill.tuning if isinstance(target.skill, TunedSkill) else None,
            tuned_calls=set(),
            stand_in=None if parent.depth else parent.stand_in,
        )
        csi = self._open_csi(call)
        show = (lambda text: observer("print", {"text": text})) if observer else None
        prints = Prints(str(target), self._limits, show)

        def write(item: OutputItem) -> None:
            if outbox is None:
                raise SkillMisbehaved("The skill wrote to a stream outside a streaming call.")
            outbox.write(item, call)

        def finish(thread: asyncio.Future[Result]) -> None:
            # The slot is free only once the thread is, even if the caller left before.
            self._running.discard(csi)
            if not parent.depth:
                self._places.give_back(party)
            prints.flush()
            thread.exception()

        def begin(context: Context) -> Result:
            if call.tuning:
                csi.check_tuning()
            return work(context)

        self._running.add(csi)
        context = Context(call, csi, write, prints.write)
        thread = loop.run_in_executor(self._threads, contextvars.copy_context().run, begin, context)
        thread.add_done_callback(finish)
        # A little late, since the loop's clock is coarse and `Call.check` must see the deadline.
        timer = loop.call_later(call.deadline - now + 0.01, csi.close)
        try:
            await _until_done(thread, call)
            return thread.result()
        except Interrupted:
            if self.stopped:
                raise ShuttingDown() from None
            raise
        finally:
            timer.cancel()
            csi.close()

    async def _admit(self, party: Caller) -> None:
        await self._places.take(party)
        if self.stopped:
            self._places.give_back(party)
            raise ShuttingDown()

    @contextmanager
    def _reported(self, target: Target, parent: Call) -> Iterator[None]:
        started, status = time.monotonic(), "runtime_error"
        with self._tracer.start_as_current_span(
            f"skill {target}",
            attributes={
                "skill.namespace": target.namespace,
                "skill.name": target.name,
                "skill.digest": target.skill.digest,
            },
            # An exception's message may quote the input.
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            outer, named = skill_digest.set(target.skill.digest), caller_name.set(parent.token)
            about = {"skill": str(target), "digest": target.skill.digest, "via": parent.skill}
            try:
                with self._audit.outcome_of("call", parent, **about):
                    yield
                status = "ok"
            except HostError as error:
                if isinstance(error, (SkillRaised, SkillMisbehaved)):
                    status = "logic_error"
                details = {"skill": str(target), "traceback": error.traceback}
                log.warning("%s failed: %s", target, error, extra=details)
                span.set_attribute("error.type", type(error).__name__)
                span.set_status(StatusCode.ERROR)
                raise
            finally:
                seconds = time.monotonic() - started
                self._metrics.skill_run(target.namespace, target.name, status, seconds)
                skill_digest.reset(outer)
                caller_name.reset(named)


async def _until_done(thread: asyncio.Future[Any], call: Call) -> None:
    """An approval cannot be given again, so a call that has used one outlasts its caller."""
    try:
        await asyncio.wait([thread])
    except asyncio.CancelledError:
        if call.depth > 1 or not call.acts.approved:
            raise
        # Under MCP, anyio would cancel again at once.
        with anyio.CancelScope(shield=True):
            await asyncio.wait([thread])


class _CalleeFailed(HostError):
    """Unlike the failure that it stands for, the calling skill can catch this."""

    kind = "skill"


@dataclass(frozen=True)
class SkillCalls:
    limits: Limits
    find: FindSkill
    runner: Runner

    async def run(self, parent: Call, request: SkillRequest) -> SkillResult:
        if parent.depth >= self.limits.skill_depth:
            raise InvalidRequest(
                f"Calling '{request.name}' would nest skills deeper than "
                f"{self.limits.describe('skill_depth')}. Do they call each other in a circle?"
            )
        input = dumps(request.input).encode()
        if len(input) > self.limits.request_body:
            raise TooLarge(f"The input is over {self.limits.describe('request_body')}.")
        skill = await self.find(parent.namespace, request.name)
        if skill.kind != "function":
            raise InvalidRequest(f"'{request.name}' streams. call_skill runs only a @skill.")
        try:
            target = Target(parent.namespace, request.name, skill)
            return SkillResult(loads(await self.runner.run_within(parent, target, input)))
        except SkillRefused as error:
            return SkillResult(None, error.status, str(error))
        except ActRefused:
            raise
        except HostError as error:
            if isinstance(error, Interrupted):
                parent.check()
            kind: type[HostError] = Unavailable if error.kind == "transient" else _CalleeFailed
            if isinstance(error, UnfitInput):
                kind = error.cause
            failure = kind(f"The skill '{request.name}' failed: {error}")
            # An objection to the input may quote what the calling skill has passed.
            failure.public = error.summary is None and (error.public or error.kind != "input")
            raise failure from None
