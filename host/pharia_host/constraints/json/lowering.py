"""From the canonical form of a schema to shapes.

jsonschema-rs has by then rewritten `allOf`, `oneOf`, `not`, `if` and the dependencies into plain
unions wherever it could. What no shape can hold is left out and noted in `gaps`.
"""

import dataclasses
import math
from contextlib import suppress
from fractions import Fraction
from functools import cache, reduce

from jsonschema_rs import CanonicalSchema, canonical

from ..lark import TooComplex
from ..regex import Pattern
from . import containers
from .check import QUOTE, RUST_REGEX
from .containers import Outline
from .formats import ENCODINGS, FORMATS, LOOSE_FORMATS
from .grammar import is_possible, within_reach
from .numbers import enforceable, exact, integers, number
from .quotes import QuoteSources
from .shapes import (
    ENDLESS,
    AnyOf,
    Array,
    Link,
    Literals,
    Object,
    Shape,
    String,
    any_of,
    exactly,
    shortest_value,
)

_MAX_RECURSION = 16
_MAX_UNROLLED = 150
_MAX_SHAPES = 100_000
_MAX_LISTED_NUMBERS = 2_000
_MAX_RIVALS = 16
# Combinations that the canonical form has left as they are.
_OPEN = (
    canonical.CanonicalKind.ALL_OF,
    canonical.CanonicalKind.ONE_OF,
    canonical.CanonicalKind.NOT,
)


def lower_schema(
    node: CanonicalSchema, outline: Outline, sources: QuoteSources | None
) -> tuple[Shape | None, set[str]]:
    """The schema's shape, and the keywords that it leaves out."""
    lowering = _Lowering(sources)
    shape = lowering.lower(node, outline)
    if shape:
        shortest_value(shape, {})
    # A small model never leaves a loop that it may stay in, so recursion is unrolled to an end.
    if lowering.recurs and lowering.size <= _MAX_UNROLLED:
        with suppress(RecursionError):
            shape = _Lowering(sources, _MAX_RECURSION).lower(node, outline) or shape
    return shape, lowering.gaps


