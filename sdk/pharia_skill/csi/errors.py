"""The failure that a skill can catch, and pydantic's failures in words."""

from collections.abc import Iterable

from pydantic import ValidationError

BAD_REPLY = "The model gave"
"""How a host begins to say that it has got a reply, but no valid one."""


class CsiError(Exception):
    """The host could not answer a CSI call. The message names the cause."""


def describe(error: ValidationError) -> str:
    """The objections on one line, each with its field and without pydantic's links."""
    return "; ".join(
        f"{'.'.join(map(str, item['loc']))}: {item['msg']}" if item["loc"] else item["msg"]
        for item in error.errors(include_url=False, include_input=False)
    )


def field_path(location: Iterable[int | str]) -> str:
    """Where one objection points, as a request or a config file would spell it: `a[0].b`."""
    return "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in location).lstrip(".")
