"""What a schema allows, in the terms that a grammar can spell. Every shape has some value."""

from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from ..expressions import checked_length
from ..regex import Pattern
from .quotes import QuoteSources

Scalar = str | int | float | Decimal | bool | None
# No reply gets this long, so a larger bound on a length is as good as none.
ENDLESS = 1_000_000


@dataclass(frozen=True, eq=False)
class Literals:
    values: tuple[Scalar, ...]


@dataclass(frozen=True, eq=False)
class Written:
    """Further `spellings`, in Lark, of an amount, a date or a time. Its value must be `strict`.

    In a string, an amount stands in one of the `frames`, which hold its currency and its sign. A
    number that has some may come as a string. `ruled_out` is a terminal for the plain values of the
    source that `strict` does not allow.
    """

    strict: "Number | String"
    spellings: str
    frames: tuple[tuple[str, str], ...] = ()
    minus_after: bool = False
    ruled_out: str = ""


@dataclass(frozen=True, eq=False)
class String:
    """With `sources`, it is a quote from one of them."""

    min_length: int = 0
    max_length: int | None = None
    patterns: tuple[Pattern, ...] = ()
    excluded_patterns: tuple[Pattern, ...] = ()
    excluded: tuple[str, ...] = ()
    sources: QuoteSources | None = None
    format: str | None = None
    written: Written | None = None


@dataclass(frozen=True, eq=False)
class Number:
    """From `low` to `high` inclusive, with at most so many `decimals`.

    `scientific` holds the bounds of the values that may also be written with an exponent.
    """

    low: Fraction
    high: Fraction
    decimals: int = 0
    step: Fraction | None = None
    scientific: tuple[Fraction, Fraction] | None = None
    whole: bool = True
    written: Written | None = None


@dataclass(frozen=True, eq=False)
class Array:
    """At least `needed` of the items in `fixed` places, then from `low` to `high` of `rest`."""

    fixed: tuple["Shape", ...] = ()
    needed: int = 0
    rest: "Shape | None" = None
    low: int = 0
    high: int | None = None


@dataclass(frozen=True, eq=False)
class DistinctArray:
    """From `low` to `high` of `values`, none twice."""

    values: tuple[Scalar, ...]
    low: int
    high: int


@dataclass(frozen=True)
class Tally:
    """How far a `CountedArray` has got: its length, and its matches of each `contains`."""

    length: int
    matches: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class CountedArray:
    """An automaton over items, for arrays that must contain something."""

    start: Tally
    moves: dict[Tally, list[tuple["Shape", Tally]]]
    final: frozenset[Tally]


@dataclass(frozen=True)
class Member:
    name: str
    value: "Shape"
    required: bool


@dataclass(frozen=True, eq=False)
class Object:
    """`members` in their order, then any of `extras`: from `low` to `high` entries in all."""

    members: tuple[Member, ...] = ()
    extras: tuple[tuple[String, "Shape"], ...] = ()
    low: int = 0
    high: int | None = None


@dataclass(frozen=True, eq=False)
class AnyOf:
    options: tuple["Shape", ...]


@dataclass(eq=False)
class Link:
    """Closes a cycle, so its target is set after it was handed out."""

    target: "Shape | None" = None


Leaf = Literals | String | Number | Array | DistinctArray | CountedArray | Object
Shape = Leaf | AnyOf | Link


def any_of(options: "list[Shape | None]") -> Shape | None:
    possible = [option for option in options if option is not None]
    return AnyOf(tuple(possible)) if len(possible) > 1 else next(iter(possible), None)


def leaves(shape: Shape) -> list[Leaf]:
    """The alternatives for the value itself, through all choices and links."""
    found: list[Leaf] = []
    seen: set[Shape] = set()
    stack = [shape]
    while stack:
        if (top := stack.pop()) in seen:
            continue
        seen.add(top)
        if isinstance(top, AnyOf):
            stack += reversed(top.options)
        elif not isinstance(top, Link):
            found.append(top)
        elif top.target is not None:
            stack.append(top.target)
    return found


def json_types(shape: Shape) -> set[str]:
    """The types that its values can have. An integer counts as a number."""
    names = {type(None): "null", bool: "boolean", str: "string", String: "string", Object: "object"}
    names |= dict.fromkeys((Array, DistinctArray, CountedArray), "array")
    parts = (leaf.values if isinstance(leaf, Literals) else (leaf,) for leaf in leaves(shape))
    return {names.get(type(value), "number") for values in parts for value in values}


def exactly(value: object) -> Shape:
    """Containers are taken apart, so that they share their terminals with other containers."""
    if isinstance(value, dict):
        return Object(tuple(Member(name, exactly(item), True) for name, item in value.items()))
    if isinstance(value, list):
        return Array(tuple(map(exactly, value)), needed=len(value))
    assert isinstance(value, Scalar)
    return Literals((value,))


def shortest_value(shape: Shape, known: dict[Shape, int]) -> int:
    """The length of the shortest value, without most punctuation and what lies beyond a cycle."""
    if shape in known:
        return known[shape]
    known[shape] = length = 1
    match shape:
        case Literals(values):
            sizes = [checked_length(len(str(value))) for value in values]
            length += min(sizes)
        case String():
            length += shape.min_length
        case AnyOf(options):
            length = min(shortest_value(option, known) for option in options)
        case Link(target) if target:
            length = shortest_value(target, known)
        case Array(fixed, needed, rest, low):
            length += sum([shortest_value(item, known) for item in fixed][:needed])
            length += low * shortest_value(rest, known) if rest else 0
        case CountedArray(_, moves):
            items = [
                shortest_value(item, known) for options in moves.values() for item, _ in options
            ]
            length += min(tally.length for tally in shape.final) * min(items, default=0)
        case Object(members, extras):
            for key, value in extras:
                checked_length(shortest_value(key, known) + shortest_value(value, known))
            for member in members:
                size = len(member.name) + shortest_value(member.value, known)
                length += size if member.required else 0
    known[shape] = checked_length(length)
    return length
