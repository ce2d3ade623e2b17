import random
import re
from functools import cache
from itertools import product

import pytest

from pharia_host.config.limits import Limits
from pharia_host.constraints.lark import accepts
from pharia_host.constraints.recipe import answer_recipe, compile_here
from pharia_host.errors import InvalidRequest
from pharia_skill import Grammar, Regex
from tests.support.walks import walks


def compiled(format):
    return compile_here(answer_recipe(format, Limits()))


def texts(alphabet, longest):
    return ["".join(word) for size in range(longest + 1) for word in product(alphabet, repeat=size)]


@pytest.mark.parametrize(
    "pattern",
    [
        r"a|ab|1+",
        r"^(a|b$|^1)b?$",
        r"\d{2,}?/",
        r"[^a\d]*",
        r"[]a/-]+",
        r"(?i)A[B-C]*",
        r"(?P<word>\w)(?:/\w)*",
        r"(?=.*1)(?!ab)\w{,3}",
        r"a(?!b).*|\x2f\u0031",
        r"(?x) a + \/  # a comment",
    ],
)
def test_a_regex_accepts_what_pythons_does(pattern):
    constraint = compiled(Regex(pattern))
    assert not constraint.gaps
    for text in texts("ab1/", 3):
        assert accepts(constraint.grammar, text) == bool(re.fullmatch(pattern, text)), text


def test_digits_are_ascii_and_letters_need_not_be():
    grammar = compiled(Regex(r"\d\p{L}")).grammar
    assert accepts(grammar, "3é")
    assert not accepts(grammar, "٣é")


@pytest.mark.parametrize("pattern", [r"([ab])\1", r"[ab]{2}(?<!b)", r"(?:(?!ab)[ab])+", r"a\b.?"])
def test_a_regex_beyond_a_grammar_is_approximated_and_then_checked(pattern):
    constraint = compiled(Regex(pattern))
    assert constraint.gaps
    for text in texts("ab ", 3):
        matches = bool(re.fullmatch(pattern, text))
        assert (constraint.check.fault(text) is None) == matches
        assert accepts(constraint.grammar, text) or not matches


JSON_LIKE = r"""
root ::= value   # a comment
value ::= ("[" ws (value ("," ws value)*)? "]" | string | [0-9]{1,3}
    | 'true') ws
string ::= "\"" ([^"\\] | "\\" ["\\n])* "\""
ws ::= ([ \t\n] ws)?
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= [a-z]+ tail\ntail ::= "end" | "end" root', ["theend", "aendbend"], ["end"]),
        ('root ::= "(" root ")" | [a-z]* "end" [a-z]?', ["(bendy)", "end"], ["(end"]),
        ('root ::= x "b" | "(" root\nx ::= "a" | "abc" root', ["ab", "abcabb"], ["abc"]),
        (JSON_LIKE, ['[1 , "é\\"",[ true]]\n'], ["[1,]", "1234"]),
        (r'root ::= "\u00e9\x41" . | root "+" root', ["éA\n+éA🦀"], ["éA"]),
        ('root ::= "a" root?', ["a" * 5000], [""]),
    ],
)
def test_a_grammar_accepts_what_it_says(grammar, good, bad):
    constraint = compiled(Grammar(grammar))
    assert [text for text in good + bad if accepts(constraint.grammar, text)] == good


PIECES = {'"a"': "a", '"ab"': "ab", '"ba"': "ba", '"b"?': "b?", "[ab]+": "[ab]+", '"a"*': "a*"}


def derives(rules, text):
    """Every rule starts with a piece that is not empty, so plain recursion ends."""

    @cache
    def matches(items, text):
        if not items:
            return not text
        head, rest = items[0], items[1:]
        if head in rules:
            return any(matches(option + rest, text) for option in rules[head])
        ends = (end for end in range(len(text) + 1) if re.fullmatch(PIECES[head], text[:end]))
        return any(matches(rest, text[end:]) for end in ends)

    return matches(("root",), text)


def test_random_recursive_grammars_accept_what_a_backtracking_parser_does():
    pick = random.Random(3)

    def option(names):
        first = pick.choice(['"a"', '"ab"', '"ba"', "[ab]+"])
        return (first, *pick.choices([*PIECES, *names, *names], k=pick.randint(0, 3)))

    for _ in range(40):
        rules = {name: [option([]), option(["root", "x"]), option(["x"])] for name in ("root", "x")}
        source = "\n".join(f"{n} ::= {' | '.join(map(' '.join, o))}" for n, o in rules.items())
        grammar = compiled(Grammar(source)).grammar
        for text in texts("ab", 5):
            assert accepts(grammar, text) == derives(rules, text), (source, text)


def test_an_alternative_that_never_ends_is_not_offered():
    grammar = compiled(Grammar('root ::= "a" | "b" loop\nloop ::= "c" loop')).grammar
    assert walks(grammar, 10) == ["a"] * 10


@pytest.mark.parametrize(
    ("format", "reason"),
    [
        (Regex(""), "regex is empty"),
        (Regex("(a"), "never closed"),
        (Regex("a)"), "unmatched"),
        (Regex("[a"), "unfinished class"),
        (Regex("*a"), "nothing to repeat"),
        (Regex("a{3,1}"), "wrong way round"),
        (Regex("a^b"), "unsatisfiable"),
        (Regex("(?=a)b"), "unsatisfiable"),
        (Regex("(" * 5000 + ")" * 5000), "nested too deeply"),
        (Regex("b|((a{1000}){1000}){1000}"), "too large"),
        (Grammar('root ::= a{999}\na ::= b{999}\nb ::= "x"'), "too large"),
        (Grammar(""), "no rule called 'root'"),
        (Grammar("root ::= missing"), "no rule called 'missing'"),
        (Grammar('root ::= "a"\nx ::= "b'), "line 2"),
        (Grammar('root ::= "a"\nroot ::= "b"'), "defined twice"),
        (Grammar('root ::= "a" root'), "unsatisfiable"),
    ],
)
def test_a_constraint_that_cannot_be_kept_is_refused_with_the_reason(format, reason):
    with pytest.raises(InvalidRequest, match=reason):
        compiled(format)
