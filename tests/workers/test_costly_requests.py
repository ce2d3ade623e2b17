"""Requests whose cost their caller controls, against a real host."""

import asyncio
import json
import socket
import threading
from urllib.parse import urlsplit

import jsonschema
import psutil
import pytest

from pharia_host.api.openai.requests import ChatBody
from pharia_host.caller import Caller
from pharia_host.config.settings import Settings
from pharia_host.inference import validation
from pharia_host.inference.plan import Window
from pharia_host.inference.service import Inference
from tests.support.checkpoints import hub_folder
from tests.support.costly_schemas import forks, rules
from tests.support.hosts import NO_MODEL, SMOLLM, eventually, running_host
from tests.support.replies import scripted

CHAT = "/v1/chat/completions"
ENDLESS = [
    {"text": "word " * 2_000_000, "params": {"model": "unused", "max_tokens": 1, "overlap": 0}}
]
COUNTING = """
from pydantic import BaseModel

from pharia_skill import Csi, MessageWriter, message_stream


class Input(BaseModel):
    count: int


class Numbers(BaseModel):
    numbers: list[int]


@message_stream
def counting(csi: Csi, writer: MessageWriter[Numbers], input: Input) -> None:
    writer.begin_message()
    writer.end_message(Numbers(numbers=range(input.count)))
"""


def asking(schema):
    wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    return {"model": "default", "prompt": "As JSON:", "response_format": wanted, "max_tokens": 99}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "multipleOf": 0.123456789},
        rules(40)
        | {"propertyNames": {"enum": ["f30", "g30", "f39", "g39"]}, "required": ["f30", "f39"]},
    ],
    ids=["multipleOf", "forty rules"],
)
def test_an_ordinary_schema_with_a_huge_rewrite_is_answered(host, schema):
    response = host.http.post("/v1/completions", json=asking(schema))
    assert response.status_code == 200, response.text
    value = json.loads(response.json()["choices"][0]["text"])
    if "multipleOf" in schema:
        assert value % 123456789 == 0
    else:
        jsonschema.validate(value, schema)


def test_a_check_that_explodes_is_refused_by_the_name_of_its_limit(host):
    response = host.http.post("/v1/completions", json=asking(forks(30)))
    assert response.status_code == 400
    message = response.json()["error"]["message"]
    assert message.startswith("Checking the reply")
    assert "limits.worker-memory" in message or "limits.constraint-time" in message


def test_a_large_body_is_read_and_refused_as_a_small_one_is(host):
    padding = [{"role": "user", "content": "a"}] * 6_000
    for last, status, words in (
        ({"role": "robot"}, 400, "messages[6000].role"),
        ({"role": "user", "content": "a"}, 400, "The prompt is too long"),
    ):
        response = host.http.post(CHAT, json={"model": "default", "messages": [*padding, last]})
        assert (response.status_code, words in response.text) == (status, True), response.text
    texts = {
        "text": "Yes, " * 12_000,
        "params": {"model": "default", "max_tokens": 500, "overlap": 0},
    }
    chunks = host.http.post("/csi/v1/chunk", json=[texts]).json()[0]
    assert " ".join(chunks).split() == texts["text"].split()
    assert host.http.post("/csi/v1/chunk", json=[texts | {"params": 1}]).status_code == 422
    response = host.http.post("/mcp", json=[0] * 200_001)
    assert (response.status_code, "limits.mcp-values" in response.text) == (413, True)


@pytest.fixture(scope="module")
def small_host(tmp_path_factory):
    config = f'drain-timeout = 0.1\n{NO_MODEL}tokenizer = "{SMOLLM}"\n'
    config += '[limits]\nworker-memory = "200MiB"\n'
    with running_host(tmp_path_factory.mktemp("workers"), config=config) as running:
        yield running


def test_a_body_that_unfolds_to_too_much_is_refused(small_host):
    body, headers = b"[" + b"[]," * 5_000_000 + b"0]", {"Content-Type": "application/json"}
    response = small_host.http.post("/v1/skills/local/any/run", content=body, headers=headers)
    assert response.status_code == 400
    assert "200 MiB (limits.worker-memory)" in response.text


def chunking(host):
    """The worker, once it has spent more time than starting it takes."""

    def busy():
        children = psutil.Process(host.process.pid).children()
        return next((child for child in children if child.cpu_times().user > 2), None)

    return eventually(busy)


def test_chunking_ends_when_its_caller_hangs_up(small_host):
    address, body = urlsplit(small_host.url), json.dumps(ENDLESS)
    with socket.create_connection((address.hostname, address.port)) as client:
        head = f"POST /csi/v1/chunk HTTP/1.1\r\nHost: {address.netloc}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        worker = chunking(small_host)
    eventually(lambda: not worker.is_running(), 30)


def test_chunking_ends_when_the_host_has_drained(small_host):
    threading.Thread(target=lambda: chunking(small_host) and small_host.process.terminate()).start()
    response = small_host.http.post("/csi/v1/chunk", json=ENDLESS)
    assert response.status_code == 503
    assert response.text == "The host is shutting down. Try again shortly."
    assert small_host.process.wait(30) == 0


@pytest.mark.anyio
async def test_n_choices_are_checked_and_tokenised_once(monkeypatch):
    counts = {"check_chat": 0, "encode": 0}

    def count(owner, name):
        def counted(*arguments, **options):
            counts[name] += 1
            return original(*arguments, **options)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, counted)

    async def model(name):
        return backend

    backend, engine = scripted(hub_folder())
    inference = Inference(Settings())
    monkeypatch.setattr(inference, "_model", model)
    count(validation, "check_chat")
    count(Window, "encode")
    messages = [{"role": "user", "content": "Hi"}] * 100
    body = ChatBody.read({"model": "default", "messages": messages, "n": 128, "seed": 0})
    streams = await asyncio.gather(
        *(inference.chat_stream(r, Caller()) for r in body.requests(Settings().limits))
    )
    for stream in streams:
        assert [event async for event in stream]
    assert counts == {"check_chat": 1, "encode": 1}
    assert [job.sampling.seed for job in engine.jobs] == list(range(128))


def test_more_messages_than_the_context_has_tokens_are_refused_before_they_are_rendered(host):
    messages = [{"role": "user", "content": ""}] * 9_000
    response = host.http.post(CHAT, json={"model": "default", "messages": messages})
    assert (response.status_code, "it has 9,000 messages" in response.text) == (400, True)


def test_a_large_payload_at_the_end_of_a_stream_is_read_by_a_worker(host):
    (host.skills / "counting.py").write_text(COUNTING)
    events = host.events("counting", {"count": 20_000})
    (host.skills / "counting.py").unlink()
    assert events[-1] == ("message", {"type": "end", "payload": {"numbers": [*range(20_000)]}})
