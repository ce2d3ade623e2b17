"""Embedding models and cross-encoders. They read whole texts, many at once, and cache nothing."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ...device import Device, upload
from ...jobs import ModelInfo, ModelSpec
from ...pages import pages_for
from ...scheduler import Budget, S, TokenChunk
from ...tasks import Reading
from ..network import Config, Outputs, Pretrained
from .weights import Linear, Weights, linear

Norm = Callable[[Tensor], Tensor]
Forward = Callable[[Tensor, Tensor], Tensor]
"""Takes a batch of tokens, and which of them are no padding."""

_BERT_SETTINGS = {
    "vocab_size",
    "type_vocab_size",
    "max_position_embeddings",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "layer_norm_eps",
}


class _PaddedBatches(ABC):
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
    def _read(self, chunks: list[TokenChunk[S]]) -> Tensor: ...


class Encoder(_PaddedBatches):
    def __init__(self, forward: Forward, padding: int, info: ModelInfo, device: Device) -> None:
        super().__init__(padding, info, device)
        self._forward = forward

    def _read(self, chunks: list[TokenChunk[S]]) -> Tensor:
        device = self._device.place
        tokens, present = self._padded(chunks)
        hidden = self._forward(upload(tokens, device), upload(present, device))
        return hidden.flatten(0, 1).index_select(0, upload(np.flatnonzero(present), device))

    def describe(self) -> str:
        return f"encoder on {self.info.device}"


class CrossEncoder(_PaddedBatches):
    """A classifier that gives one score to a pair of texts. A `Read` finds it at every position."""

    def __init__(self, model: Pretrained, padding: int, info: ModelInfo, device: Device) -> None:
        super().__init__(padding, info, device)
        self._model = model

    def _read(self, chunks: list[TokenChunk[S]]) -> Tensor:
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
        scores: Tensor = self._model(
            **{name: upload(array, device) for name, array in inputs.items()}
        ).logits
        return scores.index_select(0, upload(np.nonzero(present)[0], device))

    def describe(self) -> str:
        return f"cross-encoder on {self.info.device}"


def is_plain_bert(spec: ModelSpec, config: Config) -> bool:
    return (
        spec.kind == "encoder"
        and not spec.scores
        and (config.get("model_type"), config.get("hidden_act")) == ("bert", "gelu")
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not (config.get("is_decoder") or config.get("quantization_config"))
        and config.keys() >= _BERT_SETTINGS
        # The oldest checkpoints call a norm's weight `gamma`.
        and "embeddings.LayerNorm.weight"
        in {name.removeprefix("bert.") for name in Weights(spec.folder).unread}
    )


def load_bert(spec: ModelSpec, config: Config, device: Device) -> Encoder:
    info = device.info(config["max_position_embeddings"], config["vocab_size"])
    return Encoder(_Bert(config, Weights(spec.folder), device), 0, info, device)


@dataclass(frozen=True)
class _Layer:
    qkv: tuple[Linear, ...]
    output: Linear
    attention_norm: Norm
    up: Linear
    down: Linear
    mlp_norm: Norm


class _Bert:
    """The forward pass of a plain BERT, which the default embedding model is.

    Such a model is loaded on its first use, beside running replies. Importing transformers for it
    would slow them for seconds.
    """

    def __init__(self, config: Config, weights: Weights, device: Device) -> None:
        self._weights, self._device = weights, device
        self._hidden, self._inner = config["hidden_size"], config["intermediate_size"]
        self._heads, self._epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        # A checkpoint with a head has this in front of each name.
        self._prefix = "bert." if any(name.startswith("bert.") for name in weights.unread) else ""

        def table(name: str, rows: str) -> Tensor:
            return self._placed(f"embeddings.{name}_embeddings.weight", config[rows], self._hidden)

        self._words = table("word", "vocab_size")
        self._positions = table("position", "max_position_embeddings")
        self._first_type = table("token_type", "type_vocab_size")[0]
        self._first_norm = self._norm("embeddings")
        self._layers = [self._layer(index) for index in range(config["num_hidden_layers"])]

    def __call__(self, tokens: Tensor, present: Tensor) -> Tensor:
        embedded = self._words[tokens] + self._first_type + self._positions[: tokens.shape[1]]
        hidden, seen = self._first_norm(embedded), present.bool()[:, None, None]
        by_head = (*tokens.shape, self._heads, -1)
        for layer in self._layers:
            queries, keys, values = (
                part(hidden).view(by_head).transpose(1, 2) for part in layer.qkv
            )
            mixed = functional.scaled_dot_product_attention(queries, keys, values, seen)
            hidden = layer.attention_norm(hidden + layer.output(mixed.transpose(1, 2).flatten(2)))
            hidden = layer.mlp_norm(hidden + layer.down(functional.gelu(layer.up(hidden))))
        return hidden

    def _layer(self, index: int) -> _Layer:
        at, hidden, inner = f"encoder.layer.{index}", self._hidden, self._inner
        parts = ("query", "key", "value")
        return _Layer(
            tuple(self._linear(f"{at}.attention.self.{part}", hidden, hidden) for part in parts),
            self._linear(f"{at}.attention.output.dense", hidden, hidden),
            self._norm(f"{at}.attention.output"),
            self._linear(f"{at}.intermediate.dense", inner, hidden),
            self._linear(f"{at}.output.dense", hidden, inner),
            self._norm(f"{at}.output"),
        )

    def _linear(self, name: str, outputs: int, inputs: int) -> Linear:
        weight = self._weights.take(f"{self._prefix}{name}.weight", outputs, inputs)
        bias = self._weights.take(f"{self._prefix}{name}.bias", outputs)
        return linear(weight, bias, self._device)

    def _norm(self, name: str) -> Norm:
        weight = self._placed(f"{name}.LayerNorm.weight", self._hidden)
        bias = self._placed(f"{name}.LayerNorm.bias", self._hidden)
        epsilon = self._epsilon
        return lambda inputs: functional.layer_norm(inputs, weight.shape, weight, bias, epsilon)

    def _placed(self, name: str, *shape: int) -> Tensor:
        tensor = self._weights.take(self._prefix + name, *shape)
        return tensor.to(self._device.place, self._device.dtype)
