"""Wherever a text stands after a value, its closure makes it valid."""

import json

import jsonschema
import pytest

from pharia_host.constraints.json.cursor import JsonCursor
from pharia_host.constraints.json.fillers import closures, filler
from pharia_host.constraints.json.schema import Schema
from pharia_host.constraints.lark import accepts
from tests.support.walks import walks

COUNT = {"type": "integer"}
TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}, "n": COUNT},
    "required": ["kids", "n"],
}
SCHEMAS = [
    TREE,
    {"type": "object", "minProperties": 2, "properties": dict.fromkeys("abc", COUNT)},
    {"type": "array", "prefixItems": [COUNT, {"type": "boolean"}], "items": TREE, "minItems": 3},
    {"type": "array", "items": {"enum": [1, "a", None]}, "uniqueItems": True, "minItems": 3},
    {"type": "array", "items": COUNT, "contains": {"minimum": 7}, "minContains": 2},
    {
        "type": "object",
        "patternProperties": {"^a": COUNT, "^b": {"type": "array", "minItems": 1}},
        "additionalProperties": False,
        "minProperties": 1,
    },
    {
        "anyOf": [
            {"properties": {"a": TREE, "b": COUNT}, "required": ["a", "b"]},
            {"properties": {"a": {"type": "string"}, "c": {"const": [1]}}, "required": ["a", "c"]},
        ]
    },
]


@pytest.mark.parametrize("document", SCHEMAS)
def test_a_walk_can_be_closed_after_each_value(document):
    schema = Schema(document)
    texts = walks(schema.grammar, 12)
    assert texts
    for text in texts:
        cursor = JsonCursor(schema.shape)
        for value in (value for character in text for value in cursor.feed(character)):
            closed = text[: value.end] + "".join(c.text for c in closures(value.following))
            assert accepts(schema.grammar, closed), closed
            jsonschema.validate(json.loads(closed), document)


@pytest.mark.parametrize(
    ("document", "wanted"),
    [
        ({"type": ["string", "null"]}, None),
        ({"type": "boolean"}, False),
        ({"type": "string", "minLength": 2}, "xx"),
        ({"type": "string", "pattern": "ab+c"}, "abc"),
        ({"type": "string", "pattern": "^[à-ü]{2}$"}, "àà"),
        ({"type": "integer", "maximum": -3}, -3),
        ({"type": "integer", "minimum": 8, "multipleOf": 7}, 14),
        ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, 0.1),
        (TREE, {"kids": [], "n": 0}),
    ],
)
def test_a_filler_is_short_and_plain(document, wanted):
    assert filler(Schema(document).shape) == json.dumps(wanted, ensure_ascii=False)
