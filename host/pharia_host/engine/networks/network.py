"""What the step loop needs of a model."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from ..jobs import ModelInfo
from ..scheduler import Budget, S, TokenChunk

Config = dict[str, Any]
"""A checkpoint's config.json."""

Pretrained = Any
"""A model or a config of transformers. Their attributes differ with the architecture."""

Outputs = tuple[Tensor, Tensor | None]
"""The last hidden state of every token, and the rows of logits that were asked for, if any."""


class CacheDropped(Exception):
    """The network has started over with an empty cache. The step is to be planned again."""


class Network(Protocol):
    info: ModelInfo

    def allocate(self, cache_size: int) -> Budget:
        """Replaces the KV cache by one of at most so many bytes."""

    def arrange(self, chunks: list[TokenChunk[S]]) -> list[TokenChunk[S]]:
        """The order in which `forward` works best."""

    def forward(self, chunks: list[TokenChunk[S]]) -> Outputs: ...

    def describe(self) -> str: ...


class ImagePlaceholder(NamedTuple):
    """The tokens that stand for an image in a prompt, as text. Some models give them fewer
    positions than their number, so all that follows has a `shift`."""

    text: str
    shift: int


@runtime_checkable
class SeesImages(Protocol):
    """A network that sees images. They fill the places of a prompt's `image_token`s."""

    image_token: int

    def placeholder(self, width: int, height: int) -> ImagePlaceholder: ...
