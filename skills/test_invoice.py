import json
from datetime import date
from decimal import Decimal

import pytest

from pharia_skill import CsiError, File, NoTextError
from pharia_skill.testing import ScriptedCsi
from skills.invoice import Input, Scan, invoice

PAGES = ["Corner Bakery\nBread 4.00", "Cake 8.50\nTotal 12.50"]
SCANNED_PAGE = "[Page 2 is an image with no text.]"
PDF = File("a.pdf", b"%PDF-")


def reply(**amounts):
    plain = {"quantity": None, "unit_price": None}
    lines = [{"description": name, "amount": n, **plain} for name, n in amounts.items()]
    return json.dumps({"seller": "Corner Bakery", "lines": lines, "total": "12.50"})


def test_each_value_has_its_page_and_the_lines_add_up():
    csi = ScriptedCsi(reply(Bread="4.00", Cake="8.50"), pages={"a.pdf": PAGES})
    output = invoice(csi, Input(file=PDF, locale="en_GB"))
    assert (output.total, output.adds_up) == (Decimal("12.50"), True)
    assert [output.page[at] for at in ("/lines/0/amount", "/lines/1/amount", "/total")] == [1, 2, 2]
    (request,) = csi.requests
    assert (request.model, request.params.locale) == ("default", "en_GB")


def test_a_missing_line_shows():
    csi = ScriptedCsi(reply(Bread="4.00"), pages={"a.pdf": PAGES})
    assert not invoice(csi, Input(file=PDF)).adds_up


def test_a_quantity_from_the_wrong_column_shows():
    wrong = reply(Bread="4.00", Cake="8.50").replace("null", '"1"')
    assert not invoice(ScriptedCsi(wrong, pages={"a.pdf": PAGES}), Input(file=PDF)).adds_up


@pytest.mark.parametrize("pages", [NoTextError("No text."), ["Corner Bakery", SCANNED_PAGE]])
def test_a_file_with_a_scanned_page_is_shown_to_the_vision_model(pages):
    seen = Scan(seller="Corner Bakery", issued=date(2026, 4, 3), total=Decimal("12.50"))
    csi = ScriptedCsi(seen, pages={"a.pdf": pages})
    assert invoice(csi, Input(file=PDF)).seller == "Corner Bakery"
    assert (csi.requests[0].model, csi.requests[0].messages[0].images) == ("vision", [PDF])


def test_a_damaged_file_fails_with_its_own_cause():
    csi = ScriptedCsi(pages={"a.pdf": CsiError("It is damaged.")})
    with pytest.raises(CsiError, match="damaged"):
        invoice(csi, Input(file=PDF))
