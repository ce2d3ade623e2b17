import asyncio

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from pharia_host.inference.encoder_input import Tokens, pieces, windows
from pharia_skill import CsiError, Message
from pharia_skill.csi import EmbeddingRequest
from tests.support.checkpoints import MINILM, hub_folder

TEXTS = ["A cat sleeps on the sofa.", "Zinsen steigen 📈", ""]
ROAD, SOUP = "long and winding road " * 50, "hot and spicy soup " * 50


@pytest.fixture(scope="module")
def hidden_states():
    folder = hub_folder(MINILM)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)

    @torch.no_grad()
    def states(text, length):
        inputs = tokenizer(text, truncation=True, max_length=length, return_tensors="pt")
        return model(**inputs).last_hidden_state[0]

    return states


def test_vectors_are_the_normalised_mean_over_the_tokens(csi, hidden_states):
    means = torch.stack([hidden_states(text, 256).mean(0) for text in TEXTS])
    expected = torch.nn.functional.normalize(means)
    np.testing.assert_allclose(csi.embed("embedding", TEXTS), expected, atol=2e-3)


def test_pooling_and_projection_follow_the_checkpoint(csi, hidden_states, folders):
    dense = load_file(folders["projected"] / "2_Dense/model.safetensors")
    texts = ["A cat sleeps.", ""]
    first = torch.stack([hidden_states(text, 8)[0] for text in texts])
    projected = torch.tanh(first @ dense["linear.weight"].float().T + dense["linear.bias"])
    expected = torch.nn.functional.normalize(projected)
    np.testing.assert_allclose(csi.embed("projected", texts), expected, atol=5e-3)


def test_default_means_the_embedding_model(csi):
    assert csi.embed("default", ["Hello"]) == csi.embed("embedding", ["Hello"])


def test_a_text_beyond_the_window_is_the_mean_of_its_windows(csi, hidden_states):
    means = torch.stack([hidden_states(text, 256).mean(0) for text in (ROAD, SOUP)])
    expected = torch.nn.functional.normalize(means).mean(0).numpy()
    (result,) = csi.embed_concurrent([EmbeddingRequest("embedding", [ROAD + SOUP])])
    assert np.dot(result.vectors[0], expected / np.linalg.norm(expected)) > 0.97
    assert result.usage.prompt == 400 + 2 * 2


@pytest.mark.parametrize(
    "text", ["ab cde\n" * 40_000, "北京" * 50_000, " " * 99_999 + "x"], ids=len
)
def test_windows_hold_all_of_a_text_and_none_of_it_is_tokenized_whole(text):
    def encode(part):
        assert len(part) < 100_000
        return Tokens([0, *part.encode()], [])

    found = [window for piece in pieces(text, 64) for window in windows(piece, encode, 64)]
    assert "".join(part for part, _ in found) == text
    assert max(len(tokens.ids) for _, tokens in found) <= 64


def test_the_window_leaves_out_the_two_special_tokens(embedded):
    window = embedded.services.inference.embedding_window("embedding")
    assert asyncio.run_coroutine_threadsafe(window, embedded.loop).result() == 254


def test_no_texts_give_no_vectors(csi):
    assert csi.embed("embedding", []) == []


def test_each_kind_of_model_says_what_it_is_for(csi):
    with pytest.raises(CsiError, match=r"'tiny' cannot embed\. It is a language model"):
        csi.embed("tiny", ["Hello"])
    with pytest.raises(CsiError, match=r"'embedding' cannot chat\. It is an embedding model"):
        csi.chat("embedding", [Message.user("Hello")])
