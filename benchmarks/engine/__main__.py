"""The host beside transformers' `generate` and any OpenAI-compatible server, in turns over HTTP.

python -m benchmarks.engine [--model SOURCE] [--quant Q4_K_M] [--llama-server PROGRAM] ...

Speeds are reply tokens over the time from request to reply, so the prompt's cost is included.
"""

import argparse
import json
import random
import shlex
import statistics
import sys
import tempfile
from contextlib import AbstractContextManager, ExitStack
from itertools import chain
from pathlib import Path

import jsonschema_rs

from . import contenders
from .contenders import Contender
from .files import Files, prepare
from .report import Result, Results, plot, table
from .workloads import WORKLOADS, Json, Workload, questions_on_a_context

MB = 10**6
CACHE, ALLOWANCE = 600 * MB, 700 * MB
SINGLES = 2
NO_SPECULATION = "no speculation"
LLAMA_FLAGS = "--flash-attn off --load-mode none --no-repack"
NGRAM_FLAGS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 31"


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
            steps = contender.steps() if contender.metrics else 0
            times, replies = zip(*map(contender.ask, waves), strict=True)
            pairs = list(zip(chain(*waves), chain(*replies), strict=True))
            tokens = sum(reply["usage"]["completion_tokens"] for _, reply in pairs)
            speed = tokens / sum(times)
            print(
                f"{workload.name} × {workload.concurrency}, {contender.name}: {speed:.1f}",
                file=sys.stderr,
            )
            if turn:
                result = results[contender.name]
                result.speeds.append(speed)
                result.valid += [_valid(*pair) for pair in pairs]
                result.tokens += tokens
                result.steps += contender.steps() - steps if contender.metrics else 0
    return results


def _valid(request: Json, reply: Json) -> bool:
    message = reply["choices"][0]["message"]
    if "tools" in request:
        schemas = {tool["function"]["name"]: tool["function"] for tool in request["tools"]}
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        called = schemas.get(calls[0]["name"]) if len(calls) == 1 else None
        return called is not None and _fits(called["parameters"], calls[0]["arguments"])
    wanted = request.get("response_format")
    return wanted is None or _fits(wanted["json_schema"]["schema"], message["content"])


def _fits(schema: Json, text: str) -> bool:
    try:
        return jsonschema_rs.is_valid(schema, json.loads(text))
    except ValueError:
        return False


def takes_part(contender: Contender, workload: Workload) -> bool:
    """`generate` has no tools. The variants run only where they answer a question."""
    if contender.name == contenders.GENERATE:
        return workload.name != "tool calls"
    if contender.name == contenders.NGRAM:
        return workload.name == "copying"
    return contender.name != NO_SPECULATION or workload == WORKLOADS[0]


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


def peak_memory(field: list[Contender], files: Files) -> str:
    stored = [files.ours] if files.ours.is_file() else files.ours.glob("*.safetensors")
    weights = sum(file.stat().st_size for file in stored)
    server, *children = field[0].peak_memory()
    peers = (
        f"{c.name}'s is {c.peak_memory()[0] / MB:,.0f} MB."
        for c in field
        if c.name == contenders.LLAMA
    )
    return (
        f"The engine's peak memory is {max(children) / MB:,.0f} MB (target "
        f"{(weights + CACHE + ALLOWANCE) / MB:,.0f} MB: weights {weights / MB:,.0f} + cache "
        f"{CACHE // MB} + {ALLOWANCE // MB}), and the server's is {server / MB:,.0f} MB. "
        + " ".join(peers)
    )


def start(arguments: argparse.Namespace, files: Files, stack: ExitStack) -> list[Contender]:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    engine = f"cache-size = {CACHE}\n"
    servers: list[AbstractContextManager[Contender]] = [
        contenders.host(files.ours, scratch, engine),
        contenders.host(files.ours, scratch, f"{engine}guess-tokens = 0\n", NO_SPECULATION),
    ]
    if not (arguments.no_generate or arguments.quant):
        servers.append(contenders.generate(files.checkpoint, scratch))
    if program := arguments.llama_server:
        for name, more in ((contenders.LLAMA, ""), (contenders.NGRAM, arguments.ngram_flags)):
            flags = shlex.split(f"{arguments.llama_flags} {more}")
            servers.append(contenders.llama_server(name, program, flags, files.gguf, scratch))
    peers = (given.partition("=") for given in arguments.peer)
    return [*map(stack.enter_context, servers), *(contenders.peer(n, u or n) for n, _, u in peers)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the engine beside other servers.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant", help="serve a GGUF file of this type, such as Q4_K_M")
    parser.add_argument("--llama-server", type=Path, metavar="PROGRAM", help="start it as a peer")
    parser.add_argument("--llama-flags", default=LLAMA_FLAGS, metavar="FLAGS")
    parser.add_argument("--ngram-flags", default=NGRAM_FLAGS, metavar="FLAGS")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--no-generate", action="store_true", help="leave out the slow baseline")
    parser.add_argument("--only", metavar="WORKLOAD", choices=sorted({w.name for w in WORKLOADS}))
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir(), "pharia-engine"))
    arguments, chance = parser.parse_args(), random.Random(0)
    out, rounds = arguments.out.absolute(), arguments.rounds
    files = prepare(arguments.model, arguments.quant, out, with_gguf=bool(arguments.llama_server))

    with ExitStack() as stack:
        field = start(arguments, files, stack)
        results: Results = {
            workload: race(workload, [c for c in field if takes_part(c, workload)], rounds, chance)
            for workload in WORKLOADS
            if arguments.only in (None, workload.name)
        }
        parts = [
            f"Reply tokens a second, the median of {rounds} rounds:",
            table(results, on_gguf=bool(arguments.quant)),
        ]
        if not arguments.only:
            parts.append(cached_context(field[0], rounds, chance))
        if sys.platform == "linux":
            parts.append(peak_memory(field, files))

    (out / "engine.md").write_text("\n\n".join(parts) + "\n")
    plot(results, out / "engine.png")
    print(*parts, f"The table, the plot and the model's files are in {out}.", sep="\n\n")


if __name__ == "__main__":
    main()
