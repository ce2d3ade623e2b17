import socket

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel

from pharia_skill import (
    ChatParams,
    Choice,
    ChunkParams,
    CompletionParams,
    CsiError,
    Granularity,
    InvokeRequest,
    Language,
    Message,
    Regex,
    ToolError,
    ToolOutput,
    TopLogprobs,
)
from pharia_skill.testing import DevCsi
from tests.support.hosts import sse

HELLO = {"model": "default", "messages": [{"role": "user", "content": "Say hello."}]}
FRANCE = "The capital of France is"


@pytest.fixture
def csi(host, monkeypatch):
    monkeypatch.setenv("PHARIA_KERNEL_ADDRESS", host.url)
    return DevCsi()


def test_dev_csi_completes_and_streams_with_logprobs(csi):
    params = CompletionParams(max_tokens=1, logprobs=TopLogprobs(2))
    completion = csi.complete("default", FRANCE, params)
    (append,) = csi.completion_stream("default", FRANCE, params).stream()
    assert completion.text == append.text == " Paris"
    assert completion.logprobs[0].sampled.token == append.logprobs[0].top[0].token == b" Paris"


def test_dev_csi_streams_keep_logprobs_and_constraints(csi):
    params = ChatParams(logprobs="sampled", response_format=Regex("a\u2028b"))
    appends = list(csi.chat_stream("default", [Message.user("Go.")], params).stream())
    assert "".join(append.content for append in appends) == "a\u2028b"
    assert b"".join(d.sampled.token for a in appends for d in a.logprobs) == "a\u2028b".encode()


def test_dev_csi_reaches_the_other_capabilities(csi):
    class Verdict(BaseModel):
        true: bool

    assert isinstance(csi.extract("default", [Message.user("Is snow cold?")], Verdict), Verdict)
    answer = csi.decide("default", "Snow.", Choice("Which?", ["cold", "hot"]))
    assert sum(answer.probabilities.values()) == pytest.approx(1)
    assert len(csi.embed("embedding", ["a"])[0]) == 384
    assert len(csi.explain(FRANCE, " Paris", "default", Granularity.WORD)) == 5
    languages = [Language.English, Language.German]
    assert csi.select_language("Das ist ein schöner Morgen.", languages) is Language.German
    chunks = csi.chunk("One two.\n\nThree four.", ChunkParams("default", 3))
    assert [(c.text, c.character_offset) for c in chunks] == [("One two.", 0), ("Three four.", 10)]


def test_a_tools_failure_is_an_item_of_its_batch(csi):
    requests = [InvokeRequest("saboteur", {}), InvokeRequest("add", {"a": 1, "b": 2})]
    assert csi.invoke_tool_concurrent(requests) == [ToolError("Out of cheese."), ToolOutput(["3"])]
    assert "subtract" in [tool.name for tool in csi.list_tools()]


def test_failures_are_catchable_and_name_the_cause(csi):
    with pytest.raises(CsiError, match="'llama' is not served here"):
        csi.complete("llama", "a")
    with pytest.raises(ValueError, match="temperature"):
        csi.chat_stream("default", [Message.user("a")], ChatParams(temperature=-1))


def test_dev_csi_exports_spans_to_the_last_exporter_set(csi):
    replaced, exporter = InMemorySpanExporter(), InMemorySpanExporter()
    DevCsi.set_span_exporter(replaced)
    DevCsi.set_span_exporter(exporter)
    csi.complete("default", "a", CompletionParams(max_tokens=1))
    csi.chat_stream("default", [Message.user("Count.")], ChatParams(max_tokens=1)).consume_message()
    spans = exporter.get_finished_spans()
    assert [span.name for span in spans] == ["text_completion default", "chat default"]
    assert [span.attributes["gen_ai.usage.output_tokens"] for span in spans] == [1, 1]
    assert (DevCsi.existing_exporter(), replaced.get_finished_spans()) == (exporter, ())


def test_dev_csi_looks_at_the_default_port_and_says_how_to_start_a_host(monkeypatch, tmp_path):
    monkeypatch.delenv("PHARIA_KERNEL_ADDRESS", raising=False)
    monkeypatch.chdir(tmp_path)
    assert DevCsi().client.address == "http://127.0.0.1:8081"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        (tmp_path / ".env").write_text(f"PHARIA_KERNEL_ADDRESS=127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(CsiError, match="Start one with `pharia-host run`"):
            DevCsi().list_tools()


@pytest.mark.parametrize(
    ("version", "append", "has_reasoning"),
    [("v1", ["content", "logprobs"], False), ("v2", ["content"], True)],
)
def test_the_versions_differ_in_reasoning_and_logprobs(host, version, append, has_reasoning):
    request = {**HELLO, "params": {"max_tokens": 1, "logprobs": "no"}}
    events = sse(host.http.post(f"/csi/{version}/chat_stream", json=request))
    assert [(name, list(data)) for name, data in events] == [
        ("message_begin", ["role"]),
        ("message_append", append),
        ("message_end", ["finish_reason"]),
        ("usage", ["usage"]),
    ]
    (response,) = host.http.post(f"/csi/{version}/chat", json=[request]).json()
    assert ("reasoning_content" in response["message"]) == has_reasoning


def test_character_offsets_are_given_only_when_asked_for(host):
    request = {"text": "Café.\n\nThé.", "params": {"model": "default", "max_tokens": 4}}
    batch = [{**request, "character_offsets": asked} for asked in (True, False)]
    asked, unasked = host.http.post("/csi/v1/chunk_with_offsets", json=batch).json()
    assert asked[1] == {"text": "Thé.", "byte_offset": 8, "character_offset": 7}
    assert unasked[1] == {"text": "Thé.", "byte_offset": 8, "character_offset": None}
    assert host.http.post("/csi/v1/chunk", json=[request]).json() == [["Café.", "Thé."]]


@pytest.mark.parametrize(
    ("function", "body", "status"),
    [
        ("chat", [HELLO, {**HELLO, "model": "llama"}], 500),
        ("chat", [{**HELLO, "messages": [{"role": "user", "content": "word " * 10_000}]}], 400),
        ("chat", HELLO, 422),
        ("chat_stream", [HELLO], 422),
        ("list_tools", {}, 422),
        ("invoke_tool", {"namespace": "local"}, 422),
        ("teleport", [], 404),
    ],
)
def test_failures_have_pharias_statuses(host, function, body, status):
    assert host.http.post(f"/csi/v1/{function}", json=body).status_code == status
