"""The files are written by other libraries than those that read them, where there is one."""

import csv
import io
import tracemalloc
import zipfile
from datetime import date

import docx
import openpyxl
import pptx
import pytest
import xlsxwriter
from openpyxl.worksheet.formula import ArrayFormula
from pptx.util import Cm

from pharia_host.files.readers import read_pages
from pharia_host.files.tables import csv_rows
from pharia_host.files.text import Unreadable
from tests.files.archives import saved

ROWS = [["Item", "In", "Out"], ["Wages, May", "2000", ""], ["Rent", "", "900"]]
TABLE = "Item\tIn\tOut\nWages, May\t2000\t\nRent\t\t900"


def filled(table):
    for r, row in enumerate(ROWS):
        for c, text in enumerate(row):
            table.cell(r, c).text = text


def test_word_gives_its_paragraphs_lists_and_tables():
    document = docx.Document()
    document.add_heading("Costs <2030>")
    document.add_paragraph("About 10").add_run("6").font.superscript = True
    document.add_paragraph("Pay the rent", style="List Bullet")
    filled(document.add_table(3, 3))
    assert read_pages("a.docx", saved(document)) == [
        f"# Costs <2030>\n\nAbout 10^6\n\n- Pay the rent\n\n{TABLE}"
    ]
    with pytest.raises(Unreadable, match="holds no text"):
        read_pages("a.docx", saved(docx.Document()))


def test_word_gives_each_header_and_footer_that_is_shown_once():
    document = docx.Document()
    document.add_paragraph("Invoice 7")
    first = document.sections[0]
    first.header.paragraphs[0].text = "Müller & Co\tBonn"
    cells = first.footer.add_table(1, 2, Cm(9)).rows[0].cells
    cells[0].text, cells[1].text = "IBAN DE02", "VAT DE13"
    first.first_page_footer.paragraphs[0].text = "Old IBAN"
    first.even_page_header.paragraphs[0].text = "Even"
    for text in ("Müller & Co\tBonn", "Terms"):
        header = document.add_section().header
        header.is_linked_to_previous = False
        header.paragraphs[0].text = text
    assert read_pages("a.docx", saved(document)) == [
        "Müller & Co\tBonn\n\nTerms\n\nInvoice 7\n\nIBAN DE02\tVAT DE13"
    ]
    document.sections[1].different_first_page_header_footer = True
    document.settings.odd_and_even_pages_header_footer = True
    (page,) = read_pages("a.docx", saved(document))
    assert (page.count("Old IBAN"), page.count("Even")) == (1, 1)


def test_a_formula_with_no_saved_value_gives_its_text():
    book = openpyxl.Workbook()
    book.active.append([2, 0, "=SUM(A1:B1)", ArrayFormula("D1", "=MAX(A1:B1*2)")])
    assert read_pages("a.xlsx", saved(book)) == ["# Sheet\n\n2\t0\t=SUM(A1:B1)\t=MAX(A1:B1*2)"]


@pytest.mark.parametrize(("calculated", "shown"), [(False, "=A1-2"), (True, "0")])
def test_a_formulas_zero_counts_only_if_it_was_calculated(calculated, shown):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        book.calc_on_load = not calculated
        book.add_worksheet("May").write_row(0, 0, [2, "=A1-2", 0])
    assert read_pages("a.xlsx", file.getvalue()) == [f"# May\n\n2\t{shown}\t0"]


def test_powerpoint_gives_a_page_for_each_slide():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    filled(slide.shapes.add_table(3, 3, 0, Cm(12), Cm(9), Cm(3)).table)
    slide.shapes.add_group_shape().shapes.add_textbox(0, Cm(8), Cm(9), Cm(1)).text = "One\vTwo"
    slide.shapes.title.text = "Costs"
    slide.notes_slide.notes_text_frame.text = "Speak slowly."
    deck.slides.add_slide(deck.slide_layouts[6])
    assert read_pages("a.pptx", saved(deck)) == [
        f"# Costs\n\nOne\nTwo\n\n{TABLE}\n\nSpeak slowly.",
        "",
    ]


