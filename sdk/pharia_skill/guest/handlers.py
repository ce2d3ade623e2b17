"""A skill as `pharia:skill` exports it. A decorator adds a subclass to the skill's module."""

from collections.abc import Callable, Generator

from ..bindings.exports.skill_handler import Error_Internal, Error_InvalidInput, SkillMetadata
from ..bindings.imports import streaming_output as wit
from ..bindings.types import Err
from ..csi.csi import Csi
from ..csi.errors import CsiError
from ..csi.wire import Json, JsonCsi, dumps
from ..definition import Definition, Failure
from .output import ItemKind, TextWriter

# A larger `list<u8>` traps on its way out of the component.
LARGEST_OUTPUT = 2_796_202

_ITEMS: dict[ItemKind, Callable[[str], wit.MessageItem]] = {
    "begin": lambda role: wit.MessageItem_MessageBegin(wit.BeginAttributes(role or None)),
    "reasoning": wit.MessageItem_Reasoning,
    "append": wit.MessageItem_MessageAppend,
    "end": lambda payload: wit.MessageItem_MessageEnd(payload.encode() or None),
}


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
