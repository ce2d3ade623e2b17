import pytest

TEAM = {
    "type": "choice",
    "instructions": "Which team should handle this message?",
    "criteria": {"shipping": None, "billing": None},
}


def test_each_type_of_question_is_answered_in_its_own_shape(host):
    questions = {
        "team": TEAM,
        "angry": {"type": "noul", "instructions": "Is the customer angry?"},
        "urgent": {"type": "score", "instructions": "How urgent?", "criteria": ["low", {"a": 1}]},
    }
    body = {"state": {"message": "You charged my card twice."}, "questions": questions}
    reply = host.http.post("/v1/systemone", json=body).raise_for_status().json()
    team, angry, urgent = reply["answers"].values()
    assert (reply["model"], reply["usage"]["output_tokens"]) == ("default", 0)
    assert list(team["probabilities"]) == ["shipping", "billing"]
    assert team["probabilities"][team["choice"]] > 0.5
    assert sum(team["probabilities"].values()) == pytest.approx(1)
    assert angry.keys() == {"type", "noul"}
    assert urgent["legend"] == {"0": "low", "1": '{"a":1}'}
    assert urgent["score"] == pytest.approx(urgent["probabilities"]["1"])


@pytest.mark.parametrize(
    ("given", "status", "reason"),
    [
        ({"questions": {"fine": TEAM, "odd": TEAM | {"type": "rank"}}}, 400, "question 'odd'"),
        ({"questions": {"one": TEAM | {"criteria": {"a": None}}}}, 400, "question 'one'"),
        ({"questions": {}}, 400, "at least one"),
        ({"state": 5}, 400, "the state must be"),
        ({"state": "word " * 9000}, 400, "holds 8,192 tokens"),
        ({"model": "embedding"}, 400, "cannot decide"),
        ({"model": "other"}, 404, "is not served here"),
    ],
)
def test_a_refusal_names_its_cause(host, given, status, reason):
    body = {"state": "Hello", "questions": {"team": TEAM}} | given
    response = host.http.post("/v1/systemone", json=body)
    assert response.status_code == status
    assert reason in response.json()["error"]["message"]
