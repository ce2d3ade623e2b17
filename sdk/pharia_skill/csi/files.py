"""Files that a skill takes, returns, reads or shows to a model."""

import base64
import binascii
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, PlainSerializer, WithJsonSchema, model_validator
from pydantic.dataclasses import dataclass

from .errors import CsiError

HELD = "held:"
"""Begins a file's `data` in JSON if the host holds the bytes, and this is a reference to them."""

TAKE_HELD_FILES = ("read", "render", "locate", "chat")
"""The operations that take references. In others, a file may outlast the call."""

fetch_held: ContextVar[Callable[[str], bytes] | None] = ContextVar("fetch_held", default=None)
"""Gives the bytes of a reference. It is set only inside a component."""

by_reference: ContextVar[bool] = ContextVar("by_reference", default=False)
"""Whether JSON is being written that the host reads at once. A reference ends with its call."""


def from_base64(text: str) -> bytes:
    """Takes what tools really write: wrapped lines, either alphabet, no padding, or a data URL."""
    if text.startswith("data:"):
        text = text.partition(";base64,")[2] or text
    with suppress(ValueError):  # The usual spelling needs no copies.
        return binascii.a2b_base64(text, strict_mode=True)
    text = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ValueError("it must be the file's bytes in base64") from None


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


_Data = Annotated[
    bytes,
    BeforeValidator(lambda given: from_base64(given) if isinstance(given, str) else given),
    PlainSerializer(to_base64, return_type=str, when_used="json"),
    WithJsonSchema({"type": "string", "contentEncoding": "base64"}),
]


@dataclass(frozen=True, config=ConfigDict(json_schema_extra={"format": "file"}))
class File:
    """A file's name, with its extension, and its bytes. In JSON, `data` is base64."""

    name: str
    data: _Data = field(repr=False)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        path = Path(path).expanduser()
        # A name that is not UTF-8 has lone surrogates, which JSON cannot hold.
        return cls(os.fsencode(path.name).decode(errors="replace"), path.read_bytes())

    @model_validator(mode="wrap")
    @classmethod
    def _from_reference(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        data = given.get("data") if isinstance(given, dict) else None
        if not (isinstance(data, str) and data.startswith(HELD) and (fetch := fetch_held.get())):
            return validate(given)
        if cls is not File:  # A subclass's validators may look at the bytes.
            return validate({**given, "data": fetch(data)})
        file = validate({**given, "data": b""})
        del vars(file)["data"]
        vars(file)["_reference"] = data
        return file

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """A held file's bytes enter the skill when it first asks for them."""
            if name == "data" and "_reference" in vars(self):
                vars(self)["data"] = fetch_held.get()(self._reference)
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, object]:
        """A pickle may outlast the call, and a reference does not."""
        data = self.data
        return {k: v for k, v in vars(self).items() if k != "_reference"} | {"data": data}


def encode_file(file: File) -> dict[str, str]:
    reference = by_reference.get() and vars(file).get("_reference")
    return {"name": file.name, "data": reference or to_base64(file.data)}


@dataclass
class FileRequest:
    """Asks for each page of a file: as text from `read`, or as a picture from `render`."""

    file: File


class NoTextError(CsiError):
    """The file is sound, but has no text that the host can read. A vision model may see some."""


def no_text(file: File) -> str:
    """How a host begins a `NoTextError`. Of an error, only the message reaches a component."""
    return f"'{file.name[:200]}' cannot be read: it holds no text"


@dataclass
class LocateRequest:
    """Asks where `text` is shown. `page` and `start` say which of several repeats is meant."""

    file: File
    text: str
    page: int | None = None
    start: int | None = None


@dataclass(frozen=True)
class Box:
    """A rectangle on the picture of a page, which is counted from 0.

    Its edges are shares of the page's width and height, from the top left corner.
    """

    page: int
    left: float
    top: float
    right: float
    bottom: float
