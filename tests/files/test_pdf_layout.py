import io
import random
import re

import matplotlib.figure
import pytest
from fpdf import FPDF
from PIL import Image

from pharia_host.files.layout.page import Page
from pharia_host.files.layout.spans import Glyph
from pharia_host.files.readers import read_pages
from pharia_host.files.text import Unreadable
from tests.files.pdfs import at, drawn

LEFT = [
    "The museum opens at ten and",
    "closes when the last guest has",
    "left the hall of old engines.",
]
RIGHT = [
    "Children under twelve may come",
    "in for nothing on the first day",
    "of each month with a parent.",
]


def read(*drawing, **options):
    (page,) = read_pages("a.pdf", drawn(*drawing, **options))
    return page


def grid(rows, lefts, top=700):
    return [
        [at(x, top - 14 * n, text) if text else b"" for x, text in zip(lefts, row, strict=True)]
        for n, row in enumerate(rows)
    ]


def by_rows(cells):
    return [cell for row in cells for cell in row]


def by_columns(cells):
    return by_rows(zip(*cells, strict=True))


def shuffled(cells):
    return random.Random(0).sample(by_rows(cells), len(by_rows(cells)))


any_order = pytest.mark.parametrize("order", [by_rows, by_columns, shuffled])


@any_order
def test_a_table_keeps_its_columns_and_empty_cells(order):
    rows = [
        ["Day", "Purpose", "Debit", "Credit"],
        ["1 June", "Rent", "840.00", ""],
        ["", "Refund", "", "840.00"],
        ["9 June", "", "12.00", "3.00"],
    ]
    expected = "\n".join("\t".join(row).rstrip("\t") for row in rows)
    assert read(*order(grid(rows, [50, 120, 300, 380]))) == expected


@any_order
@pytest.mark.parametrize(
    "rows",
    [
        [["Order:", "A 7"], ["Buyer:", "Eva Holm"], ["Sum:", "31.50"]],
        [["Name", "Eva Holm"], ["City", "Ystad"], ["Country", "Sweden"]],
    ],
)
def test_values_stay_with_their_labels(order, rows):
    assert read(*order(grid(rows, [50, 200]))) == "\n".join(map("\t".join, rows))


@any_order
def test_columns_of_prose_are_read_one_after_the_other(order):
    title = at(50, 730, "A guide for those who visit the museum for the first time this year", 14)
    text = read(*order(grid(zip(LEFT, RIGHT, strict=True), [50, 300])), title)
    assert text.split("\n\n")[1:] == ["\n".join(LEFT), "\n".join(RIGHT)]
    assert text.startswith("## A guide")


def test_addresses_side_by_side_do_not_mix():
    one, other = ["Eva Holm", "Quay 7", "27139 Ystad"], ["Jon Berg", "Hill 12", "0150 Oslo"]
    text = read(*by_columns(grid(zip(one, other, strict=True), [50, 300])))
    assert text.split("\n\n") == ["\n".join(one), "\n".join(other)]


def test_a_cell_of_several_lines_stays_in_its_row():
    header = at(50, 700, "Item") + at(250, 700, "Price")
    wrapped = at(50, 680, "Ladder with seven") + at(50, 668, "steps") + at(250, 674, "89.00")
    assert read(header, wrapped) == "Item\tPrice\nLadder with seven steps\t89.00"


def test_fpdfs_table_with_cells_that_are_centred_on_their_rows():
    rows = [["No.", "Item", "Price of one"], ["1", "A ladder with seven steps", "89.00"]]
    rows += [["2", "Nails", "3.00"]]
    document = FPDF()
    document.add_page()
    document.set_font("helvetica", size=10)
    with document.table(rows, width=70, col_widths=(15, 35, 20)):
        pass
    assert read_pages("a.pdf", bytes(document.output())) == ["\n".join(map("\t".join, rows))]


def test_amounts_stay_under_a_header_that_is_set_to_the_other_side():
    header = at(50, 700, "Item") + at(200, 700, "Out") + at(350, 700, "In")
    rows = at(50, 686, "Tea") + at(310, 686, "4.00") + at(50, 672, "Tip") + at(460, 672, "1.00")
    assert read(header, rows) == "Item\tOut\tIn\nTea\t4.00\nTip\t\t1.00"


def test_a_cell_that_fills_its_column_stays_apart_from_the_next():
    rows = [["Nail", "small", "2"], ["Hammer", "large", "1"]]
    assert read(*by_rows(grid(rows, [50, 91.5, 200]))) == "Nail\tsmall\t2\nHammer\tlarge\t1"


