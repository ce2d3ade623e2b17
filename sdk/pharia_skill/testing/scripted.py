"""A CSI whose model says what the test tells it to."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from ..csi import (
    Answer,
    ChatParams,
    ChatRequest,
    ChatResponse,
    ChatStreamResponse,
    Choice,
    ChoiceAnswer,
    Completion,
    CompletionParams,
    CompletionRequest,
    CompletionStreamResponse,
    Csi,
    CsiError,
    Decision,
    DecisionRequest,
    FileRequest,
    FinishReason,
    HttpRequest,
    HttpResponse,
    InvokeRequest,
    Message,
    Question,
    ScoreAnswer,
    SearchRequest,
    SearchResult,
    SkillError,
    TokenUsage,
    Tool,
    ToolCall,
    ToolError,
    ToolResult,
    User,
    YesNoAnswer,
)
from ..csi.functions import FunctionTool
from ..csi.inference import (
    Assessment,
    ChatEvent,
    CompletionAppend,
    CompletionEvent,
    MessageAppend,
    MessageBegin,
    Reasoning,
    ToolCallChunk,
    ToolCallEvent,
)
from ..csi.inference.streams import ChatEvents, CompletionEvents, join_chat, join_completion
from ..csi.numerals import as_json, dumps, loads
from ..csi.skills import CallerRequest, SkillRequest, SkillResult
from ..definition import HANDLER_NAMES, Failure
from .stub import StubCsi

Piece = str | BaseModel | Reasoning | ToolCall | Assessment | FinishReason | Exception
Reply = Piece | Sequence[Piece] | Answer | Mapping[str, Any]
Routes = Mapping[str, object]
"""By method and path, such as "GET /orders/7"."""


class ScriptedCsi(StubCsi):
    """Gives each chat, completion or decision the next of `replies`, and keeps the `requests`.

    A reply is text, a pydantic model (sent as JSON), a `ToolCall`, or an exception to raise. A
    list of those, with `Reasoning`, an `Assessment` and a `FinishReason` if need be, is one reply
    streamed in pieces. A decision's reply maps each question's name to its pick, to a
    probability for each pick, or to a whole answer, which may say whether it is `sure`. `tools`
    stand in for the namespace's, and `hits` are what every search finds.

    `http` has each service's replies by method and path, such as "GET /orders/7", and `skills` has
    other skills or their outputs by name. `store` is what the store holds at first. `pages`
    has, by a file's name, what `read` gives or raises. To go on as someone else, assign to `user`.
    """

    def __init__(
        self,
        *replies: Reply,
        tools: Sequence[Callable[..., object]] = (),
        hits: Sequence[SearchResult] = (),
        http: Mapping[str, Routes] | None = None,
        store: Mapping[str, object] | None = None,
        skills: Mapping[str, object] | None = None,
        caller: str | None = None,
        user: User | None = None,
        pages: Mapping[str, Sequence[str] | Exception] | None = None,
    ) -> None:
        self.replies = deque(replies)
        self.requests: list[Any] = []
        self._tools = {function.tool.name: function for function in map(FunctionTool, tools)}
        self._hits, self._pages = list(hits), pages or {}
        self._services, self._skills, self._token = http or {}, skills or {}, caller
        self.user = user
        for key, value in (store or {}).items():
            self.store.set(key, value)

    def complete_concurrent(self, requests: Sequence[CompletionRequest]) -> list[Completion]:
        return [join_completion(_completion(self._take(request))) for request in requests]

    def _completion_stream(
        self, model: str, prompt: str, params: CompletionParams
    ) -> CompletionStreamResponse:
        return CompletionEvents(_completion(self._take(CompletionRequest(model, prompt, params))))

    def chat_concurrent(self, requests: Sequence[ChatRequest]) -> list[ChatResponse]:
        return [join_chat(_chat(self._take(request))) for request in requests]

    def _chat_stream(
        self, model: str, messages: list[Message], params: ChatParams
    ) -> ChatStreamResponse:
        return ChatEvents(_chat(self._take(ChatRequest(model, messages, params))))

    def decide_concurrent(self, requests: Sequence[DecisionRequest]) -> list[Decision]:
        return [_decision(request.questions, self._take(request)) for request in requests]

    def search_concurrent(self, requests: Sequence[SearchRequest]) -> list[list[SearchResult]]:
        self.requests += copy.deepcopy(list(requests))
        return [self._hits[: request.max_results] for request in requests]

    def read_concurrent(self, requests: Sequence[FileRequest]) -> list[list[str]]:
        results = []
        for request in requests:
            pages = self._pages.get(request.file.name) or super().read_concurrent([request])[0]
            if isinstance(pages, Exception):
                raise pages
            results.append(list(pages))
        return results

    def list_tools(self) -> list[Tool]:
        return [function.tool for function in self._tools.values()]

    def invoke_tool_concurrent(self, requests: Sequence[InvokeRequest]) -> list[ToolResult]:
        self.requests += copy.deepcopy(list(requests))
        return [
            self._tools[request.name](request.arguments)
            if request.name in self._tools
            else ToolError(f"There is no tool called '{request.name}'.")
            for request in requests
        ]

    def http_concurrent(self, requests: Sequence[HttpRequest]) -> list[HttpResponse]:
        self.requests += requests
        return [_http_response(self._services, request) for request in requests]

    def _call_skill_concurrent(self, requests: Sequence[SkillRequest]) -> list[SkillResult]:
        self.requests += requests
        return [_skill_result(self._skills, request, self) for request in requests]

    def _caller_concurrent(self, requests: Sequence[CallerRequest]) -> list[str | None]:
        return [name or self._token for name in super()._caller_concurrent(requests)]

    def _take(self, request: object) -> Reply:
        # A copy, since skills go on to change the lists that they passed.
        self.requests.append(copy.deepcopy(request))
        if not self.replies:
            raise AssertionError(f"ScriptedCsi has no reply left for {request}")
        reply = self.replies.popleft()
        if isinstance(reply, Exception):
            raise reply
        return reply


def _chat(reply: Reply) -> Iterator[ChatEvent]:
    pieces = reply if isinstance(reply, (list, tuple)) else [reply]
    reason, calls = None, 0
    yield MessageBegin("assistant")
    for piece in pieces:
        match piece:
            case FinishReason():
                reason = piece
            case str():
                yield MessageAppend(piece)
            case BaseModel():
                yield MessageAppend(piece.model_dump_json(by_alias=True))
            case Reasoning() | Assessment():
                yield piece
            case ToolCall():
                arguments = dumps(piece.arguments)
                yield ToolCallEvent([ToolCallChunk(calls, piece.id, piece.name, arguments)])
                calls += 1
            case Exception():
                raise piece
            case _:
                raise AssertionError(f"The skill asked for text, but the script has {piece!r}.")
    yield reason or (FinishReason.TOOL_CALLS if calls else FinishReason.STOP)
    yield TokenUsage(0, len(pieces))


def _completion(reply: Reply) -> Iterator[CompletionEvent]:
    for event in _chat(reply):
        if isinstance(event, MessageAppend):
            yield CompletionAppend(event.content)
        elif isinstance(event, (FinishReason, TokenUsage)):
            yield event


def _decision(questions: Mapping[str, Question], reply: Any) -> Decision:
    if len(questions) == 1 and not (isinstance(reply, Mapping) and reply.keys() == set(questions)):
        reply = dict.fromkeys(questions, reply)
    if not isinstance(reply, Mapping) or reply.keys() != set(questions):
        raise AssertionError(f"The skill asked {list(questions)}, but the script has {reply!r}.")
    answers = {name: _answer(question, reply[name]) for name, question in questions.items()}
    said = [answer.sure for answer in answers.values() if answer.sure is not None]
    return Decision(answers, TokenUsage(0, 0), sure=all(said) if said else None)


def _answer(question: Question, scripted: Any) -> Answer:
    if isinstance(scripted, ChoiceAnswer | YesNoAnswer | ScoreAnswer):
        return scripted
    # False and True equal 0 and 1, so the levels of a score serve for yes and no too.
    picks = question.picks if isinstance(question, Choice) else range(len(question.criteria))
    odds = scripted if isinstance(scripted, Mapping) else {scripted: 1.0}
    if unknown := [pick for pick in odds if pick not in picks]:
        raise AssertionError(f"The script picks {unknown}, which {question} does not offer.")
    return question.answer([odds.get(pick, 0.0) for pick in picks])


def _http_response(services: Mapping[str, Routes], request: HttpRequest) -> HttpResponse:
    if request.service not in services:
        raise CsiError(f"The script has no HTTP service '{request.service}'.")
    route = f"{request.method} /{request.path.partition('?')[0].removeprefix('/')}"
    reply = _played(services[request.service].get(route, HttpResponse(404)), request)
    if isinstance(reply, HttpResponse):
        return reply
    return HttpResponse(200, to_json(reply), {"content-type": "application/json"})


def _skill_result(skills: Mapping[str, object], request: SkillRequest, csi: Csi) -> SkillResult:
    if request.name not in skills:
        raise CsiError(f"The script has no skill '{request.name}'.")
    skill = skills[request.name]
    try:
        if hasattr(skill, "__wrapped__") and (handler := _handler(skill)):
            return SkillResult(loads(handler.definition.run(dumps(request.input), csi)))
        return SkillResult(as_json(_played(skill, request.input)))
    except SkillError as error:
        return SkillResult(None, error.status, error.message)
    except Failure as failure:
        if failure.status is None:
            raise CsiError(f"The skill '{request.name}' failed: {failure.message}") from failure
        return SkillResult(None, failure.status, failure.message)


def _handler(function: object) -> Any:
    return getattr(function, "__globals__", {}).get(HANDLER_NAMES["function"])


def _played(scripted: object, given: object) -> object:
    if isinstance(scripted, Exception):
        raise scripted
    return scripted(given) if callable(scripted) else scripted
