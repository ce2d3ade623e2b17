import itertools
import json
import random
from datetime import datetime
from decimal import Decimal
from types import SimpleNamespace
from typing import Literal

import pytest
from pydantic import BaseModel, create_model

from pharia_host.datasets.callee import SkillIdentity
from pharia_host.datasets.metrics import evaluate, mcnemar_p, wilson_interval
from pharia_host.datasets.rendering import as_html, as_text
from pharia_host.datasets.report import Baseline, EvalReport
from pharia_host.datasets.scoring import Comparer, Judge, Scorer, Tolerance
from pharia_host.errors import InvalidRequest
from pharia_skill.csi.numerals import loads
from pharia_skill.csi.subschemas import SchemaPlace
from pharia_skill.definition import Definition
from tests.api.playground.conftest import browser as browser
from tests.datasets.conftest import lines, place


class Item(BaseModel):
    name: str
    count: int


class Verdict(BaseModel):
    team: Literal["a", "b"] | None
    tags: list[str]
    price: float
    item: Item


@pytest.fixture
def report(dataset, notes):
    """Of (expected, output) pairs. An output of `None` is a failed call."""

    def make(pairs, baseline=None, inputs=None, scorer=None, target=None):
        inputs = inputs or range(len(pairs))
        cases = [{"input": i, "expected": pair[0]} for i, pair in zip(inputs, pairs, strict=True)]
        rows = dataset(lines(cases), None, Verdict, "cases.jsonl", free_labels=bool(scorer))
        results = [{"output": output} if output else {"error": "broke"} for _, output in pairs]
        callee = SimpleNamespace(name="it", identity=SkillIdentity("", {}))
        judge = Judge(place(Verdict, "serialization"), Comparer(), notes.append, scorer)
        return evaluate(callee, rows, results, judge, baseline, 1, target)

    return make


@pytest.mark.parametrize(("right", "cases"), [(27, 30), (1, 29), (81, 263), (0, 20), (20, 20)])
def test_an_intervals_ends_are_where_the_score_test_just_rejects(right, cases):
    low, high = wilson_interval(right, cases)
    assert 0 <= low <= right / cases <= high <= 1
    for end in {low, high} - {right / cases}:
        z = abs(right - cases * end) / (cases * end * (1 - end)) ** 0.5
        assert z == pytest.approx(1.959964)


def test_the_p_value_is_the_share_of_coin_tosses_that_are_as_uneven():
    for better, worse in itertools.product(range(7), repeat=2):
        tosses = list(itertools.product((1, -1), repeat=better + worse))
        uneven = sum(abs(sum(toss)) >= abs(better - worse) for toss in tosses)
        assert mcnemar_p(better, worse) == uneven / len(tosses)
    # By the normal approximation, z = 199 / 141.4.
    assert mcnemar_p(10_100, 9_900) == pytest.approx(0.159, abs=0.001)


CENT, PERCENT = Tolerance(Decimal("0.01")), Tolerance(Decimal("0.01"), relative=True)


@pytest.mark.parametrize(
    ("kind", "expected", "got", "tolerances", "equal"),
    [
        (str, "Cafe\u0301 ", "Café", {}, True),
        (str, "café", "Café", {}, False),
        (str, "007", "7", {}, False),
        (str, "12345", "12346", {"": PERCENT}, False),
        (float, 0.3, 0.1 + 0.2, {}, True),
        (float, 1.0, 1.01, {}, False),
        (float, 1.0, 1.01, {"": CENT}, True),
        (float, 1.0, 1.0101, {"": CENT}, False),
        (float, -200, -202.0, {"": CENT, "it": PERCENT}, True),
        (float | None, 0, None, {"": CENT}, False),
        (int, 10**20, 10**20 + 1, {}, False),
        (int, True, 1, {}, False),
        (str, "3.10", "3.1", {}, False),
        (str, "3.10", "3.1", {"it": CENT}, True),
        (Decimal, "3.10", "3.1", {}, True),
        (Decimal, 1299.5, "1299.50", {}, True),
        (Decimal, "19.9", "19.91", {"it": CENT}, True),
        (Literal[100, 101], 100, 101, {"": PERCENT}, False),
        (Literal["a"], "A", "a", {}, True),
        (datetime, "2030-01-01T12:00:00+01:00", "2030-01-01T11:00:00Z", {}, True),
        (list[str], ["a", "b"], ["b", "a"], {}, True),
        (list[str], ["a", "a", "b"], ["a", "b", "b"], {}, False),
        (tuple[int, int], [1, 2], [2, 1], {}, False),
        (dict[str, int], {"a": 1}, {"a": 1, "b": 2}, {}, False),
        (list[Item], [{"name": "a"}], [{"name": "a", "count": 2}], {}, True),
    ],
)
def test_a_value_is_compared_by_its_type(kind, expected, got, tolerances, equal):
    model = create_model("Output", it=kind)
    schema = Definition("function", print, model, model).metadata["output_schema"]
    field = SchemaPlace.of(schema).member("it")
    assert Comparer(tolerances).equal(expected, got, field, "it") is equal


