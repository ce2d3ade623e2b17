"""Word: the body, between the page headers and footers that are shown.

Each run is reduced here to the text that it shows, and `conversions` numbers and lays out the rest.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from string import ascii_letters

from lxml import etree

from .conversions import word_document, word_text
from .drawings import graphic_text
from .marks import marked, written
from .office import MB, Element, Package, attribute, has_text, is_true, name_of, read_package
from .text import FileContent, Unreadable

_MOST_PARAGRAPHS = 50_000
_MOST_CHARACTERS = 10_000_000
# anydoc would turn these into spaces, so noncharacters stand in for them.
_PROTECT = str.maketrans("\t\n", "\ufde6\ufde7")
_RESTORE = {new: old for old, new in _PROTECT.items()}
# Stands before a number that has two digits, as in `Section 1.01`.
_PADDED = "\ufde8"
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_GRAPHICS = ("drawing", "pict", "object", "AlternateContent")
# What the common characters of symbol fonts show, by their code's low byte.
_SYMBOLS = {
    "Wingdings": str.maketrans("opqr¨xýþûü§lnàèØJL", "☐☐☐☐☐☒☒☑✗✓▪●■→→➢☺☹"),
    "Wingdings 2": str.maketrans("£*OPQRST", "☐☐✗✓☒☑☒☒"),
    "Symbol": str.maketrans(
        ascii_letters + "-£³¹»´¸¥®¬«·¢²Öåò¶µº@ÒÓÔâãä\xa0",
        "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ−≤≥≠≈×÷∞→←↔•′″√∑∫∂∝≡≅®©™®©™€",
    ),
}

Style = dict[str, str]
"""The value of each property of a run, such as `vanish`."""


def read_word(data: bytes) -> FileContent:
    return read_package(data, "Word", ".docx", lambda *file: [_Document(*file).text()], 32 * MB)


class _Document:
    def __init__(self, package: Package, main: str) -> None:
        self._package, self._main, self._paragraphs, self._characters = package, main, 0, 0
        trees = {
            kind: package.tree(part)
            for kind in ("styles", "numbering")
            if (part := package.beside(main, kind))
        }
        if "numbering" in trees:
            _mark_padded(trees["numbering"])
        self._shared = {kind: etree.tostring(tree) for kind, tree in trees.items()}
        self._styles = {
            attribute(style, "styleId"): (_value(style, "{*}basedOn"), _style_of(style))
            for style in (trees["styles"].iterfind("{*}style") if "styles" in trees else ())
        }
        self._lists = _Lists(trees["numbering"].iterfind("{*}num") if "numbering" in trees else ())

    def text(self) -> str:
        root = self._reduced(self._main)
        if root is None or name_of(root) != "document":
            raise ValueError("it has no paragraphs")
        headers, footers = self._headers_and_footers(root)
        parts = {"document": etree.tostring(root, encoding="utf-8")}
        del root
        for kind in ("footnotes", "endnotes"):
            part = self._package.beside(self._main, kind)
            if part and (notes := self._reduced(part)) is not None:
                parts[kind] = etree.tostring(notes, encoding="utf-8")
        # A header must not let a scanned body pass for a document that was read.
        if not has_text(body := self._converted(parts)):
            return ""
        return "\n\n".join(filter(has_text, dict.fromkeys([*headers, body, *footers])))

    def _converted(self, parts: dict[str, bytes]) -> str:
        text = written(word_text(self._shared | parts).translate(_RESTORE))
        text = re.sub(_PADDED + r"(\d*)", lambda number: number[1] and number[1].zfill(2), text)
        return re.sub(r"\n(?:[ \t]*\n){2,}", "\n\n", text).strip("\n")

    def _headers_and_footers(self, root: Element) -> list[list[str]]:
        """Those for first or even pages stay in a file when they are switched off."""
        even = _is_on(self._package.related_tree(self._main, "settings"), "{*}evenAndOddHeaders")
        found: dict[str, dict[str, None]] = {"header": {}, "footer": {}}
        inherited: dict[tuple[str, str], str] = {}
        for section in root.iter("{*}sectPr"):
            for kind in found:
                for link in section.iterfind(f"{{*}}{kind}Reference"):
                    part = self._package.target(self._main, attribute(link, "id"))
                    inherited[kind, attribute(link, "type", "default")] = part
            shown = {"default": True, "first": _is_on(section, "{*}titlePg"), "even": even}
            for (kind, pages), part in inherited.items():
                if part and shown.get(pages):
                    found[kind][part] = None
        return [list(map(self._margin, parts)) for parts in found.values()]

    def _margin(self, part: str) -> str:
        root = self._reduced(part)
        document = word_document(() if root is None else root)
        return self._converted({"document": document}).replace("\n\n", "\n")

    def _reduced(self, part: str) -> Element | None:
        """The part's tree, which sheds its formatting while it is read, and so stays small."""
        root, unseen = None, []
        for element in self._package.stream(part, "p", "tc", "tr", "altChunk", "body"):
            root = element.getroottree().getroot() if root is None else root
            match name_of(element):
                case "p":
                    self._reduce_paragraph(part, element)
                case "tc":
                    _shed(element.find("{*}tcPr"), ("gridSpan", "vMerge", "hMerge"))
                case "tr" if element.find("{*}trPr/{*}del") is not None:
                    unseen.append(element)
                case "altChunk":
                    element.tag = _tag(element, "p")
                    run = etree.SubElement(element, _tag(element, "r"))
                    run.append(_text_element(run, "[An embedded document is not read.]"))
        for element in unseen:
            element.getparent().remove(element)
        if root is not None:
            # anydoc would miss the rows that a content control holds.
            etree.strip_elements(root, "{*}sdtPr", "{*}sdtEndPr")
            etree.strip_tags(root, "{*}sdt", "{*}sdtContent", "{*}customXml")
        return root

    def _reduce_paragraph(self, part: str, paragraph: Element) -> None:
        self._paragraphs += 1
        if self._paragraphs > _MOST_PARAGRAPHS:
            raise Unreadable(
                f"it has more than {_MOST_PARAGRAPHS:,} paragraphs and table cells; split it"
            )
        properties = paragraph.find("{*}pPr")
        style = self._style(_value(paragraph, "{*}pPr/{*}pStyle"))
        self._reduce_runs(part, paragraph, style)
        if properties is None:
            return
        mark, kept = style | _properties(properties), ["sectPr"]
        gone = "del" in mark or "moveFrom" in mark or _is_hidden(mark)
        # A paragraph that is not shown must not use up a number.
        if not gone or "".join(paragraph.itertext()).strip():
            kept += ["numPr", "outlineLvl"]
            if number := _value(properties, "{*}numPr/{*}numId") or style.get("numId"):
                own = _child(_child(properties, "numPr"), "numId")
                own.set(_tag(own, "val"), self._lists.counting(number))
            kept += ["pStyle"] * bool(number or style.get("heading"))
        _shed(properties, kept)

    def _style(self, name: str) -> Style:
        style, seen = Style(), set()
        while name in self._styles and name not in seen:
            seen.add(name)
            name, own = self._styles[name]
            style = own | style
        return style

    def _reduce_runs(self, part: str, paragraph: Element, inherited: Style) -> None:
        """Neighbouring runs become one, with the marks of raised and struck text in their text."""
        etree.strip_elements(paragraph, "{*}proofErr", "{*}bookmarkStart", "{*}bookmarkEnd")
        for run in list(_runs(paragraph)):
            own = _properties(run)
            style = inherited | self._style(own.get("rStyle", "")) | own
            content = [self._shown(part, child, style) for child in run if name_of(child) != "rPr"]
            run.clear()
            if (before := run.getprevious()) is not None and before.tag == run.tag:
                run.getparent().remove(run)
                run = before
            for item in (item for items in content for item in items):
                if not isinstance(item, str):
                    run.append(item)
                elif len(run) and name_of(run[-1]) == "t":
                    run[-1].text += item.translate(_PROTECT)
                elif item:
                    run.append(_text_element(run, item.translate(_PROTECT)))

    def _shown(self, part: str, child: Element, style: Style) -> list[str | Element]:
        """A run's child as text, or as it is if that is left to anydoc."""
        name = name_of(child)
        if name in ("fldChar", "instrText"):
            return [*([] if _is_hidden(style) else [_form_field(child)]), child]
        if _is_hidden(style) or name == "lastRenderedPageBreak":
            return []
        if name in _CHARACTERS:
            return [_CHARACTERS[name]]
        if name in _GRAPHICS and child.find(".//{*}txbxContent") is None:
            text = graphic_text(self._package, part, child)
            return [f"\n\n{text}\n\n" if "\n" in text else text or child]
        if name == "ruby":
            return ["".join(t.text or "" for t in child.iterfind("{*}rubyBase//{*}t"))]
        if name == "sym":
            text = _symbols(chr(int(attribute(child, "char"), 16)), attribute(child, "font"))
        elif name == "t":
            text = (child.text or "").replace("\n", " ")
            text = _symbols(text, font) if (font := style.get("rFonts")) in _SYMBOLS else text
        else:
            return [child]
        self._characters += len(text)
        if self._characters > _MOST_CHARACTERS:
            raise Unreadable(f"it has more than {_MOST_CHARACTERS:,} characters; split it")
        height = style.get("vertAlign")
        lifted = text.isdigit() and re.fullmatch(r"[4-9]|\d\d", style.get("position", ""))
        raised, lowered = height == "superscript" or bool(lifted), height == "subscript"
        struck = is_true(style.get("strike")) or is_true(style.get("dstrike"))
        return [marked(text, raised=raised, lowered=lowered, struck=struck)]


