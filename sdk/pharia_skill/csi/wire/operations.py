"""The unstreamed calls of the CSI, by their names on the wire."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..chunking import Chunk, ChunkRequest
from ..document_index import Document, DocumentPath, SearchRequest, SearchResult
from ..inference.tool import InvokeRequest, Tool, ToolError, ToolOutput, ToolResult
from ..inference.types import (
    ChatRequest,
    ChatResponse,
    Completion,
    CompletionRequest,
    EmbeddingRequest,
    Embeddings,
    ExplanationRequest,
    TextScore,
)
from ..language import Language, SelectLanguageRequest
from . import decisions
from .values import Json, WireError, decode, encode


@dataclass(frozen=True)
class Operation:
    """A batch call: an array of requests in, an array of results out.

    A server runs `reply(arguments, getattr(csi, method)(*arguments))`, where the arguments are
    `arguments(body)`.
    """

    method: str
    decode_request: Callable[[Json], Any]
    decode_result: Callable[[Any, Json], Any]
    encode_request: Callable[[Any], Json] = encode
    encode_result: Callable[[Any, Any], Json] = lambda _, result: encode(result)

    def arguments(self, body: Json) -> tuple[Any, ...]:
        if not isinstance(body, list):
            raise WireError("The body must be an array of requests.")
        return ([self.decode_request(item) for item in body],)

    def reply(self, arguments: tuple[Any, ...], results: Sequence[Any]) -> Json:
        return [self.encode_result(*pair) for pair in zip(arguments[0], results, strict=True)]


class _ListTools(Operation):
    """The one call that takes no requests."""

    def arguments(self, body: Json) -> tuple[Any, ...]:
        return ()

    def reply(self, arguments: tuple[Any, ...], results: Sequence[Tool]) -> Json:
        return [
            {"name": t.name, "description": t.description or "", "input_schema": t.input_schema}
            for t in results
        ]


def _a(kind: type) -> Callable[[Json], Any]:
    return lambda data: decode(kind, data)


def _one(kind: type) -> Callable[[Any, Json], Any]:
    return lambda _, data: decode(kind, data)


def _many(kind: type) -> Callable[[Any, Json], Any]:
    return lambda _, data: [decode(kind, item) for item in data]


def byte_offsets(text: str, chunks: Sequence[Chunk]) -> Iterator[int]:
    """Where each chunk starts in the UTF-8 of `text`."""
    characters = size = 0
    for chunk in chunks:
        size += len(text[characters : chunk.character_offset].encode())
        characters = chunk.character_offset
        yield size


def _chunks_with_offsets(request: ChunkRequest, chunks: list[Chunk]) -> Json:
    offsets = byte_offsets(request.text, chunks)
    return [{**encode(c), "byte_offset": at} for c, at in zip(chunks, offsets, strict=True)]


def _encode_tool_result(_: InvokeRequest, result: ToolResult) -> Json:
    if isinstance(result, ToolError):
        return result.message
    return [{"type": "text", "text": text} for text in result.contents]


def _decode_tool_result(_: InvokeRequest, data: Json) -> ToolResult:
    return ToolError(data) if isinstance(data, str) else ToolOutput([i["text"] for i in data])


OPERATIONS: dict[str, Operation] = {
    "complete": Operation("complete_concurrent", _a(CompletionRequest), _one(Completion)),
    "chat": Operation("chat_concurrent", _a(ChatRequest), _one(ChatResponse)),
    "explain": Operation("explain_concurrent", _a(ExplanationRequest), _many(TextScore)),
    "embed": Operation("embed_concurrent", _a(EmbeddingRequest), _one(Embeddings)),
    "decide": Operation(
        "decide_concurrent",
        decisions.decode_request,
        decisions.decode_decision,
        decisions.encode_request,
        decisions.encode_decision,
    ),
    "chunk": Operation(
        "chunk_concurrent",
        _a(ChunkRequest),
        lambda _, texts: texts,
        encode_result=lambda _, chunks: [chunk.text for chunk in chunks],
    ),
    "chunk_with_offsets": Operation(
        "chunk_concurrent",
        _a(ChunkRequest),
        _many(Chunk),
        lambda request: {**encode(request), "character_offsets": True},
        _chunks_with_offsets,
    ),
    "select_language": Operation(
        "select_language_concurrent",
        _a(SelectLanguageRequest),
        lambda _, code: code and Language(code),
    ),
    "search": Operation("search_concurrent", _a(SearchRequest), _many(SearchResult)),
    "documents": Operation("documents", _a(DocumentPath), _one(Document)),
    "document_metadata": Operation("documents_metadata", _a(DocumentPath), lambda _, data: data),
    "invoke_tool": Operation(
        "invoke_tool_concurrent",
        _a(InvokeRequest),
        _decode_tool_result,
        encode_result=_encode_tool_result,
    ),
    "list_tools": _ListTools("list_tools", lambda _: None, _one(Tool)),
}
