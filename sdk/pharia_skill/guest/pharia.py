"""The guest's side of `pharia:skill` 0.4, for components that also run on PhariaEngine.

`_lower` and `_lift` convert between the wire's JSON and the bindings that componentize-py
generates, whose records have the wire's field names. A variant is `"case"` or `{"case": value}`,
an enum is its name, and bytes hold JSON.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Generator
from enum import Enum
from types import ModuleType, NoneType, SimpleNamespace
from typing import Any, get_args, get_origin

from componentize_py_types import Err
from pydantic_core import from_json
from wit_world.imports import chunking, document_index, inference, language, tool

from ..bindings import types as bindings
from ..csi.errors import CsiError
from ..csi.wire import Json, JsonCsi, dumps
from ..definition import Definition, Kind
from . import handlers

# The bindings say only `int`, and a number out of range would trap.
_RANGES = {"top": range(1 << 8), "integer_type": range(-(1 << 63), 1 << 63)}
_U32 = range(1 << 32)
# On the wire, an event's data is always an object. These events have one field, of this name.
_EVENT_FIELDS = {
    "end": "finish_reason",
    "message_begin": "role",
    "message_end": "finish_reason",
    "reasoning": "content",
    "tool_call": "tool_calls",
    "usage": "usage",
}


def _needs_local_target(feature: str) -> CsiError:
    return CsiError(
        f"{feature} is not part of pharia:skill 0.4, which this skill was built for. "
        "Build it with --target local."
    )


@functools.cache
def _case_name(class_name: str) -> str | None:
    """`tool_call` for `ChatEvent_ToolCall`. A record has none."""
    case = class_name.partition("_")[2].rstrip("_")
    return re.sub(r"(?<!^)(?=[A-Z])", "_", case).lower() or None


def _lower(kind: Any, data: Json, name: str = "request") -> Any:
    """`data` as a value of the bindings' type `kind`. `name` is where it was found."""
    if get_origin(kind) is list:
        return [_lower(get_args(kind)[0], item, name) for item in data]
    if options := get_args(kind):
        if NoneType in options and data is None:
            return None
        options = tuple(option for option in options if option is not NoneType)
        return _lower(options[0], data, name) if len(options) == 1 else _case(options, data, name)
    if dataclasses.is_dataclass(kind):
        return _record(kind, data)
    if issubclass(kind, Enum):
        return kind[data.upper()]
    if kind is bytes:
        return dumps(data).encode()
    if kind is float and isinstance(data, int | float):
        return float(data)
    if not isinstance(data, kind) or (kind is int and data not in _RANGES.get(name, _U32)):
        raise CsiError(f"'{name}' cannot be {data!r}.")
    if kind is str:
        data.encode()  # A lone surrogate raises here, and would trap later.
    return data


def _case(cases: tuple[type, ...], data: Json, name: str) -> Any:
    ((tag, value),) = data.items() if isinstance(data, dict) else [(data, None)]
    for case in cases:
        if _case_name(case.__name__) == tag:
            return case(*(_lower(field.type, value, tag) for field in dataclasses.fields(case)))
    raise _needs_local_target(f"A {tag} as the {name}")


def _record(kind: Any, data: Json) -> Any:
    types = {field.name: field.type for field in dataclasses.fields(kind)}
    for name in data.keys() - types.keys():
        if data[name] is not False and data[name] not in (None, []):
            raise _needs_local_target(f"'{name}' in {kind.__name__}")
    return kind(**{name: _lower(types[name], data.get(name), name) for name in types})


def _lift(value: Any, name: str = "") -> Json:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_lift(item) for item in value]
    if isinstance(value, bytes):
        return value if name == "token" else from_json(value)
    if isinstance(value, Enum):
        return value.name.lower()
    fields = {name: _lift(field, name) for name, field in vars(value).items()}
    if case := _case_name(type(value).__name__):
        return {case: fields.get("value")}
    return fields


def _same(data: Json) -> Json:
    return data


def _chat_request(data: Json) -> Json:
    return {**data, "messages": [_message(**message) for message in data["messages"]]}


def _message(role: str, content: str | None, tool_call_id: str | None, **rest: Json) -> Json:
    if "images" in rest:
        raise _needs_local_target("An image in a message")
    if role == "assistant":
        return {"assistant": {"content": content, **rest}}
    if role == "tool":
        return {"tool": {"content": content, "tool_call_id": tool_call_id or ""}}
    return {"other": {"role": role, "content": content}}


