from contextlib import asynccontextmanager

import httpx2
import pytest
import wasmtime
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.api.conftest import TEAM, bearer
from tests.sandbox.guests import local_skill

pytestmark = pytest.mark.anyio

REVERSE = '''
from pydantic import BaseModel, RootModel
from pharia_skill import Csi, skill

class Word(BaseModel):
    text: str

Words = RootModel[list[Word]]

@skill
def reverse(csi: Csi, input: Words) -> Words:
    """Reverse the words."""
    return Words(input.root[::-1])
'''


@asynccontextmanager
async def connect(host, headers=None, **options):
    async with (
        httpx2.AsyncClient(headers=headers, timeout=120) as http,
        Client(streamable_http_client(f"{host.url}/mcp", http_client=http), **options) as client,
    ):
        yield client


async def tools(client):
    return {tool.name: tool for tool in (await client.list_tools()).tools}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_function_skills_are_tools(served, mode):
    async with connect(served, mode=mode) as client:
        listed = await tools(client)
        result = await client.call_tool("act", {"do": "echo", "text": "hi"})
        failure = await client.call_tool("act", {"do": "raise", "text": "no"})
        unknown = await client.call_tool("nothing", {})
    assert "talk" not in listed
    assert (listed["act"].description, listed["act"].input_schema["required"]) == (
        "Do as told.",
        ["do"],
    )
    assert (result.is_error, result.structured_content) == (False, {"value": "hi"})
    assert (failure.is_error, failure.content[0].text) == (True, "ValueError: no")
    assert unknown.is_error


async def test_a_new_skill_is_listed_at_once_and_lists_are_wrapped_in_objects(served):
    words = [{"text": "a"}, {"text": "b"}]
    async with connect(served) as client:
        assert "reverse" not in await tools(client)
        (served.skills / "reverse.py").write_text(REVERSE)
        assert (await tools(client))["reverse"].input_schema["required"] == ["input"]
        result = await client.call_tool("reverse", {"input": words})
        (served.skills / "reverse.py").unlink()
        assert "reverse" not in await tools(client)
    assert result.structured_content == {"result": words[::-1]}


async def test_a_token_sees_and_calls_only_its_own_skills(guarded):
    async with connect(guarded, bearer(TEAM)) as client:
        assert list(await tools(client)) == ["team__act"]
        assert not (await client.call_tool("team__act", {"do": "echo"})).is_error
        assert (await client.call_tool("act", {"do": "echo"})).is_error


def test_a_number_reaches_the_skill_with_all_its_digits(served):
    (served.skills / "echo.wasm").write_bytes(wasmtime.wat2wasm(local_skill()))
    arguments = '{"total":12345678901234567.89}'
    params = f'{{"name": "echo", "arguments": {arguments}}}'
    body = f'{{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {params}}}'
    headers = dict.fromkeys(("Content-Type", "Accept"), "application/json")
    result = served.http.post("/mcp", content=body, headers=headers).json()["result"]
    (served.skills / "echo.wasm").unlink()
    assert result["content"][0]["text"] == arguments
