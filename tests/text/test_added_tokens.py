"""Gemma 3's vocabulary has added tokens for runs of `▁`, which stand for indentation."""

import numpy as np
import pytest
from tokenizers import AddedToken, decoders, models, normalizers
from tokenizers import Tokenizer as RawTokenizer

from pharia_host.engine.grammars import Grammars
from pharia_host.text.tokenizer import Tokenizer
from tests.support.checkpoints import byte_tokenizer

PIECES = ["<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "x", "▁▁", "▁▁▁▁"]
# The first two are ordinary pieces too, as Gemma's are.
ADDED = ["▁▁", "▁▁▁▁", "▁▁▁▁▁▁", "▁word"]


@pytest.fixture(params=["BPE", "Unigram"])
def folder(request, tmp_path):
    if request.param == "BPE":
        ids = {piece: id for id, piece in enumerate(PIECES)}
        model = models.BPE(ids, [("▁", "▁"), ("▁▁", "▁▁")], byte_fallback=True)
    else:
        model = models.Unigram([(piece, -1.0) for piece in PIECES], 0, True)
    raw = RawTokenizer(model)
    raw.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    raw.decoder = decoders.Sequence(steps)
    raw.add_special_tokens(["<eos>"])
    raw.add_tokens([AddedToken(text, normalized=False) for text in [*ADDED, "<tool▁call>"]])
    raw.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_we_and_the_grammars_read_an_added_token_as_its_tokenizer_does(folder):
    tokenizer = Tokenizer(folder)
    vocabulary = Grammars(folder, tokenizer.raw.get_vocab_size()).vocabulary
    for id in map(tokenizer.raw.token_to_id, ADDED):
        expected = tokenizer.raw.decode([id]).encode()
        assert tokenizer.token_bytes(id) == vocabulary.text([id]) == expected
        assert expected.startswith(b" ")


def test_a_grammar_that_wants_indentation_allows_its_tokens(folder):
    raw = Tokenizer(folder).raw
    grammars = Grammars(folder, raw.get_vocab_size())
    bits = grammars.matcher("start: / {1,4}x/", frozenset([0])).result().allowed()
    allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
    assert {raw.id_to_token(id) for id in allowed} - {"<0x20>"} == {"▁", "▁▁", "▁▁▁▁"}


def test_indentation_keeps_its_token_beside_a_marker_that_a_user_typed(folder):
    tokenizer = Tokenizer(folder)
    ids = tokenizer.encode_plain("<eos>    x")
    assert [tokenizer.raw.id_to_token(id) for id in ids[-2:]] == ["▁▁▁▁", "x"]


def test_a_tag_keeps_its_spelling_and_so_does_a_byte_level_token(folder):
    tokenizer = Tokenizer(folder)
    assert tokenizer.token_bytes(tokenizer.markers["<tool▁call>"]).decode() == "<tool▁call>"
    byte_tokenizer(added=["▁▁"]).save(str(folder / "tokenizer.json"))
    assert Tokenizer(folder).token_bytes(256).decode() == "▁▁"


def test_the_flags_on_quoted_markers_do_not_count_towards_a_prompts_length(folder):
    tokenizer = Tokenizer(folder)
    quoted = tokenizer.quote("<eos>" * 4_000)
    assert not tokenizer.overflows(quoted, len(tokenizer.encode(quoted)))
