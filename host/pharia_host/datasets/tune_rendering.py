"""The report of `tune`, as text for a terminal and as a page."""

import sys
from collections.abc import Iterator

from pharia_skill.tuning import Estimate

from . import rendering
from .rendering import count, duration, percent
from .report import CallReport, Figures, Guarantee, TuneReport


def as_text(report: TuneReport) -> str:
    sections = [section for call in report.calls for section in _sections(call, report)]
    return rendering.joined([*sections, [ending(report)]])


def _sections(call: CallReport, report: TuneReport) -> Iterator[list[str]]:
    yield [headline(call), *basis(call, report)]
    yield rendering.table(accuracy_table(call))
    yield [TRIED, *rendering.table(tried_table(call))]
    if call.curves["after"]:
        yield [CURVE, *rendering.table(curve_table(call))]
    if call.whole.guarantee:
        yield [promise(call, call.whole.guarantee)]
        if len(call.fields) > 1:
            yield rendering.table(sure_table(call))


def as_html(report: TuneReport) -> str:
    return rendering.page("tune.html", report=report, tell=sys.modules[__name__])


# The wording that the text and the page share. The template calls it as `tell`.

TRIED = (
    "The methods that were tried. One that fell behind was stopped early.\n"
    "The best of them is partly lucky, so the figure above may be lower."
)
CURVE = "Accuracy against the share answered, the most confident first"


def headline(call: CallReport) -> str:
    kept = "no method, since none did better" if call.method == "none" else call.method
    measure = "agree with the teacher" if call.against_teacher else "right"
    return f"{call.name} keeps {kept}: {percent(call.accuracy.value)} {measure}."


def basis(call: CallReport, report: TuneReport) -> list[str]:
    lines = [
        f"It had {count(call.cases, 'labelled case')}. Each figure is on cases that were new to it."
    ]
    if call.rival:
        lines.append(
            f"It was close: `{call.method}` won on one half of the compared cases, and "
            f"`{call.rival}` on the other. Each winner is scored on the half that did not pick it, "
            f"so the figure mixes both. `{call.method}` alone is in the table of methods."
        )
    if call.model_labelled:
        use = (
            "All figures are against those, and do not show how often it is right."
            if call.against_teacher
            else "Those were only learnt from, and count in no figure."
        )
        lines.append(
            f"{call.model_labelled:,} more are model-labelled by '{report.teacher}'. {use}"
        )
    return lines


def accuracy_table(call: CallReport) -> list[list[str]]:
    rows = [[name, _shown(of.before), _shown(of.after)] for name, of in parts(call)]
    return [["", "before (95% interval)", "after (95% interval)"], *rows]


def parts(call: CallReport) -> list[tuple[str, Figures]]:
    return [("the whole answer", call.whole)] * (len(call.fields) > 1) + list(call.fields.items())


def tried_table(call: CallReport) -> list[list[str]]:
    return [["method", "right"], *([name, _shown(found)] for name, found in call.tried.items())]


def curve_table(call: CallReport) -> list[list[str]]:
    rows = [
        [percent(row.accepted), percent(row.right), f"{row.threshold:.3f}"]
        for row in call.curves["after"]
    ]
    return [["answered", "right of those", "confidence from"], *rows]


def promise(call: CallReport, found: Guarantee) -> str:
    if call.against_teacher and found.needed:
        return (
            "Nothing is sure, since model-labelled cases prove nothing. "
            f"It takes about {found.needed:,} with labels of your own."
        )
    if found.threshold is None:
        subject = "No whole answer" if len(call.fields) > 1 else "Nothing"
        return rendering.promise(found).replace("Nothing", subject, 1)
    return (
        f"With {found.confidence:.0%} confidence, at least {100 * found.target:g}% of the sure "
        f"answers are right. Of {count(found.cases, 'case')} that were set aside to test this, "
        f"{found.accepted:,} ({percent(found.accepted / found.cases)}) are sure, "
        f"and {found.right:,} of those are right."
    )


def sure_table(call: CallReport) -> list[list[str]]:
    def cells(found: Guarantee) -> list[str]:
        if found.threshold is None:
            return ["never", "", f"needs about {found.needed:,} cases" if found.needed else ""]
        shares = found.accepted / found.cases, found.right / found.accepted
        return [*map(percent, shares), ""]

    rows = [[name, *cells(of.guarantee)] for name, of in parts(call) if of.guarantee]
    return [["", "sure", "right of those", ""], *rows]


def ending(report: TuneReport) -> str:
    text = f"Wrote {report.tuning} in {duration(report.seconds)}."
    if report.holds_cases:
        text += " It holds the text of your cases, and so will a component that is built with it."
    return text


def _shown(found: Estimate | None) -> str:
    return str(found) if found else "-"
