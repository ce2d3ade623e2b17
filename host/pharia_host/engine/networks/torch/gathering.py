"""Attention in plain torch: a group of tokens gathers its pages, and makes one fused call."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...device import Device, upload
from ...pages import PAGE, pages_for
from ...scheduler import S, TokenChunk
from .attention import AttentionLayer

MIB = 1 << 20


@dataclass(frozen=True)
class Gathered:
    """`batch` rows of queries, each with its own `pages`.

    `distance` is [batch, queries, keys]: how far each key lies behind each query. It is negative
    for a key that lies ahead or belongs to another sequence.
    """

    pages: Tensor | slice
    distance: Tensor
    _masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.distance.shape[0] * self.distance.shape[1]

    def attend(self, queries: Tensor, cache: Tensor, layer: AttentionLayer) -> Tensor:
        batch, count, keys = self.distance.shape
        heads, repeats, width = layer.kv_heads, layer.repeats, layer.width
        pages = self.pages
        found = cache[pages] if isinstance(pages, slice) else cache.index_select(0, pages)
        # [batch, heads, keys, width]. One view, since each costs a microsecond in each layer.
        strides = (keys * 2 * heads * width, width, 2 * heads * width, 1)
        key, value = found.as_strided((batch, 2 * heads, keys, width), strides).chunk(2, 1)
        mask = self._mask(layer.window, repeats, queries.dtype)
        # Heads that share keys count as further queries, so that no key is copied for them.
        if count == 1:
            folded = queries.view(batch, heads, repeats, width)
            return _mix(folded, key, value, mask, layer).reshape(batch, -1)
        folded = (
            queries.reshape(batch, count, heads, -1)
            .transpose(1, 2)
            .reshape(batch, heads, -1, width)
        )
        mixed = _mix(folded, key, value, mask, layer)
        return mixed.reshape(batch, heads, count, -1).transpose(1, 2).reshape(batch * count, -1)

    def _mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        if (window, repeats) not in self._masks:
            hidden = self.distance < 0
            if window is not None:
                hidden |= self.distance >= window
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)
            folded = mask[:, None, :, None].expand(-1, -1, -1, repeats, -1).flatten(2, 3)
            self._masks[window, repeats] = folded.contiguous()
        return self._masks[window, repeats]


def _mix(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, layer: AttentionLayer
) -> Tensor:
    if layer.cap is None and layer.sinks is None:
        return scaled_dot_product_attention(queries, keys, values, mask, scale=layer.scale)
    # torch's fused attention knows neither.
    scores = (queries.float() @ keys.float().mT).mul_(layer.scale)
    if layer.cap is not None:
        scores.div_(layer.cap).tanh_().mul_(layer.cap)
    total = scores.add_(mask).logsumexp(-1, keepdim=True)
    if layer.sinks is not None:
        sinks = layer.sinks.float().view(layer.kv_heads, layer.repeats, 1)
        total = total.logaddexp(sinks.repeat(1, queries.shape[2] // layer.repeats, 1))
    return scores.sub_(total).exp_().to(values.dtype) @ values


def separate(table: Tensor, positions: Tensor) -> Gathered:
    """Each token attends to its own row of the page table. Shapes alone decide the work."""
    keys = torch.arange(table.shape[1] * PAGE, device=table.device)
    return Gathered(table.flatten(), positions[:, None, None] - keys)


def together(chunks: list[TokenChunk[S]], device: torch.device) -> Gathered:
    """The tokens attend to the union of their pages, so a shared prefix is read only once."""
    tables = [np.array(chunk.sequence.pages[: pages_for(chunk.end)]) for chunk in chunks]
    pages = np.unique(np.concatenate(tables))
    # Where each page starts in each chunk's sequence; far ahead if it is no part of it.
    starts = np.full((len(chunks), len(pages)), 1 << 30)
    for row, table in zip(starts, tables, strict=True):
        row[pages.searchsorted(table)] = np.arange(len(table)) * PAGE
    positions = np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks])
    behind = positions[:, None] - starts.repeat([chunk.size for chunk in chunks], 0)
    offsets = torch.arange(PAGE, dtype=torch.int32, device=device)
    distance = (upload(behind, device, np.int32)[:, :, None] - offsets).flatten(1)[None]
    first, last = int(pages[0]), int(pages[-1])
    adjacent = last - first + 1 == len(pages)
    return Gathered(slice(first, last + 1) if adjacent else upload(pages, device), distance)


@dataclass(frozen=True)
class _Costs:
    """In the time that one query takes on one page. `most_pages` bounds one gather."""

    call: int
    gather: int
    most_pages: int


class Gathering:
    """Cuts a step's chunks into the groups that make one call to attention each."""

    def __init__(self, layers: list[AttentionLayer], device: Device) -> None:
        self._place = device.place
        page = max(math.prod(layer.page_shape) for layer in layers) * device.dtype.itemsize
        if device.cuda:
            self.costs = _Costs(20_000, 16, 256 * MIB // page)
        else:
            self.costs = _Costs(80, 6, 8 * MIB // page)

    def arrange(self, chunks: list[TokenChunk[S]]) -> list[TokenChunk[S]]:
        """Chunks that share a prefix go side by side, and lone decoded tokens last, by length."""
        # A prefix shorter than four pages is not worth sharing a group for.
        fourth_pages = Counter(chunk.sequence.pages[:4][-1] for chunk in chunks)

        def place(chunk: TokenChunk[S]) -> tuple[int, list[int]]:
            pages = chunk.sequence.pages
            alone = chunk.size == 1 and fourth_pages[pages[:4][-1]] == 1
            return (chunk.end, []) if alone else (0, pages)

        return sorted(chunks, key=place)

    def groups(self, chunks: list[TokenChunk[S]]) -> list[Gathered]:
        return [self._group(*run) for run in _runs(chunks, self.costs)]

    def _group(self, separately: bool, chunks: list[TokenChunk[S]]) -> Gathered:
        place = self._place
        if not separately:
            return together(chunks, place)
        table = np.zeros((len(chunks), max(pages_for(chunk.end) for chunk in chunks)), np.int64)
        for row, chunk in zip(table, chunks, strict=True):
            row[:] = chunk.sequence.pages[0]
            row[: len(chunk.sequence.pages)] = chunk.sequence.pages
        return separate(upload(table, place), upload([chunk.start for chunk in chunks], place))


def _runs(chunks: list[TokenChunk[S]], costs: _Costs) -> list[tuple[bool, list[TokenChunk[S]]]]:
    """Runs of chunks, each with whether its tokens should attend `separate`ly or `together`.

    A run grows for as long as that is cheaper than starting the next one.
    """
    runs: list[tuple[bool, list[TokenChunk[S]]]] = []
    union: set[int] = set()
    tokens = widest = cost = 0
    for chunk in chunks:
        own = chunk.sequence.pages[: pages_for(chunk.end)]
        alone = len(own) * (costs.gather + chunk.size)
        union.update(own)
        tokens, widest = tokens + chunk.size, max(widest, len(own))
        options = [(len(union) * (costs.gather + tokens), False, len(union))]
        if runs and tokens == len(runs[-1][1]) + 1:
            options.append((tokens * widest * (costs.gather + 1), True, tokens * widest))
        joined, separately, gathered = min(options)
        if runs and joined <= cost + costs.call + alone and gathered <= costs.most_pages:
            runs[-1], cost = (separately, [*runs[-1][1], chunk]), joined
        else:
            runs.append((False, [chunk]))
            union, tokens, widest, cost = set(own), chunk.size, len(own), alone
    return runs
