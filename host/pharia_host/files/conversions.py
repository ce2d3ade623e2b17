"""What anydoc works out for us: Word's numbering and layout, equations, and Excel's formats.

It holds all of its input in memory, and cannot tell hidden or raised text from other text. So it
gets small files that we put together, and never a user's own. Of its functions, only
`to_document` is called, which cannot reach the network.
"""

import io
import itertools
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal
from xml.sax.saxutils import escape, quoteattr

import anydoc
from lxml import etree

from .office import Element
from .tables import table_text
from .text import Unreadable

_SCHEMAS = "http://schemas.openxmlformats.org"
_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
_ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}


def _converted(parts: Mapping[str, bytes | str], kind: Literal["docx", "xlsx"]) -> anydoc.Document:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    try:
        return anydoc.to_document(file.getvalue(), kind)
    except anydoc.ResourceLimitError as error:
        raise Unreadable(f"it is too large or nested too deeply ({error}); split it") from None


def word_text(parts: Mapping[str, bytes]) -> str:
    """`parts` has the XML of the `document`, and may have its `styles`, `numbering` and notes."""
    document = _converted({f"word/{name}.xml": xml for name, xml in parts.items()}, "docx")
    writer = _Writer()
    blocks = [writer.blocks(document.blocks)]
    notes = {note.id: note for note in document.notes}
    for name, number in list(writer.notes.items()):
        if name in notes:
            blocks.append(f"[^{number}]: {writer.blocks(notes[name].blocks)}")
    return "\n\n".join(blocks)


def word_document(content: Iterable[Element]) -> bytes:
    body = b"".join(etree.tostring(element, with_tail=False) for element in content)
    start = f'<w:document xmlns:w="{_SCHEMAS}/wordprocessingml/2006/main"><w:body>'
    return start.encode() + body + b"</w:body></w:document>"


def equation(math: Element) -> str:
    """An equation of Office in LaTeX, between dollar signs."""
    paragraph = etree.Element(f"{{{_SCHEMAS}/wordprocessingml/2006/main}}p")
    paragraph.append(etree.fromstring(etree.tostring(math, with_tail=False)))
    return word_text({"document": word_document([paragraph])})


class _Writer:
    def __init__(self) -> None:
        self.notes: dict[str, int] = {}

    def blocks(self, blocks: Iterable[anydoc.Block] | None, *, in_cell: bool = False) -> str:
        return "\n\n".join(filter(str.strip, (self._block(b, in_cell) for b in blocks or ())))

    def _block(self, block: anydoc.Block, in_cell: bool) -> str:
        match block.kind:
            case "list" if items := block.list:
                return ("\n" if items.marker == "bullet" else "\n\n").join(self._items(items))
            case "table" if table := block.table:
                return "\n\n".join(filter(None, self._table(table.grid)))
            case "block_quote":
                return self.blocks(block.blocks, in_cell=in_cell)
            case "code_block":
                return block.text or ""
            case "math":
                return f"${block.text}$"
        text = self._inlines(block.content).strip()
        if block.kind == "heading" and text and not in_cell:
            return f"{'#' * min(block.level or 1, 6)} {' '.join(text.split())}"
        return text

    def _inlines(self, inlines: Iterable[anydoc.Inline] | None) -> str:
        return "".join(map(self._inline, inlines or ()))

    def _inline(self, inline: anydoc.Inline) -> str:
        match inline.kind:
            case "link":
                return self._inlines(inline.content)
            case "line_break":
                return "\n"
            case "math":
                return f"${inline.text}$"
            case "checkbox":
                return "☒" if inline.checked else "☐"
            case "note_ref":
                return f"[^{self.notes.setdefault(inline.note_id or '', len(self.notes) + 1)}]"
        return inline.text or ""

    def _items(self, items: anydoc.List) -> Iterator[str]:
        for number, item in enumerate(items.items, items.start):
            label = "-" if items.marker == "bullet" else f"{numeral(number, items.marker)}."
            blocks = item.blocks
            more = [self._block(block, False) for block in blocks]
            # A list that goes on at a lower level hangs from an item with no text of its own.
            own = more.pop(0) if blocks and blocks[0].kind != "list" else ""
            # A table's first column may hold nothing but such a number.
            is_shown = own or items.marker != "bullet"
            lines = [f"{item.marker_label or label} {own}".rstrip()] if is_shown else []
            # Indenting a table would put spaces into its first cells.
            lines += [text if "\t" in text else _indented(text) for text in more if text]
            if lines:
                yield ("\n" if items.marker == "bullet" else "\n\n").join(lines)

    def _table(self, grid: Sequence[Sequence[anydoc.CellSlot]]) -> Iterator[str]:
        """A cell that spans rows is repeated in each. Some rows only lay the page out."""

        def blocks(slot: anydoc.CellSlot) -> list[anydoc.Block]:
            return cell.blocks if (cell := slot.cell) else []

        def texts(row: Sequence[anydoc.CellSlot]) -> Iterator[str]:
            for column, slot in enumerate(row):
                if slot.kind == "covered" and slot.origin_col == column:
                    slot = grid[slot.origin_row or 0][column]
                yield self.blocks(blocks(slot), in_cell=True)

        def is_layout(row: Sequence[anydoc.CellSlot]) -> bool:
            return width == 1 or any(b.kind == "table" for slot in row for b in blocks(slot))

        width = max(map(len, grid), default=0)
        for layout, rows in itertools.groupby(grid, is_layout):
            if layout:
                yield from (self.blocks(blocks(slot)) for row in rows for slot in row)
            else:
                yield table_text(list(texts(row)) for row in rows)


