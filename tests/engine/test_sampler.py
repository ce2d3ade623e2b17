import math

import numpy as np
import pytest
import torch

from pharia_host.engine.jobs import Sampling
from pharia_host.engine.sampler import Draw, sample

from .reference import engine_for, generate, reply, tokens

CHANCES = [0.1, 0.4, 0.0, 0.2, 0.3]


def shares(sampling, counts=None, allowed=None, draws=3000):
    logits = torch.tensor(CHANCES).log().repeat(draws, 1)
    mask = None if allowed is None else np.packbits(allowed, bitorder="little")
    seed = np.random.SeedSequence(0)
    picked = sample(logits, [Draw(sampling, seed, i, counts or {}, mask) for i in range(draws)])
    return np.bincount(picked, minlength=len(CHANCES)) / draws


@pytest.mark.parametrize(
    ("sampling", "more", "weights"),
    [
        (Sampling(), {}, [0, 1, 0, 0, 0]),
        (Sampling(1e-40), {}, [0, 1, 0, 0, 0]),
        (Sampling(1), {}, [1, 4, 0, 2, 3]),
        (Sampling(0.5), {}, [1, 16, 0, 4, 9]),
        (Sampling(1e300), {}, [1, 1, 0, 1, 1]),
        (Sampling(1, top_k=0), {}, [1, 4, 0, 2, 3]),
        (Sampling(1, top_k=10**30), {}, [1, 4, 0, 2, 3]),
        (Sampling(1, top_k=2), {}, [0, 4, 0, 0, 3]),
        (Sampling(1, top_p=0.75), {}, [0, 4, 0, 2, 3]),
        (Sampling(1, top_p=0), {}, [0, 1, 0, 0, 0]),
        (Sampling(1, top_k=3, top_p=0.75), {}, [0, 4, 0, 0, 3]),
        (Sampling(1, frequency_penalty=math.log(2)), {"counts": {1: 2, 3: 1}}, [1, 1, 0, 1, 3]),
        (Sampling(1, presence_penalty=math.log(2)), {"counts": {1: 2, 3: 1}}, [1, 2, 0, 1, 3]),
        (Sampling(), {"allowed": [1, 0, 0, 1, 0]}, [0, 0, 0, 1, 0]),
        (Sampling(1, top_k=2), {"allowed": [1, 0, 1, 1, 0]}, [1, 0, 0, 2, 0]),
    ],
)
def test_tokens_come_as_often_as_the_parameters_say(sampling, more, weights):
    found, expected = shares(sampling, **more), np.array(weights) / sum(weights)
    assert found == pytest.approx(expected, abs=0.03)
    assert not found[expected == 0].any()


def test_a_seed_gives_the_same_text_whatever_shares_the_batch(tiny):
    jobs = [
        generate(tokens(9 + seed % 7), 40, sampling=Sampling(1.2, top_k, top_p, 0.3, seed=seed))
        for seed, top_k, top_p in [
            (1, None, 1),
            (8, None, 1),
            (-(2**63), 20, 1),
            (2**64 - 1, None, 0.9),
        ]
    ]
    alone = [reply(engine_for(tiny).run(job)[0]) for job in jobs]
    others = [generate(tokens(50, i), 9 * i + 1, sampling=Sampling(i / 2, 3)) for i in range(5)]
    crowded = engine_for(tiny, cache_size=64_000, step_tokens=16).run(*others, *jobs)
    assert [reply(steps) for steps in crowded[len(others) :]] == alone
    assert alone[0] != alone[1]


def test_without_a_seed_replies_differ(tiny):
    job = generate(tokens(5), 30, sampling=Sampling(2))
    first, second = engine_for(tiny).run(job, job)
    assert reply(first) != reply(second)


def test_a_penalty_counts_the_reply_and_leaves_logprobs_alone(tiny, reference):
    prompt = tokens(30)
    [steps] = engine_for(tiny).run(
        generate(prompt, 60, sampling=Sampling(frequency_penalty=2), logprobs=0)
    )
    found = reply(steps)
    for index, row in enumerate(reference.logprobs(prompt + found)[len(prompt) - 1 : -1]):
        assert found[index] == (row - 2 * np.bincount(found[:index], minlength=301)).argmax()
        assert steps[index].logprobs[0].logprob == pytest.approx(row[found[index]], abs=1e-3)
