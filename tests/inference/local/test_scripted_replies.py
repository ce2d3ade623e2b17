"""What a trained model writes must pass the grammar, and come out as the right events."""

import json
import random
import shutil
from unittest.mock import patch

import pytest

from pharia_host.constraints.lark import Rules
from pharia_host.errors import Unsatisfied
from pharia_skill import JsonSchema, NamedToolChoice, Regex, Tool
from pharia_skill.csi.inference import MessageAppend, ToolCallEvent
from tests.support.replies import Forbidden, chat, chat_events, complete, scripted

pytestmark = pytest.mark.anyio

PROPERTIES = {"text": {"type": "string"}, "at": {"type": "array", "items": {"type": "integer"}}}
TOOLS = [Tool("note", None, {"properties": PROPERTIES, "required": ["text"]}), Tool("note_all")]
NOTE = '{"text": "a\\n}", "at": [1, 2]}'
CALLS = [("note", json.loads(NOTE)), ("note_all", {})]
FIRST, SECOND = f'{{"name": "note", "arguments": {NOTE}}}', '{"name": "note_all", "arguments": {}}'

# Each family's reasoning, its way to say `{}`, a call, a second one, and the end of its calls.
SCRIPTS = {
    "solar": (
        "<|think|>Hm.<|end|><|begin|>assistant",
        "<|content|>{}<|flush|>",
        f"<|tool_calls|><|tool_call:begin|>a1b2c3d4e5<|tool_call:name|>note<|tool_call:args|>{NOTE}<|tool_call:end|>",
        "<|tool_call:begin|>a1b2c3d4e5<|tool_call:name|>note_all<|tool_call:args|>{}<|tool_call:end|>",
        "<|calls|>",
    ),
    "hunyuan": (
        "<think>\nHm.\n</think>\n<answer>\n",
        "{}\n</answer>",
        f"<tool_calls>[{FIRST}",
        f", {SECOND}",
        "]</tool_calls>",
    ),
    "qwen3": (
        "<think>\nHm.\n</think>\n\n",
        "{}",
        f"<tool_call>\n{FIRST}\n</tool_call>",
        f"\n<tool_call>\n{SECOND}\n</tool_call>",
        "",
    ),
    "qwen3-xml": (
        "Hm.\n</think>\n\n",
        "{}",
        "<tool_call>\n<function=note>\n<parameter=text>\na\n}\n</parameter>\n"
        "<parameter=at>\n[1, 2]\n</parameter>\n</function>\n</tool_call>",
        "\n<tool_call>\n<function=note_all>\n</function>\n</tool_call>",
        "",
    ),
    "llama3": (
        "",
        "{}",
        FIRST.replace("arguments", "parameters"),
        '; {"name": "note_all", "parameters": {}}',
        "<|eom_id|>",
    ),
    "mistral": (
        "[THINK]Hm.[/THINK]",
        "{}",
        f"[TOOL_CALLS]note[CALL_ID]abcDEF123[ARGS]{NOTE}",
        "[TOOL_CALLS]note_all[ARGS]{}",
        "",
    ),
    "mistral-nemo": (
        "",
        "{}",
        f"[TOOL_CALLS][{FIRST}",
        f", {SECOND}",
        "]",
    ),
    "plain": (
        "",
        "{}",
        f"<tool_call>\n{FIRST}\n</tool_call>",
        f"\n<tool_call>\n{SECOND}\n</tool_call>",
        "",
    ),
}


@pytest.fixture(params=SCRIPTS)
def says(request, folders):
    """Asks a model of each family that says `text`, or else makes so many `calls`."""
    thought, answer, first, second, end = SCRIPTS[request.param]

    async def says(text=None, calls=0, edit=str, ask=chat, **params):
        body = "".join([first, second][:calls]) + end if calls else answer.format(text)
        return await ask(scripted(folders[request.param], thought + edit(body))[0], **params)

    says.reasoning = "Hm." if thought else None
    return says


def made(reply):
    return [(call.name, call.arguments) for call in reply.message.tool_calls or ()]


