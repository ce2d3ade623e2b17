"""Finds the tables among a block's rows, and the column of each cell, by how they line up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise

from .spans import RIGHT_TO_LEFT, Row, Span, gap_between, is_right_to_left, text_of

Cells = list[list[Span]]
"""A row of a table, with the lines of each cell. An empty cell has none."""

_LINES_BETWEEN_ROWS = 6


@dataclass(eq=False)
class _Column:
    left: float
    right: float
    spans: list[Span] = field(default_factory=list)


def cells_of(rows: Sequence[Row]) -> Iterator[Cells]:
    """Each row of a block. One that is in no table has a single cell."""
    rows = [_unstretched(row, rows[max(0, at - 4) : at + 5]) for at, row in enumerate(rows)]
    start = 0
    while start < len(rows):
        end = _table_end(rows, start)
        if any(row[-1].left > rows[start][0].right or row[1:] for row in rows[start + 1 : end]):
            yield from _table(rows[start:end])
        else:
            for row in rows[start:end]:
                backwards = is_right_to_left("".join(span.text for span in row))
                yield [[span] for span in (row[::-1] if backwards else row)]
        start = end


def _unstretched(row: Row, around: Sequence[Row]) -> Row:
    """Joins a line of justified prose, whose spaces may be as wide as those between cells."""
    first, gaps = row[0], [b.left - a.right for a, b in pairwise(row)]
    if (
        gaps
        and max(gaps) < min(min(gaps) + first.size, 8 * first.size)
        and any(span.text[0].islower() for span in row)
        and 2 * sum(span.is_numeric for span in row) < len(row)
        and any(
            abs(line.left - first.left) + abs(line.right - row[-1].right) < first.size
            for line, *more in around
            if not more
        )
    ):
        for span in row[1:]:
            first.extend(span, " ")
        del row[1:]
    return row


def _lines_up(span: Span, other: Span) -> bool:
    left, right = span.left - other.left, span.right - other.right
    return min(abs(left), abs(right), abs(left + right) / 2) < 0.3 * span.size


def _table_end(rows: Sequence[Row], start: int) -> int:
    top, below = rows[start], rows[start + 1] if start + 1 < len(rows) else []
    # A cell of two lines may begin above the rest of its row.
    if len(top) == 1 and not (
        below[1:] and gap_between(top, below) < 0.6 and below[0].order < top[0].order
    ):
        return start + 1
    widest, last, spacing = rows[start], start, None
    for at in range(start + 1, len(rows)):
        row, gap = rows[at], gap_between(rows[at - 1], rows[at])
        fits = all(any(_lines_up(s, other) for other in widest + rows[last]) for s in row)
        if gap > (6 if fits else 3.5) or at - last > _LINES_BETWEEN_ROWS + 1:
            break
        # An amount may have a line to itself, as beside a cell of two lines.
        if len(row) > 1 or (fits and row[0].is_numeric and row[0].left > widest[0].right):
            is_apart = at - last > 1 or gap > (1.2 if spacing is None else spacing + 0.5)
            had_empty_cells = _is_subset(widest, row) and (at - last == 1 or len(widest) > 2)
            if is_apart and len(row) > len(widest) and not had_empty_cells:
                break
            # Lines that begin under a later column belong to a cell.
            between = [line for line in rows[last + 1 : at] if line[0].left < widest[0].right]
            is_new = not any(_lines_up(span, other) for span in row for other in widest)
            if between and not fits and (is_new or any(_crosses(r, widest) for r in between)):
                break
            widest, last, spacing = max(widest, row, key=len), at, gap
    # The last row may have a cell that goes on.
    end = last + 1
    while (
        end < len(rows)
        and len(rows[end]) == 1
        and gap_between(rows[end - 1], rows[end]) < max(0.6, spacing or 0) + 0.1
        and not _crosses(rows[end], widest)
    ):
        end += 1
    return end


def _is_subset(row: Row, wider: Row) -> bool:
    return all(any(_lines_up(span, other) for other in wider) for span in row)


def _crosses(row: Row, wider: Row) -> bool:
    return sum(row[0].left < span.right and span.left < row[0].right for span in wider) > 1


def _table(rows: Sequence[Row]) -> Iterator[Cells]:
    drawn = {span.order: span for row in rows for span in row}
    rows = [_with_stretched_cells(row, drawn) for row in rows]
    for order, span in enumerate(sorted(chain(*rows), key=lambda span: span.order)):
        span.order = order
    widest = max(rows, key=len)
    around = ([*widest, *chain(*rows[max(0, at - 3) : at + 4])] for at in range(len(rows)))
    rows = [
        [part for span in row for part in _parted(span, others)]
        for row, others in zip(rows, around, strict=True)
    ]
    columns = _columns(rows)
    if is_right_to_left("".join(span.text for row in rows for span in row)):
        columns.reverse()
    places = {span: at for at, column in enumerate(columns) for span in column.spans}

    def gathered(lines: Sequence[Row]) -> Cells:
        cells: Cells = [[] for _ in range(max(places[s] for line in lines for s in line) + 1)]
        for span in (span for line in lines for span in line):
            cells[places[span]].append(span)
        return cells

    groups = _drawn_together(rows, places)
    for lines in groups:
        cells = gathered(lines)
        whole = len(groups) > 2 or any(len(cell) == 1 for cell in cells)
        if len(lines) == 1 or (whole and all(map(_is_one_cell, cells))):
            yield cells
        else:
            yield from (gathered([line]) for line in lines)


def _with_stretched_cells(row: Row, drawn: dict[int, Span]) -> Row:
    """Joins the words of a justified cell, which its next line tells from a run of cells."""
    spans: Row = []
    for span in row:
        spans.append(span)
        below = drawn.get(span.order + 1)
        if not below or below in row or span.glyphs[0].space != "written":
            continue
        start = next((n for n, s in enumerate(spans) if abs(s.left - below.left) < 0.3), None)
        # A whole row is one cell only if the rest of its cells stand halfway down.
        halfway = drawn.get(row[0].order - 1, span).baseline > span.baseline
        words = spans[start:] if start or (start == 0 and (halfway or span is not row[-1])) else []
        if (
            any(word.text[0].islower() for word in words[1:])
            and all(word.glyphs[0].space == "written" for word in words[1:])
            and below.baseline > span.baseline
            and not span.is_numeric
        ):
            for word in words[1:]:
                words[0].extend(word, " ")
                spans.remove(word)
    return spans


def _parted(span: Span, others: list[Span]) -> Iterator[Span]:
    """A cell that fills its column is as close to the next as a word is, but lines up."""
    under = [other for other in others if span.left < other.right and other.left < span.right]
    pairs = [(a, b) for a in under for b in under if a.right < b.left]
    glyphs, start = span.glyphs, 0
    for at in range(2, len(glyphs)) if pairs and not RIGHT_TO_LEFT.search(span.text) else ():
        last, space, glyph = glyphs[at - 2 : at + 1]
        if not (space.text == " " and last.box and glyph.space == "guessed"):
            continue
        is_amount = glyph.text.isdigit() and " " not in text_of(glyphs[at:])
        if any(
            last.right > a.right - 0.3
            and (
                min(abs(glyph.left - b.left), abs(last.right - a.right)) < 0.3
                or (is_amount and abs(span.right - b.right) < 0.3)
            )
            for a, b in pairs
        ):
            head = glyphs[start : at - 1]
            yield replace(span, glyphs=head, right=last.right, text=text_of(head))
            span = replace(span, glyphs=glyphs[at:], left=glyph.left, text=text_of(glyphs[at:]))
            start = at
    yield span


def _columns(rows: Sequence[Row]) -> list[_Column]:
    """The fullest rows set the columns, so that a cell that spans several cannot fuse them."""
    columns: list[_Column] = []
    for row in sorted(rows, key=len, reverse=True):
        taken = set()
        for span in row:
            under = [c for c in columns if c.left < span.right and span.left < c.right]
            if free := [column for column in under if column not in taken]:
                # Amounts are set flush right.
                first, last = (pick(free, key=lambda c: c.left) for pick in (min, max))
                flush_right = abs(last.right - span.right) < abs(first.left - span.left)
                column = last if span.is_numeric and flush_right else first
                if len(under) == 1 and len(row) > 1:
                    column.left = min(column.left, span.left)
                    column.right = max(column.right, span.right)
            else:
                columns.append(column := _Column(span.left, span.right))
            column.spans.append(span)
            taken.add(column)
    return _under_their_headers(sorted(columns, key=lambda column: column.left), rows)


def _under_their_headers(columns: list[_Column], rows: Sequence[Row]) -> list[_Column]:
    """In a wide column, a header that is set otherwise than its values does not overlap them."""
    header = set(rows[0])
    headless = [column for column in columns if header.isdisjoint(column.spans)]
    empty = [column for column in columns if header.issuperset(column.spans)]
    if len(headless) > len(empty) and headless[0] is columns[0]:
        del headless[0]  # The rows' labels need no header.
    for column in empty:
        at = columns.index(column)
        if beside := [other for other in columns[max(0, at - 1) : at + 2] if other in headless]:
            beside[0].spans += column.spans
            headless.remove(beside[0])
            columns.remove(column)
    return columns


def _drawn_together(rows: Sequence[Row], places: dict[Span, int]) -> list[list[Row]]:
    """A cell is drawn whole before the next, so the lines of one row take turns in that order."""

    def drawn(span: Span) -> int:
        return span.order

    firsts = [min(row, key=drawn) for row in rows]
    for at in reversed(range(len(rows) - 1)):
        firsts[at] = min(firsts[at : at + 2], key=drawn)
    groups, latest = [[rows[0]]], max(rows[0], key=drawn)
    for (above, row), first in zip(pairwise(rows), firsts[1:], strict=True):
        goes_on = (
            len(row) == 1
            and places[row[0]] == places[latest] > 0
            and row[0].text[0].isalpha()
            and not (row[0].is_numeric or latest.text[-1].isdigit())
            and gap_between(above, row) < 0.6
        )
        # What stands halfway down a cell is drawn after the cell's lower lines.
        is_halfway = first not in row and places[first] == places[latest]
        if goes_on or (is_halfway and gap_between(above, row) < 0.6) or first.order < latest.order:
            groups[-1].append(row)
        else:
            groups.append([row])
        latest = max(latest, *row, key=drawn)
    return groups


def _is_one_cell(lines: list[Span]) -> bool:
    """Not so if its lines are those of a column, in a table that was drawn column by column."""
    return (
        sum(line.is_numeric for line in lines) <= 1
        and sum(line.text.endswith(":") for line in lines) <= 1
        and all(b.baseline - a.baseline < 2.3 * b.size for a, b in pairwise(lines))
        and all(b.order == a.order + 1 for a, b in pairwise(lines))
    )
