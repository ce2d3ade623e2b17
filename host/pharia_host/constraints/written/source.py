"""The amounts and dates in a request's texts, and what a spelling with two readings means there."""

import datetime
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Self, TypeVar

import regex
from babel import Locale, UnknownLocaleError
from babel.numbers import get_decimal_symbol

from ...errors import InvalidRequest, Unsatisfied
from .amounts import Amount, DecimalMark, find_amounts, parse_amount
from .dates import LANGUAGES, Order, Readings, date_readings, find_dates, find_times, split_moment

Choice = TypeVar("Choice")

PLAIN_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_ISO_DATE = regex.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}")
_ISO_TIME = regex.compile("[0-9]{2}:[0-9]{2}(?::[0-9]{2})?(?:Z|[+-][0-9]{2}:[0-9]{2})?")
_THOUSANDS = regex.compile("[1-9][0-9]{0,2}[.,][0-9]{3}")
# The last one of `1,204,10`, which can only be its decimal mark.
_ONE_SEPARATOR = regex.compile(r"((?<=,[0-9]{3}),|(?<=\.[0-9]{3})\.)(?=[0-9]{1,2}(?![0-9.,]))")
_DAY_AND_MONTH = regex.compile(r"[0-3][0-9]\.[01][0-9]\.")
# In running text, which may wrap anywhere, brackets hold an aside and no negative amount.
_COLUMN = regex.compile(r"(?:[:=|\t] *|   |\p{Sc} ?)\([^()]*\Z")
_VERSION = regex.compile(r"[0-9]{1,2}(?:\.[0-9]{1,2}){2}")
_NO_CENTS = regex.compile("[.,](?:00|[-\u2013\u2014]+)$")
_DIGITS = regex.compile(r"[0-9]+(?:\.[0-9]+)?")
# Where these are at home, no price has three decimals after a comma.
_COMMA_GROUPS = {*"$£¥₹₩円元원", "US$", "USD", "GBP", "JPY", "INR", "CNY"}


class Ambiguous(Unsatisfied):
    """A spelling has two readings, and nothing says which is meant."""

    def __init__(self, spelling: str, readings: Iterable[object]) -> None:
        super().__init__(
            f"'{spelling}' can mean {' or '.join(map(str, readings))}, and no other value of its "
            "source tells which. Say how the source is written with `locale`, such as "
            '"en_US" or "de_DE".'
        )


class Misread(Unsatisfied):
    """A value is valid as the model wrote it, but is as likely a misreading of the source."""

    def __init__(self, written: str, meant: object) -> None:
        super().__init__(
            f"The model gave '{written}', which is not in the source, and may stand for {meant}. "
            "Say in the prompt that values are to be copied as they are written, or make the "
            "field a string."
        )


@dataclass(frozen=True)
class Convention:
    """How a locale writes."""

    mark: DecimalMark
    order: Order
    language: str

    @staticmethod
    @lru_cache(maxsize=64)
    def of(name: str) -> "Convention":
        try:
            locale = Locale.parse(name.replace("-", "_"))
        except (ValueError, UnknownLocaleError):
            raise InvalidRequest(
                f"`locale` is {name[:50]!r}, which is not known. "
                'Give a language and a country, such as "de_DE" or "en-GB".'
            ) from None
        first = next(c for c in locale.date_formats["short"].pattern if c in "dMy")
        order: Order = "DMY" if first == "d" else "MDY" if first == "M" else "YMD"
        return Convention("," if get_decimal_symbol(locale) == "," else ".", order, locale.language)


