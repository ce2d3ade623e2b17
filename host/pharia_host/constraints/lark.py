"""Grammars in llguidance's dialect of Lark: built up rule by rule, and matched without a model."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

ANY_TEXT = "/(?s:.*)/"
NOTHING = r"/[^\x00-\x{10ffff}]/"


class Rules:
    """Each method takes Lark expressions and returns one. Equal bodies share a name.

    llguidance's lexer is greedy and never steps back: while one terminal can go on, it ends no
    shorter one. So no terminal may be able to run on into what follows another.
    """

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = 0

    def terminal(self, body: str) -> str:
        """A regular language, matched in one piece. Only here may `&` and `~` be used."""
        return self._name("T", body)

    def rule(self, body: str) -> str:
        return self._name("r", body)

    def either(self, options: Iterable[str]) -> str:
        distinct = list(dict.fromkeys(options))
        return self.rule(" | ".join(distinct) or NOTHING)

    def reserve(self, prefix: str = "r") -> str:
        """The name of a rule to `define` later, so that it can refer to itself."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def _name(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = self.reserve(prefix)
            self.define(name, body)
        return self._names[prefix, body]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def escape(text: str) -> str:
    """A regex for exactly `text`, which can stand between Lark's slashes or in a class."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def times(low: int, high: int | None) -> str:
    """A repetition, as both Lark and regexes spell it."""
    short = {(0, None): "*", (1, None): "+", (0, 1): "?", (1, 1): ""}
    return short.get((low, high), f"{{{low},{'' if high is None else high}}}")


def one_of(texts: Iterable[str]) -> str:
    return f"/{prefix_tree(texts, escape)}/"


def prefix_tree(texts: Iterable[str], spell: Callable[[str], str], depth: int = 12) -> str:
    """A regex for a set of texts, longest first. A flat list of thousands would match slowly."""
    ordered = sorted(set(texts), reverse=True)
    if len(ordered) <= 8 or not depth:
        return f"(?:{'|'.join(map(spell, ordered))})"
    first, last = ordered[-1], ordered[0]
    shared = next((at for at, char in enumerate(first) if char != last[at]), len(first))
    groups: dict[str, list[str]] = {}
    for text in ordered:
        groups.setdefault(text[shared : shared + 1], []).append(text[shared:])
    branches = (prefix_tree(group, spell, depth - 1) for group in groups.values())
    return f"{spell(first[:shared])}(?:{'|'.join(branches)})"


# The defaults fail in the middle of a reply on grammars that are well within the size limit.
PARSER_LIMITS = LLParserLimits(
    max_items_in_row=30_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=4_000_000,
    step_max_items=2_000_000,
    verbose_errors=False,
)
# How llguidance reports a panic, or one of its own limits. Neither means anything to a caller.
_EXHAUSTED = re.compile(r"(?i)panic|fuel|limit|too (?:many|big|large)|TooComplex|max is")


class GrammarError(ValueError):
    """A constraint cannot be enforced. The message continues a sentence that names it."""


class TooComplex(GrammarError):
    def __init__(self, message: str = "is too complex to enforce. Simplify it") -> None:
        super().__init__(message)


class Check(Protocol):
    """The final check of a text. It can be sent to a worker."""

    @property
    def is_cheap(self) -> bool:
        """Whether its time is known to grow no faster than the text."""

    def fault(self, text: str) -> str | None:
        """What is wrong with a finished text, if anything."""


@dataclass(frozen=True)
class GrammarCheck:
    grammar: str
    mismatch: str
    is_cheap: bool = False

    def fault(self, text: str) -> str | None:
        return None if accepts(self.grammar, text) else self.mismatch


def is_satisfiable(grammar: str) -> bool:
    """Whether a reply can start. Raises `GrammarError` if llguidance cannot compile the grammar."""
    matcher = start_matching(grammar)
    allowed = any(matcher.compute_bitmask())
    if matcher.is_error() and "NoExtension" not in matcher.get_error():
        raise TooComplex
    return (
        allowed and not matcher.is_error() and (matcher.is_accepting() or not matcher.is_stopped())
    )


def accepts(grammar: str, text: str) -> bool:
    matcher = start_matching(grammar)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def may_start(grammar: str, text: str) -> bool:
    return start_matching(grammar).consume_tokens(list(text.encode()))


def start_matching(grammar: str) -> LLMatcher:
    matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=PARSER_LIMITS)
    if matcher.is_error():
        raise failure(matcher)
    return matcher


def failure(matcher: LLMatcher) -> GrammarError:
    line = matcher.get_error().strip().partition("\n")[0]
    if _EXHAUSTED.search(line):
        return TooComplex()
    reason = line if len(line) <= 200 else f"{line[:80]} ... {line[-120:]}"
    return GrammarError(f"cannot be enforced: {reason}")


class _Bytes:
    tokens = [*(bytes([byte]) for byte in range(256)), b"<end>"]
    eos_token_id = 256
    bos_token_id = None
    special_token_ids = [256]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])
