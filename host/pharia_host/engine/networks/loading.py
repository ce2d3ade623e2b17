"""Loads a checkpoint. Only safetensors are read, and no code that comes with it is run."""

import contextlib
import json
from dataclasses import replace

import transformers

from ...errors import Unavailable
from ..device import Device
from ..jobs import ModelInfo, ModelSpec
from .encoder import Encoder
from .fused import Fused
from .network import Network, Pretrained, Unsupported
from .paged import Paged
from .plain import Plain

CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
UNSTATED_CONTEXT = 8192


def load_network(spec: ModelSpec, device: Device) -> Network:
    try:
        return _load(spec, device)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Unavailable(
            f"Model '{spec.name}' cannot be loaded from {spec.folder}: {cause}"
        ) from None


def _load(spec: ModelSpec, device: Device) -> Network:
    config = _config(spec)
    if spec.kind != "causal":
        device = replace(device, graphs=False)  # Only decoding gains from them.
    if spec.kind != "encoder":
        with contextlib.suppress(Unsupported):
            return Paged(Fused(spec, config, device), _info(config, device), device)
    model = _model(spec, device)
    # RoBERTa and its kin count positions from after the padding token's id.
    padding = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    info = _info(model.config, device, reserved=0 if padding is None else padding + 1)
    if spec.kind == "encoder":
        return Encoder(model, info, device)
    # Importing transformers' modelling code takes seconds, which a fused model is spared.
    from .general import on_pages

    try:
        return on_pages(model, info, device)
    except Unsupported as reason:
        return Plain(model, info, device, str(reason))


def _config(spec: ModelSpec) -> Pretrained:
    file = spec.folder / "config.json"
    if not file.is_file():
        raise ValueError("there is no config.json.")
    if not any(spec.folder.glob("*.safetensors")):
        raise ValueError("it has no .safetensors weights, and other formats can run code.")
    architecture = json.loads(file.read_text()).get("model_type")
    if architecture not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} does not know its architecture "
            f"'{architecture}', and code that comes with a checkpoint is never run."
        )
    return transformers.AutoConfig.from_pretrained(spec.folder, trust_remote_code=False)


def _model(spec: ModelSpec, device: Device) -> Pretrained:
    library: Pretrained = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    loader = library.AutoModelForCausalLM if spec.kind == "causal" else library.AutoModel
    model, report = loader.from_pretrained(
        spec.folder,
        dtype=device.dtype,
        use_safetensors=True,
        trust_remote_code=False,
        local_files_only=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    # transformers would fill these with random numbers.
    if missing := sorted(name for name in report["missing_keys"] if "pooler." not in name):
        raise ValueError(f"its weights lack {missing[0]}.")
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"its tensor {name} has the shape {list(found)}, not {list(wanted)}.")
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default leaves the cap out.
    return model.to(device.torch).eval().requires_grad_(False)


def _info(config: Pretrained, device: Device, reserved: int = 0) -> ModelInfo:
    config = config.get_text_config()
    stated = [length for name in CONTEXT_NAMES if (length := getattr(config, name, 0) or 0) > 0]
    return ModelInfo(
        context_length=stated[0] - reserved if stated else UNSTATED_CONTEXT,
        vocab_size=config.vocab_size,
        device=str(device.torch),
        dtype=str(device.dtype).removeprefix("torch."),
    )
