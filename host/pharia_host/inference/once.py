"""Slow work that many requests wait for, such as loading a model."""

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class Once(Generic[Result]):
    """Each key's work runs once, and goes on if its waiters leave. A failure is tried again."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[Result]] = {}

    async def get(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        def forget_failure(task: asyncio.Task[Result]) -> None:
            if task.cancelled() or task.exception():
                del self._tasks[key]

        if key not in self._tasks:
            # In a context of its own, or its logs would name the request that came first.
            self._tasks[key] = asyncio.create_task(work(), context=contextvars.Context())
            self._tasks[key].add_done_callback(forget_failure)
        return await asyncio.shield(self._tasks[key])

    async def cancel(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def in_background(work: Callable[[], Result]) -> Result:
    """Like `asyncio.to_thread`, but the process can exit in the middle of a long download."""
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="model-files", daemon=True).start()
    return await asyncio.wrap_future(outcome)
