"""llama.cpp under the step loop, against transformers on the same weights."""

import functools
import os
import random
import shutil
from pathlib import Path

import psutil
import pytest

from pharia_host.caller import Caller
from pharia_host.engine.jobs import AdapterRefused, LoadAdapter, Sampling, ScoreTokens
from pharia_host.engine.speculation import DraftHistory, StepCosts
from tests.engine.reference import Reference, engine_for, generate, reply, tokens
from tests.support.checkpoints import HYBRIDS, hub_folder, tiny_checkpoint
from tests.support.gguf_files import convert, unpacked

pytestmark = pytest.mark.services

NO_HEADS = {"head_dim": ..., "num_key_value_heads": ...}
ARCHITECTURES = {
    "llama": {},
    "olmo3": {
        "num_hidden_layers": 4,
        "sliding_window": 24,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    },
    "mamba": {"state_size": 16, "intermediate_size": 128, "initializer_range": 0.05, **NO_HEADS},
    "lfm2": HYBRIDS["lfm2"],
    "granitemoehybrid": HYBRIDS["granitemoehybrid"],
}


class Model:
    def __init__(self, checkpoint, file, tolerance):
        self.file, self.reference, self.tolerance = file, Reference(checkpoint), tolerance

    def engine(self, **settings):
        return engine_for(unpacked(self.file), gguf=self.file, **settings)

    def check(self, engine, *jobs):
        for job, answers in zip(jobs, engine.run(*jobs), strict=True):
            self.check_answers(job, answers)

    def check_answers(self, job, answers):
        if isinstance(job, ScoreTokens):
            ids, start, found = job.tokens, job.start, answers[0].tokens
        else:
            ids, start = job.prompt + reply(answers), len(job.prompt)
            found = [entry for step in answers for entry in step.logprobs]
            assert len(found) == job.max_tokens
        rows = self.reference.logprobs(ids)
        expected = [rows[at - 1, ids[at]] for at in range(start, len(ids))]
        assert [entry.logprob for entry in found] == pytest.approx(expected, abs=self.tolerance)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            tiny_checkpoint(folder, name, tokenizer=hub_folder(), **ARCHITECTURES[name])
            if name == "granitemoehybrid":  # The converter knows only the published spelling.
                config = folder / "config.json"
                config.write_text(config.read_text().replace("full_attention", "attention"))
            split = ["--split-max-tensors", "8"] * (name == "llama")
            made[name] = Model(folder, convert(folder, *split), 0.02)
        return made[name]

    return model


@pytest.fixture
def reckless_drafts(monkeypatch):
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)
    monkeypatch.setattr(DraftHistory, "hit_rate", lambda *_: 0.9)


def test_smollm_at_f16_has_the_logprobs_of_its_checkpoint_alone_and_in_a_batch(smol_gguf):
    from tokenizers import Tokenizer

    model = Model(hub_folder(), smol_gguf["F16"], 0.05)
    tokenizer = Tokenizer.from_file(str(hub_folder() / "tokenizer.json"))
    texts = ["Once upon a time", "def fibonacci(n):", "Paris is in France. " * 6 + "Rome is in"]
    prompts = [tokenizer.encode(text).ids for text in texts]
    jobs = [*(generate(ids, 12, logprobs=0) for ids in prompts), ScoreTokens("m", prompts[2], 1)]
    engine = model.engine()
    model.check(engine, *jobs)
    for job in jobs:
        model.check(engine, job)


def test_a_gguf_file_refuses_adapters(smol_gguf):
    file = smol_gguf["F16"]
    [[refusal]] = engine_for(unpacked(file), gguf=file).run(LoadAdapter("m", None))
    assert isinstance(refusal, AdapterRefused) and "GGUF" in str(refusal)


@pytest.mark.usefixtures("reckless_drafts")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ARCHITECTURES),
        ("llama", {"cache_size": 80_000, "batch_size": 3}),
        ("olmo3", {"cache_size": 160_000}),
        ("lfm2", {"cache_size": 50_000}),
    ],
)
def test_jobs_that_come_and_go_at_random_are_each_computed_rightly(models, name, settings):
    model, chance = models(name), random.Random(0)
    engine = model.engine(step_tokens=23, **settings)
    texts, submitted = [tokens(90, seed) for seed in range(3)], {}
    for seed in range(40):
        prompt = chance.choice(texts)[: chance.randrange(2, 90)] + tokens(chance.randrange(9), seed)
        job = generate(
            prompt, chance.randrange(1, 30), logprobs=0, sampling=Sampling(0, None, 1, 0.01)
        )
        job = ScoreTokens("m", prompt, chance.randrange(1, len(prompt))) if seed % 4 == 0 else job
        submitted[engine.submit(job)] = job
        for _ in range(chance.choice([0, 0, 1, 3, 40])):
            if not all(map(engine.done, submitted)):
                engine.loop.turn()
        if seed % 7 == 0:
            engine.cancel(submitted.popitem()[0])
    for job, answers in zip(submitted.values(), engine.wait(*submitted), strict=True):
        model.check_answers(job, answers)
    assert engine.stats.cached_tokens > 0


