"""Each way of computing a model gives the results of transformers' plain forward pass."""

import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from pharia_host.config.engine import EngineSettings
from pharia_host.engine.inline import InlineEngine
from pharia_host.engine.jobs import ModelSpec, Read, ScoreTokens
from pharia_host.engine.networks.torch import checkpoint, weights
from pharia_host.errors import InvalidRequest, Unavailable
from tests.support.checkpoints import MINILM, TINY, hub_folder, tiny_checkpoint

from .reference import Reference, engine_for, generate, mixed_jobs, reply, tokens

FUSED, PAGES, PLAIN = "fused forward", "modules on pages", "one sequence at a time on"
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
NO_HEADS = {"head_dim": ..., "num_key_value_heads": ...}


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **more}}


LLAMA3 = rope(
    "llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
LONG = rope(
    "longrope", short_factor=[1.0] * 8, long_factor=[2.0] * 8, original_max_position_embeddings=1024
)
CASES = [
    ("llama", FUSED, {"dtype": "bfloat16", "tie_word_embeddings": True, **LLAMA3}),
    ("llama", FUSED, {"attention_bias": True, "mlp_bias": True, "dtype": "float16"}),
    ("mistral", FUSED, {"sliding_window": 8}),
    ("qwen2", FUSED, {"use_sliding_window": True, **SLIDING}),
    (
        "qwen3",
        FUSED,
        {"head_dim": 32, **rope("yarn", factor=4.0, original_max_position_embeddings=1024)},
    ),
    ("llama", PAGES, {"hidden_act": "gelu"}),
    ("solar_open", PAGES, {}),
    ("hunyuan_v1_moe", PAGES, rope("dynamic", alpha=1000.0, factor=1.0)),
    ("hunyuan_v1_dense", PAGES, {}),
    ("qwen3_moe", PAGES, {"dtype": "bfloat16"}),
    ("gemma3_text", PAGES, {"final_logit_softcapping": 2.0, **SLIDING}),
    ("granite", PAGES, {"logits_scaling": 4.0, "attention_multiplier": 0.3}),
    ("gpt2", PAGES, NO_HEADS),
    ("gemma2", PAGES, {"attn_logit_softcapping": 0.5, **SLIDING}),
    ("gpt_oss", PAGES, {"num_local_experts": 4, "num_experts_per_tok": 2, **SLIDING}),
    ("phi3", PLAIN, LONG),
    ("bloom", PLAIN, NO_HEADS),
    ("mamba", PLAIN, {"state_size": 4}),
    ("lfm2", PLAIN, {"layer_types": ["conv", "full_attention"]}),
]


@pytest.mark.parametrize(("architecture", "way", "config"), CASES, ids=[case[0] for case in CASES])
def test_a_batch_of_all_jobs_equals_the_plain_forward_pass(
    tmp_path, caplog, architecture, way, config
):
    tiny_checkpoint(tmp_path, architecture, **config)
    with caplog.at_level(logging.INFO, "pharia_host.engine"):
        engine = engine_for(tmp_path, step_tokens=23)
    Reference(tmp_path).check_all(engine, *mixed_jobs())
    assert way in caplog.text


EYES = {"hidden_size": 16, "intermediate_size": 16}
PIXTRAL = {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
QWEN_VIT = {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}


@pytest.mark.parametrize(
    ("architecture", "text", "vision"),
    [
        ("mistral3", {"model_type": "mistral"}, PIXTRAL),
        ("mistral3", {"model_type": "ministral3"}, PIXTRAL),
        ("qwen3_vl", rope("default", mrope_section=[4, 2, 2], mrope_interleaved=True), QWEN_VIT),
    ],
    ids=["Mistral Small 3", "Ministral 3", "Qwen3-VL"],
)
def test_a_model_that_also_reads_images_writes_text(tmp_path, architecture, text, vision):
    loader, text = transformers.AutoModelForImageTextToText, {**TINY, "vocab_size": 512, **text}
    config = transformers.AutoConfig.for_model(
        architecture, text_config=text, vision_config=EYES | vision
    )
    torch.manual_seed(0)
    loader.from_config(config).save_pretrained(tmp_path)
    engine = engine_for(tmp_path, step_tokens=23)
    assert PAGES in engine.loop.describe("m")
    Reference(tmp_path, loader).check_all(engine, *mixed_jobs())


def test_smollm_says_what_generate_says_alone_and_in_a_batch():
    folder = hub_folder()
    tokenizer, model = Tokenizer.from_file(str(folder / "tokenizer.json")), Reference(folder).model
    texts = ["Once upon a time", "def fibonacci(n):", "Paris is in France. " * 6 + "Rome is in"]
    prompts = [tokenizer.encode(text).ids for text in texts]
    expected = [
        model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[
            0, len(ids) :
        ].tolist()
        for ids in prompts
    ]
    engine = engine_for(folder)
    jobs = [generate(prompt, 12, stops=[2]) for prompt in prompts]
    assert [reply(steps) for steps in engine.run(*jobs)] == expected
    assert [reply(engine.run(job)[0]) for job in jobs] == expected


def test_half_width_weights_work_without_the_packing_operator(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_can_pack", lambda: False)
    tiny_checkpoint(tmp_path, dtype="bfloat16")
    Reference(tmp_path).check_all(engine_for(tmp_path), *mixed_jobs())


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2.0}])
def test_a_config_in_the_older_spelling_means_the_same(tmp_path, scaling):
    file = tiny_checkpoint(tmp_path, "qwen2") / "config.json"
    config = json.loads(file.read_text())
    del config["rope_parameters"], config["layer_types"]
    older = {"rope_theta": 300, "rope_scaling": scaling, "sliding_window": 8}
    file.write_text(json.dumps(config | older))
    engine = engine_for(tmp_path)
    assert FUSED in engine.loop.describe("m")
    Reference(tmp_path).check_all(engine, generate(tokens(40), logprobs=0))


