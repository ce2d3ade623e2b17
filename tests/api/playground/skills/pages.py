from datetime import date
from decimal import Decimal

from pydantic import BaseModel

from pharia_skill import ChatRequest, Csi, File, Message, Quote, skill


class Input(BaseModel):
    pages: list[str] = []
    file: File | None = None
    photo: File | None = None
    asked: list[str] = []
    day: date | None = date(2030, 1, 31)
    price: Decimal | None = Decimal("1.50")


class Signer(BaseModel):
    name: Quote


class Output(BaseModel):
    signers: list[Signer]


@skill
def pages(csi: Csi, input: Input) -> Output:
    if input.asked:
        csi.chat_concurrent([ChatRequest("default", [Message.user(text)]) for text in input.asked])
    if input.photo:
        csi.chat("default", [Message.user("What is this?", images=[input.photo])])
    texts = csi.read(input.file) if input.file else input.pages
    return Output(signers=[csi.extract("default", [Message.user(t)], Signer) for t in texts])
