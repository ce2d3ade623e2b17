"""Jobs with adapters get peft's own results, alone and beside jobs with other adapters or none."""

import asyncio
import math
import os
import signal
import socket
from dataclasses import replace

import peft
import pytest
import torch
import transformers

from pharia_host.config.settings import EngineSettings
from pharia_host.engine.client import Engine, RelayedEngine
from pharia_host.engine.jobs import (
    Adapter,
    AdapterMissing,
    AdapterRefused,
    LoadAdapter,
    ModelSpec,
    Read,
    ScoreTokens,
)
from pharia_host.engine.networks.torch import lora
from pharia_host.engine.speculation import StepCosts
from pharia_host.errors import Overloaded
from tests.support.catalogs import until
from tests.support.checkpoints import HYBRIDS, tiny_checkpoint

from .reference import GRANITE, Reference, engine_for, generate, mixed_jobs, tokens
from .test_graphs import with_graphs
from .test_vision import FIRST, Checkpoint

DENSE_GRANITE_4 = GRANITE | {
    "num_local_experts": 0,
    "layer_types": ["attention"] * 2,
    "shared_intermediate_size": 96,
    "position_embedding_type": "rope",
}
Q = "base_model.model.model.layers.0.self_attn.q_proj.lora_"


class Adapted(Reference):
    """A random adapter, on peft."""

    def __init__(self, folder, seed=0, rank=4, only="", **loader):
        super().__init__(folder, **loader)
        targets = [name for name in lora.adaptable(self.model) if only in name]
        config = peft.LoraConfig(r=rank, lora_alpha=6, target_modules=targets)
        config.init_lora_weights = False
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model = peft.get_peft_model(self.model, config).eval()
        for name, factor in self.model.named_parameters():
            if "lora_" in name:
                factor.data = factor.data.bfloat16().float()  # As the trainer stores them.
        self.tensors = peft.get_peft_model_state_dict(self.model)
        self.adapter = Adapter.of(
            lora.encode(self.tensors, ModelSpec("m", folder).fingerprint(), 6 / rank)
        )

    def on(self, engine):
        assert engine.run(LoadAdapter("m", self.adapter)) == [[None]]
        return self


def check_together(engine, references, jobs):
    pairs = [
        (each, replace(job, adapter=getattr(each, "adapter", None)))
        for job in jobs
        for each in references
        if not isinstance(job, Read)
    ]
    for (each, job), answers in zip(pairs, engine.run(*(job for _, job in pairs)), strict=True):
        each.check(job, answers)


@pytest.mark.parametrize(
    ("architecture", "config", "way"),
    [
        ("qwen3", {}, "fused"),
        ("granitemoehybrid", DENSE_GRANITE_4, "fused"),
        ("qwen3_moe", {"dtype": "bfloat16"}, "modules"),
        ("qwen3_5_text", HYBRIDS["qwen3_5_text"], "recurrent states"),
    ],
)
def test_the_same_prompts_under_several_adapters_equal_peft(tmp_path, architecture, config, way):
    """They share their steps, and would share their prefixes if they could."""
    engine = engine_for(tiny_checkpoint(tmp_path, architecture, **config), step_tokens=90)
    assert way in engine.loop.describe("m")
    whole, part = Adapted(tmp_path).on(engine), Adapted(tmp_path, 1, 2, "k_proj").on(engine)
    plain, jobs = Reference(tmp_path), mixed_jobs()[2:]
    assert abs(whole.logprobs(tokens(9)) - plain.logprobs(tokens(9))).max() > 0.1
    check_together(engine, [whole, plain, part], jobs)
    cached = engine.stats.cached_tokens
    for each in (plain, whole):
        check_together(engine, [each], jobs[:1])
    assert engine.stats.cached_tokens > cached


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5"])
def test_a_model_that_sees_has_its_adapter_also_for_the_tokens_of_an_image(tmp_path, architecture):
    checkpoint = Checkpoint(tmp_path, architecture)
    engine, parts = engine_for(tmp_path), ["Look at ", FIRST, "What is it?"]
    adapted = Adapted(tmp_path, loader=transformers.AutoModelForImageTextToText).on(engine)
    checkpoint.check_all(engine, parts)
    checkpoint.model = adapted.model.get_base_model()
    checkpoint.check(parts, *engine.run(replace(checkpoint.job(*parts), adapter=adapted.adapter)))


def test_no_graph_replays_a_step_that_has_an_adapter(tiny, reference):
    engine = with_graphs(tiny)
    adapted, job = Adapted(tiny).on(engine), generate(tokens(5), 9, logprobs=1)
    for references in ([reference], [adapted], [adapted, reference], [reference]):
        check_together(engine, references, [job])
    assert "with graphs" in engine.loop.describe("m")


