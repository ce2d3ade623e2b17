"""The trainer's short cuts change no gradient, and an interruption changes no result."""

from dataclasses import astuple, replace

import pytest
import torch

from pharia_host.config.settings import EngineSettings
from pharia_host.engine import trainer
from pharia_host.engine.jobs import Example, LoadAdapter, ModelSpec, ScoreTokens, Training
from tests.support.checkpoints import HYBRIDS, tiny_checkpoint
from tests.support.pictures import tiny_vision_checkpoint

from .reference import engine_for, tokens
from .test_adapters import DENSE_GRANITE_4

EXAMPLES = [
    Example(tokens(20) + tokens(own, own), tokens(3 + own, 9), [0, 2, 1 + own])
    for own in (2, 3, 7, 11)
]


def training(model, folder, examples=EXAMPLES):
    settings = EngineSettings(device="cpu", dtype="float32")
    return Training(ModelSpec("m", model), settings, examples, folder)


@pytest.mark.parametrize(
    ("architecture", "config", "pass_tokens"),
    [
        ("granitemoehybrid", DENSE_GRANITE_4, 2048),
        ("mistral", {"sliding_window": 8}, 70),
        ("qwen3_moe", {}, 30),
        ("qwen3_5_text", HYBRIDS["qwen3_5_text"], 2048),
    ],
)
def test_gradients_equal_those_of_transformers_own_loss(
    tmp_path, monkeypatch, architecture, config, pass_tokens
):
    monkeypatch.setattr(trainer, "PASS_TOKENS", pass_tokens)
    ours = trainer.Trainer(training(tiny_checkpoint(tmp_path, architecture, **config), tmp_path))
    ours.step(EXAMPLES, 0.01)  # Until then, half of the gradients are zero.
    loss = ours.backward(EXAMPLES)
    found = [parameter.grad for parameter in ours.parameters.values()]

    expected = 0
    ours._model.set_attn_implementation("eager")
    for each in EXAMPLES:
        labels = [token if at in each.chosen else -100 for at, token in enumerate(each.reply)]
        given = torch.tensor([each.prompt + each.reply, [-100] * len(each.prompt) + labels])
        expected += ours._model(given[:1], labels=given[1:], use_cache=False).loss / len(EXAMPLES)
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    gradients = torch.autograd.grad(expected, list(ours.parameters.values()))
    torch.testing.assert_close(found, list(gradients), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5"])
def test_what_a_model_that_sees_has_learnt_is_served(tmp_path, architecture):
    folder = tiny_vision_checkpoint(tmp_path, architecture)
    adapter = trainer.train(training(folder, tmp_path / "work", EXAMPLES[:2]), lambda _: None)
    engine, (prompt, reply, chosen) = engine_for(folder), astuple(EXAMPLES[0])
    job = ScoreTokens("m", prompt + reply, len(prompt))
    _, [before], [after] = engine.run(LoadAdapter("m", adapter), job, replace(job, adapter=adapter))
    assert all(after.tokens[at].logprob > before.tokens[at].logprob for at in chosen)


def test_training_goes_on_where_it_was_interrupted(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    seen = []

    def interrupt(progress):
        if progress.step == 4:
            raise KeyboardInterrupt

    whole = trainer.train(training(tiny, tmp_path / "whole"), seen.append)
    assert seen[-1].loss < seen[0].loss
    assert seen[0].seconds_left > seen[-1].seconds_left == 0
    job = training(tiny, tmp_path / "parts")
    with pytest.raises(KeyboardInterrupt):
        trainer.train(job, interrupt)
    seen.clear()
    assert trainer.train(job, seen.append) == whole
    assert trainer.train(job, seen.append) == whole
    assert [progress.step for progress in seen] == [5, 6, 7, 8, 9, 10]
    assert trainer.train(training(tiny, job.folder, EXAMPLES[1:]), seen.append) != whole
