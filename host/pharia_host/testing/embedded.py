"""The host's services on a background thread, so that a skill can run on the caller's own."""

import asyncio
import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anyio.from_thread import start_blocking_portal

from pharia_skill.build import BuildError, discovery
from pharia_skill.csi import ChatParams, ChatStreamResponse, Message
from pharia_skill.definition import HANDLER_NAMES

from ..app import open_local_services
from ..calls.access import Grants
from ..calls.call import Call
from ..config.settings import Settings
from ..csi.host import BlockingCsi, HostCsi
from ..csi.operations import Services
from ..tuning.loading import tuning_in_folder


@dataclass(frozen=True)
class EmbeddedHost:
    services: Services
    loop: asyncio.AbstractEventLoop

    @staticmethod
    @contextmanager
    def open(settings: Settings) -> Iterator["EmbeddedHost"]:
        with (
            start_blocking_portal() as portal,
            portal.wrap_async_context_manager(open_local_services(settings)) as services,
        ):
            yield EmbeddedHost(services, portal.call(asyncio.get_running_loop))

    def csi(self) -> "closing[_TestCsi]":
        """It has no time limit, so a debugger may pause the skill for as long as it likes."""
        call = Call(Grants.local(self.services.settings))
        return closing(_TestCsi(HostCsi(self.services, call), self.loop))


class _TestCsi(BlockingCsi):
    """Gives each skill its tuning. A test calls a skill as a function, so the stack tells which."""

    def __init__(self, csi: HostCsi, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(csi, loop)
        self._by_file: dict[str, BlockingCsi | None] = {}

    def close(self) -> None:
        super().close()
        for tuned in filter(None, self._by_file.values()):
            tuned.close()

    def _run_batch(self, name: str, requests: Sequence[Any]) -> list[Any]:
        return BlockingCsi._run_batch(self._tuned() or self, name, requests)

    def _chat_stream(
        self, model: str, messages: list[Message], params: ChatParams
    ) -> ChatStreamResponse:
        return BlockingCsi._chat_stream(self._tuned() or self, model, messages, params)

    def _tuned(self) -> BlockingCsi | None:
        modules = (frame.f_globals for frame, _ in traceback.walk_stack(None))
        skills = (module for module in modules if module.keys() & HANDLER_NAMES.values())
        if not (file := next(skills, {}).get("__file__")):
            return None
        if file not in self._by_file:
            self._by_file[file] = self._open(Path(file))
        if tuned := self._by_file[file]:
            tuned.check_tuning()
        return tuned

    def _open(self, file: Path) -> BlockingCsi | None:
        try:
            tuning = tuning_in_folder(discovery.at(file.absolute()).tuning)
        except BuildError:
            return None  # What cannot be built or served cannot have been tuned.
        call = replace(self._csi.call, tuning=tuning, tuned_calls=set())
        return BlockingCsi(replace(self._csi, call=call), self._loop) if tuning else None
