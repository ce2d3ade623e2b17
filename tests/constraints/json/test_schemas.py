"""Whatever a schema's grammar lets through is judged by `jsonschema`, which the host never uses."""

import json
import random
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from typing import Any, Literal
from uuid import UUID

import jsonschema
import pytest
from pydantic import AnyUrl, BaseModel, Field, TypeAdapter

from pharia_host.config.limits import Limits
from pharia_host.constraints.contract import Contract
from pharia_host.constraints.lark import accepts
from pharia_host.constraints.recipe import answer_recipe, compile_here
from pharia_host.errors import InvalidRequest
from pharia_skill import ChatParams, JsonSchema, Tool
from tests.support.walks import walks

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
WORD = {"type": "string", "maxLength": 4}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"


def compiled(schema, limits=None):
    return compile_here(answer_recipe(JsonSchema("test", schema=schema), limits or Limits()))


def allows(schema, value):
    return accepts(compiled(schema).grammar, json.dumps(value, ensure_ascii=False))


def is_valid(schema, text):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=kind.FORMAT_CHECKER).is_valid(json.loads(text))


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


# Each schema, with values that its grammar has to offer.
ENFORCED = {
    "optional around required": (
        record("b", a=DIGIT, b=DIGIT, c=DIGIT),
        [{"b": 1}, {"a": 1, "b": 2, "c": 3}],
    ),
    "property of any type": (record(a={"title": "A"}, b=DIGIT), [{"a": [None], "b": 1}]),
    "invited extras": (record(a=DIGIT) | {"additionalProperties": WORD}, [{"a": 1, "z": "x"}]),
    "pattern properties": (
        {"patternProperties": {"^a": DIGIT, "b$": {"minimum": 5}}, "additionalProperties": False},
        [{"ax": 1, "ab": 7}],
    ),
    "property names": ({"type": "object", "propertyNames": {"pattern": "^[a-c]{2}$"}}, [{"ab": 1}]),
    "counted properties": (
        record(a=DIGIT, b=DIGIT, c=DIGIT) | {"minProperties": 2, "maxProperties": 2},
        [{"a": 1, "c": 1}],
    ),
    "dependent required": (
        record(a=DIGIT, b=DIGIT) | {"dependentRequired": {"a": ["b"]}},
        [{"b": 1}, {"a": 1, "b": 1}],
    ),
    "conditional": (
        record("n", "big", n=DIGIT, big={"type": "boolean"})
        | {
            "if": {"properties": {"n": {"minimum": 5}}},
            "then": {"properties": {"big": {"const": True}}},
        },
        [{"n": 7, "big": True}, {"n": 2, "big": False}],
    ),
    "overlapping oneOf": (
        {"oneOf": [DIGIT, {"type": "integer", "minimum": 5, "maximum": 12}]},
        [4, 10],
    ),
    "oneOf of required": (
        record(a=DIGIT, b=DIGIT) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
    ),
    "not": (
        {"type": "string", "pattern": "^[ab]{1,2}$", "not": {"enum": ["a", "ab"]}},
        ["aa", "b"],
    ),
    "odd numbers": (DIGIT | {"not": {"multipleOf": 2}}, [1, 9]),
    "fractions": ({"type": "number", "not": {"type": "integer"}}, [0.5, -12.25]),
    "unevaluated": ({"allOf": [record("a", a=DIGIT)], "unevaluatedProperties": False}, [{"a": 1}]),
    "unique": (
        array({"enum": ["a", "ab", 1, 12, None]}, uniqueItems=True, minItems=2, maxItems=4),
        [[12, 1], ["ab", None, "a"]],
    ),
    "contains": (array(DIGIT, contains={"const": 7}, maxContains=1, maxItems=4), [[1, 7, 2]]),
    "one item": (array(DIGIT, minItems=1, maxItems=1), [[3]]),
    "tuple": (
        {"type": "array", "prefixItems": [WORD, DIGIT], "items": {"type": "null"}, "minItems": 1},
        [["a"], ["a", 1, None]],
    ),
    "recursion": (
        record("next", next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
        [{"next": {"next": None}}],
    ),
    "reference with a sibling": ({"$ref": "#/$defs/d", "maximum": 3, "$defs": {"d": DIGIT}}, [3]),
    "constant beside a schema": (
        {"anyOf": [{"const": {"a": [1]}}, record("a", a=array(WORD))]},
        [{"a": [1]}, {"a": ["x"]}],
    ),
    "enum with shared prefixes": (
        {"enum": [1, 1.5, 15, "", "1", 'é\n"', "🦀", *map(str, range(40))]},
        [1, 1.5, 'é\n"', "🦀", "39"],
    ),
    "length in characters": ({"type": "string", "minLength": 2, "maxLength": 2}, ["🦀\n"]),
    "pattern with escapes": ({"type": "string", "pattern": '^"\\\\\\n\\d$'}, ['"\\\n1']),
    "unanchored pattern": ({"type": "string", "pattern": "b\\d", "maxLength": 4}, ["ab1c"]),
    "lookahead": ({"type": "string", "pattern": "^(?=.*\\d)(?!a)[a-c0-9]{3}$"}, ["b1c"]),
    "multiples": ({"type": "number", "multipleOf": 0.25, "minimum": -1, "maximum": 2}, [-0.75, 2]),
    "64 bits": (
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        [2**63 - 1, -(2**63)],
    ),
    "tiny interval": ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1e-30}, []),
    "huge bounds": ({"type": "number", "minimum": 1e25, "maximum": 1.7e308}, [2 * 10**25]),
    "draft 4": (
        {
            "$schema": DRAFT_4,
            "type": "array",
            "items": [DIGIT | {"exclusiveMinimum": True}],
            "additionalItems": False,
        },
        [[1]],
    ),
}


