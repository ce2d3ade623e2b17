"""Failures whose message is meant for the caller. `status` is their HTTP meaning."""

from typing import ClassVar

from pharia_skill.csi import CsiError


class HostError(CsiError):
    status: ClassVar[int] = 500


class InvalidRequest(HostError):
    status = 400


class Unauthorized(HostError):
    status = 401


class Forbidden(HostError):
    status = 403


class NotFound(HostError):
    status = 404


class Conflict(HostError):
    status = 409


class TooLarge(HostError):
    status = 413


class Unsatisfied(HostError):
    """The model gave no reply that meets the constraint."""

    status = 422


class Unavailable(HostError):
    """A part that the request needs is down, or failed while serving it."""

    status = 503


class Overloaded(Unavailable):
    """Too much is running. The same request may succeed in a moment."""
