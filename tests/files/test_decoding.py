import io
import struct
import zlib

import pytest
from PIL import ExifTags, Image, ImageChops, ImageFile, ImageStat
from pypdf import PdfWriter

from pharia_host.config.limits import Limits
from pharia_host.errors import InvalidRequest, TooLarge
from pharia_host.files.images import PIXELS_SHOWN, decode_pages
from pharia_skill import File
from tests.files.pdfs import pdf
from tests.support.pictures import noise, opened, saved

RED, WHITE = (255, 0, 0), (255, 255, 255)


def decoded(file, keep_original=False, **limits):
    pages = decode_pages(file.name, file.data, Limits(**limits), "images", keep_original)
    assert [opened(page).size for page in pages] == [(p.width, p.height) for p in pages]
    return [opened(page).convert("RGB") for page in pages]


def turned(name):
    """As a phone saves it: on its side, with a note that says so. Upright, its top is red."""
    image, exif = Image.new("RGB", (64, 32), WHITE), Image.Exif()
    image.paste(RED, (0, 0, 32, 32))
    exif[ExifTags.Base.Orientation] = 6
    return saved(image, name, exif=exif)


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tiff", "a.webp"])
def test_every_pixel_arrives_whatever_the_file_is_called(name):
    (image,) = decoded(File("upload.txt", saved(noise(), name, lossless=True).data))
    assert image.tobytes() == noise().tobytes()


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), WHITE),
        (saved(Image.new("LA", (8, 8), (0, 0))), WHITE),
        (saved(Image.new("P", (8, 8)), "a.gif", transparency=0), WHITE),
        (saved(Image.new("I;16", (8, 8), 100 * 257)), (100, 100, 100)),
        (saved(Image.new("1", (8, 8), 1), "a.tiff", compression="group4"), WHITE),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "a.jpg"), RED),
    ],
    ids=["clear", "clear grey", "clear palette", "16 bits", "fax", "for print"],
)
def test_a_picture_looks_as_it_would_on_paper(file, colour):
    assert decoded(file)[0].getpixel((4, 4)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("keep_original", [False, True])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff"])
def test_a_photo_is_turned_upright(name, keep_original):
    (image,) = decoded(turned(name), keep_original)
    assert image.size == (32, 64)
    assert image.getpixel((16, 8)) == pytest.approx(RED, abs=9)


def test_a_tiff_has_pages_and_an_animation_has_not():
    frames = {"save_all": True, "append_images": [noise(seed=1), noise(20, 30)]}
    assert [i.width for i in decoded(saved(noise(), "a.tiff", **frames))] == [64, 64, 20]
    assert len(decoded(saved(noise(), "a.gif", **frames))) == 1


def test_a_pdfs_pages_are_drawn_with_their_text_and_their_scans():
    blank, written = decoded(File("a.pdf", pdf("", "Total")))
    assert (blank.convert("L").getextrema(), written.convert("L").getextrema()[0] < 50) == (
        (255, 255),
        True,
    )
    (scan,) = decoded(saved(Image.new("RGB", (72, 72), RED), "a.pdf"))
    assert scan.width == pytest.approx(150, abs=1)
    assert scan.getpixel((75, 75)) == pytest.approx(RED, abs=3)


def test_what_is_large_is_scaled_down():
    poster, file = PdfWriter(), io.BytesIO()
    poster.add_blank_page(14_400, 7_200)
    poster.write(file)
    for large in (File("a.pdf", file.getvalue()), saved(Image.new("L", (6000, 3000)), "a.jpg")):
        (image,) = decoded(large)
        assert 0.99 * PIXELS_SHOWN < image.width * image.height < 1.001 * PIXELS_SHOWN
        assert image.width / image.height == pytest.approx(2, 0.01)


def claiming(side):
    """A PNG of a few bytes, whose header says that it is huge."""
    data = saved(Image.new("L", (1, 1))).data
    header = b"IHDR" + struct.pack("!II", side, side) + data[24:29]
    return File("a.png", data[:12] + header + struct.pack("!I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize(
    ("file", "limits", "cause"),
    [
        (claiming(10_000), {}, "10,000 by 10,000 pixels.*50,000,000 .limits.image-pixels"),
        (claiming(100_000), {}, "limits.image-pixels"),
        (saved(noise(), "a.jpg"), {"image_pixels": 64 * 48 - 1}, "64 by 48 pixels"),
        (saved(noise(), "a.pdf"), {"image_pixels": 64 * 48 - 1}, "64 by 48 pixels"),
        (File("a.pdf", pdf("a", "b", "c")), {"images": 2}, "3 pages.*limits.images"),
    ],
)
def test_what_is_over_a_limit_is_refused_before_it_is_decoded(file, limits, cause, monkeypatch):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    monkeypatch.delattr("pypdfium2.PdfPage.render")
    with pytest.raises(TooLarge, match=cause):
        decoded(file, **limits)


@pytest.mark.parametrize("keep_original", [False, True])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"<svg/>", "no image that can be read. Give a PNG"),
        (saved(noise()).data[:2000], "is damaged: .*truncated"),
        (saved(noise(), "a.jpg").data[:1000], "is damaged: .*truncated"),
        (pdf("a")[:100], "is damaged"),
        (pdf("a", password="secret"), "needs a password"),
    ],
    ids=["empty", "svg", "png", "jpeg", "pdf", "locked"],
)
def test_a_bad_file_is_named_with_its_fault(data, cause, keep_original):
    with pytest.raises(InvalidRequest, match=f"'mine' .*{cause}"):
        decoded(File("mine", data), keep_original)


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_a_large_image_is_scaled_as_a_whole_on_white_and_upright(name):
    image, exif = noise(30, 20).resize((2700, 1800)).convert("RGBA"), Image.Exif()
    image.paste((0, 0, 0, 0), (0, 0, 900, 900))
    exif[ExifTags.Base.Orientation] = 6
    (shown,) = decoded(saved(image, name, exif=exif, compress_level=1, method=0, quality=95))
    paper = Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image).convert("RGB")
    expected = paper.rotate(-90, expand=True).resize(shown.size, Image.Resampling.LANCZOS)
    assert shown.size == (1672, 2508)
    difference = ImageStat.Stat(ImageChops.difference(shown, expected))
    assert max(difference.mean) < (0.5 if name == "a.png" else 2)
