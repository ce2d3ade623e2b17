"""PowerPoint: a page for each slide, with its title first and its notes last."""

import functools
from collections.abc import Iterator, Mapping

from .drawings import graphic_text, shape_text
from .office import MB, Element, Package, attribute, is_true, name_of, read_package
from .text import FileContent

Places = Mapping[str, tuple[int, int]]
"""The top and left of placeholders, by their index and by their type."""


def read_powerpoint(data: bytes) -> FileContent:
    return read_package(data, "PowerPoint", ".pptx", _slides, most_markup=64 * MB)


def _slides(package: Package, main: str) -> Iterator[str]:
    @functools.cache
    def places(layout: str) -> Places:
        inherited = _places(package.related_tree(layout, "slideMaster"), {})
        return _places(package.tree(layout), inherited) if layout else {}

    if name_of(deck := package.tree(main)) != "presentation":
        raise ValueError(f"it holds a {name_of(deck)}")
    for listed in deck.iterfind("{*}sldIdLst/{*}sldId"):
        slide = package.tree(part := package.target(main, attribute(listed, "id")))
        if not is_true(slide.get("show", "1")):
            yield ""
            continue
        layout = places(package.related(part, "slideLayout"))
        blocks = list(_blocks(package, part, slide.find("{*}cSld/{*}spTree"), layout))
        for shape in package.related_tree(part, "notesSlide").iter("{*}sp"):
            if _placeholder(shape).get("type") == "body":
                blocks.append(shape_text(shape.find("{*}txBody")))
        yield "\n\n".join(filter(None, blocks))


def _blocks(package: Package, part: str, group: Element, places: Places) -> Iterator[str]:
    for shape in sorted(_shapes(group), key=lambda s: (not _is_title(s), _place(s, places))):
        if name_of(shape) == "grpSp":
            yield from _blocks(package, part, shape, places)
        elif not (text := shape_text(shape.find("{*}txBody"))):
            yield graphic_text(package, part, shape)
        else:
            yield f"# {' '.join(text.split())}" if _is_title(shape) else text


def _shapes(group: Element) -> Iterator[Element]:
    for shape in group:
        if name_of(shape) == "AlternateContent":
            # What follows the first choice is a picture of it, for older programs.
            yield from _shapes(shape[0] if shape[0].find("{*}contentPart") is None else shape[-1])
        elif name_of(shape) in ("sp", "cxnSp", "grpSp", "graphicFrame", "pic") and not any(
            is_true(own.get("hidden")) for own in shape.iterfind("*/{*}cNvPr")
        ):
            yield shape


def _placeholder(shape: Element) -> Mapping[str, str]:
    return next((own.attrib for own in shape.iterfind("*/{*}nvPr/{*}ph")), {})


def _is_title(shape: Element) -> bool:
    return _placeholder(shape).get("type") in ("title", "ctrTitle")


def _place(shape: Element, inherited: Places) -> tuple[int, int]:
    for corner in (*shape.iterfind("*/{*}xfrm/{*}off"), *shape.iterfind("{*}xfrm/{*}off")):
        return int(corner.get("y")), int(corner.get("x"))
    own = _placeholder(shape)
    return inherited.get(own.get("idx", "")) or inherited.get(own.get("type", "body"), (0, 0))


def _places(layout: Element, inherited: Places) -> Places:
    by_type = {key: place for key, place in inherited.items() if not key.isdigit()}
    return {
        key: _place(shape, by_type)
        for shape in layout.iter("{*}sp")
        if (own := _placeholder(shape))
        for key in (own.get("idx", "0"), own.get("type", "body"))
    }
