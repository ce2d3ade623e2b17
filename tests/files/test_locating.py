import io

import pytest
from PIL import Image, ImageOps

from pharia_host.config.limits import Limits
from pharia_host.files.images import decode_page
from pharia_host.files.locating import Passage, find_boxes, find_passages
from pharia_host.files.readers import read_pages
from pharia_skill import CsiError, File, Quote
from pharia_skill.testing import DevCsi
from tests.files.pdfs import at, drawn, pdf


@pytest.fixture
def csi(host, monkeypatch):
    monkeypatch.setenv("PHARIA_KERNEL_ADDRESS", host.url)
    return DevCsi()


def corners(boxes):
    """The left and the bottom of each, in the points that `at` takes, to the nearest ten."""
    return [(round(box.left * 600, -1), round(800 - box.bottom * 800, -1)) for box in boxes]


@pytest.mark.parametrize("crop", [None, (100, 500, 400, 780)])
@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
def test_a_box_lies_on_the_ink_of_the_pages_picture(rotate, crop):
    others = b"1 g " + at(120, 600, "White words") + at(260, 700, "more")
    data = drawn(at(150, 700, "Hedge", 20), others, rotate=rotate, crop=crop)
    picture = Image.open(io.BytesIO(decode_page("a", data, Limits(), 0).data))
    ink = ImageOps.invert(picture.convert("L")).getbbox()
    (box,) = find_boxes(data, "Hedge", 0, None)
    width, height = picture.size
    edges = (box.left * width, box.top * height, box.right * width, box.bottom * height)
    assert edges == pytest.approx(ink, abs=11)


def test_a_quote_has_a_box_for_each_line_and_each_cell():
    prose = at(50, 700, "Send the docu-") + at(50, 690, "ments to us") + at(50, 680, "by May.")
    table = at(50, 600, "Tea") + at(200, 600, "4.00") + at(50, 580, "Tip") + at(200, 580, "1.00")
    data = drawn(prose, table)
    assert corners(find_boxes(data, "Send the documents to us\nby", 0, 0)) == [
        (50, 700),
        (50, 690),
        (50, 680),
    ]
    assert corners(find_boxes(data, "Tip 1.00", None, None)) == [(50, 580), (200, 580)]


REPEATS = drawn(at(50, 700, "12.50"), at(90, 600, "12 net"), at(130, 500, "12 gross"))


def test_the_offset_tells_which_repeat_is_meant():
    start = read_pages("a.pdf", REPEATS)[0].index("12 gross")
    assert corners(find_boxes(REPEATS, "12", 0, start)) == [(130, 500)]
    assert corners(find_boxes(REPEATS, "12", None, None)) == [(90, 600)]


def test_without_an_offset_the_surroundings_tell_and_equal_quotes_take_turns():
    files = [File("a.txt", b"12"), File("a.pdf", REPEATS)]
    passages = [Passage("12", after=" gross"), Passage("12"), Passage("12"), Passage("13")]
    assert [(at, corners(boxes)) for at, boxes in find_passages(files, passages)] == [
        (1, [(130, 500)]),
        (1, [(90, 600)]),
        (1, [(130, 500)]),
        (0, []),
    ]


def test_a_skill_gets_a_quotes_page_or_a_clear_answer(csi):
    file, quote = File("a.pdf", pdf("Due now", "Paid", "Due later")), Quote("Due")
    quote.source, quote.start = 2, 0
    assert [box.page for box in csi.locate(file, quote)] == [2]
    assert [box.page for box in csi.locate(file, "Paid")] == [1]
    assert csi.locate(File("a.txt", b"Due"), quote) == []
    with pytest.raises(CsiError, match=r"No page of 'a\.pdf' has the quote"):
        csi.locate(file, "Overdue")
