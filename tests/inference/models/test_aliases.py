import json
import shutil

import pytest
from pydantic import ValidationError

from pharia_host.config.models import DEFAULT_MODEL, ModelSettings
from pharia_host.config.settings import Settings
from pharia_host.inference.checkpoints import open_files
from pharia_host.inference.loading import LocalModels, purpose
from pharia_host.inference.service import Inference
from pharia_skill import CompletionParams, CsiError, Message

BRIEF = CompletionParams(max_tokens=3)
LORA = json.dumps({"peft_type": "LORA", "r": 8})
CLASSIFIER = json.dumps({"architectures": ["BertForSequenceClassification"]})


def test_an_unknown_name_lists_the_served_ones_and_the_flag(csi):
    with pytest.raises(CsiError) as refusal:
        csi.complete("llama-3.1-8b-instruct", "Hello")
    assert str(refusal.value) == (
        "Model 'llama-3.1-8b-instruct' is not served here "
        "(served: absent, decider, default, embedding, projected, reranker, sampler, tiny, twin, "
        "warm).\n"
        "Add it with: pharia-host run --model llama-3.1-8b-instruct=<model id or folder>"
    )


def test_a_skill_cannot_name_a_hub_id_or_a_folder(csi, folders):
    for name in (DEFAULT_MODEL, str(folders["tiny"])):
        with pytest.raises(CsiError, match="is not served here"):
            csi.complete(name, "Hello")


def test_a_model_that_cannot_load_fails_only_its_own_requests(csi):
    with pytest.raises(CsiError, match="'absent' cannot be loaded: There is no folder"):
        csi.complete("absent", "Hello")
    assert csi.complete("tiny", "Hello", BRIEF).usage.completion == 3


def test_aliases_of_one_checkpoint_share_its_weights_and_its_cache(csi, embedded):
    prompt = "Twins share all things. " * 20
    first = csi.complete("tiny", prompt, BRIEF)
    before = embedded.services.inference.stats.cached_tokens
    assert csi.complete("twin", prompt, BRIEF) == first
    assert embedded.services.inference.stats.cached_tokens - before > first.usage.prompt / 2


@pytest.mark.parametrize("alias", ["tiny", "twin"])
def test_an_error_names_the_alias_that_was_asked_for(csi, alias):
    long = "word " * 300
    for ask in (
        lambda: csi.complete(alias, long),
        lambda: csi.chat(alias, [Message.user(long)]),
        lambda: csi.explain(long, " word", alias),
        lambda: csi.embed(alias, ["Hello"]),
    ):
        with pytest.raises(CsiError, match=f"'{alias}'"):
            ask()


def test_a_cross_encoder_is_a_reranker_and_gives_no_embeddings(csi):
    with pytest.raises(CsiError, match=r"'reranker' cannot embed\. It is a reranker"):
        csi.embed("reranker", ["Hello"])


def test_a_cross_encoder_is_known_by_its_sentence_transformers_files_too(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Qwen3ForCausalLM"]}')
    (tmp_path / "modules.json").write_text("[]")
    (tmp_path / "config_sentence_transformers.json").write_text('{"model_type": "CrossEncoder"}')
    assert purpose(open_files(str(tmp_path))) == "reranker"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("models", "loaded"),
    [
        ({}, {DEFAULT_MODEL}),
        ({"embedding": "my/vectors"}, {"my/vectors", DEFAULT_MODEL}),
        ({"mine": "my/model"}, {"my/model"}),
        ({"default": "my/model", "other": "my/other"}, {"my/model", "my/other"}),
    ],
)
async def test_the_start_waits_for_our_default_only_if_no_other_is_named(
    models, loaded, monkeypatch
):
    asked = set()

    async def note(self, name, settings):
        asked.add(settings.source)

    monkeypatch.setattr(LocalModels, "model", note)
    await Inference(Settings(models=models)).start()
    assert asked == loaded


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json .* cannot be read"),
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "Only safetensors"),
        (lambda f: (f / "modules.json").write_text("[{}]"), "are malformed"),
        (
            lambda f: (f / "config.json").write_text(json.dumps({"is_encoder_decoder": True})),
            "is an encoder-decoder model",
        ),
        (lambda f: (f / "adapter_config.json").write_text(LORA), "holds a LoRA adapter"),
        (lambda f: (f / "config.json").rename(f / "adapter_config.json"), "holds a LoRA adapter"),
        (lambda f: (f / "config.json").write_text(CLASSIFIER), "is a classifier"),
    ],
)
async def test_the_start_fails_with_what_a_folder_lacks(damage, reason, folders, tmp_path):
    damage(folder := shutil.copytree(folders["tiny"], tmp_path / "copy"))
    inference = Inference(Settings(models={"mine": str(folder)}))
    try:
        with pytest.raises(CsiError, match=f"Model 'mine' cannot be loaded: .*{reason}"):
            await inference.start()
    finally:
        await inference.close()


@pytest.mark.anyio
async def test_a_tokenizer_needs_no_weights_and_cuts_nothing(folders, tmp_path):
    shutil.copyfile(folders["projected"] / "tokenizer.json", tmp_path / "tokenizer.json")
    remote = {"source": "big", "url": "http://localhost/v1"}
    models = {"known": remote | {"tokenizer": str(tmp_path)}, "unknown": remote}
    inference = Inference(Settings(models=models))
    assert len((await inference.tokenizer("known")).encode("word " * 600)) == 602
    with pytest.raises(CsiError, match=r"Set `tokenizer` in \[models.unknown\]"):
        await inference.tokenizer("unknown")


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("", "at least 1 character"),
        ("http://localhost:8000/v1", "put the server's address in `url`"),
        ({"source": "m", "url": "localhost:8000"}, "must be a URL"),
        ({"source": "m", "url": "http://me:secret@localhost"}, "must not hold a password"),
        ({"source": "m", "token": "secret"}, "`token` applies only to a remote model"),
        ({"source": "m", "url": "http://localhost", "format": "hermes"}, "only to a local model"),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(given, reason):
    with pytest.raises(ValidationError, match=reason):
        ModelSettings.model_validate(given)


def test_a_token_is_never_shown():
    settings = ModelSettings(source="m", url="http://localhost/v1", token="hunter2")
    assert "hunter2" not in f"{settings!r} {settings.server!r} {settings.model_dump_json()}"
