"""A Decision 2.0 checkpoint, whose head gives each option a probability in one forward pass."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import PurePosixPath
from typing import Annotated, Literal, TypeVar

import numpy as np
from pydantic import AliasPath, BaseModel, Field, FiniteFloat, PositiveInt, ValidationError

from pharia_skill.csi.decisions import MAX_OPTIONS, Decision, DecisionRequest, Question
from pharia_skill.csi.errors import field_path
from pharia_skill.csi.wire.decisions import as_text, question_type

from ..caller import Caller
from ..engine.client import Engine
from ..engine.jobs import ModelInfo, ModelSpec, Read
from ..errors import InvalidRequest
from ..text.tokenizer import Tokenizer
from .checkpoints import BadModel, Floats, ModelFiles, read_tensors
from .decisions import OptionProbabilities, QuestionRequest, decide_each, softmax
from .model import Model

_erf = np.vectorize(math.erf, otypes=[np.float32])

_HEAD = "decision_head.safetensors"
_MANIFEST = "MODEL_MANIFEST.json"
_SCORE_BIAS = "score_bias.json"
_File = TypeVar("_File", bound=BaseModel)
_SUFFIX = "\n\nSelect the single option best supported by the context and instructions.\nDecision:"


@dataclass(frozen=True)
class Head:
    """One bilinear term and one MLP term, shared by all options and all types of question."""

    tensors: Mapping[str, Floats]

    def logits(self, options: Floats, query: Floats) -> Floats:
        options, query = self._norm("candidate", options), self._norm("query", query)
        keys = self._linear("key", options)
        bilinear = keys @ self._linear("query", query) / math.sqrt(keys.shape[-1])
        inner = self._linear("candidate_mlp", options) + self._linear("query_mlp", query)
        gelu = inner / 2 * (1 + _erf(inner / math.sqrt(2)))
        logits: Floats = bilinear + self._linear("scalar", gelu)[:, 0]
        return logits

    def _linear(self, name: str, rows: Floats) -> Floats:
        return rows @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def _norm(self, name: str, rows: Floats) -> Floats:
        centred = rows - rows.mean(axis=-1, keepdims=True)
        scaled: Floats = centred / np.sqrt(rows.var(axis=-1, keepdims=True) + 1e-5)
        return scaled * self.tensors[f"{name}_norm.weight"] + self.tensors[f"{name}_norm.bias"]


@dataclass(frozen=True)
class Calibration:
    """`offsets` are for scores, by their number of levels. `temperatures` are by question type."""

    offsets: Mapping[int, Sequence[float]]
    temperatures: Mapping[str, float]

    def probabilities(self, kind: str, logits: Sequence[float]) -> list[float]:
        offsets = self.offsets.get(len(logits), 0) if kind == "score" else 0
        return softmax((np.add(logits, offsets) / self.temperatures.get(kind, 1)).tolist())


@dataclass(frozen=True)
class Package:
    """`backbone` is the subfolder that holds the bare Qwen3 model."""

    backbone: str
    head: Head
    calibration: Calibration
    max_options: int
    max_tokens: int | None


class DecisionModel(Model):
    purpose = (
        "a decision model: it writes no text, and gives the probabilities of options "
        "through csi.decide and /v1/systemone"
    )

    def __init__(
        self,
        engine: Engine,
        spec: ModelSpec,
        info: ModelInfo,
        tokenizer: Tokenizer,
        package: Package,
    ) -> None:
        self._engine, self._name, self._package = engine, spec.name, package
        self._max_tokens = min(package.max_tokens or info.context_length, info.context_length)
        self._tokenizer = tokenizer

    async def decide(self, request: DecisionRequest, caller: Caller) -> Decision:
        return await decide_each(request, caller, self._rate_options)

    async def _rate_options(self, asked: QuestionRequest) -> OptionProbabilities:
        job = await asyncio.to_thread(self._job, asked)
        states = await self._engine.read(job)
        logits = await asyncio.to_thread(self._package.head.logits, states[:-1], states[-1])
        kind, calibration = question_type(asked.question), self._package.calibration
        return OptionProbabilities(
            calibration.probabilities(kind, logits.tolist()), len(job.tokens)
        )

    def _job(self, asked: QuestionRequest) -> Read:
        """Each option is read at the last token of its piece, and the query at the very last."""
        if (options := len(asked.question.criteria)) > self._package.max_options:
            raise InvalidRequest(
                f"It has {options} options, but model '{asked.model}' "
                f"takes at most {self._package.max_options}."
            )
        texts = _prompt_pieces(asked.state, asked.question)
        asked.refuse_huge("".join(texts), self._tokenizer, self._max_tokens)
        pieces = list(map(self._tokenizer.encode_plain, texts))
        ends = list(accumulate(map(len, pieces)))
        asked.check_length(ends[-1], self._max_tokens)
        tokens = list(chain.from_iterable(pieces))
        return Read(self._name, tokens, [end - 1 for end in ends[1:]], asked.caller)


def _prompt_pieces(state: str, question: Question) -> list[str]:
    """The prefix, the options and the suffix, in the wording that the model was trained on."""
    prefix = (
        f"Context:\n{state}\n\nTask type: {question_type(question)}\n"
        f"Question:\n{as_text(question.instructions)}\nOptions:"
    )
    options = (
        f"\n<option>\n{as_text({'key': key, 'description': description})}\n</option>"
        for key, description in question.criteria.items()
    )
    return [prefix, *options, _SUFFIX]


class _Pointer(BaseModel):
    decision_format: Literal["vllm-sr-decision"]
    format_version: Literal[2]
    package_schema: Literal["dev2-package/1"] = "dev2-package/1"
    backbone: str = Field(validation_alias=AliasPath("backbone", "config"))
    decision_config: str = Field(validation_alias="model_config")


class _DecisionConfig(BaseModel):
    architecture: Literal["qwen3-text-endpoints-global-query-shared-bilinear-mlp"]
    head_variant: Literal["shared"]
    prompt_version: Literal["decision2-segmented-options-global-query-v1"]
    head_dim: PositiveInt
    max_options: PositiveInt = MAX_OPTIONS


class _BackboneConfig(BaseModel):
    hidden_size: PositiveInt


class _Reference(BaseModel):
    file: str


class _Manifest(BaseModel):
    max_input_tokens: PositiveInt | None = None
    score_bias: _Reference | None = None
    calibration: _Reference | None = None


class _ScoreBias(BaseModel):
    format: Literal["dev2-score-bias-v1"] = "dev2-score-bias-v1"
    offsets: dict[int, list[FiniteFloat]]


class _Temperatures(BaseModel):
    calibration_version: Literal["decision2-per-type-temperature/1"]
    temperature_by_type: Annotated[
        dict[Literal["choice", "noul", "score"], Annotated[float, Field(ge=0.05, le=20)]],
        Field(min_length=3),
    ]


def read_package(files: ModelFiles) -> Package:
    """Checks the checkpoint's files before its backbone is fetched."""
    pointer = _read(files, "config.json", _Pointer)
    config = _read(files, pointer.decision_config, _DecisionConfig)
    hidden = _read(files, pointer.backbone, _BackboneConfig).hidden_size
    manifest = _read(files, _MANIFEST, _Manifest) if files.has(_MANIFEST) else _Manifest()
    return Package(
        str(PurePosixPath(pointer.backbone).parent),
        _head(files, _tensor_shapes(hidden, config.head_dim)),
        Calibration(_offsets(files, manifest), _temperatures(files, manifest)),
        config.max_options,
        manifest.max_input_tokens,
    )