@dataclass
class SourceText:
    """The values of one text. `lists` are digits such as those of `[10,20]`, and `in_json` those
    that follow a key of JSON. `debts` stand nowhere but with an accountant's minus."""

    text: str
    amounts: dict[str, set[Amount]] = field(default_factory=dict)
    dates: dict[str, Readings] = field(default_factory=dict)
    times: set[str] = field(default_factory=set)
    languages: set[str] = field(default_factory=set)
    lists: set[str] = field(default_factory=set)
    in_json: set[str] = field(default_factory=set)
    debts: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def of(cls, text: str, languages: tuple[str, ...]) -> Self:
        own, taken = cls(text), set[int]()
        for found, language in find_dates(text, languages):
            if found.start() not in taken:
                own.dates[found[0]] = date_readings(found[0], languages)
                own.languages.update(filter(None, [language]))
                taken.update(range(*found.span()))
        for found in find_times(text):
            if found.start() not in taken:
                own.times.add(found[0])
                taken.update(range(*found.span()))
        for amount, at in find_amounts(text):
            digits, before = amount.digits, text[max(0, at - 4) : at].rstrip(" -")
            if at in taken or (not amount.currency and _DAY_AND_MONTH.match(text, at)):
                continue
            # A model may leave out the end of `1.200,-` or `1.200,00`.
            for copied in {digits, _NO_CENTS.sub("", digits)}:
                own.amounts.setdefault(copied, set()).add(amount)
            in_column = amount.sign == "(" and _COLUMN.search(text, max(0, at - 12), at)
            is_debt = bool(in_column or amount.sign == "after")
            own.debts[digits] = own.debts.get(digits, True) and is_debt
            if before.endswith('":'):
                own.in_json.add(digits)
            elif before.endswith(("[", "(", "{")) and not amount.currency and "." not in digits:
                own.lists.add(digits)
        return own

    @property
    def spells_dates(self) -> bool:
        return not all(map(_ISO_DATE.fullmatch, self.dates))

    @property
    def has_doubtful_dates(self) -> bool:
        return any(len({*_in_doubt(own).values()}) > 1 for own in self.dates.values())

    def is_money(self, digits: str) -> bool:
        return any(amount.currency for amount in self.amounts.get(digits, ()))

    @cached_property
    def marks(self) -> tuple[set[DecimalMark], set[DecimalMark]]:
        """The decimal marks that it shows beyond doubt, and those that it only suggests."""
        sure, likely = set[DecimalMark](), set[DecimalMark]()
        for digits, amounts in self.amounts.items():
            if digits.isdigit() or digits in self.lists or digits in self.in_json:
                continue
            if len(readings := Amount(digits).readings) == 1:
                (mark,) = readings
                whole, _, fraction = digits.partition(mark)
                if self.is_money(digits) or not whole.isdigit():
                    sure.add(mark)
                # With one decimal, it is as likely the number of a section or a version.
                elif len(fraction) > 1 or whole == "0":
                    likely.add(mark)
            elif "," in digits and any(amount.currency in _COMMA_GROUPS for amount in amounts):
                likely.update(["."] if readings else [])
        return sure, likely

    @cached_property
    def orders(self) -> set[Order]:
        """The orders of day and month that it shows beyond doubt. `1.13.10` may be a version."""
        dates = (_in_doubt(own) for text, own in self.dates.items() if not _VERSION.fullmatch(text))
        return {order for own in dates for order in own if order and len(own) == 1}