@pytest.mark.parametrize(("schema", "values"), ENFORCED.values(), ids=ENFORCED)
def test_the_grammar_alone_enforces(schema, values):
    constraint = compiled(schema)
    texts = walks(constraint.grammar, 25)
    assert not constraint.gaps
    assert texts
    assert [text for text in texts if not is_valid(schema, text)] == []
    assert [value for value in values if not allows(schema, value)] == []


def random_schema(pick, depth):
    schema = {}

    def maybe(odds, **keywords):
        schema.update({key: make() for key, make in keywords.items() if pick.random() < odds})

    def inner():
        return random_schema(pick, depth - 1)

    def bound():
        return round(pick.uniform(-20, 120), pick.randint(0, 2))

    def few():
        return pick.randint(0, 3)

    if depth:
        maybe(0.1, **{"not": inner, "if": inner, "then": inner})
        maybe(0.1, **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [inner(), inner()]))
    kind = pick.choice(["integer", "number", "string"] + ["array", "object"] * depth)
    maybe(0.9, type=lambda: kind)
    if kind == "string":
        maybe(
            0.4, minLength=few, maxLength=few, pattern=lambda: pick.choice(["^a", "b$|^c", "\\d"])
        )
    elif kind == "array":
        maybe(
            0.3, items=inner, contains=inner, minItems=few, maxItems=few, uniqueItems=lambda: True
        )
    elif kind == "object":
        maybe(0.7, properties=lambda: {name: inner() for name in pick.sample("abc", 2)})
        maybe(
            0.3,
            required=lambda: pick.sample("abc", 1),
            additionalProperties=inner,
            maxProperties=few,
        )
    else:
        maybe(0.3, minimum=bound, maximum=bound, exclusiveMinimum=bound, exclusiveMaximum=bound)
    return schema


def test_random_schemas_are_enforced_or_checked_afterwards():
    pick, checked = random.Random(1), 0
    for _ in range(250):
        schema = random_schema(pick, 2)
        try:
            constraint = compiled(schema)
        except InvalidRequest as error:
            assert "unsatisfiable" in str(error)
            assert not any(is_valid(schema, text) for text in ("0", "1.5", '"a"', "[]", "{}"))
            continue
        for text in walks(constraint.grammar, 3, steps=120):
            assert is_valid(schema, text) or constraint.gaps, (schema, text)
            assert is_valid(schema, text) == (constraint.check.fault(text) is None), (schema, text)
            checked += 1
    assert checked > 400