def test_excel_gives_each_sheet_as_it_is_shown():
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        sheet = book.add_worksheet("May")
        sheet.write("B2", "Our costs")
        for number, row in enumerate(ROWS):
            sheet.write_row(3 + number, 1, row)
        book.add_worksheet("Scratch").hide()
        book.worksheets()[1].write("A1", "unseen")
        sheet = book.add_worksheet("Kinds")
        styled = [(date(2030, 1, 2), "d/m/yy"), (0.07, "0%"), (123, "00000"), (0.1 + 0.2, "")]
        for column, (value, style) in enumerate(styled):
            sheet.write(0, column, value, book.add_format({"num_format": style}))
        sheet.write_formula("E1", "=1+1", None, 2)
        sheet.write("XFD9000", True)
    assert read_pages("a.xlsx", file.getvalue()) == [
        f"# May\n\nOur costs\n\n{TABLE}",
        "",
        "# Kinds\n\n2030-01-02\t7%\t00123\t0.3\t2\t\n\t\t\t\t\tTRUE",
    ]


def test_a_small_file_that_unpacks_to_a_huge_one_is_refused():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/document.xml", bytes(33 << 20))
    with pytest.raises(Unreadable, match="unpacks to more than 32 MB"):
        read_pages("a.docx", file.getvalue())


@pytest.mark.parametrize(
    "text",
    [
        'Item,In,Out\n"Wages, May",2000,\nRent,,900\n',
        'Item, In, Out\r\n"Wages,\r\nMay", "2000"\r\n\r\nRent, , 900',
        "\ufeffItem;In;Out;;\nWages, May;2000;;;\nRent;;900;;\n;;;;\n",
        "sep=:\nItem:In:Out\nWages, May:2000:\nRent::900\n",
        TABLE,
    ],
)
def test_csv_reads_the_same_however_it_is_divided(text):
    assert read_pages("a.csv", text.encode()) == [TABLE]


def test_commas_in_numbers_and_titles_do_not_divide_cells():
    text = "Prices, 2030\n\nNet;Gross\n1,5;1,8\n2,5;3,0\n"
    assert read_pages("a.csv", text.encode()) == ["Prices, 2030\n\nNet\tGross\n1,5\t1,8\n2,5\t3,0"]


def test_a_stray_quotation_mark_between_tabs_is_text_and_costs_no_row():
    text = 'Item\tSize\n"Nail\t2\nBolt\t3\n"Big" nut\t4\n"Two\nlines"\t5\n'
    assert read_pages("a.tsv", text.encode()) == [text.replace('"Two\nlines"', "Two lines").strip()]


@pytest.mark.parametrize(
    "text",
    [
        'Item\tSize\n"Nail\t2\nBolt\t3\nPipe\t12"\nNut\t4',
        'Item\tSize\tNote\nNail\t"2\t\nPipe\t12"\tlong',
        '"Item, kind\tSize\nNail, iron\t2\nBolt, brass\t3',
    ],
)
def test_stray_quotation_marks_between_tabs_do_not_pair_up_across_rows(text):
    assert read_pages("a.tsv", text.encode()) == [text]


def test_a_cell_may_be_as_long_as_its_file():
    assert read_pages("a.csv", b"a,b\n1," + b"x" * 200_000) == ["a\tb\n1\t" + "x" * 200_000]


def test_lines_that_each_leave_a_quotation_mark_open_are_parsed_at_most_twice(monkeypatch):
    parsed, reader = [], csv.reader

    def counting(lines, **options):
        return reader((parsed.append(line) or line for line in lines), **options)

    monkeypatch.setattr(csv, "reader", counting)
    rows = list(csv_rows(enumerate(['a","b\n'] * 100, 1), ",", 1000))
    assert [number for number, _ in rows] == list(range(1, 101))
    assert len(parsed) <= 201


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_table_needs_no_object_for_each_cell(end):
    data = ("id,name,city\n" + "20471,Müller,Bonn\n" * 20_000).replace("\n", end).encode()
    read_pages("a.csv", data[:13])  # So that what is loaded once does not count.
    tracemalloc.start()
    try:
        (page,) = read_pages("a.csv", data)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(data)
    finally:
        tracemalloc.stop()
    assert page == data.decode().replace(",", "\t").replace(end, "\n").rstrip()
