"""The remote backend against a server that misbehaves on demand."""

import json
from contextlib import ExitStack

import pytest

from pharia_host.config.settings import Settings
from pharia_host.errors import InvalidRequest, NotFound, Overloaded, Unavailable, Unsatisfied
from pharia_host.testing.embedded import EmbeddedHost
from pharia_skill import ChatParams, CompletionParams, FinishReason, Message, Quote, Tool
from pharia_skill.csi.inference import Grammar, JsonSchema, NamedToolChoice, Regex, ToolCall
from tests.support.model_servers import (
    BREAK_OFF,
    SILENCE,
    Plain,
    call,
    delta,
    ending,
    model_server,
    says,
)

HELLO = [Message.user("Hello")]
NOW = {"Retry-After": "0"}
LEVEL = {"type": "object", "properties": {"level": {"type": "integer"}}, "required": ["level"]}
TOOLS = [Tool("dim", input_schema=LEVEL), Tool("off")]
GOOD_CALL = [call("dim", '{"level": 4}'), *ending("tool_calls")]


@pytest.fixture
def server():
    with model_server() as server:
        yield server


@pytest.fixture
def connect(server, tmp_path):
    def connect(settings=None, **model):
        remote = {"source": "big", "url": server.url, "token": "hunter2", "retries": 2, **model}
        given = Settings(data_dir=tmp_path, **settings or {"models": {"far": remote}})
        return stack.enter_context(stack.enter_context(EmbeddedHost.open(given)).csi())

    with ExitStack() as stack:
        yield connect


@pytest.fixture
def csi(connect):
    return connect()


def test_a_chat_goes_out_with_our_defaults_and_comes_back_whole(csi, server):
    server.script([delta(reasoning="Hm."), *says("Hi\u2028", "there")])
    history = [
        Message.developer("Be brief."),
        Message.assistant(None, [ToolCall("a", "dim", {"level": 1})]),
        Message.tool("done", "a"),
    ]
    response = csi.chat("far", history)
    assert response.message == Message.assistant("Hi\u2028there", reasoning_content="Hm.")
    assert (response.usage.prompt, response.usage.completion) == (5, 2)
    assert server.authorization == "Bearer hunter2"
    function = {"name": "dim", "arguments": '{"level":1}'}
    assert server.requests == [
        {
            "model": "big",
            "messages": [
                {"role": "system", "content": "Be brief."},
                {
                    "role": "assistant",
                    "tool_calls": [{"id": "a", "type": "function", "function": function}],
                },
                {"role": "tool", "content": "done", "tool_call_id": "a"},
            ],
            "max_tokens": 2048,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]


def test_openai_inference_gets_every_other_name_as_it_was_asked(connect, server):
    server.script(says("Hi"))
    csi = connect({"openai-inference": {"url": server.url, "token": "key"}})
    params = ChatParams(max_completion_tokens=9, reasoning_effort="minimal")
    assert csi.chat("gpt-x", HELLO, params).message.content == "Hi"
    (sent,) = server.requests
    assert (sent["model"], sent["max_completion_tokens"]) == ("gpt-x", 9)
    assert sent["reasoning_effort"] == "minimal"
    assert not sent.keys() & {"temperature", "max_tokens"}
    assert server.authorization == "Bearer key"


@pytest.mark.parametrize(
    "failure",
    [
        Plain(429, headers=NOW),
        Plain(503),
        [delta(role="assistant"), BREAK_OFF],
        [delta(role="assistant"), {"error": {"message": "Out of memory", "code": 500}}],
        says(reason="abort"),
    ],
    ids=["429", "503", "broken off", "error event", "aborted"],
)
def test_a_failure_before_the_first_token_is_retried(csi, server, failure):
    server.script(failure, says("Hi"))
    assert csi.chat("far", HELLO).message.content == "Hi"
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("reply", "error", "reason", "tries"),
    [
        (Plain(429, {"error": {"message": "Slow down"}}, NOW), Overloaded, "429: Slow down", 3),
        (Plain(429, headers={"Retry-After": "3600"}), Overloaded, "429", 1),
        (
            Plain(500, {"detail": "hunter2 broke it"}, NOW),
            Unavailable,
            r"500: \[redacted\] broke",
            3,
        ),
        (Plain(400, {"message": "Too long"}), InvalidRequest, "400: Too long", 1),
        (Plain(404, {"error": "No such model"}), NotFound, "404: No such model", 1),
        (Plain(401, "Bad key hunt***"), Unavailable, "refused our token", 1),
        (Plain(200, "<html>"), Unavailable, "not in OpenAI's format", 1),
        (["{"], Unavailable, "not in OpenAI's format", 1),
        (says(5), Unavailable, "'content' is not text", 1),
        (says("Hi", reason="abort"), Unavailable, "v1 aborted the reply", 1),
        (says("Hi", reason="repetition"), Unsatisfied, "kept repeating itself", 1),
        (says("Hi", reason="eviction"), Unavailable, r"gave up the reply \('eviction'\)", 1),
        ([delta(content="Hi")], Unavailable, "without a finish reason", 1),
        ([delta(content="Hi"), BREAK_OFF], Unavailable, "broke off", 1),
        ([delta(content="Hi"), {"error": {"message": "Crashed"}}], Unavailable, "Crashed", 1),
    ],
)
def test_a_lasting_failure_is_reported_after_bounded_tries(
    csi, server, reply, error, reason, tries
):
    server.script(reply)
    with pytest.raises(error, match=reason):
        csi.chat("far", HELLO)
    assert len(server.requests) == tries


