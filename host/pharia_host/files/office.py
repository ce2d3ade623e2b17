"""Word, Excel and PowerPoint. Each converter is slow to import, and so waits until it is needed."""

import io
import posixpath
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time
from typing import Any
from xml.etree import ElementTree

from pharia_skill.csi.document_index import Text

from .html import html_text
from .tables import table_text
from .text import FileContent, MayBeScan, Unreadable

COMPOUND_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_MB = 1 << 20
_MEDIA = re.compile(r"\w+/(media|embeddings)/.*(?<!\.xml)(?<!\.rels)")
_WORD_MARKS = {"p": "\n", "br": "\n", "cr": "\n", "tab": "\t", "ptab": "\t", "noBreakHyphen": "-"}

# It warns of each feature that it would lose if it saved the workbook.
warnings.filterwarnings("ignore", module="openpyxl")


def read_word(data: bytes) -> FileContent:
    return _read(data, "Word", ".docx", _word, most_markup=32 * _MB)


def read_excel(data: bytes) -> FileContent:
    # Sheets are read as a stream, where the other formats are held whole as a tree.
    return _read(data, "Excel", ".xlsx", _sheets, most_markup=256 * _MB)


def read_powerpoint(data: bytes) -> FileContent:
    return _read(data, "PowerPoint", ".pptx", _slides, most_markup=64 * _MB)


def _read(
    data: bytes,
    program: str,
    suffix: str,
    pages_of: Callable[[io.BytesIO], Iterable[str]],
    most_markup: int,
) -> FileContent:
    if data.startswith(COMPOUND_FILE):
        raise Unreadable(
            f"it has a password or an old format; save it as {suffix} without a password"
        )
    try:
        parts = zipfile.ZipFile(io.BytesIO(data)).infolist()
        markup = sum(part.file_size for part in parts if not _MEDIA.fullmatch(part.filename))
        whole = sum(part.file_size for part in parts)
        if markup > most_markup or whole > most_markup + 4 * len(data):
            raise Unreadable(f"it unpacks to more than {most_markup // _MB} MB; split it")
        pages = list(pages_of(io.BytesIO(data)))
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # On a damaged file, a converter can fail in any way.
        cause = str(error)[:200] or type(error).__name__
        raise Unreadable(f"it is damaged, or is no {program} file ({cause})") from None
    if not any(pages):
        raise MayBeScan
    return FileContent([Text(page) for page in pages])


def _word(file: io.BytesIO) -> Iterator[str]:
    import mammoth

    converted = mammoth.convert_to_html(
        file, convert_image=lambda image: [], include_embedded_style_map=False
    )
    # Each footnote ends with a link back to its place.
    html = re.sub(r' ?<a href="#(?:foot|end)note-ref-[^"]*">↑</a>', "", converted.value)
    body = html_text(html)[0]
    headers, footers = _headers_and_footers(zipfile.ZipFile(file))
    # A header must not let a scanned body pass for a document that was read.
    yield body and "\n\n".join(filter(None, dict.fromkeys([*headers, body, *footers])))


def _headers_and_footers(archive: zipfile.ZipFile) -> tuple[list[str], list[str]]:
    """Mammoth leaves them out. Those for first or even pages stay in a file when switched off."""
    found: dict[str, list[str]] = {"header": [], "footer": []}
    for main in filter(re.compile(r"word/document\d*\.xml").fullmatch, archive.namelist()):
        links = _part(archive, f"word/_rels/{posixpath.basename(main)}.rels")
        targets = {
            link.get("Id"): posixpath.join("/word", link.get("Target", "")) for link in links
        }
        even = _is_on(_part(archive, "word/settings.xml"), "evenAndOddHeaders")
        inherited: dict[tuple[str, str], str] = {}
        for section in _part(archive, main).iterfind(".//{*}sectPr"):
            for kind in found:
                for reference in map(_attributes, section.iterfind(f"{{*}}{kind}Reference")):
                    target = targets.get(reference.get("id"), "")
                    inherited[kind, reference.get("type", "default")] = target.lstrip("/")
            shown = {"default": True, "first": _is_on(section, "titlePg"), "even": even}
            for (kind, pages), name in inherited.items():
                if shown.get(pages):
                    found[kind].append(name)
    headers, footers = (
        [re.sub(r"\s*\n\s*", "\n", _text(_part(archive, n))).strip() for n in dict.fromkeys(names)]
        for names in found.values()
    )
    return headers, footers


