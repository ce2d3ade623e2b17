"""The engine beside transformers' `generate`, in turns within one process.

python -m benchmarks.engine.versus_generate [--model SOURCE | --random SHAPE] [--requests 1 8]

Both get the same prompts of random tokens, which share no prefix, and write the same number of
tokens greedily. The engine does not speculate. Speeds include the prompts.

Each token of a single request reads all the weights, so the memory's bandwidth limits its speed.
"""

import argparse
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from pharia_host.config.settings import EngineSettings
from pharia_host.engine.device import Device, open_device
from pharia_host.engine.jobs import Generate, ModelInfo, ModelSpec, Step
from pharia_host.engine.loop import InlineEngine

from ..gguf_export import model_folder

Requests = list[tuple[list[int], int]]
"""Each prompt, and how many tokens are to follow it."""

Writer = Callable[[Requests], bool]
"""Returns whether it has written all the tokens."""

ENGINE = "engine"
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-1.7b": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
    },
    "lfm2-350m": {
        "model_type": "lfm2",
        "vocab_size": 65_536,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
}
library: Any = transformers


def random_checkpoint(shape: str, work: Path) -> Path:
    """Made once, in the 16 bits in which such models are published."""
    folder = work / f"random-{shape}"
    if not folder.exists():
        torch.manual_seed(0)
        config = library.AutoConfig.for_model(**SHAPES[shape])
        model = library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(staged := folder.with_name(f"{folder.name}.partial"))
        staged.rename(folder)
    return folder


def engine_writer(folder: Path, settings: EngineSettings, device: Device) -> Writer:
    engine = InlineEngine(settings, device)
    [[info]] = engine.run(ModelSpec("m", folder))
    if not isinstance(info, ModelInfo):
        raise SystemExit(str(info))
    print(f"The engine computes it as: {engine.loop.describe('m')}.")

    def write(requests: Requests) -> bool:
        replies = engine.run(*(Generate("m", *request, frozenset()) for request in requests))
        written = sum(len(s.tokens) for reply in replies for s in reply if isinstance(s, Step))
        return written == sum(count for _, count in requests)

    return write


def generate_writer(folder: Path, dtype: str, device: Device) -> Writer:
    """It pads the requests into batches that are as large as the device's memory allows."""
    model = library.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device.place)

    def write(requests: Requests) -> bool:
        longest, most = max(len(p) for p, _ in requests), max(count for _, count in requests)
        given = torch.tensor([[0] * (longest - len(p)) + p for p, _ in requests]).to(device.place)
        options = {"max_new_tokens": most, "do_sample": False, "eos_token_id": None}
        try:
            found = model.generate(given, attention_mask=(given > 0).long(), **options).cpu()
            return bool(found.shape[1] == longest + most)
        except torch.OutOfMemoryError:
            if len(requests) == 1:
                raise
        return write(requests[::2]) and write(requests[1::2])

    return write


def bandwidth(device: Device) -> float:
    """In bytes a second: the better of reading and of copying more than any cache holds."""
    size, repeats = (1 << 29, 20) if device.cuda else (1 << 27, 1)
    source, target = torch.ones(2, size // 4, device=device.place)
    best = 0.0
    for work, moved in ((source.sum, size), (lambda: target.copy_(source), 2 * size)) * 3:
        device.synchronise()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        device.synchronise()
        best = max(best, repeats * moved / (time.perf_counter() - began))
    return best


def weights_read(folder: Path) -> int | None:
    """How many a step reads. With experts or an image encoder, that is not known."""
    sizes = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118
                sizes[name] = math.prod(opened.get_slice(name).get_shape())
    if any(part in name for name in sizes for part in ("expert", "vision", "visual")):
        return None
    # A table of embeddings is read whole only where it is also the head.
    untied = any("lm_head" in name for name in sizes)
    return sum(size for name, size in sizes.items() if not (untied and "embed_tokens" in name))


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the engine beside `generate`.")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--random", choices=SHAPES, help="a model of this shape, with no download")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--prompt", type=int, default=16, metavar="TOKENS")
    parser.add_argument("--reply", type=int, default=32, metavar="TOKENS")
    parser.add_argument("--mixed", action="store_true", help="a batch's lengths vary up to those")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="of generate")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not quiet")
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir(), "pharia-engine"))
    given, chance = parser.parse_args(), random.Random(0)
    clock = time.process_time if given.cpu_time else time.perf_counter
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()

    folder = (
        random_checkpoint(given.random, given.out) if given.random else model_folder(given.model)
    )
    settings = EngineSettings(guess_tokens=0, threads=torch.get_num_threads())
    device = open_device(settings)
    bytes_a_second = bandwidth(device)
    peers = {f"generate, {d}": generate_writer(folder, d, device) for d in given.dtypes}
    if device.cuda:  # By default the cache would leave `generate` no room.
        half = torch.cuda.mem_get_info(device.place)[0] // 2
        settings = settings.model_copy(update={"cache_size": half})
    writers = {ENGINE: engine_writer(folder, settings, device), **peers}

    def batch(size: int) -> Requests:
        def length(most: int) -> int:
            return chance.randint(most // 16 + 1, most) if given.mixed and size > 1 else most

        prompts = (chance.choices(range(10, 5000), k=length(given.prompt)) for _ in range(size))
        return [(prompt, length(given.reply)) for prompt in prompts]

    rows = [["requests", *writers, *(f"× {name}" for name in peers)]]
    for size in given.requests:
        writers[ENGINE](batch(size))  # A GPU records its graphs.
        for write in peers.values():
            write([(prompt, 2) for prompt, _ in batch(size)])
        speeds: dict[str, list[float]] = {name: [] for name in writers}
        for requests in map(batch, [size] * given.rounds):
            for name, write in writers.items():
                began = clock()
                if not write(requests):
                    raise SystemExit(f"The {name} did not write all its tokens.")
                speeds[name].append(sum(count for _, count in requests) / (clock() - began))
        medians = {name: statistics.median(found) for name, found in speeds.items()}
        ratios = (f"{medians[ENGINE] / medians[name]:.2f}" for name in peers)
        rows.append([str(size), *(f"{speed:.1f}" for speed in medians.values()), *ratios])
        if size == 1 and (count := weights_read(folder)):
            limit = bytes_a_second / (2 * count)
            print(
                f"At {bytes_a_second / 1e9:,.0f} GB/s and 16 bits a weight, one request is limited "
                f"to {limit:,.0f} tokens a second. The engine has {medians[ENGINE] / limit:.0%}."
            )
    rows.insert(1, ["---"] * len(rows[0]))
    print(f"\nReply tokens a second, the median of {given.rounds} rounds:\n")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
