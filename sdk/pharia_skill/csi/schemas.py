"""The JSON Schema of what a type really accepts.

pydantic's own is meant as documentation. Enforced, it would demand a zone of every `datetime`,
allow any text as a `Decimal`, and let a union's tag be left out. Where JSON Schema cannot say what
a type accepts, the schema stays loose, and validation has the last word.
"""

import functools
import json
import operator
import re
import sys
import typing
from collections.abc import Mapping
from decimal import Decimal
from types import UnionType
from typing import Any, get_args, get_origin

import typing_extensions
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import CoreSchema, core_schema

from .subschemas import SchemaPlace, Table, subschemas

# Each bound by its name in pydantic, for a number, and for a string that has a format.
_BOUNDS = (
    ("ge", "minimum", "formatMinimum"),
    ("gt", "exclusiveMinimum", "formatExclusiveMinimum"),
    ("le", "maximum", "formatMaximum"),
    ("lt", "exclusiveMaximum", "formatExclusiveMaximum"),
)
# What Rust's regexes, which pydantic uses, read otherwise than JSON Schema's.
_RUST_DIFFERS = re.compile(r"\\[wWdDsSbB]|\[[^\]]*(\[|&&|--|~~)")
_PYTHON_CLASSES = {"w": r"\p{L}\p{N}_", "d": r"\p{Nd}"}
_PYTHON_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
_TRIMMED = r"^\S([\s\S]*\S)?$"
_INTEGER = "(0|[1-9][0-9]{0,18})"
_REAL = _INTEGER + r"(\.[0-9]{1,17})?(e[+-]?[0-9]{1,2})?"


def accepted_schema(adapter: TypeAdapter[Any], *, by_alias: bool = True) -> Table:
    return adapter.json_schema(by_alias=by_alias, schema_generator=_Accepted)


def readable(kind: Any, within: tuple[Any, ...] = ()) -> Any:
    """`kind` with each `TypedDict` from `typing_extensions`, as pydantic needs before 3.12."""
    if sys.version_info >= (3, 12) or kind in within:
        return kind
    if typing.is_typeddict(kind):
        fields = {}
        for name, hint in typing.get_type_hints(kind, include_extras=True).items():
            if get_origin(hint) not in (typing.Required, typing.NotRequired):
                mark: Any = (
                    typing.Required if name in kind.__required_keys__ else typing.NotRequired
                )
                hint = mark[hint]
            fields[name] = readable(hint, (*within, kind))
        make: Any = typing_extensions.TypedDict
        twin = make(kind.__name__, fields)
        twin.__doc__ = kind.__doc__
        return twin
    parts = tuple(readable(part, within) for part in get_args(kind))
    if all(map(operator.is_, parts, get_args(kind))):
        return kind
    if (origin := get_origin(kind)) is UnionType:
        return functools.reduce(operator.or_, parts)
    return origin[parts if len(parts) > 1 else parts[0]]


def has_quotes(schema: Table) -> bool:
    return any(part.get("format") == "quote" for part in subschemas(schema))