class _Lists:
    """Word counts on through all lists of one definition until one restarts. anydoc does not."""

    def __init__(self, lists: Iterable[Element]) -> None:
        self._lists = {attribute(own, "numId"): own for own in lists}
        self._current: dict[str, str] = {}
        self._seen: set[str] = set()

    def counting(self, number: str) -> str:
        """The list whose count the next paragraph of list `number` goes on with."""
        own = self._lists.get(number)
        if own is None or own.find("{*}lvlOverride/{*}lvl") is not None:
            return number
        definition = _value(own, "{*}abstractNumId")
        if number not in self._seen:
            self._seen.add(number)
            starts = own.iterfind("{*}lvlOverride/{*}startOverride")
            if any(attribute(start.getparent(), "ilvl") == "0" for start in starts):
                self._current[definition] = number
        return self._current.setdefault(definition, number)


def _mark_padded(numbering: Element) -> None:
    for definition in numbering.iterfind("{*}abstractNum"):
        for level in definition.iterfind("{*}lvl"):
            if _value(level, "{*}numFmt") == "decimalZero":
                place = f"%{int(attribute(level, 'ilvl')) + 1}"
                for label in definition.iter("{*}lvlText"):
                    padded = attribute(label, "val").replace(place, _PADDED + place)
                    label.set(_tag(label, "val"), padded)


