"""From shapes to rules. The separators are fixed, so the engine can fast-forward through them."""

import json
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from itertools import accumulate
from typing import TypeVar, assert_never
from weakref import WeakKeyDictionary

from llguidance import LLMatcher

from ..expressions import ANY_CHAR, Chars
from ..lark import (
    ANY_TEXT,
    NOTHING,
    GrammarError,
    Rules,
    accepts,
    escape,
    is_satisfiable,
    literal,
    one_of,
    start_matching,
    times,
)
from ..regex import MOST_SEARCHES, Pattern
from .numbers import number_rule, numerals
from .quotes import SEPARATOR, substrings
from .shapes import (
    AnyOf,
    Array,
    CountedArray,
    DistinctArray,
    Leaf,
    Link,
    Literals,
    Number,
    Object,
    Scalar,
    Shape,
    String,
    Written,
    shortest_value,
)

_MAX_STATES = 50_000
State = TypeVar("State", bound=Hashable)


class JsonGrammar:
    """A subclass gives another notation its own `comma`, `scalars`, `string`, `key`, `enclose`."""

    comma = '", "'

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._names: dict[Shape, str] = {}

    def scalars(self, values: Iterable[Scalar]) -> str:
        """The body of a terminal for any of `values`."""
        return one_of(map(spell, values))

    def string(self, text: String) -> str:
        """The body of a terminal for a string."""
        return _json_string(text, self.rules)

    def key(self, key: str | String) -> str:
        """The body of a terminal for a key and its colon."""
        name = literal(spell(key)) if isinstance(key, str) else _json_string(key, self.rules)
        return f'{name} ": "'

    def enclose(self, brackets: str, body: str) -> str:
        return self.rules.rule(f'"{brackets[0]}" {body} "{brackets[1]}"')

    def value(self, shape: Shape) -> str:
        if shape not in self._names:
            if isinstance(shape, Link):
                self._names[shape] = name = self.rules.reserve()
                self.rules.define(name, self.value(shape.target) if shape.target else NOTHING)
            else:
                self._names[shape] = self._value(shape)
        return self._names[shape]

    def entries(
        self, shape: Object, entry: Callable[[str | String, Shape], str], comma: str
    ) -> str:
        """An object's entries without its braces. `entry` spells one, given its key and value."""
        members = [entry(member.name, member.value) for member in shape.members]
        extra = self.rules.either(entry(*kind) for kind in shape.extras) if shape.extras else None
        # Counting stops where a higher count makes no difference.
        enough = max(shape.low, 1) if shape.high is None else shape.high

        def moves(state: tuple[int, int]) -> Iterable[tuple[str, tuple[int, int]]]:
            index, count = state
            item = members[index] if index < len(members) else extra
            following = min(index + 1, len(members))
            if item and count != shape.high:
                yield f"{comma if count else ''} {item}", (following, min(count + 1, enough))
            if index < len(members) and not shape.members[index].required:
                yield "", (following, count)

        return self._automaton((0, 0), moves, lambda s: s[0] == len(members) and s[1] >= shape.low)

    def _value(self, shape: Shape) -> str:
        match shape:
            case AnyOf(options):
                return self.rules.either(map(self.value, options))
            case Literals(values):
                return self.rules.terminal(self.scalars(values))
            case String():
                return self.rules.terminal(self.string(shape))
            case Number(written=Written() as written):
                return self._written_number(shape, written)
            case Number():
                return number_rule(shape, self.rules)
            case Object():
                return self.enclose("{}", self.entries(shape, self._entry, self.comma))
            case Array():
                return self.enclose("[]", self._items(shape))
            case DistinctArray():
                return self.enclose("[]", self._distinct_items(shape))
            case CountedArray():
                return self.enclose("[]", self._counted_items(shape))
            case Link():
                return self.value(shape)
        assert_never(shape)

    def _written_number(self, shape: Number, written: Written) -> str:
        options = [number_rule(shape, self.rules)]
        if written.spellings:
            minus = '"-"?' * written.minus_after
            options.append(f"{self.rules.rule(written.spellings)} {minus}")
            options.append(f'"-" {self.rules.rule(written.spellings)}')
        if written.ruled_out:
            options.append(self.rules.terminal(written.ruled_out))
        if written.frames:
            inner = _framed(written, f"/{numerals(shape)}/", self.rules)
            options.append(self.rules.terminal(f'"\\"" {inner} "\\""'))
        return self.rules.either(options)

    def _entry(self, key: str | String, value: Shape) -> str:
        return f"{self.rules.terminal(self.key(key))} {self.value(value)}"

    def _items(self, shape: Array) -> str:
        tail = ""
        if shape.rest and shape.high != 0:
            item = self.value(shape.rest)
            if shape.fixed:
                tail = f"({self.comma} {item}){times(shape.low, shape.high)}"
            else:
                count = times(max(shape.low - 1, 0), shape.high and shape.high - 1)
                more = "" if shape.high == 1 else f"({self.comma} {item}){count}"
                tail = f"({item} {more}){'' if shape.low else '?'}"
        for index in reversed(range(len(shape.fixed))):
            tail = f"{self.comma if index else ''} {self.value(shape.fixed[index])} {tail}"
            if index >= shape.needed:
                tail = self.rules.rule(tail) + "?"
        return tail

    def _distinct_items(self, shape: DistinctArray) -> str:
        """A parametric rule carries one bit for each value that was used."""
        pick, after = self.rules.reserve(), self.rules.reserve()
        picks = (
            f"{self.value(Literals((value,)))} {after}::set_bit({bit}) %if bit_clear({bit})"
            for bit, value in enumerate(shape.values)
        )
        self.rules.define(f"{pick}::_", "\n  | ".join(picks))
        # llguidance takes no count of 64, so each is compared with the one below.
        enough = f"bit_count_gt(_, {max(shape.low, 1) - 1})"
        room = f"bit_count_le(_, {max(shape.high, 1) - 1})"
        self.rules.define(f"{after}::_", f'"" %if {enough}\n  | {self.comma} {pick}::_ %if {room}')
        return self.rules.rule(f"{pick}::0x0") + ("" if shape.low else "?")

    def _counted_items(self, shape: CountedArray) -> str:
        return self._automaton(
            shape.start,
            lambda tally: (
                (f"{self.comma if tally.length else ''} {self.value(item)}", following)
                for item, following in shape.moves[tally]
            ),
            shape.final.__contains__,
        )

    def _automaton(
        self,
        start: State,
        moves: Callable[[State], Iterable[tuple[str, State]]],
        is_final: Callable[[State], bool],
    ) -> str:
        """Each state's rule is the text that leads to it. That leaves no dead ends to walk into,
        and left recursion is what an Earley parser does in linear time."""
        names = {start: self.rules.reserve()}
        bodies = {start: ['""']}
        states = [start]
        for state in states:
            if len(states) > _MAX_STATES:
                raise GrammarError("counts too many properties with minProperties or maxProperties")
            for text, following in moves(state):
                if following not in names:
                    names[following] = self.rules.reserve()
                    states.append(following)
                bodies.setdefault(following, []).append(f"{names[state]} {text}")
        for state in states:
            self.rules.define(names[state], " | ".join(bodies[state]))
        return self.rules.either(names[state] for state in states if is_final(state))


