"""The Llama family of dense decoders, written out with as few operators as possible.

At small batches, the cost of calling an operator rivals the cost of the arithmetic.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..device import Device
from ..jobs import ModelSpec
from .network import Attend, Outputs, Pretrained, Unsupported
from .weights import Linear, Weights, linear

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None
    window: int | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Fused:
    name = "fused forward"

    def __init__(self, spec: ModelSpec, config: Pretrained, device: Device) -> None:
        if (
            config.model_type not in ARCHITECTURES
            or config.hidden_act != "silu"
            or config.rope_parameters.get("rope_type") not in FIXED_ROTATIONS
            or config.rope_parameters.get("partial_rotary_factor", 1) != 1
            or getattr(config, "quantization_config", None)
        ):
            raise Unsupported("it is not a plain member of the Llama family")
        self._config, self._device = config, device
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._width = getattr(config, "head_dim", None) or config.hidden_size // self._heads
        self._epsilon = config.rms_norm_eps
        self.entries = [(2 * self._kv_heads, self._width)] * config.num_hidden_layers

        weights, shape = Weights(spec.folder), (config.vocab_size, config.hidden_size)
        self._embedding = weights.take("embed_tokens.weight", *shape).to(device.torch)
        self._head: Linear | None = None
        if spec.kind == "causal":
            tied = config.tie_word_embeddings and "lm_head.weight" not in weights.unread
            head = self._embedding if tied else weights.take("lm_head.weight", *shape)
            self._head = linear(head, None, device)
            del head
        self._layers = [self._layer(weights, i) for i in range(config.num_hidden_layers)]
        self._final_norm = self._place(weights.take("norm.weight", config.hidden_size))
        if left := [n for n in weights.unread if not n.endswith(("inv_freq", "lm_head.weight"))]:
            raise Unsupported(f"it has a further tensor {left[0]}")
        self._frequencies, self._amplitude = self._rotation()

    def __call__(
        self, tokens: Tensor, positions: Tensor, rows: Tensor | None, attend: Attend
    ) -> Outputs:
        heads, turned, width = self._heads, self._heads + self._kv_heads, self._width
        angles = positions[:, None, None] * self._frequencies
        turn = torch.polar(torch.full_like(angles, self._amplitude), angles)
        stream = self._embedding.index_select(0, tokens).to(self._device.dtype)
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(self._norm(stream, layer.attention_norm)).view(len(tokens), -1, width)
            qk = qkv[:, :turned]
            if layer.qk_norm is not None:
                torch.mul(self._norm(qk, None), layer.qk_norm, out=qk)
            wide = qk.float()
            wide.view(torch.complex64).mul_(turn)
            if wide is not qk:
                qk.copy_(wide)
            mixed = attend(index, qkv[:, :heads], qkv[:, heads:], width**-0.5, layer.window)
            stream += layer.output(mixed)
            gate, up = layer.gate_up(self._norm(stream, layer.mlp_norm)).chunk(2, -1)
            stream += layer.down(functional.silu(gate).mul_(up))
        hidden = self._norm(stream, self._final_norm)
        if rows is None or self._head is None:
            return hidden, None
        return hidden, self._head(hidden.index_select(0, rows))

    def _norm(self, values: Tensor, weight: Tensor | None) -> Tensor:
        return torch.rms_norm(values, values.shape[-1:], weight, self._epsilon)

    def _layer(self, weights: Weights, index: int) -> _Layer:
        config, width = self._config, self._width
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = self._heads * width, self._kv_heads * width

        def take(name: str, *shape: int) -> Tensor:
            return weights.take(f"layers.{index}.{name}", *shape)

        def paired(tensor: Tensor) -> Tensor:
            """Puts the two halves of each head side by side, to rotate them as complex numbers."""
            return tensor.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)

        def joined(module: str, inputs: int, **outputs: int) -> Linear:
            def stack(kind: str, *shape: int) -> Tensor:
                parts = {
                    n: take(f"{module}.{n}_proj.{kind}", o, *shape) for n, o in outputs.items()
                }
                return torch.cat([paired(t) if n in ("q", "k") else t for n, t in parts.items()])

            biased = f"layers.{index}.{module}.{next(iter(outputs))}_proj.bias" in weights.unread
            return linear(stack("weight", inputs), stack("bias") if biased else None, self._device)

        qk_norm = None
        if config.model_type == "qwen3":
            q, k = (paired(take(f"self_attn.{name}_norm.weight", width)) for name in "qk")
            qk_norm = self._place(torch.stack([q] * self._heads + [k] * self._kv_heads))
        sliding = config.model_type == "mistral" or (
            config.model_type != "llama" and config.layer_types[index] == "sliding_attention"
        )
        return _Layer(
            attention_norm=self._place(take("input_layernorm.weight", hidden)),
            qkv=joined("self_attn", hidden, q=queries, k=keys, v=keys),
            qk_norm=qk_norm,
            window=config.sliding_window if sliding else None,
            output=joined("self_attn", queries, o=hidden),
            mlp_norm=self._place(take("post_attention_layernorm.weight", hidden)),
            gate_up=joined("mlp", hidden, gate=inner, up=inner),
            down=joined("mlp", inner, down=hidden),
        )

    def _rotation(self) -> tuple[Tensor, float]:
        rope, amplitude = self._config.rope_parameters, 1.0
        if rope["rope_type"] == "default":
            frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, self._width, 2) / self._width)
        else:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](self._config)
        return frequencies.to(self._device.torch, torch.float32), amplitude

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device.torch, self._device.dtype)
