"""A PDF's text, with one item for each page, so that a cursor's `item` tells the page."""

import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from pharia_skill.csi.document_index import Text

from .text import FileContent, MayBeScan, Unreadable

_HIDDEN_WIDGET = 1 << 1
_PASSWORD_FIELD = 1 << 13


def read_pdf(data: bytes) -> FileContent:
    import pypdf

    if b"%PDF-" not in data[:1024]:
        raise Unreadable("it is not a PDF")
    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        pages = [_clean("\n".join([page.extract_text(), *_answers(page)])) for page in reader.pages]
        found = reader.metadata
        fields = {"title": found.title, "author": found.author} if found else {}
    except pypdf.errors.FileNotDecryptedError:
        raise Unreadable("it needs a password; save a copy without one") from None
    except Exception as error:  # On a damaged file, pypdf can fail in any way.
        raise Unreadable(f"it is a damaged PDF ({error or type(error).__name__})") from None
    if not any(pages):
        raise MayBeScan
    named = {
        key: _clean(value) for key, value in fields.items() if isinstance(value, str) and value
    }
    scanned = _with_images(data, [number for number, page in enumerate(pages, 1) if not page])
    return FileContent([Text(page) for page in pages], {**named} or None, scanned_pages=scanned)


def _with_images(data: bytes, numbers: list[int]) -> tuple[int, ...]:
    """PDFium tells what a page draws. pypdf lists its resources, which pages often share."""
    if not numbers:
        return ()
    import pypdfium2

    def has_image(page: Any) -> bool:
        with closing(page):
            return any(True for _ in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))

    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            return tuple(number for number in numbers if has_image(document[number - 1]))
    except pypdfium2.PdfiumError:
        # The other pages were read, and any of these may be a scan.
        return tuple(numbers)


def _answers(page: Any) -> Iterator[str]:
    """What was filled into a form is not part of the page's own text."""
    for annotation in page.annotations or ():
        widget = annotation.get_object()
        if not isinstance(widget, dict) or widget.get("/Subtype") != "/Widget":
            continue
        if _field(widget, "/F", 0) & _HIDDEN_WIDGET or _field(widget, "/Ff", 0) & _PASSWORD_FIELD:
            continue
        value = _field(widget, "/V", "")
        if _field(widget, "/FT", "") == "/Btn":
            # The buttons of a group share its value, and each has a state of its own.
            state = str(widget.get("/AS", value)).removeprefix("/")
            value = "" if state == "Off" else state
        values = value if isinstance(value, list) else [value]
        if answer := ", ".join(item for item in values if isinstance(item, str)).strip():
            label = _field(widget, "/TU", "") or _field(widget, "/T", "")
            yield re.sub("\r\n?", "\n", f"{label}: {answer}" if label else answer)


def _field(widget: Any, key: str, default: Any) -> Any:
    return widget.get_inherited(key) or default


def _clean(text: str) -> str:
    """Fonts map their glyphs to ligatures, to NUL and to halves of surrogate pairs."""
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\0", "")
    return re.sub("[\ufb00-\ufb06]", lambda m: unicodedata.normalize("NFKC", m[0]), text).strip()
