"""Where a model is unsure of the quote that answers a question, the best whole span is served."""

import json
from dataclasses import replace

import pytest

from pharia_host.config.limits import Limits
from pharia_host.engine.jobs import ModelSpec
from pharia_host.inference.local import ChatModel
from pharia_host.inference.quotes import Relevance
from pharia_skill import JsonSchema
from pharia_skill.csi.inference.streams import join_chat
from tests.support.checkpoints import hub_folder
from tests.support.replies import believing, chat_events

pytestmark = pytest.mark.anyio

QUOTE = {"type": "string", "format": "quote"}
ISLAND = (
    "Ada Holm founded the harbour school in 1911. The lighthouse on the northern cliff was built "
    "by Nils Berg. The ferry carries 240 passengers, and its engine was made in Kiel. "
    "The island's only bakery belongs to Greta Lund."
)
ASTRAY = [("It zebra", 0.55), ("It", 0.001)]
"""The model would begin with "It", and then write what is not in the source."""


@pytest.fixture(scope="module")
def model():
    return believing(hub_folder(), {})


async def ask(model, source, beliefs, shape=QUOTE, question="What?", **params):
    """The answer as it was streamed, and its confidence."""
    backend, engine = model
    engine.beliefs = {json.dumps({"answer": a}, ensure_ascii=False): p for a, p in beliefs}
    engine.beliefs['{"answer": "zebra"}'] = 1 - sum(engine.beliefs.values())
    schema = {"type": "object", "properties": {"answer": shape}, "required": ["answer"]}
    params |= {"response_format": JsonSchema("reply", schema=schema), "sources": [source]}
    events = await chat_events(backend, f"{question}\n\n{source}", confidence=True, **params)
    reply = join_chat(events)
    return json.loads(reply.message.content)["answer"], reply.confidence.get("/answer")


@pytest.mark.parametrize(
    ("source", "better", "served"),
    [
        ("It goes to Oslo today.", "Oslo", "Oslo"),
        ('It says hello, "dear" friend.', 'hello, "dear" friend', 'hello, "dear" friend'),
        ("It goes to one\ntwo and back.", "one two", "one\ntwo"),
        ("It goes to Tromsø today.", "Tromsø", "Tromsø"),
    ],
)
async def test_a_likelier_span_is_served_with_its_own_probability(model, source, better, served):
    assert await ask(model, source, [*ASTRAY, (better, 0.4)]) == (served, pytest.approx(0.4))


@pytest.mark.parametrize(
    ("better", "shape"),
    [
        ("5 tons", QUOTE),
        ("Paris", QUOTE),
        ("weighs", QUOTE | {"maxLength": 3}),
        ("weighs", QUOTE | {"pattern": "^I"}),
    ],
    ids=["half a number", "not in the source", "too long", "against the pattern"],
)
async def test_no_span_is_chosen_that_the_schema_or_the_source_rules_out(model, better, shape):
    answer, _ = await ask(model, "It weighs 1.5 tons.", [*ASTRAY, (better, 0.4)], shape)
    assert answer == "It"


async def test_a_quote_that_runs_on_is_judged_before_any_of_it_is_streamed(model):
    source = "It " + "goes on and " * 10 + "ends in Oslo."
    beliefs = [("It zebra", 0.55), (source, 0.001), ("Oslo", 0.1)]
    assert await ask(model, source, beliefs) == ("Oslo", pytest.approx(0.1))


async def test_a_long_quote_that_the_model_means_is_not_traded_for_a_short_one(model):
    sentence = ISLAND[: ISLAND.index(" The ferry")]
    beliefs = [(sentence, 0.4), ("Ada Holm", 0.02), ("Nils Berg", 0.02)]
    answer, _ = await ask(model, ISLAND, beliefs, question="Copy what it says of the founders.")
    assert answer == sentence


async def test_the_question_settles_between_spans_that_are_about_as_likely(model):
    beliefs = [("Ada Holm", 0.3), ("Greta Lund", 0.2)]
    question = "To whom does the island's only bakery belong?"
    assert (await ask(model, ISLAND, beliefs, question=question))[0] == "Greta Lund"
    assert (await ask(model, ISLAND, beliefs, question=""))[0] == "Ada Holm"

    sure = [("Ada Holm", 0.85), ("Greta Lund", 0.1)]
    assert (await ask(model, ISLAND, sure, question=question))[0] == "Ada Holm"

    lists = [([answer], chance) for answer, chance in beliefs]
    shape = {"type": "array", "items": QUOTE}
    assert (await ask(model, ISLAND, lists, shape, question=question))[0] == ["Ada Holm"]


async def test_a_model_that_keeps_no_prefixes_costs_no_search(model):
    backend, engine = model
    info = replace(backend.info, reuses_prefixes=False)
    forgetful = ChatModel(engine, ModelSpec("model", hub_folder()), info, Limits())
    answer, _ = await ask((forgetful, engine), "It goes to Oslo.", [*ASTRAY, ("Oslo", 0.4)])
    assert answer == "It"


@pytest.mark.parametrize(
    ("text", "question", "near", "far", "asked"),
    [
        (ISLAND, "Who owns the bakery?", "Greta Lund", "Ada", "bakery"),
        ("Ада основала школу в порту. Пекарня у Греты.", "Чья пекарня?", "Греты", "Ада", "Пекарня"),
    ],
)
def test_a_span_is_relevant_near_the_questions_words_and_not_as_one(
    text, question, near, far, asked
):
    def relevance(quote):
        return Relevance(question, text).of(text.index(quote), text.index(quote) + len(quote))

    assert relevance(near) > relevance(far) > relevance(asked)
