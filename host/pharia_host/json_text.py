"""Strict parsing of JSON that comes from outside the host."""

import codecs
from typing import Any

from pydantic_core import from_json

from .config.limits import Limits
from .errors import InvalidRequest


def parse_json(text: bytes, limits: Limits, what: str) -> Any:
    """Refuses NaN, lone surrogates and deep nesting. `what` names the text in the error."""
    too_deep = f"{what} is nested deeper than {limits.describe('json_nesting')}."
    try:
        value = from_json(text.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidRequest(too_deep) from None
        raise InvalidRequest(f"{what} is not valid JSON: {error}.") from None
    brackets = text.count(b"[") + text.count(b"{")
    if brackets > limits.json_nesting and _depth(value) > limits.json_nesting:
        raise InvalidRequest(too_deep)
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        depth += 1
        level = [
            child for item in level for child in (item.values() if isinstance(item, dict) else item)
        ]
    return depth
