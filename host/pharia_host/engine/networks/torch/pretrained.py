"""Loads a checkpoint into transformers' own modules."""

import contextlib
from functools import partial

import torch
import transformers

from ...device import Device
from ...jobs import ModelSpec
from ..network import Network
from .cross_encoder import CrossEncoder
from .decoder import Pretrained, Unsupported
from .encoder import Encoder
from .general import on_pages
from .plain import Plain
from .processor import has_processor
from .support import language_model_loader, reads_images
from .vision import attention_of, with_vision

CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
UNSTATED_CONTEXT = 8192


def load_pretrained(spec: ModelSpec, architecture: str, device: Device) -> Network:
    model = _model(spec, architecture, device)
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
    try:
        network: Network = on_pages(model, info, device)
    except Unsupported as reason:
        network = Plain(model, info, device, str(reason))
    return with_vision(network, model, native, spec.folder, device) if sees else network


def _hidden_states(model: Pretrained, tokens: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
    hidden: torch.Tensor = model(input_ids=tokens, attention_mask=present).last_hidden_state
    return hidden


def _model(spec: ModelSpec, architecture: str, device: Device) -> Pretrained:
    library: Pretrained = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    loader = language_model_loader(architecture) if spec.kind == "causal" else library.AutoModel
    if spec.scores:
        loader = library.AutoModelForSequenceClassification
    if spec.kind == "causal" and reads_images(architecture) and has_processor(spec.folder):
        loader = library.AutoModelForImageTextToText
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
    if missing := sorted(n for n in report["missing_keys"] if spec.scores or "pooler." not in n):
        raise ValueError(f"its weights lack {missing[0]}.")
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"its tensor {name} has the shape {list(found)}, not {list(wanted)}.")
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default leaves the cap out.
    return model.to(device.place).eval().requires_grad_(False)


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
