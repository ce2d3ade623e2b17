"""What a model copies as its source spells it passes the real mask, and comes out as its value."""

import datetime
import json
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from babel.dates import format_date
from babel.numbers import format_decimal
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field, NaiveDatetime, TypeAdapter

from pharia_host.constraints.written.source import Source
from pharia_host.errors import InvalidRequest, Unsatisfied
from pharia_skill import JsonSchema, Message, Tool
from pharia_skill.csi.inference import MessageAppend
from pharia_skill.csi.schemas import accepted_schema
from tests.support.checkpoints import hub_folder
from tests.support.replies import Forbidden, chat, chat_events, complete, scripted

pytestmark = pytest.mark.anyio

DATE, TIME, MOMENT = datetime.date, datetime.time, datetime.datetime
CENTS = Annotated[Decimal, Field(max_digits=8, decimal_places=2)]
ZONED = {"type": "string", "format": "time"}
AGE = Annotated[int, Field(ge=0, le=120)]
RATING = Annotated[int, Field(ge=1, le=5)]


def schema_of(**fields):
    properties = {
        name: kind if isinstance(kind, dict) else accepted_schema(TypeAdapter(kind))
        for name, kind in fields.items()
    }
    return {"type": "object", "properties": properties, "required": list(fields)}


def wanted(**fields):
    return JsonSchema("answer", schema=schema_of(**fields))


@pytest.fixture(scope="module")
def model():
    return scripted(hub_folder())


@pytest.fixture
def serve(model):
    backend, engine = model

    async def serve(source, kind, written, **params):
        engine.texts = [f'{{"v": {written}, "n": 1}}']
        reply = await chat(backend, source, response_format=wanted(v=kind, n=int), **params)
        return reply.message.content.removeprefix('{"v": ').removesuffix(', "n": 1}')

    return serve


