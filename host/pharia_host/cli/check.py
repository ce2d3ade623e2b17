"""`pharia-host check`: compares the engine's results with transformers', and reports on them."""

import json
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import click

from .options import parse_models, read_settings

if TYPE_CHECKING:
    from ..config.settings import Settings
    from ..engine.check import Finding
    from ..engine.jobs import ModelInfo, ModelSpec

_REPORT_VERSION = 2


@click.command()
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="ALIAS=ID_OR_FOLDER",
    callback=parse_models,
    help="Check this model instead of random ones. Repeatable.",
)
@click.option("--device", help="auto (the default), cpu, cuda or cuda:N.")
@click.option("--dtype", type=click.Choice(["auto", "float32", "bfloat16", "float16"]))
@click.option(
    "--size",
    type=click.Choice(["1.7b", "135m", "tiny"], case_sensitive=False),
    help="Of the random model. By default 1.7b on a GPU, and 135m on a CPU.",
)
@click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The settings file. By default ./config.toml, if it exists.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a report to attach to a bug.")
def check(
    models: dict[str, Any],
    device: str | None,
    dtype: str | None,
    size: str | None,
    config: Path | None,
    as_json: bool,
) -> None:
    """Check the engine's results on this machine."""
    if models and size:
        raise click.UsageError("--size is that of the random model, so leave out it or --model.")
    # Drafts that are accepted would end the replies before their steps have been counted.
    engine = {"device": device, "dtype": dtype, "guess-tokens": 0}
    settings = read_settings(models, None, None, config, engine=engine)
    from ..engine.check import Trial, describe_machine, random_models
    from ..engine.device import open_device

    opened = open_device(settings.engine)
    subjects = _named_models(settings, list(models)) or (
        _Subject(spec) for spec in random_models(size, opened)
    )
    with _Report(describe_machine(opened), as_json=as_json) as report:
        for subject in subjects:
            report.begin(subject.spec.name)
            loaded = partial(report.describe, subject)
            for finding in Trial(subject.spec, settings.engine, opened, loaded).run():
                report.add(finding)
    sys.exit(int(not report.passed))


@dataclass(frozen=True)
class _Subject:
    """`reply_format` names the syntax of its tool calls and reasoning, once it is loaded."""

    spec: "ModelSpec"
    kind: str = "chat"
    reply_format: Callable[["ModelInfo"], str | None] = lambda _: None


def _named_models(settings: "Settings", aliases: list[str]) -> list[_Subject]:
    from ..inference.loading import LocalModels
    from ..workers.pool import Workers

    models, subjects = LocalModels(settings, Workers(settings.limits)), []
    for alias in aliases:
        spec, kind = models.fetch(alias, settings.models[alias])
        reply_format = partial(models.reply_format, alias, settings.models[alias])
        subjects.append(_Subject(spec, kind, reply_format))
    return subjects


class _Report(logging.Handler):
    """Prints lines as it goes, or JSON at the end. It also takes down the engine's warnings."""

    def __init__(self, machine: dict[str, Any], *, as_json: bool) -> None:
        super().__init__(logging.WARNING)
        self.passed = True
        self._machine, self._as_json = machine, as_json
        self._began = time.monotonic()
        self._models: list[dict[str, Any]] = []
        self._warnings: list[str] = []
        self._say(f"{machine['name']} ({machine['device']}), {machine['dtype']}")
        self._say(", ".join(f"{name} {v}" for name, v in machine["versions"].items() if v))

    def __enter__(self) -> Self:
        logging.getLogger("pharia_host.engine").addHandler(self)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        logging.getLogger("pharia_host.engine").removeHandler(self)
        self.passed &= error is None
        seconds = round(time.monotonic() - self._began)
        self._say(f"\n{'Passed' if self.passed else 'FAILED'}, in {seconds} s.")
        if self._as_json:
            head = {"version": _REPORT_VERSION, "passed": self.passed, "seconds": seconds}
            body = {"machine": self._machine, "models": self._models, "warnings": self._warnings}
            click.echo(json.dumps(head | body, indent=2))

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings.append(self.format(record))
        self._say(f"  warning  {self._warnings[-1]}")

    def begin(self, name: str) -> None:
        self._models.append({"name": name, "findings": []})
        self._say(f"\n{name}")

    def describe(self, subject: _Subject, info: "ModelInfo", way: str) -> None:
        stored = "GGUF" if subject.spec.gguf else "safetensors"
        if replies := subject.reply_format(info):
            stored += f", with replies in the format '{replies}'"
        for name, fact in {"kind": subject.kind, "format": stored, "way": way}.items():
            self._models[-1][name] = fact
            self._say(f"  {name:9}{fact}")

    def add(self, finding: "Finding") -> None:
        self._models[-1]["findings"].append(asdict(finding))
        self.passed &= finding.status != "FAILED"
        self._say(f"  {finding.status:9}{finding.check}: {finding.text}")

    def _say(self, line: str) -> None:
        if not self._as_json:
            click.echo(line)