class Source:
    """Each text is judged by itself, as an example may be written otherwise than the document
    after it. Texts that are `one_document` also speak for one another. Making one blocks."""

    def __init__(
        self, texts: Sequence[str], locale: str | None = None, *, one_document: bool = False
    ) -> None:
        self._locale = Convention.of(locale) if locale else None
        self._languages = (self._locale.language, *LANGUAGES) if self._locale else LANGUAGES
        self._one_document = one_document
        self.passages = [SourceText.of(text, self._languages) for text in reversed(texts)]

    @property
    def spells_dates(self) -> bool:
        return any(passage.spells_dates for passage in self.passages)

    @property
    def spells_times(self) -> bool:
        return any(not _ISO_TIME.fullmatch(time) for p in self.passages for time in p.times)

    @cached_property
    def spelled_amounts(self) -> frozenset[str]:
        """The digits that JSON would not read, or might misread."""
        every = {d for p in self.passages for d in p.amounts if d not in p.in_json}
        odd = (d for d in every if _THOUSANDS.fullmatch(d) or not d.replace(".", "", 1).isdigit())
        return frozenset(digits for digits in odd if Amount(digits).readings)

    @cached_property
    def numbers(self) -> dict[str, Fraction]:
        """Those with no separator but a decimal point, by their digits and their minus."""
        plain = (
            "-" * (amount.sign not in ("", "(", "after")) + digits
            for passage in self.passages
            for digits, amounts in passage.amounts.items()
            for amount in amounts
            if _DIGITS.fullmatch(digits)
        )
        return {text: Fraction(text) for text in plain}

    @cached_property
    def iso_dates(self) -> set[str]:
        return {text for p in self.passages for text in p.dates if _ISO_DATE.fullmatch(text)}

    @cached_property
    def has_amounts_to_copy(self) -> bool:
        """Whether one is safer copied by a model than rewritten. A lone `2,500` is not, since it
        would end in an error."""

        def is_safer(digits: str, passage: SourceText) -> bool:
            if passage.debts.get(digits) and not digits.isdigit():
                return True
            if _THOUSANDS.fullmatch(digits):
                return self._mark(passage) != ("." if "." in digits else None)
            return digits in self.spelled_amounts and digits not in passage.lists

        return any(is_safer(d, p) for p in self.passages for d in p.amounts.keys() - p.in_json)

    def amount(self, text: str, *, whole: bool = False, quoted: bool = False) -> Decimal | None:
        """What a model means by it, if it is an amount. Raises `Ambiguous` or `Misread`.

        Where only a `whole` number fits, three digits after a separator are no fraction. `quoted`
        says that the model wrote it as a string.
        """
        mended = _ONE_SEPARATOR.sub(lambda found: "." if found[1] == "," else ",", text)
        if not (amount := parse_amount(mended)):
            return None
        size = self._size(amount.digits, whole, quoted)
        return size.copy_negate() if amount.sign and size else size

    def is_debt(self, text: str) -> bool:
        """Whether it is a copy that has left behind the brackets or the minus of its source."""
        amount = None if PLAIN_NUMBER.fullmatch(text) else parse_amount(text)
        if not amount or amount.sign:
            return False
        return next(
            (p.debts[amount.digits] for p in self.passages if amount.digits in p.debts), False
        )

    def moment(
        self, text: str, served: set[datetime.date]
    ) -> tuple[datetime.date | None, datetime.time | None] | None:
        """Its date and its time, if it has either. Raises `Ambiguous` or `Misread`.

        `served` are the dates that the reply has given so far.
        """
        if not (parts := split_moment(text)):
            return None
        date = self._date(parts[0], served) if parts[0] else None
        return None if parts[0] and not date else (date, parts[1])

    def _size(self, digits: str, whole: bool, quoted: bool) -> Decimal:
        readings = Amount(digits).readings
        # A model may put an English comma into its copy of 1.234.
        for copied in (digits, digits.replace(",", ".")) if len(readings) > 1 else (digits,):
            if home := next((p for p in self.passages if copied in p.amounts), None):
                return self._settled_size(copied, home, whole)
        latest = self.passages[0]
        if len(readings) > 1 and readings["."] in self._sizes:
            return readings["."]
        if not PLAIN_NUMBER.fullmatch(digits) or (whole and _THOUSANDS.fullmatch(digits)):
            return self._settled_size(digits, latest, whole)
        if len(digits.partition(".")[2]) >= 3 and digits in self._miscopied:
            raise Misread(digits, self._miscopied[digits])
        # In a string, a model may write what it has computed in the style of the source.
        is_styled = quoted and _THOUSANDS.fullmatch(digits) and self._mark(latest) == ","
        if is_styled and not any(digits.replace(".", ",") in p.amounts for p in self.passages):
            raise Misread(digits, readings[","])
        return readings["."]

    def _settled_size(self, digits: str, home: SourceText, whole: bool) -> Decimal:
        readings = Amount(digits).readings
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        if mark := "." if digits in home.in_json else self._mark(home):
            return readings[mark]
        if whole:
            return max(readings.values())
        raise Ambiguous(digits, readings.values())

    @cached_property
    def _sizes(self) -> set[Decimal]:
        """The values of the amounts that have one reading."""
        every = (Amount(digits) for passage in self.passages for digits in passage.amounts)
        readings = ({*amount.readings.values()} for amount in every)
        return {sizes.pop() for sizes in readings if len(sizes) == 1}

    @cached_property
    def _miscopied(self) -> dict[str, Decimal]:
        """Sums of money by their garbled copies. A model that knows JSON to have no comma in a
        number writes 1.204 for $1,204.10."""
        meant: dict[str, set[Decimal]] = {}
        for passage in self.passages:
            for digits in filter(passage.is_money, passage.amounts):
                head, *rest = regex.split("[^0-9]+", digits)
                readings = Amount(digits).readings
                if mark := len(readings) > 1 and self._mark(passage):
                    readings = {mark: readings[mark]}
                if len(sizes := set(readings.values())) == 1 and max(sizes) >= 1000 and rest:
                    tail = "".join(rest) if len(rest[0]) == 3 else ""
                    for decimals in {tail[:3], tail, tail.rstrip("0")}:
                        if len(decimals) >= 3:
                            meant.setdefault(f"{head}.{decimals}", set()).update(sizes)
        return {text: sizes.pop() for text, sizes in meant.items() if len(sizes) == 1}

    def _date(self, text: str, served: set[datetime.date]) -> datetime.date | None:
        if home := next((p for p in self.passages if text in p.dates), None):
            return self._settled_date(text, home)
        days = {*_in_doubt(date_readings(text, self._languages)).values()}
        dates = [
            (s, p, {*_in_doubt(own).values()}) for p in self.passages for s, own in p.dates.items()
        ]
        known = days & {day for _, _, own in dates if len(own) == 1 for day in own}
        if len(known) == 1 and (len(days) == 1 or "." not in text):
            return known.pop()
        day = self._settled_date(text, self.passages[0])
        # The model may have rewritten 03/04/2026 by itself, and guessed at the order.
        meant = {self._settled_date(spelled, p) for spelled, p, own in dates if day in own}
        # Once the reply has given the source's date, this one is computed, as a due date is.
        if day not in meant and (missed := meant - served):
            raise Misread(text, missed.pop())
        return day

    def _settled_date(self, text: str, home: SourceText) -> datetime.date | None:
        readings = date_readings(text, self._languages)
        if self._locale and self._locale.order in readings:
            return readings[self._locale.order]
        readings = _in_doubt(readings)
        if len(days := set(readings.values())) < 2:
            return next(iter(days), None)
        order = self._agreed(home, lambda passage: passage.orders)
        # No locale puts the month first before a dot, or beside a decimal comma.
        if not any(p.orders for p in self._around(home)) and (
            "." in text or home.marks[0] == {","}
        ):
            order = "DMY"
        if order in readings:
            return readings[order]
        raise Ambiguous(text, readings.values())

    def _mark(self, home: SourceText) -> DecimalMark | None:
        if self._locale:
            return self._locale.mark
        rank = 0 if any(passage.marks[0] for passage in self._around(home)) else 1
        mark: DecimalMark | None = self._agreed(home, lambda passage: passage.marks[rank])
        return mark or ("." if rank and home.orders == {"MDY"} else None)

    def _agreed(
        self, home: SourceText, shown: Callable[[SourceText], set[Choice]]
    ) -> Choice | None:
        """What the text shows, or else its document, if that is one thing only."""
        choices = shown(home) or {one for passage in self._around(home) for one in shown(passage)}
        return next(iter(choices)) if len(choices) == 1 else None

    def _around(self, home: SourceText) -> list[SourceText]:
        return self.passages if self._one_document else [home]


def _in_doubt(readings: Readings) -> Readings:
    """Those to choose from without a locale, as only a locale puts a short year first."""
    return {order: day for order, day in readings.items() if order != "YMD"} or readings
