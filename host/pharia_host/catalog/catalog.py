"""Which skills exist, and the loaded form of each."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from cachetools import TTLCache

from ..calls.audit import AuditLog
from ..calls.skill import NotLoadable, Skill, Target
from ..config.namespaces import TEST_NAMESPACE, NamespaceSettings
from ..config.settings import Settings
from ..errors import HostError, Unavailable
from ..sandbox.drafts import Drafts
from ..sandbox.loader import Sandbox
from ..tasks import Once, Tasks
from . import copies
from .builtin import Diagnostics
from .directory import DirectoryNamespace
from .listed import ListedNamespace, TeamFile
from .namespace import Namespace, OnTools, SkillType
from .slot import FileVersion, Loader, OnReplaced, SkillCache, UnknownSkill, Version, published_as
from .sources import ComponentSource, FolderSource, NetworkLoop, PulledStore, RegistrySource

log = logging.getLogger(__name__)

OnFetch = Callable[[str, str, float], None]
"""Told a skill's namespace and name, and the seconds that it took to fetch and load."""


class Catalog:
    def __init__(
        self,
        settings: Settings,
        sandbox: Sandbox,
        on_tools: OnTools,
        on_fetch: OnFetch | None = None,
        on_replaced: OnReplaced | None = None,
    ) -> None:
        """With `on_replaced`, it keeps in step with the catalogs of other processes."""
        self._settings = settings
        self._sandbox = sandbox
        self._on_tools = on_tools
        self._on_fetch = on_fetch
        cache, audit = SkillCache(settings.skill_cache.memory), AuditLog(settings.audit_log)
        self._loader = Loader(self._load, cache, Tasks(), on_replaced, audit)
        self.drafts = Drafts(sandbox, self._loader.tasks)
        self._network = NetworkLoop()
        self._store = PulledStore(settings.data_dir / "skills", settings.skill_cache.disk)
        self._namespaces = {name: self._namespace(name) for name in _declared(settings)}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._replaced: TTLCache[tuple[object, str], Skill] = TTLCache(8, ttl=300)
        self._restoring: Once[Skill] = Once(self._loader.tasks, keep=False)

    async def start(self) -> None:
        """Returns once every skill has loaded or failed. From then on, changes are polled for."""
        for name in self._namespaces:
            await self._configure_tools(name)
        tasks = self._loader.tasks
        await asyncio.gather(*(tasks.spawn(found.start()) for found in self._namespaces.values()))
        for name, namespace in self._namespaces.items():
            self._watchers[name] = tasks.spawn(self._watch(name, namespace))

    async def update(self, settings: Settings) -> None:
        """Take on other namespaces, once started. Their skills load in the background.

        A namespace that keeps its source goes on serving meanwhile.
        """
        before, after = _declared(self._settings), _declared(settings)
        self._settings = settings
        self._replaced.clear()
        for name in before.keys() - after.keys():
            self._watchers.pop(name).cancel()
            await self._namespaces.pop(name).close()
            await self._on_tools(name, [], [])
        for name, declared in after.items():
            if name not in before or declared != before[name]:
                await self._redeclare(name, before.get(name), declared)

    async def close(self) -> None:
        await self._loader.tasks.close()
        for namespace in self._namespaces.values():
            await namespace.close()
        await self._network.close()

    async def get(self, namespace: str, name: str) -> Skill:
        if namespace not in self._namespaces:
            raise UnknownSkill(
                f"There is no namespace '{namespace}' (there are: {', '.join(self.namespaces())})."
            )
        return await self._namespaces[namespace].get(name)

    async def copy(self, target: Target) -> bytes:
        """What `version` needs to load this one after it has been replaced. A registry has that."""
        if target.skill.digest.startswith("draft:"):
            return await asyncio.to_thread(copies.of_draft, target.skill)
        its = self._settings.namespaces.get(target.namespace, NamespaceSettings())
        if its.registry or (folder := its.directory or its.path) is None:
            return b""
        path = folder / f"{target.name}.wasm"
        return await asyncio.to_thread(copies.of_component, path, target.skill.digest)

    async def version(
        self, namespace: str, name: str, digest: str, copy: Callable[[], Awaitable[bytes]]
    ) -> Skill:
        """One version of a skill that is still listed, be it the one that is served or not."""
        try:
            if (served := await self.get(namespace, name)).digest == digest:
                return served
        except UnknownSkill as error:
            # Another replica may have learnt of it first.
            raise Unavailable(str(error)) from None
        except HostError:
            pass  # It is the newest version that is broken.
        # Not by the namespace's name, or a load that outlasts a reload would escape its new keys.
        key: tuple[object, str] = self._namespaces.get(namespace), digest
        if (skill := self._replaced.get(key)) is None:
            skill = await self._restoring.get(
                key, lambda: self._restore(namespace, digest, name, copy)
            )
            self._replaced[key] = skill
        return skill

    def names(self, type: SkillType | None = None) -> list[str]:
        """Each listed skill as `namespace/name`, even one that cannot be loaded.

        It reads folders and parses drafts, so a request calls it on a thread."""
        return sorted(
            f"{prefix}/{name}"
            for prefix, namespace in list(self._namespaces.items())
            for name, found in namespace.listing().items()
            if type in (None, found)
        )

    def namespaces(self) -> list[str]:
        return sorted(self._namespaces)

    def cached(self) -> list[str]:
        """The skills that are loaded."""
        return self._loader.cache.paths()

    async def evict(self, namespace: str, name: str, keep: str | None = None) -> bool:
        """Unload a skill, so that its next call looks for its newest version.

        It stays if its digest is `keep`."""
        if (loaded := self._loader.cache.get(f"{namespace}/{name}")) and loaded.digest == keep:
            return False
        return namespace in self._namespaces and self._namespaces[namespace].evict(name)

    def faults(self) -> list[str]:
        """Why any skill is not served, or not in its newest version."""
        return [fault for each in self._namespaces.values() for fault in each.faults() if fault]

    async def _restore(
        self, namespace: str, digest: str, name: str, copy: Callable[[], Awaitable[bytes]]
    ) -> Skill:
        its = self._settings.namespaces.get(namespace, NamespaceSettings())
        found, draft = self._namespaces.get(namespace), digest.startswith("draft:")
        gone = f"The version {digest} of '{namespace}/{name}' has been replaced, and"
        try:
            if its.registry and isinstance(found, ListedNamespace) and not draft:
                return await self._load(namespace, name, await found.published(name, digest))
            if draft and not (its.directory and self._settings.serves_drafts):
                raise NotLoadable("The namespace no longer takes drafts.")
            if not (code := await copy()):
                raise NotLoadable("The job queue has no copy of it.")
            if draft:
                return await copies.load_draft(code, name, self.drafts)
            with TemporaryDirectory() as folder:
                await asyncio.to_thread((path := Path(folder) / "copy.wasm").write_bytes, code)
                return await self._load(namespace, name, FileVersion(path, 0, 0))
        except HostError as error:
            raise error.reworded(f"{gone} cannot be loaded. {error.summary or error}") from None

    async def _redeclare(
        self, name: str, was: NamespaceSettings | None, now: NamespaceSettings | None
    ) -> None:
        if old := self._namespaces.get(name):
            self._watchers[name].cancel()
        if not (was and now and was.has_source_of(now)):
            self._namespaces[name] = self._namespace(name)
            if old:
                await old.close()
        namespace = self._namespaces[name]
        if now and namespace is old and isinstance(old, ListedNamespace):
            await old.update(now)
        else:
            await self._configure_tools(name)
        self._watchers[name] = self._loader.tasks.spawn(self._start_and_watch(name, namespace))

    async def _configure_tools(self, name: str) -> None:
        its = self._settings.namespaces.get(name)
        tools = (its.mcp_servers, its.native_tools) if its else ([], Diagnostics.TOOLS)
        await self._on_tools(name, *tools)

    def _namespace(self, name: str) -> Namespace:
        if (settings := self._settings.namespaces.get(name)) is None:
            return Diagnostics(self._settings.models)
        if settings.directory is not None:
            drafts = self._settings.serves_drafts
            return DirectoryNamespace(name, settings.directory, self._loader, drafts=drafts)
        limits = self._settings.limits
        source: ComponentSource = FolderSource(settings.path)
        if settings.registry is not None:
            source = RegistrySource(name, settings, self._store, self._network, limits)
        url = settings.config_url
        file = None if url is None else TeamFile(name, url, settings, self._store, self._network)
        return ListedNamespace(name, settings, source, file, self._loader, self._on_tools)

    async def _start_and_watch(self, name: str, namespace: Namespace) -> None:
        await namespace.start()
        await self._watch(name, namespace)

    async def _watch(self, name: str, namespace: Namespace) -> None:
        """Each namespace has its own loop, so that a slow registry holds up no other."""
        while True:
            if isinstance(namespace, ListedNamespace):
                listed = [n for n in self._namespaces.values() if isinstance(n, ListedNamespace)]
                self._store.prune({digest for each in listed for digest in each.digests()})
            pause = self._settings.namespace_update_interval
            if self._loader.on_replaced:
                pause -= time.time() % pause  # So that all processes look at the same moment.
            await asyncio.sleep(pause)
            try:
                await namespace.refresh()
            except Exception:
                log.exception("Updating the namespace '%s' failed. It will be tried again.", name)

    async def _load(self, namespace: str, name: str, version: Version) -> Skill:
        started = time.perf_counter()
        path = await version.fetch()
        skill = await (self.drafts.load(path) if version.draft else self._sandbox.load(path))
        if self._on_fetch is not None:
            self._on_fetch(namespace, name, time.perf_counter() - started)
        return published_as(version.published, skill) if version.published else skill


