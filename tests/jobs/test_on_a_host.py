import base64
import json
import shutil
import signal
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import jsonschema
import pytest

from benchmarks.jobs import measure
from tests.support.hosts import NO_MODEL, eventually, running_host
from tests.support.postgres import running_postgres
from tests.support.registries import program
from tests.support.shop import running_shop
from tests.support.small_skills import answering

SKILLS = Path(__file__).with_name("skills")
ASYNC = {"Prefer": "respond-async"}
ANN, BOB, EVE, ADMIN = (f"the-secret-token-of-{name}" for name in ("ann", "bob", "eve", "admin"))
EVES_LINE = f'eve = {{ secret = "{EVE}", namespaces = ["local"] }}'
CONFIG = f"""
drain-timeout = 2
audit-log = "audit.jsonl"
{NO_MODEL}
[access.tokens]
admin = {{ secret = "{ADMIN}", admin = true }}
ann = {{ secret = "{ANN}", namespaces = ["local"] }}
bob = {{ secret = "{BOB}", namespaces = ["local"] }}
{EVES_LINE}

[limits]
running-jobs = 1
job-attempts = 2

[namespaces.local.http.shop]
url = "${{SHOP_URL}}"
methods = ["GET", "POST"]
"""
CLIENT = """
import sys, time
from client import AuthenticatedClient
from client.api.jobs import cancel_job, get_job, list_jobs
from client.api.local import work
from client.models import Input

client = AuthenticatedClient(sys.argv[1], token=sys.argv[2])
print(work.sync(client=client, body=Input(count=1), idempotency_key="generated").count)
job = work.sync(client=client, body=Input(count=2), prefer="respond-async")
while job.status in ("queued", "running"):
    time.sleep(0.1)
    job = get_job.sync(job.id, client=client)
print(type(job.output).__name__, job.output.count, cancel_job.sync(job.id, client=client).status)
print(list_jobs.sync(client=client, limit=1).jobs[0].id == job.id)
print(work.sync(client=client, body=Input(steps=["refuse Never."])))
"""


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def shop():
    with running_shop() as server:
        yield server


@pytest.fixture(autouse=True)
def _closed_gate(shop):
    shop.gate.clear()
    shop.requests.clear()
    yield
    shop.gate.set()


def start(folder, shop, *flags, **env):
    return running_host(folder, *flags, config=CONFIG, env={"SHOP_URL": shop.url, **env})


@pytest.fixture(scope="module")
def queueing(tmp_path_factory, shop):
    folder = tmp_path_factory.mktemp("queueing")
    shutil.copytree(SKILLS, folder / "skills")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with start(folder, shop, METRICS_ADDRESS=address) as host:
        host.metrics = lambda: httpx2.get(f"http://{address}", trust_env=False).text.splitlines()
        host.http.headers.update(bearer(ANN))
        assert host.http.get("/v1/jobs").json() == {"jobs": [], "next": None}
        assert not list(host.data_dir.glob("jobs*"))
        yield host


def submit(host, *steps, skill="work", token=ANN, headers=None, **input):
    headers = ASYNC | bearer(token) | (headers or {})
    reply = host.run(skill, {"steps": steps, **input}, headers=headers)
    assert reply.status_code == 202, reply.text
    return reply.headers["Location"]


def ended(host, location, token=ANN):
    def job():
        found = host.http.get(location, headers=bearer(token)).json()
        return found["finished_at"] and found

    return eventually(job)


def seen(shop, method):
    return [each.target.removeprefix("/api") for each in shop.requests if each.method == method]


def audited(host, **fields):
    lines = map(json.loads, (host.folder / "audit.jsonl").read_text().splitlines())
    return [line for line in lines if fields.items() <= line.items()]


def new_key():
    return {"Idempotency-Key": uuid.uuid4().hex}


