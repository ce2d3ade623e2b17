"""From a file to a `Skill`: compiles a component, and links it to the adapter of its exports."""

import asyncio
import hashlib
import logging
import os
import re
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from pharia_skill.tuning import SUFFIX
from pharia_skill.wasm import Malformed, check_component

from ..admission import Capacity
from ..calls.call import Call
from ..calls.skill import Context, NotLoadable, Skill, TunedSkill
from ..config.limits import Limits
from ..errors import HostError, Overloaded
from ..tuning.format import Tuning
from ..tuning.loading import tuning_in_component
from . import wasi
from .adapters import local, pharia
from .adapters.local import DraftRunner, LocalSkill
from .adapters.pharia import PhariaSkill
from .cache import CompileCache
from .native.instance import Instance, Linked
from .native.linking import Compiled, Interface, link
from .native.memory import survey
from .runtime import Runtime

log = logging.getLogger(__name__)

_READS_AT_ONCE = 2
_START_SECONDS = 10
_NAME = re.compile(r"([^/]+)/([^@]+)@(0\.\d+|\d+)\.\S+")
_LOCAL, _PHARIA = "pharia-local:skill", "pharia:skill"
_IMPORTS: Mapping[tuple[str, str], Mapping[str, Interface]] = {
    (_LOCAL, "1"): local.INTERFACES,
    (_PHARIA, "0.3"): pharia.INTERFACES_0_3,
    (_PHARIA, "0.4"): pharia.INTERFACES_0_4,
    (_PHARIA, "0.5"): pharia.INTERFACES_0_4,
}


class _Changed(NotLoadable):
    """The file is no longer what it was when its compile was queued."""


class Sandbox:
    """Loads components. Each call of one gets a fresh instance that is held to `limits`."""

    def __init__(self, limits: Limits, cache_dir: Path, capacity: Capacity | None = None) -> None:
        self.limits, self.cache_dir = limits, cache_dir
        self._runtime = Runtime(limits, capacity)
        self._reading = asyncio.Semaphore(_READS_AT_ONCE)
        self._cache = CompileCache(
            self._runtime.engine, cache_dir / "compiled", limits.compile_cache
        )

    @property
    def guest_memory(self) -> int:
        """The bytes that count towards `limits.total_skill_memory` now."""
        return self._runtime.budget.used

    async def load(self, path: Path, *, tuned: bool = True) -> Skill:
        """Raises `NotLoadable`. Later changes to the file do not affect the result."""
        compiled, digest, tuning = await self._compiled(path)
        skill = await asyncio.to_thread(link_skill, self._runtime, compiled, f"sha256:{digest}")
        if tuned and not tuning and (folder := path.with_suffix(SUFFIX)).is_dir():
            log.warning("%s was built without %s. Build it again.", path.name, folder.name)
        return TunedSkill(skill, tuning, embedded=True) if tuned and tuning else skill

    async def load_draft_runner(self, path: Path) -> DraftRunner:
        compiled, *_ = await self._compiled(path)
        return await asyncio.to_thread(_link_draft_runner, self._runtime, compiled)

    def close(self) -> None:
        """End every compiler process, and every guest at its next check."""
        self._runtime.close()
        self._cache.close()

    async def _compiled(self, path: Path) -> tuple[Compiled, str, Tuning | None]:
        """A file is held only while it is read or compiled, and not while it waits for either."""
        while True:
            async with self._reading:
                digest, tuning = await asyncio.to_thread(self._first_read, path)
                compiled = await asyncio.to_thread(self._cache.get, digest)
            with suppress(_Changed):
                source = partial(self._read_again, path, digest)
                return compiled or await self._cache.compile(digest, source), digest, tuning

    def _first_read(self, path: Path) -> tuple[str, Tuning | None]:
        source, digest = self._read(path)
        return digest, tuning_in_component(source)

    @contextmanager
    def _read_again(self, path: Path, digest: str) -> Iterator[bytes]:
        try:
            source, found = self._read(path)
        except NotLoadable:
            raise _Changed(path.name) from None
        if found != digest:
            raise _Changed(path.name)
        with self._runtime.budget.counting(len(source)):
            yield source

    def _read(self, path: Path) -> tuple[bytes, str]:
        try:
            # Opening a named pipe would block for ever.
            if not stat.S_ISREG(path.stat().st_mode):
                raise NotLoadable(f"{path} is not a file.")
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                if size > self.limits.component_size:
                    limit = self.limits.describe("component_size")
                    raise NotLoadable(f"The file is larger than {limit}.")
                source = file.read(size)
            check_component(source)
        except OSError as error:
            raise NotLoadable(f"The file cannot be read: {error}.") from None
        except Malformed as error:
            raise NotLoadable(
                f"The file is no component: {error}. Make one with pharia-skill build."
            ) from None
        return source, hashlib.sha256(source).hexdigest()


