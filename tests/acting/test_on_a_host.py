"""Skills that act, in the sandbox of a real host: as a draft, as a component, and from outside."""

import json
import subprocess
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from http.client import HTTPConnection

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from pharia_host.calls.access import Grants
from pharia_host.calls.call import Call
from pharia_host.config.settings import Settings
from pharia_host.csi.host import BlockingCsi, HostCsi
from pharia_host.store.tables import StoreTables
from pharia_host.testing.embedded import EmbeddedHost
from pharia_skill import CsiError, SkillError
from pharia_skill.testing import DevCsi
from tests.acting.conftest import ADMIN, APP, AS_ADMIN, AS_BOB, SKILLS
from tests.acting.skills.doer import Input, doer
from tests.support.hosts import PHARIA_HOST, eventually
from tests.support.model_servers import Plain, call, ending, says
from tests.support.shop import KEY

both_forms = pytest.mark.parametrize("skill", ["doer", "built"])


def value(host, skill, **input):
    response = host.run(skill, input)
    assert response.status_code == 200, response.text
    return response.json()["value"]


def nested(inner):
    """The input with which a skill calls `doer` with `inner`."""
    return {"do": "call", "text": "doer", "inner": inner}


@both_forms
def test_a_skill_has_http_a_store_other_skills_and_its_caller(acting, skill):
    assert value(acting, skill, do="get", text="/orders/8") == [404, "No such thing."]
    assert "[redacted]" in value(acting, skill, do="get", text="/echo")[1]
    assert [value(acting, skill, do="count", text=skill) for _ in range(2)] == [1, 2]
    assert value(acting, skill, do="caller") == "app"
    assert value(acting, skill, do="call", text="built", inner={"do": "caller"}) == "app"


def test_a_namespace_has_only_its_own(acting):
    assert [value(acting, s, do="count", text="own") for s in ("doer", "other/doer")] == [1, 1]
    assert "no HTTP service 'shop'" in acting.run("other/doer", {"do": "get"}).text
    for name in ("built", "local/built", "../built"):
        assert value(acting, "other/doer", do="catch", text=name).startswith("CsiError: ")


@both_forms
@pytest.mark.parametrize(
    ("input", "status", "kind", "text"),
    [
        ({}, 400, "input", "ValidationError: do: Field required"),
        ({"do": "raise", "text": "No."}, 400, "skill", "ValueError: No."),
        ({"do": "refuse", "number": 404, "text": "Größe?"}, 404, "skill", "Größe?"),
        (nested({"do": "refuse", "number": 409, "text": "No."}), 409, "skill", "No."),
        (nested({}), 503, "skill", "CsiError: The skill 'doer' failed: ValidationError"),
        ({"do": "get", "text": "/drop"}, 503, "transient", "CsiError: GET on the HTTP service"),
        (nested({"do": "get", "text": "/drop"}), 503, "transient", "CsiError: The skill 'doer'"),
        ({"do": "get", "text": "/.."}, 503, "skill", "CsiError: The path could lead above"),
    ],
)
def test_an_error_says_where_the_fault_lies(acting, skill, input, status, kind, text):
    response = acting.run(skill, input, headers=AS_ADMIN)
    assert (response.status_code, response.headers["X-Error-Kind"]) == (status, kind)
    assert response.text.startswith(text)
    assert "X-Acted" not in response.headers


def over_mcp(host, input, **headers):
    params = {"name": "built", "arguments": input}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    headers |= {"Accept": "application/json"}
    return host.http.post("/mcp", json=body, headers=headers).json()["result"]


