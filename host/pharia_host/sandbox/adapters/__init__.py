"""One adapter for each WIT package, from its functions to the `Csi` and from `Skill` to its own.

They share the reading of a guest's JSON, and the streams that a guest has open.
"""

from collections.abc import Callable
from typing import Any

from pharia_skill.csi import (
    ChatRequest,
    ChatStreamResponse,
    CompletionRequest,
    CompletionStreamResponse,
)
from pharia_skill.csi.inference.types import MessageBegin
from pharia_skill.csi.numerals import loads
from pharia_skill.csi.wire import Json, WireError

from ...calls.skill import SkillAborted, SkillMisbehaved
from ..native.instance import Instance


def guest_json(data: str | bytes, what: str) -> Json:
    """Unlike `json.loads`, this bounds the nesting and refuses lone surrogates."""
    try:
        return loads(data)
    except ValueError as error:
        raise WireError(f"{what} is no valid JSON: {error}.") from None


def json_object(data: str | bytes, what: str) -> dict[str, Any] | None:
    """A part of the skill's metadata, which is an object or null."""
    try:
        value = guest_json(data, f"The skill's {what}")
    except WireError as error:
        raise SkillMisbehaved(str(error)) from None
    if not isinstance(value, dict | None):
        raise SkillMisbehaved(f"The skill's {what} is no JSON object.")
    return value


class OpenStream:
    """A reply that counts against the limit until it ends or the guest drops it.

    `encode` turns an event into what the guest gets, or into `None` to leave it out.
    """

    def __init__(
        self,
        instance: Instance,
        request: ChatRequest | CompletionRequest,
        encode: Callable[[Any], Any],
    ) -> None:
        if instance.open_streams >= instance.limits.open_streams:
            limit = instance.limits.describe("open_streams")
            raise SkillAborted(f"The skill has more streams open than {limit}.")
        self._response: ChatStreamResponse | CompletionStreamResponse | None
        self._first = None
        if isinstance(request, ChatRequest):
            chat = instance.csi.chat_stream(request.model, request.messages, request.params)
            # The response has read its first event already.
            self._response, self._first = chat, MessageBegin(chat.role)
        else:
            model, prompt = request.model, request.prompt
            self._response = instance.csi.completion_stream(model, prompt, request.params)
        self._instance, self._encode = instance, encode
        instance.open_streams += 1

    def next(self) -> Any:
        """The next event, or `None` at the end."""
        if self._first:
            first, self._first = self._first, None
            return self._encode(first)
        try:
            while self._response and (event := self._response.next()) is not None:
                if (encoded := self._encode(event)) is not None:
                    return encoded
        except BaseException:
            self.close()
            raise
        self.close()
        return None

    def close(self) -> None:
        if response := self._response:
            self._response = None
            self._instance.open_streams -= 1
            response.close()
