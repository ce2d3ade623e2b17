"""`pharia-host index`. Results go to standard output, and progress and problems to the other."""

import asyncio
import dataclasses
import json
import sys
import textwrap
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from .options import Command, read_settings, settings_options

if TYPE_CHECKING:
    from ..documents.entries import Collection
    from ..documents.service import Documents

_PAGE = 1000
_SECONDS_BETWEEN_LINES = 5

Result = TypeVar("Result")


def _progress_bar(title: str, every: float = 0) -> AbstractContextManager[Any]:
    # Late, since it brings the whole SDK, which `--help` does not need.
    from pharia_skill.cli.progress import progress_bar

    return progress_bar(title, every)


def _collection(context: object, parameter: object, given: str | None) -> "Collection | None":
    from ..documents.entries import Collection

    if given is None:
        return None
    namespace, _, name = given.removesuffix("/").partition("/")
    if not namespace or not name or "/" in name:
        raise click.BadParameter(f"'{given}' is not of the form my-team/handbook")
    return Collection(namespace, name)


def _json(context: object, parameter: object, given: str | None) -> Any:
    try:
        return None if given is None else json.loads(given)
    except ValueError as error:
        raise click.BadParameter(f"it is not valid JSON ({error})") from None


def _encoding(context: object, parameter: object, given: str | None) -> str | None:
    try:
        b"text".decode(given or "ascii", "replace")
    except (LookupError, ValueError):
        raise click.BadParameter(f"'{given}' is no encoding, as windows-1252 is") from None
    return given


def _collection_argument(command: Command) -> Command:
    add = click.argument("collection", metavar="NAMESPACE/COLLECTION", callback=_collection)
    return add(command)


def _run(
    flags: dict[str, Any], work: Callable[["Documents"], Awaitable[Result]], **write: str
) -> Result:
    """`write` is what the audit log says of a command that changes the index."""
    from ..calls.audit import AuditLog
    from ..documents.service import Documents
    from ..inference.service import Inference
    from ..telemetry import configure_logging

    async def main() -> Result:
        async with AsyncExitStack() as stack:
            # It is never started, so the only model that loads is one that is asked to embed.
            inference = Inference(settings)
            stack.push_async_callback(inference.close)
            documents = Documents(settings, inference)
            stack.push_async_callback(documents.close)
            return await work(documents)

    settings = read_settings(**flags)
    configure_logging("warning", "text")
    with AuditLog(settings.audit_log if write else None).command("index", **write) as line:
        result = asyncio.run(main())
        if isinstance(result, Counter):
            line |= {"outcome": "failed" if result["failed"] else "ok", **result}
        return result


def _say(text: str, *, err: bool = False) -> None:
    """Documents and their names come from anywhere, and must not drive the terminal."""
    from ..telemetry import without_control_codes

    stream = sys.stderr if err else sys.stdout
    # While a bar shows, the stream is a stand-in without an encoding.
    encoding = stream.encoding or "utf-8"
    encoded = without_control_codes(text).encode(encoding, errors="backslashreplace")
    print(encoded.decode(encoding), file=stream)


def _warn(text: str) -> None:
    _say(text, err=True)


def _print_json(value: Any) -> None:
    from pharia_skill.csi.wire import dumps

    # As bytes, since JSON is UTF-8 whatever the locale says.
    click.echo(dumps(value).encode())


@click.group()
def index() -> None:
    """Manage the documents that skills search. A host may be running, but need not be."""


@index.command()
@_collection_argument
@click.argument(
    "paths",
    metavar="PATH...",
    nargs=-1,
    required=True,
    type=click.Path(path_type=Path, readable=False),
)
@click.option("--metadata", metavar="JSON", callback=_json, help="Fields for every document.")
@click.option("--prune", is_flag=True, help="Remove the documents whose files have gone from PATH.")
@click.option("--allow-empty", is_flag=True, help="With --prune: also from a folder that is empty.")
@click.option("--replace", is_flag=True, help="Also replace documents that came from other files.")
@click.option(
    "--encoding",
    metavar="NAME",
    callback=_encoding,
    help="The encoding of text files that are not Unicode. Without it, it is guessed.",
)
@settings_options
def add(
    collection: "Collection",
    paths: tuple[Path, ...],
    metadata: Any,
    prune: bool,
    allow_empty: bool,
    replace: bool,
    encoding: str | None,
    **flags: Any,
) -> None:
    """Add files and folders: text, Markdown, HTML, PDF, Word, Excel, PowerPoint, CSV, JSON Lines.

    A document is named by its path below the folder. Unchanged ones are skipped. If a file cannot
    be read, or another folder's document has its name, the rest go in and the exit status is 1.
    """
    from ..documents.ingestion import FileIngestion

    if not isinstance(metadata, dict | None):
        raise click.BadParameter('give an object, such as {"year": 2030}', param_hint="--metadata")
    options = (metadata, encoding, prune, replace, allow_empty)
    with _progress_bar("Adding files", _SECONDS_BETWEEN_LINES) as show:
        counts = _run(
            flags,
            lambda documents: FileIngestion(documents, collection, _warn, show, *options).run(
                paths
            ),
            command="index add",
            collection=str(collection),
        )
    outcomes = ["added", "replaced", "unchanged", *["removed"] * prune]
    outcomes += ["failed"] * bool(counts["failed"])
    _say(f"{collection}: {', '.join(f'{counts[word]:,} {word}' for word in outcomes)}")
    if counts["failed"]:
        raise click.exceptions.Exit(1)