@pytest.mark.parametrize(
    ("input", "type", "text"),
    [
        ({"do": "raise", "text": "Ann owes 5"}, "ValueError", "Ann owes 5"),
        (nested({"do": "raise", "text": "Ann owes 5"}), "CsiError", "Ann owes 5"),
        (nested({}), "CsiError", "Field required"),
        ({"do": "fail", "text": "/orders/8"}, "CsiError", "No such thing"),
    ],
)
def test_only_an_admin_reads_an_exceptions_text_on_any_route(acting, input, type, text):
    def told(**headers):
        return [
            acting.run("built", input, headers=headers).text,
            acting.events("doer", input, "debug", headers=headers)[-1][1]["message"],
            over_mcp(acting, input, **headers)["content"][0]["text"],
        ]

    id = uuid.uuid4().hex
    assert set(told(**{"X-Request-Id": id})) == {
        f"{type} (the host's log has more on request {id})."
    }
    assert all(text in message for message in told(**AS_ADMIN))
    assert any(text in r["message"] for r in acting.records() if r.get("request_id") == id)


def test_a_namespace_reads_only_the_documents_of_its_name_and_any_caller_is_told_why(acting):
    for input in ({"do": "search", "text": "other"}, nested({"do": "search", "text": "other"})):
        refusal = acting.run("built", input).text
        assert "(granted: local)" in refusal
        assert "`document-namespaces` in [namespaces.local]" in refusal


def test_a_token_has_no_tools_unless_it_asks(acting):
    body = {"namespace": "local", "requests": []}
    refusal = acting.http.post("/csi/v1/invoke_tool", json=body, headers=AS_BOB)
    assert refusal.status_code == 403
    assert 'add "tools" to `allow` in [access.tokens.bob]' in refusal.text


DROP = {"do": "get", "text": "/drop"}
POST_THEN_DROP = {"do": "post", "text": "/refunds", "inner": DROP}


@pytest.mark.parametrize(
    "input",
    [POST_THEN_DROP, nested(POST_THEN_DROP), {"do": "meet", "text": "once", "inner": DROP}],
)
def test_no_failure_invites_a_retry_once_the_call_has_acted(acting, input):
    body = {"namespace": "local", "requests": [{"name": "doer", "input": input}]}
    direct = acting.http.post("/csi/v1/call_skill", json=body, headers=AS_ADMIN)
    for response in (acting.run("built", input), direct):
        assert response.status_code == 424
        assert (response.headers["X-Acted"], response.headers["X-Error-Kind"]) == ("true", "acted")
    assert acting.events("built", input, "debug")[-1][1]["acted"] is True
    assert over_mcp(acting, input)["_meta"]["acted"] is True


def test_a_call_that_may_not_act_ends_before_it_does_and_cannot_catch_that(acting, shop):
    shop.requests.clear()
    headers = {"X-May-Act": "false"}
    input = {"do": "catch", "text": "doer", "inner": POST_THEN_DROP}
    assert (acting.run("built", input, headers=headers).status_code, shop.requests) == (428, [])
    assert acting.run("built", {"do": "get", "text": "/orders/7"}, headers=headers).is_success


def chat(history, approvals=None):
    return {"do": "chat", "inner": {"history": history, "approvals": approvals or {}}}


def test_a_prompt_that_is_too_long_invites_no_retry_even_from_a_called_skill(acting, model):
    refusal = Plain(400, {"error": {"code": "context_length_exceeded", "message": "Too long."}})
    messages = [{"role": "user", "content": "A long text."}]
    for skill, input in (("built", chat(messages)), ("doer", nested(chat(messages)))):
        model.script(refusal)
        response = acting.run(skill, input)
        assert (response.status_code, response.headers["X-Error-Kind"]) == (400, "input")
        assert "Too long." not in response.text, "another server's words may quote the prompt"


def waiting(host, model, shop):
    """A conversation of the app's that waits for an approval, and the call's id."""
    shop.requests.clear()
    model.script([call("pay", "{}"), *ending("tool_calls")], says("Done."))
    history = value(host, "built", **chat([{"role": "user", "content": "Pay."}]))
    return history, history[-1]["tool_calls"][0]["id"]