def _chat_response(response: Any) -> Json:
    data = _lift(response)
    return {**data, "message": {"role": "assistant", **data["message"]}}


def _search_request(data: Json) -> Json:
    filters = [
        {"with_all" if kind == "with" else kind: [_condition(**c["metadata"]) for c in conditions]}
        for each in data["filters"]
        for kind, conditions in each.items()
    ]
    return {**data, "filters": filters}


def _condition(field: str, **condition: Json) -> Json:
    if "equal_to" in condition:
        value = condition["equal_to"]
        case = {str: "string_type", int: "integer_type", bool: "boolean_type"}[type(value)]
        condition = {"equal_to": {case: value}}
    return {"field": field, "condition": condition}


def _document(document: Any) -> Json:
    data = _lift(document)
    contents = [{"modality": "text" if "text" in i else "image", **i} for i in data["contents"]]
    return {**data, "contents": contents}


def _invocation(data: Json) -> Json:
    return {"tool_name": data["name"], "arguments": data["arguments"]}


@dataclasses.dataclass(frozen=True)
class _Batch:
    """A function of the bindings, and where its values differ from the wire's."""

    function: Callable[[Any], list[Any]]
    request: Callable[[Json], Json] = _same
    result: Callable[[Any], Json] = _lift

    def __call__(self, body: Json) -> Json:
        kind, _ = self.function.__annotations__.values()
        results = self.function(_lower(kind, [self.request(request) for request in body]))
        return [self.result(result) for result in results]


_CALLS: dict[str, Callable[[Json], Json]] = {
    "complete": _Batch(inference.complete),
    "chat": _Batch(inference.chat, _chat_request, _chat_response),
    "chunk_with_offsets": _Batch(chunking.chunk_with_offsets),
    "select_language": _Batch(language.select_language),
    "search": _Batch(document_index.search, _search_request),
    "documents": _Batch(document_index.documents, result=_document),
    "document_metadata": _Batch(document_index.document_metadata),
    # A result is `Ok` with texts or `Err` with a message, and the wire tells them by their types.
    "invoke_tool": _Batch(tool.invoke_tool, _invocation, lambda result: _lift(result.value)),
    "list_tools": lambda _: _lift(tool.list_tools()),
}


class PhariaCsi(JsonCsi):
    """A failure on the host's side ends the call from outside, and cannot be caught."""

    def _call(self, name: str, body: Json) -> Json:
        if name not in _CALLS:
            raise _needs_local_target(f"csi.{name}")
        return _CALLS[name](body)

    def _events(self, name: str, body: Json) -> Generator[tuple[str, Json], None, None]:
        if name == "chat_stream":
            stream = inference.ChatStream(_lower(inference.ChatRequest, _chat_request(body)))
        else:
            stream = inference.CompletionStream(_lower(inference.CompletionRequest, body))
        with stream:
            while (event := stream.next()) is not None:
                ((case, data),) = _lift(event).items()
                yield case, {_EVENT_FIELDS[case]: data} if case in _EVENT_FIELDS else data


def _generated(value: Any, module: ModuleType) -> Any:
    """A value of `pharia_skill.bindings` as its generated twin in `module`."""
    if not dataclasses.is_dataclass(value):
        return value
    fields = (_generated(field, module) for field in vars(value).values())
    return getattr(module, type(value).__name__)(*fields)


def _exported(module: ModuleType, method: Callable[..., Any], *arguments: object) -> Any:
    try:
        return _generated(method(*arguments), module)
    except bindings.Err as error:
        raise Err(_generated(error.value, module)) from None


def exports(kind: Kind, begin: Callable[[], Definition]) -> dict[str, type]:
    """The class that componentize-py looks for. `begin` gives the skill at the start of a call."""
    host = PhariaCsi()

    # Each world has only its own interfaces.
    if kind == "function":
        from wit_world.exports import skill_handler

        class SkillHandler:
            def run(self, input: bytes) -> Any:
                return _exported(skill_handler, handlers.SkillHandler(host, begin()).run, input)

            def metadata(self) -> Any:
                return _exported(skill_handler, handlers.SkillHandler(host, begin()).metadata)

        return {"SkillHandler": SkillHandler}

    from wit_world.exports import message_stream
    from wit_world.imports import streaming_output

    class MessageStream:
        def run(self, input: bytes, output: Any) -> None:
            def write(item: object) -> None:
                output.write(_generated(item, streaming_output))

            run = handlers.MessageStream(host, begin()).run
            with output:
                _exported(message_stream, run, input, SimpleNamespace(write=write))

    return {"MessageStream": MessageStream}
