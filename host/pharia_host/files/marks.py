"""Raised, lowered and struck text, written so that it cannot join the number beside it.

A word is often saved as several runs. So `marked` only brackets each run, and `written` spells
the marks once the runs are joined.
"""

import re

# Noncharacters, in pairs that open and close.
_RAISED, _LOWERED, _STRUCK = "\ufde0\ufde1", "\ufde2\ufde3", "\ufde4\ufde5"
_ANY = re.compile(f"[{_RAISED}{_LOWERED}{_STRUCK}]")


def marked(text: str, *, raised: bool = False, lowered: bool = False, struck: bool = False) -> str:
    for wanted, pair in ((raised, _RAISED), (lowered, _LOWERED), (struck, _STRUCK)):
        if wanted and text:
            text = pair[0] + text + pair[1]
    return text


def written(text: str) -> str:
    """Gives `10^6`, `1010_2` and `~~800~~`."""
    if not _ANY.search(text):
        return text
    for pair, spell in ((_STRUCK, _struck), (_RAISED, _raised), (_LOWERED, _lowered)):
        text = text.replace(pair[::-1], "")
        text = re.sub(f"{pair[0]}([^{pair}]*){pair[1]}", spell, text)
    return _ANY.sub("", text)


def _struck(run: re.Match[str]) -> str:
    joins = run.string[run.end() : run.end() + 1].isalnum() and not run[1][-1:].isspace()
    return re.sub(r"\S(?:.*\S)?", r"~~\g<0>~~", run[1]) + " " * joins


def _raised(run: re.Match[str]) -> str:
    # Neither the ending of 1st nor a footnote's [1] can be taken for part of a number.
    if not re.match(r"[-+−(]?\w", run[1]) or run[1].strip() in ("st", "nd", "rd", "th"):
        return run[1]
    return _after("^", run)


def _lowered(run: re.Match[str]) -> str:
    # People write and search for H2O as it stands.
    beside = run.string[run.start() - 1 : run.start()] + run.string[run.end() : run.end() + 1]
    return _after("_", run) if re.search(r"\d", beside) else run[1]


def _after(sign: str, run: re.Match[str]) -> str:
    joins = run.string[run.end() : run.end() + 1].isdigit() and not run[1].endswith(" ")
    return f"{sign}({run[1]})" if joins else sign + run[1]
