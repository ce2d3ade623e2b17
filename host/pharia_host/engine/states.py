"""Where prompts part, and which recurrent states are saved there. Touches no tensor.

A recurrent layer sums up all tokens so far in one state, which cannot be cut. So a prefix can be
reused only up to a position at which a copy of the state was saved.
"""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from cachetools import LRUCache

from .pages import PAGE, common_length

LEAST_GAIN = 4
"""The tokens that a fork must lie beyond a saved state. Many texts start with the same words."""

_PAGES_REMEMBERED = 16_384
_BRANCHES_REMEMBERED = 16


class PendingPrompt(Protocol):
    tokens: list[int]
    wanted: int
    logits: bool

    def key(self, index: int) -> bytes: ...


class Prefix(NamedTuple):
    """Named by the key of its last full page, and the tokens after that."""

    length: int
    key: bytes
    rest: tuple[int, ...]

    @classmethod
    def of(cls, prompt: PendingPrompt, length: int) -> "Prefix":
        rest = prompt.tokens[length - length % PAGE : length]
        return cls(length, prompt.key(length // PAGE - 1), tuple(rest))


@dataclass(frozen=True)
class StateBudget:
    """There is room for `saved` states. Where each has its own copy of its prefix's keys and
    values, those of a token take `token_share` of a state's room."""

    saved: int
    token_share: float = 0.0


@dataclass(eq=False)
class SavedState:
    """The network keeps the state in its `slot`, or else puts it into `data`."""

    prefix: Prefix
    slot: int
    data: object = None


@dataclass
class _Branches:
    """How earlier prompts went on after one page, and where on the next they parted."""

    tokens: deque[list[int]] = field(default_factory=lambda: deque(maxlen=_BRANCHES_REMEMBERED))
    forks: deque[Prefix] = field(default_factory=lambda: deque(maxlen=_BRANCHES_REMEMBERED))


class Forks:
    """Remembers recent prompts, to tell at which token a new one parts from them."""

    def __init__(self) -> None:
        self._after: LRUCache[bytes, _Branches] = LRUCache(_PAGES_REMEMBERED)

    def note(self, prompt: PendingPrompt) -> None:
        shared = 0
        for start in range(0, prompt.wanted + 1, PAGE):
            branches = self._branches(prompt.key(start // PAGE - 1))
            own = prompt.tokens[start : min(start + PAGE, prompt.wanted)]
            if branches.tokens:
                shared = start + max(common_length(own, other) for other in branches.tokens)
            if own not in branches.tokens:
                branches.tokens.append(own)
        # Where one answer is scored, its rivals are likely to follow.
        scored = prompt.logits and prompt.wanted < len(prompt.tokens) - 1
        for length in (shared, prompt.wanted if scored else 0):
            fork = Prefix.of(prompt, length)
            if length and fork not in (forks := self._branches(fork.key).forks):
                forks.append(fork)

    def _branches(self, key: bytes) -> _Branches:
        if key not in self._after:
            self._after[key] = _Branches()
        return self._after[key]

    def first(self, prompt: PendingPrompt, start: int) -> Prefix | None:
        """The prompt's first fork from `start` on, before any output that it needs."""
        for index in range(start // PAGE, prompt.wanted // PAGE + 1):
            branches = self._after.get(prompt.key(index - 1))
            for fork in sorted(branches.forks if branches else ()):
                if start <= fork.length <= prompt.wanted and fork == Prefix.of(prompt, fork.length):
                    return fork
        return None


class SavedStates:
    """A state is *proven* if it lies at a fork or has been used. The others are saved on the
    chance that a prompt will go on from there, and give way first."""

    def __init__(self, budget: StateBudget) -> None:
        self._budget = budget
        self._free = list(range(budget.saved))
        self._proven: OrderedDict[Prefix, SavedState] = OrderedDict()
        self._unproven: OrderedDict[Prefix, SavedState] = OrderedDict()
        self._planned: dict[Prefix, tuple[SavedState, bool]] = {}
        self._rests: dict[bytes, set[tuple[int, ...]]] = {}
        self._used = 0

    def begin_step(self) -> None:
        """The states that the last step was to save are there now."""
        for prefix, (state, proven) in self._planned.items():
            (self._proven if proven else self._unproven)[prefix] = state
            self._rests.setdefault(prefix.key, set()).add(prefix.rest)
        self._planned.clear()

    def fits(self, prefix: Prefix) -> bool:
        return self._size(prefix) <= self._budget.saved

    def deepest(self, prompt: PendingPrompt, usable: Callable[[Prefix], bool]) -> Prefix | None:
        """The longest prefix that has a state. States that are no longer `usable` are dropped."""
        for index in reversed(range(prompt.wanted // PAGE + 1)):
            if rests := self._rests.get(prompt.key(index - 1)):
                for prefix in _prefixes_on_page(prompt, index, rests):
                    if usable(prefix):
                        return prefix
                    self._drop(prefix)
        return None

    def use(self, prefix: Prefix) -> SavedState:
        state = self._unproven.pop(prefix, None) or self._proven.pop(prefix)
        self._proven[prefix] = state
        return state

    def reserve(self, prefix: Prefix, *, proven: bool) -> SavedState | None:
        """Room for the step to save a state in. A step restores before it saves, so this may be
        the room of a state that it uses."""
        known = prefix in self._planned or prefix.rest in self._rests.get(prefix.key, ())
        if known or not self.fits(prefix):
            return None
        while self._used + self._size(prefix) > self._budget.saved:
            spare_proven = not self._crowded and (self._unproven or not proven)
            if not (queue := self._unproven if spare_proven else self._proven):
                return None
            self._drop(next(iter(queue)))
        self._used += self._size(prefix)
        state = SavedState(prefix, heapq.heappop(self._free))
        self._planned[prefix] = state, proven
        return state

    @property
    def _crowded(self) -> bool:
        """Whether proven states have so much of the room that the oldest should give way."""
        return sum(map(self._size, self._proven)) > max(1, self._budget.saved * 3 // 4)

    def _drop(self, prefix: Prefix) -> None:
        state = self._unproven.pop(prefix, None) or self._proven.pop(prefix)
        heapq.heappush(self._free, state.slot)
        self._used -= self._size(prefix)
        self._rests[prefix.key].remove(prefix.rest)
        if not self._rests[prefix.key]:
            del self._rests[prefix.key]

    def _size(self, prefix: Prefix) -> int:
        return 1 + math.ceil(prefix.length * self._budget.token_share)


def _prefixes_on_page(
    prompt: PendingPrompt, index: int, rests: Container[tuple[int, ...]]
) -> Iterator[Prefix]:
    """The longest first."""
    for length in reversed(range(index * PAGE, min((index + 1) * PAGE, prompt.wanted + 1))):
        if (prefix := Prefix.of(prompt, length)).rest in rests:
            yield prefix
