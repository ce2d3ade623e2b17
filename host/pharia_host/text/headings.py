"""The headings of a text: Markdown's, which our readers write too, and numbered ones."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

_LINE = re.compile(r"^[^\S\n]*\S.*", re.M)
_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})[^`~]*")
_MARKED = re.compile(r" {0,3}(#{1,6}) +(\S[^\t]{0,299}?)(?: +#+)?")
_UNDERLINE = re.compile(r"={3,}|-{3,}")
_DIVISIONS = "§|art\\.|article|artikel|section|clause|abschnitt"
_PARTS = "part|chapter|annex|appendix|schedule|exhibit|teil|kapitel|anlage|anhang"
_LABEL = re.compile(
    rf" *(?:(?P<part>(?i:{_PARTS}) (?:\d+|[IVX]+|[A-Z]))|(?P<division>(?i:{_DIVISIONS}) ?)?"
    r"(?P<number>\d{1,3}(?:\.(?(division)\d|[1-9])\d?)*[a-z]?"
    r"|(?<= )[IVX]+|[IVX]+(?=\.)))[.:]?(?:[ \t]+[-–—]? *|$)"
)
_TITLE = re.compile(r"[^\W\d_][^\t]{0,79}(?<![.,;:!?。\d])")
# A shorter line is more likely part of an address or a list than the text under a heading.
_PROSE = 40
_NUMBERED = 7


@dataclass(frozen=True)
class Heading:
    """It stands from `start` to `end`, and its text begins at `body`. Level 1 is the outermost."""

    start: int
    end: int
    body: int
    level: int | None
    """`None` for a short line that only looks like a heading, and so is not named as one."""
    title: str
    """Empty where a clause without a heading ends the section before it."""


def headings_in(text: str) -> Iterator[Heading]:
    lines = itertools.chain(_LINE.finditer(text), [None, None])
    this, below = next(lines), next(lines)
    fence, before, before_end, listed, open_level = "", "", -2, None, 0
    for after in lines:
        assert this is not None
        line, following = this[0].rstrip(), below[0].rstrip() if below else ""
        end, body = this.start() + len(line), below.start() if below else len(text)
        stands_apart, level = this.start() > before_end + 1, _level(line)
        # A PDF has no blank line between its paragraphs.
        may_begin = stands_apart or before.endswith((".", ":")) or not before
        found = None
        if (mark := _FENCE.fullmatch(line)) and mark[1].startswith(fence):
            fence = "" if fence else mark[1]
        elif fence:
            pass
        elif marked := _MARKED.fullmatch(line):
            found = Heading(this.start(), end, body, len(marked[1]), marked[2])
        elif below and stands_apart and body == this.end() + 1 and _is_underlined(line, following):
            end, body = below.end(), after.start() if after else len(text)
            found = Heading(this.start(), end, body, 1 + (following[0] == "-"), line.strip())
        elif level and may_begin and level != listed and _is_numbered_heading(line, following):
            found = Heading(this.start(), end, body, level, " ".join(line.split()))
        elif level and may_begin and _NUMBERED + 2 < level <= open_level:
            found = Heading(this.start(), this.start(), this.start(), level, "")
        elif stands_apart and body > this.end() + 1 and _is_title(line) and _is_prose(following):
            yield Heading(this.start(), end, body, None, line)
        if found and found.level:
            open_level = found.level - (not found.title)
            yield found
        # The last item of a list is followed by text, as a heading is.
        listed = level if not found and len(line) < _PROSE and not line.endswith(".") else None
        before, before_end = "" if found else line, this.end()
        this, below = below, after


def _level(line: str) -> int | None:
    """That of the number with which a line begins. They all lie below Markdown's levels."""
    if not (label := _LABEL.match(line)):
        return None
    if label["part"]:
        return _NUMBERED
    if dots := label["number"].count("."):
        return _NUMBERED + 2 + dots
    return _NUMBERED + (1 if label["division"] or label["number"].isalpha() else 2)


def _is_numbered_heading(line: str, following: str) -> bool:
    label = _LABEL.match(line)
    assert label is not None
    title, named = line[label.end() :], label["part"] or label["division"]
    if not (_is_title(title) or (named and not title)):
        return False
    if below := _level(following):
        return below > (_level(line) or 0)
    # A table may follow, or the page may end. Without a dot, it could be `12 Mill Lane`.
    is_dotted = "." in label[0] and ("\t" in following or not following)
    return bool(named) or is_dotted or _is_prose(following)


def _is_underlined(line: str, following: str) -> bool:
    return bool(_UNDERLINE.fullmatch(following) and len(line) <= 120 and re.search(r"\w", line))


def _is_title(line: str) -> bool:
    return bool(_TITLE.fullmatch(line)) and not line[0].islower()


def _is_prose(line: str) -> bool:
    return len(line) >= _PROSE or line.endswith((".", "。"))
