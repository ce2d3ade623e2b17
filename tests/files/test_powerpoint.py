from datetime import date

import pptx
import pytest
from lxml import etree
from pptx.chart.data import CategoryChartData, XyChartData
from pptx.enum.chart import XL_CHART_TYPE
from pptx.util import Cm

from pharia_host.files.readers import read_pages
from tests.files.archives import NAMESPACES, SCHEMAS, THREE_QUARTERS, changed, saved

BOX = (0, Cm(9), Cm(9), Cm(3))


@pytest.fixture
def deck():
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[6])
    return deck


def read(deck):
    return read_pages("a.pptx", saved(deck))


def add(deck, xml):
    deck.slides[0].shapes.element.extend(etree.fromstring(f"<all {NAMESPACES}>{xml}</all>"))


def test_a_chart_is_a_table_in_which_a_gap_stays_a_gap(deck):
    data = CategoryChartData(number_format="0%")
    data.categories = [date(2030, 1, 1), date(2030, 2, 1), date(2030, 3, 1)]
    data.add_series("Won", [0.1, None, 0.3])
    data.add_series("Lost", [0.4, 0.5, 0.6])
    chart = deck.slides[0].shapes.add_chart(XL_CHART_TYPE.LINE, *BOX, data).chart
    chart.chart_title.text_frame.text = "Bids"
    assert read(deck) == [
        "[Chart: Bids]\n\n\tWon\tLost\n"
        "2030-01-01\t10%\t40%\n2030-02-01\t\t50%\n2030-03-01\t30%\t60%"
    ]


def test_a_scatter_chart_gives_its_points(deck):
    data = XyChartData()
    data.add_series("Load").add_data_point(1.5, 20)
    deck.slides[0].shapes.add_chart(XL_CHART_TYPE.XY_SCATTER, *BOX, data)
    assert read(deck) == ["[Chart]\n\n\tLoad\n1.5\t20"]


def test_a_merged_label_is_in_each_of_its_rows(deck):
    table = deck.slides[0].shapes.add_table(2, 2, *BOX).table
    table.cell(0, 0).merge(table.cell(1, 0))
    table.cell(0, 0).text, table.cell(0, 1).text, table.cell(1, 1).text = "North", "Aby", "Bro"
    assert read(deck) == ["North\tAby\nNorth\tBro"]


def test_a_text_box_keeps_its_equation_its_raised_digits_and_its_numbers(deck):
    numbered = '<a:pPr><a:buAutoNum type="alphaLcParenR" startAt="2"/></a:pPr>'
    add(
        deck,
        f"""<mc:AlternateContent><mc:Choice Requires="a14"><p:sp><p:txBody>
        <a:p>{numbered}<a:r><a:t>Take </a:t></a:r><a14:m>{THREE_QUARTERS}</a14:m></a:p>
        <a:p>{numbered}<a:r><a:t>10</a:t></a:r>
        <a:r><a:rPr baseline="30000"/><a:t>6</a:t></a:r></a:p>
        </p:txBody></p:sp></mc:Choice><mc:Fallback><p:sp><a:blip/></p:sp></mc:Fallback>
        </mc:AlternateContent>""",
    )
    assert read(deck) == ["b) Take $\\frac{3}{4}$\nc) 10^6"]


def test_smartart_reads_in_the_order_of_its_outline(deck):
    namespace = f'xmlns:d="{SCHEMAS}/drawingml/2006/diagram"'
    add(deck, f'<p:graphicFrame><d:relIds {namespace} r:dm="art"/></p:graphicFrame>')
    points = "".join(
        f'<d:pt modelId="{text}"><d:t><a:p><a:r><a:t>{text}</a:t></a:r></a:p></d:t></d:pt>'
        for text in ("Pay", "Price", "Ask")
    )
    links = "".join(
        f'<d:cxn srcId="{above}" destId="{below}" srcOrd="{order}"/>'
        for above, below, order in (("top", "Pay", 1), ("top", "Ask", 0), ("Ask", "Price", 0))
    )
    link = '<Relationship Id="art" Type="diagramData" Target="../art.xml"/></Relationships>'
    parts = {
        "ppt/art.xml": f'<d:dataModel {namespace} {NAMESPACES}><d:pt modelId="top"/>'
        f"{points}{links}</d:dataModel>",
        "ppt/slides/_rels/slide1.xml.rels": ("</Relationships>", link),
    }
    assert read_pages("a.pptx", changed(saved(deck), parts)) == ["- Ask\n  - Price\n- Pay"]


def test_hidden_slides_are_empty_and_placeholders_stand_where_their_layout_puts_them(deck):
    deck.slides[0].shapes.add_textbox(*BOX).text = "Our lowest price"
    deck.slides[0].element.set("show", "0")
    slide = deck.slides.add_slide(deck.slide_layouts[1])
    slide.shapes.title.text, slide.placeholders[1].text = "Plan", "Body"
    for top, text in ((18, "Below"), (3, "Above"), (5, "Unseen")):
        (box := slide.shapes.add_textbox(0, Cm(top), Cm(9), Cm(1))).text = text
    box.element.nvSpPr.cNvPr.set("hidden", "1")
    assert read(deck) == ["", "# Plan\n\nAbove\n\nBody\n\nBelow"]
