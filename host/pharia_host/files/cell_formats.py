"""Values as Excel displays them. Dates are in ISO form, since 3/4 has two readings."""

import functools
import re
from collections.abc import Iterable
from datetime import datetime, timedelta

from .conversions import displayed

# The formats that a file may name by their number alone. Of a date, only the kind matters here.
BUILT_IN = {
    **{1: "0", 2: "0.00", 3: "#,##0", 4: "#,##0.00", 9: "0%", 10: "0.00%", 11: "0.00E+00"},
    **{12: "# ?/?", 13: "# ??/??", 22: "yyyy-mm-dd h:mm", 46: "[h]:mm:ss", 48: "##0.0E+0"},
    **dict.fromkeys((5, 6, 42), "$#,##0;($#,##0)"),
    **dict.fromkeys((7, 8, 44), "$#,##0.00;($#,##0.00)"),
    **dict.fromkeys((37, 38, 41), "#,##0;(#,##0)"),
    **dict.fromkeys((39, 40, 43), "#,##0.00;(#,##0.00)"),
    **dict.fromkeys((*range(14, 18), *range(27, 32), *range(34, 37), *range(50, 59)), "yyyy-mm-dd"),
    **dict.fromkeys((*range(71, 75), 81), "yyyy-mm-dd"),
    **dict.fromkeys((*range(18, 22), 32, 33, 45, 47, 75, 76, 78, 80), "h:mm:ss"),
}
_LITERAL = r'"[^"]*"|[\\_*].|\[[^\]]*\]|(?i:general)'
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]", re.I)

Formatted = tuple[float | str, str]
"""A value and its format code."""


def shown(cells: Iterable[Formatted], from_1904: bool = False) -> dict[Formatted, str]:
    """The text of each. Many at once cost little more than one."""
    texts, others = {}, []
    for cell in dict.fromkeys(cells):
        value, code = cell
        if isinstance(value, str):
            others.append(cell)
        elif code.lower() in ("", "general", "@"):
            # Excel keeps 15 digits, and what follows them is the noise of binary fractions.
            texts[cell] = f"{value:.15g}"
        elif (letters := _date_letters(code)) and 0 <= value < 2_957_000:
            texts[cell] = _moment(value, letters, from_1904)
        else:
            others.append(cell)
    results = displayed([(value, _quoted(code)) for value, code in others])
    for (value, code), text in zip(others, results, strict=True):
        # A format may show a loss by its colour alone.
        by_colour = (
            isinstance(value, float) and value < 0 and re.search(r"\[(Red|Color)", code, re.I)
        )
        texts[value, code] = f"-{text}" if by_colour and not re.search("[-−(▲△▼]", text) else text
    return texts


@functools.lru_cache(256)
def _date_letters(code: str) -> str:
    bare = re.sub(_LITERAL, "", code).partition(";")[0].lower()
    if _ELAPSED.search(code) or re.search(r"[#?]|(?<![.0])0", bare):
        return ""
    return "".join(re.findall("[ymdhs]", bare))


def _moment(days: float, letters: str, from_1904: bool) -> str:
    # Excel takes 1900 for a leap year.
    start = datetime(1904, 1, 1) if from_1904 else datetime(1899, 12, 30 + (days < 60))
    moment = start + timedelta(seconds=round(days * 86_400))
    has_time = "h" in letters or "s" in letters
    has_date = "y" in letters or "d" in letters or not has_time
    return " ".join([moment.date().isoformat()] * has_date + [str(moment.time())] * has_time)


@functools.lru_cache(256)
def _quoted(code: str) -> str:
    """Excel shows a bare `€` or `kg` as it stands, where anydoc would give up on the format."""
    if _ELAPSED.search(code):
        return code
    bare = rf"({_LITERAL}|[eE][-+])|(?:[A-Za-z]|[^\x00-\x7f])+"
    return re.sub(bare, lambda found: found[1] or f'"{found[0]}"', code)
