import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from pydantic import ValidationError

from pharia_host.config.namespaces import McpServer
from pharia_host.errors import InvalidRequest
from pharia_host.tools.toolbox import Toolbox
from pharia_skill.csi import InvokeRequest, ToolError, ToolOutput
from tests.support.catalogs import until
from tests.support.hosts import eventually
from tests.support.mcp_servers import SCRIPT, http_mcp_server

pytestmark = pytest.mark.anyio

TOKEN = "open-sesame"
SUNNY = ToolOutput(["It is 21 degrees and sunny in Oslo."])


def stdio(*flags, **more):
    return McpServer(command=sys.executable, args=[SCRIPT, *flags], **more)


def signed_in(url, **more):
    return McpServer(url=url, headers={"Authorization": f"Bearer {TOKEN}"}, **more)


def call(toolbox, tool, /, **arguments):
    return toolbox.invoke("team", InvokeRequest(tool, arguments))


async def names(toolbox):
    return [tool.name for tool in await toolbox.list_tools("team")]


def session(toolbox):
    return toolbox._namespaces["team"].remotes[0]._sessions[-1]


async def under_way(toolbox, name, **arguments):
    """The task of a call that has got as far as the connection."""
    task = asyncio.create_task(call(toolbox, name, **arguments))
    await until(lambda: session(toolbox)._users)
    return task


async def pid_of(toolbox):
    return int((await call(toolbox, "pid")).text())


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


async def until_gone(pid):
    await asyncio.to_thread(eventually, lambda: is_gone(pid), 30)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """However busy the machine is, a server that works is waited for."""
    monkeypatch.setattr("pharia_host.tools.toolbox.FIRST_LIST_SECONDS", 60)
    monkeypatch.setattr("pharia_host.tools.toolbox.LIST_SECONDS", 60)


@pytest.fixture
async def toolbox():
    toolbox = Toolbox()
    yield toolbox
    await toolbox.close()


@pytest.fixture(scope="module")
def http():
    with http_mcp_server("--token", TOKEN) as server:
        yield server


