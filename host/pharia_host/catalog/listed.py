"""A namespace whose skills are listed by name: by the operator, or in the team's own file."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

import httpx2
from pydantic import ValidationError

from pharia_skill.http_clients import AsyncClient, async_client, explain

from ..calls.skill import Skill
from ..config.credentials import without_secrets
from ..config.namespaces import McpServer, NamespaceFile, NamespaceSettings, SkillEntry
from ..config.tables import parse_toml, problems
from ..errors import HostError, Unavailable
from ..tasks import FaultLog, Once
from .builtin import chat_skill
from .namespace import OnTools, SkillType, unknown_skill
from .slot import Loader, Slot, Version
from .sources import ComponentSource, NetworkLoop, PulledStore, PulledVersion, Unsigned

log = logging.getLogger(__name__)

_MAX_BYTES = 1 << 20
_FETCH_SECONDS = 10


class TeamFile:
    """The file at a namespace's `config-url`, in which a team lists its own skills."""

    def __init__(
        self,
        namespace: str,
        url: str,
        settings: NamespaceSettings,
        store: PulledStore,
        network: NetworkLoop,
    ) -> None:
        self._namespace = namespace
        self._url = url
        self._settings = settings
        self._store = store
        self._network = network
        self._key = f"namespace {namespace} {url}"
        self._content: bytes | None = None
        self._good: NamespaceFile | None = None
        self._http: AsyncClient | None = None
        self._fault = FaultLog(log)

    @property
    def fault(self) -> str:
        """What was wrong at the last reading, if anything."""
        return self._fault.message

    async def read(self) -> NamespaceFile | None:
        """The file as it is or, if that is bad or out of reach, as it last was good."""
        try:
            content = await self._network.run(self._fetch())
            if content != self._content:
                self._good, self._content = self._parse(content), content
                self._store.write(self._key, {"content": content.decode()})
        except ValueError as error:
            self._good = self._good or self._stored()
            self._fault.report(
                f"The file of the namespace '{self._namespace}', {without_secrets(self._url)}, "
                f"cannot be used: {str(error).rstrip('.')}.",
                "Still serving what its last good version lists." if self._good else "",
            )
        else:
            self._fault.clear(f"The file of the namespace '{self._namespace}' is good again.")
        return self._good

    async def close(self) -> None:
        if self._http is not None:
            await self._network.run(self._http.aclose())

    def _stored(self) -> NamespaceFile | None:
        record = self._store.read(self._key) or {}
        try:
            # Checked again, since the operator may allow less than before.
            return self._parse(record.get("content", "").encode())
        except ValueError:
            return None

    def _parse(self, content: bytes) -> NamespaceFile:
        try:
            file = NamespaceFile.model_validate(parse_toml(content))
        except ValidationError as error:
            raise ValueError(" ".join(text for _, text in problems(error, NamespaceFile))) from None
        settings = self._settings
        if settings.trusted_keys and any(entry.type == "chat" for entry in file.skills):
            raise ValueError("it lists a chat skill, which none of the `trusted-keys` can sign")
        allowed = {*settings.allowed_mcp_servers, *(server.url for server in settings.mcp_servers)}
        for url in file.mcp_servers:
            if url not in allowed:
                raise ValueError(
                    f"it names the MCP server {without_secrets(url)}, which the operator has not "
                    f"put in `namespaces.{self._namespace}.allowed-mcp-servers`"
                )
        return file

    async def _fetch(self) -> bytes:
        try:
            if self._url.startswith("file:"):
                content = await asyncio.to_thread(self._read_file)
            else:
                async with asyncio.timeout(_FETCH_SECONDS):
                    content = await self._download()
        except TimeoutError:
            raise ValueError("its server did not answer in time") from None
        except OSError as error:
            raise ValueError(error.strerror) from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ValueError(explain(error)) from None
        if len(content) > _MAX_BYTES:
            raise ValueError("it has more than 1 MiB")
        return content

    def _read_file(self) -> bytes:
        with Path(unquote(self._url.removeprefix("file://"))).open("rb") as file:
            return file.read(_MAX_BYTES + 1)

    async def _download(self) -> bytes:
        # httpx2 drops the token when a redirect leads to another host.
        self._http = self._http or async_client(follow_redirects=True, timeout=None)
        token = self._settings.config_access_token
        headers = {"Authorization": f"Bearer {token.get_secret_value().strip()}"} if token else {}
        content = b""
        async with self._http.stream("GET", self._url, headers=headers) as response:
            if not response.is_success:
                denied = response.status_code in (401, 403)
                advice = "; check `config-access-token`" if denied else ""
                raise ValueError(f"its server answered {response.status_code}{advice}")
            async for piece in response.aiter_bytes():
                content += piece
                if len(content) > _MAX_BYTES:
                    break
        return content


@dataclass
class _ListedComponent:
    """A listed component, and how its source last answered."""

    entry: SkillEntry
    slot: Slot
    stale: bool = True
    """Whether the next caller should wait for the source, instead of taking what is at hand."""
    unreachable: FaultLog = field(default_factory=lambda: FaultLog(log))


