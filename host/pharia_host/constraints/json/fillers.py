"""The shortest value of a shape, and the shortest way to end a container. Both may block."""

import json
import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from weakref import WeakKeyDictionary

from ..lark import GrammarError, Rules, is_satisfiable, start_matching
from .cursor import Container, JsonCursor, Place, Progress, pointer_to
from .grammar import JsonGrammar, allows, is_plain, spell
from .shapes import Leaf, Literals, Number, Object, Shape, String, leaves

_KNOWN = WeakKeyDictionary[Shape, str]()
_PLAINEST = bytes([*b"aA1", *range(ord("0"), 256), *range(ord("/"), -1, -1)])
"""All bytes, in the order in which a filler prefers them."""

Entry = tuple[str | None, str]
"""A key, or `None` in an array, and a value in JSON."""


@dataclass(frozen=True)
class Closure:
    """The `text` that ends one container, and the place `following` it.

    `changed` points to the values that it fills in, and to the container if that could have gone
    on. `unwritten` counts the entries that it fills in or leaves out.
    """

    text: str
    following: Place
    changed: list[str]
    unwritten: int


def filler(shape: Shape) -> str:
    """Null where that is allowed, since it claims nothing. Otherwise a short value."""
    if (text := _filler(shape, frozenset())) is None:
        raise GrammarError("has a part for which no value can be filled in")
    return text


def closures(place: Place) -> list[Closure]:
    """For each container that is open at `place`, the innermost first."""
    found = []
    while place.parent:
        endings = [(r, rest) for r in place.readings if (rest := _rest(r, frozenset())) is not None]
        if not endings:
            raise GrammarError("has a part for which no value can be filled in")
        reading, entries = min(endings, key=lambda ending: len(_joined(ending[1])))
        text = ", " * bool(place.count and entries) + _joined(entries) + "]}"[place.in_object]
        own = place.parent.pointer
        steps = (at if key is None else key for at, (key, _) in enumerate(entries, place.count))
        changed = [pointer_to(own, step) for step in steps]
        ahead = reading.members_ahead
        if any(not m.required for m in ahead) or (not ahead and reading.may_go_on):
            changed.append(own)
        place = place.parent.after([reading.shape].__contains__)
        found.append(Closure(text, place, changed, max(len(entries), len(ahead))))
    return found


def string_closure(cursor: JsonCursor) -> Closure | None:
    """For the string value that is open, if it has begun and is valid as far as it was read."""
    if (start := cursor.string) is None or cursor.read == start + 1:
        return None
    spelled, place = cursor.text[start : cursor.read] + '"', cursor.place
    strings = (leaf for leaf in place.expected if isinstance(leaf, String))
    # The first half of `12 March 2026` or `1,150.00` would be read as another value.
    valid = [s for s in strings if allows(s.written.strict if s.written else s, spelled)]
    return Closure('"', place.after(valid.__contains__), [place.pointer], 0) if valid else None


def stand_in(shape: Shape) -> tuple[str, list[str]]:
    """The text for a value of which nothing was written, and the pointers to what it fills in."""
    text, cursor = filler(shape), JsonCursor(shape)
    cursor.feed(text[:1])
    return text, (text[0] == "{" and closures(cursor.place)[0].changed) or [""]


def _filler(shape: Shape, around: frozenset[Leaf]) -> str | None:
    """`None` if each value would hold one of the containers `around` it."""
    if shape not in _KNOWN:
        options = leaves(shape)
        if any(isinstance(leaf, Literals) and None in leaf.values for leaf in options):
            return "null"
        texts = [text for leaf in options if (text := _of_leaf(leaf, around))]
        if not texts:
            return None
        _KNOWN[shape] = min(texts, key=len)
    return _KNOWN[shape]


