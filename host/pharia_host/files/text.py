"""Bytes to text, and what every reader returns or raises."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import chardet

from pharia_skill.csi.document_index import Document, DocumentPath, JsonSerializable, Modality, Text

from ..errors import InvalidRequest

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What a terminal takes for a colour, a cursor's move, a window's title or a link.
_COLOUR_CODE = re.compile(r"(?:\x1b\(B)?\x1b\[[0-9;:?]*[A-Za-z]|\x1b\][^\a\x1b\n]*(?:\a|\x1b\\)")
_SAMPLE_HEAD, _SAMPLE = 64 << 10, 256 << 10


class Unreadable(InvalidRequest):
    """The message is a cause in lower case, to follow the file's name."""


class MayBeScan(Unreadable):
    """The file holds no text, but may show some."""

    def __init__(self, ocr: str = "") -> None:
        super().__init__(f"it holds no text, and {ocr}" if ocr else "it holds no text")


@dataclass(frozen=True)
class FileContent:
    """`guessed_encoding` is set if the file is not Unicode, and nobody said what it is."""

    items: Sequence[Modality]
    metadata: JsonSerializable = None
    guessed_encoding: str | None = field(default=None, compare=False)
    scanned_pages: Sequence[int] = ()
    """The numbers, from 1, of the pages with an image in which no text was read."""
    why_unread: str = ""
    """Why OCR could not run on those."""

    def pages(self) -> list[str]:
        pages = [item.text for item in self.items if isinstance(item, Text)]
        why = self.why_unread and f"[OCR did not run: {self.why_unread}.]"
        for number in self.scanned_pages:
            lines = pages[number - 1], why, f"[Page {number} is an image with no text.]"
            pages[number - 1] = "\n".join(filter(None, lines))
        return pages

    def document(self, namespace: str, collection: str, name: str) -> Document:
        return Document(DocumentPath(namespace, collection, name), list(self.items), self.metadata)


@dataclass(frozen=True)
class Encoding:
    """`guess` repeats the name if it may be wrong, which the user must then be told."""

    name: str
    guess: str | None
    likely: bool


def detect_encoding(data: bytes, given: str | None = None) -> Encoding:
    """`given` is for text that is not Unicode, so that it serves a folder that has both."""
    if b"\x1b[" in data and b"\0" not in data:
        # So many control characters would pass for a binary file.
        data = re.sub(_COLOUR_CODE.pattern.encode(), b"", data) or b" "
    try:
        found = chardet.detect(
            data,
            max_bytes=len(data) + 1,
            encoding_era=chardet.EncodingEra.ALL if given else chardet.EncodingEra.MODERN_WEB,
            include_encodings=(*_UNICODE, given) if given else None,
            no_match_encoding=given,
            prefer_superset=True,
        )
    except ValueError:
        raise Unreadable(f"there is no encoding called {str(given)[:80]!r}") from None
    if (name := found["encoding"]) is None:
        raise Unreadable("it is not text")
    if given or name.lower().startswith("utf") or (data.isascii() and found["confidence"] == 1):
        return Encoding(name, None, True)
    return Encoding(name, name, found["confidence"] > chardet.MINIMUM_THRESHOLD)


def decode_text(data: bytes, encoding: Encoding) -> str:
    """The text without its byte order mark, and with `\\n` for line ends."""
    try:
        text = data.decode(encoding.name).lstrip("\ufeff")
    except ValueError as error:
        raise Unreadable(f"it is not valid {encoding.name} ({error})") from None
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def document_text(data: bytes, encoding: Encoding) -> str:
    """`decode_text` for a document, which must have some text and loses what nobody would see."""
    # Files that were joined have a byte order mark at each seam, and DOS ends one with Ctrl-Z.
    text = re.sub("(?m)^\ufeff+", "", decode_text(data, encoding))
    text = _COLOUR_CODE.sub("", text.removesuffix("\x1a"))
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise Unreadable(f"line {line} holds a NUL byte, so it is damaged or not text")
    if not text.strip():
        # A failed export leaves such a file, and must not wipe out the stored document.
        raise Unreadable("it is empty")
    return text


def sample_of(path: Path) -> bytes:
    """Enough of a large file for `detect_encoding`, even if its first accent comes very late."""
    sample = bytearray()
    with path.open("rb") as file:
        for line in iter(partial(file.readline, _SAMPLE_HEAD), b""):
            if len(sample) < _SAMPLE_HEAD or not line.isascii():
                sample += line
            if len(sample) > _SAMPLE:
                break
    return bytes(sample)


def read_lines(path: Path, encoding: Encoding, longest: int) -> Iterator[str]:
    """The lines of a file of any size. One that is longer than `longest` comes in pieces.

    Bytes that are no text become lone surrogates, so that they spoil only their own line.
    """
    try:
        with path.open(encoding=encoding.name, errors="surrogateescape") as file:
            for line in iter(partial(file.readline, longest), ""):
                # A line that was cut keeps its length, by which the caller knows.
                yield line.lstrip("\ufeff") if len(line) < longest else line
    except UnicodeError as error:
        raise Unreadable(f"it is not valid {encoding.name} ({error})") from None
