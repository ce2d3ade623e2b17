"""A PDF's text, with one item for each page, so that a cursor's `item` tells the page."""

import ctypes
import math
import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from typing import Any, Literal

from pharia_skill.csi.document_index import Text

from .layout.page import Page
from .layout.spans import RIGHT_TO_LEFT, Edges, Glyph, text_of
from .scans import no_text, recognised
from .text import FileContent, MayBeScan, Unreadable

_HIDDEN = 1 << 1 | 1 << 5
_PASSWORD_FIELD = 1 << 13
_UNKNOWN = "\ufffd"
# PDFium's mark for a hyphen at the end of a line, and the signs of Word's symbol fonts.
_SIGNS = {2: "-", 0xF0B7: "•", 0xF0A7: "▪", 0xF0A8: "☐", 0xF06F: "☐", 0xF0FD: "☒", 0xF0FE: "☑"}
_SIGNS |= {0xF0FC: "✓", 0xF0FB: "✗"}
_ACCENTS = {
    "¨": "\u0308",
    "´": "\u0301",
    "`": "\u0300",
    "ˆ": "\u0302",
    "˜": "\u0303",
    "ˇ": "\u030c",
}
# A picture may be a scan if it fills this share of the page, with no more text on it than a stamp.
_SCAN_SHARE = 0.2
_STAMP_LENGTH = 400
# Text that was turned into outlines has far more curves than rules and frames have.
_OUTLINE_SEGMENTS = 200


def read_pdf(data: bytes) -> FileContent:
    texts, unread = [], {}
    with _opened(data) as document:
        for number in range(len(document)):
            page, problem = _read_page(document, data, number)
            texts.append(page.text)
            if problem is not None:
                unread[number + 1] = problem
        found = {key.lower(): document.get_metadata_value(key) for key in ("Title", "Author")}
    problem = next(filter(None, unread.values()), "")
    # A scanner's stamp on each page is not the document's text.
    if all(not text or (n in unread and len(text) < 60) for n, text in enumerate(texts, 1)):
        raise no_text(problem) if unread else MayBeScan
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
        sheet, problem = _Sheet(page), None
        glyphs = sheet.with_rules(list(sheet.glyphs()))
        # Some fonts do not say which characters their glyphs are.
        is_garbled = 3 * sum(glyph.text == _UNKNOWN for glyph in glyphs) > len(glyphs)
        glyphs = [] if is_garbled else glyphs
        if is_garbled or sheet.is_scan(glyphs):
            try:
                seen = recognised(data, number, with_text=is_garbled, width=sheet.size[0])
                glyphs += _not_among(seen, glyphs)
                problem = None if glyphs else ""
            except Unreadable as cause:
                problem = str(cause)
        typed, notes = sheet.annotations(document.fields, glyphs)
    return Page(glyphs + typed, notes), problem


def _not_among(seen: list[list[Glyph]], written: list[Glyph]) -> list[Glyph]:
    """Of the lines that OCR saw, those that the page does not have as text too."""
    boxes = [glyph.box for glyph in written if glyph.box]

    def is_written(line: list[Glyph]) -> bool:
        middles = [((b[0] + b[2]) / 2, (b[1] + b[3]) / 2) for g in line if (b := g.box)]
        covered = sum(any(_holds(box, *middle) for box in boxes) for middle in middles)
        return covered > 0.7 * len(line)

    return [glyph for line in seen if not is_written(line) for glyph in line]


def _holds(box: Edges, x: float, y: float) -> bool:
    return box[0] <= x <= box[2] and box[1] <= y <= box[3]


def _string(getter: Callable[..., int], *arguments: object) -> str:
    size = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2 + 1))()
    getter(*arguments, buffer, size)
    return re.sub("\r\n?", "\n", bytes(buffer).decode("utf-16-le", "replace").replace("\0", ""))


