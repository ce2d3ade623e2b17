"""Where the components of a listed namespace come from: a registry, or a folder in its place.

What is pulled is kept in the data folder, so that a restart needs no registry.
"""

import asyncio
import hashlib
import json
import logging
import threading
from collections.abc import Collection, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pharia_skill import disk
from pharia_skill.registry import RegistryError, signatures
from pharia_skill.registry.artifact import LAYER, Descriptor, Manifest
from pharia_skill.registry.client import Registry
from pharia_skill.registry.credentials import Credentials
from pharia_skill.registry.reference import Reference

from ..calls.skill import NotLoadable
from ..config.limits import Limits
from ..config.namespaces import NamespaceSettings, SkillEntry
from ..errors import Unavailable
from ..tasks import FaultLog
from .slot import Version, component_file

Result = TypeVar("Result")
log = logging.getLogger(__name__)
_FORMAT = 1
Record = dict[str, str]
_PULLS_AT_ONCE = 4


class NetworkLoop:
    """An event loop of its own for talking to registries and to the servers of teams' files.

    On a busy host's loop, each piece of a download would wait for a turn of every caller. The
    thread starts on first use. An HTTP client that is used here must be closed here.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing = asyncio.Event()
        self._closed: Future[None] = Future()

    async def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Cancelling the caller cancels `work`."""
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._serve, args=[self._loop], daemon=True).start()
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def close(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._closing.set)
            await asyncio.wrap_future(self._closed)

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(self._closing.wait())
        finally:
            self._closed.set_result(None)


