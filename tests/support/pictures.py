"""Pictures and tiny vision models, made on the spot."""

import io
import json
import random

from PIL import Image, ImageDraw, ImageFont

from pharia_skill import File
from tests.support.checkpoints import TINY, byte_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def saved(image, name="a.png", **options):
    file = io.BytesIO()
    image.save(file, Image.registered_extensions()["." + name.rpartition(".")[2]], **options)
    return File(name, file.getvalue())


def opened(file):
    return Image.open(io.BytesIO(file.data))


def noise(width=64, height=48, seed=0):
    return Image.frombytes(
        "RGB", (width, height), random.Random(seed).randbytes(width * height * 3)
    )


def lettering(text, size=(512, 128), letters=48):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((24, 24), text, "black", ImageFont.load_default(letters))
    return image


# Like some real templates, it takes a turn's content only as a list of parts.
TEMPLATE = (
    "{% for turn in messages %}<turn>{{ turn.role }}\n{% for part in turn.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
_EYES = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.3}
_VIT = _EYES | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_QWEN = {
    "vision_config": _EYES | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
    "processor": "Qwen3VLProcessor",
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "tokens": {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "images": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 16,
        "size": {"shortest_edge": 64 * 64, "longest_edge": 160 * 160},
    },
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
FAMILIES = {
    # Its images have positions in three dimensions, and enter at several layers.
    "qwen3_vl": _QWEN
    | {
        "text": {"rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]}},
        "vision_config": _QWEN["vision_config"] | {"deepstack_visual_indexes": [0]},
    },
    # It has recurrent layers, whose states an image changes too.
    "qwen3_5": _QWEN
    | {
        "text": {
            "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
            "layer_types": ["linear_attention", "full_attention"],
            **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
            **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        }
    },
    # Within an image, attention runs in both directions.
    "gemma3": {
        "text": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _VIT,
        "mm_tokens_per_image": 16,
        "initializer_range": 0.3,
        "processor": "Gemma3Processor",
        "settings": {"image_seq_length": 16},
        "marker": "<start_of_image>",
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "images": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 32, "width": 32},
        },
    },
    # Its later layers share the keys and values of earlier ones.
    "gemma4": {
        "text": {
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "sliding_window": 24,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 512,
            "use_bidirectional_attention": "vision",
            "pad_token_id": 0,
        },
        "vision_config": _EYES
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
        | {"head_dim": 8, "patch_size": 4, "position_embedding_size": 64},
        "processor": "Gemma4Processor",
        "settings": {
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        },
        "marker": "<|image|>",
        "tokens": {
            "image_token": "<|image|>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
            "video_token": "<|video|>",
        },
        "images": {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 4,
            "max_soft_tokens": 70,
        },
    },
    "llava": {
        "text": {"model_type": "llama"},
        "vision_config": _VIT | {"model_type": "clip_vision_model"},
        "vision_feature_layer": -1,
        "processor": "LlavaProcessor",
        "settings": {
            "patch_size": 8,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        "marker": "<image>",
        "tokens": {"image_token": "<image>"},
        "images": {"image_processor_type": "CLIPImageProcessor", "size": 32, "crop_size": 32},
    },
}


def tiny_vision_checkpoint(folder, architecture):
    """Random weights and a real processor, in the layout of a real checkpoint."""
    import torch
    import transformers

    family = dict(FAMILIES[architecture])
    named = family.pop("tokens")
    tokenizer = byte_tokenizer(["<turn>", "<end>", *named.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARKER", family.pop("marker")))
    processor = {"processor_class": family.pop("processor"), **family.pop("settings", {})}
    words = {"tokenizer_class": "TokenizersBackend", "eos_token": "<end>", "pad_token": "<end>"}
    for name, content in {
        "tokenizer_config.json": words | {"extra_special_tokens": named},
        "processor_config.json": processor,
        "preprocessor_config.json": family.pop("images"),
    }.items():
        (folder / name).write_text(json.dumps(content))

    text = {**TINY, "vocab_size": tokenizer.get_vocab_size(), **family.pop("text")}
    text["eos_token_id"] = tokenizer.token_to_id("<end>")
    config = transformers.AutoConfig.for_model(architecture, text_config=text, **family)
    for name, token in named.items():
        setattr(config, f"{name}_id", tokenizer.token_to_id(token))
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for name, parameter in model.named_parameters():
            if "project" in name:  # Gemma's starts as zeros, which would hide every image.
                parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder
