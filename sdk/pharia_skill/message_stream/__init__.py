"""The output of streaming skills."""

from typing import TYPE_CHECKING

from .agent_input import AgentInput, AgentMessage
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
