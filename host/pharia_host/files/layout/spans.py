"""Gathers a page's characters into spans and rows. Distances are in multiples of a font's size."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

Edges = tuple[float, float, float, float]

_RTL = "\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"
RIGHT_TO_LEFT = re.compile(f"[{_RTL}]")
_LETTER = rf"[^\W\d_{_RTL}]"
_NUMBER = r"[$€£₪]?\d+(?:[.,:/\u066b\u066c{}]\d+)*%?"
_NUMERIC = re.compile(r"\W*(?:[^\W\d]{1,3}\W{0,2})?\d[\d\W]*(?:[^\W\d]{1,3}\W*)?")
_LIST_MARK = re.compile(r"\(?(?:\d{1,2}(?:\.\d\d?)*|[a-zA-Z]|[ivx]+)[.)]|\d\d?(?:\.\d\d?)+|[^\w\s]")
_ORDINAL = re.compile(r"(?:st|nd|rd|th|e|er|re|ère|ème|o|a|TM|\W)+")
_MIRRORED = str.maketrans("()[]{}", ")(][}{")


class Glyph(NamedTuple):
    """`left`, `right` and `baseline` hold once the page is turned so that its `angle` is level.

    `box` is on the page as it is shown. A character that the layout adds has none.
    """

    text: str
    box: Edges | None = None
    left: float = 0
    right: float = 0
    baseline: float = 0
    size: float = 0
    angle: int = 0
    space: Literal["", "guessed", "written", "rule"] = ""
    """What comes before it: a space that is guessed from a gap or is written, or a table's rule."""
    bold: bool = False
    struck: bool = False


@dataclass(eq=False)
class Span:
    """Words that follow each other closely: a line of a column, or of a table's cell."""

    glyphs: list[Glyph]
    order: int
    """Its place in the order of drawing."""
    left: float
    right: float
    baseline: float
    size: float
    text: str = ""

    @property
    def is_numeric(self) -> bool:
        return len(self.text) < 40 and bool(_NUMERIC.fullmatch(self.text))

    def extend(self, other: "Span", between: str) -> None:
        self.glyphs += [Glyph(between)] * bool(between) + other.glyphs
        self.text += between + other.text
        self.order = min(self.order, other.order)
        self.right = max(self.right, other.right)


Row = list[Span]


def text_of(glyphs: Iterable[Glyph]) -> str:
    return "".join(glyph.text for glyph in glyphs)


def is_right_to_left(text: str) -> bool:
    count = len(RIGHT_TO_LEFT.findall(text))
    return count > 0 and count >= len(re.findall(_LETTER, text))


def rows_of(spans: Iterable[Span]) -> list[Row]:
    rows: list[Row] = []
    for span in sorted(spans, key=lambda span: span.baseline):
        first = rows[-1][0] if rows else None
        if first and span.baseline - first.baseline <= 0.45 * min(span.size, first.size):
            rows[-1].append(span)
        else:
            rows.append([span])
    return [sorted(row, key=lambda span: span.left) for row in rows]


def gap_between(above: Row, below: Row) -> float:
    """The room between two rows. Lines of a paragraph have about 0.2."""
    size = max(span.size for span in below)
    return (below[0].baseline - above[0].baseline - size) / min(size, above[0].size)


def spans_of(glyphs: Sequence[Glyph]) -> list[Span]:
    """Takes glyphs of one angle, in the order of drawing."""
    glyphs = _turned(glyphs) if _runs_downwards(glyphs) else glyphs
    spaces = Counter(
        b.space
        for a, b in pairwise(glyphs)
        if b.space and a.text.isalpha() and 0 < b.left - a.right < 0.9 * b.size
    )
    # Where a program writes its spaces, even a narrow gap without one parts two cells.
    writes_spaces = spaces["guessed"] <= max(3, spaces["written"])
    pieces = _pieces(glyphs, writes_spaces)
    _level_scripts(pieces)
    spans = [span for row in rows_of(pieces) for span in _joined(row, writes_spaces)]
    for span in spans:
        if RIGHT_TO_LEFT.search(text_of(span.glyphs)):
            span.glyphs = _in_logical_order(span.glyphs)
        span.text = text_of(span.glyphs)
    spans = [span for row in rows_of(spans) for span in _with_list_mark(row)]
    for order, span in enumerate(sorted(spans, key=lambda span: span.order)):
        span.order = order
    return spans


