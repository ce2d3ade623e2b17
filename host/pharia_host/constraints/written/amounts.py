"""Amounts with separators of thousands, decimal commas, currencies and accountants' signs."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Literal

import regex
from babel.numbers import list_currencies, parse_decimal

DecimalMark = Literal[".", ","]

SPACES = " \xa0\u2009\u202f"
_LOCALES: dict[DecimalMark, str] = {".": "en", ",": "de"}
_FIRST = "[1-9][0-9]{0,2}"
_GROUPS = f"{_FIRST}(?:['\u2019{SPACES}][0-9]{{3}})+"
_NO_CENTS = "[-\u2013\u2014]{1,2}"
# Groups of two digits are India's.
_WHOLE: dict[DecimalMark, str] = {
    ".": f"[0-9]+|{_GROUPS}|{_FIRST}(?:,[0-9]{{2}})*(?:,[0-9]{{3}})+",
    ",": rf"[0-9]+|{_GROUPS}|{_FIRST}(?:\.[0-9]{{3}})+",
}
_WELL_FORMED = {
    mark: regex.compile(f"(?:{whole})(?:[{mark}](?:[0-9]+|{_NO_CENTS}))?")
    for mark, whole in _WHOLE.items()
}
_IGNORED = regex.compile(f"['\u2019{SPACES}]|[.,]{_NO_CENTS}$")

_DIGITS = f"[0-9]+(?:[.,'\u2019][0-9]+)*(?:[.,]{_NO_CENTS}(?![0-9]))?"
_UNSPACED = regex.compile(_DIGITS)
_SPACED = regex.compile(
    f"(?<![0-9][.,]?){_FIRST}(?:[{SPACES}][0-9]{{3}}){{1,5}}(?:[.,][0-9]+)?(?![0-9])"
)
_CURRENCY = (
    r"[A-Z]{0,2}\p{Sc}|[A-Z]{3}|zł|Kč|Ft|lei|kr\.?|S?Fr\.|Rs\.?|Rp|TL|Euros?|euros?|[円元원]"
)
_SIGN = r"[-(\u2212\u2013]"
_BEFORE = regex.compile(
    rf"(?r)(?<![\p{{L}}0-9](?=[\p{{L}}\u2013-]))(?P<sign>{_SIGN})?"
    rf"(?:(?P<currency>{_CURRENCY})[{SPACES}]?(?P<sign>{_SIGN})?)?"
)
_AFTER = regex.compile(
    rf"(?P<sign>\)|-(?!\w))?(?:[{SPACES}]?(?P<currency>{_CURRENCY})(?!\p{{Latin}})(?P<sign>\))?)?"
)
_ALONE = regex.compile(f"[0-9]+(?:[.,'\u2019{SPACES}][0-9]+)*(?:[.,]{_NO_CENTS})?")
_LONGEST = 100


@dataclass(frozen=True)
class Amount:
    """`digits` are as written, with their separators. `sign` is `(`, a dash before them, `after`
    for one behind them, or empty."""

    digits: str
    currency: str = ""
    sign: str = ""

    @property
    def readings(self) -> dict[DecimalMark, Decimal]:
        """Its size, by each decimal mark under which it is well-formed."""
        plain = _IGNORED.sub("", self.digits)
        return {
            mark: parse_decimal(plain, _LOCALES[mark])
            for mark, pattern in _WELL_FORMED.items()
            if pattern.fullmatch(self.digits)
        }

    @property
    def variants(self) -> set[str]:
        """Its digits as a model may well copy them: with other separators, or with fewer."""
        found = {self.digits, regex.sub(f"['\u2019{SPACES}]", " ", self.digits)}
        for mark, size in self.readings.items():
            found |= {f"{size:,f}", f"{size:f}".replace(".", mark)}
        return found


def parse_amount(text: str) -> Amount | None:
    """`None` unless all of the text is one amount."""
    text = text.strip()
    if len(text) > _LONGEST or not (found := _ALONE.search(text)):
        return None
    amount, start, end = _framed(text, found)
    is_whole = (start, end) == (0, len(text)) and text.count("(") == text.count(")")
    return amount if is_whole and amount.readings else None


def find_amounts(text: str) -> Iterator[tuple[Amount, int]]:
    """Each run of digits with its offset. In a table's row, `3 120,00` may be one amount or two,
    so it gives both."""
    for found in (*_UNSPACED.finditer(text), *_SPACED.finditer(text, overlapped=True)):
        if len(found[0]) <= _LONGEST:
            yield _framed(text, found)[0], found.start()


def _framed(text: str, digits: regex.Match[str]) -> tuple[Amount, int, int]:
    """The digits with their currency and sign, and where those start and end."""
    start, end = digits.span()
    before = _BEFORE.match(text, max(0, start - 8), start)
    after = _AFTER.match(text, end)
    currency, signs = "", []
    for side in (after, before):
        if side and (not side["currency"] or _is_currency(side["currency"])):
            currency = side["currency"] or currency
            signs += ["after" if s == "-" and side is after else s for s in side.captures("sign")]
            start, end = min(start, side.start()), max(end, side.end())
    dashes = [sign for sign in signs if sign not in "()"]
    sign = dashes[0] if dashes else "(" if {"(", ")"} <= {*signs} else ""
    return Amount(digits[0], currency, sign), start, end


def _is_currency(word: str) -> bool:
    return not (len(word) == 3 and word.isalpha() and word.isupper()) or word in _codes()


@cache
def _codes() -> frozenset[str]:
    return frozenset(list_currencies())
