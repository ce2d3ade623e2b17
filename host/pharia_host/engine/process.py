"""The engine's process: one thread listens to the host while the main one runs the loop."""

import gc
import logging
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, NoReturn

from ..config.settings import EngineSettings
from .wire import LENGTH, Log, Report, frame

if TYPE_CHECKING:
    from .loop import Event


def main(descriptor: int, settings: EngineSettings) -> NoReturn:
    # A service manager signals all processes at once, and the host's drain needs the engine.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection = socket.socket(fileno=descriptor)
    events: SimpleQueue[Event] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, events), daemon=True).start()
    sending = threading.Lock()

    def send(message: Report | Log) -> None:
        try:
            with sending:
                connection.sendall(frame(message))
        except OSError:
            os._exit(0)

    log = logging.getLogger(__package__)
    log.addHandler(_Forward(send))
    log.setLevel(logging.INFO)
    try:
        # Importing torch takes seconds, and the host's death must be noticed meanwhile too.
        from .loop import Loop

        gc.freeze()  # Or each full collection would stall a step to walk through all of torch.
        Loop(settings, events, send).run()
    except Exception:
        log.exception("The engine cannot go on.")
    finally:
        os._exit(1)


def _listen(connection: socket.socket, events: "SimpleQueue[Event]") -> NoReturn:
    """The kernel closes the socket however the host ends."""
    try:
        stream = connection.makefile("rb", buffering=1 << 20)
        while True:
            (length,) = LENGTH.unpack(stream.read(LENGTH.size))
            events.put(pickle.loads(stream.read(length)))
    finally:
        os._exit(0)


class _Forward(logging.Handler):
    def __init__(self, send: Callable[[Log], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Log(record.levelno, self.format(record)))


if __name__ == "__main__":
    main(int(sys.argv[1]), EngineSettings.model_validate_json(sys.argv[2]))
