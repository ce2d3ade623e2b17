from pydantic import BaseModel

from pharia_skill import Csi, skill


class Number(BaseModel):
    value: int


@skill
def double(csi: Csi, input: Number) -> Number:
    return Number(value=2 * input.value)
