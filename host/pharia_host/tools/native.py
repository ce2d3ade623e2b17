"""The tools that are built into the host, for trying out a tool loop."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from pharia_skill.csi.inference.tool import Tool, ToolError, ToolOutput, ToolResult

_INT32 = range(-(2**31), 2**31)


@dataclass(frozen=True)
class Native:
    tool: Tool
    run: Callable[[Mapping[str, Any]], ToolResult]


def _arithmetic(name: str, description: str, operation: Callable[[int, int], int]) -> Native:
    def run(arguments: Mapping[str, Any]) -> ToolResult:
        for key in "ab":
            if key not in arguments:
                return ToolError(f"The argument '{key}' is missing: {name} takes a and b.")
            if type(arguments[key]) is not int or arguments[key] not in _INT32:
                return ToolError(f"The argument '{key}' of {name} must be a 32-bit integer.")
        return ToolOutput([str(operation(arguments["a"], arguments["b"]))])

    properties = {key: {"type": "integer"} for key in "ab"}
    schema = {"type": "object", "properties": properties, "required": ["a", "b"]}
    return Native(Tool(name, description, schema), run)


NATIVE_TOOLS: Mapping[str, Native] = MappingProxyType(
    {
        "add": _arithmetic("add", "Add the integers a and b.", operator.add),
        "subtract": _arithmetic("subtract", "Subtract the integer b from a.", operator.sub),
        "saboteur": Native(
            Tool("saboteur", "Fail, every time.", {"type": "object", "properties": {}}),
            lambda _: ToolError("Out of cheese."),
        ),
    }
)
