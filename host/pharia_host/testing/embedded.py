"""The host's services on a background thread, so that a skill can run on the caller's own."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from anyio.from_thread import start_blocking_portal

from ..app import open_local_services
from ..calls.access import Grants
from ..calls.call import Call
from ..config.settings import Settings
from ..csi.host import BlockingCsi, HostCsi
from ..csi.operations import Services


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

    def csi(self) -> closing[BlockingCsi]:
        """It has no time limit, so a debugger may pause the skill for as long as it likes."""
        call = Call(Grants.local(self.services.settings))
        return closing(BlockingCsi(HostCsi(self.services, call), self.loop))
