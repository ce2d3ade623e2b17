"""Keyword search: a text's terms, and BM25 over a database's full-text index of them.

Both databases get the same terms, and so rank alike. Their own ranking will not do: PostgreSQL's
ignores how rare a word is, and FTS5's is slow and counts over all collections. The terms are part
of the stored format, which is why the stemmer is Porter's: it no longer changes.
"""

import functools
import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import regex
import Stemmer
from cachetools import LRUCache
from numpy.typing import NDArray

from .entries import Ids

_LONGEST_TERM = 100

# These are written without spaces, or in Korean with endings attached.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]++"
# The signs of C++, C# and A+ are part of the word.
_WORD += r"(?:(?<=\p{L})(?:\+\+(?![+\p{L}])|[+#](?![+#\w])))?"
_TOKEN = regex.compile(rf"(?V1){_WORD}(?:(?:__|[-_./:@]){_WORD})*+|[{_UNSPACED}]+")
_IS_UNSPACED = regex.compile(f"[{_UNSPACED}]")
_HAN = regex.compile(r"\p{Han}")
# `engine.step-tokens` is a name that holds the name `step-tokens`, which holds two words.
_JOINERS = ((regex.compile("__|[./:@]"), "."), (regex.compile("[-_]"), "-"))
# Accents, the vowel marks of Arabic, and what is invisible, such as a soft hyphen.
_IGNORED = regex.compile(r"[\u0300-\u036f\u0640\u064b-\u0652\p{Cf}]")
_SUPERSCRIPT = regex.compile("[⁰¹²³⁴-⁹™]+")
# Unicode does not take these for a letter with an accent.
_PLAIN_LETTERS = str.maketrans("łøđðħŧıƀƶ♯", "loddhtibz#") | str.maketrans(
    {"æ": "ae", "œ": "oe", "þ": "th"}
)
# A single capital counts only after a word, as in `vitamin A`.
_CAPITALS = regex.compile(r"\b(?:[A-Z]{2,5}|(?<=\w )[AST])\b")
_STOP_WORDS = frozenset(
    regex.findall(
        r"\w+",
        """a about an and any are as at be been being but by can could did do does for from had has
        have he her his how i if in into is it its me my of on or our s she should so some such t
        than that the their them then there these they this those to was we were what when where
        which who whom whose why will with would you your""",
    )
)


@dataclass(frozen=True)
class QueryTerm:
    """A word, or a name with its `parts`. Where an `exact` name occurs, its parts do not count."""

    text: str
    parts: tuple["QueryTerm", ...] = ()
    exact: bool = False


def index_terms(text: str) -> list[str]:
    """Each word's stem, and besides them each name as a whole."""
    terms = [term for token in _tokens(text) for term in _flattened(token)]
    return terms + [f"{word}_capitals" for word in _capitalised_stop_words(text)]


def query_terms(text: str) -> list[QueryTerm]:
    """Signs and words such as AND mean nothing special."""
    tokens = _tokens(text)
    names = (word for word in dict.fromkeys(_capitalised_stop_words(text)) if word in tokens)
    terms = [QueryTerm(f"{word}_capitals") for word in names]
    rare = [token for token in tokens if token not in _STOP_WORDS]
    tokens = rare if rare or (terms and len(tokens) > 1 and not text.isupper()) else tokens
    for token in dict.fromkeys(tokens):
        if _IS_UNSPACED.match(token):
            terms += map(QueryTerm, _pairs(token))
        else:
            # In a sentence, `high-speed` is prose and should also find `high speed`.
            terms.append(_parsed(token, len(tokens) == 1 or not token.replace("-", "").isalpha()))
    return terms


def _capitalised_stop_words(text: str) -> list[str]:
    """IT, WHO and US are names, and get terms of their own."""
    return [word for word in map(str.lower, _CAPITALS.findall(text)) if word in _STOP_WORDS]


def _tokens(text: str) -> list[str]:
    if not text.isascii():
        # Normalising alone would make 106 of 10⁶.
        text = unicodedata.normalize("NFKD", _SUPERSCRIPT.sub(r" \g<0> ", text)).casefold()
        text = _IGNORED.sub("", text.replace("\u200b", " ").replace("\u2010", "-"))
        text = unicodedata.normalize("NFC", text.translate(_PLAIN_LETTERS))
    return _TOKEN.findall(text.lower())


@functools.lru_cache(1 << 16)
def _flattened(token: str) -> tuple[str, ...]:
    def walk(term: QueryTerm) -> Iterator[str]:
        yield term.text
        for part in term.parts:
            yield from walk(part)

    if _IS_UNSPACED.match(token):
        # One Chinese character can be a word, and so a query.
        return (*_pairs(token), *(_HAN.findall(token) if len(token) > 1 else ()))
    return tuple(walk(_parsed(token, False)))


