"""The host beside transformers' `generate` and any OpenAI-compatible server, in turns over HTTP.

python -m benchmarks.engine [--llama-server PROGRAM] [--peer NAME=URL]... [--out FOLDER]

Speeds are reply tokens over the time from request to reply, so the prompt's cost is included.
"""

import argparse
import json
import random
import re
import statistics
import sys
import tempfile
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import jsonschema_rs
import psutil

from ..gguf_export import model_folder
from . import contenders
from .contenders import Contender
from .report import Result, Results, plot, table
from .workloads import WORKLOADS, Json, Workload, extraction, questions_on_a_context

MB = 10**6
SMALL_CACHE, ALLOWANCE = 128 * MB, 600 * MB
SINGLES = 3


def race(
    workload: Workload, field: list[Contender], rounds: int, chance: random.Random
) -> dict[str, Result]:
    results = {contender.name: Result() for contender in field}
    # The first round only warms up. It fills each server's caches with the shared prompt.
    for turn in range(rounds + 1):
        repeats = SINGLES if turn and workload.concurrency == 1 else 1
        waves = [
            [workload.request(chance) for _ in range(workload.concurrency)] for _ in range(repeats)
        ]
        for contender in field:
            if not turn and contender.name == contenders.GENERATE and workload.concurrency > 1:
                continue  # It keeps nothing between requests.
            times, replies = zip(*map(contender.ask, waves), strict=True)
            pairs = list(zip(chain(*waves), chain(*replies), strict=True))
            speed = sum(reply["usage"]["completion_tokens"] for _, reply in pairs) / sum(times)
            print(
                f"{workload.name} × {workload.concurrency}, {contender.name}: {speed:.0f}",
                file=sys.stderr,
            )
            if turn:
                results[contender.name].speeds.append(speed)
                results[contender.name].valid += [_valid(*pair) for pair in pairs]
    return results


def _valid(request: Json, reply: Json) -> bool:
    if "response_format" not in request:
        return True
    try:
        value = json.loads(reply["choices"][0]["message"]["content"])
    except ValueError:
        return False
    return jsonschema_rs.is_valid(request["response_format"]["json_schema"]["schema"], value)


def cached_context(host: Contender, rounds: int, chance: random.Random) -> str:
    firsts, seconds = [], []
    for _ in range(rounds):
        first, second = questions_on_a_context(chance)
        taken, (reply,) = host.ask([first])
        firsts.append(taken)
        seconds.append(host.ask([second])[0])
    cold, warm = statistics.median(firsts), statistics.median(seconds)
    return (
        f"On a prompt of {reply['usage']['prompt_tokens']:,} tokens, the first token takes "
        f"{cold * 1000:.0f} ms, and {warm * 1000:.0f} ms for a second question: "
        f"{cold / warm:.1f} times sooner (target 8)."
    )


def peak_memory(model: Path, scratch: Path, chance: random.Random) -> str:
    """Linux records the peak from the process's start, so loading is included."""
    weights = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    peaks = []
    with contenders.host(model, scratch, f"[engine]\ncache-size = {SMALL_CACHE}\n") as host:
        children = psutil.Process(host.pid).children()
        (engine,) = (child for child in children if "pharia_host.engine.process" in child.cmdline())
        for count in (16, 160):
            long = [questions_on_a_context(chance)[0] for _ in range(count // 16)]
            host.ask([*long, *(extraction(chance) for _ in range(count - len(long)))])
            status = Path(f"/proc/{engine.pid}/status").read_text()
            peaks.append(int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024 / MB)
    return (
        f"The engine's peak memory is {peaks[0]:.0f} MB with 16 requests at once and "
        f"{peaks[1]:.0f} MB with 160 (target {(weights + SMALL_CACHE + ALLOWANCE) / MB:.0f} MB: "
        f"weights {weights / MB:.0f} + cache {SMALL_CACHE // MB} + {ALLOWANCE // MB})."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the engine beside other servers.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-server", type=Path, metavar="PROGRAM", help="start it as a peer")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--no-generate", action="store_true", help="leave out the slow baseline")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir(), "pharia-engine"))
    arguments = parser.parse_args()
    model, chance = model_folder(arguments.model).absolute(), random.Random(0)

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        with ExitStack() as stack:
            field = [stack.enter_context(contenders.host(model, scratch))]
            if not arguments.no_generate:
                field.append(stack.enter_context(contenders.generate(model, scratch)))
            if program := arguments.llama_server:
                field.append(stack.enter_context(contenders.llama_server(program, model, scratch)))
            for given in arguments.peer:
                name, _, url = given.partition("=")
                field.append(contenders.peer(name, url or name))
            results: Results = {w: race(w, field, arguments.rounds, chance) for w in WORKLOADS}
            parts = [
                f"Reply tokens a second, the median of {arguments.rounds} rounds:",
                table(results),
            ]
            parts.append(cached_context(field[0], arguments.rounds, chance))
        if sys.platform == "linux":
            parts.append(peak_memory(model, scratch, chance))

    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "engine.md").write_text("\n\n".join(parts) + "\n")
    plot(results, arguments.out / "engine.png")
    print(*parts, f"The table and the plot are in {arguments.out}.", sep="\n\n")


if __name__ == "__main__":
    main()
