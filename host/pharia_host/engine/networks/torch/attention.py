"""Attention over a paged KV cache: the one seam between the cache and any decoder.

A step's tokens are packed into one row and cut into groups. In each layer a group makes one call:
to torch (`gathering`), or to a kernel that reads the cache in place (`tiles`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ...pages import PAGE
from ...scheduler import S, TokenChunk
from ..network import Outputs
from .lora import Lora


@dataclass(frozen=True)
class AttentionLayer:
    """`width` is that of one head. A query sees the last `window` keys, its own included. Scores
    are squeezed to below `cap`. `sinks` has a further score for each head, with no value."""

    heads: int
    kv_heads: int
    width: int
    scale: float
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None

    @property
    def repeats(self) -> int:
        """The query heads that share one head of keys."""
        return self.heads // self.kv_heads

    @property
    def page_shape(self) -> tuple[int, int, int]:
        """A token has the keys' heads, and then the values'."""
        return PAGE, 2 * self.kv_heads, self.width


class Group(Protocol):
    @property
    def size(self) -> int:
        """Its number of tokens."""

    def attend(self, queries: Tensor, cache: Tensor, layer: AttentionLayer) -> Tensor: ...


class Attention:
    """One step's view of the cache, which has a tensor of pages for each layer. `slots` says
    where in it each token's keys and values go."""

    def __init__(self, cache: list[Tensor], slots: Tensor, groups: Sequence[Group]) -> None:
        self.cache = cache
        self.slots = slots
        self._groups = groups
        self._sizes = [group.size for group in groups]

    def __call__(
        self, index: int, queries: Tensor, entries: Tensor, layer: AttentionLayer
    ) -> Tensor:
        """Writes the tokens' keys and values, and then reads."""
        self.cache[index].flatten(0, 1).index_copy_(0, self.slots, entries)
        return self.read(index, queries, layer)

    def read(self, index: int, queries: Tensor, layer: AttentionLayer) -> Tensor:
        """Takes [tokens, heads, width], and returns [tokens, heads * width]."""
        cache = self.cache[index]
        if len(self._groups) == 1:
            return self._groups[0].attend(queries, cache, layer)
        parts = zip(self._groups, queries.split_with_sizes(self._sizes), strict=True)
        return torch.cat([group.attend(own, cache, layer) for group, own in parts])


def pack(chunks: list[TokenChunk[S]]) -> tuple[list[int], list[int], list[int], list[int]]:
    """A step's tokens, their positions, their slots, and which of them need logits."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    rows: list[int] = []
    for chunk in chunks:
        pages, span = chunk.sequence.pages, range(chunk.start, chunk.end)
        tokens += chunk.tokens
        positions += span
        for position in span:
            slots.append(pages[position // PAGE] * PAGE + position % PAGE)
        rows += range(len(tokens) - chunk.rows, len(tokens))
    return tokens, positions, slots, rows


class Decoder(Protocol):
    """A model's forward pass. `layers` are those that attend, and `sources` says for each which
    layer of the model makes its keys and values."""

    name: str
    layers: list[AttentionLayer]
    sources: list[int]
    lora: Lora

    def __call__(
        self, tokens: Tensor, positions: Tensor, rows: Tensor | None, attention: Attention
    ) -> Outputs: ...
