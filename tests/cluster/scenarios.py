"""What `test_ray.py` runs inside its namespace. Every port is free there."""

import ipaddress
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
import pytest

from tests.support.hosts import NO_MODEL, PHARIA_HOST, eventually, sse
from tests.support.postgres import running_postgres
from tests.support.registries import Contents, Server
from tests.support.small_skills import answering

BIN = Path(sys.executable).parent
URL = "http://127.0.0.1:8081"
CALLERS = 12


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("This file starts Ray. Run it through test_ray.py.", 1)
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Or Ray would save a token of its own in the home folder.
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "for-these-tests-only")
    monkeypatch.setenv("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "0")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PHARIA_DATA_DIR", str(tmp_path / "data"))
    # Not under tmp_path, which is too long for the path of a socket.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        monkeypatch.setenv("RAY_TMPDIR", short)
        yield


@pytest.fixture
def http():
    with httpx2.Client(base_url=URL, timeout=120) as client:
        yield client


@contextmanager
def running(command, announcement):
    log = Path(f"{Path(command[0]).name}.log")
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file)

    def announced():
        assert process.poll() is None
        return announcement in log.read_text()

    try:
        eventually(announced, 300)
        yield process
    finally:
        process.terminate()
        process.wait(90)
        print(log.read_text())


def replicas():
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if "ServeReplica:" in " ".join(p.info["cmdline"] or [])]


def calls_by_replica():
    counts = []
    for port in (9000, 9001):
        text = ""
        with suppress(httpx2.TransportError):
            text = httpx2.get(f"http://127.0.0.1:{port}").text
        counts.append(sum(map(float, re.findall(r"kernel_skill_execution_total{.*} (.+)", text))))
    return counts


@contextmanager
def load(http):
    """Calls `team/it` from many threads. Yields the answers so far, `None` for a failure."""
    answers, done = [], threading.Event()

    def call():
        while not done.wait(0.1):
            response = http.post("/v1/skills/team/it/run", json={})
            answers.append(response.json() if response.is_success else None)

    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(call) for _ in range(CALLERS)]
        try:
            yield answers
        finally:
            done.set()
        for caller in callers:
            caller.result()


def test_one_command_serves_from_two_replicas_and_replaces_a_killed_one(http):
    contents = Contents()
    contents.add("it", "latest", answering(1))
    with Server(contents) as registry, running_postgres() as postgres:
        Path("config.toml").write_text(f"""
            namespace-update-interval = "200ms"
            index-url = "{postgres.new_database()}"
            models.default = "{os.environ["CHAT_MODEL"]}"
            models.embedding = "{os.environ["EMBEDDING_MODEL"]}"
            namespaces.team = {{ registry = "{registry.host}", skills = [{{ name = "it" }}] }}
        """)
        with running([*PHARIA_HOST, "cluster", "--replicas", "2"], f"Ready on {URL}") as command:
            assert http.get("/ready").status_code == 200
            assert listening_beyond_loopback() == []
            assert 8265 not in {c.laddr.port for c in psutil.net_connections()}, "the dashboard"
            check_model_and_index(http)
            with load(http) as answers:
                eventually(lambda: min(calls_by_replica()) > 20)
                contents.add("it", "latest", answering(2))
                eventually(lambda: answers[-100:] == [2] * 100)
                assert set(answers) == {1, 2}
                victim, _ = replicas()
                orphans, since = victim.children(recursive=True), len(answers)
                victim.kill()
                eventually(lambda: min(calls_by_replica()) == 0)
                eventually(lambda: min(calls_by_replica()) > 20, 240)
            after = Counter(answers[since:])
            print("After the kill:", after)
            assert after.keys() <= {2, None}
            assert after[None] <= CALLERS, "only calls in flight may fail"
            assert orphans
            assert alive(orphans) == []
            started = psutil.Process(command.pid).children(recursive=True)
    assert command.returncode == 0
    eventually(lambda: not alive(started), 30)


