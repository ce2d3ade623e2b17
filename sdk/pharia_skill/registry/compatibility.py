"""What a new version of a skill would break for the callers of the old one.

The input must still take all that it took, and the output must give nothing that it could not give
before. Where two constraints cannot be compared, as with patterns, any change counts.
"""

import json
import math
from collections.abc import Iterator, Sized
from typing import Any, Literal

from ..csi.subschemas import Table, list_at, resolve, table_at
from ..tuning import Scorecard
from .artifact import SkillFacts

Side = Literal["input", "output"]
Gap = tuple[str, str | None]
"""A pointer, and a value there that only one schema allows. `None` means that the field is gone."""

_TYPES = {
    "null": "null",
    "boolean": "a boolean",
    "integer": "an integer",
    "number": "a number with a fraction",
    "string": "a string",
    "array": "a list",
    "object": "an object",
}
_TYPE_OF = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_BOUNDS = (
    *("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"),
    *("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"),
)
_ANY_KEY = {"type": "string"}
_INCOMPARABLE = (
    *("pattern", "format", "multipleOf", "uniqueItems", "contains"),
    *("patternProperties", "allOf", "not", "if", "then", "else"),
)


def breaks(old: SkillFacts, new: SkillFacts) -> list[str]:
    """A sentence for each. Schemas are compared only if both versions state them."""
    if old.component.kind != new.component.kind:
        kinds = [facts.component.kind.replace("_", " ") for facts in (old, new)]
        found = ["It was a {}, and is now a {}.".format(*kinds)]
    elif old.metadata and new.metadata:
        before, after = old.metadata, new.metadata
        found = schema_breaks("input", before.input_schema, after.input_schema)
        if before.output_schema:
            found += schema_breaks("output", before.output_schema, after.output_schema or {})
    else:
        found = []
    return [*found, *_score_breaks(old.scorecard, new.scorecard)]


def schema_breaks(side: Side, old: Table, new: Table) -> list[str]:
    given, taken = (old, new) if side == "input" else (new, old)
    change = "may no longer be" if side == "input" else "may now be"
    sentences = []
    for pointer, value in _Inclusion(side, given, taken).gaps(given, taken):
        place = f"The {side}'s {pointer}" if pointer else f"The {side}"
        sentences.append(f"{place} {change} {value}." if value else f"{place} is gone.")
    return list(dict.fromkeys(sentences))


def _score_breaks(old: Scorecard | None, new: Scorecard | None) -> Iterator[str]:
    if old is None:
        return
    if new is None:
        yield f"The tuning, which scored {old.after}, is gone."
        return
    if new.against_teacher and not old.against_teacher:
        yield f"The score was {old.score}, and is now only {new.score}."
    elif new.against_teacher == old.against_teacher and new.after.value < old.after.value:
        yield f"The score fell from {old.after} to {new.after}."
    if old.target and (new.target or 0) < old.target:
        now = f"{new.target:.1%}" if new.target else "none"
        yield f"The target for sure answers fell from {old.target:.1%} to {now}."


