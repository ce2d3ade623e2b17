"""Compiles grammars for one vocabulary, and says which tokens each allows next."""

from __future__ import annotations

import copy
import functools
import json
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ..constraints.lark import PARSER_LIMITS, failure
from ..errors import InvalidRequest
from ..text.tokenizer import added_text, byte_alphabet, decodes_spaces, is_tag

# llguidance allows a slice's tokens at once where a terminal takes any text of that slice, and
# walks all others. Its own slices serve free strings. These serve the patterns for words.
_WORD_SLICES = ["[a-z]+", "[a-z ]+"]

_DEAD_END = "The constraint cannot be met: it leads to where no token of this model can follow."

LARGE_GRAMMAR = 16_384
"""Fewer of these are kept, since a compiled grammar is many times the size of its text."""


class Grammars:
    """Compiles one model's grammars beside the step loop, and keeps the most recently used."""

    def __init__(self, folder: Path, logit_rows: int) -> None:
        self._file = folder / "tokenizer.json"
        self._logit_rows = logit_rows
        self._small = functools.lru_cache(64)(self._compile)
        self._large = functools.lru_cache(4)(self._compile)
        # Two, so that one huge grammar holds up no other.
        self._threads = ThreadPoolExecutor(2, "grammar")

    def matcher(self, grammar: str, stops: frozenset[int]) -> Future[Matcher]:
        compiled = self._large if len(grammar) > LARGE_GRAMMAR else self._small
        return self._threads.submit(
            lambda: Matcher(compiled(grammar).deep_copy(), self.vocabulary, stops)
        )

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary.tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
        # Much of the work, and some of the errors, come only with the first mask.
        matcher.compute_bitmask()
        _raise_if_failed(matcher)
        return matcher

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        if not self._file.is_file():
            raise InvalidRequest("A constraint needs the model's tokenizer.json, which it lacks.")
        tokenizer = Tokenizer.from_str(_without_spellings(self._file.read_bytes()))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        name = _unspellable("end")
        tokenizer.add_special_tokens([name])
        end = tokenizer.token_to_id(name)
        assert end is not None
        size = max(self._logit_rows, end + 1)
        sliced = LLTokenizer(
            tokenizer.to_str(), size, end, _WORD_SLICES + LLTokenizer.json_slices()
        )
        return Vocabulary(sliced, end, self._logit_rows)


@dataclass(frozen=True)
class Vocabulary:
    """llguidance fixes its end token with the tokenizer, whereas each job has its own stop tokens.
    So it gets an `end` that is no token of the model, and `Matcher` places the real ones."""

    tokenizer: LLTokenizer
    end: int
    logit_rows: int

    def text(self, tokens: list[int]) -> bytes:
        return self.tokenizer.decode_bytes(tokens)

    def first_token(self, text: bytes) -> int | None:
        tokens = self.tokenizer.tokenize_bytes(text)
        return tokens[0] if tokens and tokens[0] < self.logit_rows else None

    @functools.cached_property
    def around_null(self) -> list[int] | None:
        """The tokens ` null`, a space, a letter and the digits, if each of them is one token."""
        texts = [b" null", b" ", b"a", *(b"%d" % digit for digit in range(10))]
        spellings = list(map(self.tokenizer.tokenize_bytes, texts))
        return [token for (token,) in spellings] if {*map(len, spellings)} == {1} else None


