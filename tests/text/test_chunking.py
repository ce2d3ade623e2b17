from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from semantic_text_splitter import TextSplitter
from tokenizers import Tokenizer

from pharia_host.config.models import DEFAULT_EMBEDDING_MODEL
from pharia_host.errors import InvalidRequest
from pharia_host.text.chunking import chunk
from pharia_host.text.tokenizer import load_tokenizer
from pharia_skill.csi import Chunk
from tests.support.hosts import SMOLLM

PIECES = [
    "The tide",
    " turns",
    " später",
    "漢字",
    " 🧀",
    "e\u0301",
    ". ",
    "\n",
    "\r\n\r\n",
    "  ",
    "1234",
    "\n\n# A\n\n",
    "\n\n7. Fees\n",
]


def load(model):
    return load_tokenizer(Path(hf_hub_download(model, "tokenizer.json")).parent)


@pytest.fixture(scope="module", params=[SMOLLM, DEFAULT_EMBEDDING_MODEL])
def tokenizer(request):
    return load(request.param)


def count(tokenizer, text):
    return len(tokenizer.encode(text, add_special_tokens=False))


def test_it_cuts_at_paragraphs_and_offsets_count_characters(tokenizer):
    text = " Café one is open.\n\nThe second one is shut.\n"
    assert chunk(text, tokenizer, 8) == [
        Chunk("Café one is open.", 1),
        Chunk("The second one is shut.", 20),
    ]


@pytest.mark.parametrize(
    "heading", ["## Fees {}\n\n", "{}. Fees\n\n", "§ {} Fees\n", "Fees\r\n\r\n", "Fees\n====\n"]
)
@pytest.mark.parametrize("size", [24, 45, 70])
def test_no_chunk_ends_with_a_heading(tokenizer, heading, size):
    clauses = (heading.format(n) + "The tenant pays on time. " * n for n in range(1, 12))
    chunks = chunk("\n\n".join(clauses), tokenizer, size)
    assert len(chunks) > 3
    assert all(piece.text.endswith("on time.") for piece in chunks)


def test_neighbours_share_up_to_the_overlap(tokenizer):
    chunks = chunk("one two three four five six", tokenizer, 4, 2)
    assert [piece.text for piece in chunks] == ["one two three four", "three four five six"]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=150).map("".join), st.integers(6, 40))
def test_chunks_fit_lie_at_their_offsets_and_lose_nothing(tokenizer, text, size):
    chunks = chunk(text, tokenizer, size)
    for piece in chunks:
        assert text[piece.character_offset :].startswith(piece.text)
        assert count(tokenizer, piece.text) <= size
    assert "".join("".join(piece.text for piece in chunks).split()) == "".join(text.split())


def test_a_long_text_is_cut_as_the_library_alone_would_cut_it(tokenizer):
    text = "word " * 2000 + "\n\n" + "A short sentence. " * 300 + "漢字" * 500
    expected = TextSplitter.from_huggingface_tokenizer(tokenizer, 50, 10).chunk_indices(text)
    assert [(c.character_offset, c.text) for c in chunk(text, tokenizer, 50, 10)] == expected


def test_the_truncation_and_padding_in_a_tokenizers_file_do_not_mislead_it():
    as_saved = Tokenizer.from_file(hf_hub_download(DEFAULT_EMBEDDING_MODEL, "tokenizer.json"))
    assert as_saved.truncation and as_saved.padding
    padded = load(DEFAULT_EMBEDDING_MODEL)
    assert [len(c.text.split()) for c in chunk("word " * 500, padded, 200)] == [200, 200, 100]


def test_blank_text_has_no_chunks_and_a_huge_size_gives_one(tokenizer):
    assert chunk("", tokenizer, 5) == chunk(" \n ", tokenizer, 5) == []
    assert chunk("a b", tokenizer, 10**30, 10**29) == [Chunk("a b", 0)]


@pytest.mark.parametrize(
    ("text", "size", "overlap", "cause"),
    [
        ("a", 0, 0, "at least 1"),
        ("a", 5, 5, "from 0 to 4"),
        ("a", 5, -1, "from 0 to 4"),
        ("a\ud800", 5, 0, "surrogate pair .* at character 1"),
    ],
)
def test_bad_requests_are_refused(tokenizer, text, size, overlap, cause):
    with pytest.raises(InvalidRequest, match=cause):
        chunk(text, tokenizer, size, overlap)