def _parsed(token: str, exact: bool) -> QueryTerm:
    for joiners, joiner in _JOINERS:
        if len(parts := joiners.split(token)) > 1:
            whole = _spelled(joiner.join(parts).replace("_", "-"))
            return QueryTerm(whole, tuple(_parsed(part, exact) for part in parts), exact)
    if (bare := token.rstrip("+#")) != token:
        # Notepad++ is also found as Notepad, but C++ is not C.
        return QueryTerm(_spelled(token), (_parsed(bare, exact),) * (len(bare) > 1), exact)
    if len(token) > 2 and token.isalpha():
        # A stemmer must not be shared between threads.
        token = Stemmer.Stemmer("porter", 0).stemWord(token)
    return QueryTerm(token[:_LONGEST_TERM])


def _spelled(token: str) -> str:
    """In the characters that both databases keep within a term."""
    return token.replace("+", "_plus").replace("#", "_sharp")[:_LONGEST_TERM]


def _pairs(run: str) -> list[str]:
    return [run[start : start + 2] for start in range(max(1, len(run) - 1))]


# The usual values: how soon repeats of a word stop counting, and how much length is held against.
_K1, _B = 1.2, 0.75
_CACHE_BYTES = 128 << 20

Scores = NDArray[np.float32]


class FullTextIndex(Protocol):
    """One index's chunks as one transaction sees them. Ids come in rising order."""

    def lengths(self) -> tuple[Ids, Ids]:
        """Every chunk's id, and its number of terms."""

    def postings(self, term: str, after: int) -> tuple[Ids, Ids]:
        """The ids above `after` of the chunks that hold the term, and how often each does."""


@dataclass(frozen=True)
class Matches:
    """The chunks that hold any term of a query, by rising id.

    `full_score` is what a chunk of average length would get for holding each term once.
    """

    chunks: Ids
    scores: Scores
    full_score: float


@dataclass(frozen=True)
class _Postings:
    revision: str
    read_to: int
    chunks: Ids
    counts: Ids
    rows: Ids
    weights: Scores

    @property
    def size(self) -> int:
        return 1024 + 28 * len(self.chunks)


class Bm25:
    """Keeps the postings of the terms that were last asked for. One thread at a time may use it."""

    def __init__(self) -> None:
        self._revision = ""
        self._chunks: Ids = np.empty(0, np.int64)
        self._damping: Scores = np.empty(0, np.float32)
        self._postings = LRUCache[str, _Postings](_CACHE_BYTES, lambda postings: postings.size)

    @property
    def size(self) -> int:
        return int(self._postings.currsize) + self._chunks.nbytes + self._damping.nbytes

    def matches(self, index: FullTextIndex, revision: str, query: Sequence[QueryTerm]) -> Matches:
        """`index` must not show an earlier state of the database than it did in the last call."""
        if revision != self._revision:
            self._chunks, lengths = index.lengths()
            average = max(1, lengths.sum()) / max(1, len(lengths))
            self._damping = (_K1 * (1 - _B + _B * lengths / average)).astype(np.float32)
            self._revision = revision
        scores, full_score = np.zeros(len(self._chunks), np.float32), 0.0
        for term in dict.fromkeys(self._counted(index, query)):
            postings = self._lookup(index, term)
            scores[postings.rows] += postings.weights
            full_score += self._rarity(len(postings.rows))
        rows = np.flatnonzero(scores > 0)
        return Matches(self._chunks[rows], scores[rows], full_score)

    def _counted(self, index: FullTextIndex, terms: Sequence[QueryTerm]) -> Iterator[str]:
        for term in terms:
            counts = not term.parts or len(self._lookup(index, term.text).rows) > 0
            if counts:
                yield term.text
            if not (counts and term.exact):
                yield from self._counted(index, term.parts)

    def _lookup(self, index: FullTextIndex, term: str) -> _Postings:
        postings = self._postings.get(term)
        if postings is None or postings.revision != self._revision:
            postings = self._read(index, term, postings)
            if postings.size <= _CACHE_BYTES:
                self._postings[term] = postings
        return postings

    def _read(self, index: FullTextIndex, term: str, old: _Postings | None) -> _Postings:
        """Stored chunks never change and ids only rise, so only the new ones are read."""
        read_to = old.read_to if old else 0
        chunks, counts = index.postings(term, read_to)
        if old:
            kept = np.isin(old.chunks, self._chunks, assume_unique=True)
            chunks = np.concatenate([old.chunks[kept], chunks])
            counts = np.concatenate([old.counts[kept], counts])
        rows = self._chunks.searchsorted(chunks)
        weights = self._rarity(len(rows)) * (_K1 + 1) * counts / (counts + self._damping[rows])
        read_to = max(read_to, int(self._chunks[-1]) if len(self._chunks) else 0)
        return _Postings(self._revision, read_to, chunks, counts, rows, weights.astype(np.float32))

    def _rarity(self, holding: int) -> float:
        """The inverse document frequency, in the form that stays above 0 for a common word."""
        return math.log(1 + (len(self._chunks) - holding + 0.5) / (holding + 0.5))
