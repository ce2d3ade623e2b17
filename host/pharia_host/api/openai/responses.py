"""The Responses API, without its state: a request becomes one chat, and its reply a response."""

import itertools
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainValidator, field_validator

from pharia_skill.csi import CsiError
from pharia_skill.csi.inference import (
    Assessment,
    ChatEvent,
    ChatParams,
    ChatRequest,
    ChatResponse,
    FinishReason,
    Message,
    MessageAppend,
    MessageBegin,
    Reasoning,
    ResponseFormat,
    Role,
    TokenUsage,
    Tool,
    ToolCall,
    ToolCallChunk,
    ToolCallEvent,
)
from pharia_skill.csi.inference.streams import join_message
from pharia_skill.csi.wire import dumps

from ..transport import frame
from .bodies import (
    BodyPart,
    Effort,
    FunctionDefinition,
    ParsedArguments,
    Parts,
    PartsAsText,
    SampledBody,
    Table,
    read_effort,
    read_json_schema,
    read_logprobs,
    read_response_format,
    read_tool_choice,
    with_content,
)
from .errors import STATELESS, BadParameter, error_body
from .replies import token_logprobs

_STORED = ("store", "previous_response_id", "conversation", "background", "prompt")
_ONLY_FUNCTIONS = (
    "This host runs no hosted tools, and takes only those of the types 'function' and 'namespace'"
)


class _MessageItem(BodyPart):
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts

    def message(self) -> Message:
        return with_content(Message(Role(self.role), None), self.content)


class _ReasoningItem(BodyPart):
    content: PartsAsText = None
    summary: PartsAsText = None


class _CallItem(BodyPart):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: ParsedArguments


class _OutputItem(BodyPart):
    call_id: str
    output: PartsAsText


_Item = _MessageItem | _ReasoningItem | _CallItem | _OutputItem
_ITEMS: dict[str, type[_Item]] = {
    "message": _MessageItem,
    "reasoning": _ReasoningItem,
    "function_call": _CallItem,
    "function_call_output": _OutputItem,
}


def _item(given: object) -> _Item:
    """A union's errors would speak of all four kinds."""
    if not isinstance(given, dict):
        raise ValueError("Input should be an object")
    kind = str(given.get("type") or ("item_reference" if given.keys() == {"id"} else "message"))
    if kind == "item_reference":
        raise ValueError(f"an 'item_reference' is not supported. {STATELESS.removesuffix('.')}")
    if kind not in _ITEMS:
        raise ValueError(f"the type {kind!r} is not supported. Use {', '.join(_ITEMS)}")
    return _ITEMS[kind].model_validate(given)


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _function_only(given: object) -> object:
    if isinstance(given, dict) and given.get("type", "function") != "function":
        raise ValueError(f"the tool {given['type']!r} is not supported. {_ONLY_FUNCTIONS}")
    return given


class _Namespace(BodyPart):
    name: str
    description: str | None = None
    tools: list[Annotated[FunctionDefinition, BeforeValidator(_function_only)]]


def _tool(given: object) -> FunctionDefinition | _Namespace:
    if isinstance(given, dict) and given.get("type") == "namespace":
        return _Namespace.model_validate(given)
    return FunctionDefinition.model_validate(_function_only(given))


def _as_given(tool: FunctionDefinition | _Namespace) -> Table:
    if isinstance(tool, _Namespace):
        return {"type": "namespace", **dict(tool), "tools": list(map(_as_given, tool.tools))}
    return {"type": "function", **dict(tool)}


class _TextOptions(BodyPart):
    format: Table | None = None
    verbosity: Literal["medium"] | None = None


class _ReasoningOptions(BodyPart):
    effort: Effort | None = None


