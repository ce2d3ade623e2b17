"""The engine as the server sees it: a real process."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import aclosing, suppress

import psutil
import pytest

from pharia_host.config.engine import EngineSettings
from pharia_host.engine.client import Engine
from pharia_host.engine.jobs import Generate, ModelSpec, Read
from pharia_host.errors import InvalidRequest, Unavailable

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


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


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
    await until(lambda: engine.stats.running == 0)
    assert engine.stats.generated_tokens - before < 2000


async def test_an_idle_engine_sleeps(engine):
    await answers(engine, generate(tokens(300)))
    await asyncio.sleep(0.3)
    process = psutil.Process(engine.pid)
    before = sum(process.cpu_times()[:2])
    await asyncio.sleep(0.5)
    assert sum(process.cpu_times()[:2]) - before < 0.025


async def test_the_engine_has_a_session_of_its_own_so_that_ctrl_c_misses_it(engine):
    assert os.getsid(engine.pid) == engine.pid


async def test_a_killed_engine_fails_its_jobs_and_comes_back_with_its_models(engine, reference):
    steps = engine.generate(generate([1], 2000))
    await anext(steps)
    killed, generated = engine.pid, engine.stats.generated_tokens
    os.kill(killed, signal.SIGKILL)
    with pytest.raises(Unavailable, match="signal 9"):
        async for _ in steps:
            pass
    job = generate(tokens(20))
    reference.check(job, await answers(engine, job))
    assert engine.pid != killed
    assert engine.stats.restarts == 1
    assert engine.stats.generated_tokens >= generated + 8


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
import asyncio, pathlib, sys
from pharia_host.config.engine import EngineSettings
from pharia_host.engine.client import Engine
from pharia_host.engine.jobs import ModelSpec

async def main():
    engine = Engine(EngineSettings(device="cpu"))
    await engine.load(ModelSpec("m", pathlib.Path(sys.argv[1])))
    print(engine.pid, flush=True)
    await asyncio.sleep(600)

asyncio.run(main())
"""


async def test_the_engine_does_not_outlive_a_killed_host(tiny):
    host = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HOST, tiny, stdout=subprocess.PIPE
    )
    try:
        pid = int(await host.stdout.readline())
        assert not gone(pid)
    finally:
        host.kill()
        await host.wait()
    await until(lambda: gone(pid))
