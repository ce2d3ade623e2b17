"""A classifier that gives one score to a pair of texts. A `Read` finds it at every position."""

import inspect
from typing import Any, cast

import numpy as np
import torch

from ...device import Device, upload
from ...jobs import ModelInfo
from ...scheduler import S, TokenChunk
from ...tasks import Reading
from .decoder import Pretrained
from .encoder import PaddedBatches


class CrossEncoder(PaddedBatches):
    def __init__(self, model: Pretrained, padding: int, info: ModelInfo, device: Device) -> None:
        super().__init__(padding, info, device)
        self._model = model

    def _read(self, chunks: list[TokenChunk[S]]) -> torch.Tensor:
        if len(chunks) > 1 and self._model.config.pad_token_id is None:
            # A decoder finds the end of a text by its padding token.
            return torch.cat([self._read([chunk]) for chunk in chunks])
        device = self._device.place
        tokens, present = self._padded(chunks)
        inputs: dict[str, Any] = {"input_ids": tokens, "attention_mask": present}
        if "token_type_ids" in inspect.signature(self._model.forward).parameters:
            inputs["token_type_ids"] = types = np.zeros_like(tokens)
            for row, chunk in zip(types, chunks, strict=True):
                row[: chunk.size] = cast(Reading, chunk.sequence).job.token_types or 0
        scores: torch.Tensor = self._model(
            **{name: upload(array, device) for name, array in inputs.items()}
        ).logits
        return scores.index_select(0, upload(np.nonzero(present)[0], device))

    def describe(self) -> str:
        return f"cross-encoder on {self.info.device}"
