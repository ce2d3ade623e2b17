"""One host with two server processes. The tests that end its processes come last."""

import asyncio
import json
import os
import pickle
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from pharia_host.admission import SharedCapacity, new_shared_memory
from pharia_host.caller import Caller
from pharia_host.cli.link import ProcessLink
from pharia_host.cli.run import default_processes
from pharia_host.cli.supervised import RelayedWorkers
from pharia_host.config.limits import Limits
from tests.support.checkpoints import hub_folder, tiny_checkpoint
from tests.support.hosts import NO_MODEL, PHARIA_HOST, eventually, has_ended, running_host
from tests.support.mcp_servers import STDIO_TOML
from tests.support.model_servers import call, ending, model_server, says
from tests.support.registries import Contents, Server, free_port
from tests.support.shop import running_shop
from tests.support.small_skills import answering

ADMIN, TEAM = "the-admins-secret-token", "the-teams-secret-token"
CONFIG = """
namespace-update-interval = "1000h"
drain-timeout = 5
[access.tokens]
admin = {{ secret = "{admin}", admin = true, allow = ["skills", "tools", "models"] }}
team = {{ secret = "{team}", namespaces = ["local"] }}
[limits]
running-calls = 2
waiting-calls = 1
direct-requests = 2
file-memory = "1MiB"
[namespaces.local]
mcp-servers = [{mcp}]
[namespaces.local.http.shop]
url = "{shop}"
methods = ["POST"]
[models.scripted]
source = "big"
url = "{scripted}"
[namespaces.listed]
registry = "{registry}"
skills = [{{ name = "it" }}]
"""
SKILL = """
import time
from typing import Any
from pydantic import BaseModel
from pharia_skill import Csi, File, Message, needs_approval, skill

class Input(BaseModel):
    do: str
    number: float = 0
    file: File | None = None
    history: list[Message] = []
    approvals: dict[str, bool] = {}

class Output(BaseModel):
    value: Any

@skill
def act(csi: Csi, input: Input) -> Output:
    if input.do == "time":
        began = time.time()
        time.sleep(input.number)
        return Output(value=f"{began} {time.time()}")
    if input.do == "pid":
        return Output(value=csi.invoke_tool("pid").text())
    if input.do == "count":
        for _ in range(int(input.number)):
            csi.store.update("count", lambda count: (count or 0) + 1)
        return Output(value=str(csi.store.get("count")))
    if input.do == "read":
        return Output(value=csi.read(input.file))
    if input.do == "pay":
        @needs_approval
        def pay() -> str:
            return csi.http("shop").post("/gate").text

        csi.chat("scripted", input.history, tools=[pay], approvals=input.approvals)
        return Output(value=input.history)
    time.sleep(input.number)
    return Output(value="awake")
"""
RAMBLE = {"model": "default", "prompt": "1, 2", "max_tokens": 30_000, "stream": True}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder, contents = tmp_path_factory.mktemp("processes"), Contents()
    model = tiny_checkpoint(folder / "tiny", tokenizer=hub_folder(), max_position_embeddings=32_768)
    (folder / "skills").mkdir()
    (folder / "skills" / "act.py").write_text(SKILL)
    contents.add("it", "latest", answering("first"))
    address = f"127.0.0.1:{free_port()}"
    with Server(contents) as registry, running_shop() as shop, model_server() as scripted:
        urls = {"registry": registry.host, "shop": shop.url, "scripted": scripted.url}
        config = CONFIG.format(admin=ADMIN, team=TEAM, mcp=STDIO_TOML, **urls)
        flags = "--processes", 2, "--model", f"default={model}"
        with running_host(folder, *flags, config=config, env={"METRICS_ADDRESS": address}) as host:
            host.http.headers.update(bearer(ADMIN))
            host.contents, host.metrics = contents, f"http://{address}"
            host.shop, host.scripted = shop, scripted
            yield host


def scrape(host):
    return httpx2.get(host.metrics, trust_env=False, timeout=60)


def metric(host, name, /, **labels):
    samples = (s for f in text_string_to_metric_families(scrape(host).text) for s in f.samples)
    (value,) = [s.value for s in samples if s.name == name and s.labels == labels] or [0]
    return value


def children(host, module):
    found = psutil.Process(host.process.pid).children(recursive=True)
    return [each for each in found if not has_ended(each) and module in " ".join(each.cmdline())]


def server(host, number):
    (found,) = children(host, f"cli.supervised {number} ")
    return found


