"""Runs a skill over a data set: all of `pharia-host batch`, and the first half of `eval`."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pharia_skill.cli.progress import progress_bar
from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.http_clients import pause_before_retry

from ..config.limits import Limits
from ..errors import HostError, InvalidRequest, Overloaded
from ..tasks import in_background
from .callee import Callee, CalleeLost, output_place
from .dataset import DataRow, DataSet
from .rendering import count, duration
from .results import (
    BatchState,
    Results,
    Retry,
    changed,
    check_spreadsheet,
    open_results,
    own_files,
    rows_path,
)
from .rows import RowFormat
from .spreadsheets import write_spreadsheet

_SECONDS_BETWEEN_LINES = 5
_FAILURES_SHOWN, _NOTES_SHOWN = 3, 20
_BUSY_SECONDS = 300
_INTERRUPTED = "An earlier run stopped during this call, which may have acted. It was not repeated."


@dataclass(frozen=True)
class Batch:
    """A skill, its data, and the flags that all commands on data sets share.

    `say` tells the user of progress and problems.
    """

    callee: Callee
    data: Path
    limits: Limits
    say: Callable[[str], None]
    concurrency: int | None = None
    encoding: str | None = None
    allow_files: Sequence[Path] = ()
    restart: bool = False
    retry_failed: bool = False
    accept_changes: bool = False
    _noted: set[str] = field(default_factory=set)

    async def run(self, output: Path, field: str | None = None) -> bool:
        """Writes a result for each row to `output`, and returns whether all have succeeded."""
        rows = await self.read(own_files(output), field=field)
        is_spreadsheet = rows_path(output) != output
        old = check_spreadsheet(output, self.restart) if is_spreadsheet else None
        async with self.resume(rows_path(output), rows) as results:
            if old:
                # A journal that has begun anew does not know it, and would refuse it at the end.
                results.may_replace(old)
            left = len(rows) - results.done
            seconds = await self.fill(rows, results)
            if is_spreadsheet:
                self._export(results, output)
        speed = f" Ran {left:,} in {duration(seconds)}, {_speed(left / seconds)}." if left else ""
        self.say(f"{output}: {count(len(rows), 'row')}, {results.failed:,} failed.{speed}")
        if acted := results.acted:
            self.say(f'{acted:,} of them may have acted, and are marked "acted". Check those.')
        if results.failed:
            self.say("To run the failed rows again, add --retry-failed.")
        return not results.failed

    def _export(self, results: Results, output: Path) -> None:
        place = output_place(self.callee.description)
        # It may have been edited while the rows ran.
        check_spreadsheet(output)
        try:
            results.export(output, lambda file: write_spreadsheet(file, output, results, place))
        except (InvalidRequest, OSError) as error:
            cause = f"{error.strerror}." if isinstance(error, OSError) else error
            kept = f"The results are kept in {rows_path(output)}."
            raise InvalidRequest(f"Cannot write {output}: {cause} {kept}") from None

    async def read(self, own: Collection[Path] = (), **options: Any) -> DataSet:
        """`own` are the files that the run writes, and `options` are those of `RowFormat`."""
        format = RowFormat(
            SchemaPlace.of(self.callee.description.input_schema),
            output_place(self.callee.description),
            self.limits,
            self.note,
            encoding=self.encoding,
            allowed=[folder.resolve() for folder in self.allow_files],
            **options,
        )
        return await in_background(partial(DataSet, self.data, format, own))

    @asynccontextmanager
    async def resume(
        self, path: Path, rows: DataSet, retry: Retry = None
    ) -> AsyncIterator[Results]:
        """The results so far. Raises `OtherBatch` if new ones would not match them."""
        with open_results(
            path,
            BatchState(rows.digest, len(rows), self.callee.identity),
            restart=self.restart,
            retry="all" if self.retry_failed else retry,
            accept_changes=self.accept_changes,
        ) as results:
            now = {name: await self.callee.version(name) for name in results.used}
            if other := [name for name in now if now[name] != results.used[name]]:
                # Whoever retries has often mended just this.
                if not (self.accept_changes or self.retry_failed):
                    raise changed(path, [f"the {name}" for name in other])
                for name in other:
                    self.say(f"The {name} has changed since the earlier run.")
                    results.record_use(name, now[name])
            yield results

    async def fill(self, rows: DataSet, results: Results, *, measured: bool = False) -> float:
        """Runs the rows that have no result, shows the progress, and returns the seconds taken."""
        started, before, failed_before = time.monotonic(), results.done, results.failed
        if before:
            self.say(f"An earlier run did {before:,} of {count(len(rows), 'row')}.")
        with progress_bar(f"Running {count(len(rows), 'row')}", _SECONDS_BETWEEN_LINES) as show:

            def finished(result: dict[str, Any]) -> None:
                if "error" in result and results.failed - failed_before <= _FAILURES_SHOWN:
                    self.say(f"Row {result['row']} failed. {result['error']}")
                speed = (results.done - before) / (time.monotonic() - started)
                left = duration((len(rows) - results.done) / speed)
                text = f"{results.done:,} of {len(rows):,} rows, {results.failed:,} failed"
                show(f"{text}, {_speed(speed)}, {left} left", results.done / len(rows))

            try:
                await BatchCalls(self.callee, self.concurrency, measured).fill(
                    rows, results, finished
                )
            except CalleeLost as error:
                kept = f"The results of {count(results.done, 'row')} are kept."
                raise CalleeLost(f"{error} {kept}") from None
        return time.monotonic() - started

    def note(self, text: str) -> None:
        """Says each thing once, although the data is read several times."""
        if text not in self._noted and len(self._noted) < _NOTES_SHOWN:
            self._noted.add(text)
            self.say(text)


@dataclass(frozen=True)
class BatchCalls:
    """Calls a skill on many rows at once. `measured` adds `seconds` and `tokens` to each result."""

    callee: Callee
    concurrency: int | None = None
    measured: bool = False

    async def fill(
        self, rows: DataSet, results: Results, finished: Callable[[dict[str, Any]], None]
    ) -> None:
        running: set[asyncio.Task[dict[str, Any]]] = set()

        # Only this task writes, so that what fails because of Ctrl-C is never taken for a result.
        async def record_some() -> None:
            done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in sorted(done, key=lambda task: task.exception() is not None):
                running.remove(task)
                results.add(task.result())
                finished(task.result())

        try:
            for row in rows:
                if row.number not in results:
                    running.add(asyncio.create_task(self._result(row, results)))
                while len(running) >= (self.concurrency or self.callee.concurrency()):
                    await record_some()
            while running:
                await record_some()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
        results.sort()

    async def _result(self, row: DataRow, results: Results) -> dict[str, Any]:
        result: dict[str, Any] = {"row": row.number}
        if row.written.file is not None:
            result["file"] = row.written.file
        if row.number in results.interrupted:
            return result | {"error": _INTERRUPTED, "acted": True}
        if row.problem:
            return result | {"error": row.problem}
        give_up, failures = time.monotonic() + _BUSY_SECONDS, 0
        while True:
            started = time.monotonic()
            try:
                answer = await self.callee.call(row.input, partial(results.will_act, row.number))
                break
            except CalleeLost:
                raise
            except HostError as error:
                if error.acted or not isinstance(error, Overloaded) or started > give_up:
                    acted = {"acted": True} if error.acted else {}
                    return result | {"error": str(error)} | acted | self._measures(started, None)
            await asyncio.sleep(pause_before_retry(failures))
            failures += 1
        result |= {"output": answer.output} | self._measures(started, answer.tokens)
        result |= {"pages": answer.pages} if answer.pages else {}
        for name in answer.used - results.used.keys():
            # The row is done whatever becomes of this, and the next one asks again.
            with suppress(HostError):
                results.record_use(name, await self.callee.version(name))
        return result

    def _measures(self, started: float, tokens: dict[str, int] | None) -> dict[str, Any]:
        seconds = round(time.monotonic() - started, 4)
        return {"seconds": seconds, "tokens": tokens} if self.measured else {}


def _speed(rows_a_second: float) -> str:
    if rows_a_second < 1:
        return f"{60 * rows_a_second:.1f} a minute"
    return f"{rows_a_second:,.{int(rows_a_second < 100)}f} a second"
