import pytest
from pydantic import ValidationError

from pharia_host.app import create_app
from pharia_host.calls.access import Grant, Grants, authenticate
from pharia_host.calls.call import Call
from pharia_host.config.settings import Settings
from pharia_host.errors import Forbidden, HostError, Unauthorized

ADMIN, TEAM = "the-admins-secret-token", "the-teams-secret-token"
TOKENS = {"operator": {"secret": ADMIN, "admin": True}}


@pytest.mark.parametrize(
    "exposed",
    [{"bind": "0.0.0.0"}, {"metrics_address": "[::]:9000"}, {"access": {"allowed_hosts": ["a"]}}],
)
def test_an_exposed_host_does_not_start_without_a_word_on_access(exposed):
    with pytest.raises(HostError, match=r"access.tokens.*--no-auth"):
        create_app(Settings(**exposed))


def test_with_no_auth_everyone_gets_in_but_only_a_token_makes_an_admin():
    for tokens in ({}, TOKENS):
        settings = Settings(bind="0.0.0.0", access={"no_auth": True, "tokens": tokens})
        anyone = authenticate(settings, None)
        assert anyone == authenticate(settings, "Bearer x")
        assert (anyone.admin, anyone.grants) == (False, Grants.everything())
    assert authenticate(settings, f"bearer {ADMIN}").admin
    assert authenticate(Settings(), "Bearer any").admin


def test_a_token_must_match_whole():
    settings = Settings(access={"tokens": TOKENS})
    for header in (f"Bearer {ADMIN[:-1]}", f"Bearer {ADMIN}é", f"Basic {ADMIN}", "Bearer "):
        with pytest.raises(Forbidden):
            authenticate(settings, header)
    with pytest.raises(Unauthorized):
        authenticate(settings, None)


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ({"a": {"secret": "short", "admin": True}}, "16 or more"),
        ({"a": {"secret": TEAM}}, "either"),
        ({"a": {"secret": TEAM, "admin": True, "allow": ["skill"]}}, "'skills', 'tools'"),
        ({"a": TOKENS["operator"], "b": {"secret": ADMIN, "namespaces": ["x"]}}, "same secret"),
    ],
)
def test_a_weak_or_unclear_token_is_refused(tokens, cause):
    with pytest.raises(ValidationError, match=cause):
        Settings(access={"tokens": tokens})


def test_a_call_is_granted_nothing_by_default():
    for grants in (Call().grants, Grants.of(Settings(), ["unknown"])):
        assert "default" not in grants.models
        assert "handbook" not in grants.document_namespaces


@pytest.mark.parametrize(
    ("given", "model"),
    [
        ({}, "default"),
        ({"models": {"llama-3.1-8b-instruct": {"source": "a/b"}}}, "llama-3.1-8b-instruct"),
        ({"namespaces": {"test-beta": {"models": ["own"], "document_namespaces": []}}}, "own"),
    ],
)
def test_test_beta_is_granted_one_model_and_no_document(given, model):
    grants = Grants.of(Settings(**given), ["test-beta"])
    assert (grants.models.names, grants.document_namespaces) == ({model}, Grant())


def test_an_author_without_a_server_is_limited_only_by_a_configured_local():
    assert "any" in Grants.local(Settings()).models
    assert "any" not in Grants.local(Settings(namespaces={"local": {"models": []}})).models


@pytest.mark.parametrize(
    ("tokens", "listed", "granted"),
    [
        ({}, None, None),
        (TOKENS, None, {"team"}),
        (TOKENS, ["handbook"], {"handbook"}),
        (TOKENS, ["*"], None),
    ],
)
def test_with_tokens_a_namespace_has_only_the_documents_of_its_name(tokens, listed, granted):
    namespaces = {"team": {"document_namespaces": listed}}
    settings = Settings(access={"tokens": tokens}, namespaces=namespaces)
    assert Grants.of(settings, ["team"]).document_namespaces.names == granted
