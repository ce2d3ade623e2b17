import asyncio
import signal
import tomllib

import httpx2
import pytest

from pharia_host.app import open_host
from pharia_host.cli.server import apply_settings
from pharia_host.config.settings import Settings
from tests.support.hosts import NO_MODEL, eventually, running_host
from tests.support.registries import free_port
from tests.support.small_skills import answering

OLD, NEW = "the-old-secret-token", "the-new-secret-token"


def config(secret, namespace="local", more=""):
    token = f'[access.tokens.app]\nsecret = "{secret}"\nnamespaces = ["{namespace}"]\n'
    return f"drafts = false\n{NO_MODEL}{token}{more}"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with running_host(tmp_path_factory.mktemp("reloading"), config=config(OLD)) as running:
        (running.skills / "it.wasm").write_bytes(answering(1))
        yield running


def reload(host, text):
    """The messages that the host logs about it."""
    file, known = host.folder / "config.toml", len(host.records())
    file.unlink() if text is None else file.write_text(text)
    host.process.send_signal(signal.SIGHUP)

    def said():
        text = "\n".join(record["message"] for record in host.records()[known:])
        return "eloaded" in text and text

    return eventually(said)


def status(host, secret, path="/v1/skills/local/it/run", body=None):
    headers = {"Authorization": f"Bearer {secret}"}
    return host.http.post(path, json=body or {}, headers=headers).status_code


def test_sighup_brings_new_tokens_skills_and_grants(host):
    chat = '{ name = "hi", type = "chat", model = "unused", system-prompt = "" }'
    team = f'[namespaces.team]\npath = "skills"\nskills = [{{ name = "it" }}, {chat}]\nmodels = []'
    said = reload(host, "drain-timeout = 1\n" + config(NEW, "team", team))
    assert "drain-timeout take effect only after a restart" in said
    assert [status(host, OLD), status(host, NEW)] == [403, 403]
    for body in ({}, {"read in a worker": [0] * 50_000}):
        assert status(host, NEW, "/v1/skills/team/it/run", body) == 200
    hello = {"messages": [{"role": "user", "content": "Hi"}]}
    assert status(host, NEW, "/v1/chat/completions", {"model": "unused", **hello}) == 403
    [(_, error)] = host.events("team/hi", hello, headers={"Authorization": f"Bearer {NEW}"})
    assert "'unused' is not granted to namespace 'team'" in error["message"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (config(NEW) + "[namespaces", "config.toml"),
        (config("short"), "16 or more ASCII characters"),
        (config(NEW, more='[namespaces.a.http.b]\nurl = "https://${UNSET_HERE}/"'), "UNSET_HERE"),
        ("", "would let everyone in"),
        (None, "config.toml"),
    ],
    ids=["syntax", "value", "variable", "empty", "missing"],
)
def test_a_bad_file_leaves_the_old_settings_and_says_why(host, text, cause):
    reload(host, config(OLD))
    said = reload(host, text)
    assert "the old ones stay" in said
    assert cause in said
    assert [status(host, OLD), status(host, NEW)] == [200, 403]


@pytest.mark.anyio
async def test_a_withdrawn_token_no_longer_gets_the_metrics(tmp_path, monkeypatch):
    # As if the address were open to other machines.
    monkeypatch.setattr("pharia_host.api.metrics.metrics_are_local", lambda _: False)
    address = f"127.0.0.1:{free_port()}"
    common = {"metrics-address": address, "data-dir": tmp_path}
    old, new = (Settings.model_validate(tomllib.loads(config(s)) | common) for s in (OLD, NEW))

    def scrape(secret):
        headers = {"Authorization": f"Bearer {secret}"}
        return httpx2.get(f"http://{address}", headers=headers, trust_env=False).status_code

    async with open_host(old) as host:
        assert [await asyncio.to_thread(scrape, s) for s in (OLD, NEW)] == [200, 403]
        await apply_settings(host, new)
        assert [await asyncio.to_thread(scrape, s) for s in (OLD, NEW)] == [403, 200]
