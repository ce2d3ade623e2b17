"""Failures of the OpenAI routes that take a model which misbehaves, or a host with tokens."""

import openai
import pytest

from tests.support.hosts import running_host
from tests.support.model_servers import BREAK_OFF, SILENCE, Plain, delta, model_server

SECRET = "a-secret-that-is-long-enough"
CHAT = {"model": "far", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def server():
    with model_server() as server:
        yield server


@pytest.fixture(scope="module")
def client(server, tmp_path_factory):
    config = f"""
        [models.far]
        source = "big"
        url = "{server.url}"
        retries = 0
        [namespaces.local]
        models = ["far"]
        [access.tokens.team]
        secret = "{SECRET}"
        namespaces = ["local"]
    """
    with (
        running_host(tmp_path_factory.mktemp("host"), config=config) as host,
        openai.OpenAI(base_url=f"{host.url}/v1", api_key=SECRET, max_retries=0) as client,
    ):
        yield client


def test_a_failure_in_the_middle_of_a_stream_is_raised_by_the_client(client, server):
    server.script([delta(content="Hi"), BREAK_OFF])
    seen = []
    with pytest.raises(openai.APIError, match="broke off") as failure:
        for chunk in client.chat.completions.create(**CHAT, stream=True):
            seen.append(chunk.choices[0].delta.content)
    assert ("".join(seen), failure.value.type) == ("Hi", "server_error")


def test_a_prompt_that_is_too_long_has_the_code_that_clients_look_for(client, server):
    server.script(Plain(413))
    with pytest.raises(openai.BadRequestError) as failure:
        client.chat.completions.create(**CHAT)
    assert failure.value.code == "context_length_exceeded"


def test_overload_tells_the_client_when_to_come_back(client, server):
    server.script(Plain(429))
    with pytest.raises(openai.InternalServerError) as failure:
        client.chat.completions.create(**CHAT, stream=True)
    assert (failure.value.status_code, failure.value.response.headers["retry-after"]) == (503, "1")


def test_a_client_that_leaves_a_stream_cancels_it(client, server):
    server.script([delta(content="Hi"), SILENCE])
    with client.chat.completions.create(**CHAT, stream=True) as stream:
        next(stream)
    assert server.left.wait(30)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_before_the_first_token_cancels_it(client, server, stream):
    server.script([SILENCE])
    with pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(**CHAT, stream=stream, timeout=1)
    assert server.left.wait(30)


def test_a_wrong_key_gets_the_error_shape(client):
    with pytest.raises(openai.PermissionDeniedError) as refusal:
        client.with_options(api_key="wrong").models.list()
    assert refusal.value.type == "permission_error"


def test_a_token_sees_and_uses_only_its_granted_models(client):
    assert [model.id for model in client.models.list()] == ["far"]
    with pytest.raises(openai.PermissionDeniedError, match="not granted"):
        client.embeddings.create(model="embedding", input="Hello")
