"""Adding many documents or whole folders, in steps, so that a bad one does not cost the others."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from pharia_skill.csi.document_index import Document, JsonSerializable

from ..caller import Caller
from ..errors import InvalidRequest, TooLarge
from ..files.readers import SUFFIXES
from ..files.text import FileContent, Unreadable
from .entries import Collection, check_collection, entry_of
from .pruning import Scope, scope_of
from .service import Documents, Outcome
from .sources import Files, Found, find_files

# A step fills the model's batch, yet ends soon enough to show progress.
_STEP_DOCUMENTS = 128
_STEP_CHARACTERS = 50_000


@dataclass(frozen=True)
class IngestionReport:
    """What became of one document. `progress` is how much of the job is done, from 0 to 1."""

    found: Found
    outcome: Outcome | Literal["failed"]
    progress: float
    problem: str | None = None

    @property
    def guessed_encoding(self) -> str | None:
        content = self.found.content
        return content.guessed_encoding if isinstance(content, FileContent) else None


@dataclass(frozen=True)
class FileIngestion:
    """Adds files and folders as `index add` does, whose flags the options are."""

    documents: Documents
    collection: Collection
    warn: Callable[[str], None]
    show_progress: Callable[[str, float | None], None]
    metadata: Mapping[str, JsonSerializable] | None = None
    encoding: str | None = None
    prune: bool = False
    replace: bool = False
    allow_empty: bool = False

    async def run(self, paths: Sequence[Path]) -> Counter[str]:
        """Gives the number of documents with each outcome, and of those `removed`."""
        files = find_files(paths)
        scope = await scope_of(self.documents, self.collection, files, self.encoding, self.replace)
        self._warn_of_left_out(files)
        if not files.wanted and not (self.prune and self.allow_empty and scope.stored):
            raise InvalidRequest(f"Found no file that ends in {', '.join(SUFFIXES)}.")
        counts, found, failed = await self._add(files, scope)
        if self.prune:
            counts["removed"] = await self._remove(scope.gone(found, failed, self.allow_empty))
        if found:
            built: Counter[str] = Counter()
            async for index, count in self.documents.complete(self.collection, Caller()):
                built[index] += count
                self.show_progress(f"Building '{index}': {counted(built[index], 'document')}", None)
            self.show_progress("Preparing for searches", None)
            await self.documents.build_graphs(self.collection)
        return counts

    def _warn_of_left_out(self, files: Files) -> None:
        if ignored := files.ignored:
            shown = ", ".join(map(str, ignored[:5])) + ", ..." * (len(ignored) > 5)
            self.warn(f"Left out {counted(len(ignored), 'file')} of other kinds: {shown}")
        if self.prune and not self.allow_empty:
            for folder in (root for root, found in files.folders.items() if not found):
                self.warn(
                    f"Pruned nothing from {folder}, which has no documents and may not be mounted. "
                    "If it is meant to be empty, give --allow-empty."
                )

    def _warn_of_scanned_pages(self, found: Found) -> None:
        if isinstance(found.content, FileContent) and (pages := found.content.scanned_pages):
            self.warn(
                f"Left out {counted(len(pages), 'page')} of {found.origin} with an image and no "
                f"text: {', '.join(map(str, pages))}. "
                + (
                    f"OCR did not run: {why}."
                    if (why := found.content.why_unread)
                    else "OCR finds none."
                )
            )

    async def _add(
        self, files: Files, scope: Scope
    ) -> tuple[Counter[str], dict[str, Path], set[Path]]:
        """Gives the outcomes, the file of each document that is in, and the files that failed."""
        counts, found = Counter[str](), dict[str, Path]()
        failed, guessed = set[Path](), set[Path]()
        owner = (lambda found: None) if self.replace else scope.other_owner
        reading = files.read(self.encoding)
        reports = ingest(self.documents, self.collection, reading, Caller(), self.metadata, owner)
        async with aclosing(reports):
            async for report in reports:
                counts[report.outcome] += 1
                file = report.found.source.file if report.found.source else Path()
                if report.problem:
                    failed.add(file)
                    self.warn(f"Not added: {report.found.origin}: {report.problem}.")
                else:
                    found[report.found.name] = file
                    self._warn_of_scanned_pages(report.found)
                if report.guessed_encoding and file not in guessed:
                    guessed.add(file)
                    self.warn(
                        f"Read {file} as {report.guessed_encoding}, which is a guess. "
                        "If that is wrong, add it again with --encoding NAME."
                    )
                self.show_progress(counted(counts.total(), "document"), report.progress)
        return counts, found, failed

    async def _remove(self, names: Sequence[str]) -> int:
        if names:
            await self.documents.remove(self.collection, names)
        for name in names:
            self.warn(f"Removed: {name}")
        total = sum(
            summary.documents
            for summary in await self.documents.summaries()
            if Collection(summary.namespace, summary.collection) == self.collection
        )
        if unknown := total - len(await self.documents.files(self.collection)):
            self.warn(
                f"Kept {counted(unknown, 'document')} with no known file: from a request, or from "
                "an earlier release. `pharia-host index remove` removes one by its name."
            )
        return len(names)


async def ingest(
    documents: Documents,
    collection: Collection,
    found: Iterable[Found],
    caller: Caller,
    metadata: Mapping[str, JsonSerializable] | None = None,
    other_owner: Callable[[Found], Path | None] = lambda found: None,
) -> AsyncGenerator[IngestionReport, None]:
    """`found` may block. `metadata` is added to every document's own, which wins a clash.

    A document whose name has an `other_owner` does not replace the stored one.
    """
    check_collection(collection)
    steps = _steps(collection, found, metadata or {})
    progress = 0.0
    while step := await asyncio.to_thread(next, steps, None):
        owners = {n: other_owner(i) for n, (i, r) in enumerate(step) if isinstance(r, Document)}
        good = [
            (i, r) for n, (i, r) in enumerate(step) if isinstance(r, Document) and not owners[n]
        ]
        outcomes = iter(await documents.add(collection, [result for _, result in good], caller))
        if files := {item.name: item.source for item, _ in good if item.source}:
            await documents.set_files(collection, files)
        for number, (item, result) in enumerate(step):
            progress = min(1.0, progress + item.weight)
            if isinstance(result, str):
                yield IngestionReport(item, "failed", progress, result)
            elif not (owner := owners[number]):
                yield IngestionReport(item, next(outcomes), progress)
            elif await documents.has_text(collection, item):
                yield IngestionReport(item, "unchanged", progress)
            else:
                problem = (
                    f"its name '{item.name}' is taken by a document from {owner}; rename one, add "
                    "the folder that holds both, or give --replace if this one is to take its place"
                )
                yield IngestionReport(item, "failed", progress, problem)


def _steps(
    collection: Collection, found: Iterable[Found], metadata: Mapping[str, JsonSerializable]
) -> Iterator[list[tuple[Found, Document | str]]]:
    origins: dict[str, str] = {}
    step: list[tuple[Found, Document | str]] = []
    characters = 0
    for item in found:
        result = _checked(collection, item, metadata)
        if isinstance(result, Document) and item.name in origins:
            result = (
                f"its name '{item.name}' is taken by {origins[item.name]}; "
                "rename one, or add the folder that holds both"
            )
        if isinstance(result, Document):
            origins[item.name] = item.origin
            characters += len(result.text)
        step.append((item, result))
        if len(step) >= _STEP_DOCUMENTS or characters >= _STEP_CHARACTERS:
            yield step
            step, characters = [], 0
    if step:
        yield step


def _checked(
    collection: Collection, item: Found, metadata: Mapping[str, JsonSerializable]
) -> Document | str:
    """The document, or why it cannot be stored."""
    content = item.content
    if isinstance(content, Unreadable):
        return str(content)
    if metadata:
        if not isinstance(content.metadata, dict | None):
            return "its metadata is not an object, so no fields can be added to it"
        content = FileContent(content.items, {**metadata, **(content.metadata or {})})
    try:
        document = content.document(collection.namespace, collection.name, item.name)
        entry_of(document)
    except (InvalidRequest, TooLarge) as error:
        return str(error).removesuffix(".")
    except ValidationError:
        return "its metadata is nested too deeply"
    return document


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
