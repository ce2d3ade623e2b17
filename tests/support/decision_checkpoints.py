"""A tiny Decision 2.0 checkpoint with random weights, in the layout of the published ones."""

import json
import shutil

from tests.support.checkpoints import hub_folder, tiny_checkpoint

HEAD = 24
OFFSETS = {"3": [0.5, 0.0, -0.5]}
TEMPERATURES = {"choice": 1.5, "noul": 0.5, "score": 2.0}
MAX_INPUT_TOKENS = 3000


def decision_checkpoint(folder, **backbone):
    import torch
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hub_folder() / name, folder / name)
    tiny_checkpoint(folder / "backbone", "qwen3", vocab_size=49152, head=False, **backbone)
    hidden = json.loads((folder / "backbone/config.json").read_text())["hidden_size"]
    shapes = {
        "candidate_norm.weight": [hidden],
        "candidate_norm.bias": [hidden],
        "query_norm.weight": [hidden],
        "query_norm.bias": [hidden],
        "key.weight": [HEAD, hidden],
        "query.weight": [HEAD, hidden],
        "candidate_mlp.weight": [HEAD, hidden],
        "candidate_mlp.bias": [HEAD],
        "query_mlp.weight": [HEAD, hidden],
        "scalar.weight": [1, HEAD],
    }
    seeded = torch.Generator().manual_seed(0)
    head = {name: 0.3 * torch.randn(shape, generator=seeded) for name, shape in shapes.items()}
    save_file(head, folder / "decision_head.safetensors")
    files = {
        "config.json": {
            "decision_format": "vllm-sr-decision",
            "format_version": 2,
            "package_schema": "dev2-package/1",
            "backbone": {"config": "backbone/config.json"},
            "model_config": "decision_config.json",
        },
        "decision_config.json": {
            "architecture": "qwen3-text-endpoints-global-query-shared-bilinear-mlp",
            "head_variant": "shared",
            "prompt_version": "decision2-segmented-options-global-query-v1",
            "head_dim": HEAD,
            "max_options": 255,
        },
        "score_bias.json": {"format": "dev2-score-bias-v1", "offsets": OFFSETS},
        "calibration.json": {
            "calibration_version": "decision2-per-type-temperature/1",
            "temperature_by_type": TEMPERATURES,
        },
        "MODEL_MANIFEST.json": {
            "max_input_tokens": MAX_INPUT_TOKENS,
            "score_bias": {"file": "score_bias.json"},
            "calibration": {"file": "calibration.json"},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