def spell(value: Scalar) -> str:
    return str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)


_UNESCAPED = ~(Chars(((0, 0x1F),)) | Chars.among('"\\'))
_HEX = "[0-9a-fA-F]"
# A lone surrogate is no character, and a pair counts as one.
_ANY_SPELLING = (
    rf'(?:[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u(?:[0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}))"
)

_SPACE = Chars.among("".join(char for char in map(chr, range(0x3001)) if char.isspace()))


def _json_string(text: String, rules: Rules) -> str:
    """The body of a terminal for the string in its quotes."""
    if text.patterns or text.excluded_patterns or text.excluded or text.sources:
        # With one spelling for each character, a test of the spelling is a test of the value.
        inner = _terminal(text, rules, _in_json, _escaped)
    else:
        inner = f"/{_ANY_SPELLING}{times(text.min_length, text.max_length)}/"
    return f'"\\"" {inner} "\\""'


def bare_string(text: String, rules: Rules) -> str:
    return _terminal(text, rules, Chars.regex, str)


def _framed(written: Written, strict: str, rules: Rules) -> str:
    """A terminal for the value without quotes: as `strict` has it, or as people write it."""
    value = rules.terminal(" | ".join(filter(None, [strict, written.spellings, written.ruled_out])))
    unsigned = rules.terminal(f"{value} & /[0-9].*/") if written.frames else ""
    options = (f"{before} {unsigned} {after}" for before, after in written.frames)
    return rules.terminal(" | ".join([value, *options]))


