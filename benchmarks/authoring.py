"""The author's loop: `python -m benchmarks.authoring`.

Times the commands as a user runs them, and a saved edit until its first answer.
"""

import asyncio
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pharia_host.calls.call import Call
from pharia_host.calls.skill import Context, Skill
from pharia_host.catalog.directory import draft_stamp
from pharia_host.config.limits import Limits
from pharia_host.sandbox.drafts import Drafts
from pharia_host.sandbox.loader import Sandbox
from pharia_skill.disk import cache_dir
from pharia_skill.testing import StubCsi

HAIKU = Path(__file__).parents[1] / "skills/haiku.py"


def seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def pharia_skill(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "pharia_skill.cli", *arguments]
    subprocess.run(command, check=True, capture_output=True)


def call(skill: Skill) -> None:
    context = Context(Call(), StubCsi(), write=lambda item: None, print=lambda text: None)
    assert b"snow" in skill.run(b'{"topic": "snow"}', context)


def edit(source: Path) -> None:
    with source.open("a") as file:
        file.write(f"# {os.urandom(8).hex()}\n")


def measure(folder: Path, sandbox: Sandbox, loop: asyncio.Runner) -> None:
    source, built = Path(shutil.copy(HAIKU, folder)), folder / "haiku.wasm"
    drafts = Drafts(sandbox)
    draft = loop.run(drafts.load(source))

    def edit_and_call() -> None:
        edit(source)
        call(loop.run(drafts.load(source)))

    edit(source)
    build = seconds(lambda: pharia_skill("build", source, "-o", built), 1)
    rebuild = seconds(lambda: pharia_skill("build", source, "-o", built), 5)
    compiling = seconds(lambda: loop.run(sandbox.load(built)), 1)
    component = loop.run(sandbox.load(built))
    edited = seconds(edit_and_call, 9)
    for name, value in {
        "pharia-skill --help": seconds(lambda: pharia_skill("--help"), 5),
        "build": build,
        "build, unchanged": rebuild,
        "first load of the component": compiling,
        "draft: from a saved edit to its answer": edited,
        "draft: looking for an edit": seconds(lambda: draft_stamp(source), 99),
        "draft: a call": seconds(lambda: call(draft), 99),
        "component: a call": seconds(lambda: call(component), 99),
    }.items():
        print(f"{name:<40}{value * 1000:>10.1f} ms")
    print(f"{'component':<40}{built.stat().st_size / 1e6:>10.1f} MB")
    print(f"An edit answers {(build + compiling) / edited:.0f} times sooner as a draft.")


def main() -> None:
    sandbox = Sandbox(Limits(), cache_dir())
    try:
        with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as loop:
            measure(Path(folder), sandbox, loop)
    finally:
        sandbox.close()


if __name__ == "__main__":
    main()
