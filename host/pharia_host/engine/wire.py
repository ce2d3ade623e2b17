"""The messages between the server and the engine's process, and how they are framed.

They are pickled, which is safe because both ends are ours and the socket pair has no address.
"""

import asyncio
import pickle
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import HostError
from .jobs import (
    EngineStats,
    Generate,
    ImageSize,
    LoadAdapter,
    ModelInfo,
    ModelSpec,
    Preflight,
    Read,
    Scores,
    ScoreTokens,
    Step,
)

Job = Generate | ScoreTokens | Read
Work = ModelSpec | Preflight | ImageSize | LoadAdapter | Job
Answer = ModelInfo | str | Step | Scores | NDArray[np.float32] | HostError | None

LENGTH = struct.Struct("!Q")


@dataclass(frozen=True)
class Submit:
    id: int
    work: Work


@dataclass(frozen=True)
class Cancel:
    id: int


@dataclass(frozen=True)
class Report:
    """All that one turn of the loop produced, by the id of the submission."""

    answers: list[tuple[int, Answer]]
    stats: EngineStats


@dataclass(frozen=True)
class Log:
    level: int
    text: str


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


async def read_frames(reader: asyncio.StreamReader, receive: Callable[[Any], None]) -> None:
    """Passes on each message, and returns when the other end has gone."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
            receive(pickle.loads(await reader.readexactly(length)))
