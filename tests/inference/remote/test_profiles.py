"""Kinds of server, each played by a stand-in that refuses what the real one's source refuses."""

import json
from contextlib import ExitStack

import pytest

from pharia_host.caller import Caller
from pharia_host.config.settings import Settings
from pharia_host.errors import InvalidRequest, NotFound, PromptTooLong
from pharia_host.inference.service import Inference
from pharia_host.testing.embedded import EmbeddedHost
from pharia_skill import ChatParams, Choice, Message, Quote, Score, Tool, YesNo
from pharia_skill.csi.inference import EmbeddingRequest, JsonSchema, ToolCall
from tests.support.checkpoints import byte_tokenizer
from tests.support.model_servers import Plain, call, delta, ending, model_server, says

HELLO = [Message.user("Hello")]
CONTEXT = 4096


@pytest.fixture
def serve(tmp_path):
    def serve(owner, *replies, loading=0, **model):
        server = stack.enter_context(model_server())
        server.owner, server.card = owner, {"max_model_len": CONTEXT}
        server.loading = loading
        server.script(*replies)
        models = {"far": {"source": "big", "url": server.url, **model}}
        host = stack.enter_context(EmbeddedHost.open(Settings(data_dir=tmp_path, models=models)))
        return stack.enter_context(host.csi()), server.requests

    with ExitStack() as stack:
        yield serve


def refusal(param, message="Not supported.", code=None):
    return Plain(400, {"error": {"message": message, "param": param, "code": code}})


@pytest.mark.parametrize(
    ("owner", "effort", "switches"),
    [
        ("vllm", "low", {"enable_thinking": False}),
        ("vllm", "minimal", {"enable_thinking": False}),
        ("vllm", "medium", {"enable_thinking": True}),
        ("sglang", "low", {"enable_thinking": False, "thinking": False}),
        ("llamacpp", "low", {"enable_thinking": False}),
        ("pharia-local", "low", None),
    ],
)
def test_the_callers_own_effort_goes_out_with_the_templates_switch(serve, owner, effort, switches):
    csi, sent = serve(owner, says("Hi"))
    csi.chat("far", HELLO, ChatParams(reasoning_effort=effort))
    assert (sent[0]["reasoning_effort"], sent[0].get("chat_template_kwargs")) == (effort, switches)


def test_a_server_that_is_still_starting_is_recognised_before_it_is_asked(serve):
    csi, sent = serve("llamacpp", says("Hi"), loading=2)
    csi.chat("far", HELLO)
    assert sent[0]["repeat_penalty"] == 1


def mistral(body):
    if "chat_template_kwargs" in body:
        return refusal("chat_template")
    return (
        says("Hi") if body["reasoning_effort"] in ("none", "high") else refusal("reasoning_effort")
    )


def harmony(body):
    known = body["reasoning_effort"] in ("low", "medium", "high")
    return says("Hi") if known else refusal("reasoning_effort")


@pytest.mark.parametrize(
    ("model", "effort", "taken"),
    [(mistral, "low", "none"), (mistral, "medium", "high"), (harmony, "minimal", "low")],
)
def test_a_model_on_vllm_gets_the_nearest_effort_that_it_takes(serve, model, effort, taken):
    csi, sent = serve("vllm", model)
    assert csi.chat("far", HELLO, ChatParams(reasoning_effort=effort)).message.content == "Hi"
    assert sent[-1]["reasoning_effort"] == taken


def test_a_refusal_that_names_the_callers_parameter_is_not_asked_again(serve):
    csi, sent = serve("vllm", refusal("seed", "Bad seed while thinking."))
    with pytest.raises(InvalidRequest, match="Bad seed"):
        csi.chat("far", HELLO, ChatParams(reasoning_effort="low", seed=1))
    assert len(sent) == 1


def test_the_effort_is_kept_when_the_template_takes_no_system_turn(serve):
    csi, sent = serve("sglang", lambda body: Plain(400) if body["messages"][1:] else says("7"))
    wanted = JsonSchema("a", schema={"type": "integer"})
    csi.chat("far", HELLO, ChatParams(reasoning_effort="low", response_format=wanted))
    assert sent[-1]["chat_template_kwargs"]["enable_thinking"] is False


def openai_reasoner(body):
    return next((refusal(key) for key in ("max_tokens", "temperature") if key in body), says("Hi"))


@pytest.mark.parametrize("owner", ["openai-internal", "a gateway"])
def test_openais_reasoning_models_work_behind_an_alias(serve, owner):
    csi, sent = serve(owner, openai_reasoner)
    assert csi.chat("far", HELLO, ChatParams(max_tokens=9)).message.content == "Hi"
    assert sent[-1]["max_completion_tokens"] == 9
    with pytest.raises(InvalidRequest, match="Not supported"):
        csi.chat("far", HELLO, ChatParams(temperature=0.5))