class _Accepted(GenerateJsonSchema):
    def generate(self, schema: CoreSchema, mode: JsonSchemaMode = "validation") -> Table:
        document = super().generate(schema, mode)
        for part in list(subschemas(document)):
            _require_tags(part, document)
            if part.get("format") == "email":
                part["format"] = "idn-email"
        return document

    def str_schema(self, schema: core_schema.StringSchema) -> Table:
        described = super().str_schema(schema)
        patterns = []
        if pattern := schema.get("pattern"):
            engine = schema.get("regex_engine", self._config.regex_engine)
            is_rust = isinstance(pattern, str) and engine != "python-re"
            patterns.append(_from_rust(str(pattern)) if is_rust else _from_python(pattern))
        if schema.get("ascii_only"):
            patterns.append(r"^[\x00-\x7f]*$")
        # It is stripped before it is checked, so spaces must not count towards passing.
        strips = schema.get("strip_whitespace", self._config.str_strip_whitespace)
        if strips and described.get("minLength"):
            patterns.append(_TRIMMED)
        if patterns:
            described["pattern"] = patterns[0]
        if patterns[1:]:
            described["allOf"] = [{"pattern": further} for further in patterns[1:]]
        return described

    def chain_schema(self, schema: core_schema.ChainSchema) -> Table:
        """A pattern on a quote is a later step, which pydantic's schema leaves out."""
        described = super().chain_schema(schema)
        for step in schema["steps"][1:] if described.get("format") == "quote" else ():
            described = self.generate_inner(step) | described
        return described

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> Table:
        """A string, since a JSON number is read as a float and loses digits."""
        described = {"type": "string", "format": "decimal", **_format_bounds(schema)}
        places = schema.get("decimal_places")
        if pattern := _digits(schema.get("max_digits"), places, schema.get("multiple_of")):
            described["pattern"] = pattern
        return described

    def date_schema(self, schema: core_schema.DateSchema) -> Table:
        return super().date_schema(schema) | _format_bounds(schema)

    def time_schema(self, schema: core_schema.TimeSchema) -> Table:
        return {"type": "string", "format": "iso-time"}

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> Table:
        formats: dict[object, str] = {None: "iso-date-time", "naive": "date-time-local"}
        return {"type": "string", "format": formats.get(schema.get("tz_constraint"), "date-time")}

    def timedelta_schema(self, schema: core_schema.TimedeltaSchema) -> Table:
        return {"type": "string", "format": "iso-duration"}

    def complex_schema(self, schema: core_schema.ComplexSchema) -> Table:
        return {"type": "string", "pattern": f"^-?{_REAL}(j|[+-]{_REAL}j)?$"}

    def url_schema(self, schema: core_schema.UrlSchema) -> Table:
        return super().url_schema(schema) | {"format": "whatwg-url"} | _schemes(schema)

    def multi_host_url_schema(self, schema: core_schema.MultiHostUrlSchema) -> Table:
        return super().multi_host_url_schema(schema) | _schemes(schema)

    def set_schema(self, schema: core_schema.SetSchema) -> Table:
        return self._with_repeats(super().set_schema(schema))

    def frozenset_schema(self, schema: core_schema.FrozenSetSchema) -> Table:
        return self._with_repeats(super().frozenset_schema(schema))

    def dict_schema(self, schema: core_schema.DictSchema) -> Table:
        described = super().dict_schema(schema)
        if "keys_schema" not in schema:
            return described
        if by_pattern := described.pop("patternProperties", None):
            (described["additionalProperties"],) = by_pattern.values()
        keys = self.generate_inner(schema["keys_schema"])
        if (names := self._as_key(keys)) is not None:
            described["propertyNames"] = names
        return described

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> Table:
        described = super().tagged_union_schema(schema)
        # A function picks the member, so a value may well fit two of them.
        return described if "discriminator" in described else {"anyOf": described["oneOf"]}

    def _with_repeats(self, described: Table) -> Table:
        """A set takes an item twice. Forbidding it pays only where the decoder can see to it."""
        if described.get("minItems", 0) < 2 and "enum" not in self._resolved(described["items"]):
            del described["uniqueItems"]
        return described

    def _as_key(self, keys: Table) -> Table | None:
        """The schema of the strings that spell these keys, unless pydantic's own will do."""
        match self._resolved(keys):
            case {"enum": list(values)} if not all(isinstance(value, str) for value in values):
                return {"enum": [v if isinstance(v, str) else json.dumps(v) for v in values]}
            case {"type": "boolean"}:
                return {"enum": ["true", "false"]}
            case {"type": "integer" | "number" as kind} as number:
                bounds = {new: str(number[old]) for _, old, new in _BOUNDS if old in number}
                whole = {"pattern": f"^-?{_INTEGER}$"} if kind == "integer" else {}
                return {"format": "decimal", **bounds, **whole}
            case {"anyOf": list(options)}:
                return {"anyOf": [self._as_key(option) or option for option in options]}
            case {"pattern": _}:
                return keys
        return None

    def _resolved(self, described: Table) -> Table:
        try:
            return self.resolve_ref_schema(described)
        except RuntimeError:  # It refers to a class that is still being described.
            return described


def _from_rust(pattern: str) -> str:
    """With `(?u)` in front, the host reads a pattern as pydantic does."""
    return f"(?u){pattern}" if _RUST_DIFFERS.search(pattern) else pattern


def _from_python(pattern: str | re.Pattern[str]) -> str:
    compiled = re.compile(pattern)

    def widened(found: re.Match[str]) -> str:
        if found[0][0] == "[":
            return re.sub(r"\\(.)", lambda m: _PYTHON_CLASSES.get(m[1], m[0]), found[0])
        members = _PYTHON_CLASSES.get(found[0][1].lower())
        return f"[{'^' * found[0][1].isupper()}{members}]" if members else found[0]

    text = compiled.pattern
    if not compiled.flags & re.ASCII:
        text = re.sub(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", widened, text)
    flags = "".join(letter for letter, flag in _PYTHON_FLAGS.items() if compiled.flags & flag)
    return f"(?{flags}){text}" if flags else text


def _format_bounds(schema: Mapping[str, Any]) -> Table:
    return {new: str(schema[old]) for old, _, new in _BOUNDS if schema.get(old) is not None}


def _digits(most: int | None, places: int | None, step: Decimal | None) -> str | None:
    """The pattern of a decimal with at most so many digits in all, and after the point."""
    limits = [] if places is None else [places]
    if step and (unit := Decimal(str(step))) <= 1 and unit == Decimal(10) ** unit.adjusted():
        limits.append(-unit.adjusted())

    def fraction(*further: int) -> str:
        count = min((*limits, *further))
        return rf"(\.[0-9]{{1,{count}}})?" if count else ""

    if most is None:
        return f"^-?[0-9]+{fraction()}$" if limits else None
    if places is None:
        longer = (f"[1-9][0-9]{{{n - 1}}}{fraction(most - n)}" for n in range(1, most + 1))
        return f"^-?(0{fraction(most)}|{'|'.join(longer)})$"
    if most > places:
        return f"^-?[0-9]{{1,{most - places}}}{fraction()}$"
    # To pydantic, a bare 0 has a digit before the point.
    return f"^-?0{fraction(most).removesuffix('?')}$"


def _schemes(schema: Mapping[str, Any]) -> Table:
    allowed = [name.replace("+", r"\+") for name in schema.get("allowed_schemes") or ()]
    start = f"^({'|'.join(allowed)}):" if allowed else "^[^:]+:"
    if schema.get("host_required"):
        return {"pattern": f"{start}//[^/]"}
    return {"pattern": start} if allowed else {}


def _require_tags(union: Table, root: Table) -> None:
    """A tag tells the members of a union apart, so it is written even if it has a default."""
    members = [part for part in SchemaPlace(root, [union]).parts if "properties" in part]
    tag = union.get("discriminator", {}).get("propertyName")
    for member in members if len(members) > 1 else ():
        required = member.get("required", [])
        for name, field in member["properties"].items():
            if (name == tag or "const" in field) and name not in required:
                member["required"] = required = [*required, name]