def test_a_rule_parts_the_numbers_of_narrow_cells():
    assert read(at(50, 700, "1"), at(59, 700, "200 kg"), b"57.3 696 m 57.3 710 l S") == "1\t200 kg"


def test_a_clauses_number_stays_with_its_text():
    text = read(at(50, 700, "4.2"), at(80, 700, LEFT[0]), at(80, 688, LEFT[1]))
    assert text == f"4.2 {LEFT[0]}\n{LEFT[1]}"


@pytest.mark.parametrize(
    ("before", "small", "rise", "after", "expected"),
    [
        ("Pay $75", "2", 4, " now", "Pay $75^2 now"),
        ("About 10", "-3", 4, " m", "About 10^-3 m"),
        ("", "1", 4, "500 a day", "^1 500 a day"),
        ("May 3", "rd", 4, ", 2030", "May 3rd, 2030"),
        ("CO", "2", -2, " tax", "CO2 tax"),
        ("101", "2", -2, " is 5", "101_2 is 5"),
    ],
)
def test_raised_and_lowered_digits_join_no_number(before, small, rise, after, expected):
    line = f"({before}) Tj /F 7 Tf {rise} Ts ({small}) Tj /F 10 Tf 0 Ts ({after}) Tj"
    assert read(f"BT /F 10 Tf 50 700 Td {line} ET".encode()) == expected


def test_a_raised_digit_that_is_drawn_last_finds_its_number():
    text = read(at(50, 700, "75"), at(50, 686, "Next line"), at(61.3, 704, "2", 7))
    assert text == "75^2\nNext line"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("Send the docu-", "ments today.", "Send the documents today."),
        ("Zur Über-", "weisung", "Zur Überweisung"),
        ("A state-of-the-", "art pump", "A state-of-the-art pump"),
        ("The Baden-", "Baden office", "The Baden-Baden office"),
        ("Add-on or add-", "on", "Add-on or add-on"),
        ("Ein-", "und Ausgang", "Ein-\nund Ausgang"),
        ("Your order INV-", "DE-2024 is late", "Your order INV-DE-2024 is late"),
        ("The part 12AB-", "CD is late", "The part 12AB-CD is late"),
        ("Write to kim-", "lee@example.org", "Write to kim-lee@example.org"),
        ("Balance 12.00-", "30 days", "Balance 12.00-\n30 days"),
    ],
)
def test_a_word_that_a_line_break_cut_is_mended(first, second, expected):
    assert read(at(50, 700, first), at(50, 688, second)) == expected


def test_overprinted_text_is_read_once_and_real_repeats_stay():
    lines = [at(50, 700 - 14 * n, "Bill 1100") for n in range(8)]
    again = [at(50.4, 700.3 - 14 * n, "Bill 1100") for n in range(8)]
    assert read(*lines, *again) == "\n".join(["Bill 1100"] * 8)


def test_a_watermark_does_not_cut_into_the_text():
    mark = b"BT /F 40 Tf .7 .7 -.7 .7 60 660 Tm (COPY) Tj ET "
    text = read(at(50, 700, LEFT[0]), mark, at(50, 688, LEFT[1]))
    assert text == f"{LEFT[0]}\n{LEFT[1]}\n\nCOPY"


def test_what_is_typed_on_a_page_or_into_its_form_stands_by_its_label():
    labels = at(50, 700, "Policy:"), at(50, 680, "Town:"), at(66, 660, "Yes"), at(166, 660, "No")
    field = {"/Subtype": "/Widget"}
    annotations = [
        {"/Subtype": "/Text", "/Rect": (0, 0, 9, 9), "/Contents": "Check this"},
        field | {"/FT": "/Tx", "/T": "f1", "/V": "Łódź", "/Rect": (150, 676, 300, 690)},
        field | {"/FT": "/Btn", "/T": "f2", "/AS": "/Off", "/Rect": (50, 658, 60, 668)},
        field | {"/FT": "/Btn", "/T": "f3", "/AS": "/On", "/Rect": (150, 658, 160, 668)},
        field | {"/FT": "/Tx", "/T": "pin", "/V": "1234", "/Ff": 1 << 13, "/Rect": (0, 0, 9, 9)},
        {"/Subtype": "/FreeText", "/Rect": (150, 696, 300, 710), "/Contents": "P-208"},
        {"/Subtype": "/FreeText", "/Rect": (0, 0, 9, 9), "/Contents": "Hidden", "/F": 2},
    ]
    assert read(*labels, annotations=annotations) == (
        "Policy:\tP-208\nTown:\tŁódź\n☐ Yes\t☒ No\n[Comment: Check this]"
    )