def connect(host, number):
    """A client whose connection is to that server process."""

    def attempt():
        kept = httpx2.Limits(keepalive_expiry=None)
        client = httpx2.Client(base_url=host.url, timeout=120, limits=kept, trust_env=False)
        client.headers.update(bearer(ADMIN))
        identity = client.get("/cached_skills").headers["x-request-id"]
        record = eventually(lambda: [r for r in host.records() if r.get("request_id") == identity])
        return client if record[0]["server"] == number else client.close()

    return eventually(attempt)


@pytest.fixture
def both(host):
    clients = [connect(host, 1), connect(host, 2)]
    yield clients
    for client in clients:
        client.close()


def run(client, skill="local/act", token=ADMIN, **input):
    return client.post(f"/v1/skills/{skill}/run", json=input, headers=bearer(token))


@contextmanager
def sleeping(host, numbers, seconds=500):
    """Calls to those processes, which hang up at the end."""
    body = json.dumps({"do": "sleep", "number": seconds})
    request = (
        f"POST /v1/skills/local/act/run HTTP/1.1\r\nHost: localhost\r\n"
        "Content-Type: application/json\r\n"
        f"Authorization: Bearer {ADMIN}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    clients = [connect(host, number) for number in numbers]
    try:
        for count, client in enumerate(clients, 1):
            stream = client.get("/health").extensions["network_stream"]
            stream.write(request.encode())
            eventually(lambda count=count: sum(calls(host)) == count, 30)
        yield
    finally:
        for client in clients:
            client.close()
    eventually(lambda: calls(host) == (0, 0))


def calls(host):
    return metric(host, "pharia_calls_running"), metric(host, "pharia_calls_waiting")


def test_both_processes_use_one_engine_and_never_import_torch(host, both):
    ask = {"model": "default", "prompt": "Hello", "max_tokens": 8, "temperature": 0}
    first, second = (client.post("/v1/completions", json=ask).json() for client in both)
    assert first["choices"] == second["choices"]
    assert first["usage"]["completion_tokens"] == 8
    assert metric(host, "pharia_tokens_total", model="default", kind="completion") == 16
    assert len(children(host, "engine.process")) == 1
    assert host.log().count("Loaded model") == host.output().count("Ready on") == 1
    for process in (psutil.Process(host.process.pid), server(host, 1), server(host, 2)):
        assert not any("libtorch" in mapped.path for mapped in process.memory_maps())


def test_a_tools_server_and_a_worker_run_once_for_the_host(host, both):
    pids = {run(client, do="pid").json()["value"] for client in both}
    assert len(pids) == len(children(host, "watchdog.py")) == 1
    ask = [{"text": "Das ist ein kurzer deutscher Satz.", "languages": ["eng", "deu"]}]
    assert [client.post("/csi/v1/select_language", json=ask).json() for client in both] == [
        ["deu"]
    ] * 2
    assert len(children(host, "LokyProcess")) == 1


def test_the_calls_that_run_and_wait_are_bounded_and_shared_fairly_across_processes(host, both):
    with sleeping(host, [1, 1, 1]):
        assert calls(host) == (2, 1)
        refused = run(both[1], do="sleep")
        assert (refused.status_code, "limits.waiting-calls" in refused.text) == (503, True)
        assert run(both[1], token=TEAM, do="sleep").json() == {"value": "awake"}


def test_direct_requests_are_bounded_across_processes_and_end_with_their_client(host, both):
    other = connect(host, 1)
    with (
        both[0].stream("POST", "/v1/completions", json=RAMBLE),
        other.stream("POST", "/v1/completions", json=RAMBLE),
    ):
        refused = both[1].post("/v1/completions", json=RAMBLE | {"max_tokens": 1})
        assert (refused.status_code, "limits.direct-requests" in refused.text) == (503, True)
    other.close()
    eventually(lambda: metric(host, "pharia_engine_jobs_running") == 0, 20)
    assert metric(host, "pharia_direct_requests") == 0


def test_inputs_that_each_need_all_the_memory_for_files_take_turns_across_processes(both):
    def span(client):
        answer = run(client, do="time", number=1, ballast="a" * 2_000_000).json()
        return list(map(float, answer["value"].split()))

    with ThreadPoolExecutor() as pool:
        (_, first_ended), (second_began, _) = sorted(pool.map(span, both))
    assert first_ended <= second_began


def test_no_update_of_the_store_is_lost_between_processes(both):
    with ThreadPoolExecutor() as pool:
        counts = pool.map(lambda client: run(client, do="count", number=20).json(), both)
        assert max(int(count["value"]) for count in counts) == 40


def test_an_approved_call_outlasts_its_client_and_another_process_gives_its_result(host, both):
    host.scripted.script([call("pay", "{}"), *ending("tool_calls")], says("Done."))
    history = run(both[1], do="pay", history=[{"role": "user", "content": "Pay."}]).json()["value"]
    id = history[-1]["tool_calls"][0]["id"]
    approval = {"do": "pay", "history": history, "approvals": {id: True}}
    assert run(both[0], token=TEAM, **approval).status_code == 400
    host.shop.gate.clear()
    with both[0].stream("POST", "/v1/skills/local/act/debug", json=approval):
        eventually(lambda: host.shop.requests)
    with ThreadPoolExecutor() as pool:
        repeated = pool.submit(run, both[1], **approval)
        eventually(lambda: calls(host) == (2, 0))
        host.shop.gate.set()
        assert repeated.result().json()["value"][-1]["content"] == "Through."
    assert len(host.shop.requests) == 1
    eventually(lambda: calls(host) == (0, 0))


def test_a_tool_that_the_supervisor_runs_counts_as_an_act(both):
    headers = {"X-May-Act": "false"}
    refused = both[0].post("/v1/skills/local/act/run", json={"do": "pid"}, headers=headers)
    assert (refused.status_code, "invoke_tool" in refused.text) == (428, True)


def test_a_held_file_reaches_the_supervisors_workers(host, both):
    text = "Puffins nest here.\n" * 20_000
    files = {"file": ("a.txt", text.encode())}
    for client in both:
        answer = client.post("/v1/skills/local/act/run", data={"do": "read"}, files=files)
        assert answer.json()["value"][0].split() == text.split()


def test_nobody_gets_the_old_version_after_the_new_one(host, both):
    (host.skills / "it.wasm").write_bytes(answering("old"))
    assert [run(client, "local/it").json() for client in both] == ["old", "old"]
    (host.skills / "it.wasm").write_bytes(answering("new"))
    eventually(lambda: run(both[0], "local/it").json() == "new")
    assert run(both[1], "local/it").json() == "new"


def test_evicting_a_skill_brings_its_new_tag_to_every_process(host, both):
    host.contents.add("it", "latest", answering("second"))
    assert [run(client, "listed/it").json() for client in both] == ["first", "first"]
    assert "removed" in both[0].delete("/cached_skills/listed/it").text
    assert "listed/it" not in both[1].get("/cached_skills").json()
    assert run(both[1], "listed/it").json() == "second"
    assert "listed/it" in both[0].get("/cached_skills").json()
    assert run(both[0], "listed/it").json() == "second"


def test_sighup_withdraws_a_token_from_every_process(host, both):
    file = host.folder / "config.toml"
    file.write_text(file.read_text().replace(TEAM, TEAM.upper()))
    host.process.send_signal(signal.SIGHUP)
    eventually(lambda: "Reloaded" in host.log())
    for token, status in ((TEAM, 403), (TEAM.upper(), 200)):
        answers = [run(client, token=token, do="sleep", ballast=[0] * 50_000) for client in both]
        assert [answer.status_code for answer in answers] == [status] * 2


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_process_that_ends_is_replaced_and_gives_back_what_it_held(host, both, how):
    skill = {"namespace": "local", "name": "act", "status": "ok"}
    assert run(both[0], do="sleep").is_success
    counted = metric(host, "kernel_skill_execution_total", **skill)
    restarts, victim = metric(host, "pharia_server_restarts_total"), server(host, 1)
    with sleeping(host, [1, 1]), both[0].stream("POST", "/v1/completions", json=RAMBLE):
        victim.send_signal(how)
        assert run(both[1], do="sleep").json() == {"value": "awake"}
        eventually(lambda: metric(host, "pharia_engine_jobs_running") == 0, 20)
        assert metric(host, "pharia_direct_requests") == 0
    assert both[1].get("/ready").text == "ok"
    assert metric(host, "kernel_skill_execution_total", **skill) == counted + 1
    assert metric(host, "pharia_server_restarts_total") == restarts + 1
    new = connect(host, 1)
    assert (has_ended(victim), new.get("/ready").text) == (True, "ok")
    assert new.post("/v1/completions", json=RAMBLE | {"max_tokens": 1}).is_success
    new.close()


def test_every_process_knows_of_the_engines_restart_and_uses_the_new_one(host, both):
    children(host, "engine.process")[0].kill()
    eventually(lambda: both[0].get("/ready").text == "the engine is restarting")
    assert both[1].get("/ready").text == "the engine is restarting"
    ask = {"model": "default", "prompt": "Hello", "max_tokens": 1}
    assert [client.post("/v1/completions", json=ask).status_code for client in both] == [200, 200]
    assert metric(host, "pharia_engine_restarts_total") == 1


def test_sigterm_to_all_processes_as_from_systemd_drains_the_whole_host(host, both):
    everyone = psutil.Process(host.process.pid).children(recursive=True)
    streaming = connect(host, 1)
    with (
        ThreadPoolExecutor() as pool,
        streaming.stream("POST", "/v1/completions", json=RAMBLE) as stream,
    ):
        short = pool.submit(run, both[0], do="sleep", number=2)
        long = pool.submit(run, both[1], do="sleep", number=500)
        eventually(lambda: calls(host) == (2, 0))
        for process in (host.process, *everyone):
            process.terminate()
        assert "shut down" in stream.read().decode()[-1000:]
        assert short.result().json() == {"value": "awake"}
        assert (long.result().status_code, "shutting down" in long.result().text) == (503, True)
    streaming.close()
    assert host.process.wait(60) == 0
    eventually(lambda: all(map(has_ended, everyone)))
    tracebacks = [line for line in host.log().splitlines() if "Traceback" in line]
    assert [line for line in tracebacks if "local/act failed" not in line] == []


def test_no_process_outlives_a_killed_supervisor_even_if_it_is_stopped(tmp_path):
    with running_host(tmp_path, config=f"processes = 2\n{NO_MODEL}") as host:
        everyone = psutil.Process(host.process.pid).children(recursive=True)
        server(host, 2).suspend()
        host.process.kill()
        eventually(lambda: all(map(has_ended, everyone)))


def test_a_model_that_cannot_be_loaded_ends_the_host_with_the_reason(tmp_path):
    flags = ["--processes", "2", "--port", "0", "--model", f"default={tmp_path}", "--data-dir", "."]
    ended = subprocess.run(
        [*PHARIA_HOST, "run", *flags],
        cwd=tmp_path,
        env=os.environ | {"METRICS_ADDRESS": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ended.returncode == 1
    assert "Error: Model 'default' cannot be loaded" in ended.stderr


def test_memory_is_shared_fairly_between_processes_and_a_dead_ones_is_given_back():
    descriptor, limits = new_shared_memory(3), Limits(transfer_memory=800)
    supervisor, *servers = (SharedCapacity(limits, descriptor, row) for row in range(3))
    os.close(descriptor)
    one, two = (server.shares("transfer_memory") for server in servers)
    hog, other = ("hog", ""), ("other", "")
    # Neither process alone sees it hold more than half.
    assert [one.try_take(hog, 400), two.try_take(hog, 390)] == [True, True]
    assert [two.try_take(hog, 11), two.try_take(other, 60)] == [False, True]
    assert [one.try_take(other, 41), one.try_take(other, 40)] == [False, True]
    supervisor.clear(1)
    assert (two.used, two.held(hog)[0], two.held(other)[0]) == (450, 390, 60)


def test_a_limit_holds_for_more_holders_than_a_row_can_name():
    descriptor, limits = new_shared_memory(2), Limits(direct_requests=5000)
    one, two = (
        SharedCapacity(limits, descriptor, row).shares("direct_requests") for row in range(2)
    )
    os.close(descriptor)
    assert all(one.try_take((str(number), "")) for number in range(5000))
    assert not two.try_take(("late", ""))
    for number in range(5000):
        one.add((str(number), ""), -1)
    assert one.try_take(("late", ""), 7)
    assert (two.used, two.held(("late", "")), two.most()) == (7, (7, 7), (7, 7))


@pytest.mark.parametrize(
    ("device", "gpu", "visible", "several"),
    [
        ("auto", False, None, False),
        ("auto", True, None, True),
        ("auto", True, "", False),
        ("cpu", True, None, False),
        ("cuda:1", False, None, True),
    ],
)
def test_only_a_host_with_a_gpu_has_several_by_default(
    tmp_path, monkeypatch, device, gpu, visible, several
):
    (tmp_path / ("nvidia0" if gpu else "nvidiactl")).touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (default_processes(device, tmp_path) > 1) == several


@pytest.mark.anyio
async def test_large_jobs_that_wait_are_not_copied_to_the_supervisor_and_small_ones_pass_them():
    supervisor, own = [await ProcessLink.open(end) for end in socket.socketpair()]
    sizes, go_on = [], asyncio.Event()

    async def work(job):
        sizes.append(size := len(job.payload[1]))
        if size > 1:
            await go_on.wait()
        return pickle.dumps(size)

    serving = asyncio.gather(supervisor.serve({"work": work}), own.serve({}))
    workers = RelayedWorkers(Limits(workers=2), own)
    *large, small = (
        asyncio.create_task(workers.run("Counting", len, bytes(size), caller=Caller()))
        for size in [1_000_000] * 6 + [1]
    )
    assert (await small, sizes) == (1, [1_000_000, 1_000_000, 1])
    go_on.set()
    assert await asyncio.gather(*large) == [1_000_000] * 6
    serving.cancel()
    await asyncio.wait([serving])
