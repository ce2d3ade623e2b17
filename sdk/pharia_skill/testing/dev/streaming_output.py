"""A writer that keeps what a streaming skill wrote."""

from typing import Generic

from pydantic import BaseModel, SerializeAsAny
from pydantic_core import to_json

from ...message_stream.writer import (
    MessageAppend,
    MessageBegin,
    MessageEnd,
    MessageItem,
    MessageWriter,
    Payload,
    Reasoning,
)


class RecordedMessage(BaseModel):
    role: str | None
    content: str = ""
    reasoning_content: str = ""
    payload: SerializeAsAny[BaseModel] | None = None


class MessageRecorder(MessageWriter[Payload], Generic[Payload]):
    """Raises `ValueError` for items in an order that the host would refuse."""

    def __init__(self) -> None:
        self.items: list[MessageItem[Payload]] = []

    def write(self, item: MessageItem[Payload]) -> None:
        is_open = bool(self.items) and not isinstance(self.items[-1], MessageEnd)
        if isinstance(item, MessageBegin) and is_open:
            raise ValueError("A message is still open: call end_message before begin_message.")
        if not isinstance(item, MessageBegin) and not is_open:
            raise ValueError(f"No message is open: call begin_message before writing {item}.")
        self.items.append(item)

    def messages(self) -> list[RecordedMessage]:
        messages: list[RecordedMessage] = []
        for item in self.items:
            match item:
                case MessageBegin():
                    messages.append(RecordedMessage(role=item.role))
                case MessageAppend():
                    messages[-1].content += item.text
                case Reasoning():
                    messages[-1].reasoning_content += item.content
                case MessageEnd():
                    messages[-1].payload = item.payload
        return messages

    def skill_output(self) -> str:
        """The messages as JSON without nulls: an object for exactly one, otherwise an array."""
        dumped = [
            message.model_dump(
                mode="json",
                exclude_none=True,
                exclude=None if message.reasoning_content else {"reasoning_content"},
            )
            for message in self.messages()
        ]
        return to_json(dumped[0] if len(dumped) == 1 else dumped).decode()