def _runs(parent: Element) -> Iterator[Element]:
    """Without those of equations, and of the text boxes that a run holds."""
    for child in parent:
        if (name := name_of(child)) == "r":
            yield child
        elif name not in ("pPr", "p", "oMath", "oMathPara"):
            yield from _runs(child)


def _symbols(text: str, font: str) -> str:
    """One that is not known becomes the replacement character."""
    known, same = _SYMBOLS.get(font, {}), " 0123456789!#%&()+,./:;<=>?[]_{|}°±" * (font == "Symbol")

    def shown(found: re.Match[str]) -> str:
        code = ord(found[0]) & 0xFF
        return chr(known.get(code) or (code if chr(code) in same else 0xFFFD))

    return re.sub("[!-\xff\uf020-\uf0ff]" if known else "[\uf020-\uf0ff]", shown, text)


def _form_field(start: Element) -> str:
    """An old form keeps a box's tick and a list's choice only in the field's settings."""
    if (box := start.find("{*}ffData/{*}checkBox")) is not None:
        state = "{*}default" if box.find("{*}checked") is None else "{*}checked"
        return "☒" if _is_on(box, state) else "☐"
    if (choices := start.find("{*}ffData/{*}ddList")) is not None:
        chosen = int(_value(choices, "{*}result") or _value(choices, "{*}default") or 0)
        entries = choices.findall("{*}listEntry")[chosen : chosen + 1]
        return "".join(attribute(entry, "val") for entry in entries)
    return ""


def _properties(parent: Element | None) -> Style:
    return {
        name_of(own): attribute(own, "val") or attribute(own, "ascii", "1")
        for properties in (() if parent is None else parent.iterchildren("{*}rPr"))
        for own in properties
    }


def _style_of(style: Element) -> Style:
    """With the list that it numbers by, and whether it may make a heading."""
    found = _properties(style)
    if number := _value(style, "{*}pPr/{*}numPr/{*}numId"):
        found["numId"] = number
    named = re.match("heading|title", _value(style, "{*}name"), re.I)
    if named or _value(style, "{*}pPr/{*}outlineLvl"):
        found["heading"] = "1"
    return found


def _is_hidden(style: Style) -> bool:
    return is_true(style.get("vanish"))


def _is_on(parent: Element, path: str) -> bool:
    return any(is_true(attribute(switch, "val", "1")) for switch in parent.iterfind(path))


def _value(parent: Element, path: str) -> str:
    return attribute(parent.find(path), "val")


def _shed(properties: Element | None, kept: Sequence[str]) -> None:
    if properties is not None:
        properties[:] = [own for own in properties if name_of(own) in kept]
        if not len(properties):
            properties.getparent().remove(properties)


def _child(parent: Element, name: str) -> Element:
    found = parent.find(f"{{*}}{name}")
    return etree.SubElement(parent, _tag(parent, name)) if found is None else found


def _tag(sibling: Element, name: str) -> str:
    return f"{{{etree.QName(sibling).namespace}}}{name}"


def _text_element(run: Element, text: str) -> Element:
    element = run.makeelement(_tag(run, "t"))
    element.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    element.text = text
    return element
