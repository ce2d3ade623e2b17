"""Computes a step's grammar masks on other threads, and leaves behind those that take long.

llguidance gives up the GIL while it makes a mask, so the threads run in parallel.
"""

import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import PriorityQueue

from ..errors import HostError, InvalidRequest, Unavailable
from .sampler import Draw
from .tasks import Generating

log = logging.getLogger(__name__)

ORDINARY = 0.03
"""Seconds that a mask may take without pending on its request's budget."""

QUICK = 0.0002
"""Seconds below which a mask is mostly Python, so that a second thread would wait for the GIL."""

WORK_PER_THREAD = 0.002
"""Fewer seconds of slower masks are not worth waking another thread for."""


class PendingMasks:
    """One task's masks for one step. `result` is `None` while they are being made."""

    def __init__(self, task: Generating, patience: float) -> None:
        self.task = task
        self.patience = patience
        self.result: list[Draw] | HostError | None = None
        self.late = False
        self.seconds = 0.0


class Masks:
    """`budget` is in seconds of processor time. `wake` is called when late masks are done."""

    def __init__(self, budget: float, batch_size: int, wake: Callable[[], None]) -> None:
        self._budget = budget
        self._wake = wake
        cores = os.cpu_count() or 1
        # Beyond four, they would only queue for the GIL.
        self._parallel = min(cores, 4)
        # Threads are made as needed: one more for each that a long mask holds up.
        self._threads = ThreadPoolExecutor(self._parallel + batch_size, "masks")
        self._costly_threads = ThreadPoolExecutor(max(1, min(cores // 2, 4)), "costly-masks")
        self._costly: PriorityQueue[tuple[float, int, PendingMasks]] = PriorityQueue()
        self._order = itertools.count()
        self._slow_seconds = 0.0

    def compute(self, tasks: list[Generating], patience: float) -> list[PendingMasks]:
        """Waits `patience` seconds for any one task, and not at all for one that took longer the
        last time. Those that are `late` must be left alone until they have a result."""
        batch = [PendingMasks(task, patience) for task in tasks]
        queue: deque[PendingMasks] = deque()
        for pending in batch:
            task = pending.task
            if task.matcher is None:
                pending.result = task.draws()
            elif task.costly:
                # Those that have had the least go first, so that the worst wait for one another.
                self._costly.put((task.mask_time, next(self._order), pending))
                self._costly_threads.submit(lambda: self._run(self._costly.get()[2]))
            else:
                queue.append(pending)
        if queue:
            self._work_off(queue, patience)
            self._slow_seconds = sum(each.seconds for each in batch if each.seconds > QUICK)
        for pending in batch:
            # In this order, a thread that finishes in between still wakes the loop.
            pending.late = True
            pending.late = pending.result is None
        return batch

    def _work_off(self, queue: deque[PendingMasks], patience: float) -> None:
        def drain() -> None:
            while True:
                try:
                    pending = queue.popleft()
                except IndexError:
                    return
                self._run(pending)

        # A step's masks tend to be as slow as the last one's.
        count = min(self._parallel, len(queue), 1 + int(self._slow_seconds / WORK_PER_THREAD))
        threads: list[Future[None]] = [self._threads.submit(drain) for _ in range(count)]
        while True:
            left = len(queue)
            if not wait(threads, patience).not_done:
                return
            if len(queue) == left:
                if not queue:
                    return
                # All are held up. A new thread takes the rest, unless the last has yet to start.
                if threads[-1].running():
                    threads = [self._threads.submit(drain)]

    def _run(self, pending: PendingMasks) -> None:
        try:
            pending.result = self._within_budget(pending)
        except HostError as error:
            pending.result = error
        except Exception as error:
            log.exception("A mask could not be computed.")
            pending.result = Unavailable(f"The engine failed on this job: {error}")
        if pending.late:
            self._wake()

    def _within_budget(self, pending: PendingMasks) -> list[Draw]:
        # Not the clock's time, or a busy machine would fail requests.
        task, began = pending.task, time.thread_time()
        draws = task.draws()
        pending.seconds = seconds = time.thread_time() - began
        task.costly = seconds > pending.patience
        task.mask_time += max(0, seconds - ORDINARY * len(draws))
        if task.mask_time > self._budget:
            raise InvalidRequest(
                "The constraint is too costly to enforce: finding the tokens that it allows took "
                f"over {self._budget:g} s (engine.mask-time). The usual cause is a grammar that "
                "can read the same text in many ways, such as `a ::= a a`; write `a+` instead."
            )
        return draws
