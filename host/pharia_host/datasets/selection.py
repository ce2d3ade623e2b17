"""Chooses a method for one call, measures it, calibrates it, and finds its thresholds.

With a target, a third of the cases are set aside, and only test the thresholds. On the others, each
method answers cases that it has not learnt from. Each half of those picks a winner, which is scored
on the other half, so that the figure owes nothing to the choice.
"""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from pharia_skill.cli.progress import progress_bar
from pharia_skill.tuning import Estimate

from ..tasks import run_all
from ..tuning.confidence import Calibration, Curve
from ..tuning.format import TunedCall
from .guarantee import Outcome, accepted_at, calibrate, certify, distinct, fewest_cases, likeness
from .labelling import LabelledRequest, option_of
from .methods import Cases, Learner, Prediction
from .metrics import wilson_interval
from .report import CallReport, Figures, Guarantee, Threshold

FEWEST_CASES = 10
UNTUNED = "none"

_TRIAL_ONE_IN, _MOST_IN_TRIAL = 3, 1000
_FOLDS = 5
_HELD_FROM_ADAPTER, _MOST_HELD = 0.15, 200
# A language model may take seconds for a case, so it answers only as many as are needed.
_FIRST_ANSWERS, _MOST_ANSWERS = 4, 100
_FEWEST_BEFORE, _SECONDS_BEFORE = 12, 30
_TEMPERATURES = np.geomspace(1 / 8, 8, 37)
_SECONDS_BETWEEN_LINES = 5


