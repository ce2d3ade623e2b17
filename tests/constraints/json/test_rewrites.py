"""A keyword whose rewrite would explode is checked after decoding. `jsonschema` is the judge."""

import json
import random
from decimal import Decimal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from pharia_host.constraints.json.schema import Schema, plain_size
from pharia_host.constraints.lark import GrammarError, accepts, start_matching
from pharia_host.constraints.regex import WholeRegex
from pharia_host.errors import Unsatisfied
from pharia_skill import JsonSchema, Quote, Tool
from tests.support.checkpoints import hub_folder
from tests.support.costly_schemas import dependencies, flags, forks, rule, rules
from tests.support.replies import Forbidden, chat, complete, scripted
from tests.support.walks import walks

PAIRS = [(f"f{n}", f"g{n}") for n in range(40)]
FORTY = {
    "if": rules(40),
    "dependentRequired": dependencies(40),
    "dependentSchemas": flags(40, dependentSchemas={f: {"required": [g]} for f, g in PAIRS}),
    "anyOf": flags(40, allOf=[{"anyOf": [{"required": [n]} for n in pair]} for pair in PAIRS]),
    "oneOf": flags(40, allOf=[{"oneOf": [{"required": [n]} for n in pair]} for pair in PAIRS]),
    "not": flags(40, allOf=[{"not": {"required": list(pair)}} for pair in PAIRS]),
    "$ref": flags(40, allOf=[{"$ref": f"#/$defs/{n}"} for n in range(40)])
    | {"$defs": {str(n): one for n, one in enumerate(rules(40)["allOf"])}},
}


def allows(schema, value):
    return accepts(schema.grammar, json.dumps(value))


@pytest.mark.parametrize("keyword", FORTY)
def test_forty_independent_rules_lose_no_valid_reply_and_pass_no_invalid_one(keyword):
    schema, pick = Schema(FORTY[keyword]), random.Random(1)
    judge = jsonschema.Draft202012Validator(FORTY[keyword])
    assert schema.gaps == {keyword.replace("$ref", "if")}
    verdicts = set()
    for _ in range(20):
        value = {g: "a" for _, g in PAIRS}
        f, g = pick.choice(PAIRS)
        value |= {f: True} if pick.random() < 0.7 else {}
        value.pop(g if pick.random() < 0.6 else "", None)
        value = {name: value[name] for pair in PAIRS for name in pair if name in value}
        verdicts.add(valid := judge.is_valid(value))
        assert (schema.check.fault(json.dumps(value)) is None) == valid
        assert allows(schema, value) or not valid
    assert verdicts == {True, False}


def test_a_few_rules_and_many_cases_of_one_property_are_still_enforced():
    cases = flags(12, allOf=[rule("kind", f"k{n}", {"required": [f"g{n}"]}) for n in range(12)])
    cases["properties"] = {"kind": {"enum": [f"k{n}" for n in range(12)]}, **cases["properties"]}
    for document in (rules(5), cases):
        schema = Schema(document)
        assert not schema.gaps
        assert {schema.check.fault(text) for text in walks(schema.grammar, 5)} == {None}


def test_a_property_that_only_a_rule_declares_can_still_be_written():
    reasons = [{"properties": {g: {"type": "integer"}}, "required": [g]} for _, g in PAIRS]
    document = {
        "properties": {f: {"type": "boolean"} for f, _ in PAIRS},
        "allOf": [rule(f, True, then) for (f, _), then in zip(PAIRS, reasons, strict=True)],
    }
    schema = Schema(document)
    assert allows(schema, {"f39": True, "g39": 1})
    assert not allows(schema, {"f39": True, "g39": "a"})


def test_rules_inside_rules_share_one_budget():
    document = rules(5)
    for _ in range(3):
        outer = rules(5)
        outer["properties"]["inner"] = document
        document = outer
    assert Schema(document).gaps == {"if"}