class ListedNamespace:
    def __init__(
        self,
        name: str,
        settings: NamespaceSettings,
        source: ComponentSource,
        file: TeamFile | None,
        loader: Loader,
        on_tools: OnTools,
    ) -> None:
        self._name = name
        self._settings = settings
        self._source = source
        self._file = file
        self._loader = loader
        self._on_tools = on_tools
        self._applied: NamespaceFile | None = None
        self._chats: dict[str, Skill] = {}
        self._components: dict[str, _ListedComponent] = {}
        self._checks: Once[None] = Once(loader.tasks, keep=False)
        self._read_once = asyncio.Event()

    async def start(self) -> None:
        await self.refresh()
        # Those whose last good version is on disk have not been loaded yet.
        await asyncio.gather(*(self._warm(tracked.slot) for tracked in self._components.values()))

    async def refresh(self) -> None:
        try:
            await self._read_listing()
        finally:
            self._read_once.set()
        await asyncio.gather(*(self._update(tracked) for tracked in self._components.values()))

    async def update(self, settings: NamespaceSettings) -> None:
        """Take on another list and other tools. Skills that stay are served without a gap."""
        self._settings = settings
        if self._file is None:
            await self._read_listing()
        if self._applied is not None:
            await self._configure_tools(self._applied)

    async def close(self) -> None:
        components, self._components = self._components, {}
        for tracked in components.values():
            tracked.slot.clear()
        self._read_once.set()
        await self._source.close()
        if self._file is not None:
            await self._file.close()

    async def get(self, name: str) -> Skill:
        await self._read_once.wait()
        if self._applied is None and self._file is not None:
            raise HostError(self._file.fault)
        if name in self._chats:
            return self._chats[name]
        if (tracked := self._components.get(name)) is None:
            raise unknown_skill(self._name, name, self.listing())
        if tracked.stale or tracked.slot.good is None:
            await self._update(tracked)
        if tracked.slot.good is None and tracked.unreachable.message:
            raise Unavailable(tracked.unreachable.message)
        return await tracked.slot.skill()

    async def published(self, name: str, digest: str) -> Version:
        """The version with this digest, wherever the skill's tag points now."""
        return await self._source.newest(SkillEntry(name=name, digest=digest))

    def listing(self) -> dict[str, SkillType]:
        return {entry.name: entry.type for entry in self._applied.skills} if self._applied else {}

    def evict(self, name: str) -> bool:
        if (tracked := self._components.get(name)) is None:
            return False
        tracked.stale = True
        return tracked.slot.evict()

    def faults(self) -> list[str]:
        own = [(each.unreachable.message, each.slot.fault) for each in self._components.values()]
        return [self._file.fault if self._file else "", *chain.from_iterable(own)]

    def digests(self) -> set[str]:
        """The pulled components that are served, or about to be."""
        slots = [tracked.slot for tracked in self._components.values()]
        versions = [version for slot in slots for version in (slot.good, slot.wanted)]
        return {version.digest for version in versions if isinstance(version, PulledVersion)}

    async def _read_listing(self) -> None:
        if self._file is None:
            listing: NamespaceFile | None = NamespaceFile(skills=self._settings.skills or [])
        else:
            listing = await self._file.read()
        if listing is not None and listing != self._applied:
            await self._configure_tools(listing)
            self._apply(listing.skills)
            self._applied = listing

    async def _configure_tools(self, listing: NamespaceFile) -> None:
        servers = self._settings.mcp_servers
        # Where both name a server, the operator's entry has the headers that it needs.
        own = {server.url for server in servers}
        added = [McpServer(url=url) for url in listing.mcp_servers if url not in own]
        native = [*self._settings.native_tools, *listing.native_tools]
        await self._on_tools(self._name, [*servers, *added], native)

    def _apply(self, skills: list[SkillEntry]) -> None:
        self._chats = {
            entry.name: chat_skill(entry.model or "", entry.system_prompt or "")
            for entry in skills
            if entry.type == "chat"
        }
        before, self._components = self._components, {}
        for entry in skills:
            if entry.type != "chat":
                tracked = before.pop(entry.name, None) or self._track(entry)
                tracked.entry = entry
                self._components[entry.name] = tracked
        for name, gone in before.items():
            gone.slot.clear()
            self._source.forget(name)
            log.info("No longer serving %s.", gone.slot.path)

    def _track(self, entry: SkillEntry) -> _ListedComponent:
        slot = Slot(self._name, entry.name, self._loader)
        slot.wanted = slot.good = self._source.last_good(entry.name)
        return _ListedComponent(entry, slot)

    async def _update(self, tracked: _ListedComponent) -> None:
        """Ask the source, once for all who wait, and see any new version loaded or refused."""
        await self._checks.get(tracked.slot, lambda: self._check(tracked))
        await tracked.slot.settle()
        tracked.stale = False

    async def _check(self, tracked: _ListedComponent) -> None:
        entry, slot = tracked.entry, tracked.slot
        try:
            version = await self._source.newest(entry)
        except Unavailable as error:
            message = f"The skill '{slot.path}' cannot be fetched. {error}"
            if isinstance(error, Unsigned) and message != tracked.unreachable.message:
                self._loader.audit.record("load", "refused", skill=slot.path, digest=error.digest)
            tracked.unreachable.report(message, slot.fallback())
            return
        tracked.unreachable.clear(f"The skill '{slot.path}' can be fetched again.")
        if tracked.entry != entry:
            await self._check(tracked)
        elif self._components.get(entry.name) is tracked:
            slot.offer(version)

    async def _warm(self, slot: Slot) -> None:
        if slot.good is not None:
            with suppress(HostError):
                await slot.skill()
