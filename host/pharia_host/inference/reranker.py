"""A cross-encoder, which scores a query and a text together."""

import asyncio
import math
from dataclasses import dataclass
from functools import partial

from pharia_skill.csi.inference import TokenUsage
from pharia_skill.csi.inference.types import Reranking, RerankRequest

from ..caller import Caller
from ..engine.client import Engine
from ..engine.jobs import ModelInfo, ModelSpec, Read
from ..tasks import run_all
from .checkpoints import BadModel, ModelFiles
from .encoder_input import EncoderInput, Tokens, pieces, windows
from .model import Model

# Each text under way holds its windows, and the engine takes only so many in a step.
_TEXTS_AT_ONCE = 64


@dataclass(frozen=True)
class ScoreRecipe:
    """As in sentence-transformers, a score is a sigmoid unless the checkpoint says otherwise."""

    input: EncoderInput
    sigmoid: bool
    token_types: bool


def read_score_recipe(files: ModelFiles) -> ScoreRecipe:
    config = files.table("config.json")
    activation = (
        files.table("config_sentence_transformers.json", required=False).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    if len(config.get("id2label") or "1") != 1:
        raise BadModel(f"'{files.source}' gives several scores, and a reranker must give one.")
    if activation not in ("Sigmoid", "Identity"):
        raise BadModel(f"'{files.source}' scores by {activation}, which is not supported.")
    for module in files.json("modules.json") if files.has("modules.json") else ():
        if (kind := module["type"].rpartition(".")[2]) != "Transformer" or module["path"]:
            raise BadModel(f"'{files.source}' scores by the module {kind}, which is not supported.")
    input = EncoderInput.read(files, "sequence-classification")
    pairs = [("a", "a"), ("a", "b"), ("b", "a")]
    if input.template and len({tuple(input.encode(pair).ids) for pair in pairs}) < len(pairs):
        raise BadModel(
            f"The chat template of '{files.source}' does not show the roles `query` and "
            "`document`. Write the reranker's prompt into its chat_template.jinja."
        )
    return ScoreRecipe(input, activation == "Sigmoid", config.get("type_vocab_size", 0) > 1)


class Reranker(Model):
    """Its hidden states would pass for embeddings, but their distances mean nothing."""

    purpose = (
        "a reranker (a cross-encoder), for csi.rerank and /v1/rerank. "
        "Embeddings come from a model such as sentence-transformers/all-MiniLM-L6-v2"
    )

    def __init__(
        self, engine: Engine, spec: ModelSpec, info: ModelInfo, recipe: ScoreRecipe
    ) -> None:
        self._engine, self._name, self._recipe = engine, spec.name, recipe
        self._limit = int(min(recipe.input.lengths[None], info.context_length))

    async def rerank(self, request: RerankRequest, caller: Caller) -> Reranking:
        """A long text gets its best window's score, and a long query the mean of its windows'."""
        queries = await asyncio.to_thread(self._query_windows, request.query)
        spent = 0

        async def best(query: str, text: str) -> float:
            nonlocal spent
            found = -math.inf
            for piece in pieces(text, self._limit):
                pairs = await asyncio.to_thread(self._pairs, query, piece)
                spent += sum(len(pair.ids) for pair in pairs)
                found = max(*await run_all(self._score(pair, caller) for pair in pairs), found)
            return found

        async def score(text: str) -> float:
            return sum([await best(query, text) for query in queries]) / len(queries)

        scores = await run_all(map(score, request.texts), _TEXTS_AT_ONCE)
        return Reranking(scores, TokenUsage(spent, 0))

    def _query_windows(self, query: str) -> list[str]:
        """The query whole, unless it would leave the text less than a quarter of the room."""
        frame = len(self._encode("", "").ids)
        limit = frame + (self._limit - frame) * 3 // 4
        return [text for text, _ in windows(query, partial(self._encode, text=""), limit)]

    def _pairs(self, query: str, text: str) -> list[Tokens]:
        return [pair for _, pair in windows(text, partial(self._encode, query), self._limit)]

    def _encode(self, query: str, text: str) -> Tokens:
        return self._recipe.input.encode([query, text])

    async def _score(self, pair: Tokens, caller: Caller) -> float:
        types = pair.types if self._recipe.token_types else None
        job = Read(self._name, pair.ids, [0], caller, types)
        logit = float((await self._engine.read(job)).item())
        return (1 + math.tanh(logit / 2)) / 2 if self._recipe.sigmoid else logit
