"""These send nothing: they look at the URL that would be asked for."""

import posixpath
import random
import re
import unicodedata
from urllib.parse import unquote, urlsplit

import httpx2
import pytest

from pharia_host.errors import Forbidden, InvalidRequest
from pharia_host.outbound import url_below

BASE = httpx2.URL("https://crm.example.org:8443/api/v2")
PIECES = [
    *["/", "/", "/", "//", "\\", ".", "..", "..", "...", ";", "?", "#", "@", ":", "%", " ", "+"],
    *["%2e", "%2E", "%2f", "%5c", "%25", "%252e", "%252f", "2e", "%00", "%09", "%3b", "%u002e"],
    *[
        "%c0%ae",
        "\t",
        "\r\n",
        "．",
        "／",
        "‥",
        "é",
        "a",
        "orders",
        "7",
        "-admin",
        "https:",
        "b.test",
    ],
]


def readings(path):
    """Where servers with various habits would end up."""
    for _ in range(4):
        for slashed in (path, path.replace("\\", "/")):
            for bare in (slashed, re.sub(r";[^/]*", "", slashed), re.split("[?#\0]", slashed)[0]):
                yield posixpath.normpath(bare)
                yield posixpath.normpath("/".join(part.strip() for part in bare.split("/")))
        path = unicodedata.normalize("NFKC", unquote(path))


@pytest.mark.parametrize("base", [BASE, httpx2.URL(f"{BASE}/")])
def test_no_path_leads_to_another_host_or_above_the_base(base):
    generator, accepted = random.Random(18), 0
    for _ in range(5000):
        path = "".join(generator.choices(PIECES, k=generator.randint(1, 7)))
        try:
            url = url_below(base, path)
        except (Forbidden, InvalidRequest):
            continue
        accepted += 1
        parts = urlsplit(str(url))
        assert (parts.scheme, parts.netloc, parts.fragment) == ("https", "crm.example.org:8443", "")
        assert re.fullmatch(rb"[!-~]+", url.raw_path), path
        for reading in readings(parts.path):
            assert f"{reading}/".startswith("/api/v2/"), path
    assert 1500 < accepted < 4500


@pytest.mark.parametrize(
    ("path", "target"),
    [
        ("", "/api/v2"),
        ("/", "/api/v2/"),
        ("orders/7", "/api/v2/orders/7"),
        ("/orders/7/", "/api/v2/orders/7/"),
        ("/orders/#7", "/api/v2/orders/%237"),
        ("/müller & co/100%", "/api/v2/m%C3%BCller%20&%20co/100%25"),
        ("/projects/group%2Fname", "/api/v2/projects/group%2Fname"),
        ("/.well-known/a..b/v1...v2", "/api/v2/.well-known/a..b/v1...v2"),
        ("models/a:predict", "/api/v2/models/a:predict"),
        ("/find?in=../a b", "/api/v2/find?in=../a%20b"),
        ("?page=2", "/api/v2?page=2"),
    ],
)
def test_an_ordinary_path_arrives_as_it_was_meant(path, target):
    assert url_below(BASE, path).raw_path.decode() == target


def test_params_stay_text_and_join_the_paths_query():
    url = url_below(BASE, "/find?a=1", [("q", "x&admin=1#é"), ("q", "")])
    assert url.query == b"a=1&q=x%26admin%3D1%23%C3%A9&q="


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        *((path, "no URL") for path in ("https://b.test/", "//b.test/")),
        *((path, "above") for path in ("..", "/a/%2e%2E/b", "/..;/", "/%u002e./", "/%2525252525")),
        ("/%c0%ae%c0%ae/", "not UTF-8"),
        ("/\ud800", "not UTF-8"),
        ("/a\r\nHost: b.test", "control character"),
        ("/" + "é" * 6000, "more than 16,384"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_refusal_names_its_cause(path, cause):
    with pytest.raises((Forbidden, InvalidRequest), match=cause):
        url_below(BASE, path)
