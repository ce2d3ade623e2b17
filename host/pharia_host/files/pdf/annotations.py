"""What lies over a PDF's page: its form, typed-on text, strikes, stamps, comments and files."""

import ctypes
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..layout.spans import Edges, Glyph
from .sheet import Sheet, levelled, with_spaces

_HIDDEN = 1 << 1 | 1 << 5
_PASSWORD_FIELD = 1 << 13


def read_annotations(
    sheet: Sheet, fields: Any, printed: list[Glyph]
) -> tuple[list[Glyph], list[str]]:
    """What was typed on the page or into its form, and the notes that have no place on it."""
    raw, glyphs, notes = sheet.raw, list[Glyph](), list[str]()
    angle = Counter(glyph.angle for glyph in printed).most_common(1)[0][0] if printed else 0
    if raw.FPDFPage_GetAnnotCount(sheet.page):
        raw.FORM_OnAfterLoadPage(sheet.page, fields)
    for kind, annotation in _visible(sheet):
        rect = raw.FS_RECTF()
        raw.FPDFAnnot_GetRect(annotation, rect)
        edges = sheet.edges(rect.left, rect.bottom, rect.right, rect.top)
        text = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents").strip()
        if kind == raw.FPDF_ANNOT_WIDGET:
            label, answer, shown = _answer(raw, fields, annotation)
            if shown and _has_label(levelled(edges, angle), printed):
                glyphs += _typed(sheet, shown, edges, angle)
            elif answer and edges[2] > edges[0]:
                glyphs += _typed(sheet, label + answer, edges, angle)
            elif answer:
                notes.append(label + answer)
        elif kind == raw.FPDF_ANNOT_FREETEXT:
            rich = _string(raw.FPDFAnnot_GetStringValue, annotation, b"RC")
            glyphs += _typed(sheet, text or re.sub("<[^<>]*>", " ", rich), edges, angle)
        elif kind == raw.FPDF_ANNOT_STAMP:
            name = text or _string(raw.FPDFAnnot_GetStringValue, annotation, b"Name")
            notes.append(f"[Stamp: {name}]" if name else "[Stamp]")
        elif kind == raw.FPDF_ANNOT_FILEATTACHMENT:
            notes += _file_notes(raw, [raw.FPDFAnnot_GetFileAttachment(annotation)])
            notes += [f"[Comment: {text}]"] * bool(text)
        elif text and kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            notes.append(f"[Comment: {text}]")
    raw.FORM_OnBeforeClosePage(sheet.page, fields)
    return glyphs, notes


def struck_out(sheet: Sheet) -> Iterator[Edges]:
    """Around each line of text that a reviewer has struck out."""
    raw, quad = sheet.raw, sheet.raw.FS_QUADPOINTSF()
    for kind, annotation in _visible(sheet):
        if kind == raw.FPDF_ANNOT_STRIKEOUT:
            for line in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
                raw.FPDFAnnot_GetAttachmentPoints(annotation, line, quad)
                xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4)
                yield sheet.edges(min(xs), min(ys), max(xs), max(ys))


def _visible(sheet: Sheet) -> Iterator[tuple[int, Any]]:
    """Each annotation's kind, and its handle, which is open until the next is asked for."""
    raw = sheet.raw
    for at in range(raw.FPDFPage_GetAnnotCount(sheet.page)):
        annotation = raw.FPDFPage_GetAnnot(sheet.page, at)
        if not raw.FPDFAnnot_GetFlags(annotation) & _HIDDEN:
            yield raw.FPDFAnnot_GetSubtype(annotation), annotation
        raw.FPDFPage_CloseAnnot(annotation)


def embedded_files(document: Any) -> list[str]:
    from pypdfium2 import raw

    count = raw.FPDFDoc_GetAttachmentCount(document)
    return _file_notes(raw, (raw.FPDFDoc_GetAttachment(document, at) for at in range(count)))


def _file_notes(raw: Any, attachments: Iterable[Any]) -> list[str]:
    names = (_string(raw.FPDFAttachment_GetName, one) for one in attachments if one)
    return [f"[The embedded file {name} is not read.]" for name in names if name]


def _answer(raw: Any, fields: Any, widget: Any) -> tuple[str, str, str]:
    """A field's label, its answer, and what the page shows of that."""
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


def _typed(sheet: Sheet, text: str, edges: Edges, angle: int) -> Iterator[Glyph]:
    """Sets text into a rectangle, which is then the box of each of its characters."""
    left, right, top, bottom = levelled(edges, angle)
    lines = [line for line in text.splitlines() if line.strip()]
    pitch = min(max(bottom - top, 4) / max(len(lines), 1), 24 if len(lines) == 1 else 12)
    size, box = min(pitch, 10), sheet.shares(edges)
    for row, line in enumerate(lines):
        step = min(size / 2, max(right - left, 1) / len(line))
        baseline = top + (row + 0.5) * pitch + 0.3 * size
        starts = (left + at * step for at in range(len(line)))
        yield from with_spaces(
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


def _string(getter: Callable[..., int], *arguments: object) -> str:
    size = getter(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2 + 1))()
    getter(*arguments, buffer, size)
    return re.sub("\r\n?", "\n", bytes(buffer).decode("utf-16-le", "replace").replace("\0", ""))
