"""`pharia-host tune` on a real sandbox, with a server that stands in for all models."""

import json
import random
import shutil
import zlib
from pathlib import Path

import pytest
from click.testing import CliRunner

from pharia_host.cli import main
from pharia_host.datasets import tune as tune_module
from pharia_host.tuning.signature import prompt_of
from pharia_skill.csi import ChatRequest, Message
from pharia_skill.tuning import read_folder, scorecard_of
from tests.datasets.conftest import lines
from tests.support.checkpoints import hub_folder, tiny_checkpoint
from tests.support.model_servers import Plain, model_server, says

WORDS = {"billing": "invoice", "shipping": "parcel", "software": "crash"}
TUNING = Path("desk.tuning")


def team_of(text):
    return next((team for team, word in WORDS.items() if word in text.lower()), "billing")


def embedded(text):
    row = [0.0] * 64
    for word in text.lower().split():
        row[zlib.crc32(word.encode()) % 64] += 1
    return row


def reply(body):
    """The large model knows the teams. The small one says billing, or copies its last example."""
    knows = body["model"] == "large"
    if "input" in body:
        data = [{"index": n, "embedding": embedded(text)} for n, text in enumerate(body["input"])]
        return Plain(200, {"data": data, "usage": {"prompt_tokens": 1}})
    if "questions" in body:
        team = team_of(body["state"]) if knows else "billing"
        answer = {"probabilities": {t: 0.8 if t == team else 0.1 for t in WORDS}, "noul": 0.3}
        usage = {"input_tokens": 1, "output_tokens": 0}
        return Plain(200, {"answers": dict.fromkeys(body["questions"], answer), "usage": usage})
    *earlier, last = body["messages"]
    if shown := [message["content"] for message in earlier if message["role"] == "assistant"]:
        return says(shown[-1])
    if "topic" in json.dumps(body["response_format"]):
        return says('{"topic": "none", "note": "mine"}')
    return says(json.dumps({"team": team_of(last["content"]) if knows else "billing"}))


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PHARIA_DATA_DIR", str(tmp_path / "data"))
    shutil.copy(Path(__file__).with_name("skills") / "desk.py", tmp_path)
    with model_server() as server:
        server.script(reply)
        aliases = ("default", "large", "embedding")
        models = (f'{name} = {{ source = "{name}", url = "{server.url}" }}' for name in aliases)
        Path("models.toml").write_text("\n".join(["[models]", *models]))
        yield server


def cases(number, how="decide", field="team", seed=0):
    seeded, made = random.Random(seed), []
    for row in range(number):
        team = list(WORDS)[row % 3]
        text = f"{WORDS[team]} {WORDS[team]} n{seeded.randrange(10**6)}"
        made.append({"input": {"text": text, "how": how}, "expected": {field: team}})
    return made


def command(name, rows, *flags):
    file = Path("cases.csv" if isinstance(rows, str) else "cases.jsonl")
    file.write_text(rows if isinstance(rows, str) else lines(rows))
    arguments = [name, "desk.py", str(file), "--config", "models.toml", "--report", "r.json"]
    return CliRunner().invoke(main, [*arguments, *flags], catch_exceptions=False)


def tune(rows, *flags):
    result = command("tune", rows, *flags)
    assert result.exit_code == 0, result.output
    return result, json.loads(Path("r.json").read_bytes())["calls"][0]


def outputs(rows):
    result = command("eval", rows)
    assert result.exit_code == 0, result.output
    return [case["output"] for case in json.loads(Path("r.json").read_bytes())["cases"]]


def test_a_tuned_skill_is_right_and_sure_where_it_was_neither(server):
    result, call = tune(cases(120, "extract"), "--target", "0.9")
    assert "extract('default', Route) has labels for team in 120 cases" in result.stderr
    assert (call["method"], call["whole"]["after"]["value"]) == ("head", 1)
    assert call["whole"]["before"]["value"] < 0.5
    # The cases that test the threshold are in no other figure.
    assert (call["whole"]["guarantee"]["cases"], call["whole"]["after"]["cases"]) == (40, 80)
    assert "With 90% confidence, at least 90% of the sure answers are right" in result.stdout
    assert "text of your cases" not in result.stdout
    assert not any(b"invoice" in content for content in read_folder(TUNING).values())
    assert "large" not in {request["model"] for request in server.requests}
    assert scorecard_of(read_folder(TUNING)).right_when_sure.value == 1

    new, vague = cases(6, "extract", seed=1), {"text": "invoice parcel crash", "how": "extract"}
    *clear, unclear = outputs([*new, {"input": vague, "expected": {"team": "billing"}}])
    assert [found["team"] for found in clear] == [case["expected"]["team"] for case in new]
    assert (any(found["sure"] for found in clear), unclear["sure"]) == (True, False)


def test_copies_are_one_case_so_that_nothing_is_sure_and_it_says_how_many_it_needs():
    rows = [
        {**case, "input": {"text": spell(case["input"]["text"]), "id": id}}
        for case in cases(15)
        for id, spell in enumerate([str, str.upper, " {}\n".format, str, str.title])
    ]
    result, call = tune(rows, "--target", "90%", "--html", "r.html")
    assert "in 15 cases. Left out: 60 duplicates." in result.stderr
    assert (call["cases"], call["whole"]["guarantee"]["threshold"]) == (15, None)
    assert 66 <= call["whole"]["guarantee"]["needed"] < 100
    assert [found["sure"] for found in outputs(cases(3))] == [False] * 3
    page = Path("r.html").read_text()
    assert ("too few cases to prove 90%" in page, page.count("<polyline")) == (True, 2)
    assert "decide(&#39;default&#39;" in page