def test_an_approval_is_its_callers_alone_and_has_a_random_id(acting, model, shop):
    shop.gate.set()
    _, other = waiting(acting, model, shop)
    history, id = waiting(acting, model, shop)
    assert abs(int(id[1:]) - int(other[1:])) > 10**12

    def bob(yes):
        return acting.run("built", chat(history, {id: yes}), headers=AS_BOB)

    assert (bob(True).status_code, bob(False).status_code, shop.requests) == (400, 200, [])
    assert value(acting, "built", **chat(history, {id: True}))[-1]["content"] == "Through."
    assert "Through." not in bob(True).text + bob(False).text
    assert len(shop.requests) == 1


@pytest.mark.parametrize("route", ["run", "debug", "nested", "mcp"])
def test_an_approved_call_finishes_and_keeps_its_result_when_the_client_leaves(
    acting, model, shop, route
):
    shop.gate.clear()
    history, id = waiting(acting, model, shop)
    body = approval = chat(history, {id: True})
    path = f"/v1/skills/local/built/{'debug' if route == 'debug' else 'run'}"
    if route == "nested":
        body = nested(approval)
    elif route == "mcp":
        params = {"name": "built", "arguments": approval}
        path, body = "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    headers = {"Authorization": f"Bearer {APP}"}
    headers |= {"Content-Type": "application/json", "Accept": "application/json"}
    with closing(HTTPConnection(acting.url.removeprefix("http://"))) as client:
        client.request("POST", path, json.dumps(body), headers)
        eventually(lambda: shop.requests)
    # The approval is sent again while its call still runs.
    threading.Timer(0.5, shop.gate.set).start()
    assert value(acting, "built", **approval)[-1]["content"] == "Through."
    assert len(shop.requests) == 1


def test_an_approval_that_release_0_1_stored_runs_once(acting, model, shop):
    shop.gate.set()
    history, _ = waiting(acting, model, shop)
    history[-1]["tool_calls"][0]["id"] = "call_0"
    with closing(StoreTables(Settings(data_dir=acting.data_dir))) as tables:
        tables.write("local", "pharia/approval-1/call_0", '{"call":["pay",{}]}', 600, None)
    for _ in range(2):
        assert (
            value(acting, "built", **chat(history, {"call_0": True}))[-1]["content"] == "Through."
        )
    assert len(shop.requests) == 1


def test_a_stream_ends_with_the_skills_status(acting):
    events = acting.events("doer", {"do": "refuse", "number": 404, "text": "No."}, "debug")
    assert events == [("error", {"message": "No.", "status": 404})]


@pytest.mark.parametrize(
    ("inner", "caught"),
    [
        ({"do": "refuse", "number": 404, "text": "No."}, "SkillError: No."),
        ({"do": "raise", "text": "No."}, "CsiError: The skill 'doer' failed: ValueError: No."),
        ({"do": "circle"}, "deeper than the limit of 3 (limits.skill-depth)"),
    ],
)
def test_a_skill_can_catch_the_failure_of_one_that_it_calls(acting, inner, caught):
    assert caught in value(acting, "built", do="catch", text="doer", inner=inner)


def test_a_host_that_is_full_of_calling_skills_goes_on(acting):
    # Neither of the first two calls another skill until both hold one of the two slots.
    input = {"do": "meet", "text": "all here", "number": 2, "inner": nested({"do": "caller"})}
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda _: value(acting, "built", **input), range(6))) == ["app"] * 6


def test_a_caller_who_leaves_ends_the_called_skill_and_its_request(acting, shop):
    shop.hung_up.clear()
    shop.requests.clear()
    input = nested({"do": "get", "text": "/hang"})
    with acting.http.stream("POST", "/v1/skills/local/built/debug", json=input):
        eventually(lambda: shop.requests)
    assert shop.hung_up.wait(20)


@both_forms
@pytest.mark.parametrize("how", ["socket", "urlopen"])
def test_a_socket_points_to_csi_http(acting, shop, skill, how):
    input = {"do": how, "number": shop.server_port}
    assert "Use csi.http(" in acting.run(skill, input, headers=AS_ADMIN).text


