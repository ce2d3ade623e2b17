from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel, create_model

from pharia_host.tuning.signature import signature_of, text_of
from pharia_skill.csi import ChatRequest, Choice, Message, YesNo
from pharia_skill.testing import ScriptedCsi
from tests.tuning.tunings import TEAMS, Route, deciding, extracting, extraction


class Mood(Enum):
    CALM = "calm"
    ANGRY = "angry"


class Ticket(BaseModel):
    mood: Mood
    team: Literal["a", "b"] | None
    urgent: bool
    summary: str
    tags: list[Mood]
    open_ended: Literal["a"] | str


def test_only_fields_that_list_all_their_values_are_choices():
    choices = extracting(Ticket).choices
    assert {at: [option.value for option in options] for at, options in choices.items()} == {
        "/mood": ["calm", "angry"],
        "/team": ["a", "b", None],
        "/urgent": [False, True],
    }
    assert list(extracting(Mood).choices) == [""]


def test_a_call_is_the_same_for_any_text_and_another_for_another_alias():
    asked = signature_of(extraction(Route, messages=[Message.user("other")]))
    assert asked.key == extracting(Route).key != signature_of(extraction(Route, "large")).key
    assert signature_of(ChatRequest("default", [Message.user("Hi")])) is None


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        (extracting(Route), extracting(create_model("Route", queue=(str, ...))), True),
        (extracting(Route), extracting(create_model("Renamed", team=(str, ...))), True),
        (extracting(Route), extracting(Ticket), False),
        (extracting(list[Route]), extracting(list[Ticket]), False),
        (extracting(Literal["a", "b"]), extracting(Literal["a", "b", "c"]), True),
        (deciding(team=Choice("Who?", TEAMS)), deciding(team=Choice("Which?", ["x", "y"])), True),
        (deciding(question=Choice("Who?", TEAMS)), deciding(question=Choice("Eh?", TEAMS)), True),
        (deciding(question=YesNo("Urgent?")), deciding(question=YesNo("Spam?")), False),
    ],
)
def test_an_edited_call_is_told_from_another_call(one, other, alike):
    assert one.resembles(other) == other.resembles(one) == alike


def test_a_requests_text_has_no_instructions_examples_or_objections():
    csi = ScriptedCsi('{"team": "nobody"}', '{"team": "billing"}')
    messages = [Message.system("Route it."), Message.user("my invoice")]
    csi.extract("default", messages, Route, examples=[("my parcel", {"team": "shipping"})])
    assert [text_of(request) for request in csi.requests] == ["my invoice"] * 2


@pytest.mark.parametrize("name", ["Spare_part", "Spare-part"])
def test_no_class_is_taken_for_a_part_of_a_long_document(name):
    assert extracting(create_model(name, __base__=Route)).name == "Spare_part"


def test_a_conversation_counts_whole():
    turns = [Message.user("It broke."), Message.assistant("What did?"), Message.user("The lamp.")]
    assert text_of(extraction(Route, messages=turns)) == "It broke.\n\nWhat did?\n\nThe lamp."
