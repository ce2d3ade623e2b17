"""Who holds which page of the KV cache, and which pages can be found again by their content."""

import hashlib
import heapq
from array import array
from collections import Counter, OrderedDict

PAGE = 16
"""Tokens in a page."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def page_key(previous: bytes, tokens: list[int]) -> bytes:
    """Names a page by its tokens and, through `previous`, by all that comes before them."""
    return hashlib.sha256(previous + array("q", tokens).tobytes()).digest()


def common_length(first: list[int], second: list[int]) -> int:
    """Of the beginning that both have."""
    if second[: len(first)] == first:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


class PagePool:
    """A published page outlives its holders, until its room is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        # A heap: taking the lowest page keeps runs contiguous and untouched memory untouched.
        self._free: list[int] = []
        self._touched = 0
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holders: Counter[int] = Counter()
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, tuple[bytes, bytes]] = {}
        self._followers: dict[bytes, tuple[int, list[int]]] = {}

    @property
    def available(self) -> int:
        return self.size - self._touched + len(self._free) + len(self._idle)

    def take(self) -> int:
        if self._free:
            page = heapq.heappop(self._free)
        elif self._touched < self.size:
            page, self._touched = self._touched, self._touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            previous, key = self._keys.pop(page)
            del self._pages[key]
            if self.follower(previous)[0] == page:
                del self._followers[previous]
        self._holders[page] = 1
        return page

    def __contains__(self, key: bytes) -> bool:
        return key in self._pages

    def share(self, key: bytes) -> int | None:
        page = self._pages.get(key)
        if page is not None:
            self._idle.pop(page, None)
            self._holders[page] += 1
        return page

    def follower(self, previous: bytes) -> tuple[int, list[int]]:
        """The page that last followed the one with this key, and its tokens. Without one, none."""
        return self._followers.get(previous, (-1, []))

    def publish(self, page: int, key: bytes, previous: bytes, tokens: list[int]) -> None:
        if key not in self._pages:
            if page in self._keys:  # It was published before it was full.
                del self._pages[self._keys[page][1]]
            self._pages[key] = page
            self._keys[page] = previous, key
            self._followers[previous] = page, tokens

    def release(self, pages: list[int]) -> None:
        # The last first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                heapq.heappush(self._free, page)
