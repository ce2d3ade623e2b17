"""Which stored documents belong to the folders that are being added, and which of them have gone.

A folder that is missing or empty may be a disk that is not mounted. So its documents are replaced
or removed only where there is evidence that it was moved.
"""

import asyncio
import dataclasses
import os
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .entries import Collection
from .service import Documents
from .sources import Files, Found, SourceFile, holds_records


@dataclass(frozen=True)
class Scope:
    """`stored` has each document's source before `files` are added."""

    stored: Mapping[str, SourceFile]
    files: Files
    moved: Set[Path]
    """The places from which the given folders were moved."""

    def other_owner(self, found: Found) -> Path | None:
        """The file of the stored document of that name, unless `found` may take its place."""
        if (source := self.stored.get(found.name)) is None:
            return None
        file = source.file
        if (found.source and found.source.file == file) or not self.moved.isdisjoint(file.parents):
            return None
        if _is_missing(file):
            ours = any(self.files.folders.get(folder) for folder in file.parents)
            deleted = not _is_unmounted(source) if ours else not _is_empty(file.parent)
            return None if deleted else file
        # A record may go from one of the given files to another.
        return None if file in self._given and holds_records(file.name) else file

    def gone(self, found: Mapping[str, Path], failed: Set[Path], allow_empty: bool) -> list[str]:
        """`found` has the file of each document that `files` gave."""
        roots = {root for root, files in self.files.folders.items() if files or allow_empty}
        read_whole = {file for file in found.values() if holds_records(file.name)} - failed

        def has_gone(source: SourceFile) -> bool:
            file = source.file
            if file in read_whole or not self.moved.isdisjoint(file.parents):
                return file in read_whole or self._new_place(file).isdisjoint(failed)
            if roots.isdisjoint(file.parents) or file in failed or not _is_missing(file):
                return False
            return allow_empty or not _is_unmounted(source)

        return sorted(
            name for name, own in self.stored.items() if name not in found and has_gone(own)
        )

    def _new_place(self, file: Path) -> set[Path]:
        below = [file.relative_to(old) for old in self.moved if old in file.parents]
        return {root / path for root in self.files.folders for path in below}

    @cached_property
    def _given(self) -> set[Path]:
        return {source.file for source in self.files.sources.values()}


async def scope_of(
    documents: Documents, collection: Collection, files: Files, encoding: str | None, replace: bool
) -> Scope:
    """A folder has moved if its very files are elsewhere now.

    Equal texts may also be those of a sibling, such as the next version's, so they count only if
    the user has agreed to `replace` other folders' documents.
    """
    stored = await documents.files(collection)
    by_name: dict[str, set[SourceFile]] = defaultdict(set)
    for source in stored.values():
        by_name[source.file.name].add(source)
    moved = set()
    for root, paths in files.folders.items():
        # For each place that is now vacant, the files that once lay there at the same path.
        twins: dict[Path, dict[Path, SourceFile]] = defaultdict(dict)
        for path in paths:
            below = files.sources[path].file.relative_to(root).parts
            for old in by_name.get(path.name, ()):
                if below and old.file.parts[1:][-len(below) :] == below:
                    twins[old.file.parents[len(below) - 1]][path] = old
        for place, pairs in twins.items():
            if place != root and _is_empty(place):
                own = {name for name, source in stored.items() if place in source.file.parents}
                wanted = [(path, name) for path, name in files.wanted if path in pairs]
                same = dataclasses.replace(files, wanted=wanted)
                if any(
                    old.identity and old.identity == files.sources[path].identity
                    for path, old in pairs.items()
                ) or (replace and await _holds_most(documents, collection, own, same, encoding)):
                    moved.add(place)
    return Scope(stored, files, moved)


async def _holds_most(
    documents: Documents,
    collection: Collection,
    names: Set[str],
    files: Files,
    encoding: str | None,
) -> bool:
    """Whether `files` give more than half of these documents unchanged, as a checkout does."""
    reading, same = files.read(encoding), set[str]()
    while 2 * len(same) <= len(names):
        if (found := await asyncio.to_thread(next, reading, None)) is None:
            return False
        if found.name in names and await documents.has_text(collection, found):
            same.add(found.name)
    return True


def _is_unmounted(source: SourceFile) -> bool:
    """Whether a missing file's own disk, or the target of a link above it, is away."""
    nearest = next(folder for folder in source.file.parents if not _is_missing(folder))
    return (source.mounted or nearest.is_symlink()) and _is_empty(nearest)


def _is_missing(path: Path) -> bool:
    """What may not be looked at is not known to be missing."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _is_empty(folder: Path) -> bool:
    """Or missing. A mount point may hold a hidden file, such as `.keep`."""
    try:
        return all(name.startswith(".") for name in os.listdir(folder))  # noqa: PTH208
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
