"""Bytes to text, in the encodings that editors and Windows tools save."""

import codecs
import re
from contextlib import suppress

from .content import Unreadable

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Labels that are often wrong, or that the bytes themselves tell apart.
_SELF_EVIDENT = ("utf", "ascii", "iso8859-1$", "cp1252")
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")


def decode(data: bytes, declared: str | None = None) -> str:
    """Text with `\\n` for line ends. `declared` is the charset that its author named."""
    # Files that were joined have a byte order mark at each seam, and DOS ends one with Ctrl-Z.
    text = re.sub("(?m)^\ufeff+", "", re.sub("\r{0,2}\n|\r", "\n", _characters(data, declared)))
    text = _COLOUR_CODE.sub("", text.removesuffix("\x1a"))
    if len(_CONTROL.findall(text)) > 2 + len(text) // 50:
        raise Unreadable("it is not text; save it as text, Markdown, HTML or PDF")
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise Unreadable(f"line {line} holds a NUL byte, so it is damaged or not text")
    if not text.strip():
        # A failed export leaves such a file, and must not wipe out the stored document.
        raise Unreadable("it is empty")
    return text


def _characters(data: bytes, declared: str | None) -> str:
    if wide := _wide_encoding(data):
        try:
            return data.decode(wide)
        except UnicodeDecodeError as error:
            raise Unreadable(
                f"it looks like {wide}, but is damaged at byte {error.start}"
            ) from None
    with suppress(UnicodeDecodeError):
        return data.decode()
    with suppress(LookupError, ValueError):
        if declared and not re.match("|".join(_SELF_EVIDENT), codecs.lookup(declared).name):
            return data.decode(declared)
    text = data.decode(errors="surrogateescape")
    stray = len(_ESCAPED_BYTE.findall(text))
    if len(text) - len(text.encode("ascii", "ignore")) >= 2 * stray:
        # Mostly UTF-8, with something pasted in from a Windows program.
        return _ESCAPED_BYTE.sub(lambda byte: _windows_1252(ord(byte[0]) - 0xDC00), text)
    # Western text has an accent here and there. Other scripts have whole words above ASCII.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", data)))
    if b"\0" not in data and in_runs > max(8, len(re.findall(rb"[\x80-\xff]", data)) / 3):
        raise Unreadable("it is not UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return data.decode("latin-1").translate({b: _windows_1252(b) for b in range(0x80, 0xA0)})


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by its ASCII characters, which have a zero byte on one side.
    sample = data[:4096]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(1, len(sample) // 20, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _windows_1252(byte: int) -> str:
    return bytes([byte]).decode("cp1252", errors="replace")