def test_lists_share_as_many_items_as_the_best_of_all_pairings():
    comparer, seeded = Comparer({"": Tolerance(Decimal(1))}), random.Random(1)
    for _ in range(100):
        expected, got = ([seeded.randrange(7) for _ in range(5)] for _ in "ab")
        best = max(
            sum(abs(a - b) <= 1 for a, b in zip(expected, order, strict=True))
            for order in itertools.permutations(got)
        )
        assert comparer.shared(expected, got, place(None), "it") == best


def test_each_field_is_scored_on_the_cases_that_name_it_and_a_failed_call_is_wrong(report):
    scored = report(
        [
            ({"team": "a", "tags": ["x", "y"]}, {"team": "a", "tags": ["y", "x"], "price": 9}),
            ({"team": "a", "tags": ["x"], "price": 2}, {"team": "b", "tags": [*"xyz"], "price": 5}),
            ({"team": None, "tags": ["x", "y", "z"]}, None),
            ({"price": 1, "item": {"name": "n"}}, {"price": 1, "item": {"name": "n", "count": 1}}),
            ({"taem": "a"}, None),
        ]
    )
    saved = json.loads(scored.model_dump_json())
    assert (saved["version"], saved["score"]) == (1, 2 / 5)
    assert [case["right"] for case in saved["cases"]] == [True, False, False, True, False]
    fields = saved["fields"]
    assert {name: (f["right"], f["cases"]) for name, f in fields.items()} == {
        "team": (1, 3),
        "tags": (1, 3),
        "price": (1, 2),
        "item.name": (1, 1),
    }
    assert fields["team"]["confusion"] == {"a": {"a": 1, "b": 1}, "null": {"(failed)": 1}}
    assert (fields["tags"]["precision"], fields["tags"]["recall"]) == (3 / 5, 3 / 6)
    assert fields["price"]["mean_error"] == 1.5
    assert 'team: expected "a", got "b"' in as_text(scored)
    assert EvalReport.model_validate(saved).score == scored.score


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("*", lambda team, p: {"confidence": p}),
        ("team", lambda team, p: {"confidence": {"/team": p, "/teams": 0}}),
        ("team", lambda team, p: {"team_confidence": p}),
        ("team", lambda team, p: {"probabilities": {"a": 0, "b": 0, team: p}}),
    ],
)
def test_a_threshold_accepts_the_cases_that_reach_it(report, name, spell):
    answers = [("a", 0.95), ("a", 0.8), ("b", 0.8), ("b", 0.3)]
    pairs = [({"team": "a"}, {"team": team, **spell(team, p)}) for team, p in answers]
    (table,) = report([*pairs, ({"team": "a"}, None)]).thresholds.items()
    rows = {row.threshold: (row.accepted, row.right) for row in table[1]}
    assert table[0] == name
    assert [rows[t] for t in (0, 0.8, 0.9, 0.99)] == [(0.8, 0.5), (0.6, 2 / 3), (0.2, 1), (0, None)]


