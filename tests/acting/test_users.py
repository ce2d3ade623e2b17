"""Users, their approvals and the audit log, on a real host."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2

from pharia_skill.csi.approval import DECLINED
from tests.acting.conftest import ADMIN, APP, AS_ADMIN, AS_BOB
from tests.support.hosts import NO_MODEL, eventually, running_host
from tests.support.model_servers import call, ending, says
from tests.support.providers import running_provider
from tests.support.shop import KEY
from tests.support.small_skills import answering

PRIVATE = "4111-1111-private"


def audited(host, response=None):
    lines = map(json.loads, (host.folder / "audit.jsonl").read_text().splitlines())
    return [
        line
        for line in lines
        if response is None or line.get("request") == response.headers["x-request-id"]
    ]


def story(host, response):
    return [(line["event"], line["outcome"]) for line in audited(host, response)]


@contextmanager
def unwritable(host):
    file = host.folder / "audit.jsonl"
    aside = file.rename(host.folder / "aside")
    file.mkdir()
    try:
        yield
    finally:
        file.rmdir()
        aside.rename(file)


def test_a_skill_and_those_that_it_calls_see_the_user(acting, provider):
    ann, name = provider.as_user("ann", "staff", "x"), f"{provider.issuer}#ann"
    asking = {"do": "call", "text": "built", "inner": {"do": "user"}}
    response = acting.run("doer", asking, headers=ann)
    assert response.json()["value"] == {"id": "ann", "groups": ["staff", "x"]}
    assert acting.run("doer", asking).json()["value"] is None
    params = {"name": "built", "arguments": {"do": "caller"}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    over_mcp = acting.http.post("/mcp", json=body, headers=ann | {"Accept": "application/json"})
    assert over_mcp.json()["result"]["structuredContent"] == {"value": name}
    found = acting.http.get("/.well-known/oauth-protected-resource/mcp").json()
    assert found == {"resource": f"{acting.url}/mcp", "authorization_servers": [provider.issuer]}

    inner, outer = audited(acting, response)
    assert (inner["skill"], inner["via"], inner["caller"]) == ("local/built", "local/doer", name)
    assert (outer["digest"], outer["address"]) == (response.headers["x-skill-digest"], "127.0.0.1")
    assert story(acting, over_mcp) == [("call", "ok")]
    logged = eventually(
        lambda: [r for r in acting.records() if r.get("request_id") == outer["request"]]
    )
    assert {record["caller"] for record in logged} == {name}
    assert ann["Authorization"][7:] not in acting.log()


def test_a_job_runs_as_its_user_and_is_theirs_alone(acting, provider):
    ann, bob = (provider.as_user(name, "staff") for name in ("ann", "bob"))
    accepted = acting.run("built", {"do": "user"}, headers=ann | {"Prefer": "respond-async"})
    place = accepted.headers["location"]
    output = eventually(lambda: acting.http.get(place, headers=ann).json()["output"])
    assert output["value"] == {"id": "ann", "groups": ["staff"]}
    assert {acting.http.get(place, headers=who).status_code for who in (bob, AS_BOB)} == {404}
    lines = [(x["event"], x["job"], x["caller"], x["address"]) for x in audited(acting, accepted)]
    who = accepted.json()["id"], f"{provider.issuer}#ann", "127.0.0.1"
    assert sorted(lines) == [("call", *who), ("job", *who)]


def test_each_refusal_has_one_line(acting, provider):
    expired = {"Authorization": f"Bearer {provider.token('ann', exp=1)}"}
    for skill, headers, status, caller in [
        ("local/doer", expired, 401, None),
        ("local/doer", {"Authorization": "Bearer wrong"}, 403, None),
        ("local/doer", provider.as_user("eve"), 403, f"{provider.issuer}#eve"),
        ("other/doer", provider.as_user("ann", "staff"), 403, f"{provider.issuer}#ann"),
        ("local/missing", AS_BOB, 400, "bob"),
    ]:
        response = acting.run(skill, {}, headers=headers)
        (line,) = eventually(lambda response=response: audited(acting, response))
        assert (response.status_code, line["status"]) == (status, status)
        assert (line["event"], line["skill"], line.get("caller")) == ("refusal", skill, caller)
    stream = acting.http.post("/v1/skills/local/missing/debug", json={})
    assert eventually(lambda: story(acting, stream)) == [("refusal", "refused")]
    caught = acting.run("doer", {"do": "catch", "text": "doer", "inner": {"do": "search"}})
    assert story(acting, caught) == [("refusal", "refused"), ("call", "failed"), ("call", "ok")]


def test_an_act_is_in_the_log_before_it_happens_and_no_content_ever_is(acting, shop):
    shop.gate.clear()
    shop.requests.clear()
    inner = {"do": "raise", "text": PRIVATE}
    with ThreadPoolExecutor() as threads:
        posting = {"do": "post", "text": f"/gate?card={PRIVATE}", "inner": inner}
        answer = threads.submit(acting.run, "doer", posting)
        eventually(lambda: shop.requests)
        begun = audited(acting)[-1]
        shop.gate.set()
    assert (begun["outcome"], begun["service"], begun["method"]) == ("started", "shop", "POST")
    _, ended, *calls = audited(acting, answer.result())
    assert (ended["act"], ended["status"], ended["skill"]) == (begun["act"], 200, "local/doer")
    assert [(line["event"], line["outcome"]) for line in calls] == [("call", "failed")] * 2

    counted = acting.run("doer", {"do": "count", "text": PRIVATE})
    assert story(acting, counted) == [("store", "started"), ("store", "ok"), ("call", "ok")]
    invocation = {"name": "add", "arguments": [{"name": "a", "value": PRIVATE}]}
    body = {"namespace": "local", "requests": [invocation]}
    direct = acting.http.post("/csi/v1/invoke_tool", json=body, headers=AS_ADMIN)
    assert story(acting, direct) == [("invoke_tool", "started"), ("invoke_tool", "failed")]
    written = json.dumps(audited(acting))
    assert [text for text in (PRIVATE, KEY, APP, ADMIN, shop.url) if text in written] == []


def test_a_write_to_the_index_has_its_lines(acting, provider):
    root, path = provider.as_user("root", "operators"), "/v1/collections/local/notes/docs"
    for response in (
        acting.http.delete(f"{path}/{PRIVATE}", headers=root),
        acting.http.post(path, json=[{"no": "text"}], headers=root),
    ):
        eventually(lambda response=response: len(audited(acting, response)) == 2)
        assert story(acting, response) == [("index", "started"), ("index", "failed")]
    assert PRIVATE not in json.dumps(audited(acting))


def test_nothing_acts_while_the_log_cannot_be_written(acting, provider, shop):
    shop.requests.clear()
    count, root = {"do": "count", "text": "unlogged"}, provider.as_user("root", "operators")
    write = {"namespace": "local", "requests": [{"action": "set", "key": "direct", "value": 1}]}
    with unwritable(acting):
        for response in (
            acting.run("doer", {"do": "post", "text": "/refunds"}),
            acting.run("doer", {"do": "catch", "text": "doer", "inner": count}),
            acting.http.delete("/v1/collections/local/notes", headers=root),
            acting.http.post("/csi/v1/store", json=write, headers=root),
        ):
            assert (response.status_code, "x-acted" in response.headers) == (503, False)
            assert "audit log cannot be written" in response.text
        assert acting.run("doer", {"do": "caller"}).status_code == 200
    assert (shop.requests, acting.run("doer", count).json()["value"]) == ([], 1)
    assert "Cannot write to the audit log" in acting.log()


def test_the_recipes_inbox_lets_a_second_person_approve_once(acting, provider, model, shop):
    page = (Path(__file__).parents[2] / "docs/an-agent-that-acts.md").read_text()
    (acting.skills / "refunds.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    ann, bob, cai = (provider.as_user(name, "staff", "finance") for name in ("ann", "bob", "cai"))
    eve = provider.as_user("eve", "staff")
    shop.requests.clear()
    model.script([call("refund", '{"order": 7}'), *ending("tool_calls")], says("Done."))
    asked = acting.run("refunds", {"message": "Refund order 7."}, headers=ann)
    assert ("approval", "asked") in story(acting, asked)
    assert acting.run("refunds", {}, headers=eve).json()["inbox"] == {}
    ((request, (pending,)),) = acting.run("refunds", {}, headers=bob).json()["inbox"].items()
    assert pending["arguments"] == {"order": 7}

    def decide(who, yes=True):
        body = {"request": request, "approvals": {pending["id"]: yes}}
        return acting.run("refunds", body, headers=who)

    refusals = [decide(ann), decide(eve), decide(eve, False), decide(AS_BOB)]
    assert ({refusal.status_code for refusal in refusals}, shop.requests) == ({403}, [])
    with unwritable(acting):
        assert decide(bob).status_code == 503
    with ThreadPoolExecutor(4) as threads:
        statuses = {response.status_code for response in threads.map(decide, [bob, cai] * 2)}
    assert (statuses - {404}, len(shop.requests)) == ({200}, 1)
    assert acting.run("refunds", {}, headers=bob).json()["inbox"] == {}
    _, approved = (line for line in audited(acting) if line.get("approval") == pending["id"])
    assert (approved["outcome"], approved["tool"]) == ("approved", "refund")
    assert approved["asked_by"] == f"{provider.issuer}#ann" != approved["caller"]


def test_the_host_keeps_the_demands_whatever_a_ledger_asks(acting, provider):
    """As a component does that was built before there were demands, or by other means."""
    ann, bob, eve = (provider.as_user(name, "operators", name) for name in ("ann", "bob", "eve"))

    def ask(who, action, value=None):
        request = {"action": action, "key": "pharia/approval-1/abcDEF123", "value": value}
        body = {"namespace": "local", "requests": [request]}
        return acting.http.post("/csi/v1/store", json=body, headers=who)

    shown = {"call": ["pay", {}]}
    ask(ann, "set", {**shown, "approver": {"group": "bob"}, "asked_by": "someone else"})
    ask(ann, "set", shown)
    assert ask(ann, "set", {**shown, "answer": "Paid."}).status_code == 403
    assert ask(eve, "get").json()[0]["value"]["call"] is None
    assert not ask(eve, "set", {**shown, "answer": DECLINED}).json()[0]["written"]
    assert ask(bob, "set", {**shown, "answer": "Paid."}).json()[0]["written"]
    assert ask(ann, "get").json()[0]["value"]["answer"] == "Paid."


def test_a_reload_changes_roles_and_drops_withdrawn_keys_in_every_process(tmp_path):
    with running_provider() as provider:
        config = (
            f'audit-log = "audit.jsonl"\n{NO_MODEL}[access.oidc]\nissuer = "{provider.issuer}"\n'
            'audience = "pharia"\nroles.r = { claims.groups = "old", namespaces = ["local"] }'
        )
        (tmp_path / "skills").mkdir()
        (tmp_path / "skills/hello.wasm").write_bytes(answering("hi"))
        with running_host(tmp_path, "--processes", 2, config=config) as host:

            def statuses(headers):
                url, options = f"{host.url}/v1/skills/local/hello/run", {"trust_env": False}
                options |= {"json": {}, "headers": headers, "timeout": 60}
                with ThreadPoolExecutor(4) as threads:
                    responses = threads.map(lambda _: httpx2.post(url, **options), range(4))
                    return {response.status_code for response in responses}

            def reload(text):
                before = len(audited(host))
                (tmp_path / "config.toml").write_text(text)
                host.process.send_signal(signal.SIGHUP)
                (line,) = eventually(lambda: audited(host)[before:])
                return line["event"], line["outcome"]

            withdrawn = provider.as_user("ann", "old", "new")
            assert (statuses(withdrawn), statuses({})) == ({200}, {401})
            provider.keys.clear()
            provider.add_key("second")
            assert reload(NO_MODEL) == ("reload", "failed")
            assert reload(config.replace('"old"', '"new"')) == ("reload", "ok")
            assert statuses(provider.as_user("ann", "new")) == {200}
            assert statuses(provider.as_user("ann", "old")) == {403}
            assert statuses(withdrawn) == {401}
            (tmp_path / "skills/broken.wasm").write_bytes(b"\0asm")
            host.run("broken", {}, headers=provider.as_user("ann", "new"))
            loads = {(x["skill"], x["outcome"]) for x in audited(host) if x["event"] == "load"}
            assert loads == {("local/hello", "ok"), ("local/broken", "refused")}
