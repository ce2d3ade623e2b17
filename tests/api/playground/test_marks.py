"""PDFs that Chromium prints: what is read of them, and where the playground marks quotes."""

import json

import pytest
from playwright.sync_api import expect

from pharia_host.files.readers import read_pages
from pharia_skill.csi.files import to_base64
from tests.api.playground.conftest import run_json
from tests.files.pdfs import at, drawn
from tests.support.model_servers import says

pytestmark = pytest.mark.services

PROSE = (
    "The tenant shall keep the garden tidy, and shall tell the owner of any damage at once. " * 5
)
ARABIC = "السلام عليكم، المبلغ الإجمالي 1250 دولار لا غير"
HEBREW = "המחיר הוא 1,250.50 (כולל מס) עבור Windows 11 היום."


def printed(page, html):
    page.set_content(f'<body style="font: 10pt DejaVu Sans">{html}')
    return read_pages("a.pdf", page.pdf())[0]


def test_justified_columns_and_right_to_left_text_read_as_they_were_typed(page):
    text = printed(page, f'<p style="columns: 3; text-align: justify">{PROSE}')
    assert (text.split(), "\t" in text) == (PROSE.split(), False)
    assert printed(page, f"<p dir=rtl>{ARABIC}<br>{HEBREW}").split("\n") == [ARABIC, HEBREW]


@pytest.mark.parametrize("border", [0, 1])
def test_a_table_keeps_its_cells(page, border):
    rows = [["No", "Item", "Off", "Sum"], ["1", "A ladder with seven steps", "", "1.200"]]
    rows += [["20", "Nails", "5", "300"]]
    rows += [["21", "A long rope of hemp with a hook at one of its ends", "", "40"]]
    cells = "".join("<tr><td>{}<td width=120>{}<td>{}<td align=right>{}".format(*r) for r in rows)
    assert printed(page, f"<table border={border}>{cells}") == "\n".join(map("\t".join, rows))


def test_a_quote_is_marked_on_its_pages_picture(scripted, page):
    data = drawn(at(60, 720, "Annex to the lease", 20), at(300, 400, "Ann signs.", 20))
    scripted.model.script(says('{"name": "Ann"}'))
    page.goto(f"{scripted.url}/#local/pages")
    run_json(page, json.dumps({"file": {"name": "lease.pdf", "data": to_base64(data)}}))
    canvas = page.get_by_role("img", name="Page 1 of lease.pdf")
    expect(canvas).to_be_visible()
    sheet, mark = canvas.bounding_box(), page.locator(".sheet mark").bounding_box()
    assert (mark["x"] - sheet["x"]) / sheet["width"] == pytest.approx(0.5, abs=0.01)
    assert (mark["y"] + mark["height"] - sheet["y"]) / sheet["height"] == pytest.approx(
        0.5, abs=0.01
    )
    assert page.locator(".sheet mark").get_attribute("title") == "signers[0].name"
