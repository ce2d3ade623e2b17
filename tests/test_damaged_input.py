"""Whatever our own parsers are given, they answer or refuse it in their own words.

Each `check_*` takes any text or bytes, so a fuzzer such as atheris can drive it too.
"""

import random
from contextlib import suppress

import pytest

from pharia_host.constraints.ebnf import Ebnf
from pharia_host.constraints.lark import GrammarError
from pharia_host.constraints.regex import Pattern, WholeRegex
from pharia_host.formats import parse_reply
from pharia_host.formats.named import NAMED
from pharia_host.inference.remote.schemas import grammar_to_gbnf, regex_to_gbnf
from pharia_host.sandbox.native import sharing
from pharia_skill import Tool
from pharia_skill.registry.artifact import NotASkill, read_component
from tests.support.small_skills import answering

REGEXES = [
    r"^(?=.*\d)(?!a)[a-c\d\-]{2,5}(?:x|\u00e9|\x41)+?$",
    r"(?i)(?P<a>[^\W_]\p{Lu})\1\b\u{1F980}[\ud83e\udd80]\cA",
    r"(?x) [[:alpha:]&&[^a]] \x{41} (?s:.) {2,} # note",
]
GRAMMARS = [
    'root ::= "x,x" | []*',
    'root ::= "a\\n" item{1,3} | [^b-d\\x41\\u00e9]+ # note\nitem ::= ("(" root ")" | .)?',
    "root ::= list\nlist ::= 'x' \",\" list\n  | [\\w]*",
]
REPLIES = [
    '<think>a</think><tool_call>{"name": "f", "arguments": {"a": [1e3, "\\u00e9"]}}</tool_call>',
    "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
    '[TOOL_CALLS]f[ARGS]{"a": null}[TOOL_CALLS][{"name": "f", "arguments": "{}"}]',
    "[f(a=[1, True], b='x')]",
    "<tool_call>f<arg_key>a</arg_key><arg_value>{}</arg_value></tool_call>",
]
TOOLS = [Tool("f", None, {"properties": {"a": {}, "b": {"type": ["string", "integer"]}}})]


def check_regex(text):
    with suppress(GrammarError):
        WholeRegex(text).check.fault("a1")
        regex_to_gbnf(text)
    with suppress(GrammarError):
        Pattern(text, rust=True)


def check_grammar(text):
    try:
        grammar = Ebnf(text)
    except GrammarError:
        return
    again = Ebnf(grammar_to_gbnf(text))
    for sample in ("", "a", "x,x", "a\n"):
        assert grammar.check.fault(sample) == again.check.fault(sample)


def check_reply(text):
    format = list(NAMED)[len(text) % len(NAMED)].name
    assert parse_reply(format, text, TOOLS) == parse_reply(format, [text], TOOLS)


def check_component(data):
    with suppress(NotASkill):
        read_component(data)
    with suppress(sharing.ReservedImport):
        parts = sharing.split(data)
        assert all(module in data for module in parts.modules.values())


def damaged(samples, count):
    pick = random.Random(0)
    yield from samples
    for _ in range(count):
        sample = pick.choice(samples)
        for _ in range(pick.randint(1, 4)):
            other, at = pick.choice(samples), pick.randrange(len(sample) + 1)
            start = pick.randrange(len(other))
            piece = other[start : start + pick.choice([0, 1, 1, 5])]
            sample = sample[:at] + piece + sample[at + pick.choice([0, 1, 3]) :]
        yield sample


@pytest.mark.parametrize(
    ("check", "samples", "count"),
    [(check_regex, REGEXES, 300), (check_grammar, GRAMMARS, 300), (check_reply, REPLIES, 600)],
    ids=["regex", "grammar", "reply"],
)
def test_damaged_text_is_read_or_refused(check, samples, count):
    for text in damaged(samples, count):
        check(text)


def test_a_damaged_component_is_read_or_refused(monkeypatch):
    monkeypatch.setattr(sharing, "_SMALLEST_CODE", 0)
    for data in damaged([answering(1)], 1000):
        check_component(data)
