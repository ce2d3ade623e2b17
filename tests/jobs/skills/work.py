from decimal import Decimal

from pydantic import BaseModel

from pharia_skill import Csi, File, SkillError, skill

VERSION = "first"


class Input(BaseModel):
    steps: list[str] = []
    count: int = 0
    amount: Decimal = Decimal(0)
    file: File | None = None


class Output(BaseModel):
    version: str
    count: int
    amount: Decimal
    size: int


@skill
def work(csi: Csi, input: Input) -> Output:
    for step in input.steps:
        match step.split():
            case ["get", path]:
                csi.http("shop").get(path)
            case ["post", path]:
                csi.http("shop").post(path)
            case ["raise", text]:
                raise ValueError(text)
            case ["refuse", text]:
                raise SkillError(418, text)
    size = len(input.file.data) if input.file else 0
    return Output(version=VERSION, count=input.count, amount=input.amount, size=size)
