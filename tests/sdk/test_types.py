import dataclasses
import json
import math

import pytest
from pydantic import BaseModel, ValidationError

import pharia_skill
from pharia_skill import (
    After,
    ChatParams,
    CompletionParams,
    Document,
    DocumentPath,
    EqualTo,
    Image,
    Language,
    Logprob,
    Message,
    Role,
    Text,
    Tool,
    ToolCall,
    ToolCallRequest,
    ToolError,
    ToolOutput,
    TopLogprobs,
)


def positional(kind):
    return [field.name for field in dataclasses.fields(kind) if not field.kw_only]


def test_positional_order_is_pharias_release_and_then_its_later_fields():
    assert " ".join(positional(ChatParams)) == (
        "max_tokens temperature top_p frequency_penalty presence_penalty logprobs "
        "max_completion_tokens tools tool_choice parallel_tool_calls response_format "
        "reasoning_effort"
    )
    assert " ".join(positional(CompletionParams)) == (
        "max_tokens temperature top_k top_p stop return_special_tokens frequency_penalty "
        "presence_penalty logprobs echo"
    )


def test_completions_keep_special_tokens_and_do_not_echo_by_default():
    params = CompletionParams()
    assert (params.stop, params.return_special_tokens, params.echo) == ([], True, False)
    assert params.logprobs == "no"


def test_parameters_are_validated():
    with pytest.raises(ValidationError, match="max_tokens"):
        ChatParams(max_tokens="many")
    assert ChatParams(logprobs={"top": 3}).logprobs == TopLogprobs(3)


def test_a_tools_schema_answers_to_both_names():
    schema = {"type": "object"}
    tools = [Tool("t", "d", schema), Tool("t", "d", input_schema=schema)]
    assert tools == [Tool("t", "d", parameters=schema)] * 2
    assert tools[0].parameters == tools[0].input_schema == schema


def test_types_survive_json_inside_a_users_model():
    class Holder(BaseModel):
        messages: list[Message]
        tool: Tool
        logprob: Logprob

    call = Message.assistant(None, [ToolCall("1", "add", {"a": 1})])
    holder = Holder(
        messages=[Message.user("hi"), call],
        tool=Tool("add", input_schema={}),
        logprob=Logprob(b"\xf0\x9f", -0.5),
    )
    assert Holder.model_validate_json(holder.model_dump_json()) == holder


def test_a_message_parses_from_role_and_content_alone():
    class Input(BaseModel):
        message: Message

    parsed = Input.model_validate_json('{"message": {"role": "user", "content": "hi"}}')
    assert parsed.message == Message(Role.User, "hi")


def test_half_a_character_is_no_text_and_a_null_logprob_is_nan():
    class Holder(BaseModel):
        logprob: Logprob

    logprob = Holder.model_validate_json('{"logprob": {"token": [195], "logprob": null}}').logprob
    assert logprob.try_as_utf8() is None
    assert math.isnan(logprob.logprob)
    assert Logprob("é".encode(), 0).try_as_utf8() == "é"


def test_tool_results_become_messages():
    output = ToolOutput(["a", "b"])
    assert output.as_message("7") == Message(Role.Tool, "a\n\nb", tool_call_id="7")
    assert output.as_message().content == 'completed[stdout]:{"result": a\n\nb}[/stdout]'
    assert ToolError("no").as_message().content == 'failed[stderr]:{"error": no}[/stderr]'
    tag, call = ToolCallRequest("add", {"a": 1}).as_message().content.split(">")
    assert tag == "<|python_tag|"
    assert json.loads(call)["function"] == {"name": "add", "parameters": {"a": 1}}


def test_a_documents_text_skips_images():
    path = DocumentPath("n", "c", "d")
    assert Document(path, [Text("a"), Image(), Text("b")], None).text == "a\n\nb"
    assert {path: 1}[DocumentPath("n", "c", "d")] == 1


def test_filter_values_keep_their_type_and_dates_need_a_zone():
    assert [type(EqualTo(value).value) for value in (True, 1, "1")] == [bool, int, str]
    with pytest.raises(ValidationError, match="timezone"):
        After("2030-01-01T00:00:00")


def test_there_are_75_languages():
    assert len(Language) == 75
    assert Language("nob") is Language.NorwegianBokmål


def test_the_writers_items_are_not_the_models_events():
    from pharia_skill.csi.inference import MessageAppend

    assert pharia_skill.MessageAppend(text="a") != MessageAppend(content="a")
    assert pharia_skill.MessageItem[None] is not None
