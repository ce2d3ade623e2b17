import asyncio
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from pydantic import ValidationError

from pharia_host.calls import oidc
from pharia_host.calls.access import check_exposure, restore
from pharia_host.config.layers import load_settings
from pharia_host.config.settings import Settings
from pharia_host.errors import Forbidden, Unauthorized, Unavailable
from pharia_skill import User
from tests.support.providers import AUDIENCE, running_provider

pytestmark = pytest.mark.anyio

SECRET = "ey-looks.like-a.token-of-a-user"
ROLES = {
    "agents": {"claims": {"groups": "support"}, "namespaces": ["desk"]},
    "verified": {"claims": {"hd": "example.org", "email_verified": True}, "namespaces": ["wiki"]},
    "nested": {"claims": {"realm_access.roles": "operator"}, "admin": True},
    "named-by-url": {"claims": {"https://example.org/team": "wiki"}, "namespaces": ["wiki"]},
}


def settings_of(issuer, roles=ROLES, **access):
    access["oidc"] = {"issuer": issuer, "audience": AUDIENCE, "roles": roles}
    return Settings(access=access, namespaces={"desk": {}, "wiki": {}})


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setattr(oidc, "PAUSE", 0)
    with running_provider() as server:
        yield server


@pytest.fixture
async def check(provider):
    settings = settings_of(provider.issuer, tokens={"app": {"secret": SECRET, "admin": True}})
    authenticator = oidc.Authenticator()

    async def check(token):
        return await authenticator.authenticate(settings, f"Bearer {token}")

    check.expire_keys = authenticator.expire_keys
    yield check
    await authenticator.close()


@pytest.mark.parametrize(
    ("claims", "namespaces"),
    [
        ({}, set()),
        ({"groups": ["sales", "support"]}, {"desk"}),
        ({"groups": "support"}, {"desk"}),
        ({"groups": "no-support"}, set()),
        ({"groups": {"support": False}}, set()),
        ({"hd": "example.org", "email_verified": True, "groups": ["support"]}, {"desk", "wiki"}),
        ({"hd": "example.org", "email_verified": False}, set()),
        ({"hd": "example.org"}, set()),
        ({"https://example.org/team": "wiki"}, {"wiki"}),
        ({"realm_access": {"roles": ["operator"]}}, None),
        ({"realm_access": "operator", "admin": True}, set()),
    ],
)
async def test_claims_give_namespaces(provider, check, claims, namespaces):
    access = await check(provider.token("app", **claims))
    assert (access.namespaces.names, access.admin) == (namespaces, namespaces is None)
    assert (access.token, access.user.id) == (f"{provider.issuer}#app", "app")
    if namespaces == set():
        with pytest.raises(Forbidden, match="no role gives them"):
            access.require("skills")
    elif namespaces:
        assert access.allow == {"skills"}


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"exp": time.time() - 60}, "has expired"),
        ({"exp": None}, "no `exp`"),
        ({"exp": "never"}, "malformed"),
        ({"nbf": time.time() + 86400}, "not valid yet"),
        ({"aud": "another"}, "`aud` is not"),
        ({"aud": None}, "no `aud`"),
        ({"iss": "https://example.org"}, "`iss` is not"),
        ({"sub": None}, "no claim 'sub'"),
        ({"sub": "a\nb"}, "no claim 'sub'"),
        ({"headers": {"kid": "unknown"}}, "none of the provider's keys"),
    ],
)
async def test_a_token_is_refused_with_the_cause(provider, check, claims, cause):
    with pytest.raises(Unauthorized, match=cause):
        await check(provider.token("ann", **claims))


async def test_a_token_that_the_provider_has_not_signed_is_refused(provider, check):
    head, _, signature = provider.token("ann").split(".")
    claims = {"iss": provider.issuer, "aud": AUDIENCE, "sub": "bob", "exp": time.time() + 60}
    other = rsa.generate_private_key(65537, 2048)
    for token in (
        f"{head}.{provider.token('bob').split('.')[1]}.{signature}",
        jwt.encode(claims, None, "none"),
        jwt.encode(claims, "s" * 32, "HS256", {"kid": "first"}),
        jwt.encode(claims, other, "RS256", {"kid": "first"}),
        "eyJ.not.json",
    ):
        with pytest.raises(Unauthorized):
            await check(token)