def test_a_number_is_accepted_exactly_when_it_lies_between_the_bounds():
    pick = random.Random(2)

    def numeral():
        return Decimal(pick.randint(-1500, 1500)).scaleb(-pick.randint(0, 3))

    for _ in range(40):
        low, high = sorted([numeral(), numeral()])
        grammar = compiled(
            {"type": "number", "minimum": float(low), "maximum": float(high)}
        ).grammar
        near = [
            bound + Decimal(step) for bound in (low, high) for step in ("0", "0.0001", "-0.0001")
        ]
        for value in [*near, *(numeral() for _ in range(6))]:
            assert accepts(grammar, f"{value:f}") == (low <= value <= high), (low, high, value)


@pytest.mark.parametrize(
    "schema", [{}, {"type": "number"}, {"type": "number", "minimum": 0, "maximum": 1}]
)
@pytest.mark.parametrize("text", ["1" * 40, "0." + "1" * 40, "1e" + "1" * 4, " 1", "1 "])
def test_digits_and_whitespace_cannot_run_on(schema, text):
    assert accepts(compiled(schema).grammar, "1")
    assert not accepts(compiled(schema).grammar, text)


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        (date, "2024-02-29"),
        (datetime, "1999-12-31T23:59:59.5+01:00"),
        (time, "08:00:00Z"),
        (timedelta, "P1DT2H"),
        (UUID, "123e4567-e89b-12d3-a456-426614174000"),
        (IPv4Address, "192.0.2.255"),
        (IPv6Address, "2001:db8::1"),
        (AnyUrl, "https://example.org:8080/a/b?c=d#e"),
    ],
)
def test_pydantic_reads_what_a_format_allows(kind, example):
    adapter = TypeAdapter(kind)
    constraint = compiled(adapter.json_schema())
    assert accepts(constraint.grammar, json.dumps(example))
    for text in walks(constraint.grammar, 20):
        assert constraint.check.fault(text) is None
        adapter.validate_json(text)


@pytest.mark.parametrize(
    "name",
    [
        "email",
        "idn-email",
        "hostname",
        "idn-hostname",
        "iri",
        "uri-reference",
        "iri-reference",
        "uri-template",
        "json-pointer",
        "relative-json-pointer",
    ],
)
def test_the_final_check_agrees_with_the_grammar_of_a_format(name):
    constraint = compiled({"type": "string", "format": name})
    assert {constraint.check.fault(text) for text in walks(constraint.grammar, 30)} == {None}


def test_recursion_cannot_run_on():
    def nested(depth):
        return [nested(depth - 1)] if depth else []

    assert allows(array({"$ref": "#"}), nested(16))
    assert not allows(array({"$ref": "#"}), nested(17))
    assert allows({}, nested(15)) and not allows({}, nested(16))


def test_extra_properties_are_offered_only_with_a_schema_or_to_an_open_object():
    assert not allows(record(a=DIGIT) | {"additionalProperties": True}, {"z": 1})
    assert allows({"type": "object", "additionalProperties": True}, {"z": 1})


def test_a_day_that_does_not_exist_is_no_date():
    assert not allows({"type": "string", "format": "date"}, "2023-02-29")


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    tricks: list[str] = []
    kind: Literal["dog"]


class Home(BaseModel):
    why: str
    pet: Cat | Dog = Field(discriminator="kind")
    anything: Any = None


def test_properties_come_in_the_authors_order_and_no_others_are_invented():
    schema = Home.model_json_schema()
    assert allows(schema, {"why": "", "pet": {"kind": "cat", "lives": 9}, "anything": {"a": 1}})
    assert allows(schema, {"why": "", "pet": {"tricks": [], "kind": "dog"}})
    assert not allows(schema, {"pet": {"kind": "dog"}, "why": ""})
    assert not allows(schema, {"why": "", "pet": {"kind": "dog", "lives": 9}})