def test_a_sharded_checkpoint_loads(tmp_path, reference):
    reference.model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    reference.check_all(engine_for(tmp_path), generate(tokens(20)))


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_moe", "mamba"])
def test_a_backbone_can_be_read_and_nothing_else(tmp_path, architecture):
    engine = engine_for(tiny_checkpoint(tmp_path, architecture, head=False), "backbone")
    reads = [job for job in mixed_jobs() if isinstance(job, Read)]
    Reference(tmp_path, transformers.AutoModel).check_all(engine, *reads)
    for [error] in engine.run(generate([1]), ScoreTokens("m", [1, 2], 1)):
        assert isinstance(error, InvalidRequest)
        assert "no language head" in str(error)


@pytest.mark.parametrize(
    ("options", "plain"),
    [
        ({"head": True}, True),
        ({"head": False, "dtype": "float16"}, True),
        ({"head": False, "hidden_act": "relu"}, False),
    ],
)
def test_only_an_unusual_bert_needs_transformers(tmp_path, monkeypatch, options, plain):
    tiny_checkpoint(tmp_path, "bert", **options)
    if plain:
        monkeypatch.delattr(checkpoint, "_pretrained_loader")
    reads = [Read("m", tokens(length, length), None) for length in (9, 12, 70)]
    Reference(tmp_path, transformers.AutoModel).check_all(engine_for(tmp_path, "encoder"), *reads)


def test_an_encoder_reads_a_batch_as_it_reads_each_text(monkeypatch):
    monkeypatch.delattr(checkpoint, "_pretrained_loader")
    folder = hub_folder(MINILM)
    engine = engine_for(folder, "encoder")
    texts = [[101, *tokens(length, length, 9000), 102] for length in (40, 3, 5, 44, 9)]
    jobs = [*(Read("m", text, None) for text in texts), Read("m", texts[1], [0])]
    numbers = [engine.submit(job) for job in jobs]
    engine.loop.turn()
    assert all(map(engine.done, numbers))
    reference = Reference(folder, transformers.AutoModel)
    for job, answers in zip(jobs, engine.wait(*numbers), strict=True):
        reference.check(job, answers)


def test_robertas_reserved_positions_are_not_offered_as_context(tmp_path):
    tiny_checkpoint(tmp_path, "roberta", head=False, max_position_embeddings=34, pad_token_id=1)
    [fits], [too_long] = engine_for(tmp_path, "encoder").run(
        Read("m", tokens(32), None), Read("m", tokens(33), None)
    )
    assert fits.shape == (64,)
    assert "holds 32" in str(too_long)


def _pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def _with_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))


def _changed(name, tensor):
    def change(folder):
        file = folder / "model.safetensors"
        tensors = {key: value.clone() for key, value in load_file(file).items() if key != name}
        save_file(tensors | ({} if tensor is None else {name: tensor}), file)

    return change


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (_pickled, "no .safetensors"),
        (_with_code, "never run"),
        (_changed("model.norm.weight", None), "lack model.norm.weight"),
        (_changed("model.norm.weight", torch.ones(3)), "model.norm.weight has the shape [3]"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "header"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_harms_no_other(tmp_path, tiny, reference, damage, cause):
    damage(tiny_checkpoint(tmp_path))
    engine = engine_for(tiny)
    [[error]] = engine.run(ModelSpec("bad", tmp_path))
    assert isinstance(error, Unavailable)
    assert "'bad'" in str(error)
    assert cause in str(error)
    assert not (tmp_path / "ran").exists()
    reference.check_all(engine, generate(tokens(20)))


def test_a_missing_gpu_is_named(tiny):
    [[error]] = InlineEngine(EngineSettings(device="cuda:99", threads=1)).run(ModelSpec("m", tiny))
    assert "'cuda:99' is not there" in str(error)
