"""A quote is what the model means to copy, and null is served only where it means none."""

import json

import pytest

from pharia_skill import JsonSchema, Tool
from pharia_skill.csi.inference import MessageAppend
from tests.support.checkpoints import hub_folder
from tests.support.replies import believing, chat, chat_events, complete, scripted

pytestmark = pytest.mark.anyio

QUOTE = {"type": "string", "format": "quote"}
OPTIONAL = {"anyOf": [QUOTE, {"type": "null"}]}
CLAUSE = "Either party may end this lease with three months of notice to the other party"
LEASE = f"The flat has 4 rooms. {CLAUSE} in writing."


def wanting(answer):
    schema = {"type": "object", "properties": {"answer": answer}, "required": ["answer"]}
    return JsonSchema("reply", schema=schema)


@pytest.fixture(scope="module")
def answer():
    """Gives what is streamed for a model that believes in each answer as much as is said."""
    backend, engine = believing(hub_folder(), {})

    async def answer(source, shape, beliefs):
        engine.beliefs = {json.dumps({"answer": a}, ensure_ascii=False): p for a, p in beliefs}
        events = await chat_events(backend, source, response_format=wanting(shape))
        text = "".join(event.content for event in events if isinstance(event, MessageAppend))
        return json.loads(text)["answer"]

    return answer


async def test_a_long_clause_is_quoted_however_unsure_the_model_is_of_its_end(answer):
    words = CLAUSE.split()
    strays = [(" ".join([*words[:n], "zebra"]), 0.06) for n in range(1, 14)]
    assert await answer(LEASE, OPTIONAL, [(CLAUSE, 0.001), (None, 0.2), *strays]) == CLAUSE


async def test_a_model_that_wavers_among_quotes_does_not_get_null(answer):
    beliefs = [(None, 0.3), ("flat", 0.2), ("rooms", 0.18), ("party", 0.17), ("lease", 0.15)]
    assert await answer(LEASE, OPTIONAL, beliefs) == "flat"


@pytest.mark.parametrize(
    ("kinds", "wanted"),
    [([QUOTE], "4"), ([{"type": "string"}], "4"), ([QUOTE, {"type": "integer", "minimum": 3}], 4)],
)
async def test_a_model_that_means_a_bare_number_does_not_end_up_with_null(answer, kinds, wanted):
    shape = {"anyOf": [*kinds, {"type": "null"}]}
    assert await answer(LEASE, shape, [(4, 0.9), ("4", 0.07), (None, 0.03)]) == wanted


async def test_null_stands_where_the_model_prefers_it(answer):
    assert await answer(LEASE, OPTIONAL, [(None, 0.55), ("flat", 0.45)]) is None


@pytest.mark.parametrize("gap", ["\n", "\r\n", "\xa0", "\t", "  ", " \n    ", "\n\n", "\u202f"])
async def test_a_quote_crosses_any_whitespace_and_has_the_sources_own(answer, gap):
    source, own = f"The box goes to San{gap}Diego by air.", f"San{gap}Diego"
    assert await answer(source, QUOTE, [("San Diego", 0.9), ("San", 0.1)]) == own
    assert await answer(source, OPTIONAL, [(own, 0.9), ("San", 0.1)]) == own


@pytest.mark.parametrize(
    ("source", "shape", "written", "wanted"),
    [
        ("one\xa0two\r\n  three", QUOTE, "one two\nthree", "one\xa0two\r\n  three"),
        ("11 23 and 1\t2", QUOTE, "1 2", "1\t2"),
        ("in\nNew\r\nYork", QUOTE | {"maxLength": 11}, "in New York", "in\nNew"),
        ("New\nYork", {"anyOf": [QUOTE, {"enum": ["New York"]}]}, "New York", "New York"),
        ("New\nYork", QUOTE | {"pattern": "^[A-Za-z ]+$"}, "New York", "New"),
    ],
    ids=["several gaps", "whole words", "too long", "also an option", "a pattern"],
)
async def test_a_restored_quote_still_fits_its_schema(answer, source, shape, written, wanted):
    assert await answer(source, shape, [(written, 0.9), (written.split()[0], 0.1)]) == wanted


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("qwen3", '{"name": "ship", "arguments": {"answer": "San Diego"}}'),
        ("qwen3-xml", "<function=ship>\n<parameter=answer>\nSan Diego\n</parameter>\n</function>"),
    ],
)
async def test_a_quote_is_restored_in_a_call_and_in_a_completion(folders, family, call):
    texts = f"<tool_call>\n{call}\n</tool_call>", '{"answer": "San Diego"}'
    backend, _ = scripted(folders[family], *texts)
    tools = [Tool("ship", None, wanting(QUOTE).schema)]
    reply = await chat(backend, "To San\nDiego", tools=tools, reasoning_effort="low")
    assert reply.message.tool_calls[0].arguments == {"answer": "San\nDiego"}
    completion = await complete(backend, "To San\nDiego", response_format=wanting(QUOTE))
    assert json.loads(completion.text) == {"answer": "San\nDiego"}
