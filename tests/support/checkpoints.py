"""Tiny checkpoints with random weights, in the layout of real ones."""

import shutil
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    # Large enough that attention is far from uniform, so that a wrong key or position shows.
    "initializer_range": 0.15,
    "pad_token_id": None,
    "bos_token_id": None,
}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
PARTICULARS = {
    "solar_open": {**EXPERTS, "n_routed_experts": 4},
    "qwen3_moe": {**EXPERTS, "num_experts": 4},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "mixtral": {"num_local_experts": 4},
}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 32}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | EXPERTS | {"num_experts": 4},
    "granitemoehybrid": _MAMBA
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 96,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
}


def hub_folder(repository=SMOL):
    """A real model's folder, downloaded if it is not in the hub's cache."""
    from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

    if isinstance(weights := try_to_load_from_cache(repository, "model.safetensors"), str):
        folder = Path(weights).parent
        if (folder / "tokenizer.json").exists() and (folder / "config.json").exists():
            return folder
    hf_hub_download(repository, "model.safetensors")
    return Path(snapshot_download(repository, allow_patterns=["*.json"], ignore_patterns=["*/*"]))


def tiny_checkpoint(
    folder,
    architecture="llama",
    *,
    tokenizer=None,
    vocab_size=None,
    head=True,
    dtype="float32",
    seed=0,
    **config,
):
    """Writes a two-layer model of a transformers `model_type` into `folder`, and returns that.

    `tokenizer` is a `tokenizers.Tokenizer`, or a folder whose tokenizer files are copied. Without
    one, a tokenizer.json already in `folder` counts. `vocab_size` is the number of logit rows: by
    default the tokenizer's size, or 512. `head=False` gives a bare backbone such as `Qwen3Model`.
    Further arguments go into the config, such as `eos_token_id` or `sliding_window`.
    """
    import torch
    import transformers
    from tokenizers import Tokenizer

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "tokenizer.json"
    if isinstance(tokenizer, Tokenizer):
        tokenizer.save(str(file))
    elif tokenizer is not None:
        for pattern in ("tokenizer*.json", "special_tokens_map.json", "chat_template.*"):
            for source in Path(tokenizer).glob(pattern):
                shutil.copyfile(source, folder / source.name)
    if vocab_size is None:
        vocab_size = Tokenizer.from_file(str(file)).get_vocab_size() if file.exists() else 512

    values = {**TINY, "eos_token_id": None, **PARTICULARS.get(architecture, {}), **config}
    values = {name: value for name, value in values.items() if value is not ...}
    settings = transformers.AutoConfig.for_model(architecture, vocab_size=vocab_size, **values)
    loader = transformers.AutoModelForCausalLM if head else transformers.AutoModel
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = loader.from_config(settings)
        for name, parameter in model.named_parameters():
            # These start as all ones or zeros, which would hide a mix-up among them.
            if "norm" in name or name.endswith("bias"):
                parameter += 0.1 * torch.randn_like(parameter)
            # A recurrent state would forget within a token or two, which would hide a wrong one.
            if name.endswith("A_log"):
                parameter.uniform_(-5, -2)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def byte_tokenizer(special=(), added=()):
    """One token for each byte, then the `special` tokens, then the `added` ones."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    return tokenizer
