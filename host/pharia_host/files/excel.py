"""Excel: a page for each sheet. Rows are read as a stream, so that memory follows the text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial

from .cell_formats import BUILT_IN, Formatted, shown
from .drawings import graphic_text, shape_text
from .marks import marked, written
from .office import MB, Element, Package, attribute, is_true, name_of, read_package
from .tables import table_text
from .text import FileContent, Unreadable

_MOST_STRINGS = 48 * MB
_MOST_CHARACTERS = 32_000_000
_COLUMNS = 16_384
_CELLS_AT_ONCE = 10_000
_MERGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})(\d+):([A-Z]{1,3})(\d+)["']""")


@dataclass(frozen=True)
class _Struck:
    value: str | Formatted


Cell = str | Formatted | _Struck
"""A text, or a value that awaits its format."""
Row = dict[int, Cell]
"""By column, from 0."""


def read_excel(data: bytes) -> FileContent:
    return read_package(data, "Excel", ".xlsx", lambda *file: _Book(*file).pages(), 256 * MB)


class _Book:
    def __init__(self, package: Package, main: str) -> None:
        self._package, self._main, self._root = package, main, package.tree(main)
        if name_of(self._root) != "workbook":
            raise ValueError(f"it holds a {name_of(self._root)}")
        self._from_1904 = self._has("workbookPr", "date1904")
        # XlsxWriter saves 0 for each formula, and sets this flag.
        self._stale = self._has("calcPr", "fullCalcOnLoad")
        styles = package.related_tree(main, "styles")
        own = styles.iterfind("{*}numFmts/{*}numFmt")
        codes = BUILT_IN | {int(f.get("numFmtId")): f.get("formatCode", "") for f in own}
        used = {str(n): style for n, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))}
        self._codes = {n: codes.get(int(style.get("numFmtId", 0)), "") for n, style in used.items()}
        fonts = enumerate(styles.iterfind("{*}fonts/{*}font"))
        struck = {str(n) for n, font in fonts if is_true(_style(font).get("strike"))}
        self._struck = {n for n, style in used.items() if style.get("fontId") in struck}
        self._strings: list[str] = []
        if strings := package.beside(main, "sharedStrings"):
            items = _released(package.stream(strings, "si", largest=_MOST_STRINGS))
            self._strings = list(map(_string, items))
        self._characters = 0
        self._ticks: dict[tuple[str, str], str] = {}

    def pages(self) -> Iterator[str]:
        for sheet in self._root.iterfind("{*}sheets/{*}sheet"):
            blocks = []
            if sheet.get("state", "visible") == "visible":
                part = self._package.target(self._main, attribute(sheet, "id"))
                blocks = list(filter(None, [table_text(self._rows(part)), *self._drawn(part)]))
            yield "\n\n".join([f"# {sheet.get('name')}", *blocks]) if blocks else ""

    def _has(self, element: str, flag: str) -> bool:
        return any(is_true(found.get(flag)) for found in self._root.iterfind(f"{{*}}{element}"))

    def _drawn(self, sheet: str) -> Iterator[str]:
        drawing = self._package.related(sheet, "drawing")
        shapes = self._package.related_tree(sheet, "drawing")
        for shape in shapes.iter("{*}sp", "{*}pic", "{*}graphicFrame"):
            own: Element = next(shape.iter("{*}cNvPr"), {})
            text = shape_text(shape.find("{*}txBody"))
            if tick := self._ticks.get((sheet, own.get("id"))):
                yield f"{tick} {text}".strip()
            elif not (
                is_true(own.get("hidden")) or any(map(len, shape.iterancestors("{*}Fallback")))
            ):
                yield text or graphic_text(self._package, drawing, shape)

    def _note_tick(self, sheet: str, control: Element) -> None:
        """A checkbox's state lies apart from its label, which is a shape."""
        if part := self._package.target(sheet, attribute(control, "id")):
            state = self._package.tree(part)
            if state.get("objectType") in ("CheckBox", "Radio"):
                self._ticks[sheet, control.get("shapeId")] = "☐☒"[state.get("checked") == "Checked"]

    def _rows(self, sheet: str) -> Iterator[list[str]]:
        rows = self._visible(sheet)
        while batch := list(_some(rows)):
            cells = (cell for row in batch for cell in row.values())
            values = (cell.value if isinstance(cell, _Struck) else cell for cell in cells)
            texts = shown((value for value in values if isinstance(value, tuple)), self._from_1904)
            for row in batch:
                line = [""] * (max(row) + 1)
                for column, cell in row.items():
                    line[column] = _text(cell, texts)
                self._characters += sum(map(len, line)) + len(line)
                if self._characters > _MOST_CHARACTERS:
                    raise Unreadable(
                        f"it shows more than {_MOST_CHARACTERS:,} characters; split it"
                    )
                yield line

    def _visible(self, sheet: str) -> Iterator[Row]:
        """A cell that spans rows is repeated in each that has something of its own."""
        merges, hidden, number = self._merges(sheet), set[int](), 0
        spanning: list[tuple[range, int, Cell]] = []
        formulas: dict[str, tuple[str, str]] = {}
        for element in _released(self._package.stream(sheet, "col", "row", "control")):
            if name_of(element) == "control":
                self._note_tick(sheet, element)
                continue
            if name_of(element.getparent()) not in ("cols", "sheetData"):
                continue  # The anchor of a control or of an embedded object.
            unseen = is_true(element.get("hidden")) or "0" in map(element.get, ("width", "ht"))
            if name_of(element) == "col":
                last = min(int(element.get("max")), _COLUMNS)
                hidden.update(range(max(int(element.get("min")) - 1, 0), last) if unseen else ())
                continue
            number = int(element.get("r", number + 1))
            row, column = Row(), -1
            for cell in element.iterchildren("{*}c"):
                place = cell.get("r")
                column = _column(place.rstrip("0123456789")) if place else column + 1
                if len(cell) and (value := self._value(cell, formulas)):
                    row[column] = _Struck(value) if cell.get("s") in self._struck else value
            starting = merges.pop(number, [])
            has_own = any(columns[0] in row for columns, _ in starting)
            spanning = [merge for merge in spanning if merge[1] >= number]
            spanning += [(columns, last, row.get(columns[0], "")) for columns, last in starting]
            for columns, _, _ in spanning:
                row = {column: value for column, value in row.items() if column not in columns}
            if row or has_own:
                for columns, _, label in spanning:
                    row[next((n for n in columns if n not in hidden), columns[0])] = label
            row = {n: value for n, value in row.items() if n not in hidden} if hidden else row
            if row and not unseen:
                yield row

    def _merges(self, sheet: str) -> dict[int, list[tuple[range, int]]]:
        """The columns and the last row of each merged cell, by its first row.

        They follow the rows in the file, and parsing all of it twice would double the time.
        """
        found, tail = set(), b""
        with self._package.open(sheet) as file:
            for block in iter(partial(file.read, MB), b""):
                found.update(_MERGE.findall(tail + block))
                tail = block[-100:]
        merges = defaultdict(list)
        for left, top, right, bottom in sorted(found):
            if columns := range(_column(left.decode()), _column(right.decode()) + 1):
                merges[int(top)].append((columns, int(bottom)))
        return merges

    def _value(self, cell: Element, formulas: dict[str, tuple[str, str]]) -> str | Formatted:
        """A formula gives its saved value, or else its own text."""
        kind, code = cell.get("t", "n"), self._codes.get(cell.get("s", "0"), "")
        saved = formula = None
        for child in cell:
            if (tag := child.tag[-2:]) == "}v":
                saved = child.text or ""
            elif tag == "}f":
                formula = child
            elif tag == "is":
                saved = _string(child)
        if formula is not None:
            if formula.text and formula.get("t") == "shared":
                formulas[formula.get("si")] = (f"={formula.text}", cell.get("r"))
            # With the type `str`, an empty value is a result: the empty text.
            unsaved = saved is None or (not saved and kind != "str")
            if unsaved or (self._stale and saved == "0" and formula.text):
                return _formula(formula, cell.get("r"), formulas)
        if not saved:
            return ""
        if kind == "n":
            return float(saved), code
        if kind == "b":
            return "TRUE" if is_true(saved) else "FALSE"
        if kind == "d":
            return saved.removesuffix("Z").removesuffix("T00:00:00").replace("T", " ")
        text = self._strings[int(saved)] if kind == "s" else saved
        text = _unescaped(text) if kind == "str" else text
        return (text, code) if re.search(r'"@|@ ?"|;;;$', code) and text.isprintable() else text


