"""A checkpoint's tokenizer, without transformers and so without torch."""

import json
import re
import secrets
from collections.abc import Collection
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers

from ..constraints.lark import prefix_tree
from ..errors import InvalidRequest, Unavailable

# Tokenizing takes about a hundred bytes of memory for each character.
PIECE_LENGTH = 1 << 16
# Cutting a text can change the tokens next to the cut, but not this many.
CUT_SLACK = 32
# Only endless blanks or rules come near it.
_MOST_CHARACTERS_PER_TOKEN = 32
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Text to ids, and each id to its true bytes.

    A *marker* is a special or added token. Its spelling becomes that token in `encode`, but stays
    text in `encode_plain` and wherever it went through `quote`. Encoding blocks, without the GIL.
    """

    def __init__(self, folder: Path) -> None:
        self.raw = load_tokenizer(folder)
        self._added = self.raw.get_added_tokens_decoder()
        decoder = self.raw.decoder.__getstate__().decode() if self.raw.decoder else ""
        spaced = decodes_spaces(decoder)
        self._added_text = {
            id: added_text(token.content, token.special, spaced)
            for id, token in self._added.items()
        }
        # Some vocabularies add runs of whitespace, which are ordinary text.
        self.markers = {t.content: i for i, t in self._added.items() if self._added_text[i].strip()}
        self.named = read_named_tokens(folder)
        self.special = frozenset(id for id, token in self._added.items() if token.special)
        self.stop_tokens = self._read_stop_tokens(folder)

        self._byte_of = byte_alphabet() if '"ByteLevel"' in decoder else None
        self.pads_first_word = '"Strip"' in decoder or (
            '"Metaspace"' in decoder and '"never"' not in decoder
        )
        self._quote = secrets.token_hex(8)
        self._spelling = re.compile(
            prefix_tree(self.markers, re.escape) if self.markers else "(?!)"
        )

    @property
    def stop_markers(self) -> list[str]:
        return [text for text, id in self.markers.items() if id in self.stop_tokens]

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """`framed` adds what the model expects around a bare text, such as its BOS token."""
        if self._quote in text:
            return self._encode_quoted(text)
        bos = self.named.get("bos_token")
        return _ids(self.raw, text, framed and not (bos and text.startswith(bos)))

    def encode_plain(self, text: str) -> list[int]:
        return self.encode(self.quote(text))

    def encode_onward(self, text: str) -> list[int]:
        """Plain text in the middle of a reply, where no first word is padded with a space."""
        if not self.pads_first_word:
            return self.encode_plain(text)
        ids = self.encode_plain("\n" + text)
        return ids[next(at for at, id in enumerate(ids, 1) if b"\n" in self.token_bytes(id)) :]

    def overflows(self, text: str, limit: int) -> bool:
        """Whether a text plainly has more than `limit` tokens. It never tokenizes much at once."""
        text = text.replace(self._quote, "")
        # An ordinary prompt is not worth tokenizing twice.
        if len(text) <= max(PIECE_LENGTH, 4 * limit):
            return False
        if len(text) > PIECE_LENGTH + _MOST_CHARACTERS_PER_TOKEN * limit:
            return True
        starts = range(0, len(text), PIECE_LENGTH)
        counts = (len(_ids(self.raw, text[at : at + PIECE_LENGTH], False)) for at in starts)
        return any(total > limit for total in accumulate(count - CUT_SLACK for count in counts))

    def quote(self, text: str, keep: Collection[str] = ()) -> str:
        """Flag the markers in `text`, so that they stay text in any prompt made from it."""
        return self._spelling.sub(
            lambda found: self._quote * (found[0] not in keep) + found[0], text
        )

    def token_bytes(self, token: int) -> bytes:
        """Empty for the ids with which a model pads its vocabulary."""
        if token in self._added:
            return self._added_text[token].encode()
        piece: str = self.raw.id_to_token(token) or ""
        if self._byte_of is not None:
            return b"".join(self._byte_of.get(char) or char.encode() for char in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def _encode_quoted(self, text: str) -> list[int]:
        """Swap the real markers for secret names, under which alone `_renamed` knows them."""
        renamed, true_ids = self._renamed
        swapped = re.sub(
            f"({self._quote})?({self._spelling.pattern})",
            lambda found: found[2] if found[1] else self._secret_name(self.markers[found[2]]),
            text,
        )
        ids: list[int] = []
        for id in _ids(renamed, swapped.replace(self._quote, ""), False):
            if id in true_ids:
                ids.append(true_ids[id])
            elif id in self._added and self._added[id].content in self.markers:
                # A sentencepiece model lists its markers among the ordinary pieces too.
                pieces = map(renamed.model.tokenize, self._added[id].content)
                ids += [token.id for piece in pieces for token in piece]
            else:
                ids.append(id)
        return ids

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The same model under other added tokens, and the true id of each of those."""
        renamed = tokenizers.Tokenizer(self.raw.model)
        if self.raw.normalizer:
            renamed.normalizer = self.raw.normalizer
        if self.raw.pre_tokenizer:
            renamed.pre_tokenizer = self.raw.pre_tokenizer
        names = {
            id: self._secret_name(id) if token.content in self.markers else token.content
            for id, token in self._added.items()
        }
        renamed.add_tokens(
            [
                tokenizers.AddedToken(names[id], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for id, t in self._added.items()
            ]
        )
        added = renamed.get_added_tokens_decoder()
        new_ids = {token.content: id for id, token in added.items()}
        return renamed, {new_ids[name]: id for id, name in names.items()}

    def _secret_name(self, token: int) -> str:
        return f"<{self._quote[::-1]}:{token}>"

    def _read_stop_tokens(self, folder: Path) -> frozenset[int]:
        model = read_config(folder, "config.json")
        listed = read_config(folder, "generation_config.json").get("eos_token_id")
        if listed is None:
            listed = (model.get("text_config") or {}).get("eos_token_id", model.get("eos_token_id"))
        ids = listed if isinstance(listed, list) else [listed]
        ids.append(self.raw.token_to_id(self.named.get("eos_token", "")))
        return frozenset(id for id in ids if isinstance(id, int) and id >= 0)


def load_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    """Without the truncation and padding that its file may ask for."""
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The library raises no narrower type.
        raise Unavailable(f"tokenizer.json in {folder} cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def decodes_spaces(decoder: str) -> bool:
    """Whether a decoder, given as JSON, turns sentencepiece's `▁` into a space."""
    return "▁" in decoder


def added_text(spelling: str, special: bool, spaced: bool) -> str:
    """What an added token stands for. Gemma's tokens for indentation are runs of `▁`."""
    return spelling.replace("▁", " ") if spaced and not is_tag(spelling, special) else spelling


def is_tag(spelling: str, special: bool) -> bool:
    return special or (spelling.startswith("<") and spelling.endswith(">"))


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """One of a checkpoint's JSON files; empty if it has none of that name."""
    try:
        return dict(json.loads((folder / name).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise Unavailable(f"{folder / name} is no JSON object: {error}") from error


def _ids(tokenizer: tokenizers.Tokenizer, text: str, framed: bool) -> list[int]:
    check_text("The text", text)
    # Only the batch form releases the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids)


def read_named_tokens(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which chat templates use."""
    config = read_config(folder, "special_tokens_map.json")
    config |= read_config(folder, "tokenizer_config.json")
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    spelled = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    return {key: value for key, value in spelled.items() if isinstance(value, str)}


def byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the rest from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(0x100) if byte not in visible]
    letters = {byte: byte for byte in visible} | dict(enumerate(hidden, 0x100))
    return {chr(letter): bytes([byte]) for letter, byte in letters.items()}


def check_text(where: str, text: str) -> None:
    """Refuse a lone surrogate, which has no UTF-8. `where` names the text in the error."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"{where} holds half of a surrogate pair (U+{ord(text[error.start]):04X}) at character "
            f"{error.start}, which is not text. It may have been cut in the middle of an emoji."
        ) from None
