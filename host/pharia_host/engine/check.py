"""Checks the engine's results on this machine's device, against transformers' own."""

import contextlib
import gc
import platform
import random
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from ..config.settings import EngineSettings
from ..errors import HostError
from .device import Device
from .jobs import Generate, ModelInfo, ModelSpec, Read, Sampling
from .loop import InlineEngine
from .model import LoadedModel
from .networks.torch.fused import FusedDecoder
from .networks.torch.paged import PagedNetwork
from .networks.torch.preflight import model_class, quiet_transformers, supported_config
from .pages import PAGE
from .sampler import Draw, sample
from .wire import Work

_LIBRARIES = ("pharia-local", "torch", "triton", "transformers", "llguidance", "llama-cpp-python")
_WARM = Sampling(1.0, 50, 0.9, 0.1)
_PATTERN = "[0-9]{2}-and-[a-z]"

_SIZES = ("1.7b", "135m", "tiny")
_SHAPES = {
    "hidden_size": (2048, 576, 64),
    "intermediate_size": (6144, 1536, 96),
    "num_hidden_layers": (28, 30, 2),
    "num_attention_heads": (16, 9, 2),
    "num_key_value_heads": (8, 3, 1),
    "head_dim": (128, 64, 32),
    "vocab_size": (151_936, 49_152, 512),
}
_SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
OTHERS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "granite": {
        "attention_multiplier": 0.1,
        "embedding_multiplier": 4.0,
        "residual_multiplier": 0.25,
        "logits_scaling": 2.0,
    },
    "smollm3": {"no_rope_layers": [1, 0], "pad_token_id": None},
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32, **_SLIDING},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **_SLIDING},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    },
}
"""Tiny models for what Qwen3 lacks: experts, multipliers, layers without rotation, soft caps,
windows, sinks and recurrent layers."""


@dataclass(frozen=True)
class Finding:
    """A `note` is neither good nor bad, such as a kernel that is right but slow."""

    check: str
    status: Literal["ok", "FAILED", "skipped", "note"]
    text: str
    figures: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, check: str, passed: bool, text: str, **figures: float) -> Self:
        return cls(check, "ok" if passed else "FAILED", text, figures)


