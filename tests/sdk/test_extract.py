import json
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Annotated, NotRequired, TypedDict

import pytest
from pydantic import BaseModel, Field, create_model, field_validator

from pharia_skill import ChatParams, CsiError, FinishReason, Message, Quote, TokenUsage, ToolCall
from pharia_skill.csi.inference import Assessment
from pharia_skill.testing import MessageRecorder, RecordingCsi, ReplayCsi, ScriptedCsi, StubCsi


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def _is_even(cls, number):
        if number % 2:
            raise ValueError("it must be even")
        return number


def test_the_class_is_the_response_format():
    csi = ScriptedCsi('{"number": 2}')
    assert csi.extract("default", [], Even, ChatParams(max_tokens=9)) == Even(number=2)
    params = csi.requests[0].params
    assert params.response_format.schema["properties"]["number"]["type"] == "integer"
    assert params.max_tokens == 9


def test_a_validators_objection_is_shown_to_the_model():
    csi, messages = ScriptedCsi('{"number": 3}', Even(number=4)), [Message.user("A number?")]
    assert csi.extract("default", messages, Even).number == 4
    _, rejected, objection = csi.requests[1].messages
    assert rejected == Message.assistant('{"number": 3}')
    assert "number: Value error, it must be even" in objection.content
    assert len(messages) == 1


def test_attempts_are_bounded():
    with pytest.raises(CsiError, match=r"No valid Even in 2 attempts.*must be even"):
        ScriptedCsi(*['{"number": 3}'] * 2).extract("default", [], Even, max_attempts=2)


def test_a_reply_that_was_cut_off_is_never_an_instance():
    with pytest.raises(CsiError, match="Raise max_tokens"):
        ScriptedCsi(['{"number": 2}', FinishReason.LENGTH]).extract("default", [], Even)


@pytest.mark.parametrize("output", [Even(number=2), "Even", BaseModel, type("Opaque", (), {})])
def test_the_output_must_be_a_type_that_pydantic_reads(output):
    with pytest.raises(TypeError, match="BaseModel, a dataclass"):
        ScriptedCsi().extract("default", [], output)


@dataclass
class Point:
    x: int


class Inner(TypedDict, total=False):
    x: int


class Outer(TypedDict):
    inner: list[Inner] | None
    note: NotRequired[str]


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (list[Even], '[{"number": 2}]', [Even(number=2)]),
        (list[str], '["a"]', ["a"]),
        (Point, '{"x": 1}', Point(1)),
        (Point | None, "null", None),
        (Outer, '{"inner": [{"x": "1"}, {}]}', {"inner": [{"x": 1}, {}]}),
        (list[Inner], '[{"x": 1}]', [{"x": 1}]),
    ],
)
def test_lists_dataclasses_and_typed_dicts_are_outputs(output, text, value):
    assert ScriptedCsi(text).extract("default", [], output) == value


class Order(BaseModel):
    item: Quote
    city: Quote | None = None
    extras: list[Quote] = []


def place(quote):
    return quote.source, quote.start, quote.end


def test_a_quote_knows_its_place_among_the_users_and_the_tools_messages():
    messages = [Message.system("art"), Message.user("🎉 party art"), Message.tool("東京\n都", "1")]
    csi = ScriptedCsi(json.dumps({"item": "art", "city": "京\n都", "extras": ["party"]}))
    order = csi.extract("default", messages, Order)
    assert [place(q) for q in (order.item, order.city, *order.extras)] == [
        (0, 8, 11),
        (1, 1, 4),
        (0, 2, 7),
    ]
    schema = csi.requests[0].params.response_format.schema
    assert schema["properties"]["item"] == {"type": "string", "format": "quote", "title": "Item"}