@dataclass(frozen=True)
class Split:
    """No two of these cases are duplicates."""

    trial: Cases
    """They test the thresholds, and nothing is learnt or chosen from them."""
    judges: Cases
    """Methods learn from them, and are compared on them by cross-validation."""
    extra: Cases
    """They are only learnt from."""

    @classmethod
    def of(cls, cases: Cases, target: float | None) -> "Split":
        """Where a teacher's case has a labelled twin, the twin stays."""
        own_first = sorted(cases, key=lambda case: case.by_teacher)
        by_input = set(distinct(own_first, lambda case: likeness(case.row.written.input)))
        cases = distinct((c for c in own_first if c in by_input), lambda case: case.likeness)
        own = [case for case in cases if not case.by_teacher]
        taught = [case for case in cases if case.by_teacher]
        if len(own) < FEWEST_CASES <= len(taught):
            return cls([], taught, own)
        size = min(len(own) // _TRIAL_ONE_IN, _MOST_IN_TRIAL)
        size = size if target and size >= fewest_cases(target) else 0
        return cls(own[:size], own[size:], taught)

    @property
    def all(self) -> Cases:
        return [*self.trial, *self.judges, *self.extra]


@dataclass(eq=False)
class _Candidate:
    """Each of `folds` is answered by a fit to all of `cases` but that fold."""

    learner: Learner
    method: str
    cases: Cases
    folds: Sequence[Cases]
    predictions: dict[LabelledRequest, Prediction] = field(default_factory=dict)
    fits: dict[int, TunedCall] = field(default_factory=dict)

    def share_of(self, half: Cases) -> Cases:
        is_quick = self.method == "head" and self.learner.only_choices
        return half if is_quick else half[:_MOST_ANSWERS]

    def scores(self, cases: Cases) -> list[float]:
        return [self.predictions[case].score for case in cases if case in self.predictions]

    async def answer(self, cases: Cases) -> None:
        jobs = []
        for number, fold in enumerate(map(set, self.folds)):
            if new := [case for case in cases if case in fold and case not in self.predictions]:
                if number not in self.fits:
                    others = [case for case in self.cases if case not in fold]
                    self.fits[number] = await self.learner.fit(self.method, others)
                jobs += [(self.fits[number], case) for case in new]
        self.predictions |= await _predict(self.learner, f"Trying {self.method}", jobs)

    def hope(self, half: Cases) -> float:
        """Its mean score, and one standard error more while it has cases left to answer."""
        scores = self.scores(cases := self.share_of(half))
        if len(scores) == len(cases):
            return fmean(scores)
        if len(scores) < _FIRST_ANSWERS:
            return math.inf
        spread = sum((score - fmean(scores)) ** 2 for score in scores) + 0.25
        return min(1.0, fmean(scores) + math.sqrt(spread) / len(scores))


async def learn(
    learner: Learner, split: Split, methods: Sequence[str], target: float | None
) -> tuple[TunedCall, CallReport]:
    """`methods` come simplest first, since a tie goes to the earlier one."""
    cases, compared = [*split.judges, *split.extra], split.judges
    folds = [compared[start::_FOLDS] for start in range(_FOLDS)]
    if "adapter" in methods:
        # It takes too long to train more than once.
        held = min(round(_HELD_FROM_ADAPTER * len(compared)), _MOST_HELD)
        compared = compared[: max(held, FEWEST_CASES // 2)]
    candidates = [
        _Candidate(learner, method, cases, [compared] if method == "adapter" else folds)
        for method in (UNTUNED, *methods)
    ]
    before = await _sample(candidates[0], split.judges)
    halves = compared[::2], compared[1::2]
    winners = [await _race(candidates, half) for half in halves]
    crossed = list(zip(winners, reversed(halves), strict=True))
    for winner, other in crossed:
        await winner.answer(winner.share_of(other))
    finalists = [candidate for candidate in candidates if candidate in winners]
    best = max(finalists, key=lambda candidate: fmean(candidate.scores(compared)))
    curves = {one: _calibration(learner, one.predictions) for one in finalists}
    after = [
        (winner.predictions[case], curves[winner])
        for winner, other in crossed
        # Equally many from each, or the quicker method would weigh more.
        for case in min((one.share_of(other) for one in finalists), key=len)
    ]
    untuned = learner.untuned.calibration
    earlier = after if finalists == candidates[:1] else [(one, untuned) for one in before]

    tuned = best.fits[0] if best.method == "adapter" else await learner.fit(best.method, cases)
    calibration, guarantees = curves[best], {}
    if target:
        trial = await _predict(learner, "Testing thresholds", [(tuned, c) for c in split.trial])
        guarantees = _guarantees(calibration, best.predictions.values(), trial.values(), target)
        calibration = _with_thresholds(calibration, guarantees, target)
        if best.method != "adapter" and all(g.threshold is None for g in guarantees.values()):
            tuned = await learner.fit(best.method, split.all)

    def figures(at: str | None) -> Figures:
        return Figures(
            before=_accuracy(_outcomes(earlier, at)),
            after=_accuracy(_outcomes(after, at)),
            guarantee=guarantees.get(at),
        )

    taught = sum(case.by_teacher for case in split.all)
    return replace(tuned, calibration=calibration), CallReport(
        name=str(learner.signature),
        method=tuned.method,
        rival=next((one.method for one in finalists if one is not best), None),
        cases=len(split.all) - taught,
        model_labelled=taught,
        against_teacher=split.judges[0].by_teacher,
        tried={
            one.method: estimate(sum(p.all_right for p in answers), len(answers))
            for one in candidates
            if (answers := one.predictions.values())
        },
        whole=figures(None),
        fields={learner.signature.fields[at]: figures(at) for at in learner.labelled},
        curves={"before": _curve(_outcomes(earlier)), "after": _curve(_outcomes(after))},
    )


async def _predict(
    learner: Learner, title: str, jobs: Sequence[tuple[TunedCall, LabelledRequest]]
) -> dict[LabelledRequest, Prediction]:
    found = {}
    with progress_bar(title, _SECONDS_BETWEEN_LINES) as show:

        async def one(tuned: TunedCall, case: LabelledRequest) -> None:
            found[case] = await learner.predict(tuned, case)
            show(f"{title}: {len(found):,} of {len(jobs):,} cases", len(found) / len(jobs))

        await run_all((one(*job) for job in jobs), learner.at_once())
    return {case: found[case] for _, case in jobs}


async def _sample(untuned: _Candidate, cases: Cases) -> list[Prediction]:
    """Only time ends it. A race stops when a method looks bad, so its figures are too low."""
    size, started = _FEWEST_BEFORE, time.monotonic()
    await untuned.answer(cases[:size])
    while size < 2 * _MOST_ANSWERS and time.monotonic() - started < _SECONDS_BEFORE / 2:
        size = min(2 * size, 2 * _MOST_ANSWERS)
        await untuned.answer(cases[:size])
    return list(untuned.predictions.values())


async def _race(candidates: Sequence[_Candidate], half: Cases) -> _Candidate:
    """The most hopeful answers more cases, until one has answered all its own and still leads."""
    while True:
        leader = max(candidates, key=lambda candidate: candidate.hope(half))
        cases = leader.share_of(half)
        if (done := len(leader.scores(cases))) == len(cases):
            return leader
        await leader.answer(cases[: done + max(_FIRST_ANSWERS, done // 2)])


def _outcomes(
    answers: Iterable[tuple[Prediction, Calibration]], at: str | None = None
) -> list[Outcome]:
    """Those of a field, or of the whole answer. A confidence of 0 is never sure."""
    outcomes = []
    for prediction, calibration in answers:
        verdict = prediction.judged(calibration)
        if at is None:
            outcomes.append(Outcome(verdict.whole or None, prediction.all_right))
        elif at in prediction.right:
            outcomes.append(Outcome(verdict.confidence.get(at) or None, prediction.right[at]))
    return outcomes


def _known(
    answers: Iterable[Prediction], calibration: Calibration, at: str | None
) -> list[Outcome]:
    """Without a label for each field, nobody knows whether the whole answer is right."""
    needed = calibration.fields.keys() if at is None else {at}
    return _outcomes(((one, calibration) for one in answers if needed <= one.right.keys()), at)


def _calibration(learner: Learner, predictions: dict[LabelledRequest, Prediction]) -> Calibration:
    """Each step is fitted to what the steps before it give."""

    def platt(before: Calibration, at: str | None, curve: Curve) -> Curve:
        slope, intercept = calibrate(_known(predictions.values(), before, at))
        return curve.model_copy(update={"slope": slope, "intercept": intercept})

    tempered = {at: _tempered(learner, predictions, at) for at in learner.labelled}
    fields = {at: platt(Calibration(fields=tempered), at, tempered[at]) for at in tempered}
    whole = platt(Calibration(fields=fields), None, Curve()) if len(fields) > 1 else Curve()
    return Calibration(fields=fields, whole=whole)


def _tempered(learner: Learner, predictions: dict[LabelledRequest, Prediction], at: str) -> Curve:
    """The temperature under which the right options are likeliest, drawn a little towards 1."""
    known = [
        (prediction.spreads[at], option)
        for case, prediction in predictions.items()
        if at in prediction.spreads and at in case.labels
        if (option := option_of(learner.signature, at, case.labels[at])) is not None
    ]
    if not known:
        return Curve()
    spreads, options = zip(*known, strict=True)
    logits = np.log(np.maximum(spreads, 1e-300))
    right = logits[np.arange(len(options)), options]

    def loss(temperature: float) -> float:
        misfit = np.logaddexp.reduce(logits / temperature, axis=1) - right / temperature
        return float(misfit.sum()) + math.log(temperature) ** 2

    return Curve(temperature=float(min(_TEMPERATURES, key=loss)))


def _guarantees(
    calibration: Calibration,
    guide: Iterable[Prediction],
    trial: Iterable[Prediction],
    target: float,
) -> dict[str | None, Guarantee]:
    """For each field by its pointer, and under `None` for the whole answer."""
    found = {}
    for at in (None, *calibration.fields):
        ordering, testing = (_known(part, calibration, at) for part in (guide, trial))
        found[at] = guarantee = certify(ordering, testing, target)
        guarantee.needed = guarantee.needed and guarantee.needed * _TRIAL_ONE_IN
    return found


def _with_thresholds(
    calibration: Calibration, found: dict[str | None, Guarantee], target: float
) -> Calibration:
    def bounded(curve: Curve, at: str | None) -> Curve:
        return curve.model_copy(update={"threshold": found[at].threshold})

    fields = {at: bounded(curve, at) for at, curve in calibration.fields.items()}
    return Calibration(fields=fields, whole=bounded(calibration.whole, None), target=target)


def estimate(right: int, cases: int) -> Estimate:
    low, high = wilson_interval(right, cases)
    return Estimate(value=right / cases, low=low, high=high, cases=cases)


def _accuracy(outcomes: Sequence[Outcome]) -> Estimate | None:
    return estimate(sum(right for _, right in outcomes), len(outcomes)) if outcomes else None


def _curve(outcomes: Sequence[Outcome]) -> list[Threshold]:
    """How often the most confident tenth is right, the most confident fifth, and so on."""
    values = sorted((c for c, _ in outcomes if c is not None), reverse=True)
    steps = (values[math.ceil(len(values) * tenths / 10) - 1] for tenths in range(1, 11) if values)
    return [
        Threshold(threshold=step, cases=cases, accepted=cases / len(outcomes), right=right / cases)
        for step in dict.fromkeys(steps)
        for cases, right in [accepted_at(step, outcomes)]
    ]
