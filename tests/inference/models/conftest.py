import json
import shutil

import pytest

from pharia_host.config.settings import Settings
from pharia_host.testing.embedded import EmbeddedHost
from tests.support.checkpoints import MINILM, SMOL, hub_folder, tiny_checkpoint
from tests.support.decision_checkpoints import decision_checkpoint


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """Tiny models of each kind, by their aliases."""
    root = tmp_path_factory.mktemp("models")
    tiny_checkpoint(root / "tiny", tokenizer=hub_folder(), max_position_embeddings=256)
    sampler = shutil.copytree(root / "tiny", root / "sampler")
    (sampler / "generation_config.json").write_text('{"do_sample": true}')
    decision_checkpoint(root / "decider")
    shutil.copytree(hub_folder(MINILM), root / "projected", ignore=shutil.ignore_patterns("1_*"))
    _pool_by_first_token_and_project(root / "projected")
    return {folder.name: folder for folder in root.iterdir()}


def _pool_by_first_token_and_project(folder):
    import torch
    from safetensors.torch import save_file

    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"}
            for path, kind in kinds.items()
        ],
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "sentence_bert_config.json": {"max_seq_length": 8},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    seeded = torch.Generator().manual_seed(0)
    weight, bias = (0.1 * torch.randn(shape, generator=seeded) for shape in ([16, 384], [16]))
    tensors = {"linear.weight": weight.bfloat16(), "linear.bias": bias.bfloat16()}
    save_file(tensors, folder / "2_Dense/model.safetensors")


@pytest.fixture(scope="package")
def embedded(folders, tmp_path_factory):
    models = {"default": SMOL, "absent": "./no/such/folder"}
    models |= {name: str(folder) for name, folder in folders.items()}
    models["twin"] = models["tiny"]
    models["warm"] = {"source": models["tiny"], "temperature": 3, "top-p": 0.9, "top-k": 50}
    models["reranker"] = "cross-encoder/ms-marco-MiniLM-L6-v2"
    settings = Settings(models=models, data_dir=tmp_path_factory.mktemp("data"))
    with EmbeddedHost.open(settings) as host:
        yield host


@pytest.fixture
def csi(embedded):
    with embedded.csi() as csi:
        yield csi
