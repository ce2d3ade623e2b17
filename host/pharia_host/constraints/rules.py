"""A grammar in llguidance's dialect of Lark, built up rule by rule."""

import json
from collections.abc import Callable, Iterable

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
