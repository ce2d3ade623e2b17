"""How sure a model was of each value, from the probabilities of the tokens that it chose."""

import math
from collections.abc import Callable
from functools import cache

from ..constraints.json.cursor import JsonCursor
from ..constraints.json.quotes import QuoteSources
from ..constraints.json.shapes import Shape


def confidences(
    shape: Shape, text: str, written: int, logprob: Callable[[int, int], float]
) -> dict[str, float]:
    """By JSON pointer. `logprob` gives that of the tokens between two offsets in `text`.

    The model wrote the first `written` characters, and a value that ends later has 0.
    """
    found = {}
    # The space ends a number that stands alone.
    for value in JsonCursor(shape).feed(text + " "):
        if value.place.parent or text[value.start] not in "[{":
            # Only the next token says that a number has ended.
            end = value.end + text[value.end - 1].isdigit()
            is_written = value.end <= written
            found[value.place.pointer] = math.exp(logprob(value.start, end)) if is_written else 0.0
    return found


def with_rivals(
    confidence: dict[str, float], quotes: dict[str, str], sources: QuoteSources
) -> dict[str, float]:
    """Quotes that claim the same words of the sources are seldom all right. So each keeps only its
    share of their confidence. A model does not notice, as it writes one value at a time."""
    is_unique = cache(lambda quote: sources.joined.count(quote) == 1)

    def overlap(one: str, other: str) -> bool:
        return (one in other and is_unique(one)) or (other in one and is_unique(other))

    rated = {at: quote for at, quote in quotes.items() if confidence.get(at)}
    found = dict(confidence)
    for at, quote in rated.items():
        rivals = (own for own, other in rated.items() if own == at or overlap(quote, other))
        found[at] *= confidence[at] / sum(confidence[own] for own in rivals)
    return found


def with_closed(confidence: dict[str, float], closed: list[str]) -> dict[str, float]:
    """What was shortened or filled in has 0, and so has all that holds it."""

    def is_touched(pointer: str) -> bool:
        return any(f"{own}/".startswith(f"{pointer}/") for own in closed)

    return {pointer: 0.0 if is_touched(pointer) else p for pointer, p in confidence.items()}