@pytest.mark.parametrize(
    ("line", "text"),
    [
        (b"80 703 m 97 703 l S", "Price ~~800~~ 950"),
        (b"80 702.6 17 0.6 re f", "Price ~~800~~ 950"),
        (b"54 703 m 97 703 l S", "~~Price 800~~ 950"),
        (b"80 698.5 m 97 698.5 l S", "Price 800 950"),
        (b"20 703 m 400 703 l S", "Price 800 950"),
        (b" ".join(b"%d 703 m %d 703 l S" % (x, x + 6) for x in range(9, 400, 9)), "Price 800 950"),
    ],
    ids=["stroke", "bar", "two words", "underline", "a form's line", "dashes"],
)
def test_what_a_line_is_drawn_through_is_marked(line, text):
    assert read(at(54.4, 700, "Price 800 950"), line) == text


def test_what_a_reviewer_has_struck_out_is_marked():
    quad = (80, 709, 97, 709, 80, 698, 97, 698)
    strike = {"/Subtype": "/StrikeOut", "/Rect": (80, 698, 97, 709), "/QuadPoints": [*quad]}
    assert read(at(54.4, 700, "Price 800 950"), annotations=[strike]) == "Price ~~800~~ 950"


@pytest.mark.parametrize(("width", "note"), [(20, ""), (70, "\n[Picture]")])
def test_a_picture_that_is_more_than_a_logo_and_an_embedded_file_are_named(width, note):
    file = FPDF()
    file.add_page()
    file.set_font("Helvetica")
    file.text(20, 20, "Invoice")
    file.image(Image.new("L", (30, 20)), 20, 40, width)
    file.embed_file(bytes=b"<a/>", basename="data.xml")
    pages = read_pages("a.pdf", bytes(file.output()))
    assert pages == [f"Invoice{note}\n[The embedded file data.xml is not read.]"]


def test_an_embedded_file_is_not_the_text_of_a_blank_page():
    file = FPDF()
    file.add_page()
    file.embed_file(bytes=b"<a/>", basename="data.xml")
    with pytest.raises(Unreadable, match="no text"):
        read_pages("a.pdf", bytes(file.output()))


@pytest.mark.parametrize("rotate", [90, 180, 270])
def test_a_rotated_page_reads_the_same(rotate):
    cells = by_rows(grid([["Net", "Tax", "Gross"], ["10", "", "10"]], [50, 150, 250]))
    assert read(*cells, rotate=rotate) == "Net\tTax\tGross\n10\t\t10"


@pytest.mark.parametrize("seed", range(5))
def test_no_number_is_lost_or_changed_wherever_it_stands(seed):
    rng = random.Random(seed)
    places = rng.sample([(x, y) for x in range(20, 540, 65) for y in range(40, 760, 13)], 150)
    numbers = [f"{rng.uniform(0, 9999):.2f}" for _ in places]
    text = read(
        *(at(x + rng.randrange(15), y, n) for (x, y), n in zip(places, numbers, strict=True))
    )
    assert sorted(re.findall(r"[\d.]+", text)) == sorted(numbers)


@pytest.mark.parametrize("font_type", [3, 42])
def test_matplotlibs_table_and_right_to_left_text(font_type):
    figure, file = matplotlib.figure.Figure(), io.BytesIO()
    axes = figure.subplots()
    axes.axis("off")
    axes.table([["May", "", "7.50"]], colLabels=["Month", "Out", "In"], loc="center")
    figure.text(0.1, 0.9, "Über $10^6$ Stück")
    figure.text(0.1, 0.1, "המחיר הוא 1,250.50 שקל")
    with matplotlib.rc_context({"pdf.fonttype": font_type}):
        figure.savefig(file, format="pdf")
    assert read_pages("a.pdf", file.getvalue())[0].split("\n\n") == [
        "Über 10^6 Stück",
        "Month\tOut\tIn\nMay\t\t7.50",
        "המחיר הוא 1,250.50 שקל",
    ]


def test_vertical_japanese_is_read_downwards_from_the_right():
    columns = ["吾輩は猫である", "名前はまだ無い"]
    glyphs = [
        Glyph(character, (x, row, x, row), 100 - 14 * x, 110 - 14 * x, 10 * row, 10)
        for x, column in enumerate(columns)
        for row, character in enumerate(column)
    ]
    assert Page(glyphs).text == "\n".join(columns)
