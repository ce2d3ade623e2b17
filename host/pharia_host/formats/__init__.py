"""How each model family writes reasoning, answers and tool calls."""

from .offline import parse_reply

__all__ = ["parse_reply"]
