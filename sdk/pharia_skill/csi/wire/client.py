"""A `Csi` over any transport that carries JSON."""

from abc import abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

from ..chunking import Chunk, ChunkRequest
from ..csi import Csi
from ..decisions import Decision, DecisionRequest
from ..document_index import Document, DocumentPath, JsonSerializable, SearchRequest, SearchResult
from ..inference.streams import (
    ChatEvents,
    ChatStreamResponse,
    CompletionEvents,
    CompletionStreamResponse,
)
from ..inference.tool import InvokeRequest, Tool, ToolResult
from ..inference.types import (
    ChatParams,
    ChatRequest,
    ChatResponse,
    Completion,
    CompletionParams,
    CompletionRequest,
    EmbeddingRequest,
    Embeddings,
    ExplanationRequest,
    Message,
    TextScore,
)
from ..language import Language, SelectLanguageRequest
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

    def complete_concurrent(self, requests: Sequence[CompletionRequest]) -> list[Completion]:
        return self._batch("complete", requests)

    def chat_concurrent(self, requests: Sequence[ChatRequest]) -> list[ChatResponse]:
        return self._batch("chat", requests)

    def explain_concurrent(self, requests: Sequence[ExplanationRequest]) -> list[list[TextScore]]:
        return self._batch("explain", requests)

    def embed_concurrent(self, requests: Sequence[EmbeddingRequest]) -> list[Embeddings]:
        return self._batch("embed", requests)

    def decide_concurrent(self, requests: Sequence[DecisionRequest]) -> list[Decision]:
        return self._batch("decide", requests)

    def chunk_concurrent(self, requests: Sequence[ChunkRequest]) -> list[list[Chunk]]:
        return self._batch("chunk_with_offsets", requests)

    def select_language_concurrent(
        self, requests: Sequence[SelectLanguageRequest]
    ) -> list[Language | None]:
        return self._batch("select_language", requests)

    def search_concurrent(self, requests: Sequence[SearchRequest]) -> list[list[SearchResult]]:
        return self._batch("search", requests)

    def documents(self, document_paths: Sequence[DocumentPath]) -> list[Document]:
        return self._batch("documents", document_paths)

    def documents_metadata(self, document_paths: Sequence[DocumentPath]) -> list[JsonSerializable]:
        return self._batch("document_metadata", document_paths)

    def invoke_tool_concurrent(self, requests: Sequence[InvokeRequest]) -> list[ToolResult]:
        return self._batch("invoke_tool", requests)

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

    def _batch(self, name: str, requests: Sequence[Any]) -> list[Any]:
        operation, requests = OPERATIONS[name], list(requests)
        results = self._call(name, [operation.encode_request(request) for request in requests])
        return [operation.decode_result(*pair) for pair in zip(requests, results, strict=True)]

    def _decoded(self, name: str, request: object) -> Generator[Any, None, None]:
        decode_event = STREAMS[name].decode_event
        with closing(self._events(name, encode(request))) as events:
            for event in events:
                if (decoded := decode_event(*event)) is not None:
                    yield decoded
