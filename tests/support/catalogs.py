"""A catalog on a real sandbox, without HTTP."""

import asyncio
import json
import os
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass

from pharia_host.catalog.catalog import Catalog
from pharia_host.config.settings import Settings
from pharia_host.sandbox.loader import Sandbox
from pharia_host.tools.toolbox import Toolbox
from tests.sandbox.guests import Caller


class GatedSandbox(Sandbox):
    """Its loads wait while `gate` is closed, as they would for a long compile."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.loads, self.gate = 0, asyncio.Event()
        self.gate.set()

    async def load(self, path):
        self.loads += 1
        await self.gate.wait()
        return await super().load(path)


@dataclass
class Served:
    catalog: Catalog
    sandbox: GatedSandbox
    toolbox: Toolbox
    fetches: list

    async def ask(self, skill):
        found = await self.catalog.get(*skill.split("/", 1))
        return json.loads(await asyncio.to_thread(Caller().run, found))

    async def comes_to_answer(self, skill, expected):
        """Call until the answer is `expected`. No call may fail."""
        async with asyncio.timeout(120):
            while await self.ask(skill) != expected:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def tools(self, namespace):
        return [tool.name for tool in await self.toolbox.list_tools(namespace)]


@asynccontextmanager
async def serving(data_dir, namespaces, **more):
    given = {"namespace_update_interval": 0.02, "data_dir": data_dir, "namespaces": namespaces}
    settings = Settings.model_validate(given | more)
    async with AsyncExitStack() as stack:
        sandbox = stack.enter_context(closing(GatedSandbox(settings.limits, settings.cache_dir)))
        toolbox, fetches = Toolbox(), []
        stack.push_async_callback(toolbox.close)
        catalog = Catalog(
            settings, sandbox, toolbox.configure, lambda *fetch: fetches.append(fetch)
        )
        stack.push_async_callback(catalog.close)
        await catalog.start()
        yield Served(catalog, sandbox, toolbox, fetches)


async def until(check):
    async with asyncio.timeout(120):
        while not check():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def save(path, content):
    """Replace a file at a stroke, with a time later than that of any file saved before."""
    staged = path.with_name(".staged")
    staged.write_bytes(content.encode() if isinstance(content, str) else content)
    os.utime(staged, ns=(time.time_ns(),) * 2)
    staged.replace(path)
