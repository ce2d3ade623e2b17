"""pharia-skill 0.20.0 against the real host: the components that it builds, and its `DevCsi`.

A model's expected reply is what the host's OpenAI routes give for the same request.
"""

import json
import math

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.hosts import SMOLLM

PROMPT = "The capital of France is"
QUESTION = "Name a colour."


def openai(host, route, **body):
    body = {"model": "default", "temperature": 0, "max_tokens": 6, **body}
    reply = host.http.post(f"/v1/{route}", json=body).raise_for_status().json()
    usage = {kind: reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion")}
    (choice,) = reply["choices"]
    return choice.get("text") or choice["message"]["content"], choice["finish_reason"], usage


def said(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def call(name, **parameters):
    return json.dumps({"type": "function", "function": {"name": name, "parameters": parameters}})


def test_complete(run, host):
    text, reason, logprobs, usage = run("complete", prompt=PROMPT, max_tokens=6, top=2)
    assert (text, reason, usage) == openai(host, "completions", prompt=PROMPT)
    assert "Paris" in text
    assert b"".join(bytes(entry["token"]) for entry in logprobs).decode() == text
    assert all(entry["top"] == 2 and -math.inf < entry["logprob"] < 0 for entry in logprobs)


def test_echo_and_stop(run):
    text, reason, _, _ = run("complete", prompt=PROMPT, max_tokens=6, echo=True, stop=["Paris"])
    assert (text, reason) == (f"{PROMPT} ", "stop")


def test_a_batch_keeps_its_order(run, host):
    prompts = [PROMPT, "One, two, three,"]
    expected = [openai(host, "completions", prompt=prompt)[0] for prompt in prompts]
    assert run("complete_batch", prompts=prompts, max_tokens=6) == expected


def test_completion_stream(run, host):
    pieces, reason, usage = run("completion_stream", prompt=PROMPT, max_tokens=6)
    assert ("".join(pieces), reason, usage) == openai(host, "completions", prompt=PROMPT)
    assert len(pieces) > 1


def test_chat_and_chat_stream(run, host):
    messages = said(("system", "Be brief."), ("user", QUESTION))
    expected = openai(host, "chat/completions", messages=messages)
    message, reason, logprobs, usage = run("chat", text=QUESTION, max_tokens=6, logprobs="sampled")
    assert (message["content"], reason, usage) == expected
    assert bytes(logprobs[0]["token"]).decode() in message["content"]
    role, pieces, reason, usage = run("chat_stream", text=QUESTION, max_tokens=6)
    assert ("".join(pieces), reason, usage) == expected
    assert role == message["role"] == "assistant"


def test_chunks_fit_the_models_tokenizer_and_point_into_the_text(run):
    text = "Größe zählt nicht. " * 6 + "Das Ende ist nah."
    chunks = run("chunk", text=text, max_tokens=20, overlap=0)
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))
    assert " ".join(chunk["text"] for chunk in chunks) == text
    assert len(chunks) > 1
    for chunk in chunks:
        assert text[chunk["character_offset"] :].startswith(chunk["text"])
        assert len(tokenizer.encode(chunk["text"]).ids) <= 20


def test_explain_scores_each_word(run):
    spans = run("explain", prompt=PROMPT, target=" Paris")
    scores = {PROMPT[span["start"] :][: span["length"]]: span["score"] for span in spans}
    assert list(scores) == PROMPT.split()
    assert scores["France"] > max(scores["The"], 1)


def test_select_language(run):
    assert run("language", text="Das Wetter ist heute wirklich sehr schön.") == "deu"
    assert run("language", text="12345") is None


def names(hits):
    return [hit["document_path"]["name"] for hit in hits]


def test_search_with_every_kind_of_filter(run):
    assert names(run("search", query="baking with yeast"))[0] == "bread"
    hits = run("search", query="singing whales", filtered=True)
    assert names(hits) == ["whales", "dolphins"]
    assert hits[0]["end"] == {"item": 0, "position": len(hits[0]["content"]) - 1}


def test_search_by_date(in_component):
    # Upstream's DevCsi cannot serialise a date.
    assert names(in_component("search", query="baking", dated=True)) == ["whales"]


def test_document_and_metadata(run):
    assert run("document", name="bread") == [
        "Bread rises because yeast makes gas.",
        {"year": 1990, "kind": "fact", "written": "1990-03-01T00:00:00Z"},
    ]


