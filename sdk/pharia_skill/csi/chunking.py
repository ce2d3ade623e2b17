"""Splitting text into pieces that fit a model."""

from pydantic.dataclasses import dataclass


@dataclass
class ChunkParams:
    """Sizes count the tokens of `model`. Neighbours share at most `overlap` of them."""

    model: str
    max_tokens: int
    overlap: int = 0


@dataclass
class ChunkRequest:
    text: str
    params: ChunkParams


@dataclass
class Chunk:
    """A piece of the text, trimmed. `character_offset` is its index in the whole."""

    text: str
    character_offset: int
