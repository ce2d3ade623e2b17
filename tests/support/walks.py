"""Random texts that a grammar accepts: a model with no weights at all."""

from functools import cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from pharia_host.constraints.lark import PARSER_LIMITS

from .checkpoints import byte_tokenizer


@cache
def _vocabulary():
    tokenizer = LLTokenizer(byte_tokenizer(["<end>"]).to_str(), eos_token=256)
    pieces = [tokenizer.decode_bytes([token]) for token in range(256)]
    # Whatever closes a value is likely, so that most walks end.
    weights = [6 if p in b'"}]' else 1 if p in b"abcx0123456789-.,{[ntf" else 0.02 for p in pieces]
    return tokenizer, np.array([*weights, 6])


def walks(grammar, count, seed=0, steps=400):
    """Those of `count` walks that ended. One that meets a dead end fails the test."""
    tokenizer, weights = _vocabulary()
    start = LLMatcher(tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
    random = np.random.default_rng(seed)
    texts = []
    for _ in range(count):
        matcher, tokens = start.deep_copy(), []
        for _ in range(steps):
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            assert not matcher.is_error(), (matcher.get_error(), tokenizer.decode_str(tokens))
            odds = np.cumsum(weights[allowed])
            token = int(allowed[np.searchsorted(odds, random.random() * odds[-1])])
            if token == tokenizer.eos_token:
                assert matcher.is_accepting(), tokenizer.decode_str(tokens)
                texts.append(tokenizer.decode_bytes(tokens).decode())
                break
            matcher.consume_token(token)
            tokens.append(token)
    return texts
