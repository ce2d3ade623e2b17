"""`csi.locate`: where a page's picture shows a piece of the text that `csi.read` gave."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, takewhile
from operator import eq

from pharia_skill.csi import Box, File, LocateRequest

from ..caller import Caller
from ..calls.operation import HostOperation, needs_no_grant
from ..errors import InvalidRequest
from ..workers.pool import Workers
from .images import count_frames, is_picture
from .layout.page import Page
from .pdf import pdf_pages
from .readers import suffix_of
from .scans import picture_page, read_with_scans
from .text import Unreadable

_INSIDE = re.compile(r"(?<=\w)\w|(?<=\d)[.,]\d|(?<=\d[.,])\d")


@dataclass(frozen=True)
class Passage:
    """A quote whose page is not known, with the text around it in its source."""

    text: str
    before: str = ""
    after: str = ""


async def locate(workers: Workers, request: LocateRequest, caller: Caller) -> list[Box]:
    file, shown = request.file, request.file.name[:200]
    if not request.text.strip():
        raise InvalidRequest("There is nothing to locate, as the quote is empty.")
    if not has_pictures(file):
        return []
    # A quote's `source` is its page only if the pages were the sources, so the others are next.
    for page in dict.fromkeys((request.page, None)):
        arguments = (file.data, request.text, page, request.start)
        try:
            boxes = await read_with_scans(
                workers, f"Reading '{shown}'", find_boxes, *arguments, caller=caller
            )
        except Unreadable as cause:
            raise InvalidRequest(f"'{shown}' cannot be read: {cause}.") from None
        if boxes is not None:
            return boxes
    raise InvalidRequest(
        f"No page of '{shown}' has the quote. It must be copied from what `read` gives."
    )


def find_boxes(data: bytes, text: str, only: int | None, start: int | None) -> list[Box] | None:
    """On the page `only`, or else on the first that has the text. `None` if there is no such."""
    fallback = None
    for number, page in _pages(data, only):
        if only is not None and start is not None and page.text.startswith(text, max(start, 0)):
            return _boxes(page, number, start, start + len(text))
        for alone, found in _occurrences(page, text):
            if alone:
                return _boxes(page, number, *found.span())
            fallback = fallback or _boxes(page, number, *found.span())
    return fallback


def find_passages(
    files: Sequence[File], passages: Sequence[Passage]
) -> list[tuple[int, list[Box]]]:
    """For each passage, its file's number and its boxes. One that no file has gets no boxes.

    Of several places, the one whose surroundings fit best is taken, and of equals each in turn.
    """
    needed = Counter(passages)
    best = {passage: ((-1, False), list[tuple[int, list[Box]]]()) for passage in needed}
    pages = (
        (at, *each)
        for at, f in enumerate(files)
        if has_pictures(f)
        for each in _pages(f.data, None)
    )
    for at, number, page in pages:
        for passage, count in needed.items():
            before, after = passage.before[::-1], passage.after
            for alone, found in _occurrences(page, passage.text):
                start, end = found.span()
                behind = page.text[max(0, start - len(before)) : start][::-1]
                sides = (before, behind), (after, page.text[end : end + len(after)])
                fit = (sum(sum(takewhile(bool, map(eq, *side))) for side in sides), alone)
                if fit > best[passage][0]:
                    best[passage] = fit, []
                if fit == best[passage][0] and len(best[passage][1]) < count:
                    best[passage][1].append((at, _boxes(page, number, start, end)))
    places = {passage: cycle(found or [(0, [])]) for passage, (_, found) in best.items()}
    return [next(places[passage]) for passage in passages]


def has_pictures(file: File) -> bool:
    return is_picture(file.data) or file.data[:5] == b"%PDF-" or suffix_of(file.name) == ".pdf"


def _occurrences(page: Page, text: str) -> Iterator[tuple[bool, re.Match[str]]]:
    """Each with whether it stands alone, as "12" does not in "2012" or in "12.50"."""
    for found in re.finditer(r"\s+".join(map(re.escape, text.split())) or "(?!)", page.text):
        yield not any(_INSIDE.match(page.text, edge) for edge in found.span()), found


def _pages(data: bytes, only: int | None) -> Iterator[tuple[int, Page]]:
    if is_picture(data):
        numbers = (number for number in range(count_frames(data)) if only in (None, number))
        return ((number, picture_page(data, number)) for number in numbers)
    return pdf_pages(data, only)


def _boxes(page: Page, number: int, start: int, end: int) -> list[Box]:
    """Text may run off the page, where no picture shows it."""
    edges = ([round(min(max(edge, 0), 1), 4) for edge in box] for box in page.boxes(start, end))
    boxes = (Box(number, *box) for box in edges)
    return [box for box in boxes if box.left < box.right and box.top < box.bottom]


OPERATIONS: list[HostOperation[Workers]] = [
    HostOperation(
        "locate",
        lambda workers, call, r: locate(workers, r, call.caller),
        "documents",
        needs_no_grant,
    )
]
