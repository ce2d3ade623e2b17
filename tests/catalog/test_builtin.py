"""Code-free chat skills and `test-beta`, as a client of the HTTP API sees them."""

import json

import pytest

from tests.support.hosts import running_host
from tests.support.registries import Server

CONFIG = """
[models.default]
source = "remote"
url = "{url}/v1"

[namespaces.desk]
models = ["default"]
path = "."
skills = [
  {{ type = "chat", name = "pirate", version = "1", model = "default", system_prompt = "Be Jim." }},
  {{ type = "chat", name = "greedy", model = "large", system-prompt = "" }},
  {{ name = "coded" }},
]
"""
HI = {"messages": [{"role": "user", "content": "Hi"}]}


def reply(request):
    deltas = [{"role": "assistant"}, {"reasoning_content": "Hm."}, {"content": "Arr"}]
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}]
    chunks += [{"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}]
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    return 200, {"Content-Type": "text/event-stream"}, body.encode()


@pytest.fixture(scope="module")
def model():
    with Server(reply) as server:
        yield server


@pytest.fixture(scope="module")
def desk(tmp_path_factory, model):
    with running_host(tmp_path_factory.mktemp("desk"), config=CONFIG.format(url=model.url)) as host:
        yield host


def said(events):
    return [data["text"] for _, data in events if data.get("type") == "append"]


def test_a_chat_skill_streams_the_reply_to_its_system_prompt(desk, model):
    assert desk.events("desk/pirate", HI) == [
        ("message", {"type": "begin"}),
        ("reasoning", {"type": "reasoning", "text": "Hm."}),
        ("message", {"type": "append", "text": "Arr"}),
        ("message", {"type": "end", "payload": "Stop"}),
    ]
    sent = json.loads(model.seen[-1].body)["messages"]
    assert sent == [{"role": "system", "content": "Be Jim."}, *HI["messages"]]


@pytest.mark.parametrize(
    ("skill", "input", "cause"),
    [
        ("desk/pirate", {"messages": [{"role": "user"}]}, "messages.0.content"),
        ("desk/greedy", HI, "large"),
        ("test-beta/saboteur", {}, "always fails"),
        ("test-beta/absent", {}, "hello, saboteur, tell_me_a_joke, tool_caller"),
    ],
)
def test_a_failure_is_one_error_event(desk, skill, input, cause):
    [(name, data)] = desk.events(skill, input)
    assert name == "error"
    assert cause in data["message"]


def test_the_list_is_filtered_by_type_and_leaves_out_test_beta(desk):
    assert desk.http.get("/v1/skills").json() == ["desk/coded", "desk/greedy", "desk/pirate"]
    assert desk.http.get("/v1/skills?type=chat").json() == ["desk/greedy", "desk/pirate"]
    assert desk.http.get("/v1/skills?type=programmable").json() == ["desk/coded"]


def test_a_chat_skill_describes_its_input(desk):
    metadata = desk.http.get("/v1/skills/desk/pirate/metadata").json()
    assert metadata["skill_type"] == "message_stream"
    assert metadata["input_schema"]["required"] == ["messages"]


def test_test_beta_gives_its_known_answers(desk):
    assert said(desk.events("test-beta/hello", {})) == ["H", "e", "l", "l", "o"]
    assert said(desk.events("test-beta/tell_me_a_joke", {})) == ["Arr"]
    events = desk.events("test-beta/tool_caller", {})
    assert events[:2] == [("tool", {"type": kind, "name": "add"}) for kind in ("begin", "end")]
    assert said(events) == ["1 + 2 = 3"]
    tools = desk.http.get("/v1/tools/test-beta").json()
    assert [tool["name"] for tool in tools] == ["add", "saboteur", "subtract"]