class Trial:
    """The checks of one model. `loaded` is told its facts and how it is computed."""

    def __init__(
        self,
        spec: ModelSpec,
        settings: EngineSettings,
        device: Device,
        loaded: Callable[[ModelInfo, str], None],
    ) -> None:
        self._spec, self._device, self._loaded = spec, device, loaded
        self._engine = InlineEngine(settings, device)
        self._chance = random.Random(0)
        self._results: list[tuple[Tensor, Callable[[_Reference], Tensor]]] = []
        self._is_loaded = self._fused = False

    def run(self) -> Iterator[Finding]:
        """The engine goes first and transformers after it, since each may need all the memory."""
        yield from _attempt("loading", self._load)
        if not self._is_loaded:
            return
        if self._spec.kind == "causal":
            yield from _attempt("prefix reuse", self._prefix_reuse)
            yield from _attempt("masks", self._masks)
            yield from _attempt("enforcement", self._enforcement)
            yield from _attempt("synchronisations", self._synchronisations)
            yield from _attempt("graphs", self._graphs)
        else:
            yield from _attempt("reading", self._read)
        del self._engine
        gc.collect()
        yield from _attempt("accuracy", self._accuracy)
        gc.collect()

    def _load(self) -> Iterator[Finding]:
        [[info]] = self._ask([self._spec])
        network = self._model.network
        self._loaded(info, way := network.describe())
        self._is_loaded, self._fused = True, way.startswith(FusedDecoder.name)
        verdicts = network.kernels.verdicts if isinstance(network, PagedNetwork) else {}
        for name, verdict in verdicts.items():
            check, speed = f"Triton kernel for {name}", verdict.speed
            figures = {} if speed is None else {"times_torch": speed}
            if verdict.fault:
                yield Finding(check, "note" if speed else "FAILED", verdict.fault, figures)
            else:
                how = f"{speed:.1f} times as fast" if speed else "in Triton's interpreter"
                yield Finding(check, "ok", f"used, and equal to torch, {how}", figures)

    def _prefix_reuse(self) -> Iterator[Finding]:
        """Prompts alone, in a batch and on a cached prefix. The longest takes no graph."""
        model, brief = self._model, self._device.interpreted
        shared, count = self._tokens(2 * PAGE if brief else 6 * PAGE), 3 if brief else 24
        batch = [self._tokens(1), shared + self._tokens(2)]
        if not brief:
            longest = min(700 if self._device.cuda else 150, model.info.context_length - count)
            batch += [self._tokens(37), self._tokens(longest)]
        rounds = [[shared + self._tokens(1)], batch]
        if model.scheduler.budget.states:  # A state is saved only once two prompts have parted.
            rounds.append([shared + self._tokens(3)])
        for prompts in rounds:
            jobs = [self._job(prompt, count, logprobs=0) for prompt in prompts]
            for prompt, steps in zip(prompts, self._ask(jobs), strict=True):
                reply = [token for step in steps for token in step.tokens]
                found = torch.tensor([e.logprob for step in steps for e in step.logprobs])
                expect = partial(_Reference.logprobs, prompt=prompt, reply=reply)
                self._results.append((found, expect))
        if model.info.reuses_prefixes:
            cached = self._engine.stats.cached_tokens
            text = f"{cached} tokens came from the cache, for a shared prefix of {len(shared)}"
            yield Finding.of("prefix reuse", cached >= len(shared), text)
        else:
            yield Finding("prefix reuse", "skipped", "this way of computing has none")

    def _read(self) -> None:
        texts = [self._tokens(length) for length in (5, 6, 40)]
        positions = [0] if self._spec.scores else None
        answers = self._ask([Read(self._spec.name, text, positions) for text in texts])
        for text, [found] in zip(texts, answers, strict=True):
            expect = partial(_Reference.reading, tokens=text)
            self._results.append((torch.from_numpy(found).flatten(), expect))

    def _masks(self) -> Iterator[Finding]:
        width = self._model.info.vocab_size
        allowed = np.zeros((8, width), np.uint8)
        for row in allowed:
            row[self._chance.sample(range(width), 3)] = 1
        masks = np.packbits(allowed, axis=1, bitorder="little")
        draws = [
            Draw(how, None, 0, {}, m) for m, how in zip(masks, [_WARM, Sampling()] * 4, strict=True)
        ]
        tokens = sample(torch.randn(8, width, device=self._device.place), draws).tolist()
        kept = int(allowed[range(8), tokens].sum())
        yield Finding.of("masks", kept == 8, f"{kept} of 8 sampled tokens were allowed ones")

    def _enforcement(self) -> Iterator[Finding]:
        tokenizer = Tokenizer.from_file(str(self._spec.folder / "tokenizer.json"))
        grammar, count = f"start: /{_PATTERN}/", 1 if self._device.interpreted else 4
        jobs = [
            self._job(self._tokens(2), 20, sampling=_WARM, grammar=grammar) for _ in range(count)
        ]
        texts = [
            tokenizer.decode([t for s in steps for t in s.tokens]) for steps in self._ask(jobs)
        ]
        valid = all(re.fullmatch(_PATTERN, text) for text in texts)
        yield Finding.of("enforcement", valid, f"/{_PATTERN}/ gave {', '.join(texts)}")

    def _synchronisations(self) -> Iterator[Finding]:
        engine = self._engine
        if not self._device.cuda or self._spec.gguf:
            yield Finding("synchronisations", "skipped", "only torch on a GPU has any")
            return
        jobs = [self._job(self._tokens(8), 20, sampling=_WARM, logprobs=2) for _ in range(4)]
        numbers = [engine.submit(job) for job in jobs]
        while not all(len(engine.answers[number]) > 2 or engine.done(number) for number in numbers):
            engine.loop.turn()
        with _counting_waits() as caught:
            for _ in range(0 if any(map(engine.done, numbers)) else 10):
                engine.loop.turn()
        _raise_errors(engine.wait(*numbers))
        count = sum("called a synchronizing" in str(warning.message) for warning in caught)
        network, text = self._model.network, f"{count} in 10 steps"
        if self._fused or (isinstance(network, PagedNetwork) and network.graphed):
            yield Finding.of("synchronisations", count <= 10, text, count=count)
        else:  # transformers' modules may wait as they like.
            yield Finding("synchronisations", "note", text, {"count": count})

    def _graphs(self) -> Iterator[Finding]:
        """Last, since a graph that fails is dropped on the way."""
        network = self._model.network
        if not self._device.graphs or not isinstance(network, PagedNetwork):
            return
        if self._model.scheduler.budget.states:
            yield Finding("graphs", "skipped", "a model with recurrent layers has none")
        elif network.graphed:
            yield Finding("graphs", "ok", "decoding steps were replayed as CUDA graphs")
        else:
            yield Finding("graphs", "FAILED" if self._fused else "note", "they were dropped")

    def _accuracy(self) -> Iterator[Finding]:
        """The engine may stray from float32 about as far as transformers does at this width."""
        check = "logprobs" if self._spec.kind == "causal" else "outputs"
        if self._spec.gguf or not self._results:
            cause = (
                "transformers does not compute GGUF files" if self._results else "there are none"
            )
            yield Finding(check, "skipped", cause)
            return
        found, dtype = torch.cat([own for own, _ in self._results]), self._device.dtype
        narrow = self._expected(dtype)
        try:
            exact = narrow if dtype == torch.float32 else self._expected(torch.float32)
        except torch.OutOfMemoryError:
            error = float((found - narrow).abs().mean())
            text = f"off transformers' by {error:.1e}; the model does not fit in float32"
            yield Finding.of(check, error <= 0.15, text, error=error)
            return
        error, usual = (float((each - exact).abs().mean()) for each in (found, narrow))
        text = f"off transformers' in float32 by {error:.1e}"
        text += f", and its own at this width by {usual:.1e}" if usual else ""
        yield Finding.of(check, error <= 3 * usual + 2e-4, text, error=error, usual_error=usual)

    def _expected(self, dtype: torch.dtype) -> Tensor:
        reference = _Reference(self._spec, self._device, dtype)
        return torch.cat([expect(reference) for _, expect in self._results])

    @property
    def _model(self) -> LoadedModel:
        return self._engine.loop.model(self._spec.name)

    def _tokens(self, count: int) -> list[int]:
        return self._chance.choices(range(256), k=count)

    def _job(self, prompt: list[int], count: int, **options: Any) -> Generate:
        return Generate(self._spec.name, prompt, count, frozenset(), **options)

    def _ask(self, work: Iterable[Work]) -> list[list[Any]]:
        return _raise_errors(self._engine.run(*work))