@pytest.mark.parametrize(
    ("source", "cities", "starts"),
    [
        ("From Oslo we sailed to Kiel and back to Oslo.", ["Oslo", "Kiel", "Oslo"], [5, 23, 40]),
        ("Oslo, Osloer, Oslo", ["Oslo"] * 3, [0, 14, 0]),
        ("東京、そして東京へ", ["東京"] * 2, [0, 6]),
    ],
)
def test_each_repeat_of_a_quote_has_its_own_place(source, cities, starts):
    order = ScriptedCsi(json.dumps({"item": source, "extras": cities})).extract(
        "default", [Message.user(source)], Order
    )
    assert [city.start for city in order.extras] == starts


def test_a_branch_of_a_union_that_loses_takes_no_place():
    class Stop(BaseModel):
        city: Quote

    class Stay(BaseModel):
        city: Quote
        nights: int

    class Trip(BaseModel):
        legs: list[Stop | Stay]

    csi = ScriptedCsi('{"legs": [{"city": "Bern", "nights": 2}, {"city": "Bern"}]}')
    trip = csi.extract("default", [], Trip, source=["Bern", "in Bern"])
    assert [place(leg.city) for leg in trip.legs] == [(0, 0, 4), (1, 3, 7)]


def test_a_quote_keeps_its_place_in_another_model_and_is_plain_in_json():
    order = ScriptedCsi('{"item": "b"}').extract("default", [], Order, source=["a", "a b"])
    assert place(Order(item=order.item).item) == (1, 2, 3)
    assert place(order.model_copy(deep=True).item) == (1, 2, 3)
    assert order.model_dump_json() == '{"item":"b","city":null,"extras":[]}'
    assert place(Order(item="b").item) == (None, None, None)
    with pytest.raises(ValueError, match="cannot be empty"):
        Order(item="")


def test_a_quote_may_have_a_pattern_and_a_length():
    class Ticket(BaseModel):
        id: Annotated[Quote, Field(pattern="^A-[0-9]+$"), Quote]
        loose: Quote = Field(pattern="^A")
        short: Quote = Field(max_length=3)

    csi = ScriptedCsi('{"id": "A-7", "loose": "A", "short": "is"}')
    ticket = csi.extract("default", [], Ticket, source="It is A-7.")
    assert (place(ticket.id), place(ticket.short)) == ((0, 6, 9), (0, 3, 5))
    fields = csi.requests[0].params.response_format.schema["properties"].values()
    assert [(f["format"], f.get("pattern"), f.get("maxLength")) for f in fields] == [
        ("quote", "^A-[0-9]+$", None),
        ("quote", "^A", None),
        ("quote", None, 3),
    ]


def test_examples_are_past_turns_that_cannot_be_quoted():
    csi = ScriptedCsi('{"item": "Öl"}', '{"item": "rejected"}', '{"item": "lamps"}')
    messages = [Message.system("Read orders."), Message.user("3 lamps")]
    order = csi.extract("default", messages, Order, examples=[("Öl!", Order(item="Öl"))])
    assert order.item == "lamps"
    assert csi.requests[0].messages == [
        messages[0],
        Message.user("Öl!"),
        Message.assistant('{"item": "Öl", "city": null, "extras": []}'),
        messages[1],
    ]
    assert [request.params.sources for request in csi.requests] == [["3 lamps"]] * 3
    assert "word for word" in csi.requests[1].messages[-1].content


