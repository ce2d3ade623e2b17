"""`/v1/responses`, through the official client and through pydantic-ai."""

import json
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, Field, TypeAdapter
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.exceptions import ModelAPIError

from tests.support.hosts import running_host
from tests.support.model_servers import BREAK_OFF, SILENCE, call, delta, ending, model_server, says

QUESTION = "What is the capital of France?"
ASKED = {"model": "default", "input": QUESTION}
LEVEL = {"type": "object", "properties": {"level": {"type": "integer"}}, "required": ["level"]}
TOOLS = [{"type": "function", "name": name, "parameters": LEVEL} for name in ("dim", "brighten")]
EVENT = TypeAdapter(ResponseStreamEvent)


class City(BaseModel):
    name: str = Field(max_length=12)
    size: Literal["small", "large"]


def connect(host):
    return openai.OpenAI(base_url=f"{host.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def client(host):
    with connect(host) as client:
        yield client


@pytest.fixture(scope="module")
def server():
    with model_server() as server:
        yield server


@pytest.fixture(scope="module")
def scripted(server, tmp_path_factory):
    """A host whose model says what `server` is told to, since the real one never reasons."""
    config = f'[models.default]\nsource = "big"\nurl = "{server.url}"\nretries = 0'
    with running_host(tmp_path_factory.mktemp("host"), config=config) as host:
        yield host


def streamed(host, **body):
    """The events, each checked against the client's own types."""
    text = host.http.post("/v1/responses", json=ASKED | body | {"stream": True}).text
    events = []
    for number, sent in enumerate(text.removesuffix("\n\n").split("\n\n")):
        name, data = sent.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: ")))
        assert (name, events[-1].sequence_number) == (f"event: {events[-1].type}", number)
    return events


def names(events):
    return [event.type.removeprefix("response.") for event in events]


def without_ids(response):
    return [item.model_dump(exclude={"id"}) for item in response.output]


def agent_on(host, monkeypatch, **options):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{host.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    agent = Agent("openai:default", **options)
    assert type(agent.model).__name__ == "OpenAIResponsesModel"
    return agent


def test_a_response_says_what_a_chat_says(client):
    response = client.responses.create(**ASKED, instructions="Be brief.", metadata={"a": "b"})
    Response.model_validate(response.to_dict())
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    chat = client.chat.completions.create(model="default", messages=messages)
    assert "Paris" in response.output_text == chat.choices[0].message.content
    assert (response.status, response.metadata) == ("completed", {"a": "b"})
    assert response.usage.total_tokens == chat.usage.total_tokens


def test_a_stream_that_is_cut_off_ends_as_the_whole_response_does(host, client):
    options = {"max_output_tokens": 3, "top_logprobs": 2}
    whole, events = client.responses.create(**ASKED, **options), streamed(host, **options)
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert events[-1].type == "response.incomplete"
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert "".join(event.delta for event in deltas) == whole.output_text == "The capital of"
    for response in (whole, events[-1].response):
        (message,) = response.output
        assert (message.status, response.usage.output_tokens) == ("incomplete", 3)
        assert [len(entry.top_logprobs) for entry in message.content[0].logprobs] == [2, 2, 2]


def test_parse_gives_an_instance_streamed_or_not(client):
    whole = client.responses.parse(**ASKED, text_format=City)
    with client.responses.stream(**ASKED, text_format=City) as stream:
        assert stream.get_final_response().output_parsed == whole.output_parsed
    assert isinstance(whole.output_parsed, City)


def test_a_quote_is_copied_from_the_sources(client):
    quote = {"type": "json_schema", "name": "a", "schema": {"type": "string", "format": "quote"}}
    options = {"text": {"format": quote}, "extra_body": {"sources": ["Lyon"]}}
    assert json.loads(client.responses.create(**ASKED, **options).output_text) == "Lyon"


def test_a_closed_response_says_what_was_shortened(client):
    schema = {"properties": {"story": {"type": "string", "minLength": 3}}, "required": ["story"]}
    request = ASKED | {
        "input": "Write a long story.",
        "text": {"format": {"type": "json_schema", "name": "s", "schema": schema}},
        "max_output_tokens": 8,
        "extra_body": {"on_limit": "close", "confidence": True},
    }
    *_, last = client.responses.create(**request, stream=True)
    for response in (client.responses.create(**request), last.response):
        assert (response.status, list(json.loads(response.output_text))) == ("completed", ["story"])
        assert (response.closed, response.confidence) == (["/story"], {"/story": 0})


def test_a_forced_call_fits_its_schema(client):
    tools, choice = [openai.pydantic_function_tool(City)], {"type": "function", "name": "City"}
    with client.responses.stream(**ASKED, tools=tools, tool_choice=choice) as stream:
        (item,) = stream.get_final_response().output
    assert (item.name, type(item.parsed_arguments)) == ("City", City)


@pytest.mark.anyio
@pytest.mark.parametrize("output", [str, City, NativeOutput(City)], ids=["text", "tool", "native"])
async def test_pydantic_ai_works_with_its_defaults(host, monkeypatch, output):
    agent = agent_on(host, monkeypatch, output_type=output)
    answer = (await agent.run(QUESTION)).output
    assert "Paris" in answer if output is str else isinstance(answer, City)
    async with agent.run_stream(QUESTION) as stream:
        assert await stream.get_output() == answer


@pytest.mark.anyio
@pytest.mark.parametrize("stream", [False, True])
async def test_pydantic_ai_runs_tools_and_sends_the_reasoning_back(
    scripted, server, monkeypatch, stream
):
    def dim(level: int) -> str:
        return f"Now at {level}."

    calls = [call("dim", '{"level": 4}'), call("dim", '{"level": 2}', 1)]
    server.script([delta(reasoning="Too bright."), *calls, *ending("tool_calls")], says("Done."))
    agent = agent_on(scripted, monkeypatch, tools=[dim])
    if stream:
        async with agent.run_stream("Darker!") as result:
            assert await result.get_output() == "Done."
    else:
        assert (await agent.run("Darker!")).output == "Done."
    _, turn, *results = server.requests[1]["messages"]
    assert (turn["reasoning_content"], len(turn["tool_calls"])) == ("Too bright.", 2)
    assert [(result["tool_call_id"], result["content"]) for result in results] == [
        ("id0", "Now at 4."),
        ("id1", "Now at 2."),
    ]


BUSY_TURN = [
    delta(reasoning="Hm"),
    delta(reasoning="."),
    delta(content="At once."),
    call("di", ""),
    call("m", '{"level":'),
    call("", "4}"),
    call("brighten", '{"level":1}', 1),
    *ending("tool_calls"),
]


def test_the_items_of_a_stream_follow_one_another(scripted, server):
    server.script(BUSY_TURN)
    events = streamed(scripted, tools=TOOLS)

    def item(text, deltas, part=True):
        inner = [*[f"{text}.delta"] * deltas, f"{text}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert names(events) == [
        *("created", "in_progress"),
        *item("reasoning_text", 2),
        *item("output_text", 1),
        *item("function_call_arguments", 2, part=False),
        *item("function_call_arguments", 1, part=False),
        "completed",
    ]
    response = events[-1].response
    assert response.output == [e.item for e in events if e.type == "response.output_item.done"]
    assert all(response.output[e.output_index].id == e.item_id for e in events if "delta" in e.type)
    with connect(scripted) as client:
        assert without_ids(client.responses.create(**ASKED, tools=TOOLS)) == without_ids(response)


def test_a_responses_output_goes_back_as_one_turn(scripted, server):
    server.script(BUSY_TURN)
    with connect(scripted) as client:
        first = client.responses.create(**ASKED, tools=TOOLS)
        parts = [{"type": "input_text", "text": "done"}]
        result = {"type": "function_call_output", "call_id": "id0", "output": parts}
        items = [{"role": "user", "content": parts}, *first.output, result]
        client.responses.create(model="default", input=items, tools=TOOLS)
    user, turn, answer = server.requests[1]["messages"]
    assert (turn["content"], turn["reasoning_content"]) == ("At once.", "Hm.")
    assert [
        (c["function"]["name"], json.loads(c["function"]["arguments"])) for c in turn["tool_calls"]
    ] == [
        ("dim", {"level": 4}),
        ("brighten", {"level": 1}),
    ]
    assert (user["content"], answer["content"], answer["tool_call_id"]) == ("done", "done", "id0")


def test_a_call_that_is_cut_off_is_not_completed(scripted, server):
    server.script([call("dim", '{"lev'), *ending("length")])
    (item,) = streamed(scripted, tools=TOOLS)[-1].response.output
    assert (item.type, item.status) == ("function_call", "incomplete")


def test_a_call_without_arguments_and_an_empty_reply_each_have_an_item(scripted, server):
    server.script([call("off", ""), *ending("tool_calls")], says())
    (item,) = streamed(scripted, tools=[{"type": "function", "name": "off"}])[-1].response.output
    assert (item.name, item.arguments) == ("off", "{}")
    (item,) = streamed(scripted)[-1].response.output
    assert item.content[0].text == ""


@pytest.mark.anyio
async def test_a_failure_in_a_stream_is_raised_by_both_clients(scripted, server, monkeypatch):
    server.script([delta(content="Hi"), BREAK_OFF])
    assert names(streamed(scripted))[-2:] == ["error", "failed"]
    with connect(scripted) as client, pytest.raises(openai.APIError, match="broke off"):
        list(client.responses.create(**ASKED, stream=True))
    with pytest.raises((ModelAPIError, openai.APIError), match="broke off"):
        async with agent_on(scripted, monkeypatch).run_stream("Hello") as result:
            await result.get_output()


def test_a_client_that_leaves_cancels_the_response(scripted, server):
    server.script([delta(content="Hi"), SILENCE])
    with connect(scripted) as client, client.responses.create(**ASKED, stream=True) as stream:
        next(stream)
    assert server.left.wait(30)


def test_both_routes_take_allowed_tools_the_highest_effort_and_cache_options(scripted, server):
    server.script([call("dim", '{"level": 4}'), *ending("tool_calls")])
    shared = {"model": "default", "prompt_cache_options": {"mode": "explicit"}}
    nested = [{"type": "function", "function": tool} for tool in TOOLS]
    allowed = {"mode": "required", "tools": nested[:1]}
    with connect(scripted) as client:
        client.responses.create(
            **shared,
            input="Hello",
            tools=TOOLS,
            tool_choice={"type": "allowed_tools", **allowed, "tools": TOOLS[:1]},
            reasoning={"effort": "max", "summary": "auto"},
            include=["reasoning.encrypted_content"],
            store=False,
        )
        client.chat.completions.create(
            **shared,
            messages=[{"role": "user", "content": "Hello"}],
            tools=nested,
            tool_choice={"type": "allowed_tools", "allowed_tools": allowed},
            reasoning_effort="max",
        )
    assert [
        ([t["function"]["name"] for t in r["tools"]], r["tool_choice"], r["reasoning_effort"])
        for r in server.requests
    ] == [(["dim"], "required", "high")] * 2


IMAGE = {"type": "input_image", "image_url": "data:,"}
BROKEN_CALL = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("given", "parameter", "reason"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"store": True}, "store", "stores no responses"),
        ({"background": True}, "background", "stores no responses"),
        ({"conversation": "conv_1"}, "conversation", "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]", "stores no responses"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "'web_search' is not supported"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "is missing"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"tool_choice": {"type": "allowed_tools", "tools": TOOLS}}, "tool_choice", "not among"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "'web_search_call'"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content", "base64"),
        ({"input": [BROKEN_CALL]}, "input[0].arguments", "does not hold JSON"),
        ({"input": ["Hi"]}, "input[0]", "should be an object"),
        ({"input": []}, "input", "is missing"),
        ({"max_tokens": 5}, "max_tokens", "Use 'max_output_tokens'"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "JSON Schema"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type", "is 'yaml'"),
        ({"temperature": -1}, None, "temperature must be"),
    ],
)
def test_a_refusal_names_its_cause(client, given, parameter, reason, stream):
    with pytest.raises(openai.BadRequestError, match=reason) as refusal:
        client.responses.create(**ASKED, stream=stream, extra_body=given)
    assert refusal.value.param == parameter


