import io
from datetime import date, datetime

import pytest
import xlsxwriter

from pharia_host.files import excel
from pharia_host.files.readers import read_pages
from pharia_host.files.text import Unreadable
from tests.files.archives import changed

SHEET = "xl/worksheets/sheet1.xml"
DISPLAYED = [
    (1234.5, '"$"#,##0.00', "$1,234.50"),
    (120, "#,##0.00 [$€-407]", "120.00 €"),
    (120, "0 €", "120 €"),
    (120, "0.00 zł", "120.00 zł"),
    (120, "#,##0 USD", "120 USD"),
    (120, 44, "$120.00"),
    (120, '_-* #,##0.00\\ "€"_-;\\-* #,##0.00\\ "€"_-', "120.00 €"),
    (25, '0" days"', "25 days"),
    (25, 'General" kg"', "25 kg"),
    (-5, "0.00;(0.00)", "(5.00)"),
    (-5, "0;[Red]0", "-5"),
    (1_234_567, '0.0,,"M"', "1.2M"),
    (12345, "0.00E+00", "1.23E+04"),
    (1.5, "# ?/?", "1 1/2"),
    (7, ";;;", ""),
    ("17", '"No. "@', "No. 17"),
    (1.5, "[h]:mm", "36:00:00"),
    (0.25, "h:mm AM/PM", "06:00:00"),
    (date(2026, 3, 4), 31, "2026-03-04"),
    (date(2026, 3, 4), '[$-411]ggge"年"m"月"d"日"', "2026-03-04"),
    (datetime(2026, 3, 4, 9, 30), "dd.mm.yyyy hh:mm", "2026-03-04 09:30:00"),
    (datetime(2026, 3, 4, 9, 30), 14, "2026-03-04"),
    ("Ring\r\ntwice _x000D_", "", "Ring twice _x000D_"),
]


def workbook(fill, **options):
    with xlsxwriter.Workbook(file := io.BytesIO(), {"in_memory": True, **options}) as book:
        fill(book, book.add_worksheet("S"))
    return file.getvalue()


def rows(data):
    (page,) = read_pages("a.xlsx", data)
    return page.removeprefix("# S\n\n").split("\n")


@pytest.mark.parametrize("date_1904", [False, True])
def test_cells_read_as_they_are_displayed(date_1904, monkeypatch):
    def fill(book, sheet):
        for number, (value, code, _) in enumerate(DISPLAYED):
            sheet.write(number, 0, "x")
            sheet.write(number, 1, value, book.add_format({"num_format": code}))

    monkeypatch.setattr(excel, "_CELLS_AT_ONCE", 10)
    assert rows(workbook(fill, date_1904=date_1904)) == [f"x\t{text}" for *_, text in DISPLAYED]


def test_a_merged_label_is_in_each_of_its_rows_and_hidden_cells_are_left_out():
    def fill(book, sheet):
        sheet.merge_range("A1:D2", "Sales")
        sheet.write_row("A3", ["Region", "Town", "Margin", "Sum"])
        sheet.merge_range("A4:A6", "North")
        for number, town in enumerate(["Aby", "Bro", "Cel"], 3):
            sheet.write_row(number, 1, [town, 99, number])
        sheet.write_row("B7", ["Dal", 99, 6])
        sheet.set_row(3, options={"hidden": True})
        sheet.set_column("C:C", options={"hidden": True})

    table = ["Region\tTown\tSum", "North\tBro\t4", "North\tCel\t5", "\tDal\t6"]
    assert rows(workbook(fill)) == ["Sales", "", *table]


def test_raised_and_struck_text_is_marked():
    def fill(book, sheet):
        sheet.write_rich_string("A1", "10", book.add_format({"font_script": 1}), "6")
        sheet.write("B1", 800, book.add_format({"font_strikeout": True}))

    assert rows(workbook(fill)) == ["10^6\t~~800~~"]


def test_a_shared_formula_with_no_value_has_its_own_references():
    cells = (
        '<row r="1"><c r="B1"><f t="shared" si="0" ref="B1:B2">A1*2</f></c></row>'
        '<row r="2"><c r="B2"><f t="shared" si="0"/></c></row>'
        '<row><c/><c t="inlineStr"><is><t>東京</t><rPh><t>トウキョウ</t></rPh></is></c></row>'
    )
    data = changed(
        workbook(lambda *_: 0), {SHEET: ("<sheetData/>", f"<sheetData>{cells}</sheetData>")}
    )
    assert rows(data) == ["=A1*2", "=A2*2", "東京"]


def test_a_text_box_and_a_chart_follow_the_cells():
    def fill(book, sheet):
        sheet.write_column("A1", [4, 5])
        sheet.insert_textbox("C1", "Net of tax")
        chart = book.add_chart({"type": "line"})
        chart.add_series({"values": "=S!A1:A2"})
        chart.set_title({"name": "Trend"})
        sheet.insert_chart("C9", chart)

    assert [row for row in rows(workbook(fill)) if row] == [
        *("4", "5", "[Chart: Trend]", "4", "5", "Net of tax")
    ]


def test_a_checkbox_has_its_tick():
    anchor = "<controlPr><anchor><from><col>1</col><row>2</row></from></anchor></controlPr>"
    control = f'<controls><control shapeId="2" r:id="box">{anchor}</control></controls></worksheet>'
    link = '<Relationship Id="box" Type="ctrlProp" Target="../box.xml"/></Relationships>'
    parts = {
        SHEET: ("</worksheet>", control),
        "xl/worksheets/_rels/sheet1.xml.rels": ("</Relationships>", link),
        "xl/box.xml": '<formControlPr objectType="CheckBox" checked="Checked"/>',
    }
    data = workbook(lambda _, sheet: sheet.insert_textbox("C1", "Paid"))
    assert rows(changed(data, parts)) == ["☒ Paid"]


def test_a_text_that_many_cells_share_cannot_grow_without_bound(monkeypatch):
    monkeypatch.setattr(excel, "_MOST_CHARACTERS", 5000)
    with pytest.raises(Unreadable, match="more than 5,000 characters"):
        rows(workbook(lambda _, sheet: sheet.write_column("A1", ["x" * 1000] * 6)))
