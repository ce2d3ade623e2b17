"""Embeds documents and queries by one index's settings."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pharia_skill.csi.document_index import Document, Text
from pharia_skill.csi.inference import EmbeddingRequest

from ..caller import Caller
from ..config.models import embedding_alias
from ..config.settings import IndexSettings, Settings
from ..errors import Conflict, Unavailable
from ..inference.embedding import SAME
from ..inference.encoder_input import TextKind
from ..inference.service import Inference
from .entries import Embedded, IndexRecipe, Vectors
from .passages import passages_of

# One vector blurs a longer text, even if the model can read it.
_USUAL_TOKENS = 256
_TEXTS_AT_ONCE = 32


class Embedder:
    def __init__(self, name: str, settings: Settings, inference: Inference) -> None:
        self._name = name
        self._index = settings.indexes.get(name) or IndexSettings()
        self._model = embedding_alias(self._index.model)
        self._alias = settings.models.get(self._model)
        self._inference = inference

    def recipe(self) -> IndexRecipe:
        """It names what the alias stands for, since an alias can be pointed elsewhere."""
        source = self._inference.source(self._model)
        if (folder := Path(source).expanduser()).is_dir():
            source = str(folder.resolve())
        if self._alias and self._alias.revision:
            source += f"@{self._alias.revision}"
        return IndexRecipe(source, self._index.max_tokens, self._index.overlap)

    async def full_recipe(self) -> IndexRecipe:
        """With the fingerprint, for which the model must be loaded."""
        fingerprint = await self._inference.embedding_fingerprint(self._model)
        return dataclasses.replace(self.recipe(), fingerprint=fingerprint)

    async def reproduces(self, chunks: Sequence[tuple[str, Vectors]], caller: Caller) -> bool:
        """Whether these stored vectors are what their texts would get now."""
        vectors = await self._vectors([text for text, _ in chunks], caller, "document")
        return all(
            now.shape == then.shape
            and now @ then >= SAME * np.linalg.norm(now) * np.linalg.norm(then)
            for now, (_, then) in zip(vectors, chunks, strict=True)
        )

    async def query(self, text: str, caller: Caller) -> Vectors:
        vector: Vectors = (await self._vectors([text], caller, "query"))[0]
        return vector

    async def documents(self, documents: Sequence[Document], caller: Caller) -> list[Embedded]:
        size = await self._chunk_size()
        chunker = await self._inference.chunker(self._model)
        texts = (item for one in documents for item in one.contents if isinstance(item, Text))
        length, overlap = sum(len(item.text) for item in texts), self._index.overlap
        cut = await chunker.cut(passages_of, documents, length, size, overlap, caller)
        contents = [passage.content for passages in cut for passage in passages]
        vectors = await self._vectors(contents, caller, "document")
        parts = np.split(vectors, np.cumsum([len(passages) for passages in cut])[:-1])
        recipe = await self.full_recipe()
        return [Embedded(recipe, *pair) for pair in zip(cut, parts, strict=True)]

    async def _chunk_size(self) -> int:
        window = await self._inference.embedding_window(self._model)
        beside_prompt = await self._inference.embedding_window(self._model, "document")
        size = self._index.max_tokens or min(beside_prompt, _USUAL_TOKENS)
        if size > window:
            raise Conflict(
                f"indexes.{self._name}.max-tokens is {size}, but the model '{self._model}' reads "
                f"only {window} tokens at once. "
                f"Set it to {window} or less."
            )
        if self._index.overlap >= size:
            raise Conflict(
                f"indexes.{self._name}.overlap must be less than a chunk's {size} tokens."
            )
        return size

    async def _vectors(self, texts: list[str], caller: Caller, kind: TextKind) -> Vectors:
        parts = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            request = EmbeddingRequest(self._model, texts[start : start + _TEXTS_AT_ONCE])
            embeddings = await self._inference.embed(request, caller, kind)
            parts.append(np.array(embeddings.vectors, "f4"))
        vectors = np.concatenate(parts) if parts else np.empty((0, 0), np.float32)
        if not np.isfinite(vectors).all():
            raise Unavailable(f"The model '{self._model}' gave an embedding that holds NaN.")
        return vectors
