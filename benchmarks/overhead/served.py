"""A real host whose network costs nothing, and what its processes use."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from ..engine.contenders import started

BATCH_SIZE = 256
STEP_TIME, HALVES = "NULL_STEP_MILLISECONDS", "NULL_STEPS_OVERLAP"
"""The variables that make the engine's network take time, and let its steps overlap."""


class ProcessorTimes(NamedTuple):
    """In seconds. `server` is every process of the host but the engine's."""

    engine: float
    server: float
    client: float


@dataclass(frozen=True)
class Served:
    url: str
    server: psutil.Process
    profiles: Path | None

    @property
    def engine(self) -> psutil.Process:
        children = self.server.children(recursive=True)
        return next(child for child in children if f"{__package__}.engine" in child.cmdline())

    def processor_times(self) -> ProcessorTimes:
        processes = [self.server, *self.server.children(recursive=True)]
        used = {process.pid: sum(process.cpu_times()[:2]) for process in processes}
        engine = used.pop(self.engine.pid)
        return ProcessorTimes(engine, sum(used.values()), time.process_time())

    @contextmanager
    def profiled(self, name: str) -> Iterator[None]:
        if self.profiles is None:
            yield
            return
        self.profiles.mkdir(parents=True, exist_ok=True)
        command = ["py-spy", "record", "--format", "raw", "--function", "--nonblocking"]
        spies = [
            subprocess.Popen(
                [*command, "--pid", str(pid), "--output", self.profiles / f"{name}, {part}.txt"],
                stdout=subprocess.DEVNULL,
            )
            for part, pid in (("engine", self.engine.pid), ("server", self.server.pid))
        ]
        try:
            yield
        finally:
            for spy in spies:
                spy.send_signal(signal.SIGINT)
                spy.wait()


@contextmanager
def served(
    model: Path, skills: Path, flags: list[str], profiles: Path | None, **variables: str
) -> Iterator[Served]:
    root = str(Path(__file__).parents[2])
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.getenv("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.toml")
        # A GPU's defaults. Its host has no use for compute threads.
        config.write_text(f"[engine]\nbatch-size = {BATCH_SIZE}\nstep-tokens = 2048\nthreads = 1\n")
        command = ["env", *(f"{name}={value}" for name, value in variables.items())]
        command += [sys.executable, "-m", f"{__package__}.host", "run", "--config", str(config)]
        command += ["--model", f"default={model}", "--data-dir", folder, str(skills)]
        with started("pharia-host", [*command, *flags, "--port"], "ready", Path(folder)) as host:
            yield Served(host.url, psutil.Process(host.pid), profiles)
