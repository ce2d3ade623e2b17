"""The text that a browser would show, with a blank line between blocks."""

import re
import warnings
from collections.abc import Iterator

from bs4 import BeautifulSoup, ProcessingInstruction, Tag, UnusualUsageWarning
from markdownify import MarkdownConverter

from pharia_skill.csi.document_index import Text

from .conversions import numeral
from .marks import marked, written
from .tables import table_text
from .text import Encoding, FileContent, Unreadable, document_text

_UNSEEN = frozenset({"script", "style", "template", "noscript", "svg", "title", "datalist"})
_HIDING_STYLE = re.compile(r"(?:^|;)\s*(?:display\s*:\s*none|visibility\s*:\s*hidden)", re.I)
_STYLES = {
    "del": re.compile(r"text-decoration[-\w]*\s*:[^;]*line-through", re.I),
    "sup": re.compile(r"vertical-align\s*:\s*super", re.I),
}
_NUMBERINGS = {"a": "lower_alpha", "A": "upper_alpha", "i": "lower_roman", "I": "upper_roman"}
_PARAGRAPHS = re.compile(
    "address|article|aside|blockquote|center|details|dl|fieldset|figure|footer|form|header"
    "|hr|main|nav|p|section"
)
_LINES = re.compile("dd|div|dt|figcaption|legend|option|summary")
# What browsers allow.
_WIDEST_SPAN = 1000

# It warns of XHTML, and of a page so short that it looks like a file's name.
warnings.filterwarnings("ignore", category=UnusualUsageWarning)


def read_html(data: bytes, encoding: Encoding) -> FileContent:
    text, title = html_text(document_text(data, encoding))
    if not text:
        raise Unreadable("it shows no text; a page that scripts fill in must be saved rendered")
    return FileContent([Text(text)], {"title": title} if title else None)


def html_text(html: str) -> tuple[str, str]:
    """A page's text and its title."""
    page = BeautifulSoup(html, "lxml")
    titles = (tag.get_text() for tag in page.find_all("title") if not tag.find_parent("svg"))
    title = " ".join(next(titles, "").split())
    try:
        for tag in page.find_all(True):
            if not tag.decomposed:
                _simplify(tag)
        text = written(_PlainText().convert_soup(page))
    except RecursionError:
        raise Unreadable("its markup is nested too deeply; look for unclosed tags") from None
    return text.strip(" \n") if text.strip() else "", title


def _simplify(tag: Tag) -> None:
    """Leave only what is shown, under the few names that the converter is asked to handle."""
    hidden = tag.get("hidden", "until-found") != "until-found"
    hidden = hidden or bool(_HIDING_STYLE.search(str(tag.get("style", ""))))
    # A page that is hidden as a whole waits for a script to show it.
    if tag.name in _UNSEEN or (hidden and tag.name not in ("html", "body")):
        tag.clear(decompose=True)
        tag.name = "span"
    elif _PARAGRAPHS.fullmatch(tag.name):
        tag.name = "p"
    elif _LINES.fullmatch(tag.name):
        tag.name = "div"
    elif tag.name in ("s", "strike"):
        tag.name = "del"
    elif tag.name in ("input", "select", "textarea"):
        tag.string, tag.name = f" {_entered(tag)} ", "span"
    elif tag.name == "math":
        tag.string = f"${tag['alttext']}$" if tag.get("alttext") else _formula(tag)
    for name, pattern in _STYLES.items():
        if pattern.search(str(tag.get("style", ""))):
            for text in list(tag.strings):
                text.wrap(Tag(name=name))


def _entered(field: Tag) -> str:
    """What a form's field shows."""
    if field.name == "textarea":
        return field.get_text()
    if field.name == "select":
        options = field.find_all("option")
        chosen = [option for option in options if option.has_attr("selected")]
        shown = chosen or options[: not field.has_attr("multiple")]
        return ", ".join(option.get_text().strip() for option in shown)
    kind = str(field.get("type", "")).lower()
    if kind in ("checkbox", "radio"):
        return "☒" if field.has_attr("checked") else "☐"
    return "" if kind in ("hidden", "password") else str(field.get("value", ""))


