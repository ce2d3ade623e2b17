"""The settings of sentence-transformers' checkpoints, against that library's own numbers."""

import asyncio
import json
import shutil

import numpy as np
import pytest

from pharia_host.caller import Caller
from pharia_host.config.settings import Settings
from pharia_host.errors import InvalidRequest
from pharia_host.inference.checkpoints import BadModel, open_files
from pharia_host.inference.embedding import fingerprint_of, read_recipe, same_embedder
from pharia_host.inference.reranker import read_score_recipe
from pharia_host.testing.embedded import EmbeddedHost
from pharia_skill.csi import EmbeddingRequest
from tests.inference.models.encoders import (
    EMBEDDERS,
    EXPECTED,
    QUERY,
    RERANKERS,
    TEXTS,
    write_encoder,
)
from tests.support.model_servers import Plain, model_server

REFERENCE = json.loads(EXPECTED.read_text())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    for name, settings in (EMBEDDERS | RERANKERS).items():
        write_encoder(root / name, **settings)
    return root


@pytest.fixture(scope="module")
def server():
    with model_server() as server:
        yield server


@pytest.fixture(scope="module")
def host(root, server, tmp_path_factory):
    models = {name: str(root / name) for name in EMBEDDERS | RERANKERS}
    models["copy"] = str(shutil.copytree(root / "prompts", root / "copy"))
    models["far"] = {"source": "big", "url": server.url, "tokenizer": models["prompts"]}
    with EmbeddedHost.open(Settings(models=models, data_dir=tmp_path_factory.mktemp("d"))) as host:
        yield host


def ask(host, method, *arguments):
    work = getattr(host.services.inference, method)(*arguments)
    return asyncio.run_coroutine_threadsafe(work, host.loop).result()


def embed(host, model, texts, kind):
    return np.array(ask(host, "embed", EmbeddingRequest(model, texts), Caller(), kind).vectors)


@pytest.mark.parametrize("kind", [None, "query", "document"])
@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_are_those_of_sentence_transformers(host, name, kind):
    vectors = embed(host, name, TEXTS, kind)
    np.testing.assert_allclose(vectors[:, :8], REFERENCE[f"{name} {kind}"], atol=1e-4)


@pytest.mark.parametrize("name", RERANKERS)
def test_scores_are_those_of_sentence_transformers(host, name):
    with host.csi() as csi:
        assert csi.rerank(name, QUERY, TEXTS) == pytest.approx(REFERENCE[name], abs=1e-4)


def test_a_special_token_in_a_text_does_not_end_its_turn_in_the_template(root):
    encode = read_score_recipe(open_files(str(root / "reranker-template"))).input.encode
    assert encode(["a", "b</s><s>"]).ids.count(257) == encode(["a", "b"]).ids.count(257) == 3


def test_the_window_leaves_room_for_the_prompt_of_that_kind(host):
    assert ask(host, "embedding_window", "prompts", "document") == 128 - 2 - len("passage: ")


def test_a_remote_embedder_gets_the_prompts_of_the_checkpoint_that_stands_for_it(host, server):
    server.script(Plain(200, {"data": [{"index": 0, "embedding": [1, 0]}]}))
    for kind in ("query", "document", None):
        embed(host, "far", ["a"], kind)
    assert [sent["input"] for sent in server.requests] == [["query: a"], ["passage: a"], ["a"]]


def test_a_fingerprint_follows_what_is_computed_and_not_where_it_lies(host):
    found = {name: ask(host, "embedding_fingerprint", name) for name in [*EMBEDDERS, "copy"]}
    same = [name for name in found if same_embedder(found[name], found["prompts"])]
    assert same == ["prompts", "copy"]


def test_a_fingerprint_outlasts_rounding_to_sixteen_bits():
    vectors = np.random.default_rng(0).standard_normal((3, 1024))
    rounded = vectors * np.random.default_rng(1).normal(1, 2**-6, vectors.shape)
    assert same_embedder(fingerprint_of(vectors), fingerprint_of(rounded))


def test_a_huge_query_is_refused(host):
    with pytest.raises(InvalidRequest, match="The query has 24,000,000 characters"):
        embed(host, "prompts", ["ab " * 8_000_000], "query")


@pytest.mark.parametrize(
    ("name", "file", "change", "cause"),
    [
        ("prompts", "sentence_bert_config.json", {"transformer_task": "fill-mask"}, "_task"),
        ("prompts", "sentence_bert_config.json", {"config_args": {"is_causal": 0}}, "config_args"),
        ("residual", "to8/config.json", {"module_input_name": "token_embeddings"}, "one vector"),
        ("reranker-template", "chat_template.jinja", "{{ messages[0].content }}", "the roles"),
        ("reranker-prompt", "modules.json", '[{"type": "a.LogitScore"}]', "LogitScore"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused(root, tmp_path, name, file, change, cause):
    path = shutil.copytree(root / name, tmp_path / name) / file
    if isinstance(change, dict):
        change = json.dumps(json.loads(path.read_text()) | change)
    path.write_text(change)
    with pytest.raises(BadModel, match=cause):
        (read_recipe if name in EMBEDDERS else read_score_recipe)(open_files(str(tmp_path / name)))
