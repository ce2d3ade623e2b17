"""The compiler for grammars in the EBNF of llama.cpp (GBNF) and xgrammar."""

import re
from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_

from .expressions import (
    ANY_CHAR,
    Chars,
    Either,
    Expression,
    Name,
    Repeat,
    Series,
    children,
    shortest_match,
    text,
    to_regex,
    walk,
)
from .lark import GrammarCheck, GrammarError, Rules, is_satisfiable, times

_MAX_INLINED = 500_000
_MAX_ROUNDS = 100


class Ebnf:
    gaps: frozenset[str] = frozenset()

    def __init__(self, source: str) -> None:
        self._rules = _inline(_productive(EbnfReader(source).rules))
        self._terminals = _outermost(self._rules, _safe_terminals(self._rules))
        rules = Rules()
        self.grammar = rules.lark(self.rule(rules))
        if not is_satisfiable(self.grammar):
            raise GrammarError("is unsatisfiable: no text matches it")
        self.check = GrammarCheck(self.grammar, "it does not follow the grammar")

    def rule(self, rules: Rules) -> str:
        names = {name: rules.reserve() for name in self._rules}
        terminals = set(map(id, self._terminals))

        def spell(node: Expression) -> str:
            if id(node) in terminals:
                regex = to_regex(node)
                return rules.terminal(f"/{regex}/") if regex else '""'
            match node:
                case Name(name):
                    return names[name]
                case Either(options):
                    return rules.either(map(spell, options))
                case Repeat(item, low, high):
                    return rules.rule(spell(item) + times(low, high))
            return rules.rule(" ".join(map(spell, children(node))) or '""')

        for name, body in self._rules.items():
            rules.define(names[name], spell(body))
        return names["root"]


def _outermost(
    rules: dict[str, Expression], is_terminal: Callable[[Expression], bool]
) -> list[Expression]:
    found, waiting = [], list(rules.values())
    while waiting:
        if is_terminal(node := waiting.pop()):
            found.append(node)
        else:
            waiting += children(node)
    return found


def _productive(rules: dict[str, Expression]) -> dict[str, Expression]:
    """Without the alternatives that never end, since the model would be trapped in them."""
    kept: dict[str, Expression] = {}

    def prune(node: Expression) -> Expression | None:
        match node:
            case Name(name):
                return node if name in kept else None
            case Chars(ranges):
                return node if ranges else None
            case Repeat(item, low, high):
                inner = prune(item) if high != 0 else None
                return Repeat(inner, low, high) if inner else None if low else Series()
        parts = tuple(part for part in map(prune, children(node)) if part is not None)
        if isinstance(node, Either):
            return Either(parts) if parts else None
        return Series(parts) if len(parts) == len(children(node)) else None

    shortest: dict[str, int] = {}
    before, rounds = None, 0
    while before != (before := dict(shortest)):
        if (rounds := rounds + 1) > _MAX_ROUNDS:
            raise GrammarError("is nested too deeply. Flatten it")
        # Rules tend to use those below them.
        for name, body in reversed(rules.items()):
            if (pruned := prune(body)) is not None:
                kept[name] = pruned
                shortest[name] = shortest_match(pruned, shortest)
    if "root" not in kept:
        raise GrammarError("is unsatisfiable: the rule 'root' can never end")
    return kept


def _inline(rules: dict[str, Expression]) -> dict[str, Expression]:
    """The rules that `root` needs, with the regular ones written out where they are used."""
    bodies: dict[str, Expression | None] = {}
    regular: dict[str, int] = {}
    budget = _MAX_INLINED

    def expand(name: str) -> Expression:
        nonlocal budget
        if name not in bodies:
            bodies[name] = None
            bodies[name] = _substitute(_as_loop(name, rules[name]), expand)
            parts = list(walk(bodies[name] or Series()))
            if not any(isinstance(part, Name) for part in parts):
                regular[name] = len(parts)
        if (body := bodies[name]) is None or regular.get(name, budget + 1) > budget:
            return Name(name)
        budget -= regular[name]
        return body

    expand("root")
    used: dict[str, Expression] = {}
    waiting = ["root"]
    while waiting:
        if (name := waiting.pop()) not in used:
            used[name] = bodies[name] or Series()
            waiting += (part.name for part in walk(used[name]) if isinstance(part, Name))
    return used


