"""Each way of computing a model gives the results of transformers' plain forward pass."""

import json
import logging
import shutil

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from pharia_host.config.settings import EngineSettings
from pharia_host.engine.device import Device
from pharia_host.engine.jobs import ModelSpec, Read, ScoreTokens
from pharia_host.engine.loop import InlineEngine
from pharia_host.engine.model import LoadedModel
from pharia_host.engine.networks import registry
from pharia_host.engine.networks.torch import weights
from pharia_host.errors import InvalidRequest, Unavailable
from tests.support.checkpoints import MINILM, TINY, hub_folder, tiny_checkpoint

from .reference import GRANITE, Reference, engine_for, generate, mixed_jobs, reply, tokens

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
GRANITE_4 = GRANITE | {
    "layer_types": ["attention", "attention"],
    "num_local_experts": 0,
    "shared_intermediate_size": 80,
}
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
    ("smollm3", FUSED, {"no_rope_layers": [1, 0], "use_sliding_window": True, **SLIDING}),
    ("granite", FUSED, {"attention_bias": True, **GRANITE}),
    (
        "granitemoehybrid",
        FUSED,
        {"position_embedding_type": "rope", "dtype": "bfloat16", **GRANITE_4},
    ),
    ("granitemoehybrid", FUSED, {"position_embedding_type": "nope", **GRANITE_4}),
    ("llama", PAGES, {"hidden_act": "gelu"}),
    ("solar_open", PAGES, {}),
    ("hunyuan_v1_moe", PAGES, rope("dynamic", alpha=1000.0, factor=1.0)),
    ("hunyuan_v1_dense", PAGES, {}),
    ("qwen3_moe", PAGES, {"dtype": "bfloat16"}),
    ("gemma3_text", PAGES, {"final_logit_softcapping": 2.0, **SLIDING}),
    ("granitemoehybrid", PAGES, GRANITE_4 | {"num_local_experts": 4}),
    ("gpt2", PAGES, NO_HEADS),
    ("gemma2", PAGES, {"attn_logit_softcapping": 0.5, **SLIDING}),
    ("gpt_oss", PAGES, {"num_local_experts": 4, "num_experts_per_tok": 2, **SLIDING}),
    ("phi3", PLAIN, LONG),
    ("bloom", PLAIN, NO_HEADS),
    ("mamba", PLAIN, {"state_size": 4}),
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


@pytest.mark.skipif(not weights._can_pack(), reason="this processor cannot keep 16-bit weights")
@pytest.mark.parametrize("read_elsewhere", [False, True])
def test_a_modules_wide_weight_is_freed_unless_the_model_reads_it(read_elsewhere):
    module, given = torch.nn.Linear(32, 8).bfloat16().float(), torch.ones(1, 32)

    def run():
        return module(given) + (module.weight.sum() if read_elsewhere else 0)

    with torch.inference_mode():
        expected, device = run(), Device(torch.device("cpu"), torch.float32, 1, 1, graphs=False)
        weights.pack_linears(module, device, lambda: run().allclose(expected, atol=1e-4))
        assert run().allclose(expected, atol=1e-4)
    assert module.weight.untyped_storage().nbytes() == (32 * 8 * 4 if read_elsewhere else 4)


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