class _Reference:
    """What transformers' plainest forward pass makes of the same checkpoint."""

    def __init__(self, spec: ModelSpec, device: Device, dtype: torch.dtype) -> None:
        self._device = device
        loader = model_class(spec, supported_config(spec)["model_type"])
        self._model = loader.from_pretrained(
            spec.folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation="eager",
            experts_implementation="eager",
        ).to(device.place)

    @torch.inference_mode()
    def logprobs(self, prompt: list[int], reply: list[int]) -> Tensor:
        ids = torch.tensor(prompt + reply, device=self._device.place)
        logits: Tensor = self._model(ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        return logits.float().log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0].cpu()

    @torch.inference_mode()
    def reading(self, tokens: list[int]) -> Tensor:
        """A cross-encoder's score, or the mean of another model's states."""
        outputs = self._model(input_ids=torch.tensor([tokens], device=self._device.place))
        rows: Tensor = outputs.logits if "logits" in outputs else outputs.last_hidden_state[0]
        return rows.float().mean(0).cpu()


def _attempt(name: str, check: Callable[[], Iterable[Finding] | None]) -> Iterator[Finding]:
    try:
        yield from check() or ()
    except Exception as error:
        yield Finding(name, "FAILED", f"{type(error).__name__}: {error}")


def _raise_errors(answers: list[list[Any]]) -> list[list[Any]]:
    for *_, last in answers:
        if isinstance(last, HostError):
            raise last
    return answers


@contextlib.contextmanager
def _counting_waits() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


def random_models(size: str | None, device: Device) -> Iterator[ModelSpec]:
    """Each is made on the spot, and deleted when the next is asked for."""
    size = size or ("1.7b" if device.cuda else "tiny" if device.interpreted else "135m")
    others = [] if device.interpreted else [(architecture, "tiny") for architecture in OTHERS]
    for architecture, own in [("qwen3", size), *others]:
        with tempfile.TemporaryDirectory() as folder:
            _write_random_model(Path(folder), architecture, own, device)
            yield ModelSpec(f"{architecture}, {own}, with random weights", Path(folder))


def _write_random_model(folder: Path, architecture: str, size: str, device: Device) -> None:
    library = quiet_transformers()
    shape = {name: values[_SIZES.index(size)] for name, values in _SHAPES.items()}
    config = library.AutoConfig.for_model(
        architecture,
        initializer_range=shape["hidden_size"] ** -0.5,
        tie_word_embeddings=True,
        **shape,
        **OTHERS.get(architecture, {}),
    )
    torch.manual_seed(0)
    with device.place:
        model = library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def describe_machine(device: Device) -> dict[str, Any]:
    processor = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
    versions = {"Python": platform.python_version(), "CUDA": torch.version.cuda}
    for name in _LIBRARIES:
        versions[name] = next((each.version for each in metadata.distributions(name=name)), None)
    return {
        "name": torch.cuda.get_device_name(device.place) if device.cuda else processor,
        "device": str(device.place),
        "dtype": str(device.dtype).removeprefix("torch."),
        "system": platform.platform(),
        "versions": versions,
    }
