"""OpenAI's API, as other servers speak it: requests as its bodies, and its chunks as events.

Where servers differ, their profile decides. A reply that is malformed raises a `ValueError` or the
like, which the connection reports.
"""

import math
import uuid
from bisect import bisect_right
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np

from pharia_skill.csi.files import to_base64
from pharia_skill.csi.inference import (
    ChatEvent,
    ChatParams,
    CompletionParams,
    Distribution,
    Embeddings,
    FinishReason,
    Grammar,
    JsonSchema,
    Logprob,
    Message,
    MessageAppend,
    NamedToolChoice,
    Reasoning,
    Regex,
    ResponseFormat,
    Role,
    TokenUsage,
    Tool,
    ToolCallChunk,
    ToolCallEvent,
)
from pharia_skill.csi.inference.types import Reranking
from pharia_skill.csi.wire import dumps

from ...errors import PromptTooLong
from ...files.pictures import Picture, parts_of
from ..embedding import unit_length
from ..model import top_logprobs
from .connection import Connection, Json, Unfinished
from .escaping import USUAL_SPELLING, Escaper
from .profiles import Effort, Profile
from .schemas import grammar_to_gbnf, regex_to_gbnf, with_plain_patterns

_RENDERED = ("messages", "tools", "response_format")

Body = dict[str, Json]
_ENDINGS = {
    **dict.fromkeys(("stop", "tool_calls", "eos", "eos_token", "stop_sequence"), FinishReason.STOP),
    **dict.fromkeys(("length", "model_length"), FinishReason.LENGTH),
    "content_filter": FinishReason.CONTENT_FILTER,
}


@dataclass(frozen=True)
class OpenAiApi:
    """Asks one model. A completion comes as the events of a message, as a local one does."""

    connection: Connection
    profile: Profile
    model: str
    bare: bool
    special_tokens: frozenset[str] = frozenset()

    def chat(
        self, messages: list[Message], params: ChatParams, effort: Effort
    ) -> AsyncGenerator[ChatEvent, None]:
        body = self._defaults() | _chat_body(self.model, messages, params, self.profile)
        prompt = {key: body[key] for key in _RENDERED if key in body}
        escaper = Escaper(self.special_tokens, prompt)
        if self.profile.parses_special_tokens:
            body |= {key: escaper.escape(value) for key, value in prompt.items()}
        if effort.word:
            body["reasoning_effort"] = effort.word
        if effort.thinking is not None:
            switches = self.profile.thinking_switches
            body["chat_template_kwargs"] = dict.fromkeys(switches, effort.thinking)
        read = partial(chat_events, top=top_logprobs(params), score_calls=params.confidence)
        return escaper.restore(self.connection.stream("chat/completions", body, read))

    async def complete(
        self, prompt: str, params: CompletionParams
    ) -> AsyncGenerator[ChatEvent, None]:
        read = partial(completion_events, top=top_logprobs(params))
        room, started = None, False
        while True:
            body = self._defaults() | _completion_body(self.model, prompt, params, self.profile)
            try:
                async with aclosing(self.connection.stream("completions", body, read)) as events:
                    async for event in events:
                        started = True
                        yield event
                return
            except PromptTooLong:
                # Unlike a chat, a completion with no limit would get 16 tokens.
                room = await self._room_after(prompt) if room is None else room
                wanted = params.max_tokens or 0
                # A server may keep some of its context for itself.
                shorter = room if room < wanted else wanted // 2
                if started or shorter < 1:
                    raise
                params = replace(params, max_tokens=shorter)

    async def embed(self, texts: list[str]) -> Embeddings:
        def read(reply: Json) -> Embeddings:
            by_index = {item["index"]: item["embedding"] for item in reply["data"]}
            rows = [by_index[index] for index in range(len(texts))]
            return Embeddings(unit_vectors(rows), _usage(reply.get("usage") or {}))

        return await self.connection.ask("embeddings", {"model": self.model, "input": texts}, read)

    async def rerank(self, query: str, texts: list[str]) -> Reranking:
        def read(reply: Json) -> Reranking:
            if isinstance(reply, list):  # SGLang's.
                by_index = {item["index"]: item["score"] for item in reply}
                tokens = sum((i.get("meta_info") or {}).get("prompt_tokens", 0) for i in reply)
            else:
                by_index = {item["index"]: item["relevance_score"] for item in reply["results"]}
                tokens = (reply.get("usage") or {}).get("total_tokens", 0)
            scores = [float(by_index[index]) for index in range(len(texts))]
            return Reranking(scores, TokenUsage(int(tokens), 0))

        body = {"model": self.model, "query": query, "documents": texts}
        return await self.connection.ask("rerank", body, read)

    async def require_vision(self, alias: str) -> None:
        """The server refuses an image itself."""

    async def _room_after(self, prompt: str) -> int:
        """The tokens that the context has left, or 0 if the server does not tell."""
        length = None if self.bare else self.connection.context_lengths.get(self.model)
        count = length and await self.connection.count_tokens(self.model, prompt, framed=True)
        return length - 1 - count if length and count else 0

    def _defaults(self) -> Body:
        return {} if self.bare else dict(self.profile.neutral)


