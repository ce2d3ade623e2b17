"""Builds a tokenizer from a GGUF file's vocabulary. Grammars and chunking need one in the form of
the `tokenizers` library, and it must give the ids that llama.cpp's own gives."""

import ctypes
import itertools
import os
import random
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p
from functools import cached_property
from pathlib import Path

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from .library import api, bind, load_model, metadata

PROBES = (
    "Hello, world! It's 2024-03-15, and we'LL pay $1,299.50 for 1234567 of the McDonald's iPhones.",
    ' {"name": "Müller", "tags": ["a/b", null], "n": -3e-5}\n\n',
    "def f(x):\n\tif x >= 10:\n        return  x ** 2  # ok...\r\n\n  \n/path/to\n",
    "Größe déjà vu, 4 ½ m². Привет, мир! 你好，世界。日本語のテキスト 한국어 مرحبا नमस्ते สวัสดี 🦙🚀",
)

LEAST_AGREEMENT = 0.95
"""On random runs of tokens. The two libraries class a few rare characters differently."""

_SPECIAL = api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN | api.LLAMA_TOKEN_ATTR_UNUSED
_ADDED = _SPECIAL | api.LLAMA_TOKEN_ATTR_USER_DEFINED
_SPACE = "▁"


class _ReadOptions(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("tensors", c_void_p))


class GgufVocabulary:
    """A GGUF file's vocabulary. Reading it checks the architecture, and that the file is whole."""

    def __init__(self, file: Path) -> None:
        params = api.llama_model_default_params()
        params.vocab_only = True
        self._file, self._model = file, load_model(file, params)
        self._vocab = api.llama_model_get_vocab(self._model)
        self.ids = range(api.llama_vocab_n_tokens(self._vocab))
        self.bos: int = api.llama_vocab_bos(self._vocab)
        self.eos: int = api.llama_vocab_eos(self._vocab)
        self.adds_bos: bool = api.llama_vocab_get_add_bos(self._vocab)

    def header(self, key: str) -> str | None:
        return metadata(self._model, key)

    @cached_property
    def pieces(self) -> list[str]:
        texts = (api.llama_vocab_get_text(self._vocab, token) for token in self.ids)
        return [text.decode(errors="replace") for text in texts]

    @cached_property
    def attributes(self) -> list[int]:
        return [api.llama_vocab_get_attr(self._vocab, token) for token in self.ids]

    def scores(self) -> list[float]:
        return [api.llama_vocab_get_score(self._vocab, token) for token in self.ids]

    def stop_tokens(self) -> list[int]:
        return [token for token in self.ids if api.llama_vocab_is_eog(self._vocab, token)]

    def merges(self) -> list[str]:
        """llama.cpp does not give these out, so they come from its reader of the format."""
        read = bind("gguf_init_from_file", c_void_p, c_char_p, _ReadOptions)
        header = read(os.fsencode(self._file), _ReadOptions(True, None))
        key = bind("gguf_find_key", c_int64, c_void_p, c_char_p)(header, b"tokenizer.ggml.merges")
        count = bind("gguf_get_arr_n", c_size_t, c_void_p, c_int64)(header, key) if key >= 0 else 0
        get = bind("gguf_get_arr_str", c_char_p, c_void_p, c_int64, c_size_t)
        merges = [get(header, key, index).decode(errors="replace") for index in range(count)]
        bind("gguf_free", None, c_void_p)(header)
        return merges

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        ids = (api.llama_token * (3 * len(data) + 8))()
        count = api.llama_tokenize(self._vocab, data, len(data), ids, len(ids), False, True)
        return list(ids[:count])

    def decode(self, ids: list[int]) -> str:
        buffer, text = ctypes.create_string_buffer(4096), b""
        for token in ids:
            size = api.llama_token_to_piece(self._vocab, token, buffer, len(buffer), 0, True)
            text += buffer[: max(size, 0)]  # type: ignore[operator]
        return text.decode(errors="ignore")


def build_tokenizer(vocabulary: GgufVocabulary) -> Tokenizer | None:
    """`None` if no tokenizer that we can build agrees with llama.cpp."""
    kind = vocabulary.header("tokenizer.ggml.model")
    if kind not in ("gpt2", "llama", "gemma4"):
        return None
    byte_level = kind == "gpt2" and "Ġ" in vocabulary.pieces
    ids = {piece: token for token, piece in enumerate(vocabulary.pieces)}
    merges = _by_score(vocabulary, ids) if kind == "llama" else _listed(vocabulary, ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=not byte_level))
    tokenizer.add_tokens(_added_tokens(vocabulary))
    if vocabulary.adds_bos and vocabulary.bos >= 0:
        named = {
            "id": "BOS",
            "ids": [vocabulary.bos],
            "tokens": [vocabulary.pieces[vocabulary.bos]],
        }
        tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[named])

    probes, runs = _probes(vocabulary), _random_runs(vocabulary)
    expected = list(map(vocabulary.encode, probes + runs))
    best, most = None, LEAST_AGREEMENT
    for _ in _byte_level(tokenizer, vocabulary) if byte_level else _sentencepiece(tokenizer):
        encodings = tokenizer.encode_batch_fast(probes + runs, add_special_tokens=False)
        same = [encoding.ids == ids for encoding, ids in zip(encodings, expected, strict=True)]
        if all(same[: len(probes)]) and (agreement := sum(same) / len(same)) > most:
            best, most = tokenizer.to_str(), agreement
    return Tokenizer.from_str(best) if best else None


