"""A batch's memory and throughput: `python -m benchmarks.batch`.

Both run the real commands. Exits 1 if memory grows by a tenth from 10,000 rows to 100,000, or if a
batch has less than 90% of the throughput of the same requests sent to a host at once.
"""

import argparse
import asyncio
import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import psutil
import wasmtime

from .hosts import PHARIA_HOST, running_host

MODEL = ["--model", "default=HuggingFaceTB/SmolLM2-135M-Instruct"]
MOST_GROWTH, LEAST_THROUGHPUT = 1.1, 0.9

SKILL = """
from pydantic import BaseModel
from pharia_skill import CompletionParams, Csi, skill

class Text(BaseModel):
    text: str

@skill
def go_on(csi: Csi, input: Text) -> Text:
    # Replies of different lengths, so that places in the batch come free one by one.
    params = CompletionParams(max_tokens=4 + len(input.text) % 16, temperature=0)
    return Text(text=csi.complete("default", input.text, params).text)
"""

# It returns its input, and costs so little that 100,000 calls take a minute.
ECHO = """
(component
  (core module $m
    (memory (export "memory") 1)
    (data (i32.const 32) "\\28\\00\\00\\00\\02\\00\\00\\00{}")
    (func (export "realloc") (param i32 i32 i32 i32) (result i32) (i32.const 1024))
    (func (export "run") (param i32 i32) (result i32)
      (i32.store (i32.const 4) (local.get 0))
      (i32.store (i32.const 8) (local.get 1))
      (i32.const 0))
    (func (export "metadata") (result i32) (i32.const 32)))
  (core instance $i (instantiate $m))
  (type $kind (enum "invalid-input" "raised" "csi"))
  (type $failure (record (field "kind" $kind) (field "message" string) (field "traceback" string)))
  (func $run (param "input" string) (result (result string (error $failure)))
    (canon lift (core func $i "run") (memory (core memory $i "memory"))
      (realloc (core func $i "realloc"))))
  (func $metadata (result string)
    (canon lift (core func $i "metadata") (memory (core memory $i "memory"))))
  (instance $handler
    (export "failure-kind" (type $kind)) (export "failure" (type $failure))
    (export "run" (func $run)) (export "metadata" (func $metadata)))
  (export "pharia-local:skill/function-handler@1.0.0" (instance $handler)))
"""


def peak_memory(folder: Path, rows: int) -> int:
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text"], *([f"{row} {'word ' * 200}"] for row in range(rows))])
    command = [*PHARIA_HOST, "batch", "echo.wasm", "rows.csv", "-o", "out.jsonl", "--restart"]
    process, peak = psutil.Popen(command, cwd=folder), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    with (folder / "out.jsonl").open() as file:
        echoed = [int(json.loads(line)["output"]["text"].split()[0]) for line in file]
    if echoed != list(range(rows)):
        sys.exit("A row was lost, doubled or moved.")
    return peak


def memory(folder: Path) -> bool:
    (folder / "echo.wasm").write_bytes(wasmtime.wat2wasm(ECHO))
    few, many = (peak_memory(folder, rows) for rows in (10_000, 100_000))
    print(f"Peak memory: {few / 2**20:.1f} MiB for 10,000 rows, {many / 2**20:.1f} for 100,000")
    print(f"That is {many / few:.3f} times as much (at most {MOST_GROWTH})")
    return many / few <= MOST_GROWTH


def prompts(rows: int, seed: int) -> list[dict[str, str]]:
    """Each begins differently, so that no run finds another's in the cache."""
    seeded = random.Random(seed)
    topics = ("a storm", "the old harbour", "two cats", "a very long journey", "bread", "the moon")
    return [
        {"text": f"{seeded.randrange(100, 1000)}. A story of {topics[row % 6]}. Once upon a"}
        for row in range(rows)
    ]


async def at_once(url: str, inputs: list[dict[str, str]]) -> float:
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(timeout=None, limits=limits, trust_env=False) as http:
        started, route = time.monotonic(), f"{url}/v1/skills/local/go_on/run"
        for response in await asyncio.gather(*(http.post(route, json=row) for row in inputs)):
            response.raise_for_status()
        return time.monotonic() - started


def batch(folder: Path, inputs: list[dict[str, str]], *flags: str) -> float:
    """From the moment that it opens its results to that of the last one."""
    (folder / "in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in inputs))
    command = [*PHARIA_HOST, "batch", "skills/go_on.py", "in.jsonl", "-o", "out.jsonl", "--restart"]
    # The state is written to again as rows end, so its time of change is not the start.
    (state := folder / "out.jsonl.resume").unlink(missing_ok=True)
    with subprocess.Popen([*command, *flags], cwd=folder, stderr=subprocess.DEVNULL) as process:
        while not state.exists() and process.poll() is None:
            time.sleep(0.005)
        began = time.time()
    if process.returncode:
        sys.exit(f"The batch ended with status {process.returncode}.")
    return (folder / "out.jsonl").stat().st_mtime - began


def throughput(folder: Path, rows: int, rounds: int) -> bool:
    (folder / "skills").mkdir()
    (folder / "skills/go_on.py").write_text(SKILL)
    seconds: dict[str, list[float]] = {"at once": [], "batch": [], "batch --url": []}
    with running_host(folder, "skills", *MODEL) as (url, _):
        asyncio.run(at_once(url, prompts(8, -1)))
        for round in range(rounds):
            seconds["at once"].append(asyncio.run(at_once(url, prompts(rows, 2 * round))))
            seconds["batch --url"].append(batch(folder, prompts(rows, 2 * round + 1), "--url", url))
            # The first call loads the model, which the host has done before it is ready.
            loading = batch(folder, [{"text": "Load the model.."}], *MODEL)
            seconds["batch"].append(batch(folder, prompts(rows, 2 * round), *MODEL) - loading)
            print({name: f"{taken[-1]:.1f} s" for name, taken in seconds.items()}, file=sys.stderr)
    speeds = {name: rows / statistics.median(taken) for name, taken in seconds.items()}
    for name, speed in speeds.items():
        print(f"{name:<12} {speed:6.2f} rows a second  {speed / speeds['at once']:.2f} times")
    return min(speeds.values()) >= LEAST_THROUGHPUT * speeds["at once"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "throughput"])
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(PHARIA_DATA_DIR=name, METRICS_ADDRESS="")
        flat = given.only == "throughput" or memory(Path(name))
        fast = given.only == "memory" or throughput(Path(name), given.rows, given.rounds)
    sys.exit(0 if flat and fast else 1)


if __name__ == "__main__":
    main()
