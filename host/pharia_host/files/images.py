"""Decodes a picture or a PDF into one plain image for each page. It runs in a worker."""

import ctypes
import importlib
import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from PIL import ExifTags, Image, UnidentifiedImageError

from ..config.limits import Limits
from ..errors import HostError, InvalidRequest, TooLarge

PIXELS_SHOWN = 2048 * 2048
"""A larger image is scaled down to this. Few models make use of more."""
_PAGE_DPI, _SHARP_DPI = 150, 300
_PICTURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF.{4}WEBP|BM.{4}\0{4}", re.DOTALL
)

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP")
_POINTS_PER_INCH = 72
_STRIP_PIXELS = 1 << 20
_LANCZOS_REACH = 3
# What makes an image upright, by its orientation in Exif.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class EncodedImage(NamedTuple):
    data: bytes
    media_type: str
    width: int
    height: int


def is_picture(data: bytes) -> bool:
    return bool(_PICTURE.match(data))


def count_frames(data: bytes) -> int:
    """The pages of a picture. One that cannot be opened has one, whose decoding tells why."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return int(getattr(Image.open(io.BytesIO(data), formats=["TIFF"]), "n_frames", 1))
    return 1


def decode_page(
    name: str,
    data: bytes,
    limits: Limits,
    number: int,
    *,
    sharp: bool = False,
    with_text: bool = True,
) -> EncodedImage:
    """One page, from 0. For OCR, a PDF's is drawn `sharp`, and without the text that is known."""
    source = _ImageFile(name, data, limits, None, number, sharp, with_text)
    if not (pages := _decode(source, False)):
        raise InvalidRequest(f"'{name}' has no page {number + 1}.")
    return pages[0]


def decode_pages(
    name: str, data: bytes, limits: Limits, page_limit: str, keep_original: bool
) -> list[EncodedImage]:
    """A PNG for each page, which holds nothing of the file but its pixels.

    `page_limit` names the limit on their number. With `keep_original`, an upright PNG or JPEG is
    returned as it is.
    """
    return _decode(_ImageFile(name, data, limits, page_limit), keep_original)


def _decode(source: "_ImageFile", keep_original: bool) -> list[EncodedImage]:
    name, data, limits = source[:3]
    pages: list[EncodedImage] = []
    size = 0
    try:
        for page in source.pdf_pages() if _is_pdf(data) else source.frames(keep_original):
            pages.append(page)
            if (size := size + len(page.data)) > limits.request_body:
                raise TooLarge(
                    f"As images, the pages of '{name}' are over {limits.describe('request_body')}."
                )
    except (HostError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise source.too_large("too many") from None
    except UnidentifiedImageError:
        raise InvalidRequest(
            f"'{name}' is {'no image that can be read' if data else 'empty'}. "
            "Give a PNG, JPEG, WebP, GIF, TIFF, BMP or PDF file."
        ) from None
    except Exception as error:  # On a damaged file, a decoder can fail in any way.
        raise InvalidRequest(f"'{name}' is damaged: {str(error).rstrip('.')}.") from None
    return pages


def _is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024] and not is_picture(data)


class _ImageFile(NamedTuple):
    name: str
    data: bytes
    limits: Limits
    page_limit: str | None
    only: int | None = None
    sharp: bool = False
    with_text: bool = True

    def frames(self, keep_original: bool) -> Iterator[EncodedImage]:
        """Only a TIFF's frames are pages. Of an animation, the first is shown."""
        with warnings.catch_warnings(action="ignore"):  # Pillow's limit is not ours.
            image = Image.open(io.BytesIO(self.data), formats=_FORMATS)
        count = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
        for number in self._numbers(count):
            image.seek(number)
            width, height = image.size
            self._check_size(width, height)
            scale = _scale(width, height)
            # A JPEG or a WebP can be decoded at a fraction of its size, and of its memory.
            image.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
            if image.format == "WEBP" and scale < 1 and not getattr(image, "is_animated", False):
                turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
                yield _as_png(_decode_webp(self.data, _size_shown(width, height)), turn)
                return
            image.load()
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            if keep_original and turn is None and image.format in ("PNG", "JPEG"):
                yield EncodedImage(self.data, f"image/{image.format.lower()}", width, height)
            else:
                yield _as_png(image, turn)

    def pdf_pages(self) -> Iterator[EncodedImage]:
        import pypdfium2

        try:
            document = pypdfium2.PdfDocument(self.data)
        except pypdfium2.PdfiumError as error:
            if error.err_code != pypdfium2.raw.FPDF_ERR_PASSWORD:
                raise
            raise InvalidRequest(
                f"'{self.name}' needs a password. Save a copy without one."
            ) from None
        with closing(document):
            if not self.sharp:
                document.init_forms()  # Or what was filled into a form would not be drawn.
            for page in map(document.get_page, self._numbers(len(document))):
                for image in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]):
                    self._check_size(*image.get_px_size())
                if not self.with_text:
                    for text in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_TEXT]):
                        pypdfium2.raw.FPDFPageObj_SetIsActive(text, False)
                scale = (_SHARP_DPI if self.sharp else _PAGE_DPI) / _POINTS_PER_INCH
                scale *= _scale(*(side * scale + 1 for side in page.get_size()))
                yield _as_png(page.render(scale, draw_annots=not self.sharp).to_pil())
                page.close()

    def too_large(self, pixels: str) -> TooLarge:
        return TooLarge(
            f"An image in '{self.name}' has {pixels} pixels, which is over "
            f"{self.limits.describe('image_pixels')}. Scale it down."
        )

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self.limits.image_pixels:
            raise self.too_large(f"{width:,} by {height:,}")

    def _numbers(self, count: int) -> list[int]:
        if self.page_limit and count > getattr(self.limits, self.page_limit):
            raise TooLarge(
                f"'{self.name}' has {count:,} pages, which is over "
                f"{self.limits.describe(self.page_limit)}."
            )
        return [number for number in range(count) if self.only in (None, number)]


