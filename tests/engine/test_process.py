"""The engine as the server sees it: a real process."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from contextlib import aclosing

import psutil
import pytest

from pharia_host.config.settings import EngineSettings
from pharia_host.engine import client
from pharia_host.engine.client import Engine
from pharia_host.engine.health import INTERVAL, EngineProgress, Vitals
from pharia_host.engine.jobs import Generate, ModelSpec, Read
from pharia_host.errors import InvalidRequest, Unavailable
from tests.support.catalogs import until
from tests.support.checkpoints import tiny_checkpoint
from tests.support.hosts import has_ended

from .reference import generate, mixed_jobs, tokens

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def engine(tiny):
    engine = Engine(EngineSettings(device="cpu"))
    await engine.start()
    assert (await engine.load(ModelSpec("m", tiny))).context_length == 2048
    yield engine
    await engine.close()


async def answers(engine, job):
    if isinstance(job, Generate):
        return [step async for step in engine.generate(job)]
    return [await (engine.read(job) if isinstance(job, Read) else engine.score(job))]


async def first_step(engine):
    steps = engine.generate(generate([1], 2000))
    await anext(steps)
    return steps


async def test_concurrent_jobs_each_get_their_own_answer(engine, reference):
    jobs = mixed_jobs()
    found = await asyncio.gather(*(answers(engine, job) for job in jobs))
    for job, own in zip(jobs, found, strict=True):
        reference.check(job, own)


async def test_errors_keep_their_type(engine):
    with pytest.raises(InvalidRequest, match="constraint"):
        await anext(engine.generate(generate([1], grammar="start: missing")))
    with pytest.raises(Unavailable, match="'other' is not loaded"):
        await engine.read(Read("other", [1], None))


async def test_closing_a_stream_cancels_its_job(engine):
    before = engine.stats.generated_tokens
    async with aclosing(engine.generate(generate([1], 2000))) as steps:
        await anext(steps)
    # Messages keep their order, so the engine has seen the cancellation when it answers this.
    await engine.read(Read("m", [1], None))
    assert engine.stats.running == 0
    assert engine.stats.generated_tokens - before < 2000


@pytest.mark.skipif(sys.platform != "linux", reason="Threads are processes only there.")
async def test_an_idle_engine_sleeps(engine):
    await answers(engine, generate(tokens(300)))
    # On Linux each thread has a status of its own, and one that spins never shows this one.
    threads = [psutil.Process(thread.id) for thread in psutil.Process(engine.pid).threads()]
    await until(lambda: all(thread.status() == psutil.STATUS_SLEEPING for thread in threads))
    assert engine.stats.running == 0


async def test_the_engine_has_a_session_of_its_own_so_that_ctrl_c_misses_it(engine):
    assert os.getsid(engine.pid) == engine.pid


async def test_a_killed_engine_fails_its_jobs_and_comes_back_with_its_models(engine, reference):
    steps = await first_step(engine)
    killed, generated = engine.pid, engine.stats.generated_tokens
    os.kill(killed, signal.SIGKILL)
    with pytest.raises(Unavailable, match="signal 9"):
        async for _ in steps:
            pass
    assert engine.fault == "the engine is restarting"
    job = generate(tokens(20))
    reference.check(job, await answers(engine, job))
    assert (engine.pid != killed, engine.stats.restarts, engine.fault) == (True, 1, None)
    assert engine.stats.generated_tokens >= generated + 8


async def test_a_stopped_engine_is_replaced_and_a_failed_reload_is_tried_again(
    engine, tiny, reference, tmp_path, monkeypatch
):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.05)
    folder = shutil.copytree(tiny, tmp_path / "model")
    await engine.load(ModelSpec("copy", folder))
    folder.rename(tmp_path / "away")
    steps, stopped = await first_step(engine), psutil.Process(engine.pid)
    stopped.suspend()
    await until(lambda: engine.fault)
    with pytest.raises(Unavailable, match="stopped by a signal, and was killed"):
        async for _ in steps:
            pass
    assert has_ended(stopped)

    job = Read("copy", [1, 2], None)
    with pytest.raises(Unavailable, match=r"'copy' cannot be loaded.*tried again"):
        await engine.read(job)
    assert engine.fault == "a model cannot be loaded again"
    reference.check(other := generate(tokens(20)), await answers(engine, other))
    (tmp_path / "away").rename(folder)
    await until(lambda: engine.fault is None)
    reference.check(job, await answers(engine, job))


async def test_a_new_process_does_not_take_other_weights_for_the_old_model(tiny, tmp_path):
    engine, folder = Engine(EngineSettings(device="cpu")), shutil.copytree(tiny, tmp_path / "m")
    try:
        await engine.load(ModelSpec("m", folder))
        other = tiny_checkpoint(tmp_path / "other", vocab_size=301, seed=1)
        shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
        os.kill(engine.pid, signal.SIGKILL)
        await until(lambda: engine.fault == "a model cannot be loaded again")
        with pytest.raises(Unavailable, match="weights of model 'm' have changed"):
            await engine.read(Read("m", [1, 2], None))
    finally:
        await engine.close()


@pytest.mark.parametrize(
    ("busy", "prompts", "reports", "seconds", "cause"),
    [
        (False, [], False, None, None),
        (False, [10], True, None, None),
        (False, [10], False, 60, "engine.stall-timeout"),
        (False, [0], False, 60, "engine.stall-timeout"),
        (True, [0], False, None, None),
        (True, [10, 1024], False, 300, "engine.step-timeout"),
        (True, [10, 8000], False, 2400, "engine.step-timeout"),
    ],
    ids=["idle", "answers", "deadlock", "stuck-load", "long-load", "spins", "long-prompt"],
)
def test_an_engine_is_given_time_by_what_it_does(busy, prompts, reports, seconds, cause):
    progress = EngineProgress(EngineSettings())
    for look in range(1, int(3600 / INTERVAL)):
        if reports:
            progress.reported()
        # A slow machine gives it a twentieth of a core.
        if found := progress.look(Vitals(cpu_seconds=busy * look * INTERVAL / 20), prompts):
            assert (look * INTERVAL, cause in found) == (seconds + INTERVAL, True)
            return
    assert cause is None


async def test_closing_ends_the_process_and_fails_what_waits(tiny):
    engine = Engine(EngineSettings())
    loading = asyncio.create_task(engine.load(ModelSpec("m", tiny)))
    await until(lambda: engine.pid)
    pid = engine.pid
    await engine.close()
    assert not psutil.pid_exists(pid)
    for late in (loading, engine.read(Read("m", [1], None))):
        with pytest.raises(Unavailable, match="shut down"):
            await late


HOST = """
import asyncio
from pharia_host.config.settings import EngineSettings
from pharia_host.engine.client import Engine

async def main():
    engine = Engine(EngineSettings(device="cpu"))
    await engine.start()
    await asyncio.sleep(0)
    print(engine.pid, flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.mark.parametrize("stopped", [False, True])
async def test_the_engine_does_not_outlive_a_killed_host(stopped):
    host = await asyncio.create_subprocess_exec(sys.executable, "-c", HOST, stdout=subprocess.PIPE)
    try:
        engine = psutil.Process(int(await host.stdout.readline()))
        if stopped:
            engine.suspend()
        assert not has_ended(engine)
    finally:
        host.kill()
        await host.wait()
    await until(lambda: has_ended(engine))
