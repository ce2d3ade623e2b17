"""A PDF's text, with one item for each page, so that a cursor's `item` tells the page."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from pharia_skill.csi.document_index import Text

from ..layout.page import Page
from ..layout.spans import Glyph
from ..scans import no_text, recognised
from ..text import FileContent, MayBeScan, Unreadable
from .annotations import embedded_files, read_annotations, struck_out
from .sheet import UNKNOWN, Sheet, holds


def read_pdf(data: bytes) -> FileContent:
    texts, unread = [], {}
    with _opened(data) as document:
        for number in range(len(document)):
            page, problem = _read_page(document, data, number)
            texts.append(page.text)
            if problem is not None:
                unread[number + 1] = problem
        files = embedded_files(document)
        found = {key.lower(): document.get_metadata_value(key) for key in ("Title", "Author")}
    problem = next(filter(None, unread.values()), "")
    # A scanner's stamp on each page is not the document's text.
    if all(not text or (n in unread and len(text) < 60) for n, text in enumerate(texts, 1)):
        raise no_text(problem) if unread else MayBeScan
    texts[0] = "\n".join(filter(None, [texts[0], *files]))
    named = {key: value.replace("\0", "").strip() for key, value in found.items() if value}
    return FileContent([*map(Text, texts)], {**named} or None, None, tuple(unread), problem)


def pdf_pages(data: bytes, only: int | None) -> Iterator[tuple[int, Page]]:
    with _opened(data) as document:
        for number in (number for number in range(len(document)) if only in (None, number)):
            yield number, _read_page(document, data, number)[0]


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    import pypdfium2
    from pypdfium2 import raw

    if b"%PDF-" not in data[:1024]:
        raise Unreadable("it is not a PDF")
    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            # `init_forms` would pass over fields that the document does not list.
            settings = raw.FPDF_FORMFILLINFO(version=2)
            fields = raw.FPDFDOC_InitFormFillEnvironment(document, settings)
            document.fields = fields
            try:
                yield document
            finally:
                raw.FPDFDOC_ExitFormFillEnvironment(fields)
    except pypdfium2.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise Unreadable("it needs a password; save a copy without one") from None
        raise Unreadable(f"it is a damaged PDF ({str(error).rstrip('.')})") from None


def _read_page(document: Any, data: bytes, number: int) -> tuple[Page, str | None]:
    """The page, and why a scan on it was not read. That is empty if OCR found no text."""
    with closing(document[number]) as page:
        sheet, problem = Sheet(page), None
        glyphs = sheet.with_strikes(sheet.with_rules(list(sheet.glyphs())), struck_out(sheet))
        # Some fonts do not say which characters their glyphs are.
        is_garbled = 3 * sum(glyph.text == UNKNOWN for glyph in glyphs) > len(glyphs)
        glyphs = [] if is_garbled else glyphs
        if is_scan := is_garbled or sheet.is_scan(glyphs):
            try:
                seen = recognised(data, number, with_text=is_garbled, width=sheet.size[0])
                glyphs += _not_among(seen, glyphs)
                problem = None if glyphs else ""
            except Unreadable as cause:
                problem = str(cause)
        typed, notes = read_annotations(sheet, document.fields, glyphs)
        notes += ["[Picture]"] * (not is_scan and sheet.has_figure())
    return Page(glyphs + typed, notes), problem


def _not_among(seen: list[list[Glyph]], written: list[Glyph]) -> list[Glyph]:
    """Of the lines that OCR saw, those that the page does not have as text too."""
    boxes = [glyph.box for glyph in written if glyph.box]

    def is_written(line: list[Glyph]) -> bool:
        middles = [((b[0] + b[2]) / 2, (b[1] + b[3]) / 2) for g in line if (b := g.box)]
        covered = sum(any(holds(box, *middle) for box in boxes) for middle in middles)
        return covered > 0.7 * len(line)

    return [glyph for line in seen if not is_written(line) for glyph in line]