class _Inclusion:
    """Looks for values that a `given` schema allows and a `taken` one does not."""

    def __init__(self, side: Side, given: Table, taken: Table) -> None:
        self._side = side
        self._roots = given, taken
        self._known: dict[tuple[int, int], list[Gap]] = {}

    def gaps(self, given: object, taken: object) -> list[Gap]:
        if taken is True or taken == {}:
            return []
        key = id(given), id(taken)
        if key not in self._known:
            # A type that holds itself adds no gap by doing so.
            self._known[key] = []
            options = list(_alternatives(self._roots[1], taken))
            self._known[key] = [
                gap
                for one in _alternatives(self._roots[0], given)
                for gap in self._nearest(one, options)
            ]
        return self._known[key]

    def _nearest(self, given: Table, options: list[Table]) -> list[Gap]:
        kinds = {given["type"], "number"} if given["type"] == "integer" else {given["type"]}
        tried = [
            list(self._between(given, taken))
            for taken in options
            if taken["type"] in kinds
            and ("const" not in taken or taken["const"] == given.get("const", ...))
        ]
        if tried:
            return min(tried, key=len)
        if "const" in given:
            return [("", json.dumps(given["const"], ensure_ascii=False))]
        listed = any(taken["type"] in kinds for taken in options)
        return [("", _TYPES[given["type"]] + " other than the listed ones" * listed)]

    def _between(self, given: Table, taken: Table) -> Iterator[Gap]:
        for key, bound in taken.items():
            if key in _BOUNDS:
                fits = _keeps(given, key, bound)
            else:
                fits = key not in _INCOMPARABLE or given.get(key) == bound
            if not fits:
                yield "", f"{_TYPES[given['type']]} that fails {key} {json.dumps(bound)}"
        if given["type"] == "array":
            fixed = max(len(list_at(each, "prefixItems")) for each in (given, taken))
            for index in range(fixed + (given.get("maxItems", fixed + 1) > fixed)):
                step = str(index) if index < fixed else "*"
                yield from self._below(step, _item(given, index), _item(taken, index))
        elif given["type"] == "object":
            yield from self._members(given, taken)

    def _members(self, given: Table, taken: Table) -> Iterator[Gap]:
        gives, takes = table_at(given, "properties"), table_at(taken, "properties")
        old, new = (gives, takes) if self._side == "input" else (takes, gives)
        # Pydantic would ignore such an input in silence, which is a break too.
        yield from ((f"/{name}", None) for name in old if name not in new)
        # It writes every field of an output, required or not.
        if self._side == "input":
            for name in list_at(taken, "required"):
                if name not in list_at(given, "required"):
                    yield f"/{name}", "left out"
        others = taken.get("additionalProperties", True)
        for name, schema in gives.items():
            if name in takes or (self._side == "output" and others is not False):
                yield from self._below(name, schema, takes.get(name, others))
            elif self._side == "output":
                yield f"/{name}", "there, where no further field was allowed"
        if self.gaps(given.get("propertyNames", _ANY_KEY), taken.get("propertyNames", True)):
            yield "", "an object with other keys"
        if "additionalProperties" in given:
            further = given["additionalProperties"]
            yield from self._below("*", further, others)
            for name in new if self._side == "input" else ():
                if name not in old:
                    yield from self._below(name, further, new[name])
        elif self._side == "input" and others is False:
            yield "", "an object with further fields"

    def _below(self, step: str, given: object, taken: object) -> Iterator[Gap]:
        return ((f"/{step}{pointer}", value) for pointer, value in self.gaps(given, taken))


def _keeps(given: Table, key: str, bound: float) -> bool:
    """Whether all values of `given` keep to a bound, which it may state in another form."""
    sign, edge = (1, "Minimum") if "min" in key.lower() else (-1, "Maximum")
    value = given.get("const")
    if not key.endswith("imum"):
        size = given.get(key, 0 if sign > 0 else math.inf)
        return bool(sign * (len(value) if isinstance(value, Sized) else size) >= sign * bound)
    reached = value if isinstance(value, int | float) else given.get(edge.lower())
    if reached is not None and (
        sign * reached > sign * bound or (reached == bound and key.islower())
    ):
        return True
    excluded = given.get(f"exclusive{edge}")
    return excluded is not None and sign * excluded >= sign * bound


def _item(schema: Table, index: int) -> Any:
    fixed = list_at(schema, "prefixItems")
    return fixed[index] if index < len(fixed) else schema.get("items", True)


def _alternatives(root: Table, schema: object, via: tuple[str, ...] = ()) -> Iterator[Table]:
    """Schemas of one type or one value each, which together allow what `schema` does."""
    if schema is False:
        return
    rest = dict(schema) if isinstance(schema, dict) else {}
    if (reference := rest.pop("$ref", None)) is not None:
        if reference not in via:
            for one in _alternatives(root, resolve(root, reference), (*via, reference)):
                yield one | rest
    elif branches := rest.pop("anyOf", None) or rest.pop("oneOf", None):
        for branch in branches:
            yield from (one | rest for one in _alternatives(root, branch, via))
    elif "enum" in rest or "const" in rest:
        for value in rest.pop("enum", None) or [rest.get("const")]:
            kind = "null" if value is None else _TYPE_OF.get(type(value), "object")
            yield rest | {"type": kind} | ({} if value is None else {"const": value})
    else:
        stated = rest.get("type", list(_TYPES))
        kinds = [stated] if isinstance(stated, str) else stated
        yield from (rest | {"type": kind} for kind in kinds if kind in _TYPES)