def _part(archive: zipfile.ZipFile, name: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(archive.read(name))
    except KeyError:
        return ElementTree.Element("missing")


def _attributes(element: ElementTree.Element) -> dict[str, str]:
    return {name.rpartition("}")[2]: value for name, value in element.items()}


def _is_on(parent: ElementTree.Element, name: str) -> bool:
    switch = parent.find("{*}" + name)
    return switch is not None and _attributes(switch).get("val") not in ("0", "false", "off")


def _text(element: ElementTree.Element) -> str:
    name = element.tag.rpartition("}")[2]
    # These hold tab stops, tracked changes, and a text box's copy for older programs.
    if name in ("pPr", "del", "moveFrom", "Fallback"):
        return ""
    own = (element.text or "") if name == "t" else _WORD_MARKS.get(name, "")
    return own + "".join(map(_text, element)) + "\n" * (name == "p")


def _sheets(file: io.BytesIO) -> Iterator[str]:
    import openpyxl

    workbook: Any = openpyxl.load_workbook(file, read_only=True, keep_links=False)
    # XlsxWriter saves 0 for each formula and sets this flag, which openpyxl reports for any file.
    calculation = _part(zipfile.ZipFile(file), "xl/workbook.xml").find("{*}calcPr")
    stale = calculation is not None and calculation.get("fullCalcOnLoad") in ("1", "true")
    for sheet in workbook.worksheets:
        table = ""
        if sheet.sheet_state == "visible":
            table = table_text([_shown(cell) for cell in row] for row in _rows(sheet, stale))
        yield table and f"{sheet.title}\n\n{table}"


def _rows(sheet: Any, stale: bool) -> Iterator[Any]:
    """A formula gives its saved value, or else its text. `iter_rows` would take a pass for each."""
    from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> Any:
            cell = super().parse_cell(element)
            if (formula := element.find(FORMULA_TAG)) is not None:
                saved = element.findtext(VALUE_TAG)
                # With the type `str`, an empty value is a result: the empty text.
                unsaved = saved is None or (not saved and element.get("t") != "str")
                if unsaved or (stale and saved == "0" and formula.text):
                    text = self.parse_formula(element)  # type: ignore[no-untyped-call]
                    cell["value"] = text if isinstance(text, str) else f"={formula.text or ''}"
            return cell

    book = sheet.parent
    formats = book.epoch, book._date_formats, book._timedelta_formats
    with sheet._get_source() as source:
        for _, cells in Parser(source, sheet._shared_strings, True, *formats).parse():
            yield sheet._get_row(cells)


def _shown(cell: Any) -> str:
    """A cell's value, with those parts of its format that change what it means."""
    value = cell.value
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    style = re.sub(r'"[^"]*"|\\.', "", cell.number_format or "")
    if "%" in style:
        return f"{value * 100:.15g}%"
    if isinstance(value, int):
        return f"{value:0{len(style) if re.fullmatch('0+', style) else 1}d}"
    # Excel keeps 15 digits, and what follows them is the noise of binary fractions.
    return f"{value:.15g}"


def _slides(file: io.BytesIO) -> Iterator[str]:
    import pptx

    for slide in pptx.Presentation(file).slides:
        blocks = list(_blocks(slide.shapes))
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame) is not None:
            blocks.append(notes.text.strip())
        # A line break inside a paragraph is a vertical tab.
        yield "\n\n".join(filter(None, blocks)).replace("\v", "\n")


def _blocks(shapes: Any) -> Iterator[str]:
    for shape in sorted(shapes, key=lambda shape: (shape.top or 0, shape.left or 0)):
        if shape.has_text_frame:
            yield shape.text_frame.text.strip()
        elif getattr(shape, "has_table", False):
            yield table_text([cell.text for cell in row.cells] for row in shape.table.rows)
        elif hasattr(shape, "shapes"):
            yield from _blocks(shape.shapes)
