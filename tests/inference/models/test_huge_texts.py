"""Tokenizing takes about a hundred times a text's size, so no huge one may reach a tokenizer."""

import pytest

from pharia_host.errors import PromptTooLong
from pharia_host.text import tokenizer
from pharia_host.text.chunking import chunk
from pharia_skill import Choice, Message, Tool
from pharia_skill.csi.inference import ChatParams

ASK = {
    "chat": lambda csi, text: csi.chat("tiny", [Message.user(text)]),
    "system": lambda csi, text: csi.chat("tiny", [Message.system(text), Message.user("Hi")]),
    "tool": lambda csi, text: csi.chat(
        "tiny", [Message.user("Hi")], ChatParams(tools=[Tool("f", text)])
    ),
    "completion": lambda csi, text: csi.complete("tiny", text),
    "explained prompt": lambda csi, text: csi.explain(text, "a", "tiny"),
    "explained target": lambda csi, text: csi.explain("a", text, "tiny"),
    "state": lambda csi, text: csi.decide("tiny", text, Choice("Which?", ["a", "b"])),
    "question": lambda csi, text: csi.decide("tiny", "a", Choice(text, ["a", "b"])),
    "option": lambda csi, text: csi.decide("tiny", "a", Choice("Which?", ["a", text + "b"])),
    "option of a decision model": lambda csi, text: csi.decide(
        "decider", "a", Choice("Which?", ["a", text + "b"])
    ),
}


@pytest.mark.parametrize("unit", ["word ", " " * 999 + "x"], ids=["words", "blanks"])
@pytest.mark.parametrize("place", ASK)
def test_a_huge_text_is_refused_before_it_is_tokenized(csi, monkeypatch, place, unit):
    def counted(raw, text, framed):
        lengths.append(len(text))
        return ids(raw, text, framed)

    ids, lengths = tokenizer._ids, []
    monkeypatch.setattr(tokenizer, "_ids", counted)
    with pytest.raises(PromptTooLong):
        ASK[place](csi, unit * (2_000_000 // len(unit)))
    assert sum(lengths) < 200_000


def test_a_huge_chunk_is_counted_in_pieces():
    class Watched:
        def encode_batch_fast(self, texts, **options):
            assert len(texts[0]) < 300_000
            return [texts[0].split()]

    text = "word " * 120_000 + "end"
    assert [piece.text for piece in chunk(text, Watched(), 10**9)] == [text]