def test_the_cache_tells_apart_schemas_that_differ_only_in_order():
    first, second = record("a", "b", a=DIGIT, b=DIGIT), record("a", "b", b=DIGIT, a=DIGIT)
    assert compiled(first) is compiled(json.loads(json.dumps(first)))
    assert allows(first, {"a": 1, "b": 2}) and not allows(first, {"b": 2, "a": 1})
    assert allows(second, {"b": 2, "a": 1}) and not allows(second, {"a": 1, "b": 2})


def test_a_schema_without_a_draft_may_be_written_in_an_old_one():
    assert allows({"type": "array", "items": [DIGIT, WORD]}, [1, "a"])
    assert not allows(DIGIT | {"exclusiveMinimum": True}, 0)


@pytest.mark.parametrize(
    ("schema", "keyword", "text"),
    [
        (array(WORD, uniqueItems=True), "uniqueItems", '["a", "a"]'),
        ({"type": "string", "pattern": "^(.)\\1$"}, "pattern", '"ab"'),
        ({"type": "integer", "not": {"multipleOf": 7}}, "not", "14"),
    ],
)
def test_what_no_grammar_can_hold_is_left_to_the_final_check(schema, keyword, text):
    constraint = compiled(schema)
    assert constraint.gaps == {keyword}
    assert f"`{keyword}`" in constraint.check.fault(text)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "text"}, "malformed at /type"),
        ({"type": "string", "pattern": "("}, "malformed"),
        ({"$ref": "#/$defs/missing"}, "malformed"),
        (record("n", n=DIGIT | {"minimum": 10}), "unsatisfiable: no value fits /properties/n"),
        (record("a", a={"$ref": "#"}), "unsatisfiable"),
        (array({"type": "boolean"}, uniqueItems=True, minItems=3), "unsatisfiable"),
        ({"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "^b"}]}, "unsatisfiable"),
        (array(array({"const": 0}, minItems=9999), minItems=9999), "too large"),
        ({"enum": ["x" * (1 << 20)]}, r"limits\.constraint-size"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused_with_the_reason(schema, reason):
    with pytest.raises(InvalidRequest, match=reason):
        compiled(schema)


def test_a_reference_never_leaves_the_schema(tmp_path):
    (file := tmp_path / "other.json").write_text('{"const": "secret"}')
    with pytest.raises(InvalidRequest, match="outside itself"):
        compiled({"$ref": file.as_uri()})


def test_a_chain_of_references_too_long_to_follow_is_refused():
    chain = {f"d{n}": array({"$ref": f"#/$defs/d{n + 1}"}) for n in range(1000)} | {"d1000": DIGIT}
    with pytest.raises(InvalidRequest, match="nested too deeply"):
        compiled({"$ref": "#/$defs/d0", "$defs": chain})


def test_each_tool_resolves_references_in_its_own_schema():
    def tool(name, item):
        return Tool(name, None, record("x", x={"$ref": "#/$defs/Item"}) | {"$defs": {"Item": item}})

    schemas = Contract.of(
        ChatParams(tools=[tool("count", DIGIT), tool("name", WORD)]), Limits()
    ).tools
    assert [accepts(schema.grammar, '{"x": 1}') for schema in schemas.values()] == [True, False]


@pytest.mark.parametrize("schema", [None, {}, {"type": "object", "properties": {}}])
def test_a_tool_without_parameters_takes_no_arguments(schema):
    arguments = Contract.of(ChatParams(tools=[Tool("ping", None, schema)]), Limits()).tools["ping"]
    assert set(walks(arguments.grammar, 5)) == {"{}"}


def test_a_tool_whose_arguments_are_no_object_is_refused_by_name():
    with pytest.raises(InvalidRequest, match="tool 'echo' allows no object"):
        Contract.of(ChatParams(tools=[Tool("echo", None, WORD)]), Limits())
