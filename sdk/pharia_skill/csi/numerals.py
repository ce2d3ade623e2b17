"""JSON whose numbers keep their digits, and how an author's types are written to it and read."""

import json
import math
import os
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any, Self, TypeVar

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import SchemaSerializer, core_schema, from_json, to_json

from .schemas import accepted_schema
from .subschemas import SchemaPlace

# Each begins with one character, which makes the search quick.
_MAY_LOSE_DIGITS = (
    r"\.(?:[0-9]+0(?![0-9])|[0-9]{8}|(?<=[0-9]{8}\.))",
    r"e(?<=[0-9]e)[0-9+-]",
    r"E(?<=[0-9]E)[0-9+-]",
)
_IN_TEXT = [re.compile(pattern) for pattern in _MAY_LOSE_DIGITS]
_IN_BYTES = [re.compile(pattern.encode()) for pattern in _MAY_LOSE_DIGITS]
Value = TypeVar("Value")
# From here on, a float cannot tell one whole number from the next.
_EXACT_INTEGERS = 2**53


class _Marking(dict[str, str]):
    """A context in which a `Numeral` is a string with a marker, as pydantic writes no raw JSON."""

    marker = ""


def _serialize(value: "Numeral", info: core_schema.SerializationInfo[Any]) -> float | str:
    if not isinstance(marking := info.context, _Marking):
        return float(value)
    marking.marker = marking.marker or os.urandom(16).hex()
    return marking.marker + value.text


class Numeral(float):
    """A float that prints, and goes back into JSON, as it was written."""

    __pydantic_serializer__ = SchemaSerializer(
        core_schema.any_schema(
            serialization=core_schema.plain_serializer_function_ser_schema(
                _serialize, info_arg=True
            )
        )
    )
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return Numeral, (self.text,)

    def __repr__(self) -> str:
        return self.text


def numeral(text: str) -> float:
    """For `parse_float`. It is a plain float if that loses nothing."""
    number = float(text)
    return number if repr(number) == text or math.isinf(number) else Numeral(text)


def may_lose_digits(text: str | bytes) -> bool:
    if isinstance(text, str):
        return any(pattern.search(text) for pattern in _IN_TEXT)
    return any(pattern.search(text) for pattern in _IN_BYTES)


def loads(text: str | bytes, *, allow_inf_nan: bool = True) -> Any:
    """It refuses what pydantic's parser does, such as lone surrogates and deep nesting."""
    value = from_json(text, allow_inf_nan=allow_inf_nan)
    return json.loads(text, parse_float=numeral) if may_lose_digits(text) else value


def dumps(value: Any, **options: Any) -> str:
    """Strict JSON text: NaN and the infinities become null. `options` are those of `to_json`."""
    marking, given = _Marking(), {"inf_nan_mode": "null", **options}
    text = to_json(value, context=marking, **given).decode()
    return re.sub(f'"{marking.marker}([^"]*)"', r"\1", text) if marking.marker else text


def as_json(value: object) -> Any:
    """Plain JSON values, from which `as_type` makes an equal value again."""
    text = dumps(value, by_alias=True, round_trip=True, inf_nan_mode="constants")
    try:
        return loads(text, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(
            f"JSON cannot hold NaN, infinity or nesting beyond 200 levels ({error})."
        ) from None


def as_type(value: Any, kind: type[Value]) -> Value:
    # As text, since a strict model takes a date from a JSON string but not from a Python one.
    text = exact(dumps(value), kind)
    return TypeAdapter(kind).validate_json(text, by_alias=True, by_name=True)


def exact(text: str | bytes, kind: Any) -> str | bytes:
    """The same JSON, in a form from which pydantic reads a `Decimal` or an `int` of `kind` exactly.

    It would take a number that has a point through a float.
    """
    # What is wrong with a text is for validation to say.
    with suppress(ValueError, PydanticUserError):
        if may_lose_digits(text) and _has_numerals(value := loads(text)):
            adapter = kind if isinstance(kind, TypeAdapter) else TypeAdapter(kind)
            roots = [accepted_schema(adapter, by_alias=aliased) for aliased in (True, False)]
            return to_json(_exact(value, [SchemaPlace.of(root) for root in roots]))
    return text


def _has_numerals(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_numerals, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Numeral)


def _exact(value: Any, places: list[SchemaPlace]) -> Any:
    """`places` are where `value` stands in the schema with aliases, and in the one without."""
    if not _has_numerals(value):
        return value
    if isinstance(value, dict):
        return {k: _exact(v, [place.member(k) for place in places]) for k, v in value.items()}
    if isinstance(value, list):
        return [_exact(v, [place.item(n) for place in places]) for n, v in enumerate(value)]
    kinds = {str(part.get("format") or part.get("type")) for p in places for part in p.parts}
    if "decimal" in kinds and not kinds & {"number", "string"}:
        return value.text
    if "integer" in kinds and "number" not in kinds and abs(value) >= _EXACT_INTEGERS:
        number = Decimal(value.text)
        return int(number) if number == int(number) else value.text
    return value