class ResponseBody(SampledBody):
    instead = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "max_completion_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    # These come first, since a request that goes on from a stored response may lack the rest.
    store: Any = None
    previous_response_id: Any = None
    conversation: Any = None
    background: Any = None
    prompt: Any = None

    input: Annotated[list[Annotated[_Item, PlainValidator(_item)]], BeforeValidator(_as_items)] = []
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Annotated[FunctionDefinition | _Namespace, PlainValidator(_tool)]] = []
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    sources: list[str] | None = None
    on_limit: Literal["close"] | None = None
    locale: str | None = None
    confidence: bool = False
    include: list[str] = []
    top_logprobs: int | None = None
    metadata: Table = {}

    # These change no answer. A prompt that is too long is refused whatever `truncation` says.
    truncation: Literal["auto", "disabled"] = "disabled"
    stream_options: Table = {}
    max_tool_calls: int | None = None

    @field_validator(*_STORED)
    @classmethod
    def _needs_no_state(cls, given: object) -> object:
        if given:
            raise ValueError(f"it needs a stored response or prompt. {STATELESS.removesuffix('.')}")
        return given

    def request(self) -> ChatRequest:
        if not self.input and not self.instructions:
            raise BadParameter("input", "is missing.")
        if self.max_output_tokens is not None and self.max_output_tokens < 1:
            raise BadParameter("max_output_tokens", "must be at least 1.")
        functions = self._functions()
        tools, choice = read_tool_choice(self.tool_choice, [tool for tool, _ in functions])
        shown = {(its.get("namespace"), its["name"]): tool.name for tool, its in functions}
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        params = ChatParams(
            **self.sampling(),
            max_tokens=self.max_output_tokens,
            logprobs=read_logprobs((self.top_logprobs or 0) if scored else None),
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self._format(),
            sources=self.sources,
            on_limit=self.on_limit,
            locale=self.locale,
            confidence=self.confidence,
            reasoning_effort=read_effort(self.reasoning.effort),
        )
        lead = [Message.system(self.instructions)] if self.instructions else []
        said = _messages(self.input, lambda call: shown.get((call.namespace, call.name), call.name))
        return ChatRequest(self.model, [*lead, *said], params)

    def call_names(self) -> dict[str, Table]:
        """The `name` and any `namespace` of each function, by what the model calls it."""
        return {tool.name: names for tool, names in self._functions()}

    def _functions(self) -> list[tuple[Tool, Table]]:
        """Models know no namespaces, so one is put before a name only where that is ambiguous."""
        listed = [
            (function, tool if isinstance(tool, _Namespace) else None)
            for tool in self.tools
            for function in (tool.tools if isinstance(tool, _Namespace) else [tool])
        ]
        uses = Counter(function.name for function, _ in listed)
        found = []
        for function, group in listed:
            tool, names = function.tool(), {"name": function.name}
            if group:
                name = f"{group.name}__{tool.name}" if uses[tool.name] > 1 else tool.name
                about = "\n".join(filter(None, [group.description, function.description]))
                tool = Tool(name, about or None, function.parameters, function.strict)
                names["namespace"] = group.name
            found.append((tool, names))
        return found

    def settings(self) -> Table:
        """What a response repeats of its request."""
        same = ("model", "instructions", "max_output_tokens", "temperature", "top_p", "metadata")
        return {name: getattr(self, name) for name in same} | {
            "tools": list(map(_as_given, self.tools)),
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": self.text.format or {"type": "text"}},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
            **({"confidence": {}, "closed": []} if self.on_limit or self.confidence else {}),
        }

    def _format(self) -> ResponseFormat | None:
        given = self.text.format or {}
        if given.get("type") == "json_schema":
            return read_json_schema("text.format", {"schema": None} | given)
        return read_response_format(given, "text.format")


def _messages(items: Sequence[_Item], name: Callable[[_CallItem], str]) -> Iterator[Message]:
    """The items that the assistant gave in a row are one turn."""
    for is_assistant, group in groupby(items, _is_assistants):
        run = list(group)
        if is_assistant:
            said = [i.message() for i in run if isinstance(i, _MessageItem)]
            if any(message.images for message in said):
                raise BadParameter("input", "has an image that is not in a user's message.")
            texts = [message.content for message in said if message.content]
            thoughts = [i.content or i.summary for i in run if isinstance(i, _ReasoningItem)]
            calls = [
                ToolCall(i.call_id, name(i), i.arguments) for i in run if isinstance(i, _CallItem)
            ]
            reasoning = "\n\n".join(filter(None, thoughts))
            yield Message.assistant("\n\n".join(texts) or None, calls or None, reasoning or None)
            continue
        for item in run:
            if isinstance(item, _OutputItem):
                yield Message.tool(item.output or "", item.call_id)
            elif isinstance(item, _MessageItem):
                yield item.message()


