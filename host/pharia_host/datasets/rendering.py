"""A report as text for a terminal, and as one HTML page that loads nothing and runs no script."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files

import jinja2
from rich.cells import cell_len

from pharia_skill.csi.wire import Json, dumps

from ..telemetry import without_control_codes
from .report import (
    WHOLE_CASE,
    CaseScore,
    Difference,
    EvalReport,
    FieldScore,
    FieldVerdict,
    Guarantee,
    Threshold,
)

_WORST, _CHANGED, _WIDEST_MATRIX = 5, 20, 8
_LONGEST_VALUE, _BARS = 20_000, 20
_CHANCE = 0.05


def as_text(report: EvalReport) -> str:
    return joined(_sections(report))


def joined(sections: Iterable[list[str]]) -> str:
    texts = ("\n".join(line.rstrip() for line in lines) for lines in sections)
    return without_control_codes("\n\n".join(texts))


def _sections(report: EvalReport) -> Iterator[list[str]]:
    yield [headline(report)]
    rows = [
        [
            name,
            f"{field.right:,} of {field.cases:,}",
            percent(field.accuracy),
            span(field.interval),
            details(field),
        ]
        for name, field in report.fields.items()
    ]
    yield table([["field", "right", "accuracy", "95% interval", ""], *rows])
    for name, field in report.fields.items():
        if field.confusion:
            yield _confusion(name, field.confusion)
    for name, thresholds in report.thresholds.items():
        yield [threshold_title(name), *table(threshold_table(thresholds))]
        if name in report.guarantees:
            yield [promise(report.guarantees[name])]
    if wrong := [case for case in worst_first(report.cases) if not case.right]:
        yield _cases("The worst cases", wrong, _WORST)
    if difference := report.baseline:
        for title, changed in (("Better", difference.better), ("Worse", difference.worse)):
            if changed:
                cases = [report.cases[row - 1] for row in changed]
                yield _cases(f"{title} than in the baseline", cases, _CHANGED)
        yield [verdict_on(difference, len(report.cases))]
    yield [cost(report)]


def _confusion(name: str, confusion: dict[str, dict[str, int]]) -> list[str]:
    labels = confusion_labels(confusion)
    if len(labels) > _WIDEST_MATRIX:
        return [f"The commonest confusions in {name}", *table(commonest_confusions(confusion, 10))]
    rows = [[a, *(str(row.get(b, ".")) for b in labels)] for a, row in confusion.items()]
    return [f"{name}: expected down, given across", *table([["", *labels], *rows])]


def _cases(title: str, cases: Sequence[CaseScore], most: int) -> list[str]:
    lines = [title]
    for case in cases[:most]:
        lines.append(f"  Row {case.row}: {shown(case.input, 100)}")
        if case.error is not None:
            lines.append(f"    {' '.join(case.error.split())[:300]}")
        else:
            wrong = ((name, field) for name, field in case.fields.items() if not field.right)
            lines += [f"    {name}: {mistake(field, 80)}" for name, field in wrong]
    return lines + [f"  and {len(cases) - most:,} more"] * (len(cases) > most)


def table(rows: list[list[str]]) -> list[str]:
    rows = [[" ".join(cell.split())[:60] for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = (zip(row, widths, strict=True) for row in rows)
    return ["".join(f"  {c}{' ' * (width - cell_len(c))}" for c, width in row) for row in padded]


def as_html(report: EvalReport) -> str:
    difference = report.baseline
    changes = dict.fromkeys(difference.better, "better") if difference else {}
    changes |= dict.fromkeys(difference.worse, "worse") if difference else {}
    bars = _time_bars(report)
    return page("report.html", report=report, changes=changes, pretty=_pretty, bars=bars)


def page(template: str, **values: object) -> str:
    def read(name: str) -> str:
        return files(__package__).joinpath(name).read_text("utf-8")

    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(read),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    shared = {"say": sys.modules[__name__], "style": read("report.css")}
    return templates.get_template(template, globals=shared).render(values)


def _pretty(value: Json) -> str:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}\n..."


def _time_bars(report: EvalReport) -> list[int]:
    """How many calls fall into each equal step from no time to the longest."""
    longest = report.seconds.longest or 1
    seconds = (case.seconds for case in report.cases if case.seconds is not None)
    counts = Counter(min(int(_BARS * taken / longest), _BARS - 1) for taken in seconds)
    return [counts[bar] for bar in range(_BARS)]


# The wording that the text and the page share. The template calls it as `say`.


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def span(interval: tuple[float, float]) -> str:
    return f"{percent(interval[0])} to {percent(interval[1])}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


def shown(value: Json, most: int) -> str:
    text = dumps(value)
    return text if len(text) <= most else f"{text[:most]}..."


def headline(report: EvalReport) -> str:
    right = sum(case.right for case in report.cases)
    failed = sum(case.error is not None for case in report.cases)
    text = f"{right:,} of {count(len(report.cases), 'case')} right: {percent(report.score)}"
    text += f" (95% interval: {span(report.interval)})."
    return f"{text} {failed:,} failed, which counts as wrong." if failed else text


def cost(report: EvalReport) -> str:
    times, tokens = report.seconds, report.tokens
    text = (
        f"The run took {duration(times.total)}. A call took {duration(times.median)} at the "
        f"median, and {duration(times.p95)} at the 95th percentile."
    )
    if tokens is None:
        return f"{text} No tokens were reported; a host tells them only to an admin."
    return f"{text} Tokens: {tokens['prompt']:,} of prompts, {tokens['completion']:,} of replies."


def verdict_on(difference: Difference, cases: int) -> str:
    if not difference.cases:
        return "The baseline has no case with the same input and labels, so nothing is compared."
    better, worse, p = len(difference.better), len(difference.worse), difference.p_value
    before = difference.right_before / difference.cases
    now = (difference.right_before + better - worse) / difference.cases
    text = f"From {percent(before)} to {percent(now)}"
    if difference.cases < cases:
        text += f", on the {count(difference.cases, 'case')} that the baseline has too"
    if not better and not worse:
        return f"{text}: no case changed."
    text += f": {better:,} better and {worse:,} worse."
    if p >= _CHANCE:
        return f"{text} That could be chance (p = {p:.2g})."
    change = "gain" if better > worse else "loss"
    return f"{text} That {change} is unlikely to be chance (p = {p:.2g})."


def details(field: FieldScore) -> str:
    if field.kind == "list":
        return f"precision {percent(field.precision)}, recall {percent(field.recall)}"
    if field.mean_error is not None:
        return f"off by {field.mean_error:.3g} on average"
    return "" if field.mean is None else f"mean score {field.mean:.3f}"


def mistake(verdict: FieldVerdict, most: int) -> str:
    values = f"expected {shown(verdict.expected, most)}, got {shown(verdict.got, most)}"
    if verdict.score is None:
        return values
    named = verdict.expected is not None or verdict.got is not None
    return f"scored {verdict.score:.3g}" + f"; {values}" * named


def confusion_labels(confusion: dict[str, dict[str, int]]) -> list[str]:
    """The columns: first what was expected, so that right answers lie on the diagonal."""
    given = {got for row in confusion.values() for got in row}
    return [*confusion, *sorted(given - confusion.keys())]


def commonest_confusions(confusion: dict[str, dict[str, int]], most: int) -> list[list[str]]:
    wrong = [(n, a, b) for a, row in confusion.items() for b, n in row.items() if a != b]
    wrong.sort(key=lambda entry: -entry[0])
    return [["expected", "got", "cases"], *([a, b, f"{n:,}"] for n, a, b in wrong[:most])]


def threshold_title(name: str) -> str:
    return "Confidence of the whole answer" if name == WHOLE_CASE else f"Confidence of {name}"


def threshold_table(rows: list[Threshold]) -> list[list[str]]:
    cells = (
        [f"{row.threshold:g}", f"{row.cases:,}", percent(row.accepted), percent(row.right)]
        for row in rows
    )
    return [["at least", "cases", "accepted", "right of those"], *cells]


def promise(found: Guarantee) -> str:
    target = f"{100 * found.target:g}%"
    if found.threshold is not None:
        return (
            f"With {found.confidence:.0%} confidence, at least {target} of the answers are right "
            f"from a confidence of {found.threshold}. Of {count(found.cases, 'case')} that tested "
            f"this, {found.accepted:,} ({percent(found.accepted / found.cases)}) reach it, "
            f"and {found.right:,} of those are right."
        )
    if found.needed:
        return (
            f"Nothing is sure: there are too few cases to prove {target}. "
            f"It takes about {found.needed:,} distinct ones, or a lower target."
        )
    return (
        f"Nothing is sure: even the most confident answers are not clearly right {target} of the "
        "time. Improve the skill or its model, or lower the target."
    )


def worst_first(cases: list[CaseScore]) -> list[CaseScore]:
    """By the share of fields that are right, and among equals the most confident first."""

    def rank(case: CaseScore) -> tuple[bool, float, float]:
        share = sum(field.right for field in case.fields.values()) / (len(case.fields) or 1)
        return case.right, share, 0 if case.right else -max(case.confidence.values(), default=0)

    return sorted(cases, key=rank)
