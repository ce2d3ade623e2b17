"""Texts to vectors, as the checkpoint's sentence-transformers files prescribe, and the
fingerprint that tells one embedder from another."""

import asyncio
import base64
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pharia_skill.csi.inference import EmbeddingRequest, Embeddings, TokenUsage

from ..caller import Caller
from ..engine.client import Engine
from ..engine.jobs import ModelInfo, ModelSpec, Read
from ..errors import InvalidRequest
from ..tasks import run_all
from ..text.tokenizer import PIECE_LENGTH
from .checkpoints import BadModel, Floats, ModelFiles, read_tensors
from .encoder_input import EncoderInput, TextKind, pieces, windows
from .model import Model

_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The rows to read, of those that are pooled. `None` has the engine take the mean of all.
_POSITIONS: dict[str, Callable[[range], list[int] | None]] = {
    "mean": lambda pooled: list(pooled) if pooled.start else None,
    "cls": lambda pooled: [pooled[0]],
    "lasttoken": lambda pooled: [pooled[-1]],
    "max": list,
}
_VECTOR = "sentence_embedding"
# The next batch is tokenized while one is read.
_BATCHES_AT_ONCE = 2

SAME = 0.998
"""The least cosine between two vectors of one text, on any devices and in any precision."""

# Indexes store fingerprints, so a change to the texts or their number needs a new version.
PROBES: dict[TextKind, str] = {
    None: "Invoice 4711 is due on 3 March.",
    "query": "When does the last ferry leave?",
    "document": "Die Brücke bleibt gesperrt.",
}
_FINGERPRINT_VERSION = 1
_KEPT_DIMENSIONS = 384


@dataclass(frozen=True)
class _Dense:
    """`residual` projects the input, which is then added to the output."""

    weight: Floats
    bias: Floats | float
    tanh: bool
    residual: Callable[[Floats], Floats] | None

    def __call__(self, vector: Floats) -> Floats:
        output: Floats = self.weight @ vector + self.bias
        output = np.tanh(output) if self.tanh else output
        return output + self.residual(vector) if self.residual else output


@dataclass(frozen=True)
class EmbeddingRecipe:
    """How a text becomes a vector. A bare encoder gets the mean of its hidden states."""

    input: EncoderInput
    pooling: str
    pools_prompt: bool
    layers: tuple[Callable[[Floats], Floats], ...]
    dimensions: int | None


def read_recipe(files: ModelFiles) -> EmbeddingRecipe:
    pooling, pools_prompt = "mean", True
    layers: list[Callable[[Floats], Floats]] = []
    for module in files.json("modules.json") if files.has("modules.json") else ():
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        config = files.table(f"{folder}/config.json", required=kind == "Pooling") if folder else {}
        if {config.get(f"module_{end}_name") for end in ("input", "output")} - {None, _VECTOR}:
            raise BadModel(f"{folder} of '{files.source}' does not work on the text's one vector.")
        if kind == "Pooling":
            pooling, pools_prompt = _pooling(files, config), config.get("include_prompt", True)
        elif kind == "Dense":
            layers.append(_dense(files, folder, config))
        elif kind == "Normalize":
            layers.append(unit_length)
        elif kind != "Transformer" or folder:
            raise BadModel(f"'{files.source}' needs the module {kind}, which is not supported.")
    usage = files.table("config_sentence_transformers.json", required=False)
    input = EncoderInput.read(files, "feature-extraction")
    return EmbeddingRecipe(input, pooling, pools_prompt, tuple(layers), usage.get("truncate_dim"))


def _pooling(files: ModelFiles, config: dict[str, Any]) -> str:
    named = config.get("pooling_mode") or [m for f, m in _POOLING_FLAGS.items() if config.get(f)]
    mode = named if isinstance(named, str) else "+".join(named)
    if mode not in _POSITIONS:
        raise BadModel(f"'{files.source}' pools by '{mode}'. Supported: {', '.join(_POSITIONS)}.")
    return mode


def _dense(files: ModelFiles, folder: str, config: dict[str, Any]) -> _Dense:
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Tanh", "Identity"):
        raise BadModel(f"{folder} of '{files.source}' uses {activation}, which is not supported.")
    tensors = read_tensors(files, f"{folder}/model.safetensors")
    weight, bias = tensors["linear.weight"], tensors.get("linear.bias", 0.0)
    residual: Callable[[Floats], Floats] | None = None
    if config.get("use_residual"):
        is_square = weight.shape[0] == weight.shape[1]
        residual = np.asarray if is_square else tensors["residual.weight"].dot
    return _Dense(weight, bias, activation == "Tanh", residual)


