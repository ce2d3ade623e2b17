"""Reads scans and photos. In the host, each page is a job with a time limit of its own."""

import cmath
import hashlib
import io
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple, TypeVar, TypeVarTuple

from cachetools import LRUCache
from PIL import Image

from pharia_skill.csi import Text

from ..caller import Caller
from ..config.limits import Limits
from ..errors import InvalidRequest, TooLarge
from ..tasks import run_all
from ..workers.pool import Workers
from . import ocr
from .images import count_frames, decode_page
from .layout.page import Page
from .layout.spans import Glyph
from .text import FileContent, MayBeScan, Unreadable

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

NEEDS_EXTRA = 'a scan needs the extra `ocr`, as from pip install ".[host,ocr]"'


class _Key(NamedTuple):
    digest: bytes
    number: int
    with_text: bool


class _Scan(NamedTuple):
    lines: list[ocr.Line]
    size: tuple[int, int] = (1, 1)
    problem: str = ""


@dataclass
class _Attempt:
    """The scans that one run of a reader is given, and those that it lacked, with their files."""

    known: dict[_Key, _Scan]
    wanted: dict[_Key, bytes] = field(default_factory=dict)
    digests: dict[bytes, bytes] = field(default_factory=dict)


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)
# So that `locate` after `read` recognises nothing again, and a call that ran out of time goes on.
_recent = LRUCache[_Key, _Scan](
    40 << 20, lambda scan: 500 + sum(700 + 6 * len(line.text) for line in scan.lines)
)


async def read_with_scans(
    workers: Workers,
    what: str,
    reader: Callable[[*Arguments], Result],
    *arguments: *Arguments,
    caller: Caller,
) -> Result:
    """`workers.run` for a reader. If it meets scans, they are recognised and it runs again."""
    known: dict[_Key, _Scan] = {}

    async def recognise(key: _Key, data: bytes) -> None:
        job = (data, key.number, key.with_text, workers.limits)
        try:
            scan = _recent.get(key) or await workers.run("OCR", _scan, *job, caller=caller)
        except InvalidRequest as problem:  # The other pages can still be read.
            scan = _Scan([], problem=str(problem).rstrip("."))
        known[key] = scan
        if not scan.problem:
            _recent[key] = scan

    while True:
        results, wanted = await workers.run(what, _run, reader, known, *arguments, caller=caller)
        if not wanted:
            return results[0]
        await run_all((recognise(*each) for each in wanted.items()), workers.limits.workers)


def _run(
    reader: Callable[[*Arguments], Result], known: dict[_Key, _Scan], *arguments: *Arguments
) -> tuple[list[Result], dict[_Key, bytes]]:
    token = _attempt.set(attempt := _Attempt(known))
    try:
        result = reader(*arguments)
        return [] if attempt.wanted else [result], attempt.wanted
    except InvalidRequest:
        if attempt.wanted:
            return [], attempt.wanted
        raise
    finally:
        _attempt.reset(token)


def _scan(data: bytes, number: int, with_text: bool, limits: Limits) -> _Scan:
    try:
        page = decode_page("the file", data, limits, number, sharp=True, with_text=with_text)
    except (InvalidRequest, TooLarge) as problem:
        return _Scan([], problem=str(problem).replace("'the file'", "the file").rstrip("."))
    image = Image.open(io.BytesIO(page.data))
    return _Scan(ocr.recognise(image), image.size)


def recognised(
    data: bytes, number: int, *, with_text: bool = True, width: float = 600
) -> list[list[Glyph]]:
    """The lines of a page's picture, in reading order, for a page of this `width` in points.

    Without `with_text`, a PDF's own text is left out. It raises `Unreadable` if OCR cannot run.
    """
    if not ocr.is_installed():
        raise Unreadable(NEEDS_EXTRA)
    if attempt := _attempt.get():
        if data not in attempt.digests:
            attempt.digests[data] = hashlib.sha256(data).digest()
        key = _Key(attempt.digests[data], number, with_text)
        if key not in attempt.known:
            attempt.wanted[key] = data
        scan = attempt.known.get(key, _Scan([]))
    else:
        scan = _scan(data, number, with_text, Limits())
    if scan.problem:
        raise Unreadable(scan.problem)
    lines = [list(glyphs) for glyphs in _set_level(scan, width / scan.size[0])]
    return sorted(lines, key=lambda line: line[0].baseline)


