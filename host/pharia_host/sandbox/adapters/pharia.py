"""`pharia:skill` 0.3, with text chat and explanations, and 0.4, with reasoning and tool calls.

0.5 has the types of 0.4. Most names are those of the CSI's own types. So a request is decoded as
the `/csi` routes do it, a result goes to the codec as it is, and only the exceptions are written.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pharia_skill.csi import (
    ChatRequest,
    ChatResponse,
    ChunkRequest,
    CompletionRequest,
    CsiError,
    Document,
    FinishReason,
    Text,
    TokenUsage,
    ToolError,
)
from pharia_skill.csi.inference.types import (
    ChatEvent,
    MessageAppend,
    MessageBegin,
    Reasoning,
    ToolCallEvent,
)
from pharia_skill.csi.wire import OPERATIONS, Json, decode, dumps, encode
from pharia_skill.csi.wire.operations import byte_offsets

from ...calls.call import Interrupted
from ...calls.skill import (
    Context,
    OutputItem,
    SkillAborted,
    SkillDescription,
    SkillKind,
    SkillMisbehaved,
    uncaught,
)
from .. import faults
from ..native.instance import Instance, Linked
from ..native.linking import Function, Interface
from . import OpenStream, guest_json, json_object

Record = dict[str, Any]

_ERROR = "internal(string) | invalid-input(string)"
_METADATA = "{description: option<string>, input-schema: list<u8>, output-schema: list<u8>}"
SIGNATURES: Mapping[str, Mapping[str, str]] = {
    "skill-handler": {
        "run": f"(list<u8>) -> result<list<u8>, {_ERROR}>",
        "metadata": f"() -> {_METADATA}",
    },
    "message-stream": {"run": f"(list<u8>, own) -> result<_, {_ERROR}>"},
}
HANDLERS: Mapping[str, SkillKind] = {
    "skill-handler": "function",
    "message-stream": "message_stream",
}
# While a call runs, wasmtime holds every byte of a `list<u8>` as a value of its own, twice.
_HOST_BYTES_PER_INPUT_BYTE = 32 + 48


def _fatal(function: Function) -> Function:
    """These interfaces have no way to tell the guest of a failure, so it ends the call."""

    @functools.wraps(function)
    def attempt(instance: Instance, *arguments: Any) -> Any:
        try:
            return function(instance, *arguments)
        except (Interrupted, SkillAborted, SkillMisbehaved):
            raise
        except CsiError as error:
            raise uncaught(error, f"CsiError: {error}") from error

    return attempt


def _as_json(value: Any) -> Json:
    """A lifted value in the wire's spelling: a variant is `{case: payload}`, or just its case."""
    match value:
        case dict():
            return {name: _as_json(item) for name, item in value.items()}
        case list():
            return [_as_json(item) for item in value]
        case (case, payload):
            return case if payload is None else {case: _as_json(payload)}
        case bytes():
            return guest_json(value, "A schema or an argument")
    return value


def _batch(
    name: str,
    request: Callable[[Any], Json] = _as_json,
    result: Callable[[Any], Any] = lambda result: result,
) -> Function:
    """The function for one of the wire's operations, given what differs in each item."""
    operation = OPERATIONS[name]

    def call(instance: Instance, requests: list[Any]) -> list[Any]:
        arguments = operation.arguments([request(item) for item in requests])
        return [result(item) for item in getattr(instance.csi, operation.method)(*arguments)]

    return _fatal(call)


def _stream(
    name: str, kind: type, request: Callable[[Any], Json], event: Callable[[Any], Any]
) -> Interface:
    """The functions of the resource `name`."""
    return {
        f"[constructor]{name}": _fatal(
            lambda instance, given: OpenStream(instance, decode(kind, request(given)), event)
        ),
        f"[method]{name}.next": _fatal(lambda instance, opened: opened.next()),
    }


def _completion_event(event: object) -> tuple[str, object]:
    if isinstance(event, FinishReason):
        return "end", event
    return "usage" if isinstance(event, TokenUsage) else "append", event


def _chunk_with_offsets(instance: Instance, given: list[Record]) -> list[list[Record]]:
    results = instance.csi.chunk_concurrent([decode(ChunkRequest, item) for item in given])
    return [
        [
            {
                "text": chunk.text,
                "byte_offset": offset,
                "character_offset": chunk.character_offset if item["character_offsets"] else None,
            }
            for chunk, offset in zip(chunks, byte_offsets(item["text"], chunks), strict=True)
        ]
        for item, chunks in zip(given, results, strict=True)
    ]


def _search_request(given: Record) -> Json:
    filters = [
        {kind.removesuffix("_all"): [_condition(**item) for item in conditions]}
        for kind, conditions in given["filters"]
    ]
    return {**given, "filters": filters}


def _condition(field: str, condition: tuple[str, Any]) -> Json:
    test, value = condition
    if test == "equal_to":
        _, value = value
    return {"metadata": {"field": field, test: True if test == "is_null" else value}}


def _metadata(value: Json) -> bytes | None:
    return None if value is None else dumps(value).encode()


def _document(document: Document) -> Record:
    contents = [(i.modality, i.text if isinstance(i, Text) else None) for i in document.contents]
    return {"path": document.path, "contents": contents, "metadata": _metadata(document.metadata)}


