"""Loads a checkpoint. Only safetensors are read, and no code that comes with it is run."""

import contextlib
import gc
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...device import Device
from ...jobs import ModelSpec
from ..network import Network
from .bert import load_bert
from .decoder import Unsupported
from .fused import Fused
from .kernels.selection import Selection
from .layout import read_layout
from .paged import Paged
from .support import check_support


def read_supported_config(spec: ModelSpec) -> dict[str, Any]:
    file = spec.folder / "config.json"
    if not file.is_file():
        raise ValueError("there is no config.json.")
    config: dict[str, Any] = json.loads(file.read_bytes())
    check_support(spec, config)
    return config


def load_checkpoint(spec: ModelSpec, device: Device) -> Network:
    config = read_supported_config(spec)
    if not any(spec.folder.glob("*.safetensors")):
        raise ValueError("it has no .safetensors weights, and other formats can run code.")
    if spec.kind != "causal":
        device = replace(device, graphs=False)  # Only decoding gains from them.
    with contextlib.suppress(Unsupported):
        if spec.kind != "encoder":
            layout = read_layout(config, spec.folder)
            info = device.info(layout.context_length, layout.vocab_size)
            kernels = Selection(device)
            return Paged(Fused(spec, layout, device, kernels), info, device, kernels)
        if not spec.scores:
            return load_bert(config, spec.folder, device)
    return _pretrained_loader()(spec, config["model_type"], device)


def _pretrained_loader() -> Callable[[ModelSpec, str, Device], Network]:
    """Importing transformers takes seconds, which a fused model is spared. Garbage collections
    would add to them, and each of those stops the other models' steps."""
    gc.disable()
    try:
        from .pretrained import load_pretrained
    finally:
        gc.enable()
    return load_pretrained
