"""What the words of a question say about where its answer stands in a source.

An answer stands near the words that are asked about, and seldom consists of them. A small model
knows neither well. Both count in units of logprob, so a model that is sure of itself has its way.
"""

import math
import re
from bisect import bisect_left
from collections import defaultdict

from ...constraints.json.quotes import QuoteSources

_NEAR = 8.0
"""For a span with all of the question's words right beside it."""

_REACH = 100
"""At so many characters, a word counts for about a third."""

_TELLING = 20.0
"""Words that weigh less together, as those of a mere instruction do, earn only part of `_NEAR`."""

_MOST_WORDS = 32
_WORD = re.compile(r"\w+")


class Relevance:
    """The question is what `message` says besides the sources. Making one blocks."""

    def __init__(self, message: str, sources: QuoteSources) -> None:
        for text in filter(None, sources.texts):
            message = message.replace(text, " ")
        self._text = sources.joined
        self._asked = set(_WORD.findall(message.casefold()))
        starts: dict[str, list[int]] = defaultdict(list)
        for found in _WORD.finditer(self._text) if self._asked else ():
            if (word := found[0].casefold()) in self._asked:
                starts[word].append(found.start())
        # Long words and rare ones say the most.
        weighed = [(len(word) / len(own), len(word), own) for word, own in starts.items()]
        self._words = sorted(weighed, reverse=True)[:_MOST_WORDS]
        self._total = max(_TELLING, sum(weight for weight, _, _ in self._words))

    def of(self, start: int, end: int) -> float:
        """For a span of the joined sources."""
        return self.nearness(start, end) - self.echo(self._text[start:end])

    def nearness(self, start: int, end: int) -> float:
        near = 0.0
        for weight, length, starts in self._words:
            before, after = bisect_left(starts, start), bisect_left(starts, end)
            distance = min(
                start - starts[before - 1] - length if before else math.inf,
                starts[after] - end if after < len(starts) else math.inf,
            )
            near += weight * math.exp(-max(distance, 0) / _REACH)
        return _NEAR * near / self._total

    def echo(self, quote: str) -> float:
        """The share of it that the question has too, and as much again if that is all of it."""
        words = _WORD.findall(quote.casefold())
        share = sum(len(w) for w in words if w in self._asked) / max(sum(map(len, words)), 1)
        return share + (share == 1)
