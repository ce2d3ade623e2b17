"""A JSON number reaches a `Decimal` or an `int` with all its digits."""

import copy
import pickle
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field
from pydantic_core import to_json

from pharia_host.config.limits import Limits
from pharia_host.json_text import parse_json
from pharia_skill import ChatParams, Message, ToolCall, needs_approval
from pharia_skill.csi import wire
from pharia_skill.csi.functions import FunctionTool
from pharia_skill.csi.inference import ToolCallChunk, ToolCallEvent
from pharia_skill.csi.inference.streams import join_message
from pharia_skill.csi.numerals import as_type, loads
from pharia_skill.definition import Definition
from pharia_skill.testing import ScriptedCsi, StubCsi

TEXT = (
    '{"id":1577134800018226901.0,"sums":[12345678901234567.89,1299.50],"rate":0.10,"note":"1.50"}'
)
SUMS = ["12345678901234567.89", "1299.50"]


class Row(BaseModel):
    id: int
    amounts: list[Decimal | None] = Field(alias="sums")
    rate: float
    note: str


def is_exact(row):
    given = (row.id, list(map(str, row.amounts)), row.rate, row.note)
    return given == (1577134800018226901, SUMS, 0.1, "1.50")


def test_the_host_passes_numbers_on_as_they_were_written():
    value = parse_json(TEXT.encode(), Limits(), "It")
    for same in (value, copy.deepcopy(value), pickle.loads(pickle.dumps(value))):
        assert wire.dumps(same) == TEXT
    assert isinstance(value["rate"], float) and to_json(value["rate"]) == b"0.1"
    assert is_exact(as_type(value, Row))


def test_a_skills_input_is_exact():
    definition = Definition("function", lambda csi, row: row, Row, Row)
    assert is_exact(Row.model_validate_json(definition.run(TEXT, StubCsi()), by_name=True))


def test_an_extraction_is_exact_and_sends_its_locale():
    csi = ScriptedCsi([TEXT])
    assert is_exact(csi.extract("m", [Message.user("?")], Row, ChatParams(), locale="de_DE"))
    assert csi.requests[0].params.locale == "de_DE"


def test_a_tools_arguments_are_exact_after_the_wire():
    def book(row: Row) -> str:
        return str(is_exact(row))

    chunk = ToolCallChunk(0, "1", "book", f'{{"row": {TEXT}}}')
    sent = wire.encode(join_message([ToolCallEvent([chunk])]))
    request = wire.decode(wire.STREAMS["chat_stream"].request, {"model": "m", "messages": [sent]})
    assert FunctionTool(book)(request.messages[0].tool_calls[0].arguments).text() == "True"


def test_a_large_number_with_a_fraction_is_no_integer():
    with pytest.raises(ValueError, match="integer"):
        as_type(parse_json(b"1577134800018226901.5", Limits(), "It"), int)


def test_an_approved_call_runs_with_the_digits_that_were_shown():
    paid = []

    @needs_approval
    def pay(amount: Decimal) -> str:
        paid.append(str(amount))
        return "Paid."

    csi = ScriptedCsi(ToolCall("1", "pay", loads(f'{{"amount": {SUMS[0]}}}')), "Done.")
    messages = [Message.user("Pay it.")]
    (call,) = csi.chat("default", messages, tools=[pay]).message.tool_calls
    csi.chat("default", messages, tools=[pay], approvals={call.id: True})
    assert paid == [SUMS[0]]
