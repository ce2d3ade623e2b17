"""`pharia-host eval`: runs a skill over labelled cases, scores them, and saves the report."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from pharia_skill import disk
from pharia_skill.csi.subschemas import SchemaPlace

from ..config.settings import Settings
from ..errors import InvalidRequest
from .batch import Batch
from .callee import output_place
from .dataset import DataSet
from .metrics import evaluate
from .rendering import as_html
from .report import Baseline, EvalReport
from .results import OtherBatch, Results, has_acted
from .schemas import lacks_field
from .scoring import Comparer, Judge, Scorer, Tolerance

Report = TypeVar("Report", bound=BaseModel)

_UNFINISHED_BYTES = 1 << 30


@dataclass(frozen=True)
class Evaluation:
    """How cases are scored, and the files that the report is saved to."""

    tolerances: Mapping[str, Tolerance]
    scorer: Scorer | None = None
    confidence: str | None = None
    baseline: Baseline | None = None
    report: Path | None = None
    html: Path | None = None
    target: float | None = None

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.report, self.html) if path]

    def judge(self, batch: Batch) -> Judge:
        output = output_place(batch.callee.description)
        for name in filter(None, (*self.tolerances, self.confidence)):
            _check_field(name, output)
        confidence = self.confidence or "confidence"
        return Judge(output, Comparer(self.tolerances), batch.note, self.scorer, confidence)

    async def cases(self, batch: Batch) -> DataSet:
        return await batch.read(labelled=True, free_labels=bool(self.scorer))

    async def run(self, batch: Batch, unfinished: Path) -> EvalReport:
        """The calls' results wait in `unfinished` until they are scored."""
        judge, cases = self.judge(batch), await self.cases(batch)
        async with AsyncExitStack() as stack:
            results = await _resume(batch, unfinished, cases, stack)
            seconds = await batch.fill(cases, results, measured=True)
            report = evaluate(
                batch.callee, cases, results, judge, self.baseline, seconds, self.target
            )
            self.save(report, as_html)
            # Only now, so that a faulty scorer or a full disk does not cost the calls.
            results.delete()
        if self.target and not report.thresholds:
            batch.say(
                "--target needs a confidence in the output. Name its field with --confidence."
            )
        return report

    def save(self, report: Report, page: Callable[[Report], str]) -> None:
        for path in self.outputs:
            text = page(report) if path == self.html else report.model_dump_json(indent=2)
            try:
                if path.exists() and not path.is_file():
                    path.write_text(f"{text}\n", "utf-8")  # Such as /dev/stdout.
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
                with disk.atomic_write(path.resolve()) as file:
                    file.write(f"{text}\n".encode())
            except OSError as error:
                raise InvalidRequest(f"Cannot write {path}: {error.strerror}.") from None


def unfinished_path(settings: Settings, *arguments: object) -> Path:
    """A file in the cache, which a command with the same arguments and models finds again."""
    folder = settings.cache_dir / "evaluations"
    disk.prune(folder, "*.jsonl*", _UNFINISHED_BYTES)
    models = sorted((alias, model.source) for alias, model in settings.models.items())
    key = hashlib.sha256(os.fsencode(repr(((Path.cwd(), *arguments), models)))).hexdigest()[:32]
    return folder / f"{key}.jsonl"


async def _resume(batch: Batch, path: Path, cases: DataSet, stack: AsyncExitStack) -> Results:
    """After a change, an evaluation starts over unless one of its calls has acted."""
    try:
        # The run may have been stopped to mend what made its calls fail.
        return await stack.enter_async_context(batch.resume(path, cases, "harmless"))
    except OtherBatch as other:
        if has_acted(path):
            raise
        batch.say(f"An unfinished run is discarded: {other.cause}.")
        return await stack.enter_async_context(replace(batch, restart=True).resume(path, cases))


def _check_field(name: str, place: SchemaPlace) -> None:
    for part in name.split("."):
        place = place.item(0) if place.takes("array") else place
        if lacks_field(place, part):
            known = ", ".join(place.names)
            raise InvalidRequest(f"The output has no field '{part}' (it has: {known}).")
        place = place.member(part)
