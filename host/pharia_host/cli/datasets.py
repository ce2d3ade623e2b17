"""`pharia-host batch`, `eval` and `tune`."""

import codecs
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from decimal import Decimal, InvalidOperation
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from .options import Command, host_options, read_settings

if TYPE_CHECKING:
    from ..config.settings import Settings
    from ..datasets.batch import Batch
    from ..datasets.callee import Callee
    from ..datasets.evaluation import Evaluation

Result = TypeVar("Result")

_FILE = click.Path(dir_okay=False, path_type=Path)
_DATA = click.Path(exists=True, path_type=Path)
_BATCH_FLAGS = (
    "concurrency",
    "encoding",
    "allow_files",
    "restart",
    "retry_failed",
    "accept_changes",
)
_HOST_FLAGS = {
    "models": "--model",
    "device": "--device",
    "data_dir": "--data-dir",
    "timeout": "--timeout",
}


def _amount(text: str) -> tuple[Decimal, bool]:
    """A number that is not negative, and whether it was a percentage."""
    is_percentage = text.strip().endswith("%")
    try:
        number = Decimal(text.strip().removesuffix("%"))
    except InvalidOperation:
        number = Decimal("NaN")
    if not number.is_finite() or not 0 <= number < Decimal("1e100"):
        raise click.BadParameter(f"'{text}' is not a number such as 0.9 or 90%")
    return number / 100 if is_percentage else number, is_percentage


def _share(context: object, parameter: object, given: str | None) -> Decimal | None:
    share = None if given is None else _amount(given)[0]
    if share is not None and share > 1:
        raise click.BadParameter("a share is at most 1: write 0.9 or 90%")
    return share


def _target(context: object, parameter: object, given: str | None) -> float | None:
    share = _share(context, parameter, given)
    if share is not None and not 0 < float(share) < 1:
        raise click.BadParameter("a target lies between 0 and 1, since no test can prove 100%")
    return None if share is None else float(share)


def _tolerances(
    context: object, parameter: object, given: tuple[str, ...]
) -> dict[str, tuple[Decimal, bool]]:
    return {name: _amount(amount) for name, _, amount in (e.rpartition("=") for e in given)}


def _run_options(command: Command) -> Command:
    command = host_options(command)
    for option in (
        click.option("--restart", is_flag=True, help="Discard an earlier run, and start over."),
        click.option(
            "--allow-files",
            multiple=True,
            type=click.Path(exists=True, path_type=Path),
            metavar="DIR",
            help="Let the data name files below this folder, besides its own. Repeatable.",
        ),
        click.option("--encoding", metavar="NAME", help="For text that is not Unicode."),
        click.option(
            "--concurrency",
            type=click.IntRange(1, 4096),
            metavar="N",
            help="Calls at once. By default enough to fill the engine's batch.",
        ),
    ):
        command = option(command)
    return command


def _calling_options(command: Command) -> Command:
    """For `batch` and `eval`, which keep the result of each call."""
    command = _run_options(command)
    for option in (
        click.option(
            "--retry-failed",
            is_flag=True,
            help="Also run the rows again that failed before, even those that may have acted.",
        ),
        click.option(
            "--accept-changes",
            is_flag=True,
            help="Go on with an earlier run although the skill, or what it uses, has changed.",
        ),
        click.option(
            "--url", metavar="HOST", help="Call this running host. SKILL is then [NAMESPACE/]NAME."
        ),
    ):
        command = option(command)
    return command


@click.command()
@click.argument("skill")
@click.argument("inputs", type=_DATA)
@click.option(
    "--output",
    "-o",
    required=True,
    type=_FILE,
    metavar="OUT",
    help="The results, as a .jsonl, .csv or .xlsx file.",
)
@click.option("--field", metavar="NAME", help="The input's field that takes a folder's files.")
@_calling_options
def batch(skill: str, inputs: Path, output: Path, field: str | None, **flags: Any) -> None:
    """Run SKILL (a .wasm, a .py or a package) over INPUTS: JSON Lines, CSV or a folder of files.

    Run again, it goes on where it stopped. If a row fails, the rest go on and the exit status is 1.
    """
    from ..datasets.results import ENDINGS, rows_path

    if output.suffix.lower() not in ENDINGS:
        raise click.UsageError(f"{output} names no format. End it in .jsonl, .csv or .xlsx.")
    outputs = [output, rows_path(output)]
    if not _run(lambda batch, _: batch.run(output, field), skill, inputs, outputs, **flags):
        raise click.exceptions.Exit(1)


