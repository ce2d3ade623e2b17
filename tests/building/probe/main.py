from __future__ import annotations

import random
from typing import Any

from pydantic import BaseModel, Field, field_validator

import pharia_skill
from pharia_skill import Csi, MessageWriter, message_stream, skill

from . import late

DICE = random.Random()
LOADED_DICE = random.Random(7)
calls = []


class Input(BaseModel):
    code: str = Field(description="Python that sets `result`")
    count: int = Field(1, ge=1)

    @field_validator("code")
    @classmethod
    def _not_blank(cls, code: str) -> str:
        if not code.strip():
            raise ValueError("it is blank")
        return code


class Output(BaseModel):
    result: Any = None


def fail(error):
    raise error


def execute(code, **names):
    names = {**vars(pharia_skill), **globals(), "late": late, **names}
    exec(code, names)
    return names


@skill
def probe(csi: Csi, input: Input) -> Output:
    """Run some Python.

    It may use `csi`.
    """
    names = execute(input.code, csi=csi)
    return names.get("output", Output(result=names.get("result")))


@message_stream
def stream_probe(csi: Csi, writer: MessageWriter[Output], input: Input) -> None:
    """Run some Python that may use `writer`."""
    execute(input.code, csi=csi, writer=writer)
