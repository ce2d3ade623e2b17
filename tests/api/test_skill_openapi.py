import json
import subprocess
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, computed_field

from pharia_host.api.skill_openapi import openapi_document
from pharia_host.calls.skill import SkillDescription, Target
from pharia_host.catalog.builtin import chat_skill
from tests.support.registries import program

ORDER = """
from enum import StrEnum
from pydantic import BaseModel
from pharia_skill import Csi, skill

class Size(StrEnum):
    SMALL = "small"
    LARGE = "large"

class Line(BaseModel):
    size: Size
    count: int = 1

class Order(BaseModel):
    lines: list[Line]
    note: str | None = None

class Receipt(BaseModel):
    total: int
    largest: Line

@skill
def order(csi: Csi, input: Order) -> Receipt:
    largest = max(input.lines, key=lambda line: line.count)
    return Receipt(total=sum(line.count for line in input.lines), largest=largest)
"""
CLIENT = """
import sys
from orders import Client
from orders.api.local import order
from orders.models import Line, Order, Size

lines = [Line(size=Size.SMALL), Line(size=Size.LARGE, count=4)]
receipt = order.sync(client=Client(sys.argv[1]), body=Order(lines=lines))
print(type(receipt).__name__, receipt.total, receipt.largest.size is Size.LARGE)
"""


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int

    @computed_field
    def old(self) -> bool:
        return self.lives < 3


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    next_door: "Home | None" = None
    default: Dog | None = None
    data: dict = Field({}, examples=[{"$ref": "#/$defs/Cat"}])


def test_a_class_that_writes_more_than_it_reads_has_two_schemas():
    schemas = [Home.model_json_schema(mode=mode) for mode in ("validation", "serialization")]
    description = SkillDescription("function", None, None, *schemas)
    document = openapi_document(Target("a", "b", chat_skill("", "")), description, tokens=True)
    operation = document["paths"]["/v1/skills/a/b/run"]["post"]

    def accepts(place, value):
        schema = {**place["content"]["application/json"]["schema"], **document}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    given = {"pet": {"kind": "dog"}, "next_door": {"pet": {"kind": "cat", "lives": 9}}}
    given["default"] = {"kind": "dog"}
    assert accepts(operation["requestBody"], given)
    assert not accepts(operation["responses"]["200"], given)
    assert accepts(operation["responses"]["200"], Home(**given).model_dump())
    shared = document["components"]["schemas"]
    own = {name for name in shared if not name.startswith("SkillJob")}
    assert own == {"Cat", "Dog", "Home", "Cat-Output", "Home-Output"}
    fields = shared["Home-Output"]["properties"]
    assert fields["pet"]["discriminator"]["mapping"]["cat"] == "#/components/schemas/Cat-Output"
    assert fields["data"]["examples"] == [{"$ref": "#/$defs/Cat"}]
    assert document["security"] == [{"token": []}]


def test_a_streaming_skill_has_its_own_route(served):
    document = served.http.get("/v1/skills/local/talk/openapi.json").json()
    answer = document["paths"]["/v1/skills/local/talk/message-stream"]["post"]["responses"]["200"]
    assert list(answer["content"]) == ["text/event-stream"]
    assert "security" not in document


@pytest.mark.services
def test_a_generated_client_calls_the_skill(served, tmp_path):
    (served.skills / "order.py").write_text(ORDER)
    document = served.http.get("/v1/skills/local/order/openapi.json").json()
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    generator = program("openapi-python-client")
    flags = "--path openapi.json --meta none --output-path orders --fail-on-warning"
    # Its own environment has its formatter, and the packages that its clients need.
    programs = Path(generator).resolve().parent
    generate = [generator, "generate", *flags.split()]
    subprocess.run(generate, cwd=tmp_path, env={"PATH": str(programs)}, check=True)
    command = [programs / "python", "-c", CLIENT, served.url]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "Receipt 5 True\n"
