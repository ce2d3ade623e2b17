"""The versions of a skill, the one that is served under its name, and the cache of loaded ones."""

import logging
import stat
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from ..calls.audit import AuditLog
from ..calls.skill import (
    Context,
    NotLoadable,
    Skill,
    SkillDescription,
    SkillKind,
    SkillRaised,
    TunedSkill,
)
from ..errors import HostError, InvalidRequest
from ..tasks import FaultLog, Once, Tasks

# Source is small, but it runs in an instance of the generic component.
DRAFT_SIZE = 20 << 20
log = logging.getLogger(__name__)
# A compile can fail for want of memory, so even a refusal is not for ever.
_REFUSAL_SECONDS = 300
OnReplaced = Callable[[str, str, str], Awaitable[object]]
"""Told the namespace, name and digest of a new version before it is served. It evicts the old one
in every process, so that no caller gets that after the new one."""


class Version(Hashable, Protocol):
    """Versions are equal if they hold the same skill. `str` names one in the log."""

    @property
    def draft(self) -> bool:
        """Whether this is Python source rather than a component."""

    @property
    def size(self) -> int: ...

    @property
    def durable(self) -> bool:
        """Whether `fetch` still gives these bytes after a newer version has come."""

    @property
    def published(self) -> str | None:
        """The digest that `publish` printed for it, if it comes from a registry."""

    async def fetch(self) -> Path: ...

    def keep(self) -> None:
        """Take note that this version loaded, and is now the one to fall back on."""


@dataclass(frozen=True)
class PublishedSkill:
    """A skill that goes by the digest of its manifest, and not by that of its file."""

    skill: Skill
    digest: str

    @property
    def kind(self) -> SkillKind:
        return self.skill.kind

    def metadata(self, context: Context) -> SkillDescription:
        return self.skill.metadata(context)

    def run(self, input: bytes, context: Context) -> bytes:
        return self.skill.run(input, context)


def published_as(digest: str, skill: Skill) -> Skill:
    if isinstance(skill, TunedSkill):
        return replace(skill, skill=PublishedSkill(skill.skill, digest))
    return PublishedSkill(skill, digest)


@dataclass(frozen=True)
class FileVersion:
    """`identity` differs after any change, even one that leaves `modified` as it was."""

    path: Path
    modified: int
    identity: int
    size: int = DRAFT_SIZE
    draft: bool = False
    durable = False
    published = None

    async def fetch(self) -> Path:
        return self.path

    def keep(self) -> None:
        pass

    def __str__(self) -> str:
        return self.path.name


def component_file(path: Path) -> FileVersion | None:
    try:
        found = path.stat()
    except OSError:
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    edited = last_edit(found.st_mtime_ns, found.st_ctime_ns)
    return FileVersion(path, edited, hash((found.st_ino, found.st_ctime_ns)), found.st_size)


def last_edit(mtime: int, ctime: int) -> int:
    """A file that is dated in the future would stay newer than all that are saved after it."""
    return ctime if mtime > time.time_ns() else mtime


@dataclass
class _Loaded:
    skill: Skill
    size: int
    pinned: bool = False


