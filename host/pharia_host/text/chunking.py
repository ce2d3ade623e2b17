"""Cutting text into pieces that fit a number of tokens."""

import asyncio
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from semantic_text_splitter import TextSplitter
from tokenizers import Tokenizer

from pharia_skill.csi.chunking import Chunk

from ..caller import Caller
from ..errors import InvalidRequest
from ..workers.pool import Workers
from .headings import headings_in
from .tokenizer import CUT_SLACK, PIECE_LENGTH, check_text, load_tokenizer

# So many characters take a few hundredths of a second, and need no worker.
_SHORT = 16_000
# While it is split, a text has noncharacters where a break would part a heading from its text.
_HIDE = str.maketrans("\n\r.?!", "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4")
_SHOW = {hidden: shown for shown, hidden in _HIDE.items()}
_HEADINGS_IN_A_ROW = 4

Item = TypeVar("Item")
Result = TypeVar("Result")
Cut = Callable[[Item, Tokenizer, int, int], Result]

_loaded = lru_cache(maxsize=2)(load_tokenizer)


class Chunker:
    """Chunks by the tokenizer in `folder`. Making one blocks."""

    def __init__(self, folder: Path, workers: Workers) -> None:
        self.tokenizer = load_tokenizer(folder)
        added = self.tokenizer.get_added_tokens_decoder().values()
        self.special_tokens = frozenset(token.content for token in added if token.special)
        self._folder, self._workers = folder, workers

    async def chunk(self, text: str, max_tokens: int, overlap: int, caller: Caller) -> list[Chunk]:
        return (await self.cut(chunk, [text], len(text), max_tokens, overlap, caller))[0]

    async def cut(
        self,
        cut: Cut[Item, Result],
        items: Sequence[Item],
        characters: int,
        max_tokens: int,
        overlap: int,
        caller: Caller,
    ) -> list[Result]:
        """Apply `cut`, which is `chunk` or calls it, to items with so many `characters` in all."""
        # With an overlap, each part of a text is read more than once.
        passes = max_tokens // (max_tokens - overlap) if 0 <= overlap < max_tokens else 0
        given = (cut, items, max_tokens, overlap)
        if passes * characters <= _SHORT:
            return await asyncio.to_thread(lambda: _cut_all(self.tokenizer, *given))
        return await self._workers.run(
            "Chunking the text", _cut_all, self._folder, *given, caller=caller
        )


def _cut_all(
    tokenizer: Tokenizer | Path,
    cut: Cut[Item, Result],
    items: Sequence[Item],
    max_tokens: int,
    overlap: int,
) -> list[Result]:
    loaded = _loaded(tokenizer) if isinstance(tokenizer, Path) else tokenizer
    return [cut(item, loaded, max_tokens, overlap) for item in items]


def chunk(text: str, tokenizer: Tokenizer, max_tokens: int, overlap: int = 0) -> list[Chunk]:
    """Split at the coarsest boundaries that fit, but not between a heading and its text.

    The model's special tokens are not counted. The tokenizer must neither truncate nor pad, as
    those of `load_tokenizer` do not.
    """
    if max_tokens < 1:
        raise InvalidRequest(f"A chunk's max_tokens must be at least 1, not {max_tokens}.")
    if not 0 <= overlap < max_tokens:
        raise InvalidRequest(
            f"A chunk's overlap must be from 0 to {max_tokens - 1} (below max_tokens), "
            f"not {overlap}."
        )
    check_text("The text to chunk", text)
    # No text has more tokens than this, and the splitter takes only machine-sized integers.
    capacity = min(max_tokens, 32 * len(text.encode()) + 1)

    joined = _joined_to_headings(text)
    show = {} if joined is text else _SHOW

    def count(piece: str) -> int:
        # The splitter asks again for each chunk whether the rest of the paragraph fits. A prefix
        # that is too long already says no, which keeps text without line breaks linear.
        length = 8 * (capacity + CUT_SLACK)
        while True:
            tokens = _count(tokenizer, piece[:length].translate(show) if show else piece[:length])
            if length >= len(piece) or tokens > capacity + CUT_SLACK:
                return tokens
            length *= 4

    splitter = TextSplitter.from_callback(count, capacity, min(overlap, capacity - 1))
    pieces = ((at, text[at : at + len(piece)]) for at, piece in splitter.chunk_indices(joined))
    return [Chunk(p.strip(), at + len(p) - len(p.lstrip())) for at, p in pieces if p.strip()]


def _joined_to_headings(text: str) -> str:
    """The text, of the same length, with no break from each heading's start to that of its text."""
    parts, done, in_a_row, below = [], len(text), 0, -1
    for heading in reversed(list(headings_in(text))):
        in_a_row, below = in_a_row + 1 if heading.body == below else 1, heading.start
        if in_a_row <= _HEADINGS_IN_A_ROW and heading.start < heading.body <= done:
            parts += [
                text[heading.body : done],
                text[heading.start : heading.body].translate(_HIDE),
            ]
            done = heading.start
    if not parts or any(chr(hidden) in text for hidden in _SHOW):
        return text
    return text[:done] + "".join(reversed(parts))


def _count(tokenizer: Tokenizer, text: str) -> int:
    """A huge text is counted in pieces, which may find a token too many at each cut."""
    size = 4 * PIECE_LENGTH
    # The batch form, because it releases the GIL.
    return sum(
        len(tokenizer.encode_batch_fast([text[start : start + size]], add_special_tokens=False)[0])
        for start in range(0, len(text), size)
    )
