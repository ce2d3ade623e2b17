"""`pharia-host store`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import read_settings, settings_options

if TYPE_CHECKING:
    from ..store.tables import StoreTables


def _open(flags: dict[str, Any]) -> "closing[StoreTables]":
    from ..store.tables import StoreTables

    return closing(StoreTables(read_settings(**flags)))


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"


@click.group()
def store() -> None:
    """Manage the values that skills keep. A host may be running, but need not be."""


@store.command()
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@settings_options
def backup(file: Path, **flags: Any) -> None:
    """Write all namespaces to FILE, as they are at one moment."""
    with _open(flags) as tables:
        click.echo(f"Wrote {_entries(tables.back_up(file))} to {click.format_filename(file)}.")


@store.command()
@click.argument("file", type=click.Path(path_type=Path, exists=True, dir_okay=False))
@settings_options
def restore(file: Path, **flags: Any) -> None:
    """Replace all namespaces by those of the backup FILE."""
    with _open(flags) as tables:
        click.echo(f"Restored {_entries(tables.restore(file))}.")
