"""The text in what Office draws: shapes, tables, charts and SmartArt. Pictures are named."""

import re
from collections import defaultdict
from collections.abc import Iterator

from .cell_formats import Formatted, shown
from .conversions import equation, numeral
from .marks import marked, written
from .office import Element, Package, attribute, is_true, name_of
from .tables import table_text
from .text import Unreadable

_NUMBERINGS = {"alphaLc": "lower_alpha", "alphaUc": "upper_alpha"}
_NUMBERINGS |= {"romanLc": "lower_roman", "romanUc": "upper_roman"}


def shape_text(body: Element | None) -> str:
    """A line for each paragraph, with the number that PowerPoint puts before it."""
    lines, counts = [], dict[int, int]()
    for paragraph in body.iterfind("{*}p") if body is not None else ():
        if not (text := written("".join(map(_run, paragraph))).strip()):
            continue
        level = int(next(iter(paragraph.xpath("*[local-name() = 'pPr']/@lvl")), 0))
        numbering = paragraph.find("{*}pPr/{*}buAutoNum")
        counts = {at: n for at, n in counts.items() if at < level + (numbering is not None)}
        if numbering is not None:
            counts[level] = counts.get(level, int(numbering.get("startAt", 1)) - 1) + 1
            kind = numbering.get("type", "")
            number = numeral(counts[level], _NUMBERINGS.get(kind[:7], "decimal"))
            text = f"{'(' * ('Both' in kind)}{number}{')' if 'Paren' in kind else '.'} {text}"
        lines.append("  " * min(level, 8) + text)
    return "\n".join(lines)


def _run(run: Element) -> str:
    if name_of(run) == "br":
        return "\n"
    if equations := run.findall(".//{*}oMath"):
        return " ".join(map(equation, equations))
    style: Element = next(run.iterfind("{*}rPr"), {})
    baseline = float(style.get("baseline", "0").removesuffix("%"))
    struck = style.get("strike", "noStrike") != "noStrike"
    text = run.findtext("{*}t") or ""
    return marked(text, raised=baseline > 0, lowered=baseline < 0, struck=struck)


def graphic_text(package: Package, part: str, graphic: Element) -> str:
    """What a frame or a picture in `part` shows."""
    if (table := graphic.find(".//{*}tbl")) is not None:
        return table_text(_rows(table))
    for link in graphic.iter("{*}chart", "{*}relIds"):
        try:
            data = package.tree(
                package.target(part, attribute(link, "dm") or attribute(link, "id"))
            )
            return _chart(data) if name_of(link) == "chart" else "\n".join(_diagram(data))
        except (ValueError, SyntaxError, Unreadable) as cause:
            return f"[A chart or diagram is not read: {cause}.]"
    for embedded in graphic.iter("{*}oleObj", "{*}OLEObject"):
        program = embedded.get("progId") or embedded.get("ProgID") or "unknown"
        return f"[An embedded object ({program}) is not read.]"
    if next(graphic.iter("{*}blip", "{*}imagedata"), None) is None:
        return ""
    described = (own.get("descr", "") for own in graphic.iter("{*}docPr", "{*}cNvPr"))
    description = " ".join(next(described, "").split())
    # So that `has_text` can tell where it ends.
    description = description.replace("[", "(").replace("]", ")")
    return f"[Picture: {description}]" if description else "[Picture]"


def _rows(table: Element) -> Iterator[list[str]]:
    """A cell that spans rows is repeated in each."""
    above: dict[int, str] = {}
    for row in table.iterfind("{*}tr"):
        for column, cell in enumerate(row.iterfind("{*}tc")):
            if is_true(cell.get("hMerge")):
                above[column] = ""
            elif not is_true(cell.get("vMerge")):
                above[column] = shape_text(cell.find("{*}txBody"))
        yield list(above.values())


def _chart(chart: Element) -> str:
    """Its titles, and its saved values as a table with a column for each series."""
    titles = [
        " ".join((shape_text(title.find(".//{*}rich")) or title.findtext(".//{*}v") or "").split())
        for title in chart.iter("{*}title")
    ]
    from_1904 = any(is_true(flag.get("val", "1")) for flag in chart.iter("{*}date1904"))
    # Series share a table if they share their categories.
    tables: dict[tuple[tuple[int, str], ...], list[tuple[str, dict[int, str]]]] = defaultdict(list)
    for series in chart.iter("{*}ser"):
        data = {name_of(child): _points(child, from_1904) for child in series}
        name = " ".join(data.get("tx", {}).values()) or series.findtext("{*}tx/{*}v") or ""
        columns = tables[tuple((data.get("cat") or data.get("xVal", {})).items())]
        columns.append((name, data.get("val") or data.get("yVal", {})))
        if sizes := data.get("bubbleSize"):
            columns.append((f"{name} (size)", sizes))
    blocks = []
    for categories, columns in tables.items():
        if points := sorted({point for _, values in columns for point in values}):
            names, values = zip(("", dict(categories)), *columns, strict=True)
            rows = ([column.get(point, "") for column in values] for point in points)
            blocks.append(table_text([names, *rows]))
    named = f": {'; '.join(filter(None, titles))}" * any(titles)
    return "\n\n".join([f"[Chart{named}]", *(blocks or ["[Its values are not read.]"])])


def _points(data: Element, from_1904: bool) -> dict[int, str]:
    """Texts by their index, since a gap has no point. Outer categories come before inner ones."""
    if levels := data.findall(".//{*}lvl"):
        inner, *outer = (_points(level, from_1904) for level in levels)
        for labels in outer:
            label = ""
            for index, text in inner.items():
                label = labels.get(index, label)
                inner[index] = f"{label} {text}"
        return inner
    code = data.findtext(".//{*}formatCode")
    texts = {int(p.get("idx")): p.findtext("{*}v") or "" for p in data.iter("{*}pt")}
    numbers: dict[int, Formatted] = {
        index: (float(text), code)
        for index, text in texts.items()
        if code and re.fullmatch(r"-?[\d.]+([eE][-+]?\d+)?", text)
    }
    formatted = shown(numbers.values(), from_1904)
    return texts | {index: formatted[cell] for index, cell in numbers.items()}


def _diagram(data: Element) -> Iterator[str]:
    """SmartArt as the outline that its author typed. The file keeps it in any order."""
    texts = {p.get("modelId"): shape_text(p.find("{*}t")) for p in data.iter("{*}pt")}
    children = defaultdict(list)
    for link in sorted(data.iter("{*}cxn"), key=lambda link: int(link.get("srcOrd", 0))):
        if link.get("type", "parOf") == "parOf":
            children[link.get("srcId")].append(link.get("destId"))

    def outline(point: str, depth: int) -> Iterator[str]:
        if (text := texts.pop(point, None)) is not None:
            if text:
                yield f"{'  ' * depth}- {' '.join(text.split())}"
            for child in children[point]:
                yield from outline(child, depth + bool(text))

    below = {child for own in children.values() for child in own}
    for point in sorted(texts, key=below.__contains__):
        yield from outline(point, 0)
