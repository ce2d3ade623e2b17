"""Bodies for chat, completion and embedding, as CSI requests. Ranges are checked further down."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field

from pharia_skill.csi.inference import (
    ChatParams,
    ChatRequest,
    CompletionParams,
    CompletionRequest,
    Message,
    Role,
    ToolCall,
)

from ...config.limits import Limits
from ...errors import InvalidRequest
from ...inference.model import changed
from .bodies import (
    BodyPart,
    Effort,
    FunctionDefinition,
    ParsedArguments,
    Parts,
    RequestBody,
    SampledBody,
    Table,
    read_constraint,
    read_effort,
    read_logprobs,
    read_tool_choice,
    with_content,
)
from .errors import BadParameter

MAX_CHOICES = 128
Request = TypeVar("Request", ChatRequest, CompletionRequest)


def _listed(given: object) -> object:
    return [given] if isinstance(given, str) else given


def _texts(given: object) -> object:
    if isinstance(given, list) and any(isinstance(item, (int, list)) for item in given):
        raise ValueError(
            "send text, not token ids, as these differ from model to model. LangChain's "
            "OpenAIEmbeddings sends text with check_embedding_ctx_length=False"
        )
    return _listed(given)


_Texts = Annotated[list[str], Field(min_length=1), BeforeValidator(_texts)]


class _StreamOptions(BodyPart):
    include_usage: bool | None = None


class Generation(SampledBody):
    """What chat and completion share."""

    instead = {
        "functions": "tools",
        "function_call": "tool_choice",
        "chat_template_kwargs": "reasoning_effort",
        **dict.fromkeys(
            ("grammar", "regex", "ebnf", "json_schema", "guided_json", "structured_outputs"),
            "response_format",
        ),
    }

    max_tokens: int | None = None
    stop: Annotated[list[str], BeforeValidator(_listed)] = []
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream_options: _StreamOptions = _StreamOptions()
    response_format: Table | None = None
    so_args: Table | None = None
    locale: str | None = None

    def _shared(self) -> Table:
        if self.stream and self.n > 1:
            raise BadParameter("n", "must be 1 in a stream. Open one stream for each choice.")
        return self.sampling() | {
            "max_tokens": self.max_tokens,
            "stop": self.stop,
            "response_format": read_constraint(self.response_format, self.so_args),
            "locale": self.locale,
        }

    def _choices(self, first: Request) -> list[Request]:
        """The `n` choices, which differ in their seeds and share all else."""
        choices = [first]
        for number in range(1, self.n):
            seed = None if self.seed is None else self.seed + number
            choices.append(changed(first, params=changed(first.params, seed=seed)))
        return choices


class _CalledFunction(BodyPart):
    name: str
    arguments: ParsedArguments = {}


class _Call(BodyPart):
    id: str = ""
    function: _CalledFunction


class _Message(BodyPart):
    role: Annotated[Role, Field(strict=False)]
    content: Parts = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        calls = [
            ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or ()
        ]
        reasoning = self.reasoning_content or self.reasoning
        message = Message(self.role, None, reasoning, calls or None, self.tool_call_id)
        return with_content(message, self.content)


class _Tool(BodyPart):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class ChatBody(Generation):
    messages: list[_Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    on_limit: Literal["close"] | None = None
    confidence: bool = False
    tools: list[_Tool] = []
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    sources: Annotated[list[str] | None, BeforeValidator(_listed)] = None
    reasoning_effort: Effort | None = None

    def requests(self, limits: Limits) -> list[ChatRequest]:
        if self.top_logprobs and not self.logprobs:
            raise BadParameter("top_logprobs", "needs 'logprobs' to be true.")
        tools, choice = read_tool_choice(self.tool_choice, [t.function.tool() for t in self.tools])
        own: Table = {
            "max_completion_tokens": self.max_completion_tokens,
            "on_limit": self.on_limit,
            "confidence": self.confidence,
            "logprobs": read_logprobs((self.top_logprobs or 0) if self.logprobs else None),
            "tools": tools,
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "sources": self.sources,
            "reasoning_effort": read_effort(self.reasoning_effort),
        }
        messages = [message.message() for message in self.messages]
        images = sum(len(message.images or ()) for message in messages)
        # Each choice takes its own copy of the images to the model.
        if self.n > 1 and self.n * images > limits.images:
            raise BadParameter("n", f"times {images} images is over {limits.describe('images')}.")
        return self._choices(ChatRequest(self.model, messages, ChatParams(**self._shared(), **own)))


class CompletionBody(Generation):
    prompt: _Texts
    echo: bool = False
    logprobs: int | None = None
    skip_special_tokens: bool = True

    def requests(self, limits: Limits) -> list[CompletionRequest]:
        # Checked before the requests are made: a small body could ask for millions.
        if (count := len(self.prompt) * self.n) > limits.batch_size:
            raise InvalidRequest(f"{count:,} choices are over {limits.describe('batch_size')}.")
        if self.stream and len(self.prompt) > 1:
            raise BadParameter("prompt", "must be one text in a stream. Open one stream for each.")
        own: Table = {
            "echo": self.echo,
            "logprobs": read_logprobs(self.logprobs),
            "return_special_tokens": not self.skip_special_tokens,
        }
        params = CompletionParams(**self._shared(), **own)
        firsts = (CompletionRequest(self.model, text, params) for text in self.prompt)
        return [request for first in firsts for request in self._choices(first)]


class EmbeddingBody(RequestBody):
    input: _Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
