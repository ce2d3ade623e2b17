"""One request's identity, rights and lifetime."""

import threading
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from ..config.settings import Settings
from ..errors import Unavailable


class Interrupted(Unavailable):
    """The call ran out of time or its caller left. A skill cannot catch this."""


@dataclass(frozen=True)
class Grants:
    """What a call may use. `None` allows everything."""

    models: frozenset[str] | None = None
    document_namespaces: frozenset[str] | None = None

    @classmethod
    def of(cls, settings: Settings, namespaces: Iterable[str]) -> Self:
        """All that any of these namespaces may use."""
        found = [settings.namespaces.get(name) for name in namespaces]
        return cls(
            _union([known.models if known else None for known in found]),
            _union([known.document_namespaces if known else None for known in found]),
        )


def _union(allowed: list[list[str] | None]) -> frozenset[str] | None:
    return None if None in allowed else frozenset(name for names in allowed for name in names or ())


Observer = Callable[[str, dict[str, Any]], None]
"""Told of a call's `tool` and `csi` events, on the event loop."""


@dataclass(frozen=True)
class Call:
    namespace: str
    grants: Grants = Grants()
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.monotonic)
    deadline: float = float("inf")
    """In `time.monotonic` seconds, like `started`."""
    time_limit: str = "its time limit"
    observer: Observer | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)

    def check(self) -> None:
        """Raise `Interrupted` if the call should end now."""
        if time.monotonic() >= self.deadline:
            raise Interrupted(f"The skill ran past {self.time_limit}.")
        if self.cancelled.is_set():
            raise Interrupted("The call was cancelled.")

    def sleep(self, seconds: float) -> None:
        """Block this thread, but never past the end of the call."""
        self.cancelled.wait(min(seconds, self.deadline - time.monotonic(), threading.TIMEOUT_MAX))
        self.check()