def _of_leaf(leaf: Leaf, around: frozenset[Leaf]) -> str | None:
    if isinstance(leaf, Container):
        entries = None if leaf in around else _rest(Progress(leaf), around | {leaf})
        brackets = "{}" if isinstance(leaf, Object) else "[]"
        return None if entries is None else _joined(entries).join(brackets)
    if isinstance(leaf, Literals):
        return min(map(spell, leaf.values), key=lambda text: (text != "false", len(text)))
    leaf = leaf.written.strict if leaf.written else leaf
    if isinstance(leaf, Number):
        return next((text for text in _round_numbers(leaf) if allows(leaf, text)), None)
    if is_plain(leaf):
        return spell("x" * leaf.min_length)
    return _shortest_string(leaf)


def _shortest_string(shape: String) -> str | None:
    """llguidance offers no byte that leads nowhere. So any walk of a bounded length ends."""
    rules = Rules()
    terminal = JsonGrammar(rules).value(shape)

    def bounded(length: int) -> str:
        return rules.lark(rules.terminal(f"{terminal} & /(?s:.){{0,{length}}}/"))

    longest = next((2**n for n in range(2, 13) if is_satisfiable(bounded(2**n))), None)
    if longest is None:
        return None
    length = bisect_left(range(longest), True, key=lambda n: is_satisfiable(bounded(n)))
    matcher, text = start_matching(bounded(length)), bytearray()
    while not matcher.is_accepting():
        allowed = matcher.compute_logit_bias()
        if (byte := next((byte for byte in _PLAINEST if allowed[byte]), None)) is None:
            return None
        matcher.consume_token(byte)
        text.append(byte)
    return text.decode()


def _round_numbers(shape: Number) -> list[str]:
    """Those nearest to zero with ever more decimals, and at last the bound itself."""
    sign, nearest = (-1, -shape.high) if shape.high <= 0 else (1, max(shape.low, Fraction(0)))
    return ["0"] + [
        f"{Decimal(f'{sign * (math.ceil(nearest * 10**decimals) + more)}e-{decimals}'):f}"
        for decimals in range(shape.decimals + 1)
        for more in (0, 1)
    ]


def _rest(progress: Progress, around: frozenset[Leaf]) -> list[Entry] | None:
    """The fewest entries after which the container may end."""
    if isinstance(progress.shape, Object):
        return _rest_of_object(progress, progress.shape, around)
    waiting, seen = [progress], set()
    reached_from: dict[Progress, tuple[Progress, str]] = {}
    for here in waiting:
        if here.may_end:
            entries: list[Entry] = []
            while here in reached_from:
                here, item_text = reached_from[here]
                entries.append((None, item_text))
            return entries[::-1]
        for item, following in here.moves(None):
            state = following.tally or following.count
            if state not in seen and (text := _filler(item, around)):
                seen.add(state)
                waiting.append(following)
                reached_from[following] = here, text
    return None


def _rest_of_object(
    progress: Progress, shape: Object, around: frozenset[Leaf]
) -> list[Entry] | None:
    ahead = progress.members_ahead
    lacking = shape.low - progress.count - sum(member.required for member in ahead)
    entries: list[Entry] = []
    for member in ahead:
        if member.required or lacking > 0:
            if text := _filler(member.value, around):
                entries.append((member.name, text))
                lacking -= not member.required
            elif member.required:
                return None
    for name, value in shape.extras:
        while lacking > 0 and (text := _filler(value, around)):
            taken = (*name.excluded, *progress.taken, *(key or "" for key, _ in entries))
            if (key := _new_key(replace(name, excluded=taken))) is None:
                break
            entries.append((key, text))
            lacking -= 1
    return entries if lacking <= 0 else None


def _new_key(name: String) -> str | None:
    spelled = _of_leaf(replace(name, min_length=max(name.min_length, 1)), frozenset())
    return spelled and json.loads(spelled)


def _joined(entries: list[Entry]) -> str:
    return ", ".join(text if key is None else f"{spell(key)}: {text}" for key, text in entries)
