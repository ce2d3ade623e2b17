import asyncio
import json
import shutil
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pharia_host.calls.call import Call
from pharia_host.calls.skill import STACK_SIZE, Context
from pharia_host.config.limits import Limits
from pharia_host.sandbox.drafts import Drafts
from pharia_host.sandbox.loader import Sandbox
from pharia_skill.build import collection, discovery
from pharia_skill.build.component import build
from pharia_skill.disk import cache_dir
from pharia_skill.testing import StubCsi

PROBE = Path(__file__).parent / "probe"


class Caller:
    """Calls one loaded skill, and keeps what its last call wrote and printed."""

    def __init__(self, skill):
        self.skill = skill

    def __call__(self, code, csi=None):
        output = self.send({"code": textwrap.dedent(code)}, csi)
        return output and output["result"]

    def send(self, input, csi=None):
        return json.loads(
            self._on_thread(self.skill.run, json.dumps(input).encode(), csi=csi) or "null"
        )

    def metadata(self):
        return self._on_thread(self.skill.metadata)

    def _on_thread(self, method, *arguments, csi=None):
        self.written, self.printed = [], bytearray()
        call = Call(deadline=time.monotonic() + 120)
        context = Context(call, csi or StubCsi(), self.written.append, self.printed.extend)
        threading.stack_size(STACK_SIZE)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(method, *arguments, context).result()


@pytest.fixture(scope="session")
def sandbox():
    sandbox = Sandbox(Limits(), cache_dir())
    yield sandbox
    sandbox.close()


@pytest.fixture(scope="session")
def draft(sandbox):
    """Loads a path as a draft."""
    drafts = Drafts(sandbox)
    with asyncio.Runner() as loop:
        yield lambda path: Caller(loop.run(drafts.load(path)))


@pytest.fixture(scope="session")
def built_probe():
    return lambda target, kind: build(collection.collect(discovery.at(PROBE, kind)), target)


@pytest.fixture(scope="session")
def probe(sandbox, draft, built_probe, tmp_path_factory):
    """The probe as a "draft", or built for "local" or "pharia"."""
    loaded = {}

    def load(form, kind):
        if form != "draft":
            return Caller(asyncio.run(sandbox.load(built_probe(form, kind).path)))
        if kind == "function":
            return draft(PROBE)
        # A draft has no flag to pick the stream, so this copy has no function.
        copy = shutil.copytree(PROBE, tmp_path_factory.mktemp("stream") / "probe")
        (copy / "main.py").write_text((copy / "main.py").read_text().replace("@skill\n", "\n"))
        return draft(copy)

    def get(form, kind="function"):
        if (form, kind) not in loaded:
            loaded[form, kind] = load(form, kind)
        return loaded[form, kind]

    return get


@pytest.fixture
def write(tmp_path):
    """Writes files, given by their paths below a temporary folder."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path

    return write