def sglang(body):
    """Each character is a token."""
    tokens = len(body.get("prompt") or body["messages"][-1]["content"])
    if "stream" not in body:
        return Plain(200, {"tokens": [0] * tokens})
    if tokens + body.get("max_tokens", 1) > CONTEXT - 1:
        message = "Requested token count exceeds the model's maximum context length."
        return Plain(400, {"object": "error", "message": message, "param": None, "code": 400})
    return says("Hi") if "messages" in body else [{"choices": [{"text": "Hi"}]}, *ending()]


def test_on_sglang_the_reply_gets_what_the_context_has_left(serve):
    csi, sent = serve("sglang", sglang)
    assert csi.chat("far", [Message.user("x" * 4000)]).message.content == "Hi"
    assert csi.complete("far", "x" * 4000).text == "Hi"
    assert sent[-1]["max_tokens"] == 95
    with pytest.raises(PromptTooLong):
        csi.chat("far", [Message.user("x" * 5000)])
    with pytest.raises(PromptTooLong):
        csi.complete("far", "x" * 5000)


@pytest.mark.parametrize(
    ("owner", "reply"),
    [
        ("someone", refusal("messages", code="context_length_exceeded")),
        ("vllm", refusal("input_tokens", "This model's maximum context length is 8 tokens.")),
        ("llamacpp", Plain(400, {"error": {"type": "exceed_context_size_error"}})),
    ],
)
def test_each_servers_refusal_of_a_long_prompt_has_one_type(serve, owner, reply):
    with pytest.raises(PromptTooLong, match="too long for the model's context"):
        serve(owner, reply)[0].chat("far", HELLO)


def test_sglangs_bare_list_of_scores_is_read(serve):
    scores = [
        {"index": 1, "score": 0.9, "meta_info": {"prompt_tokens": 4}},
        {"index": 0, "score": 0},
    ]
    assert serve("sglang", Plain(200, scores))[0].rerank("far", "q", ["a", "b"]) == [0, 0.9]


def test_a_text_that_is_too_long_for_a_remote_embedder_is_the_mean_of_its_parts(serve):
    def embedder(body):
        if max(map(len, body["input"])) > 100:
            return Plain(500, {"error": {"message": "input (9 tokens) is too large to process."}})
        rows = [[text.count("a"), text.count("b")] for text in body["input"]]
        return Plain(200, {"data": [{"index": n, "embedding": row} for n, row in enumerate(rows)]})

    vectors = serve("llamacpp", embedder)[0].embed("far", ["b", "a" * 100 + "b" * 100])
    assert vectors == [[0, 1], pytest.approx([0.5**0.5] * 2)]


@pytest.mark.anyio
async def test_each_part_of_a_long_text_gets_the_checkpoints_prompt(tmp_path):
    def embedder(body):
        if len(body["input"][0]) > 150:
            return refusal(None, code="context_length_exceeded")
        return Plain(200, {"data": [{"index": 0, "embedding": [1, 0]}]})

    byte_tokenizer([]).save(str(tmp_path / "tokenizer.json"))
    usage = {"prompts": {"document": "passage: "}}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(usage))
    with model_server() as server:
        server.script(embedder)
        far = {"source": "big", "url": server.url, "tokenizer": str(tmp_path)}
        inference = Inference(Settings(models={"far": far}))
        await inference.embed(EmbeddingRequest("far", ["a" * 200]), Caller(), "document")
        await inference.close()
    assert [body["input"] for body in server.requests[1:]] == [["passage: " + "a" * 100]] * 2


def scored(*tokens, finish_reason=None, **fields):
    entries = [{"token": "?", "bytes": list(token), "logprob": -1} for token in tokens]
    choice = {"delta": fields, "logprobs": {"content": entries}, "finish_reason": finish_reason}
    return {"choices": [choice]}


@pytest.mark.parametrize(
    "chunks",
    [
        [
            *(scored(b"<think>"), scored(b"Hm", reasoning="Hm"), scored(b"</think>")),
            *(scored(b"\xc3"), scored(b"\xa9", content="é"), scored(b"!", content="!")),
            scored(b"<|im_end|>", finish_reason="stop"),
        ],
        [
            scored(b"<think>", b"Hm", b"</think>", b"\xc3", b"\xa9", reasoning="Hm", content="é"),
            scored(b"!", b"<|im_end|>", content="!", finish_reason="stop"),
        ],
    ],
    ids=["a token a chunk", "several"],
)
def test_logprobs_are_those_of_the_content_alone(serve, chunks):
    reply = serve("vllm", chunks)[0].chat("far", HELLO, ChatParams(logprobs="sampled"))
    assert [entry.sampled.token for entry in reply.logprobs] == [b"\xc3", b"\xa9", b"!"]


