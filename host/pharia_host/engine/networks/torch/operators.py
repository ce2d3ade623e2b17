"""The operators that a Triton kernel may replace, and the choice between the two.

When a model is loaded, each kernel is compared with plain torch on random inputs of the model's own
shapes. It is kept if it is right and no slower. The torch versions write over their inputs where
that saves a copy.
"""

import functools
import logging
import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....caller import Caller
from ...device import Device, upload
from ...pages import PAGE, pages_for
from ...scheduler import Sequence, TokenChunk
from .attention import Attention, AttentionLayer
from .gathering import Gathering
from .graphs import GraphRecorder
from .layout import Layout
from .tiles import LONG_CHUNK, Kernel, Tiling

log = logging.getLogger(__name__)

TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
"""For the error of a token's result, as a share of its length."""

SLOWEST = 0.9
"""The least speed beside torch's that counts as no slower. Timings of microseconds are noisy."""

CALLS = 8


Call = Callable[[], Iterable[Tensor]]
Comparison = tuple[Call, Call]
"""The kernel's call and torch's, on equal inputs. Their results have a row for each token."""

_Spans = list[tuple[int, int]]
"""Where each chunk of a step starts and ends."""


def add_norm(
    stream: Tensor, update: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The residual stream with the update added, and its RMS norm."""
    stream += update
    return stream, torch.rms_norm(stream, weight.shape, weight, epsilon)


def rotate(
    qkv: Tensor, turns: Tensor, norm: Tensor | None, epsilon: float, cache: Tensor, slots: Tensor
) -> Tensor:
    """Norms and rotates queries and keys, writes keys and values to the cache, and returns the
    queries. `qkv` is [tokens, all heads, width], and `turns` is complex: [tokens, 1, width / 2]."""
    entries = cache.shape[2]
    qk = qkv[:, : -entries // 2]
    if norm is not None:
        torch.mul(torch.rms_norm(qk, qk.shape[2:], eps=epsilon), norm, out=qk)
    wide = qk.float()
    wide.view(torch.complex64).mul_(turns)
    if wide is not qk:
        qk.copy_(wide)
    cache.flatten(0, 1).index_copy_(0, slots, qkv[:, -entries:])
    return qkv[:, :-entries]


def gate(gate_up: Tensor) -> Tensor:
    """SwiGLU: the first half of each row gates the second."""
    gates, up = gate_up.chunk(2, -1)
    return functional.silu(gates).mul_(up)


@dataclass(frozen=True)
class Operators:
    add_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]] = add_norm
    rotate: Callable[[Tensor, Tensor, Tensor | None, float, Tensor, Tensor], Tensor] = rotate
    gate: Callable[[Tensor], Tensor] = gate


@dataclass(frozen=True)
class KernelVerdict:
    """A kernel with a `fault` is not used. `speed` is a multiple of torch's."""

    fault: str | None
    speed: float | None


class KernelSelection:
    """The kernels of one model. `operators` and `tiling` change when one is dropped."""

    def __init__(self, device: Device) -> None:
        self.verdicts: dict[str, KernelVerdict] = {}
        self.operators = Operators()
        self.tiling: Tiling | None = None
        self._device = device
        self._layers: list[AttentionLayer] = []
        self._kernels: dict[str, Any] = {}
        self._untimed: dict[str, list[Comparison]] = {}

    def try_attention(self, layers: list[AttentionLayer]) -> None:
        self._layers = layers
        self._try("attention", "attend", _attention_cases, layers)

    def try_operators(self, layout: Layout) -> None:
        self._try("norm", "add_norm", _add_norm_cases, layout)
        self._try("rotation", "rotate", _rotate_cases, layout)
        self._try("gate", "gate", _gate_cases, layout)

    def drop_slow(self) -> None:
        """Times the kernels that were right. Unlike comparing, this needs the device to itself."""
        while self._untimed:
            name, comparisons = self._untimed.popitem()
            try:
                speed = relative_speed(comparisons, self._device)
            except Exception as error:
                self._judge(name, _cannot_run(error))
            else:
                slow = speed is not None and speed < SLOWEST
                self._judge(name, f"it has {speed:.0%} of torch's speed" if slow else None, speed)

    def _try(
        self, name: str, function: str, compare: Callable[..., Iterable[Comparison]], shapes: object
    ) -> None:
        if not self._device.kernels:
            return
        try:
            from . import kernels  # Triton exists only for Linux.

            kernel = getattr(kernels, function)
            comparisons = list(compare(kernel, shapes, self._device))
            worst = max(
                _error(found, expected)
                for ours, plain in comparisons
                for found, expected in zip(ours(), plain(), strict=True)
            )
        except Exception as error:
            self._judge(name, _cannot_run(error))
            return
        if worst > TOLERANCES[self._device.dtype]:
            self._judge(name, f"its result is off by {worst:.1e} of torch's")
        else:
            self._kernels[name], self._untimed[name] = kernel, comparisons
            self._judge(name, None)

    def _judge(self, name: str, fault: str | None, speed: float | None = None) -> None:
        self.verdicts[name] = KernelVerdict(fault, speed)
        kernels = self._kernels
        if fault:
            log.warning("Going on without the Triton kernel for %s: %s.", name, fault)
            kernels.pop(name, None)
        self.operators = Operators(
            kernels.get("norm", add_norm),
            kernels.get("rotation", rotate),
            kernels.get("gate", gate),
        )
        attend = kernels.get("attention")
        self.tiling = attend and Tiling(attend, self._layers, self._device)


def _cannot_run(error: Exception) -> str:
    # A compiler's message starts with the source, and ends with the cause.
    cause = str(error).strip().rpartition("\n")[2]
    return f"it cannot be run ({type(error).__name__}: {cause})"


def relative_speed(comparisons: list[Comparison], device: Device) -> float | None:
    """None in Triton's interpreter, whose times mean nothing."""
    if device.interpreted:
        return None
    return statistics.geometric_mean(
        _seconds(plain, device) / _seconds(kernel, device) for kernel, plain in comparisons
    )


def _seconds(call: Call, device: Device) -> float:
    """As it would run in a step: within a graph, launching it costs nothing."""

    def several() -> None:
        for _ in range(CALLS):
            call()

    run = GraphRecorder(device).record(several) if device.graphs else several
    times = []
    for _ in range(10):
        device.synchronise()
        began = time.perf_counter()
        run()
        device.synchronise()
        times.append(time.perf_counter() - began)
    return min(times)


def _error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return math.inf
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    return float(errors.nan_to_num(math.inf, math.inf).max())


def _attention_cases(
    kernel: Kernel, layers: list[AttentionLayer], device: Device
) -> Iterator[Comparison]:
    tiling, gathering = Tiling(kernel, layers, device), Gathering(layers, device)
    normal = _normal(device)
    # Narrow enough to matter in these few tokens. Their values are not compiled into the kernel.
    kinds = {
        replace(each, window=each.window and 45, cap=each.cap and 2.0, sinks=None): each.sinks
        for each in layers
    }
    for kind, sinks in kinds.items():
        layer = kind if sinks is None else replace(kind, sinks=(normal(kind.heads) + 2).to(sinks))
        for spans in _steps(device):
            chunks, slots = _scatter(spans)
            written = upload(slots, device.place)
            queries = normal(sum(chunk.size for chunk in chunks), layer.heads, layer.width)
            queries *= layer.width**-0.5 / layer.scale
            entries = normal(len(slots), *layer.page_shape[1:])
            calls = []
            # torch multiplies what it masks, whereas the kernel must not even read it.
            for grouping, unwritten in ((tiling, math.nan), (gathering, 0.0)):
                cache = entries.new_full((max(slots) // PAGE + 1, *layer.page_shape), unwritten)
                cache.flatten(0, 1).index_copy_(0, written, entries)
                seam = Attention([cache], written, grouping.groups(chunks))
                calls.append(_listing(seam.read, 0, queries, layer))
            yield calls[0], calls[1]


def _add_norm_cases(kernel: Any, layout: Layout, device: Device) -> Iterator[Comparison]:
    normal = _normal(device)
    for tokens in _sizes(device):
        stream = normal(tokens, layout.hidden)
        rest = normal(tokens, layout.hidden), normal(layout.hidden), 0.5
        yield (
            functools.partial(kernel, stream.clone(), *rest),
            functools.partial(add_norm, stream, *rest),
        )


def _rotate_cases(kernel: Any, layout: Layout, device: Device) -> Iterator[Comparison]:
    normal, heads, width = _normal(device), layout.heads + layout.kv_heads, layout.width

    def call(
        function: Any, qkv: Tensor, turns: Tensor, cache: Tensor, slots: Tensor
    ) -> list[Tensor]:
        return [function(qkv, turns, norm, 0.5, cache, slots), cache.flatten(0, 1)]

    norm = normal(heads, width) if layout.qk_norm else None
    for tokens in _sizes(device):
        qkv = normal(tokens, heads + layout.kv_heads, width)
        angles = 3 * normal(tokens, 1, width // 2).float()
        turns = torch.polar(torch.full_like(angles, layout.amplitude), angles)
        cache = normal(pages_for(tokens) + 1, PAGE, 2 * layout.kv_heads, width)
        slots = upload(random.Random(0).sample(range(len(cache) * PAGE), tokens), device.place)
        yield (
            functools.partial(call, kernel, qkv.clone(), turns, cache.clone(), slots),
            functools.partial(call, rotate, qkv, turns, cache, slots),
        )


def _gate_cases(kernel: Any, layout: Layout, device: Device) -> Iterator[Comparison]:
    normal = _normal(device)
    for tokens in _sizes(device):
        gate_up = 2 * normal(tokens, 2 * layout.inner)
        yield _listing(kernel, gate_up), _listing(gate, gate_up)


def _sizes(device: Device) -> list[int]:
    """Triton's interpreter, which is what runs on a CPU, takes milliseconds for each token."""
    return [1, 37, 256] if device.cuda else [3]


def _steps(device: Device) -> list[_Spans]:
    """One request, a batch with forced tokens, and chunks of prompts."""
    if not device.cuda:
        return [[(0, 1), (139, 142), (7, 7 + LONG_CHUNK)]]
    batch = [(start, start + (1, 1, 1, 5, 1, 19)[start % 6]) for start in range(0, 900, 13)]
    return [[(2999, 3000)], batch, [(0, 70), (517, 900)]]


def _scatter(spans: _Spans) -> tuple[list[TokenChunk[Sequence]], list[int]]:
    """Chunks whose pages lie in no order, and all the slots that they have written."""
    free = list(range(sum(pages_for(end) for _, end in spans) + 1))
    random.Random(0).shuffle(free)
    chunks, slots = [], []
    for start, end in spans:
        sequence = Sequence([0] * end, Caller(), 0, logits=False)
        sequence.pages = [free.pop() for _ in range(pages_for(end))]
        chunks.append(TokenChunk(sequence, start, end, 0))
        slots += [sequence.pages[at // PAGE] * PAGE + at % PAGE for at in range(end)]
    return chunks, slots


def _listing(function: Callable[..., Tensor], *arguments: object) -> Call:
    return lambda: [function(*arguments)]


def _normal(device: Device) -> Callable[..., Tensor]:
    generator = torch.Generator(device.place).manual_seed(0)
    return functools.partial(
        torch.randn, generator=generator, dtype=device.dtype, device=device.place
    )
