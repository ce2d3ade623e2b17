"""The input of an `@agent`."""

from typing import Literal

from pydantic import BaseModel

from ..csi.inference.message import Message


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
