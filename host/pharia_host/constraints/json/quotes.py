"""Strings that can only be copied from a request's sources."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

from ..lark import GrammarError

# Between two sources. No quote may hold it, so none runs from one into the next.
SEPARATOR = "\0"
# Latin, Greek, Cyrillic and Armenian. Other scripts set no spaces, or attach particles to a word.
_LETTER = r"[^\W\d_\u0590-\u1dff\u2000-\U0010ffff]"
_LONGEST_WORD = 40
_GAP = re.compile(r"\s{2,}|[^\S ]")


class NothingToQuote(GrammarError):
    """A schema could be met, but not from these sources."""

    def __init__(self) -> None:
        super().__init__(
            "needs a quote, but the sources hold no text that fits it. "
            "Give other `sources`, or let the value be null"
        )


@dataclass(frozen=True)
class QuoteSources:
    """Unless a quote must be `exact`, a model may write its whitespace more plainly."""

    texts: tuple[str, ...]
    exact: bool = False

    @cached_property
    def joined(self) -> str:
        return SEPARATOR.join(dict.fromkeys(self.texts))

    @cached_property
    def spellings(self) -> list[str]:
        """`joined` as it is, with plain line breaks and single spaces, and on a single line."""

        def plain(gap: re.Match[str]) -> str:
            return "\n" * min(gap[0].count("\n"), 2) or " "

        others = [] if self.exact else [_GAP.sub(plain, self.joined), self.flat]
        return list(dict.fromkeys([self.joined, *others]))

    @cached_property
    def flat(self) -> str:
        return _GAP.sub(" ", self.joined)

    @property
    def needs_restoring(self) -> bool:
        return len(self.spellings) > 1

    def restore(self, written: str, longest: int | None) -> str:
        """The same words with the sources' own whitespace, less any that then exceed `longest`."""
        if not written.strip():
            return written
        places = re.finditer(r"\s+".join(map(re.escape, written.split())), self.joined)
        found = max(places, key=lambda at: (self._is_whole(at), at[0] == written), default=None)
        if not found:
            return written
        quote = found[0]
        while longest is not None and len(quote) > longest and len(quote.split()) > 1:
            quote = quote.rsplit(maxsplit=1)[0]
        return quote

    def _is_whole(self, place: re.Match[str]) -> bool:
        """Whether it neither begins nor ends inside a word."""
        words = (_word().match(self.joined, edge - 1) for edge in place.span() if edge)
        return all(word and len(word[0]) == 1 for word in words)

    def has_word(self, longest: int | None) -> bool:
        words = (found[0] for found in _word().finditer(self.joined))
        quotable = (word for word in words if word != SEPARATOR and not word[0].isspace())
        return any(longest is None or len(word) <= longest for word in quotable)

    def hold(self, quote: str) -> bool:
        return bool(quote.strip()) and any(quote in text for text in self.texts)

    def starts_of(self, opening: str) -> Iterator[int]:
        """The offsets in `flat` at which a quote may begin with this text."""
        start = self.flat.find(opening) if opening[:1].strip() else -1
        while start >= 0:
            if start in self._edges:
                yield start
            start = self.flat.find(opening, start + 1)

    def spans_from(self, start: int, longest: int) -> list[str]:
        """The quotes that begin at one of those, up to so many characters, shortest first."""
        window = self.flat[start : start + longest].partition(SEPARATOR)[0]
        ends = (n for n in range(1, len(window) + 1) if start + n in self._edges)
        return [window[:n] for n in ends if not window[n - 1].isspace()]

    @cached_property
    def _edges(self) -> set[int]:
        """Stricter than the grammar, in that they cut no number such as 1.5 in two."""
        marks = [found.start() for found in re.finditer(r"(?<=\d)[.,](?=\d)", self.flat)]
        edges = {0, *(found.end() for found in _word().finditer(self.flat))}
        return edges.difference(marks, (mark + 1 for mark in marks))


@lru_cache(maxsize=4)
def substrings(sources: QuoteSources, write: Callable[[str], str]) -> str:
    """The body of a terminal for any run of whole words, each spelled by `write`.

    A model that has gone astray would otherwise leave in the middle of a word, and half of an
    order number is as much an invention as a wrong one. The empty run matches too.
    """
    words = _word().findall(SEPARATOR.join(sources.spellings))
    spelled = {word: write(word) for word in set(words)} | {SEPARATOR: SEPARATOR}
    chunks = {"substring_chunks": [spelled[word] for word in words]}
    return f"%regex {json.dumps(chunks, ensure_ascii=False, separators=(',', ':'))}"


@cache
def _word() -> re.Pattern[str]:
    """A run of letters, a run of digits or any one character, with its combining marks."""
    marks = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "M")
    most = f"{{1,{_LONGEST_WORD}}}"
    return re.compile(rf"(?s)\0|(?:{_LETTER}[{marks}]*){most}|\d{most}|.[{marks}]*")