def _chat_body(model: str, messages: list[Message], params: ChatParams, profile: Profile) -> Body:
    top = top_logprobs(params)
    own = {
        "messages": list(map(_message, messages)),
        "max_completion_tokens": params.max_completion_tokens,
        "logprobs": None if top is None else True,
        "top_logprobs": top if top is None else max(top, 1),
    }
    return without_nulls({**_shared(model, params, profile), **own, **_tools(params, profile)})


def _completion_body(model: str, prompt: str, params: CompletionParams, profile: Profile) -> Body:
    top = top_logprobs(params)
    own = {
        "prompt": prompt,
        # With 0, llama-server leaves out the sampled token's too.
        "logprobs": top if top is None else max(top, 1),
        "echo": params.echo or None,
        "skip_special_tokens": False if params.return_special_tokens else None,
    }
    body = {**_shared(model, params, profile), **own}
    if (key := profile.completion_schema) and (wrapped := body.pop("response_format", None)):
        body[key] = wrapped.get("json_schema", {"schema": {"type": "object"}})["schema"]
    return without_nulls(body)


def _shared(model: str, params: ChatParams | CompletionParams, profile: Profile) -> Body:
    return {
        "model": model,
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "top_k": params.top_k or None,
        "frequency_penalty": params.frequency_penalty,
        "presence_penalty": params.presence_penalty,
        "seed": params.seed,
        "stop": params.stop or None,
        **_constraint(params.response_format, profile),
    }


def _constraint(constraint: ResponseFormat | None, profile: Profile) -> Body:
    match constraint:
        case "json_object":
            return {"response_format": {"type": "json_object"}}
        case JsonSchema(name, description, schema, strict):
            schema = with_plain_patterns(schema) if profile.plain_patterns else schema
            given = {"name": name, "description": description, "strict": strict}
            wrapper = without_nulls(
                {**given, "schema": {"type": "object"} if schema is None else schema}
            )
            return {"response_format": {"type": "json_schema", "json_schema": wrapper}}
        case Regex(pattern) if profile.regex:
            written = regex_to_gbnf(pattern) if profile.regex_as_grammar else pattern
            return _nested(profile.regex, written)
        case Regex(pattern):
            return {"response_format": {"type": "regex", "regex": pattern}}
        case Grammar(grammar) if profile.grammar:
            return _nested(profile.grammar, grammar_to_gbnf(grammar))
        case Grammar(grammar):
            return {"response_format": {"type": "grammar", "grammar": grammar}}
    return {}


def _nested(keys: tuple[str, ...], value: str) -> Body:
    return {keys[0]: _nested(keys[1:], value) if keys[1:] else value}


def _tools(params: ChatParams, profile: Profile) -> Body:
    if not params.tools:
        return {}
    tools = params.tools
    choice: Json = params.tool_choice
    if isinstance(choice, NamedToolChoice) and not profile.named_tool_choice:
        tools, choice = [tool for tool in tools if tool.name == choice.name], "required"
    elif isinstance(choice, NamedToolChoice):
        choice = {"type": "function", "function": {"name": choice.name}}
    return {
        "tools": list(map(function_tool, tools)),
        "tool_choice": choice,
        "parallel_tool_calls": params.parallel_tool_calls,
    }


def function_tool(tool: Tool) -> Body:
    parameters = tool.input_schema or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "strict": tool.strict}
    return {"type": "function", "function": without_nulls({**function, "parameters": parameters})}


def _message(message: Message) -> Body:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": dumps(call.arguments)},
        }
        for call in message.tool_calls or ()
    ]
    content = list(map(_part, parts_of(message))) if message.images else message.content
    return without_nulls(
        {
            # Few chat templates know the role `developer`.
            "role": Role.System if message.role == Role.Developer else message.role,
            "content": content or (None if calls else ""),
            "reasoning_content": message.reasoning_content,
            "tool_calls": calls or None,
            "tool_call_id": message.tool_call_id,
        }
    )


def _part(part: str | Picture) -> Body:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = f"data:{part.media_type};base64,{to_base64(part.data)}"
    return {"type": "image_url", "image_url": {"url": url}}


def without_nulls(body: Mapping[str, Json]) -> Body:
    return {key: value for key, value in body.items() if value is not None}


def chat_events(
    chunks: AsyncIterator[Json], top: int | None, score_calls: bool
) -> AsyncGenerator[ChatEvent, None]:
    """All but `MessageBegin`: servers announce the role before they have a first token.

    Logprobs are the content's, and with `score_calls` also those of the calls.
    """
    return _events(chunks, _ChatDeltas(top, score_calls))


def completion_events(
    chunks: AsyncIterator[Json], top: int | None
) -> AsyncGenerator[ChatEvent, None]:
    return _events(chunks, lambda choice: _completion_delta(choice, top))


def unit_vectors(rows: Json) -> list[list[float]]:
    matrix = np.array(rows, np.float32)
    if matrix.ndim != 2 or not np.isfinite(matrix).all():
        raise ValueError("an embedding is not a list of numbers")
    return [unit_length(row).tolist() for row in matrix]


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def _usage(usage: Json) -> TokenUsage:
    return TokenUsage(
        int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
    )


