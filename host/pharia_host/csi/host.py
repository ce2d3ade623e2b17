"""The CSI of one call: `HostCsi` on the event loop, and `BlockingCsi` for the skill's thread."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import aclosing
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

from pharia_skill.csi import (
    ChatParams,
    ChatRequest,
    ChatStreamResponse,
    CompletionParams,
    CompletionRequest,
    CompletionStreamResponse,
    Csi,
    Message,
    Tool,
)
from pharia_skill.csi.inference.streams import ChatEvents, CompletionEvents

from ..calls.audit import new_act
from ..calls.call import Call
from ..calls.operation import HostOperation
from ..errors import Forbidden, InvalidRequest, TooLarge
from ..tasks import run_all
from ..tuning.refusal import check_models
from .observation import Observation
from .operations import HOST_OPERATIONS, Services

Result = TypeVar("Result")


@dataclass(frozen=True)
class HostCsi:
    """Runs the operations of `HOST_OPERATIONS` by their names, on the event loop."""

    services: Services
    call: Call

    async def batch(self, name: str, requests: Sequence[Any]) -> list[Any]:
        """Nothing runs unless all is granted, and the first failure cancels the rest."""
        operation = HOST_OPERATIONS[name]
        for request in requests:
            self._require_grant(operation, request)
        if parts := operation.parts:
            self._check_size(sum(len(getattr(request, parts)) for request in requests), parts)
        self._check_size(len(requests), "requests")
        if len(requests) == 1:
            return [await self._answer(operation, requests[0])]
        limits, held = self.services.settings.limits, 0
        bound = "batch_results" if limits.batch_results < limits.skill_memory else "skill_memory"

        async def answer(request: object) -> Any:
            nonlocal held
            result = await self._answer(operation, request)
            held += operation.result_size(result) if operation.result_size else 0
            if held > getattr(limits, bound):
                raise TooLarge(
                    f"The batch's results are over {limits.describe(bound)}. Ask for fewer at once."
                )
            return result

        return await run_all(map(answer, requests), 1 if operation.in_turn else len(requests))

    async def one(self, name: str, request: object = None) -> Any:
        return (await self.batch(name, [request]))[0]

    async def stream(self, name: str, request: object) -> AsyncGenerator[Any, None]:
        operation = HOST_OPERATIONS[name]
        self._require_grant(operation, request)
        with Observation(self.services, self.call, operation.name, request) as observation:
            events = await operation.handler(self.services, self.call, request)
            async with aclosing(events):
                async for event in events:
                    observation.saw(event)
                    yield event

    async def _answer(self, operation: HostOperation[Services], request: object) -> Any:
        with Observation(self.services, self.call, operation.name, request) as observation:
            if operation.acts(request):
                result = await self._act(operation, request)
            else:
                try:
                    result = await operation.handler(self.services, self.call, request)
                except Forbidden:
                    self._record_refusal(operation)
                    raise
            observation.saw(result)
            return result

    async def _act(self, operation: HostOperation[Services], request: object) -> Any:
        call, audit = self.call, self.services.audit
        if audit.file is None:
            await call.announce(operation.name, request)
            return await operation.handler(self.services, call, request)
        about = {"act": new_act(), "namespace": call.namespace, **operation.audited(request)}
        with audit.outcome_of(operation.name, call, **about) as line:
            await call.announce(
                operation.name,
                request,
                lambda *_: audit.require(operation.name, "started", call, **about),
            )
            result = await operation.handler(self.services, call, request)
            line |= operation.audited_result(result)
            return result

    def _require_grant(self, operation: HostOperation[Services], request: object) -> None:
        try:
            operation.grant(self.call.grants, request)
        except Forbidden:
            self._record_refusal(operation)
            raise

    def _record_refusal(self, operation: HostOperation[Services]) -> None:
        """A skill may catch it, so that its call would show nothing."""
        if self.call.depth:
            audit = self.services.audit
            audit.record("refusal", "refused", self.call, status=403, operation=operation.name)

    def _check_size(self, size: int, what: str) -> None:
        limits = self.services.settings.limits
        if size > limits.batch_size:
            raise InvalidRequest(
                f"A batch of {size:,} {what} is over {limits.describe('batch_size')}."
            )


class BlockingCsi(Csi):
    """A `HostCsi` for a thread other than the loop's."""

    def __init__(self, csi: HostCsi, loop: asyncio.AbstractEventLoop) -> None:
        self._csi = csi
        self._loop = loop
        self._pending: set[Future[Any]] = set()
        self._lock = threading.RLock()

    def close(self) -> None:
        """End the call: its work is cancelled, and whoever waits for it gets `Interrupted`."""
        with self._lock:
            self._csi.call.cancelled.set()
            for future in list(self._pending):
                future.cancel()

    def check_tuning(self) -> None:
        self._wait(check_models(self._csi.services.inference, self._csi.call))

    def list_tools(self) -> list[Tool]:
        tools: list[Tool] = self._wait(self._csi.one("list_tools"))
        return tools

    def _run_batch(self, name: str, requests: Sequence[Any]) -> list[Any]:
        return self._wait(self._csi.batch(name, requests))

    def _completion_stream(
        self, model: str, prompt: str, params: CompletionParams
    ) -> CompletionStreamResponse:
        events = self._csi.stream("completion_stream", CompletionRequest(model, prompt, params))
        return CompletionEvents(_ReadAhead(events, self._start, self._result))

    def _chat_stream(
        self, model: str, messages: list[Message], params: ChatParams
    ) -> ChatStreamResponse:
        events = self._csi.stream("chat_stream", ChatRequest(model, messages, params))
        return ChatEvents(_ReadAhead(events, self._start, self._result))

    def _wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        return self._result(self._start(work))

    def _start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        with self._lock:
            if self._csi.call.cancelled.is_set():
                work.close()
                self._csi.call.check()
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
            self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def _result(self, future: Future[Result]) -> Result:
        try:
            return future.result()
        except CancelledError:
            self._csi.call.check()
            raise


class _ReadAhead(Generic[Result]):
    """Runs a stream on the loop and queues its events, so that a read costs no round trip.

    `max_tokens` bounds the queue.
    """

    def __init__(
        self,
        events: AsyncGenerator[Result, None],
        start: Callable[[Coroutine[Any, Any, None]], Future[None]],
        result: Callable[[Future[None]], None],
    ) -> None:
        queue: SimpleQueue[Result | None] = SimpleQueue()

        async def pump() -> None:
            async with aclosing(events):
                async for event in events:
                    queue.put(event)

        self._queue, self._result, self._ended = queue, result, False
        self._pump = start(pump())
        self._pump.add_done_callback(lambda _: queue.put(None))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        if not self._ended:
            if (event := self._queue.get()) is not None:
                return event
            self._ended = True
            self._result(self._pump)
        raise StopIteration

    def close(self) -> None:
        self._ended = True
        self._pump.cancel()
