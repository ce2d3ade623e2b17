"""The compiler for regular expressions, as a constraint on a reply and as a schema's `pattern`.

llguidance has no anchors or lookahead, so those are rewritten with its `&` and `~`.
"""

import math
import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import jsonschema_rs

from .expressions import (
    ANY_CHAR,
    ANYTHING,
    Anchor,
    Chars,
    Either,
    Expression,
    Lookahead,
    Repeat,
    Series,
    nullable,
    shortest_match,
    to_regex,
    walk,
)
from .lark import NOTHING, Check, GrammarCheck, GrammarError, Rules, is_satisfiable

_MISMATCH = "it does not match the regex's `pattern`"


class WholeRegex:
    def __init__(self, source: str) -> None:
        if not source:
            raise GrammarError("is empty")
        self._pattern = Pattern(source, whole=True)
        self.gaps = frozenset(() if self._pattern.exact else ("pattern",))
        rules = Rules()
        self.grammar = rules.lark(self.rule(rules))
        if not is_satisfiable(self.grammar):
            raise GrammarError("is unsatisfiable: no text matches it")
        self.check: Check = GrammarCheck(self.grammar, _MISMATCH, is_plain_regex(source))
        if not self._pattern.exact:
            _backtracking(source)
            self.check = _BacktrackingCheck(source)

    def rule(self, rules: Rules) -> str:
        return self._pattern.terminal(rules)


@dataclass(frozen=True)
class _BacktrackingCheck:
    """For backreferences, lookbehind and word boundaries."""

    source: str
    is_cheap = False

    def fault(self, text: str) -> str | None:
        return None if _backtracking(self.source).is_valid(text) else _MISMATCH


def _backtracking(source: str) -> jsonschema_rs.Validator:
    try:
        return jsonschema_rs.validator_for({"pattern": f"^(?:{source})$"}, offline=True)
    except jsonschema_rs.ValidationError as error:
        raise GrammarError(f"is malformed: {error.message[-200:]}") from error


_LONGEST = 200
_MOST_COPIES = 10_000
# Lookarounds and flags; backreferences, word boundaries and Unicode classes.
_COSTLY = re.compile(r"\(\?(?!:)|\\[1-9kbBpP]|\[:")
_COUNT = re.compile(r"(\d+)[ ,]*\}")


def is_plain_regex(source: object) -> bool:
    """Whether compiling and matching it are known to take little time."""
    return (
        isinstance(source, str)
        and len(source) <= _LONGEST
        and not _COSTLY.search(source)
        and math.prod(int(count) or 1 for count in _COUNT.findall(source)) <= _MOST_COPIES
    )


_MAX_PATHS = 256
MOST_SEARCHES = 6
"""Each search that runs beside another doubles the states that the matcher can be in."""
Path = tuple[Expression, ...]


class Pattern:
    """Unless it is `exact`, the terminal accepts some texts that the regex does not."""

    def __init__(self, source: str, *, whole: bool = False, rust: bool = False) -> None:
        """Like JSON Schema's `pattern`, it may match anywhere, unless it must match the `whole`."""
        reader = _RustRegexReader(source) if rust else RegexReader(source)
        shortest_match(reader.tree)
        self.exact = not reader.approximate
        before, after = (Anchor(True), Anchor(False)) if whole else (ANYTHING, ANYTHING)
        self.searches = int(not whole and not source.removeprefix("(?u)").startswith("^"))
        self._tree = Series((before, self._within_reach(reader.tree), after))
        self.terminal(Rules())

    def terminal(self, rules: Rules, spell: Callable[[Chars], str] = Chars.regex) -> str:
        def either(node: Expression, at_start: bool) -> str:
            paths = (series(path, at_start) for path in self._paths(node))
            return rules.terminal(" | ".join(filter(None, paths)) or NOTHING)

        def series(path: Path, at_start: bool) -> str | None:
            if Anchor(True) in path and not at_start:
                self.exact = False
            if (trimmed := _apply_anchors(path)) is None:
                return None
            # Right to left, because a lookahead limits all that comes after it.
            rest, end = '""', len(trimmed)
            for at in reversed(range(end)):
                if isinstance(look := trimmed[at], Lookahead):
                    ahead = either(Series((look.item, ANYTHING)), at_start and at == 0)
                    limited = rules.terminal(f"{plain(trimmed[at + 1 : end])} {rest}")
                    rest, end = rules.terminal(f"{limited} & {'~' * look.negative}{ahead}"), at
            return f"{plain(trimmed[:end])} {rest}"

        def plain(items: Path) -> str:
            return f"/(?:{to_regex(Series(items), spell)})/"

        return either(self._tree, at_start=True)

    def _within_reach(self, node: Expression) -> Expression:
        """Without the lookaheads that are one search too many."""
        match node:
            case Lookahead(item) if any(isinstance(p, Repeat) and p.high != 1 for p in walk(item)):
                if self.searches == MOST_SEARCHES:
                    self.exact = False
                    return Series()
                self.searches += 1
            case Series(items):
                return Series(tuple(map(self._within_reach, items)))
            case Either(options):
                return Either(tuple(map(self._within_reach, options)))
            case Repeat(item, low, high):
                return Repeat(self._within_reach(item), low, high)
        return node

    def _paths(self, node: Expression) -> list[Path]:
        """The alternatives, multiplied out just until no assertion lies inside a group."""
        if isinstance(node, (Anchor, Lookahead)) or not _asserts(node):
            return [(node,)]
        paths: list[Path] | None = None
        match node:
            case Either(options):
                paths = [path for option in options for path in self._paths(option)]
            case Repeat(item, low, 1):
                paths = self._paths(item) + ([] if low else [()])
            case Series(items):
                paths = [()]
                for item in items:
                    paths = [a + b for a, b in product(paths[: _MAX_PATHS + 1], self._paths(item))]
        if paths is None or len(paths) > _MAX_PATHS:
            self.exact = False
            return [(node,)]
        return paths


