"""A real vision model behind a real host, against transformers on the same files."""

import json
import shutil
from pathlib import Path

import pytest

from pharia_skill import ChatParams, Message, Tool
from pharia_skill.testing import DevCsi
from tests.support.checkpoints import hub_folder
from tests.support.hosts import running_host
from tests.support.pictures import SMOLVLM, lettering, saved

pytestmark = pytest.mark.services

QUESTION = "What is written here?"
WORDS = {word: lettering(word, (1024, 256), 120) for word in ("OSLO", "PARIS")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It cuts an image into a quarter of the usual tiles, each of which takes seconds on a CPU."""
    folder = tmp_path_factory.mktemp("smolvlm")
    for file in hub_folder(SMOLVLM).iterdir():
        if file.name == "preprocessor_config.json":
            smaller = json.loads(file.read_text()) | {"size": {"longest_edge": 1024}}
            (folder / file.name).write_text(json.dumps(smaller))
        else:
            (folder / file.name).symlink_to(file)
    return folder


@pytest.fixture(scope="module")
def seeing(folder, tmp_path_factory):
    with running_host(tmp_path_factory.mktemp("host"), "--model", f"vision={folder}") as running:
        yield running


@pytest.fixture
def csi(seeing, monkeypatch):
    monkeypatch.setenv("PHARIA_KERNEL_ADDRESS", seeing.url)
    return DevCsi()


def ask(csi, word, **params):
    message = Message.user(QUESTION, [saved(WORDS[word])])
    return csi.chat("vision", [message], ChatParams(**{"max_tokens": 12, **params}))


def test_it_says_what_transformers_says(csi, folder):
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder)
    content = [{"type": "image", "image": WORDS["OSLO"]}, {"type": "text", "text": QUESTION}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        **dict.fromkeys(("add_generation_prompt", "tokenize", "return_dict"), True),
        return_tensors="pt",
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    own = model.generate(
        **inputs, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
    )
    logprobs, tokens = torch.cat(own.logits).log_softmax(-1).max(-1)

    reply = ask(csi, "OSLO", logprobs="sampled")
    assert (
        reply.message.content.strip() == processor.decode(tokens, skip_special_tokens=True).strip()
    )
    assert (reply.usage.prompt, reply.usage.completion) == (
        inputs["input_ids"].shape[1],
        len(tokens),
    )
    found = [entry.sampled.logprob for entry in reply.logprobs]
    assert found == pytest.approx(logprobs[: max(len(found), 1)].tolist(), abs=2e-3)


def test_it_reads_each_of_two_images_of_one_size(csi):
    for word in ("OSLO", "PARIS", "OSLO"):
        assert word in ask(csi, word).message.content.upper()


def test_a_tool_call_is_enforced(csi):
    city = {"properties": {"city": {"enum": ["OSLO", "PARIS", "ROME"]}}, "required": ["city"]}
    tools = [Tool("book", "Book a trip to the city in the image.", {"type": "object", **city})]
    reply = ask(
        csi, "PARIS", tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=60
    )
    (call,) = reply.message.tool_calls
    # The call is valid, but need not be right: this model names the first city instead.
    assert call.name == "book"
    assert call.arguments in [{"city": name} for name in city["properties"]["city"]["enum"]]


def test_the_example_reads_a_scanned_invoice(seeing):
    shutil.copy(Path(__file__).parents[2] / "skills/invoice.py", seeing.skills)
    page = lettering("Seller: Corner Bakery\nTotal: 12.50", (1024, 256), 80)
    # OCR finds nothing on the second page, so the skill turns to the vision model.
    scan = saved(page, "invoice.pdf", save_all=True, append_images=[lettering("", (1024, 64))])
    response = seeing.http.post(
        "/v1/skills/local/invoice/run", files={"file": (scan.name, scan.data)}
    )
    assert response.status_code == 200, response.text
    assert (response.json()["seller"], float(response.json()["total"])) == ("Corner Bakery", 12.5)
