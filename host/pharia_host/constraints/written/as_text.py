"""A schema in which amounts, dates and times are plain strings, so that a model copies them.

Asked for a number, a small model makes 15 of a German `15.000`, and asked for a time, 05:00 of
`5 pm`. Another server's mask would cut a copy short. The host reads the string either way.
"""

from collections.abc import Collection
from fractions import Fraction
from typing import Any

from pharia_skill.csi.subschemas import Table, rewritten

from .loosening import DATES, MOMENTS, TIMES
from .source import Source

_AMOUNTS = ("number", "integer", "decimal")

_HINTS = {
    "integer": "A whole number, with no separators.",
    "date": "As YYYY-MM-DD.",
    "date-time": "As YYYY-MM-DDTHH:MM:SS, with a zone.",
    "time": "As HH:MM:SS, with a zone.",
    **dict.fromkeys(("number", "decimal"), "A number with no separators of thousands."),
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_DROPPED = ("format", "pattern", "default", *_BOUNDS)


def for_local_model(schema: Table, source: Source) -> Table:
    """What the prompt shows. A date keeps its format where it may have to be worked out, as that
    of "tomorrow" has."""
    amounts, times = source.has_amounts_to_copy, source.spells_times
    latest = source.passages[0]
    dated = latest.has_doubtful_dates or (latest.spells_dates and (amounts or times))
    kinds = [*_AMOUNTS * amounts, *TIMES * times, *(*DATES, *MOMENTS) * dated]
    return _as_text(schema, kinds, {}) if kinds else schema


def for_other_server(schema: Table, source: Source) -> Table:
    """What a server enforces. It knows the standard's formats only, and so masks by no other."""
    moments = source.spells_dates or source.spells_times
    kinds = [*_AMOUNTS * bool(source.spelled_amounts), *(*DATES, "date-time", "time") * moments]
    texts = _as_text(schema, kinds, _HINTS)
    if not (numbers := source.numbers):
        return texts
    has_point = any("." in text for text in numbers)
    low, high = min(numbers.values()), max(numbers.values())
    return dict(rewritten(texts, lambda part: _widened(part, low, high, has_point)))


def _widened(part: Table, low: Fraction, high: Fraction, has_point: bool) -> Table:
    """The limits that would cut a copy of the source's numbers short are described instead."""

    def cuts(keyword: str) -> bool:
        bound = part.get(keyword)
        if isinstance(bound, bool) or not isinstance(bound, int | float):
            return False
        inside = low < bound if "inimum" in keyword else high > bound
        return inside or ("exclusive" in keyword and bound in (low, high))

    # These are part of a condition, or of the older drafts' way to write a bound.
    if "type" not in part or any(isinstance(part.get(key), bool) for key in _BOUNDS):
        return part
    words = [f"{key}: {part.pop(key)}." for key in _BOUNDS if key != "multipleOf" and cuts(key)]
    is_whole = part["type"] in ("integer", ["integer", "null"], ["null", "integer"])
    if has_point and is_whole and not part.keys() & {"enum", "const"}:
        part["type"] = "number" if part["type"] == "integer" else ["number", "null"]
        words.insert(0, _HINTS["integer"])
    if part.get("format") == "decimal" and "pattern" in part:
        words.append(f"It matches {part.pop('pattern')}")
    if words:
        part["description"] = " ".join(filter(None, [part.get("description"), *words]))
    return part


def _as_text(schema: Table, kinds: Collection[str], hints: dict[str, str]) -> Table:
    def inside(part: Table) -> Table:
        if isinstance(table := part.get("properties"), dict):
            part["properties"] = {name: value(member) for name, member in table.items()}
        return part | {k: value(part[k]) for k in ("items", "additionalProperties") if k in part}

    def value(part: Any) -> Any:
        if not isinstance(part, dict) or part.keys() & {"enum", "const", "not", "allOf", "oneOf"}:
            return part
        # In any other union, a string could mean another of its members.
        if isinstance(options := part.get("anyOf"), list):
            is_optional = len(options) == 2 and {"type": "null"} in options
            return part | {"anyOf": list(map(value, options))} if is_optional else part
        types = given if isinstance(given := part.get("type"), list) else [given]
        others = [name for name in types if name != "null"]
        kind = part.get("format") if others == ["string"] else others[0] if others else None
        # A rating has no thousands, and its bounds are better enforced than described.
        is_small = kind == "integer" and part.get("maximum", 1000) < 1000
        is_fixed = "minimum" in part and part["minimum"] == part.get("maximum")
        if len(others) != 1 or kind not in kinds or is_small or is_fixed:
            return part
        bounds = (f"{key}: {part[key]}." for key in _BOUNDS if key in part)
        words = " ".join(filter(None, [part.get("description"), hints.get(str(kind)), *bounds]))
        text = {key: given for key, given in part.items() if key not in _DROPPED}
        text["type"] = ["string", "null"] if "null" in types else "string"
        return text | {"description": words} if words else text

    return dict(value(rewritten(schema, inside)))
