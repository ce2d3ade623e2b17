"""A confidence is the probability that the model gave to what was served, and sampling keeps it."""

import json
import math
import random
from collections import Counter

import pytest

from pharia_skill import JsonSchema, Tool
from pharia_skill.csi.inference import TopLogprobs
from tests.support.checkpoints import hub_folder
from tests.support.replies import believing, chat, scripted

pytestmark = pytest.mark.anyio

QUOTE = {"type": "string", "format": "quote"}
SOURCE = "Send the lamp to New York or to New Haven."
KINDS = {
    "enum": (["billing", "billing_dispute", "shipping"], None),
    "number": ([1, 12, 12.5, 7], {"type": "number"}),
    "boolean": ([True, False], {"type": "boolean"}),
    "string": (["a lamp", "a desk", "none"], {"type": "string"}),
    "quote": (["New York", "New Haven", "lamp", None], {"anyOf": [QUOTE, {"type": "null"}]}),
}


def wanting(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return JsonSchema("reply", schema=schema)


@pytest.fixture(scope="module")
def model():
    return believing(hub_folder(), {})


@pytest.mark.parametrize("kind", KINDS)
async def test_each_kind_of_value_has_the_probability_that_the_model_gave_it(model, kind):
    (backend, engine), (values, shape) = model, KINDS[kind]
    for seed in range(20):
        pick = random.Random(seed)
        odds = [pick.random() ** 2 for _ in values]
        # Some of the model's belief goes to what the schema forbids.
        engine.beliefs = {'{"a": []}': (lost := pick.random())}
        chances = {v: (1 - lost) * own / sum(odds) for v, own in zip(values, odds, strict=True)}
        for value, chance in chances.items():
            engine.beliefs[json.dumps({"a": value})] = chance * 0.4
            engine.beliefs[json.dumps({"a": value, "b": 0})] = chance * 0.6
        params = {"temperature": seed % 2, "seed": seed, "confidence": True}
        wanted = wanting(a=shape or {"enum": values})
        reply = await chat(backend, SOURCE, response_format=wanted, **params)
        served = json.loads(reply.message.content)["a"]
        assert reply.confidence == pytest.approx({"/a": chances[served]})


@pytest.mark.parametrize("kind", ["enum", "quote"])
async def test_sampling_serves_each_value_as_often_as_the_model_would(model, kind):
    (backend, engine), (values, shape) = model, KINDS[kind]
    chances = dict(zip(values[-3:], (0.2, 0.05, 0.75), strict=True))
    engine.beliefs = {json.dumps({"a": value}): chance for value, chance in chances.items()}
    served, wanted = Counter(), wanting(a=shape or {"enum": values})
    for seed in range(120):
        reply = await chat(backend, SOURCE, response_format=wanted, temperature=1.0, seed=seed)
        served[json.loads(reply.message.content)["a"]] += 1
    for value, chance in chances.items():
        assert abs(served[value] - 120 * chance) < 3 * math.sqrt(120 * chance * (1 - chance))


@pytest.mark.parametrize(
    ("asked", "retried"),
    [
        ({"temperature": 0.3, "top_k": 40, "top_p": 0.9}, [(0.3, 40, 0.9)] * 3),
        ({}, [(0.8, None, 1), (1.0, None, 1), (1.2, None, 1)]),
        ({"temperature": 0.7, "top_k": 1}, [(0.8, None, 1), (1.0, None, 1), (1.2, None, 1)]),
    ],
)
async def test_a_retry_samples_as_the_caller_asked_unless_that_is_greedy(asked, retried):
    backend, engine = scripted(hub_folder(), *["[1, 1]"] * 3, "[1, 2]")
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    reply = await chat(backend, response_format=JsonSchema("a", schema=schema), seed=5, **asked)
    assert reply.message.content == "[1, 2]"
    used = [job.sampling for job in engine.jobs]
    assert [(round(one.temperature, 6), one.top_k, one.top_p) for one in used[1:]] == retried
    assert len({one.seed for one in used}) == 4


async def test_a_real_models_confidence_agrees_with_its_scores_of_the_same_text(load):
    backend = await load("smol")
    name = {"type": "string", "maxLength": 20}
    wanted = wanting(name=name, kind={"const": "xq zebra"}, shoe_size={"type": "integer"})
    params = {"messages": "Her name is Maria Lopez.", "response_format": wanted}
    told = await chat(backend, confidence=True, **params)
    plain = await chat(backend, logprobs="sampled", **params)
    assert (told.message, told.logprobs, plain.confidence) == (plain.message, [], {})

    tokens = [entry.sampled for entry in plain.logprobs]
    texts = [token.token for token in tokens]
    *words, end = (math.exp(t.logprob) for t in tokens[texts.index(b' "') : texts.index(b'",') + 1])
    assert 0.99 * math.prod(words) * end < told.confidence["/name"] < 1.01 * math.prod(words)
    # The grammar forced these tokens, and they count like any others.
    forced = tokens[texts.index(b"x") : texts.index(b'",', texts.index(b"x"))]
    assert told.confidence["/kind"] < 1.01 * math.exp(sum(token.logprob for token in forced))


async def test_confidence_leaves_the_logprobs_as_they_were_asked_for(model):
    backend, engine = model
    engine.beliefs = {'{"a": 1}': 0.5, '{"a": 2}': 0.3, '{"a": 3}': 0.2}
    params = {"response_format": wanting(a={"type": "integer"}), "logprobs": TopLogprobs(2)}
    told, plain = [await chat(backend, confidence=own, **params) for own in (True, False)]
    assert told.logprobs == plain.logprobs
    assert max(len(entry.top) for entry in told.logprobs) == 2


@pytest.mark.parametrize("family", ["solar", "qwen3-xml"])
async def test_each_argument_of_a_call_has_a_confidence(load, family):
    schema = wanting(size={"enum": ["S", "M"]}, gift={"type": "boolean"}).schema
    params = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "low"}
    reply = await chat(
        await load(family), tools=[Tool("f", None, schema)], confidence=True, **params
    )
    assert set(reply.confidence) == {"/0/size", "/0/gift"}
    assert all(0 < own < 1 for own in reply.confidence.values())
