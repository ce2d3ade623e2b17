"""The policy, with no model: a dictionary stands in for the cache."""

import random
import subprocess
import sys
from collections import Counter

import pytest

from pharia_host.caller import Caller
from pharia_host.engine.pages import PAGE
from pharia_host.engine.scheduler import Budget, Scheduler, Sequence
from pharia_host.engine.states import StateBudget


class Writer(Sequence):
    def __init__(self, prompt, more=1, caller="", namespace=""):
        super().__init__(prompt, Caller(namespace, caller), len(prompt) - 1, logits=True)
        self.more = more


class Bench:
    """Each slot remembers the whole text up to its token, so a wrong page cannot pass."""

    def __init__(self, sequences=8, step_tokens=64, pages=1000, states=None):
        self.scheduler = Scheduler(Budget(sequences, step_tokens, pages, states=states))
        self.slots = {}
        self.states, self.saved = {}, {}
        self.live = []
        self.computed = 0

    def add(self, *sequences):
        for sequence in sequences:
            self.scheduler.add(sequence)
            self.live.append(sequence)

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)

    def _entries(self, sequence, start, end):
        for position in range(start, end):
            page = sequence.pages[position // PAGE]
            assert 0 <= page < self.scheduler.budget.pages
            text = (sequence.caller.namespace, *sequence.tokens[: position + 1])
            yield (page, position % PAGE), text

    def _step_states(self, chunks):
        """A state is the text so far. One that is saved brings its last page along."""
        for chunk in chunks:
            sequence = chunk.sequence
            if chunk.restore:
                self.states[sequence.slot] = self.saved[chunk.restore.slot]
                first = chunk.start - chunk.start % PAGE
                self.slots.update(self._entries(sequence, first, chunk.start))
            elif not chunk.start:
                self.states[sequence.slot] = [sequence.caller.namespace]
            assert self.states[sequence.slot] == [
                sequence.caller.namespace,
                *sequence.tokens[: chunk.start],
            ]
            self.states[sequence.slot] = self.states[sequence.slot] + chunk.tokens
        for chunk in chunks:
            assert chunk.sequence.slot < self.scheduler.budget.sequences
            if chunk.save:
                assert chunk.save.slot < self.scheduler.budget.states.saved
                self.saved[chunk.save.slot] = self.states[chunk.sequence.slot]

    def step(self):
        chunks = self.scheduler.plan()
        assert chunks
        copies = {
            (chunk.sequence.pages[chunk.start // PAGE], at): self.slots[chunk.twin, at]
            for chunk in chunks
            if chunk.twin is not None
            for at in range(chunk.start % PAGE)
        }
        self.slots.update(copies)
        if self.scheduler.budget.states:
            self._step_states(chunks)
        for chunk in chunks:
            self.slots.update(self._entries(chunk.sequence, chunk.start, chunk.end))
            self.computed += chunk.size
        for chunk in chunks:
            assert all(
                self.slots[slot] == text
                for slot, text in self._entries(chunk.sequence, 0, chunk.end)
            )
        for sequence in (chunk.sequence for chunk in chunks if chunk.rows):
            sequence.wanted = len(sequence.tokens)
            sequence.tokens.append(sum(sequence.tokens) % 3)
            sequence.more -= 1
            if not sequence.more:
                self.remove(sequence)
        return chunks

    def finish(self):
        for _ in range(20_000):
            if not self.live:
                return
            self.step()
        pytest.fail("The scheduler makes no progress.")


def text(length, seed):
    return random.Random(seed).choices(range(1000), k=length)


def test_the_scheduler_needs_no_torch():
    code = (
        "import sys, pharia_host.engine.scheduler, pharia_host.engine.client; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers"} & set(modules)


def test_a_long_prompt_goes_in_chunks_while_a_stream_goes_on():
    bench = Bench(step_tokens=50)
    bench.add(stream := Writer(text(5, 0), 99))
    bench.step()
    bench.add(long := Writer(text(120, 1)))
    steps = [{chunk.sequence: chunk.size for chunk in bench.step()} for _ in range(3)]
    assert steps == [{stream: 1, long: 50}, {stream: 1, long: 50}, {stream: 1, long: 20}]


@pytest.mark.parametrize(("namespace", "computed"), [("a", 4), ("b", 100)])
def test_a_prefix_is_reused_only_within_its_namespace(namespace, computed):
    bench = Bench(step_tokens=999)
    bench.add(Writer(text(100, 0), namespace="a"))
    bench.finish()
    bench.add(Writer(text(100, 0), namespace=namespace, caller="another"))
    assert [chunk.size for chunk in bench.step()] == [computed]
    assert bench.scheduler.cached_tokens == 100 - computed


@pytest.mark.parametrize("callers", [1, 10])
@pytest.mark.parametrize("step_tokens", [100, 256, 5000])
@pytest.mark.parametrize("states", [None, StateBudget(4)])
def test_sequences_that_arrive_together_compute_their_prefix_once(callers, step_tokens, states):
    bench = Bench(sequences=16, step_tokens=step_tokens, states=states)
    bench.add(
        *(Writer(text(1000, 0) + text(30, i + 1), caller=str(i % callers)) for i in range(10))
    )
    bench.finish()
    assert bench.computed <= 1000 + 10 * (30 + 2 * PAGE)


def costs(bench, *prompts):
    found = []
    for prompt in prompts:
        before = bench.computed
        bench.add(Writer(prompt))
        bench.finish()
        found.append(bench.computed - before)
    return found


def test_a_saved_state_at_a_fork_outlasts_a_flood_of_other_prompts():
    bench, instructions = Bench(states=StateBudget(4)), text(9, 0)
    costs(bench, instructions + text(5, 1), instructions + text(5, 2))
    costs(bench, *(text(40, seed) for seed in range(3, 30)))
    assert costs(bench, instructions + text(5, 3)) == [5]


def test_a_further_turn_goes_on_from_the_state_at_the_end_of_the_last_prompt():
    turns = (text(length, 0) for length in (50, 90, 130, 170, 210, 250))
    assert costs(Bench(states=StateBudget(2)), *turns) == [50, 40, 40, 40, 40, 40]


def test_a_second_question_on_a_long_text_redoes_less_than_a_step_of_it():
    bench = Bench(states=StateBudget(8))
    found = costs(bench, *(text(1000, 0) + text(30, seed) for seed in (1, 2, 3)))
    assert found == [1030, 1030 - 15 * 64, 30]


def test_a_state_that_holds_a_token_which_was_taken_back_is_computed_again():
    bench = Bench(states=StateBudget(0))
    bench.add(writer := Writer(text(5, 0), 9))
    bench.step()
    writer.computed -= 1
    assert [chunk.start for chunk in bench.step()] == [0]


def test_a_reply_does_not_wait_for_a_prompt_that_holds_the_same_text():
    bench, shared = Bench(step_tokens=16, states=StateBudget(4)), text(70, 0)
    bench.add(reply := Writer(shared[:10], 9))
    bench.step()
    reply.paused = True
    bench.add(*(prompts := [Writer(shared[:60] + text(9, seed)) for seed in (1, 2)]))
    while max(prompt.computed for prompt in prompts) < 20:
        bench.step()
    # Its grammar forces the text, up to beyond where the two prompts part.
    reply.tokens, reply.wanted, reply.paused = shared, 69, False
    assert reply in [chunk.sequence for chunk in bench.step()]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    bench = Bench(pages=10, step_tokens=999)
    for seed, length in [(0, 65), (1, 65), (0, 65), (2, 48)]:
        bench.add(Writer(text(length, seed)))
        bench.finish()
    bench.add(Writer(text(65, 0)), Writer(text(65, 1)))
    assert [chunk.start for chunk in bench.step()] == [64, 48]


@pytest.mark.parametrize("limit", [{"sequences": 8}, {"sequences": 99, "pages": 16}])
def test_a_batch_of_a_thousand_does_not_hold_up_another_caller(limit):
    bench = Bench(**limit)
    bench.add(*(Writer(text(20, i), 200, "bulk") for i in range(1000)))
    for _ in range(5):
        bench.step()
    bench.add(single := Writer(text(20, -1), 3, "single"))
    for _ in range(4):
        bench.step()
    assert single not in bench.live


def test_two_busy_callers_share_the_batch_equally():
    bench = Bench()
    for caller in ("first", "second"):
        bench.add(*(Writer(text(3, i), 50, caller) for i in range(100)))
        bench.step()
    assert Counter(chunk.sequence.caller.id for chunk in bench.step()) == {"first": 4, "second": 4}


def test_a_short_prompt_need_not_wait_for_the_end_of_anothers_long_one():
    bench = Bench()
    bench.add(Writer(text(3000, 0), caller="long"), short := Writer(text(9, 1), caller="short"))
    bench.step()
    bench.step()
    assert short not in bench.live


def test_scoring_takes_only_so_many_rows_of_logits_a_step():
    scheduler = Scheduler(Budget(8, 64, 100))
    scheduler.add(Sequence(text(100, 0), Caller(), 10, logits=True))
    assert [(chunk.end, chunk.rows) for chunk in scheduler.plan()] == [(18, 8)]


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("recurrent", [False, True])
def test_under_any_load_all_finish_on_the_right_pages_and_none_is_lost(seed, recurrent):
    chance = random.Random(seed)
    pages = chance.choice([7, 9, 20])
    states = StateBudget(chance.choice([0, 1, 9]), chance.choice([0, 0.1])) if recurrent else None
    bench = Bench(chance.choice([1, 3, 8]), chance.choice([5, 16, 70]), pages, states)
    for _ in range(40):
        prompt = text(chance.randrange(1, 60), chance.randrange(3)) + text(
            chance.randrange(9), chance.randrange(3)
        )
        bench.add(
            Writer(prompt, chance.randrange(1, 40), chance.choice("abc"), chance.choice("xy"))
        )
        if chance.random() < 0.2:
            bench.remove(chance.choice(bench.live))
        if chance.random() < 0.03:
            bench.scheduler.reset(bench.scheduler.budget)
        for _ in range(chance.randrange(4)):
            if bench.live:
                bench.step()
    bench.finish()
    bench.add(Writer(text(pages * PAGE, -1)))
    bench.finish()


def test_one_tokens_many_calls_give_way_to_another_tokens_call():
    bench = Bench(sequences=4, step_tokens=20)
    bench.add(*(Writer(text(200, n), 99, caller=str(n)) for n in range(30)))
    bench.step()
    other = Writer(text(10, 99))
    other.caller = Caller(token="other")
    bench.add(other)
    bench.step()
    assert other not in bench.live


@pytest.mark.parametrize(("namespace", "slowdown"), [("other", (1.4, 2)), ("", (50, 70))])
def test_the_prompts_of_another_party_take_less_than_half_of_the_time(namespace, slowdown):
    """A token costs a second here, so the reply alone would take as many as it has."""
    bench, reply = Bench(pages=3000), Writer([1, 2], more=300)
    bench.add(reply)
    bench.step()
    prompts = [Writer([n] * 10_000, caller=str(n), namespace=namespace) for n in (3, 4)]
    bench.add(*prompts)
    seconds = 0
    while reply in bench.live:
        chunks = bench.scheduler.plan()
        bench.scheduler.time_share.charge(cost := sum(chunk.size for chunk in chunks))
        seconds += cost
        reply.tokens.append(5)
        if len(reply.tokens) == 302:
            bench.remove(reply)
    assert slowdown[0] < seconds / 300 < slowdown[1]
    assert all(prompt.computed for prompt in prompts)
    bench.scheduler.time_share.charge(60)
    assert sum(chunk.size for chunk in bench.scheduler.plan()) == 64


def test_steps_stay_short_for_a_while_after_the_reply_of_another_party():
    bench, reply = Bench(pages=3000), Writer([1, 2], more=3)
    bench.add(reply)
    while reply in bench.live:
        bench.step()
    bench.add(Writer([3] * 10_000, namespace="other"))
    sizes = []
    for _ in range(4):
        sizes.append(sum(chunk.size for chunk in bench.scheduler.plan()))
        bench.scheduler.time_share.charge(1)
    assert sizes == [16, 16, 64, 64]