def unit_length(vector: Floats) -> Floats:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


class EmbeddingModel(Model):
    purpose = "an embedding model, for csi.embed and /v1/embeddings"

    def __init__(
        self, engine: Engine, spec: ModelSpec, info: ModelInfo, recipe: EmbeddingRecipe
    ) -> None:
        self._engine, self._name, self._recipe = engine, spec.name, recipe
        input = recipe.input
        self._limits = {k: int(min(n, info.context_length)) for k, n in input.lengths.items()}
        self._frames = {kind: len(input.encode([""], kind).ids) for kind in input.prompts}
        self._unpooled = {
            k: 0 if recipe.pools_prompt else input.prompt_length(k) for k in input.prompts
        }

    async def embed(
        self, request: EmbeddingRequest, caller: Caller, kind: TextKind = None
    ) -> Embeddings:
        """A long text gets the mean of its windows' vectors, each weighted by its tokens."""
        sums: dict[int, Floats] = {}

        async def read(batch: list[tuple[int, str]]) -> int:
            found = await asyncio.to_thread(self._windows, batch, kind)
            vectors = await run_all(self._vector(ids, kind, caller) for _, ids in found)
            for (number, ids), vector in zip(found, vectors, strict=True):
                weight = max(len(ids) - self._frames[kind], 1)
                sums[number] = sums.get(number, 0) + weight * vector
            return sum(len(ids) for _, ids in found)

        tokens = await run_all(map(read, self._batches(request.texts, kind)), _BATCHES_AT_ONCE)
        if empty := [number for number in range(len(request.texts)) if number not in sums]:
            raise InvalidRequest(f"Text {empty[0]} is empty, so it has no embedding.")
        vectors = [unit_length(sums[number]).tolist() for number in range(len(sums))]
        return Embeddings(vectors, TokenUsage(sum(tokens), 0))

    def embedding_window(self, name: str, kind: TextKind = None) -> int:
        return self._limits[kind] - self._frames[kind]

    def _batches(self, texts: list[str], kind: TextKind) -> Iterator[list[tuple[int, str]]]:
        """As much as is tokenized at a time, each piece with the number of its text."""
        batch, length = [], 0
        for number, text in enumerate(texts):
            for piece in pieces(text, self._limits[kind]):
                batch.append((number, piece))
                length += len(piece) + 1
                if length >= PIECE_LENGTH:
                    yield batch
                    batch, length = [], 0
        yield batch

    def _windows(self, batch: list[tuple[int, str]], kind: TextKind) -> list[tuple[int, list[int]]]:
        encode, limit = self._recipe.input.encode, self._limits[kind]
        return [
            (number, tokens.ids)
            for number, piece in batch
            for _, tokens in windows(piece, lambda text: encode([text], kind), limit)
            if tokens.ids
        ]

    async def _vector(self, tokens: list[int], kind: TextKind, caller: Caller) -> Floats:
        recipe = self._recipe
        # A short text may have merged with the prompt's last token.
        first = min(self._unpooled[kind], len(tokens) - 1)
        positions = _POSITIONS[recipe.pooling](range(first, len(tokens)))
        states = np.atleast_2d(await self._engine.read(Read(self._name, tokens, positions, caller)))
        vector: Floats = states.max(axis=0) if recipe.pooling == "max" else states.mean(axis=0)
        for layer in recipe.layers:
            vector = layer(vector)
        return unit_length(vector[: recipe.dimensions])


def fingerprint_of(vectors: Sequence[Sequence[float]]) -> str:
    """From an embedder's vectors of `PROBES`, so it covers weights, prompts and remote models."""
    rows = np.array(vectors, "<f2")
    kept = base64.b64encode(rows[:, :_KEPT_DIMENSIONS].tobytes()).decode()
    return f"{_FINGERPRINT_VERSION}:{rows.shape[1]}:{kept}"


def same_embedder(first: str, second: str) -> bool:
    (shape, _, one), (other_shape, _, other) = first.rpartition(":"), second.rpartition(":")
    if shape != other_shape or len(one) != len(other):
        return False
    a, b = (
        np.frombuffer(base64.b64decode(text), "<f2").astype(float).reshape(len(PROBES), -1)
        for text in (one, other)
    )
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return bool(((a * b).sum(axis=1) >= SAME * lengths).all())
