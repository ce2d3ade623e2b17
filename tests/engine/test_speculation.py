import json
import random

import pytest
from tokenizers import Tokenizer

from pharia_host.engine.jobs import Sampling, ScoreTokens
from pharia_host.engine.speculation import DraftHistory, StepCosts
from tests.support.checkpoints import byte_tokenizer, hub_folder, tiny_checkpoint

from .reference import Reference, engine_for, generate, reply, tokens

PARAGRAPH = (
    "Ingrid Halvorsen wrote from Tromsø about order 48213. Her telescope arrived three days late, "
    "and somebody had opened its box. The warehouse will look for the missing eyepiece on Friday."
)


@pytest.fixture
def steps_of_equal_cost(monkeypatch):
    """As on a GPU. What is drafted then does not depend on how busy this machine is."""
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    """After `key:`, the model may write the forced space alone or joined to an `a`."""
    definition = json.loads(byte_tokenizer().to_str())
    definition["model"]["vocab"]["Ġa"] = 256
    definition["model"]["merges"] = [["Ġ", "a"]]
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    return tiny_checkpoint(tmp_path_factory.mktemp("joined"), tokenizer=tokenizer)


def varied_jobs():
    grammars = ['start: ("key: " /[ab]{2}/)+', 'start: ("<" /[ab]+/ ">, next: ")+', None]
    return [
        generate(
            tokens(5 + seed, below=6),
            40 + seed,
            grammar=grammars[seed % 3],
            logprobs=[None, 1][seed % 2],
            sampling=Sampling(2 * (seed % 4 > 0), None, 1, 0.1 * (seed % 5 > 2), seed=seed),
        )
        for seed in range(18)
    ]


@pytest.mark.usefixtures("steps_of_equal_cost")
@pytest.mark.parametrize("reckless", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"step_tokens": 5, "batch_size": 3, "cache_size": 60_000}]
)
def test_drafts_save_steps_and_change_no_token(joined, monkeypatch, settings, reckless):
    if reckless:
        monkeypatch.setattr(DraftHistory, "hit_rate", lambda *_: 1.0)
    jobs, engine = varied_jobs(), engine_for(joined, **settings)
    drafted = engine.run(*jobs)
    plain = engine_for(joined, **settings, guess_tokens=0).run(*jobs)
    assert list(map(reply, drafted)) == list(map(reply, plain))
    assert sum(map(len, drafted)) < sum(map(len, plain))
    assert any(256 in reply(steps) for steps in drafted)
    for ours, theirs in zip(drafted, plain, strict=True):
        found, expected = (
            [entry.logprob for step in steps for entry in step.logprobs or ()]
            for steps in (ours, theirs)
        )
        assert found == pytest.approx(expected, abs=1e-3)
    # What wrong drafts wrote into the cache must not be found there.
    longer = [
        ScoreTokens("m", job.prompt + reply(steps), len(job.prompt) + 35)
        for job, steps in zip(jobs, drafted, strict=True)
    ]
    Reference(joined).check_all(engine, *longer)


@pytest.mark.usefixtures("steps_of_equal_cost")
def test_copying_takes_few_passes():
    tokenizer = Tokenizer.from_file(str(hub_folder() / "tokenizer.json"))
    prompt = tokenizer.encode(f"Text: {PARAGRAPH}\nThe same text again: Ingrid").ids
    [steps] = engine_for(hub_folder()).run(generate(prompt, 36))
    assert PARAGRAPH.startswith("Ingrid" + tokenizer.decode(reply(steps)))
    assert len(steps) <= 0.4 * 36


@pytest.mark.parametrize(("cost", "drafts"), [(lambda n: 1, True), (lambda n: n, False)])
def test_nothing_is_drafted_where_each_token_costs_a_whole_step(joined, monkeypatch, cost, drafts):
    monkeypatch.setattr(StepCosts, "__call__", lambda _, size: cost(size))
    job = generate([3, 4], 40, grammar="start: /[ab]+/")
    [steps] = engine_for(joined).run(job)
    assert (len(steps) < 40) == drafts


@pytest.mark.usefixtures("steps_of_equal_cost")
def test_where_rounding_is_coarse_a_seeded_reply_takes_no_drafts(joined):
    engine = engine_for(joined, dtype="bfloat16")
    seeded, free = engine.run(
        *(generate([3], 40, grammar="start: /[ab]+/", sampling=Sampling(seed=s)) for s in (1, None))
    )
    assert len(free) < len(seeded) == 40


def test_costs_are_learned_by_size_though_the_machine_changes_its_speed():
    # A kernel that takes four tokens at once.
    true = {1: 72, 2: 100, 3: 133, 4: 137, 8: 280}
    costs, chance = StepCosts(), random.Random(0)
    for step in range(300):
        size, load = chance.choice([1, 1, *true]), 1 + 2 * (step // 50 % 2)
        costs.observe(size, true[size] * load * chance.uniform(0.95, 1.05))
    assert {size: 72 * costs(size) for size in true} == pytest.approx(true, rel=0.12)
