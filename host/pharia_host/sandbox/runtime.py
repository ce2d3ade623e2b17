"""What all instances share: the engine, its clock and the memory budget."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..admission import Capacity
from ..config.limits import Limits
from ..errors import Overloaded
from .wasm_engine import new_engine

TICK = 0.02
"""Seconds between the checks on a guest that computes without calling the host."""

# They count as one party, so that the limit never stretches.
_GUESTS = None, ""


class MemoryBudget:
    """The memory of all guests together, and of the components that are being compiled."""

    def __init__(self, limits: Limits, capacity: Capacity) -> None:
        self._limits, self._memory = limits, capacity.shares("total_skill_memory")
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        return self._memory.used

    def take(self, size: int) -> None:
        with self._lock:
            if not self._memory.try_take(_GUESTS, size):
                limit = self._limits.describe("total_skill_memory")
                raise Overloaded(f"The running skills together need more memory than {limit}.")

    def give_back(self, size: int) -> None:
        with self._lock:
            self._memory.add(_GUESTS, -size)

    @contextmanager
    def counting(self, size: int) -> Iterator[None]:
        """For what is bounded in another way, and so is never refused."""
        with self._lock:
            self._memory.add(_GUESTS, size)
        try:
            yield
        finally:
            self.give_back(size)


class Runtime:
    def __init__(self, limits: Limits, capacity: Capacity | None = None) -> None:
        self.limits = limits
        self.engine = new_engine()
        self.budget = MemoryBudget(limits, capacity or Capacity(limits))
        self.closed = False
        self._running = 0
        self._lock = threading.Lock()
        self._ticking = False

    def enter(self) -> None:
        """A guest starts to run. The clock ticks only while one does."""
        with self._lock:
            if not self._ticking:
                threading.Thread(target=self._tick, name="sandbox-clock", daemon=True).start()
                self._ticking = True
            self._running += 1

    def leave(self) -> None:
        with self._lock:
            self._running -= 1

    def close(self) -> None:
        """Running guests end at their next check."""
        self.closed = True

    def _tick(self) -> None:
        idle = 0.0
        while True:
            time.sleep(TICK)
            self.engine.increment_epoch()
            with self._lock:
                idle = 0 if self._running else idle + TICK
                # It lingers, so that calls in quick succession do not each start a thread.
                if idle > 1:
                    self._ticking = False
                    return
