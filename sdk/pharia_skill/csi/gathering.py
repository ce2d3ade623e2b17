"""Gathers a document's lists from all of its parts, with each item once."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain

from .fields import Field, Path
from .numerals import dumps
from .part_reader import Findings, Found, PartReader, Question

_NEAR = 12
"""So many lines apart, two items may be views of one record."""


def gathered(reader: PartReader) -> Findings:
    """Tables come first, since they tell what to make of a small model's other finds."""
    lists = [field for field in reader.fields.all if field.is_list]
    parts = reader.document.parts(reader.is_small) if lists else []
    rows = reader.document.wide_rows
    without_strays = partial(_without_strays, rows=rows)
    items, tabled = defaultdict[Path, list[tuple[Found, range]]](list), set[Path]()
    for has_rows in (True, False):
        own = [part for part in parts if rows.isdisjoint(part) != has_rows]
        if len(tabled) == len(lists):
            probes = reader.read([Question(part, lists, is_probe=True) for part in own])
            own = [p for p, got in probes if any(map(without_strays, got.values()))]
        for part, findings in reader.read([Question(part, lists) for part in own]):
            for path, found in findings.items():
                if path in tabled or _is_of_a_table(reader, found):
                    tabled.add(path)
                    findings[path] = without_strays(found)
            for path, found in _with_skipped(reader, part, findings, lists).items():
                items[path] += [(item, part) for item in found]
    return {
        path: list(_without_doubles(sorted(own, key=lambda item: item[1].start)))
        for path, own in items.items()
    }


def _is_of_a_table(reader: PartReader, items: list[Found]) -> bool:
    """Whether a small model has read records off a table's rows."""
    rows = reader.document.wide_rows if reader.is_small else ()
    return any(one.line in rows and isinstance(one.value, dict) for one in items)


def _with_skipped(
    reader: PartReader, part: range, findings: Findings, lists: list[Field]
) -> Findings:
    """A small model may skip rows of a table or stop in its middle, and is shown them anew."""
    given = [item.line for item in chain(*findings.values())]
    questions = [Question(rows, lists) for rows in reader.document.skipped(part, given)]
    for rows, more in reader.read(questions):
        for path, items in _with_skipped(reader, rows, more, lists).items():
            known = findings[path]
            at = next((n for n, one in enumerate(known) if one.line >= rows.stop), len(known))
            known[at:at] = [item for item in items if item.line in rows]
    return findings


def drop_strays(reader: PartReader, findings: Findings) -> None:
    """From the lists of a document that was read at once, if they begin in a table."""
    for path, found in findings.items():
        if _is_of_a_table(reader, found[:1]):
            findings[path] = _without_strays(found, reader.document.wide_rows)


def _without_strays(items: list[Found], rows: set[int]) -> list[Found]:
    """A small model takes a table's sums for items, but hesitates over each. In a letterhead or
    in prose it hesitates over the first, and then goes on by habit."""
    lines = [one.line for one in items if one.line in rows]
    if not lines:
        return items if items and items[0].confidence.get("", 1.0) >= 0.1 else []
    table = range(min(lines), max(lines) + 1)
    return [one for one in items if one.line in table or one.confidence.get("", 1.0) >= 0.5]


def _without_doubles(items: list[tuple[Found, range]]) -> Iterator[Found]:
    """An item belongs to the part that has its line. One in a margin counts only if that part has
    found nothing near it, and one with no line is taken from the first part that gives it."""
    owned = {item.anchor.line for item, part in items if item.anchor and item.anchor.line in part}
    first_part: dict[int | str, range] = {}
    for item, part in items:
        if item.anchor is None:
            counts = first_part.setdefault(dumps(item.value), part) == part
        elif not (counts := (line := item.anchor.line) in part):
            is_alone = owned.isdisjoint(range(line - _NEAR, line + _NEAR))
            counts = is_alone and first_part.setdefault(line, part) == part
        if counts:
            yield item
