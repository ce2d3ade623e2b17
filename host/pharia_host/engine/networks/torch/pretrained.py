"""Loads a checkpoint into transformers' own modules."""

import contextlib
import itertools
from functools import partial

import psutil
import torch
import transformers

from ...device import Device
from ...jobs import ModelSpec
from ..network import Config, Network, Pretrained
from .encoder import CrossEncoder, Encoder
from .modules import language_network
from .preflight import model_class, quantisation_of, quiet_transformers, reads_images
from .vision import attention_of, has_processor, with_vision

CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
UNSTATED_CONTEXT = 8192


def load_pretrained(spec: ModelSpec, config: Config, device: Device) -> Network:
    model, architecture = load_modules(spec, config, device), config["model_type"]
    info = device.info(_context_length(model), model.config.get_text_config().vocab_size)
    if spec.kind == "encoder":
        padding = getattr(model.config, "pad_token_id", None) or 0
        if spec.scores:
            return CrossEncoder(model, padding, info, device)
        return Encoder(partial(_hidden_states, model), padding, info, device)
    if device.graphs and _groups_on_device(device) and not getattr(model, "is_quantized", False):
        # transformers' own choice reckons with the cost of launches, which a graph does not have.
        with contextlib.suppress(ValueError):  # It has no experts that can be grouped.
            model.set_experts_implementation("grouped_mm")
    sees = spec.kind == "causal" and reads_images(architecture)
    native = attention_of(model) if sees else {}
    network = language_network(model, info, device)
    return with_vision(network, model, native, spec.folder, device) if sees else network


def _hidden_states(model: Pretrained, tokens: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
    hidden: torch.Tensor = model(input_ids=tokens, attention_mask=present).last_hidden_state
    return hidden


def load_modules(spec: ModelSpec, config: Config, device: Device) -> Pretrained:
    library, architecture = quiet_transformers(), config["model_type"]
    loader = model_class(spec, architecture)
    if spec.kind == "causal" and reads_images(architecture) and has_processor(spec.folder):
        loader = library.AutoModelForImageTextToText
    options = {}
    if quantisation_of(config).get("quant_method") == "mxfp4":
        # To compute in four bits, transformers would download kernels from the hub and run them.
        options["quantization_config"] = library.Mxfp4Config(dequantize=True)
        _check_room(spec, loader, device)
    model, report = loader.from_pretrained(
        spec.folder,
        dtype=device.dtype,
        use_safetensors=True,
        trust_remote_code=False,
        local_files_only=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    # transformers would fill these with random numbers.
    if missing := sorted(n for n in report["missing_keys"] if spec.scores or "pooler." not in n):
        raise ValueError(f"its weights lack {missing[0]}.")
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"its tensor {name} has the shape {list(found)}, not {list(wanted)}.")
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default leaves the cap out.
    if not device.cuda:
        # Weights that needed no conversion are still mapped, and would change with their file.
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            tensor.data = tensor.data.clone()
    return model.to(device.place).eval().requires_grad_(False)


def _check_room(spec: ModelSpec, loader: Pretrained, device: Device) -> None:
    """Widened weights are several times their file, and running out would end the process."""
    config = transformers.AutoConfig.from_pretrained(spec.folder, trust_remote_code=False)
    with torch.device("meta"):
        needed = loader.from_config(config).num_parameters() * device.dtype.itemsize
    if needed > (free := psutil.virtual_memory().available):
        raise ValueError(
            f"its MXFP4 weights take {needed / 1e9:.1f} GB once they are widened, and "
            f"{free / 1e9:.1f} GB of memory are free. Use a GGUF file of the model, which stays "
            "in four bits, or serve it with vLLM and give the alias a `url`."
        )


def _groups_on_device(device: Device) -> bool:
    """Elsewhere, torch's grouped product asks the host for the groups' sizes, and fits no graph."""
    hopper_or_blackwell = device.cuda and torch.cuda.get_device_capability()[0] in (9, 10)
    return hopper_or_blackwell and device.dtype == torch.bfloat16


def _context_length(model: Pretrained) -> int:
    config = model.config.get_text_config()
    stated = [length for name in CONTEXT_NAMES if (length := getattr(config, name, 0) or 0) > 0]
    model = model.base_model
    # RoBERTa and its kin count positions from after the padding token's id.
    padding = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    reserved = 0 if padding is None or not hasattr(model, "encoder") else padding + 1
    return int(stated[0] - reserved) if stated else UNSTATED_CONTEXT
