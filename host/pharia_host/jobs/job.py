"""A job, as it is stored."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from ..caller import Party
from ..errors import ErrorKind, HostError

Status = Literal["queued", "running", "succeeded", "failed", "cancelled", "interrupted"]
ID_PATTERN = "[0-9a-f]{32}"


def new_id() -> str:
    """Later ids sort after earlier ones, so an id is also a place in the list of jobs."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


class Key(NamedTuple):
    """An `Idempotency-Key`, and a hash of the request that it came with."""

    text: str
    fingerprint: str


@dataclass(frozen=True)
class Failure:
    """What a plain call would have answered."""

    status: int
    kind: ErrorKind
    message: str

    @classmethod
    def of(cls, error: HostError) -> Self:
        return cls(error.status, error.kind, str(error))


@dataclass(frozen=True)
class Job:
    """Times are in seconds since 1970, on the database's clock."""

    owner: str
    namespace: str
    skill: str
    digest: str
    origin: str
    """As JSON, what the request told of itself: who asked, its id and its trace."""
    key: str | None
    fingerprint: str | None
    id: str = field(default_factory=new_id)
    status: Status = "queued"
    acted: bool = False
    approved: bool = False
    attempts: int = 0
    crashes: int = 0
    lease: str | None = None
    """Names the attempt that is running. No other may act or give the result."""
    created: float = 0
    due: float = 0
    """When a queued job may start, a running one's lease ends, and a finished one expires."""
    finished: float | None = None
    size: int = 0
    """The bytes that it counts: of its input, or once it has finished of its result."""
    error: Failure | None = None

    @property
    def party(self) -> Party:
        return self.owner, self.namespace
