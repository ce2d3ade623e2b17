"""`pharia:skill/streaming-output`."""

from dataclasses import dataclass
from typing import Protocol


@dataclass
class BeginAttributes:
    role: str | None


@dataclass
class MessageItem_MessageBegin:
    value: BeginAttributes


@dataclass
class MessageItem_Reasoning:
    value: str


@dataclass
class MessageItem_MessageAppend:
    value: str


@dataclass
class MessageItem_MessageEnd:
    value: bytes | None


MessageItem = (
    MessageItem_MessageBegin
    | MessageItem_Reasoning
    | MessageItem_MessageAppend
    | MessageItem_MessageEnd
)


class StreamOutput(Protocol):
    def write(self, item: MessageItem) -> None: ...