def _as_loop(name: str, body: Expression) -> Expression:
    """`a ::= x a | y` as `x* y`. Right recursion costs an Earley parser more with every round."""
    if isinstance(body, Repeat) and (body.low, body.high) == (0, 1):
        body = Either((body.item, Series()))
    again: list[Expression] = []
    last: list[Expression] = []
    for option in body.options if isinstance(body, Either) else (body,):
        items = option.items if isinstance(option, Series) else (option,)
        if items[-1:] in ((Name(name),), (Repeat(Name(name), 0, 1),)):
            again.append(Series(items[:-1]))
            last += [Series(items[:-1])] if isinstance(items[-1], Repeat) else []
        else:
            last.append(option)
    return Series((Repeat(Either(tuple(again)), 0, None), Either(tuple(last)))) if again else body


def _substitute(node: Expression, expand: Callable[[str], Expression]) -> Expression:
    match node:
        case Name(name):
            return expand(name)
        case Repeat(item, low, high):
            return Repeat(_substitute(item, expand), low, high)
        case Either(options):
            return Either(tuple(_substitute(option, expand) for option in options))
        case Series(items):
            return Series(tuple(_substitute(item, expand) for item in items))
    return node


_SPACE = re.compile(r"(?:\s|#[^\n]*)*+")
_NAME = r"[A-Za-z_][A-Za-z0-9_-]*+"
_HEAD = rf"({_NAME})\s*::="
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "a": "\a", "0": "\0"}
_CLASSES = {
    "d": Chars.of([(0x30, 0x39)]),
    "w": Chars.of([(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)]),
    "s": Chars.among(" \t\n\r\f\v"),
}


