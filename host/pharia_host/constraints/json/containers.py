"""Lowers arrays and objects to shapes."""

import dataclasses
from collections.abc import Collection
from itertools import combinations, product
from typing import Protocol

import jsonschema_rs
from jsonschema_rs import CanonicalSchema, canonical

from pharia_skill.csi.subschemas import SchemaPlace, Table, table_at

from ..lark import GrammarError
from ..regex import Pattern
from .grammar import is_possible
from .numbers import integers
from .shapes import (
    ENDLESS,
    Array,
    CountedArray,
    DistinctArray,
    Literals,
    Member,
    Number,
    Object,
    Scalar,
    Shape,
    String,
    Tally,
    leaves,
)

_NOTES = frozenset({"title", "description", "default", "examples", "$comment", "deprecated"})


class Outline(SchemaPlace):
    """What the author of a schema wrote about one place in the value, beyond what it means.

    The canonical form keeps the meaning alone. A good reply also follows the order of the
    properties, and adds nothing that the author did not think of. Validity never depends on this.
    """

    @property
    def names_a_type(self) -> bool:
        return any("type" in part for part in self.parts)

    @property
    def declares_properties(self) -> bool:
        return bool(self.names)

    @property
    def invites_extras(self) -> bool:
        """`true` says no more than leaving the keyword out, and many generators write it."""
        given = (part.get("additionalProperties", False) for part in self.parts)
        return any(extras is not False and not _is_free(extras) for extras in given)

    def order(self, names: Collection[str]) -> list[str]:
        """`names` in the author's order, with the declared properties that may hold anything."""

        def fits(table: Table) -> bool:
            return all(name in names or _is_free(table[name]) for name in table)

        declared = [table_at(part, "properties") for part in self.parts]
        # In a union, the tables that do not fit are those of other branches.
        own = [name for table in declared if fits(table) for name in table]
        others = [name for table in declared for name in table if name in names]
        return list(dict.fromkeys([*own, *others, *names]))


def _is_free(schema: object) -> bool:
    return schema is True or (isinstance(schema, dict) and schema.keys() <= _NOTES)


# llguidance keeps the values that were used in 64 bits.
_MAX_DISTINCT = 64
_MAX_TALLIES = 1_000
_MAX_APART = 12
# The parser holds a few items for each optional property that could come next.
_MAX_OPTIONAL = 5_000


class Lowerer(Protocol):
    gaps: set[str]

    def lower(self, node: CanonicalSchema | None, outline: Outline) -> Shape | None: ...
    def meet(self, *nodes: CanonicalSchema | None) -> CanonicalSchema | None: ...
    def pattern(self, source: str) -> Pattern: ...
    def without(
        self, node: CanonicalSchema | None, other: CanonicalSchema, keyword: str
    ) -> CanonicalSchema | None: ...


def array(view: canonical.ArrayView, outline: Outline, lowering: Lowerer) -> Shape | None:
    low = view.min_items or 0
    high = None if (view.max_items or 0) > ENDLESS else view.max_items
    unique = view.distinctness == canonical.Distinctness.ALL_DISTINCT
    if view.distinctness == canonical.Distinctness.SOME_REPEATED:
        lowering.gaps.add("not")
    if view.contains:
        if unique:
            lowering.gaps.add("uniqueItems")
        tallies = max(low, high or 0, len(view.prefix_items)) + 1
        for wanted in view.contains:
            tallies *= 2 * (max(wanted.min_contains or 1, wanted.max_contains or 0) + 1)
        if tallies <= _MAX_TALLIES:
            return _counted(view, low, high, outline, lowering)
        lowering.gaps.add("contains")

    fixed: list[Shape] = []
    for index, node in enumerate(view.prefix_items[:high]):
        if (shape := lowering.lower(node, outline.item(index))) is None:
            high = index
            break
        fixed.append(shape)
    rest = None if high == len(fixed) else lowering.lower(view.items, outline.item(len(fixed)))
    if rest is None and low > len(fixed):
        return None
    if unique and rest and not fixed and (values := _few_values(rest)):
        most = min(len(values), ENDLESS if high is None else high)
        return DistinctArray(values, low, most) if low <= most else None
    if unique:
        lowering.gaps.add("uniqueItems")
    needed = min(low, len(fixed))
    return Array(tuple(fixed), needed, rest, low - needed, high and high - len(fixed))


def _few_values(shape: Shape) -> tuple[Scalar, ...]:
    values: list[Scalar] = []
    for leaf in leaves(shape):
        if isinstance(leaf, Literals):
            values += leaf.values
        elif isinstance(leaf, Number) and (listed := integers(leaf, _MAX_DISTINCT)):
            values += listed
        else:
            return ()
    # Python takes 1 and True for the same, and JSON does not.
    distinct = {(isinstance(value, bool), value): value for value in values}
    return tuple(distinct.values()) if len(distinct) <= _MAX_DISTINCT else ()