def test_done_ends_the_reply_though_the_connection_stays_open(csi, server):
    server.script([*says("Hi"), "[DONE]", SILENCE])
    assert csi.chat("far", HELLO).message.content == "Hi"


def test_a_silent_server_runs_into_the_timeout(connect, server):
    server.script([SILENCE])
    with pytest.raises(Unavailable, match=r"sent nothing for 0\.3 s"):
        connect(timeout=0.3).chat("far", HELLO)


def test_a_server_that_is_down_is_named(connect):
    with model_server() as gone:
        csi = connect(url=gone.url, retries=0)
    with pytest.raises(Unavailable, match=f"{gone.url} cannot be reached"):
        csi.chat("far", HELLO)


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "with tools"])
def test_text_streams_as_it_comes_and_leaving_closes_the_connection(csi, server, tools):
    server.script([delta(content="Hi"), SILENCE])
    with csi.chat_stream("far", HELLO, ChatParams(tools=tools)) as response:
        assert next(response.stream()).content == "Hi"
    assert server.left.wait(30)


@pytest.mark.parametrize(
    ("constraint", "wrong", "right"),
    [
        (JsonSchema("a", schema=LEVEL), '{"level": "high"}', '{"level": 4}'),
        ("json_object", "Sure! {}", "{}"),
        (Regex("[0-9]+"), "12a", "12"),
        (Grammar('root ::= "on" | "off"'), "of", "off"),
    ],
)
def test_an_invalid_answer_is_never_shown_and_is_asked_for_again(
    csi, server, constraint, wrong, right
):
    server.script(says(wrong), says(right))
    params = ChatParams(response_format=constraint, stop=["}"])
    with csi.chat_stream("far", HELLO, params) as response:
        assert "".join(append.content for append in response.stream()) == right
    first, second = server.requests
    assert second["temperature"] > first["temperature"]
    assert "stop" not in first