@pytest.mark.parametrize("name", ["llama", "olmo3", "lfm2"])
def test_the_cache_grows_and_is_compacted_under_a_running_reply(models, name):
    model = models(name)
    engine, lasting = model.engine(step_tokens=2000), generate(tokens(20), 120, logprobs=0)
    number = engine.submit(lasting)
    model.check(engine, *(generate(tokens(400, seed), 2, logprobs=0) for seed in range(1, 6)))
    model.check_answers(lasting, *engine.wait(number))
    model.check(engine, generate(tokens(400, 1), 2, logprobs=0))


@pytest.fixture
def costs(models, monkeypatch):
    """For a model, a function that checks a prompt and counts the tokens that were computed."""
    from pharia_host.engine.networks.ggml.library import LlamaContext

    computed, decode = [], LlamaContext.decode
    monkeypatch.setattr(
        LlamaContext, "decode", lambda self, e: computed.extend(e) or decode(self, e)
    )

    def cost(name, engine, prompt, namespace=""):
        computed.clear()
        models(name).check(engine, generate(prompt, 1, logprobs=0, caller=Caller(namespace)))
        return len(computed)

    return lambda name: functools.partial(cost, name, models(name).engine())


@pytest.mark.parametrize("name", ["mamba", "lfm2", "granitemoehybrid"])
def test_a_recurrent_model_goes_on_from_where_two_prompts_parted(costs, name):
    cost, instructions = costs(name), tokens(21)
    assert [cost(instructions + tokens(7, seed)) for seed in (1, 2, 3, 4)] == [28, 28, 7, 7]
    assert cost(instructions + tokens(7, 1), "other") == 28


def test_pages_that_a_gpu_holds_are_parked_only_as_far_as_ordinary_memory_goes(costs, monkeypatch):
    from pharia_host.engine.networks.ggml import network

    def with_a_gpu(self, cache_size):
        with monkeypatch.context() as patch:
            patch.setattr(self, "_gpus", ["large"])
            patch.setattr(network, "free_memory", lambda _: 1 << 30)
            patch.setattr(network, "ordinary_cache_size", lambda: 6 * 16 * self._cell_size)
            return allocate(self, cache_size)

    allocate = network.GgmlNetwork.allocate
    monkeypatch.setattr(network.GgmlNetwork, "allocate", with_a_gpu)
    cost = costs("llama")
    assert [cost(tokens(70, seed)) for seed in (1, 2)] == [70, 70]
    assert cost(tokens(3, 3)) == 3
    # Of the first prompt's four full pages, two had to go.
    assert cost(tokens(70, 1)) == 70 - 2 * 16


@pytest.mark.parametrize(("kinds", "chosen"), [([0, 2, 1, 1], [2, 3]), ([0, 2], [1]), ([0], [])])
def test_an_integrated_gpu_is_used_only_without_a_discrete_one(monkeypatch, kinds, chosen):
    from pharia_host.engine.networks.ggml import library

    functions = {"count": lambda: len(kinds), "get": int, "type": kinds.__getitem__}
    monkeypatch.setattr(library, "bind", lambda name, *_: functions[name.rpartition("_")[2]])
    assert library.gpus() == chosen


def test_a_prefix_is_reused_within_its_namespace_only(costs):
    cost, text = costs("llama"), tokens(70)
    assert cost(text, "a") == 70
    assert cost([*text[:60], 1, 2], "a") == 2
    assert cost(text, "b") == 70
    # By now its four full pages are parked.
    assert cost(text, "a") == 6


@pytest.mark.parametrize("fits", [True, False])
def test_a_file_that_is_written_over_never_changes_an_answer(models, tmp_path, monkeypatch, fits):
    model, job = models("lfm2"), generate(tokens(20), logprobs=0)
    file = Path(shutil.copy(model.file, tmp_path))
    if not fits:
        memory = psutil.virtual_memory()._replace(available=1)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    engine = engine_for(unpacked(model.file), gguf=file)
    with file.open("r+b") as stream:
        stream.seek(-200_000, os.SEEK_END)
        stream.write(bytes(200_000))
    if fits:
        model.check(engine, job)
    else:
        assert "was written to while in use" in str(engine.run(job)[0][0])


def test_a_failed_step_fails_its_jobs_and_the_next_are_right(models, monkeypatch):
    from pharia_host.engine.networks.ggml.library import api

    model = models("llama")
    engine, job = model.engine(), generate(tokens(40), logprobs=0)
    model.check(engine, job)
    with monkeypatch.context() as patch:
        patch.setattr(api, "llama_process", lambda *_: -3)
        [[error]] = engine.run(job)
    assert "failed with code -3" in str(error)
    model.check(engine, job)


@pytest.mark.parametrize(
    ("features", "quant", "as_stored"),
    [
        ("AVX512_VNNI = 1", "Q4_K_M", True),
        ("AVX512_VNNI = 1", "Q4_0", False),
        ("AVX2 = 1", "Q4_K_M", False),
    ],
)
def test_only_k_quants_on_avx512_keep_their_layout(
    models, tmp_path, monkeypatch, features, quant, as_stored
):
    from benchmarks.gguf_export import quantise
    from pharia_host.engine.networks.ggml import network

    file = quantise(models("llama").file, tmp_path / "m.gguf", quant)
    monkeypatch.setattr(network.api, "llama_print_system_info", features.encode)
    assert network._faster_as_stored(file) == as_stored
