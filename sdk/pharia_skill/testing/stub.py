"""A CSI that needs no model."""

import functools
import hashlib
import math
import threading
import time
from collections.abc import Sequence

from ..csi import (
    Box,
    ChatParams,
    ChatRequest,
    ChatResponse,
    ChatStreamResponse,
    Chunk,
    ChunkRequest,
    Completion,
    CompletionParams,
    CompletionRequest,
    CompletionStreamResponse,
    Csi,
    Cursor,
    Decision,
    DecisionRequest,
    Document,
    DocumentPath,
    EmbeddingRequest,
    Embeddings,
    ExplanationRequest,
    File,
    FileRequest,
    FinishReason,
    HttpRequest,
    HttpResponse,
    InvokeRequest,
    JsonSerializable,
    Language,
    LocateRequest,
    Message,
    NoTextError,
    Reranking,
    RerankRequest,
    SearchRequest,
    SearchResult,
    SelectLanguageRequest,
    Text,
    TextScore,
    TokenUsage,
    Tool,
    ToolOutput,
    ToolResult,
    User,
)
from ..csi.approval import Ledger
from ..csi.files import no_text
from ..csi.inference import CompletionAppend, MessageAppend, MessageBegin
from ..csi.inference.streams import ChatEvents, CompletionEvents
from ..csi.numerals import dumps, loads
from ..csi.skills import CallerRequest, SkillRequest, SkillResult
from ..csi.store import RESERVED, Store, StoreRequest, StoreResult, version_of


class StubCsi(Csi):
    """Echoes what it is given, and counts characters as tokens. Override what a test cares for."""

    def complete_concurrent(self, requests: Sequence[CompletionRequest]) -> list[Completion]:
        return [Completion(r.prompt, FinishReason.STOP, [], _echoed(r.prompt)) for r in requests]

    def _completion_stream(
        self, model: str, prompt: str, params: CompletionParams
    ) -> CompletionStreamResponse:
        appends = [CompletionAppend(character) for character in prompt]
        return CompletionEvents([*appends, FinishReason.STOP, _echoed(prompt)])

    def chat_concurrent(self, requests: Sequence[ChatRequest]) -> list[ChatResponse]:
        texts = [(r.messages[-1].content or "") if r.messages else "" for r in requests]
        return [
            ChatResponse(Message.assistant(text), FinishReason.STOP, [], _echoed(text))
            for text in texts
        ]

    def _chat_stream(
        self, model: str, messages: list[Message], params: ChatParams
    ) -> ChatStreamResponse:
        texts = [message.content or "" for message in messages]
        appends = [MessageAppend(text) for text in texts]
        usage = _echoed("".join(texts))
        return ChatEvents([MessageBegin("assistant"), *appends, FinishReason.STOP, usage])

    def explain_concurrent(self, requests: Sequence[ExplanationRequest]) -> list[list[TextScore]]:
        return [[] for _ in requests]

    def embed_concurrent(self, requests: Sequence[EmbeddingRequest]) -> list[Embeddings]:
        """Equal texts get equal vectors, which mean nothing else."""
        return [
            Embeddings(list(map(_vector, r.texts)), TokenUsage(sum(map(len, r.texts)), 0))
            for r in requests
        ]

    def rerank_concurrent(self, requests: Sequence[RerankRequest]) -> list[Reranking]:
        """Each text scores less than the one before, so sorting by score keeps their order."""
        return [
            Reranking(
                [1 / (1 + place) for place in range(len(r.texts))],
                TokenUsage(sum(map(len, r.texts)), 0),
            )
            for r in requests
        ]

    def decide_concurrent(self, requests: Sequence[DecisionRequest]) -> list[Decision]:
        """Every option is as likely as the next, so the first is picked."""
        return [
            Decision(
                {
                    name: asked.answer([1 / len(asked.criteria)] * len(asked.criteria))
                    for name, asked in request.questions.items()
                },
                TokenUsage(len(str(request.state)), 0),
            )
            for request in requests
        ]

    def chunk_concurrent(self, requests: Sequence[ChunkRequest]) -> list[list[Chunk]]:
        return [[Chunk(request.text, 0)] for request in requests]

    def read_concurrent(self, requests: Sequence[FileRequest]) -> list[list[str]]:
        """A file's bytes are its text, and a form feed begins a page. An empty file is a scan."""
        return [_pages(request.file) for request in requests]

    def render_concurrent(self, requests: Sequence[FileRequest]) -> list[list[File]]:
        return [[request.file] for request in requests]

    def locate_concurrent(self, requests: Sequence[LocateRequest]) -> list[list[Box]]:
        """Each quote fills its page."""
        return [[Box(request.page or 0, 0, 0, 1, 1)] for request in requests]

    def select_language_concurrent(
        self, requests: Sequence[SelectLanguageRequest]
    ) -> list[Language | None]:
        return [next(iter(request.languages), None) for request in requests]

    def search_concurrent(self, requests: Sequence[SearchRequest]) -> list[list[SearchResult]]:
        path = DocumentPath("dummy-namespace", "dummy-collection", "dummy-name")
        return [
            [SearchResult(path, "dummy-content", 1.0, Cursor(0, 0), Cursor(0, 0))] for _ in requests
        ]

    def documents(self, document_paths: Sequence[DocumentPath]) -> list[Document]:
        return [Document(path, [Text("dummy-content")], None) for path in document_paths]

    def documents_metadata(self, document_paths: Sequence[DocumentPath]) -> list[JsonSerializable]:
        return [{} for _ in document_paths]

    def invoke_tool_concurrent(self, requests: Sequence[InvokeRequest]) -> list[ToolResult]:
        return [ToolOutput([]) for _ in requests]

    def list_tools(self) -> list[Tool]:
        return []

    def http_concurrent(self, requests: Sequence[HttpRequest]) -> list[HttpResponse]:
        return [HttpResponse(200, request.content or b"{}") for request in requests]

    def _store_concurrent(self, requests: Sequence[StoreRequest]) -> list[StoreResult]:
        return list(map(self._memory_store.answer, requests))

    def _call_skill_concurrent(self, requests: Sequence[SkillRequest]) -> list[SkillResult]:
        return [SkillResult(request.input) for request in requests]

    def _caller_concurrent(self, requests: Sequence[CallerRequest]) -> list[str | None]:
        return [self.user.id if isinstance(self.user, User) else None for _ in requests]

    def _user_concurrent(self, requests: Sequence[CallerRequest]) -> list[User | None]:
        # What a test has assigned to `user`, so that a recording of this CSI sees it too.
        return [vars(self).get("user") for _ in requests]

    def __setattr__(self, name: str, value: object) -> None:
        """A test that changes the user has changed the caller."""
        if name == "user":
            vars(self).pop("caller", None)
        super().__setattr__(name, value)

    def _ledger(self) -> Ledger:
        """A test may begin with a conversation that already waits, which no stand-in has shown."""
        store = Store(self._store_concurrent)
        return Ledger(store, lambda: (self.caller, self.user), trusts_unseen=True)

    @functools.cached_property
    def _memory_store(self) -> "_MemoryStore":
        # Made on first use, since a subclass's constructor need not call ours.
        return _MemoryStore()


