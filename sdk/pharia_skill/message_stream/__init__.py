"""The output of streaming skills."""

from .agent_input import AgentInput, AgentMessage
from .writer import MessageAppend, MessageBegin, MessageEnd, MessageItem, MessageWriter

__all__ = [
    "AgentInput",
    "AgentMessage",
    "MessageAppend",
    "MessageBegin",
    "MessageEnd",
    "MessageItem",
    "MessageWriter",
]
