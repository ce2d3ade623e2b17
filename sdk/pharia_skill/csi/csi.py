"""The Cognitive System Interface: all that a skill can ask of its host."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Protocol, overload

from .approval import Ledger
from .chunking import Chunk, ChunkParams, ChunkRequest
from .decisions import (
    Answer,
    Choice,
    ChoiceAnswer,
    Decision,
    DecisionRequest,
    Pick,
    Question,
    Score,
    ScoreAnswer,
    State,
    YesNo,
    YesNoAnswer,
)
from .document_extraction import CiteRequest, DocumentExtraction, DocumentExtractor, WindowRequest
from .document_index import (
    Document,
    DocumentPath,
    IndexPath,
    JsonSerializable,
    SearchFilter,
    SearchMode,
    SearchRequest,
    SearchResult,
)
from .errors import CsiError
from .extraction import Examples, Extraction, ExtractionStream, Extractor, OnLimit, Output, Source
from .files import Box, File, FileRequest, LocateRequest, NoTextError, no_text
from .http import HttpClient, HttpRequest, HttpResponse
from .inference.streams import ChatEvents, ChatStreamResponse, CompletionStreamResponse
from .inference.tool import InvokeRequest, Tool, ToolError, ToolOutput, ToolResult
from .inference.types import (
    ChatParams,
    ChatRequest,
    ChatResponse,
    Completion,
    CompletionParams,
    CompletionRequest,
    EmbeddingRequest,
    Embeddings,
    ExplanationRequest,
    Granularity,
    Message,
    Reranking,
    RerankRequest,
    TextScore,
)
from .language import Language, SelectLanguageRequest
from .numerals import as_json
from .skills import CallerRequest, SkillRequest, SkillResult, User
from .store import Store, StoreRequest, StoreResult, Value
from .tool_loop import ToolLoop, ToolSource


class Csi(Protocol):
    """Models, documents and tools, as a skill sees them.

    An implementation provides the batch forms, `list_tools` and the two stream hooks; the rest
    is built on those. Batches keep their order. A failure raises `CsiError`.
    """

    def complete_concurrent(self, requests: Sequence[CompletionRequest]) -> list[Completion]:
        return self._run_batch("complete", requests)

    def chat_concurrent(self, requests: Sequence[ChatRequest]) -> list[ChatResponse]:
        return self._run_batch("chat", requests)

    def explain_concurrent(self, requests: Sequence[ExplanationRequest]) -> list[list[TextScore]]:
        return self._run_batch("explain", requests)

    def embed_concurrent(self, requests: Sequence[EmbeddingRequest]) -> list[Embeddings]:
        return self._run_batch("embed", requests)

    def rerank_concurrent(self, requests: Sequence[RerankRequest]) -> list[Reranking]:
        return self._run_batch("rerank", requests)

    def decide_concurrent(self, requests: Sequence[DecisionRequest]) -> list[Decision]:
        return self._run_batch("decide", requests)

    def chunk_concurrent(self, requests: Sequence[ChunkRequest]) -> list[list[Chunk]]:
        return self._run_batch("chunk_with_offsets", requests)

    def read_concurrent(self, requests: Sequence[FileRequest]) -> list[list[str]]:
        return self._run_batch("read", requests)

    def render_concurrent(self, requests: Sequence[FileRequest]) -> list[list[File]]:
        return self._run_batch("render", requests)

    def locate_concurrent(self, requests: Sequence[LocateRequest]) -> list[list[Box]]:
        return self._run_batch("locate", requests)

    def select_language_concurrent(
        self, requests: Sequence[SelectLanguageRequest]
    ) -> list[Language | None]:
        return self._run_batch("select_language", requests)

    def search_concurrent(self, requests: Sequence[SearchRequest]) -> list[list[SearchResult]]:
        return self._run_batch("search", requests)

    def documents(self, document_paths: Sequence[DocumentPath]) -> list[Document]:
        return self._run_batch("documents", document_paths)

    def documents_metadata(self, document_paths: Sequence[DocumentPath]) -> list[JsonSerializable]:
        return self._run_batch("document_metadata", document_paths)

    def invoke_tool_concurrent(self, requests: Sequence[InvokeRequest]) -> list[ToolResult]:
        """Run tools at the same time. A failure is an item of the list, and is never raised."""
        return self._run_batch("invoke_tool", requests)

    def http_concurrent(self, requests: Sequence[HttpRequest]) -> list[HttpResponse]:
        return self._run_batch("http", requests)

    def _store_concurrent(self, requests: Sequence[StoreRequest]) -> list[StoreResult]:
        return self._run_batch("store", requests)

    def _call_skill_concurrent(self, requests: Sequence[SkillRequest]) -> list[SkillResult]:
        return self._run_batch("call_skill", requests)

    def _caller_concurrent(self, requests: Sequence[CallerRequest]) -> list[str | None]:
        return self._run_batch("caller", requests)

    def _user_concurrent(self, requests: Sequence[CallerRequest]) -> list[User | None]:
        return self._run_batch("user", requests)

    def _document_window_concurrent(self, requests: Sequence[WindowRequest]) -> list[int]:
        return self._run_batch("document_window", requests)

    def _cite_concurrent(self, requests: Sequence[CiteRequest]) -> list[bool]:
        return self._run_batch("cite", requests)

    def list_tools(self) -> list[Tool]:
        """The tools of the skill's namespace."""

    def _run_batch(self, name: str, requests: Sequence[Any]) -> list[Any]:
        """Where every batch form that is not overridden ends up, under its name on the wire."""
        raise CsiError(f"{type(self).__name__} does not implement the CSI operation '{name}'.")

    def _completion_stream(
        self, model: str, prompt: str, params: CompletionParams
    ) -> CompletionStreamResponse: ...

    def _chat_stream(
        self, model: str, messages: list[Message], params: ChatParams
    ) -> ChatStreamResponse: ...

    def complete(
        self, model: str, prompt: str, params: CompletionParams | None = None
    ) -> Completion:
        """Continue `prompt` as it stands, with no chat template."""
        request = CompletionRequest(model, prompt, params or CompletionParams())
        return self.complete_concurrent([request])[0]

    def completion_stream(
        self, model: str, prompt: str, params: CompletionParams | None = None
    ) -> CompletionStreamResponse:
        """Like `complete`, but read while the model writes."""
        return self._completion_stream(model, prompt, params or CompletionParams())

    def chat(
        self,
        model: str,
        messages: list[Message],
        params: ChatParams | None = None,
        tools: Sequence[ToolSource] | None = None,
        max_rounds: int = 10,
        *,
        approvals: Mapping[str, bool] | None = None,
    ) -> ChatResponse:
        """Answer a conversation.

        `tools` are typed functions, or names from `list_tools`. The model's calls are run, and
        they and their results are appended to `messages`. After `max_rounds` rounds of calls,
        the model has to answer.

        A call of a tool that `needs_approval` ends the chat, as the reply's `tool_calls`. A later
        chat on the same `messages` goes on from there, given `approvals` by the calls' ids.
        """

        def ask(messages: list[Message], params: ChatParams) -> ChatResponse:
            return self.chat_concurrent([ChatRequest(model, messages, params)])[0]

        params = params or ChatParams()
        if not (tools or approvals):
            return ask(messages, params)
        return self._tool_loop(messages, params, tools or (), max_rounds).run(ask, approvals or {})

    def chat_stream(
        self,
        model: str,
        messages: list[Message],
        params: ChatParams | None = None,
        tools: Sequence[ToolSource] | None = None,
        max_rounds: int = 10,
        *,
        approvals: Mapping[str, bool] | None = None,
    ) -> ChatStreamResponse:
        """Like `chat`, but read while the model writes. It streams the text of every round."""
        params = params or ChatParams()
        if not (tools or approvals):
            return self._chat_stream(model, messages, params)
        loop = self._tool_loop(messages, params, tools or (), max_rounds)
        return ChatEvents(loop.stream(partial(self._chat_stream, model), approvals or {}))

    def chat_stream_step(
        self,
        model: str,
        messages: list[Message],
        params: ChatParams | None = None,
        tools: list[Tool] | None = None,
    ) -> ChatStreamResponse:
        """One reply that may call `tools`. It runs none of them and leaves `messages` alone."""
        params = params or ChatParams()
        if tools:
            params = dataclasses.replace(params, tools=tools)
        return self._chat_stream(model, messages, params)

    def extract(
        self,
        model: str,
        messages: Sequence[Message],
        output: type[Output],
        params: ChatParams | None = None,
        *,
        max_attempts: int = 3,
        source: Source = None,
        examples: Examples = (),
        on_limit: OnLimit = None,
        locale: str | None = None,
    ) -> Output:
        """The model's answer as an instance of `output`, which is any type that pydantic reads.

        A `Quote` in it is copied from `source`: a text or several, by default the user's and the
        tools' messages. `examples` are pairs of a text and its answer, shown as past turns. With
        `on_limit="close"`, an answer that would run out of tokens is brought to a valid end. If a
        validator objects, the model is shown the error and asked again. A `locale` such as
        `"de_DE"` decides what `1.234` and `03/04/2026` mean in the text.
        """
        extractor = Extractor(
            messages, output, params, max_attempts, source, examples, on_limit, locale
        )
        return extractor.run(partial(self.chat, model)).value

    def extract_detailed(
        self,
        model: str,
        messages: Sequence[Message],
        output: type[Output],
        params: ChatParams | None = None,
        *,
        max_attempts: int = 3,
        source: Source = None,
        examples: Examples = (),
        on_limit: OnLimit = None,
        locale: str | None = None,
    ) -> Extraction[Output]:
        """Like `extract`, with the confidence in each value, what was closed, and the usage."""
        params = dataclasses.replace(params or ChatParams(), confidence=True)
        extractor = Extractor(
            messages, output, params, max_attempts, source, examples, on_limit, locale
        )
        return extractor.run(partial(self.chat, model))

    def extract_stream(
        self,
        model: str,
        messages: Sequence[Message],
        output: type[Output],
        params: ChatParams | None = None,
        *,
        max_attempts: int = 3,
        source: Source = None,
        examples: Examples = (),
        on_limit: OnLimit = None,
        locale: str | None = None,
    ) -> ExtractionStream[Output]:
        """Like `extract`, but yields the object as it grows. Its `value` is the instance."""
        extractor = Extractor(
            messages, output, params, max_attempts, source, examples, on_limit, locale
        )
        return ExtractionStream(extractor, partial(self.chat_stream, model))

    def extract_document(
        self,
        model: str,
        document: File | Sequence[str],
        output: type[Output],
        params: ChatParams | None = None,
        *,
        instructions: str | None = None,
        examples: Examples = (),
        locale: str | None = None,
        max_attempts: int = 3,
    ) -> DocumentExtraction[Output]:
        """Like `extract_detailed`, for a file or the texts of its pages, of any length.

        What the model cannot read at once is read in parts. A value that is nowhere is `None`, or
        an error if it is required. The `source` of a `Quote` is its page, counted from 0.
        """
        if isinstance(document, File):
            document = self.read(document)
        if isinstance(document, str) or not all(isinstance(page, str) for page in document):
            raise TypeError("extract_document takes a File, or a list of texts: write [text].")
        given = (model, list(document), output, params, instructions, examples, locale)
        extractor = DocumentExtractor(self.chat_concurrent, *given, max_attempts)
        window = 0
        # A CSI that lacks the operation sets no window, and a chat will report any other failure.
        with suppress(CsiError):
            (window,) = self._document_window_concurrent([WindowRequest(model)])
        return extractor.run(window)

    @overload
    def decide(self, model: str, state: State, questions: Choice[Pick]) -> ChoiceAnswer[Pick]: ...
    @overload
    def decide(self, model: str, state: State, questions: YesNo) -> YesNoAnswer: ...
    @overload
    def decide(self, model: str, state: State, questions: Score) -> ScoreAnswer: ...
    @overload
    def decide(self, model: str, state: State, questions: Mapping[str, Question]) -> Decision: ...
    def decide(
        self, model: str, state: State, questions: Question | Mapping[str, Question]
    ) -> Answer | Decision:
        """Answer one question about `state`, or several by name, with probabilities."""
        if isinstance(questions, (Choice, YesNo, Score)):
            return self.decide(model, state, {"question": questions})["question"]
        return self.decide_concurrent([DecisionRequest(model, state, questions)])[0]

    def embed(self, model: str, texts: Sequence[str]) -> list[list[float]]:
        """A vector of length 1 for each text."""
        if isinstance(texts, str):
            raise TypeError("embed takes a list of texts: write [text].")
        return self.embed_concurrent([EmbeddingRequest(model, list(texts))])[0].vectors

    def rerank(self, model: str, query: str, texts: Sequence[str]) -> list[float]:
        """A score for each text, in the same order. Higher is more relevant to `query`."""
        if isinstance(texts, str):
            raise TypeError("rerank takes a list of texts: write [text].")
        return self.rerank_concurrent([RerankRequest(model, query, list(texts))])[0].scores

    def explain(
        self, prompt: str, target: str, model: str, granularity: Granularity = Granularity.AUTO
    ) -> list[TextScore]:
        """How much each part of `prompt` raises the probability that `target` follows."""
        return self.explain_concurrent([ExplanationRequest(prompt, target, model, granularity)])[0]

    def chunk(self, text: str, params: ChunkParams) -> list[Chunk]:
        """Split `text` at the coarsest boundaries that fit."""
        return self.chunk_concurrent([ChunkRequest(text, params)])[0]

    def read(self, file: File) -> list[str]:
        """The text of each page, sheet or slide. A file with none raises `NoTextError`."""
        try:
            return self.read_concurrent([FileRequest(file)])[0]
        except CsiError as error:
            if no_text(file) in str(error):
                raise NoTextError(str(error)) from None
            raise

    def locate(self, file: File, quote: str) -> list[Box]:
        """Where a PDF or a scan shows a quote of its pages, with a box for each line or cell.

        A plain string is found where it first stands. Other kinds of file give an empty list.
        """
        page, start = getattr(quote, "source", None), getattr(quote, "start", None)
        return self.locate_concurrent([LocateRequest(file, str(quote), page, start)])[0]

    def render(self, file: File) -> list[File]:
        """Each page of a PDF or a TIFF as a picture, to show a model a few at a time."""
        return self.render_concurrent([FileRequest(file)])[0]

    def select_language(self, text: str, languages: list[Language]) -> Language | None:
        """Which of `languages` the text is in, or `None` if that is unclear."""
        return self.select_language_concurrent([SelectLanguageRequest(text, languages)])[0]

    def search(
        self,
        index_path: IndexPath,
        query: str,
        max_results: int = 1,
        min_score: float | None = None,
        filters: list[SearchFilter] | None = None,
        *,
        mode: SearchMode = "semantic",
        rerank: str | None = None,
    ) -> list[SearchResult]:
        """The sections that best match `query` and pass every filter, best first.

        They match by meaning, by `keyword`, or by both (`hybrid`). `rerank` names a cross-encoder
        that then scores the best of them again.
        """
        request = SearchRequest(
            index_path, query, max_results, min_score, filters or [], mode, rerank
        )
        return self.search_concurrent([request])[0]

    def document(self, document_path: DocumentPath) -> Document:
        return self.documents([document_path])[0]

    def document_metadata(self, document_path: DocumentPath) -> JsonSerializable:
        return self.documents_metadata([document_path])[0]

    def invoke_tool(self, name: str | None = None, /, **arguments: Any) -> ToolOutput:
        """Run one of the namespace's tools. Raises `ToolError` if it fails."""
        # The tool's name may come as a keyword, yet a tool may have an argument called `name`.
        tool = arguments.pop("name", "") if name is None else name
        result = self.invoke_tool_concurrent([InvokeRequest(tool, arguments)])[0]
        if isinstance(result, ToolError):
            raise result
        return result

    def http(self, service: str) -> HttpClient:
        """A client for one of the HTTP services that the operator has named for the namespace."""
        return HttpClient(service, self.http_concurrent)

    # These three are no plain properties, so that a subclass may still assign to their names.
    @cached_property
    def store(self) -> Store:
        """The namespace's values, which outlast the call."""
        return Store(self._store_concurrent)

    @cached_property
    def caller(self) -> str | None:
        """The name of the call's token or user, if it has one. No other caller has that name."""
        return self._caller_concurrent([CallerRequest()])[0]

    @cached_property
    def user(self) -> User | None:
        """The person who is calling, or `None` if the call came with no user's token."""
        return self._user_concurrent([CallerRequest()])[0]

    @overload
    def call_skill(self, name: str, input: object) -> Any: ...
    @overload
    def call_skill(self, name: str, input: object, output: type[Value]) -> Value: ...
    def call_skill(self, name: str, input: object, output: type[Any] | None = None) -> Any:
        """Run another skill of the namespace. Its `SkillError` is raised here too."""
        (result,) = self._call_skill_concurrent([SkillRequest(name, as_json(input))])
        return result.unwrap(name, output)

    def _ledger(self) -> Ledger:
        store = Store(self._store_concurrent)
        return Ledger(store, lambda: (self.caller, self.user), trusts_unseen=False)

    def _list_tool_schemas(self, tools: list[str]) -> list[Tool]:
        known = {tool.name: tool for tool in self.list_tools()}
        if missing := [name for name in tools if name not in known]:
            raise ValueError(
                f"This namespace has no tool called {', '.join(missing)} "
                f"(it has: {', '.join(known) or 'none'})."
            )
        return [known[name] for name in tools]

    def _tool_loop(
        self,
        messages: list[Message],
        params: ChatParams,
        tools: Sequence[ToolSource],
        max_rounds: int,
    ) -> ToolLoop:
        resolve, invoke = self._list_tool_schemas, self.invoke_tool_concurrent
        return ToolLoop(messages, params, tools, max_rounds, resolve, invoke, self._ledger())