class _Sheet:
    """A page as it is shown: cropped and turned, in points from its top left corner."""

    def __init__(self, page: Any) -> None:
        from pypdfium2 import raw

        self._raw, self._page, self.size = raw, page, page.get_size()
        self._rotation, self._crop = page.get_rotation(), page.get_bbox()
        self._objects = list(self._drawn())

    def _shown(self, x: float, y: float) -> tuple[float, float]:
        left, bottom, right, top = self._crop
        match self._rotation:
            case 90:
                return y - bottom, x - left
            case 180:
                return right - x, y - bottom
            case 270:
                return top - y, right - x
        return x - left, top - y

    def _edges(self, left: float, bottom: float, right: float, top: float) -> Edges:
        (x, y), (u, v) = self._shown(left, bottom), self._shown(right, top)
        return min(x, u), min(y, v), max(x, u), max(y, v)

    def _shares(self, edges: Edges) -> Edges:
        width, height = self.size
        return edges[0] / width, edges[1] / height, edges[2] / width, edges[3] / height

    def glyphs(self) -> Iterator[Glyph]:
        with closing(self._page.get_textpage()) as text:
            line, first = list[Glyph](), None
            for glyph in self._characters(text.raw):
                reach = 1.1 if _is_mark(glyph) else 0.7
                if (
                    glyph.box
                    and first
                    and abs(glyph.baseline - first.baseline) > reach * first.size
                ):
                    yield from _with_spaces(_as_shown(line))
                    line, first = [], None
                first = first or (glyph if glyph.box and not _is_mark(glyph) else None)
                _append(line, glyph)
            yield from _with_spaces(_as_shown(line))

    def _characters(self, text: Any) -> Iterator[Glyph]:
        raw, x, y = self._raw, ctypes.c_double(), ctypes.c_double()
        rect, matrix, font = raw.FS_RECTF(), raw.FS_MATRIX(), ctypes.create_string_buffer(128)
        drawn_by, size, angle, bold = b"", 1.0, 0, False
        for at in range(raw.FPDFText_CountChars(text)):
            code = raw.FPDFText_GetUnicode(text, at)
            if code in (10, 13, 32) and raw.FPDFText_IsGenerated(text, at):
                yield Glyph(" ")
                continue
            if (source := bytes(raw.FPDFText_GetTextObject(text, at))) != drawn_by:
                drawn_by, scale = source, raw.FPDFText_GetFontSize(text, at)
                raw.FPDFText_GetMatrix(text, at, matrix)
                size = abs(scale) * math.hypot(matrix.c, matrix.d)
                turn = math.degrees(math.atan2(-matrix.b * scale, matrix.a * scale))
                angle = _snapped(turn + self._rotation)
                raw.FPDFText_GetFontInfo(text, at, font, len(font), None)
                bold = b"bold" in font.value.lower()
            raw.FPDFText_GetLooseCharBox(text, at, rect)
            raw.FPDFText_GetCharOrigin(text, at, x, y)
            edges = self._edges(rect.left, rect.bottom, rect.right, rect.top)
            left, right, top, bottom = _levelled(edges, angle)
            baseline = _levelled(self._shown(x.value, y.value) * 2, angle)[2]
            # A Type 3 font may have any scale, so its size says nothing.
            height = size if 0.4 * size < bottom - top < 4 * size else max(bottom - top, size, 1)
            place = (self._shares(edges), left, right, baseline, height, angle)
            yield Glyph(_character(code), *place, "", bold)

    def _drawn(self, form: Any = None, outer: Any = None) -> Iterator[tuple[int, Any, Edges]]:
        """Each object's type, itself and its bounds, of which text needs none."""
        from pypdfium2 import PdfMatrix

        raw, matrix = self._raw, self._raw.FS_MATRIX()
        corners = [ctypes.c_float() for _ in range(4)]
        count, get, parent = raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject, self._page.raw
        if form:
            count, get, parent = raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject, form
        for item in (get(parent, at) for at in range(count(parent))):
            kind = raw.FPDFPageObj_GetType(item)
            if kind == raw.FPDF_PAGEOBJ_TEXT:
                yield kind, item, (0, 0, 0, 0)
            elif kind == raw.FPDF_PAGEOBJ_FORM:
                raw.FPDFPageObj_GetMatrix(item, matrix)
                yield from self._drawn(
                    item, PdfMatrix.from_raw(matrix).multiply(outer or PdfMatrix())
                )
            elif raw.FPDFPageObj_GetBounds(item, *corners):
                bounds = [corner.value for corner in corners]
                yield kind, item, self._edges(*(outer.on_rect(*bounds) if outer else bounds))

    def with_rules(self, glyphs: list[Glyph]) -> list[Glyph]:
        """Notes a table's rule beside a digit, where narrow cells leave no more than a space."""
        frames = [edges for kind, _, edges in self._objects if kind == self._raw.FPDF_PAGEOBJ_PATH]
        rules: dict[int, list[tuple[float, float, float]]] = {}
        for at, (last, glyph) in enumerate(pairwise(glyphs), 1):
            if (
                0.1 < (glyph.left - last.right) / glyph.size < 1
                and glyph.text.isdigit() | last.text.isdigit()
            ):
                if glyph.angle not in rules:
                    sides = (_levelled(frame, glyph.angle) for frame in frames)
                    rules[glyph.angle] = sorted((x, *side[2:]) for side in sides for x in side[:2])
                own = rules[glyph.angle]
                near = own[bisect_left(own, (last.right,)) : bisect_left(own, (glyph.left,))]
                if any(
                    top < glyph.baseline - glyph.size / 2 and glyph.baseline < low
                    for _, top, low in near
                ):
                    glyphs[at] = glyph._replace(space="rule")
        return glyphs

    def is_scan(self, glyphs: list[Glyph]) -> bool:
        raw = self._raw
        pictures = [
            self._shares(e) for kind, _, e in self._objects if kind == raw.FPDF_PAGEOBJ_IMAGE
        ]
        if not glyphs:
            paths = (item for kind, item, _ in self._objects if kind == raw.FPDF_PAGEOBJ_PATH)
            return bool(pictures) or sum(map(raw.FPDFPath_CountSegments, paths)) > _OUTLINE_SEGMENTS
        # Some scanners cut a page into strips.
        areas = {p: (p[2] - p[0]) * (p[3] - p[1]) for p in pictures}
        large = [
            picture
            for picture, area in areas.items()
            if area > 0.01 or picture[2] - picture[0] > 0.5
        ]
        if sum(areas[picture] for picture in large) < _SCAN_SHARE or self._was_recognised():
            return False
        on_them = sum(any(_holds(p, *g.box[:2]) for p in large) for g in glyphs if g.box)
        return on_them < _STAMP_LENGTH

    def _was_recognised(self) -> bool:
        """A scanner's own OCR lays invisible text over the picture."""
        raw = self._raw
        texts = (item for kind, item, _ in self._objects if kind == raw.FPDF_PAGEOBJ_TEXT)
        modes = map(raw.FPDFTextObj_GetTextRenderMode, texts)
        return raw.FPDF_TEXTRENDERMODE_INVISIBLE in modes

    def annotations(self, fields: Any, printed: list[Glyph]) -> tuple[list[Glyph], list[str]]:
        """What was typed on the page or into its form, and the notes that have no place on it."""
        raw, glyphs, notes = self._raw, list[Glyph](), list[str]()
        angle = Counter(glyph.angle for glyph in printed).most_common(1)[0][0] if printed else 0
        if raw.FPDFPage_GetAnnotCount(self._page):
            raw.FORM_OnAfterLoadPage(self._page, fields)
        for at in range(raw.FPDFPage_GetAnnotCount(self._page)):
            annotation, rect = raw.FPDFPage_GetAnnot(self._page, at), raw.FS_RECTF()
            raw.FPDFAnnot_GetRect(annotation, rect)
            edges = self._edges(rect.left, rect.bottom, rect.right, rect.top)
            kind = raw.FPDFAnnot_GetSubtype(annotation)
            text = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents").strip()
            if raw.FPDFAnnot_GetFlags(annotation) & _HIDDEN:
                pass
            elif kind == raw.FPDF_ANNOT_WIDGET:
                label, answer, shown = self._answer(fields, annotation)
                if shown and _has_label(_levelled(edges, angle), printed):
                    glyphs += self._typed(shown, edges, angle)
                elif answer and edges[2] > edges[0]:
                    glyphs += self._typed(label + answer, edges, angle)
                elif answer:
                    notes.append(label + answer)
            elif kind == raw.FPDF_ANNOT_FREETEXT:
                rich = _string(raw.FPDFAnnot_GetStringValue, annotation, b"RC")
                glyphs += self._typed(text or re.sub("<[^<>]*>", " ", rich), edges, angle)
            elif kind == raw.FPDF_ANNOT_STAMP:
                name = text or _string(raw.FPDFAnnot_GetStringValue, annotation, b"Name")
                notes.append(f"[Stamp: {name}]" if name else "[Stamp]")
            elif text and kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
                notes.append(f"[Comment: {text}]")
            raw.FPDFPage_CloseAnnot(annotation)
        raw.FORM_OnBeforeClosePage(self._page, fields)
        return glyphs, notes

    def _answer(self, fields: Any, widget: Any) -> tuple[str, str, str]:
        """A field's label, its answer, and what the page shows of that."""
        raw = self._raw
        kind = raw.FPDFAnnot_GetFormFieldType(fields, widget)
        label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, fields, widget)
        label = label or _string(raw.FPDFAnnot_GetFormFieldName, fields, widget)
        label += ": " * bool(label)
        if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
            # The buttons of a group share its value, and each has a state of its own.
            state = _string(raw.FPDFAnnot_GetStringValue, widget, b"AS")
            state = state or _string(raw.FPDFAnnot_GetStringValue, widget, b"V")
            return (label, "", "☐") if state in ("", "Off") else (label, state, "☒")
        if kind > 0 and raw.FPDFAnnot_GetFormFieldFlags(fields, widget) & _PASSWORD_FIELD:
            return label, "", ""
        chosen = [
            _string(raw.FPDFAnnot_GetOptionLabel, fields, widget, option)
            for option in range(raw.FPDFAnnot_GetOptionCount(fields, widget))
            if raw.FPDFAnnot_IsOptionSelected(fields, widget, option)
        ]
        answer = ", ".join(chosen) or _string(raw.FPDFAnnot_GetFormFieldValue, fields, widget)
        answer = (answer or _string(raw.FPDFAnnot_GetStringValue, widget, b"V")).strip()
        return label, answer, answer

    def _typed(self, text: str, edges: Edges, angle: int) -> Iterator[Glyph]:
        """Sets text into a rectangle, which is then the box of each of its characters."""
        left, right, top, bottom = _levelled(edges, angle)
        lines = [line for line in text.splitlines() if line.strip()]
        pitch = min(max(bottom - top, 4) / max(len(lines), 1), 24 if len(lines) == 1 else 12)
        size, box = min(pitch, 10), self._shares(edges)
        for row, line in enumerate(lines):
            step = min(size / 2, max(right - left, 1) / len(line))
            baseline = top + (row + 0.5) * pitch + 0.3 * size
            starts = (left + at * step for at in range(len(line)))
            yield from _with_spaces(
                [
                    Glyph(character, box, x, x + step, baseline, size, angle)
                    for character, x in zip(line, starts, strict=True)
                ]
            )


