"""Follows a JSON text through its shape while it is being written."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from .grammar import allows, spell
from .shapes import (
    Array,
    CountedArray,
    DistinctArray,
    Leaf,
    Literals,
    Member,
    Number,
    Object,
    Shape,
    Tally,
    leaves,
)

Container = Object | Array | DistinctArray | CountedArray


@dataclass(frozen=True)
class Progress:
    """A container of `shape` after `count` entries. `taken` are its keys, or its distinct items."""

    shape: Container
    count: int = 0
    taken: frozenset[str] = frozenset()
    tally: Tally | None = None

    def moves(self, key: str | None) -> Iterator[tuple[Shape, "Progress"]]:
        """What the next entry's value can be, and where each kind of value leads."""
        shape, count = self.shape, self.count + 1
        match shape:
            case Object(members, extras) if key is not None:
                values = [member.value for member in members if member.name == key]
                values = values or [v for name, v in extras if allows(name, spell(key))]
                for value in values:
                    yield value, Progress(shape, count, self.taken | {key})
            case Array(fixed, _, rest, _, high):
                if self.count < len(fixed):
                    yield fixed[self.count], Progress(shape, count)
                elif rest and (high is None or self.count < len(fixed) + high):
                    yield rest, Progress(shape, count)
            case DistinctArray(scalars, _, high) if self.count < high:
                for scalar in scalars:
                    if (spelled := spell(scalar)) not in self.taken:
                        yield Literals((scalar,)), Progress(shape, count, self.taken | {spelled})
            case CountedArray():
                for item, tally in shape.moves[self.tally or shape.start]:
                    yield item, Progress(shape, count, tally=tally)

    @property
    def may_end(self) -> bool:
        match shape := self.shape:
            case Object(members, _, low):
                missing = (m.required and m.name not in self.taken for m in members)
                return self.count >= low and not any(missing)
            case Array():
                return self.count >= shape.needed + shape.low
            case DistinctArray():
                return self.count >= shape.low
        return (self.tally or shape.start) in shape.final

    @property
    def may_go_on(self) -> bool:
        if isinstance(shape := self.shape, Object):
            return self.count != shape.high and bool(self.members_ahead or shape.extras)
        return any(self.moves(None))

    @property
    def members_ahead(self) -> list[Member]:
        """An object's members that are required, or that follow the last one written."""
        members = self.shape.members if isinstance(self.shape, Object) else ()
        written = [at for at, member in enumerate(members) if member.name in self.taken]
        # Keys of the model's own come after all members.
        last = max(written, default=-1) if len(written) == len(self.taken) else len(members)
        return [
            member
            for at, member in enumerate(members)
            if member.name not in self.taken and (member.required or at > last)
        ]


_TOKEN = re.compile(r'[\s,:]*([\[\]{}"]|[^\s,:\[\]{}"]+)')
_WHOLE = ('"', *"[]{}", "true", "false", "null")
_SEPARATED = re.compile(r"-?[0-9][0-9.'\u2019]*(?:[, \xa0\u2009\u202f][0-9][0-9.'\u2019]*)*-?")
_MAY_GO_ON = re.compile("[, \xa0\u2009\u202f]?")
# Whole characters only: no part of an escape, and no half of a surrogate pair.
_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*')