def _set_level(scan: _Scan, scale: float) -> Iterator[Iterator[Glyph]]:
    """Takes the slant out, so that the cells of a row have one baseline."""
    if not scan.lines:
        return
    corners = [[complex(*corner) for corner in line.corners] for line in scan.lines]
    usual = median(abs(c[3] - c[0]) for c in corners)
    slant = _slant(corners, usual)
    for line, own in zip(scan.lines, corners, strict=True):
        turns = round(_degrees((own[1] - own[0]) / slant) / 90)
        level = scale / slant / 1j**turns
        # A box's height depends on its letters, so only a far larger one means a larger font.
        height = abs(own[3] - own[0])
        size = 0.72 * scale * (height if height > 1.7 * usual else usual)
        angle = 90 * (round(_degrees(slant) / 90) + turns) % 360
        yield _glyphs(line, own, level, size, angle, scan.size)


def _slant(boxes: list[list[complex]], height: float) -> complex:
    """The direction in which the lines run, and in which most boxes stand in rows."""
    steps = sorted((box[1] - box[0] for box in boxes), key=abs, reverse=True)[:12]
    steps = [step for step in steps if abs(_degrees(step / steps[0])) < 45]

    def fit(slant: complex) -> float:
        middles = sorted((sum(box) / 4 / slant).imag for box in boxes)
        misses = [b - a for a, b in pairwise(middles)] + [(step / slant).imag for step in steps]
        return sum(math.exp(-((5 * miss / height) ** 2)) for miss in misses)

    # The box of a short line is level even where the line is not.
    rough = cmath.phase(sum(steps))
    return max((cmath.rect(1, rough + n / 400) for n in sorted(range(-24, 25), key=abs)), key=fit)


def _degrees(step: complex) -> float:
    return math.degrees(cmath.phase(step))


def _glyphs(
    line: ocr.Line,
    corners: list[complex],
    level: complex,
    size: float,
    angle: int,
    page: tuple[int, int],
) -> Iterator[Glyph]:
    """Multiplying a point by `level` gives its place on the page once that is level."""
    start, along, down = corners[0], corners[1] - corners[0], corners[3] - corners[0]
    baseline = ((start + along / 2 + down / 2) * level).imag + 0.3 * size
    em = size / abs(along * level)
    text, places = f" {line.text} ", [-1, *line.places, 2]
    for at, character in enumerate(text):
        if character.isspace():
            continue
        # A character reaches halfway to its neighbour, unless a space parts them.
        first, last = (
            places[at] + side * 0.3 * em
            if text[at + side].isspace()
            else places[at] + side * min(abs(places[at + side] - places[at]) / 2, 0.8 * em)
            for side in (-1, 1)
        )
        points = [start + along * x + down * y for x in (first, last) for y in (0, 1)]
        xs, ys = [p.real / page[0] for p in points], [p.imag / page[1] for p in points]
        left, right = (((start + along * x + down / 2) * level).real for x in (first, last))
        box = (min(xs), min(ys), max(xs), max(ys))
        glyph = Glyph(character, box, left, right, baseline, size, angle)
        if text[at - 1].isspace():
            glyph = glyph._replace(space="written" if at > 1 else "guessed")
        yield glyph


def no_text(why_unread: str) -> MayBeScan:
    return MayBeScan(f"OCR did not run: {why_unread}" if why_unread else "OCR finds none either")


def picture_page(data: bytes, number: int) -> Page:
    return Page([glyph for line in recognised(data, number) for glyph in line])


def read_picture(data: bytes) -> FileContent:
    if not ocr.is_installed():
        raise no_text(NEEDS_EXTRA)
    texts = [picture_page(data, number).text for number in range(count_frames(data))]
    if not any(texts):
        raise no_text("")
    unread = tuple(number for number, text in enumerate(texts, 1) if not text)
    return FileContent([*map(Text, texts)], scanned_pages=unread)
