"""One row of the CSI's table. Each capability's room lists its own as `OPERATIONS`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ..config.settings import Use

# Workers import some of the modules that have rows, and need none of this.
if TYPE_CHECKING:
    from .access import Grants
    from .call import Call

Service = TypeVar("Service")


@dataclass(frozen=True)
class HostOperation(Generic[Service]):
    name: str
    handler: Callable[[Service, "Call", Any], Awaitable[Any]]
    """Answers one request: with its result, or for a stream with a generator of events."""
    use: Use
    """What a token's `allow` must hold to ask for this with no skill around it."""
    grant: Callable[["Grants", Any], None]
    """Raises `Forbidden` for a request that names what the namespace may not use."""
    parts: str | None = None
    """The field of a request whose items also count towards `limits.batch-size`."""
    in_turn: bool = False
    """Whether a batch runs one request at a time, so that it cannot fill a shared pool."""
    result_size: Callable[[Any], int] | None = None
    """In bytes, where a small request can have a large result. It bounds what a batch holds."""
    acts: Callable[[Any], bool] = lambda request: False
    """Whether the request may change something, so that it must not be repeated unasked."""
    audited: Callable[[Any], dict[str, Any]] = lambda request: {}
    """What the audit log says of a request that acts: names, and nothing of its content."""
    audited_result: Callable[[Any], dict[str, Any]] = lambda result: {}
    admin_only: bool = False
    """On the `/csi` routes. A skill may always ask."""


def needs_no_grant(grants: "Grants", request: object) -> None:
    """For a request that reaches nothing, or only what belongs to the call's own namespace."""