async def test_a_new_key_works_at_once_and_a_withdrawn_one_stops(provider, check, monkeypatch):
    old = provider.token("ann")
    await check(old)
    key = rsa.generate_private_key(65537, 2048)
    for id, new in enumerate(
        [(key, "RS256"), (key, "PS384"), (ed25519.Ed25519PrivateKey.generate(), "EdDSA")]
    ):
        provider.add_key(str(id), *new)
        await check(provider.token("ann"))
    monkeypatch.setattr(oidc, "FRESH", 0)
    provider.add_key("not named in its tokens")
    await check(provider.token("ann", headers={}))
    del provider.keys["first"]
    with pytest.raises(Unauthorized):
        await check(old)


async def test_many_tokens_with_unknown_keys_share_one_fetch(provider, check, monkeypatch):
    monkeypatch.setattr(oidc, "PAUSE", 0.2)
    await asyncio.gather(*(check(provider.token(f"user-{n}")) for n in range(20)))
    assert provider.fetches == 1
    unknown = [provider.token("ann", headers={"kid": str(n)}) for n in range(50)]
    refusals = await asyncio.gather(*map(check, unknown), return_exceptions=True)
    assert ({type(refusal) for refusal in refusals}, provider.fetches) == ({Unauthorized}, 2)


async def test_a_provider_that_is_down_is_not_asked_for_each_request(provider, check, monkeypatch):
    monkeypatch.setattr(oidc, "PAUSE", 600)
    provider.status = 502
    for _ in range(5):
        with pytest.raises(Unavailable, match="status 502"):
            await check(provider.token("ann"))
    assert ((await check(SECRET)).token, provider.fetches) == ("app", 1)


@pytest.mark.parametrize("usable", [True, False])
async def test_known_keys_outlast_an_outage_for_a_while(provider, check, monkeypatch, usable):
    monkeypatch.setattr(oidc, "USABLE", 600 * usable)
    await check(token := provider.token("ann"))
    provider.status = 503
    check.expire_keys()
    for _ in range(2):
        (result,) = await asyncio.gather(check(token), return_exceptions=True)
        assert isinstance(result, Unavailable) != usable
    provider.status = 200
    assert (await check(token)).user == User("ann")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"issuer": "https://example.org/"}, "calls itself 'https://example.org/'"),
        ({"jwks_uri": "file:///keys"}, "no https"),
        ({"keys": None}, "no list of keys"),
        ({"padding": "x" * (1 << 20)}, "over 1 MiB"),
    ],
)
async def test_a_provider_that_answers_wrongly_is_named(provider, check, changes, cause):
    provider.changes = changes
    with pytest.raises(Unavailable, match=cause):
        await check(provider.token("ann"))


async def test_a_stored_identity_gets_the_grants_of_today(provider, check):
    token = provider.token("ann", groups=["support"], email="ann@example.org")
    stored = json.dumps((access := await check(token)).identity)
    assert "ann@" not in stored
    assert restore(settings_of(provider.issuer), json.loads(stored)) == access
    assert not restore(settings_of(provider.issuer, {}), json.loads(stored)).allow
    for gone in (json.loads(stored), (await check(SECRET)).identity, {"token": None}):
        with pytest.raises(Forbidden):
            restore(settings_of("https://example.org"), gone)


async def test_a_host_with_a_provider_alone_is_not_open():
    settings = settings_of("https://example.org")
    check_exposure(settings.model_copy(update={"bind": "0.0.0.0"}))
    for header, refusal in ((None, Unauthorized), ("Bearer anything", Forbidden)):
        with pytest.raises(refusal):
            await oidc.Authenticator().authenticate(settings, header)


def test_settings_that_would_let_the_wrong_people_in_are_refused():
    with pytest.raises(ValidationError, match="needs https"):
        settings_of("http://example.org")
    with pytest.raises(ValidationError, match="at least 1"):
        settings_of("https://example.org", {"all": {"claims": {}, "admin": True}})
    with pytest.raises(ValidationError, match="names of users"):
        settings_of("https://a", tokens={"https://a#ann": {"secret": SECRET, "admin": True}})


def test_the_names_of_claims_keep_their_spelling(tmp_path):
    (file := tmp_path / "config.toml").write_text(
        'audit-log = "audit.jsonl"\n[access.oidc]\nissuer = "https://a"\naudience = "b"\n'
        'roles.r = { admin = true, claims = { "realm_access.Roles" = "c", realm.roles = "d" } }'
    )
    settings = load_settings(file)
    assert settings.access.oidc.roles["r"].claims == {"realm_access.Roles": "c", "realm.roles": "d"}
    assert settings.audit_log == tmp_path / "audit.jsonl"
