"""Refuses a constraint that can force a huge text, such as `(a{1000}){1000000}`.

llguidance works out all that is forced before it allows a token, and nothing can interrupt it.
"""

from collections.abc import Mapping

from .expressions import Chars, Either, Expression, Name, Repeat, Series, children
from .matching import GrammarError
from .shapes import Array, Choice, CountedArray, Link, Literals, Object, Shape, Text

MAX_FORCED = 100_000


def shortest_match(node: Expression, of_rule: Mapping[str, int] | None = None) -> int:
    """The length of the shortest text, which is checked for every part of `node` too."""
    parts = [shortest_match(child, of_rule) for child in children(node)]
    match node:
        case Chars():
            return 1
        case Name(name):
            return (of_rule or {}).get(name, 0)
        case Series():
            return _checked(sum(parts))
        case Either():
            return min(parts)
        case Repeat(_, low):
            return _checked(low * max(parts[0], 1))
    return 0


def shortest_value(shape: Shape, known: dict[Shape, int]) -> int:
    """Likewise, and roughly: it leaves out most punctuation, and what lies beyond a cycle."""
    if shape in known:
        return known[shape]
    known[shape] = length = 1
    match shape:
        case Literals(values):
            sizes = [_checked(len(str(value))) for value in values]
            length += min(sizes)
        case Text():
            length += shape.min_length
        case Choice(options):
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
                _checked(shortest_value(key, known) + shortest_value(value, known))
            for member in members:
                size = len(member.name) + shortest_value(member.value, known)
                length += size if member.required else 0
    known[shape] = _checked(length)
    return length


def _checked(length: int) -> int:
    if length > MAX_FORCED:
        raise GrammarError(f"is too large: a part of it takes over {MAX_FORCED:,} characters")
    return length
