import pytest

from tests.support.checkpoints import byte_tokenizer, tiny_checkpoint

from .reference import Reference


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """256 bytes, then `<end>`, `<stop>` and `<call>`, then logit rows that stand for no token."""
    tokenizer = byte_tokenizer(["<end>", "<stop>"], ["<call>"])
    folder = tmp_path_factory.mktemp("tiny")
    return tiny_checkpoint(
        folder, tokenizer=tokenizer, vocab_size=301, max_position_embeddings=2048
    )


@pytest.fixture(scope="session")
def reference(tiny):
    return Reference(tiny)