def _echoed(text: str) -> TokenUsage:
    return TokenUsage(len(text), len(text))


def _pages(file: File) -> list[str]:
    if not file.data.strip():
        raise NoTextError(f"{no_text(file)}.")
    try:
        return file.data.decode().split("\f")
    except UnicodeDecodeError:
        return ["dummy-content"]


def _vector(text: str) -> list[float]:
    values = [byte - 127.5 for byte in hashlib.sha256(text.encode()).digest()]
    length = math.hypot(*values)
    return [value / length for value in values]


class _MemoryStore:
    """Answers as the host's store does, but has no quota."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[str, float]] = {}
        self._lock = threading.Lock()

    def answer(self, request: StoreRequest) -> StoreResult:
        with self._lock:
            now = time.monotonic()
            if request.action == "list":
                live = (key for key, (_, expires) in self._entries.items() if expires > now)
                keys = (k for k in live if k.startswith(request.key) and not k.startswith(RESERVED))
                return StoreResult(sorted(k for k in keys if k > request.after)[: request.limit])
            entry = self._entries.get(request.key)
            text, expires = entry if entry and entry[1] > now else (None, math.inf)
            if request.action in ("get", "begin"):
                return StoreResult(loads(text or "null"), version_of(text))
            if request.action == "set":
                expires = math.inf
            elif request.action == "abort" or request.version != version_of(text):
                return StoreResult()
            self._entries.pop(request.key, None)
            if request.value is not None:
                expires = expires if request.ttl is None else now + request.ttl
                self._entries[request.key] = dumps(request.value), expires
            return StoreResult(written=True)
