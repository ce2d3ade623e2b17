"""A document in parts that a model can read well, and which of them speak of what."""

import math
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, groupby, takewhile
from typing import NamedTuple

_PART = 900
"""The characters that a list is gathered from at once. A small model misses more in more."""
_PASSAGE = 700
"""The characters that are searched for a single value at once."""
_MARGIN = 200
"""The characters on each side of a part that are shown with it, for what crosses a seam."""
_SAMPLES = 60
_STEM = 5
_REACH, _BESIDE = 12, 4
"""So many words apart stand the words of one record, and a value and its label."""

# A long line is taken apart at a sentence's end, or else at a space.
_LINE = r"\S(?:.{0,400}$|.{40,400}?[.!?;\u3002](?=\s|(?<=\u3002))|.{200,400}(?=\s)|.{400})"
_HEADING = r"#+ .*|(?:\u00a7 ?)?\d+\.? +[^\W\d][^\t\d]{2,50}(?<![.,;:])"
# In East Asian scripts, which set no spaces, each character counts as a word.
_WORD = re.compile(r"\d+(?:[.,'\u2019]\d+)*|[^\W\d_\u3040-\ud7af]+|[\u3040-\ud7af]")
_CURRENCY = r"[$\u20ac\u00a3\u00a5\u20b9]|\b[A-Z]{3}\b"
_NUMERAL = rf"(?:(?:{_CURRENCY}) ?|(?<!\S)[^\s\d]?)\d+(?:[.,/'-]\d+)+(?: ?(?:{_CURRENCY})| Uhr)?"


class Span(NamedTuple):
    page: int
    start: int
    end: int


class Anchor(NamedTuple):
    """A word's line, and its offset in its page."""

    line: int
    page: int
    offset: int


