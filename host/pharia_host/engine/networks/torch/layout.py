"""What the fused forward needs from a config.json.

It is read without transformers, whose import would add seconds to each start and about 80 MB.
Only what the file states counts: a checkpoint that leans on a default goes to transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ..network import Config

_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")
"""The others change with the length of the text."""

_ATTENTION = {"attention", "full_attention"}


@dataclass(frozen=True)
class Multipliers:
    """Of the embeddings, of attention's scores, of what each block adds, and of the logits."""

    attention: float
    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


@dataclass(frozen=True)
class Layout:
    """`width` is that of one head. `windows` and `rotated` have an entry for each layer.

    `gate_up` names the stored matrices that make up the MLP's input, and `down` its output.
    """

    vocab_size: int
    context_length: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    width: int
    epsilon: float
    tied: bool
    windows: list[int | None]
    rotated: list[bool]
    frequencies: Tensor
    amplitude: float
    multipliers: Multipliers
    qk_norm: bool = False
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"


def _mistral(config: Config) -> Config | None:
    if config.get("layer_types"):
        return None
    return {"windows": [config["sliding_window"]] * config["num_hidden_layers"]}


def _qwen2(config: Config) -> Config:
    if not config.get("use_sliding_window"):
        return {}
    window, kinds = config["sliding_window"], config["layer_types"]
    return {"windows": [window if kind == "sliding_attention" else None for kind in kinds]}


def _qwen3(config: Config) -> Config | None:
    # Its heads have a default width of their own.
    return _qwen2(config) | {"qk_norm": True} if config["head_dim"] else None


def _smollm3(config: Config) -> Config:
    # Despite its name, this list has a 1 for each layer that does rotate.
    rotated = [bool(flag) for flag in config["no_rope_layers"]]
    return _qwen2(config) | {"rotated": rotated, "tied": config.get("tie_word_embeddings", True)}


def _granite(config: Config) -> Config:
    factors = {n: config[f"{n}_multiplier"] for n in ("attention", "embedding", "residual")}
    return {"multipliers": Multipliers(**factors, logits=1 / config["logits_scaling"])}


def _granite_4(config: Config) -> Config | None:
    if config["num_local_experts"] or set(config["layer_types"] or ["mamba"]) - _ATTENTION:
        return None  # It has experts or recurrent layers.
    return _granite(config) | {
        "inner": config["shared_intermediate_size"],
        "gate_up": ("shared_mlp.input_linear",),
        "down": "shared_mlp.output_linear",
        "rotated": [config["position_embedding_type"] == "rope"] * config["num_hidden_layers"],
    }


ARCHITECTURES: dict[str, Callable[[Config], Config | None]] = {
    "llama": lambda _: {},
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoehybrid": _granite_4,
}
"""For each `model_type`, the fields of the layout in which it differs from Llama, or `None` if
this config is no such model."""


def read_layout(config: Config, folder: Path) -> Layout | None:
    """`None` unless the config fully describes a plain member of the Llama family."""
    differences, rope = ARCHITECTURES.get(config.get("model_type", "")), _rope(config)
    if (
        differences is None
        or config.get("quantization_config")
        or config.get("hidden_act") != "silu"
        or rope["rope_type"] not in _FIXED_ROTATIONS
        or rope.get("partial_rotary_factor", 1) != 1
    ):
        return None
    try:
        own = differences(config)
        return None if own is None else replace(_llama(config, folder), **own)
    except (KeyError, TypeError):  # A setting is left out, or null.
        return None


def _llama(config: Config, folder: Path) -> Layout:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    layers, width = config["num_hidden_layers"], config.get("head_dim") or hidden // heads
    frequencies, amplitude = _rotation(config, width, folder)
    return Layout(
        vocab_size=config["vocab_size"],
        context_length=config["max_position_embeddings"],
        hidden=hidden,
        inner=config["intermediate_size"],
        heads=heads,
        kv_heads=config["num_key_value_heads"] or heads,
        width=width,
        epsilon=config["rms_norm_eps"],
        tied=config.get("tie_word_embeddings", False),
        windows=[None] * layers,
        rotated=[True] * layers,
        frequencies=frequencies,
        amplitude=amplitude,
        multipliers=Multipliers(attention=width**-0.5),
    )


def _rope(config: Config) -> Config:
    """Older files have some of these settings at the top, and under other names."""
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    return {"rope_type": rope.get("type", "default")} | rope


def _rotation(config: Config, width: int, folder: Path) -> tuple[Tensor, float]:
    rope = _rope(config)
    if (kind := rope["rope_type"]) == "default":
        return 1 / rope["rope_theta"] ** (torch.arange(0, width, 2) / width), 1.0
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return ROPE_INIT_FUNCTIONS[kind](AutoConfig.from_pretrained(folder, trust_remote_code=False))