def within_reach(text: String) -> String:
    """Without the patterns that would be too much to match at once, or else `text` itself."""
    every = text.patterns + text.excluded_patterns
    totals = accumulate(pattern.searches for pattern in every)
    count = max(1, sum(total <= MOST_SEARCHES for total in totals))
    if count >= len(every):
        return text
    excluded = text.excluded_patterns[: max(0, count - len(text.patterns))]
    return replace(text, patterns=text.patterns[:count], excluded_patterns=excluded)


def is_possible(text: String) -> bool:
    shortest_value(text, {})
    # One pass over the sources, where llguidance would try every substring before it gave up.
    if text.sources and not all(_occurs(p, text.sources.joined) for p in text.patterns):
        return False
    rules = Rules()
    return is_satisfiable(rules.lark(_terminal(text, rules, _in_json, _escaped)))


def _occurs(pattern: Pattern, text: str) -> bool:
    rules = Rules()
    anywhere = rules.terminal(f"{ANY_TEXT} {pattern.terminal(rules)} {ANY_TEXT}")
    return accepts(rules.lark(anywhere), text)


def _terminal(
    text: String, rules: Rules, spell: Callable[[Chars], str], write: Callable[[str], str]
) -> str:
    if written := text.written:
        strict = _terminal(replace(text, written=None), rules, spell, write)
        return _framed(written, strict, rules)
    char = spell(ANY_CHAR)
    parts = []
    if text.sources:
        char = _ANY_SPELLING if spell is _in_json else spell(~Chars.among(SEPARATOR))
        edge = spell(~(_SPACE | Chars.among(SEPARATOR)))
        parts += [rules.terminal(substrings(text.sources, write)), f"/{edge}(?:{char}*{edge})?/"]
    # A pattern spells its own characters. Left alone, its masks can be made from slices.
    bounded = text.min_length > bool(text.sources) or text.max_length is not None
    if bounded or not (text.sources or text.patterns):
        parts.append(f"/{char}{times(text.min_length, text.max_length)}/")
    parts += [pattern.terminal(rules, spell) for pattern in text.patterns]
    parts += ["~" + pattern.terminal(rules, spell) for pattern in text.excluded_patterns]
    if text.excluded:
        parts.append("~" + one_of(map(write, text.excluded)))
    return rules.terminal(" & ".join(parts))


@lru_cache(maxsize=4096)
def _in_json(chars: Chars) -> str:
    if chars.source:
        escapes = [escape(_escaped(char)) for char in _members(chars.regex(), '"\\\n\r\t')]
        unescaped = replace(chars, source=f"[{chars.source}&&{_UNESCAPED.regex()}]")
        return f"(?:{'|'.join([unescaped.regex(), *escapes])})"
    plain = chars & _UNESCAPED
    # The rarer control characters are on offer only where they are asked for.
    wanted = '"\\\n\r\t' if plain.ranges else '"\\' + "".join(map(chr, range(0x20)))
    escapes = [escape(_escaped(char)) for char in wanted if char in chars]
    return f"(?:{'|'.join([plain.regex(), *escapes])})" if escapes else plain.regex()


@lru_cache(maxsize=256)
def _members(source: str, among: str) -> list[str]:
    """Only llguidance knows the Unicode classes."""
    grammar = Rules().lark(f"/{source}/")
    return [char for char in among if accepts(grammar, char)]


def _escaped(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)[1:-1]


_MATCHERS = WeakKeyDictionary[Leaf, LLMatcher]()


def allows(leaf: Leaf, spelled: str) -> bool:
    """`spelled` is one scalar in JSON."""
    if isinstance(leaf, Literals):
        try:
            value = json.loads(spelled, parse_float=Decimal)
        except ValueError:
            return False
        return spelled in map(spell, leaf.values) or spell(value) in map(spell, leaf.values)
    if isinstance(leaf, String) and is_plain(leaf):
        length = len(json.loads(spelled)) if spelled.startswith('"') else -1
        return leaf.min_length <= length and (leaf.max_length is None or length <= leaf.max_length)
    if leaf not in _MATCHERS:
        rules = Rules()
        _MATCHERS[leaf] = start_matching(rules.lark(JsonGrammar(rules).value(leaf)))
    matcher = _MATCHERS[leaf].deep_copy()
    return matcher.consume_tokens(list(spelled.encode())) and matcher.is_accepting()


def is_plain(text: String) -> bool:
    """Whether nothing but its length is prescribed."""
    return vars(text) == vars(String(text.min_length, text.max_length))
