"""Adds the spellings of a source to a schema's grammar.

Where it is safe, a whole style is added and not a source's own digits. So one invoice gets the same
grammar as the next, and a model may write what it has computed in that style too.
"""

import copy
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from weakref import WeakKeyDictionary

from ..json.grammar import allows, is_plain
from ..json.schema import Schema
from ..json.shapes import (
    AnyOf,
    Array,
    CountedArray,
    Link,
    Literals,
    Number,
    Object,
    Shape,
    String,
    Written,
    leaves,
)
from ..lark import Rules, escape, one_of
from .amounts import SPACES, Amount
from .dates import CLOCK, DATE_THEN_TIME, TIME_THEN_DATE, ZONE, ZONE_NAME, date_pattern
from .source import PLAIN_NUMBER, Source

DATES = ("date",)
TIMES = ("time", "iso-time", "time-local")
MOMENTS = ("date-time", "iso-date-time", "date-time-local")
_FORMATS = ("decimal", *DATES, *TIMES, *MOMENTS)
_MOST_LITERALS = 256
# Beyond this many pairs of a plain value and a leaf with limits, none are compared.
_MOST_COMPARISONS = 5_000
_ANY_NUMBER = r"/-?[0-9]{1,100}(\.[0-9]{1,100})?/"
_ANY_DATE = "/[0-9]{4}-[0-9]{2}-[0-9]{2}/"

# Each is a row of lexemes, and a comma always starts one: outside a string it may also be the end
# of the number, and the lexer cannot step back.
_FIRST = "[1-9][0-9]{0,2}"
_POINT = r"(\.[0-9]+)?"
_DOTS = rf"{_FIRST}(\.[0-9]{{3}})+"
_APOSTROPHES = f"{_FIRST}(['\u2019][0-9]{{3}})+"
_SPACED = f"[{SPACES}][0-9]{{3}}"
_GROUPED = (
    f"/{_FIRST}/ /,[0-9]{{2}}/* /,[0-9]{{3}}/* /,[0-9]{{3}}{_POINT}/",
    f"/{_APOSTROPHES}{_POINT}/",
    # A model may use one separator throughout. Its `1,204,10` must not have to become 1,204,100.
    f"/{_FIRST}/ /,[0-9]{{3}}/+ /,[0-9]{{1,2}}/",
)
_FRACTIONS = (*_GROUPED, "/[0-9]{1,19}/ /,[0-9]{1,20}/")
_DOTTED = (f"/{_DOTS}/ /,[0-9]{{1,20}}/?", rf"/{_DOTS}\.[0-9]{{1,2}}/")
_EVERY = (*_FRACTIONS, *_DOTTED, f"/{_FIRST}/ /{_SPACED}/+ /[.,][0-9]{{1,20}}/?")

_HAS_VALUES = WeakKeyDictionary[Schema, list[tuple[Number | String, bool]]]()


@dataclass(frozen=True)
class _Styles:
    """All of a source that a grammar depends on."""

    amounts: bool
    literals: frozenset[str]
    lists: frozenset[str]
    currencies: frozenset[str]
    signs: frozenset[str]
    negatives: bool
    languages: frozenset[str] | None
    times: bool
    has_clock: bool
    quoted: bool
    ruled_out: tuple[tuple[Hashable, str], ...]


def takes_values(schema: Schema) -> bool:
    """Whether it has a place for an amount, a date or a time."""
    return bool(_places(schema))


def loosened(schema: Schema, source: Source, *, quoted: bool = False) -> Schema:
    """`schema` itself, if the source spells nothing that it has a place for. It blocks.

    With `quoted`, any number may also come as a string.
    """
    places = _places(schema)
    kinds = {_kind(leaf) for leaf, _ in places}
    amounts = [(leaf, listed) for leaf, listed in places if _kind(leaf) in ("number", "decimal")]
    spelled = source.spelled_amounts if amounts else frozenset()
    styles = {() if listed else _styles(leaf) for leaf, listed in amounts}
    # A lone 1.234 is plain JSON to some leaves, and has too many decimals for others.
    variants = (v for d in spelled for v in Amount(d).variants if not PLAIN_NUMBER.fullmatch(v))
    copies = {*spelled, *variants}
    literals = frozenset(d for d in copies if not all(_covers(own, d) for own in styles))
    framed = [a for p in source.passages for same in p.amounts.values() for a in same if amounts]
    # Small numbers in brackets count paragraphs, and a dash after one starts a range.
    signs = {a.sign for a in framed if a.currency or not a.digits.isdigit()} - {"", "-"}
    negatives = any(a.sign and a.digits in spelled for a in framed)
    dates = bool(kinds & {*DATES, *MOMENTS}) and source.spells_dates
    languages = frozenset(["en", *(one for p in source.passages for one in p.languages)])
    wanted = _Styles(
        bool(spelled),
        literals,
        literals.intersection(digits for p in source.passages for digits in p.lists),
        frozenset(
            a.currency for a in framed if a.currency and (signs or quoted or "decimal" in kinds)
        ),
        frozenset(signs),
        negatives,
        languages if dates else None,
        bool(kinds & {*TIMES, *MOMENTS}) and source.spells_times,
        bool(kinds & {*MOMENTS}) and any(passage.times for passage in source.passages),
        quoted,
        _ruled_out([leaf for leaf, _ in places], source),
    )
    if spelled or signs or wanted.currencies or dates or wanted.times or wanted.ruled_out:
        return _loosened(schema, wanted)
    return schema


