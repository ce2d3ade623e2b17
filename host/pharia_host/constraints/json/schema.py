"""A JSON Schema as a constraint, and an estimate of what compiling it costs."""

import json
import math
from collections.abc import Sequence
from typing import Any

import jsonschema_rs
from jsonschema_rs import CanonicalSchema, canonical

from pharia_skill.csi.subschemas import Table, resolve, rewritten

from ..lark import GrammarError, Rules, TooComplex, is_satisfiable
from ..regex import is_plain_regex
from .check import BOUNDS, QUOTE, Extended, SchemaCheck, shortened, with_draft
from .conditions import MOST_ALTERNATIVES, Thinned
from .containers import Outline
from .grammar import JsonGrammar, allows
from .lowering import lower_schema
from .quotes import NothingToQuote, QuoteSources
from .shapes import AnyOf, Array, CountedArray, DistinctArray, Object, Shape, leaves

# If the canonical form cannot hold a schema, it is tried again without more and more of these.
_SET_ASIDE = (
    ("unevaluatedProperties", "unevaluatedItems"),
    ("not", "if", "contains", "dependentSchemas", "dependentRequired", "dependencies"),
    ("oneOf",),
    ("allOf",),
)


class Schema:
    """`shape` holds all of the schema but the keywords in `gaps`.

    Without `sources`, a quote is any string. If it `can_tighten`, then the replies that have
    `failed` it narrow its shape, so that the next does not fail in the same way.
    """

    is_loosened = False
    """Whether its grammar also allows spellings that are no JSON, or that break it."""

    def __init__(
        self,
        document: dict[str, Any],
        *,
        objects_only: bool = False,
        sources: QuoteSources | None = None,
        failed: Sequence[str] = (),
    ) -> None:
        self.check = SchemaCheck(document, sources, plain_size(document) is not None)
        extended = Extended(document)
        self.has_quotes = extended.has_quotes
        document = with_draft(extended.document)
        try:
            _ = self.check.validator  # Nothing else may meet a malformed schema.
            try:
                self._compile(document, MOST_ALTERNATIVES, objects_only, failed)
            except TooComplex:
                self._compile(document, 1, objects_only, failed)
        except (
            jsonschema_rs.ValidationError,
            jsonschema_rs.ReferencingError,
            canonical.CanonicalizationError,
        ) as error:
            raise GrammarError(_malformed(error)) from error

    def rule(self, rules: Rules) -> str:
        return JsonGrammar(rules).value(self.shape)

    def allows_property(self, name: str, value: object) -> bool:
        """Whether the schema has nothing against this one property, taken alone. It is quick."""
        if self.check.is_cheap:
            errors = self.check.validator.iter_errors({name: value})
            return not any(error.instance_path for error in errors)
        if isinstance(value, dict | list):
            return True
        objects = [leaf for leaf in leaves(self.shape) if isinstance(leaf, Object)]
        places = [m.value for leaf in objects for m in leaf.members if m.name == name]
        containers = Object | Array | CountedArray | DistinctArray
        scalars = (s for place in places for s in leaves(place) if not isinstance(s, containers))
        return not places or any(allows(scalar, json.dumps(value)) for scalar in scalars)

    def _compile(
        self, document: dict[str, Any], most: int, objects_only: bool, failed: Sequence[str]
    ) -> None:
        sources = self.check.sources
        thinned = Thinned(document, most, self.check.broken(failed))
        node, set_aside = _canonical(thinned.document)
        outline = Outline(document, [document, *[thinned.document] * bool(thinned.gaps)])
        shape, gaps = lower_schema(node, outline, sources)
        if shape is None and sources:
            raise NothingToQuote
        if shape is None:
            raise GrammarError(f"is unsatisfiable{_where_unsatisfiable(thinned.document)}")
        if objects_only:
            shape = AnyOf(tuple(leaf for leaf in leaves(shape) if isinstance(leaf, Object)))
            if not shape.options and sources:
                raise NothingToQuote
            if not shape.options:
                raise GrammarError('allows no object. Give it "type": "object"')
        self.shape: Shape = shape
        self.gaps = frozenset(thinned.gaps | set_aside | gaps)
        self.can_tighten = bool(thinned.gaps)
        rules = Rules()
        self.grammar = rules.lark(self.rule(rules))
        # It has passed without its sources, and they are slow to compile.
        if (failed or not sources) and not is_satisfiable(self.grammar):
            raise GrammarError("is unsatisfiable")