def _in_four_bits(folder):
    """Gives gpt-oss's experts random MXFP4 weights, and returns a checkpoint with their values."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([values, -values])
    packed = load_file(folder / "model.safetensors")
    wide, chance = dict(packed), torch.Generator().manual_seed(0)
    for name in [name for name in packed if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=chance)
        powers = torch.randint(-6, -3, codes.shape[:-1], generator=chance)
        packed[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        packed[f"{name}_scales"] = (powers + 127).to(torch.uint8)
        wide[name] = (values[codes] * 2.0 ** powers[..., None]).flatten(2).mT.contiguous()
    plain = shutil.copytree(folder, folder.with_name("plain"))
    save_file(wide, plain / "new")
    save_file(packed, folder / "new")
    for each in (plain, folder):
        (each / "new").rename(each / "model.safetensors")
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    quantisation = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    return plain


def test_gpt_oss_is_served_from_its_four_bit_weights_if_they_fit_once_widened(
    tmp_path, monkeypatch
):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    folder = tiny_checkpoint(tmp_path / "m", "gpt_oss", dtype="bfloat16", **experts, **SLIDING)
    reference, engine = Reference(_in_four_bits(folder)), engine_for(folder)
    assert PAGES in engine.loop.describe("m")
    reference.check_all(engine, *mixed_jobs())

    memory = psutil.virtual_memory()._replace(available=100_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    [[error]] = InlineEngine(EngineSettings(device="cpu", threads=1)).run(ModelSpec("m", folder))
    assert "once they are widened" in str(error)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_served_model_stays_itself_when_another_is_copied_over_it(tmp_path, architecture):
    served, other = (tiny_checkpoint(tmp_path / str(n), architecture, seed=n) for n in (0, 1))
    reference, engine = Reference(shutil.copytree(served, tmp_path / "kept")), engine_for(served)
    shutil.copyfile(other / "model.safetensors", served / "model.safetensors")
    reference.check_all(engine, generate(tokens(20), logprobs=1))


def test_weights_that_change_while_they_are_loaded_are_refused(tmp_path, monkeypatch):
    served, other = (tiny_checkpoint(tmp_path / str(n), seed=n) for n in (0, 1))
    take = weights.Weights.take

    def take_and_overwrite(self, *arguments):
        tensor = take(self, *arguments)
        shutil.copyfile(other / "model.safetensors", served / "model.safetensors")
        return tensor

    monkeypatch.setattr(weights.Weights, "take", take_and_overwrite)
    [[error]] = InlineEngine(EngineSettings(device="cpu", threads=1)).run(ModelSpec("m", served))
    assert "changed while they were read" in str(error)


@pytest.mark.parametrize("gguf", [False, True])
def test_a_gpus_caches_make_room_for_the_next_models_weights(tmp_path, tiny, monkeypatch, gguf):
    engine, names = engine_for(tiny, cache_size=8_000_000), ["a.safetensors", "b.safetensors"]
    if gguf:
        names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
    for name in names:
        (tmp_path / name).write_bytes(bytes(1_000_000))
    sizes = []

    def resize(model, size):
        sizes.append(size)
        model.cache_size = size

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "set_device", lambda _: None)
        patch.setattr(Device, "cuda", True)
        patch.setattr(Device, "cache_size", lambda self, wanted, released: released)
        patch.setattr(LoadedModel, "resize", resize)
        engine.run(ModelSpec("next", tmp_path, gguf=tmp_path / names[0] if gguf else None))
    assert sizes[0] == (8_000_000 - 2_000_000) // 2


def test_a_setting_that_is_null_is_left_to_transformers(tmp_path):
    file = tiny_checkpoint(tmp_path, "smollm3", no_rope_layer_interval=2) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"no_rope_layers": None}))
    Reference(tmp_path).check_all(engine_for(tmp_path), generate(tokens(20), logprobs=0))


def test_a_checkpoint_with_a_further_module_is_left_to_transformers(tmp_path):
    _changed("score.weight", torch.ones(1, 64))(tiny_checkpoint(tmp_path))
    assert PAGES in engine_for(tmp_path).loop.describe("m")


def test_a_bert_with_the_oldest_names_of_its_norms_is_read(tmp_path):
    file = tiny_checkpoint(tmp_path, "bert", head=False) / "model.safetensors"
    reference = Reference(shutil.copytree(tmp_path, tmp_path / "new"), transformers.AutoModel)
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(old, file)
    reference.check_all(engine_for(tmp_path, "encoder"), Read("m", tokens(9), None))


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
        monkeypatch.delitem(registry.BACKENDS, "transformers")
    reads = [Read("m", tokens(length, length), None) for length in (9, 12, 70)]
    Reference(tmp_path, transformers.AutoModel).check_all(engine_for(tmp_path, "encoder"), *reads)


def test_an_encoder_reads_a_batch_as_it_reads_each_text(monkeypatch):
    monkeypatch.delitem(registry.BACKENDS, "transformers")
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


def _bidirectional(folder):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"is_causal": False}))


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
        (_bidirectional, "is_causal: false"),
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
