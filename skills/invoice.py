"""Typed values out of a file: its own text is read, and a scan is shown to a vision model."""

from datetime import date
from decimal import Decimal

from pydantic import BaseModel, Field

from pharia_skill import ChatParams, Csi, CsiError, File, Message, skill

TASK = "Extract the seller's name, the date of issue and the total amount from this invoice."
SCANNED = "is an image with no text.]"


class Input(BaseModel):
    file: File = Field(description="A PDF, an office file, a text or a picture.")
    locale: str | None = Field(None, description="How the invoice is written, such as en_GB.")


class Invoice(BaseModel):
    seller: str = Field(max_length=80)
    issued: date | None
    total: Decimal = Field(max_digits=12, decimal_places=2)


class Output(Invoice):
    confidence: dict[str, float]


@skill
def invoice(csi: Csi, input: Input) -> Output:
    """Read the seller, the date and the total. A scan needs a model called `vision`."""
    try:
        pages = csi.read(input.file)
    except CsiError:
        pages = []
    # Even one scanned page may hold the total.
    if pages and not any(page.endswith(SCANNED) for page in pages):
        model, message = "default", Message.user("\n\n".join([TASK, *pages]))
    else:
        model, message = "vision", Message.user(TASK, images=[input.file])
    params = ChatParams(max_tokens=128)
    result = csi.extract_detailed(model, [message], Invoice, params, locale=input.locale)
    return Output(**result.value.model_dump(), confidence=result.confidence)
