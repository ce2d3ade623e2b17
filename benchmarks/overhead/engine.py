"""The engine's process, with a network and a sampler whose arithmetic costs nothing.

All that the host would do for a GPU is still done: the step's tables are laid out, and the masks
and the noise are made ready for upload. With `STEP_TIME` in the environment, each step's result
arrives only that many milliseconds after the last one's, or after its own start, as from a GPU.
"""

import math
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from pharia_host.config.settings import EngineSettings
from pharia_host.engine import loader, process, runner
from pharia_host.engine.device import Device
from pharia_host.engine.jobs import ModelSpec
from pharia_host.engine.networks.network import Outputs
from pharia_host.engine.networks.torch.attention import pack
from pharia_host.engine.networks.torch.tiles import lay_out
from pharia_host.engine.sampler import Draw, race_noise, stack_masks
from pharia_host.engine.scheduler import Budget, S, TokenChunk

from .model import VOCABULARY
from .served import HALVES, STEP_TIME

WORDS_IN_A_STRING = 12


class NullNetwork:
    def __init__(self, spec: ModelSpec, device: Device, _: EngineSettings) -> None:
        self.info = device.info(8192, VOCABULARY)
        self._device = device
        tokenizer = Tokenizer.from_file(str(spec.folder / "tokenizer.json"))
        pieces = tokenizer.get_vocab()
        self._words = sorted(
            token
            for piece, token in pieces.items()
            if piece.startswith("Ġ") and piece[1:].isascii() and piece[1:].isalpha()
        )
        self._marks = [pieces[mark] for mark in ('",', '"', ",", "}", "7")]
        self._chance = random.Random(0)
        torch.cat([torch.empty(1, device="meta")] * 2)  # The first such call imports for seconds.
        vars(runner)["sample"] = self._sample
        self._seconds, self._done = float(os.getenv(STEP_TIME, "0")) / 1000, 0.0
        if self._seconds:
            vars(runner)["download_later"] = self._later
            vars(runner)["download"] = lambda tensors, device: self._later(tensors, device)()

    def allocate(self, cache_size: int) -> Budget:
        return Budget(self._device.batch_size, self._device.step_tokens, 40_000)

    def arrange(self, chunks: list[TokenChunk[S]]) -> list[TokenChunk[S]]:
        return sorted(chunks, key=lambda chunk: -chunk.end)

    def forward(self, chunks: list[TokenChunk[S]]) -> Outputs:
        *packed, rows = pack(chunks)
        np.concatenate([packed, *lay_out(chunks, 8)], axis=None)
        self._done = max(self._done, time.perf_counter()) + self._seconds
        return torch.empty(0), torch.empty(len(rows), VOCABULARY, device="meta") if rows else None

    def describe(self) -> str:
        return "a network that costs nothing"

    def _later(self, tensors: list[Tensor], _: object) -> Callable[[], list[NDArray[Any]]]:
        done = self._done

        def arrays() -> list[NDArray[Any]]:
            time.sleep(max(0, done - time.perf_counter()))
            return [tensor.numpy() for tensor in tensors]

        return arrays

    def _sample(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        if any(draw.allowed is not None for draw in draws):
            stack_masks(draws, VOCABULARY)
        race_noise(draws, math.isqrt(VOCABULARY) + 1)
        return torch.tensor([self._pick(draw) for draw in draws])

    def _pick(self, draw: Draw) -> int:
        """Mostly a word, and else what closes a value, as far as the mask allows."""
        word, allowed = self._chance.choice(self._words), draw.allowed
        if allowed is None:
            return word
        goes_on = self._chance.random() > 1 / WORDS_IN_A_STRING
        for token in [word, *self._marks] if goes_on else self._marks:
            if allowed[token // 8] >> token % 8 & 1:
                return token
        first = int(allowed.astype(bool).argmax())
        return 8 * first + int(allowed[first]).bit_length() - 1


if __name__ == "__main__":
    vars(loader)["load_network"] = NullNetwork
    if os.getenv(HALVES):
        Device.asynchronous = True  # type: ignore[assignment,method-assign]
    process.main(int(sys.argv[1]), EngineSettings.model_validate_json(sys.argv[2]))