class PagedText:
    """The lines of all pages, in order. A part is a range of their numbers."""

    def __init__(self, pages: Sequence[str]) -> None:
        self.pages = pages
        self.lines = [
            Span(number, *found.span())
            for number, page in enumerate(pages)
            for found in re.finditer(_LINE, page, re.MULTILINE)
        ]

    def text(self, span: Span) -> str:
        return self.pages[span.page][span.start : span.end]

    def size(self, lines: Iterable[int]) -> int:
        return sum(self.lines[line].end - self.lines[line].start + 1 for line in lines)

    def parts(self, tables_apart: bool) -> list[range]:
        """A small model reads a wide table best with its heading and sums, but no prose."""
        starts, in_table = [0], False
        for line in range(len(self.lines)) if tables_apart else ():
            if self._begins_wide_table(line):
                starts.append(line - bool(line and self._is_heading(line - 1)))
                in_table = True
            elif in_table and self._is_prose(line):
                starts.append(line)
                in_table = False
        pieces = map(range, starts, [*starts[1:], len(self.lines)])
        return [part for piece in pieces for part in self._cut(piece, _PART)]

    @cached_property
    def wide_rows(self) -> set[int]:
        """The lines with three filled cells or more. Two may be a label and its value."""
        return {line for line in range(len(self.lines)) if self._filled_cells(line) > 2}

    @cached_property
    def passages(self) -> list[range]:
        """Smaller than parts. One begins with each section, unless the last is very short."""
        starts = [0]
        for line in range(1, len(self.lines)):
            begins = self._begins_section(line) and not self._is_heading(line - 1)
            if begins and self.size(range(starts[-1], line)) > _PASSAGE // 10:
                starts.append(line)
        sections = map(range, starts, [*starts[1:], len(self.lines)])
        return [passage for section in sections for passage in self._cut(section, _PASSAGE)]

    def shown(self, part: range) -> list[int]:
        """The lines of a part with its margins, and the head of a table that it begins in."""
        before = self._margin(part.start, range(part.start - 1, -1, -1))
        after = self._margin(part.stop, range(part.stop, len(self.lines)))
        head = {self._table_heads[part.start]} - {part.start}
        return [*head, *reversed(before), *part, *after]

    def spans(self, lines: Sequence[int]) -> list[Span]:
        """Neighbouring lines of a page make one span."""
        spans: list[Span] = []
        for index, number in enumerate(lines):
            line = self.lines[number]
            if index and lines[index - 1] == number - 1 and spans[-1].page == line.page:
                line = line._replace(start=spans.pop().start)
            spans.append(line)
        return spans

    def skipped(self, part: range, given: Sequence[int]) -> list[range]:
        """The runs of a table's rows that are not given, but have numbers and gaps in the same
        cells as most that are. A page's foot and the table's head may stand within a run."""

        def shape(line: int) -> tuple[bool | str, ...]:
            cells = self.text(self.lines[line]).split("\t")
            return tuple(cell and bool(re.fullmatch(r"\W*\d[\d\W]*", cell)) for cell in cells)

        known = set(given)
        shapes = Counter(shape(n) for n in part if n in known and self._filled_cells(n) > 1)
        usual = max(shapes, key=shapes.__getitem__, default=())
        # Only by its numbers does a row differ from the head.
        like = {n for n in part if shape(n) == usual and (True in usual or self._is_in_table(n))}
        # With an item for each row, one that seems to be missing was only placed on another.
        rows = (n for n in part if n in known or (n in like and len(given) < len(like)))
        runs = (list(run) for is_given, run in groupby(rows, known.__contains__) if not is_given)
        return [range(run[0], run[-1] + 1) for run in runs]

    def relevance(self, query: str) -> list[float]:
        """For each passage, from 0 to 1, by BM25. A word counts more in a heading."""
        count = len(self.passages)
        scores = [0.0] * count
        for stem in sorted(set(_stems(query))):
            hits = [own[stem] for own in self._stem_counts]
            rarity = math.log(1 + (hits.count(0) + 0.5) / (count - hits.count(0) + 0.5))
            scores = [sum + rarity * n / (n + 1.2) for sum, n in zip(scores, hits, strict=True)]
        # Where no passage has a rare word or two, none is a good one.
        best = max(*scores, math.log(1 + count / 1.5))
        return [score / best for score in scores]

    @cached_property
    def spellings(self) -> list[str]:
        """Samples of each way in which the document writes an amount or a date. With them, a part
        reads `1.234` and `03/04/2026` as the whole would."""

        def kind(digits: re.Match[str]) -> str:
            if len(digits[0]) == 2:
                return "31" if int(digits[0]) > 12 else "12"
            return "0" if digits[0] == "0" else "1" * min(len(digits[0]), 4)

        by_shape = defaultdict[str, dict[str, None]](dict)
        for page in self.pages:
            for found in re.finditer(_NUMERAL, page):
                shape = re.sub(_CURRENCY, "$", re.sub(r"\d+", kind, found[0]))
                if len(shape) < 30 and len(by_shape[shape]) < 2:
                    by_shape[shape][found[0]] = None
        # Those that end in a year or in cents say the most.
        shapes = sorted(by_shape, key=lambda shape: not re.search(r"\$|[.,]\d\d$|\d{4}$", shape))
        return [sample for shape in shapes[:_SAMPLES] for sample in by_shape[shape]]

    @cached_property
    def _stem_counts(self) -> list[Counter[str]]:
        counts = [Counter[str]() for _ in self.passages]
        for passage, own in zip(self.passages, counts, strict=True):
            for line in passage:
                stems = _stems(self.text(self.lines[line]))
                own.update(stems * (3 if self._is_heading(line) else 1))
        return counts

    @cached_property
    def _table_heads(self) -> list[int]:
        """A row with more cells than the head begins another table."""
        heads: list[int] = []
        widths = [self._tabs(span) for span in self.lines]
        for line, width in enumerate(widths):
            goes_on = self._is_in_table(line) and width <= widths[heads[-1]]
            heads.append(heads[-1] if goes_on else line)
        return heads

    def _cut(self, lines: range, size: int) -> Iterator[range]:
        """Each piece ends at the strongest break of its second half."""
        while lines:
            ends = takewhile(lambda n: n < size, accumulate(self.size([line]) for line in lines))
            count = len(list(ends)) + 1
            if count < len(lines):
                count = max(
                    range(count, count // 2, -1), key=lambda n: self._break_before(lines[n])
                )
            yield lines[:count]
            lines = lines[count:]

    def _margin(self, seam: int, outwards: range) -> list[int]:
        """No record crosses from one row of a table to the next, or into another section."""
        is_clean = seam == len(self.lines) or self._is_in_table(seam) or self._begins_section(seam)
        is_clean = is_clean or self._begins_wide_table(seam)
        lines: list[int] = []
        for line in () if is_clean else outwards:
            if self.size(lines) >= _MARGIN:
                break
            lines.append(line)
        return lines

    def _tabs(self, line: Span) -> int:
        """With those of empty cells at its start, which the line leaves out."""
        before = self.pages[line.page][max(line.start - 50, 0) : line.start]
        return len(before) - len(before.rstrip("\t")) + self.text(line).count("\t")

    def _filled_cells(self, line: int) -> int:
        return sum(map(bool, self.text(self.lines[line]).split("\t")))

    def _is_prose(self, line: int) -> bool:
        is_long = len(self.text(self.lines[line]).split()) > 8
        return self._is_heading(line) or (is_long and self._filled_cells(line) == 1)

    def _begins_wide_table(self, line: int) -> bool:
        return self.wide_rows >= {line, line + 1} and line - 1 not in self.wide_rows

    def _begins_section(self, line: int) -> bool:
        """Whether it is a heading, or follows a table."""
        follows = line > 1 and self._is_in_table(line - 1) and self._break_before(line) == 2
        return follows or self._is_heading(line)

    def _is_heading(self, line: int) -> bool:
        return bool(re.fullmatch(_HEADING, self.text(self.lines[line])))

    def _is_in_table(self, line: int) -> bool:
        """Whether this line and the one before it are rows of one table."""
        pair = self.lines[line - 1 : line + 1] if line else []
        is_rows = len(pair) == 2 and all("\t" in self.text(span) for span in pair)
        return is_rows and self._break_before(line) == 1

    def _break_before(self, line: int) -> int:
        before, after = self.lines[line - 1 : line + 1]
        if self._is_heading(line - 1):
            return -1
        if before.page != after.page or self._is_heading(line):
            return 3
        return min(self.pages[after.page].count("\n", before.end, after.start), 2)


class Concordance:
    """Where each word stands in some lines, to tell where a model has read its answers."""

    def __init__(self, document: PagedText, lines: Sequence[int]) -> None:
        self._anchors: list[Anchor] = []
        self._positions = defaultdict[str, list[int]](list)
        self._lines: dict[int, tuple[set[str], int]] = {}
        """Each line's words, and how many it has unless it is a table's row."""
        for line in lines:
            page, start, end = document.lines[line]
            text = document.pages[page][start:end]
            self._lines[line] = _exact_words(text), 0 if "\t" in text else len(text.split())
            for found in _WORD.finditer(document.pages[page], start, end):
                # The groups of `12.03.2026` are words too.
                for word in words(found[0]) | words(" ".join(re.findall(r"\d+", found[0]))):
                    self._positions[word].append(len(self._anchors))
                self._anchors.append(Anchor(line, page, found.start()))

    def anchors(self, records: Iterable[str], label: str = "") -> Iterator[Anchor | None]:
        """For each record, its longest word where most of its others, and of the `label`, are near.
        A line that has the record by itself comes first, since the title above a row or its
        neighbour may have its words too. Equal records take equal places in turn."""
        taken, last, labels = set[int](), -1, words(label) & self._positions.keys()
        for record in records:
            own = sorted(words(record) & self._positions.keys())
            if not own:
                yield None
                continue
            places = self._positions[max(own, key=lambda word: (word.isalpha(), len(word)))]
            reach = _REACH + len(record) // 4
            wanted = [(word, reach) for word in own] * 2 + [(word, _BESIDE) for word in labels]
            best, first = (0, -1, False), bisect(places, last)
            in_turn = places[first:] + places[:first]
            exact = set() if label else _exact_words(record)
            shared = [0 if place in taken else self._shared(exact, place) for place in in_turn]
            if most := max(shared):
                wanted = []
            for place, count in zip(in_turn, shared, strict=True):
                near = sum(abs(self._nearest(word, place) - place) <= far for word, far in wanted)
                if (count, near, place not in taken) > best:
                    best, last = (count, near, place not in taken), place
                if best == (most, len(wanted), True):
                    break
            line, used = self._anchors[last].line, [self._nearest(w, last, taken) for w in own]
            taken.update(at for at in used if not most or self._anchors[at].line == line)
            yield self._anchors[last]

    def _shared(self, record: set[str], place: int) -> int:
        """How many of a record's words the line has, if it may be the record's row: it has half of
        them, with a number, and is no line of prose, which may hold pieces of several records."""
        line, length = self._lines[self._anchors[place].line]
        own, least = record & line, max(2, len(record) / 2, length / 2)
        return len(own) if len(own) >= least and min(own).isdigit() else 0

    def _nearest(self, word: str, place: int, taken: Container[int] = ()) -> int:
        positions = self._positions[word]
        index = bisect(positions, place)
        around = positions[max(index - 1, 0) : index + 1]
        return min(around, key=lambda position: (position in taken, abs(position - place)))


def words(text: str) -> set[str]:
    """A number counts by its digits, so that `1.468,20` equals `1468.2`."""
    found = _WORD.findall(text.casefold())
    return {(re.sub(r"\D", "", w).strip("0") or "0") if w[0].isdigit() else w for w in found}


def _exact_words(text: str) -> set[str]:
    """Like `words`, but `100` is not `1`."""
    found = _WORD.findall(text.casefold())
    return {re.sub(r"[.,]00?$|(?<=[.,]\d)0$|[.,'\u2019]", "", word) for word in found}


def _stems(text: str) -> list[str]:
    """The starts of the words, and the ends of compounds such as `Zahlungsfrist`."""
    found = [w for w in _WORD.findall(text.casefold()) if w.isalpha() and (w[2:] or w >= "\u3040")]
    return [w[:_STEM] for w in found] + [w[-_STEM:] for w in found if len(w) > 2 * _STEM + 1]
