"""Text that arrives in chunks, read as if it were all there.

Each reading method is a generator that yields while it needs more text, so a parser is plain
top-down code with `yield from`. No character is looked at more than a few times.
"""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from .format import any_of


@dataclass(frozen=True)
class Content:
    """Text for the user, and where it starts in all that the model wrote."""

    start: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


Result = TypeVar("Result")
Reading = Generator[None, None, Result]

_SPACES = re.compile(r"\s*")
_GAP = re.compile(r"\s{0,200}")
_IN_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
# An apostrophe separates thousands in Switzerland.
_BETWEEN_STRINGS = re.compile(r"(?:[\s,:\w.+\u2019-]|'(?=[0-9]|\Z))*")
_SCALAR = re.compile(r"[\w.+-]*")


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._dropped = 0
        self._recording: list[str] | None = None
        self.ended = False
        self._ran_out = False

    def feed(self, chunk: str) -> None:
        self._dropped += self._at
        self._text, self._at = self._text[self._at :] + chunk, 0

    @property
    def position(self) -> int:
        return self._dropped + self._at

    def record(self) -> None:
        self._recording = []
        self._ran_out = False

    def rewind(self) -> None:
        """Go back to where `record` was called."""
        text = self.recorded().text
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._dropped += self._at - len(text)
            self._text, self._at = text + self._text[self._at :], 0

    def recorded(self) -> Content:
        """All that was read since `record`."""
        text, self._recording = "".join(self._recording or ()), None
        return Content(self.position - len(text), text)

    def peek(self, *options: str) -> Reading[str | None]:
        """The first of `options` that comes next. Empty ones are passed over."""
        for option in filter(None, options):
            while not self.ended and self._could_become(option, self._at):
                yield
            if self._text.startswith(option, self._at):
                return option
        return None

    def accept(self, *options: str) -> Reading[str | None]:
        if found := (yield from self.peek(*options)):
            self._take(self._at + len(found))
        return found

    def token(self, *options: str) -> Reading[str | None]:
        """`accept`, after any whitespace."""
        yield from self.spaces()
        return (yield from self.accept(*options))

    def sees(self, markup: str) -> Reading[int | None]:
        """The length of `markup` if it comes next, with any whitespace between its words."""
        offset = 0
        for word in _words(markup):
            while True:
                gap = _GAP.match(self._text, self._at + offset)
                at = gap.end() if gap else self._at + offset
                if not self._could_become(word, at):
                    break
                if self.ended:
                    self._ran_out = True
                    return None
                yield
            if not self._text.startswith(word, at):
                return None
            offset = at + len(word) - self._at
        return offset

    def skip(self, markup: str) -> Reading[bool]:
        """Pass over `markup` if the reader `sees` it."""
        if (length := (yield from self.sees(markup))) is not None:
            self._take(self._at + length)
        return length is not None

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    def is_cut_off(self, *expected: str) -> bool:
        """Whether the text ends here, or part of the way into something `expected`."""
        rest_fits = any(self._could_become(option, self._at) for option in expected)
        return self.ended and (self._at == len(self._text) or rest_fits)

    @property
    def ran_out(self) -> bool:
        """Whether the text has ended in markup that was looked for since `record`."""
        return self._ran_out

    def spaces(self) -> Reading[Content]:
        return (yield from self.run(_SPACES))

    def run(self, characters: re.Pattern[str]) -> Reading[Content]:
        """The longest run of a repeated class."""
        start, parts = self.position, []
        while True:
            parts.append(self._match(characters))
            if self._at < len(self._text) or self.ended:
                return Content(start, "".join(parts))
            yield

    def until(
        self, markers: Sequence[str], sink: Callable[[Content], object]
    ) -> Reading[str | None]:
        """Pass on the text before the next marker, and stop in front of it. `None` at the end."""
        pattern = _any_of(tuple(markers))
        longest = max(map(len, markers), default=0)
        while True:
            found = pattern.search(self._text, self._at)
            tail = range(max(self._at, len(self._text) - longest + 1), len(self._text))
            unsure = (at for at in tail if any(self._could_become(m, at) for m in markers))
            end = len(self._text) if self.ended else next(unsure, len(self._text))
            if found and found.start() < end:
                sink(Content(self.position, self._take(found.start())))
                return found[0]
            sink(Content(self.position, self._take(end)))
            if self.ended:
                return None
            yield

    def character(self) -> Reading[str]:
        """Empty at the end."""
        return "" if (yield from self.at_end()) else self._take(self._at + 1)

    def json_value(self, sink: Callable[[str], object]) -> Reading[bool]:
        """Pass on one value, found by its brackets and quotes alone. False if it does not end."""
        if not (yield from self.peek("{", "[", '"')):
            sink(scalar := (yield from self.run(_SCALAR)).text)
            return bool(scalar)
        depth, in_string = 0, False
        while True:
            sink(self._match(_IN_STRING if in_string else _BETWEEN_STRINGS))
            char = self._text[self._at : self._at + 1]
            if not char or (in_string and char == "\\"):
                if self.ended:
                    self._take(len(self._text))
                    return False
                yield
                continue
            if char not in '"{}[]':
                return False
            in_string ^= char == '"'
            depth += (char in "{[") - (char in "}]")
            sink(self._take(self._at + 1))
            if not (depth or in_string):
                return True

    def _could_become(self, option: str, at: int) -> bool:
        return len(self._text) - at < len(option) and option.startswith(self._text[at:])

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        return self._take(found.end() if found else self._at)

    def _take(self, end: int) -> str:
        taken, self._at = self._text[self._at : end], end
        if self._recording is not None:
            self._recording.append(taken)
        return taken


@lru_cache(maxsize=1024)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(any_of(markers))


@lru_cache(maxsize=1024)
def _words(markup: str) -> list[str]:
    return re.findall(r"[^\s\[\]{},]+|\S", markup)