def _ruled_out(places: list[Number | String], source: Source) -> tuple[tuple[Hashable, str], ...]:
    """By the limits of a leaf, a terminal for the source's plain values that break them.

    A model must be able to finish such a copy, or 150 under a maximum of 120 would come out as 15.
    """
    distinct = {_limits(leaf): leaf for leaf in places if _kind(leaf) not in (*TIMES, *MOMENTS)}
    # A string's first pattern is its format, which has room for every plain value.
    limited = [o for o in distinct.values() if isinstance(o, Number) or len(o.patterns) > 1]
    found = []
    for leaf in limited:
        is_date = _kind(leaf) in DATES
        values = source.iso_dates if is_date else source.numbers
        if len(values) * len(limited) > _MOST_COMPARISONS:
            found.append((_limits(leaf), _ANY_DATE if is_date else _ANY_NUMBER))
        elif broken := [text for text in values if not _holds(leaf, text, source)]:
            found.append((_limits(leaf), one_of(broken)))
    return tuple(found)


def _limits(leaf: Number | String) -> Hashable:
    """Equal for numbers that allow the same values."""
    return (leaf.low, leaf.high, leaf.decimals, leaf.step) if isinstance(leaf, Number) else leaf


def _holds(leaf: Number | String, text: str, source: Source) -> bool:
    """As `_takes`, but by arithmetic where that can be done, since a source has many numbers."""
    if isinstance(leaf, String) or leaf.step:
        return _takes(leaf, text)
    fits = leaf.low <= source.numbers[text] <= leaf.high
    return (
        fits and len(text.partition(".")[2]) <= leaf.decimals and bool(PLAIN_NUMBER.fullmatch(text))
    )


@lru_cache(maxsize=64)
def _loosened(schema: Schema, styles: _Styles) -> Schema:
    def loosen(leaf: Number | String, listed: bool, nullable: bool) -> Number | String:
        return replace(leaf, written=_written(leaf, styles, listed, nullable))

    loose = copy.copy(schema)
    loose.is_loosened = True
    loose.shape = _mapped(schema.shape, loosen)
    rules = Rules()
    loose.grammar = rules.lark(loose.rule(rules))
    return loose


def _written(
    leaf: Number | String, styles: _Styles, listed: bool, nullable: bool
) -> Written | None:
    ruled_out = dict(styles.ruled_out).get(_limits(leaf), "")
    if (kind := _kind(leaf)) not in ("number", "decimal"):
        spellings = f"/(?i:{pattern})/" if (pattern := _moments(kind, styles)) else ""
        return Written(leaf, spellings, ruled_out=ruled_out) if pattern or ruled_out else None
    # In a list, a model that leaves out the space after a comma would join two items.
    own = _styles(leaf) if styles.amounts and not listed else ()
    literals = styles.literals - styles.lists if listed else styles.literals
    if len(literals) > _MOST_LITERALS:
        own, literals = _EVERY, frozenset()
    rows = (re.split(f"(?=[,{SPACES}])", d) for d in sorted(literals) if not _covers(own, d))
    copies = (" ".join(f"/{escape(part)}/" for part in row) for row in rows)
    signed = styles.negatives or _takes(leaf, "-1")
    spellings = " | ".join(("/-?" if signed else "/") + row[1:] for row in (*own, *copies))
    # A model that opens a string to say "unknown" has to find no way but null.
    in_string = kind == "decimal" or styles.quoted or (styles.signs - {"after"} and not nullable)
    frames = _frames(styles, signed) if in_string else ()
    return Written(leaf, spellings, frames, "after" in styles.signs, ruled_out)


