"""What a running skill writes and prints, on its way from its thread to the event loop."""

import asyncio
import codecs
import logging
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import wait
from typing import Any

from ..config.limits import Limits
from ..errors import InvalidRequest
from ..json_text import is_quick, parse_json
from .call import Call
from .skill import OutputItem, SkillMisbehaved

log = logging.getLogger(__name__)

Event = tuple[str, dict[str, Any]]

# Counted for each unread event, so that empty ones fill the outbox too.
_EVENT_OVERHEAD = 32
_CHECK_EVERY = 0.05
# Prints are gathered for this long, so that a flood makes a few records and not thousands.
_GATHER_SECONDS = 0.05


class Outbox:
    """`parse` reads the payload that ends a message, if that is too large to do in passing."""

    def __init__(self, limits: Limits, parse: Callable[[bytes], Coroutine[Any, Any, Any]]) -> None:
        self._limits, self._parse = limits, parse
        self._loop = asyncio.get_running_loop()
        self._events: deque[tuple[Event, int]] = deque()
        self._arrived = asyncio.Event()
        self._room = threading.Condition()
        self._unread = 0
        self._in_message = self._reader_left = False

    def write(self, item: OutputItem, call: Call) -> None:
        """Called on the skill's thread, which waits while too much is unread."""
        self._check_order(item)
        size = len(item.text.encode()) + _EVENT_OVERHEAD
        event = self._event(item, call)
        with self._room:
            while self._unread >= self._limits.unread_output and not self._reader_left:
                self._room.wait(_CHECK_EVERY)
                call.check()
            if self._reader_left:
                return
            self._unread += size
            self._events.append((event, size))
            if len(self._events) == 1:
                self._loop.call_soon_threadsafe(self._arrived.set)

    def post(self, name: str, data: dict[str, Any]) -> None:
        """Add an event of the host's own. Called on the loop."""
        self._events.append(((name, data), 0))
        self._arrived.set()

    async def read(
        self, writer: Callable[[], Coroutine[Any, Any, None]]
    ) -> AsyncGenerator[Event, None]:
        """Run `writer` for as long as its events are read. Its failure is raised after them."""
        task = asyncio.create_task(writer())
        task.add_done_callback(lambda _: self._arrived.set())
        try:
            while self._events or not task.done():
                if not self._events:
                    await self._arrived.wait()
                self._arrived.clear()
                for _ in range(len(self._events)):
                    with self._room:
                        event, size = self._events.popleft()
                        self._unread -= size
                        self._room.notify()
                    yield event
                # A writer that keeps pace with the reader must not keep the loop to itself.
                await asyncio.sleep(0)
            await task
        finally:
            self._reader_left = True
            # A call that must finish keeps its request open, so that a shutdown waits for it.
            if task.cancel():
                await asyncio.wait([task])
            if not task.cancelled():
                task.exception()  # It was logged; unread, asyncio would log it again.

    def _check_order(self, item: OutputItem) -> None:
        if item.kind == "begin" and self._in_message:
            raise SkillMisbehaved("The skill began a message before it ended the last one.")
        if item.kind != "begin" and not self._in_message:
            raise SkillMisbehaved(f"The skill wrote '{item.kind}' before it began a message.")
        self._in_message = item.kind != "end"

    def _event(self, item: OutputItem, call: Call) -> Event:
        match item.kind:
            case "begin":
                return "message", {"type": "begin"}
            case "append":
                return "message", {"type": "append", "text": item.text}
            case "reasoning":
                return "reasoning", {"type": "reasoning", "text": item.text}
            case "end":
                payload = self._payload(item.text.encode() or b"null", call)
                return "message", {"type": "end", "payload": payload}

    def _payload(self, text: bytes, call: Call) -> Any:
        if is_quick(text):
            try:
                return parse_json(text, self._limits, "The skill's output")
            except InvalidRequest as error:
                raise SkillMisbehaved(str(error)) from None
        parsing = asyncio.run_coroutine_threadsafe(self._parse(text), self._loop)
        try:
            while not wait([parsing], _CHECK_EVERY).done:
                call.check()
            return parsing.result()
        finally:
            parsing.cancel()


class Prints:
    def __init__(self, skill: str, limits: Limits, show: Callable[[str], None] | None) -> None:
        self._skill, self._limits, self._show = skill, limits, show
        self._loop = asyncio.get_running_loop()
        self._room = int(limits.printed)
        self._gathered = bytearray()
        self._lock = threading.Lock()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def write(self, data: bytes) -> None:
        """Called on the skill's thread."""
        if self._room < 0:
            return
        with self._lock:
            if not self._gathered:
                self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_SECONDS, self.flush)
            self._gathered += data[: self._room]
            self._room -= len(data)
            if self._room < 0:
                notice = f"\n[Further prints are over {self._limits.describe('printed')}.]\n"
                self._gathered += notice.encode()

    def flush(self) -> None:
        """Called on the loop."""
        with self._lock:
            data, self._gathered = self._gathered, bytearray()
        if text := self._decoder.decode(data):
            log.info("%s printed: %s", self._skill, text.rstrip("\n"), extra={"skill": self._skill})
            if self._show:
                self._show(text)
