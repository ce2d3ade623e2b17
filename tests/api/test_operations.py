import logging
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil

from pharia_host.telemetry import TextFormatter
from tests.api.conftest import add_skills
from tests.support.hosts import SMOLLM, eventually, has_ended, running_host

CHAT = {"do": "chat", "text": "default"}


def test_metrics_count_requests_calls_tokens_and_cache_hits(guarded):
    route = {"method": "POST", "path": "/v1/skills/{namespace}/{name}/run", "status": "200"}
    skill = {"namespace": "team", "name": "act"}
    wanted = [
        ("kernel_http_requests_total", route, 2),
        ("kernel_http_requests_duration_seconds_count", route, 2),
        ("kernel_skill_execution_total", {**skill, "status": "ok"}, 2),
        ("kernel_skill_execution_total", {**skill, "status": "logic_error"}, 1),
        ("kernel_skill_execution_duration_seconds_bucket", {**skill, "le": "250.0"}, 3),
        ("kernel_csi_requests_total", {"function": "chat"}, 2),
        ("pharia_tokens_total", {"model": "default", "kind": "completion"}, 8),
    ]
    before = [guarded.metric(name, **labels) for name, labels, _ in wanted]
    hits = guarded.metric("pharia_engine_cached_tokens_total")
    for input in (CHAT, CHAT, {"do": "raise"}):
        guarded.run("team/act", input)
    eventually(lambda: guarded.metric("pharia_engine_cached_tokens_total") > hits)
    rises = [
        guarded.metric(n, **labels) - was
        for (n, labels, _), was in zip(wanted, before, strict=True)
    ]
    assert rises == [rise for *_, rise in wanted]
    assert guarded.metric("kernel_skill_cache_items") > 0
    assert guarded.metric("kernel_skill_fetch_duration_seconds_count", **skill) > 0


def test_a_trace_runs_from_the_callers_span_to_the_csi_call_and_holds_no_prompt(guarded, collector):
    trace, parent = "ab" * 16, "cd" * 8
    answer = guarded.run("team/act", CHAT, headers={"traceparent": f"00-{trace}-{parent}-01"})

    def spans():
        # Once a test has installed a tracer here, the MCP client sends traces of its own.
        return [span for span in collector.spans if span.trace_id.hex() == trace]

    eventually(lambda: len(spans()) == 3)
    chat, skill, request = spans()
    assert [span.name for span in spans()] == [
        "chat default",
        "skill team/act",
        "POST /v1/skills/{namespace}/{name}/run",
    ]
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (trace, parent)
    assert (chat.parent_span_id, skill.parent_span_id) == (skill.span_id, request.span_id)
    of_skill = {attribute.key: attribute.value.string_value for attribute in skill.attributes}
    assert of_skill["skill.digest"] == answer.headers["x-skill-digest"]
    attributes = {attribute.key: attribute.value for attribute in chat.attributes}
    assert attributes["gen_ai.request.model"].string_value == "default"
    assert attributes["gen_ai.usage.output_tokens"].int_value == 4
    assert "Say hello" not in f"{collector.spans}{guarded.log()}"


def test_a_printed_line_cannot_pass_for_a_record_or_steer_the_terminal():
    record = logging.makeLogRecord({"msg": "a\n12:00:00 error \x1b[2J", "levelname": "INFO"})
    assert TextFormatter().format(record).endswith("a\n    12:00:00 error \\x1b[2J")


def test_sigterm_lets_a_running_call_finish_and_ends_one_that_outlasts_the_drain(tmp_path):
    add_skills(tmp_path / "skills")
    with (
        running_host(tmp_path, "--model", f"default={SMOLLM}", config="drain-timeout = 6") as host,
        ThreadPoolExecutor() as pool,
    ):
        ramble = {"model": "default", "prompt": "1, 2, 3,", "max_tokens": 8000}
        generating = pool.submit(host.http.post, "/v1/completions", json=ramble)
        short, long = (
            pool.submit(host.run, "act", {"do": "sleep", "text": "done", "number": seconds})
            for seconds in (2, 500)
        )
        eventually(lambda: host.log().count("printed: asleep") == 2)
        host.process.terminate()
        assert short.result().json() == {"value": "done"}
        assert (long.result().status_code, "shutting down" in long.result().text) == (503, True)
        assert generating.result().status_code == 503
        assert host.process.wait(60) == 0
    assert "Traceback" not in host.log()


def test_the_engine_comes_back_and_no_child_outlives_a_killed_host(tmp_path):
    add_skills(tmp_path / "skills")
    with running_host(tmp_path, "--model", f"default={SMOLLM}") as host:
        process, answer = psutil.Process(host.process.pid), host.run("act", CHAT).json()
        assert not any("libtorch" in mapped.path for mapped in process.memory_maps())
        (engine,) = (c for c in process.children() if "engine.process" in " ".join(c.cmdline()))
        engine.kill()
        eventually(lambda: host.http.get("/ready").text == "the engine is restarting")
        assert eventually(lambda: (r := host.run("act", CHAT)).is_success and r.json()) == answer
        assert host.http.get("/ready").status_code == 200
        children = process.children(recursive=True)
        host.process.send_signal(signal.SIGKILL)
        assert children
        eventually(lambda: all(map(has_ended, children)))