@pytest.mark.parametrize(
    ("source", "kind", "written", "served"),
    [
        ("Total GBP 1,468.20", Decimal, '"1,468.20"', '"1468.20"'),
        ("Total GBP 1,468.20", Decimal, '"GBP 1,468.20"', '"1468.20"'),
        ("Summe 1.897,05 €", Decimal, '"1.897,05 €"', '"1897.05"'),
        ("Summe 1.897,05 €", CENTS, '"1.897,05"', '"1897.05"'),
        ("Summe 1.897,05 €", float, "1.897,05", "1897.05"),
        ("Summe 1.897,05 €", float, "1897,05", "1897.05"),
        ("Summe 1.897,05 €", float, "1,897.05", "1897.05"),
        ("Due: 1,150.00", float, "1,150.00", "1150.00"),
        ("Due: 1,150.00", float | None, "1,150.00", "1150.00"),
        ("Due: 1,150.00", int, "1,150.00", "1150"),
        ("Due: 1,150.00", CENTS, '"1,150.00"', '"1150.00"'),
        ("Due: 1,150.00", {"type": "number", "multipleOf": 0.25}, "1,150.00", "1150.00"),
        ("Due: $12.50", CENTS, '"$12.50"', '"12.50"'),
        ("Total 12 480,50 €", float, "12 480,50", "12480.50"),
        ("Total 12\u202f480,50\xa0€", Decimal, '"12\u202f480,50\xa0€"', '"12480.50"'),
        ("CHF 1'250.50", float, "1'250.50", "1250.50"),
        ("CHF 1'250.50", float, '"CHF 1 250.50"', "1250.50"),
        ("12\u202f480,50 €", float, "12 480,50", "12480.50"),
        ("Summe 1.897,05 €", CENTS, '"1,897.05"', '"1897.05"'),
        ("Summe 1.897,05 €", CENTS, '"1897,05"', '"1897.05"'),
        ("R$ 52.671,90", Decimal, '"R$ 52,671,90"', '"52671.90"'),
        ("R$ 52.671,90", float, "52.671.90", "52671.90"),
        ("₹12,34,567.00", Decimal, '"₹12,34,567.00"', '"1234567.00"'),
        ("Preis 1.200,- €", int, "1.200", "1200"),
        ("12,500 shares", int, "12,500", "12500"),
        ("1.234.567 Einwohner", int, "1.234.567", "1234567"),
        ("Loss ($1,204.10)", Decimal, '"($1,204.10)"', '"-1204.10"'),
        ("Loss $(1,204.10)", float, '"$(1,204.10)"', "-1204.10"),
        ("Loss ($1,204.10)", float, "-1,204.10", "-1204.10"),
        ("Income: ($1,204.10)", float, '"$1,204.10"', "-1204.10"),
        ("Income: ($1,204.10)", Annotated[float, Field(ge=0)], "1,204.10", "1204.10"),
        ("Fifteen Hundred Dollars\n($1,500.00)", float, '"$1,500.00"', "1500.00"),
        ("Summe 1.500,00 €", float, "1.500", "1500"),
        ("Room 007", int, "007", "7"),
        ("Pay 12.00", int, "12.00", "12"),
        ("The fee ($1,204.10) is due", float, "1,204.10", "1204.10"),
        ("15.000 Stück", int | None, '"15.000"', "15000"),
        ("Saldo 1.204,10- EUR", float, "1.204,10-", "-1204.10"),
        ("Saldo \u221212,50 €", Decimal, '"\u221212,50 €"', '"-12.50"'),
        ("1,200.50 and 3,400.00", list[float], "[1,200.50, 7, 3,400.00]", "[1200.50, 7, 3400.00]"),
        ("$1,200.00 and $300.00", Decimal, '"1,500.00"', '"1500.00"'),
        ("Am 03.04.2026", DATE, '"03.04.2026"', '"2026-04-03"'),
        ("On 12 March 2026", DATE, '"12 March 2026"', '"2026-03-12"'),
        ("On 12 March 2026", DATE, '"11 April 2026"', '"2026-04-11"'),
        ("On Thursday, March 5th, 2026", DATE, '"Thursday, March 5th, 2026"', '"2026-03-05"'),
        ("Le 1er août 2025", DATE | None, '"1er août 2025"', '"2025-08-01"'),
        ("El 9 de mayo de 2026", DATE, '"9 de mayo de 2026"', '"2026-05-09"'),
        ("от 5 марта 2026 г.", DATE, '"5 марта 2026"', '"2026-03-05"'),
        ("発行日2026年3月12日", DATE, '"2026年3月12日"', '"2026-03-12"'),
        ("Due 12-MAR-26", DATE, '"12-MAR-26"', '"2026-03-12"'),
        ("At 3:30 pm", TIME, '"3:30 pm"', '"15:30:00"'),
        ("At 12 a.m.", TIME, '"12 a.m."', '"00:00:00"'),
        ("Um 15.30 Uhr", TIME, '"15.30 Uhr"', '"15:30:00"'),
        ("À 9h05", TIME, '"9h05"', '"09:05:00"'),
        ("At 15:00 cet", TIME, '"15:00 cet"', '"15:00:00+01:00"'),
        ("At 3pm Eastern", TIME, '"3pm Eastern"', '"15:00:00"'),
        ("At 3pm Eastern", TIME, '"15:00:00-05:00"', '"15:00:00-05:00"'),
        ("At 9am UTC+5:30", ZONED, '"9am UTC+5:30"', '"09:00:00+05:30"'),
        ("March 5, 2026 at 3:30 PM", MOMENT, '"March 5, 2026 at 3:30 PM"', '"2026-03-05T15:30:00"'),
        ("5.3.2026, 9:00 CET", NaiveDatetime, '"5.3.2026, 9:00 CET"', '"2026-03-05T09:00:00"'),
        ("3pm on 5 March 2026", MOMENT, '"3pm on 5 March 2026"', '"2026-03-05T15:00:00"'),
        ("Due 5 March 2026", MOMENT, '"5 March 2026"', '"2026-03-05T00:00:00"'),
    ],
)  # fmt: skip
async def test_a_copied_spelling_is_served_as_its_value(serve, source, kind, written, served):
    assert await serve(source, kind, written) == served


