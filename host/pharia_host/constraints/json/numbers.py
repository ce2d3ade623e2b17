"""Numbers between bounds and their multiples, with a bounded count of digits."""

import dataclasses
import json
import math
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from ..lark import GrammarError, Rules, accepts, times
from .shapes import Literals, Number

Bound = int | float | Decimal | None

# Enough for a 64-bit integer, and for all the precision of a double from 0.0001 up.
_LARGEST = Fraction(10**19 - 1)
_DECIMALS = 20
# The powers of ten that a double holds at full precision.
_EXPONENTS = range(-307, 308)
# llguidance checks divisibility, and it holds its bounds in doubles.
_LARGEST_MULTIPLE = Fraction(10**15)


def number(
    minimum: Bound = None,
    maximum: Bound = None,
    *,
    exclusive: tuple[bool, bool] = (False, False),
    integer: bool = False,
    step: Fraction | None = None,
    whole: bool = True,
) -> Number | None:
    """`None` if nothing lies between the bounds. Unless `whole`, integers are left out."""
    least = None if minimum is None else _inclusive(minimum, exclusive[0], math.inf)
    most = None if maximum is None else _inclusive(maximum, exclusive[1], -math.inf)
    largest, precision = (_LARGEST_MULTIPLE if step else _LARGEST), _DECIMALS
    if not whole:
        # With more than 15 digits in all, a fraction may be read as an integer.
        largest, precision = Fraction(10**9), 6
    # Further digits are allowed only where the bounds leave nothing shorter.
    window = Fraction(max(largest, 10 * (least or 0), -10 * (most or 0), 10 * (step or 0)))
    low = -window if least is None else max(least, -window)
    high = window if most is None else min(most, window)
    if step and integer:
        step = Fraction(step.numerator)
    if step:
        low, high = math.ceil(low / step) * step, math.floor(high / step) * step
        decimals = _decimals(step)
        plain = step == Fraction(1, 10**decimals)
        return (
            Number(low, high, decimals, None if plain else step, whole=whole)
            if low <= high
            else None
        )
    for decimals in (0,) if integer else (precision, precision + _decimals(high - low)):
        unit = Fraction(1, 10**decimals)
        first, last = math.ceil(low / unit) * unit, math.floor(high / unit) * unit
        if first <= last:
            huge = Fraction(10**_EXPONENTS.stop)
            bounds = (-huge if least is None else least, huge if most is None else most)
            scientific = bounds if whole and not integer else None
            return Number(first, last, decimals, scientific=scientific, whole=whole)
    return None


def exact(value: int | float | Decimal) -> Fraction:
    """The number as it was written, not the double nearest to it."""
    return Fraction(str(value))


def integers(shape: Number, limit: int) -> range | None:
    """All of its values, if they are integers and at most `limit`."""
    step = int(shape.step or 1) or 1
    few = not shape.decimals and shape.high - shape.low < limit * step
    return range(int(shape.low), int(shape.high) + 1, step) if few else None


def number_rule(shape: Number, rules: Rules) -> str:
    if shape.step:
        bounds = {"minimum": shape.low, "maximum": shape.high, "multipleOf": shape.step}
        schema = {key: int(v) if v.denominator == 1 else float(v) for key, v in bounds.items()}
        kind = {"type": "number" if shape.decimals else "integer"}
        layout = {"x-guidance": {"whitespace_flexible": False}}
        return rules.rule(f"%json {json.dumps(kind | schema | layout)}")
    fractional = "" if shape.whole else r" & /-?[0-9]+\.0*[1-9][0-9]*/"
    return rules.terminal(f"/{numerals(shape)}/{fractional}")


def numerals(shape: Number) -> str:
    """A regex for the numbers between its bounds."""
    low, high = (int(bound * 10**shape.decimals) for bound in (shape.low, shape.high))
    signs = []
    if high >= 0:
        signs.append(_magnitudes(max(low, 0), high, shape.decimals))
    if low < 0:
        signs.append("-" + _magnitudes(max(-high, 1), -low, shape.decimals))
    if shape.scientific:
        least, most = shape.scientific
        signs += _scientific(least, most)
        signs += [f"-{option}" for option in _scientific(-most, -least)]
    return _any(signs)


@lru_cache(maxsize=256)
def _scientific(low: Fraction, high: Fraction) -> tuple[str, ...]:
    """Regexes for the positive numbers from `low` to `high`, written with an exponent."""
    low = max(low, Fraction(10) ** _EXPONENTS.start)
    high = min(high, Fraction(10**_EXPONENTS.stop - 1))
    if low > high:
        return ()
    first, last = _power(low), _power(high)
    options: list[str] = []
    # As in 0.5e3 or 25e-6, but only where the digits could stand alone. Otherwise, a model that
    # wants a number that is too large could write it, and would then have to add an exponent.
    for shift in (0, *(s for s in (-1, 1, 2) if low <= 10**s and 10 ** (s + 1) <= high)):
        start = 10 ** (_DECIMALS + shift)
        # The lowest power, the highest and those between: only the outer two limit the digits.
        runs = {(first, first), (last, last), (first + 1, last - 1)}
        powers: dict[str, list[int]] = {}
        for lowest, highest in sorted(run for run in runs if run[0] <= run[1]):
            least = max(start, math.ceil(low * start / Fraction(10) ** lowest))
            most = min(10 * start - 1, math.floor(high * start / Fraction(10) ** highest))
            if least <= most:
                digits = _magnitudes(least, most, _DECIMALS)
                powers.setdefault(digits, []).extend((lowest - shift, highest - shift))
        options += (f"{d}[eE]{_exponents(min(run), max(run))}" for d, run in powers.items())
    return tuple(options)


