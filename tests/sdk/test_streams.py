import json

import pytest
from pydantic import BaseModel

from pharia_skill import (
    ChatStreamResponse,
    CsiError,
    FinishReason,
    Message,
    MessageEnd,
    TokenUsage,
    ToolCall,
    ToolCallRequest,
)
from pharia_skill.csi.inference import (
    MessageAppend,
    MessageBegin,
    Reasoning,
    ToolCallChunk,
    ToolCallEvent,
)
from pharia_skill.testing import MessageRecorder, RecordedMessage, StubCsi

USAGE = TokenUsage(3, 2)


class Fake(ChatStreamResponse):
    def __init__(self, *events):
        self.events = [MessageBegin("assistant"), *events]
        super().__init__()

    def _next(self):
        return self.events.pop(0) if self.events else None


def chunk(*arguments):
    return ToolCallEvent([ToolCallChunk(*arguments)])


def test_a_stream_is_read_once():
    response = Fake(Reasoning("r"), MessageAppend("a"), FinishReason.LENGTH, USAGE)
    assert [event.content for event in response.stream()] == ["r", "a"]
    assert (response.finish_reason(), response.usage()) == (FinishReason.LENGTH, USAGE)
    with pytest.raises(RuntimeError, match="already been consumed"):
        list(response.stream())


def test_a_stream_that_breaks_off_has_no_finish_reason():
    with pytest.raises(ValueError, match="without a finish reason"):
        Fake(MessageAppend("a")).finish_reason()


def test_calls_are_found_after_reasoning_and_text_and_no_text_is_lost():
    response = Fake(
        Reasoning("hm"),
        MessageAppend("Let me see."),
        chunk(0, "x", "add", '{"a"'),
        chunk(1, "y", "now"),
        chunk(0, None, None, ": 1}"),
        FinishReason.TOOL_CALLS,
        USAGE,
    )
    calls = [ToolCall("x", "add", {"a": 1}), ToolCall("y", "now", {})]
    assert response.tool_calls() == calls
    assert response.tool_call() == ToolCallRequest("add", {"a": 1})
    assert response.consume_message() == Message.assistant("Let me see.", calls, "hm")


@pytest.mark.parametrize("arguments", ["", '{"a": 1'])
def test_a_call_that_was_cut_off_is_not_among_the_calls(arguments):
    events = chunk(0, "x", "now", "{}"), chunk(1, "y", "add", arguments), FinishReason.LENGTH
    assert Fake(*events, USAGE).tool_calls() == [ToolCall("x", "now", {})]


def test_broken_arguments_in_a_finished_reply_are_an_error():
    with pytest.raises(CsiError, match="'add' are no JSON object"):
        Fake(chunk(0, "x", "add", "[1]"), FinishReason.TOOL_CALLS, USAGE).tool_calls()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"type": "function", "name": "f", "parameters": {"a": 1}}', {"a": 1}),
        ('```json\n{"type": "function", "function": {"name": "f", "parameters": {}}}\n```', {}),
        ('{"name": "f"}', None),
        ("Hello", None),
    ],
)
def test_a_call_written_as_llamas_json_is_recognised(text, expected):
    response = Fake(*map(MessageAppend, text), FinishReason.STOP, USAGE)
    assert response.tool_call() == (None if expected is None else ToolCallRequest("f", expected))
    assert response.consume_message().content == text


class Ending(BaseModel):
    reason: FinishReason


def test_forwarding_passes_on_reasoning_and_gives_the_payload_the_drained_response():
    writer = MessageRecorder[Ending]()
    response = Fake(
        Reasoning("r"), MessageAppend("a"), MessageAppend("b"), FinishReason.STOP, USAGE
    )
    writer.forward_response(response, lambda drained: Ending(reason=drained.finish_reason()))
    assert json.loads(writer.skill_output()) == {
        "role": "assistant",
        "content": "ab",
        "reasoning_content": "r",
        "payload": {"reason": "stop"},
    }


def test_a_forwarded_completion_has_no_role():
    writer = MessageRecorder()
    writer.forward_response(StubCsi().completion_stream("any", "hi"))
    writer.forward_response(StubCsi().chat_stream("any", [Message.user("a"), Message.user("b")]))
    assert writer.messages() == [
        RecordedMessage(role=None, content="hi"),
        RecordedMessage(role="assistant", content="ab"),
    ]
    assert writer.items[3] == MessageEnd(None)
    assert json.loads(writer.skill_output())[0] == {"content": "hi"}


@pytest.mark.parametrize("steps", ["a", "e", "bb", "bee", "bea"])
def test_the_recorder_refuses_what_the_host_would(steps):
    writer = MessageRecorder()
    do = {"b": writer.begin_message, "e": writer.end_message}
    do["a"] = lambda: writer.append_to_message("x")
    for step in steps[:-1]:
        do[step]()
    with pytest.raises(ValueError, match="open"):
        do[steps[-1]]()
