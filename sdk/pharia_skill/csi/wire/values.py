"""Values to and from JSON. Field names are the wire's names; only the exceptions are written."""

import base64
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypeVar, get_args

from pydantic import TypeAdapter, ValidationError

from ..document_index import (
    FilterCondition,
    MetadataFilter,
    SearchFilter,
    SearchRequest,
    With,
    WithOneOf,
    Without,
)
from ..errors import CsiError, describe
from ..files import File, encode_file
from ..http import HttpRequest, HttpResponse
from ..inference.tool import InvokeRequest, Tool
from ..inference.types import (
    Assessment,
    ChatRequest,
    ChatResponse,
    CompletionRequest,
    Grammar,
    JsonSchema,
    Message,
    NamedToolChoice,
    Regex,
    ToolCall,
)
from ..numerals import dumps as dumps
from ..numerals import numeral

Json = Any
Value = TypeVar("Value")


class WireError(CsiError):
    """The JSON does not have the shape of the value that it stands for."""


def encode(value: object) -> Json:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    if special := _ENCODERS.get(type(value)):
        return special(value)
    return fields(value) if dataclasses.is_dataclass(value) else value


def fields(value: Any) -> dict[str, Json]:
    return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}


def decode(kind: type[Value], data: Json) -> Value:
    try:
        if prepare := _PREPARERS.get(kind):
            data = prepare(data)
        value: Value = adapter(kind).validate_python(data)
    except ValidationError as error:
        raise WireError(f"Invalid {kind.__name__}: {describe(error)}") from None
    except KeyError as error:
        raise WireError(f"Invalid {kind.__name__}: {error} is missing or unknown") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise WireError(f"Invalid {kind.__name__}: a part has the wrong shape ({error})") from None
    return value


adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def _snake(kind: type) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", kind.__name__).lower()


_FILTERS = {_snake(kind): kind for kind in get_args(SearchFilter)}
_CONDITIONS = {_snake(kind): kind for kind in get_args(FilterCondition)}


def _encode_filter(value: SearchFilter) -> Json:
    return {_snake(type(value)): encode(value.value)}


def _encode_condition(value: MetadataFilter) -> Json:
    condition = {_snake(type(value.condition)): encode(value.condition.value)}
    return {"metadata": {"field": value.field, **condition}}


def _encode_search(request: SearchRequest) -> Json:
    """A plain semantic search has exactly the fields that Pharia's has."""
    usual = (("mode", "semantic"), ("rerank", None))
    return dict(field for field in fields(request).items() if field not in usual)


def _encode_response(response: ChatResponse) -> Json:
    """A reply that was not assessed has exactly the fields that Pharia's has."""
    unsaid = [name for name in ("confidence", "closed") if not getattr(response, name)]
    return {name: value for name, value in _encode_sure(response).items() if name not in unsaid}


def _encode_sure(reply: ChatResponse | Assessment) -> Json:
    """Only a call that was tuned to a target says whether it is sure."""
    unsaid = ("sure", "unsure") if reply.sure is None else ()
    return {name: value for name, value in fields(reply).items() if name not in unsaid}


def _encode_message(message: Message) -> Json:
    """One with no images has exactly the fields that Pharia's has."""
    return {name: value for name, value in fields(message).items() if value or name != "images"}


def _encode_body(message: HttpRequest | HttpResponse) -> Json:
    """A body is `text` where it is UTF-8, so that a recording can be read, and else `base64`."""
    data = fields(dataclasses.replace(message, content=b""))
    del data["content"]
    try:
        return {**data, "text": message.content.decode()}
    except UnicodeDecodeError:
        return {**data, "base64": base64.b64encode(message.content).decode()}


_ENCODERS: dict[type, Callable[[Any], Json]] = {
    bytes: list,
    datetime: datetime.isoformat,
    File: encode_file,
    Tool: lambda tool: {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    },
    Message: _encode_message,
    ChatResponse: _encode_response,
    Assessment: _encode_sure,
    ToolCall: lambda call: {**fields(call), "arguments": dumps(call.arguments)},
    NamedToolChoice: lambda choice: {"named": choice.name},
    JsonSchema: lambda shape: {"json_schema": fields(shape)},
    Regex: lambda shape: {"regex": shape.pattern},
    Grammar: lambda shape: {"grammar": shape.grammar},
    InvokeRequest: lambda request: {
        "name": request.name,
        "arguments": [{"name": name, "value": value} for name, value in request.arguments.items()],
    },
    HttpRequest: _encode_body,
    HttpResponse: _encode_body,
    SearchRequest: _encode_search,
    With: _encode_filter,
    WithOneOf: _encode_filter,
    Without: _encode_filter,
    MetadataFilter: _encode_condition,
}


def _message(data: Json) -> Json:
    calls = data.get("tool_calls")
    return {"content": None, **data, "tool_calls": calls and [_call(call) for call in calls]}


def _call(data: Json) -> Json:
    given = data["arguments"]
    arguments = json.loads(given or "{}", parse_float=numeral) if isinstance(given, str) else given
    return {**data, "arguments": arguments}


def _params(data: Json) -> Json:
    """Unwrap what the wire tags. The untagged spellings are accepted as they are."""
    params = dict(data.get("params") or {})
    match params.get("tool_choice"):
        case {"named": name}:
            params["tool_choice"] = NamedToolChoice(name)
    match params.get("response_format"):
        case {"json_schema": shape}:
            params["response_format"] = adapter(JsonSchema).validate_python(shape)
        case {"regex": pattern}:
            params["response_format"] = Regex(pattern)
    return {**data, "params": params}


def _filter(data: Json) -> Json:
    ((kind, conditions),) = data.items()
    return _FILTERS[kind]([_condition(**condition["metadata"]) for condition in conditions])


def _condition(field: str, **given: Json) -> MetadataFilter:
    ((kind, value),) = given.items()
    return MetadataFilter(field, _CONDITIONS[kind](value))


def _invocation(data: Mapping[str, Json]) -> Json:
    return {**data, "arguments": {given["name"]: given["value"] for given in data["arguments"]}}


def _body(data: Json) -> Json:
    if "base64" in data:
        return {**data, "content": base64.b64decode(data["base64"], validate=True)}
    return {**data, "content": data.get("text", "").encode()}


_PREPARERS: dict[type, Callable[[Json], Json]] = {
    CompletionRequest: _params,
    ChatRequest: lambda data: {**_params(data), "messages": list(map(_message, data["messages"]))},
    ChatResponse: lambda data: {**data, "message": _message(data["message"])},
    SearchRequest: lambda data: {**data, "filters": list(map(_filter, data.get("filters") or []))},
    InvokeRequest: _invocation,
    HttpRequest: _body,
    HttpResponse: _body,
}
