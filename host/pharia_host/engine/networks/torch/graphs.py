"""Steps padded to a few fixed shapes, so that a GPU can replay each as one CUDA graph.

The attention kernel finds its pages through a table, so with it the number of tokens alone makes
a shape. Without it, each token gathers a row of pages, whose length is part of the shape too.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....caller import Caller
from ...device import Device, upload
from ...pages import pages_for
from ...scheduler import DRAFT_ROWS, S, Sequence, TokenChunk
from ..network import Outputs
from .attention import Attention, Decoder, Group, pack
from .gathering import Gathering, separate
from .tiles import Tiling, lay_out

FEWEST_PAGES = 8


class StepShape(NamedTuple):
    """`pages` are those that each row gathers: none with the kernel."""

    rows: int
    pages: int = 0


class Graphs:
    """Each shape is recorded when it is first needed. Padding goes to the cache's last page.

    All graphs read one buffer. It has tokens, positions, slots, the rows that need logits, and
    then attention's tables.
    """

    def __init__(
        self,
        decoder: Decoder,
        cache: list[Tensor],
        device: Device,
        grouping: Tiling | Gathering,
        context_length: int,
    ) -> None:
        self._decoder = decoder
        self._cache = cache
        self._device = device
        self._grouping = grouping
        self._most_logits = device.batch_size + DRAFT_ROWS
        if isinstance(grouping, Tiling):
            self._most_rows = _bucket(self._most_logits + device.step_tokens)
            longest = min(pages_for(context_length), len(cache[0]))
            tables = 5 * self._most_rows + device.batch_size * longest
        else:
            self._most_rows, tables = _power(device.batch_size), grouping.costs.most_pages
        size = 4 * self._most_rows + tables
        self._inputs = torch.zeros(size, dtype=torch.int64, device=device.place)
        self._padding = Sequence([0], Caller(), 0, logits=False)
        self._padding.pages = [len(cache[0]) - 1]
        self._recorder = GraphRecorder(device)
        self._recorded: dict[StepShape, Callable[[], None]] = {}
        self._outputs: list[Tensor] = []

    def shape(self, chunks: list[TokenChunk[S]]) -> StepShape | None:
        """None for a step that is better off without a graph, such as one with a long prompt."""
        shape = self._fitting(chunks)
        return shape if shape in self._recorded or not self._device.loading.is_set() else None

    def _fitting(self, chunks: list[TokenChunk[S]]) -> StepShape | None:
        tokens = sum(chunk.size for chunk in chunks)
        if tokens > self._most_rows or sum(chunk.rows for chunk in chunks) > self._most_logits:
            return None
        if isinstance(self._grouping, Gathering):
            longest = max(FEWEST_PAGES, *(pages_for(chunk.end) for chunk in chunks))
            shape = StepShape(_power(tokens), _power(longest))
            return shape if shape.rows * shape.pages <= self._grouping.costs.most_pages else None
        # A graph has only small tiles, which read a prompt's keys more often than large ones.
        prompts = sum(c.size - 1 for c in chunks if c.start < c.sequence.prompt_length)
        return StepShape(_bucket(tokens)) if prompts <= self._device.batch_size else None

    def forward(self, chunks: list[TokenChunk[S]], shape: StepShape) -> Outputs:
        used = sum(chunk.size for chunk in chunks)
        padding = [TokenChunk(self._padding, 0, 1, 0)] * (shape.rows - used)
        padded: list[TokenChunk[Sequence]] = [*chunks, *padding]
        tokens, positions, slots, wanted = pack(padded)
        head = np.array([tokens, positions, slots, wanted + [0] * (shape.rows - len(wanted))])
        given = np.concatenate([head, *self._tables(padded, shape)], axis=None)
        self._inputs[: len(given)].copy_(upload(given, self._device.place))
        if shape not in self._recorded:
            self._recorded[shape] = self._recorder.record(lambda: self._step(shape))
        self._recorded[shape]()
        hidden, logits = self._outputs
        return hidden[:used], logits[: len(wanted)] if wanted else None

    def _tables(
        self, chunks: list[TokenChunk[Sequence]], shape: StepShape
    ) -> list[NDArray[np.int64]]:
        if isinstance(self._grouping, Tiling):
            tiles, pages = lay_out(chunks, self._grouping.small)
            return [tiles, np.zeros((shape.rows - len(tiles), 4), np.int64), pages]
        table = np.full((len(chunks), shape.pages), self._padding.pages[0])
        for row, chunk in zip(table, chunks, strict=True):
            row[: pages_for(chunk.end)] = chunk.sequence.pages[: pages_for(chunk.end)]
        return [table.repeat([chunk.size for chunk in chunks], 0)]

    def _group(self, tables: Tensor, positions: Tensor, shape: StepShape) -> Group:
        rows = shape.rows
        if isinstance(self._grouping, Tiling):
            tiles, pages = tables[: 4 * rows].view(rows, 4), tables[4 * rows :]
            return self._grouping.small_tiles(tiles, pages, rows)
        return separate(tables[: rows * shape.pages].view(rows, -1), positions)

    def _step(self, shape: StepShape) -> None:
        """Running it twice does no harm: it writes the same keys to the same slots."""
        head, tables = self._inputs[: 4 * shape.rows], self._inputs[4 * shape.rows :]
        tokens, positions, slots, wanted = head.view(4, -1)
        attention = Attention(self._cache, slots, [self._group(tables, positions, shape)])
        hidden, logits = self._decoder(tokens, positions, wanted[: self._most_logits], attention)
        assert logits is not None
        if not self._outputs:
            self._outputs = [
                hidden.new_empty(self._most_rows, hidden.shape[1]),
                logits.new_empty(self._most_logits, logits.shape[1]),
            ]
        for output, result in zip(self._outputs, (hidden, logits), strict=True):
            output[: len(result)].copy_(result)


def _power(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _bucket(count: int) -> int:
    """Up to 16, a power of two. Beyond, where padding begins to cost time, also 24, 48, 96..."""
    power = _power(count)
    return power * 3 // 4 if 16 < count <= power * 3 // 4 else power


class GraphRecorder:
    """Turns a function on fixed tensors into one that replays it. A CPU just calls it again."""

    def __init__(self, device: Device) -> None:
        self._device = device
        if device.cuda:
            self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            # The graphs can share their scratch memory, as none leaves a result in it.
            self._pool = torch.cuda.graph_pool_handle()

    def record(self, function: Callable[[], None]) -> Callable[[], None]:
        function()  # Kernels are compiled here, which a capture would not allow.
        if not self._device.cuda:
            return function
        torch.cuda.synchronize()
        # A rehearsal: waiting for the device would wreck a capture, whereas here it only raises.
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self._stream):
                function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            function()
        return graph.replay