def _asserts(node: Expression) -> bool:
    return any(isinstance(part, (Anchor, Lookahead)) for part in walk(node))


def _apply_anchors(path: Path) -> Path | None:
    """What lies before a `^` or after a `$` has to be empty. `None` if it cannot be."""
    start = max((at for at, item in enumerate(path) if item == Anchor(True)), default=-1)
    end = min((at for at, item in enumerate(path) if item == Anchor(False)), default=len(path))
    kept = []
    for at, item in enumerate(path):
        if isinstance(item, Lookahead) or start < at < end:
            kept.append(item)
        elif not nullable(item):
            return None
    return tuple(kept)


_DIGIT = Chars.among(string.digits)
_WORD = Chars.among(string.ascii_letters + string.digits + "_")
# Dialects differ on which characters are spaces, so neither \s nor \S gets the disputed ones.
_SURELY_SPACE = Chars.among(" \t\n\r\f\v")
_MAYBE_SPACE = (
    _SURELY_SPACE
    | Chars.among("\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")
    | Chars(((0x2000, 0x200A),))
)
_CONTROL = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "b": "\b", "0": "\0"}
_LAYOUT = r"(?:\s|#[^\n]*)+"
_POSIX = {
    "alpha": string.ascii_letters,
    "digit": string.digits,
    "alnum": string.ascii_letters + string.digits,
    "upper": string.ascii_uppercase,
    "lower": string.ascii_lowercase,
    "xdigit": string.hexdigits,
    "punct": string.punctuation,
    "space": string.whitespace,
}


