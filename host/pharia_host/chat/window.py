"""A model's context, which the prompt and the reply share. A prompt is never shortened."""

from collections.abc import Sequence
from dataclasses import dataclass

from pharia_skill.csi.inference import ChatParams, CompletionParams, Message
from pharia_skill.csi.wire import dumps

from ..errors import InvalidRequest
from ..text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Window:
    model: str
    length: int
    tokenizer: Tokenizer
    default_max_tokens: int

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        self.refuse_huge(text)
        ids = self.tokenizer.encode(text, framed=framed)
        if len(ids) > self.length:
            raise self._too_long(f"{len(ids):,} tokens")
        return ids

    def refuse_huge(self, text: str) -> None:
        """Tokenizing all of many megabytes would take long, and only to refuse them."""
        if self.tokenizer.overflows(text, self.length):
            raise self._too_long(f"{len(text):,} characters")

    def refuse_long(self, messages: Sequence[Message], params: ChatParams) -> None:
        """Before a template runs, since its time may grow faster than what it is given."""
        calls = [call for message in messages for call in message.tool_calls or ()]
        if len(messages) + len(calls) > self.length:
            raise self._too_long(f"{len(messages) + len(calls):,} messages and tool calls")
        tools = [] if params.tool_choice == "none" else params.tools or []
        self.refuse_huge(
            "".join(message.content or "" for message in messages)
            + "".join(dumps(call.arguments) for call in calls)
            + "".join(tool.description or "" for tool in tools)
        )

    def encode_if_roomy(self, text: str, params: ChatParams) -> list[int] | None:
        """`None` if the prompt would leave the reply too little room."""
        room = self.length - min(self._wanted(params), self.length // 4)
        if self.tokenizer.overflows(text, room):
            return None
        ids = self.tokenizer.encode(text)
        return ids if len(ids) <= room else None

    def max_tokens(self, prompt: list[int], params: ChatParams | CompletionParams) -> int:
        """What was asked for, or what the context has left."""
        wanted, room = self._wanted(params), self.length - len(prompt)
        if wanted and not room:
            raise self._too_long(f"{len(prompt):,} tokens")
        return min(wanted, room)

    def _wanted(self, params: ChatParams | CompletionParams) -> int:
        newer = params.max_completion_tokens if isinstance(params, ChatParams) else None
        return next(n for n in (newer, params.max_tokens, self.default_max_tokens) if n is not None)

    def _too_long(self, size: str) -> InvalidRequest:
        return InvalidRequest(
            f"The prompt is too long: it has {size}, and the context of model '{self.model}' holds "
            f"{self.length:,} tokens, the reply included. Shorten it."
        )
