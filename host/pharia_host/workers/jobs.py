"""What runs inside a worker, and how a job gets there."""

import importlib
import io
import os
import pickle
import signal
import sys
from typing import Any


class Failed(Exception):
    """The input broke a library. What the library says of that is of no use to a caller."""


def initialize() -> None:
    # Ctrl-C and a service manager signal all processes. It is for the host to drain them.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    os.dup2(2, 1)  # The host's own standard output may be a command's result.


def load(module: str) -> None:
    importlib.import_module(module)


def pack(function: object, arguments: tuple[object, ...]) -> list[bytes]:
    """A pickle, and then the arguments that are bytes, so that a waiting job copies no file."""
    apart = [argument for argument in arguments if type(argument) is bytes]
    marked = [pickle.PickleBuffer(a) if type(a) is bytes else a for a in arguments]
    return [pickle.dumps((function, marked), 5, buffer_callback=lambda _: False), *apart]


def perform(job: list[bytes]) -> bytes:
    function, arguments = pickle.loads(job[0], buffers=job[1:])
    try:
        return _packed(function(*arguments))
    except BaseException as error:
        # A panic in Rust is no `Exception`.
        if isinstance(error, RecursionError | MemoryError) or not isinstance(error, Exception):
            raise Failed from None
        raise


def _packed(result: object) -> bytes:
    """Pickling takes several frames for each level of a structure that one frame has built."""
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(usual * 8)
    try:
        return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
    finally:
        sys.setrecursionlimit(usual)


def unpack(result: bytes) -> Any:
    """Like `pickle.loads`, but other threads get the GIL after every few kilobytes."""
    return pickle.load(_Pieces(result))


class _Pieces:
    def __init__(self, data: bytes) -> None:
        self._stream = io.BytesIO(data)
        self.readline, self.readinto = self._stream.readline, self._stream.readinto

    def read(self, size: int, /) -> bytes:
        return self._stream.read(size)
