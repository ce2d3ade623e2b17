"""What all request bodies share: how one is read, and the values that several routes take.

Those are tools, response formats and a message's content, each in several spellings.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainValidator, ValidationError

from pharia_skill.csi import File, Message
from pharia_skill.csi.errors import field_path
from pharia_skill.csi.files import from_base64
from pharia_skill.csi.inference import (
    Grammar,
    JsonSchema,
    Logprobs,
    NamedToolChoice,
    ReasoningEffort,
    Regex,
    ResponseFormat,
    Tool,
    ToolChoice,
    TopLogprobs,
)
from pharia_skill.csi.numerals import numeral

from ...errors import InvalidRequest
from ...files.pictures import join_parts
from .errors import BadParameter

Table = dict[str, Any]

# These never change an answer.
_IGNORED = frozenset(
    (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
    )
)
# These would, except at the value that clients send when nobody has set them.
_NEUTRAL: Table = {
    "best_of": 1,
    "chat_template_kwargs": {},
    "ignore_eos": False,
    "logit_bias": {},
    "min_p": 0,
    "min_tokens": 0,
    "modalities": ["text"],
    "repetition_penalty": 1,
    "suffix": "",
    "verbosity": "medium",
}
_EFFORTS = {"none": "minimal", "xhigh": "high", "max": "high"}
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_IMAGE_PARTS = ("image_url", "input_image", "file", "input_file")
_AS_DATA = "This host fetches no address and keeps no files, so send data:TYPE;base64,DATA"


def _parsed(given: object) -> object:
    try:
        return json.loads(given or "{}", parse_float=numeral) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it does not hold JSON ({error})") from None


ParsedArguments = Annotated[Table, BeforeValidator(_parsed)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class BodyPart(BaseModel):
    model_config = ConfigDict(strict=True)


class RequestBody(BodyPart):
    instead: ClassVar[dict[str, str]] = {}
    """For a parameter that is refused, the one that does its job."""

    model: str

    @classmethod
    def read(cls, body: object) -> Self:
        if not isinstance(body, dict):
            raise InvalidRequest("The request body must be a JSON object.")
        given = {name: value for name, value in body.items() if value is not None}
        for name, value in given.items():
            if name not in cls.model_fields and name not in _IGNORED:
                cls._refuse_unless_neutral(name, value)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            cause = fault["msg"].removeprefix("Value error, ")
            if fault["type"] == "model_type":
                cause = "Input should be an object"
            problem = "is missing." if fault["type"] == "missing" else f"is invalid: {cause}."
            raise BadParameter(field_path(fault["loc"]), problem) from None

    @classmethod
    def _refuse_unless_neutral(cls, name: str, value: object) -> None:
        if value != _NEUTRAL.get(name):
            way_out = f"Use '{cls.instead[name]}'." if name in cls.instead else "Leave it out."
            raise BadParameter(name, f"is not supported, and could change the answer. {way_out}")


class SampledBody(RequestBody):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    stream: bool = False

    def sampling(self) -> Table:
        return {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "seed": self.seed,
        }


class FunctionDefinition(BodyPart):
    name: str
    description: str | None = None
    parameters: Table | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def read_effort(effort: Effort | None) -> ReasoningEffort | None:
    return None if effort is None else ReasoningEffort(_EFFORTS.get(effort, effort))


def read_logprobs(top: int | None) -> Logprobs:
    if top is None:
        return "no"
    return TopLogprobs(top) if top else "sampled"


def read_tool_choice(given: Any, tools: list[Tool]) -> tuple[list[Tool] | None, ToolChoice | None]:
    """The tools that are on offer under a `tool_choice`, in either API's spelling of it."""
    if given in (None, "none", "auto", "required"):
        return tools or None, given
    match given:
        case {"type": "allowed_tools", "allowed_tools": dict(allowed)}:
            return _allowed(allowed, tools)
        case {"type": "allowed_tools"}:
            return _allowed(given, tools)
    return tools or None, NamedToolChoice(_function_name(given))


def _allowed(given: Table, tools: list[Tool]) -> tuple[list[Tool] | None, ToolChoice]:
    mode, listed = given.get("mode", "auto"), given.get("tools")
    if mode not in ("auto", "required") or not isinstance(listed, list):
        raise BadParameter("tool_choice", "needs a list of `tools`, and the mode auto or required.")
    names = set(map(_function_name, listed))
    if unknown := names - {tool.name for tool in tools}:
        raise BadParameter("tool_choice", f"allows {min(unknown)!r}, which is not among the tools.")
    return [tool for tool in tools if tool.name in names] or None, mode


def _function_name(given: object) -> str:
    match given:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
        case {"type": "function", "name": str(name)}:
            return name
        case {"type": str(kind)} if kind != "function":
            raise BadParameter("tool_choice", f"asks for {kind!r}. Only functions are supported.")
    raise BadParameter(
        "tool_choice", "must be none, auto, required, a function with its name, or allowed_tools."
    )


