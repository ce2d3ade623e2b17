import re

import httpx2
import pytest

from tests.api.conftest import ADMIN, APP, SECRETS, TEAM, bearer

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def team(guarded):
    with httpx2.Client(base_url=guarded.url, headers=bearer(TEAM), timeout=60) as client:
        yield client


def test_a_token_reaches_only_its_namespaces(guarded, team):
    assert team.get("/v1/skills").json() == ["team/act", "team/talk"]
    assert team.post("/v1/skills/team/act/run", json={"do": "echo"}).status_code == 200
    assert all(path.startswith("team/") for path in team.get("/cached_skills").json())
    refused = [
        *(
            team.post(f"/v1/skills/local/act/{r}", json={})
            for r in ("run", "message-stream", "debug")
        ),
        team.get("/v1/skills/local/act/metadata"),
        team.get("/v1/tools/test-beta"),
        team.get("/v1/mcp_servers/local"),
        team.post("/csi/v1/list_tools", json={"namespace": "test-beta"}),
        team.post("/csi/v2/invoke_tool", json={"namespace": "test-beta", "requests": []}),
        team.delete("/cached_skills/team/act"),
    ]
    assert [response.status_code for response in refused] == [403] * len(refused)


CLOSED = {"namespace": "closed", "collection": "c"}
QUESTIONS = {"q": {"type": "noul", "instructions": "?"}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"model": "secret", "messages": HELLO}),
        ("/v1/chat/completions", {"model": "secret", "messages": HELLO, "stream": True}),
        ("/v1/completions", {"model": "secret", "prompt": "a"}),
        ("/v1/embeddings", {"model": "secret", "input": "a"}),
        ("/v1/systemone", {"model": "secret", "state": "a", "questions": QUESTIONS}),
        ("/csi/v1/chat", [{"model": "secret", "messages": HELLO}]),
        ("/csi/v1/chat_stream", {"model": "secret", "messages": HELLO}),
        ("/csi/v1/explain", [{"model": "secret", "prompt": "a", "target": "b"}]),
        ("/csi/v1/chunk", [{"text": "a", "params": {"model": "secret", "max_tokens": 9}}]),
        ("/csi/v1/search", [{"index_path": {**CLOSED, "index": "default"}, "query": "a"}]),
        ("/csi/v1/documents", [{**CLOSED, "name": "d"}]),
        ("/csi/v1/document_metadata", [{**CLOSED, "name": "d"}]),
        ("/v1/skills/team/act/run", {"do": "chat", "text": "secret"}),
        ("/v1/skills/team/act/run", {"do": "search", "text": "closed"}),
    ],
)
def test_a_namespaces_grants_hold_on_every_route(team, path, body):
    assert "is not granted to namespace 'team'" in team.post(path, json=body).text


def test_a_skill_has_its_namespaces_grants_whoever_calls_it(guarded):
    assert "not granted" in guarded.run("team/act", {"do": "chat", "text": "secret"}).text
    assert guarded.run("local/act", {"do": "chat", "text": "secret"}).status_code == 200


def test_models_that_are_not_granted_are_not_listed(team):
    assert [m["id"] for m in team.get("/v1/models").json()["data"]] == ["default", "embedding"]


@pytest.mark.parametrize("token", ["misspelled", "beta"])
def test_a_token_sees_nothing_that_it_was_not_granted(guarded, token):
    path = "/v1/collections/closed/listed"
    assert guarded.http.put(f"{path}/docs/a", json={"text": "Kept."}).is_success

    def get(path):
        return guarded.http.get(path, headers=bearer(SECRETS[token])).json()

    assert get("/v1/collections") == get("/v1/skills") == []
    assert [m["id"] for m in get("/v1/models")["data"]] == (["default"] if token == "beta" else [])
    assert guarded.http.delete(path).is_success


def test_the_start_names_each_token_that_lists_an_unknown_namespace(guarded):
    warned = re.findall(r"The token '(\S+)' lists the namespace '(\S+)'", guarded.log())
    assert warned == [("misspelled", "taem"), ("team-and-gone", "gone")]


def test_default_is_checked_as_the_embedding_model_that_it_stands_for(guarded, team):
    body = {"model": "default", "input": "a"}
    assert team.post("/v1/embeddings", json=body).status_code == 200
    refused = guarded.http.post("/v1/embeddings", json=body, headers=bearer(SECRETS["chat"]))
    assert "Model 'embedding' is not granted to namespace 'chat'" in refused.text


def test_allow_limits_the_token_and_not_the_skills_that_it_calls(guarded):
    headers = bearer(SECRETS["skills"])
    assert guarded.run("team/act", {"do": "chat", "text": "default"}, headers=headers).is_success
    refused = guarded.http.get("/v1/tools/team", headers=headers)
    assert 'add "tools" to `allow` in [access.tokens.skills]' in refused.text


@pytest.mark.parametrize("skill", ["hello", "tool_caller", "tell_me_a_joke"])
def test_the_skills_of_test_beta_have_what_they_need(guarded, skill):
    path = f"/v1/skills/test-beta/{skill}/message-stream"
    with guarded.http.stream("POST", path, json={}, headers=bearer(SECRETS["beta"])) as reply:
        assert any('"append"' in line for line in reply.iter_lines())


def test_prints_and_tracebacks_are_for_admins(guarded):
    def debug(token):
        return guarded.events("team/act", {"do": "raise"}, "debug", headers=bearer(token))

    assert [(name, list(data)) for name, data in debug(TEAM)] == [("error", ["message"])]
    assert [list(data) for _, data in debug(ADMIN)] == [["text"], ["message", "traceback"]]


def test_tokens_stay_out_of_the_log(guarded, team):
    assert team.get("/v1/skills").status_code == 200
    assert not re.search(f"{ADMIN}|{TEAM}", guarded.log() + guarded.output())


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:8081"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "object"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"Sec-Fetch-Site": "same-origin", "Sec-Fetch-Dest": "object"}, 200),
    ],
)
def test_on_loopback_a_foreign_host_or_origin_is_refused(host, headers, status):
    response = host.http.get("/v1/skills", headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_a_configured_origin_gets_cors_headers(guarded):
    asked = {"Origin": APP, "Access-Control-Request-Method": "POST"}
    response = guarded.http.options("/v1/skills/team/act/run", headers=asked)
    assert response.headers["access-control-allow-origin"] == APP
