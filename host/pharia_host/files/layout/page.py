"""A page's text, which knows where each of its characters is shown."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from .columns import blocks_of
from .spans import Edges, Glyph, Span, gap_between, spans_of, text_of
from .tables import Cells, cells_of

_HYPHENS = ("-", "\u2010", "\xad")
# Before these, as in "pre- and post-war", a hyphen stands for a word that is left out.
_CONJUNCTIONS = {"and", "or", "to", "und", "oder", "bzw", "sowie", "bis"}
_ALWAYS_HYPHENATED = {"e", "non", "self", "well", "third", "long", "short", "full", "half"}
_CLAUSE = re.compile(r"(?:§ ?|Art\w*\.? |Section )?\d{1,2}(?:\.\d\d?)*\.? +[^\W\d]")


class Page:
    def __init__(self, glyphs: Sequence[Glyph], notes: Sequence[str] = ()) -> None:
        """`notes` have no place on the page, and follow its text."""
        angles = defaultdict[int, list[Glyph]](list)
        for glyph in glyphs:
            angles[glyph.angle].append(glyph)
        self._glyphs: list[Glyph] = []
        # A watermark, or a note along the margin, comes after the text that it crosses.
        for at, level in enumerate(sorted(angles.values(), key=len, reverse=True)):
            self._add(spans_of(level), with_headings=at == 0)
        for note in notes:
            self._glyphs += [Glyph("\n")] * bool(self._glyphs) + [Glyph(note)]
        self.text = text_of(self._glyphs)

    def boxes(self, start: int, end: int) -> list[Edges]:
        """Around `text[start:end]`, one for each line or cell."""
        runs: list[list[Edges]] = [[]]
        at = 0
        for glyph in self._glyphs:
            at, begin = at + len(glyph.text), at
            if at >= start + bool(glyph.text) and begin < end:
                if glyph.box:
                    runs[-1].append(glyph.box)
                elif glyph.text not in " ^_" or not glyph.text:
                    runs.append([])
        edges = [list(zip(*run, strict=True)) for run in runs if run]
        return [(min(left), min(top), max(right), max(low)) for left, top, right, low in edges]

    def _add(self, spans: list[Span], with_headings: bool) -> None:
        self._words = set(re.findall(r"\w+(?:-\w+)*", " ".join(s.text for s in spans).lower()))
        usual = median(span.size for span in spans for _ in span.glyphs)
        above: Cells = []
        was_heading = ""
        for block in blocks_of(spans):
            gaps = sorted(gap_between(*pair) for pair in pairwise(block)) or [0]
            leading = min(gaps[len(gaps) // 4], 1.5)
            for at, cells in enumerate(cells_of(block)):
                lines = [line for cell in cells for line in cell]
                heading = _heading(lines, usual) if with_headings and len(cells) == 1 else ""
                before = sorted((s for cell in above for s in cell), key=lambda s: -s.baseline)
                gap = gap_between(before, sorted(lines, key=lambda s: s.baseline)) if above else 9
                in_table = min(len(cells), len(above)) > 1 and gap < 3.5
                is_apart = not at or (gap > max(leading + 0.5, 0.9) and not in_table)
                if heading and heading == was_heading and -0.5 < gap < 0.5:
                    self._break_line(lines[0], " ")
                elif heading or was_heading:
                    self._glyphs += [Glyph("\n\n")] * bool(self._glyphs) + [Glyph(heading)]
                elif self._glyphs:
                    between = "\n\n" if is_apart else "\n"
                    if len(cells) == 1 and len(above) <= 1:
                        self._break_line(lines[0], between)
                    else:
                        self._glyphs.append(Glyph(between))
                self._add_row(cells)
                above, was_heading = cells, heading

    def _add_row(self, cells: Cells) -> None:
        for column, lines in enumerate(cells):
            self._glyphs += [Glyph("\t")] * bool(column)
            for at, line in enumerate(lines):
                if at:
                    # With a space, two numbers could be taken for one.
                    seam = lines[at - 1].text[-1] + line.text[0]
                    self._break_line(line, "; " if seam.isdigit() else " ")
                self._glyphs += _with_strikes(line.glyphs)

    def _break_line(self, following: Span, between: str) -> None:
        """Ends a line, and mends a word that goes on in the next."""
        tail = text_of(self._glyphs[-60:])
        head = re.search(r"(\S*?)([^\W\d_]+).$", tail) if tail.endswith(_HYPHENS) else None
        rest = re.match(r"[^\W\d_]+", following.text)
        if head and rest and rest[0] not in _CONJUNCTIONS:
            first, second = head[2].lower(), rest[0].lower()
            is_compound = (
                rest[0][0].isupper() != head[2].isupper()
                or re.search(r"[-/@\d]", head[1])
                or re.match(r"[\w-]*\d|[\w.-]*@", following.text)
                or f"{first}-{second}" in self._words
                or (first in _ALWAYS_HYPHENATED and len(second) > 3)
            )
            if tail[-1] == "\xad" or first + second in self._words or not is_compound:
                self._glyphs[-1] = self._glyphs[-1]._replace(text="")
            between = ""
        # The empty one ends a box where no line break does.
        self._glyphs += [Glyph(""), Glyph(between)]


def _with_strikes(glyphs: list[Glyph]) -> list[Glyph]:
    """Gives `~~800~~ 950`."""
    marked = list(glyphs)
    kinds = "".join("x" if glyph.struck else "-" if glyph.box else " " for glyph in glyphs)
    for run in reversed(list(re.finditer(r"x(?:[x ]*x)?", kinds))):
        joins = text_of(glyphs[run.end() : run.end() + 1]).isalnum()
        marked.insert(run.end(), Glyph("~~" + " " * joins))
        marked.insert(run.start(), Glyph("~~"))
    return marked


def _heading(lines: Sequence[Span], usual_size: float) -> str:
    """Markdown's mark for a line that is large, or that is a clause's title in bold."""
    (line, *more), glyphs = lines, [glyph for glyph in lines[0].glyphs if glyph.box]
    if more or len(line.text) > 100 or line.is_numeric or not any(map(str.isalpha, line.text)):
        return ""
    ratio = median(glyph.size for glyph in glyphs) / usual_size
    if ratio >= 1.15 and not re.search(r"[.,]$|: \W*\d|\d[.,]\d\d$", line.text):
        return "# " if ratio >= 1.7 else "## "
    return "### " if all(glyph.bold for glyph in glyphs) and _CLAUSE.match(line.text) else ""
