"""The real engine, on SmolLM2 and on models with random weights."""

import asyncio
import json
import math
import re

import jsonschema
import pytest

from pharia_host.caller import Caller
from pharia_host.errors import InvalidRequest
from pharia_skill import (
    ChatParams,
    ChatRequest,
    Grammar,
    JsonSchema,
    Message,
    NamedToolChoice,
    Regex,
    Tool,
    TopLogprobs,
)
from pharia_skill.csi.inference.streams import join_chat
from tests.support.checkpoints import hub_folder
from tests.support.families import FAMILIES
from tests.support.replies import chat, complete

pytestmark = pytest.mark.anyio

POINT = {"type": "array", "items": {"type": "integer", "minimum": -9, "maximum": 9}, "maxItems": 2}
ORDER = {
    "type": "object",
    "properties": {
        "to": {"$ref": "#/$defs/Place"},
        "note": {"type": ["string", "null"], "maxLength": 3},
    },
    "required": ["to", "note"],
    "$defs": {"Place": POINT},
}
VISIT = {
    "properties": {"at": {"$ref": "#/$defs/Place"}},
    "required": ["at"],
    "$defs": {"Place": {"enum": ["bay", 7]}},
}
TOOLS = [Tool("send", None, ORDER), Tool("visit", None, VISIT)]
each_family = pytest.mark.parametrize("name", FAMILIES)


async def sample(backend, count=4, max_tokens=260, **params):
    asks = (
        chat(backend, temperature=1.5, seed=seed, max_tokens=max_tokens, **params)
        for seed in range(count)
    )
    return await asyncio.gather(*asks)


def checked_calls(reply):
    calls = reply.message.tool_calls or []
    for call in calls:
        jsonschema.validate(call.arguments, {"send": ORDER, "visit": VISIT}[call.name])
    return [call.name for call in calls]


@each_family
async def test_random_weights_make_exactly_one_valid_call_when_told_to(name, load):
    backend, off = await load(name), {"tools": TOOLS, "reasoning_effort": "low"}
    required, named = await asyncio.gather(
        sample(backend, tool_choice="required", parallel_tool_calls=False, **off),
        sample(backend, tool_choice=NamedToolChoice("visit"), **off),
    )
    assert {reply.finish_reason for reply in required + named} == {"tool_calls"}
    assert {
        (reply.message.content, reply.message.reasoning_content) for reply in required + named
    } == {(None, None)}
    assert [len(checked_calls(reply)) for reply in required] == [1] * 4
    assert [checked_calls(reply) for reply in named] == [["visit"]] * 4


@each_family
async def test_random_weights_can_only_quote_an_argument(name, load):
    source, quote = 'Tell "Zoë"\n\\ 東京.', {"type": "string", "format": "quote"}
    tool = Tool("tell", None, {"properties": {"who": quote}, "required": ["who"]})
    wanted = {"tools": [tool], "tool_choice": NamedToolChoice("tell"), "reasoning_effort": "low"}
    for reply in await sample(await load(name), sources=[source], **wanted):
        quoted = reply.message.tool_calls[0].arguments["who"]
        assert quoted and quoted in source


@each_family
async def test_random_weights_give_a_valid_call_or_a_conforming_answer(name, load):
    wanted = {"response_format": JsonSchema("point", schema=POINT), "reasoning_effort": "low"}
    replies = await sample(
        await load(name), 12, 150, tools=TOOLS, parallel_tool_calls=False, **wanted
    )
    assert {"stop", "tool_calls"} <= {reply.finish_reason for reply in replies}
    for reply in replies:
        assert len(checked_calls(reply)) == (reply.finish_reason == "tool_calls")
        if reply.finish_reason == "stop":
            jsonschema.validate(json.loads(reply.message.content), POINT)


@pytest.mark.parametrize("name", ["solar", "hunyuan", "qwen3", "qwen3-xml", "mistral"])
async def test_random_weights_reason_and_still_finish_their_answer(name, load):
    wanted = {"response_format": Regex("[a-c]{3}"), "reasoning_effort": "high"}
    replies = await sample(await load(name), max_tokens=100, **wanted)
    assert any(reply.message.reasoning_content for reply in replies)
    for reply in replies:
        assert reply.finish_reason == "stop"
        assert re.fullmatch("[a-c]{3}", reply.message.content)


