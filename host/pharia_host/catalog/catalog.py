"""Which skills exist, and the loaded form of each."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..config.settings import Settings
from ..sandbox.skill import Skill
from ..tools.toolbox import Toolbox
from .builtin import Diagnostics
from .cache import SkillCache
from .directory import Directory
from .namespace import Namespace, SkillType
from .slot import Loader, UnknownSkill
from .tasks import Tasks
from .version import Version

if TYPE_CHECKING:
    from ..sandbox.host import Sandbox

OnFetch = Callable[[str, str, float], None]
"""Told a skill's namespace and name, and the seconds that it took to fetch and load."""


class Catalog:
    def __init__(
        self,
        settings: Settings,
        sandbox: "Sandbox",
        toolbox: Toolbox,
        on_fetch: OnFetch | None = None,
    ) -> None:
        self._settings = settings
        self._sandbox = sandbox
        self._toolbox = toolbox
        self._on_fetch = on_fetch
        self._tasks = Tasks()
        self._cache = SkillCache(settings.skill_cache.memory)
        try:
            from ..sandbox.drafts import Drafts, draft_stamp

            self._drafts = Drafts(sandbox)
            stamp = draft_stamp if settings.serves_drafts else None
        except ImportError:
            stamp = None
        loader = Loader(self._load, self._cache, self._tasks)
        self._namespaces: dict[str, Namespace] = {Diagnostics.NAME: Diagnostics(settings.models)}
        for name, namespace in settings.namespaces.items():
            if namespace.directory is not None:
                self._namespaces[name] = Directory(name, namespace.directory, loader, stamp)

    async def start(self) -> None:
        await self._toolbox.configure(Diagnostics.NAME, [], list(Diagnostics.TOOLS))
        for name, namespace in self._settings.namespaces.items():
            await self._toolbox.configure(name, namespace.mcp_servers, namespace.native_tools)
        await asyncio.gather(*(namespace.start() for namespace in self._namespaces.values()))

    async def close(self) -> None:
        await self._tasks.close()

    async def get(self, namespace: str, name: str) -> Skill:
        if namespace not in self._namespaces:
            raise UnknownSkill(f"There is no namespace '{namespace}'.")
        return await self._namespaces[namespace].get(name)

    def names(self, type: SkillType | None = None) -> list[str]:
        return sorted(
            f"{prefix}/{name}"
            for prefix, namespace in self._namespaces.items()
            for name, found in namespace.listing().items()
            if type in (None, found)
        )

    def namespaces(self) -> list[str]:
        return sorted(self._namespaces)

    def cached(self) -> list[str]:
        return self._cache.paths()

    async def evict(self, namespace: str, name: str) -> bool:
        return namespace in self._namespaces and self._namespaces[namespace].evict(name)

    async def _load(self, namespace: str, name: str, version: Version) -> Skill:
        started = time.perf_counter()
        path = await version.fetch()
        skill = await (self._drafts if version.draft else self._sandbox).load(path)
        if self._on_fetch is not None:
            self._on_fetch(namespace, name, time.perf_counter() - started)
        return skill
