import asyncio
import fcntl
import gc
import os
import subprocess
import sys
import weakref

import psutil
import pytest

from pharia_host.calls.skill import NotLoadable
from pharia_host.sandbox import cache
from tests.sandbox.guests import Caller, load, local_skill, write
from tests.support.hosts import eventually, has_ended
from tests.support.small_skills import answering


@pytest.fixture
def compilers(monkeypatch):
    """The processes that the cache has started."""
    started, start = [], subprocess.Popen

    def record(command, **options):
        process = start(command, **options)
        if cache.compiler.__name__ in command:
            started.append(process)
        return process

    monkeypatch.setattr(cache.subprocess, "Popen", record)
    return started


@pytest.fixture
def echo(tmp_path):
    return write(tmp_path / "echo.wasm", local_skill())


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache/compiled"


@pytest.fixture
def stalled(new_sandbox, echo, folder):
    """The lock that another host would hold while it compiles `echo`."""
    load(new_sandbox(), echo)
    (entry,) = folder.iterdir()
    entry.unlink()
    with entry.with_name(f".{entry.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock


async def until(check):
    return await asyncio.to_thread(eventually, check)


def test_a_later_host_compiles_nothing_whatever_the_file_is_called(new_sandbox, echo, compilers):
    load(new_sandbox(), echo)
    skill = load(new_sandbox(), echo.rename(echo.with_name("other.wasm")))
    assert len(compilers) == 1
    assert Caller().run(skill, b"1") == b"1"


@pytest.mark.anyio
async def test_concurrent_loads_share_a_compile_that_outlasts_a_cancelled_one(
    stalled, new_sandbox, echo, compilers, monkeypatch
):
    waiting, compile = [], cache.CompileCache.compile
    monkeypatch.setattr(cache.CompileCache, "compile", lambda *a: waiting.append(a) or compile(*a))
    sandbox = new_sandbox()
    first = asyncio.create_task(sandbox.load(echo))
    await until(lambda: compilers)
    others = asyncio.gather(*[sandbox.load(echo) for _ in range(8)])
    first.cancel()
    await until(lambda: len(waiting) == 9)
    stalled.close()
    assert [Caller().run(skill, b"1") for skill in await others] == [b"1"] * 8
    assert len(compilers) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:4100] + bytes([data[4100] ^ 1]) + data[4101:],
        lambda data: bytes(4),
    ],
    ids=["empty", "cut-off", "one-bit", "right-checksum-but-no-image"],
)
def test_a_damaged_entry_is_compiled_again(new_sandbox, echo, folder, damage):
    load(new_sandbox(), echo)
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    entry.unlink()
    entry.write_bytes(damage(whole))
    assert Caller().run(load(new_sandbox(), echo), b"1") == b"1"
    assert entry.read_bytes() == whole


def test_the_least_recently_loaded_entry_goes_and_its_skill_still_runs(
    new_sandbox, tmp_path, folder, compilers
):
    a, b, c = (write(tmp_path / f"{n}.wasm", local_skill(metadata=n)) for n in "abc")
    load(new_sandbox(), a)
    (entry,) = folder.iterdir()
    sandbox = new_sandbox(compile_cache=entry.stat().st_size * 5 // 2)
    evicted = load(sandbox, b)
    for path in (a, c, a, c):
        load(sandbox, path)
    assert len(compilers) == 3
    assert len(list(folder.iterdir())) == 2
    assert Caller().run(evicted, b"1") == b"1"


def test_a_component_larger_than_the_whole_cache_still_loads(new_sandbox, echo):
    assert Caller().run(load(new_sandbox(compile_cache=1), echo), b"1") == b"1"


def test_what_a_killed_compiler_left_is_removed_once_it_is_old(new_sandbox, echo, folder):
    folder.mkdir(parents=True)
    old, fresh = folder / "old.partial", folder / "fresh.partial"
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    load(new_sandbox(), echo)
    assert (old.exists(), fresh.exists()) == (False, True)


def test_an_unusable_cache_folder_is_named_with_the_way_out(new_sandbox, echo):
    with pytest.raises(NotLoadable, match=r"cannot be stored in .*echo\.wasm.* Set cache-dir"):
        load(new_sandbox(cache_dir=echo), echo)


def test_a_dropped_skill_is_freed_at_once(new_sandbox, echo):
    skill = load(new_sandbox(), echo)
    Caller().run(skill)
    gc.collect()
    component = weakref.ref(skill.linked.component)
    del skill
    assert component() is None


@pytest.mark.anyio
async def test_a_killed_compiler_fails_only_that_load(stalled, new_sandbox, echo, compilers):
    sandbox = new_sandbox()
    loading = asyncio.create_task(sandbox.load(echo))
    (await until(lambda: compilers))[0].kill()
    with pytest.raises(NotLoadable, match="signal 9"):
        await loading
    stalled.close()
    assert Caller().run(await sandbox.load(echo), b"1") == b"1"


@pytest.mark.anyio
async def test_closing_ends_a_running_compiler(stalled, new_sandbox, echo, compilers):
    sandbox = new_sandbox()
    loading = asyncio.create_task(sandbox.load(echo))
    await until(lambda: compilers)
    sandbox.close()
    assert compilers[0].returncode == -9
    with pytest.raises(NotLoadable, match="shutting down"):
        await loading


def test_the_compiler_does_not_outlive_a_killed_host(stalled, echo, folder):
    program = """
import asyncio, pathlib, sys
from pharia_host.config.limits import Limits
from pharia_host.sandbox.loader import Sandbox
cache_dir, file = map(pathlib.Path, sys.argv[1:])
asyncio.run(Sandbox(Limits(), cache_dir).load(file))
"""
    with psutil.Popen([sys.executable, "-c", program, folder.parent, echo]) as host:
        try:
            children = eventually(lambda: len(found := host.children()) == 2 and found)
        finally:
            host.kill()
    assert eventually(lambda: all(map(has_ended, children)), 30)


@pytest.mark.anyio
async def test_files_that_wait_for_a_compiler_are_not_held_and_may_change(
    stalled, new_sandbox, echo, compilers, monkeypatch, tmp_path
):
    waiting, compile = [], cache.CompileCache.compile
    monkeypatch.setattr(cache.CompileCache, "compile", lambda *a: waiting.append(a) or compile(*a))
    monkeypatch.setattr(cache, "COMPILERS", 1)
    sandbox = new_sandbox()
    first = asyncio.create_task(sandbox.load(echo))
    await until(lambda: compilers)
    files = [tmp_path / f"{number}.wasm" for number in range(3)]
    for number, file in enumerate(files):
        file.write_bytes(answering(number))
    others = asyncio.gather(*map(sandbox.load, files))
    await until(lambda: len(waiting) == 4)
    assert sandbox.guest_memory == echo.stat().st_size
    files[2].write_bytes(answering(7))
    stalled.close()
    await first
    assert [Caller().run(skill, b"{}") for skill in await others] == [b"0", b"1", b"7"]
    assert sandbox.guest_memory == 0
