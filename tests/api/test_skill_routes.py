import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.components import component
from tests.support.hosts import eventually

HAIKU = Path(__file__).parents[2] / "skills/haiku.py"


def test_a_built_component_is_served_on_a_real_model(host):
    shutil.copy(component(HAIKU), host.skills / "built-haiku.wasm")
    response = host.run("built-haiku", {"topic": "winter"})
    assert response.status_code == 200, response.text
    assert len(response.json()["haiku"].split()) >= 3
    assert "local/built-haiku" in host.http.get("/v1/skills").json()


def test_a_file_that_is_no_component_is_named_and_the_rest_are_served(served):
    (served.skills / "junk.wasm").write_text("not a component")
    response = served.run("junk", {})
    (served.skills / "junk.wasm").unlink()
    assert (response.status_code, "junk.wasm" in response.text) == (503, True)
    assert served.run("act", {"do": "echo", "text": "fine"}).json() == {"value": "fine"}


def test_ten_megabytes_go_in_and_out(served):
    text = "é🌩abcd" * 1_000_000
    assert served.run("act", {"do": "echo", "text": text}).json()["value"] == text


def test_no_caller_sees_anothers_result_or_error(served):
    def call(number):
        return served.run("act", {"do": "raise" if number % 2 else "echo", "text": f"<{number}>"})

    with ThreadPoolExecutor(24) as pool:
        answers = [response.text for response in pool.map(call, range(200))]
    assert answers[0::2] == [f'{{"value":"<{number}>"}}' for number in range(0, 200, 2)]
    assert answers[1::2] == [f"ValueError: <{number}>" for number in range(1, 200, 2)]


@pytest.mark.parametrize(
    ("skill", "input", "status", "cause"),
    [
        ("nothing", {}, 400, "no skill 'nothing'"),
        ("nowhere/act", {}, 400, "no namespace 'nowhere'"),
        ("act", {"text": "a"}, 400, "do"),
        ("talk", {"steps": []}, 400, "Call it at /v1/skills/local/talk/message-stream"),
        ("act", {"do": "ask", "text": "word " * 10_000}, 400, "tokens"),
        ("act", {"do": "chat", "text": "llama"}, 503, "--model llama="),
    ],
)
def test_errors_are_plain_text_with_pharias_statuses(served, skill, input, status, cause):
    response = served.run(skill, input)
    assert (response.status_code, cause in response.text) == (status, True), response.text
    assert response.headers["content-type"].startswith("text/plain")


def test_a_skill_can_catch_a_csi_failure(served):
    assert "not served here" in served.run("act", {"do": "catch", "text": "llama"}).json()["value"]


def test_a_function_skill_calls_tools_again_and_again(served):
    assert served.run("act", {"do": "add", "number": 5}).json() == {"value": 15}


def test_prints_and_the_traceback_go_to_the_log_under_the_requests_id(served):
    response = served.run("act", {"do": "raise", "text": "no"}, headers={"X-Request-Id": "r-17"})
    assert (response.text, response.headers["x-request-id"]) == ("ValueError: no", "r-17")

    def logged():
        records = [record for record in served.records() if record.get("request_id") == "r-17"]
        return len(records) == 3 and records

    printed, failed, answered = eventually(logged)
    assert printed["message"] == "local/act printed: about to raise"
    digests = {record["digest"] for record in (printed, failed, answered)}
    assert digests == {served.run("act", {"do": "raise"}).headers["x-skill-digest"]}
    assert "raise ValueError(input.text)" in failed["traceback"]
    assert answered["status"] == 400


@pytest.mark.parametrize(
    ("body", "content_type", "status", "cause"),
    [
        (b'{"do": ', "application/json", 400, "not valid JSON"),
        (b'{"do": NaN}', "application/json", 400, "not valid JSON"),
        (b'{"do": "\\ud800"}', "application/json", 400, "not valid JSON"),
        (b'{"do": "\xff"}', "application/json", 400, "not valid JSON"),
        (b"", "application/json", 400, "not valid JSON"),
        (b"[" * 100_000, "application/json", 400, "limits.json-nesting"),
        (b"[" * 201 + b"]" * 201, "application/json", 400, "limits.json-nesting"),
        (b"{}", "text/plain", 415, "Content-Type: application/json"),
        (b'\xef\xbb\xbf{"do": "echo"}', "Application/JSON; charset=utf-8", 200, "value"),
    ],
    ids=range(9),
)
def test_the_body_must_be_json(served, body, content_type, status, cause):
    url, headers = "/v1/skills/local/act/run", {"Content-Type": content_type}
    response = served.http.post(url, content=body, headers=headers)
    assert (response.status_code, cause in response.text) == (status, True), response.text


