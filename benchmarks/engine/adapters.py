"""What adapters cost a batch: its throughput with one and with four of them, against none.

python -m benchmarks.engine.adapters [--model SOURCE] [--requests 8 32]

The adapters have random weights of the trainer's rank and type. Requests take them in turn, and
have random prompts that share no prefix. The engine does not speculate. Speeds include the prompts.
"""

import argparse
import random
import statistics
import time

import torch

from pharia_host.config.models import DEFAULT_MODEL
from pharia_host.config.settings import EngineSettings
from pharia_host.engine.jobs import Adapter, Generate, LoadAdapter, ModelInfo, ModelSpec, Step
from pharia_host.engine.loop import InlineEngine
from pharia_host.engine.networks.torch import lora
from pharia_host.engine.trainer import RANK

from ..gguf_export import model_folder

MIXES = (0, 1, 4)


def random_adapter(engine: InlineEngine) -> Adapter:
    tensors = {}
    for projection in vars(engine.loop.model("m").network)["lora"].projections:
        for name, outputs in projection.outputs.items():
            for part, shape in (("A", (RANK, projection.inputs)), ("B", (outputs, RANK))):
                tensors[lora.tensor_name(name, part)] = 0.01 * torch.randn(shape).bfloat16()
    adapter = Adapter.of(lora.encode(tensors, engine.loop.model("m").spec.fingerprint(), 1))
    if refusal := engine.run(LoadAdapter("m", adapter))[0][0]:
        raise SystemExit(str(refusal))
    return adapter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--requests", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--prompt", type=int, default=32, help="tokens of each prompt")
    parser.add_argument("--tokens", type=int, default=32, help="tokens of each reply")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    engine, folder = InlineEngine(EngineSettings(guess_tokens=0)), model_folder(options.model)
    [[info]] = engine.run(ModelSpec("m", folder))
    if not isinstance(info, ModelInfo):
        raise SystemExit(str(info))
    print(f"The engine computes it as: {engine.loop.describe('m')}.")
    adapters = [random_adapter(engine) for _ in range(max(MIXES))]

    def speed(requests: int, mix: int, tokens: int) -> float:
        jobs = [
            Generate(
                "m",
                random.choices(range(info.vocab_size // 2), k=options.prompt),
                tokens,
                frozenset(),
                adapter=adapters[number % mix] if mix else None,
            )
            for number in range(requests)
        ]
        began = time.perf_counter()
        steps = [step for reply in engine.run(*jobs) for step in reply]
        seconds = time.perf_counter() - began
        if failed := [step for step in steps if not isinstance(step, Step)]:
            raise SystemExit(str(failed[0]))
        return requests * tokens / seconds

    speed(max(MIXES), max(MIXES), 2)
    print("| requests | adapters | tokens a second | against none (range) |\n" + "| --- " * 4 + "|")
    for requests in options.requests:
        rounds = [
            [speed(requests, mix, options.tokens) for mix in MIXES] for _ in range(options.rounds)
        ]
        for at, mix in enumerate(MIXES):
            ratios = [speeds[at] / speeds[0] for speeds in rounds]
            print(
                f"| {requests} | {mix} | {statistics.median(r[at] for r in rounds):.1f} | "
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"
            )


if __name__ == "__main__":
    main()
