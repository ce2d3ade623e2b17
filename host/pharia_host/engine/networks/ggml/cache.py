"""The scheduler's pages, kept in llama.cpp's cells.

Without flash attention, a token attends over all cells up to the highest in use, and llama.cpp can
number only a few sequences. So only those that run have cells. The pages that an ended one leaves
are parked in ordinary memory.

A recurrent state cannot be taken apart into pages. There a whole sequence is saved and restored.
"""

import itertools
from dataclasses import dataclass, field
from typing import cast

import numpy as np
from numpy.typing import NDArray

from ...pages import PAGE, common_length, pages_for
from ...scheduler import S, Sequence, TokenChunk
from .library import BatchEntry, LlamaContext, State

SCRATCH = 0
"""The sequence number through which a single page is parked and restored."""

CELL_BLOCK = 256
"""llama.cpp counts cells in multiples of this."""

SLACK_STEPS = 32
"""For so many steps the cache must have been much emptier than it was, before it is compacted."""


def cells_for(sequences: list[Sequence]) -> int:
    pages = set[int]().union(*(sequence.pages for sequence in sequences))
    return PAGE * (len(pages) + sum(max(sequence.missing_pages, 0) for sequence in sequences))


@dataclass(eq=False)
class _Slot:
    """A sequence in the context. `tokens` and `table` are as of its last step, drafts included.
    `pages` gives the index of each full page that others may share."""

    number: int
    owner: Sequence
    tokens: list[int] = field(default_factory=list)
    table: list[int] = field(default_factory=list)
    pages: dict[int, int] = field(default_factory=dict)

    @property
    def ended(self) -> bool:
        return self.owner.state is not self


def _entries(slot: _Slot, chunk: TokenChunk[S], start: int) -> list[BatchEntry]:
    tokens, first_row = chunk.sequence.tokens, chunk.end - chunk.rows
    span = range(start, chunk.end)
    return [BatchEntry(slot.number, at, tokens[at], at >= first_row) for at in span]