def read_constraint(response_format: Table | None, so_args: Table | None) -> ResponseFormat | None:
    if response_format is not None and so_args is not None:
        raise BadParameter("so_args", "and 'response_format' are both set. Give only one.")
    if so_args is not None:
        return _so_args(so_args)
    return read_response_format(response_format or {}, "response_format")


def read_response_format(given: Table, where: str) -> ResponseFormat | None:
    match given.get("type"):
        case None | "text":
            return None
        # With a schema beside it, this is llama-server's spelling of `json_schema`.
        case "json_object" if given.get("schema") is None:
            return "json_object"
        case "json_schema" | "json_object":
            key = "schema" if given.get("json_schema") is None else "json_schema"
            return read_json_schema(f"{where}.json_schema", given.get(key))
        case "regex":
            return Regex(_text(where, given, "regex", "pattern"))
        case "grammar" | "ebnf":
            return Grammar(_text(where, given, "grammar", "ebnf"))
    raise BadParameter(
        f"{where}.type",
        f"is {given['type']!r}. Use text, json_object, json_schema, regex, grammar or ebnf.",
    )


def _so_args(given: Table) -> ResponseFormat | None:
    match given.get("schema_type"):
        case None | "text":
            return None
        case "json_object":
            return "json_object"
        case "json":
            schema = given.get("schema")
            try:
                schema = json.loads(schema) if isinstance(schema, str) else schema
            except (ValueError, RecursionError) as error:
                raise BadParameter("so_args.schema", f"is not valid JSON: {error}.") from None
            return JsonSchema("response", schema=_schema("so_args.schema", schema))
        case "regex":
            return Regex(_text("so_args", given, "schema"))
        case "grammar" | "ebnf":
            return Grammar(_text("so_args", given, "schema"))
    raise BadParameter(
        "so_args.schema_type",
        f"is {given['schema_type']!r}. Use text, json_object, json, regex, ebnf or grammar.",
    )


def read_json_schema(where: str, payload: object) -> JsonSchema:
    """A schema, bare or with its name and description."""
    if not isinstance(payload, dict) or "schema" not in payload:
        return JsonSchema("response", schema=_schema(where, payload))
    name, description = payload.get("name"), payload.get("description")
    return JsonSchema(
        name if isinstance(name, str) else "response",
        description if isinstance(description, str) else None,
        _schema(f"{where}.schema", payload["schema"]),
    )


def _schema(where: str, schema: object) -> Table:
    if not isinstance(schema, dict):
        raise BadParameter(where, "must be a JSON Schema, as an object.")
    return schema


def _text(where: str, given: Table, *keys: str) -> str:
    key = next((key for key in keys if key in given), keys[0])
    text = given.get(key)
    if not isinstance(text, str) or not text:
        raise BadParameter(f"{where}.{key}", "must be a string, and not empty.")
    return text


def _parts(given: object) -> list[str | File] | None:
    if given is None or isinstance(given, str):
        return None if given is None else [given]
    if not isinstance(given, list):
        raise ValueError("Input should be a valid string, or a list of parts")
    return [_part(part, f"part {number}") for number, part in enumerate(given)]


def _part(part: object, name: str) -> str | File:
    match part:
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} | str(url)}:
            if not url.startswith("data:"):
                raise ValueError(f"the image in {name} is no data URL. {_AS_DATA}")
            return _file(name, url)
        case {"type": "file", "file": dict(file)}:
            return _part({**file, "type": "input_file"}, name)
        case {"type": "input_file", "file_data": str(data), **rest}:
            return _file(str(rest.get("filename") or name), data)
        case {"type": str(kind)} if kind in _IMAGE_PARTS:
            raise ValueError(f"{name} holds no data. {_AS_DATA}")
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise ValueError(f"only text, images and PDFs are supported, not {kind!r}")
    raise ValueError("each part must be an object with a `type` and a `text`")


def _file(name: str, data: str) -> File:
    try:
        return File(name, from_base64(data))
    except ValueError:
        raise ValueError(f"the data of {name} is not base64. Send data:TYPE;base64,DATA") from None


def _only_text(given: object) -> object:
    if not isinstance(given, list):
        return given
    text, images = join_parts(_parts(given) or ())
    if images:
        raise ValueError("it can only be text. Put an image into a user's message")
    return text


Parts = Annotated[Sequence[str | File] | None, PlainValidator(_parts)]
PartsAsText = Annotated[str | None, BeforeValidator(_only_text)]


def with_content(message: Message, parts: Parts) -> Message:
    if parts is None:
        return message
    text, images = join_parts(parts)
    return replace(message, content=text, images=images or None)
