"""The choice between methods, with a learner whose methods are right by a seeded chance."""

import random
from statistics import fmean
from types import SimpleNamespace

import pytest

from pharia_host.datasets.labelling import LabelledRequest
from pharia_host.datasets.methods import Prediction
from pharia_host.datasets.selection import Split, learn
from pharia_host.datasets.tune_rendering import basis
from pharia_host.tuning.confidence import Calibration, Curve
from pharia_host.tuning.format import TunedCall
from pharia_host.tuning.signature import signature_of
from pharia_skill.csi import DecisionRequest, YesNo

pytestmark = pytest.mark.anyio

QUESTIONS = {"a": YesNo("A?"), "b": YesNo("B?")}


def cases(number, by_teacher=False, first=0):
    return [
        LabelledRequest(
            SimpleNamespace(written=SimpleNamespace(input=n)),
            DecisionRequest("default", str(n), QUESTIONS),
            {"/a": "true", "/b": "true"},
            by_teacher,
        )
        for n in range(first, first + number)
    ]


class Guesser:
    only_choices = True
    signature = signature_of(DecisionRequest("default", "", QUESTIONS))

    def __init__(self, chances, seed=0):
        """`chances` has, for each method, how often each field is right."""
        self.chances, self.random, self.fits, self.asked = chances, random.Random(seed), {}, []
        self.labelled = list(chances["none"])
        fields = dict.fromkeys(self.labelled, Curve())
        self.untuned = TunedCall(self.signature, calibration=Calibration(fields=fields))

    def at_once(self):
        return 1

    async def fit(self, method, learnt):
        tuned = TunedCall(self.signature, adapter=method.encode())
        self.fits[tuned] = set(learnt)
        return tuned

    async def predict(self, tuned, case):
        assert case not in self.fits[tuned]
        self.asked.append((method := tuned.adapter.decode(), case))
        right = {at: self.random.random() < p for at, p in self.chances[method].items()}
        return Prediction(right, {at: self.random.uniform(0.5, 1) for at in right})


async def test_the_figure_is_not_raised_by_choosing_the_luckiest_of_equal_methods():
    methods = ["head", "examples", "third", "fourth"]
    split, figures = Split.of(cases(20), None), []
    for seed in range(100):
        learner = Guesser({name: {"/a": 0.5} for name in ["none", *methods]}, seed)
        figures.append((await learn(learner, split, methods, None))[1].accuracy.value)
    # The best of five would score 0.63.
    assert fmean(figures) == pytest.approx(0.5, abs=0.04)


async def test_the_report_says_when_its_figure_mixes_two_methods():
    split = Split.of(cases(20), None)

    class Halved(Guesser):
        async def predict(self, tuned, case):
            is_good = (case in split.judges[::2]) == (tuned.adapter == b"head")
            return Prediction({"/a": is_good}, {"/a": 0.7})

    _, report = await learn(Halved({"none": {"/a": 0}}), split, ["head"], None)
    assert (report.accuracy.value, report.tried["head"].value) == (0, 0.5)
    assert f"`{report.rival}` on the other" in basis(report, None)[1]
    clear = Guesser({"none": {"/a": 0}, "head": {"/a": 1}})
    assert (await learn(clear, split, ["head"], None))[1].rival is None


async def test_a_slow_method_is_dropped_once_it_is_clearly_behind():
    learner = Guesser({"none": {"/a": 0.5}, "head": {"/a": 0.9}, "examples": {"/a": 0.5}})
    tuned, report = await learn(learner, Split.of(cases(500), None), ["head", "examples"], None)
    assert (tuned.adapter, report.accuracy.cases) == (b"head", 500)
    assert report.tried["examples"].cases < 30


@pytest.mark.parametrize("method", ["head", "adapter"])
async def test_the_cases_that_test_thresholds_serve_for_nothing_else(method):
    learner = Guesser({"none": {"/a": 0.3, "/b": 0.3}, method: {"/a": 0.995, "/b": 0.6}})
    split = Split.of(cases(300) + cases(400, by_teacher=True), 0.9)
    assert (len(split.trial), len(split.judges), len(split.extra)) == (100, 200, 100)
    tuned, report = await learn(learner, split, [method], 0.9)
    assert not any(learnt & set(split.trial) for learnt in learner.fits.values())
    assert [case for _, case in learner.asked[-100:]] == split.trial
    assert not any(case in split.trial or case.by_teacher for _, case in learner.asked[:-100])
    verdict = tuned.calibration.judge({"/a": 0.99, "/b": 0.99})
    assert (verdict.sure, verdict.unsure) == (False, ["/b"])
    assert verdict.confidence["/b"] == pytest.approx(0.6, abs=0.2)
    assert report.fields["a"].guarantee.accepted > 80