@index.command("list")
@click.argument(
    "collection", metavar="[NAMESPACE/COLLECTION]", required=False, callback=_collection
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines, with the metadata.")
@settings_options
def list_(collection: "Collection | None", as_json: bool, **flags: Any) -> None:
    """List the collections, or the documents of one."""
    from pharia_skill.csi.wire import encode

    from ..documents.ingestion import counted

    async def list_documents(documents: "Documents", collection: "Collection") -> None:
        after = ""
        while page := await documents.listing(collection, after, _PAGE):
            for listed in page:
                _print_json(encode(listed)) if as_json else _say(listed.name)
            after = page[-1].name

    if collection is not None:
        _run(flags, lambda documents: list_documents(documents, collection))
        return
    if not (summaries := _run(flags, lambda documents: documents.summaries())):
        _warn("There are no collections. Make one with `pharia-host index add`.")
    for summary in summaries:
        if as_json:
            fields = dataclasses.asdict(summary)
            for recipe in fields["indexes"].values():
                del recipe["fingerprint"]
            _print_json(fields)
        else:
            size = counted(summary.documents, "document")
            indexes = ", ".join(f"{name} ({r.model})" for name, r in summary.indexes.items())
            name = f"{summary.namespace}/{summary.collection}"
            _say(f"{name}  {size}  indexes: {indexes or 'none built'}")


@index.command()
@_collection_argument
@click.argument("query", nargs=-1, required=True)
@click.option("--index", "index_name", default="default", show_default=True, metavar="NAME")
@click.option("--max-results", "-n", type=click.IntRange(1), default=5, show_default=True)
@click.option(
    "--mode",
    type=click.Choice(["semantic", "keyword", "hybrid"]),
    default="semantic",
    show_default=True,
    help="Match by meaning, by words, or by both.",
)
@click.option("--rerank", metavar="ALIAS", help="A cross-encoder that scores the best hits again.")
@click.option("--min-score", type=float, help="The least score. A semantic one is from -1 to 1.")
@click.option(
    "--filters",
    metavar="JSON",
    callback=_json,
    help='Such as [{"with": [{"metadata": {"field": "year", "greater_than": 2020}}]}].',
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
@settings_options
def search(
    collection: "Collection",
    query: tuple[str, ...],
    index_name: str,
    max_results: int,
    mode: str,
    rerank: str | None,
    min_score: float | None,
    filters: Any,
    as_json: bool,
    **flags: Any,
) -> None:
    """Show the passages that best match QUERY."""
    from pharia_skill.csi.document_index import SearchRequest
    from pharia_skill.csi.wire import decode, encode

    from ..caller import Caller

    request = {
        "index_path": {
            "namespace": collection.namespace,
            "collection": collection.name,
            "index": index_name,
        },
        "query": " ".join(query),
        "max_results": max_results,
        "mode": mode,
        "rerank": rerank,
        "min_score": min_score,
        "filters": [filters] if isinstance(filters, dict) else filters,
    }
    asked = decode(SearchRequest, request)
    with _progress_bar("Searching"):
        hits = _run(flags, lambda documents: documents.search(asked, Caller()))
    if not hits:
        _warn("Nothing was found.")
    for hit in hits:
        if as_json:
            _print_json(encode(hit))
        else:
            place = f"characters {hit.start.position}-{hit.end.position}"
            place = f"page {hit.page}, {place}" if hit.page else place
            where = " > ".join([hit.document_path.name, *hit.headings])
            _say(f"{hit.score:.3f}  {where}  ({place})")
            _say(textwrap.indent(hit.content, "    ") + "\n")


@index.command()
@_collection_argument
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Remove the whole collection.")
@click.option(
    "--index",
    "index_name",
    metavar="NAME",
    help="Remove only this index's vectors. Its next use builds it again.",
)
@settings_options
def remove(
    collection: "Collection",
    names: tuple[str, ...],
    everything: bool,
    index_name: str | None,
    **flags: Any,
) -> None:
    """Remove documents by name, a whole collection, or an index's vectors."""
    from ..documents.ingestion import counted

    async def work(documents: "Documents") -> None:
        if names:
            await documents.remove(collection, names)
            _say(f"Removed {counted(len(set(names)), 'document')} from {collection}.")
        elif (name := index_name) is not None:
            await documents.remove_index(collection, name)
            _say(f"Removed the vectors of '{name}' from {collection}. The documents are kept.")
        else:
            await documents.remove_collection(collection)
            _say(f"Removed {collection}.")
        await documents.build_graphs(collection)

    if [bool(names), everything, index_name is not None].count(True) != 1:
        raise click.UsageError("Give either the names of documents, or --all, or --index NAME.")
    _run(flags, work, command="index remove", collection=str(collection))


@index.command()
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@settings_options
def backup(file: Path, **flags: Any) -> None:
    """Write all collections to FILE, as they are at one moment."""
    with _progress_bar("Backing up"):
        _run(flags, lambda documents: documents.back_up(file))
    _say(f"Wrote {file}.")


@index.command()
@click.argument("file", type=click.Path(path_type=Path, exists=True, dir_okay=False))
@settings_options
def restore(file: Path, **flags: Any) -> None:
    """Replace all collections by those of the backup FILE."""
    from ..documents.ingestion import counted

    with _progress_bar("Restoring"):
        summaries = _run(flags, lambda documents: documents.restore(file), command="index restore")
    size = counted(sum(summary.documents for summary in summaries), "document")
    _say(f"Restored {size} in {counted(len(summaries), 'collection')}.")
