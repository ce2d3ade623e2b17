"""Metadata and filters in one form, so that both databases give a filter the same meaning.

A document's metadata becomes index terms: pairs of a key and a number. A condition becomes the
question whether the document has a term with some key and a number in some range.
"""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import assert_never

from pharia_skill.csi import document_index as csi
from pharia_skill.csi.document_index import JsonSerializable

from ..errors import InvalidRequest, TooLarge

MOST_VALUES = 100_000
MOST_CONDITIONS = 1024

Term = tuple[bytes, float]


@dataclass(frozen=True)
class Range:
    """The terms under `key` whose numbers lie from `low` to `high`."""

    key: bytes
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class RangeTest:
    """Whether a document has a term in any of the ranges or, if `negated`, in none."""

    ranges: Sequence[Range]
    negated: bool = False


Clause = Sequence[RangeTest]
"""Passed by a document that passes any of its tests."""


def terms_of(metadata: JsonSerializable) -> set[Term]:
    values = list(itertools.islice(_values(metadata, ""), MOST_VALUES + 1))
    if len(values) > MOST_VALUES:
        raise TooLarge(
            f"The metadata has more than {MOST_VALUES:,} fields, counting a list's item once as "
            "`a[0]` and once as `a[]`. Move the bulk of it into the text."
        )
    terms: set[Term] = set()
    for field, value in values:
        terms.add((_key(field, "present"), 0))
        if isinstance(value, (str, int, float)):
            terms.add((_key(field, "equal", value), 0))
        if isinstance(value, (int, float)) and not isinstance(value, bool):
            terms.add((_key(field, "number"), _number(value)))
        if isinstance(value, str) and (moment := _moment(value)):
            terms.add((_key(field, "time"), _microseconds(moment)))
    return terms


def clauses_of(filters: Sequence[csi.SearchFilter]) -> list[Clause]:
    """A document must pass all of the clauses."""
    if sum(max(len(given.value), 1) for given in filters) > MOST_CONDITIONS:
        raise TooLarge(f"A search's filters may hold at most {MOST_CONDITIONS:,} conditions.")
    clauses: list[Clause] = []
    for given in filters:
        tests = [
            RangeTest([_range(part.field, part.condition)], isinstance(part.condition, csi.IsNull))
            for part in given.value
        ]
        if isinstance(given, csi.With):
            clauses += [[test] for test in tests]
            continue
        # Where any one of many is asked for, a database can look for them all at once.
        ranges = [test.ranges[0] for test in tests if not test.negated]
        tests = [test for test in tests if test.negated] + ([RangeTest(ranges)] if ranges else [])
        if isinstance(given, csi.WithOneOf):
            clauses.append(tests)
        else:
            clauses += [[RangeTest(test.ranges, not test.negated)] for test in tests]
    return clauses


def _values(value: JsonSerializable, field: str) -> Iterator[tuple[str, JsonSerializable]]:
    """Each value that is not null, under every name that a filter can give it."""
    if value is not None:
        yield field, value
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _values(child, f"{field}.{name}" if field else name)
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from _values(child, f"{field}[{index}]")
            yield from _values(child, f"{field}[]")


def _range(field: str, condition: csi.FilterCondition) -> Range:
    if isinstance(condition, csi.IsNull):
        return Range(_key(field, "present"))
    if isinstance(condition, csi.EqualTo):
        return Range(_key(field, "equal", condition.value))
    if isinstance(condition.value, datetime):
        key, bound = _key(field, "time"), _microseconds(condition.value)
    elif math.isnan(condition.value):
        raise InvalidRequest(f"The filter on '{field}' compares with NaN. Give it a number.")
    else:
        key, bound = _key(field, "number"), condition.value
    match condition:
        case csi.GreaterThan() | csi.After():
            return Range(key, low=math.nextafter(bound, math.inf))
        case csi.GreaterThanOrEqualTo() | csi.AtOrAfter():
            return Range(key, low=bound)
        case csi.LessThan() | csi.Before():
            return Range(key, high=math.nextafter(bound, -math.inf))
        case csi.LessThanOrEqualTo() | csi.AtOrBefore():
            return Range(key, high=bound)
    assert_never(condition)


def _key(field: str, aspect: str, value: str | float | None = None) -> bytes:
    """Part of the stored format. A digest, because a database's index takes only short keys."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return hashlib.blake2b(json.dumps([field, aspect, value]).encode(), digest_size=16).digest()


def _number(value: float) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _moment(text: str) -> datetime | None:
    """An ISO 8601 date or time. One without an offset is in UTC."""
    if not re.match(r"\d{4}-\d\d-\d\d($|[Tt ])", text):
        return None
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _microseconds(moment: datetime) -> float:
    return float((moment - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1))