@pytest.mark.parametrize(
    ("source", "kind", "written"),
    [
        ("Summe 1.897,05 €", float, "1897.05"),
        ("Summe 1.897,05 €", float, "3.142"),
        ("Summe 1.897,05 €", float, "1e-3"),
        ("Summe 1.897,05 €", Decimal, '"1.5e3"'),
        ("Summe 1.897,05 €", float | None, "null"),
        ("Summe 1.897,05 €", float | Literal["n/a"], '"n/a"'),
        ("Summe 1.897,05 €", float | str, '"1.897,05 €"'),
        ("1.000 € für ein Stück, 5,50 € Porto", int, "1"),
        ("It weighs 1,234 g and costs $2,500", float, "1.234"),
        ("It weighs 1,234 g and costs $2,500", float, "2.5"),
        ("It weighs 1.234 kg and costs $5.50", float, "1.234"),
        ('{"weight": 1.234}', float, "1.234"),
        ("Pay 2,500", float, "2500"),
        ("1,250 kg zu 5,50 €", Decimal, '"1.250"'),
        ("Aged 150 or 15", AGE, "15"),
        ("Aged 150", AGE | Literal[150], "150"),
        ("It takes 2.5 hours", int | float, "2.5"),
        ("Number 123456789012345678901234", int, "123456789012345678901234"),
        ("Sum [100,200]", list[int], "[100, 200]"),
        ("Am 03.04.2026", DATE, '"2026-04-03"'),
        ("Am 03.04.2026", DATE, '"2026-05-03"'),
        ("On 03/04/2026 or 4 March 2026", DATE, '"2026-03-04"'),
        ("On 03/04/2026", DATE, '"2026-12-24"'),
        ("5 March 2026, 3pm", MOMENT, '"2026-03-05 15:00:00.25Z"'),
        ("At 09:30, with VAT", TIME, '"09:30:00Z"'),
    ],
)
async def test_a_plain_or_computed_value_stays_as_it_is(serve, source, kind, written):
    assert await serve(source, kind, written) == written


@pytest.mark.parametrize(
    ("source", "locale", "kind", "written", "served"),
    [
        ("1.234 €", "de_DE", float, "1.234", "1234"),
        ("1.234 €", "de-DE", Decimal, '"1.234"', '"1234"'),
        ("1.234 € and 5,50 €", "en_IE", float, "1.234", "1.234"),
        ("1,234 €", "fr", float, "1,234", "1.234"),
        ("1.234 € und 19,99 €", None, float, "1.234", "1234"),
        ("Punkt 3.1, 15.30 Uhr: 1.234 € und 0,5 %", None, float, "1.234", "1234"),
        ("1.234 Stück zu 19,99 €", None, float, "1,234", "1234"),
        ("1,234 at 12.50", None, float, "1,234", "1234"),
        ("Refund $2,500", None, float, "2,500", "2500"),
        ("03/04/2026", "en_US", DATE, '"03/04/2026"', '"2026-03-04"'),
        ("03/04/2026", "en_GB", DATE, '"03/04/2026"', '"2026-04-03"'),
        ("03.04.2026", "en_US", DATE, '"03.04.2026"', '"2026-03-04"'),
        ("03.04.2026 to 03.25.2026", None, DATE, '"03.04.2026"', '"2026-03-04"'),
        ("03/04/2026", "en_GB", DATE, '"3/4/2026"', '"2026-04-03"'),
        ("26/03/04", "ja_JP", DATE, '"26/03/04"', '"2026-03-04"'),
        ("25/12/2026", "en_US", DATE, '"25/12/2026"', '"2026-12-25"'),
        ("03/04/2026 to 25/04/2026", None, DATE, '"03/04/2026"', '"2026-04-03"'),
        ("03/04/2026, 12,50 €", None, DATE, '"03/04/2026"', '"2026-04-03"'),
        ("On 3 April 2026", None, DATE, '"04/03/2026"', '"2026-04-03"'),
        ("5. listopada 2026", "hr_HR", DATE, '"5. listopada 2026"', '"2026-10-05"'),
        ("5 listopada 2026", None, DATE, '"5 listopada 2026"', '"2026-11-05"'),
    ],
)
async def test_two_readings_are_settled_by_the_locale_or_else_the_source(
    serve, source, locale, kind, written, served
):
    assert await serve(source, kind, written, locale=locale) == served


