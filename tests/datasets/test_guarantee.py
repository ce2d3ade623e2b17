import numpy as np
import pytest
from mapie.risk_control import FWERFixedSequenceTesting
from mapie.risk_control.methods import compute_hoeffding_bentkus_p_value
from scipy.stats import binom

from pharia_host.datasets.guarantee import (
    Outcome,
    _sequence,
    calibrate,
    certify,
    distinct,
    likeness,
    p_value,
)

GRID = np.linspace(0, 1, 2001)
# How often an answer is right, by its confidence, which is spread evenly.
WORLDS = {
    "honest": lambda c: 1 - 0.6 * (1 - c) ** 2,
    "just short everywhere": lambda c: 0 * c + 0.895,
    "wrong when surest": lambda c: np.where(c > 0.9, 0.7, 0.6 + 0.42 * c),
}


def draw(random, world, cases):
    confidences = random.random(cases)
    right = random.random(cases) < WORLDS[world](confidences)
    return list(map(Outcome, confidences.tolist(), right.tolist()))


def thresholds(world, guide, trial, runs):
    random = np.random.default_rng(28)
    draws = ((draw(random, world, guide), draw(random, world, trial)) for _ in range(runs))
    return [certify(*parts, 0.9).threshold for parts in draws]


@pytest.fixture
def no_advice(monkeypatch):
    """It is most of the work where no threshold passes."""
    monkeypatch.setattr("pharia_host.datasets.guarantee._needed", lambda *_: None)


@pytest.mark.parametrize("world", WORLDS)
def test_a_threshold_misses_its_target_in_at_most_a_tenth_of_runs(world, no_advice):
    found = thresholds(world, 60, 240, 400)
    missed = [t for t in found if t is not None and WORLDS[world](GRID[t <= GRID]).mean() < 0.9]
    assert len(missed) <= 40


def test_the_search_accepts_most_of_what_the_best_threshold_would(no_advice):
    best = 0.5**0.5  # The share that is right 90% of the time in this world.
    accepted = [0 if t is None else 1 - t for t in thresholds("honest", 600, 300, 60)]
    assert np.mean(accepted) > 0.7 * best


@pytest.mark.parametrize("seed", range(10))
def test_mapie_passes_the_same_thresholds(seed):
    random = np.random.default_rng(seed)
    guide, trial = draw(random, "honest", 200), draw(random, "honest", 400)
    confidences, right = np.array(trial).T
    steps = np.array(_sequence(guide, len(trial), 0.9))
    accepted = confidences >= steps[:, None]
    cases, errors = accepted.sum(1), (accepted * (1 - right)).sum(1)
    # A hair less, since MAPIE rounds a risk times its cases up: 10.000000000000009 errors are 11.
    risks = np.maximum(errors - 1e-9, 0) / cases
    p_values = compute_hoeffding_bentkus_p_value(risks, cases, 0.1, binary=True)[:, 0]
    passed = steps[FWERFixedSequenceTesting().run(p_values, 0.1)]
    assert certify(guide, trial, 0.9).threshold == min(passed, default=None)


@pytest.mark.parametrize(("cases", "errors"), [(0, 0), (5, 5), (22, 0), (152, 10), (20_000, 1950)])
def test_the_p_value_is_the_binomial_tail(cases, errors):
    assert p_value(cases, errors, 0.9) == pytest.approx(binom.cdf(errors, cases, 0.1))


@pytest.mark.parametrize(
    ("target", "errors", "cases"),
    [(0.9, 0, 22), (0.9, 2, 52), (0.9, 10, 152), (0.95, 0, 45), (0.95, 2, 105), (0.95, 10, 306)],
)
def test_the_manuals_counts_are_the_fewest_that_pass(target, errors, cases):
    trial = [Outcome(1, number >= errors) for number in range(cases)]
    assert certify([Outcome(1, True)], trial, target).threshold == 1
    short = certify([Outcome(1, True)], trial[:-1], target)
    assert short.threshold is None
    assert cases <= short.needed < 1.3 * cases


def test_more_cases_are_not_promised_to_help_a_skill_that_is_too_often_wrong():
    outcomes = [Outcome(n / 300, n % 2 == 0) for n in range(300)] + [Outcome(None, False)] * 9
    found = certify(outcomes[::3], outcomes[1::3], 0.9)
    assert (found.threshold, found.needed) == (None, None)


def test_calibration_recovers_how_overconfident_a_model_is():
    random = np.random.default_rng(1)
    logits = random.normal(3, 3, 5000)
    right = random.random(5000) < 1 / (1 + np.exp(1 - 0.5 * logits))
    line = calibrate(map(Outcome, 1 / (1 + np.exp(-logits)), right))
    assert line == pytest.approx((0.5, -1), abs=0.1)


@pytest.mark.parametrize(
    "outcomes", [[], [(1, True)] * 9, [(0, False)], [(0.9, False), (0.1, True)] * 50]
)
def test_calibration_never_reverses_the_order_of_answers(outcomes):
    slope, intercept = calibrate(outcomes)
    assert slope > 0
    assert np.isfinite(intercept)


def test_texts_that_differ_by_case_or_spacing_are_one_case():
    texts = ["Top up  failed", " top\u00a0UP failed\n", "Topup failed", "Top up worked"]
    assert sorted(distinct(texts, lambda text: likeness({"text": text}))) == [texts[0], texts[3]]