def _scale(width: float, height: float) -> float:
    return min(1, math.sqrt(PIXELS_SHOWN / (width * height)))


def _size_shown(width: int, height: int) -> tuple[int, int]:
    scale = _scale(width, height)
    return max(1, int(width * scale)), max(1, int(height * scale))


def _as_png(image: Image.Image, turn: Image.Transpose | None = None) -> EncodedImage:
    image = _on_paper(image) if _scale(*image.size) == 1 else _scaled_down(image)
    if turn is not None:
        image = image.transpose(turn)
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, icc_profile=None, exif=b"")
    return EncodedImage(file.getvalue(), "image/png", *image.size)


def _scaled_down(image: Image.Image) -> Image.Image:
    """Strip by strip, as each step on the whole image would take its memory once more."""
    width, height = _size_shown(*image.size)
    step = image.height / height
    margin = math.ceil(_LANCZOS_REACH * step) + 1
    rows = max(1, int(_STRIP_PIXELS / (image.width * step)))
    result = Image.new(_on_paper(image.crop((0, 0, 1, 1))).mode, (width, height))
    for row in range(0, height, rows):
        count = min(rows, height - row)
        start, end = row * step, min((row + count) * step, image.height)
        top, bottom = max(0, int(start) - margin), min(image.height, int(end) + margin)
        strip = _on_paper(image.crop((0, top, image.width, bottom)))
        box = (0, start - top, image.width, end - top)
        result.paste(strip.resize((width, count), Image.Resampling.LANCZOS, box), (0, row))
    return result


def _on_paper(image: Image.Image) -> Image.Image:
    """In grey or in colour, with white for what is transparent."""
    if image.mode.startswith("I;16"):
        # Converted as it is, all but the darkest pixels would be white.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        paper = Image.new("RGB", image.size, "white")
        paper.paste(image, mask=image)
        return paper
    if image.mode in ("L", "RGB"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


# WEBP_DECODER_ABI_VERSION. libwebp refuses another major version, whose structs may differ.
_ABI = 0x0209
_MODE_RGBA = 1
_int = ctypes.c_int


# The structs of `webp/decode.h`.
class _WebPDecBuffer(ctypes.Structure):
    _fields_ = (
        *((name, _int) for name in ("colorspace", "width", "height", "is_external_memory")),
        ("rgba", ctypes.c_void_p),
        ("stride", _int),
        ("size", ctypes.c_size_t),
        ("rest_of_union", ctypes.c_void_p * 2),
        ("yuv_strides", _int * 2),
        ("yuv_sizes", ctypes.c_size_t * 4),
        ("pad", _int * 4),
        ("private_memory", ctypes.c_void_p),
    )


class _WebPDecoderConfig(ctypes.Structure):
    _fields_ = (
        ("features", _int * 10),
        ("output", _WebPDecBuffer),
        ("filtering_and_cropping", _int * 7),
        *((name, _int) for name in ("use_scaling", "scaled_width", "scaled_height")),
        ("other_options", _int * 9),
    )


def _decode_webp(data: bytes, size: tuple[int, int]) -> Image.Image:
    """Decodes a still image at a smaller size, with the libwebp that Pillow brings.

    Pillow does not offer that, and holds four copies of the whole image while it decodes one.
    """
    library = ctypes.CDLL(importlib.import_module("PIL._webp").__file__)
    config, pixels = _WebPDecoderConfig(), ctypes.create_string_buffer(4 * size[0] * size[1])
    if not library.WebPInitDecoderConfigInternal(ctypes.byref(config), _ABI):
        raise OSError("this version of libwebp cannot scale it down")
    config.use_scaling, (config.scaled_width, config.scaled_height) = 1, size
    output = config.output
    output.colorspace, output.is_external_memory = _MODE_RGBA, 1
    output.rgba, output.stride, output.size = ctypes.addressof(pixels), 4 * size[0], len(pixels)
    if status := library.WebPDecode(data, ctypes.c_size_t(len(data)), ctypes.byref(config)):
        raise OSError(f"libwebp gives the status {status}")
    return Image.frombytes("RGBA", size, memoryview(pixels))
