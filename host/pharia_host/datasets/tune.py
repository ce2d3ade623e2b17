"""`pharia-host tune`: learns for each of a skill's calls, and writes the tuning and its report."""

import ctypes
import hashlib
import importlib.util
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pharia_skill import disk
from pharia_skill.build import BuildError, discovery
from pharia_skill.tuning import BadTuning, Scorecard, TuningFiles
from pharia_skill.tuning import TunedCall as ListedCall

from ..config.settings import Settings
from ..engine.jobs import AdapterRefused
from ..errors import InvalidRequest
from ..tuning import serving
from ..tuning.format import MAX_CALLS, TunedCall, Tuning
from ..tuning.signature import prompt_of
from .batch import Batch
from .callee import LocalCallee
from .evaluation import Evaluation
from .labelling import Labelling, SeenCall, is_whole
from .methods import Learner
from .rendering import count
from .report import CallReport, TuneReport
from .selection import FEWEST_CASES, Split, estimate, learn
from .tune_rendering import as_html

METHODS = ("head", "examples", "adapter")
"""The simplest first."""
_NAME_IT = "To try it, name it in --methods."
_NEEDS_EXTRA = "An adapter needs the extra `tune`: pip install 'pharia-local[tune]'."

_CALLS_SHOWN = 10
_AT_FDCWD, _EXCHANGE = -100, 2


def methods_named(given: str | None) -> list[str]:
    if given is None:
        return []
    names = given.lower().replace(",", " ").split()
    if not names or not set(names) <= set(METHODS):
        raise InvalidRequest(f"--methods takes some of {','.join(METHODS)}, and not {given!r}.")
    if "adapter" in names and not _can_train():
        raise InvalidRequest(_NEEDS_EXTRA)
    return [method for method in METHODS if method in names]


def tuning_folder(skill: Path) -> Path:
    try:
        return discovery.at(skill.absolute()).tuning
    except BuildError as error:
        raise InvalidRequest(str(error)) from None


def _can_train() -> bool:
    return importlib.util.find_spec("peft") is not None


@dataclass(frozen=True)
class Tune:
    """`methods` are those that the user has named, and `folder` takes the tuning."""

    evaluation: Evaluation
    folder: Path
    methods: Sequence[str] = ()
    teacher: str | None = None

    async def run(self, batch: Batch, settings: Settings) -> TuneReport:
        callee, started = batch.callee, time.monotonic()
        assert isinstance(callee, LocalCallee)
        judge, target = self.evaluation.judge(batch), self.evaluation.target
        if self.teacher:
            callee.inference.source(self.teacher)  # An unknown alias is refused now.
        with self._writing(), disk.scratch_folder(self.folder.resolve().parent):
            pass
        # An adapter's training waits here until the tuning is written.
        name = hashlib.sha256(os.fsencode(self.folder)).hexdigest()[:32]
        checkpoints = settings.cache_dir / "training" / name
        if batch.restart:
            shutil.rmtree(checkpoints, ignore_errors=True)
        rows = await batch.read(labelled=True, free_labels=True, blank_labels=bool(self.teacher))
        labelling = Labelling(batch, callee, self.teacher)
        await labelling.run(rows)
        tuned, reports = [], []
        for call, split in _labelled(labelling, target):
            learner = Learner(
                callee.inference,
                call.signature,
                call.labelled,
                judge.comparer,
                judge.scorer,
                batch.note,
                lambda: batch.concurrency or callee.concurrency(),
                checkpoints,
            )
            methods = [m for m in self.methods or METHODS if await self._tries(m, learner, split)]
            learnt, report = await learn(learner, split, methods, target)
            tuned.append(await _with_bases(learnt, learner, call))
            reports.append(report)
        holds_cases = any(call.examples for call in tuned)
        others = frozenset(labelling.calls.keys() - {call.signature.key for call in tuned})
        with self._writing():
            files = Tuning(tuned, others, _scorecard(reports, target, holds_cases)).files()
            _replace_folder(self.folder.resolve(), files)
        whole = TuneReport(
            skill=callee.name,
            digest=callee.identity.digest,
            data=rows.path.name.encode(errors="replace").decode(),
            tuning=self.folder.name,
            holds_cases=holds_cases,
            teacher=self.teacher,
            seconds=round(time.monotonic() - started, 1),
            calls=reports,
        )
        self.evaluation.save(whole, as_html)
        shutil.rmtree(checkpoints, ignore_errors=True)
        return whole

    async def _tries(self, method: str, learner: Learner, split: Split) -> bool:
        """Whether a method suits the call. If not, it says why."""
        signature, inference = learner.signature, learner.inference
        by_default = learner.only_choices and not self.methods
        cause = None
        if method == "head":
            cause = None if learner.choices else "none of its labelled fields is a choice."
        elif by_default and signature.kind == "extract" and not _has_whole_answers(learner, split):
            cause = (
                f"the model would first have to write the fields that have no labels. {_NAME_IT}"
            )
        elif method == "adapter" and not _can_train():
            cause = _NEEDS_EXTRA
        elif method == "adapter":
            try:
                await inference.check_adapter(signature.model, None)
            except AdapterRefused as error:
                if self.methods:
                    raise
                cause = str(error)
            if not cause and by_default and inference.device == "cpu":
                cause = f"on a CPU it takes far longer than a head, for choices alone. {_NAME_IT}"
        if cause:
            learner.note(f"`{method}` is not tried for {signature}: {cause[0].lower()}{cause[1:]}")
        return not cause

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InvalidRequest(f"Cannot write {self.folder}: {error.strerror}.") from None
        except BadTuning as error:
            raise InvalidRequest(f"The tuning is not written: {error}. Use fewer cases.") from None