def _frames(styles: _Styles, signed: bool) -> tuple[tuple[str, str], ...]:
    """What may stand before and after the digits in a string."""
    currency = one_of(styles.currencies)
    before = f"({currency} /[{SPACES}]/?)?" if styles.currencies else ""
    after = f"(/[{SPACES}]/? {currency})?" if styles.currencies else ""
    frames = [(before, after)]
    if dashes := [*"-" * signed, *styles.signs - {"(", "after"}]:
        frames += [(f"{one_of(dashes)} {before}", after), (f"{before} {one_of(dashes)}", after)]
    if "(" in styles.signs:
        frames += [(f'"(" {before}', f'{after} ")"'), (f'{before} "("', f'")" {after}')]
    if "after" in styles.signs:
        frames.append((before, f'"-" {after}'))
    return tuple(frames)


def _moments(kind: str, styles: _Styles) -> str | None:
    needs_zone = kind in ("time", "date-time")
    time = f"{CLOCK}(?:{ZONE})" if needs_zone else f"{CLOCK}(?:{ZONE}|{ZONE_NAME})?"
    if kind in TIMES:
        return time if styles.times else None
    if styles.languages is None and (kind in DATES or not styles.times):
        return None
    date = date_pattern(sorted(styles.languages or ["en"]))
    if kind in DATES:
        return date
    count = "" if needs_zone or styles.has_clock else "?"
    return f"{date}(?:{DATE_THEN_TIME}{time}){count}|{time}{TIME_THEN_DATE}{date}"


@lru_cache(maxsize=1024)
def _styles(leaf: Number | String) -> tuple[str, ...]:
    """Those that never make a model go on where it means to end.

    That rules out all of them under a low bound: a 7 that is too high would have to become 7,000.
    And where `12.00` has too many decimals, it would have to become 12.000.
    """
    if not (_takes(leaf, "1") and _takes(leaf, "999999999")):
        return ()
    if not _takes(leaf, "1.25"):
        return _GROUPED
    return (*_FRACTIONS, *_DOTTED) if _takes(leaf, "1.125") else _FRACTIONS


def _takes(leaf: Number | String, number: str) -> bool:
    return allows(leaf, number if isinstance(leaf, Number) else f'"{number}"')


def _covers(styles: tuple[str, ...], digits: str) -> bool:
    return not digits[-1].isdigit() or bool(_as_regex(styles).fullmatch(digits))


@cache
def _as_regex(styles: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.sub(" ?/(.*?)/", r"(?:\1)", style) for style in styles))


def _kind(leaf: Number | String) -> str:
    return "number" if isinstance(leaf, Number) else leaf.format or ""


def _places(schema: Schema) -> list[tuple[Number | String, bool]]:
    """Its leaves that take such a value, each with whether it is a bare item of a list."""
    if schema not in _HAS_VALUES:
        found: list[tuple[Number | String, bool]] = []

        def note(leaf: Number | String, listed: bool, _: bool) -> Number | String:
            found.append((leaf, listed))
            return leaf

        _mapped(schema.shape, note)
        _HAS_VALUES[schema] = found
    return _HAS_VALUES[schema]


def _mapped(root: Shape, change: Callable[[Number | String, bool, bool], Shape]) -> Shape:
    """A copy in which those leaves are changed. `change` also learns whether one is a bare item of
    a list, and whether null is an alternative to it."""
    done: dict[tuple[Shape, bool], Link] = {}
    waiting: list[tuple[Shape, bool]] = []

    def place(shape: Shape, listed: bool = False) -> Shape:
        if (shape, listed) not in done:
            done[shape, listed] = Link()
            waiting.append((shape, listed))
        return done[shape, listed]

    top = place(root)
    for shape, listed in waiting:
        options = leaves(shape)
        # Where any text will do, a model can copy as it likes.
        is_free = any(isinstance(leaf, String) and is_plain(leaf) for leaf in options)
        nullable = any(isinstance(leaf, Literals) and None in leaf.values for leaf in options)
        changed: list[Shape] = []
        for leaf in options:
            match leaf:
                case Number() if not is_free:
                    changed.append(change(leaf, listed, nullable))
                case String(format=name, sources=None) if name in _FORMATS and not is_free:
                    changed.append(change(leaf, False, nullable))
                case Object(members, extras):
                    members = tuple(replace(m, value=place(m.value)) for m in members)
                    extras = tuple((key, place(value)) for key, value in extras)
                    changed.append(replace(leaf, members=members, extras=extras))
                case Array(fixed, _, rest):
                    fixed = tuple(place(item, True) for item in fixed)
                    changed.append(replace(leaf, fixed=fixed, rest=rest and place(rest, True)))
                case CountedArray(_, moves):
                    moves = {t: [(place(s, True), n) for s, n in ways] for t, ways in moves.items()}
                    changed.append(replace(leaf, moves=moves))
                case _:
                    changed.append(leaf)
        done[shape, listed].target = changed[0] if len(changed) == 1 else AnyOf(tuple(changed))
    return top
