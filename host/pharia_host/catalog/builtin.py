"""Skills that need no component: code-free chat skills, and those of `test-beta`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from pharia_skill.csi import CsiError, Message, Role, ToolError
from pharia_skill.csi.errors import describe
from pharia_skill.csi.inference import Reasoning

from ..calls.call import Interrupted
from ..calls.skill import (
    Context,
    OutputItem,
    Skill,
    SkillDescription,
    SkillKind,
    SkillRaised,
    uncaught,
)
from ..config.namespaces import TEST_NAMESPACE, joke_model
from .namespace import SkillType, unknown_skill


@dataclass(frozen=True)
class _StreamingSkill:
    body: Callable[[bytes, Context], None]
    input_schema: dict[str, Any] | None = None
    digest = ""

    @property
    def kind(self) -> SkillKind:
        return "message_stream"

    def metadata(self, context: Context) -> SkillDescription:
        return SkillDescription("message_stream", input_schema=self.input_schema)

    def run(self, input: bytes, context: Context) -> bytes:
        try:
            self.body(input, context)
        except (Interrupted, SkillRaised):
            raise
        except CsiError as error:
            # As when a component leaves a CSI failure uncaught.
            raise uncaught(error, str(error)) from error
        return b""


class ChatMessage(BaseModel):
    role: Role
    content: str


class ChatInput(BaseModel):
    messages: list[ChatMessage]


def chat_skill(model: str, system_prompt: str) -> Skill:
    """Continues a conversation, and ends with the finish reason as PhariaEngine spells it."""

    def chat(input: bytes, context: Context) -> None:
        try:
            turns = ChatInput.model_validate_json(input).messages
        except ValidationError as error:
            raise SkillRaised(
                f"Invalid input ({describe(error)}). A chat skill takes "
                '{"messages": [{"role": "user", "content": "..."}]}.',
                kind="input",
            ) from None
        messages = [Message.system(system_prompt)] if system_prompt else []
        messages += [Message(turn.role, turn.content) for turn in turns]
        reason = _forward(context, model, messages)
        context.write(OutputItem("end", json.dumps(reason.title().replace("_", ""))))

    return _StreamingSkill(chat, ChatInput.model_json_schema())


def _forward(context: Context, model: str, messages: list[Message]) -> str:
    """Write a model's reply into a new message, which stays open. Returns the finish reason."""
    with context.csi.chat_stream(model, messages) as reply:
        context.write(OutputItem("begin"))
        for event in reply.stream():
            thought = isinstance(event, Reasoning)
            context.write(OutputItem("reasoning" if thought else "append", event.content))
        return reply.finish_reason().value


def _say(context: Context, *pieces: str) -> None:
    context.write(OutputItem("begin"))
    for piece in pieces:
        context.write(OutputItem("append", piece))
    context.write(OutputItem("end"))


def _hello(input: bytes, context: Context) -> None:
    _say(context, *"Hello")


def _saboteur(input: bytes, context: Context) -> None:
    raise SkillRaised("The saboteur always fails, so that clients can test their error handling.")


def _tool_caller(input: bytes, context: Context) -> None:
    try:
        report = f"1 + 2 = {context.csi.invoke_tool('add', a=1, b=2).text()}"
    except ToolError as error:
        report = f"The tool failed: {error}"
    _say(context, report)


class Diagnostics:
    """PhariaEngine's `test-beta`: unlisted skills with known answers, to test a client against."""

    TOOLS = ("add", "subtract", "saboteur")

    def __init__(self, models: Mapping[str, object]) -> None:
        model = joke_model(models)

        def tell_me_a_joke(input: bytes, context: Context) -> None:
            _forward(context, model, [Message.user("Tell me a joke.")])
            context.write(OutputItem("end"))

        self._skills = {
            "hello": _StreamingSkill(_hello),
            "saboteur": _StreamingSkill(_saboteur),
            "tell_me_a_joke": _StreamingSkill(tell_me_a_joke),
            "tool_caller": _StreamingSkill(_tool_caller),
        }

    async def start(self) -> None:
        pass

    async def refresh(self) -> None:
        pass

    async def get(self, name: str) -> Skill:
        if name not in self._skills:
            raise unknown_skill(TEST_NAMESPACE, name, self._skills)
        return self._skills[name]

    def listing(self) -> dict[str, SkillType]:
        return {}

    def evict(self, name: str) -> bool:
        return False

    def faults(self) -> list[str]:
        return []

    async def close(self) -> None:
        pass
