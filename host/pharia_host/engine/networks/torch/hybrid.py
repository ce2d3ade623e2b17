"""Models in which some layers keep a recurrent state, such as Qwen3.5, Granite-H and LFM2.

Their attention is on pages. Their *mixers*, the modules with a state, are transformers' own, and so
use whichever kernels it finds installed. Only the states are kept here, a slot for each sequence.
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionCacheLayerMixin

from ...device import Device, upload
from ...jobs import ModelInfo
from ...pages import PAGE
from ...scheduler import Budget, S, TokenChunk
from ...states import StateBudget
from ..network import Outputs, Pretrained
from .attention import Decoder
from .paged import PagedNetwork

_KINDS = ("conv_states", "recurrent_states")
_CPU_GROUP = 16 << 20
"""The bytes of state in one call of a mixer, which makes several temporary copies of them."""

StateName = tuple[int, str, int]
"""A layer, a kind of state, and its number within the layer."""


def states_in(cache: Pretrained) -> dict[StateName, Tensor]:
    """The recurrent states in a cache of transformers."""
    return {
        (index, kind, number): state
        for index, layer in enumerate(getattr(cache, "layers", ()))
        if isinstance(layer, LinearAttentionCacheLayerMixin)
        for kind in _KINDS
        for number, state in getattr(layer, kind).items()
        if state is not None
    }


@dataclass(frozen=True)
class _Group:
    """Chunks of one size, which a mixer takes as a batch. `rows` are their tokens in the step."""

    size: int
    slots: Tensor | slice
    rows: Tensor | slice


class Mixers:
    """Makes a model's mixers take a packed step. `sample` is the cache of one of its own passes."""

    def __init__(self, model: Pretrained, sample: Pretrained, device: Device) -> None:
        self.samples = states_in(sample)
        self.states: dict[StateName, Tensor] = {}
        self._device = device
        self._groups: list[_Group] = []
        self._layers = {index: sample.layers[index] for index, _, _ in self.samples}
        largest = max(state.nbytes for state in self.samples.values())
        self._most = device.batch_size if device.cuda else max(1, _CPU_GROUP // largest)
        mixers = [
            module
            for module in model.modules()
            if getattr(module, "layer_idx", None) in self._layers
            and any(isinstance(part, nn.Conv1d) for part in module.children())
        ]
        if sorted(mixer.layer_idx for mixer in mixers) != sorted(self._layers):
            raise ValueError("its recurrent layers are of an unknown kind")
        for mixer in mixers:
            mixer.forward = partial(self._mix, mixer, mixer.forward)

    @contextmanager
    def stepping(self, chunks: list[TokenChunk[S]]) -> Iterator[None]:
        """Outside of this, the mixers work as they always do."""
        by_size: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        offsets = itertools.accumulate((chunk.size for chunk in chunks), initial=0)
        for chunk, offset in zip(chunks, offsets, strict=False):
            by_size[chunk.size].append((chunk.sequence.slot, offset))
        try:
            for size, members in by_size.items():
                members.sort()
                for at in range(0, len(members), self._most):
                    slots, starts = zip(*members[at : at + self._most], strict=True)
                    rows = [start + token for start in starts for token in range(size)]
                    self._groups.append(_Group(size, self._index(list(slots)), self._index(rows)))
            yield
        finally:
            self._groups = []

    def _index(self, places: list[int]) -> Tensor | slice:
        """A slice where it can be, which needs no copy."""
        first, end = places[0], places[0] + len(places)
        adjacent = places == list(range(first, end))
        return slice(first, end) if adjacent else upload(places, self._device.place)

    def _mix(
        self, mixer: Pretrained, forward: Callable[..., Tensor], *given: Any, **named: Any
    ) -> Tensor:
        if not self._groups:
            return forward(*given, **named)
        hidden = (given[0] if given else named["hidden_states"])[0]
        index, mixed = mixer.layer_idx, torch.empty_like(hidden)
        own = {name: states for name, states in self.states.items() if name[0] == index}
        for group in self._groups:
            layer = copy.copy(self._layers[index])
            for kind in _KINDS:
                setattr(layer, kind, dict(getattr(layer, kind)))
            for (_, kind, number), states in own.items():
                getattr(layer, kind)[number] = states[group.slots]
            batch = hidden[group.rows].view(-1, group.size, hidden.shape[1])
            with self._blocks(mixer, group.size) as options:
                result = forward(batch, cache=Cache([layer] * (index + 1)), **options)
            mixed[group.rows] = result.flatten(0, 1)
            if not isinstance(group.slots, slice):  # A slice was updated in place.
                for (_, kind, number), states in own.items():
                    states[group.slots] = getattr(layer, kind)[number]
        return mixed[None]

    @contextmanager
    def _blocks(self, mixer: Pretrained, tokens: int) -> Iterator[dict[str, int]]:
        """transformers' scans in plain torch pad to blocks of up to 256 tokens, at a cost that
        grows with the square. A few forced tokens would take as long as a chunk of a prompt."""
        block, usual = min(tokens, 64), getattr(mixer, "chunk_size", None)
        if self._device.cuda or tokens == 1:
            yield {}
        elif usual is None:
            yield {"chunk_size": block}
        else:
            mixer.chunk_size = block
            try:
                yield {}
            finally:
                mixer.chunk_size = usual


class HybridNetwork(PagedNetwork):
    """The slots of running sequences come first, and then those of saved states. A saved state
    also has a copy of the page in which its prefix ends."""

    def __init__(self, decoder: Decoder, mixers: Mixers, info: ModelInfo, device: Device) -> None:
        # A step's groups of chunks differ, so it has no fixed shape.
        super().__init__(decoder, info, replace(device, graphs=False))
        self._mixers = mixers
        self.state_size = sum(state.nbytes for state in mixers.samples.values())
        self._last_pages: list[Tensor] = []
        self._running = self._saved = 0

    def allocate(self, cache_size: int) -> Budget:
        """States get up to half of the cache, and running sequences up to two thirds of those."""
        batch_size = self._device.batch_size
        states = cache_size // 2 // (self.state_size + self.page_size)
        running = max(1, min(batch_size, states * 2 // 3))
        saved = max(0, min(4 * batch_size, states - running))
        taken = (running + saved) * self.state_size + saved * self.page_size
        return self.divide(max(0, cache_size - taken), running, saved)

    def divide(self, for_pages: int, running: int, saved: int) -> Budget:
        self._mixers.states, self._last_pages = {}, []
        budget = super().allocate(for_pages)
        self._running, self._saved = running, saved
        self._mixers.states = {
            name: self._zeros((running + saved, *sample.shape[1:]), sample.dtype)
            for name, sample in self._mixers.samples.items()
        }
        self._last_pages = [self._zeros((saved, *layer.shape[1:])) for layer in self._cache]
        return replace(budget, sequences=running, states=StateBudget(saved))

    def forward(self, chunks: list[TokenChunk[S]]) -> Outputs:
        for chunk in chunks:
            if chunk.restore:
                for own, saved in self._parts(chunk, chunk.restore.slot, chunk.start):
                    own.copy_(saved)
            elif not chunk.start:
                for states in self._mixers.states.values():
                    states[chunk.sequence.slot].zero_()
        with self._mixers.stepping(chunks):
            outputs = super().forward(chunks)
        for chunk in chunks:
            self._save(chunk)
        return outputs

    def adopt(self, chunk: TokenChunk[S], cache: Pretrained) -> None:
        super().adopt(chunk, cache)
        for name, state in states_in(cache).items():
            self._mixers.states[name][chunk.sequence.slot] = state[0]
        self._save(chunk)

    def describe(self) -> str:
        states = f"recurrent states of {self._running} requests and {self._saved} prefixes"
        return f"{super().describe()}, {states}"

    def _save(self, chunk: TokenChunk[S]) -> None:
        if chunk.save:
            for own, saved in self._parts(chunk, chunk.save.slot, chunk.end):
                saved.copy_(own)

    def _parts(self, chunk: TokenChunk[S], slot: int, at: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part of a sequence's state at a position, with its place in a saved state."""
        for states in self._mixers.states.values():
            yield states[chunk.sequence.slot], states[self._running + slot]
        if at % PAGE:
            for layer, pages in zip(self._cache, self._last_pages, strict=True):
                yield layer[chunk.sequence.pages[at // PAGE]], pages[slot]
