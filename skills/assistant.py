"""An agent whose tools are plain Python functions. They run inside the sandbox."""

from datetime import date
from typing import Literal

from pharia_skill import AgentInput, ChatParams, Csi, MessageWriter, agent

METRES = {"km": 1000.0, "m": 1.0, "miles": 1609.344, "feet": 0.3048}
Unit = Literal["km", "m", "miles", "feet"]


def multiply(a: float, b: float) -> float:
    """Multiply two numbers."""
    return a * b


def convert_length(value: float, from_unit: Unit, to_unit: Unit) -> str:
    """Convert a length to another unit."""
    return f"{value * METRES[from_unit] / METRES[to_unit]:g} {to_unit}"


def weekday(day: date) -> str:
    """Tell which day of the week a date is."""
    return day.strftime("%A")


@agent
def assistant(csi: Csi, writer: MessageWriter[None], input: AgentInput) -> None:
    """Answer questions, with tools for arithmetic, lengths and dates."""
    messages = input.as_chat_messages()
    tools = (multiply, convert_length, weekday)
    with csi.chat_stream(
        "default", messages, ChatParams(max_tokens=256), tools, max_rounds=3
    ) as reply:
        writer.forward_response(reply)