async def test_large_constraints_are_enforced_to_the_end(load):
    backend = await load("plain")
    words = [f"{number * 2654435761 % 10**9:x}-entry" for number in range(36_000)]
    wide = {
        "properties": {f"p{number}": {"const": 1} for number in range(1500)},
        "maxProperties": 2,
    }
    for schema in ({"enum": words}, wide):
        (reply,) = await sample(backend, 1, response_format=JsonSchema("big", schema=schema))
        jsonschema.validate(json.loads(reply.message.content), schema)


async def test_a_refused_constraint_fails_only_its_own_request(load):
    backend = await load("plain")
    asks = (chat(backend, response_format=Regex(pattern)) for pattern in ("(", "yes|no"))
    refusal, reply = await asyncio.gather(*asks, return_exceptions=True)
    assert isinstance(refusal, InvalidRequest)
    assert reply.message.content in ("yes", "no")


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(hub_folder(), dtype="float32")
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(hub_folder())


async def test_greedy_chat_equals_transformers_generate(load, reference):
    model, tokenizer = reference
    turns = [{"role": "user", "content": "Hi"}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    size = inputs["input_ids"].shape[1]
    written = model.generate(**inputs, do_sample=False, max_new_tokens=16)[0, size:]
    reply = await chat(await load("smol"), "Hi", max_tokens=16)
    assert reply.message.content == tokenizer.decode(written, skip_special_tokens=True)
    assert (reply.usage.prompt, reply.usage.completion, reply.finish_reason) == (
        size,
        len(written),
        "stop",
    )


async def test_an_echoed_prompt_has_the_logprobs_that_transformers_gives(load, reference):
    model, tokenizer = reference
    backend, prompt = await load("smol"), "Sea 🌊 and sky"
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    odds = model(ids).logits[0].log_softmax(-1)
    echo = await complete(backend, prompt, echo=True, max_tokens=0, logprobs=TopLogprobs(2))
    first, *rest = echo.logprobs
    assert (echo.text, echo.finish_reason, echo.usage.completion) == (prompt, "length", 0)
    assert b"".join(entry.sampled.token for entry in echo.logprobs) == prompt.encode()
    assert math.isnan(first.sampled.logprob) and {len(entry.top) for entry in rest} == {2}
    expected = [float(odds[at, token]) for at, token in enumerate(ids[0, 1:])]
    assert [entry.sampled.logprob for entry in rest] == pytest.approx(expected, abs=0.05)


async def test_smollm_fills_a_schema_calls_a_tool_and_follows_a_grammar(load):
    backend = await load("smol")
    person = {
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"],
    }
    weather = Tool(
        "weather",
        "Today's weather",
        {"properties": {"city": {"type": "string"}}, "required": ["city"]},
    )
    grammar = Grammar('root ::= " " [a-z]{1,8} tail\ntail ::= "end" | "end(" root ")"')
    filled, called, cut, completion = await asyncio.gather(
        chat(backend, "Bob is 31.", response_format=JsonSchema("person", schema=person)),
        chat(backend, "Weather in Paris?", tools=[weather], tool_choice=NamedToolChoice("weather")),
        chat(
            backend, "Bob is 31.", response_format=JsonSchema("person", schema=person), max_tokens=5
        ),
        complete(backend, "Yours truly, your good", response_format=grammar, max_tokens=12),
    )
    assert json.loads(filled.message.content) == {"name": "Bob", "age": 31}
    assert [call.arguments for call in called.message.tool_calls] == [{"city": "Paris"}]
    assert (cut.finish_reason, cut.usage.completion) == ("length", 5)
    assert re.fullmatch(r"( [a-z]{1,8}end\()* [a-z]{1,8}end\)*", completion.text)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"stop": [" a"]},
        {"logprobs": "sampled"},
        {"response_format": JsonSchema("n", schema={"type": "array", "minItems": 2})},
    ],
    ids=["free", "a stop string", "logprobs", "a schema"],
)
async def test_a_reply_that_is_not_streamed_is_the_same_in_fewer_events(load, params):
    backend = await load("smol")
    request = ChatRequest("m", [Message.user("Name a bird.")], ChatParams(max_tokens=9, **params))
    live, whole = [
        [event async for event in await backend.chat_stream(request, Caller(), live=live)]
        for live in (True, False)
    ]
    first, second = join_chat(live), join_chat(whole)
    assert (first.message, first.usage) == (second.message, second.usage)
    assert (first.finish_reason, len(first.logprobs)) == (
        second.finish_reason,
        len(second.logprobs),
    )
    if not params.keys() & {"stop", "logprobs"}:
        assert len(whole) < len(live)
