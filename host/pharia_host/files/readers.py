"""Which reader a file gets, for the document index and for `csi.read`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from pharia_skill.csi import File, Text

from ..caller import Caller
from ..calls.operation import HostOperation, needs_no_grant
from ..errors import InvalidRequest
from ..workers.pool import Workers
from .excel import read_excel
from .html import read_html
from .images import is_picture
from .mail import read_mail
from .markdown import read_markdown
from .office import COMPOUND_FILE
from .pdf import read_pdf
from .powerpoint import read_powerpoint
from .scans import read_picture, read_with_scans
from .tables import read_csv
from .text import Encoding, FileContent, MayBeScan, Unreadable, detect_encoding, document_text
from .word import read_word


def _read_plain(data: bytes, encoding: Encoding) -> FileContent:
    if data.startswith(b"{\\rtf"):
        raise Unreadable("it is rich text (RTF); save it as plain text or as .docx")
    return FileContent([Text(document_text(data, encoding))])


_OFFICE = "application/vnd.openxmlformats-officedocument"
_WORD = f"{_OFFICE}.wordprocessingml.document"
_EXCEL = f"{_OFFICE}.spreadsheetml.sheet"
_POWERPOINT = f"{_OFFICE}.presentationml.presentation"
_MAIL = "message/rfc822"
_TEXT_READERS: dict[str, Callable[[bytes, Encoding], FileContent]] = {
    "text/plain": _read_plain,
    "text/markdown": read_markdown,
    "text/html": read_html,
    "text/csv": read_csv,
    "text/tab-separated-values": read_csv,
}
_BINARY_READERS = {
    "application/pdf": read_pdf,
    _WORD: read_word,
    _EXCEL: read_excel,
    _POWERPOINT: read_powerpoint,
}
_MEDIA_TYPES = {
    **dict.fromkeys((".txt", ".text", ".rst"), "text/plain"),
    **dict.fromkeys((".md", ".markdown"), "text/markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "text/html"),
    ".pdf": "application/pdf",
    **dict.fromkeys((".csv", ".tsv"), "text/csv"),
    ".docx": _WORD,
    **dict.fromkeys((".xlsx", ".xlsm"), _EXCEL),
    ".pptx": _POWERPOINT,
    ".eml": _MAIL,
}
RECORD_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (*_MEDIA_TYPES, *RECORD_SUFFIXES)
_AS_IMAGE = " A vision model can read a scan: Message.user(text, images=[file])."


def suffix_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def read_content(
    name: str,
    data: bytes,
    media_type: str = "",
    encoding: str | None = None,
    *,
    reports_guess: bool = True,
) -> FileContent:
    """Reads a file by its suffix, or else by its media type, or else as plain text.

    For a caller that cannot report a guessed encoding, one that is not likely is refused.
    """
    if data.startswith(b"%PDF-"):
        return read_pdf(data)
    if is_picture(data):
        return read_picture(data)
    media_type = _MEDIA_TYPES.get(suffix_of(name), media_type)
    if media_type == _MAIL:
        return read_mail(data, partial(read_content, reports_guess=reports_guess))
    if media_type in _BINARY_READERS:
        return _BINARY_READERS[media_type](data)
    if media_type not in _TEXT_READERS and data.startswith((COMPOUND_FILE, b"PK\x03\x04")):
        raise Unreadable(
            "it is an archive or an office file of another kind; "
            "save it as .docx, .xlsx, .pptx or .pdf, and name it so"
        )
    found = detect_encoding(data, encoding)
    if not (found.likely or reports_guess):
        raise Unreadable("it is not Unicode, and its encoding is unclear; save it as UTF-8")
    content = _TEXT_READERS.get(media_type, _read_plain)(data, found)
    return replace(content, guessed_encoding=found.guess)


def read_pages(name: str, data: bytes) -> list[str]:
    """The text of each page, sheet or slide. A file of any other kind is one page."""
    return read_content(name, data, reports_guess=False).pages()


async def read_file_text(workers: Workers, file: File, caller: Caller) -> list[str]:
    """`read_pages` in a worker, with errors that are worded for a skill."""
    shown = file.name[:200]
    try:
        pages = await read_with_scans(
            workers, f"Reading '{shown}'", read_pages, file.name, file.data, caller=caller
        )
    except Unreadable as cause:
        way_out = _AS_IMAGE if isinstance(cause, MayBeScan) else ""
        raise InvalidRequest(f"'{shown}' cannot be read: {cause}.{way_out}") from None
    if not any(page.strip() for page in pages):
        raise InvalidRequest(f"'{shown}' cannot be read: it holds no text.")
    return pages


OPERATIONS: list[HostOperation[Workers]] = [
    HostOperation(
        "read",
        lambda workers, call, r: read_file_text(workers, r.file, call.caller),
        "documents",
        needs_no_grant,
        result_size=lambda pages: sum(map(len, pages)),
    )
]
