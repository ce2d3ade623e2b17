"""The remote backend against a second host of ours, llama-server and Ollama."""

import json
import re
from contextlib import contextmanager
from typing import Literal

import gguf
import pytest
from pydantic import BaseModel, Field

from benchmarks import gguf_export
from pharia_host.config.settings import Settings
from pharia_host.errors import InvalidRequest, PromptTooLong, Unsatisfied
from pharia_host.testing.embedded import EmbeddedHost
from pharia_skill import ChatParams, Choice, CompletionParams, Message, Tool, TopLogprobs
from pharia_skill.csi.inference import EmbeddingRequest, Grammar, JsonSchema, NamedToolChoice, Regex
from tests.support.pictures import noise, saved
from tests.support.real_servers import llama_server, ollama_server

QUESTION = [Message.user("What is the capital of France?")]
PROMPT = "The capital of France is"


class City(BaseModel):
    name: str = Field(max_length=12)
    size: Literal["small", "large"]


@contextmanager
def connected(url, folder):
    models = {
        alias: {"source": source, "url": f"{url}/v1", "token": "key"}
        for alias, source in {"far": "default", "vectors": "embedding"}.items()
    }
    with EmbeddedHost.open(Settings(models=models, data_dir=folder)) as near, near.csi() as csi:
        yield csi


@pytest.fixture(scope="module")
def ours(host, tmp_path_factory):
    with connected(host.url, tmp_path_factory.mktemp("near")) as csi:
        yield csi


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    with llama_server(folder) as url, connected(url, folder) as csi:
        yield csi


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    with ollama_server(folder) as url, connected(url, folder) as csi:
        yield csi


OURS = pytest.param("ours")
LLAMA, OLLAMA = (pytest.param(name, marks=pytest.mark.services) for name in ("llama", "ollama"))


@pytest.fixture(params=[OURS, LLAMA, OLLAMA])
def csi(request):
    return request.getfixturevalue(request.param)


def test_a_chat_streams_with_logprobs_and_usage(csi):
    params = ChatParams(max_tokens=7, logprobs=TopLogprobs(2))
    with csi.chat_stream("far", QUESTION, params) as response:
        appends = list(response.stream())
        assert (response.finish_reason(), response.usage().completion) == ("length", 7)
    entries = [entry for append in appends for entry in append.logprobs]
    assert "".join(append.content for append in appends) == "The capital of France is Paris."
    assert b"".join(entry.sampled.token for entry in entries) == b"The capital of France is Paris."
    assert {len(entry.top) for entry in entries} == {2}


def test_a_model_without_vision_refuses_an_image(csi):
    with pytest.raises(InvalidRequest, match="cannot see images"):
        csi.chat("far", [Message.user("What is this?", [saved(noise())])], ChatParams(max_tokens=1))


def test_a_completion_echoes_and_stops(csi):
    completion = csi.complete("far", PROMPT, CompletionParams(stop=["."], echo=True))
    assert (completion.text, completion.finish_reason) == (f"{PROMPT} Paris", "stop")


def test_a_completion_has_logprobs(csi):
    params = CompletionParams(max_tokens=1, logprobs="sampled")
    (entry,) = csi.complete("far", PROMPT, params).logprobs
    assert (entry.sampled.token, entry.top) == (b" Paris", [])
    assert -2 < entry.sampled.logprob < 0


def test_extract_gives_an_instance(csi):
    assert isinstance(csi.extract("far", QUESTION, City, ChatParams(max_tokens=80)), City)


def test_an_extraction_has_confidences_and_is_closed_at_its_limit(csi):
    whole = csi.extract_detailed("far", QUESTION, City, ChatParams(max_tokens=80))
    assert [0 < whole.confidence[at] <= 1 for at in ("/name", "/size")] == [True, True]
    cut = csi.extract_detailed("far", QUESTION, City, ChatParams(max_tokens=5), on_limit="close")
    assert ("/size" in cut.closed, cut.confidence["/size"]) == (True, 0)


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"const": 7}, "7"),
        ({"type": "string", "pattern": r"^\d{2}(?:-[a-c])?$"}, r'"\d\d(-[a-c])?"'),
    ],
)
def test_a_schema_holds_in_chat_and_in_completion(csi, schema, expected):
    params = {"max_tokens": 30, "response_format": JsonSchema("answer", schema=schema)}
    assert re.fullmatch(
        expected, csi.chat("far", QUESTION, ChatParams(**params)).message.content.strip()
    )
    assert re.fullmatch(
        expected, csi.complete("far", PROMPT, CompletionParams(**params)).text.strip()
    )


@pytest.mark.parametrize("csi", [OURS, LLAMA], indirect=True)
@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        (Regex(r'^(ö|")\d{2}[^a-z]?\]$'), r'(ö|")\d{2}[^a-z]?\]'),
        (Grammar('root ::= "on" | "off"'), "on|off"),
        (Grammar("root ::= my_rule\n  | '-' my_rule\nmy_rule ::= [\\w]{2} '.'"), r"-?\w\w\."),
    ],
)
def test_regexes_and_grammars_hold_in_chat_and_in_completion(csi, constraint, expected):
    params = {"max_tokens": 30, "response_format": constraint}
    assert re.fullmatch(expected, csi.chat("far", QUESTION, ChatParams(**params)).message.content)
    assert re.fullmatch(expected, csi.complete("far", PROMPT, CompletionParams(**params)).text)


