"""What a component imports and exports, read from its bytes: the SDK has no wasmtime.

The encoding is that of `design/mvp/Binary.md` in the WebAssembly component model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

_PREAMBLE = b"\0asm\x0d\x00\x01\x00"
_IMPORTS, _EXPORTS = 10, 11
_CORE, _VALUE, _TYPE = 0, 2, 3

_KINDS = {
    "pharia:skill/skill-handler": "function",
    "pharia:skill/message-stream": "message_stream",
    "pharia-local:skill/function-handler": "function",
    "pharia-local:skill/stream-handler": "message_stream",
}


class NotASkill(ValueError):
    """The message completes a sentence such as "x.wasm is no skill: ..."."""


@dataclass(frozen=True)
class Component:
    imports: tuple[str, ...]
    exports: tuple[str, ...]

    @property
    def handler(self) -> str:
        """The interface through which a host runs the skill, with its version."""
        for name in self.exports:
            if name.partition("@")[0] in _KINDS:
                return name
        shown = ", ".join(self.exports[:5]) or "nothing"
        raise NotASkill(f"it exports no skill handler (it exports {shown})")

    @property
    def kind(self) -> str:
        return _KINDS[self.handler.partition("@")[0]]

    @property
    def target(self) -> Literal["local", "pharia"]:
        """The `--target` that it was built for. Only `pharia` links on PhariaEngine."""
        names = (self.handler, *self.imports)
        return "local" if any(name.startswith("pharia-local:") for name in names) else "pharia"


def read_component(content: bytes) -> Component:
    """Raises `NotASkill` unless `content` is a whole component with a skill handler."""
    if not content.startswith(b"\0asm"):
        raise NotASkill("it is not WebAssembly" if content else "it is empty")
    if content[4:8] == b"\x01\0\0\0":
        raise NotASkill("it is a core module, not a component")
    if not content.startswith(_PREAMBLE):
        raise NotASkill("its version of the component format is unknown")
    imports: list[str] = []
    exports: list[str] = []
    reader = _Reader(memoryview(content)[len(_PREAMBLE) :])
    while reader.remaining:
        section, body = reader.byte(), _Reader(reader.take(reader.number()))
        if section == _IMPORTS:
            imports += body.vector(body.imported)
        elif section == _EXPORTS:
            exports += body.vector(body.exported)
    component = Component(tuple(imports), tuple(exports))
    _ = component.handler
    return component


class _Reader:
    def __init__(self, content: memoryview) -> None:
        self.remaining = content

    def take(self, count: int) -> memoryview:
        if count > len(self.remaining):
            raise NotASkill("it is cut off or damaged")
        taken, self.remaining = self.remaining[:count], self.remaining[count:]
        return taken

    def byte(self) -> int:
        return self.take(1)[0]

    def number(self) -> int:
        value = 0
        for shift in range(0, 35, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise NotASkill("it is damaged")

    def vector(self, item: Callable[[], str]) -> list[str]:
        return [item() for _ in range(self.number())]

    def imported(self) -> str:
        name = self._name()
        self._skip_type()
        return name

    def exported(self) -> str:
        name = self._name()
        if self.byte() == _CORE:
            self.byte()
        self.number()
        if self.byte():
            self._skip_type()
        return name

    def _name(self) -> str:
        if self.byte() > 1:
            raise NotASkill("it uses a newer kind of name than this version can read")
        name = str(self.take(self.number()), "utf-8", "replace")
        if not name.isprintable():
            raise NotASkill("it is damaged")
        return name

    def _skip_type(self) -> None:
        sort = self.byte()
        bound = self.byte() if sort in (_CORE, _VALUE, _TYPE) else None
        is_fresh_resource = sort == _TYPE and bound == 1
        if not is_fresh_resource:
            self.number()