def test_metadata_describes_both_kinds(served):
    act, talk = (served.http.get(f"/v1/skills/local/{n}/metadata").json() for n in ("act", "talk"))
    assert (act["description"], act["skill_type"]) == ("Do as told.", "function")
    assert (act["version"], act["output_schema"]["required"]) == ("0.4", ["value"])
    assert (talk["skill_type"], talk["input_schema"]["required"]) == ("message_stream", ["steps"])


def test_a_stream_has_pharias_events(served):
    steps = ["begin", "think", "print", "tools", "append", "end"]
    assert served.events("talk", {"steps": steps, "text": "a\n\u2028b"}) == [
        ("message", {"type": "begin"}),
        ("reasoning", {"type": "reasoning", "text": "a\n\u2028b"}),
        ("tool", {"type": "begin", "name": "add"}),
        ("tool", {"type": "end", "name": "add"}),
        ("tool", {"type": "begin", "name": "saboteur"}),
        ("tool", {"type": "error", "name": "saboteur", "message": "Out of cheese."}),
        ("message", {"type": "append", "text": "a\n\u2028b"}),
        ("message", {"type": "end", "payload": {"steps": 6}}),
    ]


def test_a_streamed_reply_joins_to_the_unstreamed_one(served):
    text = "".join(data.get("text", "") for _, data in served.events("talk", {"steps": ["chat"]}))
    assert text == served.run("act", {"do": "chat", "text": "default"}).json()["value"] != ""


def test_a_long_stream_loses_nothing(served):
    events = served.events("talk", {"steps": ["begin", *["append"] * 3000], "text": "x" * 1000})
    assert len(events) == 3001


@pytest.mark.parametrize(
    ("skill", "steps", "before", "cause"),
    [
        ("nothing", [], 0, "no skill 'nothing'"),
        ("act", [], 0, "Call it at /v1/skills/local/act/run"),
        ("talk", ["append"], 0, "before it began a message"),
        ("talk", ["begin", "begin"], 1, "before it ended the last"),
        ("talk", ["begin", "end", "think"], 2, "before it began a message"),
        ("talk", ["begin", "append", "raise"], 2, "KeyError"),
    ],
)
def test_a_streams_failure_is_its_last_event(served, skill, steps, before, cause):
    *written, (name, data) = served.events(skill, {"steps": steps})
    assert (len(written), name, list(data)) == (before, "error", ["message"])
    assert cause in data["message"]


def test_debug_adds_prints_csi_calls_and_the_traceback(served):
    events = served.events("talk", {"steps": ["print", "loop", "raise"], "text": "hi"}, "debug")
    assert ("print", {"text": "hi\n"}) in events
    called, answered = (data for name, data in events if name == "csi")
    assert [call["name"] for call in called["tool_calls"]] == ["shout"]
    assert answered["start"] >= called["start"] + called["seconds"]
    assert answered["usage"]["prompt"] > 0
    assert "raise KeyError(input.text)" in events[-1][1]["traceback"]
    result = served.events("act", {"do": "echo", "text": "a"}, "debug")
    assert result == [("result", {"output": {"value": "a"}})]


def test_tools_are_listed_by_namespace(host):
    tools = host.http.get("/v1/tools/test-beta").json()
    assert [tool["name"] for tool in tools] == ["add", "saboteur", "subtract"]
    assert list(tools[0]) == ["name", "description", "input_schema"]
    assert host.http.get("/v1/mcp_servers/local").json() == []
    for route in ("tools", "mcp_servers"):
        response = host.http.get(f"/v1/{route}/nowhere")
        assert (response.status_code, response.json()) == (404, "There is no namespace 'nowhere'.")


def test_an_evicted_skill_loads_again(served):
    assert served.run("act", {"do": "echo"}).status_code == 200
    assert "local/act" in served.http.get("/cached_skills").json()
    assert "removed" in served.http.delete("/cached_skills/local/act").json()
    assert "not present" in served.http.delete("/cached_skills/local/nothing").json()
    assert served.run("act", {"do": "echo"}).status_code == 200


def test_the_host_describes_itself(host):
    assert [host.http.get(probe).text for probe in ("/health", "/ready")] == ["ok", "ok"]
    assert "/v1/skills/{namespace}/{name}/run" in host.http.get("/openapi.json").json()["paths"]
    assert "POST /v1/chat/completions" in host.http.get("/api-docs").text
    assert "package pharia:skill@0.3" in host.http.get("/skill.wit").text
    assert host.http.get("/static/..%2Fpages.py").status_code == 404