def _scoring_options(command: Command) -> Command:
    for option in (
        click.option(
            "--scorer", metavar="FILE.py[:FUNCTION]", help="A scoring function of your own."
        ),
        click.option(
            "--tolerance",
            "tolerances",
            multiple=True,
            metavar="[FIELD=]AMOUNT",
            callback=_tolerances,
            help="How far a number may be off, such as 0.01 or total=2%. Repeatable.",
        ),
        click.option(
            "--fail-under",
            metavar="SHARE",
            callback=_share,
            help="Exit with status 1 if the score is lower, such as 0.9 or 90%.",
        ),
        click.option("--html", type=_FILE, metavar="R.html", help="Save the report as a page."),
        click.option("--report", type=_FILE, metavar="R.json", help="Save the report as JSON."),
        click.option(
            "--target",
            metavar="SHARE",
            callback=_target,
            help="Find the confidence from which this share of answers is right, such as 0.9.",
        ),
    ):
        command = option(command)
    return command


def _evaluation(flags: dict[str, Any]) -> "Evaluation":
    """Takes the flags for scoring out of `flags`, so that a mistake is found before any call."""
    from ..datasets.evaluation import Evaluation
    from ..datasets.report import Baseline
    from ..datasets.scoring import Scorer, Tolerance

    report, html, scorer = map(flags.pop, ("report", "html", "scorer"))
    if report and html and report.resolve() == html.resolve():
        raise click.UsageError("--report and --html name the same file.")
    return Evaluation(
        {name: Tolerance(*given) for name, given in flags.pop("tolerances").items()},
        Scorer.load(scorer) if scorer else None,
        flags.pop("confidence", None),
        Baseline.read(baseline) if (baseline := flags.pop("baseline", None)) else None,
        report,
        html,
        flags.pop("target"),
    )


def _check_score(right: int, cases: int, least: Decimal | None) -> None:
    if least is not None and right < least * cases:
        needed = f"{(100 * least).normalize():f}%"
        raise click.ClickException(f"The score, {right / cases:.1%}, is under {needed}.")


@click.command("eval")
@click.argument("skill")
@click.argument("cases", type=_DATA)
@_scoring_options
@click.option("--baseline", type=_FILE, metavar="R.json", help="An earlier report to compare with.")
@click.option("--confidence", metavar="FIELD", help="The output's confidence in its whole answer.")
@_calling_options
def eval_(skill: str, cases: Path, fail_under: Decimal | None, **flags: Any) -> None:
    """Run SKILL over labelled CASES, and score each field that a case expects.

    A case is a line {"input": ..., "expected": ...}. In CSV, the columns are the input's fields and
    expected.FIELD. A call that fails counts as wrong.
    """
    from ..datasets.evaluation import unfinished_path
    from ..datasets.rendering import as_text

    evaluation = _evaluation(flags)
    named = (skill, flags["url"], cases, *evaluation.outputs)
    scores = _run(
        lambda batch, settings: evaluation.run(batch, unfinished_path(settings, *named)),
        skill,
        cases,
        evaluation.outputs,
        **flags,
    )
    click.echo(as_text(scores))
    _check_score(sum(case.right for case in scores.cases), len(scores.cases), fail_under)


@click.command()
@click.argument("skill", type=click.Path(exists=True, path_type=Path))
@click.argument("cases", type=_DATA)
@click.option(
    "--methods",
    metavar="NAMES",
    help="Some of head,examples,adapter to try. By default all that suit a call.",
)
@click.option("--teacher", metavar="ALIAS", help="A model that labels the cases without labels.")
@_scoring_options
@_run_options
def tune(
    skill: Path,
    cases: Path,
    methods: str | None,
    teacher: str | None,
    fail_under: Decimal | None,
    **flags: Any,
) -> None:
    """Teach SKILL's `extract` and `decide` calls from CASES, and write NAME.tuning/ beside it.

    SKILL is a .py or a package, and CASES are as for `eval`. A call's labels are the expected
    values that have the names of its fields or questions. With --target, answers say if they are
    `sure`.
    """
    from ..datasets.tune import Tune, methods_named, tuning_folder
    from ..datasets.tune_rendering import as_text

    if skill.suffix == ".wasm":
        raise click.UsageError(
            "A skill is tuned from its source. Then build it, to carry the tuning."
        )
    evaluation = _evaluation(flags)
    job = Tune(evaluation, tuning_folder(skill), methods_named(methods), teacher)
    report = _run(job.run, str(skill), cases, evaluation.outputs, tuning=True, **flags)
    click.echo(as_text(report))
    for score in (call.accuracy for call in report.calls):
        _check_score(round(score.value * score.cases), score.cases, fail_under)