def listening_beyond_loopback():
    listeners = [c for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
    return [
        c.pid
        for c in listeners
        if not ipaddress.ip_address(c.laddr.ip.removeprefix("::ffff:")).is_loopback
    ]


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def check_model_and_index(http):
    chat = {"model": "default", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    assert http.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]["content"]
    events = sse(http.post("/v1/skills/test-beta/hello/message-stream", json={}))
    assert "".join(data.get("text", "") for _, data in events) == "Hello"
    http.put("/v1/collections/a/b/docs/cats", json={"text": "Cats purr."}).raise_for_status()
    index = {"namespace": "a", "collection": "b", "index": "default"}
    for _ in range(20):
        [[hit]] = http.post("/csi/v1/search", json=[{"index_path": index, "query": "pets"}]).json()
        assert hit["content"] == "Cats purr."
    assert not Path("data/documents.sqlite").exists()


@pytest.fixture
def existing_cluster():
    start = [BIN / "ray", "start", "--head", "--block", "--num-cpus=4", "--include-dashboard=false"]
    with running(start, "Ray runtime started"):
        yield


def test_existing_cluster_takes_a_serve_config_and_admits_as_the_host_does(existing_cluster, http):
    release = threading.Event()

    def slow_model(request):
        if request.method == "POST":  # A GET only asks what kind of server it is.
            release.wait(60)
        return 400, {}, b""

    with Server(slow_model) as model:
        Path("host.toml").write_text(f"""
            limits = {{ running-calls = 8, waiting-calls = 2 }}
            models.default = {{ source = "slow", url = "{model.url}/v1" }}
        """)
        application = {
            "name": "pharia-host",
            "import_path": "pharia_host.cluster.deployment:application",
            "args": {"config": str(Path("host.toml").absolute()), "replicas": 1},
        }
        options = {"host": "127.0.0.1", "port": 8081}
        Path("serve.yaml").write_text(
            json.dumps({"http_options": options, "applications": [application]})
        )
        deploy = [BIN / "serve", "run", "--address", "auto", "--non-blocking", "serve.yaml"]
        subprocess.run(deploy, check=True)
        eventually(lambda: http.get("/ready").is_success)

        def joke():
            return http.post("/v1/skills/test-beta/tell_me_a_joke/message-stream", json={})

        with ThreadPoolExecutor(11) as pool:
            calls = [pool.submit(joke) for _ in range(11)]
            [refused] = eventually(lambda: [call.result() for call in calls if call.done()])
            eventually(lambda: sum(seen.method == "POST" for seen in model.seen) == 8)
            release.set()
    assert "limits.waiting-calls" in refused.text


def test_existing_cluster_is_joined_and_told_why_replicas_cannot_start(existing_cluster, http):
    Path("config.toml").write_text(NO_MODEL)
    Path("it.wasm").write_bytes(answering(1))
    join = [*PHARIA_HOST, "cluster", ".", "--address", "auto", "--detach"]
    failure = refusal([*join, "--model", "default=./absent"])
    assert re.match(r"The replicas did not start\. Model 'default' cannot be .*absent", failure)
    subprocess.run(join, check=True)
    assert http.post("/v1/skills/local/it/run", json={}).json() == 1
    assert listening_beyond_loopback() == []


def test_one_command_names_what_stands_in_its_way():
    Path("config.toml").write_text(NO_MODEL)
    assert "no token is set" in refusal([*PHARIA_HOST, "cluster", "--bind", "0.0.0.0"])
    too_many = ["--device", "cuda", "--replicas", "99"]
    assert "of the 99 replicas" in refusal([*PHARIA_HOST, "cluster", *too_many])
    with socket.create_server(("127.0.0.1", 8081)):
        assert "cannot listen on 127.0.0.1:8081" in refusal([*PHARIA_HOST, "cluster"])


def refusal(command):
    failed = subprocess.run(command, capture_output=True, text=True, timeout=200)
    print(failed.stdout, failed.stderr)
    assert failed.returncode == 1
    return re.findall("(?m)^Error: (.*)", failed.stderr)[-1]
