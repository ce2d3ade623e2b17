"""Small PDFs, made on the spot."""

import io

from PIL import Image
from pypdf import PdfReader, PdfWriter
from pypdf.generic import (
    ArrayObject,
    ContentStream,
    DictionaryObject,
    NameObject,
    NumberObject,
    RectangleObject,
    TextStringObject,
)


def pdf(*pages, title=None, password=None, fields=()):
    writer = PdfWriter()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    for text in pages:
        page = writer.add_blank_page(300, 100)
        page[NameObject("/Resources")] = _object({"/Font": {"/F": font}})
        stream = ContentStream(None, writer)
        stream.set_data(b"BT /F 12 Tf 10 50 Td (%s) Tj ET" % text.encode("latin-1"))
        page.replace_contents(stream)
    for field in fields:
        writer.add_annotation(0, _object({"/Subtype": "/Widget", **field}))
    if title:
        writer.add_metadata({"/Title": title})
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    file = io.BytesIO()
    writer.write(file)
    return file.getvalue()


def partly_scanned():
    """Four pages: text, a scan, a blank one and text."""
    writer, scan, file = PdfWriter(io.BytesIO(pdf("One", "", "Four"))), io.BytesIO(), io.BytesIO()
    Image.new("L", (30, 10)).save(scan, "PDF")
    writer.merge(1, scan)
    writer.write(file)
    return file.getvalue()


def _object(value):
    if isinstance(value, list):
        return ArrayObject(map(_object, value))
    if isinstance(value, int | tuple):
        return NumberObject(value) if isinstance(value, int) else RectangleObject(value)
    if isinstance(value, str):
        return NameObject(value) if value.startswith("/") else TextStringObject(value)
    return DictionaryObject({NameObject(key): _object(item) for key, item in value.items()})


def at(x, y, text, size=10):
    """Draws Helvetica on `drawn`'s page, whose origin is at the bottom left."""
    escaped = text.replace("(", r"\(").replace(")", r"\)").encode("cp1252")
    return b"BT /F %g Tf %g %g Td (%s) Tj ET\n" % (size, x, y, escaped)


def drawn(*drawing, annotations=(), image=None, rotate=0, crop=None):
    """A page of 600 by 800 points. An `image` fills it, under the drawing."""
    writer, file = PdfWriter(), io.BytesIO()
    page = writer.add_blank_page(600, 800)
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    fonts = {"/F": font | {"/Encoding": "/WinAnsiEncoding"}}
    page[NameObject("/Resources")] = _object({"/Font": fonts})
    stream = ContentStream(None, writer)
    stream.set_data(b"".join(drawing))
    page.replace_contents(stream)
    if image:
        image.save(
            scan := io.BytesIO(), "PDF", dpi=(image.width * 72 / 600, image.height * 72 / 800)
        )
        page.merge_page(PdfReader(scan).pages[0], over=False)
    for annotation in annotations:
        writer.add_annotation(0, _object(annotation))
    if crop:
        page.cropbox = RectangleObject(crop)
    page.rotate(rotate)
    writer.write(file)
    return file.getvalue()
