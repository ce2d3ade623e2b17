"""What makes a request wrong for every model. These checks run before any model is touched."""

import json
import math
from collections import Counter

from pharia_skill.csi.decisions import DecisionRequest
from pharia_skill.csi.inference import (
    ChatParams,
    ChatRequest,
    CompletionParams,
    CompletionRequest,
    EmbeddingRequest,
    ExplanationRequest,
    Grammar,
    JsonSchema,
    Message,
    NamedToolChoice,
    Regex,
    Role,
    TopLogprobs,
)
from pharia_skill.csi.inference.types import RerankRequest

from ..config.limits import Limits
from ..constraints.recipe import has_small_constraints
from ..errors import InvalidRequest
from ..text.tokenizer import check_text
from .encoder_input import TextKind

# Every stop string is looked for after every token.
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
# A query is read again with each text that is reranked.
MAX_QUERY_LENGTH = 32_768
_SMALL_TEXT = 32 << 10
_FEW = 16


def is_small(request: ChatRequest | CompletionRequest) -> bool:
    """Whether checking it takes less time than handing it to a thread."""
    if len(request.params.stop) > _FEW or not has_small_constraints(request.params):
        return False
    if isinstance(request, CompletionRequest):
        return len(request.prompt) <= _SMALL_TEXT
    messages, params = request.messages, request.params
    if len(messages) > _FEW or params.sources:
        return False
    if any(
        message.tool_calls or message.reasoning_content or message.images for message in messages
    ):
        return False
    return sum(len(message.content or "") for message in messages) <= _SMALL_TEXT


def check_seed(params: ChatParams | CompletionParams) -> None:
    """Apart from the rest, since it is all that the choices of a request differ in."""
    _check_range("seed", params.seed, -(2**63), 2**64 - 1)


def check_completion(request: CompletionRequest, limits: Limits) -> None:
    check_text("The prompt", request.prompt)
    # With `echo`, no new tokens at all is the usual way to score a text.
    _check_range("max_tokens", request.params.max_tokens, 0)
    _check_shared(request.params, limits)


def check_chat(request: ChatRequest, limits: Limits) -> None:
    if not request.messages:
        raise InvalidRequest("A chat needs at least one message.")
    for number, message in enumerate(request.messages):
        _check_message(f"messages[{number}]", message)
    params = request.params
    _check_range("max_tokens", params.max_tokens, 1)
    _check_range("max_completion_tokens", params.max_completion_tokens, 1)
    _check_shared(params, limits)
    _check_tools(params, limits)
    for number, source in enumerate(params.sources or ()):
        check_text(f"sources[{number}]", source)


def check_explanation(request: ExplanationRequest) -> None:
    check_text("The prompt", request.prompt)
    check_text("The target", request.target)
    if not request.target:
        raise InvalidRequest("The target is empty. Give the text whose probability to explain.")


def check_embedding(request: EmbeddingRequest, kind: TextKind) -> None:
    for number, text in enumerate(request.texts):
        if kind == "query":
            check_query(text)
        check_text(f"Text {number}", text)


def check_reranking(request: RerankRequest) -> None:
    check_query(request.query)
    if not request.query.strip():
        raise InvalidRequest("The query is empty.")
    for number, text in enumerate(request.texts):
        check_text(f"Text {number}", text)


def check_decision(request: DecisionRequest, limits: Limits) -> None:
    if len(request.questions) > limits.batch_size:
        raise InvalidRequest(
            f"{len(request.questions):,} questions are more than {limits.describe('batch_size')}."
        )
    _check_json("The state", request.state)
    for name, question in request.questions.items():
        check_text("A question's name", name)
        _check_json(f"Question '{name}'", [question.instructions, question.criteria])


def check_query(query: str) -> None:
    if len(query) > MAX_QUERY_LENGTH:
        raise InvalidRequest(
            f"The query has {len(query):,} characters, and may have {MAX_QUERY_LENGTH:,}."
        )
    check_text("The query", query)


def _check_shared(params: ChatParams | CompletionParams, limits: Limits) -> None:
    _check_range("temperature", params.temperature, 0)
    _check_range("top_p", params.top_p, 0, 1)
    _check_range("top_k", params.top_k, 0)
    _check_range("frequency_penalty", params.frequency_penalty, -2, 2)
    _check_range("presence_penalty", params.presence_penalty, -2, 2)
    if isinstance(params.logprobs, TopLogprobs):
        _check_range("The number of top logprobs", top := params.logprobs.top, 0)
        if top > limits.top_logprobs:
            raise InvalidRequest(
                f"{top:,} top logprobs are more than {limits.describe('top_logprobs')}."
            )
    _check_range("The number of stop strings", len(params.stop), 0, MAX_STOP_STRINGS)
    for stop in params.stop:
        _check_range("The length of a stop string", len(stop), 1, MAX_STOP_LENGTH)
        check_text("A stop string", stop)
    match params.response_format:
        case JsonSchema(name, description, schema):
            _check_json("The response format", [name, description, schema])
        case Regex(text) | Grammar(text):
            check_text("The response format", text)


def _check_message(where: str, message: Message) -> None:
    if message.role not in tuple(Role):
        raise InvalidRequest(f"{where} has the role {message.role!r}. Use {', '.join(Role)}.")
    if message.role != Role.Assistant:
        if message.content is None:
            raise InvalidRequest(f"{where} has no content. Only an assistant's turn may lack it.")
        if message.tool_calls:
            raise InvalidRequest(f"{where} has tool calls. Only an assistant's turn may.")
    if message.images and message.role != Role.User:
        raise InvalidRequest(f"{where} has images. Only a user's turn may.")
    for text in (message.content, message.reasoning_content, message.tool_call_id):
        check_text(where, text or "")
    for call in message.tool_calls or ():
        _check_json(f"A tool call in {where}", [call.id, call.name, call.arguments])


def _check_tools(params: ChatParams, limits: Limits) -> None:
    tools = params.tools or []
    if len(tools) > limits.tools:
        raise InvalidRequest(f"{len(tools):,} tools are more than {limits.describe('tools')}.")
    for number, tool in enumerate(tools):
        _check_json(f"tools[{number}]", [tool.name, tool.description, tool.input_schema])
        if not tool.name.strip():
            raise InvalidRequest(f"tools[{number}] has no name.")
    names = Counter(tool.name for tool in tools)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise InvalidRequest(f"More than one tool is called '{repeated[0]}'. Rename one.")
    choice = params.tool_choice
    if choice == "required" and not tools:
        raise InvalidRequest("tool_choice is 'required', but no tools are given.")
    if isinstance(choice, NamedToolChoice) and choice.name not in names:
        raise InvalidRequest(
            f"tool_choice names {choice.name!r}, which is not among the tools "
            f"({', '.join(names) or 'none are given'})."
        )


def _check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    # NaN fails every comparison.
    if value is not None and not (low <= value <= high and value != math.inf):
        allowed = f"a number from {low} up" if high == math.inf else f"from {low} to {high}"
        raise InvalidRequest(f"{name} must be {allowed}, not {value}.")


def _check_json(where: str, value: object) -> None:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{where} is not valid JSON: {error}.") from None
    check_text(where, text)
