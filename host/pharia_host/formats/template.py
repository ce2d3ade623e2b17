"""A checkpoint's chat template, and the shape in which it wants the turns of a conversation.

It runs in Jinja's sandbox, with what transformers gives it.
"""

import json
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pharia_skill.csi.inference import Tool, ToolCall

from ..errors import InvalidRequest, Unavailable
from ..text.tokenizer import read_config
from .format import ANY_ID, IdShape, to_json

IMAGE = secrets.token_hex(12)
"""Stands for an image in a turn's text. No caller can write it."""
_PROBE = "xyzzy"


class ChatTemplate:
    """Some checkpoints keep a second template, named `tool_use`, for requests with tools."""

    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        plain = sources.get("default") or next(iter(sources.values()))
        self.source = sources.get("tool_use", plain)
        self._plain, self._with_tools = _compile(plain), _compile(self.source)
        self._named_tokens = dict(named_tokens)

    @classmethod
    def find(cls, folder: Path, named_tokens: Mapping[str, str]) -> Self | None:
        """A template in a file of its own wins over one in the tokenizer's config."""
        files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
        files["default"] = folder / "chat_template.jinja"
        sources = {name: file.read_text("utf-8") for name, file in files.items() if file.is_file()}
        if not sources:
            config = read_config(folder, "tokenizer_config.json")
            config |= read_config(folder, "chat_template.json")
            inline = config.get("chat_template") or []
            listed = (
                [{"name": "default", "template": inline}] if isinstance(inline, str) else inline
            )
            sources = {entry["name"]: entry["template"] for entry in listed}
        return cls(sources, named_tokens) if sources else None

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = True,
        **options: object,
    ) -> str:
        """The conversation, by default up to where the assistant's reply begins."""
        template = self._with_tools if tools else self._plain
        messages = [_in_parts(turn, always=self._needs_parts) for turn in messages]
        failures = []
        # A template that was written for tools alone may loop over them even if there are none.
        listings: list[object] = [list(tools)] if tools else [None, []]
        for listed in listings:
            try:
                return template.render(
                    self._named_tokens,
                    messages=list(messages),
                    tools=listed,
                    documents=None,
                    add_generation_prompt=add_generation_prompt,
                    **options,
                )
            except Exception as error:  # A template is a program, and may raise anything.
                failures.append(error)
        raise InvalidRequest(
            f"The model's chat template refuses this conversation: {failures[-1]}"
        ) from failures[-1]

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for images show a turn's text only if it comes as a list of parts."""

        def shows(turn: dict[str, Any]) -> bool:
            try:
                return _PROBE in self._plain.render(self._named_tokens, messages=[turn])
            except Exception:
                return False

        turn = {"role": "user", "content": _PROBE}
        return not shows(turn) and shows(_in_parts(turn, always=True))


def _in_parts(turn: dict[str, Any], *, always: bool) -> dict[str, Any]:
    text = turn.get("content")
    if not isinstance(text, str) or not (always or IMAGE in text):
        return turn
    parts: list[dict[str, str]] = []
    for number, piece in enumerate(text.split(IMAGE)):
        parts += [{"type": "image"}] if number else []
        parts += [{"type": "text", "text": piece}] if piece or not text else []
    return turn | {"content": parts}


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda f: datetime.now().strftime(f)
    )
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise Unavailable(
            f"The model's chat template is broken at line {error.lineno}: {error.message}"
        ) from error


class _Sandbox(ImmutableSandboxedEnvironment):
    """Templates that were written for llama.cpp use a list as a queue."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        queues = isinstance(obj, list) and attr in ("append", "pop")
        return queues or super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks spans for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    listed = list(value) if isinstance(value, Iterator) else value
    return json.dumps(listed, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


Turn = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Conventions:
    """How one template wants a conversation's turns. The defaults are those of transformers."""

    ids: IdShape = ANY_ID
    # The template shows a call's id and not its name, since the id is `functions.NAME:INDEX`.
    named_ids: bool = False
    one_call_per_turn: bool = False
    arguments_as_text: bool = False
    # A turn with nothing but calls has `None` as its content.
    null_content: bool = False
    needs_reasoning: bool = False
    # Beside calls, it takes reasoning or content but not both.
    joins_reasoning: bool = False

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        turns = _with_named_ids(turns) if self.named_ids else turns
        return [self._adapt(turn) if turn["role"] == "assistant" else turn for turn in turns]

    def _adapt(self, turn: Turn) -> Turn:
        turn = dict.fromkeys(REASONING_KEYS if self.needs_reasoning else (), "") | turn
        if not (calls := turn.get("tool_calls")):
            return turn
        if self.joins_reasoning and turn["content"] and (reasoning := turn.get("reasoning")):
            turn |= dict.fromkeys(REASONING_KEYS, f"{reasoning}\n\n{turn['content']}")
            turn["content"] = ""
        if self.null_content:
            turn["content"] = turn["content"] or None
        if self.arguments_as_text:
            turn["tool_calls"] = [
                call | {"function": function | {"arguments": to_json(function["arguments"])}}
                for call in calls
                for function in [call["function"]]
            ]
        return turn


def call_entry(call: ToolCall) -> Turn:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def tool_entry(tool: Tool) -> Turn:
    parameters = tool.input_schema or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _with_named_ids(turns: list[Turn]) -> list[Turn]:
    calls = (call for turn in turns for call in turn.get("tool_calls", ()))
    ids = {c["id"]: f"functions.{c['function']['name']}:{at}" for at, c in enumerate(calls)}
    renamed = []
    for turn in turns:
        if "tool_calls" in turn:
            turn = turn | {"tool_calls": [c | {"id": ids[c["id"]]} for c in turn["tool_calls"]]}
        elif turn.get("tool_call_id") in ids:
            turn = turn | {"tool_call_id": ids[turn["tool_call_id"]]}
        renamed.append(turn)
    return renamed
