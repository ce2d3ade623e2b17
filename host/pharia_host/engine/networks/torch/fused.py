"""The Llama family of dense decoders, written out with as few operators as possible.

At small batches, the cost of calling an operator rivals the cost of the arithmetic.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ...device import Device
from ...jobs import ModelSpec
from ..network import Config, Outputs
from .attention import Attention, AttentionLayer
from .layout import Layout, read_layout
from .lora import Lora, Projection
from .operators import KernelSelection
from .paged import PagedNetwork
from .weights import Linear, StoredRows, Weights, linear

_Q, _K, _V, _O = (f"self_attn.{name}_proj" for name in "qkvo")


def is_fusable(spec: ModelSpec, config: Config) -> bool:
    """Whether the config has a layout, and the checkpoint has just the modules of that layout."""
    if spec.kind == "encoder" or not (layout := read_layout(config, spec.folder)):
        return False
    parts = [_Q, _K, _V, _O, *layout.gate_up, layout.down]
    parts += ["input_layernorm", "post_attention_layernorm"]
    parts += ["self_attn.q_norm", "self_attn.k_norm"] if layout.qk_norm else []
    needed = {f"layers.{index}.{part}" for index in range(len(layout.windows)) for part in parts}
    needed |= {"embed_tokens", "norm"}
    if spec.kind == "causal" and not layout.tied:
        needed.add("lm_head")
    names = Weights(spec.folder).unread
    stored = {name.rpartition(".")[0] for name in names if not name.endswith("inv_freq")}
    return needed <= stored <= needed | {"lm_head"}


def load_fused(spec: ModelSpec, config: Config, device: Device) -> PagedNetwork:
    layout, kernels = read_layout(config, spec.folder), KernelSelection(device)
    assert layout is not None
    info = device.info(layout.context_length, layout.vocab_size)
    return PagedNetwork(FusedDecoder(spec, layout, device, kernels), info, device, kernels)


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class FusedDecoder:
    name = "fused forward"

    def __init__(
        self, spec: ModelSpec, layout: Layout, device: Device, kernels: KernelSelection
    ) -> None:
        self._layout, self._device, self._kernels = layout, device, kernels
        self._frequencies = layout.frequencies.to(device.place, torch.float32)
        # The stream is kept divided by the residual multiplier, so updates are added as they are.
        # Only the norms' epsilon can tell, and no weight has to be scaled and rounded.
        times = layout.multipliers
        self._embedding_factor = times.embedding / times.residual
        self._epsilon = layout.epsilon / times.residual**2
        # A CPU has no fused RMS norm. Four operators do it there, as x w √n / hypot(|x|, √(n ε)).
        spelled_out = not (device.cuda or device.kernels) and device.dtype == torch.float32
        self._floor = torch.tensor(layout.hidden * self._epsilon).sqrt() if spelled_out else None
        shape = layout.heads, layout.kv_heads, layout.width
        self.layers = [AttentionLayer(*shape, times.attention, w) for w in layout.windows]
        self.sources = list(range(len(self.layers)))
        self.lora = Lora(device)

        weights = Weights(spec.folder)
        # First, because the head is the largest matrix and needs the most room to be packed.
        self._embed, self._head = self._ends(weights, spec.kind == "causal")
        self._layers = [self._layer(weights, index) for index in range(len(layout.windows))]
        final_norm = self._norm_weight(weights.take("norm.weight", layout.hidden))
        # A layer's last sum is made together with the norm that follows it.
        self._next_norms = [*(layer.attention_norm for layer in self._layers[1:]), final_norm]
        if left := [n for n in weights.unread if not n.endswith(("inv_freq", "lm_head.weight"))]:
            raise ValueError(f"its architecture has no place for its tensor {left[0]}.")
        kernels.try_operators(layout)

    def __call__(
        self, tokens: Tensor, positions: Tensor, rows: Tensor | None, attention: Attention
    ) -> Outputs:
        # Otherwise torch asks each packed matrix for overrides, at four times the cost of the call.
        with torch._C.DisableTorchFunction():
            return self._forward(tokens, positions, rows, attention)

    def _forward(
        self, tokens: Tensor, positions: Tensor, rows: Tensor | None, attention: Attention
    ) -> Outputs:
        layout, operators, count = self._layout, self._kernels.operators, len(tokens)
        add_norm = operators.add_norm if self._floor is None else self._add_norm
        epsilon, slots = self._epsilon, attention.slots
        angles = positions[:, None, None] * self._frequencies
        turns = torch.polar(torch.full_like(angles, layout.amplitude), angles)
        unturned = turns if all(layout.rotated) else torch.ones_like(turns)
        stream = _times(self._embed(tokens).to(self._device.dtype), self._embedding_factor)
        hidden = self._norm(stream, self._layers[0].attention_norm)
        for index, layer in enumerate(self._layers):
            qkv, cache = layer.qkv(hidden).view(count, -1, layout.width), attention.cache[index]
            own = turns if layout.rotated[index] else unturned
            queries = operators.rotate(qkv, own, layer.qk_norm, layout.epsilon, cache, slots)
            update = layer.output(attention.read(index, queries, self.layers[index]))
            stream, hidden = add_norm(stream, update, layer.mlp_norm, epsilon)
            update = layer.down(operators.gate(layer.gate_up(hidden)))
            stream, hidden = add_norm(stream, update, self._next_norms[index], epsilon)
        if rows is None or self._head is None:
            return hidden, None
        return hidden, self._head(_times(hidden.index_select(0, rows), layout.multipliers.logits))

    def _add_norm(
        self, stream: Tensor, update: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        return stream, self._norm(stream.add_(update), weight)

    def _norm(self, values: Tensor, weight: Tensor) -> Tensor:
        if self._floor is None:
            return torch.rms_norm(values, weight.shape, weight, self._epsilon)
        length = torch.linalg.vector_norm(values, dim=-1, keepdim=True).hypot_(self._floor)
        return values.mul(weight).div_(length)

    def _norm_weight(self, weight: Tensor) -> Tensor:
        return self._place(weight) * (1 if self._floor is None else len(weight) ** 0.5)

    def _ends(self, weights: Weights, headed: bool) -> tuple[Linear, Linear | None]:
        layout, device = self._layout, self._device
        shape = layout.vocab_size, layout.hidden
        table = weights.take("embed_tokens.weight", *shape).to(device.place)
        embed: Linear = (
            functools.partial(table.index_select, 0) if device.cuda else StoredRows(table)
        )
        if not headed:
            return embed, None
        if "lm_head.weight" in weights.unread or not layout.tied:
            table = weights.take("lm_head.weight", *shape)
        return embed, linear(table, None, device)

    def _layer(self, weights: Weights, index: int) -> _Layer:
        layout = self._layout
        hidden, inner, width = layout.hidden, layout.inner, layout.width
        queries, keys = layout.heads * width, layout.kv_heads * width

        def take(name: str, *shape: int) -> Tensor:
            return weights.take(f"layers.{index}.{name}", *shape)

        def paired(tensor: Tensor) -> Tensor:
            """Puts the two halves of each head side by side, to rotate them as complex numbers."""
            return tensor.view(-1, 2, width // 2, *tensor.shape[1:]).transpose(1, 2).flatten(0, 2)

        def reorder(name: str, matrix: Tensor) -> Tensor:
            return paired(matrix) if name.endswith((_Q, _K)) else matrix

        def joined(inputs: int, outputs: dict[str, int]) -> Linear:
            def stack(kind: str, *shape: int) -> Tensor:
                parts = {n: take(f"{n}.{kind}", size, *shape) for n, size in outputs.items()}
                return torch.cat([reorder(n, t) for n, t in parts.items()])

            biased = f"layers.{index}.{next(iter(outputs))}.bias" in weights.unread
            plain = linear(stack("weight", inputs), stack("bias") if biased else None, self._device)
            named = {f"model.layers.{index}.{name}": size for name, size in outputs.items()}
            return self.lora.wrap(plain, Projection(inputs, named, reorder))

        qk_norm = None
        if layout.qk_norm:
            q, k = (paired(take(f"self_attn.{name}_norm.weight", width)) for name in "qk")
            qk_norm = self._place(torch.stack([q] * layout.heads + [k] * layout.kv_heads))
        return _Layer(
            attention_norm=self._norm_weight(take("input_layernorm.weight", hidden)),
            qkv=joined(hidden, {_Q: queries, _K: keys, _V: keys}),
            qk_norm=qk_norm,
            output=joined(queries, {_O: hidden}),
            mlp_norm=self._norm_weight(take("post_attention_layernorm.weight", hidden)),
            gate_up=joined(hidden, dict.fromkeys(layout.gate_up, 2 * inner // len(layout.gate_up))),
            down=joined(inner, {layout.down: hidden}),
        )

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device.place, self._device.dtype)


def _times(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values.mul_(factor)