@pytest.fixture
def silent_url():
    """It accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"


@pytest.fixture(scope="module", params=["http", "stdio"])
async def connected(request, http):
    toolbox = Toolbox()
    await toolbox.configure(
        "team", [signed_in(http.url) if request.param == "http" else stdio()], []
    )
    while not await names(toolbox):
        pass
    yield toolbox
    await toolbox.close()


class TestOverEitherTransport:
    async def test_tools_are_listed_by_name_with_their_schemas(self, connected):
        tools = await connected.list_tools("team")
        assert [tool.name for tool in tools] == sorted(tool.name for tool in tools)
        assert (tools[-1].name, tools[-1].description) == ("weather", "Today's weather in a city.")
        assert tools[-1].input_schema["required"] == ["city"]

    async def test_text_items_arrive_whole_and_in_order(self, connected):
        texts = ["zwölf\n\u2028🧀", "x" * 1_500_000]
        assert await call(connected, "echo", texts=texts) == ToolOutput(texts)

    async def test_a_failing_tool_and_wrong_arguments_are_tool_errors(self, connected):
        assert "No cheese" in (await call(connected, "refuse", reason="No cheese")).message
        assert "city" in (await call(connected, "weather", town="Oslo")).message

    async def test_an_image_is_noted_and_left_out(self, connected):
        assert "image left out" in (await call(connected, "picture")).text()

    async def test_calls_run_at_the_same_time(self, connected):
        results = await asyncio.gather(*(call(connected, "meet", party=20) for _ in range(20)))
        assert results == [ToolOutput(["met"])] * 20

    async def test_a_cancelled_call_leaves_the_connection_usable(self, connected):
        before = await pid_of(connected)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call(connected, "nap", seconds=100), 0.1)
        assert await pid_of(connected) == before

    async def test_arguments_that_cannot_be_sent_fail_only_their_call(self, connected):
        assert isinstance(await call(connected, "weather", city="\ud800"), ToolError)
        assert await call(connected, "weather", city="Oslo") == SUNNY

    async def test_a_tool_that_the_server_has_just_gained_can_be_called(self, connected):
        await call(connected, "learn", name="juggle")
        assert await call(connected, "juggle") == ToolOutput(["learnt"])

    async def test_a_tool_that_the_server_announces_is_listed(self, connected, monkeypatch):
        monkeypatch.setattr("pharia_host.tools.toolbox.LIST_LIFETIME", 3600)
        # The second comes when the subscription is sure to be open.
        for name in ("whistle", "hum"):
            await call(connected, "announce", name=name)
            async with asyncio.timeout(30):
                while name not in await names(connected):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
        assert {"whistle", "hum"} <= set(await names(connected))

    async def test_another_namespace_has_none_of_the_tools(self, connected):
        assert await connected.list_tools("other") == []
        result = await connected.invoke("other", InvokeRequest("weather", {"city": "Oslo"}))
        assert result == ToolError("The namespace 'other' has no tool 'weather' (it has: none).")


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("add", {"a": 1, "b": 2}, ToolOutput(["3"])),
        ("add", {"a": 2**31 - 1, "b": 1}, ToolOutput(["2147483648"])),
        ("subtract", {"b": 5, "a": 3}, ToolOutput(["-2"])),
        ("saboteur", {}, ToolError("Out of cheese.")),
        ("add", {"a": 1}, ToolError("The argument 'b' is missing: add takes a and b.")),
        *(
            (
                "add",
                {"a": bad, "b": 1},
                ToolError("The argument 'a' of add must be a 32-bit integer."),
            )
            for bad in ("1", True, 1.5, None, 2**31)
        ),
    ],
)
async def test_native_tools(toolbox, tool, arguments, expected):
    await toolbox.configure("team", [], ["add", "subtract", "saboteur"])
    assert await call(toolbox, tool, **arguments) == expected


async def test_an_unknown_native_tool_is_refused_and_the_old_tools_stay(toolbox):
    await toolbox.configure("team", [], ["add"])
    with pytest.raises(InvalidRequest, match=r"'multiply'.*add, subtract, saboteur"):
        await toolbox.configure("team", [], ["multiply"])
    assert await names(toolbox) == ["add"]


async def test_a_native_tool_wins_a_clash_and_then_the_first_server(toolbox, http):
    await toolbox.configure("team", [stdio(), signed_in(http.url)], ["add"])
    assert await pid_of(toolbox) != http.process.pid
    await call(toolbox, "learn", name="add")
    await call(toolbox, "no such tool")
    assert await call(toolbox, "add", a=1, b=1) == ToolOutput(["2"])
    assert (await names(toolbox)).count("add") == 1


async def test_dead_and_silent_servers_hide_no_other_tools(toolbox, http, silent_url, monkeypatch):
    await toolbox.configure("team", [signed_in(http.url)], [])
    await names(toolbox)
    monkeypatch.setattr("pharia_host.tools.toolbox.FIRST_LIST_SECONDS", 0.5)
    monkeypatch.setattr("pharia_host.tools.toolbox.LIST_SECONDS", 0.5)
    broken = [McpServer(url=silent_url, timeout=3600), McpServer(command="no-such-program")]
    await toolbox.configure("team", [*broken, signed_in(http.url)], ["add"])
    assert {"add", "weather"} <= set(await names(toolbox))
    assert await call(toolbox, "weather", city="Oslo") == SUNNY
    message = (await call(toolbox, "forecast")).message
    assert f"{silent_url} gave no list: it is still starting" in message
    assert "no-such-program gave no list: its `command` is not a program" in message


async def test_a_slow_call_times_out_and_spares_the_calls_beside_it(toolbox, http):
    await toolbox.configure("team", [signed_in(http.url)], [])
    await names(toolbox)
    beside = await under_way(toolbox, "meet", party=2)
    session(toolbox)._server = signed_in(http.url, timeout=0.2)
    assert "did not answer within 0.2 s" in (await call(toolbox, "nap", seconds=100)).message
    assert await call(toolbox, "meet", party=2) == await beside == ToolOutput(["met"])
    assert await call(toolbox, "weather", city="Oslo") == SUNNY


@pytest.mark.parametrize("flags", [[], ["--sessions"]], ids=["stateless", "sessions"])
async def test_an_http_server_is_reconnected_after_a_restart(toolbox, flags):
    with http_mcp_server(*flags) as first:
        await toolbox.configure("team", [McpServer(url=first.url)], [])
        assert await pid_of(toolbox) == first.process.pid
    with http_mcp_server(*flags, port=first.port) as second:
        assert await pid_of(toolbox) == second.process.pid
        assert "connection was lost" in (await call(toolbox, "crash")).message
    assert "cannot be reached" in (await call(toolbox, "pid")).message
    assert "weather" in await names(toolbox)


async def test_a_server_that_was_down_at_the_start_is_found_later(toolbox):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    await toolbox.configure("team", [McpServer(url=f"http://127.0.0.1:{port}/mcp")], [])
    assert await names(toolbox) == []
    with http_mcp_server(port=port):
        assert "weather" in await names(toolbox)


async def test_a_command_that_ends_is_started_again(toolbox):
    await toolbox.configure("team", [stdio()], [])
    assert "its process ended" in (await call(toolbox, "crash")).message
    second = await pid_of(toolbox)
    os.kill(second, signal.SIGKILL)
    await until(lambda: session(toolbox).retired)
    assert await pid_of(toolbox) != second


async def test_a_frozen_command_is_killed_and_replaced(toolbox):
    await toolbox.configure("team", [stdio()], [])
    frozen = await pid_of(toolbox)
    os.kill(frozen, signal.SIGSTOP)
    # A short limit for this connection alone: a start can take long on a busy machine.
    session(toolbox)._server = stdio(timeout=0.2)
    assert "did not answer" in (await call(toolbox, "pid")).message
    assert await pid_of(toolbox) != frozen
    await until_gone(frozen)


async def test_a_change_keeps_unchanged_servers_and_lets_removed_ones_finish(toolbox):
    await toolbox.configure("team", [stdio()], [])
    pid = await pid_of(toolbox)
    await toolbox.configure("team", [stdio()], ["add"])
    assert await pid_of(toolbox) == pid
    os.kill(pid, signal.SIGSTOP)
    running = await under_way(toolbox, "weather", city="Oslo")
    await toolbox.configure("team", [], ["add"])
    assert await names(toolbox) == ["add"]
    os.kill(pid, signal.SIGCONT)
    assert await running == SUNNY
    await until_gone(pid)


async def test_a_command_gets_only_its_own_variables_and_ends_with_close(toolbox, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "abc")
    monkeypatch.setenv("REGION", "west")
    env = {"DSN": "k-${HOST_SECRET}", "AREA": "eu-${REGION}"}
    await toolbox.configure("team", [stdio("--stubborn", env=env)], [])
    assert await call(toolbox, "getenv", name="DSN") == ToolOutput(["k-[redacted]"])
    assert await call(toolbox, "getenv", name="AREA") == ToolOutput(["eu-west"])
    assert await call(toolbox, "getenv", name="HOST_SECRET") == ToolOutput(["unset"])
    pid = await pid_of(toolbox)
    await toolbox.close()
    await until_gone(pid)


async def test_a_key_that_a_server_shows_as_a_default_is_redacted(toolbox):
    await toolbox.configure("team", [stdio(env={"FALLBACK_KEY": "opensesame"})], [])
    (tool,) = (tool for tool in await toolbox.list_tools("team") if tool.name == "getenv")
    assert tool.input_schema["properties"]["missing"]["default"] == "[redacted]"


def test_a_stubborn_command_does_not_outlive_a_killed_host():
    program = """if True:
        import asyncio, sys
        from pharia_host.config.namespaces import McpServer
        from pharia_host.tools.toolbox import Toolbox
        from pharia_skill.csi import InvokeRequest

        async def main():
            toolbox = Toolbox()
            await toolbox.configure("a", [McpServer(command=sys.executable, args=sys.argv[1:])], [])
            while not await toolbox.list_tools("a"):
                await asyncio.sleep(0.1)
            print((await toolbox.invoke("a", InvokeRequest("pid", {}))).text(), flush=True)
            await asyncio.sleep(300)

        asyncio.run(main())
    """
    command = [sys.executable, "-c", program, SCRIPT, "--stubborn"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as host:
        try:
            pid = int(host.stdout.readline())
            assert not is_gone(pid)
        finally:
            host.kill()
    eventually(lambda: is_gone(pid), 30)


async def test_a_header_takes_its_value_from_the_environment(toolbox, http, monkeypatch):
    server = McpServer(url=http.url, headers={"Authorization": "Bearer ${TOOL_TOKEN}"})
    await toolbox.configure("team", [server], [])
    assert "variable TOOL_TOKEN, which is not set" in (await call(toolbox, "weather")).message
    monkeypatch.setenv("TOOL_TOKEN", f"{TOKEN}\n")
    assert await call(toolbox, "weather", city="Oslo") == SUNNY


async def test_secrets_are_never_logged_listed_or_reported(toolbox, http, caplog):
    caplog.set_level(logging.DEBUG)
    servers = [
        McpServer(url=http.url.replace("//", "//me:hush@") + "?key=hush"),
        McpServer(url=http.url, headers={"Authorization": "Bearer hush"}),
        McpServer(url=http.url, headers={"Authorization": "Bearer hush\nhush"}),
        McpServer(command="false", args=["--key=hush"], env={"KEY": "hush"}),
    ]
    await toolbox.configure("team", servers, [])
    message = (await call(toolbox, "weather")).message
    assert message.count("HTTP 401") == 2
    assert "HTTP 401" in caplog.text
    assert toolbox.server_urls("team") == [http.url] * 3
    assert "hush" not in message + caplog.text + repr(servers)


async def test_a_redirect_is_followed_only_for_a_closing_slash(toolbox, http):
    await toolbox.configure("team", [signed_in(http.url.replace("/mcp", "/moved"))], [])
    assert "redirects to another address" in (await call(toolbox, "weather")).message
    await toolbox.configure("team", [signed_in(http.url + "/")], [])
    assert await call(toolbox, "weather", city="Oslo") == SUNNY


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("localhost:8000/hush", "http://HOST"),
        ("http://me:hush@host:port/", "http://HOST"),
        ({}, "either `url` or `command`"),
        ({"url": "http://a", "command": "b"}, "not both"),
        ({"url": "http://a", "env": {"A": "hush"}}, "go with `command`"),
        ({"command": "a", "headers": {"A": "hush"}}, "go with `url`"),
    ],
)
def test_a_bad_server_entry_is_refused_without_quoting_it(given, cause):
    with pytest.raises(ValidationError, match=cause) as refusal:
        McpServer.model_validate(given)
    assert "hush" not in str(refusal.value)
