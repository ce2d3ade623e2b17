"""A skill as `pharia:skill` exports it, and the writer of a streaming skill.

A decorator adds a subclass of a handler to the skill's module.
"""

from collections.abc import Callable, Generator
from typing import Any, Literal

from pydantic import BaseModel

from ..bindings.exports.skill_handler import Error_Internal, Error_InvalidInput, SkillMetadata
from ..bindings.imports import streaming_output as wit
from ..bindings.types import Err
from ..csi.csi import Csi
from ..csi.errors import CsiError
from ..csi.wire import Json, JsonCsi, dumps
from ..definition import Definition, Failure
from ..message_stream.writer import (
    MessageAppend,
    MessageBegin,
    MessageEnd,
    MessageItem,
    MessageWriter,
    Reasoning,
)

ItemKind = Literal["begin", "reasoning", "append", "end"]
# A larger `list<u8>` traps on its way out of the component.
LARGEST_OUTPUT = 2_796_202
_ITEMS: dict[ItemKind, Callable[[str], wit.MessageItem]] = {
    "begin": lambda role: wit.MessageItem_MessageBegin(wit.BeginAttributes(role or None)),
    "reasoning": wit.MessageItem_Reasoning,
    "append": wit.MessageItem_MessageAppend,
    "end": lambda payload: wit.MessageItem_MessageEnd(payload.encode() or None),
}


class TextWriter(MessageWriter[Any]):
    """Sends each item as a kind and a text. A missing role or payload is an empty text."""

    def __init__(self, send: Callable[[ItemKind, str], None]) -> None:
        self._send = send

    def append_to_message(self, text: str) -> None:
        # This runs for every token, so it builds no item.
        self._send("append", _text(text))

    def write(self, item: MessageItem[Any]) -> None:
        if isinstance(item, MessageAppend):
            self.append_to_message(item.text)
        elif isinstance(item, Reasoning):
            self._send("reasoning", _text(item.content))
        elif isinstance(item, MessageBegin):
            self._send("begin", _text(item.role or ""))
        elif isinstance(item, MessageEnd):
            self._send("end", _payload(item.payload))
        else:
            raise TypeError(
                f"A writer takes the items of pharia_skill.message_stream, not {item!r}."
            )


def _text(value: object) -> str:
    """Raise here what would trap at the component's boundary."""
    if not isinstance(value, str):
        raise TypeError(f"A writer takes text, not {type(value).__name__}.")
    value.encode()
    return value


def _payload(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, BaseModel):
        raise TypeError(f"A payload must be a pydantic model or None, not {type(value).__name__}.")
    return value.model_dump_json()


class NoHost(JsonCsi):
    def _call(self, name: str, body: Json) -> Json:
        raise CsiError(f"There is no host here to answer '{name}'. Pass the skill a Csi.")

    def _events(self, name: str, body: Json) -> Generator[tuple[str, Json], None, None]:
        yield self._call(name, body)


class _Handler:
    definition: Definition

    def __init__(self, csi: Csi | None = None, definition: Definition | None = None) -> None:
        self._csi = csi or NoHost()
        self.definition = definition or self.definition

    def _run(self, input: bytes, *writer: TextWriter) -> str:
        try:
            return self.definition.run(input, self._csi, *writer)
        except Failure as failure:
            error = Error_InvalidInput if failure.kind == "invalid_input" else Error_Internal
            raise Err(error(failure.traceback)) from None


class SkillHandler(_Handler):
    def run(self, input: bytes) -> bytes:
        output = self._run(input).encode()
        if len(output) > LARGEST_OUTPUT:
            raise Err(
                Error_Internal(
                    f"The output has {len(output):,} bytes, and a skill built with --target pharia "
                    f"can return {LARGEST_OUTPUT:,}. Build it with --target local."
                )
            )
        return output

    def metadata(self) -> SkillMetadata:
        metadata = self.definition.metadata
        return SkillMetadata(
            metadata["description"],
            dumps(metadata["input_schema"]).encode(),
            dumps(metadata["output_schema"]).encode(),
        )


class MessageStream(_Handler):
    def run(self, input: bytes, output: wit.StreamOutput) -> None:
        self._run(input, TextWriter(lambda kind, text: output.write(_ITEMS[kind](text))))