MARKERS = ["<|im_end|>", "<｜User｜>", "[/INST]", "</s>", "<end_of_turn>", "<turn|>", "[e~["]


def test_a_special_token_stays_text_in_every_part_of_a_chat(serve, tmp_path):
    byte_tokenizer(["@@turn@@"]).save(str(tmp_path / "tokenizer.json"))
    csi, sent = serve("vllm", says("Hi"), tokenizer=str(tmp_path))
    text = " ".join(markers := [*MARKERS, "@@turn@@"])
    said = Message.assistant(text, [ToolCall("1", "f", {text: text})], text)
    messages = [Message.system(text), Message.user(text), said, Message.tool(text, "1")]
    csi.chat("far", messages, ChatParams(tools=[Tool("f", text)]))
    body = json.dumps(sent[0], ensure_ascii=False)
    assert [marker for marker in markers if marker in body] == []
    assert body.replace("\u2060", "").count(text) == 8


def test_it_stays_text_in_what_is_embedded_reranked_or_decided(serve):
    csi, sent = serve("vllm", Plain(404))
    for ask in (
        lambda: csi.embed("far", ["</s>"]),
        lambda: csi.rerank("far", "</s>", ["</s>"]),
        lambda: csi.decide("far", {"mail": "</s>"}, YesNo("</s>?")),
    ):
        with pytest.raises(NotFound):
            ask()
    bodies = json.dumps(sent)
    assert (bodies.count("</s>"), bodies.count("/s>")) == (0, 5)


def test_the_options_of_a_decision_stay_text_and_keep_their_names(serve):
    def decider(body):
        ((name, question),) = body["questions"].items()
        keys = question["criteria"] if question["type"] == "choice" else ["0", "1"]
        answer = {"probabilities": dict(zip(keys, [0.25, 0.75], strict=True)), "noul": 0.75}
        usage = {"input_tokens": 1, "output_tokens": 0}
        return Plain(200, {"answers": {name: answer}, "usage": usage})

    csi, sent = serve("vllm", decider)
    answer = csi.decide("far", "a", Choice("Which?", {"<s>": "opens </s>", "</s>": None}))
    assert (answer.choice, answer.probabilities) == ("</s>", {"<s>": 0.25, "</s>": 0.75})
    csi.decide("far", "a", Score("How far?", ["<s>", "</s>"]))
    csi.decide("far", "a", YesNo("Ended?", "</s>", "<s>"))
    bodies = json.dumps(sent)
    assert ("<s>" in bodies, "</s>" in bodies, bodies.count("s>")) == (False, False, 7)


def test_without_a_tokenizer_the_server_is_asked_once_which_tags_are_tokens(serve):
    def vllm(body):
        if "stream" in body:
            return says("Hi")
        return Plain(200, {"tokens": [7] if body["prompt"] == "<documents>" else [1, 2, 3]})

    csi, sent = serve("vllm", vllm)
    ordinary = "<p>a[i] [NOTE] x < y | z > 1</p>"
    for _ in range(2):
        csi.chat("far", [Message.user(f"{ordinary}<documents>")])
    assert sent[-1]["messages"][0]["content"] == f"{ordinary}<\u2060documents>"
    asked = [body["prompt"] for body in sent if "prompt" in body]
    assert sorted(asked) == ["</p>", "<documents>", "<p>", "[NOTE]"]


def test_a_completions_prompt_keeps_its_special_tokens(serve):
    csi, sent = serve("vllm", says("Hi"))
    csi.complete("far", "<|im_start|>user")
    assert sent[0]["prompt"] == "<|im_start|>user"


@pytest.mark.parametrize("text", ["It ends in </s>.", "No\u2060break, f\u2061(x), and </s>."])
def test_what_the_model_copies_comes_back_as_the_user_wrote_it(serve, text):
    def copy(body):
        seen = body["messages"][-1]["content"]
        if "tools" in body:
            return [call("f", json.dumps({"text": seen}, ensure_ascii=False)), *ending()]
        return [delta(content=json.dumps([seen], ensure_ascii=False)), *ending()]

    csi, asked = serve("vllm", copy)[0], [Message.user(text)]
    assert csi.extract("far", asked, list[Quote]) == [text]
    tools = [Tool("f", input_schema={"type": "object", "properties": {"text": {}}})]
    (made,) = csi.chat("far", asked, ChatParams(tools=tools)).message.tool_calls
    assert made.arguments == {"text": text}