def _indented(text: str) -> str:
    return "\n".join(line and f"  {line}" for line in text.split("\n"))


def numeral(number: int, kind: str) -> str:
    """A list item's number, where `kind` is `decimal` or such as `lower_alpha`, `upper_roman`."""
    if kind == "decimal" or not 0 < number < 4000:
        return str(number)
    if kind.endswith("alpha"):
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        text = ""
        for value, letters in _ROMAN.items():
            count, number = divmod(number, value)
            text += letters * count
    return text.upper() if kind.startswith("upper") else text


def displayed(cells: Sequence[tuple[float | str, str]]) -> list[str]:
    """What Excel shows for each value under its format code."""
    if not cells:
        return []
    codes = {code: number for number, code in enumerate(dict.fromkeys(c for _, c in cells))}
    formats = (
        f'<numFmt numFmtId="{200 + n}" formatCode={quoteattr(c)}/>' for c, n in codes.items()
    )
    styles = (f'<xf numFmtId="{200 + number}"/>' for number in codes.values())

    def row(number: int, value: float | str, code: str) -> str:
        content = f"><v>{value!r}</v>"
        if isinstance(value, str):
            content = f' t="inlineStr"><is><t>{escape(value)}</t></is>'
        # The first cell keeps a row whose value is shown as nothing.
        return (
            f'<row r="{number}"><c r="A{number}"><v>1</v></c>'
            f'<c r="B{number}" s="{codes[code]}"{content}</c></row>'
        )

    rows = "".join(row(number, *cell) for number, cell in enumerate(cells, 1))
    main = f'xmlns="{_SCHEMAS}/spreadsheetml/2006/main"'
    links = f"{_SCHEMAS}/officeDocument/2006/relationships"
    parts = {
        "xl/workbook.xml": f'<workbook {main} xmlns:r="{links}">'
        '<sheets><sheet name="a" sheetId="1" r:id="a"/></sheets></workbook>',
        "xl/_rels/workbook.xml.rels": f'<Relationships xmlns="{_SCHEMAS}/package/2006/'
        f'relationships"><Relationship Id="a" Type="{links}/worksheet" Target="sheet.xml"/>'
        "</Relationships>",
        "xl/styles.xml": f"<styleSheet {main}><numFmts>{''.join(formats)}</numFmts>"
        f"<cellXfs>{''.join(styles)}</cellXfs></styleSheet>",
        "xl/sheet.xml": f"<worksheet {main}><sheetData>{rows}</sheetData></worksheet>",
    }
    (table,) = filter(None, (block.table for block in _converted(parts, "xlsx").blocks))
    writer = _Writer()
    return ["".join(writer.blocks(s.cell.blocks) for s in row[1:] if s.cell) for row in table.grid]