def _runs_downwards(glyphs: Sequence[Glyph]) -> bool:
    """Japanese and Chinese may be set in columns of upright characters."""
    stacked = sum(
        b.text >= "\u3000" and abs(b.left - a.left) < 0.3 * b.size < b.baseline - a.baseline
        for a, b in pairwise(glyphs)
    )
    return stacked > 0.6 * len(glyphs)


def _turned(glyphs: Sequence[Glyph]) -> list[Glyph]:
    return [
        g._replace(left=g.baseline - g.size, right=g.baseline, baseline=-g.left, space="")
        for g in glyphs
    ]


def _once(glyphs: Iterable[Glyph]) -> Iterator[Glyph]:
    """Without what is printed a second time, to look bold or to cast a shadow."""
    seen = defaultdict[tuple[str, int], list[Glyph]](list)
    last = Glyph("")
    for glyph in glyphs:
        band, reach = int(glyph.baseline // 4), 0.45 * (glyph.right - glyph.left)
        # The letters of a ligature, such as "ff", share one box.
        if glyph.box == last.box or not any(
            abs(glyph.left - other.left) < reach
            and abs(glyph.baseline - other.baseline) < 0.15 * glyph.size
            for near in (band - 1, band, band + 1)
            for other in seen.get((glyph.text, near), ())
        ):
            seen[glyph.text, band].append(last := glyph)
            yield glyph


def _reach(last: Glyph, glyph: Glyph, writes_spaces: bool) -> float:
    """The widest gap before a glyph that leaves it in the same span."""
    if glyph.space == "rule":
        return 0
    if glyph.space == "written":
        return 0.9 * glyph.size
    if not glyph.space:
        return (0.6 if RIGHT_TO_LEFT.match(glyph.text) else 0.3) * glyph.size
    if RIGHT_TO_LEFT.search(last.text + glyph.text):
        return 0.7 * glyph.size
    if (last.text + glyph.text).isdigit():
        return (0.15 if writes_spaces else 0.5) * glyph.size
    return (0.45 if writes_spaces else 0.9) * glyph.size


def _pieces(glyphs: Sequence[Glyph], writes_spaces: bool) -> list[Span]:
    """What was drawn in one go, so that two texts that overlap do not mix."""
    pieces: list[Span] = []
    for glyph in _once(glyphs):
        last = pieces[-1] if pieces else None
        if last and glyph.space == "guessed" and len(last.glyphs) > 1 and last.glyphs[-2].box:
            letter_spacing = last.glyphs[-1].left - last.glyphs[-2].right
            if abs(glyph.left - last.right - letter_spacing) < 0.07 * glyph.size:
                glyph = glyph._replace(space="")
        reach = _reach(last.glyphs[-1], glyph, writes_spaces) if last else 0
        if (
            last
            and abs(glyph.baseline - last.glyphs[-1].baseline) < 0.12 * glyph.size
            and last.glyphs[-1].left - 0.1 * glyph.size <= glyph.left < last.right + reach
            and not (glyph.space and glyph.left < last.right - 0.3 * glyph.size)
        ):
            apart = glyph.space == "written" or (glyph.space and glyph.left > last.right + 0.1)
            last.glyphs += [Glyph(" "), glyph] if apart else [glyph]
            last.right, last.size = max(last.right, glyph.right), max(last.size, glyph.size)
        else:
            pieces.append(
                Span([glyph], len(pieces), glyph.left, glyph.right, glyph.baseline, glyph.size)
            )
    return pieces


def _level_scripts(pieces: list[Span]) -> None:
    """Puts raised and lowered text on its line, with a mark that keeps it out of a number."""
    levelled = sorted(pieces, key=lambda piece: piece.baseline)
    baselines = [piece.baseline for piece in levelled]
    for piece in (piece for piece in pieces if len(piece.glyphs) <= 16):
        start = bisect_left(baselines, piece.baseline - 0.7 * piece.size)
        near = levelled[start : bisect_right(baselines, piece.baseline + 1.3 * piece.size)]
        for base in sorted(near, key=lambda base: base.left):
            rise = (base.baseline - piece.baseline) / base.size
            gap = max(piece.left - base.right, base.left - piece.right) / base.size
            smaller = piece.size < 0.92 * base.size
            follows = base.left < piece.left and len(piece.glyphs) <= 3 and gap < 0.1
            if -0.2 < gap < 0.4 and (
                (smaller and abs(rise) >= 0.12 and -0.4 < rise < 0.7)
                or (follows and piece.size <= base.size and 0.25 < rise < 0.6)
            ):
                text = text_of(piece.glyphs)
                if rise > 0 and not _ORDINAL.fullmatch(text):
                    piece.glyphs.insert(0, Glyph("^"))
                elif rise < 0 and text[0].isdigit() and base.glyphs[-1].text.isdigit():
                    piece.glyphs.insert(0, Glyph("_"))
                piece.baseline, piece.size = base.baseline, base.size
                break


def _joined(row: Row, writes_spaces: bool) -> Row:
    """Joins the pieces that touch."""
    gaps = [b.left - a.right for a, b in pairwise(row)]
    spans, script = [row[0]], row[0].glyphs[0].box is None
    for piece, gap in zip(row[1:], gaps, strict=True):
        last, first = spans[-1], piece.glyphs[0]
        size = min(last.size, piece.size)
        shifted = last.glyphs[-1].size < 0.92 * last.size
        beside_script = script or shifted or first.box is None
        reach = 0.7 * size if beside_script else _reach(last.glyphs[-1], first, writes_spaces)
        if -0.3 * size < gap < reach:
            apart = gap > 0.15 * size or (script and first.text.isalnum())
            last.extend(piece, " " * apart)
        else:
            spans.append(piece)
        script = first.box is None
    return spans


def _with_list_mark(row: Row) -> Row:
    """A bullet, a checkbox or a clause's number belongs to its text, and is no column."""
    spans = [row[0]]
    for span in row[1:]:
        mark = spans[-1]
        gap = (span.left - mark.right) / span.size
        is_list = len(row) == 2 or (
            len(row) <= 4 and len(span.text) > 24 and not row[-1].is_numeric
        )
        if (mark.text in "☐☑☒" and span.text not in "☐☑☒" and gap < 1.2) or (
            is_list and gap < 4 and _LIST_MARK.fullmatch(mark.text) and not span.text[0].isdigit()
        ):
            mark.extend(span, " ")
        else:
            spans.append(span)
    return spans


def _in_logical_order(glyphs: list[Glyph]) -> list[Glyph]:
    """Undoes the bidirectional algorithm: numbers and Latin words keep their direction."""
    shown = "".join(glyph.text[0] for glyph in glyphs)
    if is_right_to_left(shown):
        runs = [(0, len(shown))]
    else:
        pattern = f"[{_RTL}](?:(?:(?!{_LETTER}).)*[{_RTL}])?"
        runs = [run.span() for run in re.finditer(pattern, shown)]
    # Among Arabic letters, the parts of 2026-03-04 run from right to left.
    number = _NUMBER.format("" if re.search("[\u0620-\u064a]", shown) else "-")
    forwards = re.compile(rf"\d*{_LETTER}(?:[^{_RTL}]*(?:{_LETTER}|\d))?|{number}|.")
    for start, end in runs:
        parts = [glyphs[slice(*part.span())] for part in forwards.finditer(shown, start, end)]
        run = [glyph for part in reversed(parts) for glyph in part]
        # Some programs write the bracket that is shown, and others the one that was typed.
        if re.match(r"[^(\[{]*[)\]}].*[(\[{]", text_of(run)):
            run = [glyph._replace(text=glyph.text.translate(_MIRRORED)) for glyph in run]
        glyphs[start:end] = run
    return [g for _, same in groupby(glyphs, lambda g: g.box) for g in _ligature(list(same))]


def _ligature(glyphs: list[Glyph]) -> list[Glyph]:
    """In the Arabic ligature of lam and alef, lam is first, whichever way the font names them."""
    if len(glyphs) == 2 and "ALEF" in unicodedata.name(glyphs[0].text[0], ""):
        return glyphs[::-1]
    return glyphs
