"""One request's identity, rights and lifetime, and whether it has acted."""

import logging
import re
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from pharia_skill.csi import User
from pharia_skill.tuning import Scorecard

from ..caller import Caller
from ..errors import HostError, Unavailable
from ..telemetry import request_id
from .access import Access, Grants

log = logging.getLogger(__name__)

MAY_ACT = "X-May-Act"
"""A request's header. With `false`, the call ends with `WouldAct` in place of its first act."""
ACTED = "X-Acted"
"""The header of a failure whose call had begun to act."""

# No client or proxy repeats a request for this status, as many do for a 500 or a 503.
_FAILED_DEPENDENCY = 424
_ADVICE_TO_RETRY = re.compile(r"[.;] [Tt]ry again[^.]*\.")


class Interrupted(Unavailable):
    """The call ran out of time or its caller left. A skill cannot catch this."""


class _OutOfTime(Interrupted):
    kind = "skill"


class ActRefused(Interrupted):
    """Raised by a listener. The act does not happen, and the whole request ends."""


class WouldAct(ActRefused):
    """The caller has asked that the call does not act."""

    status = 428
    kind = "input"


class FailedAfterActing(HostError):
    """Replaces a failure that a client would retry, once the call has acted."""

    status = _FAILED_DEPENDENCY

    def __init__(self, error: HostError) -> None:
        cause = _ADVICE_TO_RETRY.sub(".", str(error))
        super().__init__(f"{cause} The call had begun to act, and may act twice if it is repeated.")
        self.kind = "acted" if error.kind == "transient" else error.kind
        self.traceback = error.traceback


Observer = Callable[[str, dict[str, Any]], None]
"""Told of a call's `tool`, `csi`, `uses` and `pages` events, on the event loop."""

ActListener = Callable[["Call", str, Any], Awaitable[None]]
"""Awaited before each act, with the call that is about to act, the operation and its request."""


StandIn = Callable[["Call", Any], Awaitable[Any]]
"""Sees each chat and decision of a skill that is being tuned. It gives the `ChatResponse` or the
`Decision`, or `None` to have the request answered as usual."""


class Learnt(Protocol):
    """A skill's tuning, as far as running the skill needs to know it."""

    @property
    def digest(self) -> str: ...

    @property
    def scorecard(self) -> Scorecard | None: ...


@dataclass
class Acts:
    """Whether a request has acted, over all its skills.

    To act is to send an HTTP request that is not safe, to run a tool or to write to the store.
    An act counts from the moment that it is let through, since one that fails may still have
    had its effect.
    """

    listeners: list[ActListener] = field(default_factory=list)
    begun: bool = False
    approved: bool = False
    """Whether it has used up an approval. It then runs to its end even if its caller leaves."""
    askers: list[str | None] = field(default_factory=list)
    """The other callers whose approvals it has taken up, and whose conversation it goes on with."""
    audited: bool = False
    """Whether the audit log has a line about it."""

    def failure(self, error: HostError) -> HostError:
        """The error to report, which never invites a retry of a request that has acted."""
        if self.begun and error.status >= 500 and not error.chosen_status:
            error = FailedAfterActing(error)
        error.acted = self.begun
        return error


@dataclass
class DetailBudget:
    """How many bytes of details a request's `csi` events may still hold, over all its skills."""

    left: int


@dataclass(frozen=True)
class Call:
    grants: Grants = field(default_factory=Grants)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.monotonic)
    deadline: float = float("inf")
    """In `time.monotonic` seconds, like `started`."""
    time_limit: str = "its time limit"
    observer: Observer | None = None
    details: DetailBudget | None = None
    """Only where an admin has asked to see inside each CSI request."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    token: str | None = None
    """The name of the token or the user that the request came from."""
    user: User | None = None
    address: str | None = None
    job: str | None = None
    """The id of the job that this call runs."""
    skill: str | None = None
    """The one that is running, as `namespace/name`."""
    digest: str | None = None
    admin: bool = False
    """Whether the caller may read the text of a skill's exception."""
    acts: Acts = field(default_factory=Acts)
    depth: int = 0
    """How many skills are running for the request, this one included."""
    tuning: Learnt | None = None
    """That of the running skill alone. One that it calls has its own."""
    tuned_calls: set[str] = field(default_factory=set)
    """The keys of the tuning's calls that the running skill has made so far."""
    stand_in: StandIn | None = None
    """Only for the outermost skill."""

    @classmethod
    def of(cls, access: Access, **fields: Any) -> Self:
        """A call from this caller. It has no grants unless `fields` gives some."""
        fields |= {"token": access.token, "user": access.user, "address": access.address}
        return cls(admin=access.admin, **fields)

    @property
    def namespace(self) -> str:
        return self.grants.namespace

    @property
    def caller(self) -> Caller:
        return Caller(self.namespace, self.id, self.token)

    def check(self) -> None:
        """Raise `Interrupted` if the call should end now."""
        if time.monotonic() >= self.deadline:
            raise _OutOfTime(f"The skill ran past {self.time_limit}.")
        if self.cancelled.is_set():
            raise Interrupted("The call was cancelled.")

    def sleep(self, seconds: float) -> None:
        """Block this thread, but never past the end of the call."""
        self.cancelled.wait(min(seconds, self.deadline - time.monotonic(), threading.TIMEOUT_MAX))
        self.check()

    async def announce(self, operation: str, request: object, *last: ActListener) -> None:
        """Every act comes through here before it happens. `last` listen after all the others."""
        for listener in (*self.acts.listeners, *last):
            await listener(self, operation, request)
        self.check()
        self.acts.begun = True

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Hides a failure's text from all but admins, and marks it if the call has acted."""
        try:
            yield
        except HostError as error:
            shown = error
            if error.summary is not None and not self.admin:
                where = f"request {id}" if (id := request_id.get()) else "this request"
                # A copy, since all who wait for one draft to load get the same error.
                shown = error.reworded(f"{error.summary} (the host's log has more on {where}).")
            raise self.acts.failure(shown) from None
        except Exception:
            if not self.acts.begun:
                raise
            log.exception("A call failed after it had acted")
            raise self.acts.failure(HostError("The host failed. Its log has the cause.")) from None


async def refuse_act(call: Call, operation: str, request: object) -> None:
    """The listener of a request that may not act."""
    raise WouldAct(f"The call was ended before it acted ({operation}), since {MAY_ACT} is false.")