class _Lowering:
    def __init__(self, sources: QuoteSources | None, max_recursion: int | None = None) -> None:
        self.gaps: set[str] = set()
        self.size = 0
        self.recurs = False
        self.anything = _anything()
        self._sources = sources
        self._max_recursion = max_recursion
        self._links: dict[tuple[CanonicalSchema, int], Link | None] = {}
        self._path: list[CanonicalSchema] = []

    def lower(self, node: CanonicalSchema | None, outline: Outline) -> Shape | None:
        """`None` if no value fits. As a `node`, it stands for the schema that allows anything."""
        self._spend()
        match view := node.view() if node is not None else canonical.TrueView:
            case canonical.FalseView():
                return None
            case canonical.ConstView(value):
                return exactly(value)
            case canonical.EnumView(values):
                scalars = tuple(v for v in values if not isinstance(v, (dict, list)))
                nested = [exactly(v) for v in values if isinstance(v, (dict, list))]
                return any_of([Literals(scalars) if scalars else None, *nested])
            case canonical.MultiTypeView(types):
                return any_of([self._of_type(name, outline) for name in types])
            case canonical.TypedGroupView(_, body):
                return self.lower(body, outline)
            case canonical.StringView():
                return self._string(view)
            case canonical.IntegerView() | canonical.NumberView():
                return self._number(view)
            case canonical.ArrayView():
                return containers.array(view, outline, self)
            case canonical.ObjectView():
                return containers.object_(view, outline, self)
            case canonical.AnyOfView(branches):
                return self._union(branches, outline)
            case (
                canonical.ReferenceView()
                | canonical.AllOfView()
                | canonical.OneOfView()
                | canonical.NotView()
            ):
                assert node is not None
                return self._linked(node, outline)
            case canonical.RawView():
                self.gaps.add("schema")
        return self._of_type("object", outline) if outline.declares_properties else self.anything

    def meet(self, *nodes: CanonicalSchema | None) -> CanonicalSchema | None:
        """The intersection or, failing that, the first of `nodes`."""
        given = [node for node in nodes if node is not None]
        try:
            return reduce(CanonicalSchema.intersect, given) if given else None
        except canonical.CanonicalizationError:
            self.gaps.add("allOf")
            return given[0]

    def without(
        self, node: CanonicalSchema | None, other: CanonicalSchema, keyword: str
    ) -> CanonicalSchema | None:
        """The difference or, failing that, `node`."""
        with suppress(canonical.CanonicalizationError):
            other = _resolved(other)
            rest = other.negate() if node is None else _resolved(node).subtract(other)
            if rest.kind not in _OPEN:
                return rest
        self.gaps.add(keyword)
        return node

    def pattern(self, source: str, *, rust: bool = False) -> Pattern:
        pattern = Pattern(source, rust=rust)
        if not pattern.exact:
            self.gaps.add("pattern")
        return pattern

    def _union(self, branches: list[CanonicalSchema], outline: Outline) -> Shape | None:
        # With no `type`, `properties` allows every value that is no object. Nobody means that.
        meant = [b for b in branches if b.kind != canonical.CanonicalKind.MULTI_TYPE]
        narrow = len(meant) < len(branches) and not outline.names_a_type
        shape = any_of([self.lower(branch, outline) for branch in meant]) if narrow else None
        return shape or any_of([self.lower(branch, outline) for branch in branches])

    def _linked(self, node: CanonicalSchema, outline: Outline) -> Shape | None:
        """A reference, or a combination with one, which may lead back to itself."""
        self.recurs |= node in self._path
        depth = 0
        if self._max_recursion is not None:
            depth = len(self._path) + 1 - len({*self._path, node})
            if depth >= self._max_recursion:
                return None
        if (key := (node, depth)) not in self._links:
            self._links[key] = link = Link()
            self._path.append(node)
            link.target = self._all_of([node], [], outline)
            self._path.pop()
            if link.target is None:
                self._links[key] = None
        return self._links[key]

    def _all_of(
        self,
        wanted: list[CanonicalSchema],
        banned: list[tuple[CanonicalSchema, str]],
        outline: Outline,
    ) -> Shape | None:
        """The values that fit all that is `wanted`, and nothing that a keyword has `banned`."""
        self._spend()
        for at, node in enumerate(wanted):
            others = wanted[:at] + wanted[at + 1 :]
            match node.view():
                case canonical.ReferenceView():
                    return self._all_of([*others, _resolved(node)], banned, outline)
                case canonical.AllOfView(branches):
                    return self._all_of(others + branches, banned, outline)
                case canonical.NotView(inner):
                    return self._all_of(others, [*banned, (inner, "not")], outline)
                case canonical.OneOfView(branches):
                    rivals = [(branch, "oneOf") for branch in branches]
                    if len(rivals) > _MAX_RIVALS:
                        self.gaps.add("oneOf")
                        rivals = []
                    return any_of(
                        [
                            self._all_of(
                                [*others, branch], banned + rivals[:n] + rivals[n + 1 :], outline
                            )
                            for n, branch in enumerate(branches)
                        ]
                    )
        joined = self.meet(*wanted)
        if joined is not None and joined.kind in _OPEN:
            self.gaps.add("allOf")
            joined = wanted[0]
        for other, keyword in banned:
            joined = self.without(joined, other, keyword)
        return self.lower(joined, outline)

    def _spend(self) -> None:
        self.size += 1
        if self.size > _MAX_SHAPES:
            raise TooComplex(f"is too large: it unfolds to more than {_MAX_SHAPES:,} parts")

    def _of_type(self, name: str, outline: Outline) -> Shape | None:
        match name:
            case "null":
                return Literals((None,))
            case "boolean":
                return Literals((True, False))
            case "string":
                return String()
            case "array":
                return Array(rest=self.lower(None, outline.item(0)))
            case "object":
                return containers.object_(None, outline, self)
        return number(integer=name == "integer")

    def _string(self, view: canonical.StringView) -> String | None:
        known = [FORMATS[name] for name in view.formats if name in FORMATS]
        known += [ENCODINGS[name] for name in view.content_encodings if name in ENCODINGS]
        if LOOSE_FORMATS.intersection(view.formats) or view.excluded_formats:
            self.gaps.add("format")
        if view.content_media_types or set(view.content_encodings) - ENCODINGS.keys():
            self.gaps.add("contentMediaType")
        sources = self._sources if QUOTE in view.formats else None
        if sources and not sources.has_word(view.max_length):
            return None
        rules = [*view.patterns, *view.excluded_patterns, *view.excluded, *view.formats]
        if sources and rules != [QUOTE]:
            # They speak of the sources' own characters.
            sources = dataclasses.replace(sources, exact=True)
        rust = [
            self.pattern(name.removeprefix(RUST_REGEX), rust=True)
            for name in view.formats
            if name.startswith(RUST_REGEX)
        ]
        text = String(
            view.min_length or 0,
            None if (view.max_length or 0) > ENDLESS else view.max_length,
            (*map(self.pattern, view.patterns), *rust),
            tuple(map(self.pattern, view.excluded_patterns)),
            tuple(view.excluded),
            sources,
        )
        if (lighter := within_reach(text)) is not text:
            self.gaps.add("pattern")
            text = lighter
        if known:
            formats = tuple(map(_format, known))
            name = next((name for name in view.formats if name in FORMATS), None)
            formatted = dataclasses.replace(text, patterns=text.patterns + formats, format=name)
            if is_possible(formatted):
                return formatted
            # Our regexes leave out the rare values of a format, and one of those may fit.
            self.gaps.add("format")
        narrow_quote = sources and text.min_length > 1
        if not (text.patterns or text.excluded_patterns or narrow_quote) or is_possible(text):
            return text
        if all(pattern.exact for pattern in text.excluded_patterns):
            return None
        return dataclasses.replace(text, excluded_patterns=())

    def _number(self, view: canonical.IntegerView | canonical.NumberView) -> Shape | None:
        step = reduce(_common_multiple, map(exact, view.multiple_of), Fraction(0)) or None
        banned = [exact(divisor) for divisor in view.not_multiple_of]
        if isinstance(view, canonical.IntegerView):
            shape = number(view.minimum, view.maximum, integer=True, step=step)
        else:
            exclusive = (view.exclusive_minimum, view.exclusive_maximum)
            whole = not view.excludes_integers and 1 not in banned
            banned = [divisor for divisor in banned if whole or divisor.denominator > 1]
            shape = number(view.minimum, view.maximum, exclusive=exclusive, step=step, whole=whole)
        if shape and banned and (listed := integers(shape, _MAX_LISTED_NUMBERS)):
            left = tuple(n for n in listed if all(n % divisor for divisor in banned))
            return Literals(left) if left else None
        if shape and (banned or (shape.step and not shape.whole)):
            self.gaps.add("not")
        if shape is None:
            return None
        spelled, all_multiples = enforceable(shape)
        self.gaps.update(() if all_multiples else ("multipleOf",))
        return spelled


@cache
def _format(regex: str) -> Pattern:
    return Pattern(regex, whole=True)


def _anything() -> Shape:
    numbers = number()
    assert numbers is not None
    scalars = (Literals((None, True, False)), String(), numbers)
    value = AnyOf(scalars)
    for _ in range(_MAX_RECURSION):
        value = AnyOf((*scalars, Array(rest=value), Object(extras=((String(), value),))))
    return value


def _resolved(node: CanonicalSchema) -> CanonicalSchema:
    view = node.view()
    target = node.definition(view.uri) if isinstance(view, canonical.ReferenceView) else None
    return node if target is None else target


def _common_multiple(a: Fraction, b: Fraction) -> Fraction:
    if not a:
        return b
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))
