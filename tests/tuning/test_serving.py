"""The host's CSI under a tuning. Remote stand-ins for the models show what each was asked."""

import json
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Literal

import pytest
from pydantic import BaseModel, create_model, field_validator

from pharia_host.calls.access import Grants
from pharia_host.calls.call import Call
from pharia_host.config.settings import Settings
from pharia_host.csi.host import BlockingCsi, HostCsi
from pharia_host.testing.embedded import EmbeddedHost
from pharia_host.tuning import refusal
from pharia_host.tuning.confidence import Calibration, Curve
from pharia_host.tuning.examples import Examples, decision_with, room_in
from pharia_host.tuning.format import Base, TunedCall, Tuning
from pharia_host.tuning.refusal import TuningRefused
from pharia_host.tuning.signature import prompt_of
from pharia_skill.csi import (
    ChatParams,
    ChatRequest,
    Choice,
    DecisionRequest,
    Message,
    Quote,
    YesNo,
    YesNoAnswer,
)
from pharia_skill.csi.extraction import PART
from pharia_skill.csi.inference import Assessment
from pharia_skill.testing import RecordingCsi, ReplayCsi, ScriptedCsi
from tests.support.model_servers import Plain, model_server, says
from tests.tuning.tunings import (
    CASES,
    TEAMS,
    Route,
    bag_of_words,
    deciding,
    embedder,
    extracting,
    extraction,
    files_of,
    with_head,
    write,
)

BIG = Base(source="big", fingerprint="")
CLEAR, VAGUE = [Message.user("my invoice is wrong")], [Message.user("hello there")]
TEAM = Choice("Which team?", TEAMS)


def embeddings(body):
    rows = bag_of_words(body["input"]).tolist()
    data = [{"index": n, "embedding": row} for n, row in enumerate(rows)]
    return Plain(200, {"data": data, "usage": {"prompt_tokens": 1}})


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with model_server() as chats, model_server() as words:
        words.script(embeddings)
        big = {"source": "big", "url": chats.url}
        models = {"default": big, "large": big, "embedding": {"source": "words", "url": words.url}}
        settings = Settings(models=models, data_dir=tmp_path_factory.mktemp("data"))
        with EmbeddedHost.open(settings) as host:
            yield host, chats


@pytest.fixture
def model(served):
    served[1].script(says('{"team": "shipping"}'))
    return served[1]


@pytest.fixture
def tuned(served, model):
    """Gives the CSI of one run of a skill that has these calls."""
    host = served[0]

    def run(*calls, others=(), grants=None):
        tuning = Tuning.read(Tuning(calls, frozenset(others)).files())
        call = Call(grants or Grants.local(host.services.settings), tuning=tuning)
        csi = stack.enter_context(closing(BlockingCsi(HostCsi(host.services, call), host.loop)))
        csi.check_tuning()
        return csi

    with ExitStack() as stack:
        yield run


def test_a_head_answers_without_a_language_model_and_knows_when_it_is_sure(tuned, model):
    csi = tuned(with_head(extracting(Route)))
    clear, vague = (csi.extract_detailed("default", text, Route) for text in (CLEAR, VAGUE))
    assert (clear.value.team, clear.sure, clear.unsure) == ("billing", True, [])
    assert (vague.sure, vague.unsure) == (False, ["/team"])
    assert clear.confidence["/team"] > 0.8 > vague.confidence["/team"]
    assert csi.extract("default", [Message.user("reset password")], Route).team == "password_reset"
    assert csi.extract_stream("default", CLEAR, Route).result.sure is True
    assert csi.extract_detailed("default", [Message.user(" ")], Route).sure is False
    assert model.requests == []


def test_without_a_target_nothing_is_said_to_be_sure(tuned):
    csi = tuned(with_head(extracting(Route), calibration=Calibration(fields={"/team": Curve()})))
    found = csi.extract_detailed("default", VAGUE, Route)
    assert (found.sure, found.unsure) == (None, [])


def test_a_decision_is_tempered_and_follows_the_order_of_the_options(tuned):
    def decide(temperature, question):
        curve = Curve(temperature=temperature, threshold=0.8)
        calibration = Calibration(fields={"/team": curve}, whole=curve, target=0.9)
        csi = tuned(with_head(deciding(team=TEAM), calibration=calibration))
        return csi.decide("default", "my parcel is late", {"team": question})

    plain, warm = decide(1, TEAM), decide(4, Choice("Which team?", TEAMS[::-1]))
    assert (plain["team"].choice, plain["team"].sure, plain.sure) == ("shipping", True, True)
    assert (warm["team"].choice, warm.sure, warm.unsure) == ("shipping", False, ["team"])
    roots = {team: p**0.25 for team, p in plain["team"].probabilities.items()}
    assert warm["team"].confidence == pytest.approx(roots["shipping"] / sum(roots.values()))