def _has_label(field: Edges, printed: list[Glyph]) -> bool:
    """Whether there is print on a field's line, or just above it."""
    left, right, top, bottom = field
    return right > left and any(
        top < glyph.baseline < bottom + 3
        or (top - 14 < glyph.baseline <= top and left - 5 < glyph.left < right)
        for glyph in printed
    )


def _snapped(degrees: float) -> int:
    quarter = round(degrees / 90) * 90
    return (quarter if abs(degrees - quarter) < 6 else round(degrees / 5) * 5) % 360


def _levelled(edges: Edges, angle: int) -> Edges:
    """The left, right, top and bottom of a box, once text at this angle runs to the right."""
    if not angle:
        return edges[0], edges[2], edges[1], edges[3]
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    corners = [(x, y) for x in edges[::2] for y in edges[1::2]]
    along, down = [x * cos + y * sin for x, y in corners], [y * cos - x * sin for x, y in corners]
    return min(along), max(along), min(down), max(down)


def _character(code: int) -> str:
    """Fonts map their glyphs to ligatures, to Arabic letters' shapes, and to nothing at all."""
    if code in _SIGNS:
        return _SIGNS[code]
    if code in (9, 10, 13):
        return " "
    if code < 32 or code > 0x10FFFF or 0xFFFE <= code <= 0xFFFF:
        return _UNKNOWN
    is_shape = 0xFB00 <= code <= 0xFDFF or 0xFE70 <= code <= 0xFEFC
    return unicodedata.normalize("NFKC", chr(code)) if is_shape else chr(code)