class PulledStore:
    """Components by digest, and small records that say which were good.

    Several hosts may share it, so a file only ever appears whole, by a rename.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        self._components = folder / "components"
        self._records = folder / "records"
        self._budget = budget
        self._overfull = FaultLog(log)

    def component(self, digest: str) -> Path:
        return self._components / f"{digest.removeprefix('sha256:')}.wasm"

    def holds(self, digest: str) -> bool:
        """Whether the component is there and intact. If not, its folder is. This blocks."""
        self._components.mkdir(parents=True, exist_ok=True)
        path = self.component(digest)
        try:
            with path.open("rb") as file:
                intact = hashlib.file_digest(file, "sha256").hexdigest() == path.stem
        except FileNotFoundError:
            return False
        with suppress(OSError):
            path.touch()
        return intact

    def read(self, key: str) -> Record | None:
        path = self._record(key)
        try:
            return _parse(path)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            log.warning("Ignoring %s: %s.", path, getattr(error, "strerror", error))
            return None

    def write(self, key: str, record: Record) -> None:
        """A failure is logged and no more: what is loaded can still be served."""
        try:
            self._records.mkdir(parents=True, exist_ok=True)
            with disk.atomic_write(self._record(key), 0o600) as file:
                file.write(json.dumps({"format": _FORMAT, "record": record}).encode())
        except OSError as error:
            log.error(
                "Cannot write in %s (%s), so a restart will need the network.",
                self._records,
                error.strerror,
            )

    def forget(self, key: str) -> None:
        with suppress(OSError):
            self._record(key).unlink()

    def prune(self, in_use: Collection[str]) -> None:
        """Keep to the budget. Replaced versions go first, the oldest of them before the others."""
        disk.remove_abandoned(self._records)
        prune = partial(disk.prune, self._components, "*.wasm", self._budget)
        keep = [self.component(digest) for digest in in_use]
        # The first removes nothing. It spares most polls the reading of every record.
        if prune(keep=set(self._components.glob("*"))) or prune(keep=keep, last=self._recorded()):
            self._overfull.clear()
        else:
            self._overfull.report(
                "The skills in use take more disk than `skill-cache.disk` allows."
            )

    def _recorded(self) -> set[Path]:
        """The components that some host, maybe another, would fall back on."""
        paths = set()
        for path in self._records.glob("*.json"):
            with suppress(OSError, ValueError, KeyError):
                paths.add(self.component(_parse(path)["component"]))
        return paths

    def _record(self, key: str) -> Path:
        return self._records / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def _parse(path: Path) -> Record:
    match json.loads(path.read_bytes()):
        case {"format": found} if found != _FORMAT:
            raise ValueError(f"it has format {found}, and this version reads format {_FORMAT}")
        case {"record": dict(record)} if all(isinstance(value, str) for value in record.values()):
            return record
    raise ValueError("it is damaged")


class ComponentSource(Protocol):
    async def newest(self, entry: SkillEntry) -> Version:
        """Raises `Unavailable`."""

    def last_good(self, name: str) -> Version | None:
        """What an earlier run of the host served."""

    def forget(self, name: str) -> None: ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class FolderSource:
    """It knows no tags and keeps no copies. Without a folder, it has nothing."""

    folder: Path | None

    async def newest(self, entry: SkillEntry) -> Version:
        if self.folder is None:
            raise Unavailable("The namespace has neither a `registry` nor a `path`.")
        path = self.folder / f"{entry.name}.wasm"
        if (version := component_file(path)) is None:
            raise Unavailable(f"There is no file {path}.")
        return version

    def last_good(self, name: str) -> Version | None:
        return None

    def forget(self, name: str) -> None:
        pass

    async def close(self) -> None:
        pass


@dataclass(frozen=True)
class PulledVersion:
    """`digest` is that of the component. Its tag does not count, so another reloads nothing."""

    digest: str
    size: int
    published: str | None
    reference: Reference = field(compare=False)
    source: "RegistrySource" = field(compare=False)
    proof: Record = field(compare=False, default_factory=dict)
    """The manifest and its signature, with which a start checks it again without the registry."""
    draft = False
    durable = True

    @property
    def layer(self) -> Descriptor:
        return Descriptor(mediaType=LAYER, digest=self.digest, size=self.size)

    async def fetch(self) -> Path:
        return await self.source.fetch(self)

    def keep(self) -> None:
        self.source.keep(self)

    def __str__(self) -> str:
        return f"{self.reference} ({(self.published or self.digest)[:19]})"


class Unsigned(Unavailable):
    digest: str


class RegistrySource:
    def __init__(
        self,
        namespace: str,
        settings: NamespaceSettings,
        store: PulledStore,
        network: NetworkLoop,
        limits: Limits,
    ) -> None:
        self._namespace = namespace
        self._prefix = (settings.registry or "", settings.base_repository)
        self._store = store
        self._network = network
        self._limits = limits
        self._resolved: dict[str, tuple[Manifest, Record]] = {}
        self._keys = [signatures.public_key(pem.encode()) for pem in settings.trusted_keys or []]
        self._pulls = asyncio.Semaphore(_PULLS_AT_ONCE)
        user, password = settings.registry_user, settings.registry_password
        credentials = Credentials(user, password.get_secret_value()) if user and password else None
        host = Reference.join(*self._prefix, "skill").registry
        self._registry = Registry(host, credentials, plain_http=settings.registry_plain_http)

    async def newest(self, entry: SkillEntry) -> Version:
        with _as_unavailable():
            name, tag, digest = entry.name, entry.tag, entry.digest
            reference = Reference.join(*self._prefix, name, tag=tag, digest=digest)
            known, proof = self._resolved.get(name, (None, {}))
            manifest = await self._network.run(self._registry.resolve(reference, known))
            # An unsigned version is not remembered, since its signature may yet come.
            if self._keys and manifest is not known:
                proof = await self._proof(reference, manifest)
        self._resolved[name] = manifest, proof
        layer = manifest.layer
        return PulledVersion(layer.digest, layer.size, manifest.digest, reference, self, proof)

    async def fetch(self, version: PulledVersion) -> Path:
        if version.size > self._limits.component_size:
            limit = self._limits.describe("component_size")
            raise NotLoadable(f"It has {version.size:,} bytes, which is over {limit}.")
        path = self._store.component(version.digest)
        if not await asyncio.to_thread(self._store.holds, version.digest):
            async with self._pulls:
                with _as_unavailable():
                    pull = self._registry.pull(version.reference, version.layer, path)
                    await self._network.run(pull)
        return path

    def keep(self, version: PulledVersion) -> None:
        reference = version.reference
        record = {
            "component": version.digest,
            "size": str(version.size),
            "tag": reference.tag,
            "digest": reference.digest or "",
            "manifest": version.published or "",
        }
        self._store.write(self._key(reference.name), record | version.proof)

    def last_good(self, name: str) -> Version | None:
        record = self._store.read(self._key(name)) or {}
        try:
            pin = record["digest"] or None
            reference = Reference.join(*self._prefix, name, tag=record["tag"], digest=pin)
            layer = Descriptor(
                mediaType=LAYER, digest=record["component"], size=int(record["size"])
            )
        except (KeyError, ValueError, RegistryError):
            return None
        # Older records lack it. Until the registry answers, the file's digest stands in.
        published = record.get("manifest") or pin
        if self._keys and not self._proves(record, layer):
            log.warning("The stored copy of %s is not signed by a trusted key.", reference)
            return None
        proof: Record = {key: record[key] for key in ("signed", "signature") if key in record}
        return PulledVersion(layer.digest, layer.size, published, reference, self, proof)

    def forget(self, name: str) -> None:
        self._resolved.pop(name, None)
        self._store.forget(self._key(name))

    async def close(self) -> None:
        await self._network.run(self._registry.aclose())

    async def _proof(self, reference: Reference, manifest: Manifest) -> Record:
        bundle = await self._network.run(self._registry.signature(reference, manifest, self._keys))
        if bundle is None:
            unsigned = Unsigned(
                f"{reference} ({manifest.digest[:19]}) is signed by none of the keys in "
                f"`namespaces.{self._namespace}.trusted-keys`. Sign it with "
                "`pharia-skill publish --key`, or with cosign 3."
            )
            unsigned.digest = manifest.digest
            raise unsigned
        return {"signed": manifest.content.hex(), "signature": bundle.hex()}

    def _proves(self, record: Record, layer: Descriptor) -> bool:
        try:
            manifest = Manifest.parse(bytes.fromhex(record["signed"]))
            bundle = bytes.fromhex(record["signature"])
        except (KeyError, ValueError):
            return False
        if manifest.digest != record.get("manifest") or manifest.layer.digest != layer.digest:
            return False
        return signatures.is_signed(bundle, manifest.digest, self._keys)

    def _key(self, name: str) -> str:
        return " ".join(("skill", self._namespace, *self._prefix, name))


@contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except RegistryError as error:
        raise Unavailable(str(error)) from None