def test_a_recording_keeps_what_was_sure(tuned, tmp_path):
    def skill(csi):
        found = csi.extract_detailed("default", VAGUE, Route)
        streamed = csi.extract_stream("default", CLEAR, Route).result
        return found, streamed, csi.decide("default", "my parcel", {"team": TEAM})

    calls = with_head(extracting(Route)), with_head(deciding(team=TEAM))
    recording = RecordingCsi(tuned(*calls))
    skill(recording)
    recording.save(tmp_path / "calls.json")
    assert skill(ReplayCsi(tmp_path / "calls.json")) == skill(tuned(*calls))


def test_after_a_validators_objection_a_head_gives_its_next_best_answer(tuned):
    class NotBilling(Route):
        @field_validator("team")
        @classmethod
        def closed(cls, team):
            assert team != "billing"
            return team

    csi = tuned(with_head(extracting(NotBilling)))
    found = csi.extract_detailed("default", [Message.user("invoice charged parcel")], NotBilling)
    assert (found.value.team, found.sure) == ("shipping", False)


def test_a_second_attempt_is_never_sure_since_no_threshold_was_tested_on_one(tuned, model):
    class Summed(Route):
        summary: Literal["Wrong."] | int

        @field_validator("summary")
        @classmethod
        def in_words(cls, summary):
            assert summary != 1
            return summary

    model.script(*(says(json.dumps({"team": "billing", "summary": s})) for s in (1, "Wrong.")))
    csi = tuned(with_head(extracting(Summed), model=BIG))
    second, first = (csi.extract_detailed("default", CLEAR, Summed) for _ in range(2))
    assert (second.sure, second.unsure, first.sure) == (False, ["/team"], True)


@pytest.mark.parametrize(("prompt", "sure"), [("Route it.", True), ("Route it well.", False)])
def test_only_the_prompt_that_was_tuned_gives_sure_answers(tuned, model, caplog, prompt, sure):
    class Summed(Route):
        summary: str

    model.script(says('{"team": "billing", "summary": "Wrong."}'))
    learnt = prompt_of(ChatRequest("default", [Message.system("Route it."), *VAGUE]))
    csi = tuned(with_head(extracting(Summed), model=BIG, prompt=learnt))
    assert csi.extract_detailed("default", [Message.system(prompt), *CLEAR], Summed).sure is sure
    assert ("prompt has changed" in caplog.text) is not sure


def test_the_model_writes_the_other_fields_around_a_heads_pick(tuned, model):
    class Summed(Route):
        summary: str

    model.script(says('{"team": "billing", "summary": "Wrong."}'))
    found = tuned(with_head(extracting(Summed), model=BIG)).extract_detailed(
        "default", CLEAR, Summed
    )
    assert (found.value.summary, found.sure) == ("Wrong.", True)
    team = model.requests[0]["response_format"]["json_schema"]["schema"]["properties"]["team"]
    assert "billing" in json.dumps(team)
    assert "shipping" not in json.dumps(team)


def with_examples(signature, answers, shown=2):
    examples = Examples(list(answers.items()), bag_of_words(list(answers)), shown)
    return TunedCall(signature, BIG, embedder(), examples=examples)


ROUTES = {text: {"team": team} for text, team in CASES.items()}


def said(request):
    return [message["content"] for message in request["messages"] if message["role"] != "system"]


def test_the_nearest_cases_are_shown_with_the_nearest_last(tuned, model):
    csi = tuned(with_examples(extracting(Route), ROUTES))
    csi.extract(
        "default", [Message.system("Route it."), Message.user("parcel never late arrived")], Route
    )
    answer = '{"team": "shipping"}'
    assert said(model.requests[0])[:4] == [
        "my parcel is late",
        answer,
        "the parcel never arrived",
        answer,
    ]
    assert model.requests[0]["messages"][0]["content"].startswith("Route it.")


def test_an_example_cannot_be_quoted(tuned, model):
    class Proof(BaseModel):
        words: Quote

    csi = tuned(with_examples(extracting(Proof), {"my parcel is late": {"words": "late"}}))
    model.script(says('{"words": "late"}'), says('{"words": "lost"}'))
    asked = extraction(Proof, messages=[Message.user("my parcel is lost")])
    assert json.loads(csi.chat_concurrent([asked])[0].message.content) == {"words": "lost"}
    words = csi.extract("default", asked.messages, Proof).words
    assert (words.source, words.start) == (0, 13)


def test_examples_give_way_where_a_remote_context_is_full(tuned, model):
    def short_only(body):
        error = {"message": "Too many tokens.", "code": "context_length_exceeded"}
        return Plain(400, {"error": error}) if len(said(body)) > 3 else says('{"team": "billing"}')

    model.script(short_only)
    csi = tuned(with_examples(extracting(Route), ROUTES, shown=6))
    assert csi.extract("default", CLEAR, Route).team == "billing"
    assert len(said(model.requests[-1])) == 3


def test_examples_leave_a_local_context_room_for_the_request_and_its_reply():
    examples = with_examples(extracting(Route), ROUTES, shown=6).examples
    request = extraction(Route, messages=CLEAR)
    request.params = ChatParams(max_tokens=500, response_format=request.params.response_format)
    (vector,) = bag_of_words(["my invoice is wrong"])
    counts = [len(examples.nearest(vector, room_in(n, request, 100))) for n in (600, 1000, 4000)]
    assert counts[0] == 0 < counts[1] < counts[2] == 6


