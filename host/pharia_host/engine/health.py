"""Tells an engine that hangs from one that is slow."""

import math
from contextlib import suppress
from dataclasses import dataclass

import psutil

from ..config.settings import EngineSettings

INTERVAL = 0.25
"""Seconds between looks. Times are counted in looks, so a host that was suspended kills nothing."""

# A profiler may stop a process for a moment.
_STOPPED_SECONDS = 2.0
# The system counts in hundredths, and a thread that only wakes up now and then earns a few.
_WORK_SECONDS = 0.05
_TOKENS_PER_TIMEOUT = 1024


@dataclass(frozen=True)
class Vitals:
    stopped: bool = False
    cpu_seconds: float = 0.0

    @classmethod
    def of(cls, pid: int) -> "Vitals":
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            return cls(process.status() == psutil.STATUS_STOPPED, sum(process.cpu_times()[:2]))
        return cls()


class EngineProgress:
    """Follows one process. Each report shows progress, and between reports its CPU time does."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._stopped = self._resting = self._silent = self._cpu_seconds = 0.0

    def reported(self) -> None:
        self._resting = self._silent = 0.0

    def look(self, vitals: Vitals, prompts: list[int]) -> str | None:
        """Why the process should be killed, if it should.

        `prompts` has the tokens of each job that awaits an answer, and 0 for each load.
        """
        self._stopped = self._stopped + INTERVAL if vitals.stopped else 0.0
        self._silent = self._silent + INTERVAL if any(prompts) else 0.0
        self._resting += INTERVAL
        if not prompts or vitals.cpu_seconds - self._cpu_seconds >= _WORK_SECONDS:
            self._resting, self._cpu_seconds = 0.0, vitals.cpu_seconds
        # Some models take a whole prompt in one step.
        steps = math.ceil(max(prompts, default=0) / _TOKENS_PER_TIMEOUT)
        if self._stopped > _STOPPED_SECONDS:
            return "was stopped by a signal"
        if self._resting > self._settings.stall_timeout:
            return f"did no work for {self._settings.stall_timeout:g} s (engine.stall-timeout)"
        if self._silent > (allowed := steps * self._settings.step_timeout):
            return f"did not finish a step in {allowed:g} s (engine.step-timeout)"
        return None