def test_a_target_gets_a_threshold_that_leaves_out_the_wrong_answers(report):
    pairs = [
        ({"team": "a"}, {"team": "ab"[n < 80], "team_confidence": n / 200}) for n in range(200)
    ]
    scores = report(pairs, target=0.9)
    found = scores.guarantees["team"]
    assert (found.cases, 0.33 < found.threshold < 0.5) == (160, True)
    for page in (as_text(scores), as_html(scores)):
        assert f"90% of the answers are right from a confidence of {found.threshold}." in page


def test_copies_of_a_case_prove_nothing(report):
    inputs = [spell(f"Case {n}") for n in range(10) for spell in (str, str.upper, " {}  ".format)]
    scores = report(
        [({"team": "a"}, {"team": "a", "confidence": 1})] * 300, None, inputs * 10, target=0.9
    )
    found = scores.guarantees["*"]
    assert (found.threshold, found.cases, found.needed) == (None, 8, 28)
    assert "too few cases to prove 90%. It takes about 28" in as_text(scores)


def test_cases_pair_with_a_baseline_by_what_they_say(report, tmp_path):
    right, wrong = ({"team": "a"}, {"team": "a"}), ({"team": "a"}, {"team": "b"})
    path = tmp_path / "before.json"
    path.write_text(report([wrong] + [right] * 8).model_dump_json(), "utf-8-sig")
    before = Baseline.read(path)
    moved = report([right, wrong, right, right], before, inputs=["new", 3, 0, 5])
    assert (moved.baseline.cases, moved.baseline.better, moved.baseline.worse) == (3, [3], [2])
    assert "1 better and 1 worse. That could be chance (p = 1)." in as_text(moved)
    lost = report([wrong] * 7 + [right] * 2, before)
    assert "From 88.9% to 22.2%: 0 better and 6 worse. That loss is unlikely" in as_text(lost)
    assert "(p = 0.031)" in as_html(lost)


@pytest.mark.parametrize(
    ("text", "cause"), [("", "no report"), ('{"version": 1}', "cases"), ('{"version": 2}', "n 2")]
)
def test_another_file_is_no_baseline(tmp_path, text, cause):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(InvalidRequest, match=cause):
        Baseline.read(tmp_path / "r.json")


def test_a_scorer_replaces_a_verdict_or_adds_one(report):
    def score(input, expected, output):
        return {"team": True, "share": output["price"] / expected["most"]}

    case = {"team": "a", "most": 4}
    pairs = [(case, {"team": "b", "price": 4}), (case, {"team": "b", "price": 2}), (case, None)]
    scored = report(pairs, scorer=Scorer("score", score))
    assert [case.right for case in scored.cases] == [True, False, False]
    assert (scored.fields["team"].right, scored.fields["share"].mean) == (2, 0.5)
    with pytest.raises(InvalidRequest, match="row 1, the scorer returned None"):
        report(pairs, scorer=Scorer("score", lambda *case: None))


HOSTILE = "</pre></summary><img src=x onerror=alert(1)>\x1b[2J{{ 7 * 7 }}" + "W" * 300


def test_a_cases_text_does_not_steer_the_terminal(report):
    assert "\x1b" not in as_text(report([({"team": HOSTILE}, {"team": "a"})], inputs=[HOSTILE]))


@pytest.mark.services
def test_the_page_fits_a_phone_loads_nothing_and_keeps_text_as_text(report, browser):
    pairs = [({"team": team}, {"team": "a", "confidence": 0.5}) for team in ("a", HOSTILE)]
    page = browser.new_page(viewport={"width": 360, "height": 700})
    requests = []
    page.on("request", requests.append)
    page.set_content(as_html(report(pairs, inputs=["plain", HOSTILE])))
    page.click("#row-2 summary")
    assert "<img src=x onerror=alert(1)>" in page.inner_text("#row-2 pre")
    assert (page.locator("img, script").count(), requests) == (0, [])
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.check("#only-wrong")
    assert [page.is_visible(f"#row-{row}") for row in (1, 2)] == [False, True]


def test_a_tiny_confidence_counts_like_any_other(report):
    output = loads('{"tags": ["x", "y"], "confidence": {"/tags/0": 0.9, "/tags/1": 1e-7}}')
    (case,) = report([({"tags": ["x", "y"]}, output)]).cases
    assert case.confidence == {"tags": 0.0000001}
