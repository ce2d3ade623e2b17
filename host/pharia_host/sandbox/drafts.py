"""Skills that are served from their source, without a build.

The source is parsed here and imported only inside the sandbox, by one generic component.
"""

import asyncio
import base64
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pharia_skill.build import BuildError, collection, discovery
from pharia_skill.build.component import build_draft_runner
from pharia_skill.guest.bundle import Bundle
from pharia_skill.guest.handlers import NoHost

from ..calls.call import Call, Interrupted
from ..calls.skill import (
    STACK_SIZE,
    Context,
    NotLoadable,
    Skill,
    SkillAborted,
    SkillRaised,
    TunedSkill,
)
from ..tasks import Once, Tasks, in_background
from ..tuning.loading import tuning_in_folder
from .adapters.local import DraftRunner
from .loader import Sandbox

log = logging.getLogger(__name__)

# Every call imports the draft anew, so an import that takes longer than this is a mistake.
_IMPORT_SECONDS = 30.0
# Each holds its files and an instance, and a folder may have hundreds of drafts.
_IMPORTS_AT_ONCE = 4


class Drafts:
    def __init__(self, sandbox: Sandbox, tasks: Tasks | None = None) -> None:
        self._sandbox = sandbox
        self._importing = asyncio.Semaphore(_IMPORTS_AT_ONCE)
        self._runner: Once[DraftRunner] = Once(tasks or Tasks())

    async def load(self, path: Path, *, tuned: bool = True) -> Skill:
        """The skill in a file or a package as it is now. A broken one raises `SkillRaised`."""
        async with self._importing:
            bundle, digest, folder = await asyncio.to_thread(_bundle, path)
            tuning = await asyncio.to_thread(tuning_in_folder, folder) if tuned else None
            skill = await self._load(path.name, bundle, digest)
        return TunedSkill(skill, tuning) if tuning else skill

    async def load_bundle(self, name: str, bundle: Bundle, digest: str) -> Skill:
        async with self._importing:
            return await self._load(name, bundle, digest)

    async def _load(self, name: str, bundle: Bundle, digest: str) -> Skill:
        text = await asyncio.to_thread(lambda: base64.b64encode(bundle.pack()).decode())
        runner = await self.runner()
        try:
            return runner.skill(bundle.kind, digest, await self._prepare(runner, text))
        except (Interrupted, SkillAborted) as error:
            details = getattr(error, "traceback", "")
            raise SkillRaised(f"Importing {name} failed. {error}", details) from None

    async def runner(self) -> DraftRunner:
        return await self._runner.get(None, self._make_runner)

    async def _make_runner(self) -> DraftRunner:
        try:
            cache = self._sandbox.cache_dir
            built = await in_background(lambda: build_draft_runner(cache, _report))
        except BuildError as error:
            log.error("%s\n%s", error, error.details)
            raise NotLoadable(f"The runner for drafts cannot be built. {error}") from None
        return await self._sandbox.load_draft_runner(built)

    async def _prepare(self, runner: DraftRunner, bundle: str) -> str:
        seconds = min(self._sandbox.limits.timeout, _IMPORT_SECONDS)
        limit = f"the {seconds:g} s that an import may take"
        call = Call(deadline=time.monotonic() + seconds, time_limit=limit)
        # What the import prints is shown by each call.
        context = Context(call, NoHost(), write=lambda item: None, print=lambda text: None)
        threading.stack_size(STACK_SIZE)
        thread = ThreadPoolExecutor(1, "draft")
        try:
            return await asyncio.wrap_future(thread.submit(runner.prepare, bundle, context))
        finally:
            call.cancelled.set()
            thread.shutdown(wait=False)


def _bundle(path: Path) -> tuple[Bundle, str, Path]:
    try:
        sources = collection.collect(discovery.at(path.absolute()))
    except BuildError as error:
        raise SkillRaised(str(error)) from None
    except OSError as error:
        raise SkillRaised(f"Cannot read {path.name}: {error.strerror}.") from None
    return sources.bundle(), f"draft:{sources.fingerprint()}", sources.skill.tuning


def _report(step: str) -> None:
    log.info("Making the runner for drafts, which is needed only once. %s.", step)