def _power(value: Fraction) -> int:
    """The exponent of the highest power of ten that is at most `value`."""
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess if Fraction(10) ** guess <= value else guess - 1


def _exponents(low: int, high: int) -> str:
    """Python and C pad an exponent to two digits."""

    def padded(first: int, last: int) -> str:
        short = [f"0[{first}-{min(last, 9)}]"] if first < 10 else []
        return _any([_integers(first, last), *short])

    options = [r"\+?" + padded(max(low, 0), high)] if high >= 0 else []
    return _any(options + (["-" + padded(max(-high, 1), -low)] if low < 0 else []))


def _inclusive(bound: int | float | Decimal, exclusive: bool, inward: float) -> Fraction:
    """Readers round to doubles, so the next value must still differ from the bound as a double."""
    if not exclusive:
        return exact(bound)
    if abs(exact(bound)) > 1e300:
        return exact(bound) + int(math.copysign(1, inward))
    return exact(math.nextafter(float(bound), inward))


def _decimals(value: Fraction) -> int:
    return next(count for count in range(2000) if 10**count % value.denominator == 0)


def _magnitudes(low: int, high: int, decimals: int) -> str:
    """A regex for the numerals from `low` to `high`, which count in units of the last decimal."""
    (first, first_part), (last, last_part) = divmod(low, 10**decimals), divmod(high, 10**decimals)
    if not decimals:
        return _integers(first, last)

    def fraction(start: int, end: int) -> str:
        digits = _between(f"{start:0{decimals}}", f"{end:0{decimals}}", may_end=True)
        return f"(?:\\.{digits}){'' if start else '?'}"

    if first == last:
        return f"{first}{fraction(first_part, last_part)}"
    most = 10**decimals - 1
    options = [f"{first}{fraction(first_part, most)}", f"{last}{fraction(0, last_part)}"]
    if last - first > 1:
        options.append(_integers(first + 1, last - 1) + fraction(0, most))
    return _any(options)


def _integers(low: int, high: int) -> str:
    options = []
    for length in range(len(str(low)), len(str(high)) + 1):
        start = max(low, 10 ** (length - 1) if length > 1 else 0)
        options.append(_between(str(start), str(min(high, 10**length - 1)), may_end=False))
    return _any(options)


def _between(low: str, high: str, *, may_end: bool) -> str:
    """Digits from `low` to `high`, both of one length. With `may_end`, zeros may be absent."""
    size = len(low)
    if not low.strip("0") and not high.strip("9"):
        return f"[0-9]{times(1 if may_end else size, size)}"
    # Flat, with one option for each place where a numeral first leaves a bound.
    split = next((at for at in range(size) if low[at] != high[at]), size)
    shortest = max(1, len(low.rstrip("0")))

    def padded(prefix: str, digit: str = "[0-9]", start: str = "") -> str:
        left = size - len(prefix) - bool(start)
        return prefix + start + (f"{digit}{times(0 if may_end else left, left)}" if left else "")

    def leave(prefix: str, first: int, last: int) -> list[str]:
        return [padded(prefix, start=f"[{first}-{last}]")] if first <= last else []

    if split == size:
        return padded(low[:shortest], "0")
    # A bound says no more once only zeros, or only nines, are left of it.
    low_end = max(shortest, split + 1)
    high_end = max(min(len(high.rstrip("0")), len(high.rstrip("9"))), split + 1)
    options = [
        padded(low[:low_end]),
        padded(high[:high_end], "0" if high.endswith("0") else "[0-9]"),
        *leave(low[:split], int(low[split]) + 1, int(high[split]) - 1),
    ]
    for at in range(split + 1, low_end):
        options += leave(low[:at], int(low[at]) + 1, 9)
    for at in range(split + 1, high_end):
        options += leave(high[:at], 0, int(high[at]) - 1)
    if may_end:
        options += [low[:at] for at in range(shortest, split + 1)]
        options += [high[:at] for at in range(split + 1, high_end)]
    return _any(options)


def _any(options: list[str]) -> str:
    return f"(?:{'|'.join(options)})"


# llguidance has a state for each remainder.
_MOST_REMAINDERS = 100_000
_MOST_LISTED = 2_000


def enforceable(shape: Number) -> tuple[Number | Literals, bool]:
    """A shape that a grammar can spell, and whether all of its values are multiples.

    Multiples that llguidance cannot check are listed. Where they are too many, it is any number.
    """
    if not shape.step or _divides(shape.step, shape.decimals):
        return shape, True
    first, last = int(shape.low / shape.step), int(shape.high / shape.step)
    if last - first >= _MOST_LISTED:
        return dataclasses.replace(shape, step=None), False
    multiples = (factor * shape.step for factor in range(first, last + 1))
    return Literals(tuple(_written(value, shape.decimals) for value in multiples)), True


@lru_cache(maxsize=256)
def _divides(step: Fraction, decimals: int) -> bool:
    """llguidance finds a step's digits by arithmetic on doubles, which fails for 0.07."""
    if step * 10**decimals > _MOST_REMAINDERS or decimals > 20:
        return False
    rules = Rules()
    grammar = rules.lark(number_rule(Number(Fraction(0), step * 10, decimals, step), rules))
    with suppress(GrammarError):
        return accepts(grammar, f"{Decimal(_written(step, decimals)):f}")
    return False


def _written(value: Fraction, decimals: int) -> int | Decimal:
    if value.denominator == 1:
        return int(value)
    digits = next(count for count in range(1, decimals + 1) if 10**count % value.denominator == 0)
    return Decimal(f"{value * 10**digits}e-{digits}")
