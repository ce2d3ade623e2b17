"""A mask that takes long delays its own request and no other."""

import threading

import pytest

from pharia_host.engine import masks
from pharia_host.engine.grammars import Matcher
from pharia_host.engine.jobs import Sampling
from pharia_host.errors import InvalidRequest
from tests.support.checkpoints import byte_tokenizer, tiny_checkpoint

from .reference import engine_for, generate, reply, tokens

SLOW_STOP = 258
FORM = 'start: /[a-z]{2}/ "forced" /[a-z]{9}/'


def slow(seed=0, **options):
    sampling = Sampling(1.0, frequency_penalty=0.5, seed=seed)
    return generate(tokens(20, seed), 30, [SLOW_STOP], grammar=FORM, sampling=sampling, **options)


def ordinary(count):
    return [generate(tokens(9, n), 20, grammar="start: /[0-9]+/") for n in range(count)]


@pytest.fixture
def gate(monkeypatch):
    """While it is closed, the masks of `slow` jobs do not come."""
    gate, allowed = threading.Event(), Matcher.allowed

    def waiting(self):
        if SLOW_STOP in self._stops:
            gate.wait()
        return allowed(self)

    monkeypatch.setattr(Matcher, "allowed", waiting)
    gate.set()
    yield gate
    gate.set()


def begin(engine, gate, jobs):
    """Submits the jobs, and steps until each waits for its first mask."""
    gate.clear()
    numbers = [engine.submit(job) for job in jobs]
    while engine.stats.running < len(jobs):
        engine.loop.turn()
    return numbers


@pytest.mark.parametrize("architecture", ["llama", "mamba"], ids=["on pages", "with a state"])
def test_others_finish_while_masks_are_stuck_and_the_late_lose_nothing(
    tmp_path, gate, architecture
):
    engine = engine_for(
        tiny_checkpoint(tmp_path, architecture, tokenizer=byte_tokenizer(["<a>", "<b>", "<c>"]))
    )
    # More than there are threads for masks. Logprobs put forced tokens into the paused step.
    jobs = [slow(seed, logprobs=0 if seed % 2 else None) for seed in range(6)]
    expected = [reply(steps) for steps in engine.run(*jobs, *ordinary(3))]
    numbers = begin(engine, gate, jobs)
    others = engine.run(*ordinary(3))
    assert not any(engine.answers[number] for number in numbers)
    gate.set()
    assert [reply(steps) for steps in engine.wait(*numbers) + others] == expected


def test_a_paused_job_survives_the_loss_of_its_pages(tiny, gate):
    engine = engine_for(tiny)
    [expected] = engine.run(slow())
    numbers = begin(engine, gate, [slow()])
    model = engine.loop.model("m")
    model.resize(model.cache_size)
    engine.run(*ordinary(1))
    gate.set()
    assert reply(engine.wait(*numbers)[0]) == reply(expected)


def test_the_loop_sleeps_while_all_are_paused_and_a_cancel_frees_the_place(tiny, gate):
    engine = engine_for(tiny, batch_size=1)
    [number] = begin(engine, gate, [slow()])
    waiting = engine.submit(generate(tokens(5), 3))
    while engine.loop.model("m").can_step or not engine.stats.waiting:
        engine.loop.turn()
    assert not engine.answers[waiting]
    engine.cancel(number)
    assert len(reply(engine.wait(waiting)[0])) == 3


def test_an_ambiguous_grammar_fails_at_its_budget_and_harms_no_other(tiny, reference, monkeypatch):
    monkeypatch.setattr(masks, "ORDINARY", 0.001)  # This vocabulary has only single bytes.
    ambiguous = "start: text\ntext: text text | /[a-zA-Z ,.]/"
    free = generate(tokens(5))
    [*steps, error], other = engine_for(tiny, mask_time="50ms").run(
        generate([1], 2000, grammar=ambiguous), free
    )
    assert steps
    assert isinstance(error, InvalidRequest)
    assert "over 0.05 s (engine.mask-time)" in str(error)
    reference.check(free, other)
