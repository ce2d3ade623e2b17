"""What transformers' plain forward pass says, and short ways to ask the engine the same."""

import random

import numpy as np
import torch
import transformers

from pharia_host.config.settings import EngineSettings
from pharia_host.engine.jobs import Generate, ModelInfo, ModelSpec, Read, ScoreTokens, Step
from pharia_host.engine.loop import InlineEngine

GRANITE = {
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.263,
    "logits_scaling": 3.0,
    "rms_norm_eps": 0.05,  # Large enough to show whether it is scaled with the stream.
}


def engine_for(folder, kind="causal", device=None, gguf=None, **settings):
    engine = InlineEngine(EngineSettings(**{"device": "cpu", "threads": 1, **settings}), device)
    [[info]] = engine.run(ModelSpec("m", folder, kind, gguf))
    assert isinstance(info, ModelInfo), info
    return engine


def tokens(count, seed=0, below=250):
    return random.Random(seed).choices(range(3, below), k=count)


def generate(prompt, max_tokens=8, stops=(), **options):
    return Generate("m", prompt, max_tokens, frozenset(stops), **options)


def reply(steps):
    assert all(isinstance(step, Step) for step in steps), steps
    return [token for step in steps for token in step.tokens]


class Reference:
    def __init__(self, folder, loader=transformers.AutoModelForCausalLM):
        self.model = loader.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )

    @torch.no_grad()
    def logprobs(self, ids):
        return self.model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1).numpy()

    @torch.no_grad()
    def hidden(self, ids):
        return self.model.base_model(torch.tensor([ids]), use_cache=False)[0][0].numpy()

    def check(self, job, answers):
        """A greedy reply is right if each of its tokens is the likeliest after those before it."""
        if isinstance(job, Read):
            hidden = self.hidden(job.tokens)
            close(answers[0], hidden.mean(0) if job.positions is None else hidden[job.positions])
        elif isinstance(job, ScoreTokens):
            rows = self.logprobs(job.tokens)
            _check_rows(
                answers[0].tokens, job.tokens[job.start :], rows[job.start - 1 : -1], job.top
            )
            close(answers[0].candidates, rows[-1, job.candidates])
        else:
            found = reply(answers)
            rows = self.logprobs(job.prompt + found)[len(job.prompt) - 1 : -1]
            assert len(found) == job.max_tokens
            assert found == rows.argmax(-1).tolist()
            if job.logprobs is not None:
                reported = [entry for step in answers for entry in step.logprobs]
                _check_rows(reported, found, rows, job.logprobs)

    def check_all(self, engine, *jobs):
        for job, answers in zip(jobs, engine.run(*jobs), strict=True):
            self.check(job, answers)


def _check_rows(reported, ids, rows, top):
    for entry, token, row in zip(reported, ids, rows, strict=True):
        close(entry.logprob, row[token])
        close([logprob for _, logprob in entry.top], np.sort(row)[::-1][:top])
        close([logprob for _, logprob in entry.top], [row[token] for token, _ in entry.top])


def close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, atol=5e-4, rtol=1e-4)


def mixed_jobs():
    """All kinds of job, with shared prefixes and with lengths on both sides of a page's end."""
    shared = tokens(50)
    return [
        generate(tokens(1, 1), 20, logprobs=2),
        generate(tokens(16, 2), 18),
        generate(shared + tokens(3, 3), 12, logprobs=0),
        generate(shared + tokens(30, 4), 5),
        generate(shared[:48], 6),
        ScoreTokens("m", shared + tokens(9, 5), 20, top=3, candidates=[7, 4]),
        ScoreTokens("m", shared, 50, candidates=[9]),
        Read("m", shared + tokens(9, 6), [58, 35, 58]),
        Read("m", shared, None),
    ]