def test_an_unknown_route_under_v1_answers_in_the_error_shape(host, client):
    with pytest.raises(openai.NotFoundError, match="stores no responses") as refusal:
        client.responses.retrieve("resp_1")
    assert refusal.value.type == "invalid_request_error"
    with pytest.raises(openai.NotFoundError, match="no route POST /v1/moderations"):
        client.moderations.create(input="Hello")
    wrong = host.http.get("/v1/responses")
    assert (wrong.status_code, wrong.headers["allow"]) == (405, "POST")
    assert wrong.json()["error"].keys() == {"message", "type", "param", "code"}
    assert host.http.get("/v1x").json() == {"detail": "Not Found"}


def test_functions_in_namespaces_are_called_and_answered_under_their_own_names(scripted, server):
    tools = [
        {"type": "namespace", "name": "hall", "description": "Downstairs.", "tools": TOOLS},
        {"type": "namespace", "name": "attic", "description": "Upstairs.", "tools": TOOLS[:1]},
    ]
    level = '{"level": 4}'
    server.script([call("attic__dim", level), call("brighten", level, 1), *ending("tool_calls")])
    with connect(scripted) as client:
        whole = client.responses.create(**ASKED, tools=tools)
        for response in (whole, streamed(scripted, tools=tools)[-1].response):
            made = [(item.namespace, item.name) for item in response.output]
            assert made == [("attic", "dim"), ("hall", "brighten")]
        history = [{"role": "user", "content": "Hi"}, whole.output[0].to_dict()]
        client.responses.create(model="default", input=history, tools=tools)
    sent = server.requests[-1]
    offered = {tool["function"]["name"]: tool["function"]["description"] for tool in sent["tools"]}
    assert offered == {
        "hall__dim": "Downstairs.",
        "brighten": "Downstairs.",
        "attic__dim": "Upstairs.",
    }
    assert sent["messages"][1]["tool_calls"][0]["function"]["name"] == "attic__dim"
