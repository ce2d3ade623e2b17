import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest

from pharia_host.config.credentials import Redactor

KEY = "k3y/of+the&shop<'\"=~"
GENERATED = "x9Tq4LmZ7rB2vW8nK5cY"


def as_go_does(text):
    return json.dumps(text)[1:-1].replace("&", "\\u0026").replace("<", "\\u003c")


ESCAPES = {
    "as it is": str,
    "quote": quote,
    "quote all": lambda text: quote_plus(text, safe=""),
    "lower-case hex": lambda text: quote(text, safe="").lower(),
    "quoted twice": lambda text: quote(quote(text, safe="")),
    "JSON": lambda text: json.dumps(text)[1:-1],
    "PHP": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "Go": as_go_does,
    ".NET": lambda text: "".join(c if c.isalnum() else f"\\u{ord(c):04X}" for c in text),
    "JSON in JSON": lambda text: json.dumps(as_go_does(text))[1:-1],
    "repr": lambda text: repr(text)[1:-1],
    "HTML": html.escape,
    "HTML twice": lambda text: html.escape(html.escape(text)),
    "HTML by number": lambda text: "".join(c if c.isalnum() else f"&#{ord(c)};" for c in text),
    "HTML in Go's JSON": lambda text: as_go_does(html.escape(text)),
    "base64": lambda text: base64.b64encode(text.encode()).decode().rstrip("="),
}


@pytest.mark.parametrize("key", [KEY, "a/b&c"])
@pytest.mark.parametrize("way", ESCAPES)
def test_a_secret_is_found_however_it_is_escaped(way, key):
    if way == "base64" and key != KEY:
        key = "longer/key"
    redact, echo = Redactor([key]).text, f"bad key: {ESCAPES[way](key)} (401)"
    assert redact(echo) == "bad key: [redacted] (401)"
    assert json.loads(redact(json.dumps([echo]))) == ["bad key: [redacted] (401)"]


def test_a_short_secret_is_found_as_a_whole_word():
    redact = Redactor(["cat"]).text
    assert redact("cat, key%3Dcat, category") == "[redacted], key%3D[redacted], category"


@pytest.mark.parametrize(
    ("secret", "sent", "shown"),
    [
        ("12345678", '{"key": 12345678, "sum": 1.10}', '{"key": "[redacted]", "sum": 1.10}'),
        ("12345678", '{"a": 1}\n[12345678]\n', '{"a": 1}\n["[redacted]"]\n'),
        ("nightowl", '["a\\nightowl", "nightowl"]', '["a\\nightowl", "[redacted]"]'),
        ("true", '{"ok": true, "note": "é"}', '{"ok": true, "note": "é"}'),
    ],
)
def test_json_stays_json_and_the_rest_of_it_as_it_was(secret, sent, shown):
    assert Redactor([secret]).content(sent.encode()) == shown.encode()


def test_bytes_that_are_no_text_pass_unchanged():
    assert (
        Redactor([KEY]).content(b"\xff\xd8" + KEY.encode() + b"\x80") == b"\xff\xd8[redacted]\x80"
    )


BASIC = "Basic " + base64.b64encode(b"ann:hunter-two").decode()


@pytest.mark.parametrize(
    ("url", "named", "value", "is_secret"),
    [
        ("https://a.test/${TENANT}", {}, "12345678", False),
        ("", {"X-Tenant": "${TENANT_ID}"}, "5f8d0d55b54764421b7156c3", False),
        ("${BASE_URL}", {}, "https://auth.example.org/api/v2", False),
        ("", {"X-Author": "${AUTHOR}"}, "Ann Example", False),
        ("", {"X-Session-Timeout": "30"}, "30", False),
        ("", {"Authorization": "Bearer ${TENANT}:${SHOP_KEY}"}, "acme-europe", False),
        ("https://a.test/${SHOP_KEY}", {}, "pin42", True),
        ("", {"X-Api-Key": "${SHOP}"}, "pin42", True),
        ("", {"X-Shop": "${SHOP}"}, GENERATED, True),
        ("", {"Authorization": "Bearer pin42"}, "pin42", True),
        ("", {"Authorization": BASIC}, "hunter-two", True),
        ("", {"Cookie": "session=open-sesame; theme=dark"}, "open-sesame", True),
        ("", {"DATABASE": "postgres://ann:open%20sesame@db/shop"}, "open sesame", True),
        ("https://a.test/mcp?api_key=open-sesame", {}, "open-sesame", True),
    ],
)
def test_only_credentials_are_redacted(monkeypatch, url, named, value, is_secret):
    for name in ("TENANT", "TENANT_ID", "BASE_URL", "AUTHOR", "SHOP", "SHOP_KEY"):
        monkeypatch.setenv(name, value if name != "SHOP_KEY" or is_secret else "other-key")
    assert Redactor.of(url, named).text(f"<{value}>") == f"<{'[redacted]' if is_secret else value}>"


@pytest.mark.parametrize(
    "name", ["KEYCLOAK_REALM", "PASSENGER_ID", "passengerName", "X-Keywords", "MONKEY"]
)
def test_a_name_that_only_contains_key_or_pass_is_no_credential(monkeypatch, name):
    monkeypatch.setenv("KEYCLOAK_REALM", "customers")
    assert Redactor.of("", {name: "${KEYCLOAK_REALM}"}).text("customers") == "customers"


def test_a_credential_is_known_however_its_name_is_written():
    names = """APIKEY X-Api-Key accessToken DBPASSWORD DBPASSPROD KEYHEX passphrase PassWord
        KEYCLOAK_CLIENT_SECRET keycloakKey KEYCLOAKPASS KEYCLOAK_ADMIN_PW PASSENGER_KEY_2"""
    for name in names.split():
        assert Redactor.of("", {name: "opensesame"}).text("opensesame") == "[redacted]", name
    assert Redactor.of("", {"KEYCLOAK_JWT": GENERATED}).text(GENERATED) == "[redacted]"


def test_of_a_webhooks_address_the_generated_part_is_a_credential(monkeypatch):
    monkeypatch.setenv("HOOK", f"https://hooks.example.org/services/{GENERATED}")
    assert Redactor.of("${HOOK}", {}).text(f"/services/{GENERATED}") == "/services/[redacted]"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["--api-key", "opensesame", "orders"], "[redacted] orders"),
        (["--access-token=opensesame", "orders"], "[redacted] orders"),
        (["postgresql://ann:opensesame@db/orders"], "[redacted] orders"),
        (["mongodb+srv://ann:opensesame@db/orders"], "[redacted] orders"),
        (["--from", "git+https://opensesame@a.test/orders"], "[redacted] orders"),
        (["postgresql://orders@db/shop", "git+ssh://orders@a.test/shop"], "opensesame orders"),
        (["--header", "Authorization: Bearer opensesame"], "[redacted] orders"),
        (["--header=X-Api-Key:opensesame", "--header", "X-Team: orders"], "[redacted] orders"),
        (["--no-auth", "orders", "--sort-key", "opensesame"], "opensesame orders"),
    ],
)
def test_a_credential_among_a_commands_arguments_is_redacted(arguments, shown):
    assert Redactor.of("", {}, arguments).text("opensesame orders") == shown