@pytest.mark.parametrize("keyword", ["if", "dependentRequired", "dependentSchemas", "$ref"])
def test_a_rule_that_a_reply_broke_is_enforced_next_and_no_other_is(keyword):
    schema = Schema(FORTY[keyword], failed=['{"f30": true}'])
    assert not allows(schema, {"f30": True})
    assert allows(schema, {"f30": True, "g30": "a"})


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize("step", ["0.123456789", "0.07", "19.99", "1000003", "5e-12", "7" * 22])
def test_any_multiple_of_between_near_bounds_ends_in_multiples(kind, step):
    bounds = {
        "minimum": 0,
        "maximum": max(1, int(Decimal(step) * 1000)) if "e" not in step else 5e-9,
    }
    schema = Schema({"type": kind, "multipleOf": json.loads(step), **bounds})
    texts = walks(schema.grammar, 10)
    assert texts and not schema.gaps
    for text in texts:
        assert (Decimal(text) / Decimal(step)) % 1 == 0


def test_a_multiple_in_a_wide_range_is_left_to_the_final_check():
    document = {"type": "number", "multipleOf": 0.07}
    schema = Schema(document)
    assert schema.gaps == {"multipleOf"} and allows(schema, 7000.01) and allows(schema, 7000.07)
    assert "`multipleOf`" in schema.check.fault("7000.01") and not schema.check.fault("7000.07")
    assert not Schema(document | {"minimum": 0, "maximum": 1}).gaps


@pytest.mark.parametrize("start", ["^", ""])
def test_thirty_pattern_properties_are_served(start):
    by_pattern = {f"{start}p{n}_": {"const": n} for n in range(30)}
    schema = Schema({"patternProperties": by_pattern, "additionalProperties": False})
    assert allows(schema, {"p7_x": 7}) and not allows(schema, {"p7_x": 8})
    assert not allows(schema, {"x": 7})
    assert start or schema.check.fault('{"p7_p8_": 7}')


def test_twelve_lookaheads_or_patterns_are_served():
    letters = "abcdefghijkl"
    regex = WholeRegex("".join(f"(?=.*{letter})" for letter in letters) + ".{12,30}")
    schema = Schema({"type": "string", "allOf": [{"pattern": letter} for letter in letters]})
    for constraint, spell in ((regex, str), (schema, json.dumps)):
        assert constraint.gaps == {"pattern"}
        assert accepts(constraint.grammar, spell(letters))
        assert constraint.check.fault(spell(letters)) is None
        assert constraint.check.fault(spell(letters.replace("l", "a")))


def test_a_limit_of_the_matcher_is_told_in_plain_words():
    with pytest.raises(GrammarError, match=r"^is too complex to enforce. Simplify it$"):
        start_matching('start: %json {"type": "integer", "multipleOf": 1e30}')


class Line(BaseModel):
    item: Quote
    code: str | None = Field(None, pattern=r"^[A-Z]{3}$")
    amount: float = Field(gt=0)


class Order(BaseModel):
    lines: list[Line]


def test_only_a_schema_whose_cost_is_known_is_plain():
    assert plain_size(Order.model_json_schema())
    recursive = {"anyOf": [{"items": {"$ref": "#"}}] * 2}
    doubling = forks(30)
    doubling["$defs"]["l30"] = {"type": "null"}
    combining = {"properties": {"a": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    forcing = {"items": {"items": {"const": 0}, "minItems": 300}, "minItems": 300}
    for costly in (rules(2), recursive, doubling, combining, forcing, {"pattern": "(?=a)"}):
        assert plain_size(costly) is None


@pytest.mark.anyio
async def test_a_broken_rule_is_enforced_next_and_a_wrong_multiple_is_sampled_again():
    backend, engine = scripted(hub_folder())
    wrong, right = '{"f30": true}', '{"f30": true, "g30": "a"}'
    wanted = JsonSchema("flags", schema=FORTY["if"])
    engine.texts = [wrong, right]
    assert (await complete(backend, response_format=wanted)).text == right
    assert [job.sampling.temperature for job in engine.jobs] == [0, 0]
    engine.texts = [wrong] * 2
    with pytest.raises(Forbidden):
        await chat(backend, response_format=wanted)

    tools = [Tool("pay", None, {"properties": {"sum": {"type": "number", "multipleOf": 0.07}}})]
    call = '<tool_call>\n{"name": "pay", "arguments": {"sum": %s}}\n</tool_call>'
    engine.texts = [call % 0.15, call % 0.14]
    reply = await chat(backend, tools=tools, tool_choice="required")
    assert reply.message.tool_calls[0].arguments == {"sum": 0.14}
    engine.texts = [call % 0.15] * 8
    with pytest.raises(Unsatisfied, match="`multipleOf` at /sum"):
        await chat(backend, tools=tools, tool_choice="required")
