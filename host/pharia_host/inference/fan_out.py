"""Many engine jobs for one request."""

import asyncio
from collections.abc import Awaitable, Iterable
from itertools import islice
from typing import TypeVar

Result = TypeVar("Result")


async def run_all(jobs: Iterable[Awaitable[Result]], at_once: int = 128) -> list[Result]:
    """The results in order. One failure cancels the rest, and is raised as it is.

    A job is taken from `jobs` only when it starts, so a generator keeps its input out of memory.
    """
    pending = enumerate(jobs)
    results: dict[int, Result] = {}

    async def work(number: int, job: Awaitable[Result]) -> None:
        results[number] = await job
        for number, job in pending:
            results[number] = await job

    try:
        async with asyncio.TaskGroup() as group:
            for first in islice(pending, at_once):
                group.create_task(work(*first))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [results[number] for number in range(len(results))]


async def run_after_first(jobs: Iterable[Awaitable[Result]], at_once: int = 128) -> list[Result]:
    """The first job runs alone, and leaves the prefix that all share in the engine's cache."""
    rest = iter(jobs)
    return [await next(rest), *await run_all(rest, at_once)]
