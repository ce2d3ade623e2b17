"""Texts to the tokens of an embedder or a reranker, as its sentence-transformers files prescribe.

A text that the model cannot read at once is cut into windows, so that none of it is left out.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

from ..errors import InvalidRequest
from ..formats.template import ChatTemplate
from ..text.tokenizer import PIECE_LENGTH, Tokenizer
from .checkpoints import BadModel, ModelFiles

TextKind = Literal["query", "document"] | None
"""What a text is for. With `None`, it gets the checkpoint's default prompt."""

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_USUAL_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
_HARMLESS = {"model_max_length", "padding_side", "trust_remote_code", "use_cache"}


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]


def read_prompts(files: ModelFiles) -> dict[TextKind, str]:
    usage = files.table("config_sentence_transformers.json", required=False)
    named = usage.get("prompts") or {}

    def first(names: Iterable[str | None]) -> str:
        return next(filter(None, map(named.get, names)), "")

    return {
        None: first([usage.get("default_prompt_name")]),
        "query": first(_PROMPT_NAMES["query"]),
        "document": first(_PROMPT_NAMES["document"]),
    }


@dataclass(frozen=True)
class EncoderInput:
    """`in_parts` says that the template takes a message's content as a list. All of it blocks."""

    tokenizer: Tokenizer
    prompts: Mapping[TextKind, str]
    lengths: Mapping[TextKind, float]
    lower_case: bool
    template: ChatTemplate | None
    template_options: Mapping[str, Any]
    in_parts: bool

    @classmethod
    def read(cls, files: ModelFiles, task: str) -> Self:
        """Refuses whatever would change the model's numbers and is not applied here."""
        config = files.table("sentence_bert_config.json", required=False)
        tokenizer = Tokenizer(files.folder)
        modalities = config.get("modality_config") or {}
        processing = dict(config.get("processing_kwargs") or {})
        options = {"add_generation_prompt": False} | processing.pop("chat_template", {})
        text = dict(processing.get("text") or {})
        loading = config.get("processor_kwargs") or config.get("tokenizer_args") or {}
        longest = (
            text.pop("max_length", None)
            or options.pop("max_length", None)
            or loading.get("model_max_length")
            or config.get("max_seq_length")
            or files.table("tokenizer_config.json", required=False).get("model_max_length")
            or math.inf
        )
        output = (modalities.get("message") or modalities.get("text") or {}).get
        unsupported = {
            "transformer_task": config.get("transformer_task", task) != task,
            "modality_config": output("method", "forward") != "forward"
            or output("method_output_name", _USUAL_OUTPUTS[task]) != _USUAL_OUTPUTS[task],
            "processing_kwargs": {*text, *processing.get("common", ())} - {"padding", "truncation"},
            "processor_kwargs": loading.keys() - _HARMLESS,
            "query_expansion": config.get("query_expansion"),
        } | {
            key: set(config.get(key) or ()) - _HARMLESS for key in ("config_args", "config_kwargs")
        }
        if key := next(filter(unsupported.get, unsupported), None):
            raise BadModel(
                f"'{files.source}' sets `{key}` in sentence_bert_config.json to what is not "
                "supported. Serve it on a remote server."
            )
        # A checkpoint from before these settings may have a template that it never used.
        templated = "message" in modalities or not files.has("modules.json")
        return cls(
            tokenizer,
            read_prompts(files),
            {
                None: longest,
                "query": config.get("query_length") or longest,
                "document": config.get("document_length") or longest,
            },
            bool(config.get("do_lower_case")),
            ChatTemplate.find(files.folder, tokenizer.named) if templated else None,
            options,
            output("format") == "structured",
        )

    def encode(self, texts: Sequence[str], kind: TextKind = None) -> Tokens:
        """One text to embed, or a query and a document to score, with all that frames them."""
        prompt = self.prompts[kind]
        if self.lower_case:
            prompt, texts = prompt.lower(), [text.lower() for text in texts]
        if self.template is None:
            first = prompt + texts[0]
            given = (first, texts[1]) if len(texts) > 1 else first
            (encoding,) = self.tokenizer.raw.encode_batch_fast([given])
            return Tokens(encoding.ids, encoding.type_ids)
        roles = ("query", "document") if len(texts) > 1 else ("user",)
        turns = [("system", prompt)] if prompt else []
        turns += zip(roles, map(self.tokenizer.quote, texts), strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.in_parts else text}
            for role, text in turns
        ]
        options = {"task": kind, **self.template_options} if kind else self.template_options
        ids = self.tokenizer.encode(self.template.render(messages, **options))
        return Tokens(ids, [0] * len(ids))

    def prompt_length(self, kind: TextKind) -> int:
        """How many tokens at the start are the prompt's. A template's prompt is not told apart."""
        if self.template or not self.prompts[kind]:
            return 0
        ids = self.encode([""], kind).ids
        return len(ids) - (ids[-1] in self.tokenizer.special)


def windows(text: str, encode: Callable[[str], Tokens], limit: int) -> Iterator[tuple[str, Tokens]]:
    """Stretches of about equal length, of which each has at most `limit` tokens once framed."""
    tokens = encode(text)
    if len(tokens.ids) <= limit:
        yield text, tokens
        return
    frame = len(encode("").ids)
    if frame >= limit or len(text) < 2:
        raise InvalidRequest(f"The model's prompt leaves no room for text in its {limit} tokens.")
    # With some to spare, since the tokens are not spread evenly.
    for part in split(text, math.ceil(1.1 * (len(tokens.ids) - frame) / (limit - frame))):
        yield from windows(part, encode, limit)


def pieces(text: str, limit: int) -> Iterator[str]:
    """A huge text in parts that are safe to tokenize. No text that fits `limit` is cut."""
    return split(text, math.ceil(len(text) / max(PIECE_LENGTH, 16 * limit)))


def split(text: str, count: int) -> Iterator[str]:
    """Into `count` parts, at a space or a line break where one is near."""
    count = max(1, min(count, len(text)))
    reach = len(text) // count // 4
    cuts = [0]
    for end in (len(text) * number // count for number in range(1, count)):
        gap = max(text.rfind(space, end - reach, end + 1) for space in " \n")
        cuts.append(gap if gap > cuts[-1] else end)
    return (text[start:end] for start, end in pairwise([*cuts, len(text)]))
