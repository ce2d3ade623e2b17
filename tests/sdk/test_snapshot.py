"""What a component prepares while it is built."""

import sys
from types import ModuleType

import pytest

from pharia_skill import Message
from pharia_skill.csi import extraction
from pharia_skill.guest.bundle import Bundle, Packed
from pharia_skill.guest.snapshot import prepare_outputs
from pharia_skill.testing import ScriptedCsi

PLAIN = """
from collections.abc import Callable
from pydantic import BaseModel, Field

class NoSchema(BaseModel):
    function: Callable[[], None]

class Route(BaseModel):
    team: str
"""
CHANGING = f"""{PLAIN}
TEAMS = []

class Route(BaseModel):
    team: str = Field(json_schema_extra={{"enum": TEAMS}})
"""
DEFERRED = """
from pydantic import BaseModel
from pydantic_core import core_schema

TEAMS = ["other"]

class Team(str):
    @classmethod
    def __get_pydantic_core_schema__(cls, kind, handler):
        return core_schema.literal_schema(list(TEAMS))

class Route(BaseModel, defer_build=True):
    team: Team
"""


@pytest.fixture
def built(monkeypatch):
    def build(source):
        module = ModuleType("routing")
        module.__file__ = "/skill/routing.py"
        monkeypatch.setitem(sys.modules, "routing", module)
        exec(source, vars(module))
        files = {module.__file__: Packed.of(source.encode())}
        prepare_outputs(Bundle("routing", "function", files, {}, {}))
        return module

    return build


def schema_sent(kind):
    csi = ScriptedCsi('{"team": "sales"}')
    assert csi.extract("default", [Message.user("?")], kind).team == "sales"
    return csi.requests[0].params.response_format.schema


def test_a_call_makes_no_schema_for_a_class_of_the_skill(built, monkeypatch):
    module = built(PLAIN)
    monkeypatch.delattr(extraction, "accepted_schema")
    assert schema_sent(module.Route)["required"] == ["team"]


def test_a_schema_that_a_skill_changes_during_a_call_is_sent_as_it_then_is(built):
    module = built(CHANGING)
    module.TEAMS.append("sales")
    assert schema_sent(module.Route)["properties"]["team"]["enum"] == ["sales"]


@pytest.mark.parametrize(
    "change",
    ["Route.__doc__=text", "setattr(Route, '__doc__', text)", "Route.model_config['title'] = text"],
)
def test_a_text_that_a_call_puts_into_a_schema_is_sent(built, change):
    module = built(f"{PLAIN}\ndef describe(text):\n    {change}\n")
    module.describe("Today")
    assert "Today" in schema_sent(module.Route).values()


def test_a_class_that_is_built_at_its_first_use_is_built_in_the_call(built):
    module = built(DEFERRED)
    module.TEAMS.append("sales")
    assert schema_sent(module.Route)["properties"]["team"]["enum"] == ["other", "sales"]
