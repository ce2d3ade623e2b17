"""Another server's mask must not cut a copied value short either."""

import json
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

from pharia_host.config.settings import Settings
from pharia_host.errors import Unsatisfied
from pharia_host.testing.embedded import EmbeddedHost
from pharia_skill import ChatParams, Message, Tool
from pharia_skill.csi.inference import JsonSchema
from tests.support.model_servers import call, ending, model_server, says

INVOICE = [Message.user("Am 5. März 2026: 1.200 Stück, 1.897,05 €")]


class Invoice(BaseModel):
    day: date
    count: int = Field(le=5000)
    net: float | None
    total: Decimal = Field(decimal_places=2)


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    with model_server() as server:
        models = {"far": {"source": "big", "url": server.url}}
        settings = Settings(data_dir=tmp_path_factory.mktemp("far"), models=models)
        with EmbeddedHost.open(settings) as host, host.csi() as csi:
            yield csi, server


def test_the_server_is_asked_for_text_and_the_caller_gets_values(far):
    csi, server = far
    reply = '{"day":"5. März 2026","count":"1.200","net":"1594.16","total":"1.897,05 €"}'
    server.script(says(*reply))
    with csi.extract_stream("far", INVOICE, Invoice) as stream:
        *_, last = stream
    assert last == {"day": "2026-03-05", "count": 1200, "net": 1594.16, "total": "1897.05"}
    sent = json.dumps(server.requests[-1]["response_format"])
    assert not any(f'"{word}"' in sent for word in ("number", "integer", "format", "pattern"))


def test_a_computed_value_beyond_its_bound_is_asked_for_again(far):
    csi, server = far
    reply = '{"day": "2026-03-05", "count": "#", "net": null, "total": "1"}'
    server.script(says(reply.replace("#", "9000")), says(reply.replace("#", "1200")))
    assert csi.extract("far", INVOICE, Invoice).count == 1200


def test_a_number_with_two_readings_needs_a_locale_in_any_language(far):
    csi, server = far
    tools = [Tool("weigh", None, {"properties": {"kg": {"type": "number"}}})]
    server.script(*[[call("weigh", '{"kg": 1.225}'), *ending("tool_calls")]] * 2)
    note = [Message.user("Note that the parcel weighs 1.225 kg.")]
    reply = csi.chat("far", note, ChatParams(tools=tools, locale="en_GB"))
    assert reply.message.tool_calls[0].arguments == {"kg": 1.225}
    with pytest.raises(Unsatisfied, match="`locale`"):
        csi.chat("far", note, ChatParams(tools=tools))


class Person(BaseModel):
    age: int = Field(ge=0, le=120)


def test_a_bound_that_would_cut_a_copy_is_checked_by_the_host(far):
    csi, server = far
    server.script(says('{"age": 150}'))
    with pytest.raises(Unsatisfied, match="'150' for /age"):
        csi.extract("far", [Message.user("The tortoise is 150.")], Person)
    age = server.requests[-1]["response_format"]["json_schema"]["schema"]["properties"]["age"]
    assert (age["minimum"], age.get("maximum"), age["description"]) == (0, None, "maximum: 120.")


@pytest.mark.parametrize(
    ("declared", "sent"), [("integer", "number"), (["integer", "null"], ["number", "null"])]
)
def test_a_server_may_finish_a_fraction_that_an_integer_would_cut(far, declared, sent):
    csi, server = far
    server.script(says('{"hours": 2.5}'))
    schema = {"type": "object", "properties": {"hours": {"type": declared}}}
    params = ChatParams(response_format=JsonSchema("work", schema=schema))
    with pytest.raises(Unsatisfied, match=r"'2\.5' for /hours"):
        csi.chat("far", [Message.user("It took 2.5 hours.")], params)
    enforced = server.requests[-1]["response_format"]["json_schema"]["schema"]
    assert enforced["properties"]["hours"]["type"] == sent
