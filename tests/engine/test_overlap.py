"""A batch whose halves take turns on the device."""

import pytest

from pharia_host.caller import Caller
from pharia_host.engine.device import Device
from pharia_host.engine.jobs import Sampling
from pharia_host.engine.model import FEWEST_RUNNING, Overlap
from pharia_host.errors import Unavailable
from tests.support.checkpoints import HYBRIDS, byte_tokenizer, tiny_checkpoint

from .reference import Reference, engine_for, generate, mixed_jobs, reply, tokens

FORM = 'start: /[a-z]{2}/ "forced" /[a-z]{5}/ "again" /[0-9]{3}/'


@pytest.fixture
def in_halves(monkeypatch):
    """Engines made from here on compute halves in three steps out of five."""

    def switch():
        steps = iter(range(10**6))
        monkeypatch.setattr(Device, "asynchronous", True)
        monkeypatch.setattr(Overlap, "in_halves", lambda self, running: next(steps) % 5 < 3)

    return switch


def seeded_jobs():
    return [
        generate(
            tokens(5 + 7 * n, n),
            30,
            grammar=FORM if n % 2 else None,
            sampling=Sampling(1.0, frequency_penalty=0.5, seed=n),
            logprobs=0 if n % 3 == 0 else None,
            caller=Caller(str(n % 2)),
        )
        for n in range(8)
    ]


@pytest.mark.parametrize("cache", [None, 160 * 512], ids=["roomy", "pages are taken away"])
def test_halves_change_no_result(tiny, reference, in_halves, cache):
    expected = [reply(steps) for steps in engine_for(tiny).run(*seeded_jobs())]
    in_halves()
    engine = engine_for(tiny, cache_size=cache, step_tokens=20)
    assert [reply(steps) for steps in engine.run(*seeded_jobs())] == expected
    reference.check_all(engine, *mixed_jobs())


@pytest.mark.parametrize("cache", [None, 120_000], ids=["roomy", "slots are taken away"])
def test_halves_change_no_result_of_a_model_with_recurrent_states(tmp_path, in_halves, cache):
    name, tokenizer = "qwen3_5_text", byte_tokenizer(["<end>"])
    tiny_checkpoint(tmp_path, name, tokenizer=tokenizer, **HYBRIDS[name])
    expected = [reply(steps) for steps in engine_for(tmp_path).run(*seeded_jobs())]
    in_halves()
    engine = engine_for(tmp_path, cache_size=cache, step_tokens=20)
    assert [reply(steps) for steps in engine.run(*seeded_jobs())] == expected
    Reference(tmp_path).check_all(engine, *mixed_jobs())
    assert engine.stats.cached_tokens


def test_a_half_is_launched_before_the_last_is_collected_and_keeps_its_forced_tokens(
    tiny, in_halves, monkeypatch
):
    in_halves()
    monkeypatch.setattr(Overlap, "in_halves", lambda self, running: True)
    engine = engine_for(tiny, guess_tokens=0)
    network, passes = engine.loop.model("m").network, []
    forward = network.forward

    def noting(chunks):
        told = sum(map(len, engine.answers.values()))
        passes.append(([chunk.size for chunk in chunks], told))
        return forward(chunks)

    monkeypatch.setattr(network, "forward", noting)
    jobs = [generate(tokens(3, n), 30, grammar=FORM) for n in range(4)]
    numbers = [engine.submit(job) for job in jobs]
    # All four begin together, however long their grammar takes.
    with monkeypatch.context() as held:
        held.setattr(type(engine.loop.model("m")), "can_step", False)
        while len(engine.loop.model("m").tasks) < 4:
            engine.loop.turn()
    engine.wait(*numbers)
    assert passes[:5] == [([3] * 4, 0), ([1, 1], 4), ([1, 1], 4), ([7, 7], 6), ([7, 7], 8)]


def test_a_job_that_is_cancelled_on_the_device_gets_nothing_more(tiny, in_halves):
    in_halves()
    engine = engine_for(tiny)
    gone, kept = (engine.submit(generate(tokens(4, n), 9)) for n in range(2))
    engine.loop.turn()
    engine.cancel(gone)
    assert len(reply(engine.wait(kept)[0])) == 9
    assert not engine.answers[gone]


def test_a_half_that_fails_leaves_the_other_its_result(tiny, reference, in_halves, monkeypatch):
    in_halves()
    monkeypatch.setattr(Overlap, "in_halves", lambda self, running: True)
    engine = engine_for(tiny, guess_tokens=0)
    network, count = engine.loop.model("m").network, iter(range(100))
    forward = network.forward
    monkeypatch.setattr(network, "forward", lambda c: 1 / 0 if next(count) == 2 else forward(c))
    jobs = [generate(tokens(4, n), 9) for n in range(2)]
    first, second = engine.run(*jobs)
    reference.check(jobs[0], first)
    assert isinstance(second[-1], Unavailable)


@pytest.mark.parametrize(("half_seconds", "kept"), [(0.4, True), (0.5, False), (0.9, False)])
def test_halves_are_kept_only_if_they_are_faster(half_seconds, kept):
    choice, now, chosen = Overlap(), 0.0, []
    for _ in range(300):
        chosen.append(choice.in_halves(256))
        now += half_seconds if chosen[-1] else 1.0
        choice.observe(256, 128 if chosen[-1] else 256, now)
    assert set(chosen[:50]) == {True, False}
    assert set(chosen[50:]) == {kept}
    assert not choice.in_halves(FEWEST_RUNNING - 1)