def test_drafts_change_no_reply_under_an_adapter(tiny, reference):
    engine = engine_for(tiny)
    check_together(engine, [Adapted(tiny).on(engine), reference], [generate(tokens(6) * 8, 60)])


def test_how_a_field_ended_is_remembered_for_each_adapter_apart(tiny, monkeypatch):
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)
    engine = engine_for(tiny)
    closers = engine.loop.model("m")._speculator._history.closers
    job = generate([3], 30, grammar='start: ("<" /[ab]{2}/ ">, next: ")+')
    engine.run(job)
    plain = len(closers)
    engine.run(replace(job, adapter=Adapted(tiny).on(engine).adapter))
    assert len(closers) == 2 * plain > 0


def test_weights_are_told_apart_whatever_their_files_are_called(tmp_path):
    found = set()
    for content in (b"one", b"two"):
        (tmp_path / "shard-1.safetensors").write_bytes(content)
        found.add(ModelSpec("m", tmp_path).fingerprint())
    assert len(found) == 2


def test_idle_adapters_make_way_and_those_in_use_stay(tiny):
    first, second, third = (Adapted(tiny, seed) for seed in range(3))
    engine = engine_for(tiny, adapter_memory=100_000)

    def holds(each):
        [[answer]] = engine.run(ScoreTokens("m", [1, 2], 1, adapter=each.adapter))
        return not isinstance(answer, AdapterMissing)

    first.on(engine), second.on(engine), holds(first), third.on(engine)
    assert list(map(holds, (first, second, third))) == [True, False, True]
    for each in (first, third):
        engine.submit(generate([1], 500, adapter=each.adapter))
    [[refusal]] = engine.run(LoadAdapter("m", second.adapter))
    assert isinstance(refusal, Overloaded) and "adapter-memory" in str(refusal)
    [[refusal]] = engine.run(LoadAdapter("m", Adapted(tiny, rank=32).adapter))
    assert isinstance(refusal, AdapterRefused) and "adapter-memory" in str(refusal)


def test_what_is_no_adapter_of_the_model_is_refused_with_the_cause(tiny, tmp_path):
    engine, good, base = engine_for(tiny), Adapted(tiny), ModelSpec("m", tiny).fingerprint()
    down = good.tensors[Q + "A.weight"]

    def changed(**tensors):
        return lora.encode(
            good.tensors | {Q + f"{x}.weight": t for x, t in tensors.items()}, base, 1
        )

    causes = [
        ("other weights", Adapted(tiny_checkpoint(tmp_path, seed=1)).adapter.weights),
        ("damaged", good.adapter.weights[:-5]),
        ("damaged", b"?"),
        ("no tensors", lora.encode({}, base, 1)),
        ("not finite", changed(A=down * math.nan)),
        ("not finite", lora.encode(good.tensors, base, math.inf)),
        ("shapes", changed(A=down[:, :5].clone())),
        ("floats", changed(A=down.int())),
        ("no place", changed(C=down.clone())),
        ("lacks one", lora.encode({Q + "A.weight": down}, base, 1)),
        ("not version 1", good.adapter.weights.replace(b'version\\": 1', b'version\\": 2')),
    ]
    for cause, weights in causes:
        [[refusal]] = engine.run(LoadAdapter("m", Adapter.of(weights)))
        assert isinstance(refusal, AdapterRefused) and cause in str(refusal)


def test_a_model_that_is_not_batched_refuses_adapters(tmp_path):
    engine = engine_for(tiny_checkpoint(tmp_path, "mamba"))
    for [refusal] in engine.run(LoadAdapter("m", None), generate([1], adapter=Adapter("0"))):
        assert isinstance(refusal, AdapterRefused) and "one sequence at a time" in str(refusal)


@pytest.mark.anyio
async def test_another_process_brings_its_adapter_also_to_a_restarted_engine(tiny):
    settings, adapted = EngineSettings(device="cpu"), Adapted(tiny)
    ours, theirs = socket.socketpair()
    owner, engine = Engine(settings), RelayedEngine(settings, theirs)
    relaying = asyncio.create_task(owner.relay(ours))
    try:
        await engine.load(ModelSpec("m", tiny))
        await engine.check_adapter("m", adapted.adapter)
        job = generate(tokens(5), adapter=adapted.adapter)
        adapted.check(job, [step async for step in engine.generate(job)])
        os.kill(owner.pid, signal.SIGKILL)
        await until(lambda: owner.stats.restarts)
        job = ScoreTokens("m", tokens(9), 1, adapter=adapted.adapter)
        adapted.check(job, [await engine.score(job)])
    finally:
        await engine.close()
        await owner.close()
        await relaying