@pytest.mark.parametrize(
    "params",
    [{}, {"tool_choice": "required"}, {"response_format": "json_object"}, {"stop": ["a", "}"]}],
    ids=["auto", "required", "beside a format", "stop strings"],
)
async def test_calls_come_out_whole(says, params):
    reply = await says(calls=2, tools=TOOLS, **params)
    assert (made(reply), reply.finish_reason) == (CALLS, "tool_calls")
    assert (reply.message.content, reply.message.reasoning_content) == (None, says.reasoning)
    assert len({call.id for call in reply.message.tool_calls}) == 2


@pytest.mark.parametrize("params", [{}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}])
async def test_an_answer_comes_out_bare_with_its_logprobs(says, params):
    text = '{"name": "é"} <b> [1]'
    reply = await says(text, logprobs="sampled", **params)
    assert (reply.message.content, reply.message.reasoning_content) == (text, says.reasoning)
    assert b"".join(entry.sampled.token for entry in reply.logprobs) == text.encode()
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("tools", [None, TOOLS])
async def test_a_constrained_answer_keeps_every_character(says, tools):
    text = json.dumps({"name": " </answer> <tool_calls> stop "})
    reply = await says(text, response_format="json_object", stop=["stop"], tools=tools)
    assert reply.message.content == text
    assert (
        await says(" \n1 ", response_format=Regex(r"\s+\d "), tools=tools)
    ).message.content == " \n1 "


@pytest.mark.parametrize(
    "params",
    [
        {"text": "No.", "tool_choice": "required"},
        {"text": "No.", "response_format": "json_object"},
        {"calls": 1, "tool_choice": "none"},
        {"calls": 1, "tool_choice": NamedToolChoice("note_all")},
        {"calls": 1, "edit": lambda body: body.replace("[1, 2]", "[1, true]")},
        {"calls": 1, "edit": lambda body: body.replace("text", "txet")},
    ],
)
async def test_the_grammar_forbids_what_the_request_does(says, params):
    with pytest.raises(Forbidden):
        await says(tools=TOOLS, **params)


async def test_no_second_call_follows_when_calls_are_not_parallel(says):
    assert made(await says(calls=1, tools=TOOLS, parallel_tool_calls=False)) == CALLS[:1]
    try:
        assert made(await says(calls=2, tools=TOOLS, parallel_tool_calls=False)) == CALLS[:1]
    except Forbidden as forbidden:
        assert "note_all" not in str(forbidden)


async def test_arguments_stream_as_they_are_written(says):
    events = await says(calls=1, tools=TOOLS, ask=chat_events)
    chunks = [event.tool_calls[0] for event in events if isinstance(event, ToolCallEvent)]
    assert chunks[0].name == "note" and chunks[0].id
    assert len(chunks) > 8
    assert json.loads("".join(chunk.arguments for chunk in chunks)) == CALLS[0][1]


async def test_a_call_that_is_cut_off_leaves_no_call_and_no_markup(says):
    whole = (await says(calls=1, tools=TOOLS)).usage.completion
    thought = (await says("", tools=TOOLS)).usage.completion
    for max_tokens in range(min(thought, 30), whole - 14, 3):
        reply = await says(calls=1, tools=TOOLS, max_tokens=max_tokens)
        assert (reply.finish_reason, made(reply), reply.message.content) == ("length", [], "")


async def test_prose_may_lead_up_to_a_call(folders):
    backend, _ = scripted(folders["plain"], f"On it <t.\n\n{SCRIPTS['plain'][2]}")
    reply = await chat(backend, tools=TOOLS)
    assert (reply.message.content, made(reply)) == ("On it <t.", CALLS[:1])


async def test_an_untrained_model_cannot_misspell_its_way_out_of_a_call(folders):
    with pytest.raises(Forbidden, match=r"<tool_n$"):
        await chat(scripted(folders["plain"], "<toolbar> <tool_note>")[0], tools=TOOLS)


async def test_hunyuans_prefix_is_dropped_even_when_no_tool_may_be_called(folders):
    backend, _ = scripted(folders["hunyuan"], SCRIPTS["hunyuan"][0] + "助手：好\n</answer>")
    assert (await chat(backend, tools=TOOLS, tool_choice="none")).message.content == "好"