def _byte_level(tokenizer: Tokenizer, vocabulary: GgufVocabulary) -> Iterator[None]:
    """Sets the tokenizer up in each way that it may be meant."""
    tokenizer.decoder = decoders.ByteLevel()
    if vocabulary.header("tokenizer.ggml.normalizer.nfc") == "true":
        tokenizer.normalizer = normalizers.NFC()
    for whole_words, patterns in itertools.product((False, True), _SPLITTINGS.values()):
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.model.ignore_merges = whole_words
        yield


def _sentencepiece(tokenizer: Tokenizer) -> Iterator[None]:
    """A space is put before no text, before the first, or after each special token as well."""
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    escape = normalizers.Replace(" ", _SPACE)
    tokenizer.normalizer, tokenizer.decoder = escape, decoders.Sequence(decoding)
    yield
    tokenizer.decoder = decoders.Sequence([*decoding, decoders.Strip(" ", 1, 0)])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), escape])
    yield
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
    yield


def _listed(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    # The first half may itself be a space.
    halves = ((merge, merge.find(" ", 1)) for merge in vocabulary.merges())
    pairs = ((merge[:at], merge[at + 1 :]) for merge, at in halves)
    return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]


def _by_score(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece lists no merges: it joins the neighbours that make the best piece."""
    scores = vocabulary.scores()
    ordinary = [token for token in vocabulary.ids if not vocabulary.attributes[token] & _SPECIAL]
    ranked = (vocabulary.pieces[token] for token in sorted(ordinary, key=lambda t: -scores[t]))
    pairs = ((piece[:at], piece[at:]) for piece in ranked for at in range(len(piece) - 1, 0, -1))
    return [(a, b) for a, b in pairs if a in ids and b in ids]


def _added_tokens(vocabulary: GgufVocabulary) -> list[AddedToken]:
    return [
        AddedToken(
            piece,
            special=bool(attributes & _SPECIAL),
            lstrip=bool(attributes & api.LLAMA_TOKEN_ATTR_LSTRIP),
            rstrip=bool(attributes & api.LLAMA_TOKEN_ATTR_RSTRIP),
            normalized=False,
        )
        for piece, attributes in zip(vocabulary.pieces, vocabulary.attributes, strict=True)
        if attributes & _ADDED
    ]


def _probes(vocabulary: GgufVocabulary) -> list[str]:
    """What follows a special token is a case of its own."""
    ends = [vocabulary.pieces[token] for token in vocabulary.stop_tokens()[:4]]
    return [*PROBES, *(f"Yes.{end}\nuser{end} and so{end}on" for end in ends)]


def _random_runs(vocabulary: GgufVocabulary) -> list[str]:
    """Made of the vocabulary's own tokens, they show differences that no fixed text would."""
    ordinary = [token for token in vocabulary.ids if not vocabulary.attributes[token] & _ADDED]
    chance = random.Random(0)
    return [vocabulary.decode(chance.choices(ordinary, k=8)) for _ in range(600)]


# The ways in which byte-level tokenizers cut a text into words. A GGUF file has only a name for its
# way, and most new models bring a new name. The ways are few, so the right one is found by trying.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _gpt4(number: str, letter: str = r"\p{L}", breaks: str = r"[\r\n]*") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+{breaks}|{_SPACES}"


def _by_case(number: str, ending: str = "", *, apart: str = "", breaks: str = r"[\r\n/]*") -> str:
    upper, lower = (
        rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{apart}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+{breaks}|{_SPACES}"


_SPLITTINGS: dict[str, tuple[str, ...]] = {
    "Llama 3, GLM": (_gpt4(_DIGITS),),
    "Qwen2": (_gpt4(_DIGIT),),
    "Qwen3.5": (_gpt4(_DIGIT, r"\p{L}\p{M}"),),
    "Seed": (_gpt4(_DIGIT, breaks=""),),
    "GPT-2": (_GPT2,),
    "SmolLM, StarCoder, Command R": (_DIGIT, _GPT2),
    "gpt-oss, Llama 4, MiniMax": (_by_case(_DIGITS, f"{_CONTRACTION}?"),),
    "Aya": (r"\d{1,3}(?=(?:\d{3})*\b)", _by_case(_DIGITS, f"{_CONTRACTION}?")),
    "Mistral's Tekken": (_by_case(_DIGIT),),
    "Kimi": (
        r"\p{Han}+|"
        + _by_case(_DIGITS, f"{_CONTRACTION}?", apart=r"&&[^\p{Han}]", breaks=r"[\r\n]*"),
    ),
    "DeepSeek V3": (
        _DIGITS,
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
        r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
    ),
    "DeepSeek LLM": (
        r"[\r\n]",
        r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+\z",
        _HAN_AND_HANGUL,
        r"\p{N}+",
    ),
    "DeepSeek Coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, _DIGIT),
    "Falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "llama.cpp's default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
}