@pytest.mark.parametrize(
    ("source", "kind", "written"),
    [
        ("Total 1.234 €", float, "1.234"),
        ("Total 1.234", Decimal, '"1.234"'),
        ("Total 1,234", float, "1,234"),
        ("Total 1.234 €", float, "1,234"),
        ("Note that the parcel weighs 1.225 kg.", float, "1.225"),
        ("Version 1.13.10 of 03/04/2026", DATE, '"03/04/2026"'),
        ("On 03/04/2026", DATE, '"March 4, 2026"'),
        ("1.234 €, 5,50 € and $5.50", float, "1.234"),
        ("On 03/04/2026", DATE, '"03/04/2026"'),
        ("On 03/04/2026", DATE, '"2026-03-04"'),
        ("03/04/2026, 25/04/2026, 04/25/2026", DATE, '"03/04/2026"'),
        ([Message.user("$5.50"), Message.assistant("{}"), Message.user("1.234 €")], float, "1.234"),
    ],
)
async def test_two_readings_that_nothing_settles_are_an_error(serve, source, kind, written):
    with pytest.raises(Unsatisfied, match=r"can mean .* or .*`locale`"):
        await serve(source, kind, written)


@pytest.mark.parametrize(
    ("source", "kind", "written", "suspected"),
    [
        ("Vom 06.05.2026, zahlbar in 30 Tagen", DATE, '"2026-06-05"', "2026-05-06"),
        ("Vom 06.05.2026, zahlbar in 30 Tagen", DATE, '"05.06.2026"', "2026-05-06"),
        ("03/04/2026 to 03/25/2026", DATE, '"2026-04-03"', "2026-03-04"),
        ("$1,204.10 for a thousand", float, "1.204", "1204.10"),
        ("Zweimal 1.500,50 €", Decimal, '"3.001"', "3001"),
    ],
)
async def test_a_value_that_may_be_computed_or_misread_is_never_replaced(
    serve, source, kind, written, suspected
):
    with pytest.raises(Unsatisfied, match=f"may stand for {suspected}"):
        await serve(source, kind, written)


async def test_the_pages_of_one_document_settle_each_other(serve):
    assert await serve("?", float, "1.234", sources=["5,50 €", "1.234 €"]) == "1234"


async def test_a_due_date_that_mirrors_the_invoice_date_is_kept(model):
    backend, engine = model
    engine.texts = ['{"issued": "06.05.2026", "due": "2026-06-05"}']
    format = wanted(issued=DATE, due=DATE)
    reply = await chat(backend, "Vom 06.05.2026, zahlbar in 30 Tagen", response_format=format)
    assert json.loads(reply.message.content) == {"issued": "2026-05-06", "due": "2026-06-05"}


@pytest.mark.parametrize(
    ("source", "kind", "written"),
    [
        ("Total 1,500.00", Annotated[float, Field(le=1000)], "1,500.00"),
        ("Total 1.897,05 €", int, "1.897,05"),
        ("Loss (1,200.00)", Annotated[Decimal, Field(ge=0)], '"(1,200.00)"'),
        ("On 5 March 2020", Annotated[DATE, Field(ge=DATE(2026, 1, 1))], '"5 March 2020"'),
        ("On 31.02.2026", DATE, '"31.02.2026"'),
        ("Aged 150", AGE, "150"),
        ("It is -5 degrees", AGE, "-5"),
        ("It takes 2.5 hours", int, "2.5"),
        ("Rate 0.1234", CENTS, '"0.1234"'),
        ("Rate 0.3", {"type": "number", "multipleOf": 0.25}, "0.3"),
        ("On 2020-03-05", Annotated[DATE, Field(ge=DATE(2026, 1, 1))], '"2020-03-05"'),
    ],
)
async def test_a_copy_that_the_schema_rules_out_is_an_error(serve, source, kind, written):
    with pytest.raises(Unsatisfied, match="/v"):
        await serve(source, kind, written)


async def test_a_copy_beyond_a_bound_is_an_error_among_thousands_of_numbers_too(serve):
    with pytest.raises(Unsatisfied, match="'150' for /v"):
        await serve("?", AGE, "150", sources=[" and ".join(map(str, range(3000)))])


@pytest.mark.parametrize(
    ("kind", "written"), [(RATING, "7"), (int, "12.00"), (list[float], "[1,2]"), (DATE, '"N/A"')]
)
async def test_the_mask_still_forbids_what_is_no_copy(serve, kind, written):
    with pytest.raises(Forbidden):
        await serve("1.897,05 € am 5. März 2026, 25.000 Stück", kind, written)


async def test_a_field_that_a_model_would_misread_is_shown_as_a_string(model, serve):
    for source, shown in (("15,000 of them", "integer"), ("15.000 zu 5,50", "string")):
        assert await serve(source, int, "15000") == "15000"
        assert f'"v": {{"type": "{shown}"}}' in model[1].prompt


