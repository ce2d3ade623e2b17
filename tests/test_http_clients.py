"""Every client, with a proxy in the environment. The proxy is a server of the test's own."""

import asyncio
import os
from contextlib import suppress

import huggingface_hub
import pytest
from opentelemetry.sdk.trace import TracerProvider

from pharia_host.catalog.listed import TeamFile
from pharia_host.catalog.sources import NetworkLoop, PulledStore
from pharia_host.config.namespaces import McpServer, NamespaceSettings
from pharia_host.config.settings import Settings
from pharia_host.datasets.callee import open_remote
from pharia_host.errors import HostError
from pharia_host.inference.checkpoints import open_files
from pharia_host.telemetry import open_tracer
from pharia_host.testing.embedded import EmbeddedHost
from pharia_host.tools.toolbox import Toolbox
from pharia_skill import CsiError, Message, http_clients
from pharia_skill.registry import RegistryError
from pharia_skill.registry.session import RegistrySession, Request
from pharia_skill.testing import DevCsi
from tests.support.shop import running_shop


@pytest.fixture
def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with running_shop() as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url.removesuffix("/api"))
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/api"))
        yield proxy


@pytest.fixture
def server():
    with running_shop() as server:
        yield server


def on_a_host(folder, use, **settings):
    with EmbeddedHost.open(Settings(data_dir=folder, **settings)) as host, host.csi() as csi:
        use(csi)


def remote_model(url, folder, patch):
    models = {"far": {"source": "big", "url": url, "token": "hunter2"}}
    on_a_host(folder, lambda csi: csi.chat("far", [Message.user("Hi")]), models=models)


def http_service(url, folder, patch):
    namespaces = {"local": {"http": {"shop": {"url": url}}}}
    on_a_host(folder, lambda csi: csi.http("shop").get("/orders/7"), namespaces=namespaces)


async def team_file(url, folder, patch):
    network, settings = NetworkLoop(), NamespaceSettings(config_url=url, path=folder)
    file = TeamFile("team", url, settings, PulledStore(folder, 1 << 20), network)
    await file.read()
    await file.close()
    await network.close()


async def mcp_server(url, folder, patch):
    toolbox = Toolbox()
    await toolbox.configure("team", [McpServer(url=url)], [])
    await toolbox.list_tools("team")
    await toolbox.close()


async def running_host(url, folder, patch):
    async with open_remote(url, "local/greet"):
        pass


async def registry(url, folder, patch, request=None):
    session = RegistrySession(url.split("/")[2], None, plain_http=True)
    try:
        async with session.open(request or Request("GET", "/v2/"), "repository:a:pull"):
            pass
    finally:
        await session.close()


def dev_csi(url, folder, patch):
    patch.setenv("PHARIA_KERNEL_ADDRESS", url)
    DevCsi().chat("default", [Message.user("Hi")])


def traces(url, folder, patch):
    with open_tracer(url, 1) as tracer:
        tracer.start_span("call").end()


def traces_of_dev_csi(url, folder, patch):
    patch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
    span = TracerProvider().get_tracer("test").start_span("call")
    span.end()
    http_clients.span_exporter().export([span])


def model_hub(url, folder, patch):
    for name, value in {"ENDPOINT": url, "HF_HUB_CACHE": folder, "HF_HUB_OFFLINE": False}.items():
        patch.setattr(huggingface_hub.constants, name, value)
    huggingface_hub.close_session()
    try:
        open_files("acme/model")
    finally:
        huggingface_hub.close_session()


USERS = [remote_model, http_service, team_file, mcp_server, running_host, registry, dev_csi]


@pytest.mark.parametrize("use", [*USERS, traces, traces_of_dev_csi, model_hub])
def test_no_client_sends_loopback_traffic_to_a_proxy(use, proxy, server, tmp_path, monkeypatch):
    with suppress(HostError, CsiError):  # The server answers 404 to nearly all.
        if started := use(server.url, tmp_path, monkeypatch):
            asyncio.run(started)
    assert server.requests
    assert proxy.requests == []


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST", "0.0.0.0"])
def test_this_machine_is_reached_directly_under_its_other_names(host, proxy, server):
    url = server.url.replace("127.0.0.1", host)
    with http_clients.client() as client:
        assert client.get(f"{url}/orders/7").json()["number"] == 7
    assert http_clients.is_this_machine(url)
    assert proxy.requests == []


def test_any_other_address_goes_through_the_proxy_even_after_a_redirect(proxy, server):
    with http_clients.client(follow_redirects=True) as client:
        client.get(f"{server.url}/redirect?to=http://shop.invalid/a")
    assert [request.target for request in proxy.requests] == ["http://shop.invalid/a"]


def test_an_unusable_proxy_fails_only_the_requests_that_need_it(proxy, server, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http", "gopher"))
    with http_clients.client() as client:
        assert client.get(f"{server.url}/orders/7").is_success
        with pytest.raises(http_clients.BadEnvironment, match=r"no http\(s\):// proxy"):
            client.get("http://shop.invalid/")


@pytest.mark.parametrize(("method", "tries"), [("GET", 2), ("POST", 1)])
def test_a_registry_is_asked_again_only_where_that_is_safe(server, method, tries):
    with pytest.raises(RegistryError, match="broke off"):
        asyncio.run(registry(server.url, None, None, Request(method, "/api/drop")))
    assert len(server.requests) == tries


def test_pauses_grow_to_a_bound_unless_the_server_names_one():
    pauses = [http_clients.pause_before_retry(failures) for failures in (0, 1, 2, 50, 5000)]
    assert 0 < pauses[0] < pauses[1] < pauses[2] < pauses[3] == pauses[4] <= 60
    assert http_clients.pause_before_retry(9, retry_after=0) == 0
