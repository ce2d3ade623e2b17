"""A namespace that serves the components and drafts in a folder, and notices their changes."""

import asyncio
import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from pharia_skill import tuning
from pharia_skill.build import BuildError, collection, discovery

from ..calls.skill import Skill
from ..tasks import FaultLog
from .namespace import SkillType, unknown_skill
from .slot import DRAFT_SIZE, FileVersion, Loader, SkillCache, Slot, component_file, last_edit

# File systems keep coarse times, so a file that changed this lately may change again unseen.
_RECENT_NANOSECONDS = 2_000_000_000
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _PackageMembers:
    """By the skill's name: where it is, or why it is not served."""

    paths: dict[str, Path] = field(default_factory=dict)
    clashes: dict[str, str] = field(default_factory=dict)


def _package_members(folder: Path) -> _PackageMembers:
    """Of two with one name neither is served, and one at the top of the folder wins over both."""
    found: defaultdict[str, list[Path]] = defaultdict(list)
    for entry in sorted(folder.glob("*/")):
        if discovery.is_servable(entry.name):
            # A package that is being changed is looked at again with the next request.
            with suppress(OSError):
                for member in discovery.members(entry):
                    found[discovery.name_of(member)].append(member)
    members = _PackageMembers()
    for name, paths in found.items():
        with suppress(OSError):
            paths[:0] = filter(discovery.is_skill, [folder / f"{name}.py", folder / name])
        if paths[1:]:
            members.clashes[name] = str(discovery.name_clash(paths, folder))
        else:
            members.paths[name] = paths[0]
    return members


class _Status(NamedTuple):
    """A program can set `mtime` at will, but no change leaves both `ctime` and `inode` alone."""

    mtime: int = 0
    ctime: int = 0
    inode: int = 0
    size: int = 0


@dataclass(frozen=True)
class _DraftStamp:
    """`version` holds for as long as all that is `watched` stays as it is."""

    version: FileVersion
    watched: Mapping[Path, _Status] | None


def draft_stamp(path: Path, last: _DraftStamp | None = None) -> _DraftStamp | None:
    """`None` if `path` is no skill. With the `last` stamp, an unchanged draft is not parsed."""
    if last and last.watched and _statuses(last.watched) == last.watched:
        return last
    began, path = time.time_ns(), path.absolute()
    try:
        if not discovery.is_skill(path):
            return None
        used = _used(path)
    except OSError:
        # A file went away while we looked, or cannot be read. Loading will say which.
        return _stamp(path, {path}, began, complete=False) if os.path.lexists(path) else None
    return _stamp(path, used, began, complete=True)


def _used(path: Path) -> set[Path]:
    try:
        source = discovery.at(path)
        used = collection.watched(source) | {source.tuning, *source.tuning.glob("*")}
    except BuildError:
        used = set(discovery.walk(path)) if path.is_dir() else {path}
    if discovery.is_package(path.parent):
        # Putting the draft's component beside it changes that folder, but not the draft.
        used.discard(path.parent)
    return used


def _stamp(path: Path, used: set[Path], began: int, *, complete: bool) -> _DraftStamp:
    # A file that is new in one of these folders may be what an import finds from now on.
    watched = _statuses(used | {file.parent for file in used})
    edited = max(last_edit(watched[file].mtime, watched[file].ctime) for file in used)
    identity = hash(frozenset((file, watched[file]) for file in used))
    settled = max(status.ctime for status in watched.values()) < began - _RECENT_NANOSECONDS
    tuning_size = sum(watched[file].size for file in used if file.parent.suffix == tuning.SUFFIX)
    version = FileVersion(path, edited, identity, DRAFT_SIZE + tuning_size, draft=True)
    return _DraftStamp(version, watched if complete and settled else None)


def _statuses(paths: Iterable[Path]) -> dict[Path, _Status]:
    return {path: _status(path) for path in paths}


def _status(path: Path) -> _Status:
    try:
        found = path.stat()
    except OSError:
        return _Status()
    return _Status(found.st_mtime_ns, found.st_ctime_ns, found.st_ino, found.st_size)


def _is_draft(path: Path) -> bool:
    try:
        return discovery.is_skill(path)
    except OSError:
        return True  # Calling it will say what cannot be read.


def _is_stem(name: str) -> bool:
    """A name comes from a URL, so it must not be able to leave the folder."""
    return name.isprintable() and re.fullmatch(r"[^./\\][^/\\]*", name) is not None


