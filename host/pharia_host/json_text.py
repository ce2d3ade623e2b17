"""JSON at the host's edge: parsed strictly, and read or written off the event loop if large."""

import asyncio
import codecs
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from pharia_skill.csi.numerals import dumps, loads

from .caller import Caller
from .config.limits import Limits
from .errors import InvalidRequest
from .workers.pool import Workers

Result = TypeVar("Result")

# Parsing and reading cost far more for each value than for each byte. Below both of these they
# take a few hundredths of a second.
_FEW_BYTES = 4 << 20
_FEW_VALUES = 10_000


async def read_json_apart(
    text: bytes,
    read: Callable[[Any], Result],
    what: str,
    limits: Limits,
    workers: Workers,
    caller: Caller,
) -> Result:
    """`read(parse_json(text))`, in a worker if that would hold up the event loop."""
    if is_quick(text):
        return _read(text, read, what, limits)
    job = f"Reading {what[0].lower()}{what[1:]}"
    brief = len(text) <= _FEW_BYTES or _count_values(text[:_FEW_BYTES]) <= _FEW_VALUES
    return await workers.run(job, _read, text, read, what, limits, caller=caller, brief=brief)


async def write_json_apart(result: Result, write: Callable[[Result], Any]) -> bytes:
    """`write(result)` as JSON, on a thread if that would hold up the event loop."""
    if not has_more_values(result, _FEW_VALUES):
        return dumps(write(result)).encode()
    return await asyncio.to_thread(lambda: _dumps_in_pieces(write(result)).encode())


def has_more_values(value: object, most: int) -> bool:
    """It counts through dicts, lists and dataclasses, and no further than it has to."""
    values = [value]
    for own in values:
        if isinstance(own, dict | list):
            if len(values) + len(own) > most:
                return True
            values += own.values() if isinstance(own, dict) else own
        elif not isinstance(own, str | bytes | int | float) and is_dataclass(own):
            values += (getattr(own, field.name) for field in fields(own))
    return len(values) > most


def _dumps_in_pieces(value: Any) -> str:
    """`dumps` holds the GIL, so it gets the items of the outermost lists one by one."""
    if isinstance(value, dict):
        members = (f"{dumps(key)}:{_dumps_in_pieces(item)}" for key, item in value.items())
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(dumps(item) for item in value)}]"
    return dumps(value)


def is_quick(text: bytes) -> bool:
    return len(text) <= _FEW_BYTES and _count_values(text) <= _FEW_VALUES


def _count_values(text: bytes) -> int:
    """At most so many values follow the first. Marks inside strings are counted too."""
    return sum(map(text.count, (b",", b"[", b"{")))


def keep(value: Any) -> Any:
    return value


def discard(value: Any) -> None:
    """As `read`, for a text that only has to be valid."""


def parse_json(text: bytes, limits: Limits, what: str) -> Any:
    """Numbers keep their digits. It refuses NaN, lone surrogates and deep nesting, in an error
    that names the text as `what`."""
    too_deep = f"{what} is nested deeper than {limits.describe('json_nesting')}."
    try:
        value = loads(text.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidRequest(too_deep) from None
        raise InvalidRequest(f"{what} is not valid JSON: {error}.") from None
    brackets = text.count(b"[") + text.count(b"{")
    if brackets > limits.json_nesting and _depth(value) > limits.json_nesting:
        raise InvalidRequest(too_deep)
    return value


def _read(text: bytes, read: Callable[[Any], Result], what: str, limits: Limits) -> Result:
    return read(parse_json(text, limits, what))


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        depth += 1
        level = [
            child for item in level for child in (item.values() if isinstance(item, dict) else item)
        ]
    return depth
