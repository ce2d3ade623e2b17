"""Tells a skill's `extract` and `decide` calls apart, and reads what a request is about.

The host sees only requests, so a call is known by what stays the same from one input to the next:
the alias that it asks, and its schema or its questions.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel

from pharia_skill.csi import ChatRequest, DecisionRequest, JsonSchema, Message, Role
from pharia_skill.csi.extraction import PART, REJECTED
from pharia_skill.csi.subschemas import SchemaPlace, list_at, table_at
from pharia_skill.csi.wire.decisions import as_text, encode_request

from ..constraints.json.cursor import pointer_to

Request = ChatRequest | DecisionRequest

_UNNAMED = "question"
_MOST_FIELDS = 256
_LEVELS = ("0", "1", "2", "3", "4", "5", "6", "7", "8", "9")


@dataclass(frozen=True)
class Option:
    """`value` is the field's JSON value or, for a question, the key in its `criteria`."""

    value: Any
    description: str | None = None


class Signature(BaseModel, frozen=True):
    """A field is named by its JSON pointer, and so is a question: `/intent`."""

    kind: Literal["extract", "decide"]
    model: str
    """The alias."""
    name: str
    """Of the schema, or of the questions."""
    asked: dict[str, Any]
    """The schema, or the questions by name."""

    @cached_property
    def key(self) -> str:
        """Equal for all requests of one call."""
        text = json.dumps([self.kind, self.model, self.asked], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @cached_property
    def fields(self) -> dict[str, str]:
        """The name of each field or question, by its pointer. A bare value has the empty one."""
        names = self.asked if self.kind == "decide" else SchemaPlace.of(self.asked).names
        return {pointer_to("", name): name for name in names} or {"": self.name}

    @cached_property
    def choices(self) -> dict[str, list[Option]]:
        """The options of the fields that a head can learn."""
        if self.kind == "decide":
            return {at: _criteria(self.asked[name]) for at, name in self.fields.items()}
        root = SchemaPlace.of(self.asked)
        if len(self.fields) > _MOST_FIELDS:
            return {}
        # Of a union of objects, the fields depend on one another.
        if root.names and any({"anyOf", "oneOf", "if"} & part.keys() for part in root.parts):
            return {}
        found = {
            at: _options(root.member(name) if at else root) for at, name in self.fields.items()
        }
        return {at: options for at, options in found.items() if options}

    @property
    def lone_type(self) -> str | None:
        """The type of a question that is asked alone, and so has no name."""
        is_lone = self.kind == "decide" and self.asked.keys() == {_UNNAMED}
        return self.asked[_UNNAMED]["type"] if is_lone else None

    def resembles(self, other: "Signature") -> bool:
        """Whether `other` looks like this call after an edit, rather than like another call."""
        if self.kind != other.kind:
            return False
        if self.kind == "extract":
            if "" in self.fields or "" in other.fields:
                # All lists are called `list`, and all literals `Literal`.
                return self.name == other.name and bool(_words(self) & _words(other))
            return self.name == other.name or self.fields.keys() == other.fields.keys()
        if self.asked.keys() & other.asked.keys() - {_UNNAMED}:
            return True
        return bool(_words(self) & _words(other))

    def __str__(self) -> str:
        return f"{self.kind}('{self.model}', {self.name})"


def signature_of(request: Request) -> Signature | None:
    """`None` for a chat that is no extraction."""
    if isinstance(request, DecisionRequest):
        questions = json.loads(json.dumps(encode_request(request)["questions"]))
        name = ", ".join(questions)
        return Signature(kind="decide", model=request.model, name=name, asked=questions)
    wanted = request.params.response_format
    if not isinstance(wanted, JsonSchema) or not wanted.schema or request.params.tools:
        return None
    if whole_of(request):
        return None
    return Signature(kind="extract", model=request.model, name=wanted.name, asked=wanted.schema)


def whole_of(request: Request) -> str | None:
    """The schema's name, if this asks a part of a long document, which is unlike any case."""
    wanted = request.params.response_format if isinstance(request, ChatRequest) else None
    if isinstance(wanted, JsonSchema) and wanted.name.endswith(PART):
        return wanted.name.removesuffix(PART)
    return None


def text_of(request: Request) -> str:
    """What the request is about, without the skill's instructions, examples and objections."""
    if isinstance(request, DecisionRequest):
        return as_text(request.state)
    prompt, said = _prompt_and_text(request)
    return "\n\n".join(message.content for message in said or prompt if message.content)


def prompt_of(request: Request) -> str:
    """A digest of the instructions and examples. Those of a decision are in its signature."""
    prompt = _prompt_and_text(request)[0] if isinstance(request, ChatRequest) else []
    # A set in an example's answer is spelt in another order by each process.
    text = json.dumps([sorted(m.content or "") if _is_answer(m) else m.content for m in prompt])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _prompt_and_text(request: ChatRequest) -> tuple[list[Message], list[Message]]:
    messages = request.messages[: len(request.messages) - 2 * rejections(request)]
    start = max((n + 1 for n, message in enumerate(messages) if _is_answer(message)), default=0)
    prompt, said = list(messages[:start]), list[Message]()
    for message in messages[start:]:
        (prompt if message.role in (Role.System, Role.Developer) else said).append(message)
    return prompt, said


def rejections(request: ChatRequest) -> int:
    """How many answers the skill's validators have turned down before this attempt."""
    count, messages = 0, request.messages
    while len(messages) > 2 * count + 2:
        answer, objection = messages[-2 * count - 2], messages[-2 * count - 1]
        if answer.role != Role.Assistant or not (objection.content or "").startswith(REJECTED):
            break
        count += 1
    return count


def _is_answer(message: Message) -> bool:
    """Unlike a turn of a conversation, an example's answer is JSON."""
    text = message.content or ""
    return message.role == Role.Assistant and (
        text.startswith(("{", "[", '"')) or text in ("true", "false", "null") or text.isdigit()
    )


def _criteria(question: Mapping[str, Any]) -> list[Option]:
    given = question["criteria"]
    described = given if isinstance(given, dict) else dict(zip(_LEVELS, given, strict=False))
    return [Option(key, None if text is None else as_text(text)) for key, text in described.items()]


def _options(place: SchemaPlace) -> list[Option]:
    """Empty unless the schema lists every value that it allows."""
    options: dict[str, Option] = {}
    for part in place.parts:
        if "const" in part or "enum" in part:
            values = list_at(part, "enum") or [part.get("const")]
        elif part.get("type") in ("boolean", "null"):
            values = [False, True] if part["type"] == "boolean" else [None]
        elif part.keys() & {"$ref", "anyOf", "oneOf"} and "allOf" not in part:
            continue
        else:
            return []
        description = part.get("description") if len(values) == 1 else None
        options |= {json.dumps(value): Option(value, description) for value in values}
    return list(options.values())


def _words(signature: Signature) -> set[str]:
    """What marks a call that has no name of its own: its wording, its options or its classes."""
    if signature.kind == "extract":
        values = {json.dumps(option.value) for option in signature.choices.get("", ())}
        return set(table_at(signature.asked, "$defs")) | values - {"null", "true", "false"}
    words = {as_text(question["instructions"]) for question in signature.asked.values()}
    picks = [question for question in signature.asked.values() if question["type"] == "choice"]
    return words | {as_text(sorted(question["criteria"])) for question in picks}
