import datetime
import functools
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from pharia_skill import (
    ChatParams,
    FinishReason,
    InvokeRequest,
    Message,
    ToolCall,
    ToolError,
)
from pharia_skill.csi.inference import Reasoning
from pharia_skill.testing import ScriptedCsi


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def divide(a: int, b: int) -> float:
    return a / b


@pytest.fixture(params=["chat", "chat_stream"])
def ask(request):
    """Runs the loop either way, and returns the text and the finish reason."""

    def ask(csi, messages, *arguments, **options):
        reply = getattr(csi, request.param)("default", messages, *arguments, **options)
        if request.param == "chat":
            return reply.message.content, reply.finish_reason
        return reply.consume_message().content, reply.finish_reason()

    return ask


def test_calls_run_and_are_appended_to_the_callers_messages(ask):
    calls = [ToolCall("1", "add", {"a": 2, "b": 3}), ToolCall("2", "add", {"a": 7})]
    csi, messages = ScriptedCsi(calls, "5 and 8"), [Message.user("Sums?")]
    assert ask(csi, messages, tools=[add]) == ("5 and 8", FinishReason.STOP)
    assert messages[1:] == [
        Message.assistant(None, calls),
        Message.tool("5", "1"),
        Message.tool("8", "2"),
    ]
    assert csi.requests[1].messages == messages


def test_the_schema_comes_from_the_signature_and_the_callers_params_are_left_alone():
    csi, params = ScriptedCsi("ok"), ChatParams(seed=4)
    csi.chat("default", [], params, tools=[add])
    (tool,) = csi.requests[0].params.tools
    assert (tool.name, tool.description) == ("add", "Add two numbers.")
    assert tool.input_schema == {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer", "default": 1}},
        "required": ["a"],
        "additionalProperties": False,
    }
    assert (csi.requests[0].params.seed, params.tools) == (4, None)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (ToolCall("1", "divide", {"a": 1, "b": 0}), "ZeroDivisionError: division by zero"),
        (ToolCall("1", "divide", {"a": 1}), "b: Field required"),
        (ToolCall("1", "erase", {}), "no tool called 'erase'"),
    ],
)
def test_a_failure_goes_back_to_the_model(ask, call, cause):
    messages = []
    assert ask(ScriptedCsi(call, "Sorry."), messages, tools=[divide])[0] == "Sorry."
    assert cause in messages[1].content
    assert messages[1].tool_call_id == "1"


def test_after_max_rounds_the_model_must_answer_and_a_forced_call_binds_only_the_first(ask):
    call = ToolCall("1", "add", {"a": 1})
    csi = ScriptedCsi(call, call, "Enough.")
    ask(csi, [], ChatParams(tool_choice="required"), tools=[add], max_rounds=2)
    assert [request.params.tool_choice for request in csi.requests] == ["required", "auto", "none"]


def test_no_call_runs_from_a_reply_that_was_cut_off(ask):
    messages = []
    csi = ScriptedCsi([ToolCall("1", "add", {"a": 1}), FinishReason.LENGTH])
    assert ask(csi, messages, tools=[add])[1] == FinishReason.LENGTH
    assert messages == []


def test_named_tools_join_the_loop_and_only_offered_ones_run(ask):
    def erase() -> str:
        raise AssertionError("This tool was not offered.")

    calls = [ToolCall("1", "divide", {"a": 6, "b": 4}), ToolCall("2", "add", {"a": 1})]
    csi = ScriptedCsi([*calls, ToolCall("3", "erase", {})], "ok", tools=[divide, erase])
    messages = []
    ask(csi, messages, tools=[add, "divide"])
    assert [message.content for message in messages[1:3]] == ["1.5", "2"]
    invoked = [request for request in csi.requests if isinstance(request, InvokeRequest)]
    assert invoked == [InvokeRequest("divide", {"a": 6, "b": 4})]


def test_a_stream_shows_every_round_and_sums_the_usage():
    csi = ScriptedCsi([Reasoning("Hm."), "Adding. ", ToolCall("1", "add", {"a": 1})], ["2", "."])
    response = csi.chat_stream("default", [], tools=[add])
    assert [event.content for event in response.stream()] == ["Hm.", "Adding. ", "2", "."]
    assert response.usage().completion == 5


class Stay(BaseModel):
    start: datetime.date


def test_arguments_arrive_as_their_types_under_any_name():
    def book(guest: str, stay: "Stay", /, json: Annotated[int, Field(ge=1)], *, copy: bool) -> Stay:
        assert (guest, json, copy) == ("Ada", 2, True)
        return Stay(start=stay.start + datetime.timedelta(json))

    given = {"stay": {"start": "2030-01-31"}, "json": 2, "copy": True}
    csi, messages = ScriptedCsi(ToolCall("1", "book", given), "ok"), []
    csi.chat("default", messages, tools=[functools.partial(book, "Ada")])
    assert messages[1].content == '{"start":"2030-02-02"}'
    assert csi.requests[0].params.tools[0].input_schema["properties"]["json"]["minimum"] == 1


def untyped(a):
    return a


def variadic(*numbers: int):
    return numbers


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([untyped], "'a' of tool 'untyped' needs a type annotation"),
        ([variadic], "Name each of its parameters"),
        ([lambda: 1], "needs a name"),
        ([add, add], "More than one tool is called add"),
        (["missing"], "no tool called missing"),
        ("add", "must be a list"),
    ],
)
def test_a_tool_that_cannot_be_offered_says_why(tools, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ScriptedCsi().chat("default", [], tools=tools)


def test_a_tool_may_have_an_argument_called_name():
    def greet(name: str = "you") -> str:
        return f"Hello, {name}"

    csi = ScriptedCsi(tools=[greet])
    assert csi.invoke_tool("greet", name="Ada").text() == "Hello, Ada"
    assert csi.invoke_tool(name="greet").text() == "Hello, you"
    with pytest.raises(ToolError, match="no tool called 'wave'"):
        csi.invoke_tool("wave")
