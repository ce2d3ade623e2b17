"""The syntax tree that regexes and EBNF grammars share, and its spelling as a regex."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from .lark import GrammarError, escape, times

_LAST_CHARACTER = 0x10FFFF
Ranges = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Chars:
    """One character out of sorted `ranges`, or out of a class that only `source` can spell.

    `flags` are the inline flags that `source` is read under.
    """

    ranges: Ranges = ()
    source: str | None = None
    flags: str = ""

    @classmethod
    def of(cls, ranges: Iterable[tuple[int, int]]) -> Self:
        merged: list[tuple[int, int]] = []
        for low, high in sorted(ranges):
            if merged and low <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
            else:
                merged.append((low, high))
        return cls(tuple(merged))

    @classmethod
    def among(cls, characters: str) -> Self:
        return cls.of((ord(char), ord(char)) for char in characters)

    def __contains__(self, char: str) -> bool:
        return any(low <= ord(char) <= high for low, high in self.ranges)

    def __or__(self, other: "Chars") -> "Chars":
        return Chars.of(self.ranges + other.ranges)

    def __invert__(self) -> "Chars":
        starts = [0, *(high + 1 for _, high in self.ranges)]
        ends = [*(low - 1 for low, _ in self.ranges), _LAST_CHARACTER]
        return Chars(tuple((a, b) for a, b in zip(starts, ends, strict=True) if a <= b))

    def __and__(self, other: "Chars") -> "Chars":
        return ~(~self | ~other)

    def overlaps(self, other: "Chars") -> bool:
        return any(a <= d and c <= b for a, b in self.ranges for c, d in other.ranges)

    def regex(self) -> str:
        if self.source:
            return f"(?{self.flags}:{self.source})" if self.flags else self.source
        ranges = self.ranges
        if any(low <= 0xDFFF and high >= 0xD800 for low, high in ranges):
            ranges = (self & ~Chars(((0xD800, 0xDFFF),))).ranges
        spans = (escape(chr(a)) + (f"-{escape(chr(b))}" if b > a else "") for a, b in ranges)
        return f"[{''.join(spans)}]" if ranges else r"[^\x00-\x{10ffff}]"


@dataclass(frozen=True)
class Series:
    items: tuple["Expression", ...] = ()


@dataclass(frozen=True)
class Either:
    options: tuple["Expression", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Expression"
    low: int
    high: int | None


@dataclass(frozen=True)
class Anchor:
    at_start: bool


@dataclass(frozen=True)
class Lookahead:
    item: "Expression"
    negative: bool


@dataclass(frozen=True)
class Name:
    """A rule of an EBNF grammar."""

    name: str


Expression = Chars | Series | Either | Repeat | Anchor | Lookahead | Name
ANY_CHAR = ~Chars()
ANYTHING = Repeat(ANY_CHAR, 0, None)


def text(characters: str) -> Series:
    return Series(tuple(map(Chars.among, characters)))


def children(node: Expression) -> tuple[Expression, ...]:
    match node:
        case Series(parts) | Either(parts):
            return parts
        case Repeat(item) | Lookahead(item):
            return (item,)
    return ()


def walk(node: Expression) -> Iterator[Expression]:
    yield node
    for child in children(node):
        yield from walk(child)


def nullable(node: Expression) -> bool:
    """Whether it can match the empty text. A rule is taken not to."""
    match node:
        case Series(items):
            return all(map(nullable, items))
        case Either(options):
            return any(map(nullable, options))
        case Repeat(item, low):
            return low == 0 or nullable(item)
    return isinstance(node, (Anchor, Lookahead))


def to_regex(node: Expression, spell: Callable[[Chars], str] = Chars.regex) -> str:
    """Anchors and lookaheads are left out. `spell` gives the regex for one character."""
    match node:
        case Chars():
            return spell(node)
        case Series(items):
            return "".join(to_regex(item, spell) for item in items)
        case Either(options):
            return f"(?:{'|'.join(to_regex(option, spell) for option in options)})"
        case Repeat(item, low, high):
            return f"(?:{to_regex(item, spell)}){times(low, high)}"
    return ""


_MAX_FORCED = 100_000


def shortest_match(node: Expression, of_rule: Mapping[str, int] | None = None) -> int:
    """The length of the shortest text, which is checked for every part of `node` too."""
    parts = [shortest_match(child, of_rule) for child in children(node)]
    match node:
        case Chars():
            return 1
        case Name(name):
            return (of_rule or {}).get(name, 0)
        case Series():
            return checked_length(sum(parts))
        case Either():
            return min(parts)
        case Repeat(_, low):
            return checked_length(low * max(parts[0], 1))
    return 0


def checked_length(length: int) -> int:
    """Refuses a constraint that can force a huge text, such as `(a{1000}){1000000}`.

    llguidance works out all that is forced before it allows a token, and nothing can interrupt it.
    """
    if length > _MAX_FORCED:
        raise GrammarError(f"is too large: a part of it takes over {_MAX_FORCED:,} characters")
    return length
