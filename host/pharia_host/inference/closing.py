"""Brings a reply that runs out of tokens to a valid end.

The model writes freely up to the limit, so a reply that ends by itself is never changed. Only
then do we go back: to cut short a value that took the room of those after it, and let the model
write on, or else to the last point from which the shortest ending fits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from pharia_skill.csi.inference import ChatEvent, FinishReason

from ..constraints.json.cursor import Place
from ..constraints.json.fillers import Closure, closures, filler, stand_in, string_closure
from ..text.tokenizer import Tokenizer
from .draft import Increment, JsonPart, ReplyDraft, Revision, json_event

ALLOWANCE = 16
"""The tokens that a long value leaves for each one after it. A value is long from half of that."""

_MARGIN = 3 * ALLOWANCE
"""Held back besides, so that an unfinished item of a list can be dropped whole."""


@dataclass(frozen=True)
class Opened:
    """A string or a container that is open at a point, and how it is closed there."""

    start: int
    closure: Closure


@dataclass(frozen=True)
class Point:
    """The first `length` characters of the part numbered `part`, from which it can be closed.

    That is after a value, or within a string that is valid as it stands, and so never within a
    number. The model took `used` tokens to get there, and the first `kept` hold nothing later.
    """

    part: int
    length: int
    kept: int
    used: int
    opened: tuple[Opened, ...]
    ending: str
    changed: list[str]
    cost: int

    @property
    def unwritten(self) -> int:
        return sum(level.closure.unwritten for level in self.opened)

    def text(self, draft: ReplyDraft) -> str:
        """All of the part, once it is closed here."""
        return draft.parts[self.part].cursor.text[: self.length] + self.ending

    def close(self, draft: ReplyDraft, sent: int) -> tuple[ChatEvent, FinishReason]:
        """What ends the reply here, after the first `sent` tokens have gone out."""
        part = draft.parts[self.part]
        rest = self.text(draft)[part.length_after(sent) :]
        reason = FinishReason.TOOL_CALLS if part.call else FinishReason.STOP
        return json_event(part.call, rest, opens=sent <= part.first), reason


class ReplyCloser:
    """Notes where a reply could be closed, and chooses among those points. All methods may block.

    A remote reply has no `budget` or `tokenizer`. It has ended and none of it was passed on, so it
    can be closed at any point.
    """

    def __init__(self, budget: float = math.inf, tokenizer: Tokenizer | None = None) -> None:
        self._budget = budget
        self._tokenizer = tokenizer
        self._points: list[Point] = []
        self._cuts: list[tuple[int, int, list[str]]] = []
        self.settled = 0
        """The tokens that will stay, however the reply goes on."""

    def restart(self) -> None:
        """Forgets all but the cuts, before a revised draft is noted from its start."""
        self._points, self.settled = [], 0

    def note(self, draft: ReplyDraft, added: Increment) -> None:
        if added.prose:
            self.settled = len(draft.tokens)
        for point in self._new_points(draft, added):
            last = self._points[-1] if self._points else None
            if last and (point.part, point.length) <= (last.part, last.length):
                continue
            self._points.append(point)
            room = self._budget - point.cost
            if min(ALLOWANCE * point.unwritten + _MARGIN, room / 2) < room - point.used < math.inf:
                self._points = [point]
                self.settled = max(self.settled, point.kept)

    def cut(self, draft: ReplyDraft) -> Revision | None:
        """Ends the first value that left too little for those after it."""
        if not draft.parts or (part := draft.parts[-1]).offset is None or part.is_finished:
            return None
        number = len(draft.parts) - 1
        points = [point for point in self._points if point.part == number]
        for length, text, changed in self._possible_cuts(draft, part, points):
            if not self._cuts or (number, length) > self._cuts[-1][:2]:
                self._cuts.append((number, length, [part.pointer + name for name in changed]))
                return Revision(part.offset + length, text)
        return None

    def last_point(self) -> Point | None:
        """Where the reply is best closed, if its ending fits anywhere."""
        points = [point for point in self._points if self._fits(point)]
        if not points:
            return None
        last = points[-1]
        if last.part and (finished := [point for point in points if not point.ending]):
            return finished[-1]  # Better no further call than one with made-up arguments.
        for level in reversed(last.opened):
            if (whole := _after_item(points, last, level)) and whole.changed:
                return whole
        return last

    def changed(self, draft: ReplyDraft, end: Point | None) -> list[str]:
        """The pointers of all that was cut short or filled in, if the reply is closed at `end`."""
        cuts = (cut for cut in self._cuts if not end or cut[:2] < (end.part, end.length))
        pointers = [pointer for _, _, changed in cuts for pointer in changed]
        if end:
            part = draft.parts[end.part]
            # With the last call whole, it is the list of calls that was cut short.
            is_whole = part.call and not end.ending
            pointers += [""] if is_whole else [part.pointer + own for own in end.changed]
        return list(dict.fromkeys(pointers))

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode_onward(text)) if self._tokenizer else 0

    def _fits(self, point: Point) -> bool:
        return point.used + point.cost <= self._budget

    def _possible_cuts(
        self, draft: ReplyDraft, part: JsonPart, points: list[Point]
    ) -> Iterator[tuple[int, str, list[str]]]:
        for before, point in pairwise(points):
            for level in reversed(point.opened):
                if not self._starves(draft, part, point, level):
                    continue
                end = _after_item(points, before, level) or before
                starts = [own.start for own in end.opened]
                if level.start in starts and self._fits(end):
                    ended = [own.closure for own in end.opened[: starts.index(level.start) + 1]]
                    changed = [pointer for closure in ended for pointer in closure.changed]
                    yield end.length, "".join(closure.text for closure in ended), changed
        # A string that never becomes valid, such as an address without its `@`, has no points.
        start, place = part.cursor.string, part.cursor.place
        if start is None or not points or points[-1].length > start or not place.expected:
            return
        if len(draft.tokens) - draft.before_json(part, start) > 2 * ALLOWANCE:
            yield start, min(map(filler, place.expected), key=len), [place.pointer]

    def _starves(self, draft: ReplyDraft, part: JsonPart, point: Point, level: Opened) -> bool:
        """Whether a long value leaves too few tokens for later ones. It may always take half."""
        began, room = draft.before_json(part, level.start), self._budget - point.cost
        later = sum(own.closure.unwritten for own in point.opened if own.start < level.start)
        owed = min(ALLOWANCE * later, (room - began) / 2)
        return bool(later) and point.used - began > ALLOWANCE // 2 and room - point.used < owed

    def _new_points(self, draft: ReplyDraft, added: Increment) -> Iterator[Point]:
        if not draft.parts:
            return
        part = draft.parts[-1]
        for earlier, value in added.values:
            if earlier is not part:
                yield self._point(draft, earlier, value.end, value.following)
        if part.first == len(draft.tokens) - 1:
            # A call's name is not part of its ending, so it has to be paid for here.
            used = part.first + bool(part.call)
            kept = used if part.length_after(used) <= 1 else part.first
            text, changed = stand_in(part.cursor.shape)
            yield Point(len(draft.parts) - 1, 0, kept, used, (), text, changed, self._count(text))
        for own, value in added.values:
            if own is part:
                yield self._point(draft, part, value.end, value.following)
        cursor = part.cursor
        if (start := cursor.string) is not None and (string := string_closure(cursor)):
            yield self._point(draft, part, cursor.read, string.following, Opened(start, string))

    def _point(
        self, draft: ReplyDraft, part: JsonPart, length: int, place: Place, *string: Opened
    ) -> Point:
        opened, container = list(string), place
        for closure in closures(place):
            opened.append(Opened(container.start, closure))
            container = closure.following
        ending = "".join(level.closure.text for level in opened)
        changed = [pointer for level in opened for pointer in level.closure.changed]
        kept = draft.before_json(part, length)
        used = len(draft.tokens) - (part.length_after(len(draft.tokens) - 1) >= length)
        number = next(at for at, other in enumerate(draft.parts) if other is part)
        point = Point(number, length, kept, used, tuple(opened), ending, changed, 0)
        last = self._points[-1] if self._points else None
        return replace(
            point, cost=last.cost if last and last.ending == ending else self._count(ending)
        )


def _after_item(points: list[Point], last: Point, level: Opened) -> Point | None:
    """If `level` is a list, the latest point up to `last` that lies between its items."""
    if not level.closure.text.endswith("]"):
        return None
    earlier = (p for p in reversed(points) if p.part == last.part and p.length <= last.length)
    return next((p for p in earlier if p.opened and p.opened[0].start == level.start), None)