class SkillCache:
    """The least recently used skill goes first. A call in flight keeps its own reference."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: OrderedDict[str, _Loaded] = OrderedDict()

    def __contains__(self, path: str) -> bool:
        return path in self._entries

    def paths(self) -> list[str]:
        return sorted(self._entries)

    def get(self, path: str) -> Skill | None:
        if path not in self._entries:
            return None
        self._entries.move_to_end(path)
        return self._entries[path].skill

    def put(self, path: str, skill: Skill, size: int) -> None:
        self.drop(path)
        used = size + sum(entry.size for entry in self._entries.values())
        for other, entry in list(self._entries.items()):
            if used > self._budget and not entry.pinned:
                used -= self._entries.pop(other).size
        self._entries[path] = _Loaded(skill, size)

    def pin(self, path: str) -> None:
        """Keep a skill that could not be loaded again, until it is replaced or dropped."""
        if path in self._entries:
            self._entries[path].pinned = True

    def drop(self, path: str) -> bool:
        return self._entries.pop(path, None) is not None


class UnknownSkill(InvalidRequest):
    """PhariaEngine answers 400 for a skill that is not configured, and so do we."""


@dataclass(frozen=True)
class Loader:
    """What all slots share. `load` takes a namespace, a name and a version."""

    load: Callable[[str, str, Version], Awaitable[Skill]]
    cache: SkillCache
    tasks: Tasks
    on_replaced: OnReplaced | None = None
    audit: AuditLog = field(default_factory=AuditLog)


@dataclass(frozen=True)
class _Refusal:
    version: Version
    message: str
    until: float


class Slot:
    """Serves the last version that loaded while the wanted one compiles, and if it is bad.

    A wanted draft is the exception: its author waits for it, and wants to see its error.
    """

    def __init__(self, namespace: str, name: str, loader: Loader) -> None:
        self.namespace = namespace
        self.name = name
        self.path = f"{namespace}/{name}"
        self.wanted: Version | None = None
        self.good: Version | None = None
        self._loader = loader
        self._loads: Once[Skill] = Once(loader.tasks, keep=False)
        self._refusal: _Refusal | None = None
        self._fault = FaultLog(log)

    @property
    def fault(self) -> str:
        """Why the wanted version did not load, if it did not."""
        return self._fault.message

    def offer(self, version: Version) -> None:
        """Make `version` the one to serve. It loads in the background."""
        if version != self.wanted:
            self._fault.clear()
        self.wanted = version
        if version != self.good and not self._refused(version):
            self._loads.start(version, lambda: self._swap_in(version))

    async def skill(self) -> Skill:
        wanted, good = self.wanted, self.good
        if wanted is None:
            raise UnknownSkill(f"The skill '{self.path}' has been removed.")
        if good is not None and (good == wanted or not wanted.draft):
            if (skill := self._loader.cache.get(self.path)) is not None:
                return skill
            if good != wanted and good.durable:
                with suppress(HostError):
                    return await self._load(good)
        return await self._load(wanted)

    async def settle(self) -> None:
        """Wait until what was offered has loaded or failed."""
        await self._loads.settle()

    def evict(self) -> bool:
        self._refusal = None
        return self._loader.cache.drop(self.path)

    def clear(self) -> None:
        """The skill is gone. A load in flight serves those who wait for it, and is not kept."""
        self.wanted = self.good = None
        self.evict()

    def fallback(self) -> str:
        """What the log adds to a fault."""
        return f"Still serving its last good version, from {self.good}." if self.good else ""

    def _refused(self, version: Version) -> _Refusal | None:
        refusal = self._refusal
        if refusal and refusal.version == version and time.monotonic() < refusal.until:
            return refusal
        return None

    async def _load(self, version: Version) -> Skill:
        if refusal := self._refused(version):
            raise NotLoadable(refusal.message)
        return await self._loads.get(version, lambda: self._swap_in(version))

    async def _swap_in(self, version: Version) -> Skill:
        if self.good not in (None, version) and not version.draft:
            log.info("Compiling a new version of %s, %s.", self.path, version)
        try:
            skill = await self._loader.load(self.namespace, self.name, version)
        except SkillRaised as error:
            self._failed(version, f"The draft '{self.path}' is broken: {error}")
            raise
        except (HostError, OSError) as error:
            message = f"The skill '{self.path}' cannot be loaded from {version}. {error}"
            self._failed(version, message)
            if isinstance(error, NotLoadable) and not version.draft:
                self._refusal = _Refusal(version, message, time.monotonic() + _REFUSAL_SECONDS)
            failure = NotLoadable(message)
            failure.kind = error.kind if isinstance(error, HostError) else "host"
            raise failure from error
        is_new = version == self.wanted and version != self.good
        if is_new and not version.draft and self._loader.on_replaced:
            await self._loader.on_replaced(self.namespace, self.name, skill.digest)
        if version in (self.wanted, self.good):
            self._loader.cache.put(self.path, skill, version.size)
            if version != self.good:
                self.good = version
                log.info("Serving %s from %s.", self.path, version)
                self._loader.audit.record("load", "ok", skill=self.path, digest=skill.digest)
                version.keep()
        return skill

    def _failed(self, version: Version, message: str) -> None:
        if version != self.wanted:
            return
        cache = self._loader.cache
        lost = self.good is not None and not self.good.durable and self.path not in cache
        if version.draft or lost or version == self.good:
            self.good = None
            cache.drop(self.path)
        elif self.good is not None and not self.good.durable:
            cache.pin(self.path)
        if message != self._fault.message:
            self._loader.audit.record("load", "refused", skill=self.path, digest=version.published)
        self._fault.report(message, self.fallback())
