"""From the results of labelled cases to a report's figures, and whether they could be chance."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import NormalDist, fmean, median

from pharia_skill.csi.wire import Json

from .callee import Callee
from .dataset import DataSet
from .guarantee import Outcome, accepted_at, certify, distinct, likeness
from .report import (
    WHOLE_CASE,
    Baseline,
    CaseScore,
    Difference,
    EvalReport,
    FieldScore,
    FieldVerdict,
    Guarantee,
    Threshold,
    Times,
)
from .results import Results
from .schemas import label
from .scoring import Judge, as_number

_FAILED = "(failed)"
_THRESHOLDS = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_GUIDE_ONE_IN = 5
_Z = NormalDist().inv_cdf(0.975)


def evaluate(
    callee: Callee,
    rows: DataSet,
    results: Results,
    judge: Judge,
    baseline: Baseline | None,
    seconds: float,
    target: float | None = None,
) -> EvalReport:
    cases = [judge.score(row, result) for row, result in zip(rows, results, strict=True)]
    right = sum(case.right for case in cases)
    scoring: dict[str, Json] = {
        "tolerances": {name: str(given) for name, given in judge.comparer.tolerances.items()},
        "scorer": judge.scorer and judge.scorer.name,
    }
    if baseline and baseline.scoring != scoring:
        judge.note("The baseline was scored with another tolerance or scorer.")
    return EvalReport(
        score=right / len(cases),
        interval=wilson_interval(right, len(cases)),
        skill=callee.name,
        digest=callee.identity.digest,
        models=dict(callee.identity.models),
        data=rows.path.name.encode(errors="replace").decode(),
        scoring=scoring,
        fields=_field_scores(cases),
        thresholds={name: threshold_steps(its) for name, its in _outcomes(cases).items()},
        guarantees=_guarantees(cases, target) if target else {},
        tokens=_token_totals(cases),
        seconds=_times(cases, seconds),
        baseline=_difference(cases, baseline) if baseline else None,
        cases=cases,
    )


def _field_scores(cases: Sequence[CaseScore]) -> dict[str, FieldScore]:
    custom = {n: None for case in cases for n, v in case.fields.items() if v.kind == "custom"}
    verdicts: defaultdict[str, list[tuple[CaseScore, FieldVerdict]]] = defaultdict(list)
    for case in cases:
        # A scorer never sees a failed call, which is wrong by its measure too.
        missed = FieldVerdict(kind="custom", right=False, score=0)
        unscored = dict.fromkeys(custom, missed) if case.error is not None else {}
        for name, verdict in (case.fields | unscored).items():
            verdicts[name].append((case, verdict))
    return {name: _field_score(judged) for name, judged in verdicts.items()}


def _field_score(judged: list[tuple[CaseScore, FieldVerdict]]) -> FieldScore:
    verdicts = [verdict for _, verdict in judged]
    right = sum(verdict.right for verdict in verdicts)
    score = FieldScore(
        kind=Counter(verdict.kind for verdict in verdicts).most_common(1)[0][0],
        cases=len(verdicts),
        right=right,
        accuracy=right / len(verdicts),
        interval=wilson_interval(right, len(verdicts)),
    )
    match score.kind:
        case "list":
            shared = sum(verdict.shared or 0 for verdict in verdicts)
            given = sum(len(v.got) for v in verdicts if isinstance(v.got, list))
            wanted = sum(len(v.expected) for v in verdicts if isinstance(v.expected, list))
            score.precision = shared / given if given else None
            score.recall = shared / wanted if wanted else None
        case "choice":
            rows: defaultdict[str, Counter[str]] = defaultdict(Counter)
            for case, verdict in judged:
                got = label(verdict.got) if case.error is None else _FAILED
                rows[label(verdict.expected)][got] += 1
            score.confusion = {name: dict(sorted(rows[name].items())) for name in sorted(rows)}
        case "number":
            pairs = [(as_number(v.expected), as_number(v.got)) for v in verdicts]
            errors = [float(abs(a - b)) for a, b in pairs if a is not None and b is not None]
            score.mean_error = sum(errors) / len(errors) if errors else None
        case "custom":
            score.mean = fmean(v.right if v.score is None else v.score for v in verdicts)
    return score


def _token_totals(cases: Sequence[CaseScore]) -> dict[str, int] | None:
    counted = [case.tokens for case in cases if case.tokens]
    totals = {kind: sum(tokens[kind] for tokens in counted) for kind in ("prompt", "completion")}
    return totals if counted else None


def _times(cases: Sequence[CaseScore], total: float) -> Times:
    seconds = sorted(case.seconds for case in cases if case.seconds is not None) or [0]
    slow = seconds[math.ceil(0.95 * len(seconds)) - 1]
    return Times(total=round(total, 3), median=median(seconds), p95=slow, longest=seconds[-1])


def _difference(cases: Sequence[CaseScore], baseline: Baseline) -> Difference:
    """Cases pair up by their input and labels, so rows may be added, removed or moved."""
    earlier: defaultdict[str, list[bool]] = defaultdict(list)
    for old in reversed(baseline.cases):
        earlier[old.id].append(old.right)
    pairs = [(case, earlier[case.id].pop()) for case in cases if earlier[case.id]]
    better = [case.row for case, was_right in pairs if case.right and not was_right]
    worse = [case.row for case, was_right in pairs if was_right and not case.right]
    return Difference(
        cases=len(pairs),
        right_before=sum(was_right for _, was_right in pairs),
        better=better,
        worse=worse,
        p_value=mcnemar_p(len(better), len(worse)),
    )


def _outcomes(cases: Sequence[CaseScore]) -> dict[str, list[Outcome]]:
    """For each confidence, how the cases that it speaks of turned out."""
    return {
        name: [
            Outcome(case.confidence.get(name), case.fields.get(name, case).right)
            for case in cases
            if name == WHOLE_CASE or name in case.fields
        ]
        for name in dict.fromkeys(name for case in cases for name in case.confidence)
    }


def threshold_steps(outcomes: Sequence[Outcome]) -> list[Threshold]:
    """What each of a few round thresholds accepts."""
    values = sorted(c for c, _ in outcomes if c is not None) or [0]
    deciles = sorted({values[len(values) * tenth // 10] for tenth in range(10)})
    rows = []
    for step in _THRESHOLDS if values[0] >= 0 and values[-1] <= 1 else deciles:
        cases, right = accepted_at(step, outcomes)
        share, accuracy = cases / len(outcomes), right / cases if cases else None
        rows.append(Threshold(threshold=step, cases=cases, accepted=share, right=accuracy))
    return rows


def _guarantees(cases: Sequence[CaseScore], target: float) -> dict[str, Guarantee]:
    """One part of the cases orders the thresholds, and the others test them."""
    found = {}
    for name, outcomes in _outcomes(distinct(cases, lambda case: likeness(case.input))).items():
        guide = math.ceil(len(outcomes) / _GUIDE_ONE_IN)
        found[name] = guarantee = certify(outcomes[:guide], outcomes[guide:], target)
        if guarantee.needed:
            guarantee.needed = math.ceil(guarantee.needed * _GUIDE_ONE_IN / (_GUIDE_ONE_IN - 1))
    return found


def wilson_interval(right: int, cases: int) -> tuple[float, float]:
    """The 95% interval of a share. Unlike the textbook's, it holds for few cases and near 100%."""
    weight = cases + _Z**2
    middle = (right + _Z**2 / 2) / weight
    half = _Z * math.sqrt(right * (cases - right) / cases + _Z**2 / 4) / weight
    return middle - half if right else 0.0, middle + half if right < cases else 1.0


def mcnemar_p(better: int, worse: int) -> float:
    """How often chance alone splits the cases that changed this unevenly, either way."""
    changed = better + worse
    term, tail = 1, 0
    for k in range(min(better, worse) + 1):
        tail += term
        term = term * (changed - k) // (k + 1)
    return min(1.0, 2 * tail / (1 << changed))