def _tool_result(result: Any) -> tuple[str, Any]:
    if isinstance(result, ToolError):
        return "err", result.message
    return "ok", [("text", text) for text in result.contents]


def _list_tools(instance: Instance) -> list[Record]:
    return [
        {
            "name": tool.name,
            "description": tool.description or "",
            "input_schema": dumps(tool.input_schema or {"type": "object"}).encode(),
        }
        for tool in instance.csi.list_tools()
    ]


def _write(instance: Instance, output: None, item: tuple[str, Any]) -> None:
    match item:
        case "message_append", text:
            instance.write(OutputItem("append", text))
        case "reasoning", text:
            instance.write(OutputItem("reasoning", text))
        case "message_begin", attributes:
            instance.write(OutputItem("begin", attributes["role"] or ""))
        case _, payload:
            try:
                text = (payload or b"").decode()
            except UnicodeDecodeError:
                raise SkillMisbehaved("The payload of the skill's message is no JSON.") from None
            instance.write(OutputItem("end", text))


_COMPLETION: Interface = {
    "complete": _batch("complete"),
    **_stream("completion-stream", CompletionRequest, _as_json, _completion_event),
}
_SHARED: Mapping[str, Interface] = {
    "chunking": {
        "chunk": _batch("chunk", result=lambda chunks: [chunk.text for chunk in chunks]),
        "chunk-with-offsets": _fatal(_chunk_with_offsets),
    },
    "document-index": {
        "search": _batch("search", _search_request),
        "documents": _batch("documents", result=_document),
        "document-metadata": _batch("document_metadata", result=_metadata),
    },
    "language": {"select-language": _batch("select_language")},
    "tool": {
        "invoke-tool": _batch(
            "invoke_tool",
            lambda given: _as_json(given) | {"name": given["tool_name"]},
            _tool_result,
        ),
        "list-tools": _fatal(_list_tools),
    },
    "streaming-output": {"[method]stream-output.write": _write},
}


def _reason_0_3(reason: FinishReason) -> FinishReason:
    return FinishReason.STOP if reason is FinishReason.TOOL_CALLS else reason


def _response_0_3(response: ChatResponse) -> Record:
    message = {"role": response.message.role, "content": response.message.content or ""}
    return {
        **vars(response),
        "message": message,
        "finish_reason": _reason_0_3(response.finish_reason),
    }


def _event_0_3(event: ChatEvent) -> tuple[str, object] | None:
    match event:
        case MessageAppend():
            return "message_append", event
        case MessageBegin():
            return "message_begin", event.role
        case FinishReason():
            return "message_end", _reason_0_3(event)
        case TokenUsage():
            return "usage", event
    return None  # This version has no events for reasoning or tool calls.


INTERFACES_0_3: Mapping[str, Interface] = {
    **_SHARED,
    "inference": {
        **_COMPLETION,
        "complete-v2": _batch("complete"),
        "explain": _batch("explain"),
        "chat": _batch("chat", result=_response_0_3),
        **_stream("chat-stream", ChatRequest, _as_json, _event_0_3),
    },
}


def _message_0_4(kind: str, fields: Record) -> Json:
    if kind == "tool":
        return {**fields, "role": kind, "tool_call_id": fields["tool_call_id"] or None}
    return {"role": kind, **fields}


def _request_0_4(given: Record) -> Json:
    messages = [_message_0_4(*message) for message in given["messages"]]
    return {**given, "messages": messages, "params": _as_json(given["params"])}


def _response_0_4(response: ChatResponse) -> Record:
    return {**vars(response), "message": encode(response.message)}


def _event_0_4(event: ChatEvent) -> tuple[str, Any] | None:
    match event:
        case MessageAppend():
            return "message_append", event
        case Reasoning():
            return "reasoning", event.content
        case ToolCallEvent():
            return "tool_call", event.tool_calls
        case MessageBegin():
            return "message_begin", event.role
        case FinishReason():
            return "message_end", event
        case TokenUsage():
            return "usage", event
    return None  # This version cannot ask for an assessment.


INTERFACES_0_4: Mapping[str, Interface] = {
    **_SHARED,
    "inference": {
        **_COMPLETION,
        "chat": _batch("chat", _request_0_4, _response_0_4),
        **_stream("chat-stream", ChatRequest, _request_0_4, _event_0_4),
    },
}


@dataclass(frozen=True)
class PhariaSkill:
    linked: Linked
    handler: str
    kind: SkillKind
    digest: str
    version: str

    def metadata(self, context: Context) -> SkillDescription:
        if self.kind == "message_stream":
            return SkillDescription(self.kind, version=self.version)
        with Instance(self.linked, context) as instance:
            instance.describing = True
            given = instance.call(self.handler, "metadata")
        schemas = [json_object(given[key], key) for key in ("input_schema", "output_schema")]
        return SkillDescription(self.kind, given["description"], self.version, *schemas)

    def run(self, input: bytes, context: Context) -> bytes:
        # The output resource has no state: what is written goes to the instance's context.
        arguments = (input,) if self.kind == "function" else (input, None)
        with Instance(self.linked, context) as instance:
            instance.hold(len(input) * _HOST_BYTES_PER_INPUT_BYTE)
            outcome, value = instance.call(self.handler, "run", *arguments)
            if outcome == "ok":
                return instance.output(value or b"")
            case, report = value
            raise instance.raised(faults.summary(report), report, case == "invalid_input")