def test_a_job_gives_what_a_plain_call_gives_and_what_its_document_says(queueing):
    input = {"count": 10**30, "amount": "1.10"}
    plain = queueing.run("work", input)
    job = ended(queueing, submit(queueing, headers={"Prefer": "wait=1, Respond-Async"}, **input))
    assert (job["status"], job["output"], job["error"]) == ("succeeded", plain.json(), None)
    assert (job["skill"], job["digest"]) == ("local/work", plain.headers["X-Skill-Digest"])
    document = queueing.http.get("/v1/skills/local/work/openapi.json").json()
    schema = {"$ref": "#/components/schemas/SkillJob", **document}
    jsonschema.validate(job, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(job | {"output": {"count": 1}}, schema)


def test_only_its_owner_sees_or_cancels_a_job(queueing, shop):
    running = submit(queueing, "get /gate", "post /refunds")
    queued = submit(queueing, "post /refunds")
    eventually(lambda: seen(shop, "GET"))
    for token in (BOB, ADMIN):
        assert queueing.http.get(running, headers=bearer(token)).status_code == 404
        assert queueing.http.delete(running, headers=bearer(token)).status_code == 404
        assert running[-32:] not in queueing.http.get("/v1/jobs", headers=bearer(token)).text
    first = queueing.http.get("/v1/jobs?limit=1").json()
    second = queueing.http.get("/v1/jobs", params={"limit": 1, "after": first["next"]}).json()
    listed = [(f"/v1/jobs/{job['id']}", job["status"]) for job in first["jobs"] + second["jobs"]]
    assert listed == [(queued, "queued"), (running, "running")]
    gauges = {"pharia_jobs_queued 1.0", "pharia_jobs_running 1.0"}
    eventually(lambda: gauges <= set(queueing.metrics()))
    # Ann holds all places and still cannot keep Bob out.
    assert ended(queueing, submit(queueing, token=BOB), BOB)["status"] == "succeeded"
    for job in (queued, running):
        assert queueing.http.delete(job).json()["status"] == "cancelled"
    done = submit(queueing)
    assert ended(queueing, done) == queueing.http.delete(done).json()
    assert seen(shop, "POST") == []
    assert 'pharia_jobs_ended_total{namespace="local",status="cancelled"} 2.0' in queueing.metrics()


def test_what_a_plain_call_refuses_is_not_stored(queueing):
    before = queueing.http.get("/v1/jobs").json()
    for skill, input in (("work", {"count": "many"}), ("work", []), ("nothing", {})):
        plain, job = queueing.run(skill, input), queueing.run(skill, input, headers=ASYNC)
        assert (job.status_code, job.text) == (400, plain.text)
    assert queueing.run("work", {}, headers={"Idempotency-Key": "k" * 256}).status_code == 400
    for headers in (ASYNC, new_key()):
        stream = queueing.http.post("/v1/skills/local/work/debug", json={}, headers=headers)
        assert (stream.status_code, "not stored" in stream.text) == (400, True)
    for query in ("limit=0", "status=done", "after=%00"):
        assert queueing.http.get(f"/v1/jobs?{query}").status_code == 400
    assert queueing.http.get("/v1/jobs/%00").status_code == 404
    assert queueing.http.get("/v1/jobs").json() == before
    # Pydantic takes this, though the schema does not.
    assert ended(queueing, submit(queueing, count="5"))["output"]["count"] == 5


def test_an_error_shows_each_caller_what_a_plain_call_would(queueing, shop):
    hidden = ended(queueing, submit(queueing, "raise Meier"))["error"]
    assert (hidden["status"], hidden["kind"]) == (400, "skill")
    assert hidden["message"].startswith("ValueError")
    assert "Meier" not in hidden["message"]
    shown = ended(queueing, submit(queueing, "raise Meier", token=ADMIN), ADMIN)
    assert "Meier" in shown["error"]["message"]
    refused = ended(queueing, submit(queueing, "refuse No."))
    assert refused["error"] == {"status": 418, "kind": "skill", "message": "No."}
    dry = ended(queueing, submit(queueing, "post /refunds", headers={"X-May-Act": "false"}))
    assert (dry["error"]["status"], dry["acted"], seen(shop, "POST")) == (428, False, [])


def test_a_passing_fault_is_tried_again_unless_the_job_has_acted(queueing, shop):
    reading, writing = submit(queueing, "get /drop"), submit(queueing, "post /drop")
    reading, writing = ended(queueing, reading), ended(queueing, writing)
    assert (reading["status"], reading["attempts"], reading["error"]["status"]) == (
        "failed",
        2,
        503,
    )
    assert (writing["status"], writing["attempts"], writing["error"]["status"]) == (
        "failed",
        1,
        424,
    )
    assert seen(shop, "POST") == ["/drop"]


def test_a_key_gives_the_first_answer_though_its_client_hung_up(queueing, shop):
    key, input = new_key(), {"steps": ["post /refunds", "get /gate"], "count": 3}
    with pytest.raises(httpx2.ReadTimeout):
        queueing.run("work", input, headers=key, timeout=1)
    eventually(lambda: seen(shop, "GET"))
    with ThreadPoolExecutor() as threads:
        reordered = dict(reversed(input.items()))
        repeats = [threads.submit(queueing.run, "work", reordered, headers=key) for _ in range(3)]
        assert queueing.run("work", input, headers=key | ASYNC).json()["status"] == "running"
        assert queueing.run("work", input | {"count": 4}, headers=key).status_code == 422
        shop.gate.set()
        for reply in (each.result() for each in repeats):
            assert (reply.json()["count"], reply.headers["Idempotent-Replayed"]) == (3, "true")
    assert seen(shop, "POST") == ["/refunds"]
    assert queueing.run("work", {"count": 4}, headers=key | bearer(BOB)).json()["count"] == 4


def test_a_key_lets_only_a_call_that_has_not_acted_run_again(queueing, shop):
    for step, status, runs in (("get /drop", 503, 2), ("post /drop", 424, 1)):
        key, steps = new_key(), [f"get /{runs}", step]
        replies = [queueing.run("work", {"steps": steps}, headers=key) for _ in range(2)]
        assert [reply.status_code for reply in replies] == [status, status]
        assert seen(shop, "GET").count(f"/{runs}") == runs
    assert replies[1].headers["X-Acted"] == "true"
    assert audited(queueing, event="refusal", status=424) == []


def test_files_are_stored_with_their_job_and_count_as_its_input(queueing):
    def as_form(data, headers):
        files = {"file": ("scan.bin", data)}
        return queueing.http.post("/v1/skills/local/work/run", files=files, headers=headers)

    def as_json(data, headers):
        file = {"name": "scan.bin", "data": base64.b64encode(data).decode()}
        return queueing.run("work", {"file": file}, headers=headers)

    for send in (as_form, as_json):
        headers, data = ASYNC | new_key(), bytes(2 << 20)
        location = send(data, headers).headers["Location"]
        assert send(data, headers).headers["Location"] == location
        assert send(data[1:] + b"!", headers).status_code == 422
        assert ended(queueing, location)["output"]["size"] == 2 << 20


def test_a_job_has_the_grants_of_the_moment_that_it_runs(queueing, shop):
    blocking = submit(queueing, "get /gate", token=EVE)
    eventually(lambda: seen(shop, "GET"))
    late = submit(queueing, "post /refunds", token=EVE)

    def reload(config, status):
        (queueing.folder / "config.toml").write_text(config)
        queueing.process.send_signal(signal.SIGHUP)
        eventually(lambda: queueing.http.get(late, headers=bearer(EVE)).status_code == status)

    reload(CONFIG.replace(EVES_LINE, ""), 403)
    shop.gate.set()
    eventually(lambda: f"{late[-32:]} is not run" in queueing.log())
    reload(CONFIG, 200)
    assert ended(queueing, blocking, EVE)["status"] == "succeeded"
    assert (ended(queueing, late, EVE)["error"]["status"], seen(shop, "POST")) == (403, [])


def test_after_a_drain_jobs_run_their_own_version_or_are_interrupted(tmp_path, shop):
    skills = shutil.copytree(SKILLS, tmp_path / "skills")
    (skills / "built.wasm").write_bytes(answering("first"))
    with start(tmp_path, shop) as host:
        acted = submit(host, "post /first", "get /gate")
        reading = submit(host, "get /gate", "post /second", token=BOB)
        eventually(lambda: len(seen(shop, "GET")) == 2)
        built = submit(host, skill="built")
    (skills / "work.py").write_text((SKILLS / "work.py").read_text().replace("first", "second"))
    (skills / "built.wasm").write_bytes(answering("second"))
    shop.gate.set()
    with start(tmp_path, shop, "--processes", 2) as host:
        assert ended(host, acted)["status"] == "interrupted"
        assert audited(host, job=acted[-32:], outcome="interrupted", caller="ann")
        assert ended(host, reading, BOB)["output"]["version"] == "first"
        assert ended(host, built)["output"] == "first"
        assert ended(host, submit(host))["output"]["version"] == "second"
    assert seen(shop, "POST") == ["/first", "/second"]


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.services)])
def test_kills_lose_no_job_and_repeat_no_act(tmp_path, shared):
    if shared:
        with running_postgres() as postgres:
            counts = measure(tmp_path, 24, 2, postgres.new_database(), lease=3)
    else:
        counts = measure(tmp_path, 16, 1, lease=3)
    assert (counts["lost"], counts["acted twice"]) == (0, 0)
    assert counts["succeeded"] >= counts["jobs"] / 3


@pytest.mark.services
def test_a_generated_client_runs_jobs_with_a_token(queueing, tmp_path):
    document = queueing.http.get("/v1/skills/local/work/openapi.json").json()
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    programs = Path(generator := program("openapi-python-client")).resolve().parent
    flags = "--path openapi.json --meta none --output-path client --fail-on-warning"
    generate = [generator, "generate", *flags.split()]
    subprocess.run(generate, cwd=tmp_path, env={"PATH": str(programs)}, check=True)
    command = [programs / "python", "-c", CLIENT, queueing.url, ANN]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.splitlines() == ["1", "Output 2 succeeded", "True", "Never."]
