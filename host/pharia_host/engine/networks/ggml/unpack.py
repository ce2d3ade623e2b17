"""Writes a GGUF file's tokenizer, chat template and stop tokens as a checkpoint has them.

`python -m ...unpack FILE FOLDER [TOKENIZER.JSON]` exits with one line if the file cannot be
served. It is a process of its own, since the library ends a process on some damaged files.
"""

import json
import sys
from pathlib import Path

from tokenizers import Tokenizer

from .library import LibraryError, api
from .tokenizer import PROBES, GgufVocabulary, build_tokenizer

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k"}


class Unusable(Exception):
    """The message goes on from the file's name."""


def unpack(file: Path, folder: Path, given_tokenizer: Path | None = None) -> None:
    vocabulary = _open(file)
    _refuse_other_kinds(vocabulary)
    tokenizer = _check(given_tokenizer, vocabulary) if given_tokenizer else _build(vocabulary)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)

    named = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
    config: dict[str, object] = {key: vocabulary.pieces[id] for key, id in named.items() if id >= 0}
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = ((name, vocabulary.header(key)) for name, key in keys.items())
    config["chat_template"] = [{"name": name, "template": t} for name, t in templates if t]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

    stated = ((name, vocabulary.header(f"general.sampling.{k}")) for k, name in _SAMPLING.items())
    sampling = {name: json.loads(value) for name, value in stated if value}
    generation = {"eos_token_id": vocabulary.stop_tokens(), "do_sample": bool(sampling)} | sampling
    (folder / "generation_config.json").write_text(json.dumps(generation))


def _open(file: Path) -> GgufVocabulary:
    try:
        return GgufVocabulary(file)
    except LibraryError as error:
        cause = str(error).removeprefix("error loading model: ")
        if "unknown" in cause:
            raise Unusable(
                f"needs more than llama.cpp {api.llama_version().decode()} has ({cause}). Serve "
                "the model's safetensors, or a newer llama-server behind a `url`."
            ) from None
        raise Unusable(
            f"is damaged, incomplete or no model ({cause}). Download it again."
        ) from None


def _refuse_other_kinds(vocabulary: GgufVocabulary) -> None:
    if (kind := vocabulary.header("general.type") or "model") != "model":
        raise Unusable(f"holds no whole model: its type is '{kind}'. Name the model's own file.")
    architecture = vocabulary.header("general.architecture")
    if (
        vocabulary.header(f"{architecture}.attention.causal") == "false"
        or vocabulary.header(f"{architecture}.pooling_type") not in (None, "0")
        or vocabulary.header(f"{architecture}.decoder_start_token_id")
    ):
        raise Unusable(
            f"holds a '{architecture}' model that does not continue text, and only language "
            "models are served from GGUF. For embeddings, name the model's safetensors."
        )


def _build(vocabulary: GgufVocabulary) -> Tokenizer:
    if tokenizer := build_tokenizer(vocabulary):
        return tokenizer
    names = (vocabulary.header(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    raise Unusable(
        f"has a tokenizer ({', '.join(filter(None, names))}) that cannot be rebuilt so that it "
        "agrees with llama.cpp's. Set `tokenizer` in the model's settings to the hub id or the "
        "folder of the original checkpoint."
    )


def _check(file: Path, vocabulary: GgufVocabulary) -> Tokenizer:
    """It may cut a text otherwise than llama.cpp does, but its ids must mean the same."""
    tokenizer = Tokenizer.from_file(str(file))
    ids = tokenizer.encode(PROBES[0], add_special_tokens=False).ids
    if max(ids) not in vocabulary.ids or vocabulary.decode(ids).strip() != PROBES[0]:
        raise Unusable(
            "has another vocabulary than the `tokenizer` in the model's settings. Name the "
            "checkpoint that the file was made from."
        )
    return tokenizer


if __name__ == "__main__":
    try:
        unpack(*map(Path, sys.argv[1:]))
    except Unusable as refusal:
        sys.exit(str(refusal))
