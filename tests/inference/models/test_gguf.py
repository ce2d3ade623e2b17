"""A host on a GGUF file of SmolLM2 at Q8_0, and files that cannot be served."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import jsonschema
import psutil
import pytest

from pharia_host.config.settings import Settings
from pharia_host.inference.checkpoints import BadModel
from pharia_host.testing.embedded import EmbeddedHost
from pharia_host.text.tokenizer import Tokenizer
from pharia_skill import (
    ChatParams,
    ChunkParams,
    CompletionParams,
    Grammar,
    Granularity,
    JsonSchema,
    Message,
    Regex,
    Tool,
)
from pharia_skill.csi.decisions import Choice
from tests.support.checkpoints import MINILM, hub_folder
from tests.support.gguf_files import unpacked
from tests.support.hosts import eventually, running_host
from tests.support.llama_cpp_source import llama_cpp_models

pytestmark = pytest.mark.services

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
}


@pytest.fixture(scope="module")
def csi(smol_gguf, tmp_path_factory):
    models = {"default": str(smol_gguf["Q8_0"])}
    settings = Settings(models=models, data_dir=tmp_path_factory.mktemp("data"))
    with EmbeddedHost.open(settings) as host, host.csi() as csi:
        yield csi


def ask(csi, text, **params):
    return csi.chat("default", [Message.user(text)], ChatParams(max_tokens=150, **params))


def test_every_constraint_holds_in_a_batch_at_a_high_temperature(csi):
    tools = [Tool("greet", "Greets a person", PERSON)]
    kinds = [
        {"response_format": JsonSchema("person", schema=PERSON)},
        {"response_format": Regex("[äöü]{2}-[0-9]{3}")},
        {"response_format": Grammar('root ::= "(" ("a" | "bb") ")" | "[" "c"{2,3} "]"')},
        {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False},
    ]
    with ThreadPoolExecutor(16) as threads:
        asked = [
            [threads.submit(ask, csi, "Hi", temperature=2, seed=n, **kind) for kind in kinds]
            for n in range(4)
        ]
    for replies in asked:
        filled, matched, derived, called = (reply.result().message for reply in replies)
        jsonschema.validate(json.loads(filled.content), PERSON)
        assert re.fullmatch("[äöü]{2}-[0-9]{3}", matched.content)
        assert derived.content in ("(a)", "(bb)", "[cc]", "[ccc]")
        [call] = called.tool_calls
        jsonschema.validate(call.arguments, PERSON)


def test_it_chats_completes_and_streams(csi):
    reply = ask(csi, "Bob is 31.", response_format=JsonSchema("person", schema=PERSON))
    assert json.loads(reply.message.content) == {"name": "Bob", "age": 31}
    assert ask(csi, "Hi").finish_reason == "stop"
    with csi.completion_stream("default", "1, 2, 3,", CompletionParams(max_tokens=6)) as stream:
        assert "".join(piece.text for piece in stream.stream()) == " 4, 5,"


def test_it_decides_explains_and_chunks(csi):
    question = Choice("What is the text about?", {"sport": None, "cooking": None})
    assert csi.decide("default", "Fry the onions, then add rice.", question).choice == "cooking"
    prompt = "The password is tulip. Lunch was late.\nThe password is"
    first, second, _ = csi.explain(prompt, " tulip", "default", Granularity.SENTENCE)
    assert first.score > 1 + second.score
    assert len(csi.chunk("word " * 100, ChunkParams("default", 50))) == 2


def test_the_command_serves_an_example_and_survives_a_crash_of_the_library(smol_gguf, tmp_path):
    with running_host(tmp_path, "--model", f"default={smol_gguf['Q8_0']}") as host:
        example = Path(__file__).parents[3] / "skills" / "extract.py"
        (host.skills / example.name).write_text(example.read_text())
        text = {"text": "Ada Lovelace, 36, is a mathematician who lives in London."}
        assert host.run("extract", text).json()["name"] == "Ada Lovelace"
        children = psutil.Process(host.process.pid).children()
        [engine] = [child for child in children if "pharia_host.engine.process" in child.cmdline()]
        os.kill(engine.pid, signal.SIGABRT)
        eventually(lambda: "Starting a new one" in host.log())
        assert host.run("extract", text).json()["name"] == "Ada Lovelace"


def refusal(file, tokenizer=None):
    with pytest.raises(BadModel) as raised:
        unpacked(file, tokenizer)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("size", [10, 100_000, 50_000_000])
def test_a_truncated_file_gets_one_clear_line(smol_gguf, tmp_path, size):
    (file := tmp_path / "cut.gguf").write_bytes(smol_gguf["Q8_0"].read_bytes()[:size])
    assert re.match(r"'cut.gguf' is damaged, incomplete .* Download it again", refusal(file))


def test_a_missing_part_is_named(smol_gguf, tmp_path):
    (file := tmp_path / "m-00002-of-00002.gguf").symlink_to(smol_gguf["Q8_0"])
    assert "has no m-00001-of-00002.gguf" in refusal(file)


def test_an_unknown_architecture_or_another_kind_of_model_is_named(tmp_path):
    writer = gguf.GGUFWriter(file := tmp_path / "new.gguf", "novel")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert "unknown model architecture: 'novel'" in refusal(file)
    assert "only language models" in refusal(llama_cpp_models() / "ggml-vocab-bert-bge.gguf")


def test_a_tokenizer_that_disagrees_stops_the_start_until_one_is_named(smol_gguf, tmp_path):
    # Another of llama.cpp's names for a way to split text, and one that we have no pattern for.
    original = smol_gguf["Q8_0"].read_bytes()
    (file := tmp_path / "odd.gguf").write_bytes(original.replace(b"smollm", b"zonos3", 1))
    assert "Set `tokenizer`" in refusal(file)
    assert "another vocabulary" in refusal(file, hub_folder(MINILM))
    named = Tokenizer(unpacked(file, hub_folder()))
    assert named.encode("It is 2024.") == Tokenizer(hub_folder()).encode("It is 2024.")