@pytest.mark.parametrize(
    ("params", "wrong"),
    [
        ({"tool_choice": "required"}, says("I would rather not.")),
        ({"tool_choice": NamedToolChoice("dim")}, [call("off", "{}"), *ending()]),
        ({}, [call("explode", "{}"), *ending("tool_calls")]),
        ({}, [call("dim", '{"level": "x"}'), *ending("tool_calls")]),
        ({}, [call("dim", '{"level": '), *ending("tool_calls")]),
        ({"parallel_tool_calls": False}, [call("off", "{}"), call("off", "{}", 1), *ending()]),
    ],
    ids=["prose", "other tool", "unknown tool", "wrong type", "broken JSON", "two calls"],
)
def test_an_invalid_call_is_asked_for_again_and_at_last_reported(csi, server, params, wrong):
    server.script(wrong, GOOD_CALL)
    response = csi.chat("far", HELLO, ChatParams(tools=TOOLS, **params))
    assert response.message.tool_calls == [ToolCall("id0", "dim", {"level": 4})]
    server.script(wrong)
    with pytest.raises(Unsatisfied, match="no valid reply in 8 attempts"):
        csi.chat("far", HELLO, ChatParams(tools=TOOLS, **params))


def test_an_invalid_call_after_streamed_text_is_reported(csi, server):
    server.script([delta(content="Let me see."), call("explode", "{}"), *ending("tool_calls")])
    with pytest.raises(Unsatisfied, match="calls 'explode'"):
        csi.chat("far", HELLO, ChatParams(tools=TOOLS))


def test_a_reply_that_is_cut_off_says_length_and_has_no_call(csi, server):
    server.script([call("dim", '{"lev'), *ending("length")])
    response = csi.chat("far", HELLO, ChatParams(tools=TOOLS, tool_choice="required"))
    assert (response.finish_reason, response.message.tool_calls) == (FinishReason.LENGTH, None)


def test_a_call_whose_name_is_repeated_and_that_ends_in_stop_is_a_call(csi, server):
    server.script([call("dim", '{"level"'), call("dim", ": 4}"), *ending("stop")])
    response = csi.chat("far", HELLO, ChatParams(tools=TOOLS))
    assert response.message.tool_calls == [ToolCall("id0", "dim", {"level": 4})]
    assert response.finish_reason == FinishReason.TOOL_CALLS


def test_beside_tools_a_stop_string_ends_the_text_but_not_a_call(csi, server):
    params = ChatParams(tools=TOOLS, stop=["level"])
    server.script(says("The le", "vel is", " 4", reason="length"), GOOD_CALL)
    text, called = csi.chat("far", HELLO, params), csi.chat("far", HELLO, params)
    assert (text.message.content, text.finish_reason) == ("The ", FinishReason.STOP)
    assert called.message.tool_calls[0].arguments == {"level": 4}
    assert "stop" not in server.requests[0]


def test_a_malformed_constraint_never_reaches_the_server(csi, server):
    server.script(says("Hi"))
    with pytest.raises(InvalidRequest, match="regex"):
        csi.complete("far", "Hi", CompletionParams(response_format=Regex("(")))
    assert server.requests == []


ON = 'root ::= "on"'


@pytest.mark.parametrize(
    ("owner", "constraint", "spelling"),
    [
        ("vllm", Regex("on"), {"structured_outputs": {"regex": "on"}}),
        ("vllm", Grammar(ON), {"structured_outputs": {"grammar": ON}}),
        ("sglang", Regex("on"), {"regex": "on"}),
        ("sglang", Grammar(ON), {"ebnf": ON}),
        ("llamacpp", Grammar("root ::=\n  'on'"), {"grammar": ON}),
    ],
)
def test_each_server_gets_its_own_spelling_of_a_constraint(
    csi, server, owner, constraint, spelling
):
    server.owner = owner
    server.script(says("on"))
    csi.chat("far", HELLO, ChatParams(response_format=constraint))
    assert spelling.items() <= server.requests[0].items()


def test_a_model_that_cannot_stop_reasoning_gets_the_least_that_it_takes(csi, server):
    refusal = Plain(400, {"message": "This model does not support that reasoning_effort"})
    server.script(refusal, refusal, says("Hi"))
    assert csi.chat("far", HELLO, ChatParams(reasoning_effort="minimal")).message.content == "Hi"
    assert [r["reasoning_effort"] for r in server.requests] == ["none", "minimal", "low"]