def test_an_example_is_shown_under_the_names_that_the_class_reads():
    class Named(BaseModel):
        a: int = Field(serialization_alias="out")

    csi = ScriptedCsi('{"a": 2}')
    csi.extract("default", [], Named, examples=[("one", Named(a=1))])
    assert csi.requests[0].messages[1].content == '{"a": 1}'


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"examples": [("three", {"number": 3})]}, "no valid Even: number"),
        ({"examples": ["two"]}, "a pair of a text and its answer"),
        ({"on_limit": "stop"}, "on_limit must be 'close'"),
    ],
)
def test_a_wrong_option_is_named(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ScriptedCsi().extract("default", [], Even, **options)


def test_a_tools_quote_is_found_in_the_conversation():
    places = []

    def cancel(order: Quote) -> str:
        places.append(place(order))
        return "done"

    calls = [ToolCall("1", "cancel", {"order": "A-8"}), ToolCall("2", "cancel", {"order": "A-7"})]
    messages = [Message.user("Cancel A-7")]
    ScriptedCsi(calls, "ok").chat("default", messages, tools=[cancel])
    assert places == [(0, 7, 10)]
    assert "word for word" in messages[2].content


def test_the_details_are_the_last_attempts_and_the_usage_is_that_of_all():
    csi = ScriptedCsi('{"number": 3}', ['{"number": 4}', Assessment({"/number": 0.5}, ["/number"])])
    result = csi.extract_detailed("default", [], Even, on_limit="close")
    assert (result.value.number, result.usage) == (4, TokenUsage(0, 3))
    assert (result.confidence, result.closed) == ({"/number": 0.5}, ["/number"])
    assert (csi.requests[0].params.confidence, csi.requests[0].params.on_limit) == (True, "close")


def test_a_stream_grows_and_never_shows_half_a_number_or_escape():
    text = '{"a": "x\\n\\ud83e\\udd80", "b": [-12.5e1, true]}'
    stream = ScriptedCsi(list(text)).extract_stream("default", [], dict)
    assert list(stream) == [
        {},
        *({"a": value} for value in ("", "x", "x\n", "x\n🦀")),
        *({"a": "x\n🦀", "b": value} for value in ([], [-125.0], [-125.0, True])),
    ]
    assert stream.value == json.loads(text)


def test_a_stream_starts_over_after_an_objection_and_is_forwarded():
    def stream():
        replies = (['{"number": 3', "}"], ['{"number"', ": 4}"])
        return ScriptedCsi(*replies).extract_stream("default", [], Even)

    assert list(stream()) == [{"number": 3}, {}, {"number": 4}]
    assert stream().value == Even(number=4)
    writer = MessageRecorder()
    writer.forward_extraction(stream())
    assert [(m.content, m.payload) for m in writer.messages()] == [
        ('{"number": 3}', None),
        ('{"number": 4}', Even(number=4)),
    ]


def test_a_stream_that_was_closed_has_no_value():
    with ScriptedCsi(["{", '"number": 2}']).extract_stream("default", [], Even) as stream:
        assert next(iter(stream)) == {}
    with pytest.raises(CsiError, match="closed"):
        _ = stream.value


def test_every_form_works_on_the_stub_and_replays(tmp_path):
    def extract(csi):
        asked = ("default", [Message.user('{"item": "item"}')], Order)
        forms = csi.extract_detailed(*asked), csi.extract_stream(*asked)
        return [place(order.item) for order in (csi.extract(*asked), *(f.value for f in forms))]

    recording = RecordingCsi(StubCsi())
    assert extract(recording) == [(0, 2, 6)] * 3
    recording.save(tmp_path / "calls.json")
    assert extract(ReplayCsi(tmp_path / "calls.json")) == [(0, 2, 6)] * 3


def test_a_recording_with_pydantics_own_schema_replays_until_a_field_changes(tmp_path):
    bill = create_model("Bill", total=Decimal, at=datetime)
    recording = RecordingCsi(ScriptedCsi('{"total": 1.5, "at": "2026-03-04T09:30:00Z"}'))
    recorded = recording.extract("default", [], bill)
    recording.save(path := tmp_path / "calls.json")
    stored = json.loads(path.read_text())
    params = stored["calls"][0]["request"][0]["params"]
    params["response_format"]["json_schema"]["schema"] = bill.model_json_schema()
    del params["sources"], params["on_limit"], params["confidence"]
    path.write_text(json.dumps(stored))
    assert ReplayCsi(path).extract("default", [], bill) == recorded
    with pytest.raises(AssertionError, match="sum"):
        ReplayCsi(path).extract("default", [], create_model("Bill", sum=Decimal, at=datetime))
