"""An invoice of any length as typed values, each with its page, and a check of its sums."""

from datetime import date
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, Field

from pharia_skill import ChatParams, Csi, File, Message, NoTextError, Quote, skill

TASK = "Extract this invoice. Copy dates and amounts as they are written."
LOOK = "Extract the seller's name, the date of issue and the total amount from this invoice."
SCANNED = "is an image with no text.]"


class Input(BaseModel):
    file: File = Field(description="A PDF, an office file, a text or a picture.")
    locale: str | None = Field(None, description="How the invoice is written, such as en_GB.")


Money = Annotated[Decimal, Field(max_digits=12, decimal_places=2)]


class Line(BaseModel):
    description: Quote
    quantity: Decimal | None
    unit_price: Decimal | None
    amount: Money

    def multiplies(self) -> bool:
        if self.quantity is None or self.unit_price is None:
            return True
        return abs(self.quantity * self.unit_price - self.amount) < Decimal("0.01")


class Invoice(BaseModel):
    seller: Quote | None
    issued: date | None = Field(description="The invoice date (Rechnungsdatum)")
    lines: list[Line] = []
    subtotal: Money | None = Field(None, description="The sum before tax (Zwischensumme, netto)")
    total: Money = Field(description="The total due, with tax (Gesamtbetrag, Endbetrag, brutto)")


class Scan(BaseModel):
    seller: str = Field(max_length=80)
    issued: date | None
    total: Money


class Output(Invoice):
    adds_up: bool = False
    page: dict[str, int] = {}
    confidence: dict[str, float]


@skill
def invoice(csi: Csi, input: Input) -> Output:
    """Read the seller, the date, the lines and the total, and check that the lines add up."""
    try:
        pages = csi.read(input.file)
    except NoTextError:
        pages = []
    # Even one scanned page may hold the total.
    if not pages or any(page.endswith(SCANNED) for page in pages):
        return look_at(csi, input)
    read = csi.extract_document("default", pages, Invoice, instructions=TASK, locale=input.locale)
    found = read.value
    lines = sum(line.amount for line in found.lines)
    adds_up = lines in (found.subtotal, found.total) and all(map(Line.multiplies, found.lines))
    return Output(**dict(found), adds_up=adds_up, page=read.pages, confidence=read.confidence)


def look_at(csi: Csi, input: Input) -> Output:
    """Without the extra `ocr`, a scan is shown to a model called `vision`."""
    message, params = Message.user(LOOK, images=[input.file]), ChatParams(max_tokens=128)
    seen = csi.extract_detailed("vision", [message], Scan, params, locale=input.locale)
    return Output(**dict(seen.value), confidence=seen.confidence)
