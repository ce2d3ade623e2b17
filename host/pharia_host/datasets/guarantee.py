"""Calibration, and the threshold above which answers are right often enough.

The threshold comes from Learn-then-Test (Angelopoulos et al., 2021). Some cases fix an order of
thresholds. Other cases then test each in turn, exactly, until one fails. In a fixed order, all the
tests together err no more often than one.
"""

import hashlib
import math
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pharia_skill.csi.wire import Json, dumps

from .report import Guarantee

Case = TypeVar("Case")
Floats = NDArray[np.float64]

RISK = 0.1
"""How often a threshold that passes may still miss its target."""
_STEPS = 40
_EDGE = 1e-6
_MOST_CASES = 100_000


class Outcome(NamedTuple):
    """An answer without a confidence, such as a failed one, is never accepted."""

    confidence: float | None
    right: bool


def likeness(value: Json) -> bytes:
    """The same for values that differ only by case or spacing. It also orders cases at random."""

    def plain(part: Json) -> Json:
        if isinstance(part, dict):
            return {name: plain(part[name]) for name in sorted(part)}
        if isinstance(part, list):
            return list(map(plain, part))
        if isinstance(part, str):
            return "".join(unicodedata.normalize("NFKC", part).casefold().split())
        return part

    return hashlib.sha256(dumps(plain(value)).encode(errors="replace")).digest()


def distinct(cases: Iterable[Case], key: Callable[[Case], bytes]) -> list[Case]:
    """The first of each set of duplicates, in an order that owes nothing to the file's."""
    first: dict[bytes, Case] = {}
    for case in cases:
        first.setdefault(key(case), case)
    return [first[found] for found in sorted(first)]


def calibrate(outcomes: Iterable[Outcome]) -> tuple[float, float]:
    """Platt scaling: the slope and intercept that turn a confidence's logit into that of being
    right. The slope is positive, so answers keep their order."""
    known = [(c, right) for c, right in outcomes if c is not None]
    confidences, right = np.array(known, float).reshape(-1, 2).T
    return _logistic(_logit(confidences), right)


def certify(guide: Sequence[Outcome], trial: Sequence[Outcome], target: float) -> Guarantee:
    """The lowest threshold that `trial` proves. Nothing may have been learnt from those cases."""
    found = Guarantee(target=target, confidence=1 - RISK, cases=len(trial))
    steps = _sequence(guide, len(trial), target)
    for step in steps:
        accepted, right = accepted_at(step, trial)
        if p_value(accepted, accepted - right, target) > RISK:
            break
        found.threshold, found.accepted, found.right = step, accepted, right
    if found.threshold is None:
        found.needed = _needed([*guide, *trial], steps, len(trial), target)
    return found


def accepted_at(threshold: float, outcomes: Iterable[Outcome]) -> tuple[int, int]:
    """How many answers reach the threshold, and how many of those are right."""
    accepted = [right for c, right in outcomes if c is not None and c >= threshold]
    return len(accepted), sum(accepted)


def p_value(cases: int, errors: int, target: float) -> float:
    """How often answers that only just miss the target would show so few errors."""
    log_term, total = cases * math.log(target), 0.0
    for k in range(min(errors + 1, cases)):
        total += math.exp(log_term)
        log_term += math.log((cases - k) / (k + 1) * (1 - target) / target)
    return 1.0 if errors >= cases else total


def fewest_cases(target: float) -> int:
    """How many accepted answers prove the target, if none of them is wrong."""
    return math.ceil(math.log(RISK) / math.log(target))


def _sequence(guide: Sequence[Outcome], trial: int, target: float) -> list[float]:
    """Falling thresholds, from the one that is likeliest to pass on `trial` many cases.

    The strictest would accept too few to prove anything, and its failure would end the search.
    """
    known = sorted(((c, right) for c, right in guide if c is not None), key=lambda o: -o[0])
    if not known:
        return []
    confidences, right = np.array(known, float).T
    # A curve through the guide's errors is steadier than their count. Ranks suit any scale.
    ranks = _logit(1 - (np.arange(len(known)) + 0.5) / len(known))
    slope, intercept = _logistic(ranks, right)
    right_so_far = np.cumsum(_sigmoid(slope * ranks + intercept))
    places = np.ceil(np.arange(1, _STEPS + 1) / _STEPS * len(known)).astype(int) - 1
    steps = np.unique(confidences[places])[::-1]
    accepted = np.searchsorted(-confidences, -steps, side="right")
    share = accepted / len(guide)
    enough = trial * share - np.sqrt(trial * share * (1 - share)) >= fewest_cases(target)
    margin = (right_so_far[accepted - 1] / accepted - target) * np.sqrt(accepted)
    start = np.argmax(np.where(enough, margin, -np.inf)) if enough.any() else -1
    return [float(step) for step in steps[start:]]


def _needed(seen: Sequence[Outcome], steps: list[float], tested: int, target: float) -> int | None:
    """About how many cases a test needs, if they are like those seen. `None` if none would do."""
    values = sorted(c for c, _ in seen if c is not None)
    # A few right answers at the very top promise nothing.
    tenths = values[:: max(1, len(values) // 10)][:10]
    counts = [accepted_at(step, seen) for step in {*steps, *tenths}]
    promising = [(n / len(seen), 1 - right / n) for n, right in counts if right > target * n]
    cases = max(tested + 1, fewest_cases(target))
    if tested < fewest_cases(target) and not promising:
        return cases
    while promising and cases <= _MOST_CASES:
        for share, wrong in promising:
            if p_value(int(cases * share), round(cases * share * wrong), target) <= RISK:
                return cases
        cases += 1 + cases // 20
    return None


def _logistic(x: Floats, right: Floats) -> tuple[float, float]:
    """A weak prior holds the line near (1, 0), for few cases and for cases that are all right."""
    rows, prior = np.stack([x, np.ones_like(x)], 1), np.array([1.0, 0.0])

    def loss(line: Floats) -> float:
        logits = rows @ line
        misfit = np.sum(np.logaddexp(0, logits) - right * logits)
        return float(misfit + np.sum((line - prior) ** 2) / 8)

    line = prior
    for _ in range(50):
        p = _sigmoid(rows @ line)
        gradient = rows.T @ (p - right) + (line - prior) / 4
        step = np.linalg.solve((rows.T * p * (1 - p)) @ rows + np.eye(2) / 4, gradient)
        if np.abs(step).max() < 1e-6:
            break
        while loss(line - step) > loss(line):
            step /= 2
        line = line - step
    if line[0] < 0.01:
        # The confidence tells nothing, so every answer gets about the share that is right.
        return 0.01, float(_logit((right.sum() + 1) / (len(right) + 2)) - 0.01 * x.mean())
    return float(line[0]), float(line[1])


def _logit(p: Floats) -> Floats:
    p = np.clip(p, _EDGE, 1 - _EDGE)
    return np.log(p / (1 - p))


def _sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x))