def test_native_and_mcp_tools(run):
    tools = {tool["name"]: tool for tool in run("tools")}
    assert tools["weather"]["input_schema"]["required"] == ["city"]
    assert run("invoke", tool="add", arguments={"a": 19, "b": 23}) == "42"
    assert "Köln" in run("invoke", tool="weather", arguments={"city": "Köln"})
    assert run("invoke", tool="saboteur", arguments={}) == {"caught": "Out of cheese."}


def test_one_run_makes_many_tool_calls(run):
    code = "result = [csi.invoke_tool('add', a=n, b=1).text() for n in range(5)]"
    assert run("python", code=code) == ["1", "2", "3", "4", "5"]


def test_the_releases_tool_loop_runs_a_tool_and_goes_on(run):
    answer, messages = run("tool_loop", model="parrot", text=call("add", a=19, b=23))
    assert [message["role"] for message in messages] == ["user", "assistant", "tool"]
    assert 'completed[stdout]:{"result": 42}[/stdout]' in answer


def test_the_local_model_takes_the_releases_tool_messages(run):
    code = """
call = ps.ToolCallRequest("add", {"a": 19, "b": 23})
asked = [ps.Message.user("What is 19 + 23?"), call.as_message()]
def prompt_tokens(result):
    messages = [*asked, ps.ToolOutput([result]).as_message()]
    with csi.chat_stream("default", messages, ps.ChatParams(max_tokens=1), ["add"]) as reply:
        return reply.usage().prompt
result = prompt_tokens("4242") - prompt_tokens("42")"""
    # This tokenizer has a token for each digit, so the tool's answer reached the prompt.
    assert run("python", code=code) == 2


def test_dev_csi_is_told_why_a_call_or_a_stream_failed(on_dev_csi):
    for task in ("chat", "tool_loop"):
        with pytest.raises(AssertionError, match="'absent' is not served"):
            on_dev_csi(task, text="hi", model="absent")


def test_metadata(host):
    metadata = host.http.get("/v1/skills/local/capabilities/metadata").json()
    assert metadata["description"] == "Try one capability of the host."
    assert (metadata["version"], metadata["skill_type"]) == ("0.3", "function")
    assert metadata["input_schema"]["required"] == ["task"]
    assert metadata["output_schema"]["required"] == ["result"]


@pytest.mark.parametrize(
    ("input", "status", "message"),
    [
        ({}, 400, "Field required"),
        ({"task": "absent"}, 400, "KeyError: 'absent'"),
        ({"task": "chat", "arguments": {"text": "hi", "model": "absent"}}, 503, "not served"),
        ({"task": "document", "arguments": {"name": "absent"}}, 503, "absent"),
    ],
    ids=["invalid-input", "raised", "unknown-model", "missing-document"],
)
def test_failures_have_upstreams_status_and_no_traceback(host, input, status, message):
    response = host.run("capabilities", input)
    assert (response.status_code, message in response.text) == (status, True), response.text
    assert "Traceback" not in response.text


def text_of(events):
    return "".join(data["text"] for _, data in events if data.get("type") == "append")


def test_a_streaming_skill_forwards_the_model(host):
    events = host.events("streaming", {"text": QUESTION, "max_tokens": 6})
    text, reason, _ = openai(host, "chat/completions", messages=said(("user", QUESTION)))
    ending = {"finish_reason": reason, "roles": ["user"]}
    assert events[0] == ("message", {"type": "begin"})
    assert text_of(events) == text
    assert events[-1] == ("message", {"type": "end", "payload": ending})


def test_a_streaming_tool_loop_shows_its_mcp_call(host):
    input = {"text": call("weather", city="Köln"), "model": "parrot", "tools": ["weather"]}
    events = host.events("streaming", input)
    assert events[:3] == [
        ("tool", {"type": "begin", "name": "weather"}),
        ("tool", {"type": "end", "name": "weather"}),
        ("message", {"type": "begin"}),
    ]
    assert "completed[stdout]" in text_of(events)
    assert "Köln" in text_of(events)
    assert events[-1][1]["payload"]["roles"] == ["user", "assistant", "tool"]


def test_a_streaming_skills_exception_follows_what_it_wrote(host):
    *written, last = host.events("streaming", {"text": "hi", "model": "parrot", "fail": True})
    assert text_of(written) == "hi"
    assert last == ("error", {"message": "LookupError: failed after the message"})