async def test_solar_goes_on_after_the_token_that_ends_its_reasoning(folders, tmp_path):
    shutil.copytree(folders["solar"], tmp_path, dirs_exist_ok=True)
    end = scripted(tmp_path)[0].tokenizer.markers["<|end|>"]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    backend, _ = scripted(tmp_path, SCRIPTS["solar"][0] + "<|content|>Yes.<|flush|>")
    assert (await chat(backend)).message.content == "Yes."


async def test_reasoning_is_closed_at_three_fifths_of_the_budget(folders):
    backend, engine = scripted(folders["qwen3"], "<think>" + "é" * 99, "\n</think>\n\n42")
    reply = await chat(backend, max_tokens=100, response_format=Regex("42"))
    assert (reply.message.reasoning_content, reply.message.content) == ("é" * 29, "42")
    assert (reply.finish_reason, reply.usage.completion) == ("stop", 66)
    assert len(engine.jobs[1].prompt) == reply.usage.prompt + 60


async def test_reasoning_is_left_alone_when_nothing_has_to_follow(folders):
    backend, _ = scripted(folders["qwen3"], "<think>" + "x" * 200)
    reply = await chat(backend, max_tokens=100, tools=TOOLS, stop=["x"])
    assert (reply.message.reasoning_content, reply.finish_reason) == ("x" * 99, "length")


UNIQUE = JsonSchema(
    "tags", schema={"type": "array", "items": {"type": "string"}, "uniqueItems": True}
)


async def test_a_reply_that_breaks_the_rest_of_the_schema_is_sampled_again_unseen(folders):
    backend, engine = scripted(folders["plain"], '["a", "a"]', '["b", "b"]', '["a", "b"]')
    reply = await chat(backend, response_format=UNIQUE, top_k=1)
    assert reply.message.content == '["a", "b"]'
    first, second, third = (job.sampling for job in engine.jobs)
    assert first.temperature < second.temperature < third.temperature
    assert second.seed != third.seed and second.top_k is None


@pytest.mark.parametrize("ask", [chat, complete])
async def test_resampling_ends_in_an_error_that_names_the_keyword(ask, folders):
    backend, engine = scripted(folders["plain"], *['["a", "a"]'] * 20)
    with pytest.raises(Unsatisfied, match=r"8 attempts.*`uniqueItems`"):
        await ask(backend, response_format=UNIQUE)
    assert len(engine.jobs) == 8


async def test_text_ends_before_the_first_stop_string_and_none_of_it_leaks(folders):
    pick = random.Random(4)
    backend, engine = scripted(folders["plain"])
    for _ in range(200):
        text = "".join(pick.choices("ab🌊\n", k=12))
        stops = ["".join(pick.choices("ab🌊\n", k=pick.randint(2, 4))) for _ in range(2)]
        engine.texts = [text]
        events = await chat_events(backend, stop=stops, logprobs="sampled")
        appends = [event for event in events if isinstance(event, MessageAppend)]
        ends = [(text.index(s) + len(s), text.index(s)) for s in stops if s in text]
        expected = text[: min(ends)[1]] if ends else text
        assert "".join(append.content for append in appends) == expected
        for append in appends:
            assert b"".join(e.sampled.token for e in append.logprobs) == append.content.encode()


async def test_special_tokens_are_returned_only_on_request(folders):
    backend, _ = scripted(folders["qwen3"], *["a<|im_start|><think>b"] * 2)
    assert (await complete(backend)).text == "a<|im_start|><think>b<|im_end|>"
    assert (await complete(backend, return_special_tokens=False)).text == "a<think>b"


async def test_a_prompt_is_tokenised_once_and_a_known_schemas_grammar_is_not_built_again(folders):
    backend, engine = scripted(folders["plain"], "{}", "{}")
    asked = {"response_format": JsonSchema("thing", schema={"type": "object"}), "tools": TOOLS}
    await chat(backend, "First", **asked)
    with (
        patch.object(backend.tokenizer, "encode", wraps=backend.tokenizer.encode) as encode,
        patch.object(Rules, "define", side_effect=AssertionError("A grammar is being built.")),
    ):
        await chat(backend, "Second", **asked)
    assert encode.call_count == 1
    assert engine.jobs[1].grammar == engine.jobs[0].grammar