async def test_an_unknown_locale_is_refused(serve):
    with pytest.raises(InvalidRequest, match="`locale` is 'german'"):
        await serve("Hello", int, "1", locale="german")


async def test_sources_of_one_style_share_a_grammar(model, serve):
    grammars = []
    for source in ("Hi", "7 on 2026-03-04", "1,150.00 on 5 May 2026", "27,300.10 on 1 June 2025"):
        await serve(source, float | DATE, "1")
        grammars.append(model[1].jobs[-1].grammar)
    assert grammars[0] is grammars[1] and grammars[2] is grammars[3] is not grammars[0]


async def test_a_stream_holds_back_only_the_value_and_keeps_the_models_logprobs(model):
    backend, engine = model
    engine.texts = [written := '{"v": 1,150.00, "note": "one two three"}']
    format = wanted(v=float, note=str)
    events = await chat_events(backend, "1,150.00", response_format=format, logprobs="sampled")
    appends = [event for event in events if isinstance(event, MessageAppend)]
    assert "".join(event.content for event in appends) == written.replace("1,150", "1150")
    assert " two" in [event.content for event in appends]
    tokens = (entry.sampled.token for event in appends for entry in event.logprobs)
    assert b"".join(tokens).decode() == written


async def test_confidence_and_closing_see_a_spelling_as_one_value(model):
    backend, engine = model
    engine.texts = ['{"v": [1,150.00, 2], "note": "' + "word " * 50]
    format, params = wanted(v=list[float], note=str), {"confidence": True, "on_limit": "close"}
    reply = await chat(backend, "1,150.00", response_format=format, max_tokens=40, **params)
    assert json.loads(reply.message.content)["v"] == [1150, 2]
    assert [pointer for pointer in reply.confidence if "/v/" in pointer] == ["/v/0", "/v/1"]


async def test_a_number_that_stands_alone_is_read_to_its_end(model):
    backend, engine = model
    format = JsonSchema("total", schema={"type": "number"})
    engine.texts = ["12 480,50"] * 2
    reply = await chat(backend, "12 480,50 €", response_format=format, confidence=True)
    assert (reply.message.content, list(reply.confidence)) == ("12480.50", [""])
    assert (await complete(backend, "12 480,50 €", response_format=format)).text == "12480.50"


CALLS = {
    "qwen3": '<tool_call>\n{"name": "pay", "arguments": {"sum": #, "on": "5 May 2026"}}'
    "\n</tool_call>",
    "qwen3-xml": "Hm.\n</think>\n\n<tool_call>\n<function=pay>\n<parameter=sum>\n#\n</parameter>\n"
    "<parameter=on>\n5 May 2026\n</parameter>\n</function>\n</tool_call>",
    "pythonic": "<|tool_call_start|>[pay(sum=#, on='5 May 2026')]<|tool_call_end|>",
    "llama3": '{"name": "pay", "parameters": {"sum": #, "on": "5 May 2026"}}',
}


@pytest.mark.parametrize("amount", ["1,150.25", "1'150.25", "1 150,25"])
@pytest.mark.parametrize("family", CALLS)
async def test_tool_arguments_are_read_alike(folders, family, amount):
    folder, format = ("plain", "lfm2") if family == "pythonic" else (family, None)
    backend, _ = scripted(folders[folder], CALLS[family].replace("#", amount), format=format)
    tools = [Tool("pay", None, schema_of(sum=float, on=DATE))]
    reply = await chat(backend, f"Pay {amount} on 5 May 2026", tools=tools)
    assert reply.message.tool_calls[0].arguments == {"sum": 1150.25, "on": "2026-05-05"}


LOCALES = "en_US en_GB en_IN de_DE fr_FR es_ES it_IT pt_BR nl_NL pl_PL cs_CZ sv_SE ru_RU ja_JP"


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(LOCALES.split()),
    st.decimals(-(10**10), 10**10, places=3),
    st.dates(DATE(1970, 1, 1), DATE(2060, 1, 1)),
    st.sampled_from(["short", "medium", "long"]),
)
def test_what_a_locale_writes_is_read_back(locale, amount, day, width):
    spelled = format_decimal(amount, locale=locale)
    dated = format_date(day, width, locale).removesuffix("\u202fг.")
    source = Source([f"{spelled}; {dated}"], locale)
    assert source.amount(spelled) == amount
    assert source.moment(dated, set()) == (day, None)
