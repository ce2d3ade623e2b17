"""A model on another server, which may also embed, rerank and decide."""

import sys
from functools import partial

import numpy as np

from pharia_skill.csi.decisions import Decision, DecisionRequest
from pharia_skill.csi.inference import EmbeddingRequest, Embeddings, TokenUsage
from pharia_skill.csi.reranking import Reranking, RerankRequest
from pharia_skill.csi.wire.decisions import decode_decision, encode_request

from ..caller import Caller
from ..chat.remote.backend import RemoteBackend
from ..chat.remote.connection import Json
from ..chat.remote.reading import read_usage
from ..tasks import run_all
from .embedding import unit_length
from .model import Model

# A reply is parsed on the event loop, and has thousands of numbers for each text.
_TEXTS_AT_ONCE, _BATCHES_AT_ONCE = 32, 4


class RemoteModel(RemoteBackend, Model):
    purpose = "a remote model, and this needs a local one"

    async def embed(self, request: EmbeddingRequest, caller: Caller) -> Embeddings:
        starts = range(0, len(request.texts), _TEXTS_AT_ONCE)
        batches = (request.texts[start : start + _TEXTS_AT_ONCE] for start in starts)
        parts = await run_all(map(self._embed, batches), _BATCHES_AT_ONCE)
        tokens = sum(part.usage.prompt for part in parts)
        return Embeddings([row for part in parts for row in part.vectors], TokenUsage(tokens, 0))

    async def _embed(self, texts: list[str]) -> Embeddings:
        def read(reply: Json) -> Embeddings:
            by_index = {item["index"]: item["embedding"] for item in reply["data"]}
            rows = np.array([by_index[index] for index in range(len(texts))], np.float32)
            if rows.ndim != 2 or not np.isfinite(rows).all():
                raise ValueError("an embedding is not a list of numbers")
            vectors = [unit_length(row).tolist() for row in rows]
            return Embeddings(vectors, read_usage(reply.get("usage") or {}))

        return await self.connection.ask("embeddings", {"model": self.name, "input": texts}, read)

    def require_vision(self, name: str) -> None:
        """Only the server knows."""

    def embedding_window(self, name: str) -> int:
        """No bound is known, since servers do not tell."""
        return sys.maxsize

    async def rerank(self, request: RerankRequest, caller: Caller) -> Reranking:
        def read(reply: Json) -> Reranking:
            by_index = {item["index"]: item["relevance_score"] for item in reply["results"]}
            scores = [float(by_index[index]) for index in range(len(request.texts))]
            return Reranking(
                scores, TokenUsage((reply.get("usage") or {}).get("total_tokens", 0), 0)
            )

        if not request.texts:
            return Reranking([], TokenUsage(0, 0))
        body = {"model": self.name, "query": request.query, "documents": request.texts}
        return await self.connection.ask("rerank", body, read)

    async def decide(self, request: DecisionRequest, caller: Caller) -> Decision:
        body = {**encode_request(request), "model": self.name}
        return await self.connection.ask("systemone", body, partial(decode_decision, request))