class EbnfReader:
    """A rule runs until the next `name ::=`, so line breaks mean nothing."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._at = 0
        self.rules: dict[str, Expression] = {}
        while not self._word(r"\Z"):
            if not (head := self._word(_HEAD)):
                raise self._error("expected a rule such as `root ::= ...`")
            if head[1] in self.rules:
                raise self._error(f"the rule '{head[1]}' is defined twice")
            self.rules[head[1]] = self._either()
        used = [n.name for body in self.rules.values() for n in walk(body) if isinstance(n, Name)]
        for name in ("root", *used):
            if name not in self.rules:
                raise GrammarError(f"has no rule called '{name}'")

    def _take(self, regex: str) -> re.Match[str] | None:
        found = re.compile(regex, re.DOTALL).match(self._source, self._at)
        if found:
            self._at = found.end()
        return found

    def _word(self, regex: str) -> re.Match[str] | None:
        self._take(_SPACE.pattern)
        return self._take(regex)

    def _error(self, what: str) -> GrammarError:
        line = self._source.count("\n", 0, self._at) + 1
        near = self._source[self._at : self._at + 20]
        return GrammarError(f"is malformed at line {line}, before {near!r}: {what}")

    def _either(self) -> Expression:
        options = [self._series()]
        while self._word(r"\|"):
            options.append(self._series())
        return options[0] if len(options) == 1 else Either(tuple(options))

    def _series(self) -> Expression:
        items = []
        while not self._word(rf"(?=[|)]|\Z|{_HEAD})"):
            # xgrammar's lookahead is a hint for its cache, and restates what follows anyway.
            if self._take(r"\(="):
                self._group()
            else:
                items.append(self._repeated(self._atom()))
        return items[0] if len(items) == 1 else Series(tuple(items))

    def _repeated(self, item: Expression) -> Expression:
        while True:
            if found := self._word(r"[*+?]"):
                item = Repeat(item, int(found[0] == "+"), 1 if found[0] == "?" else None)
            elif found := self._word(r"\{\s*([0-9]{0,9})\s*(,?)\s*([0-9]{0,9})\s*\}"):
                low = int(found[1] or 0)
                high = (int(found[3]) if found[3] else None) if found[2] else low
                if high is not None and high < low:
                    raise self._error("the bounds of a repetition are the wrong way round")
                item = Repeat(item, low, high)
            else:
                return item

    def _atom(self) -> Expression:
        if self._take(r"\("):
            return self._group()
        if self._take(r"\."):
            return ANY_CHAR
        if self._take(r"\["):
            return self._class()
        if name := self._take(_NAME):
            return Name(name[0])
        if quote := self._take("[\"']"):
            characters = []
            while not self._take(quote[0]):
                characters.append(self._character())
            return text("".join(characters))
        raise self._error("expected a string, a class, a name or a group")

    def _group(self) -> Expression:
        inner = self._either()
        if not self._word(r"\)"):
            raise self._error("expected ')'")
        return inner

    def _class(self) -> Chars:
        negated = self._take(r"\^")
        ranges: list[tuple[int, int]] = []
        while not self._take(r"\]"):
            if named := self._take(r"\\([dwsDWS])"):
                chars = _CLASSES[named[1].lower()]
                ranges += (chars if named[1].islower() else ~chars).ranges
                continue
            first = self._character()
            last = self._character() if self._take(r"-(?!\])") else first
            if last < first:
                raise self._error("the ends of a range are the wrong way round")
            ranges.append((ord(first), ord(last)))
        return ~Chars.of(ranges) if negated else Chars.of(ranges)

    def _character(self) -> str:
        digit = "[0-9a-fA-F]"
        if found := self._take(rf"\\(?:x({digit}{{2}})|u({digit}{{4}})|U({digit}{{8}}))"):
            return chr(min(int(found[found.lastindex or 0], 16), 0x10FFFF))
        if found := self._take(r"\\([^A-Za-z1-9]|[nrtfvba])"):
            return _ESCAPES.get(found[1], found[1])
        if found := self._take(r"[^\\]"):
            return found[0]
        raise self._error("a string or class is not closed, or holds an unknown escape")


# Beyond these the analysis would take seconds, and single characters are used throughout.
_MAX_WORK = 500_000
_MAX_SIZE = 10_000


class _Automaton:
    """Glushkov's: a state for each character in the expression, and 0 for the start.

    A counted repetition is taken as endless, which can only find more conflicts.
    """

    def __init__(self, node: Expression) -> None:
        self.chars = [Chars()]
        self.moves: list[set[int]] = [set()]
        self.nullable, self.moves[0], self.final = self._add(node)
        self.first = reduce(or_, (self.chars[state] for state in self.moves[0]), Chars())

    def _add(self, node: Expression) -> tuple[bool, set[int], set[int]]:
        """Whether it can be empty, and its first and last states."""
        match node:
            case Chars():
                self.chars.append(node)
                self.moves.append(set())
                return False, {len(self.chars) - 1}, {len(self.chars) - 1}
            case Either(options):
                parts = [self._add(option) for option in options]
                first = {state for part in parts for state in part[1]}
                return any(p[0] for p in parts), first, {s for p in parts for s in p[2]}
            case Repeat(item, low, high):
                empty, first, last = self._add(item)
                for state in last if high != 1 else ():
                    self.moves[state] |= first
                return empty or low == 0, first, last
        empty, first, last = True, set(), set()
        for item in children(node):
            item_empty, item_first, item_last = self._add(item)
            for state in last:
                self.moves[state] |= item_first
            first = first | item_first if empty else first
            last = last | item_last if item_empty else item_last
            empty &= item_empty
        return empty, first, last


def _safe_terminals(rules: dict[str, Expression]) -> Callable[[Expression], bool]:
    """Tells which parts of `rules` to match in one piece. A part with a `Name` never is.

    Long terminals make masks cheap. But given `[a-z]+ "end"`, llguidance's lexer would never end
    the first terminal at an `e`. So a terminal is broken up while it can run on past the end of
    some terminal, into a character that may follow that one. Single characters never can.
    """
    broken: set[Expression] = set()
    automata: dict[Expression, _Automaton] = {}
    work = 0

    def is_whole(node: Expression) -> bool:
        return node not in broken and not any(isinstance(part, Name) for part in walk(node))

    def terminals(node: Expression) -> Iterator[Expression]:
        if is_whole(node):
            yield node
        else:
            for child in children(node):
                yield from terminals(child)

    if is_whole(rules["root"]):
        return is_whole
    size = sum(1 for body in rules.values() for _ in walk(body))
    while size <= _MAX_SIZE:
        found = {terminal for body in rules.values() for terminal in terminals(body)}
        automata = {node: automata.get(node) or _Automaton(node) for node in found}
        longer = [node for node in found if not isinstance(node, Chars)]
        work += len(found) * len(longer) + 50 * len(found)
        if work >= _MAX_WORK:
            break
        follow = _Follow(rules, automata).of_terminal
        unsafe = {
            node
            for node in longer
            if any(_overruns(automata[node], automata[other], follow[other]) for other in found)
        }
        if not unsafe:
            return is_whole
        broken |= unsafe
    return lambda node: isinstance(node, Chars)


def _overruns(longer: _Automaton, shorter: _Automaton, follow: Chars) -> bool:
    """Whether `longer` can read a whole match of `shorter` and then a character of `follow`."""
    if not (follow.ranges and longer.first.overlaps(shorter.first)):
        return False
    seen = {(0, 0)}
    waiting = [(0, 0)]
    while waiting:
        here, there = waiting.pop()
        for state in longer.moves[here]:
            chars = longer.chars[state]
            if there in shorter.final and chars.overlaps(follow):
                return True
            for other in shorter.moves[there]:
                if (state, other) not in seen and chars.overlaps(shorter.chars[other]):
                    seen.add((state, other))
                    waiting.append((state, other))
    return False


class _Follow:
    """The characters that can follow each terminal, by the textbook's fixed point."""

    def __init__(
        self, rules: dict[str, Expression], automata: dict[Expression, _Automaton]
    ) -> None:
        self._automata = automata
        self._starts = dict.fromkeys(rules, (False, Chars()))
        self._of_rule = dict.fromkeys(rules, Chars())
        self.of_terminal = dict.fromkeys(automata, Chars())
        before = None
        while before != (before := (dict(self._starts), dict(self._of_rule))):
            for name, body in rules.items():
                self._starts[name] = self._start(body)
                self._spread(body, self._of_rule[name])

    def _start(self, node: Expression) -> tuple[bool, Chars]:
        """Whether it can be empty, and the characters that it can start with."""
        if node in self._automata:
            return self._automata[node].nullable, self._automata[node].first
        match node:
            case Name(name):
                return self._starts[name]
            case Repeat(item, low):
                empty, first = self._start(item)
                return empty or low == 0, first
            case Either(options):
                starts = [self._start(option) for option in options]
                return any(s[0] for s in starts), reduce(or_, (s[1] for s in starts), Chars())
        first = Chars()
        for item in children(node):
            empty, chars = self._start(item)
            first |= chars
            if not empty:
                return False, first
        return True, first

    def _spread(self, node: Expression, follow: Chars) -> None:
        if node in self._automata:
            self.of_terminal[node] |= follow
            return
        match node:
            case Name(name):
                self._of_rule[name] |= follow
            case Repeat(item, _, high):
                self._spread(item, follow if high == 1 else follow | self._start(item)[1])
            case Either(options):
                for option in options:
                    self._spread(option, follow)
            case Series(items):
                for item in reversed(items):
                    self._spread(item, follow)
                    empty, first = self._start(item)
                    follow = follow | first if empty else first
