from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest

from pharia_skill import CsiError, File
from pharia_skill.testing import ScriptedCsi
from skills.invoice import Input, Invoice, invoice

BAKERY = Invoice(seller="Corner Bakery", issued=date(2026, 4, 3), total=Decimal("12.50"))
SCANNED_PAGE = "[Page 2 is an image with no text.]"
PDF = File("a.pdf", b"%PDF-")


def test_a_pdf_with_text_goes_to_the_default_model_as_text():
    csi = ScriptedCsi(BAKERY, pages={"a.pdf": ["Corner Bakery", "Total 12.50"]})
    assert invoice(csi, Input(file=PDF, locale="en_GB")).total == Decimal("12.50")
    (request,) = csi.requests
    assert (request.model, request.params.locale) == ("default", "en_GB")
    assert request.messages[0].content.endswith("Corner Bakery\n\nTotal 12.50")
    assert not request.messages[0].images


@pytest.mark.parametrize("pages", [CsiError("It holds no text."), ["Corner Bakery", SCANNED_PAGE]])
def test_a_file_with_a_scanned_page_is_shown_to_the_vision_model(pages):
    csi = ScriptedCsi(BAKERY, pages={"a.pdf": pages})
    assert invoice(csi, Input(file=PDF)).seller == "Corner Bakery"
    assert (csi.requests[0].model, csi.requests[0].messages[0].images) == ("vision", [PDF])


def test_a_real_model_reads_a_total_that_has_a_group_separator(host_csi):
    file = File.from_path(Path(__file__).with_name("cases") / "invoices/joinery.txt")
    output = invoice(host_csi, Input(file=file))
    assert output.total == Decimal("1468.20")
    assert 0 < output.confidence["/total"] <= 1
