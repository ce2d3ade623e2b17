"""Confidence and `on_limit` on a remote model."""

import json
import math

import pytest

from pharia_host.config.settings import Settings
from pharia_host.errors import InvalidRequest
from pharia_host.testing.embedded import EmbeddedHost
from pharia_skill import ChatParams, JsonSchema, Message, Tool
from tests.support.model_servers import Plain, call, delta, ending, model_server, says

HELLO = [Message.user("Hello")]
FIELDS = {"city": {"type": "string"}, "count": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
ANSWER = JsonSchema("answer", schema=SCHEMA)


@pytest.fixture
def server():
    with model_server() as server:
        yield server


@pytest.fixture
def chat(server, tmp_path):
    settings = Settings(data_dir=tmp_path, models={"far": {"source": "big", "url": server.url}})
    with EmbeddedHost.open(settings) as host, host.csi() as csi:
        yield lambda **params: csi.chat("far", HELLO, ChatParams(**params))


def scored(*tokens):
    """Each token is a pair of its text and its probability."""
    chunks = [delta(content=text) for text, _ in tokens]
    for chunk, (text, probability) in zip(chunks, tokens, strict=True):
        entry = {"token": text, "logprob": math.log(probability)}
        chunk["choices"][0]["logprobs"] = {"content": [entry]}
    return chunks


def test_confidence_comes_from_logprobs_that_the_caller_does_not_get(chat, server):
    city = [('{"city":', 0.1), (' "Zü', 0.5), ('rich",', 0.8)]
    server.script([*scored(*city, (' "count": ', 0.1), ("12", 0.3), ("}", 0.5)), *ending()])
    reply = chat(response_format=ANSWER, confidence=True)
    assert reply.confidence == pytest.approx({"/city": 0.4, "/count": 0.15})
    assert (json.loads(reply.message.content)["city"], reply.logprobs) == ("Zürich", [])


def test_a_server_that_refuses_logprobs_answers_without_confidence(chat, server):
    refusal = Plain(400, {"error": {"message": "'logprobs' is not supported with this model."}})
    server.script(lambda body: refusal if "logprobs" in body else says('{"city": "", "count": 1}'))
    reply = chat(response_format=ANSWER, confidence=True)
    assert (json.loads(reply.message.content)["count"], reply.confidence) == (1, {})
    assert server.requests[0]["messages"] == server.requests[-1]["messages"]


def test_a_reply_that_fails_halfway_is_not_joined_to_a_second_one(chat, server):
    server.script([delta(content="Pay 1"), {"error": {"code": 400}}], says("Pay 12"))
    with pytest.raises(InvalidRequest, match="answered 400"):
        chat(confidence=True)


@pytest.mark.parametrize(
    ("text", "value", "closed"),
    [
        ('{"city": "Os', {"city": "Os", "count": 0}, ["/city", "/count"]),
        ('{"city": "Oslo", "count": 12', {"city": "Oslo", "count": 0}, ["/count"]),
        ('{"count": 12, "ci', {"city": "", "count": 12}, ["/city"]),
        ("", {"city": "", "count": 0}, ["/city", "/count"]),
    ],
)
def test_a_reply_that_was_cut_off_is_closed(chat, server, text, value, closed):
    server.script([*scored((text, 0.5)), *ending("length")])
    reply = chat(response_format=ANSWER, on_limit="close", confidence=True)
    assert (json.loads(reply.message.content), reply.closed) == (value, closed)
    assert reply.finish_reason == "stop"
    assert reply.confidence == {f"/{key}": 0 if f"/{key}" in closed else 0.5 for key in value}


@pytest.mark.parametrize("text", ["Sure, here is", '{"city": 7, "cou', '{"a" "b\\q"]'])
def test_a_reply_that_has_left_its_schema_stays_cut_off(chat, server, text):
    server.script(says(text, reason="length"))
    reply = chat(response_format=ANSWER, on_limit="close")
    assert (reply.message.content, reply.finish_reason, reply.closed) == (text, "length", [])


def test_a_first_call_is_closed_and_a_further_one_is_dropped(chat, server):
    params = {"tools": [Tool("go", input_schema=SCHEMA)], "on_limit": "close"}
    whole = {"city": "Oslo", "count": 1}
    server.script(
        [call("go", '{"city": '), call("go", '"Oslo", "co'), *ending("length")],
        [call("go", json.dumps(whole)), call("go", '{"city": "Be', 1), *ending("length")],
    )
    for arguments, closed in [(whole | {"count": 0}, ["/0/count"]), (whole, [""])]:
        reply = chat(**params)
        assert [made.arguments for made in reply.message.tool_calls] == [arguments]
        assert (reply.finish_reason, reply.closed) == ("tool_calls", closed)
