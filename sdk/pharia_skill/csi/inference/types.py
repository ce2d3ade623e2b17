"""Requests to a model, its replies and the events of its streams."""

import dataclasses
import math
from dataclasses import KW_ONLY, field
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer
from pydantic.dataclasses import dataclass

from .message import Message as Message
from .message import Role as Role
from .message import ToolCall as ToolCall
from .tool import Tool as Tool

NoLogprobs = Literal["no"]
SampledLogprobs = Literal["sampled"]


@dataclass
class TopLogprobs:
    """Ask for the sampled token and the `top` likeliest ones at each position."""

    top: int


Logprobs = TopLogprobs | NoLogprobs | SampledLogprobs


@dataclass
class NamedToolChoice:
    """Force a call of this tool."""

    name: str


ToolChoice = Literal["none", "auto", "required"] | NamedToolChoice


@dataclass
class JsonSchema:
    """The reply is JSON that fits `schema`. It is enforced whatever `strict` says."""

    name: str
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


@dataclass
class Regex:
    """The whole reply matches `pattern`."""

    pattern: str


@dataclass
class Grammar:
    """The reply follows an EBNF (GBNF) grammar that starts at the rule `root`."""

    grammar: str


ResponseFormat = Literal["text", "json_object"] | JsonSchema | Regex | Grammar


class ReasoningEffort(StrEnum):
    MINIMAL = "minimal"
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    CONTENT_FILTER = "content_filter"
    TOOL_CALLS = "tool_calls"


@dataclass
class CompletionParams:
    """How to continue a prompt. Without a temperature, decoding is greedy."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    stop: list[str] = field(default_factory=list)
    return_special_tokens: bool = True
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logprobs: Logprobs = "no"
    echo: bool = False
    _: KW_ONLY
    seed: int | None = None
    response_format: ResponseFormat | None = None
    locale: str | None = None


@dataclass
class ChatParams:
    """How to answer a conversation. Without a temperature, decoding is greedy."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logprobs: Logprobs = "no"
    max_completion_tokens: int | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: ReasoningEffort | None = None
    _: KW_ONLY
    stop: list[str] = field(default_factory=list)
    top_k: int | None = None
    seed: int | None = None
    sources: list[str] | None = None
    """The texts that a quote may copy from. By default, the user's and the tools' messages."""
    on_limit: Literal["close"] | None = None
    """With `"close"`, a reply that would run out of tokens is brought to a valid end."""
    confidence: bool = False
    """Whether the reply says how sure the model is of each value."""
    locale: str | None = None
    """Such as `"de_DE"`. It decides what a copied `1.234` or `03/04/2026` means."""


@dataclass
class CompletionRequest:
    model: str
    prompt: str
    params: CompletionParams = field(default_factory=CompletionParams)


@dataclass
class ChatRequest:
    model: str
    messages: list[Message]
    params: ChatParams = field(default_factory=ChatParams)


@dataclasses.dataclass
class TokenUsage:
    prompt: int
    completion: int

    def __add__(self, other: "TokenUsage") -> "TokenUsage":
        return TokenUsage(self.prompt + other.prompt, self.completion + other.completion)


# A token may end inside a character, so JSON carries it as a list of bytes.
_TokenBytes = Annotated[
    bytes,
    BeforeValidator(lambda token: bytes(token) if isinstance(token, list) else token),
    PlainSerializer(list, return_type=list[int], when_used="json"),
]
_FloatOrNan = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


@dataclasses.dataclass
class Logprob:
    """A token's bytes and log-probability. The first token of an echoed prompt has NaN."""

    token: _TokenBytes
    logprob: _FloatOrNan

    def try_as_utf8(self) -> str | None:
        try:
            return self.token.decode()
        except UnicodeDecodeError:
            return None


@dataclasses.dataclass
class Distribution:
    sampled: Logprob
    top: list[Logprob]


@dataclass
class Completion:
    text: str
    finish_reason: FinishReason
    logprobs: list[Distribution]
    usage: TokenUsage


@dataclass
class ChatResponse:
    """The fields from `confidence` on are those of the reply's `Assessment`, if it had one."""

    message: Message
    finish_reason: FinishReason
    logprobs: list[Distribution]
    usage: TokenUsage
    _: KW_ONLY
    confidence: dict[str, float] = field(default_factory=dict)
    closed: list[str] = field(default_factory=list)
    sure: bool | None = None
    unsure: list[str] = field(default_factory=list)


@dataclasses.dataclass
class CompletionAppend:
    text: str
    logprobs: list[Distribution] = field(default_factory=list)


@dataclasses.dataclass
class MessageBegin:
    role: str


@dataclasses.dataclass
class MessageAppend:
    content: str
    logprobs: list[Distribution] = field(default_factory=list)


@dataclasses.dataclass
class Reasoning:
    content: str


@dataclasses.dataclass
class ToolCallChunk:
    """A piece of call number `index`. It is provisional until the reply ends in `TOOL_CALLS`."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str | None = None


@dataclasses.dataclass
class ToolCallEvent:
    tool_calls: list[ToolCallChunk]


@dataclasses.dataclass
class Assessment:
    """How sure the model is of each value, and which values were shortened or filled in.

    Both name a value by its JSON pointer. The event comes just before the finish reason, and only
    if the request set `confidence` or `on_limit`, or the call is tuned. `sure` and `unsure` are
    those of an `Extraction`.
    """

    confidence: dict[str, float] = field(default_factory=dict)
    closed: list[str] = field(default_factory=list)
    _: KW_ONLY
    sure: bool | None = None
    unsure: list[str] = field(default_factory=list)


# A stream ends with a finish reason and then the usage. A chat stream starts with `MessageBegin`.
CompletionEvent = CompletionAppend | FinishReason | TokenUsage
ChatEvent = (
    MessageBegin
    | Reasoning
    | MessageAppend
    | ToolCallEvent
    | Assessment
    | FinishReason
    | TokenUsage
)


class Granularity(StrEnum):
    AUTO = "auto"
    WORD = "word"
    SENTENCE = "sentence"
    PARAGRAPH = "paragraph"


@dataclass
class ExplanationRequest:
    prompt: str
    target: str
    model: str
    granularity: Granularity = Granularity.AUTO


@dataclass
class TextScore:
    """How much `prompt[start : start + length]` raises the target's probability."""

    start: int
    length: int
    score: float


@dataclass
class EmbeddingRequest:
    model: str
    texts: list[str]


@dataclass
class Embeddings:
    """One vector of length 1 for each text, in order."""

    vectors: list[list[float]]
    usage: TokenUsage


@dataclass
class RerankRequest:
    model: str
    query: str
    texts: list[str]


@dataclass
class Reranking:
    """A score for each text, in the texts' order. Higher is more relevant."""

    scores: list[float]
    usage: TokenUsage
