"""Writes headings, paragraphs and tables as a PDF, a Word file or a workbook."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import docx
import openpyxl
from fpdf import FPDF


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Table:
    """With `ruled`, the first row is a header, which a PDF repeats on each page."""

    rows: Sequence[Sequence[str]]
    ruled: bool = True


Block = str | Heading | Table


def write(path: Path, blocks: Sequence[Block], style: int) -> None:
    """`style` picks a PDF's typeface, size and rules."""
    if path.suffix == ".pdf":
        pdf(blocks, style).output(str(path))
    elif path.suffix == ".docx":
        _word(path, blocks)
    else:
        _excel(path, blocks)


class _Numbered(FPDF):
    def footer(self) -> None:
        self.set_y(-14)
        self.set_font(size=8)
        self.cell(0, 5, f"- {self.page_no()} -", align="C")


def pdf(blocks: Sequence[Block], style: int) -> FPDF:
    file, size = _Numbered(), 10 + style % 3
    file.core_fonts_encoding = "cp1252"
    file.set_margins(20, 20)
    file.set_font(("helvetica", "times")[style % 2], size=size)
    file.add_page()
    for block in blocks:
        is_heading = isinstance(block, Heading)
        file.set_font(style="B" * is_heading, size=size + 3 * is_heading)
        if isinstance(block, Table):
            columns = list(zip(*block.rows, strict=True))
            with file.table(
                borders_layout=("ALL", "HORIZONTAL_LINES", "NONE")[style % 3 if block.ruled else 2],
                col_widths=[6 + max(map(file.get_string_width, column)) for column in columns],
                text_align=["R" if c[-1][-1:] in "0123456789€" else "L" for c in columns],
                first_row_as_headings=block.ruled,
                line_height=7,
            ) as table:
                for row in block.rows:
                    table.row(row)
        else:
            text = block.text if isinstance(block, Heading) else block
            file.multi_cell(0, 6, text, align="LJ"[style % 2], new_x="LMARGIN", new_y="NEXT")
        file.ln(4)
    return file


def _word(path: Path, blocks: Sequence[Block]) -> None:
    file = docx.Document()
    for block in blocks:
        if isinstance(block, Heading):
            file.add_heading(block.text, 2)
        elif isinstance(block, Table):
            table = file.add_table(0, len(block.rows[0]))
            for row in block.rows:
                for cell, text in zip(table.add_row().cells, row, strict=True):
                    cell.text = text
            file.add_paragraph()
        else:
            file.add_paragraph(block)
    file.save(str(path))


def _excel(path: Path, blocks: Sequence[Block]) -> None:
    book = openpyxl.Workbook()
    sheet = book.worksheets[0]
    for block in blocks:
        if isinstance(block, Table):
            rows = block.rows
        else:
            text = block.text if isinstance(block, Heading) else block
            rows = [[line] for line in text.splitlines()]
        for row in (*rows, []):
            sheet.append([int(cell) if cell.isdigit() else cell for cell in row])
    book.save(path)
