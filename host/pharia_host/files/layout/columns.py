"""Finds what stands side by side and is read one after the other, unlike the columns of a table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from .spans import Row, Span, gap_between, is_right_to_left, rows_of

_GUTTERS_TRIED = 16

_Split = tuple[int, int, float]
"""The rows from a start to an end, and the place of the gutter that parts them."""


def blocks_of(spans: Sequence[Span]) -> Iterator[list[Row]]:
    """Blocks in reading order. Each is read row by row."""
    pending = [rows_of(spans)]
    while pending:
        rows = pending.pop()
        if split := _best_split(rows):
            start, end, gutter = split
            sides = _sides(rows[start:end], gutter)
            backwards = is_right_to_left("".join(s.text for side in sides for s in side))
            first, second = map(rows_of, sides[::-1] if backwards else sides)
            pending += [rows[end:], second, first, rows[:start]]
        elif rows:
            yield rows


def _best_split(rows: list[Row]) -> _Split | None:
    if len(rows) < 3:
        return None
    spans = [span for row in rows for span in row]
    edges = Counter(x for s in spans for x in (round(s.left) - 2.0, round(s.right) + 2.0))
    gutters = [x for x, count in edges.most_common(_GUTTERS_TRIED) if count > 1]
    gutters.append((min(s.left for s in spans) + max(s.right for s in spans)) / 2)
    bands = [(*band, gutter) for gutter in gutters for band in _bands(rows, gutter)]
    splits = [split for band in bands for split in _drawn_apart(rows, *band)]
    splits = splits or [band for band in bands if _is_prose(rows[band[0] : band[1]], band[2])]
    return max(splits, key=lambda split: split[1] - split[0], default=None)


def _sides(rows: Sequence[Row], gutter: float) -> tuple[list[Span], list[Span]]:
    spans = [span for row in rows for span in row]
    return [s for s in spans if s.left < gutter], [s for s in spans if s.left >= gutter]


def _bands(rows: list[Row], gutter: float) -> Iterator[tuple[int, int]]:
    """Runs of rows that leave the gutter free, and have text on both of its sides."""
    start = 0
    for at in range(len(rows) + 1):
        crosses = at == len(rows) or any(s.left < gutter < s.right for s in rows[at])
        if crosses or (at and gap_between(rows[at - 1], rows[at]) > 2.6):
            if at - start > 1 and all(_sides(rows[start:at], gutter)):
                yield start, at
            start = at + crosses


def _turns(rows: Sequence[Row], gutter: float) -> list[list[Span]]:
    """What was drawn on one side before anything more was on the other."""
    drawn = sorted((span for row in rows for span in row), key=lambda span: span.order)
    return [list(turn) for _, turn in groupby(drawn, lambda span: span.left < gutter)]


def _drawn_apart(rows: list[Row], start: int, end: int, gutter: float) -> Iterator[_Split]:
    """Programs draw a column or an address whole, and a table row by row."""
    places = {span: at for at in range(start, end) for span in rows[at]}
    for one, other in pairwise(_turns(rows[start:end], gutter)):
        ones, others = {places[s] for s in one}, {places[s] for s in other}
        if min(len(ones), len(others)) < 2:
            continue
        top, bottom = max(min(ones), min(others)), min(max(ones), max(others)) + 1
        own = {*one, *other}
        if bottom - top < 2 or not all(own.issuperset(row) for row in rows[top:bottom]):
            continue
        while top > start and own.issuperset(rows[top - 1]):
            top -= 1
        while bottom < end and own.issuperset(rows[bottom]):
            bottom += 1
        edges = (top, rows[start:top][:-3:-1]), (bottom, rows[bottom:end][:2])
        in_table = any(
            _is_table_row(near, gutter) and gap_between(rows[at - 1], rows[at]) < 2
            for at, near in edges
        )
        if not in_table and not _are_pairs(rows[top:bottom], gutter):
            yield top, bottom, gutter


def _is_table_row(near: list[Row], gutter: float) -> bool:
    """Whether the first row has both sides, which may be half a line apart."""
    level = [row for row in near if abs(row[0].baseline - near[0][0].baseline) < 1.05 * row[0].size]
    return all(_sides(level, gutter))


def _beside(rows: Sequence[Row], gutter: float) -> tuple[list[Span], list[Span]]:
    """On each side, the span of each row that is nearest to the gutter."""
    sides = [_sides([row], gutter) for row in rows]
    return [left[-1] for left, _ in sides if left], [right[0] for _, right in sides if right]


def _are_pairs(rows: Sequence[Row], gutter: float) -> bool:
    """Whether labels and values face each other, though a form's labels are drawn first."""
    left, right = _beside(rows, gutter)
    if 2 * sum(span.text.endswith(":") for span in left) > len(left):
        return True
    if len(left) + len(right) - len(rows) < 0.75 * min(len(left), len(right)):
        return False
    if any(2 * sum(span.is_numeric for span in side) >= len(side) for side in (left, right)):
        return True
    # An address has digits, and prose has long lines.
    labels = "".join(span.text for span in left)
    return sum(map(str.isdigit, labels)) < 3 and len(labels) < 25 * len(left) and not _flows(left)


def _flows(lines: Sequence[Span]) -> bool:
    """Whether the lines are full, and their sentences go on in the next."""
    full = 0.6 * max(line.right - line.left for line in lines)
    flowing = sum(
        len(line.text) >= 15
        and line.right - line.left >= full
        and not line.text.endswith(":")
        and following.text[0].isalpha()
        and not following.text[0].isupper()
        for line, following in pairwise(lines)
    )
    return flowing >= max(1, 0.35 * (len(lines) - 1))


def _is_prose(rows: Sequence[Row], gutter: float) -> bool:
    spans = [span for row in rows for span in row]
    if len(rows) < 3 or 5 * sum(span.is_numeric for span in spans) > len(spans):
        return False
    turns = _turns(rows, gutter)
    # Cells of several lines are drawn by turns, and those of one row begin level.
    pairs = zip(turns[::2], turns[1::2], strict=False)
    cells = all(abs(a[0].baseline - b[0].baseline) < 1 for a, b in pairs)
    if cells and 4 <= len(turns) < len(spans) / 1.3:
        return False
    return all(map(_flows, _beside(rows, gutter)))
