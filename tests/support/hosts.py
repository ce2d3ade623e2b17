"""Start the real `pharia-host run` on a free loopback port."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PHARIA_HOST = [sys.executable, "-m", "pharia_host.cli"]

# A model that is never asked, so that a host which needs none starts without the engine.
NO_MODEL = '[models.unused]\nsource = "unused"\nurl = "http://127.0.0.1:9/v1"\n'


@dataclass
class RunningHost:
    url: str
    folder: Path
    process: subprocess.Popen
    http: httpx2.Client

    @property
    def skills(self):
        """The folder that is served as `local`."""
        return self.folder / "skills"

    @property
    def data_dir(self):
        return self.folder / "data"

    def output(self):
        return (self.folder / "stdout").read_text()

    def log(self):
        return (self.folder / "stderr").read_text()

    def records(self):
        *lines, _being_written = self.log().split("\n")
        return [json.loads(line) for line in lines if line.startswith("{")]

    def run(self, skill, input, **options):
        return self.http.post(f"/v1/skills/{_path(skill)}/run", json=input, **options)

    def events(self, skill, input, route="message-stream", **options):
        return sse(self.http.post(f"/v1/skills/{_path(skill)}/{route}", json=input, **options))


def _path(skill):
    return skill if "/" in skill else f"local/{skill}"


def sse(response):
    """A whole response's events as (name, data) pairs."""
    assert response.status_code == 200, response.text
    frames = re.findall(r"event: (\w+)\ndata: (.*)\n\n", response.text)
    assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in frames) == response.text
    return [(name, json.loads(data)) for name, data in frames]


def eventually(check, seconds=120):
    """The first true value of `check()`."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"{check} stayed false for {seconds} s"
        time.sleep(0.05)
    return value


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def running_host(folder, *flags, config="", env=None, wait=True):
    """A ready host that works in `folder`, with `config` as its config.toml and metrics off."""
    folder = Path(folder)
    (folder / "skills").mkdir(parents=True, exist_ok=True)
    (folder / "config.toml").write_text(config)
    command = [*PHARIA_HOST, "run", "skills", "--port", "0", "--data-dir", "data", *map(str, flags)]
    variables = {**os.environ, "METRICS_ADDRESS": "", **(env or {})}
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=stdout, stderr=stderr)

    def announced():
        assert process.poll() is None, (folder / "stderr").read_text()
        word = "Ready" if wait else "Starting"
        return re.search(rf"{word} on (\S+)\n", (folder / "stdout").read_text())

    try:
        url = eventually(announced, 500)[1]
        with httpx2.Client(base_url=url, timeout=300, trust_env=False) as http:
            yield RunningHost(url, folder, process, http)
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
