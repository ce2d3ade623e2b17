import re
from itertools import product

import pytest

from pharia_host.constraints.ebnf import Ebnf
from pharia_host.inference.remote.schemas import grammar_to_gbnf, regex_to_gbnf, with_plain_patterns

TEXTS = ["".join(letters) for length in range(4) for letters in product('a1"]ö', repeat=length)]


@pytest.mark.parametrize("pattern", [r"^a+\d?$", r'(a|"\]|)ö{1,2}', r"[^a-z]{2,}", r'[\]"].*'])
def test_the_grammar_accepts_what_the_regex_matches(pattern):
    grammar = Ebnf(regex_to_gbnf(pattern))
    accepted = [text for text in TEXTS if grammar.check.fault(text) is None]
    assert accepted == [text for text in TEXTS if re.fullmatch(pattern, text)] != []


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ("root ::= my_rule+\nmy_rule ::= [\\w]", "[a1]+"),
        ("root ::= 'a'\n  | \"\\\"]\" rule-0 # No more.\nrule-0 ::= 'ö' | ''", 'a|"]ö?'),
        ('root ::= ("a" "1"){1,5000} .?', "a1.?"),
    ],
)
def test_a_grammar_is_written_anew_and_means_the_same(grammar, pattern):
    written = grammar_to_gbnf(grammar)
    assert not re.search(r"_|\\w|^\s*\||'|5000", written, re.MULTILINE)
    accepted = [text for text in TEXTS if Ebnf(written).check.fault(text) is None]
    assert accepted == [text for text in TEXTS if re.fullmatch(pattern, text)]


@pytest.mark.parametrize("pattern", [r"^\d{2}$", r"^(?:a|\])+?\w?$", r"^[^a].$"])
def test_a_plain_pattern_matches_the_same_but_for_quotes(pattern):
    schema = with_plain_patterns({"properties": {"pattern": {"anyOf": [{"pattern": pattern}]}}})
    plain = schema["properties"]["pattern"]["anyOf"][0]["pattern"]
    assert not re.search(r"\\[dw]|\(\?", plain)
    for text in (text for text in TEXTS if text.isascii()):
        assert bool(re.match(plain, text)) == bool(re.match(pattern, text) and '"' not in text)


@pytest.mark.parametrize("pattern", [r"\d", r"^\p{L}$", '^"$'])
def test_a_pattern_with_no_plain_spelling_is_left_out(pattern):
    assert with_plain_patterns({"type": "string", "pattern": pattern}) == {"type": "string"}
