import pytest

from pharia_host.csi.observation import details
from pharia_skill.csi import ChatRequest, File, Message
from pharia_skill.csi.http import HttpRequest, HttpResponse
from pharia_skill.csi.inference import Embeddings, TokenUsage
from pharia_skill.csi.store import StoreRequest
from pharia_skill.csi.wire import dumps


def nested(levels):
    return [nested(levels - 1)] if levels else "core"


@pytest.mark.parametrize(
    "value",
    [
        "x" * 5_000_000,
        ["x" * 40_000] * 500,
        [[[0] * 200] * 200] * 200,
        {f"{n}{'k' * 40_000}": {str(m): m for m in range(300)} for n in range(300)},
        nested(200),
    ],
    ids=["text", "texts", "numbers", "members", "depth"],
)
def test_a_large_request_is_cut_and_leaves_room_for_its_result(value):
    shown = details(StoreRequest("set", "key", value), "the result", [])
    assert len(dumps(shown)) < 300_000
    assert "…" in dumps(shown["request"])
    assert (shown["request"]["key"], shown["result"]) == ("key", "the result")


def test_what_is_cut_keeps_both_of_its_ends_and_says_how_much_is_missing():
    messages = [Message.user(str(number)) for number in range(1000)]
    attempts = [lambda: {"prompt": "first" + "-" * 60_000 + "last"}]
    shown = details(ChatRequest("default", messages), None, attempts)
    kept = shown["request"]["messages"]
    assert (kept[0]["content"], kept[-1]["content"]) == ("0", "999")
    assert kept[100] == "[… 800 items left out]"
    prompt = shown["attempts"][0]["prompt"]
    assert prompt.replace("-", "") == "first[… 10,009 characters left out]last"


def test_bytes_and_vectors_are_summed_up():
    vectors = Embeddings([[0.5] * 384], TokenUsage(1, 0))
    shown = details([File("a.pdf", bytes(2000)), b"\xff\xfe", "é".encode()], vectors, [])
    assert shown["request"] == [{"name": "a.pdf", "data": "[2,000 bytes]"}, "[2 bytes]", "é"]
    assert shown["result"]["vectors"] == [[0.5] * 4 + ["[… 376 items left out]"] + [0.5] * 4]


def test_a_login_that_a_skill_passes_on_is_hidden():
    headers = {"authorization": "Bearer hunter22", "accept": "text/plain"}
    request = HttpRequest("crm", "GET", "/me", headers=headers)
    shown = details(request, HttpResponse(200, b"Ann", {"X-Session-Id": "hunter22"}), [])
    assert shown["request"]["headers"] == {"authorization": "[redacted]", "accept": "text/plain"}
    assert shown["result"]["content"] == "Ann"
    assert "hunter22" not in dumps(shown)