@pytest.mark.parametrize("module", ["httpx", "httpx2", "requests"])
def test_an_http_library_points_to_csi_http(acting, module):
    source = f"import {module}\n{(SKILLS / 'doer.py').read_text()}"
    (acting.skills / f"with_{module}.py").write_text(source)
    refusal = acting.run(f"with_{module}", {"do": "caller"}, headers=AS_ADMIN).text
    assert f"line 1: A skill has no network of its own, so it cannot use '{module}'" in refusal
    assert "Use csi.http(" in refusal


def test_the_playground_is_told_of_each_request_of_the_called_skill_too(acting):
    inner = {"do": "meet", "text": "k", "inner": {"do": "get", "text": "/orders/8"}}
    events = acting.events("built", inner, "debug", headers=AS_ADMIN)
    assert [(e["function"], e["subject"], e.get("status")) for n, e in events if n == "csi"] == [
        *(("store", f"{action} k", None) for action in ("begin", "commit", "get")),
        ("http", "shop GET /orders/8", 404),
        ("call_skill", "doer", None),
    ]


def test_a_call_over_mcp_has_its_caller(acting):
    assert over_mcp(acting, {"do": "caller"})["structuredContent"] == {"value": "app"}


def acts_from_outside(csi, caller):
    def run(**input):
        return doer(csi, Input(**input)).value

    assert run(do="get", text="/orders/8") == [404, "No such thing."]
    assert run(do="count", text="outside") == 1
    assert run(**nested({"do": "count", "text": "outside"})) == 2
    assert run(do="caller") == run(**nested({"do": "caller"})) == caller
    with pytest.raises(SkillError, match=r"^No\.$"):
        run(**nested({"do": "refuse", "number": 404, "text": "No."}))


def test_dev_csi_has_it_all_with_an_admins_token(acting, monkeypatch):
    monkeypatch.setenv("PHARIA_KERNEL_ADDRESS", acting.url)
    monkeypatch.setenv("PHARIA_AI_TOKEN", ADMIN)
    acts_from_outside(DevCsi(), "operator")


def local_settings(shop, folder):
    service = {"url": shop.url, "headers": {"X-Api-Key": KEY}}
    namespaces = {"local": {"directory": SKILLS, "http": {"shop": service}}}
    return Settings(data_dir=folder, namespaces=namespaces)


def test_host_csi_has_it_all_and_traces_it_without_keys_paths_or_secrets(
    shop, tmp_path, monkeypatch
):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(
        "pharia_host.app.open_tracer", lambda *_: nullcontext(provider.get_tracer(""))
    )
    with EmbeddedHost.open(local_settings(shop, tmp_path)) as host, host.csi() as csi:
        acts_from_outside(csi, None)
    spans = {span.name: span for span in exporter.get_finished_spans()}
    assert {"store begin", "store commit", "call_skill doer", "skill local/doer"} <= set(spans)
    assert spans["http shop"].attributes["http.response.status_code"] == 404
    traced = "".join(span.to_json() for span in exporter.get_finished_spans())
    assert [text for text in (KEY, "outside", "orders") if text in traced] == []


def test_a_called_skill_has_only_its_callers_time(shop, tmp_path):
    with EmbeddedHost.open(local_settings(shop, tmp_path)) as host:
        with host.csi() as csi:
            csi.call_skill("doer", {"do": "caller"})
        call = Call(Grants.everything("local"), deadline=time.monotonic() + 0.2)
        csi = BlockingCsi(HostCsi(host.services, call), host.loop)
        with pytest.raises(CsiError, match="ran past"):
            csi.call_skill("doer", {"do": "meet", "text": "alone", "number": 2})


def test_the_call_command_finds_the_skills_beside_its_file(tmp_path):
    input = json.dumps(nested({"do": "count", "text": "a"}))
    command = [*PHARIA_HOST, "call", SKILLS / "doer.py", "--input", input, "--data-dir", tmp_path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ('{"value":1}\n', 0), done.stderr
