"""The turns of a conversation."""

import dataclasses
from enum import StrEnum
from typing import Any, Self

from pydantic.dataclasses import dataclass


class Role(StrEnum):
    User = "user"
    Assistant = "assistant"
    System = "system"
    Tool = "tool"
    Developer = "developer"


@dataclass
class ToolCall:
    """A finished call by the model. The tool's answer carries the same id."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass
class Message:
    """One turn. Only an assistant's turn may lack content."""

    role: Role
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @classmethod
    def user(cls, content: str) -> Self:
        return cls(Role.User, content)

    @classmethod
    def system(cls, content: str) -> Self:
        return cls(Role.System, content)

    @classmethod
    def developer(cls, content: str) -> Self:
        return cls(Role.Developer, content)

    @classmethod
    def assistant(
        cls,
        content: str | None,
        tool_calls: list[ToolCall] | None = None,
        reasoning_content: str | None = None,
    ) -> Self:
        return cls(Role.Assistant, content, reasoning_content, tool_calls)

    @classmethod
    def tool(cls, content: str, tool_call_id: str | None = None) -> Self:
        return cls(Role.Tool, content, tool_call_id=tool_call_id)