def _head(files: ModelFiles, shapes: dict[str, tuple[int, ...]]) -> Head:
    tensors = read_tensors(files, _HEAD)
    where = f"{_HEAD} of '{files.source}'"
    if extra := sorted(tensors.keys() - shapes.keys()):
        raise BadModel(f"{where} holds {extra[0]}, which is no part of the shared head.")
    for name, shape in shapes.items():
        if name not in tensors:
            raise BadModel(f"{where} lacks the tensor {name}.")
        if tensors[name].shape != shape:
            raise BadModel(
                f"{name} in {where} has the shape {list(tensors[name].shape)}, "
                f"but the configs call for {list(shape)}."
            )
    return Head(tensors)


def _offsets(files: ModelFiles, manifest: _Manifest) -> dict[int, list[float]]:
    if not manifest.score_bias and not files.has(_SCORE_BIAS):
        return {}
    name = manifest.score_bias.file if manifest.score_bias else _SCORE_BIAS
    offsets = _read(files, name, _ScoreBias).offsets
    for levels, values in offsets.items():
        if len(values) != levels:
            raise BadModel(
                f"{name} of '{files.source}' has {len(values)} offsets for {levels} levels."
            )
    return offsets


def _temperatures(files: ModelFiles, manifest: _Manifest) -> dict[str, float]:
    if not manifest.calibration:
        return {}
    by_type = _read(files, manifest.calibration.file, _Temperatures).temperature_by_type
    return {str(kind): temperature for kind, temperature in by_type.items()}


def _read(files: ModelFiles, name: str, shape: type[_File]) -> _File:
    try:
        return shape.model_validate(files.table(name))
    except ValidationError as error:
        fault = error.errors()[0]
        key = field_path(fault["loc"])
        found = "is missing" if fault["type"] == "missing" else f"is {fault['input']!r}"
        raise BadModel(
            f"{name} of '{files.source}' is not supported: {key} {found} ({fault['msg']})."
        ) from None


def _tensor_shapes(hidden: int, head: int) -> dict[str, tuple[int, ...]]:
    norms = (f"{who}_norm.{part}" for who in ("candidate", "query") for part in ("weight", "bias"))
    matrices = (f"{name}.weight" for name in ("key", "query", "candidate_mlp", "query_mlp"))
    return {
        **dict.fromkeys(norms, (hidden,)),
        **dict.fromkeys(matrices, (head, hidden)),
        "candidate_mlp.bias": (head,),
        "scalar.weight": (1, head),
    }
