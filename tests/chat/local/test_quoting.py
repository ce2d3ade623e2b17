"""A quote that the model is unsure of is chosen as a whole."""

import json
import math
from dataclasses import replace

import pytest

from pharia_host.chat.local import LocalBackend
from pharia_host.chat.steering.relevance import Relevance
from pharia_host.config.limits import Limits
from pharia_host.constraints.json.grammar import spell
from pharia_host.constraints.json.quotes import QuoteSources
from pharia_host.engine.jobs import ModelSpec, Scores, TokenLikelihood, TokenLogprobs
from pharia_host.tasks import run_all
from pharia_skill import JsonSchema
from pharia_skill.csi.inference import MessageAppend
from tests.support.checkpoints import hub_folder
from tests.support.replies import chat, chat_events, scripted

pytestmark = pytest.mark.anyio

QUOTE = {"type": "string", "format": "quote"}
ISLAND = (
    "Ada Holm founded the harbour school in 1911. The lighthouse on the northern cliff was built "
    "by Nils Berg. The ferry carries 240 passengers, and its engine was made in Kiel. "
    "The island's only bakery belongs to Greta Lund."
)


def wanting(answer=QUOTE):
    schema = {"type": "object", "properties": {"answer": answer}, "required": ["answer"]}
    return JsonSchema("reply", schema=schema)


def believing(written, beliefs, *rest):
    """A model that writes `written` with little conviction, and finds each of `beliefs` as likely
    as it says: its first token has that probability, and all that follows is certain."""
    backend, engine = scripted(hub_folder(), written, *rest)
    engine.likelihood, engine.scored = TokenLikelihood(-2.0, forced=False), 0
    encode, raw = engine.tokenizer.encode_onward, engine.tokenizer.raw
    paths = {(*encode(spell(quote)[1:-1]), *encode('"')): p for quote, p in beliefs}

    async def score(job):
        engine.scored += 1
        begin = max(n for n in range(job.start) if raw.decode([job.tokens[n]]).endswith('"')) + 1
        rows = []
        for at in range(job.start, len(job.tokens)):
            said = tuple(job.tokens[begin:at])
            top = {
                path[len(said)]: 0.0 if said else math.log(p)
                for path, p in paths.items()
                if path[: len(said)] == said and len(path) > len(said)
            }
            rows.append(TokenLogprobs(top.get(job.tokens[at], -20.0), list(top.items())))
        return Scores(rows, [])

    engine.score = score
    return backend, engine


async def answer(backend, source, shape=QUOTE, **params):
    reply = await chat(backend, source, response_format=wanting(shape), **params)
    return json.loads(reply.message.content)["answer"]


async def test_a_small_model_answers_and_does_not_restate_the_question(load):
    backend = await load("smol")
    cases = {
        "Who built the lighthouse on the northern cliff?": "Nils Berg",
        "Who founded the harbour school?": "Ada Holm",
        "Where was the engine of the ferry made?": "Kiel",
        "To whom does the only bakery belong?": "Greta Lund",
    }
    given = await run_all(answer(backend, f"{ISLAND}\n\n{q}", sources=[ISLAND]) for q in cases)
    assert sum(a.rstrip(".") == b for a, b in zip(given, cases.values(), strict=True)) >= 3, given


@pytest.mark.parametrize(
    ("source", "better"),
    [
        ("It goes to Oslo today.", "Oslo"),
        ('It says hello, "dear" friend.', 'hello, "dear"'),
        ("It goes to one\ntwo and back.", "one\ntwo"),
        ("It goes to Tromsø today.", "Tromsø"),
    ],
)
async def test_a_likelier_span_takes_the_place_of_the_written_one(source, better):
    backend, _ = believing('{"answer": "It"}', [(better, 0.4)])
    reply = await chat(backend, source, response_format=wanting(), confidence=True)
    assert json.loads(reply.message.content) == {"answer": better}
    assert reply.confidence["/answer"] == pytest.approx(0.4)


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
async def test_no_span_is_chosen_that_the_schema_or_the_source_rules_out(better, shape):
    backend, _ = believing('{"answer": "It"}', [(better, 0.9)])
    assert await answer(backend, "It weighs 1.5 tons.", shape) == "It"


async def test_a_quote_that_runs_on_is_judged_before_any_of_it_is_streamed():
    source = "It " + "goes on and " * 10 + "ends in Oslo."
    backend, _ = believing(json.dumps({"answer": source}), [("Oslo", 0.1)], "}")
    events = await chat_events(backend, source, response_format=wanting())
    streamed = "".join(event.content for event in events if isinstance(event, MessageAppend))
    assert json.loads(streamed) == {"answer": "Oslo"}


async def test_a_model_that_is_sure_or_keeps_no_prefixes_costs_no_search():
    backend, engine = believing('{"answer": "It"}', [("Oslo", 0.9)], '{"answer": "It"}')
    info = replace(backend.info, reuses_prefixes=False)
    forgetful = LocalBackend(engine, ModelSpec("model", hub_folder()), info, Limits())
    assert await answer(forgetful, "It goes to Oslo.") == "It"
    engine.likelihood = TokenLikelihood(-0.01, forced=False)
    assert (await answer(backend, "It goes to Oslo."), engine.scored) == ("It", 0)


def test_a_span_is_relevant_near_the_words_of_the_question_and_not_as_one_of_them():
    def relevance(question, quote):
        start = ISLAND.index(quote)
        message = f"{ISLAND}\n\n{question}"
        return Relevance(message, QuoteSources((ISLAND,))).of(start, start + len(quote))

    question = "Who owns the bakery?"
    assert relevance(question, "Greta Lund") > relevance(question, "Ada")
    assert relevance(question, "bakery") < 0
    assert relevance("", "Greta Lund") == relevance("", "Ada") == 0


@pytest.mark.parametrize(
    ("source", "second", "share"),
    [
        ("From Bern to Graz", "Graz", 1),
        ("From Bern to Graz", "Bern", 0.5),
        ("From Bern to Graz", "Bern to Graz", 0.5),
        ("From Bern to Bern", "Bern", 1),
    ],
)
async def test_quotes_that_claim_the_same_words_share_their_confidence(source, second, share):
    backend, engine = scripted(hub_folder(), json.dumps({"answer": ["Bern", second]}))
    engine.likelihood = TokenLikelihood(0.0, forced=False)
    wanted = wanting({"type": "array", "items": QUOTE})
    reply = await chat(backend, source, response_format=wanted, confidence=True)
    assert (reply.confidence["/answer/0"], reply.confidence["/answer/1"]) == (share, share)


@pytest.mark.parametrize(
    ("shape", "written", "wanted"),
    [(QUOTE, "Ada", "Greta"), ({"type": "array", "items": QUOTE}, ["Ada"], ["Ada"])],
)
async def test_the_question_sways_a_quote_but_not_the_items_of_a_list(shape, written, wanted):
    backend, _ = believing(json.dumps({"answer": written}), [("Greta", 0.001)])
    message = f"{ISLAND}\n\nTo whom does the island's only bakery belong?"
    assert await answer(backend, message, shape, sources=[ISLAND]) == wanted
