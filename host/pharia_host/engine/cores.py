"""The cores that this process may use, and how many compute threads suit them.

The threads meet at the end of every operator. If one has lost its core, all wait for it, hundreds
of times a step. On busy cores, fewer threads are therefore many times faster.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

WINDOW = 0.2
"""Seconds between looks. The system counts processor time in hundredths."""


def _allowed_cores() -> set[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return affinity(0) if affinity else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """A container may see all of the machine's cores, and be allowed the time of only a few."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(len(_allowed_cores()), math.ceil(int(quota) / int(period)))
    return len(_allowed_cores())


@dataclass(frozen=True)
class ProcessorUsage:
    """`others` is the processor time that other processes have had on our cores."""

    time: float
    others: float


def thread_count(earlier: ProcessorUsage, now: ProcessorUsage, cores: int, most: int) -> int:
    taken = (now.others - earlier.others) / (now.time - earlier.time)
    # A core that is less than half taken is still worth a thread.
    return max(1, min(most, round(cores - taken)))


class ThreadCount:
    """Keeps the number of compute threads to the cores that other processes leave free."""

    def __init__(self, most: int, apply: Callable[[int], None]) -> None:
        self._cores = _allowed_cores()
        self._most = self._current = most
        self._apply = apply
        self._usage = self._measure()
        apply(most)

    def adjust(self, *, rested: bool = False, sharing: bool = False) -> None:
        """What went on while the engine `rested` may be over, so it never lowers the count.

        While it is `sharing` with a thread that loads a model or makes masks, that gets a core."""
        if self._most == 1 or time.monotonic() - self._usage.time < WINDOW:
            return
        earlier, self._usage = self._usage, self._measure()
        count = thread_count(earlier, self._usage, len(self._cores) - sharing, self._most)
        if count > self._current or (count < self._current and not rested):
            self._current = count
            self._apply(count)

    def _measure(self) -> ProcessorUsage:
        cores = [t for core, t in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        busy = sum(times.user + times.nice + times.system for times in cores)
        return ProcessorUsage(time.monotonic(), busy - time.process_time())
