"""A `Csi` over any transport that carries JSON."""

from abc import abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

from ..csi import Csi
from ..inference.streams import (
    ChatEvents,
    ChatStreamResponse,
    CompletionEvents,
    CompletionStreamResponse,
)
from ..inference.tool import Tool
from ..inference.types import (
    ChatParams,
    ChatRequest,
    CompletionParams,
    CompletionRequest,
    Message,
)
from .events import STREAMS
from .operations import OPERATIONS
from .values import Json, decode, encode


class JsonCsi(Csi):
    """A subclass supplies the transport: `_call` and `_events`."""

    @abstractmethod
    def _call(self, name: str, body: Json) -> Json:
        """Run one of `OPERATIONS`."""

    @abstractmethod
    def _events(self, name: str, body: Json) -> Generator[tuple[str, Json], None, None]:
        """Run one of `STREAMS`. Closing the generator ends the stream."""

    def list_tools(self) -> list[Tool]:
        return [decode(Tool, tool) for tool in self._call("list_tools", None)]

    def _completion_stream(
        self, model: str, prompt: str, params: CompletionParams
    ) -> CompletionStreamResponse:
        request = CompletionRequest(model, prompt, params)
        return CompletionEvents(self._decoded("completion_stream", request))

    def _chat_stream(
        self, model: str, messages: list[Message], params: ChatParams
    ) -> ChatStreamResponse:
        return ChatEvents(self._decoded("chat_stream", ChatRequest(model, messages, params)))

    def _run_batch(self, name: str, requests: Sequence[Any]) -> list[Any]:
        operation, requests = OPERATIONS[name], list(requests)
        results = self._call(name, [operation.encode_request(request) for request in requests])
        return [operation.decode_result(*pair) for pair in zip(requests, results, strict=True)]

    def _encode_stream(self, request: object) -> Json:
        return encode(request)

    def _decoded(self, name: str, request: object) -> Generator[Any, None, None]:
        decode_event = STREAMS[name].decode_event
        with closing(self._events(name, self._encode_stream(request))) as events:
            for event in events:
                if (decoded := decode_event(*event)) is not None:
                    yield decoded
