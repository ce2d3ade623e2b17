"""Images through a whole host: to a local model with random weights, and to a remote one."""

import base64
import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from pharia_skill import ChatParams, CsiError, File, Message, Role, Tool
from pharia_skill.testing import DevCsi
from tests.files.pdfs import pdf
from tests.support.hosts import running_host
from tests.support.model_servers import model_server, says
from tests.support.pictures import noise, opened, saved, tiny_vision_checkpoint

FIRST, SECOND = saved(noise(seed=1)), saved(noise(seed=2), "b.jpg")
SHORT = ChatParams(max_tokens=6, logprobs="sampled")


def url(file, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(file.data).decode()}"


def image(file, media_type="image/png"):
    return {"type": "image_url", "image_url": {"url": url(file, media_type)}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture(scope="module")
def server():
    with model_server() as server:
        yield server


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_vision_checkpoint(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture(scope="module")
def seeing(tmp_path_factory, checkpoint, server):
    config = f"""
        models.near = "{checkpoint}"
        models.far = {{ source = "big", url = "{server.url}" }}
        limits = {{ images = 3, image-pixels = 100_000 }}
    """
    with running_host(tmp_path_factory.mktemp("seeing"), config=config) as running:
        yield running


@pytest.fixture
def client(seeing):
    with openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def csi(seeing, monkeypatch):
    monkeypatch.setenv("PHARIA_KERNEL_ADDRESS", seeing.url)
    return DevCsi()


def test_a_chat_says_what_transformers_says_with_each_image_in_its_place(client, checkpoint):
    import transformers

    parts = [text("This "), image(FIRST), text(" or "), image(SECOND), text("?")]
    own = [
        part if "text" in part else {"type": "image", "image": opened(file)}
        for part, file in zip(parts, [None, FIRST, None, SECOND, None], strict=True)
    ]
    inputs = transformers.AutoProcessor.from_pretrained(checkpoint).apply_chat_template(
        user(*own), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint)
    expected = model(**inputs).logits[0, -1].log_softmax(-1).topk(5).values.tolist()

    reply = client.chat.completions.create(
        model="near", messages=user(*parts), max_tokens=1, logprobs=True, top_logprobs=5
    )
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    top = reply.choices[0].logprobs.content[0].top_logprobs
    assert [entry.logprob for entry in top] == pytest.approx(expected, abs=1e-3)


def test_two_images_of_one_size_get_their_own_replies(csi):
    def asked(file):
        reply = csi.chat("near", [Message.user("What is this a picture of?", [file])], SHORT)
        return [entry.sampled.logprob for entry in reply.logprobs]

    first, other, again = asked(FIRST), asked(SECOND), asked(FIRST)
    assert again == pytest.approx(first, abs=1e-3)
    assert other != pytest.approx(first, abs=1e-2)


def test_a_schema_and_a_tool_call_are_enforced_beside_an_image(csi):
    class Seen(BaseModel):
        kind: Literal["receipt", "recipe", "letter"]
        paid: bool

    messages = [Message.user("What is it?", [FIRST])]
    seen, other = (
        csi.extract_detailed("near", [Message.user("What is it?", [f])], Seen)
        for f in (FIRST, SECOND)
    )
    assert isinstance(seen.value, Seen)
    assert seen.confidence != other.confidence
    tools = [Tool(name, input_schema=Seen.model_json_schema()) for name in ("file", "pay")]
    reply = csi.chat(
        "near", messages, ChatParams(tools=tools, tool_choice="required", parallel_tool_calls=False)
    )
    Seen.model_validate(reply.message.tool_calls[0].arguments)
    assert csi.chat("near", messages, ChatParams(tools=tools, max_tokens=40)).usage.completion


def test_a_users_mention_of_the_marker_stays_text(csi):
    plain, marked = (
        csi.chat("near", [Message.user(words, [FIRST])], SHORT).usage.prompt
        for words in ("1234567", "<image>")
    )
    assert marked == plain


def test_a_remote_model_gets_the_same_bytes_in_the_same_places(client, server):
    server.script(says("Two."))
    parts = [text("This"), image(FIRST), image(SECOND, "image/jpeg"), text("or\nthat?")]
    client.chat.completions.create(model="far", messages=user(*parts))
    assert server.requests[0]["messages"] == user(*parts)


def test_the_responses_api_takes_images_and_pdfs(client, server):
    server.script(says("Two."))
    scan = url(File("a.pdf", pdf("One", "Two")), "application/pdf")
    parts = [
        {"type": "input_image", "image_url": url(FIRST), "detail": "auto"},
        {"type": "input_file", "filename": "a.pdf", "file_data": scan},
        {"type": "input_text", "text": "Well?"},
    ]
    assert client.responses.create(model="far", input=user(*parts)).output_text == "Two."
    first, *pages, last = server.requests[0]["messages"][0]["content"]
    assert (first, last) == (image(FIRST), text("Well?"))
    assert [opened(File("", page["image_url"]["url"])).format for page in pages] == ["PNG", "PNG"]


def test_ollama_gets_images_in_its_own_field():
    from pharia_host.inference.remote.ollama import _message

    sent = _message(Message.user("Well?", [FIRST]), {})
    assert sent == {"role": "user", "content": "Well?", "images": [url(FIRST).partition(",")[2]]}


@pytest.mark.parametrize("model", ["near", "far"])
@pytest.mark.parametrize(
    ("messages", "status", "cause"),
    [
        (user(image(saved(noise(400, 251)))), 413, "400 by 251 pixels"),
        (user(*[image(FIRST)] * 4), 413, "4 images and pages"),
        (user(image(FIRST), image(File("", pdf("a", "b", "c")))), 413, "4 images and pages"),
        (user(text("a"), image(File("", b"GIF"))), 400, "'part 1' is no image"),
        ([{"role": "system", "content": [image(FIRST)]}], 400, "Only a user's turn"),
        (user({"type": "file", "file": {"file_id": "f"}}), 400, "keeps no files"),
        (user({"type": "input_audio"}), 400, "not 'input_audio'"),
    ],
)
def test_a_bad_image_is_refused_and_reaches_no_model(
    seeing, server, model, messages, status, cause
):
    server.script(says("No."))
    response = seeing.http.post("/v1/chat/completions", json={"model": model, "messages": messages})
    assert (response.status_code, server.requests) == (status, []), response.text
    assert cause in response.json()["error"]["message"]


def test_an_address_is_neither_fetched_nor_passed_on(client, server):
    server.script(says("No."))
    part = {"type": "image_url", "image_url": {"url": f"{server.url}/a.png"}}
    with pytest.raises(openai.BadRequestError, match="fetches no address"):
        client.chat.completions.create(model="far", messages=user(part))
    assert server.requests == []


def test_only_a_user_shows_images(csi):
    with pytest.raises(CsiError, match=r"messages\[0\] has images"):
        csi.chat("near", [Message(Role.Assistant, "a", images=[FIRST])])


def test_the_server_has_not_loaded_torch(seeing, csi):
    import psutil

    csi.chat("near", [Message.user("Well?", [FIRST])], SHORT)
    loaded = json.dumps([m.path for m in psutil.Process(seeing.process.pid).memory_maps()])
    assert ("libtorch" in loaded, "pdfium" in loaded) == (False, False)