async def keep_tools(*arguments: object) -> None:
    """The `on_tools` of a catalog that has no say in tools."""


def _declared(settings: Settings) -> dict[str, NamespaceSettings | None]:
    """`None` stands for the one that is built in."""
    return {TEST_NAMESPACE: None, **settings.namespaces}


class LocalSkills:
    """The skills of the namespace `local` where there is no server, for `call_skill` to find.

    Nothing is opened or loaded until a skill is asked for.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stack, self._tasks = AsyncExitStack(), Tasks()
        self._catalog: Once[Catalog] = Once(self._tasks)

    async def get(self, namespace: str, name: str) -> Skill:
        return await (await self._catalog.get(None, self._open)).get(namespace, name)

    async def close(self) -> None:
        await self._tasks.close()
        await self._stack.aclose()

    async def _open(self) -> Catalog:
        local = self._settings.namespaces.get("local")
        if local is None or not local.names_skills:
            raise UnknownSkill(
                "The namespace 'local' has no skills. "
                "Name their folder as `directory` in [namespaces.local]."
            )
        drafts = self._settings.drafts is not False
        settings = self._settings.model_copy(
            update={"namespaces": {"local": local}, "drafts": drafts}
        )
        sandbox = self._stack.enter_context(closing(Sandbox(settings.limits, settings.cache_dir)))
        catalog = Catalog(settings, sandbox, keep_tools)
        self._stack.push_async_callback(catalog.close)
        # A folder is looked at for each request. Starting would compile all that is in it.
        if local.directory is None:
            await catalog.start()
        return catalog
