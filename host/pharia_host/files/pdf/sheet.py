"""What PDFium says that a page shows: its characters, its rules and its pictures."""

import ctypes
import math
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, Literal

from ..layout.spans import RIGHT_TO_LEFT, Edges, Glyph, text_of

UNKNOWN = "\ufffd"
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
_LOGO_SHARE, _BACKGROUND_SHARE = 0.02, 0.9
# Text that was turned into outlines has far more curves than rules and frames have.
_OUTLINE_SEGMENTS = 200
# So many points above its baseline, a line strikes out even a headline.
_STRIKE_REACH = 16


class Sheet:
    """A page as it is shown: cropped and turned, in points from its top left corner."""

    def __init__(self, page: Any) -> None:
        from pypdfium2 import raw

        self.raw, self.page, self.size = raw, page, page.get_size()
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

    def edges(self, left: float, bottom: float, right: float, top: float) -> Edges:
        (x, y), (u, v) = self._shown(left, bottom), self._shown(right, top)
        return min(x, u), min(y, v), max(x, u), max(y, v)

    def shares(self, edges: Edges) -> Edges:
        width, height = self.size
        return edges[0] / width, edges[1] / height, edges[2] / width, edges[3] / height

    def glyphs(self) -> Iterator[Glyph]:
        with closing(self.page.get_textpage()) as text:
            line, first = list[Glyph](), None
            for glyph in self._characters(text.raw):
                reach = 1.1 if _is_mark(glyph) else 0.7
                if (
                    glyph.box
                    and first
                    and abs(glyph.baseline - first.baseline) > reach * first.size
                ):
                    yield from with_spaces(_as_shown(line))
                    line, first = [], None
                first = first or (glyph if glyph.box and not _is_mark(glyph) else None)
                _append(line, glyph)
            yield from with_spaces(_as_shown(line))

    def _characters(self, text: Any) -> Iterator[Glyph]:
        raw, x, y = self.raw, ctypes.c_double(), ctypes.c_double()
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
            edges = self.edges(rect.left, rect.bottom, rect.right, rect.top)
            left, right, top, bottom = levelled(edges, angle)
            baseline = levelled(self._shown(x.value, y.value) * 2, angle)[2]
            # A Type 3 font may have any scale, so its size says nothing.
            height = size if 0.4 * size < bottom - top < 4 * size else max(bottom - top, size, 1)
            place = (self.shares(edges), left, right, baseline, height, angle)
            yield Glyph(_character(code), *place, "", bold)

    def _drawn(self, form: Any = None, outer: Any = None) -> Iterator[tuple[int, Any, Edges]]:
        """Each object's type, itself and its bounds, of which text needs none."""
        from pypdfium2 import PdfMatrix

        raw, matrix = self.raw, self.raw.FS_MATRIX()
        corners = [ctypes.c_float() for _ in range(4)]
        count, get, parent = raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject, self.page.raw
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
                yield kind, item, self.edges(*(outer.on_rect(*bounds) if outer else bounds))

    def with_rules(self, glyphs: list[Glyph]) -> list[Glyph]:
        """Notes a table's rules, since narrow cells leave no more than a space between them."""
        frames = [edges for kind, _, edges in self._objects if kind == self.raw.FPDF_PAGEOBJ_PATH]

        @cache
        def sides(angle: int) -> list[tuple[float, float, float, bool]]:
            turned = (e for frame in frames if not _is_level_line(e := levelled(frame, angle)))
            return sorted((x, e[2], e[3], e[1] - e[0] < 3) for e in turned for x in e[:2])

        for at, (last, glyph) in enumerate(pairwise(glyphs), 1):
            if frames and 0.1 < (glyph.left - last.right) / glyph.size < 1:
                own, middle = sides(glyph.angle), glyph.baseline - glyph.size / 3
                near = own[bisect_left(own, (last.right,)) : bisect_left(own, (glyph.left,))]
                # A wide frame may be a cell's, or a word's highlight.
                digits = (last.text + glyph.text).isdigit()
                if any(top < middle < low and (thin or digits) for _, top, low, thin in near):
                    glyphs[at] = glyph._replace(space="rule")
        return glyphs

    def with_strikes(self, glyphs: list[Glyph], marks: Iterable[Edges]) -> list[Glyph]:
        """Notes what a line is drawn through. `marks` are what annotations strike out.

        A table's rule or a form's line may cross text too, but goes on beyond it."""
        marks = list(marks)
        for angle in {glyph.angle for glyph in glyphs} & {0, 90, 180, 270}:
            lines = list(self._level_lines(angle))
            own = sorted((g.baseline, at) for at, g in enumerate(glyphs) if g.angle == angle)
            for left, right, top, bottom in lines + [levelled(mark, angle) for mark in marks]:
                y = (top + bottom) / 2
                near = own[bisect_left(own, (y,)) : bisect_right(own, (y + _STRIKE_REACH,))]
                crossed = {at: glyphs[at] for _, at in near if _crosses(left, right, y, glyphs[at])}
                if any(g.left - left < g.size / 2 for g in crossed.values()) and any(
                    right - g.right < g.size / 2 for g in crossed.values()
                ):
                    for at, glyph in crossed.items():
                        glyphs[at] = glyph._replace(struck=True)
        return glyphs

    def _level_lines(self, angle: int) -> Iterator[Edges]:
        """Dashes make one line. Of a path with gaps, the bounds do not say where it is drawn."""
        raw, last = self.raw, None
        for kind, item, edges in self._objects:
            if kind != raw.FPDF_PAGEOBJ_PATH or not _is_level_line(line := levelled(edges, angle)):
                continue
            later = range(1, raw.FPDFPath_CountSegments(item))
            segments = (raw.FPDFPath_GetPathSegment(item, n) for n in later)
            if raw.FPDF_SEGMENT_MOVETO in map(raw.FPDFPathSegment_GetType, segments):
                continue
            if last and abs(line[2] - last[2]) < 0.1 and -3 < line[0] - last[1] < 6:
                line = (last[0], *line[1:])
            elif last:
                yield last
            last = line
        if last:
            yield last

    def has_figure(self) -> bool:
        """Whether it has a picture that may say something, and that no scanner has read."""
        is_large = any(_LOGO_SHARE < area < _BACKGROUND_SHARE for area in self._pictures.values())
        return is_large and not self._was_recognised()

    @cached_property
    def _pictures(self) -> dict[Edges, float]:
        """Each one's place and area, as shares of the page."""
        own = (
            self.shares(e) for kind, _, e in self._objects if kind == self.raw.FPDF_PAGEOBJ_IMAGE
        )
        return {p: (p[2] - p[0]) * (p[3] - p[1]) for p in own}

    def is_scan(self, glyphs: list[Glyph]) -> bool:
        raw, areas = self.raw, self._pictures
        if not glyphs:
            paths = (item for kind, item, _ in self._objects if kind == raw.FPDF_PAGEOBJ_PATH)
            return bool(areas) or sum(map(raw.FPDFPath_CountSegments, paths)) > _OUTLINE_SEGMENTS
        # Some scanners cut a page into strips.
        large = [
            picture
            for picture, area in areas.items()
            if area > 0.01 or picture[2] - picture[0] > 0.5
        ]
        if sum(areas[picture] for picture in large) < _SCAN_SHARE or self._was_recognised():
            return False
        on_them = sum(any(holds(p, *g.box[:2]) for p in large) for g in glyphs if g.box)
        return on_them < _STAMP_LENGTH

    def _was_recognised(self) -> bool:
        """A scanner's own OCR lays invisible text over the picture."""
        raw = self.raw
        texts = (item for kind, item, _ in self._objects if kind == raw.FPDF_PAGEOBJ_TEXT)
        modes = map(raw.FPDFTextObj_GetTextRenderMode, texts)
        return raw.FPDF_TEXTRENDERMODE_INVISIBLE in modes


def _is_level_line(edges: Edges) -> bool:
    left, right, top, bottom = edges
    return bottom - top < 3 < right - left


def _crosses(left: float, right: float, y: float, glyph: Glyph) -> bool:
    is_through = 0.15 < (glyph.baseline - y) / glyph.size < 0.55
    return is_through and left < (glyph.left + glyph.right) / 2 < right


def _snapped(degrees: float) -> int:
    quarter = round(degrees / 90) * 90
    return (quarter if abs(degrees - quarter) < 6 else round(degrees / 5) * 5) % 360


def levelled(edges: Edges, angle: int) -> Edges:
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
        return UNKNOWN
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


def with_spaces(line: list[Glyph]) -> Iterator[Glyph]:
    """Turns each space into a note on the glyph after it."""
    space: Literal["", "guessed", "written"] = ""
    for glyph in line:
        if glyph.text.isspace():
            space = "written" if glyph.box else space or "guessed"
            continue
        if "\ud800" <= glyph.text[0] <= "\udfff":
            glyph = glyph._replace(text=UNKNOWN)
        yield glyph._replace(space=space) if space else glyph
        space = ""


def holds(box: Edges, x: float, y: float) -> bool:
    return box[0] <= x <= box[2] and box[1] <= y <= box[3]