class RegexReader:
    """Reads JSON Schema's dialect (ECMA-262), with the usual borrowings from Python's.

    `tree` matches what the pattern does or, if `approximate`, more.
    """

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0
        self._flags: set[str] = set()
        self.approximate = False
        self.tree = self._either()
        if self._at < len(pattern):
            raise self._error("an unmatched ')'")

    def _take(self, regex: str) -> re.Match[str] | None:
        found = re.compile(regex, re.DOTALL).match(self._pattern, self._at)
        if found:
            self._at = found.end()
        return found

    def _error(self, what: str) -> GrammarError:
        return GrammarError(f"has {what} at position {self._at} of {self._pattern[:200]!r}")

    def _either(self) -> Expression:
        options = [self._series()]
        while self._take(r"\|"):
            options.append(self._series())
        return options[0] if len(options) == 1 else Either(tuple(options))

    def _series(self) -> Expression:
        items = []
        while not self._take(r"(?=[|)]|\Z)"):
            atom = self._atom()
            if "x" in self._flags:
                self._take(_LAYOUT)
            items.append(self._repeated(atom))
        return items[0] if len(items) == 1 else Series(tuple(items))

    def _repeated(self, item: Expression) -> Expression:
        if found := self._take(r"[*+?]"):
            low, high = {"*": (0, None), "+": (1, None), "?": (0, 1)}[found[0]]
        elif found := self._take(r"\{(?=,?[0-9])([0-9]{0,9})(,?)([0-9]{0,9})\}"):
            low = int(found[1] or 0)
            high = (int(found[3]) if found[3] else None) if found[2] else low
            if high is not None and high < low:
                raise self._error("a repetition whose bounds are the wrong way round")
        else:
            return item
        # Laziness changes which match is found, but not whether there is one.
        if not self._take(r"\?") and self._take(r"\+"):
            self.approximate = True
        return Repeat(item, low, high)

    def _atom(self) -> Expression:
        if "x" in self._flags and self._take(_LAYOUT):
            return Series()
        if self._take(r"\("):
            return self._group()
        if self._take(r"\["):
            return self._class()
        if self._take(r"\."):
            return ANY_CHAR if "s" in self._flags else ~Chars.among("\n\r\u2028\u2029")
        if found := self._take(r"[$^]|\\[AzZ]"):
            if "m" in self._flags:
                return self._unsupported(Series())
            return Anchor(at_start=found[0] in ("^", r"\A"))
        if self._take(r"\\[bB]"):
            return self._unsupported(Series())
        if self._take(r"\\[1-9][0-9]?|\\k<\w+>"):
            return self._unsupported(ANYTHING)
        if self._take(r"(?=[*+?])"):
            raise self._error("nothing to repeat")
        return self._cased(self._member(negated=False))

    def _unsupported(self, stand_in: Expression) -> Expression:
        self.approximate = True
        return stand_in

    def _group(self) -> Expression:
        if self._take(r"\?P=\w+\)"):
            return self._unsupported(ANYTHING)
        outer = self._flags
        if flags := self._take(r"\?([imsux]*)(?:-([imsux]+))?([:)])"):
            self._flags = (outer | set(flags[1])) - set(flags[2] or "")
            if flags[3] == ")":
                return Series()
        kind = found[1] if (found := self._take(r"\?(<?[=!]|>|P?<\w+>)")) else ""
        inner = self._either()
        self._flags = outer
        if not self._take(r"\)"):
            raise self._error("a '(' that is never closed")
        if kind in ("=", "!"):
            return Lookahead(inner, negative=kind == "!")
        if kind in ("<=", "<!"):
            return self._unsupported(Series())
        return self._unsupported(inner) if kind == ">" else inner

    def _class(self) -> Chars:
        negated = bool(self._take(r"\^"))
        # Python takes a `]` that comes first as a member. ECMA-262 ends an empty class there.
        members = [Chars.among("]")] if self._take(r"\](?=[^\[]*\])") else []
        while not self._take(r"\]"):
            if posix := self._take(rf"\[:({'|'.join(_POSIX)}):\]"):
                members.append(Chars.among(_POSIX[posix[1]]))
                continue
            members.append(first := self._member(negated))
            if _is_single(first) and self._take(r"-(?![\]]|\\[dDwWsSpP])"):
                last = self._member(negated)
                if first.ranges[0] > last.ranges[0]:
                    raise self._error("a range whose ends are the wrong way round")
                members.append(Chars(((first.ranges[0][0], last.ranges[0][0]),)))
        if any(member.source for member in members):
            return Chars(
                source=f"[{'^' * negated}{''.join(self._cased(m).regex() for m in members)}]"
            )
        chars = self._cased(Chars.of(span for member in members for span in member.ranges))
        return ~chars if negated else chars

    def _member(self, negated: bool) -> Chars:
        """One character, or one of the classes that have a letter."""
        if found := self._take(r"\\([dDwWsS])"):
            letter = found[1]
            space = _SURELY_SPACE if letter.islower() != negated else _MAYBE_SPACE
            chars = {"d": _DIGIT, "w": _WORD, "s": space}[letter.lower()]
            return chars if letter.islower() else ~chars
        if found := self._take(r"\\[pP](\{[\w =]+\}|[A-Z])"):
            return Chars(source=found[0])
        return Chars.among(self._character())

    def _character(self) -> str:
        if found := self._take(r"(?i)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})"):
            return bytes.fromhex(found[1] + found[2]).decode("utf-16-be")
        digit = "[0-9a-fA-F]"
        spellings = rf"[xu]\{{({digit}+)\}}|x({digit}{{2}})|u({digit}{{4}})|U({digit}{{8}})"
        if found := self._take(rf"\\(?:{spellings})"):
            return chr(min(int(found[found.lastindex or 0], 16), 0x10FFFF))
        if found := self._take(r"\\c([A-Za-z])"):
            return chr(ord(found[1]) % 32)
        if found := self._take(r"\\(.)"):
            return _CONTROL.get(found[1], found[1])
        if found := self._take(r"[^\\]"):
            return found[0]
        raise self._error("an unfinished class or escape")

    def _cased(self, chars: Chars) -> Chars:
        if "i" not in self._flags:
            return chars
        # A range that is wider than an alphabet holds both cases already.
        spans = (range(low, high + 1) for low, high in chars.ranges if high - low < 512)
        swapped = (chr(code).swapcase() for span in spans for code in span)
        both = chars | Chars.among("".join(char for char in swapped if len(char) == 1))
        return chars if chars.source else both


def _is_single(chars: Chars) -> bool:
    return len(chars.ranges) == 1 and chars.ranges[0][0] == chars.ranges[0][1]


_CLASS_PART = r"\\.|\[:\^?\w+:\]|\[\^?\]?|."


class _RustRegexReader(RegexReader):
    """Reads a regex as pydantic does, in the dialect of Rust's `regex`.

    llguidance speaks the same dialect, so it is handed each class as it was written.
    """

    def _atom(self) -> Expression:
        if "s" not in self._flags and self._take(r"\."):
            return ~Chars.among("\n")
        return super()._atom()

    def _class(self) -> Chars:
        self._at -= 1
        parts, depth = [], 0
        while found := self._take(_CLASS_PART):
            part = found[0]
            depth += (part in ("[", "[^", "[]", "[^]")) - (part == "]")
            parts.append(r"\x2f" if part in ("/", r"\/") else part.replace("\n", r"\n"))
            if not depth:
                flags = "".join(sorted(self._flags & {"i", "x"}))
                return Chars(source="".join(parts), flags=flags)
        raise self._error("an unfinished class or escape")

    def _member(self, negated: bool) -> Chars:
        if found := self._take(r"\\[dDwWsS]"):
            return Chars(source=found[0])
        return super()._member(negated)