class CellCache:
    """llama.cpp touches all cells of a context at once, so it gets only the `cells` that are
    needed, out of a range. Beyond `most_parked` pages, the oldest are dropped."""

    def __init__(
        self, context: LlamaContext, cells: range, most_parked: int, *, paged: bool
    ) -> None:
        self.context = context
        self._cells = cells
        self._most_parked = most_parked
        self._paged = paged
        self._slots: list[_Slot] = []
        self._parked: dict[int, State] = {}
        self._highest = self._slack = 0

    def compute(self, chunks: list[TokenChunk[S]]) -> list[NDArray[np.float32]]:
        if not self._paged:
            return self._compute_whole(chunks)
        for chunk in chunks:
            first = pages_for(chunk.start) - (chunk.twin is not None)
            self._forget(chunk.sequence.pages[first : pages_for(chunk.end)])
        slots = [self._slot(chunk.sequence) for chunk in chunks]
        starts = [self._align(slot, chunk) for slot, chunk in zip(slots, chunks, strict=True)]
        self._retire()
        self._fit()

        logits, entries, unwritten = [], list[BatchEntry](), set[int]()
        for slot, chunk, start in zip(slots, chunks, starts, strict=True):
            if len(slot.tokens) < chunk.start:
                self._restore(slot, chunk)
                # An earlier chunk of this very step may compute a page that this one shares.
                if any(page in unwritten for _, page in self._lacking(slot, chunk)):
                    logits += self.context.decode(entries)
                    entries, unwritten = [], set()
                self._share(slot, chunk)
                if dropped := self._lacking(slot, chunk):
                    start = dropped[0][0] * PAGE
                    self.context.cut(slot.number, start)
            entries += _entries(slot, chunk, start)
            slot.tokens += chunk.sequence.tokens[len(slot.tokens) : chunk.end]
            slot.table = list(chunk.sequence.pages)
            unwritten.update(slot.table[start // PAGE :])
            if len(slot.pages) < (settled := chunk.sequence.settled):
                slot.pages = {page: index for index, page in enumerate(slot.table[:settled])}
        return logits + self.context.decode(entries)

    def _compute_whole(self, chunks: list[TokenChunk[S]]) -> list[NDArray[np.float32]]:
        self._retire()
        slots = [self._slot(chunk.sequence) for chunk in chunks]
        self._fit()
        entries = []
        for slot, chunk in zip(slots, chunks, strict=True):
            if chunk.restore:
                self.context.cut(slot.number)
                self.context.restore(slot.number, cast(State, chunk.restore.data))
            entries += _entries(slot, chunk, chunk.start)
        logits = self.context.decode(entries)
        for slot, chunk in zip(slots, chunks, strict=True):
            if chunk.save:
                chunk.save.data = self.context.save(slot.number)
        return logits

    def _forget(self, pages: list[int]) -> None:
        """The scheduler has given these pages away to be written anew."""
        for page in pages:
            self._parked.pop(page, None)
            for slot in self._slots:
                slot.pages.pop(page, None)

    def _slot(self, sequence: Sequence) -> _Slot:
        if not isinstance(slot := sequence.state, _Slot):
            taken = {slot.number for slot in self._slots}
            number = next(n for n in itertools.count(SCRATCH + self._paged) if n not in taken)
            slot = sequence.state = _Slot(number, sequence)
            self._slots.append(slot)
        return slot

    def _align(self, slot: _Slot, chunk: TokenChunk[S]) -> int:
        """Takes back rejected drafts, and shares what other slots hold. Gives the first
        position that is left to compute."""
        computed = chunk.start if chunk.twin is None else chunk.start - chunk.start % PAGE
        length = min(computed, PAGE * common_length(slot.table, chunk.sequence.pages))
        if length < len(slot.tokens):
            self.context.cut(slot.number, length)
            del slot.tokens[length:]
        if len(slot.tokens) == chunk.start:
            return chunk.start
        self._share(slot, chunk)
        return self._share_twin(slot, chunk)

    def _lacking(self, slot: _Slot, chunk: TokenChunk[S]) -> list[tuple[int, int]]:
        skipped = range(len(slot.tokens) // PAGE, chunk.start // PAGE)
        pages = chunk.sequence.pages
        return [(index, pages[index]) for index in skipped if pages[index] not in slot.pages]

    def _share(self, slot: _Slot, chunk: TokenChunk[S]) -> None:
        for index, page in self._lacking(slot, chunk):
            if holder := self._holder(page):
                self.context.share(holder.number, slot.number, index * PAGE, (index + 1) * PAGE)
                slot.pages[page] = index

    def _share_twin(self, slot: _Slot, chunk: TokenChunk[S]) -> int:
        """A twin that is parked, or has just been given away, is not worth the trouble."""
        boundary = chunk.start - chunk.start % PAGE
        if chunk.twin is not None and (holder := self._holder(chunk.twin)):
            self.context.share(holder.number, slot.number, boundary, chunk.start)
            return chunk.start
        return boundary

    def _holder(self, page: int) -> _Slot | None:
        return next((slot for slot in self._slots if page in slot.pages), None)

    def _restore(self, slot: _Slot, chunk: TokenChunk[S]) -> None:
        for index, page in self._lacking(slot, chunk):
            if page in self._parked:
                self.context.restore(SCRATCH, self._parked.pop(page))
                self.context.share(SCRATCH, slot.number, 0, -1)
                self.context.cut(SCRATCH)
                slot.pages[page] = index

    def _retire(self) -> None:
        """An ended slot is kept until the next step, whose requests often start like it."""
        for slot in [slot for slot in self._slots if slot.ended]:
            self._slots.remove(slot)
            # The last first, so that a prefix is dropped from its end.
            for page, index in reversed(slot.pages.items()):
                if not self._holder(page):
                    self.context.share(slot.number, SCRATCH, index * PAGE, (index + 1) * PAGE)
                    self._parked[page] = self.context.save(SCRATCH)
                    self.context.cut(SCRATCH)
                    if len(self._parked) > self._most_parked:
                        del self._parked[next(iter(self._parked))]
            self.context.cut(slot.number)

    def _fit(self) -> None:
        """Room is made for whole prompts, while there is still little to move."""
        needed = cells_for([slot.owner for slot in self._slots])
        self._highest = max(self._highest, needed)
        sparse = self._highest - needed > max(2 * CELL_BLOCK, needed)
        self._slack = self._slack + 1 if sparse else 0
        if self.context.shape.cells < min(needed, self._cells.stop) or self._slack > SLACK_STEPS:
            ample = CELL_BLOCK * (needed * 5 // 4 // CELL_BLOCK + 2)
            self.context.resize(max(self._cells.start, min(ample, self._cells.stop)))
            self._highest, self._slack = needed, 0
