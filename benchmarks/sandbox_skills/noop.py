from pydantic import BaseModel

from pharia_skill import Csi, skill


class Nothing(BaseModel):
    pass


@skill
def noop(csi: Csi, input: Nothing) -> Nothing:
    return input