def test_a_schema_is_shown_unless_the_prompt_has_told_it_or_has_no_room(csi, server):
    params = ChatParams(response_format=JsonSchema("a", "A lamp's setting.", LEVEL))
    shown = json.dumps({"description": "A lamp's setting.", **LEVEL})
    server.script(Plain(400, {"message": "Too long"}), says('{"level": 4}'))
    csi.chat("far", [Message.system("Be brief."), *HELLO], params)
    csi.chat("far", [Message.user("Give a lamp's setting as JSON, with its level.")], params)
    first, second, told = (request["messages"] for request in server.requests)
    assert first[0]["content"] == f"Be brief.\n\nAnswer in JSON that fits this schema:\n{shown}"
    assert (second[0]["content"], len(told)) == ("Be brief.", 1)


def test_beside_a_schema_the_model_may_still_call_a_tool(csi, server):
    server.owner = "vllm"
    params = ChatParams(tools=TOOLS, response_format=JsonSchema("a", schema=LEVEL))
    server.script(GOOD_CALL, says("It is 4."), says('{"level": 4}'))
    assert csi.chat("far", HELLO, params).message.tool_calls
    assert csi.chat("far", HELLO, params).message.content == '{"level": 4}'
    assert ["response_format" in request for request in server.requests] == [False, False, True]


def test_sampling_comes_from_the_request_or_the_alias_and_never_from_the_server(connect, server):
    server.owner = "llamacpp"
    server.script(says("Hi"))
    csi = connect(temperature=0.6, top_k=20)
    csi.chat("far", HELLO)
    csi.complete("far", "Hello", CompletionParams(temperature=1, top_k=0, top_p=0.5, seed=-1))
    keys = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")
    assert [[request[key] for key in keys] for request in server.requests] == [
        [0.6, 20, 1, 0, 1],
        [1, 0, 0.5, 0, 1],
    ]
    assert 0 <= server.requests[1]["seed"] < 2**32 - 1


def test_embeddings_come_in_order_and_with_length_one(csi, server):
    data = [{"index": 1, "embedding": [0, 2]}, {"index": 0, "embedding": [3, 4]}]
    server.script(Plain(200, {"data": data}))
    assert csi.embed("far", ["a", "b"]) == [pytest.approx([0.6, 0.8]), [0, 1]]
    with pytest.raises(Unavailable, match="not in OpenAI's format"):
        csi.embed("far", ["a", "b", "c"])


def test_many_texts_are_embedded_in_small_batches(csi, server):
    data = [{"index": n, "embedding": [1, 0]} for n in range(32)]
    server.script(Plain(200, {"data": data}))
    texts = list(map(str, range(70)))
    assert csi.embed("far", texts) == [[1, 0]] * 70
    sent = sorted((request["input"] for request in server.requests), key=lambda own: int(own[0]))
    assert sent == [texts[:32], texts[32:64], texts[64:]]


def test_explain_needs_a_local_model(csi):
    with pytest.raises(InvalidRequest, match=r"cannot explain\. It is a remote model"):
        csi.explain("Hello", " there", "far")


def test_a_quote_is_asked_for_in_words_and_again_until_it_is_one(csi, server):
    server.script(says('["Paris"]'), says('[""]'), says('["Oslo"]'))
    (city,) = csi.extract("far", [Message.user("To Oslo.")], list[Quote], max_attempts=1)
    assert (city, city.start, len(server.requests)) == ("Oslo", 3, 3)
    sent = server.requests[0]["response_format"]["json_schema"]["schema"]["items"]
    assert sent == {"type": "string", "description": "Copy it word for word from the text."}


def test_a_pattern_that_the_server_would_misread_is_checked_here(csi, server):
    server.script(says('"a b"'), says('"Müller"'))
    wanted = JsonSchema("name", schema={"type": "string", "pattern": r"(?u)^\w+$"})
    assert csi.chat("far", HELLO, ChatParams(response_format=wanted)).message.content == '"Müller"'
    assert "pattern" not in server.requests[0]["response_format"]["json_schema"]["schema"]
