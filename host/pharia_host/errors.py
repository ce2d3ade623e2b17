"""Failures whose message is meant for the caller. `status` is their HTTP meaning."""

from typing import Any, Literal, Self

from pharia_skill.csi import CsiError

ErrorKind = Literal["input", "skill", "transient", "acted", "host"]
"""Where the fault lies. Only after a `transient` one may the same request be sent again. If the
call has acted, such a fault is of the kind `acted`."""


class HostError(CsiError):
    status: int = 500
    kind: ErrorKind = "host"
    chosen_status = False
    """Whether a skill has chosen `status`, which then stands."""
    public = False
    """Whether the message quotes none of a skill's data, so that the skill's caller may read it."""
    summary: str | None = None
    """If the message is for admins only, what others are told."""
    traceback = ""
    """Of the skill that failed. It is for admins only."""
    acted = False
    """Whether the call that failed had begun to act."""

    def reworded(self, message: str) -> Self:
        error = type(self).__new__(type(self), message)
        error.__dict__ |= self.__dict__ | {"summary": None}
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        """So that one can come back from a worker, whatever arguments its class takes."""
        return _restored, (type(self), self.args), self.__dict__


def _restored(kind: type[HostError], args: tuple[Any, ...]) -> HostError:
    return kind.__new__(kind, *args)


class _CallersFault(HostError):
    kind: ErrorKind = "input"


class InvalidRequest(_CallersFault):
    status = 400


class PromptTooLong(InvalidRequest):
    """It does not fit the model's context, so asking again cannot help."""

    public = True


class Unauthorized(_CallersFault):
    status = 401


class Forbidden(_CallersFault):
    status = 403
    public = True


class NotFound(_CallersFault):
    status = 404


class Conflict(_CallersFault):
    status = 409


class TooLarge(_CallersFault):
    status = 413
    public = True


class Unsatisfied(_CallersFault):
    """The model gave no reply that meets the constraint."""

    status = 422


class Unavailable(HostError):
    """A part that the request needs is down, or failed while serving it."""

    status = 503
    kind: ErrorKind = "transient"


class Overloaded(Unavailable):
    """Too much is running. The same request may succeed in a moment."""

    public = True


class ShuttingDown(Overloaded):
    def __init__(self) -> None:
        super().__init__("The host is shutting down. Try again shortly.")
