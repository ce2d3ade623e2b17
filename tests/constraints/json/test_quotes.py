import json
import random

import pytest

from pharia_host.config.limits import Limits
from pharia_host.constraints.contract import Contract
from pharia_host.constraints.json.grammar import bare_string
from pharia_host.constraints.lark import Rules, accepts
from pharia_host.errors import InvalidRequest
from pharia_skill import ChatParams, JsonSchema, NamedToolChoice, Tool
from tests.support.walks import walks

QUOTE = {"type": "string", "format": "quote"}
ORDER_ID = QUOTE | {"pattern": "^A-[0-9]+$"}
SOURCES = [
    'Send "3" lamps\r\n\tto C:\\new\\Oslo\x0c\x1b[0m, order A-1234, 10kg.',
    "東京都に送る 서울에 กรุงเทพมหานคร दिल्ली القاهرة Mu\u0308ller Москва 🦀🎉\u2028\x7f/",
]


def compiled(schema, sources=SOURCES, limits=None):
    params = ChatParams(response_format=JsonSchema("test", schema=schema))
    return Contract.of(params, limits or Limits(), sources).answer


def allows(schema, value, sources=SOURCES):
    return accepts(compiled(schema, sources).grammar, json.dumps(value, ensure_ascii=False))


@pytest.mark.parametrize(
    "text",
    [
        *SOURCES,
        '"3"',
        "lamps\r\n\tto",
        "\\new\\",
        "10",
        "京都",
        "서울",
        "เทพ",
        "दिल्ली",
        "قاهرة",
        "🦀",
    ],
)
def test_any_run_of_words_can_be_quoted(text):
    assert allows(QUOTE, text)


@pytest.mark.parametrize(
    "text",
    ["", " ", " lamps", "lamps\r\n", "send", "Osl", "A-12", "Mu", "द", ".東", ".\0東", "Paris"],
)
def test_nothing_else_can_be(text):
    assert not allows(QUOTE, text)


def test_every_walk_quotes_in_lists_and_nested_objects():
    inner = {"type": "object", "properties": {"q": QUOTE | {"maxLength": 9}}, "required": ["q"]}
    constraint = compiled({"type": "array", "items": inner, "minItems": 2})
    quotes = [item["q"] for text in walks(constraint.grammar, 40) for item in json.loads(text)]
    assert len(set(quotes)) > 10
    assert not constraint.gaps
    quotes = [constraint.check.sources.restore(quote, 9) for quote in quotes]
    assert all(0 < len(q) <= 9 and any(q in source for source in SOURCES) for q in quotes)


def test_a_quote_that_is_written_bare_is_a_quote_too():
    rules = Rules()
    grammar = rules.lark(bare_string(compiled(QUOTE).shape, rules))
    assert all(accepts(grammar, source) for source in SOURCES)
    flat = [" ".join(source.split()) for source in SOURCES]
    for text in walks(grammar, 20):
        assert text and any(" ".join(text.split()) in source for source in flat)


def test_a_pattern_narrows_the_quote():
    assert set(walks(compiled(ORDER_ID).grammar, 5)) == {'"A-1234"'}


@pytest.mark.parametrize(("schema", "sources"), [(QUOTE, []), (QUOTE, [" \n"]), (ORDER_ID, ["A-"])])
def test_with_nothing_to_quote_only_null_is_left(schema, sources):
    assert set(walks(compiled({"anyOf": [schema, {"type": "null"}]}, sources).grammar, 5)) == {
        "null"
    }
    with pytest.raises(InvalidRequest, match="sources hold no text that fits"):
        compiled(schema, sources)


def test_a_tool_whose_quote_is_not_in_the_sources_cannot_be_called():
    cancel = Tool("cancel", None, {"properties": {"id": ORDER_ID}, "required": ["id"]})
    tools = [cancel, Tool("ping")]
    assert list(Contract.of(ChatParams(tools=tools), Limits(), ["A-1"]).tools) == ["cancel", "ping"]
    assert list(Contract.of(ChatParams(tools=tools), Limits(), ["Hi"]).tools) == ["ping"]
    with pytest.raises(InvalidRequest, match="needs a quote"):
        Contract.of(
            ChatParams(tools=tools, tool_choice=NamedToolChoice("cancel")), Limits(), ["Hi"]
        )


def test_the_final_check_knows_the_sources():
    constraint = compiled({"properties": {"q": QUOTE}})
    assert constraint.check.fault('{"q": "Oslo"}') is None
    assert "quote" in constraint.check.fault('{"q": "Paris"}')
    assert constraint.check.fault('{"q": ""}')


def test_a_long_source_is_quoted_to_its_end():
    pick = random.Random(0)
    source = "".join(chr(0x4E00 + pick.randrange(3000)) for _ in range(100_000))
    assert allows(QUOTE | {"maxLength": 60}, source[-50:], [source])


def test_only_sources_that_are_quoted_have_a_limit():
    limits = Limits(constraint_size=100)
    assert compiled({"type": "string"}, ["x" * 101], limits)
    with pytest.raises(InvalidRequest, match=r"sources.*limits\.constraint-size"):
        compiled(QUOTE, ["x" * 101], limits)


def test_a_pattern_that_a_long_source_lacks_leaves_null():
    source = " ".join(f"w{number}" for number in range(8000))
    schema = {"anyOf": [QUOTE | {"pattern": "ZZ-[0-9]{4}"}, {"type": "null"}]}
    assert walks(compiled(schema, [source]).grammar, 1) == ["null"]
