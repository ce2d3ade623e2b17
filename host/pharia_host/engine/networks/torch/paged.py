"""A decoder on the paged KV cache: any mix of prompts and decoded tokens in one pass."""

import contextlib
import itertools
import logging
import math
import mmap
import random
from collections.abc import Callable

import torch
from torch import Tensor

from ....caller import Caller
from ...device import Device, upload
from ...jobs import ModelInfo
from ...pages import PAGE
from ...scheduler import Budget, S, Sequence, TokenChunk
from ..network import Outputs, Pretrained
from .attention import Attention, Decoder, pack
from .gathering import Gathering
from .graphs import Graphs
from .operators import KernelSelection
from .tiles import Tiling

log = logging.getLogger(__name__)

PROBE_TEXTS = 2
"""The texts of a probe: a short run that tells whether a faster way gives the same results."""


class PagedNetwork:
    """`kernels` has those that the decoder has chosen, if any. Attention's is added here."""

    def __init__(
        self,
        decoder: Decoder,
        info: ModelInfo,
        device: Device,
        kernels: KernelSelection | None = None,
    ) -> None:
        self.info = info
        self.kernels = kernels or KernelSelection(device)
        self.lora = decoder.lora
        self._decoder = decoder
        self._device = device
        self._cache: list[Tensor] = []
        self._graphs: Graphs | None = None
        layers = decoder.layers
        self.page_size = sum(math.prod(each.page_shape) for each in layers) * device.dtype.itemsize
        self._gathering = Gathering(layers, device)
        self.kernels.try_attention(layers)

    @property
    def graphed(self) -> bool:
        return self._graphs is not None

    @property
    def _grouping(self) -> Tiling | Gathering:
        return self.kernels.tiling or self._gathering

    def allocate(self, cache_size: int) -> Budget:
        if not self._device.loading.is_set():
            self.kernels.drop_slow()
        device, pages = self._device, cache_size // self.page_size
        self._cache, self._graphs = [], None
        self._cache = [self._zeros((pages, *layer.page_shape)) for layer in self._decoder.layers]
        if device.graphs and pages > PROBE_TEXTS:
            pages -= 1
            self._start_graphs()
        return Budget(device.batch_size, device.step_tokens, pages)

    def _start_graphs(self) -> None:
        texts = probe_texts(self.info.vocab_size)
        expected = interleaved(self.forward, texts)
        for layer in self._cache:
            layer[:PROBE_TEXTS] = 0
        context = self.info.context_length
        self._graphs = Graphs(self._decoder, self._cache, self._device, self._grouping, context)
        if not same(interleaved(self.forward, texts), expected):
            self._stop_graphs("a replay differs from the eager step")

    def _stop_graphs(self, reason: object) -> None:
        log.warning("Going on without CUDA graphs, which is slower: %s", reason)
        self._graphs = None

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """Masked slots are still multiplied, so they must hold finite numbers."""
        device, dtype = self._device, dtype or self._device.dtype
        if device.cuda or not shape[0]:
            return torch.zeros(shape, dtype=dtype, device=device.place)
        # The system hands these out only when they are touched, so memory follows use.
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    def arrange(self, chunks: list[TokenChunk[S]]) -> list[TokenChunk[S]]:
        return self._grouping.arrange(chunks)

    def forward(self, chunks: list[TokenChunk[S]]) -> Outputs:
        if pairs := [
            (c.twin, c.sequence.pages[c.start // PAGE]) for c in chunks if c.twin is not None
        ]:
            twins, pages = upload(list(zip(*pairs, strict=True)), self._device.place)
            for layer in self._cache:
                layer[pages] = layer[twins]
        if any(chunk.sequence.adapter for chunk in chunks):
            # A graph was recorded without adapters, and would replay without them.
            with self.lora.applied(chunks):
                return self._eager(chunks)
        if self._graphs and (shape := self._graphs.shape(chunks)):
            try:
                return self._graphs.forward(chunks, shape)
            except RuntimeError as error:
                self._stop_graphs(error)
        return self._eager(chunks)

    def adopt(self, chunk: TokenChunk[S], cache: Pretrained) -> None:
        """Stores a chunk that the model has computed by itself, from its cache of transformers."""
        pages, span = chunk.sequence.pages, range(chunk.start, chunk.end)
        slots = upload([pages[at // PAGE] * PAGE + at % PAGE for at in span], self._device.place)
        for own, source in zip(self._cache, self._decoder.sources, strict=True):
            layer = cache.layers[source]
            entries = torch.cat([layer.keys[0], layer.values[0]]).transpose(0, 1)[chunk.start :]
            own.flatten(0, 1).index_copy_(0, slots, entries.to(own.dtype))

    def _eager(self, chunks: list[TokenChunk[S]]) -> Outputs:
        *packed, rows = pack(chunks)
        device = self._device.place
        tokens, positions, slots = upload(packed, device)
        attention = Attention(self._cache, slots, self._grouping.groups(chunks))
        return self._decoder(tokens, positions, upload(rows, device) if rows else None, attention)

    def describe(self) -> str:
        parts = [f"{self._decoder.name} on {self.info.device}"]
        if self._graphs:
            parts[0] += " with graphs"
        if kept := [name for name, verdict in self.kernels.verdicts.items() if not verdict.fault]:
            parts.append(f"Triton kernels ({', '.join(kept)})")
        return ", ".join([*parts, f"KV cache of {len(self._cache[0]) * PAGE:,} tokens"])


def probe_texts(vocab_size: int) -> list[list[int]]:
    generator = random.Random(0)
    return [generator.choices(range(min(vocab_size, 5000)), k=PAGE) for _ in range(PROBE_TEXTS)]


def interleaved(
    forward: Callable[[list[TokenChunk[Sequence]]], Outputs], texts: list[list[int]]
) -> Tensor:
    """The hidden states of texts that go through the first pages side by side, in chunks."""
    sequences = [Sequence(text, Caller(), 0, logits=False) for text in texts]
    for page, sequence in enumerate(sequences):
        sequence.pages, sequence.slot = [page], page
    parts = []
    for start, end in itertools.pairwise([0, 4, *range(8, PAGE + 1)]):
        hidden, _ = forward([TokenChunk(sequence, start, end, 0) for sequence in sequences])
        parts.append(hidden.reshape(len(texts), end - start, -1).clone())
    return torch.cat(parts, 1)


def same(found: Tensor, expected: Tensor) -> bool:
    """Whether rows agree up to rounding. That may tip an expert's choice, so a few need not."""
    tolerance = 1e-3 if expected.dtype == torch.float32 else 1e-1
    errors = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return bool(errors.quantile(0.75) <= tolerance)