def _counted(
    view: canonical.ArrayView, low: int, high: int | None, outline: Outline, lowering: Lowerer
) -> CountedArray | None:
    """Each item either counts towards a `contains` or not, and the tally records it."""
    wanted = [
        (c.schema, 1 if c.min_contains is None else c.min_contains, c.max_contains)
        for c in view.contains
    ]
    places = [*view.prefix_items, view.items]
    kinds: list[list[tuple[Shape, tuple[int, ...]]]] = []
    for index, place in enumerate(places):
        kinds.append([])
        for counts in product((0, 1), repeat=len(wanted)):
            node = place
            for counted, (schema, _, most) in zip(counts, wanted, strict=True):
                if counted:
                    node = lowering.meet(node, schema)
                elif most is not None:
                    node = lowering.without(node, schema, "maxContains")
            if shape := lowering.lower(node, outline.item(index)):
                kinds[-1].append((shape, counts))

    longest = max(low, high or 0, len(places))
    start = Tally(0, (0,) * len(wanted))
    moves: dict[Tally, list[tuple[Shape, Tally]]] = {}
    waiting = [start]
    while waiting:
        if (tally := waiting.pop()) in moves:
            continue
        moves[tally] = []
        for shape, counts in (
            kinds[min(tally.length, len(places) - 1)] if tally.length != high else []
        ):
            sums = [
                (a + b, least, most)
                for a, b, (_, least, most) in zip(tally.matches, counts, wanted, strict=True)
            ]
            if all(most is None or count <= most for count, _, most in sums):
                matches = tuple(
                    min(count, least if most is None else most) for count, least, most in sums
                )
                waiting.append(Tally(min(tally.length + 1, longest), matches))
                moves[tally].append((shape, waiting[-1]))
    final = frozenset(
        tally
        for tally in moves
        if tally.length >= low
        and all(n >= w[1] for n, w in zip(tally.matches, wanted, strict=True))
    )
    return CountedArray(start, moves, final) if final else None


def object_(view: canonical.ObjectView | None, outline: Outline, lowering: Lowerer) -> Shape | None:
    """Without a `view`, any object will do."""
    terms = (
        _Terms()
        if view is None
        else _Terms(
            view.properties,
            view.pattern_properties,
            view.additional_properties,
            view.property_names,
            frozenset(view.required),
            view.min_properties or 0,
            None if (view.max_properties or 0) > ENDLESS else view.max_properties,
        )
    )
    if view is not None and view.violations:
        lowering.gaps.add("not")
    listed, open_names = _allowed_names(terms.names, lowering)
    is_allowed = (
        set(listed).__contains__
        if not open_names
        else _validator(terms.names).is_valid
        if terms.names
        else None
    )
    matchers = {regex: _validator({"pattern": regex}) for regex in terms.by_pattern}

    names = outline.order(dict.fromkeys([*terms.by_name, *sorted(terms.required), *listed]))
    members = []
    for name in names:
        nodes = [node for regex, node in terms.by_pattern.items() if matchers[regex].is_valid(name)]
        nodes += [terms.by_name[name]] if name in terms.by_name else []
        value = None
        if is_allowed is None or is_allowed(name):
            value = lowering.lower(lowering.meet(*nodes) or terms.other, outline.member(name))
        if value is not None:
            members.append(Member(name, value, name in terms.required))
        elif name in terms.required:
            return None
    if len(members) - len(terms.required) > _MAX_OPTIONAL:
        raise GrammarError(f"has an object with more than {_MAX_OPTIONAL:,} optional properties")

    # Small models ramble when they may invent keys, so they may only where the author meant it.
    invited = outline.invites_extras or len(members) < terms.low
    invited |= not (outline.declares_properties or members or terms.by_pattern)
    extras = _extras(terms, names, open_names, invited, outline.member(None), lowering)
    if not extras and len(members) < terms.low:
        return None
    if extras and terms.low > len(terms.required) + 1:
        # An invented key could come twice, and would count once.
        lowering.gaps.add("minProperties")
    return Object(tuple(members), extras, terms.low, terms.high)


@dataclasses.dataclass(frozen=True)
class _Terms:
    by_name: dict[str, CanonicalSchema] = dataclasses.field(default_factory=dict)
    by_pattern: dict[str, CanonicalSchema] = dataclasses.field(default_factory=dict)
    other: CanonicalSchema | None = None
    names: CanonicalSchema | None = None
    required: frozenset[str] = frozenset()
    low: int = 0
    high: int | None = None


def _allowed_names(
    names: CanonicalSchema | None, lowering: Lowerer
) -> tuple[list[str], list[String]]:
    """Those that can be listed, and the rest."""
    shape = lowering.lower(names, Outline({}, []))
    found = leaves(shape) if shape else []
    listed = [value for leaf in found if isinstance(leaf, Literals) for value in leaf.values]
    return [n for n in listed if isinstance(n, str)], [t for t in found if isinstance(t, String)]


def _extras(
    terms: _Terms,
    taken: list[str],
    open_names: list[String],
    invited: bool,
    outline: Outline,
    lowering: Lowerer,
) -> tuple[tuple[String, Shape], ...]:
    """One kind of entry for each set of patterns that a key can match."""
    patterns = {regex: lowering.pattern(regex) for regex in terms.by_pattern}
    sizes = range(0 if invited else 1, len(patterns) + 1 if len(patterns) <= 4 else 2)
    # A key is held apart from each pattern that it does not match, as long as that is cheap.
    apart = len(patterns) <= 4 or (
        len(patterns) <= _MAX_APART and not any(p.searches for p in patterns.values())
    )
    if not apart:
        lowering.gaps.add("patternProperties")
    extras = []
    for base, size in product(open_names, sizes):
        for matched in combinations(patterns, size):
            missed = tuple(p for regex, p in patterns.items() if apart and regex not in matched)
            key = dataclasses.replace(
                base,
                patterns=base.patterns + tuple(patterns[regex] for regex in matched),
                excluded_patterns=base.excluded_patterns + missed,
                excluded=base.excluded + tuple(taken),
            )
            if (key.patterns or key.excluded_patterns) and not is_possible(key):
                continue
            node = lowering.meet(*(terms.by_pattern[regex] for regex in matched)) or terms.other
            if value := lowering.lower(node, outline):
                extras.append((key, value))
    return tuple(extras)


def _validator(schema: CanonicalSchema | dict[str, str]) -> jsonschema_rs.Validator:
    document = schema if isinstance(schema, dict) else schema.to_json_schema()
    assert isinstance(document, (dict, bool))
    return jsonschema_rs.validator_for(document, validate_formats=True, offline=True)
