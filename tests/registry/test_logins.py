import json
import os
from pathlib import Path
from urllib.parse import parse_qs

import pytest

from pharia_skill.registry import session
from tests.support.registries import BASIC, PASSWORD, USER, Server, behind
from tests.support.small_skills import answering

LOGIN = f"-u {USER} -p {PASSWORD}"


@pytest.fixture
def locked(registry, contents):
    contents.add("hi", "latest", answering(1))
    registry.answer = behind(BASIC, 'Basic realm="test"', contents)
    return registry


@pytest.fixture
def tokens(registry, contents):
    """The token service of `registry`. It lets everyone pull, and USER push."""

    def issue(request):
        form = parse_qs(request.body.decode())
        known = request.headers.get("authorization") == BASIC
        known |= form.get("refresh_token") == ["refresh-me"]
        scope = request.query.get("scope") or form["scope"][0]
        if not known and ("push" in scope or "authorization" in request.headers):
            return 401, {}, b""
        return 200, {}, b'{"access_token": "granted"}'

    contents.add("hi", "latest", answering(1))
    with Server(issue) as service:
        challenge = f'Bearer realm="{service.url}/token?tenant=a",service="a, b",scope="x"'
        registry.answer = behind("Bearer granted", challenge, contents)
        yield service


def docker_config(**config):
    Path("config.json").write_text(json.dumps(config))


def test_a_password_is_used_and_each_blob_is_sent_once(cli, locked):
    assert cli(f"publish greet -R {locked.host} {LOGIN}").exit_code == 0
    assert sum(seen.body.startswith(b"\0asm") for seen in locked.seen) == 1


def test_a_wrong_or_missing_password_is_named_and_not_shown(refusal, locked):
    wrong = refusal(f"publish greet -R {locked.host} -u ada -p hunter2")
    assert "does not let the user 'ada' push to greet" in wrong
    assert "hunter2" not in wrong
    assert f"docker login {locked.host}" in refusal(f"pull {locked.host}/hi")


def test_a_password_that_the_registry_echoes_is_masked(refusal, locked):
    echo = json.dumps({"errors": [{"message": f"no\n{PASSWORD} {BASIC}"}]}).encode()
    locked.answer = behind(BASIC, "Basic", lambda _: (500, {}, echo))
    assert refusal(f"pull {locked.host}/hi {LOGIN}").endswith("(no *** Basic ***).")


def test_the_password_buys_one_token_and_never_reaches_the_registry(cli, registry, tokens):
    assert cli(f"publish greet -R {registry.host} -r team {LOGIN}").exit_code == 0
    [asked] = tokens.seen
    assert asked.query == {
        "tenant": "a",
        "service": "a, b",
        "scope": "repository:team/greet:pull,push",
    }
    assert registry.authorizations() == {"Bearer granted"}


def test_an_anonymous_token_pulls_but_does_not_push(cli, refusal, registry, tokens):
    assert cli(f"pull {registry.host}/hi").exit_code == 0
    assert "wants a login to push" in refusal(f"publish greet -R {registry.host}")
    assert "user 'ada'" in refusal(f"pull {registry.host}/hi -u ada -p wrong")


def test_a_token_that_expires_during_an_upload_is_renewed(cli, registry, contents, tokens):
    guarded, expired = registry.answer, []

    def expiring(request):
        if request.method == "PUT" and not expired:
            expired.append(request.headers.pop("authorization"))
        return guarded(request)

    registry.answer = expiring
    assert cli(f"publish greet -R {registry.host} {LOGIN}").exit_code == 0
    assert len(tokens.seen) == 2
    assert Path("greet.wasm").read_bytes() in contents.blobs.values()


def test_a_token_without_a_user_is_sent_as_it_is(cli, refusal, registry, tokens):
    assert cli(f"publish greet -R {registry.host} -p granted").exit_code == 0
    assert "sec" not in refusal(f"publish greet -R {registry.host} -p 'sec\nret'")
    assert tokens.seen == []


def test_dockers_saved_login_is_used(cli, locked):
    docker_config(auths={f"https://{locked.host}/v1/": {"auth": BASIC.split()[1]}})
    assert cli(f"pull {locked.host}/hi").exit_code == 0


def test_dockers_identity_token_is_exchanged(cli, registry, tokens):
    docker_config(auths={registry.host: {"identitytoken": "refresh-me"}})
    assert cli(f"publish greet -R {registry.host}").exit_code == 0


def test_dockers_credential_helper_is_asked(cli, refusal, locked, tmp_path):
    login = json.dumps({"Username": USER, "Secret": PASSWORD})
    helper = tmp_path / "docker-credential-vault"
    helper.write_text(f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {locked.host}' ] && echo '{login}'\n")
    helper.chmod(0o755)
    docker_config(credsStore="absent", credHelpers={locked.host: "vault"})
    assert cli(f"pull {locked.host}/hi", PATH=f"{tmp_path}:{os.environ['PATH']}").exit_code == 0
    assert "wants a login" in refusal(f"pull {locked.host}/hi")


def test_the_variables_login_goes_to_their_registry_alone(cli, refusal, locked):
    login = {"SKILL_REGISTRY_USER": USER, "SKILL_REGISTRY_TOKEN": PASSWORD}
    assert "wants a login" in refusal(
        f"pull {locked.host}/hi", SKILL_REGISTRY="localhost:1", **login
    )
    assert locked.authorizations() == set()
    assert cli(f"pull {locked.host}/hi", SKILL_REGISTRY=locked.host, **login).exit_code == 0


def send_blobs_to(storage, contents):
    def answer(request):
        if request.method == "GET" and "/blobs/" in request.path:
            return 307, {"Location": storage.url + request.path}, b""
        status, headers, body = contents(request)
        if "Location" in headers:
            headers["Location"] = storage.url + headers["Location"]
        return status, headers, body

    return behind(BASIC, "Basic", answer)


def test_storage_on_another_host_gets_no_credentials(cli, locked, contents):
    with Server(contents) as storage:
        locked.answer = send_blobs_to(storage, contents)
        assert cli(f"publish greet -R {locked.host} {LOGIN}").exit_code == 0
        assert cli(f"pull {locked.host}/greet -o copy.wasm {LOGIN}").exit_code == 0
    assert Path("copy.wasm").read_bytes() == Path("greet.wasm").read_bytes()
    assert {seen.method for seen in storage.seen} == {"PUT", "GET"}
    assert storage.authorizations() == set()


def test_storage_that_asks_for_a_login_gets_none(refusal, locked, contents):
    with Server(None) as storage:
        storage.answer = behind("never", f'Bearer realm="{storage.url}/token"', contents)
        locked.answer = send_blobs_to(storage, contents)
        assert "given no credentials" in refusal(f"pull {locked.host}/hi {LOGIN}")
    assert len(storage.seen) == 1
    assert storage.authorizations() == set()


def test_a_password_is_not_sent_to_a_token_service_without_tls(
    refusal, registry, tokens, monkeypatch
):
    monkeypatch.setattr(session, "is_loopback", lambda host: host == "localhost")
    host = registry.host.replace("127.0.0.1", "localhost")
    assert "without HTTPS" in refusal(f"pull {host}/hi {LOGIN}")
    assert tokens.seen == []


def test_a_redirect_loop_ends(refusal, registry):
    registry.answer = lambda request: (307, {"Location": request.path}, b"")
    assert "redirects in a loop" in refusal(f"pull {registry.host}/hi")
