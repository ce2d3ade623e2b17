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
        self._keys: dict[int, bytes] = {}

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
            del self._pages[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        page = self._pages.get(key)
        if page is not None:
            self._idle.pop(page, None)
            self._holders[page] += 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._pages:
            self._pages[key] = page
            self._keys[page] = key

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
