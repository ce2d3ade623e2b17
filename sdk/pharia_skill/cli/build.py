"""`pharia-skill build`."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .. import tuning
from ..build import BuildError
from ..definition import Kind
from ..disk import atomic_write
from .progress import progress_bar
from .registry import publish, variables

if TYPE_CHECKING:
    from ..build.component import Target
    from ..build.discovery import SkillSource

_KINDS: dict[str | None, Kind] = {"skill": "function", "message-stream-skill": "message_stream"}


@click.command()
@click.argument("skill", metavar="MODULE_OR_PATH")
@click.option("--all", "every", is_flag=True, help="Build each skill in a folder or a package.")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, readable=False),
    help="The file to write, or a folder for it.  [default: ./NAME.wasm]",
)
@click.option(
    "--target",
    type=click.Choice(["local", "pharia"]),
    default="local",
    show_default=True,
    help="`pharia` also runs on PhariaEngine, and has only what that offers.",
)
@click.option(
    "-p",
    "--source-path",
    "source_paths",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Another folder with the skill's modules. Repeatable.",
)
@click.option(
    "--skill-type",
    type=click.Choice(["skill", "message-stream-skill"]),
    help="The kind of skill.  [default: that of its decorator]",
)
@click.option(
    "--interactive/--no-interactive",
    default=True,
    help="On a terminal, offer to publish the component if SKILL_REGISTRY is set.",
)
@click.option(
    "--unstable/--no-unstable",
    expose_value=False,
    help="Has no effect, since no part of the interface is unstable.",
)
@click.option("-v", "--verbose", is_flag=True, help="Show the traceback if importing it fails.")
def build(
    skill: str,
    every: bool,
    output: Path | None,
    target: "Target",
    source_paths: tuple[Path, ...],
    skill_type: str | None,
    interactive: bool,
    verbose: bool,
) -> None:
    """Compile a skill to a WebAssembly component.

    The skill is a file (haiku.py), a package's folder, or a module's name (skills.haiku).
    """
    from ..build import discovery

    if not every:
        with _explained(verbose):
            source = discovery.find(skill, _KINDS.get(skill_type), source_paths)
        destination = _destination(output, source.name)
        _build(source, destination, target, verbose)
        if interactive and sys.stdin.isatty() and sys.stdout.isatty():
            _offer_to_publish(destination)
        return
    if skill_type or (output and (output.suffix == ".wasm" or output.is_file())):
        raise click.UsageError("With --all, --output is a folder, and there is no --skill-type.")
    with _explained(verbose):
        sources = discovery.find_all(skill, source_paths)
    failed = []
    for source in sources:
        try:
            _build(source, (output or Path()) / f"{source.name}.wasm", target, verbose)
        except click.ClickException as error:
            click.echo(f"Error in {source.name}: {error.message}", err=True)
            failed.append(source.name)
    if failed:
        raise click.ClickException(
            f"{len(failed)} of {len(sources)} skills did not build: {', '.join(failed)}."
        )


def _build(source: "SkillSource", destination: Path, target: "Target", verbose: bool) -> None:
    from ..build import collection, component

    started = time.monotonic()
    with _explained(verbose):
        tuned = _tuning(source.tuning)
        sources = collection.collect(source)
        with progress_bar(f"Building {source.name}") as show:
            built = component.build(sources, target, lambda step: show(step, None))
    for warning in built.warnings:
        click.echo(f"Warning: {warning}", err=True)
    _place(built.path, tuning.as_sections(tuned), destination)
    click.echo(
        f"Built {destination} ({source.kind.replace('_', ' ')}, target {target}, "
        f"{destination.stat().st_size / 1e6:.1f} MB) in {time.monotonic() - started:.1f} s"
    )
    if tuned:
        click.echo(f"It carries the tuning in {source.tuning.name}.")
    if tuned and target == "pharia":
        click.echo("Warning: only pharia-host uses a tuning. PhariaEngine ignores it.", err=True)


def _tuning(folder: Path) -> tuning.TuningFiles:
    try:
        tuning.scorecard_of(files := tuning.read_folder(folder))
    except tuning.BadTuning as error:
        raise BuildError(
            f"The tuning in {folder} cannot be used: {error}. Tune again, or delete the folder."
        ) from None
    return files


@contextmanager
def _explained(verbose: bool) -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        if details := error.details or (error.traceback if verbose else ""):
            click.echo(f"{details.rstrip()}\n", err=True)
        raise click.ClickException(str(error)) from None
    except OSError as error:
        raise click.ClickException(f"Cannot read {error.filename}: {error.strerror}.") from None


def _destination(output: Path | None, name: str) -> Path:
    if output is None or output.is_dir():
        return (output or Path()) / f"{name}.wasm"
    if output.suffix != ".wasm":
        raise click.BadParameter(
            f"'{output}' is neither an existing folder nor a name that ends in .wasm.",
            param_hint="--output",
        )
    return output


def _place(built: Path, appended: bytes, destination: Path) -> None:
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with built.open("rb") as source, atomic_write(destination) as file:
            shutil.copyfileobj(source, file)
            file.write(appended)
    except OSError as error:
        raise click.ClickException(f"Cannot write {destination}: {error.strerror}.") from None


def _offer_to_publish(component: Path) -> None:
    registry = variables().get("SKILL_REGISTRY")
    if registry and click.confirm(f"Publish it to {registry}?"):
        name = click.prompt("Name", default=component.stem)
        tag = click.prompt("Tag", default="latest")
        arguments = [f"--name={name}", f"--tag={tag}", "--", str(component)]
        with publish.make_context("publish", arguments) as context:
            publish.invoke(context)