class Matcher:
    """One job's place in a grammar. A failure raises `InvalidRequest`."""

    def __init__(self, inner: LLMatcher, vocabulary: Vocabulary, stops: frozenset[int]) -> None:
        self._inner = inner
        self._vocabulary = vocabulary
        self._stops = tuple(token for token in stops if 0 <= token < vocabulary.logit_rows)
        is_special = vocabulary.tokenizer.is_special_token
        self._text_stops = tuple(token for token in self._stops if not is_special(token))
        self._last: tuple[tuple[bytes, bool, tuple[int, ...]], NDArray[np.uint8]] | None = None

    @property
    def finished(self) -> bool:
        if not self._inner.is_stopped():
            return False
        if not self._inner.is_accepting():
            raise InvalidRequest(_DEAD_END)
        return True

    def allowed(self) -> NDArray[np.uint8]:
        """A bit for each token, the lowest first. Equal masks are mostly the very same array."""
        computed = self._inner.compute_bitmask()
        _raise_if_failed(self._inner)
        state = computed, self._inner.is_accepting(), self._false_start(computed)
        # Inside a string it seldom changes, and comparing is much faster than hashing.
        if self._last is None or self._last[0] != state:
            vocabulary, added = self._vocabulary, self._stops if state[1] else ()
            removed = (vocabulary.end, *self._text_stops, *state[2])
            self._last = state, _mask(computed, removed, added, vocabulary.logit_rows)
        return self._last[1]

    def _false_start(self, computed: bytes) -> tuple[int, ...]:
        """The bare space, before a value that may be null but no number.

        A model writes it only to go on with digits. Denied those, it would pick null by chance.
        """
        if not (tokens := self._vocabulary.around_null):
            return ()
        null, space, letter, *digits = tokens
        if computed[letter // 8] >> letter % 8 & 1 or not computed[null // 8] >> null % 8 & 1:
            return ()
        takes_a_number = (self._inner.validate_tokens([space, digit]) == 2 for digit in digits)
        return (space,) if self.pending() == b" " and not any(takes_a_number) else ()

    def only(self, token: int) -> NDArray[np.uint8]:
        bits = np.zeros(-(-self._vocabulary.logit_rows // 8), np.uint8)
        bits[token // 8] = 1 << token % 8
        return bits

    def allows(self, token: int) -> bool:
        return self._inner.validate_tokens([token]) == 1

    def consume(self, token: int) -> None:
        self._inner.consume_token(token)
        _raise_if_failed(self._inner)

    def fast_forward(self, most: int) -> list[int]:
        """Consumes the tokens that must come next, up to any that `allowed` has to rule on."""
        taken: list[int] = []
        while len(taken) < most and not self.finished:
            forced = self._inner.compute_ff_tokens()[: most - len(taken)]
            _raise_if_failed(self._inner)
            for token in forced:
                if token in self._text_stops or token >= self._vocabulary.logit_rows:
                    return taken
                taken.append(token)
                if token in self._stops:
                    return taken
                self.consume(token)
            if not forced:
                break
        return taken

    def pending(self) -> bytes:
        """The text that must come next. After `fast_forward`, too little to force a token."""
        return self._inner.compute_ff_bytes()

    def copy(self) -> Matcher:
        twin = copy.copy(self)
        twin._inner = self._inner.deep_copy()
        return twin


@functools.lru_cache(128)
def _mask(
    computed: bytes, removed: tuple[int, ...], added: tuple[int, ...], rows: int
) -> NDArray[np.uint8]:
    bits = bytearray(computed)
    for token in removed:
        bits[token // 8] &= ~(1 << token % 8)
    for token in added:
        bits[token // 8] |= 1 << token % 8
    del bits[-(-rows // 8) :]
    bits[-1] &= 255 >> -rows % 8
    if bits == bytes(len(bits)):
        raise InvalidRequest(_DEAD_END)
    return np.frombuffer(bytes(bits), np.uint8)


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise InvalidRequest(f"The constraint {failure(matcher)}.")


def _without_spellings(definition: bytes) -> str:
    """Renames the marker tokens, which grammars name by id. llguidance would otherwise turn their
    spelling in forced text, such as a schema's constant, into the marker itself. It also takes
    an added token as it is spelled, so those that hold a `▁` for a space are put right."""
    tokenizer = json.loads(definition)
    vocabulary = tokenizer["model"]["vocab"]
    spaced = decodes_spaces(decoder := json.dumps(tokenizer.get("decoder"), ensure_ascii=False))
    if "ByteLevel" in decoder and isinstance(vocabulary, dict):
        _spell_letters_as_bytes(tokenizer.get("added_tokens", []), vocabulary)
    for token in list(tokenizer.get("added_tokens", [])):
        number, old = token["id"], token["content"]
        if (text := added_text(old, token["special"], spaced)) != old:
            token["content"] = text
            if old in vocabulary if isinstance(vocabulary, dict) else number < len(vocabulary):
                tokenizer["added_tokens"].remove(token)  # As an ordinary piece it is read right.
        elif is_tag(old, token["special"]):
            token["content"] = new = _unspellable(number)
            if isinstance(vocabulary, dict) and old in vocabulary:
                vocabulary[new] = vocabulary.pop(old)
            elif isinstance(vocabulary, list) and number < len(vocabulary):
                vocabulary[number][0] = new
    if merges := tokenizer["model"].get("merges"):
        # Some vocabularies also reach a marker by merging, as Qwen3.5's does `</s>`.
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
        tokenizer["model"]["merges"] = [
            [a, b] for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary
        ]
    return json.dumps(tokenizer)


def _spell_letters_as_bytes(added: list[dict[str, Any]], vocabulary: dict[str, int]) -> None:
    """DeepSeek adds `ü` as a token, which llguidance would read as the byte that `ü` spells."""
    letter_of = {byte[0]: letter for letter, byte in byte_alphabet().items()}
    letters = set(letter_of.values())
    for token in list(added):
        text = token["content"]
        if is_tag(text, token["special"]) or text.isascii() or not letters.issuperset(text):
            continue
        # Added tokens that the vocabulary lacks are numbered anew when one is taken away.
        vocabulary |= {each["content"]: each["id"] for each in added}
        added.remove(token)
        spelling = "".join(letter_of[byte] for byte in text.encode())
        # The added token always wins when text is encoded, so the model has not seen its twin.
        if (twin := vocabulary.get(spelling)) is not None:
            vocabulary[_unspellable(twin)] = twin
        vocabulary[spelling] = vocabulary.pop(text)


def _unspellable(name: object) -> str:
    return f"<\uffff{name}>"
