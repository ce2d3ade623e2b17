import subprocess
import sys

import pytest
from PIL import Image, ImageDraw, ImageFont

from pharia_host.caller import Caller
from pharia_host.config.limits import Limits
from pharia_host.files import ocr
from pharia_host.files.locating import locate
from pharia_host.files.readers import read_file_text, read_pages
from pharia_host.files.text import Unreadable
from pharia_host.workers.pool import Workers
from pharia_skill import File, LocateRequest
from tests.files.pdfs import at, drawn, partly_scanned
from tests.support.pictures import lettering, saved

TABLE = "Item\tOut\tIn\nRent\t840.00\nRefund\t\t35.10"


def table():
    image, font = Image.new("L", (600, 200), 240), ImageFont.load_default(26)
    for row, line in enumerate(TABLE.split("\n")):
        for column, cell in enumerate(line.split("\t")):
            ImageDraw.Draw(image).text((30 + 200 * column, 40 + 40 * row), cell, 20, font)
    return image


@pytest.mark.parametrize("degrees", [2, 90, 180])
def test_a_photo_of_a_table_is_read_however_it_was_held(degrees):
    photo = table().rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=240)
    assert read_pages("a.jpg", saved(photo, "a.jpg").data) == [TABLE]


def test_a_rule_parts_the_numbers_of_narrow_cells():
    image, font = Image.new("L", (300, 120), 255), ImageFont.load_default(30)
    draw = ImageDraw.Draw(image)
    draw.text((40, 40), "12", 0, font)
    draw.line((79, 25, 79, 95), 0, 2)
    draw.text((85, 40), "500", 0, font)
    assert read_pages("a.png", saved(image).data) == ["12\t500"]


def stamped():
    return drawn(at(400, 20, "Received 4 May"), image=lettering("Total 61.40", (600, 800)))


def test_a_scan_with_a_stamp_gives_both_texts_once():
    assert read_pages("a.pdf", stamped()) == ["Total 61.40\n\nReceived 4 May"]


def test_a_scanners_own_text_layer_is_trusted(monkeypatch):
    monkeypatch.setattr(ocr, "recognise", lambda image: pytest.fail("OCR ran."))
    data = drawn(b"3 Tr ", at(24, 740, "Total 61.40"), image=lettering("Total 61.40", (600, 800)))
    assert read_pages("a.pdf", data) == ["Total 61.40"]


def test_without_the_extra_each_scan_names_it(monkeypatch):
    monkeypatch.setattr(ocr, "is_installed", lambda: False)
    for data in (stamped(), saved(table()).data):
        with pytest.raises(Unreadable, match=r"holds no text.*scan needs the extra `ocr`"):
            read_pages("a", data)
    why, marker = read_pages("a.pdf", partly_scanned())[1].split("\n")
    assert "the extra `ocr`" in why
    assert marker == "[Page 2 is an image with no text.]"


def test_a_damaged_picture_is_not_taken_for_one_without_text():
    with pytest.raises(Unreadable, match="damaged"):
        read_pages("a.png", saved(table()).data[:300])


@pytest.mark.anyio
async def test_each_page_of_a_scan_is_a_job_of_its_own_and_is_recognised_once(monkeypatch):
    pages = [lettering(f"Sheet {number} of 3") for number in (1, 2, 3)]
    file = saved(pages[0], "a.tiff", save_all=True, append_images=pages[1:])
    workers, jobs = Workers(Limits(workers=1)), []
    perform = workers.perform
    monkeypatch.setattr(workers, "perform", lambda job: jobs.append(job.what) or perform(job))
    try:
        texts = await read_file_text(workers, file, Caller())
        (box,) = await locate(workers, LocateRequest(File("b", file.data), "Sheet", 2, 0), Caller())
    finally:
        await workers.close()
    assert texts == ["Sheet 1 of 3", "Sheet 2 of 3", "Sheet 3 of 3"]
    assert jobs.count("OCR") == 3
    left, top, right, bottom = ImageDraw.Draw(pages[0]).textbbox(
        (24, 24), "Sheet", ImageFont.load_default(48)
    )
    assert box.page == 2
    assert (box.left * 512, box.top * 128, box.right * 512, box.bottom * 128) == pytest.approx(
        (left, top, right, bottom), abs=14
    )


def test_the_server_loads_no_ocr():
    check = "import sys, pharia_host.files.locating; print({'onnxruntime', 'cv2'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"
