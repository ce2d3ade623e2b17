"""What `pharia-skill new` writes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SkillTemplate:
    skill: str
    test: str
    input: str


_FUNCTION = SkillTemplate(
    skill='''\
from pydantic import BaseModel, Field

from pharia_skill import ChatParams, Csi, Message, skill


class Input(BaseModel):
    question: str = Field(examples=["Why is the sky blue?"])


class Output(BaseModel):
    answer: str


@skill
def $function(csi: Csi, input: Input) -> Output:
    """Answer a question."""
    messages = [Message.system("Answer briefly."), Message.user(input.question)]
    response = csi.chat("default", messages, ChatParams(max_tokens=256))
    return Output(answer=response.message.content or "")
''',
    test="""\
from $module import Input, Output, $function

from pharia_skill.testing import ScriptedCsi


def test_the_model_answers_the_question() -> None:
    csi = ScriptedCsi("Air scatters blue light.")

    output = $function(csi, Input(question="Why is the sky blue?"))

    assert output == Output(answer="Air scatters blue light.")
    assert csi.requests[0].messages[-1].content == "Why is the sky blue?"
""",
    input='{"question": "Why is the sky blue?"}',
)

_STREAM = SkillTemplate(
    skill='''\
from pydantic import BaseModel, Field

from pharia_skill import ChatParams, Csi, FinishReason, Message, MessageWriter, message_stream


class Input(BaseModel):
    question: str = Field(examples=["Why is the sky blue?"])


class Ending(BaseModel):
    finish_reason: FinishReason


@message_stream
def $function(csi: Csi, writer: MessageWriter[Ending], input: Input) -> None:
    """Answer a question, word by word."""
    messages = [Message.system("Answer briefly."), Message.user(input.question)]
    with csi.chat_stream("default", messages, ChatParams(max_tokens=256)) as response:
        writer.forward_response(response, lambda done: Ending(finish_reason=done.finish_reason()))
''',
    test="""\
from $module import Ending, Input, $function

from pharia_skill import FinishReason
from pharia_skill.testing import MessageRecorder, ScriptedCsi


def test_the_answer_is_streamed_as_one_message() -> None:
    csi = ScriptedCsi(["Air scatters ", "blue light."])
    writer = MessageRecorder[Ending]()

    $function(csi, writer, Input(question="Why is the sky blue?"))

    (message,) = writer.messages()
    assert message.content == "Air scatters blue light."
    assert message.payload == Ending(finish_reason=FinishReason.STOP)
""",
    input='{"question": "Why is the sky blue?"}',
)

_AGENT = SkillTemplate(
    skill='''\
from pharia_skill import AgentInput, ChatParams, Csi, Message, MessageWriter, agent


def multiply_numbers(a: int, b: int) -> int:
    """Multiply two whole numbers."""
    return a * b


@agent
def $function(csi: Csi, writer: MessageWriter[None], input: AgentInput) -> None:
    """Continue a conversation, with a tool at hand."""
    messages = [Message.system("You are a helpful assistant."), *input.as_chat_messages()]
    params = ChatParams(max_tokens=256)
    with csi.chat_stream("default", messages, params, tools=[multiply_numbers]) as response:
        writer.forward_response(response)
''',
    test="""\
from $module import $function

from pharia_skill import AgentInput, AgentMessage, ToolCall
from pharia_skill.testing import MessageRecorder, ScriptedCsi


def test_the_model_gets_the_result_of_the_tool_that_it_calls() -> None:
    csi = ScriptedCsi(ToolCall("1", "multiply_numbers", {"a": 17, "b": 23}), "It is 391.")
    writer = MessageRecorder[None]()
    question = AgentMessage(role="user", content="What is 17 times 23?")

    $function(csi, writer, AgentInput(messages=[question]))

    assert csi.requests[-1].messages[-1].content == "391"
    assert writer.messages()[0].content == "It is 391."
""",
    input='{"messages": [{"role": "user", "content": "What is 17 times 23?"}]}',
)

TEMPLATES = {"function": _FUNCTION, "stream": _STREAM, "agent": _AGENT}
