"""A bidirectional model, such as BERT. It reads whole texts, many at once, and caches nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from ...device import Device, upload
from ...jobs import ModelInfo
from ...pages import pages_for
from ...scheduler import Budget, S, TokenChunk
from ..network import Outputs

Forward = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes a batch of tokens, and which of them are no padding."""


class PaddedBatches(ABC):
    def __init__(self, padding: int, info: ModelInfo, device: Device) -> None:
        self.info = info
        self._padding = padding
        self._device = device

    def allocate(self, cache_size: int) -> Budget:
        device = self._device
        pages = device.batch_size * pages_for(self.info.context_length)
        # Encoders are small, so a step of the same duration holds more tokens.
        return Budget(device.batch_size, 8 * device.step_tokens, pages, paged=False, chunked=False)

    def arrange(self, chunks: list[TokenChunk[S]]) -> list[TokenChunk[S]]:
        return sorted(chunks, key=lambda chunk: chunk.size)

    def forward(self, chunks: list[TokenChunk[S]]) -> Outputs:
        batches: list[list[TokenChunk[S]]] = []
        for chunk in chunks:
            # Texts of like length go together, so that little is spent on padding.
            if not batches or chunk.size > 1.25 * batches[-1][0].size + 8:
                batches.append([])
            batches[-1].append(chunk)
        return torch.cat([self._read(batch) for batch in batches]), None

    def _padded(self, chunks: list[TokenChunk[S]]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        lengths = np.array([chunk.size for chunk in chunks])
        present = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.full(present.shape, self._padding)
        tokens[present] = np.concatenate([chunk.tokens for chunk in chunks])
        return tokens, present

    @abstractmethod
    def _read(self, chunks: list[TokenChunk[S]]) -> torch.Tensor: ...


class Encoder(PaddedBatches):
    def __init__(self, forward: Forward, padding: int, info: ModelInfo, device: Device) -> None:
        super().__init__(padding, info, device)
        self._forward = forward

    def _read(self, chunks: list[TokenChunk[S]]) -> torch.Tensor:
        device = self._device.place
        tokens, present = self._padded(chunks)
        hidden = self._forward(upload(tokens, device), upload(present, device))
        return hidden.flatten(0, 1).index_select(0, upload(np.flatnonzero(present), device))

    def describe(self) -> str:
        return f"encoder on {self.info.device}"