def _canonical(document: dict[str, Any]) -> tuple[CanonicalSchema, set[str]]:
    """The canonical form, and the keywords that had to be set aside to get it."""
    gaps: set[str] = set()
    for keywords in ((), *_SET_ASIDE):
        document = _without(document, keywords, gaps) if keywords else document
        node = jsonschema_rs.canonicalize(document, validate_formats=True, offline=True)
        if node.kind != canonical.CanonicalKind.RAW:
            return node, gaps
    raise TooComplex


def _without(document: Table, keywords: tuple[str, ...], found: set[str]) -> Table:
    """Adds to `found` those of the keywords that it had. A `oneOf` stays as an `anyOf`."""

    def strip(part: Table) -> Table:
        for keyword in part.keys() & keywords:
            found.add(keyword)
            value = part.pop(keyword)
            if keyword == "oneOf":
                part.setdefault("anyOf", value)
        return part

    return dict(rewritten(document, strip))


def _malformed(error: Exception) -> str:
    message = shortened(getattr(error, "message", None) or str(error))
    if "Retrieval is disabled" in str(error):
        return f"refers to something outside itself, which is never fetched: {message}"
    where = "".join(f"/{step}" for step in getattr(error, "instance_path", []))
    return f"is malformed{where and ' at ' + where}: {message}"


def _where_unsatisfiable(document: dict[str, Any]) -> str:
    pointers = canonical.find_unsatisfiable(document, validate_formats=True, offline=True)
    # `false` is how a schema forbids something, so it is never the mistake.
    causes = [
        p
        for p, why in pointers.items()
        if not isinstance(why, canonical.UnsatisfiableReason.Literal)
    ]
    deepest = max(causes, key=len, default="")
    return f": no value fits {deepest or 'it'}"


_MOST_PARTS = 600
_DEEPEST = 40
# What a regex costs, in parts.
_REGEX = 20
_TABLES = ("$defs", "definitions")
_NOTES = {
    *("$schema", "$comment", "title", "description", "default", "examples", "deprecated"),
    *("readOnly", "writeOnly", *_TABLES),
}
_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# None of these makes the canonical form combine two subschemas.
_KEYWORDS = {
    *("type", "enum", "const", "format", "pattern", "minLength", "maxLength", *_NUMBERS, *BOUNDS),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
    *("properties", "additionalProperties", "required"),
}


def plain_size(document: Table) -> int | None:
    """The count of a plain schema's parts, with its references written out.

    A plain schema is compiled and checked in time proportional to that. Any other gives `None`.
    """
    total = 0.0
    # Each part with its depth, and how often a value must hold it.
    waiting: list[tuple[Any, int, int]] = [(document, 0, 1)]
    while waiting:
        part, depth, copies = waiting.pop()
        if isinstance(part, bool):
            continue
        if not isinstance(part, dict) or depth > _DEEPEST:
            return None
        total += copies * _cost(part)
        if total > _MOST_PARTS:
            return None
        inner = []
        if "$ref" in part:
            is_local = str(part["$ref"]).startswith("#/")
            inner.append(resolve(document, part["$ref"]) if is_local else None)
        for key in ("anyOf", "prefixItems", "items", "additionalProperties"):
            inner += found if isinstance(found := part.get(key, []), list) else [found]
        for key in ("properties", *_TABLES):
            inner += found.values() if isinstance(found := part.get(key, {}), dict) else [None]
        copies *= max(1, int(part.get("minItems", 1)))
        waiting += ((child, depth + 1, copies) for child in inner)
    return math.ceil(total)


def _cost(part: Table) -> float:
    keywords = part.keys() - _NOTES
    if keywords in ({"$ref"}, {"anyOf"}):
        return 1
    if not keywords <= _KEYWORDS or not all(_is_modest(part.get(key, 0)) for key in _NUMBERS):
        return math.inf
    least = [part.get(key, 0) for key in ("minLength", "minItems")]
    if not all(type(count) is int and count >= 0 for count in least):
        return math.inf
    if "pattern" in part and (part.get("format") == QUOTE or not is_plain_regex(part["pattern"])):
        return math.inf
    regexes = len(keywords & {"format", "pattern", *BOUNDS})
    names = [part.get(key) for key in ("enum", "required")]
    listed = sum(len(values) for values in names if isinstance(values, list))
    return 1 + regexes * _REGEX + min(sum(least), 10**6) // 10 + listed // 10


def _is_modest(bound: object) -> bool:
    """The regex for a range grows with the square of its digits."""
    return isinstance(bound, int | float) and (not bound or 1e-20 < abs(bound) < 1e20)
