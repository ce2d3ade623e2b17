"""Jobs in company: a small cache, several models, cancellation and failure."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from pharia_host.caller import Caller
from pharia_host.engine import loader
from pharia_host.engine.cores import ProcessorUsage, thread_count
from pharia_host.engine.jobs import ModelSpec, Read, ScoreTokens
from pharia_host.engine.networks.torch.fused import FusedDecoder
from pharia_host.errors import InvalidRequest, Overloaded, Unavailable
from tests.support.checkpoints import tiny_checkpoint

from .reference import Reference, engine_for, generate, mixed_jobs, reply, tokens

TOKEN = 2 * 2 * 2 * 16 * 4
"""Bytes of cache: layers, keys and values, heads, their width, float32."""


@pytest.mark.parametrize("cache", [96, 160])
def test_a_cache_too_small_for_the_batch_changes_no_result(tiny, reference, cache):
    engine = engine_for(tiny, cache_size=cache * TOKEN, step_tokens=20)
    growing = [
        generate(tokens(10, i), 70, logprobs=1, caller=Caller("", str(i % 2))) for i in range(6)
    ]
    reference.check_all(engine, *growing, *mixed_jobs())


def test_a_wide_batch_of_unlike_lengths_changes_no_result(tiny, reference):
    alone = [generate(tokens(1 + 23 * i, i)) for i in range(24)]
    sharing = [generate(tokens(300, i % 2) + tokens(i, i)) for i in range(12)]
    reference.check_all(engine_for(tiny), *alone, *sharing)


def test_a_request_beyond_the_cache_names_the_setting_and_a_reply_ends_with_it(tiny):
    engine = engine_for(tiny, cache_size=64 * TOKEN)
    [error], steps = engine.run(generate(tokens(65)), generate(tokens(60), 99))
    assert isinstance(error, InvalidRequest)
    assert "engine.cache-size" in str(error)
    assert (len(reply(steps)), steps[-1].finish) == (4, "length")


def test_a_second_alias_shares_the_model_and_has_its_own_name_in_errors(tiny, reference):
    engine = engine_for(tiny, cache_size="32KiB")
    engine.run(ModelSpec("twin", tiny))
    fits, too_long = (replace(generate(tokens(n)), model="twin") for n in (50, 500))
    reference.check_all(engine, fits)
    [[error]] = engine.run(too_long)
    assert "KV cache of model 'twin' holds 64" in str(error)


def test_a_reply_ends_at_a_stop_token_at_max_tokens_or_with_the_context(tiny):
    engine = engine_for(tiny)
    free = reply(engine.run(generate(tokens(9), 8))[0])
    stopped, empty, full = engine.run(
        generate(tokens(9), 8, stops=[free[3], 9999]), generate([1], 0), generate(tokens(2046), 9)
    )
    assert (reply(stopped), stopped[-1].finish) == (free[: free.index(free[3]) + 1], "stop")
    assert (reply(empty), empty[-1].finish) == ([], "length")
    assert (len(reply(full)), full[-1].finish) == (2, "length")


@pytest.mark.parametrize(
    "question",
    [
        lambda ids: ScoreTokens("m", ids, len(ids), candidates=[5, 6]),
        lambda ids: Read("m", ids, [len(ids) - 20, len(ids) - 1]),
    ],
)
def test_ten_questions_at_once_compute_their_state_once(tiny, reference, question):
    engine = engine_for(tiny)
    reference.check_all(engine, *(question(tokens(1000) + tokens(40, i + 1)) for i in range(10)))
    assert engine.stats.prompt_tokens == 10 * 1040
    assert engine.stats.prompt_tokens - engine.stats.cached_tokens <= 1.5 * 1040


def test_a_cancelled_job_stops_and_leaves_its_prefix_cached(tiny, reference):
    engine = engine_for(tiny)
    number = engine.submit(generate(tokens(20), 999))
    for _ in range(15):
        engine.loop.turn()
    engine.cancel(number)
    engine.loop.turn()
    assert (engine.stats.running, engine.stats.generated_tokens) == (0, 15)
    reference.check_all(engine, generate(tokens(20) + reply(engine.answers[number])))
    assert engine.stats.cached_tokens == 32


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (generate([]), "empty"),
        (generate(tokens(2049)), "2,049 tokens, but the context of model 'm' holds 2,048"),
        (generate([1, 301]), "no token 301"),
        (generate([-1]), "no token -1"),
        (generate([1], logprobs=-1), "negative"),
        (ScoreTokens("m", [1, 2], 0), "cannot start"),
        (ScoreTokens("m", [1, 2], 1, candidates=[999]), "no token 999"),
        (Read("m", [1, 2], [2]), "from 0 to 1"),
        (Read("m", [1, 2], []), "from 0 to 1"),
    ],
)
def test_a_bad_job_fails_alone(tiny, reference, job, cause):
    good = generate(tokens(5))
    [error], steps = engine_for(tiny).run(job, good)
    assert isinstance(error, InvalidRequest)
    assert cause in str(error)
    reference.check(good, steps)


def test_replies_go_on_during_a_load_and_keep_their_cache_until_they_end(
    tmp_path, tiny, reference, monkeypatch
):
    engine, go_on = engine_for(tiny, cache_size=256 * TOKEN), threading.Event()
    load = loader.load_network
    monkeypatch.setattr(loader, "load_network", lambda *given: go_on.wait(60) and load(*given))
    short, long = generate(tokens(30), 5), generate(tokens(150, 1), 100)
    numbers = engine.submit(short), engine.submit(long)
    loading = engine.submit(ModelSpec("other", tiny_checkpoint(tmp_path, seed=1)))
    reference.check(short, engine.wait(numbers[0])[0])
    assert not engine.done(loading)

    # No step until the load has ended, so that the long reply is still under way then.
    (thread,) = (each for each in threading.enumerate() if each.name == "loader")
    go_on.set()
    thread.join()
    engine.wait(loading)
    assert not engine.done(numbers[1])
    reference.check(long, engine.wait(numbers[1])[0])
    Reference(tmp_path).check_all(engine, replace(short, model="other"))
    assert "holds 128" in str(engine.run(long)[0][0])


def test_on_a_gpu_a_load_waits_until_the_jobs_fit_into_a_smaller_cache(tiny, reference):
    engine = engine_for(tiny, cache_size=512 * TOKEN, guess_tokens=0)
    gpu = SimpleNamespace(cache_size=lambda wanted, released: wanted)
    short, long = generate(tokens(30), 40), generate(tokens(300, 1), 10)
    numbers = engine.submit(short), engine.submit(long)
    engine.loop.turn()
    assert not engine.loop._loader._make_room(ModelSpec("other", tiny), gpu)
    reference.check(long, engine.wait(numbers[1])[0])
    assert engine.loop._loader._make_room(ModelSpec("other", tiny), gpu)
    assert "256 tokens" in engine.loop.describe("m")
    reference.check(short, engine.wait(numbers[0])[0])


def _failing(monkeypatch, error, above):
    forward = FusedDecoder.__call__

    def fail(self, ids, *rest):
        if len(ids) > above:
            raise error
        return forward(self, ids, *rest)

    monkeypatch.setattr(FusedDecoder, "__call__", fail)


def test_out_of_memory_fails_only_the_largest_request(tiny, reference, monkeypatch):
    _failing(monkeypatch, torch.OutOfMemoryError("no room"), above=100)
    small = generate(tokens(40))
    [error], steps = engine_for(tiny).run(generate(tokens(200)), small)
    assert isinstance(error, Overloaded)
    assert "out of memory" in str(error)
    reference.check(small, steps)


def test_a_failed_step_leaves_no_unwritten_page_to_be_reused(tiny, reference, monkeypatch):
    engine = engine_for(tiny)
    _failing(monkeypatch, RuntimeError("a fault"), above=100)
    [[error]] = engine.run(generate(tokens(200)))
    assert isinstance(error, Unavailable)
    reference.check_all(engine, generate(tokens(40)))


@pytest.mark.parametrize(
    ("cores", "most", "taken", "expected"),
    [(2, 2, 0.2, 2), (2, 2, 0.9, 1), (2, 2, 2.0, 1), (16, 8, 6.0, 8), (16, 8, 12.0, 4)],
)
def test_threads_are_kept_to_the_free_cores(cores, most, taken, expected):
    assert (
        thread_count(ProcessorUsage(10, 5), ProcessorUsage(12, 5 + 2 * taken), cores, most)
        == expected
    )


@pytest.mark.parametrize("grammar", [None, 'start: /[a-z]{3}/ "forced" /[a-z]{14}/'])
def test_gathered_steps_hold_the_same_tokens_and_logprobs(tiny, grammar):
    job = generate(tokens(5), 23, grammar=grammar, logprobs=1)
    [single], [gathered] = (engine_for(tiny).run(replace(job, gather=n)) for n in (1, 10))
    assert reply(gathered) == reply(single)
    assert len(gathered) <= 3
    assert all(len(step.tokens) >= 10 for step in gathered[:-1])
    found, expected = (
        [e.logprob for s in steps for e in s.logprobs] for steps in (gathered, single)
    )
    assert found == pytest.approx(expected, abs=1e-4)
