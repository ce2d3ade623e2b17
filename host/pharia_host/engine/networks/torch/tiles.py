"""Cuts a step's queries into tiles, which the attention kernel takes one to a program.

A tile is a few consecutive tokens of one sequence. Decoded, forced and draft tokens go into
small tiles, whose context is split among several programs. Chunks of prompts go into large ones.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...device import Device, upload
from ...pages import pages_for
from ...scheduler import S, TokenChunk
from .attention import AttentionLayer

LONG_CHUNK = 32
"""From this many tokens on, a chunk fills large tiles."""

MOST_SPLITS = 32

Kernel = Callable[[Tensor, Tensor, AttentionLayer, "Tiles"], Tensor]


def block_length(width: int, dtype: torch.dtype) -> int:
    """How many keys or queries a program holds at once. Blocks of 16 KiB leave room to load the
    next ones ahead within the 99 KiB of shared memory that smaller GPUs have."""
    padded = 1 << (width - 1).bit_length()
    return max(16, min(64, 16384 // (padded * dtype.itemsize)))


@dataclass(frozen=True)
class Tiles:
    """The tiles of `size` tokens, with up to `tokens` in each.

    A row of `table` has a tile's first token, its number of tokens (0 if the row is unused), its
    first position, and where in `pages` its sequence's pages start.
    """

    kernel: Kernel
    table: Tensor
    pages: Tensor
    size: int
    tokens: int
    splits: int

    def attend(self, queries: Tensor, cache: Tensor, layer: AttentionLayer) -> Tensor:
        return self.kernel(queries, cache, layer, self)


class Tiling:
    """The tiles that suit one model on one device."""

    def __init__(self, kernel: Kernel, layers: list[AttentionLayer], device: Device) -> None:
        self._kernel = kernel
        self._device = device
        self._kv_heads = min(layer.kv_heads for layer in layers)
        repeats = max(layer.repeats for layer in layers)
        block = block_length(max(layer.width for layer in layers), device.dtype)
        # A tensor core multiplies 16 rows at a time, so that many cost no more than one.
        self.small, self._large = max(1, 16 // repeats), max(1, block // repeats)

    def arrange(self, chunks: list[TokenChunk[S]]) -> list[TokenChunk[S]]:
        """Programs start in order, so the longest go first and the short fill the gaps."""
        return sorted(chunks, key=lambda chunk: (_is_long(chunk), -chunk.end))

    def groups(self, chunks: list[TokenChunk[S]]) -> list[Tiles]:
        groups = []
        for long, run in itertools.groupby(chunks, _is_long):
            own, tokens = list(run), self._large if long else self.small
            table, pages = (upload(part, self._device.place) for part in lay_out(own, tokens))
            size = sum(chunk.size for chunk in own)
            large = Tiles(self._kernel, table, pages, size, tokens, 1)
            groups.append(large if long else self.small_tiles(table, pages, size))
        return groups

    def small_tiles(self, table: Tensor, pages: Tensor, size: int) -> Tiles:
        """Splits are enough to keep all processors busy. Even a full batch has a few, or one
        long context in it would hold up the step."""
        processors = self._device.processors
        wanted = 4 * processors // (len(table) * self._kv_heads)
        splits = min(max(wanted, 2, min(processors, 4)), MOST_SPLITS)
        return Tiles(self._kernel, table, pages, size, self.small, splits)


def lay_out(
    chunks: list[TokenChunk[S]], tokens: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The `table` and the `pages` of `Tiles`."""
    table: list[tuple[int, int, int, int]] = []
    pages: list[int] = []
    first = 0
    for chunk in chunks:
        size = chunk.size
        for at in range(0, size, tokens):
            table.append((first + at, min(tokens, size - at), chunk.start + at, len(pages)))
        pages += chunk.sequence.pages[: pages_for(chunk.end)]
        first += size
    return np.array(table, np.int64), np.array(pages, np.int64)


def _is_long(chunk: TokenChunk[S]) -> bool:
    return chunk.size >= LONG_CHUNK