def _append(line: list[Glyph], glyph: Glyph) -> None:
    """Joins an accent to its letter, and the halves of a surrogate pair."""
    last = line[-1] if line else Glyph(" ")
    if "\ud800" <= last.text[-1] <= "\udbff" and "\udc00" <= glyph.text <= "\udfff":
        pair = (last.text + glyph.text).encode("utf-16", "surrogatepass")
        line[-1] = last._replace(text=pair.decode("utf-16"), right=glyph.right)
    elif "\u0300" <= glyph.text <= "\u036f" and not last.text.isspace():
        line[-1] = last._replace(text=last.text + glyph.text)
    elif last.text in _ACCENTS and glyph.left < (last.left + last.right) / 2 < glyph.right:
        line[-1] = glyph._replace(
            text=unicodedata.normalize("NFC", glyph.text + _ACCENTS[last.text])
        )
    else:
        line.append(glyph)


def _is_mark(glyph: Glyph) -> bool:
    """A vowel's mark may be drawn above or below its line."""
    return bool(unicodedata.combining(glyph.text.strip()[:1] or " "))


def _as_shown(line: list[Glyph]) -> list[Glyph]:
    """For right-to-left text, PDFium's order is neither the typed one nor the shown one."""
    if not RIGHT_TO_LEFT.search(text_of(line)):
        return line
    letters, marks = list[Glyph](), list[tuple[Glyph, int]]()
    for glyph in (glyph for glyph in line if not glyph.text.isspace()):
        if _is_mark(glyph):
            marks.append((glyph, max(len(letters) - 1, 0)))
        else:
            letters.append(glyph)
    for mark, before in marks if letters else ():
        near = range(max(0, before - 8), min(before + 9, len(letters)))
        middle = (mark.left + mark.right) / 2
        at = next((n for n in near if letters[n].left < middle < letters[n].right), before)
        base = letters[at]
        left = min(base.left, mark.left) if at == before else base.left
        letters[at] = base._replace(text=base.text + mark.text.strip(), left=left)
    letters.sort(key=lambda glyph: glyph.left + glyph.right)
    gaps = [0, *((b.left - a.right) / b.size for a, b in pairwise(letters))]
    spaces = [glyph for glyph in line if glyph.box and glyph.text.isspace()]
    shown = {at: Glyph(" ") for at, gap in enumerate(gaps) if gap > (0.28 if spaces else 0.2)}
    middles = [(glyph.left + glyph.right) / 2 for glyph in letters]
    for space in spaces:
        at = bisect_left(middles, space.left - 0.01)
        # One that PDFium adds has no width, and may be a letter off.
        near = range(at, min(at + 1 + (space.left == space.right), len(letters)))
        shown[max(near, key=gaps.__getitem__, default=-1)] = space
    return [g for at, letter in enumerate(letters) for g in (shown.get(at), letter) if g]


def _with_spaces(line: list[Glyph]) -> Iterator[Glyph]:
    """Turns each space into a note on the glyph after it."""
    space: Literal["", "guessed", "written"] = ""
    for glyph in line:
        if glyph.text.isspace():
            space = "written" if glyph.box else space or "guessed"
            continue
        if "\ud800" <= glyph.text[0] <= "\udfff":
            glyph = glyph._replace(text=_UNKNOWN)
        yield glyph._replace(space=space) if space else glyph
        space = ""
