"""The back ends that compute a model, and the choice among them."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ...config.settings import EngineSettings
from ...errors import Unavailable
from ..device import Device
from ..jobs import ModelSpec
from .network import Config, Network
from .torch.encoder import is_plain_bert, load_bert
from .torch.fused import is_fusable, load_fused
from .torch.preflight import supported_config


@dataclass(frozen=True)
class _Backend:
    """`suits` may read a checkpoint's config and the names of its tensors, but no weights."""

    suits: Callable[[ModelSpec, Config], bool]
    load: Callable[[ModelSpec, Config, Device], Network]


def _load_pretrained(spec: ModelSpec, config: Config, device: Device) -> Network:
    """Importing transformers takes seconds, which the other back ends are spared. Garbage
    collections would add to them, and each of those stops the other models' steps."""
    gc.disable()
    try:
        from .torch.pretrained import load_pretrained
    finally:
        gc.enable()
    return load_pretrained(spec, config, device)


BACKENDS = {
    "fused": _Backend(is_fusable, load_fused),
    "bert": _Backend(is_plain_bert, load_bert),
    "transformers": _Backend(lambda spec, config: True, _load_pretrained),
}
"""For safetensors. The first that suits a checkpoint computes it. GGUF files go to llama.cpp."""


def preflight(spec: ModelSpec) -> None:
    with _as_refusal(spec):
        supported_config(spec)


def load_network(spec: ModelSpec, device: Device, settings: EngineSettings) -> Network:
    """No code that comes with a model is run."""
    with _as_refusal(spec):
        before = spec.weights()
        if spec.gguf:
            from .ggml.network import GgmlNetwork  # It needs the extra `gguf`.

            network: Network = GgmlNetwork(spec.gguf, settings)
        else:
            network = _load_checkpoint(spec, device)
        if spec.weights() != before:
            raise ValueError("its files changed while they were read. Try again.")
        return network


def _load_checkpoint(spec: ModelSpec, device: Device) -> Network:
    config = supported_config(spec)
    if not spec.weights():
        raise ValueError("it has no .safetensors weights, and other formats can run code.")
    if spec.kind != "causal":
        device = replace(device, graphs=False)  # Only decoding gains from them.
    backend = next(each for each in BACKENDS.values() if each.suits(spec, config))
    return backend.load(spec, config, device)


@contextmanager
def _as_refusal(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Unavailable(
            f"Model '{spec.name}' cannot be loaded from {spec.gguf or spec.folder}: {cause}"
        ) from None
