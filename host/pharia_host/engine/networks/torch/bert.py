"""The forward pass of a plain BERT, which the default embedding model is.

Such a model is loaded on its first use, beside running replies. Importing transformers for it
would slow them for seconds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import functional

from ...device import Device
from .decoder import Unsupported
from .encoder import Encoder
from .weights import Linear, Weights, linear

Norm = Callable[[Tensor], Tensor]


def load_bert(config: dict[str, Any], folder: Path, device: Device) -> Encoder:
    if (
        config.get("model_type") != "bert"
        or config.get("hidden_act") != "gelu"
        or config.get("position_embedding_type", "absolute") != "absolute"
        or config.get("is_decoder")
        or config.get("quantization_config")
    ):
        raise Unsupported("it is not a plain BERT")
    try:
        info = device.info(config["max_position_embeddings"], config["vocab_size"])
        return Encoder(_Bert(config, Weights(folder), device), 0, info, device)
    except KeyError as error:
        raise Unsupported(f"its config leaves out {error}") from None


@dataclass(frozen=True)
class _Layer:
    qkv: tuple[Linear, ...]
    output: Linear
    attention_norm: Norm
    up: Linear
    down: Linear
    mlp_norm: Norm


class _Bert:
    def __init__(self, config: dict[str, Any], weights: Weights, device: Device) -> None:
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
