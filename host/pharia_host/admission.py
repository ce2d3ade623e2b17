"""Places and memory that all callers share, and that no token or namespace can keep to itself."""

import asyncio
import hashlib
import mmap
import os
import tempfile
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from .caller import Caller, Party
from .config.limits import Limits
from .errors import Overloaded


class Shares:
    """How much of a limit each token and each namespace holds.

    One caller may take it all, and nothing can be taken back from a call. So while one holds more
    than half, a limit that `stretches` lets each of the others go an eighth beyond it.
    """

    def __init__(self, limit: int, *, stretches: bool = True) -> None:
        self.limit, self.stretches = limit, stretches
        self._used = 0
        self._held: tuple[dict[object, int], dict[object, int]] = {}, {}

    @property
    def used(self) -> int:
        return self._used

    def held(self, party: Party) -> tuple[int, int]:
        """By its token, and by its namespace."""
        return self._held[0].get(party[0], 0), self._held[1].get(party[1], 0)

    def most(self) -> tuple[int, int]:
        """The most that any token holds, and that any namespace holds."""
        return max(self._held[0].values(), default=0), max(self._held[1].values(), default=0)

    def admits(self, party: Party, amount: int = 1) -> bool:
        if (total := self.used + amount) <= self.limit:
            return True
        if not self.stretches or total > 2 * self.limit:
            return False
        return any(
            own + amount <= max(1, self.limit // 8) and most > self.limit / 2
            for own, most in zip(self.held(party), self.most(), strict=True)
        )

    def try_take(self, party: Party, amount: int = 1) -> bool:
        if admitted := self.admits(party, amount):
            self.add(party, amount)
        return admitted

    def add(self, party: Party, amount: int = 1) -> None:
        """A negative amount gives back."""
        self._used += amount
        for everyone, key in zip(self._held, party, strict=True):
            if held := everyone.pop(key, 0) + amount:
                everyone[key] = held


@dataclass(eq=False)
class _Waiter:
    caller: Caller
    amount: int
    admitted: asyncio.Future[bool]


class FairQueue:
    """What becomes free goes to the token and the namespace that hold the least.

    Those that hold the same take turns, and so do the callers within each. If `waiting` bounds
    the queue, whoever has the most in it gives way, and is refused with the message `busy`.
    """

    def __init__(self, taken: Shares, waiting: Shares | None = None, busy: str = "") -> None:
        self.taken, self._waiting, self._busy = taken, waiting, busy
        self._lines: dict[Party, dict[str, deque[_Waiter]]] = {}

    @property
    def waiting(self) -> int:
        return self._waiting.used if self._waiting else 0

    def check(self, party: Party) -> None:
        """Raises `Overloaded` if `take` would do so now."""
        if self._full and not self.taken.admits(party) and self._crowding(party) is None:
            raise Overloaded(self._busy)

    def try_take(self, caller: Caller, amount: int = 1) -> bool:
        # What is free while others wait is being saved up for a large amount.
        if self._lines and self.taken.used < self.taken.limit:
            return False
        return self.taken.try_take(caller.party, min(amount, self.taken.limit))

    async def take(self, caller: Caller, amount: int = 1) -> None:
        """An amount beyond the limit waits until it can have all of it."""
        if self.try_take(caller, amount):
            return
        if self._full:
            if (other := self._crowding(caller.party)) is None:
                raise Overloaded(self._busy)
            self._answer(next(reversed(self._lines[other].values()))[-1], admitted=False)
        future = asyncio.get_running_loop().create_future()
        waiter = _Waiter(caller, min(amount, self.taken.limit), future)
        self._lines.setdefault(caller.party, {}).setdefault(caller.id, deque()).append(waiter)
        if self._waiting:
            self._waiting.add(caller.party)
        self._serve()
        try:
            # Shielded, so that it is still open if its turn comes while it is being cancelled.
            admitted = await asyncio.shield(future)
        except asyncio.CancelledError:
            if not future.done():
                self._answer(waiter, admitted=False)
                self._serve()
            elif future.result():
                self.give_back(caller, amount)
            raise
        if not admitted:
            raise Overloaded(self._busy)

    def give_back(self, caller: Caller, amount: int = 1) -> None:
        self.taken.add(caller.party, -min(amount, self.taken.limit))
        self._serve()

    def _serve(self) -> None:
        while waiter := self._next():
            party, name = waiter.caller.party, waiter.caller.id
            if not self.taken.try_take(party, waiter.amount):
                return
            # Whoever is served goes to the back of both rounds.
            callers = self._lines[party] = self._lines.pop(party)
            callers[name] = callers.pop(name)
            self._answer(waiter, admitted=True)

    def _next(self) -> _Waiter | None:
        spent = self.taken.used >= self.taken.limit
        if spent and not self.taken.stretches:
            return None
        best, least = None, 0
        for party, callers in self._lines.items():
            first = _first(callers)
            if spent and not self.taken.admits(party, first.amount):
                continue
            if not (held := sum(self.taken.held(party))):
                return first
            if best is None or held < least:
                best, least = first, held
        return best

    @property
    def _full(self) -> bool:
        return self._waiting is not None and self._waiting.used >= self._waiting.limit

    def _crowding(self, party: Party) -> Party | None:
        """Who must give up a waiting place for `party`: the one that has at least two more."""
        assert self._waiting
        held = self._waiting.held
        most = max(self._lines, key=lambda each: sum(held(each)), default=party)
        lead = max(theirs - own for theirs, own in zip(held(most), held(party), strict=True))
        return most if lead > 1 and sum(held(most)) > sum(held(party)) else None

    def _answer(self, waiter: _Waiter, *, admitted: bool) -> None:
        party, name = waiter.caller.party, waiter.caller.id
        callers = self._lines[party]
        callers[name].remove(waiter)
        if not callers[name]:
            del callers[name]
        if not callers:
            del self._lines[party]
        if self._waiting:
            self._waiting.add(party, -1)
        waiter.admitted.set_result(admitted)


def _first(callers: Mapping[str, deque[_Waiter]]) -> _Waiter:
    return next(iter(callers.values()))[0]


class Capacity:
    """What is in use of the limits that hold for the whole host, however many processes it has.

    Each goes by its field's name in `Limits`, and is used either as `shares` or as a `queue`.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._shares: dict[str, Shares] = {}
        self._queues: dict[str, FairQueue] = {}

    def shares(self, name: str) -> Shares:
        """For a limit that refuses at once."""
        if name not in self._shares:
            self._shares[name] = self._new_shares(name)
        return self._shares[name]

    def queue(self, name: str, waiting: str | None = None) -> FairQueue:
        """For a limit that makes callers wait, as many of them as the limit `waiting` allows."""
        if name not in self._queues:
            self._queues[name] = self._new_queue(name, waiting)
        return self._queues[name]

    def _new_shares(self, name: str) -> Shares:
        return Shares(getattr(self._limits, name))

    def _new_queue(self, name: str, waiting: str | None) -> FairQueue:
        if waiting is None:
            return FairQueue(self.shares(name))
        return FairQueue(self.shares(name), self.shares(waiting), self._busy(name, waiting))

    def _busy(self, name: str, waiting: str) -> str:
        return (
            f"The host is busy: {name.replace('_', ' ')} are at {self._limits.describe(name)}, "
            f"and waiting ones at {self._limits.describe(waiting)}. Try again shortly."
        )


_NAMES = tuple(Limits.model_fields)
# A row has 64-bit cells: its total, its end, and a key and an amount for each holder.
_TOTAL, _END, _FIRST = range(3)
_CELLS = 4096


def new_shared_memory(rows: int) -> int:
    """The descriptor of a file with no name. Only the pages that are written take memory."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("capacity")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, rows * len(_NAMES) * _CELLS * 8)
    return descriptor


class SharedCapacity(Capacity):
    """The capacity of a host of several processes, as that of `row` sees it in shared memory.

    A process writes only its own row, and takes no lock. So one that is stopped holds up no other,
    and the supervisor, whose row is 0, gives back all that a dead one held by clearing its row.
    """

    def __init__(self, limits: Limits, descriptor: int, row: int) -> None:
        super().__init__(limits)
        cells = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        rows = [cells[start : start + _CELLS] for start in range(0, len(cells), _CELLS)]
        self._rows = {name: rows[index :: len(_NAMES)] for index, name in enumerate(_NAMES)}
        self._row = row

    def clear(self, row: int) -> None:
        for rows in self._rows.values():
            rows[row][_TOTAL] = rows[row][_END] = 0

    def _new_shares(self, name: str) -> Shares:
        return _SharedShares(getattr(self._limits, name), self._rows[name], self._row)


class _SharedShares(Shares):
    def __init__(self, limit: int, rows: Sequence[memoryview], row: int) -> None:
        super().__init__(limit)
        self._own, self._others = rows[row], [*rows[:row], *rows[row + 1 :]]
        self._places: dict[int, int] = {}
        self._free: list[int] = []

    @property
    def used(self) -> int:
        return self._used + sum([row[_TOTAL] for row in self._others])

    def held(self, party: Party) -> tuple[int, int]:
        (token, namespace), keys, others = super().held(party), _keys(party), _sum(self._others)
        return token + others[keys[0]], namespace + others[keys[1]]

    def most(self) -> tuple[int, int]:
        most = [0, 0]
        for key, amount in _sum([self._own, *self._others]).items():
            most[key & 1] = max(most[key & 1], amount)
        return most[0], most[1]

    def try_take(self, party: Party, amount: int = 1) -> bool:
        if not super().try_take(party, amount):
            return False
        # Another process may have taken the same room at the same moment.
        if not (fits := self.admits(party, 0)):
            self.add(party, -amount)
        return fits

    def add(self, party: Party, amount: int = 1) -> None:
        super().add(party, amount)
        self._own[_TOTAL] = self._used
        for key, held in zip(_keys(party), super().held(party), strict=True):
            self._publish(key, held)

    def _publish(self, key: int, held: int) -> None:
        row, place = self._own, self._places.pop(key, None)
        if place is None:
            place = self._free.pop() if self._free else max(row[_END], _FIRST)
        # In a full row a holder counts only towards the total, which still keeps the limit.
        if place < _CELLS:
            row[place], row[place + 1] = key, held
            row[_END] = max(row[_END], place + 2)
            if held:
                self._places[key] = place
            else:
                self._free.append(place)


def _sum(rows: Sequence[memoryview]) -> Counter[int]:
    held: Counter[int] = Counter()
    for row in rows:
        if row[_TOTAL]:
            for place in range(_FIRST, row[_END], 2):
                held[row[place]] += row[place + 1]
    return held


@lru_cache(maxsize=1024)
def _keys(party: Party) -> tuple[int, int]:
    """The same in every process, unlike `hash`. A token's is even, and a namespace's odd."""
    token, namespace = (hashlib.blake2b(ascii(name).encode(), digest_size=7) for name in party)
    return int.from_bytes(token.digest()) << 1, int.from_bytes(namespace.digest()) << 1 | 1