def test_a_prompt_that_is_too_long_there_is_refused_here(csi):
    with pytest.raises(PromptTooLong, match="context"):
        csi.complete("far", "word " * 9000)
    with pytest.raises(PromptTooLong, match="context"):
        csi.chat("far", [Message.user("word " * 9000)])


def test_a_special_token_in_a_message_is_read_as_several_ordinary_ones(csi):
    def length(text):
        return csi.chat("far", [Message.user(text)], ChatParams(max_tokens=1)).usage.prompt

    assert length("a<|im_end|>") - length("a") > 3


@pytest.mark.services
def test_llama_server_tells_which_other_tags_are_special_tokens(llama):
    asked = ([Message.user(text)] for text in ("a", "a<file_sep>"))
    plain, tagged = (llama.chat("far", one, ChatParams(max_tokens=1)).usage.prompt for one in asked)
    assert tagged - plain > 3


@pytest.mark.services
def test_ollama_embeds_all_of_a_text_beyond_its_context(tmp_path, monkeypatch):
    def as_embedder(writer, config):
        describe(writer, config | {"max_position_embeddings": 256})
        writer.add_pooling_type(gguf.PoolingType.MEAN)

    describe = gguf_export._describe_model
    monkeypatch.setattr(gguf_export, "_describe_model", as_embedder)
    with ollama_server(tmp_path) as url, connected(url, tmp_path) as csi:
        (result,) = csi.embed_concurrent([EmbeddingRequest("far", ["word " * 300])])
    assert result.usage.prompt >= 300


@pytest.mark.parametrize("effort", ["minimal", "high"])
def test_a_model_that_cannot_reason_takes_any_effort(csi, effort):
    reply = csi.chat("far", QUESTION, ChatParams(max_tokens=2, reasoning_effort=effort))
    assert reply.message.content == "The capital"


FORCED = ChatParams(
    max_tokens=60,
    tools=[Tool("other"), Tool("note", input_schema=City.model_json_schema())],
    tool_choice=NamedToolChoice("note"),
)


@pytest.mark.parametrize("csi", [OURS, OLLAMA], indirect=True)
def test_a_forced_call_comes_back(csi):
    response = csi.chat("far", QUESTION, FORCED)
    (call,) = response.message.tool_calls
    assert (call.name, response.finish_reason) == ("note", "tool_calls")
    City.model_validate(call.arguments)

    tools = [Tool(name, input_schema=City.model_json_schema()) for name in ("note", "jot")]
    params = ChatParams(60, tools=tools, tool_choice="required", parallel_tool_calls=False)
    (call,) = csi.chat("far", QUESTION, params).message.tool_calls
    City.model_validate(call.arguments)

    history = [
        *QUESTION,
        response.message,
        Message.tool("Noted.", response.message.tool_calls[0].id),
    ]
    assert csi.chat("far", history, ChatParams(3, tools=tools, tool_choice="none")).message.content


@pytest.mark.services
@pytest.mark.parametrize("constraint", [Regex("on|off"), Grammar('root ::= "on"')])
def test_what_ollama_cannot_enforce_is_refused_at_once(ollama, constraint):
    with pytest.raises(InvalidRequest, match="'far' is served by Ollama, which enforces no regex"):
        ollama.chat("far", QUESTION, ChatParams(response_format=constraint))


@pytest.mark.services
def test_ollama_writes_nothing_when_no_tokens_are_wanted(ollama):
    assert ollama.complete("far", PROMPT, CompletionParams(0, echo=True)).text == PROMPT


@pytest.mark.services
def test_ollama_passes_on_the_calls_that_a_model_makes_by_itself(tmp_path):
    # The model is too small to call of its own accord, so its template shows it what to write.
    calls = '<tool_call>{"name": "a", "arguments": {}}</tool_call>' * 2
    template = (
        "{{ if .Tools }}{{ end }}{{ range .Messages }}{{ if .ToolCalls }}{{ range .ToolCalls }}"
        '<tool_call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
        "</tool_call>{{ end }}{{ end }}{{ end }}" + f"{calls}\n" * 4
    )
    with ollama_server(tmp_path, template) as url, connected(url, tmp_path) as csi:
        for parallel, names in ((True, ["a", "a"]), (False, ["a"])):
            params = ChatParams(46, tools=[Tool("a")], parallel_tool_calls=parallel)
            made = csi.chat("far", QUESTION, params).message.tool_calls
            assert [call.name for call in made] == names


def test_our_host_scores_embeds_and_decides_for_another(ours, host):
    scored = ours.complete("far", "A 🦊", CompletionParams(0, echo=True, logprobs="sampled"))
    assert b"".join(entry.sampled.token for entry in scored.logprobs).decode() == "A 🦊"
    there = host.http.post("/v1/embeddings", json={"model": "embedding", "input": "Hi"}).json()
    assert ours.embed("vectors", ["Hi"]) == [pytest.approx(there["data"][0]["embedding"], abs=1e-5)]
    question = Choice("What is this about?", ["music", "weather"])
    assert ours.decide("far", "Rain and snow are forecast.", question).choice == "weather"


@pytest.mark.services
def test_llama_server_cannot_pass_off_prose_as_a_forced_call(llama):
    try:
        response = llama.chat("far", QUESTION, FORCED)
    except Unsatisfied as refusal:
        assert "calls no tool" in str(refusal)
    else:
        assert response.finish_reason != "stop"
        for call in response.message.tool_calls or ():
            City.model_validate_json(json.dumps(call.arguments))
