"""What the step loop needs of a model."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from ..jobs import ModelInfo
from ..scheduler import Budget, Chunk, S

Outputs = tuple[Tensor, Tensor | None]
"""The last hidden state of every token, and the rows of logits that were asked for, if any."""

Attend = Callable[[int, Tensor, Tensor, float, int | None], Tensor]
"""See `attention.Attention`."""

Pretrained = Any
"""A model or a config of transformers. Their attributes differ with the architecture."""


class Unsupported(Exception):
    """The checkpoint needs a more general way of computing it."""


class Decoder(Protocol):
    """`entries` is the shape of one token's keys and values in each layer."""

    name: str
    entries: list[tuple[int, int]]

    def __call__(
        self, tokens: Tensor, positions: Tensor, rows: Tensor | None, attend: Attend
    ) -> Outputs: ...


class Network(Protocol):
    info: ModelInfo

    def allocate(self, cache_size: int) -> Budget:
        """Replaces the KV cache by one of at most so many bytes."""

    def arrange(self, chunks: list[Chunk[S]]) -> list[Chunk[S]]:
        """The order in which `forward` works best."""

    def forward(self, chunks: list[Chunk[S]]) -> Outputs: ...

    def describe(self) -> str: ...