def _run(
    work: Callable[["Batch", "Settings"], Awaitable[Result]],
    skill: str,
    data: Path,
    outputs: Sequence[Path],
    url: str | None = None,
    tuning: bool = False,
    **flags: Any,
) -> Result:
    """Opens the skill and does `work` on its batch. `flags` are those of `_calling_options`."""
    import asyncio

    from ..datasets.batch import Batch
    from ..datasets.callee import open_remote
    from ..errors import HostError
    from ..telemetry import log_for_a_command, without_control_codes

    _check_flags(skill, data, outputs, url, flags)
    log_for_a_command()
    own = {name: flags.pop(name) for name in _BATCH_FLAGS if name in flags}
    settings = read_settings(**flags)

    def say(text: str) -> None:
        click.echo(without_control_codes(text), err=True)

    async def main() -> Result:
        opened = (
            open_remote(url, _served_name(skill))
            if url
            else _open_local(Path(skill), settings, tuning)
        )
        async with opened as callee:
            return await work(Batch(callee, data, settings.limits, say, **own), settings)

    try:
        return asyncio.run(main())
    except KeyboardInterrupt:
        # With either flag, the next run would repeat the calls that have just acted.
        once = ["--restart"] * own["restart"] + ["--retry-failed"] * own.get("retry_failed", 0)
        without = f", without {' and '.join(once)}," if once else ""
        say(f"\nStopped. Run the same command again{without} to go on.")
        raise click.exceptions.Exit(130) from None
    except HostError as error:
        if traceback := getattr(error, "traceback", ""):
            say(traceback)
        raise click.ClickException(without_control_codes(str(error))) from None


def _check_flags(
    skill: str, data: Path, outputs: Sequence[Path], url: str | None, flags: dict[str, Any]
) -> None:
    for name, flag in _HOST_FLAGS.items():
        if url and flags[name]:
            raise click.UsageError(f"With --url, the running host decides what {flag} would.")
    if not url and not Path(skill).exists():
        raise click.UsageError(f"There is no file {skill}. A served skill needs --url.")
    try:
        codecs.lookup(flags["encoding"] or "utf-8")
    except LookupError:
        raise click.UsageError(f"There is no encoding called {flags['encoding']!r}.") from None
    for output in outputs:
        if output.resolve() in (data.resolve(), Path(skill).resolve()):
            raise click.UsageError(f"{output} would be overwritten. Name another file.")
        if not url and output.resolve().is_relative_to(Path(skill).resolve()):
            raise click.UsageError(f"{output} would become part of the skill's package.")


@asynccontextmanager
async def _open_local(file: Path, settings: "Settings", tuning: bool) -> AsyncIterator["Callee"]:
    """For `tuning`, the skill runs without what it has learnt before."""
    from ..app import open_local_run
    from ..calls.access import Grants
    from ..calls.call import Call
    from ..config.settings import CPU_BATCH_SIZE, GPU_BATCH_SIZE
    from ..csi.dependencies import model_identity, version
    from ..datasets.callee import LocalCallee, SkillIdentity

    models = {alias: model_identity(model) for alias, model in settings.models.items()}
    if tuning and settings.engine.cache_size is None:
        # By default the KV cache fills a GPU, and an adapter is trained beside it.
        engine = settings.engine.model_copy(update={"cache_size": 2 << 30})
        settings = settings.model_copy(update={"engine": engine})
    async with open_local_run(settings, file, tuned=not tuning) as run:

        def batch_size() -> int:
            # No more, since a call's time runs while it waits for the engine.
            on_gpu = (run.services.inference.device or "").startswith("cuda")
            size = settings.engine.batch_size or (GPU_BATCH_SIZE if on_gpu else CPU_BATCH_SIZE)
            return min(size, settings.limits.running_calls)

        description = await run.runner.metadata(run.target, Call(admin=True))
        identity = SkillIdentity(run.target.skill.digest, models)
        versions = partial(version, run.services, Grants.local(run.services.settings))
        yield LocalCallee(
            run.runner,
            run.target,
            description,
            identity,
            batch_size,
            versions,
            run.services.inference,
        )


def _served_name(skill: str) -> str:
    """A file's name stands for the skill that `pharia-host run` would make of it."""
    if skill.endswith((".py", ".wasm")):
        return f"local/{Path(skill).stem}"
    if skill.count("/") > 1 or not all(part.strip(".") for part in skill.split("/")):
        raise click.UsageError("With --url, SKILL is NAME or NAMESPACE/NAME.")
    return skill if "/" in skill else f"local/{skill}"
