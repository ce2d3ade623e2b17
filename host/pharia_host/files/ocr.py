"""Recognises the lines of a picture, with the PP-OCR models in the wheel of the extra `ocr`."""

import importlib.util
import math
import os
from array import array
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# Lines are found on a copy of this many pixels, a tile at a time, to stay within a worker's memory.
_DETECTION_PIXELS = 1_700_000
_TILE, _TILE_MARGIN = 512, 32
_LINE_HEIGHT, _WIDEST_LINE, _STRIDE = 48, 3200, 8
_LEGIBLE = 0.6
ILLEGIBLE = "[illegible]"

Corners = NDArray[np.float32]


class Line(NamedTuple):
    text: str
    corners: list[list[float]]
    """In pixels, clockwise from the corner above the first character."""
    places: "array[float]"
    """The middle of each character, as a share of the line's length."""


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("rapidocr", "onnxruntime")))


def recognise(image: Image.Image) -> list[Line]:
    """The lines in no order, whichever way up the picture is."""
    pixels = np.asarray(image.convert("RGB"))[:, :, ::-1].copy()
    boxes = sorted(_detect(pixels), key=lambda box: -max(_sides(box)))
    lengths = np.sum([_sides(box) for box in boxes] or [(0, 0)], axis=0)
    sideways = int(lengths[1] > lengths[0])
    turns = _best_turns(pixels, boxes[:4], sideways)
    boxes, lines = [np.roll(box, -turns, axis=0) for box in boxes], []
    for box in (cell for whole in boxes for cell in _cells(pixels, whole)):
        length, height = _sides(box)
        across = height > 4 * length
        own = _best_turns(pixels, [box], 1) if across else 0
        line, confidence = _read(pixels, np.roll(box, -own, axis=0))
        if confidence >= _LEGIBLE:
            lines.append(line)
        elif length > 3 * height:
            places = np.linspace(0.05, 0.95, len(ILLEGIBLE))
            lines.append(Line(ILLEGIBLE, line.corners, array("f", places)))
    return lines if any(line.text != ILLEGIBLE for line in lines) else []


def _sides(box: Corners) -> tuple[float, float]:
    return math.dist(box[0], box[1]), math.dist(box[0], box[3])


def _best_turns(pixels: NDArray[Any], boxes: list[Corners], turns: int) -> int:
    """These quarter turns or their opposite, whichever makes the boxes more legible."""

    def legibility(turns: int) -> float:
        readings = (_read(pixels, np.roll(box, -turns, axis=0)) for box in boxes)
        return sum(confidence**4 * len(line.text) for line, confidence in readings)

    return turns + 2 if legibility(turns + 2) > 1.2 * legibility(turns) else turns


@cache
def _model(name: str) -> Any:
    # Or ONNX Runtime reports to its maker. rapidocr's own classes would download a missing model.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    import rapidocr

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    path = Path(rapidocr.__file__).with_name("models") / f"PP-OCRv6_{name}_small.onnx"
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@cache
def _alphabet() -> list[str]:
    return ["", *_model("rec").get_modelmeta().custom_metadata_map["character"].splitlines(), " "]


def _run(name: str, pixels: NDArray[Any]) -> NDArray[np.float32]:
    batch = (pixels.astype(np.float32) / 127.5 - 1).transpose(2, 0, 1)[None]
    result: NDArray[np.float32] = _model(name).run(None, {"x": batch})[0][0]
    return result


def _detect(pixels: NDArray[Any]) -> list[Corners]:
    _model("det")
    import cv2
    from rapidocr.ch_ppocr_det.utils import DBPostProcess

    shape = pixels.shape[:2]
    scale = min(1.5, math.sqrt(_DETECTION_PIXELS / math.prod(shape)))
    height, width = (max(1, round(side * scale / 32)) * 32 for side in shape)
    small = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    chances = np.zeros((height, width), np.float32)
    for y in range(0, height, _TILE):
        for x in range(0, width, _TILE):
            top, left, reach = (
                max(0, y - _TILE_MARGIN),
                max(0, x - _TILE_MARGIN),
                _TILE + _TILE_MARGIN,
            )
            tile = _run("det", small[top : y + reach, left : x + reach])[0]
            chances[y : y + _TILE, x : x + _TILE] = tile[y - top :, x - left :][:_TILE, :_TILE]
    outline = DBPostProcess(
        box_thresh=0.5, max_candidates=4000, unclip_ratio=1.6, use_dilation=True
    )
    return [box.astype(np.float32) for box in outline(chances[None, None], shape)[0]]


def _strip(pixels: NDArray[Any], box: Corners) -> NDArray[Any]:
    """What the box holds, set level."""
    import cv2

    length, height = (max(1, round(side)) for side in _sides(box))
    level = np.array([[0, 0], [length, 0], [length, height], [0, height]], np.float32)
    strip: NDArray[Any] = cv2.warpPerspective(
        pixels,
        cv2.getPerspectiveTransform(box, level),
        (length, height),
        flags=cv2.INTER_CUBIC,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return strip


def _cells(pixels: NDArray[Any], box: Corners) -> list[Corners]:
    """Cuts a line at rules and gutters, or the numbers of narrow cells would be read as one."""
    length, height = _sides(box)
    if length < 1.5 * height:
        return [box]
    down = (box[3] - box[0]) / 2
    grey = _strip(pixels, box + np.array([-down, -down, down, down])).mean(axis=2)
    middle, quarter = len(grey) // 2, len(grey) // 4
    ink = abs(grey - np.median(grey[quarter:-quarter])) > 50
    # No letter is as tall as its box. A rule may lean by a pixel.
    leaning = ink | np.roll(ink, 1, axis=1)
    runs = [half.cumprod(axis=0).sum(axis=0) for half in (leaning[middle:], leaning[middle::-1])]
    cuts = runs[0] + runs[1] > 0.95 * height
    blanks = _runs(~ink[quarter + quarter // 3 : -quarter - quarter // 3].any(axis=0))[1:-1]
    if spaces := [b - a for a, b in blanks if b - a > 0.18 * height]:
        for a, b in blanks:
            if b - a > max(0.55 * height, 1.8 * np.median(spaces)):
                cuts[a + quarter // 3 : b - quarter // 3] = True
    edges = _runs(~cuts) / len(cuts)
    top, bottom = box[1] - box[0], box[2] - box[3]
    return [
        np.array(
            [box[0] + a * top, box[0] + b * top, box[3] + b * bottom, box[3] + a * bottom],
            np.float32,
        )
        for a, b in edges
        if (b - a) * length > 0.3 * height
    ] or [box]


def _runs(flags: NDArray[Any]) -> NDArray[Any]:
    """The start and the end of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _read(pixels: NDArray[Any], box: Corners) -> tuple[Line, float]:
    import cv2

    strip = _strip(pixels, box)
    height, length = strip.shape[:2]
    width = min(math.ceil(length * _LINE_HEIGHT / height), _WIDEST_LINE)
    padded = np.full((_LINE_HEIGHT, max(width, 320), 3), 127, np.uint8)
    padded[:, :width] = cv2.resize(strip, (width, _LINE_HEIGHT))
    chances = _run("rec", padded)
    # The model names a character, or none, for each step along the line.
    best = chances.argmax(axis=1)
    steps = np.flatnonzero((best != 0) & (np.diff(best, prepend=0) != 0))
    text = "".join(_alphabet()[code][:1] or " " for code in best[steps])
    places = array("f", np.minimum((steps + 0.5) * _STRIDE / width, 1))
    confidence = float(chances[steps, best[steps]].mean()) if text.strip() else 0
    return Line(text, box.tolist(), places), confidence
