"""Sets aside the conditions of a schema that would make its canonical form explode.

That form is a union of plain alternatives. Each independent condition multiplies their number,
so forty rules of the kind "if this, then that" would give a trillion.
"""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

from pharia_skill.csi.subschemas import Table, list_at, resolve, table_at

from .check import Location

MOST_ALTERNATIVES = 64
# Each alternative repeats all the properties, so a wide object gets fewer.
_MOST_PROPERTIES = 1024
_MOST_PROPERTIES_IN_CASES = 4096
_FEWEST_ALTERNATIVES = 4

_DEPENDENCIES = ("dependentRequired", "dependentSchemas", "dependencies")
_UNIONS = ("anyOf", "oneOf")
_INNER_TABLES = ("properties", "patternProperties")
_INNER = ("items", "prefixItems", "additionalItems", "additionalProperties", "contains")


class Thinned:
    """`document` lacks the conditions that did not fit, and `gaps` names their keywords.

    Where one of those is among the `broken`, what it would demand is demanded in any case.
    """

    def __init__(self, document: Table, most: int, broken: Collection[Location] = ()) -> None:
        self.gaps: set[str] = set()
        self.dropped = 0
        self.most = most
        self._whole = document
        self._broken = {
            tuple(map(str, at[:length])) for at in broken for length in range(len(at) + 1)
        }
        self._counted: dict[int, int] = {}
        self.document: Table = self.value(document, (), most)

    def value(self, schema: Any, at: Location, most: int) -> Any:
        """A schema that speaks of a value of its own, which may have `most` alternatives."""
        if isinstance(schema, list):
            return [self.value(part, (*at, index), most) for index, part in enumerate(schema)]
        return _Conjunction(self, most).thin(schema, at) if isinstance(schema, dict) else schema

    def is_broken(self, at: Location) -> bool:
        return tuple(map(str, at)) in self._broken

    def target(self, schema: Table) -> object:
        return resolve(self._whole, schema.get("$ref"))

    def alternatives(self, schema: object) -> int:
        """An estimate, for the schema as it is given."""
        if not isinstance(schema, dict):
            return 1
        if id(schema) not in self._counted:
            self._counted[id(schema)] = 1
            counts = [self.alternatives(part) for part in list_at(schema, "allOf")]
            counts += (self.of_union(list_at(schema, key)) for key in _UNIONS)
            counts += (1 + self.alternatives(then) for _, _, then in _dependencies(schema))
            counts += [self.alternatives(self.target(schema)), self.of_rule(schema)]
            counts += [self.of_negation(schema.get("not"))]
            self._counted[id(schema)] = math.prod(counts)
        return self._counted[id(schema)]

    def of_union(self, branches: list[Any]) -> int:
        return max(1, sum(map(self.alternatives, branches)))

    def of_rule(self, schema: Table) -> int:
        if "if" not in schema:
            return 1
        met = self.alternatives(schema["if"]) * self.alternatives(schema.get("then"))
        return met + self.of_negation(schema["if"]) * self.alternatives(schema.get("else"))

    def of_negation(self, schema: object) -> int:
        """A value can fail at any one of the properties that the schema names."""
        if not isinstance(schema, dict):
            return 1
        names = {*table_at(schema, "properties"), *map(str, list_at(schema, "required"))}
        branches = [*list_at(schema, "anyOf"), *list_at(schema, "oneOf")]
        parts = sum(map(self.of_negation, list_at(schema, "allOf")))
        return max(1, len(names) + parts) * math.prod(map(self.of_negation, branches))