@dataclass(frozen=True, eq=False)
class Place:
    """Before an entry of the container that began at the offset `start`, in its `parent`.

    A union leaves several `readings` open. The outermost place has the whole text as its one item.
    """

    readings: tuple[Progress, ...]
    parent: "Place | None" = None
    start: int = 0
    in_object: bool = False
    count: int = 0
    key: str | None = None

    @cached_property
    def pointer(self) -> str:
        """The JSON pointer of the entry."""
        if self.parent is None:
            return ""
        return pointer_to(self.parent.pointer, self.count if self.key is None else self.key)

    @cached_property
    def expected(self) -> list[Leaf]:
        """What the entry's value can be."""
        return list(dict.fromkeys(leaf for options, _ in self._moves for leaf in options))

    @cached_property
    def takes_separators(self) -> bool:
        """Whether a number here may be written as `1,150.00` or `12 480`."""
        numbers = (leaf for leaf in self.expected if isinstance(leaf, Number))
        return any(leaf.written and leaf.written.spellings for leaf in numbers)

    def after(self, was: Callable[[Leaf], bool]) -> "Place":
        """The next entry's place, given which leaves the value `was`."""
        following = (progress for options, progress in self._moves if any(map(was, options)))
        readings = tuple(dict.fromkeys(following))
        return Place(readings, self.parent, self.start, self.in_object, self.count + 1)

    def after_scalar(self, spelled: str) -> "Place":
        scalars = [leaf for leaf in self.expected if not isinstance(leaf, Container)]
        if len(self._moves) > 1:
            scalars = [leaf for leaf in scalars if allows(leaf, spelled)]
        return self.after(scalars.__contains__)

    def inside(self, bracket: str, start: int) -> "Place":
        in_object = bracket == "{"
        readings = tuple(
            Progress(leaf)
            for leaf in self.expected
            if isinstance(leaf, Container) and isinstance(leaf, Object) == in_object
        )
        return Place(readings, self, start, in_object)

    @cached_property
    def _moves(self) -> list[tuple[list[Leaf], Progress]]:
        moves = (move for reading in self.readings for move in reading.moves(self.key))
        return [(leaves(shape), progress) for shape, progress in moves]


@dataclass(frozen=True)
class Value:
    """A finished value from `start` to `end`, and the places on both sides of it."""

    start: int
    end: int
    place: Place
    following: Place


class JsonCursor:
    """The text must be the beginning of some JSON. Where it leaves the shape, places have no
    readings. `string` is where an unfinished string value begins."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.text = ""
        self.root = self.place = Place((Progress(Array((shape,), needed=1)),))
        self.read = 0
        self._quote: int | None = None

    @property
    def string(self) -> int | None:
        return None if self.place.in_object and self.place.key is None else self._quote

    def feed(self, text: str) -> list[Value]:
        """The values that `text` finishes. A number is finished only by what follows it, so
        end a whole text with a line break."""
        self.text += text
        return list(self._values())

    def _values(self) -> Iterator[Value]:
        while True:
            if (start := self._quote) is not None:
                characters = _CHARACTERS.match(self.text, self.read)
                self.read = characters.end() if characters else self.read
                if not self.text.startswith('"', self.read):
                    return
                is_key, self._quote, self.read = self.string is None, None, self.read + 1
                if is_key:
                    key = json.loads(self.text[start : self.read], strict=False)
                    self.place = replace(self.place, key=key)
                else:
                    yield self._scalar(start)
                continue
            if not (found := _TOKEN.match(self.text, self.read)):
                return
            mark, start, place = found[1], found.start(1), self.place
            if mark not in _WHOLE and found.end() == len(self.text):
                return
            self.read = found.end()
            if place.takes_separators and (number := _SEPARATED.match(self.text, start)):
                if _MAY_GO_ON.fullmatch(self.text, number.end()):
                    self.read = found.start()
                    return
                if any(isinstance(n, Number) and allows(n, number[0]) for n in place.expected):
                    self.read = max(self.read, number.end())
            if mark == '"':
                self._quote = start
            elif mark in "[{":
                self.place = place.inside(mark, start)
            elif mark in "]}" and place.parent:
                ended = [reading.shape for reading in place.readings if reading.may_end]
                self.place = place.parent.after(ended.__contains__)
                yield Value(place.start, self.read, place.parent, self.place)
            else:
                yield self._scalar(start)

    def _scalar(self, start: int) -> Value:
        place = self.place
        self.place = place.after_scalar(self.text[start : self.read])
        return Value(start, self.read, place, self.place)


def pointer_to(container: str, step: str | int) -> str:
    return f"{container}/{str(step).replace('~', '~0').replace('/', '~1')}"
