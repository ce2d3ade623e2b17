"""The host that the hostile mode starts on loopback, with its skills, tokens and model."""

import json
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from pharia_host.config.models import DEFAULT_EMBEDDING_MODEL
from pharia_host.inference.checkpoints import fetch_tokenizer, fetch_weights, open_files
from pharia_skill.build import collection, discovery
from pharia_skill.build.component import build
from pharia_skill.disk import cache_dir

from ..hosts import PHARIA_HOST, running_host
from .client import Client, Reply
from .watch import is_engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAIN_SECONDS = 3
ORDINARY, HOSTILE = "the-ordinary-callers-token", "the-hostile-callers-token"

_SKILL = """
import time
from pydantic import BaseModel
from pharia_skill import Csi, skill
{value}

class Input(BaseModel):
    id: int
    sleep: float = 0

class Output(BaseModel):
    id: int
    value: int

@skill
def echo(csi: Csi, input: Input) -> Output:
    time.sleep(input.sleep)
    return Output(id=input.id, value=VALUE)
"""

_PAGES = """
from pydantic import BaseModel
from pharia_skill import Csi, File, skill

class Input(BaseModel):
    scan: File

class Output(BaseModel):
    pages: int

@skill
def pages(csi: Csi, input: Input) -> Output:
    work = csi.read if input.scan.name.endswith(".csv") else csi.render
    return Output(pages=len(work(input.scan)))
"""

_ALL = ["skills", "tools", "models", "documents"]
_CONFIG = f"""
drain-timeout = {DRAIN_SECONDS}
metrics-address = ""
log-level = "warning"
data-dir = "data"
models.default = "./model"
access.tokens.ordinary = {{ secret = "{ORDINARY}", namespaces = ["local"], allow = {_ALL} }}
access.tokens.hostile = {{ secret = "{HOSTILE}", admin = true, allow = {_ALL} }}

[namespaces.local]
directory = "skills"
native-tools = ["add"]

[[namespaces.local.mcp-servers]]
command = {json.dumps(sys.executable)}
args = [{json.dumps(str(Path(__file__).with_name("tool_server.py")))}]
"""


@dataclass(frozen=True)
class HostUnderLoad:
    folder: Path
    process: psutil.Popen
    port: int

    @property
    def engine(self) -> psutil.Process:
        return next(filter(is_engine, self.process.children()))

    @property
    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            sys.exit((self.folder / "host.log").read_text())
        return "Ready on" in (self.folder / "host.log").read_text()

    def client(self) -> Client:
        return Client(self.port, HOSTILE)

    async def post(self, path: str, body: object, method: str = "POST") -> Reply:
        """With the hostile token, on a connection of its own, which cancelling hangs up."""
        with closing(self.client()) as client:
            return await client.post(path, body, method)

    async def get(self, path: str) -> Reply:
        return await self.post(path, b"", "GET")


def prepare(folder: Path) -> None:
    """Writes the model, the settings and a draft that takes files."""
    (folder / "skills").mkdir()
    (folder / "skills/pages.py").write_text(_PAGES)
    for source in (DEFAULT_EMBEDDING_MODEL, MODEL):
        fetch_tokenizer(files := open_files(source))
        fetch_weights(files)
    (folder / "model").mkdir()
    for file in files.folder.iterdir():
        (folder / "model" / file.name).symlink_to(file)
    (folder / "config.toml").write_text(_CONFIG)


def populate(folder: Path) -> None:
    """Adds 40 components, two drafts and a document of 1 MB."""
    skills = folder / "skills"
    (skills / "bulky/data").mkdir(parents=True)
    (skills / "bulky/__init__.py").write_text(_SKILL.format(value="VALUE = 0"))
    for number in range(2000):
        (skills / f"bulky/data/{number}.txt").write_text(str(number))
    (skills / "edited.py").write_text(_SKILL.format(value="from helper import VALUE"))
    (skills / "helper.py").write_text("VALUE = 0")

    (folder / "echo.py").write_text(_SKILL.format(value="VALUE = 0"))
    shutil.copy(_build_echo(folder), skills / "echo.wasm")
    for number in range(39):
        (skills / f"echo-{number}.wasm").hardlink_to(skills / "echo.wasm")

    # Such long words are few tokens, so that embedding them takes no time.
    (folder / "one.txt").write_text(" ".join(["x" * 999] * 1000))
    adding = [*PHARIA_HOST, "index", "add", "load/large", "one.txt"]
    subprocess.run(adding, cwd=folder, check=True, capture_output=True)


def _build_echo(folder: Path) -> Path:
    return build(collection.collect(discovery.at(folder / "echo.py"))).path


def rebuilds_a_truncated_component(folder: Path) -> bool:
    with _build_echo(folder).open("r+b") as cached:
        cached.truncate(1 << 20)
    return _build_echo(folder).stat().st_size > 1 << 20


@contextmanager
def running(folder: Path, *flags: str) -> Iterator[HostUnderLoad]:
    """Yields as soon as it listens. It starts with 1,024 descriptors, as on many systems."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most))
    with running_host(folder, *flags, until="Starting") as (url, process):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(10_240, most), most))
        try:
            yield HostUnderLoad(folder, process, int(url.rpartition(":")[2]))
        finally:
            if process.poll() is None:
                process.kill()


def survivors_of_a_kill_during_a_build(folder: Path) -> int:
    shutil.copytree(cache_dir() / "pydantic", folder / "cold/pydantic")
    config = folder / "cold.toml"
    config.write_text(f'cache-dir = "cold"\n{_CONFIG}')
    with running(folder, "--config", str(config)) as host:

        def building() -> bool:
            return any("componentize" in child.cmdline() for child in host.process.children())

        _wait(building, 120)
        time.sleep(0.5)
        children = host.process.children(recursive=True)
        host.engine.suspend()
    return survivors(children)


def survivors(children: list[psutil.Process]) -> int:
    """How many of these are still there 3 s after their host has ended. It kills them."""

    def living() -> list[psutil.Process]:
        return [c for c in children if c.is_running() and c.status() != psutil.STATUS_ZOMBIE]

    _wait(lambda: not living(), 3)
    for child in (left := living()):
        child.kill()
    return len(left)


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if condition():
                return
        except psutil.Error:
            pass  # A process ended while it was looked at.
        time.sleep(0.05)