def test_examples_fill_in_what_has_no_label_and_tuning_again_starts_afresh():
    result, call = tune(cases(15, "summary", "topic"))
    assert (call["method"], call["whole"]["after"]["value"]) == ("examples", 1)
    assert "It holds the text of your cases" in result.stdout
    assert "`head` is not tried" in result.stderr
    (stored,) = json.loads((TUNING / "tuning.json").read_bytes())["calls"]
    assert {answer["note"] for _, answer in stored["examples"]} == {"mine"}
    assert stored["prompt"] == prompt_of(ChatRequest("default", [Message.user("Any text.")]))

    (TUNING / "NOTES.txt").write_text("mine")
    (TUNING / "adapter-7.safetensors").write_text("old")
    _, again = tune(cases(15, "summary", "topic"), "--methods", "head")
    assert (again["method"], again["whole"]["before"]["value"]) == ("none", 0)
    assert not scorecard_of(read_folder(TUNING)).holds_cases
    kept = {"NOTES.txt", "tuning.json", "scorecard.json", "arrays.safetensors"}
    assert {path.name for path in TUNING.iterdir()} == kept


def test_the_labels_answer_for_the_model_and_a_question_without_labels_is_not_asked(server):
    tune(cases(30), "--methods", "head")
    assert sum("urgent" in request.get("questions", ()) for request in server.requests) == 3


def test_nothing_is_kept_where_nothing_does_better():
    rows = [{**case, "expected": {"team": "Billing"}} for case in cases(12, "lone")]
    result, call = tune(rows)
    assert (call["method"], call["whole"]["after"]["value"]) == ("none", 1)
    assert "keeps no method" in result.stdout


@pytest.mark.services
def test_an_adapter_is_trained_kept_and_served():
    folder = tiny_checkpoint(Path("tiny").absolute(), tokenizer=hub_folder(), eos_token_id=2)
    Path("models.toml").write_text(f'[models]\ndefault = "{folder}"')
    # Whatever the random model prefers, one of these is news to it.
    untuned = outputs(cases(1))[0]["team"]
    team = "shipping" if untuned == "software" else "software"
    rows = [{**case, "expected": {"team": team}} for case in cases(30)]
    _, call = tune(rows, "--methods", "adapter")
    assert (call["method"], call["whole"]["after"]["value"]) == ("adapter", 1)
    assert outputs(cases(1))[0]["team"] == team


def test_a_label_that_is_no_option_counts_as_wrong():
    rows = cases(15) + [
        {"input": {"text": f"n{n}"}, "expected": {"team": "legal"}} for n in range(5)
    ]
    result = command("tune", rows, "--methods", "head", "--fail-under", "0.8")
    assert 'such as "legal". Those count as wrong.' in result.stderr
    assert (result.exit_code, "The score, 75.0%, is under 80%" in result.stderr) == (1, True)


def test_a_teachers_cases_are_learnt_from_but_are_in_no_figure():
    own, blank = cases(12), cases(70, seed=1)
    rows = [f"{case['input']['text']},{case['expected']['team']}" for case in own]
    rows += [f"{case['input']['text']}," for case in blank + own]
    table = "\n".join(["text,expected.team", *rows])
    result, call = tune(table, "--teacher", "large", "--target", "0.9", "--methods", "head")
    assert (call["cases"], call["model_labelled"], call["whole"]["after"]["cases"]) == (12, 70, 12)
    assert call["whole"]["guarantee"]["threshold"] is None
    assert "70 more are model-labelled by 'large'" in result.stdout


def test_a_teacher_alone_teaches_but_proves_nothing():
    inputs = [case["input"] for case in cases(70, "extract")]
    result, call = tune(inputs, "--teacher", "large", "--target", "0.9", "--methods", "head")
    assert "100.0% agree with the teacher" in result.stdout
    assert "model-labelled cases prove nothing" in result.stdout
    assert (call["cases"], scorecard_of(read_folder(TUNING)).against_teacher) == (0, True)
    assert outputs(cases(2, "extract"))[1] == {"team": "shipping", "topic": None, "sure": False}


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        (cases(4, field="topic"), "", "No call got labels"),
        (cases(4), "", "No call has labels in 10 distinct cases"),
        (cases(4, "acts"), "", "since tuning lets no skill act"),
        (cases(4, "words"), "", "about several texts"),
        (cases(4), "--teacher nobody", "Model 'nobody' is not served"),
        (cases(10), "--methods adapter", "remote"),
        (cases(4), "--methods haed", "takes some of head,examples,adapter"),
        (cases(4), "--url localhost", "No such option"),
        (cases(4), "--retry-failed", "No such option"),
        (cases(4), "--accept-changes", "No such option"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_tuned_is_refused_with_its_cause(rows, flags, cause):
    result = command("tune", rows, *flags.split())
    assert (result.exit_code > 0, cause in result.stderr) == (True, True), result.stderr
    assert not TUNING.exists()


def test_without_the_extra_the_adapter_is_left_out_or_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(tune_module, "_can_train", lambda: False)
    refused = command("tune", cases(10), "--methods", "head,adapter")
    assert (refused.exit_code, "pharia-local[tune]" in refused.stderr) == (1, True)
    assert (
        "`adapter` is not tried for decide('default', team, urgent): an"
        in tune(cases(10))[0].stderr
    )


def test_a_server_that_fails_stops_the_tuning_and_leaves_the_earlier_one(server):
    tune(cases(10), "--methods", "head")
    earlier = read_folder(TUNING)
    server.script(lambda body: Plain(401, "no") if "messages" in body else reply(body))
    assert command("tune", cases(12, "extract")).exit_code == 1
    assert read_folder(TUNING) == earlier
