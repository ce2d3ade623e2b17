"""Models with recurrent layers are batched and reuse prefixes, with transformers' own results."""

import functools
import json

import pytest

from pharia_host.caller import Caller
from pharia_host.engine.jobs import ScoreTokens
from pharia_host.engine.networks.torch.paged import PagedNetwork
from tests.support.checkpoints import HYBRIDS, byte_tokenizer, tiny_checkpoint

from .reference import Reference, close, engine_for, generate, mixed_jobs, reply, tokens


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def model(name):
        folder, tokenizer = tmp_path_factory.mktemp(name), byte_tokenizer(["<end>"])
        tiny_checkpoint(folder, name, tokenizer=tokenizer, dtype="bfloat16", **HYBRIDS[name])
        return folder, Reference(folder)

    return model


@pytest.fixture
def steps(monkeypatch):
    """The sizes of each step's chunks."""
    sizes, forward = [], PagedNetwork.forward

    def record(self, chunks):
        sizes.append(sorted(chunk.size for chunk in chunks))
        return forward(self, chunks)

    monkeypatch.setattr(PagedNetwork, "forward", record)
    return sizes


@pytest.mark.parametrize("name", HYBRIDS)
def test_jobs_are_right_in_a_batch_in_chunks_and_from_saved_states(models, steps, name):
    folder, reference = models(name)
    engine = engine_for(folder, step_tokens=23)
    steps.clear()
    reference.check_all(engine, *mixed_jobs())
    assert max(map(len, steps)) > 3
    assert max(map(max, steps)) <= 23
    assert engine.stats.cached_tokens > 100
    for job in mixed_jobs():
        reference.check_all(engine, job)


@pytest.mark.parametrize("length", [5, 16, 41])
def test_instructions_of_any_length_are_computed_only_until_two_prompts_have_parted(
    models, steps, length
):
    folder, reference = models("qwen3_5_text")
    engine, instructions = engine_for(folder), tokens(length)

    def cost(seed, namespace=""):
        steps.clear()
        prompt = instructions + tokens(7, seed)
        reference.check_all(engine, generate(prompt, 1, logprobs=2, caller=Caller(namespace)))
        return sum(map(sum, steps))

    assert [cost(seed) for seed in (1, 2, 3, 4)] == [length + 7, length + 7, 7, 7]
    assert cost(1, "other") == length + 7


def test_the_options_of_a_decision_compute_their_prompt_once(models, steps):
    folder, reference = models("qwen3_5_text")
    engine, prompt = engine_for(folder), tokens(70)
    first, *others = (ScoreTokens("m", prompt + tokens(3, seed), 70) for seed in range(1, 9))
    steps.clear()
    reference.check_all(engine, first)
    reference.check_all(engine, *others)
    assert sum(map(sum, steps)) == 69 + 8 * 4


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid", "lfm2"])
@pytest.mark.parametrize("logprobs", [None, 0])
def test_forced_tokens_go_through_together(models, steps, name, logprobs):
    folder, reference = models(name)
    engine = engine_for(folder)
    lark = 'start: /[a-z]{2}/ " and then comes " /[a-z]{3}/ "!"'
    grammar = json.dumps({"grammars": [{"lark_grammar": lark}]})
    jobs = [generate(tokens(20, n), 40, [256], grammar=grammar, logprobs=logprobs) for n in (1, 2)]
    steps.clear()
    answers = engine.run(*jobs)
    assert len(steps) < 9
    letters = sorted(byte_tokenizer().encode("abcdefghijklmnopqrstuvwxyz").ids)
    for job, own in zip(jobs, answers, strict=True):
        found = reply(own)
        rows = reference.logprobs(job.prompt + found)[19:-1]
        assert found[18:21] == [letters[row[letters].argmax()] for row in rows[18:21]]
        if logprobs is not None:
            reported = [entry.logprob for step in own for entry in step.logprobs]
            close(reported, rows[range(len(found)), found])


def test_states_and_pages_together_stay_within_the_cache(models):
    folder, reference = models("qwen3_5_text")
    engine = engine_for(folder, cache_size=90_000, step_tokens=23)
    network = engine.loop.model("m").network
    held = [*network._cache, *network._last_pages, *network._mixers.states.values()]
    assert 80_000 < sum(tensor.nbytes for tensor in held) <= 90_000
    for _ in range(2):
        reference.check_all(engine, *mixed_jobs())
    assert engine.stats.cached_tokens
