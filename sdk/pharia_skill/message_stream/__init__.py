"""The output of streaming skills, and the input of an `@agent`."""

from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel

from ..csi.inference.message import Message
from .writer import MessageAppend, MessageBegin, MessageEnd, MessageItem, MessageWriter

if TYPE_CHECKING:
    from ..decorators import agent, message_stream
else:

    def __getattr__(name):
        # Upstream exports the decorators from here too. They import this package, hence late.
        if name not in ("agent", "message_stream"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .. import decorators

        return getattr(decorators, name)


__all__ = [
    "AgentInput",
    "AgentMessage",
    "MessageAppend",
    "MessageBegin",
    "MessageEnd",
    "MessageItem",
    "MessageWriter",
    "agent",
    "message_stream",
]


class AgentMessage(BaseModel):
    role: Literal["user", "agent"]
    content: str

    def as_chat_message(self) -> Message:
        return (Message.user if self.role == "user" else Message.assistant)(self.content)


class AgentInput(BaseModel):
    """The conversation so far."""

    messages: list[AgentMessage]

    def as_chat_messages(self) -> list[Message]:
        return [message.as_chat_message() for message in self.messages]