def _is_assistants(item: _Item) -> bool:
    if isinstance(item, _MessageItem):
        return item.role == "assistant"
    return not isinstance(item, _OutputItem)


_Kind = Literal["reasoning", "message", "function_call"]
# For each kind of item, how its id begins and what the events of its text are called.
_NAMES: dict[_Kind, tuple[str, str]] = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}
_CUT_OFF = {FinishReason.LENGTH: "max_output_tokens", FinishReason.CONTENT_FILTER: "content_filter"}


@dataclass
class _OpenItem:
    """`call` has the `call_id`, the `name` and any `namespace` of a function call."""

    kind: _Kind
    id: str
    call: Table
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Table] = field(default_factory=list)

    def part(self) -> Table:
        part = {"type": _NAMES[self.kind][1], "text": "".join(self.pieces)}
        notes = {"annotations": [], "logprobs": list(self.logprobs)}
        return part | notes if self.kind == "message" else part

    def table(self, status: str) -> Table:
        head = {"id": self.id, "type": self.kind, "status": status}
        if self.kind == "function_call":
            return {**head, **self.call, "arguments": "".join(self.pieces)}
        own: Table = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return {**head, **own, "content": [self.part()] if self.pieces else []}


class ResponseWriter:
    """Writes one response, an item at a time.

    Clients run a call once its item is done, so that must wait until the reply has been verified.
    The first call therefore stays open, and what follows it is held back until the end.
    """

    def __init__(self, settings: Table, call_names: dict[str, Table]) -> None:
        self._call_names = call_names
        identity = {"id": f"resp_{uuid.uuid4().hex}", "object": "response"}
        self._head = {**identity, "created_at": int(time.time()), **settings}
        self._output: list[Table] = []
        self._item: _OpenItem | None = None
        self._first_call: list[ToolCallChunk] = []
        self._held: list[ChatEvent] = []
        self._logprobs: list[Table] = []
        self._reason = FinishReason.STOP
        self._events: list[Table] = []
        self._numbers = itertools.count()

    def whole(self, reply: ChatResponse) -> Table:
        self._logprobs, self._reason = token_logprobs(reply.logprobs), reply.finish_reason
        self._assess(reply.confidence, reply.closed)
        self._write_rest(reply.message)
        return self._finished(reply.usage)

    def frames(self, event: ChatEvent) -> str:
        if isinstance(event, MessageAppend):
            self._logprobs += token_logprobs(event.logprobs)
        match event:
            case MessageBegin():
                self._emit("response.created", response=self._response("in_progress"))
                self._emit("response.in_progress", response=self._response("in_progress"))
            case ToolCallEvent(chunks):
                for chunk in chunks:
                    self._add_to_call(chunk)
            case Reasoning() | MessageAppend() if self._first_call:
                self._held.append(event)
            case Reasoning(text) | MessageAppend(text) if text:
                self._write("reasoning" if isinstance(event, Reasoning) else "message", text)
            case Assessment(confidence, closed):
                self._assess(confidence, closed)
            case FinishReason():
                self._reason = event
                self._end_first_call()
                self._write_rest(join_message([*self._held, event]))
            case TokenUsage():
                response = self._finished(event)
                self._emit(f"response.{response['status']}", response=response)
        return self._take()

    def fail(self, error: CsiError) -> str:
        """OpenAI's clients raise for an event that has an `error`, and others read its fields."""
        body = error_body(error)
        details = {key: body["error"][key] for key in ("code", "message", "param")}
        self._emit("error", **details, **body)
        cause = {"code": "server_error", "message": str(error)}
        self._emit("response.failed", response=self._response("failed") | {"error": cause})
        return self._take()

    def _assess(self, confidence: dict[str, float], closed: list[str]) -> None:
        if confidence or closed:
            self._head |= {"confidence": confidence, "closed": closed}

    def _add_to_call(self, chunk: ToolCallChunk) -> None:
        if self._first_call and chunk.index != self._first_call[0].index:
            self._held.append(ToolCallEvent([chunk]))
            return
        self._first_call.append(chunk)
        # Its name is complete only once its arguments begin.
        if chunk.arguments:
            if not self._in_call():
                name = "".join(piece.name or "" for piece in self._first_call)
                self._open_call(self._first_call[0].id, name)
            self._write("function_call", chunk.arguments)

    def _end_first_call(self) -> None:
        chunks = ToolCallEvent(self._first_call)
        if not self._in_call():
            self._held.append(chunks)
        else:
            whole = join_message([chunks, self._reason]).tool_calls
            self._close("completed" if whole else "incomplete")

    def _in_call(self) -> bool:
        return self._item is not None and self._item.kind == "function_call"

    def _write_rest(self, message: Message) -> None:
        if message.reasoning_content:
            self._write("reasoning", message.reasoning_content)
        if message.content or not (self._item or self._output or message.tool_calls):
            self._write("message", message.content or "")
        for call in message.tool_calls or ():
            self._open_call(call.id, call.name)
            self._write("function_call", dumps(call.arguments))
            self._close("completed")
        self._close("incomplete" if self._reason in _CUT_OFF else "completed")

    def _open_call(self, id: str | None, name: str) -> None:
        self._open("function_call", call_id=id, **self._call_names.get(name, {"name": name}))

    def _open(self, kind: _Kind, **call: object) -> _OpenItem:
        self._close("completed")
        self._item = item = _OpenItem(kind, f"{_NAMES[kind][0]}_{uuid.uuid4().hex}", call)
        index = len(self._output)
        self._emit("response.output_item.added", output_index=index, item=item.table("in_progress"))
        if kind != "function_call":
            self._emit_for(item, "content_part.added", part=item.part())
        return item

    def _write(self, kind: _Kind, text: str) -> None:
        item = self._item if self._item and self._item.kind == kind else self._open(kind)
        item.pieces.append(text)
        scores: Table = {}
        if kind == "message":
            scores["logprobs"], self._logprobs = self._logprobs, []
            item.logprobs += scores["logprobs"]
        self._emit_for(item, f"{_NAMES[kind][1]}.delta", delta=text, **scores)

    def _close(self, status: str) -> None:
        if (item := self._item) is None:
            return
        table, done = item.table(status), f"{_NAMES[item.kind][1]}.done"
        if item.kind == "function_call":
            self._emit_for(item, done, name=table["name"], arguments=table["arguments"])
        else:
            part = item.part()
            self._emit_for(item, done, **{k: part[k] for k in ("text", "logprobs") if k in part})
            self._emit_for(item, "content_part.done", part=part)
        self._emit("response.output_item.done", output_index=len(self._output), item=table)
        self._output.append(table)
        self._item = None

    def _finished(self, tokens: TokenUsage) -> Table:
        cause = _CUT_OFF.get(self._reason)
        return self._response("incomplete" if cause else "completed") | {
            "incomplete_details": {"reason": cause} if cause else None,
            "usage": {
                "input_tokens": tokens.prompt,
                "output_tokens": tokens.completion,
                "total_tokens": tokens.prompt + tokens.completion,
                # Clients demand these, and the CSI does not count them.
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }

    def _response(self, status: str) -> Table:
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": list(self._output), **unknown}

    def _emit_for(self, item: _OpenItem, name: str, /, **fields: object) -> None:
        place: Table = {"item_id": item.id, "output_index": len(self._output)}
        if item.kind != "function_call":
            place["content_index"] = 0
        self._emit(f"response.{name}", **place, **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        self._events.append({"type": kind, "sequence_number": next(self._numbers), **fields})

    def _take(self) -> str:
        events, self._events = self._events, []
        return "".join(frame(event, event["type"]) for event in events)
