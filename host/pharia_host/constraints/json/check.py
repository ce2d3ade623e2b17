"""The final check of a value against the whole of its schema, our own formats included."""

import datetime
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import jsonschema_rs
from pydantic_core import SchemaError, SchemaValidator, core_schema

from pharia_skill.csi.subschemas import Table, rewritten

from ..lark import GrammarError
from .formats import CHECKS
from .numbers import number, numerals
from .quotes import QuoteSources

Location = tuple[str | int, ...]
"""The steps from the top of a schema to one of its parts."""


@dataclass(frozen=True)
class SchemaCheck:
    document: Table
    sources: QuoteSources | None
    is_cheap: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return SchemaCheck, (self.document, self.sources, self.is_cheap)

    @cached_property
    def validator(self) -> jsonschema_rs.Validator:
        extended = Extended(self.document)
        return jsonschema_rs.validator_for(
            with_draft(extended.document),
            formats=extended.checks(self.sources),
            validate_formats=True,
            offline=True,
        )

    def fault(self, text: str) -> str | None:
        try:
            self.validator.validate(json.loads(text, parse_constant=_no_constant))
        except jsonschema_rs.ValidationError as error:
            where = "".join(f"/{step}" for step in error.instance_path) or "the top level"
            return f"it breaks `{_keyword(error)}` at {where}: {shortened(error.message)}"
        except (ValueError, RecursionError) as error:
            return f"it is not JSON ({error})"
        return None

    def broken(self, texts: Iterable[str]) -> set[Location]:
        """What the texts break. For a missing property, its name is the last step."""
        errors: list[jsonschema_rs.ValidationError] = []
        for text in texts:
            with suppress(ValueError):
                errors += self.validator.iter_errors(json.loads(text))
        for error in errors:
            errors += (inner for branch in getattr(error.kind, "context", ()) for inner in branch)
        return {(*error.schema_path, getattr(error.kind, "property", "")) for error in errors}


def shortened(message: str) -> str:
    return message if len(message) <= 300 else f"{message[:150]} ... {message[-150:]}"


def _keyword(error: jsonschema_rs.ValidationError) -> str:
    steps: Iterator[str] = (step for step in reversed(error.schema_path) if isinstance(step, str))
    return next(steps, "false")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON number")


QUOTE = "quote"
RUST_REGEX = "regex "
"""Starts the name of a format that stands for a pattern, as pydantic reads it."""
BOUNDS = ("formatMinimum", "formatExclusiveMinimum", "formatMaximum", "formatExclusiveMaximum")

# In ECMA-262, the first is an error and nobody means the second.
_NOT_ECMA = re.compile(r"\A\(\?u\)|\[:\^?[a-z]+:\]")
_MAX_DIGITS = 100


def is_rust_pattern(pattern: object) -> bool:
    return isinstance(pattern, str) and bool(_NOT_ECMA.search(pattern) and _rust_check(pattern))


class Extended:
    """Rewrites what a schema says beyond the standard into terms that jsonschema-rs keeps.

    Its canonical form drops a keyword that it does not know, but carries any format along. So
    `document` means what the given one does, once a validator has the `checks`.
    """

    def __init__(self, document: Table) -> None:
        self.has_quotes = False
        self._checks: dict[str, Callable[[str], bool]] = {}
        self.document: Table = rewritten(document, self._rewrite)

    def checks(self, sources: QuoteSources | None) -> dict[str, Callable[[str], bool]]:
        return self._checks | ({QUOTE: sources.hold} if sources else {})

    def _rewrite(self, part: Table) -> Table:
        name = part.get("format")
        self.has_quotes |= name == QUOTE
        if isinstance(name, str) and name in CHECKS:
            self._checks[name] = CHECKS[name]
        further = []
        if is_rust_pattern(pattern := part.get("pattern")):
            check = _rust_check(pattern)
            assert check
            self._checks[format := RUST_REGEX + part.pop("pattern")] = check
            further.append({"format": format})
        if name in ("decimal", "date") and (bounds := {k: part[k] for k in BOUNDS if k in part}):
            further += ({"pattern": regex} for regex in _within(name, bounds))
        if further and isinstance(others := part.get("allOf", []), list):
            part["allOf"] = others + further
        return part


@lru_cache(maxsize=256)
def _rust_check(pattern: str) -> Callable[[str], bool] | None:
    with suppress(SchemaError):
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    return None


def _within(format: str, bounds: Table) -> list[str]:
    """Patterns that together hold a date or a decimal between its bounds."""
    try:
        if format == "date":
            return [_beyond(key, datetime.date.fromisoformat(day)) for key, day in bounds.items()]
        return [_decimals({key: Decimal(str(bound)) for key, bound in bounds.items()})]
    except (ArithmeticError, TypeError, ValueError):
        raise GrammarError(f"has a bound that is no ordinary {format}: {bounds}") from None


def _beyond(keyword: str, day: datetime.date) -> str:
    """Dates compare as their texts do, so the first digit that differs decides."""
    text = day.isoformat()
    options = [] if "Exclusive" in keyword else [text]
    for at, digit in enumerate(text):
        others = "".join(d for d in "0123456789" if (d > digit) == ("Minimum" in keyword))
        if digit != "-" and (others := others.replace(digit, "")):
            options.append(f"{text[:at]}[{others}]")
    return f"^(?:{'|'.join(options)})"


def _decimals(bounds: dict[str, Decimal]) -> str:
    if any(len(str(b)) > _MAX_DIGITS or abs(b.adjusted()) > _MAX_DIGITS for b in bounds.values()):
        raise ValueError
    # Of two bounds on one side, the tighter one counts.
    lows = [(bound, "Exclusive" in key) for key, bound in bounds.items() if "Minimum" in key]
    highs = [(bound, "Exclusive" not in key) for key, bound in bounds.items() if "Maximum" in key]
    low, above = max(lows) if lows else (None, False)
    high, at_most = min(highs) if highs else (None, True)
    shape = number(low, high, exclusive=(above, not at_most))
    return f"^{numerals(shape)}$" if shape else r"^[^\s\S]"


_DRAFTS = {
    "2020-12": "https://json-schema.org/draft/2020-12/schema",
    "2019-09": "https://json-schema.org/draft/2019-09/schema",
    "draft-07": "http://json-schema.org/draft-07/schema#",
    "draft-06": "http://json-schema.org/draft-06/schema#",
    "draft-04": "http://json-schema.org/draft-04/schema#",
}


def with_draft(document: dict[str, Any]) -> dict[str, Any]:
    """A schema that names no draft that we know gets the newest in which it is well-formed."""
    named = [uri for name, uri in _DRAFTS.items() if name in str(document.get("$schema"))]
    candidates = [document | {"$schema": uri} for uri in named + list(_DRAFTS.values())]
    return next(filter(jsonschema_rs.meta.is_valid, candidates), candidates[0])