class _Conjunction:
    """The conditions that hold for one value, which are kept in their order while they fit."""

    def __init__(self, thinned: Thinned, most: int) -> None:
        self._thinned, self._most = thinned, most
        self._product = 1
        self._cases = Counter[str]()
        self._parts: list[tuple[Table, Location]] = []
        self._dropped: list[object] = []
        self._demanded: list[Any] = []
        self._written_out: set[Location] = set()

    def thin(self, schema: Table, at: Location) -> Table:
        thinned, kept = self._thinned, self._conditions(schema, at)
        # What lies inside a value is written out once for each of its alternatives.
        most = max(1, self._most // self._count())
        for part, where in self._parts:
            for key in (*_INNER_TABLES, "$defs", "definitions"):
                room = most if key in _INNER_TABLES else thinned.most
                if table := table_at(part, key):
                    part[key] = {
                        name: thinned.value(inner, (*where, key, name), room)
                        for name, inner in table.items()
                    }
            for key in part.keys() & {*_INNER}:
                part[key] = thinned.value(part[key], (*where, key), most)
        if offered := self._offered():
            self._demanded.append({"properties": offered})
        if self._demanded:
            kept["allOf"] = [*list_at(kept, "allOf"), *self._demanded]
        return kept

    def _conditions(self, schema: Table, at: Location) -> Table:
        thinned, kept = self._thinned, dict(schema)
        self._parts.append((kept, at))
        if (target := thinned.target(kept)) and not self._fits_one(thinned.alternatives(target)):
            self._write_out(kept.pop("$ref"), target)
        for key in _UNIONS:
            if list_at(kept, key):
                self._union(kept, key, at)
        if "if" in kept and not self._rule_fits(kept):
            outcomes = {key: kept.pop(key) for key in ("then", "else") if key in kept}
            self._drop("if", kept.pop("if"), *outcomes.values())
            self._demanded += (
                thinned.value(outcome, (*at, key), 1)
                for key, outcome in outcomes.items()
                if thinned.is_broken((*at, key))
            )
        if "not" in kept and not self._fits(thinned.of_negation(kept["not"])):
            self._drop("not")
            del kept["not"]
        kept |= {key: dict(kept[key]) for key in _DEPENDENCIES if table_at(kept, key)}
        for key, name, then in _dependencies(schema):
            if not self._fits(1 + thinned.alternatives(then)):
                self._drop(key, then)
                # A list is broken at a name that is missing, and a schema at its own.
                given = kept[key].pop(name)
                steps = given if isinstance(given, list) else [name]
                if any(thinned.is_broken((*at, key, step)) for step in steps):
                    self._demanded.append(thinned.value(then, (*at, key, name), 1))
        if parts := list_at(kept, "allOf"):
            kept["allOf"] = [
                self._conditions(part, (*at, "allOf", index)) if isinstance(part, dict) else part
                for index, part in enumerate(parts)
            ]
        return kept

    def _write_out(self, reference: str, target: object) -> None:
        """So that the conditions behind a reference are kept or dropped one by one."""
        at = tuple(unquote(reference).split("/")[1:])
        if isinstance(target, dict) and reference.startswith("#/") and at not in self._written_out:
            self._written_out.add(at)
            self._demanded.append(self._conditions(target, at))
        elif at not in self._written_out:
            self._drop("$ref", target)

    def _union(self, kept: Table, key: str, at: Location) -> None:
        thinned = self._thinned
        before, room = thinned.dropped, max(1, self._most // self._count())
        if not self._fits_one(thinned.of_union(kept[key])):
            self._drop(key, *kept.pop(key))
            return
        kept[key] = thinned.value(kept[key], (*at, key), room)
        if key == "oneOf" and thinned.dropped > before:
            # Branches that have lost a condition may now overlap.
            thinned.gaps.add(key)
            self._demanded.append({"anyOf": kept.pop(key)})

    def _rule_fits(self, rule: Table) -> bool:
        """Rules that each ask for another value of one property add up, and do not multiply."""
        count = self._thinned.of_rule(rule)
        if count > 2 or (name := _switch(rule["if"])) is None:
            return self._fits(count)
        # In place of the cases so far, there is one more.
        before = self._cases.pop(name, 0)
        most = min(self._most, _MOST_PROPERTIES_IN_CASES // self._width())
        alone = self._count() == 1 and before + 2 <= most
        fits = alone or self._has_room(before + 2)
        self._cases[name] = before + fits
        return fits

    def _fits_one(self, count: int) -> bool:
        """Alone, a union or a reference multiplies nothing, and its own parts are thinned."""
        if self._count() > 1:
            return self._fits(count)
        self._product *= count
        return True

    def _fits(self, count: int) -> bool:
        fits = self._has_room(count)
        self._product *= count if fits else 1
        return fits

    def _has_room(self, count: int) -> bool:
        most = min(self._most, max(_FEWEST_ALTERNATIVES, _MOST_PROPERTIES // self._width()))
        return count == 1 or self._count() * count <= most

    def _width(self) -> int:
        return len(table_at(self._parts[0][0], "properties")) or 1

    def _count(self) -> int:
        return self._product * math.prod(1 + cases for cases in self._cases.values())

    def _drop(self, keyword: str, *schemas: object) -> None:
        self._thinned.gaps.add(keyword)
        self._thinned.dropped += 1
        self._dropped += schemas

    def _offered(self) -> Table:
        """A reply has only the properties that are declared, so those must not go with a rule."""
        declared = {name for part, _ in self._parts for name in table_at(part, "properties")}
        options: dict[str, list[Any]] = {}
        seen: set[int] = set()
        for schema in self._dropped:
            if isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                self._dropped += (
                    part for key in ("allOf", *_UNIONS) for part in list_at(schema, key)
                )
                self._dropped += [self._thinned.target(schema), *map(schema.get, ("then", "else"))]
                for name in list_at(schema, "required"):
                    options.setdefault(name, [])
                for name, part in table_at(schema, "properties").items():
                    options.setdefault(name, []).append(part)
        return {
            name: self._thinned.value({"anyOf": parts}, ("",), 1) if parts else {}
            for name, parts in options.items()
            if name not in declared
        }


def _switch(condition: object) -> str | None:
    """The property, if all that a condition does is to compare one with a constant."""
    if isinstance(condition, dict) and condition.keys() <= {"type", "properties", "required"}:
        match list(table_at(condition, "properties").items()):
            case [(name, {"const": _} | {"enum": [_]})]:
                return name if list_at(condition, "required") in ([], [name]) else None
    return None


def _dependencies(schema: Table) -> list[tuple[str, str, object]]:
    """Each one's keyword, the property that sets it off, and the schema that then applies."""
    return [
        (key, name, {"required": then} if isinstance(then, list) else then)
        for key in _DEPENDENCIES
        for name, then in table_at(schema, key).items()
    ]
