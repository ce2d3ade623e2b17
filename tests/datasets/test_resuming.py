import asyncio
import dataclasses
import json
import os
import random

import pytest

from pharia_host.datasets.batch import BatchCalls
from pharia_host.datasets.callee import CalleeLost, SkillIdentity
from pharia_host.datasets.results import BatchState, OtherBatch, open_results, state_path
from pharia_host.errors import Conflict, HostError, Overloaded
from tests.datasets.conftest import Doubler, lines, results_in

ROWS = range(1, 21)
STATE = BatchState("inputs", len(ROWS), SkillIdentity("skill", {}))
DOUBLED = [{"row": row, "output": 2 * row} for row in ROWS]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(dataset, out):
    rows = dataset(lines(ROWS), name="in.jsonl")

    def run(callee=None, state=STATE, **options):
        callee = callee or Doubler()
        with open_results(out, state, **options) as results:
            asyncio.run(BatchCalls(callee).fill(rows, results, lambda result: None))
        return callee

    return run


def test_calls_run_at_once_and_the_file_ends_up_in_order(run, out):
    assert run().most_running == 4
    assert results_in(out) == DOUBLED
    assert run().asked == []


def test_a_file_that_was_cut_at_any_byte_is_completed(run, out):
    run()
    seeded = random.Random(1)
    written = lines(seeded.sample(DOUBLED, len(DOUBLED)))
    for cut in [*range(30), *seeded.sample(range(len(written)), 20)]:
        out.write_text(written[:cut])
        asked = run().asked
        assert results_in(out) == DOUBLED
        assert len(asked) == len(ROWS) - written[:cut].count("}")


def test_a_failure_is_kept_until_it_is_retried_and_a_busy_host_is_waited_for(run, out):
    run(Doubler({3: HostError("broken"), 4: Overloaded("busy")}))
    assert results_in(out) == [*DOUBLED[:2], {"row": 3, "error": "broken"}, *DOUBLED[3:]]
    assert run().asked == []
    assert run(retry="all").asked == [3]
    assert results_in(out) == DOUBLED


def test_a_call_that_has_acted_is_repeated_only_when_that_is_asked_for(run, out):
    busy = Overloaded("busy")
    busy.acted = True
    assert run(Doubler({3: HostError("broken"), 4: busy})).asked == list(ROWS)
    assert results_in(out)[3] == {"row": 4, "error": "busy", "acted": True}
    assert run(retry="harmless").asked == [3]
    assert run(retry="all").asked == [4]


@pytest.mark.parametrize("cut", ["", '{"acts": 2'])
def test_a_run_that_ends_before_any_result_still_knows_which_rows_have_acted(run, out, cut):
    with pytest.raises(CalleeLost):
        run(Doubler({1: CalleeLost("gone")}, acting={1}))
    out.write_text("")
    with state_path(out).open("a") as state:
        state.write(cut)
    assert run(Doubler(acting={5})).asked == list(ROWS)[1:]
    assert (results_in(out)[0]["acted"], results_in(out)[1:]) == (True, DOUBLED[1:])
    assert (run(retry="all").asked, results_in(out)) == ([1], DOUBLED)


def test_a_batch_whose_output_was_deleted_starts_anew(run, out):
    run(Doubler(acting=set(ROWS)))
    out.unlink()
    assert run().asked == list(ROWS)


def test_the_state_that_release_0_1_wrote_resumes(run, out):
    state = {"version": 1, "rows": 20, "inputs": "inputs", "skill": "skill", "models": {}}
    state_path(out).write_text(f"{json.dumps(state, indent=2)}\n")
    out.write_text(lines(DOUBLED[:15]))
    assert run(Doubler(acting={16})).asked == list(ROWS)[15:]
    assert (run().asked, results_in(out)) == ([], DOUBLED)


def test_a_changed_skill_goes_on_if_that_is_accepted(run, out):
    run()
    out.write_text(lines(DOUBLED[:15]))
    other = dataclasses.replace(STATE, skill=SkillIdentity("other", {}))
    assert run(state=other, accept_changes=True).asked == list(ROWS)[15:]
    assert run(state=other).asked == []


def test_resuming_removes_a_killed_runs_partial_copy_and_nothing_else(run, out):
    run()
    partial, lock = out.with_name(f".{'0' * 32}.partial"), out.with_name("poetry.lock")
    for path in (partial, lock):
        path.write_text("left")
        os.utime(path, (0, 0))
    run()
    assert (partial.exists(), lock.exists()) == (False, True)


def test_a_host_that_is_lost_blames_no_row(run, out):
    with pytest.raises(CalleeLost):
        run(Doubler({9: CalleeLost("gone")}))
    kept = {result["row"] for result in results_in(out)}
    assert len(kept) >= 5
    assert set(run().asked) == set(ROWS) - kept
    assert results_in(out) == DOUBLED


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"inputs": "other"}, ": the inputs changed"),
        ({"skill": SkillIdentity("other", {})}, ": the skill changed"),
        ({"skill": SkillIdentity("skill", {"default": {}})}, ": the models changed"),
    ],
)
def test_results_of_something_else_are_not_added_to(run, out, change, cause):
    run()
    out.write_text(lines(DOUBLED[:5]))
    other = dataclasses.replace(STATE, **change)
    with pytest.raises(OtherBatch, match=cause):
        run(state=other)
    assert results_in(out) == DOUBLED[:5]
    assert len(run(state=other, restart=True).asked) == len(ROWS)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (None, r"no out\.jsonl\.resume beside"),
        ("{", "is damaged"),
        ('{"version": 3}', "version 3"),
        ('{"version": 1, "inputs": "inputs", "skill": "skill", "models": {}}', "line 1 is no row"),
    ],
)
def test_a_file_that_is_not_the_batchs_own_is_left_alone(run, out, state, cause):
    out.write_text("my notes\n")
    if state:
        out.with_name("out.jsonl.resume").write_text(state)
    with pytest.raises(OtherBatch, match=cause):
        run()
    assert out.read_text() == "my notes\n"


def test_two_runs_do_not_share_a_file(run, out):
    with open_results(out, STATE), pytest.raises(Conflict, match="Another run"):
        run(restart=True)