def _text(cell: Cell, texts: Mapping[Formatted, str]) -> str:
    if isinstance(cell, _Struck):
        return written(marked(_text(cell.value, texts), struck=True))
    return cell if isinstance(cell, str) else texts[cell]


def _formula(formula: Element, place: str, shared: dict[str, tuple[str, str]]) -> str:
    if formula.text or formula.get("si") not in shared:
        return f"={formula.text or ''}"
    # It is slow to import, and seldom needed.
    from openpyxl.formula.translate import Translator

    return str(Translator(*shared[formula.get("si")]).translate_formula(place))


def _string(item: Element) -> str:
    """Without the reading aids that Japanese text carries along."""
    if len(item) == 1 and item[0].tag.endswith("}t"):
        return _unescaped(item[0].text or "")
    runs = [item.findtext("{*}t") or ""]
    for run in item.iterfind("{*}r"):
        style = _style(run.iterfind("{*}rPr/*"))
        raised, lowered = (style.get("vertAlign") == at for at in ("superscript", "subscript"))
        text, struck = run.findtext("{*}t") or "", is_true(style.get("strike"))
        runs.append(marked(text, raised=raised, lowered=lowered, struck=struck))
    return _unescaped(written("".join(runs)))


def _style(font: Iterable[Element]) -> dict[str, str]:
    return {name_of(own): own.get("val", "1") for own in font}


def _unescaped(text: str) -> str:
    """Excel writes a control character as `_x000D_`, and such a text's own `_` as `_x005F_`."""
    if "_x" not in text:
        return text
    text = re.sub("_x([0-9A-Fa-f]{4})_", lambda code: chr(int(code[1], 16)), text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\0", "")


@cache
def _column(letters: str) -> int:
    if not re.fullmatch("[A-Z]{1,3}", letters):
        raise ValueError(f"it has a column {letters}")
    return sum(26**n * (ord(letter) - 64) for n, letter in enumerate(reversed(letters))) - 1


def _some(rows: Iterator[Row]) -> Iterator[Row]:
    count = 0
    for row in rows:
        yield row
        if (count := count + len(row)) >= _CELLS_AT_ONCE:
            return


def _released(elements: Iterable[Element]) -> Iterator[Element]:
    """Frees each element once the next is asked for."""
    for element in elements:
        yield element
        element.clear()
        while element.getprevious() is not None:
            del element.getparent()[0]