async def _events(
    chunks: AsyncIterator[Json], read: Callable[[Json], Iterator[ChatEvent]]
) -> AsyncGenerator[ChatEvent, None]:
    reason, usage, called = None, TokenUsage(0, 0), False
    async for chunk in chunks:
        for choice in chunk.get("choices") or ():
            for event in read(choice):
                called = called or isinstance(event, ToolCallEvent)
                yield event
            reason = choice.get("finish_reason") or reason
        if chunk.get("usage"):
            usage = _usage(chunk["usage"])
    if reason is None:
        raise ValueError("the stream ended without a finish reason")
    if reason not in _ENDINGS:
        raise Unfinished(reason)
    # Servers disagree on whether a forced call ends in `stop`.
    ending = _ENDINGS[reason]
    yield FinishReason.TOOL_CALLS if called and ending == FinishReason.STOP else ending
    yield usage


class _ChatDeltas:
    """Some servers repeat a call's id and name in every chunk, and some give no index."""

    def __init__(self, top: int | None, score_calls: bool) -> None:
        self._top, self._score_calls = top, score_calls
        self._unplaced: list[Distribution] = []
        self._in_content = False
        self._calls: dict[object, ToolCallChunk] = {}
        self._last: object = None

    def __call__(self, choice: Json) -> Iterator[ChatEvent]:
        delta = choice.get("delta") or {}
        content, calls = _text(delta, "content"), delta.get("tool_calls")
        # Servers score every token, also those that frame the reasoning and come with no text.
        self._unplaced += _logprobs(choice, self._top)
        if reasoning := _text(delta, "reasoning_content") or _text(delta, "reasoning"):
            yield Reasoning(reasoning)
            self._in_content = False
        if content:
            yield MessageAppend(content, self._tokens_of(content, choice.get("finish_reason")))
        elif calls and self._score_calls and self._unplaced:
            yield MessageAppend("", self._unplaced)
        if content or calls or reasoning:
            self._unplaced = []
        if calls:
            yield ToolCallEvent([self._call(call) for call in calls])

    def _tokens_of(self, content: str, finish_reason: str | None) -> list[Distribution]:
        tokens = self._unplaced
        if not self._in_content:
            self._in_content = True
            spelled = [entry.sampled.token for entry in tokens]
            start = b"".join(spelled).rfind(content.encode())
            tokens = tokens[bisect_right(list(accumulate(map(len, spelled))), start) :]
        if finish_reason and tokens:
            last = tokens[-1].sampled.token.decode(errors="replace")
            if USUAL_SPELLING.fullmatch(last) and not content.endswith(last):
                return tokens[:-1]  # The token that ends the turn.
        return tokens

    def _call(self, call: Json) -> ToolCallChunk:
        function = call.get("function") or {}
        name, arguments = _text(function, "name"), _text(function, "arguments")
        self._last = key = call.get("index", _text(call, "id") or self._last)
        if seen := self._calls.get(key):
            more = name if name and name != seen.name else None
            return ToolCallChunk(seen.index, None, more, arguments)
        identity = _text(call, "id") or new_call_id()
        self._calls[key] = ToolCallChunk(len(self._calls), identity, name, arguments)
        return self._calls[key]


def _completion_delta(choice: Json, top: int | None) -> Iterator[ChatEvent]:
    text, logprobs = _text(choice, "text"), _logprobs(choice, top)
    if text or logprobs:
        yield MessageAppend(text, logprobs)


def _text(parent: Json, key: str) -> str:
    text = parent.get(key) or ""
    if not isinstance(text, str):
        raise TypeError(f"'{key}' is not text")
    text.encode()  # A lone surrogate fails here, and not in whatever reads the reply.
    return text


def _logprobs(choice: Json, top: int | None) -> list[Distribution]:
    """Servers may send more top tokens than were asked for."""
    if top is None or not (given := choice.get("logprobs")):
        return []
    return [Distribution(entry.sampled, entry.top[:top]) for entry in _distributions(given)]


def _distributions(given: Json) -> list[Distribution]:
    # llama-server uses the shape of a chat for completions too.
    if "tokens" not in given:
        return [
            Distribution(_entry(entry), list(map(_entry, entry.get("top_logprobs") or ())))
            for entry in given.get("content") or ()
        ]
    tops = given.get("top_logprobs") or [None] * len(given["tokens"])
    return [
        Distribution(_logprob(token, logprob), [_logprob(*pair) for pair in (top or {}).items()])
        for token, logprob, top in zip(given["tokens"], given["token_logprobs"], tops, strict=True)
    ]


def _entry(entry: Json) -> Logprob:
    spelled = _logprob(entry["token"], entry["logprob"])
    return Logprob(bytes(list(entry["bytes"])), spelled.logprob) if entry.get("bytes") else spelled


def _logprob(token: str, logprob: float | None) -> Logprob:
    partial = token.startswith("bytes:\\x")
    true_bytes = bytes.fromhex(token[6:].replace("\\x", "")) if partial else token.encode()
    return Logprob(true_bytes, math.nan if logprob is None else float(logprob))
