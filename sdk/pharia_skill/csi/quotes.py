"""Strings that a model can only copy, and where it copied them from."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self
from weakref import WeakValueDictionary

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic_core import CoreSchema, core_schema

from .inference.types import ChatParams, Message, Role

_Places = dict[str, list[tuple[int, int]]]

# Not pydantic's own context: that is the author's, and a class with an `__init__` loses it.
_locator: ContextVar["_Locator | None"] = ContextVar("locator", default=None)


class Quote(str):
    """A string that the model can only copy: `sources[q.source][q.start:q.end] == q`.

    The offsets count characters, and are `None` in a quote that no model wrote. In JSON it is a
    plain string.
    """

    source: int | None = None
    start: int | None = None
    end: int | None = None
    page: int | None = None
    """From `extract_document`, the page as people count it: `source + 1`."""

    @classmethod
    def __get_pydantic_core_schema__(cls, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        # In `Annotated[Quote, Field(pattern=...), Quote]`, the handler adds the pattern.
        return core_schema.no_info_wrap_validator_function(cls._validate, handler(str))

    @classmethod
    def __get_pydantic_json_schema__(
        cls, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return handler(schema) | {"format": "quote"}

    @classmethod
    def _validate(cls, given: object, check: core_schema.ValidatorFunctionWrapHandler) -> Self:
        quote = cls(check(given))
        if not quote:
            raise ValueError("a quote cannot be empty")
        if isinstance(given, cls) and given == quote and given.start is not None:
            return given
        if locator := _locator.get():
            locator.add(quote)
        return quote


def sources_of(messages: Sequence[Message], params: ChatParams) -> list[str]:
    """What a quote in the reply may copy from."""
    if params.sources is not None:
        return params.sources
    return [m.content or "" for m in messages if m.role in (Role.User, Role.Tool)]


@contextmanager
def quoting(sources: Sequence[str] | None, on_pages: _Places | None = None) -> Iterator[None]:
    """A `Quote` that is validated meanwhile has to be in `sources`, and gets its offsets.

    With `on_pages`, the sources are a document's pages, and these are the places of its quotes.
    """
    locator = None if sources is None else _Locator(sources, on_pages)
    token = _locator.set(locator)
    try:
        yield
    finally:
        _locator.reset(token)
    if locator:
        locator.settle()


class _Locator:
    """Gives the nth quote of some words their nth place in the sources.

    It holds quotes weakly, since pydantic also makes some for branches of a union that it drops.
    """

    def __init__(self, sources: Sequence[str], on_pages: _Places | None) -> None:
        self._sources, self._is_paged = sources, on_pages is not None
        self._places = on_pages or {}
        self._quotes = defaultdict[str, WeakValueDictionary[int, Quote]](WeakValueDictionary)

    def add(self, quote: Quote) -> None:
        words = str(quote)
        if words not in self._places:
            self._places[words] = self._find(words)
        if not self._places[words]:
            raise ValueError("it must be copied word for word from the text")
        repeats = self._quotes[words]
        self._put(quote, len(repeats))
        repeats[id(quote)] = quote

    def settle(self) -> None:
        """Numbers the quotes again, without those that pydantic has dropped."""
        for repeats in self._quotes.values():
            for number, quote in enumerate(repeats.values()):
                self._put(quote, number)

    def _put(self, quote: Quote, number: int) -> None:
        places = self._places[quote]
        quote.source, quote.start = places[number % len(places)]
        quote.end = quote.start + len(quote)
        quote.page = quote.source + 1 if self._is_paged else None

    def _find(self, words: str) -> list[tuple[int, int]]:
        """Each source and offset where `words` are no part of a longer word, or else all."""

        def stands_alone(place: tuple[int, int]) -> bool:
            text, start, end = self._sources[place[0]], place[1], place[1] + len(words)
            seams = (text[start - 1 : start] + words[0], words[-1] + text[end : end + 1])
            return not any(len(seam) == 2 and all(map(_joins_a_word, seam)) for seam in seams)

        places = list(self._occurrences(words))
        return list(filter(stands_alone, places)) or places

    def _occurrences(self, words: str) -> Iterator[tuple[int, int]]:
        for number, text in enumerate(self._sources):
            start = text.find(words)
            while start >= 0:
                yield number, start
                start = text.find(words, start + len(words))


def _joins_a_word(character: str) -> bool:
    """Scripts after Armenian set no spaces, or attach particles to a word."""
    return character.isalnum() and (character < "\u0590" or "\u1e00" <= character < "\u2000")
