"""With `on_limit="close"`, a reply that runs out of tokens still ends, and ends valid."""

import json

import jsonschema
import pytest

from pharia_host.errors import InvalidRequest
from pharia_skill import JsonSchema, NamedToolChoice, Regex, Tool
from pharia_skill.csi.inference import Assessment, FinishReason, MessageAppend
from tests.support.replies import chat, chat_events, scripted

pytestmark = pytest.mark.anyio

TEXT, COUNT = {"type": "string"}, {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def closing(schema, max_tokens):
    wanted = JsonSchema("reply", schema=schema)
    return {"response_format": wanted, "max_tokens": max_tokens, "on_limit": "close"}


async def closed(folders, schema, max_tokens, *texts, **params):
    """Each byte is one token here. A text after the first is what follows a cut."""
    backend, _ = scripted(folders["plain"], *texts)
    reply = await chat(backend, **closing(schema, max_tokens), **params)
    assert reply.finish_reason == FinishReason.STOP
    assert len(reply.message.content.encode()) <= reply.usage.completion <= max_tokens
    value = json.loads(reply.message.content)
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
    return value, reply


async def test_a_reply_that_just_fits_is_unchanged(folders):
    text = json.dumps({"notes": "word " * 30, "city": "Oslo", "count": 1234})
    _, reply = await closed(folders, record(notes=TEXT, city=TEXT, count=COUNT), len(text), text)
    assert (reply.message.content, reply.closed) == (text, [])


async def test_a_runaway_string_leaves_room_for_the_fields_after_it(folders):
    schema = record(notes=TEXT, count=COUNT)
    schema["properties"]["city"] = TEXT
    texts = '{"notes": "' + "na" * 200, ', "count": 1234, "city": "Oslo"}'
    value, reply = await closed(folders, schema, 150, *texts, confidence=True)
    assert (value["count"], value["city"], reply.closed) == (1234, "Oslo", ["/notes"])
    assert len(value["notes"]) > 60
    assert reply.confidence["/notes"] == 0


async def test_a_runaway_list_keeps_only_whole_items(folders):
    schema = record(items={"type": "array", "items": record(name=TEXT, n=COUNT)}, total=COUNT)
    texts = '{"items": [' + '{"name": "lamp", "n": 12}, ' * 30, ', "total": 99}'
    value, reply = await closed(folders, schema, 200, *texts)
    assert value == {"items": [{"name": "lamp", "n": 12}] * 5, "total": 99}
    assert reply.closed == ["/items"]


async def test_a_string_that_never_becomes_valid_is_replaced(folders):
    schema = record(code={"type": "string", "pattern": "^[a-z]+-[0-9]{2}$"}, count=COUNT)
    value, reply = await closed(folders, schema, 99, '{"code": "' + "z" * 200, ', "count": 7}')
    assert (value, reply.closed) == ({"code": "a-11", "count": 7}, ["/code"])


@pytest.mark.parametrize("limit", range(16, 36))
async def test_a_number_is_whole_or_named_as_filled_in(folders, limit):
    whole = {"a": 123456789, "b": -98765.4321}
    schema = record(a=COUNT, b={"type": "number"})
    value, reply = await closed(folders, schema, limit, json.dumps(whole))
    assert value == {key: 0 if f"/{key}" in reply.closed else whole[key] for key in whole}


@pytest.mark.parametrize("limit", range(12, 40))
async def test_a_string_is_cut_between_characters(folders, limit):
    text = '{"a/b": "é\\n\\ud83d\\ude00😀\\"' + "é" * 20
    value, reply = await closed(folders, record(**{"a/b": TEXT}), limit, text)
    assert json.loads(text + '"}')["a/b"].startswith(value["a/b"])
    assert reply.closed == ["/a~1b"]


async def test_the_branch_of_a_union_that_was_begun_is_the_one_completed(folders):
    card = record(kind={"const": "card"}, digits={"type": "integer", "minimum": 1000})
    cash = record(kind={"const": "cash"}, day={"type": "string", "format": "date"})
    text = '{"kind": "card", "digits": 123456789012345678}'
    value, reply = await closed(folders, {"anyOf": [cash, card]}, 36, text)
    assert (value, reply.closed) == ({"kind": "card", "digits": 1000}, ["/digits"])


async def test_a_reply_far_from_its_limit_still_streams(folders):
    backend, _ = scripted(folders["plain"], '{"notes": "' + "na" * 300)
    events = await chat_events(backend, **closing(record(notes=TEXT), 400))
    assert sum(isinstance(event, MessageAppend) for event in events) > 300
    assert events[-3:-1] == [Assessment({}, ["/notes"]), FinishReason.STOP]


async def test_a_limit_that_nothing_fits_is_refused_before_any_token(folders):
    backend, engine = scripted(folders["plain"])
    with pytest.raises(InvalidRequest, match=r"at least 11 tokens, but .* 10\b"):
        await chat(backend, **closing(record(abcd=COUNT), 10))
    with pytest.raises(InvalidRequest, match="regex or a grammar"):
        await chat(backend, response_format=Regex("a+"), on_limit="close")
    assert not engine.jobs


async def test_a_further_call_is_dropped_rather_than_made_up(folders):
    call = '<tool_call>\n{"name": "pay", "arguments": {"to": "Ann", "sum": 125}}\n</tool_call>'
    backend, _ = scripted(folders["qwen3"], f"{call}\n{call}")
    tools = [Tool("pay", None, record(to=TEXT, sum=COUNT))]
    reply = await chat(backend, tools=tools, max_tokens=115, on_limit="close")
    assert [call.arguments for call in reply.message.tool_calls] == [{"to": "Ann", "sum": 125}]
    assert (reply.finish_reason, reply.closed) == (FinishReason.TOOL_CALLS, [""])


AWKWARD = record(
    note=TEXT,
    tags={"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True, "minItems": 2},
    more={"type": "object", "additionalProperties": TEXT, "minProperties": 1},
    ratio={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    some={"type": "array", "items": COUNT, "contains": {"minimum": 5}},
    mail={"type": "string", "format": "email"},
)


@pytest.mark.parametrize("family", ["solar", "qwen3-xml", "plain"])
async def test_a_model_with_random_weights_always_finishes(load, family):
    backend = await load(family)
    for seed in range(2):
        params = {"seed": seed, "temperature": 1.0, "on_limit": "close"}
        reply = await chat(backend, **closing(AWKWARD, 140) | params)
        assert (reply.finish_reason, reply.usage.completion <= 140) == (FinishReason.STOP, True)
        jsonschema.validate(json.loads(reply.message.content), AWKWARD)

        schema = record(note=TEXT, counts={"type": "array", "items": COUNT, "minItems": 9})
        params |= {"tools": [Tool("f", None, schema)], "tool_choice": NamedToolChoice("f")}
        reply = await chat(backend, max_tokens=150, **params)
        assert reply.usage.completion <= 150
        (call,) = reply.message.tool_calls
        jsonschema.validate(call.arguments, schema)
