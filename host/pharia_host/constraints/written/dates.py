"""Dates and times, in digits or with the names of months in the common languages.

The patterns serve twice, to find these in a source and as a grammar, so they keep to the syntax
that Python and Rust share.
"""

import datetime
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import Literal

import regex
from babel.dates import get_day_names, get_month_names

from ..lark import escape, prefix_tree

Order = Literal["DMY", "MDY", "YMD"]
Readings = dict[Order | None, datetime.date]
"""By the order of the parts, or under `None` if that is beyond doubt."""

# No word names one month in one of these, and another month in the next.
LANGUAGES = (
    *("en", "en_GB", "de", "de_AT", "fr", "es", "it", "pt", "nl", "pl", "cs", "sv", "da", "nb"),
    *("fi", "tr", "ru", "uk", "ro", "hu", "el", "id", "hi", "ar"),
)
_FURTHER_MONTHS = {"de": {"mrz": 3, "maerz": 3}, "es": {"setiembre": 9}}
# Hours from UTC. Names with several meanings, such as CST and IST, are left out.
_ZONES = {
    **{"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "mez": 1, "cest": 2},
    **{"mesz": 2, "eet": 2, "eest": 3, "msk": 3, "jst": 9, "kst": 9, "aest": 10, "aedt": 11},
    **{"edt": -4, "est": -5, "cdt": -5, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8},
}

_SPACE = "[ \xa0\u202f]"
_DAY = "(?:[12][0-9]|3[01]|0?[1-9])"
_MONTH = "(?:1[0-2]|0?[1-9])"
_YEAR = "[12][0-9]{3}"
_ANY_YEAR = f"(?:{_YEAR}|[0-9]{{2}})"
_ORDINAL = r"(?:\.|st|nd|rd|th|er|\.?[º°])?"
_DASH = r"[\x2f-]"
_WORD = r"\p{L}[\p{L}\p{M}]{1,14}"

_HOUR = "(?:2[0-3]|[01]?[0-9])"
_SIXTY = "[0-5][0-9]"
_HALF = r"[ap]m|[ap]\. ?m\."
_MORNING, _AFTERNOON = "午前|上午|오전", "午後|下午|오후"
CLOCK = (
    rf"(?:{_HOUR}(?:[:.]{_SIXTY}(?:[:.]{_SIXTY})?(?: ?(?:{_HALF}|uhr|uur|hrs|h|horas))?"
    rf"| ?(?:h|uhr|uur)(?: ?{_SIXTY})?| ?(?:{_HALF}))"
    rf"|(?:(?:{_MORNING}|{_AFTERNOON}) ?)?{_HOUR}[時时点시](?: ?[0-5]?[0-9][分분])?)"
).replace(" ", _SPACE)
_OFFSET = f"[+-]{_HOUR}(?::?{_SIXTY})?"
ZONE = f" ?(?:(?:utc|gmt)?{_OFFSET}|{'|'.join(sorted(_ZONES, key=len, reverse=True))})"
ZONE_NAME = " (?-i:[A-Z][A-Za-z]{1,11})(?: time)?"
"""One that gives no offset. A model must be able to finish it all the same."""
DATE_THEN_TIME = r"(?:t|,? (?:(?:-|@|at|um|à|a las?|alle|om|às|kl\.?|o|v|в|klo) )?)?"
TIME_THEN_DATE = ",? (?:(?:on|le|el|il|op) )?"


def _dates(month: str) -> str:
    month += r"\.?"
    forms = (
        rf"{_DAY}{_ORDINAL}(?: (?:de |of |day of )?|{_DASH})?{month}(?:,? (?:del? )?|{_DASH})?"
        + _ANY_YEAR,
        rf"{month}(?: |{_DASH}){_DAY}{_ORDINAL}(?:, ?| |{_DASH}){_YEAR}",
        rf"{_YEAR}(?:\.? |{_DASH}){month}(?: |{_DASH}){_DAY}\.?",
        rf"{_YEAR}(?:\. ?{_MONTH}\. ?|{_DASH}{_MONTH}{_DASH}){_DAY}",
        rf"{_YEAR} ?[年년] ?{_MONTH} ?[月월] ?{_DAY} ?[日일号]",
        rf"{_DAY}(?:\. ?{_DAY}\. ?|{_DASH}{_DAY}{_DASH}){_ANY_YEAR}",
    )
    return f"(?:{'|'.join(forms)})".replace(" ", _SPACE)


_DATE = _dates(f"(?P<month>{_WORD}?)")
_DATES = regex.compile(rf"(?i)(?<![\p{{Latin}}0-9]|[0-9][./]){_DATE}(?![0-9]|[.:/][0-9])")
_TIME = f"(?P<clock>{CLOCK})(?:(?P<zone>{ZONE})|{ZONE_NAME})?"
_TIMES = regex.compile(
    rf"(?i)(?<![\p{{Latin}}0-9]|[0-9][.,:]){CLOCK}(?:{ZONE})?(?![\p{{Latin}}0-9]|[.,][0-9])"
)
_NAMED_DATE = rf"(?:{_WORD}(?:-feira)?\.?,? (?:den )?)??(?P<date>{_DATE})"
_MOMENT = regex.compile(
    f"(?i){_NAMED_DATE}(?:{DATE_THEN_TIME}{_TIME})?|{_TIME}(?:{TIME_THEN_DATE}{_NAMED_DATE})?"
)
_NUMBERS = regex.compile("[0-9]+")
_LONGEST = 100


def date_pattern(languages: Iterable[str]) -> str:
    """For a grammar, in which case does not count."""
    months = (name for language in languages for name in _months(language))
    days = (name for language in languages for name in _weekdays(language))
    return rf"(?:{_one_of(days)}\.?,? (?:den )?)?{_dates(_one_of(months))}"


def find_dates(text: str, languages: tuple[str, ...]) -> Iterator[tuple[regex.Match[str], str]]:
    """Each with the language of its month's name, or else an empty one."""
    for found in _DATES.finditer(text, overlapped=True):
        if not found["month"]:
            yield found, ""
        elif named := _month_named(found["month"], languages):
            yield found, named[0]


def find_times(text: str) -> Iterator[regex.Match[str]]:
    """Without a word beside it, `15.30` is taken for a number."""
    return (found for found in _TIMES.finditer(text) if found[0].strip("0123456789."))


def split_moment(text: str) -> tuple[str, datetime.time | None] | None:
    """The date as written, which may be empty, and the time. `None` if the text is neither."""
    if len(text) > _LONGEST or not (found := _MOMENT.fullmatch(text.strip())):
        return None
    try:
        return found["date"] or "", _time(found["clock"], found["zone"]) if found["clock"] else None
    except ValueError:
        return None


def date_readings(text: str, languages: tuple[str, ...] = LANGUAGES) -> Readings:
    """The days that a date can mean. The first of `languages` that knows a month's name counts."""
    if not (found := _DATES.fullmatch(text)):
        return {}
    first, *rest = parts = _NUMBERS.findall(text)
    orders: dict[Order | None, tuple[str, str, str]]
    if found["month"]:
        if not (named := _month_named(found["month"], languages)):
            return {}
        day, year = parts[::-1] if len(first) == 4 else parts
        orders = {None: (year, str(named[1]), day)}
    elif len(first) == 4:
        orders = {None: (first, rest[0], rest[1])}
    else:
        orders = {"DMY": (rest[1], rest[0], first), "MDY": (rest[1], first, rest[0])}
        if len(first) == len(rest[1]) == 2:
            orders["YMD"] = (first, rest[0], rest[1])
    readings: Readings = {}
    for order, (year, month, day) in orders.items():
        century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900  # As POSIX has it.
        with suppress(ValueError):
            readings[order] = datetime.date(century + int(year), int(month), int(day))
    return readings


def _time(clock: str, zone: str | None) -> datetime.time:
    hour, minute, second, *_ = *map(int, _NUMBERS.findall(clock)), 0, 0
    if regex.search(rf"(?i)p\.?\s?m|{_AFTERNOON}", clock):
        hour = hour % 12 + 12
    elif hour == 12 and regex.search(rf"(?i)a\.?\s?m|{_MORNING}", clock):
        hour = 0
    if not zone:
        return datetime.time(hour, minute, second)
    if given := regex.search(rf"([+-])({_HOUR}):?({_SIXTY})?$", zone):
        offset = int(f"{given[1]}1") * (60 * int(given[2]) + int(given[3] or 0))
    else:
        offset = 60 * _ZONES[zone.strip().lower()]
    tzinfo = datetime.timezone(datetime.timedelta(minutes=offset))
    return datetime.time(hour, minute, second, tzinfo=tzinfo)


@lru_cache(maxsize=1024)
def _month_named(word: str, languages: tuple[str, ...]) -> tuple[str, int] | None:
    """Its language and its number. A language is loaded only when those before it have failed."""
    names = word.lower(), _unaccented(word)
    known = ((one, _months(one).get(name)) for one in languages for name in names)
    return next(((language, number) for language, number in known if number), None)


@cache
def _months(language: str) -> dict[str, int]:
    names = dict(_FURTHER_MONTHS.get(language, {}))
    for width in ("wide", "abbreviated"):
        for context in ("format", "stand-alone"):
            for number, name in get_month_names(width, context, language).items():
                if regex.fullmatch(_WORD, word := name.rstrip(".").split()[-1].lower()):
                    names[word] = names[_unaccented(word)] = number
    return names


@cache
def _weekdays(language: str) -> list[str]:
    names = (get_day_names(width, locale=language).values() for width in ("wide", "abbreviated"))
    days = (name.rstrip(".").lower() for days in names for name in days)
    return [day for day in days if regex.fullmatch(f"{_WORD}(?:-feira)?", day)]


def _unaccented(word: str) -> str:
    letters = unicodedata.normalize("NFD", word.upper().lower())
    return "".join(letter for letter in letters if not "\u0300" <= letter <= "\u036f")


def _one_of(words: Iterable[str]) -> str:
    return prefix_tree(words, escape)
