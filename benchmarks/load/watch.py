"""Probes /health and adds up memory, in a process of its own so that no caller delays it."""

import http.client
import multiprocessing
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil

_PAUSE = 0.05


class Probe(NamedTuple):
    began: float
    seconds: float
    memory: int
    """The proportional set sizes added up, in which a page that is shared counts once."""
    resident: int
    """The resident set sizes added up. There it counts for each instance that has it mapped."""


def is_engine(process: psutil.Process) -> bool:
    return "pharia_host.engine.process" in process.cmdline()


@contextmanager
def watching(pid: int, port: int, cap: float, every: float = 0.5) -> Iterator[list[Probe]]:
    """The list is filled when the block ends. A host that takes more bytes than `cap` is killed.

    Memory is measured `every` so many seconds, which walks every page table of every process.
    """
    ours, theirs = multiprocessing.Pipe()
    given = (pid, port, cap, every, theirs)
    watcher = multiprocessing.get_context("spawn").Process(target=_watch, args=given)
    watcher.start()
    probes: list[Probe] = []
    try:
        yield probes
    finally:
        ours.send(None)
        probes += ours.recv()
        watcher.join()


def _watch(pid: int, port: int, cap: float, every: float, pipe: Connection) -> None:
    host, probes = psutil.Process(pid), list[Probe]()
    memory, resident, measured = 0, 0, 0.0
    while not pipe.poll(_PAUSE):
        began = time.monotonic()
        seconds = time.monotonic() - began if _is_healthy(port) else float("inf")
        if began - measured > every:
            with suppress(psutil.Error):
                others = [child for child in host.children(recursive=True) if not is_engine(child)]
                memory, resident = map(sum, zip(*map(_memory, [host, *others]), strict=True))
                measured = began
                if memory > cap:
                    print(f"Killing the host, at {memory / 1e9:.2f} GB", file=sys.stderr)
                    host.kill()
        probes.append(Probe(began, seconds, memory, resident))
    pipe.send(probes)


def _is_healthy(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, 30)) as client:
        client.request("GET", "/health")
        return client.getresponse().status == 200
    return False


def _memory(process: psutil.Process) -> tuple[int, int]:
    with suppress(psutil.Error):
        memory = process.memory_full_info()
        return getattr(memory, "pss", memory.rss), memory.rss
    return 0, 0
