"""`pharia-host store`."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import read_settings, settings_options

if TYPE_CHECKING:
    from ..store.tables import StoreTables

_PAGE = 1000


@contextmanager
def _open(
    flags: dict[str, Any], namespace: str | None = None, *keys: str, write: str | None = None
) -> Iterator["StoreTables"]:
    """`write` names a command that changes the store, for the audit log."""
    from ..calls.audit import AuditLog
    from ..store.service import check_name
    from ..store.tables import StoreTables

    for key in filter(None, keys):
        check_name(key, "key")
    settings = read_settings(**flags)
    audit = AuditLog(settings.audit_log if write else None)
    with closing(StoreTables(settings)) as tables:
        # Or a wrong --data-dir would look like a customer who has been erased.
        if namespace is not None and namespace not in (known := tables.namespaces()):
            raise click.ClickException(
                f"This store has no namespace '{namespace}' (it has: {', '.join(known) or 'none'})."
                " Check the name, and give the host's --data-dir or --config."
            )
        with audit.command("store", command=write, namespace=namespace):
            yield tables


def _print(text: str) -> None:
    """A key or a value may hold any character, and must not drive the terminal or add a line."""
    escaped = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda c: f"\\u{ord(c[0]):04x}", text)
    click.echo(escaped.encode())


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"


@click.group()
def store() -> None:
    """Manage the values that skills keep. A host may be running, but need not be."""


@store.command("list")
@click.argument("namespace", required=False)
@click.argument("prefix", default="")
@click.option("--after", metavar="KEY", default="", help="Begin behind this key.")
@click.option("--limit", type=click.IntRange(min=1), help="Print at most this many.")
@click.option("--json", "as_json", is_flag=True, help="Print each key with its value.")
@settings_options
def list_(
    namespace: str | None, prefix: str, after: str, limit: int | None, as_json: bool, **flags: Any
) -> None:
    """Print the keys of NAMESPACE that begin with PREFIX, or else the namespaces."""
    with _open(flags, namespace, prefix, after) as tables:
        if namespace is None:
            for name in tables.namespaces():
                _print(name)
            return
        for key in islice(_keys(tables, namespace, prefix, after), limit):
            if not as_json:
                _print(key)
            elif (value := tables.read(namespace, key)) is not None:
                _print(f'{{"key":{json.dumps(key, ensure_ascii=False)},"value":{value}}}')


def _keys(tables: "StoreTables", namespace: str, prefix: str, after: str) -> Iterator[str]:
    while page := tables.keys(namespace, prefix, after, _PAGE):
        yield from page
        after = page[-1]


@store.command()
@click.argument("namespace")
@click.argument("key")
@settings_options
def get(namespace: str, key: str, **flags: Any) -> None:
    """Print the value of KEY as JSON."""
    with _open(flags, namespace, key) as tables:
        if (value := tables.read(namespace, key)) is None:
            raise click.ClickException(f"The namespace '{namespace}' has no value for {key!r}.")
        _print(value)


@store.command()
@click.argument("namespace")
@click.argument("keys", metavar="[KEY]...", nargs=-1)
@click.option("--prefix", "prefixes", multiple=True, help="All keys that begin with this.")
@click.option(
    "--approvals-of", "callers", metavar="CALLER", multiple=True, help="All that they asked for."
)
@settings_options
def delete(
    namespace: str,
    keys: tuple[str, ...],
    prefixes: tuple[str, ...],
    callers: tuple[str, ...],
    **flags: Any,
) -> None:
    """Erase values by their keys or by a prefix, in one transaction."""
    from ..store.approvals import owned_by

    # An empty prefix is most likely a variable that is not set, and would erase everything.
    if not (given := [*keys, *prefixes, *callers]) or "" in given:
        raise click.UsageError("Give a KEY, a --prefix or --approvals-of, and none that is empty.")
    with _open(flags, namespace, *given, write="store delete") as tables:
        erased = tables.erase(namespace, keys, [*prefixes, *map(owned_by, callers)])
        click.echo(f"Deleted {_entries(erased)}.")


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
    with _open(flags, write="store restore") as tables:
        click.echo(f"Restored {_entries(tables.restore(file))}.")
