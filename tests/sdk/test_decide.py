from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel

from pharia_skill import Choice, Score, YesNo
from pharia_skill.testing import ScriptedCsi, StubCsi


class Team(Enum):
    BILLING = "billing"
    OTHER = 2


def test_a_choice_is_made_from_an_enum_a_literal_a_list_or_descriptions():
    assert Choice("?", Team).criteria == {"billing": None, "OTHER": None}
    assert Choice("?", Literal["a", 3]).picks == ["a", 3]
    assert Choice("?", {Team.OTHER: "the rest", Team.BILLING: None}).criteria["OTHER"] == "the rest"


def test_answers_are_typed_by_their_questions():
    class Ticket(BaseModel):
        text: str

    questions = {
        "team": Choice("Who?", Team),
        "urgent": YesNo("Urgent?"),
        "anger": Score("How angry?", ["calm", "cross", "furious"]),
    }
    csi = ScriptedCsi({"team": Team.OTHER, "urgent": {True: 0.75, False: 0.25}, "anger": 2})
    decision = csi.decide("default", Ticket(text="Help"), questions)
    assert decision.choice("team").choice is Team.OTHER
    assert decision.choice("team").confidence == 1
    assert decision.yes_no("urgent").probability == 0.75
    assert decision["urgent"]
    assert decision.score("anger").score == 2
    assert csi.requests[0].state == {"text": "Help"}
    with pytest.raises(TypeError, match="'team' has a ChoiceAnswer"):
        decision.score("team")


def test_a_single_question_gets_its_answer():
    assert not ScriptedCsi(False).decide("default", "text", YesNo("Spam?"))


def test_score_and_confidence_follow_the_published_formulas():
    answer = Score("?", ["a", "b", "c"]).answer([0.25428, 0.32650, 0.41923])
    assert (answer.score, answer.confidence) == pytest.approx((1.16495, 0.01867), abs=2e-5)
    assert answer.choice == 2


def test_a_tie_goes_to_the_earlier_option():
    answer = StubCsi().decide("default", "text", Choice("?", ["z", "a"]))
    assert (answer.choice, answer.confidence) == ("z", 0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Choice("?", ["a"]), "2 to 255 options"),
        (lambda: Choice("?", range(256)), "2 to 255 options"),
        (lambda: Choice("?", "ab"), "not one string"),
        (lambda: Choice("?", [1, "1"]), "distinct"),
        (lambda: Choice("?", ["a", " "]), "not empty"),
        (lambda: Score("?", list("abcdefghijk")), "2 to 10 levels"),
        (lambda: YesNo(" "), "instructions"),
        (lambda: StubCsi().decide("default", "text", {}), "at least one"),
        (lambda: StubCsi().decide("default", 3, YesNo("?")), "the state must be"),
    ],
)
def test_an_invalid_question_says_why(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
