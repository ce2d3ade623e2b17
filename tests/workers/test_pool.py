import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from pharia_host.admission import FairQueue, Shares
from pharia_host.caller import Caller
from pharia_host.config.limits import Limits
from pharia_host.errors import InvalidRequest, NotFound, Unavailable
from pharia_host.workers.pool import OverBudget, Workers
from tests.workers import jobs

pytestmark = pytest.mark.anyio

LARGE = "x" * (1 << 20)


@pytest.fixture(scope="module")
async def workers():
    pool = Workers(Limits(workers=1, constraint_time=0.1, worker_memory="300MiB"))
    yield pool
    await pool.close()


def run(workers, function, *arguments, **options):
    return workers.run("The job", function, *arguments, caller=Caller(), **options)


async def spinning(workers, mark):
    task = asyncio.create_task(run(workers, jobs.spin, mark))
    while not mark.exists():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return task, psutil.Process(int(mark.read_text()))


def wait_for_end(process):
    """An orphan may stay a zombie where the first process collects none."""
    try:
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass


async def test_jobs_run_in_one_other_process_and_raise_as_they_would_here(workers):
    pid = await run(workers, os.getpid)
    with pytest.raises(NotFound, match="no such thing"):
        await run(workers, jobs.refuse)
    assert await run(workers, str.upper, LARGE) == "X" * len(LARGE)
    assert await run(workers, jobs.numbers, 100_000) == jobs.numbers(100_000)
    assert await run(workers, os.getpid) == pid != os.getpid()


async def test_going_over_a_budget_is_a_400_that_names_the_limit(workers, tmp_path):
    with pytest.raises(OverBudget, match=r"The job .* 0.1 s \(limits.constraint-time\)") as refusal:
        await run(workers, jobs.spin, tmp_path / "pid", time_limit="constraint_time")
    assert refusal.value.status == 400
    with pytest.raises(OverBudget, match=r"300 MiB \(limits.worker-memory\)"):
        await run(workers, jobs.eat)


async def test_a_job_is_not_refused_for_what_earlier_ones_left_behind(workers):
    first = await run(workers, jobs.hoard, 120)
    second = await run(workers, jobs.hoard, 200)
    assert await run(workers, os.getpid) not in (first, second)


@pytest.mark.parametrize("function", [jobs.crash, jobs.panic])
async def test_a_crash_or_a_panic_is_a_plain_refusal(workers, function):
    with pytest.raises(InvalidRequest, match=r"^The job failed, as the input is too complex"):
        await run(workers, function)


async def test_a_worker_that_was_killed_while_idle_fails_no_job(workers):
    os.kill(pid := await run(workers, os.getpid), signal.SIGKILL)
    assert await run(workers, os.getpid) != pid


async def test_brief_jobs_pass_long_ones_and_work_ends_with_its_caller(workers, tmp_path):
    first, process = await spinning(workers, tmp_path / "first")
    second, overstaying = await spinning(workers, tmp_path / "second")
    large = asyncio.create_task(run(workers, len, LARGE))
    assert await run(workers, abs, -3) == 3
    assert not large.done()
    await asyncio.to_thread(wait_for_end, overstaying)
    first.cancel()
    await asyncio.to_thread(wait_for_end, process)
    assert await large == len(LARGE)
    second.cancel()
    await asyncio.wait([second])


async def test_closing_ends_running_and_waiting_jobs_with_a_503(tmp_path):
    workers = Workers(Limits(workers=1))
    running, process = await spinning(workers, tmp_path / "pid")
    waiting = asyncio.create_task(run(workers, abs, 1))
    await workers.close()
    for task in (running, waiting):
        with pytest.raises(Unavailable, match="shutting down"):
            await task
    assert not process.is_running()


async def test_a_worker_that_is_killed_in_the_middle_of_a_message_leaves_nothing_waiting():
    workers = Workers(Limits())
    os.kill(await run(workers, os.getpid), signal.SIGSTOP)
    sending = asyncio.create_task(run(workers, len, LARGE))
    await asyncio.wait([sending], timeout=0.1)
    await workers.close()
    with pytest.raises(Unavailable):
        await sending


def test_a_stuck_worker_ends_with_a_killed_host_and_imports_nothing_from_its_folder(tmp_path):
    for name in ("signal", "queue"):
        (tmp_path / f"{name}.py").write_text("open('imported', 'w')")
    script = f"""
import asyncio, sys
sys.path.append({str(Path(__file__).parents[2])!r})
from pharia_host.workers.pool import Caller, Limits, Workers
from tests.workers import jobs
asyncio.run(Workers(Limits()).run("It", jobs.spin, "pid", caller=Caller()))
"""
    with subprocess.Popen([sys.executable, "-P", "-c", script], cwd=tmp_path) as host:
        while not (tmp_path / "pid").exists():
            assert host.poll() is None
            time.sleep(0.01)
        children = psutil.Process(host.pid).children()
        host.kill()
    assert int((tmp_path / "pid").read_text()) in [child.pid for child in children]
    for child in children:
        wait_for_end(child)
    assert not (tmp_path / "imported").exists()


async def test_namespaces_take_turns_and_so_do_the_callers_in_one():
    turns, order = FairQueue(Shares(1, stretches=False)), []

    async def job(name):
        await turns.take(Caller(*name))
        order.append(name)
        turns.give_back(Caller(*name))

    assert turns.try_take(Caller())
    tasks = [asyncio.create_task(job(name)) for name in ("a1", "a1", "a1", "a2", "b1", "b2", "c1")]
    await asyncio.sleep(0)
    tasks[-1].cancel()
    turns.give_back(Caller())
    await asyncio.wait(tasks)
    assert order == ["a1", "b1", "a2", "b2", "a1", "a1"]
    assert [turns.try_take(Caller()), turns.try_take(Caller())] == [True, False]