class _InterfaceName(NamedTuple):
    """`series` is the part of the version within which WIT keeps things compatible."""

    package: str
    interface: str
    series: str


def link_skill(runtime: Runtime, compiled: Compiled, digest: str) -> Skill:
    exports = _exports(runtime, compiled)
    if any(name.package == _LOCAL and name.interface == "draft" for name in exports):
        raise NotLoadable("The component is the runner for drafts, not a skill.")
    for name, export in exports.items():
        adapter = {_LOCAL: local, _PHARIA: pharia}.get(name.package)
        if not adapter or name.interface not in adapter.HANDLERS:
            continue
        if (name.package, name.series) not in _IMPORTS:
            raise NotLoadable(
                f"The component is built for {export}, and this host runs {_PHARIA} 0.3, 0.4 "
                f"and 0.5 and {_LOCAL} 1. Rebuild it with this host's pharia-skill."
            )
        linked = _link(runtime, compiled, {export: adapter.SIGNATURES[name.interface]})
        kind = adapter.HANDLERS[name.interface]
        if adapter is local:
            return LocalSkill(linked, export, kind, digest)
        # PhariaEngine reports 0.5 as 0.4 too.
        return PhariaSkill(linked, export, kind, digest, "0.3" if name.series == "0.3" else "0.4")
    found = ", ".join(compiled.component.type.exports(runtime.engine)) or "nothing"
    raise NotLoadable(f"The component is no skill: it exports {found}.")


def _link_draft_runner(runtime: Runtime, compiled: Compiled) -> DraftRunner:
    exports = _exports(runtime, compiled)
    try:
        names = {name: exports[_InterfaceName(_LOCAL, name, "1")] for name in local.SIGNATURES}
    except KeyError:
        raise NotLoadable("The component is no runner for drafts.") from None
    linked = _link(runtime, compiled, {names[name]: local.SIGNATURES[name] for name in names})
    return DraftRunner(linked, names["draft"], {k: names[n] for n, k in local.HANDLERS.items()})


def _parse(name: str) -> _InterfaceName:
    found = _NAME.fullmatch(name)
    return _InterfaceName(*found.groups()) if found else _InterfaceName("", name, "")


def _exports(runtime: Runtime, compiled: Compiled) -> dict[_InterfaceName, str]:
    return {_parse(name): name for name in compiled.component.type.exports(runtime.engine)}


def _provide(imported: str) -> Interface | None:
    package, interface, series = _parse(imported)
    if package.startswith("wasi:") and series == "0.2":
        return wasi.interface(f"{package.removeprefix('wasi:')}/{interface}")
    return _IMPORTS.get((package, series), {}).get(interface)


def _link(runtime: Runtime, compiled: Compiled, exports: Mapping[str, Mapping[str, str]]) -> Linked:
    linked = link(runtime, compiled, _provide, exports)
    try:
        with _trial(linked) as instance:
            linked.memories = survey(instance.handles.store)
        # Again as a call does it, so that a component that can never start is reported now.
        with _trial(linked):
            pass
    except Overloaded:
        pass  # Only the second trial counts its memory, and a busy host is no fault of the file.
    except HostError as error:
        raise NotLoadable(f"The component cannot start. {error}") from None
    return linked


def _trial(linked: Linked) -> Instance:
    deadline = time.monotonic() + _START_SECONDS
    call = Call(deadline=deadline, time_limit=f"the {_START_SECONDS} s that starting may take")
    instance = Instance(linked, Context(call, cast(Any, None), lambda item: None, lambda _: None))
    instance.describing = True
    return instance
