"""`pharia-host call`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import host_options, read_settings

if TYPE_CHECKING:
    from ..config.settings import Settings


def _fields(context: object, option: object, given: tuple[str, ...]) -> list[tuple[str, Path]]:
    pairs = [entry.partition("=")[::2] for entry in given]
    if not all(map(all, pairs)):
        raise click.BadParameter("write FIELD=PATH, such as scan=receipt.pdf")
    return [(name, Path(path.removeprefix("@")).expanduser()) for name, path in pairs]


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--input",
    "given",
    metavar="JSON",
    help="The input: JSON, @FILE, or - for standard input. By default standard input, or else {}.",
)
@click.option(
    "--file",
    "paths",
    multiple=True,
    metavar="FIELD=PATH",
    callback=_fields,
    help="Give a file as this field of the input. Repeatable.",
)
@host_options
def call(file: Path, given: str | None, paths: list[tuple[str, Path]], **flags: Any) -> None:
    """Run one call of FILE (a .wasm, a .py or a package) in the sandbox, with no server.

    The output goes to standard output; prints, reasoning and tool calls go to standard error.
    """
    import asyncio

    from pharia_skill.csi.subschemas import SchemaPlace
    from pharia_skill.csi.wire import dumps

    from ..calls.inputs import read_file, with_parts, with_paths_read
    from ..json_text import parse_json
    from ..telemetry import log_for_a_command

    log_for_a_command()
    settings = read_settings(**flags)
    input = _read_input(given)
    limits = settings.limits
    parsed = parse_json(input, limits, "The input")
    files = [(name, read_file(path, limits)) for name, path in paths]
    folder = Path(given[1:]).expanduser().parent if given and given[0] == "@" else Path()

    def with_files(schema: dict[str, Any] | None) -> bytes:
        place = SchemaPlace.of(schema)
        whole = with_parts(
            with_paths_read(parsed, place, folder, lambda path: read_file(path, limits)),
            files,
            place,
            limits,
        )
        return input if whole == parsed else dumps(whole).encode()

    asyncio.run(_call(settings, file, with_files))


def _read_input(given: str | None) -> bytes:
    import json

    if given == "-" or (given is None and not sys.stdin.isatty()):
        data = sys.stdin.buffer.read() or (b"" if given else b"{}")
    elif given and given.startswith("@"):
        try:
            data = Path(given[1:]).expanduser().read_bytes()
        except OSError as error:
            raise click.ClickException(f"Cannot read {given[1:]}: {error.strerror}.") from None
    else:
        data = ("{}" if given is None else given).encode(errors="surrogateescape")
    try:
        # Windows tools save JSON with a byte order mark, or as UTF-16.
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeError:
        raise click.ClickException("The input is not UTF-8 or UTF-16 text.") from None


async def _call(settings: "Settings", file: Path, make_input: Callable[[Any], bytes]) -> None:
    from contextlib import aclosing, suppress

    from ..app import open_local_run
    from ..calls.call import Call
    from ..errors import HostError

    try:
        async with open_local_run(settings, file) as run:
            schema = None
            with suppress(HostError):  # A skill that cannot describe itself may still run.
                schema = (await run.runner.metadata(run.target)).input_schema
            events = run.runner.stream(
                run.target, make_input(schema), {"tool", "print"}, Call(admin=True)
            )
            async with aclosing(events):
                async for name, data in events:
                    _show(name, data)
    except HostError as error:
        _write(error.traceback, err=True)
        raise


def _show(name: str, data: dict[str, Any]) -> None:
    from pharia_skill.csi.wire import dumps

    match name, data.get("type"):
        case "result", _:
            _write(dumps(data["output"]) + "\n")
        case "message", "append":
            _write(data["text"])
        case "message", "end":
            _write("\n" if data["payload"] is None else f"\n{dumps(data['payload'])}\n")
        case "reasoning" | "print", _:
            _write(data["text"], err=True)
        case "tool", "begin":
            _write(f"[calling {data['name']}]\n", err=True)
        case "tool", "error":
            _write(f"[{data['name']} failed: {data['message']}]\n", err=True)


def _write(text: str, *, err: bool = False) -> None:
    from ..telemetry import without_control_codes

    if (sys.stderr if err else sys.stdout).isatty():
        text = without_control_codes(text)
    click.echo(text, nl=False, err=err, color=True)
