"""Schemas, regexes and grammars in the spellings that other servers read.

We take more than they do. Where a server lacks a feature, what it gets allows more, and the check
of the reply catches the rest. Grammars are written anew from our parsed tree, in the plain GBNF
that llama.cpp and xgrammar share.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from pharia_skill.csi.inference import ChatParams, JsonSchema
from pharia_skill.csi.subschemas import Table, rewritten

from ...constraints.ebnf import EbnfReader
from ...constraints.expressions import (
    Chars,
    Either,
    Expression,
    Name,
    Repeat,
    Series,
    to_regex,
    walk,
)
from ...constraints.json.check import BOUNDS, QUOTE, is_rust_pattern
from ...constraints.json.formats import CHECKS
from ...constraints.lark import GrammarError
from ...constraints.regex import RegexReader
from ...constraints.written.as_text import for_other_server
from ...constraints.written.source import Source
from ..model import Params

# Servers refuse a format that they do not know, so the model is told in words.
_HINTS = {name: f"Format: {name}." for name in (*CHECKS, "idn-email")} | {
    QUOTE: "Copy it word for word from the text.",
    "iso-date-time": "As YYYY-MM-DDTHH:MM:SS, with a zone only if one is given.",
    "date-time-local": "As YYYY-MM-DDTHH:MM:SS, with no zone.",
    "iso-time": "As HH:MM:SS, with a zone only if one is given.",
    "iso-duration": "An ISO 8601 duration, such as P1DT2H.",
    "whatwg-url": "A URL.",
    "idn-email": "An email address.",
}
# Read as ECMA-262, these would rule out ordinary text. Digits and spaces are nearly always ASCII.
_DEPENDS_ON_DIALECT = re.compile(r"\\[wWbBpP]|\[[^\]]*(\[|&&|--|~~)")

# llama.cpp writes a match between quotes as it is, without JSON's escapes.
_UNESCAPED = ~(Chars.of([(0, 0x1F)]) | Chars.among('"\\'))
# llama.cpp writes a repetition out, and refuses a longer one.
_MOST_REPEATS = 1000


def with_standard_schemas(params: Params, source: Source | None = None) -> Params:
    """What a model may copy from `source` is asked for as text, and read by the host."""

    def standard(schema: Any) -> Any:
        return rewritten(
            for_other_server(schema, source) if source and schema else schema, _standard
        )

    changes: dict[str, Any] = {}
    if isinstance(wanted := params.response_format, JsonSchema):
        changes["response_format"] = replace(wanted, schema=standard(wanted.schema))
    if isinstance(params, ChatParams) and params.tools:
        changes["tools"] = [replace(t, input_schema=standard(t.parameters)) for t in params.tools]
    return replace(params, **changes)


def _standard(part: Table) -> Table:
    hints = [f"{key}: {part.pop(key)}." for key in BOUNDS if key in part]
    if isinstance(name := part.get("format"), str) and name in _HINTS:
        hints.insert(0, _HINTS[part.pop("format")])
    if is_rust_pattern(part.get("pattern")):
        pattern = part.pop("pattern").removeprefix("(?u)")
        if _DEPENDS_ON_DIALECT.search(pattern):
            hints.append(f"It matches {pattern}")
        else:
            part["pattern"] = pattern
    if hints:
        part["description"] = " ".join([str(part.get("description", "")), *hints]).strip()
    return part


def with_plain_patterns(schema: Any) -> Any:
    """Patterns in the few spellings that llama.cpp turns into a grammar.

    Even `\\d` is beyond it, and ends the process in which Ollama runs the model.
    """
    return rewritten(schema, _with_plain_pattern)


def _with_plain_pattern(part: Table) -> Table:
    """A pattern that cannot be spelled so is left to our own check of the reply."""
    if isinstance(part.get("pattern"), str) and (pattern := _plain(part.pop("pattern"))):
        part["pattern"] = pattern
    return part


def _plain(pattern: str) -> str | None:
    if not (pattern.startswith("^") and pattern.endswith("$")):
        return None
    try:
        tree = RegexReader(pattern).tree
    except GrammarError:
        return None
    if any(isinstance(node, Chars) and not node.overlaps(_UNESCAPED) for node in walk(tree)):
        return None
    spelled = to_regex(tree, lambda chars: _character_class(chars & _UNESCAPED))
    return f"^{spelled.replace('(?:', '(')}$"


def regex_to_gbnf(pattern: str) -> str:
    return f"root ::= {_spell(RegexReader(pattern).tree, {})}"


def grammar_to_gbnf(grammar: str) -> str:
    rules = EbnfReader(grammar).rules
    names = {name: f"rule-{number}" for number, name in enumerate(rules)} | {"root": "root"}
    return "\n".join(f"{names[name]} ::= {_spell(body, names)}" for name, body in rules.items())


def _character_class(chars: Chars) -> str:
    return f"[{''.join(f'{_character(low)}-{_character(high)}' for low, high in chars.ranges)}]"


def _spell(node: Expression, names: Mapping[str, str]) -> str:
    match node:
        case Name(name):
            return names[name]
        case Chars(ranges) if ranges:
            return _character_class(node)
        case Chars(source=None):
            return r"[^\U00000000-\U0010ffff]"
        case Chars():
            return r"[^\n]"
        case Series(items) if items:
            words = []
            for literal, run in groupby(items, lambda item: bool(_literal(item))):
                if literal:
                    words.append(f'"{"".join(map(_literal, run))}"')
                else:
                    words += (_spell(item, names) for item in run)
            return " ".join(words)
        case Either(options):
            return f"({' | '.join(_spell(option, names) for option in options)})"
        case Repeat(item, low, high):
            most = "" if high is None or high > _MOST_REPEATS else high
            return f"({_spell(item, names)}){{{min(low, _MOST_REPEATS)},{most}}}"
    return '""'


def _literal(node: Expression) -> str:
    match node:
        case Chars([(low, high)]) if low == high:
            return _character(low)
    return ""


def _character(code: int) -> str:
    return chr(code) if chr(code).isascii() and chr(code).isalnum() else f"\\U{code:08x}"