def _has_whole_answers(learner: Learner, split: Split) -> bool:
    whole = sum(is_whole(learner.signature, case.labels) for case in split.all)
    return 2 * whole > len(split.all)


def _labelled(labelling: Labelling, target: float | None) -> list[tuple[SeenCall, Split]]:
    """Says which calls got labels, and returns those that have enough."""
    say = labelling.batch.say
    chosen: list[tuple[SeenCall, Split]] = []
    calls = sorted(labelling.calls.values(), key=lambda call: -len(call.cases))
    for number, call in enumerate(calls):
        signature, split = call.signature, Split.of(call.cases, target)
        names = ", ".join(signature.fields[at] for at in call.labelled)
        text = f"{signature} has labels for {names} in {count(len(split.all), 'case')}."
        if duplicates := len(call.cases) - len(split.all):
            text += f" Left out: {count(duplicates, 'duplicate')}."
        if not call.cases:
            text = f"{signature} has no labels for {', '.join(signature.fields.values())[:300]}."
        elif len(split.judges) < FEWEST_CASES:
            text += f" Tuning needs {FEWEST_CASES}."
        elif len(chosen) < MAX_CALLS:
            chosen.append((call, split))
        if number < _CALLS_SHOWN:
            say(text)
    if len(calls) > _CALLS_SHOWN:
        say(
            f"There are {len(calls):,} different calls. One whose schema or questions change with "
            "the input counts as another each time."
        )
    if chosen:
        return chosen
    if not calls:
        raise InvalidRequest("The skill made no `extract` or `decide` call, so nothing can learn.")
    if calls[0].cases:
        raise InvalidRequest(f"No call has labels in {FEWEST_CASES} distinct cases. Add cases.")
    raise InvalidRequest(
        "No call got labels. An expected value must have the name of a field that is extracted, "
        'or of a question, as in csi.decide(model, text, {"NAME": question}).'
    )


async def _with_bases(tuned: TunedCall, learner: Learner, call: SeenCall) -> TunedCall:
    inference = learner.inference
    if tuned.needs_model:
        model = await serving.base_model(inference, tuned.signature.model)
        prompt, *others = {prompt_of(case.request) for case in call.cases}
        tuned = replace(tuned, model=model, prompt=None if others else prompt)
    if tuned.heads or tuned.examples:
        tuned = replace(tuned, embedder=await serving.base_embedder(inference))
    return tuned


def _scorecard(calls: Sequence[CallReport], target: float | None, holds_cases: bool) -> Scorecard:
    """Its figures are those of the weakest call."""
    call = min(calls, key=lambda call: call.accuracy.value)
    found = call.whole.guarantee
    return Scorecard(
        cases=call.cases,
        model_labelled=call.model_labelled,
        against_teacher=call.against_teacher,
        calls=[ListedCall(name=call.name, method=call.method) for call in calls],
        before=call.whole.before,
        after=call.accuracy,
        target=target,
        sure=estimate(found.accepted, found.cases) if found and found.accepted else None,
        right_when_sure=estimate(found.right, found.accepted) if found and found.accepted else None,
        holds_cases=holds_cases,
    )


def _replace_folder(folder: Path, files: TuningFiles) -> None:
    """A host that watches the folder finds the old tuning or the new one, whole."""
    with disk.scratch_folder(folder.parent) as scratch:
        new = scratch / "new"
        if folder.exists():
            shutil.copytree(folder, new, ignore=shutil.ignore_patterns("*.json", "*.safetensors"))
        new.mkdir(exist_ok=True)
        for name, content in files.items():
            (new / name).write_bytes(content)
        if folder.exists():
            if _exchange(new, folder):
                return
            folder.rename(scratch / "old")
        new.rename(folder)


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two folders in one step, if the file system can. Python has no call for that."""
    libc, paths = ctypes.CDLL(None), (os.fsencode(one), os.fsencode(other))
    if hasattr(libc, "renamex_np"):
        return not libc.renamex_np(*paths, _EXCHANGE)
    return hasattr(libc, "renameat2") and not libc.renameat2(
        _AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _EXCHANGE
    )
