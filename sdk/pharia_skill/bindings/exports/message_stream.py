"""`pharia:skill/message-stream`, whose errors are those of `skill-handler`."""

from .skill_handler import Error, Error_Internal, Error_InvalidInput

__all__ = ["Error", "Error_Internal", "Error_InvalidInput"]