def test_a_stub_can_script_what_is_sure():
    answer = YesNoAnswer(True, 0.6, {False: 0.4, True: 0.6}, 0.6, sure=False)
    csi = ScriptedCsi([Route(team="billing"), Assessment(sure=False, unsure=["/team"])], answer)
    assert csi.extract_detailed("default", CLEAR, Route).unsure == ["/team"]
    decision = csi.decide("default", "text", {"spam": YesNo("Spam?")})
    assert (decision.sure, decision.unsure) == (False, ["spam"])


def test_a_question_is_shown_only_its_own_answers():
    request = DecisionRequest("default", "now", {"spam": YesNo("Spam?"), "team": TEAM})
    examples = [("win", {"spam": "true"})]
    assert decision_with(request, "spam", examples).state == "win\nAnswer: Yes\n\nText:\nnow"
    assert decision_with(request, "team", examples).state == "now"


def test_an_answer_that_is_not_sure_may_be_asked_of_another_alias(tuned):
    csi = tuned(with_head(extracting(Route)))
    assert csi.extract_detailed("default", VAGUE, Route).sure is False
    second = csi.extract_detailed("large", VAGUE, Route)
    assert (second.value.team, second.sure) == ("shipping", None)


def test_a_changed_call_is_refused_and_any_other_runs_as_it_is(tuned, model):
    csi = tuned(with_head(extracting(Route)), with_head(deciding(team=TEAM)))
    wider = create_model("Route", team=(Literal[*TEAMS, "legal"], ...))
    with pytest.raises(TuningRefused, match=r"extract\('default', Route\), .* changed its schema"):
        csi.extract("default", CLEAR, wider)
    with pytest.raises(TuningRefused, match="now asks 'large'"):
        csi.extract("large", CLEAR, Route)
    with pytest.raises(TuningRefused, match="changed its questions"):
        csi.decide("default", "text", {"team": Choice("Which team?", TEAMS[:2])})
    assert model.requests == []
    other = create_model("Other", team=(str, ...), note=(str, ""))
    assert csi.extract("default", CLEAR, other).team == "shipping"
    seen = tuned(with_head(extracting(Route)), others=[extracting(wider).key])
    assert seen.extract("default", CLEAR, wider).team == "shipping"


def test_a_lone_question_that_is_reworded_is_refused(tuned):
    csi = tuned(TunedCall(deciding(question=YesNo("Is it spam?")), BIG))
    with pytest.raises(TuningRefused, match="changed its questions"):
        csi.decide("default", "text", YesNo("Is this junk mail?"))


def test_what_runs_untuned_in_a_tuned_calls_place_is_warned_of_once(tuned, monkeypatch):
    warned = []
    monkeypatch.setattr(refusal.log, "warning", lambda text, *values: warned.append(text % values))
    csi, part = tuned(with_head(extracting(Route))), extraction(Route)
    whole = part.params.response_format
    part.params = ChatParams(response_format=replace(whole, name=whole.name + PART))
    other = create_model("Other", team=(str, ...), note=(str, ""))
    for _ in range(2):
        assert csi.extract_detailed("default", CLEAR, other).sure is None
        assert csi.chat_concurrent([part])[0].sure is None
    unseen, in_parts = warned
    assert "extract('default', Other) runs untuned" in unseen
    assert "in parts, untuned" in in_parts


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (
            TunedCall(extracting(Route), Base(source="granite", fingerprint="f")),
            "tuned with granite as 'default', which is big here",
        ),
        (TunedCall(extracting(Route), BIG, adapter=b"lora"), "remote"),
        (
            with_head(extracting(Route), embed=lambda texts: bag_of_words(texts)[:, ::-1].copy()),
            "as 'embedding', which has other weights here",
        ),
    ],
)
def test_a_skill_is_refused_on_models_that_it_did_not_learn_with(tuned, call, reason):
    with pytest.raises(TuningRefused, match=reason):
        tuned(call)


def test_a_tuning_uses_only_models_that_its_namespace_may(tuned):
    with pytest.raises(TuningRefused, match="embedding"):
        tuned(with_head(extracting(Route)), grants=Grants())


def test_the_fixtures_give_a_skill_its_tuning_and_nobody_else(served, model, tmp_path):
    (file := tmp_path / "routing.py").write_text(
        "from pharia_skill import Csi, Message, skill\n"
        "@skill\n"
        "def routing(csi: Csi, input: Route) -> Route:\n"
        "    return csi.extract('default', [Message.user('my invoice is wrong')], Route)\n"
    )
    write(tmp_path / "routing.tuning", files_of(with_head(extracting(Route))))
    module = {"__file__": str(file), "Route": Route}
    exec(file.read_text(), module)
    with served[0].csi() as csi:
        assert module["routing"](csi, Route(team="shipping")).team == "billing"
        assert csi.extract("default", CLEAR, Route).team == "shipping"