def _formula(tag: Tag) -> str:
    """MathML on one line."""
    parts = [_formula(part) for part in tag.find_all(True, recursive=False)]
    if layout := {"mfrac": "({})/({})", "msup": "{}^({})", "msub": "{}_({})"}.get(tag.name):
        return layout.format(*parts, "", "")
    if tag.name.startswith("annotation"):
        return ""
    text = " ".join(filter(None, parts)) or tag.get_text().strip()
    return f"√({text})" if tag.name == "msqrt" else text


class _PlainText(MarkdownConverter):
    """The converter's layout, with few of Markdown's marks and with tabs between cells."""

    def __init__(self) -> None:
        blocks = ["p", "div", "br", "pre", "ul", "ol", "li", "table", "caption", "td", "th"]
        super().__init__(
            convert=[*blocks, "h1", "h2", "h3", "h4", "h5", "h6"],
            escape_asterisks=False,
            escape_underscores=False,
            wrap=True,
        )
        self._cells: dict[int, str] = {}
        self._items: dict[int, int] = {}

    def process_text(self, el: str, parent_tags: set[str]) -> str:
        if isinstance(el, ProcessingInstruction):
            return ""
        text: str = super().process_text(el, parent_tags)  # type: ignore[misc]
        text = text.replace("\xad", "").replace("\xa0", " ")
        raised, lowered, struck = (name in parent_tags for name in ("sup", "sub", "del"))
        if not (raised or lowered or struck) or not (words := text.strip()):
            return text
        return text.replace(words, marked(words, raised=raised, lowered=lowered, struck=struck))

    def convert_hN(self, n: int, el: Tag, text: str, parent_tags: set[str]) -> str:
        if text.strip() and parent_tags.isdisjoint(("td", "th", "li")):
            text = f"{'#' * n} {' '.join(text.split())}"
        return self.convert_p(el, text, parent_tags)

    def convert_p(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return f"\n\n{_trimmed(text)}\n\n" if text.strip() else "\n\n"

    convert_caption = convert_p

    def convert_div(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        text = text.strip(" ")
        return "\n" * (not text.startswith("\n")) + text + "\n" * (not text.endswith("\n"))

    def convert_br(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return "\n"

    def convert_pre(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return "\n\n" + text.strip("\n") + "\n\n"

    def convert_li(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        # The converter's own counts the siblings again for each item.
        bullet = "- "
        if el.parent is not None and el.parent.name == "ol":
            number = self._items.get(id(el.parent), _number(el.parent, "start"))
            number = _number(el, "value") if el.has_attr("value") else number
            self._items[id(el.parent)] = number + 1
            bullet = numeral(number, _NUMBERINGS.get(str(el.parent.get("type")), "decimal")) + ". "
        text = re.sub("\n(?=[^\n])", "\n" + " " * len(bullet), _trimmed(text))
        return f"{bullet}{text}\n" if text else ""

    def convert_td(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        self._cells[id(el)] = text
        return self.convert_p(el, text, parent_tags)

    convert_th = convert_td

    def convert_table(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        # A table that holds another, or has one cell, only lays the page out.
        if not el.find("table") and len(el.find_all(["td", "th"], limit=2)) > 1:
            caption = el.find("caption")
            title = " ".join(caption.get_text().split()) + "\n\n" if caption else ""
            text = title + table_text(self._rows(el))
        return self.convert_p(el, text, parent_tags)

    def _rows(self, table: Tag) -> Iterator[list[str]]:
        """A cell that spans rows is repeated in each, since they may go into different chunks."""
        above: dict[int, tuple[str, int]] = {}
        for number, tr in enumerate(table.find_all("tr")):
            above = {column: cell for column, cell in above.items() if cell[1] > number}
            column = 0
            for td in tr.find_all(["td", "th"]):
                while column in above:
                    column += 1
                until = number + max(1, _number(td, "rowspan"))
                for offset in range(min(max(1, _number(td, "colspan")), _WIDEST_SPAN)):
                    above[column + offset] = ("" if offset else self._cells[id(td)], until)
            yield [above[n][0] if n in above else "" for n in range(max(above, default=-1) + 1)]


def _trimmed(text: str) -> str:
    """Tabs stay, since one at either end of a table is an empty cell."""
    return text.strip(" \n")


def _number(tag: Tag, attribute: str) -> int:
    digits = re.match(r"\s*([0-9]{1,9})", str(tag.get(attribute, "")))
    return int(digits[1]) if digits else 1