@dataclass
class _Scan:
    """The last look at the drafts of one name. One thread at a time takes the next."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    began: int = 0
    stamps: dict[Path, _DraftStamp] = field(default_factory=dict)

    async def versions(self, paths: list[Path], *, afresh: bool) -> list[FileVersion]:
        asked = time.monotonic_ns()
        async with self.lock:
            # A look that began after the request came serves all who waited for it.
            if self.began <= asked:
                began, last = time.monotonic_ns(), {} if afresh else self.stamps
                self.stamps = await asyncio.to_thread(
                    lambda: {p: stamp for p in paths if (stamp := draft_stamp(p, last.get(p)))}
                )
                self.began = began
            return [stamp.version for stamp in self.stamps.values()]


class DirectoryNamespace:
    """Each request looks at its own files, so nobody waits for the next poll.

    Without `drafts`, only components are served.
    """

    def __init__(self, name: str, folder: Path, loader: Loader, *, drafts: bool) -> None:
        self._name = name
        self._folder = folder
        self._loader = loader
        self._drafts = drafts
        self._slots: dict[str, Slot] = {}
        self._scans: defaultdict[str, _Scan] = defaultdict(_Scan)
        self._members = _PackageMembers()
        self._unreadable, self._clashes = FaultLog(log), FaultLog(log)

    async def start(self) -> None:
        await self.refresh()

    async def refresh(self) -> None:
        names = await asyncio.to_thread(self._names)
        if clashes := " ".join(self._members.clashes.values()):
            self._clashes.report(clashes)
        else:
            self._clashes.clear()
        for name in sorted(names | self._slots.keys() | self._scans.keys()):
            await self._look(name, requested=False)
            await asyncio.sleep(0)
        for slot in list(self._slots.values()):
            await slot.settle()

    async def get(self, name: str) -> Skill:
        if (slot := await self._look(name, requested=True)) is None:
            known = await asyncio.to_thread(self.listing)
            # Listing may have found it, newly saved inside a package.
            if name not in known or (slot := await self._look(name, requested=True)) is None:
                raise unknown_skill(self._name, name, known, self._advice(name))
        return await slot.skill()

    def listing(self) -> dict[str, SkillType]:
        return {
            name: "programmable"
            for name in self._names()
            if self._component(name) or any(map(_is_draft, self._sources(name)))
        }

    def evict(self, name: str) -> bool:
        return name in self._slots and self._slots[name].evict()

    def faults(self) -> list[str]:
        return [
            self._unreadable.message,
            self._clashes.message,
            *(slot.fault for slot in self._slots.values()),
        ]

    async def close(self) -> None:
        # What a request under way still loads must not be served by the namespace's successor.
        self._loader = replace(self._loader, cache=SkillCache(0))
        while self._slots:
            self._slots.popitem()[1].clear()

    async def _look(self, name: str, *, requested: bool) -> Slot | None:
        """Bring a skill's slot up to date. Only a request retries a draft that was broken."""
        versions = []
        if sources := self._sources(name):
            versions = await self._scans[name].versions(sources, afresh=not requested)
        else:
            self._scans.pop(name, None)
        if component := self._component(name):
            versions.insert(0, component)
        if not versions:
            if gone := self._slots.pop(name, None):
                gone.clear()
                log.info("No longer serving %s.", gone.path)
            return None
        if name not in self._slots:
            self._slots[name] = Slot(self._name, name, self._loader)
        slot = self._slots[name]
        newest, *older = sorted(versions, key=lambda version: -version.modified)
        if older and newest != slot.wanted:
            log.info("%s: %s is newer than %s.", slot.path, newest.path.name, older[0].path.name)
        if requested or not newest.draft or newest != slot.wanted:
            slot.offer(newest)
        return slot

    def _component(self, name: str) -> FileVersion | None:
        return component_file(self._folder / f"{name}.wasm") if _is_stem(name) else None

    def _sources(self, name: str) -> list[Path]:
        """The modules and packages that could be a draft of this name."""
        if not self._drafts or not _is_stem(name) or discovery.is_test(name):
            return []
        names = [f"{name}.py"] if "." in name else [f"{name}.py", name]
        paths = [self._folder / each for each in names]
        if member := self._members.paths.get(name):
            paths.append(member)
        # Unlike `Path.exists`, this does not raise for a name that is too long.
        return [path for path in paths if os.access(path, os.F_OK)]

    def _names(self) -> set[str]:
        """All that could be a skill. It blocks."""
        stems = self._stems()
        if self._drafts and stems:
            self._members = _package_members(self._folder)
        return stems | self._members.paths.keys()

    def _stems(self) -> set[str]:
        try:
            stems = {entry.stem for entry in self._folder.iterdir()}
        except OSError as error:
            self._unreadable.report(f"Cannot read the skills in {self._folder}: {error.strerror}.")
            return set()
        self._unreadable.clear()
        return stems

    def _advice(self, name: str) -> str:
        if name in self._members.clashes:
            return self._members.clashes[name]
        if any(path.parent == self._folder / name for path in self._members.paths.values()):
            return f"The package {name} holds several skills, and each goes by its module's name."
        if not _is_stem(name) or not component_file(self._folder / f"{name}.py"):
            return ""
        if not self._drafts:
            return f"Drafts are off here: build {name}.py, or set `drafts = true`."
        if discovery.is_test(name):
            return f"{name}.py is named like a test, and tests are skipped."
        return f"{name}.py has no function with @skill, @message_stream or @agent."
