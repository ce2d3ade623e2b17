"""From a hub id or a folder to a model in the engine, which starts when the first one is needed."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from ..config.models import ModelSettings
from ..config.settings import Settings
from ..engine.client import Engine
from ..engine.jobs import ModelInfo, ModelSpec
from ..errors import HostError
from ..formats.named import named_format
from ..tasks import Once, Tasks, in_background
from ..text.chunking import Chunker
from ..text.tokenizer import Tokenizer, read_config
from ..workers.pool import Workers
from .checkpoints import (
    BadModel,
    ModelFiles,
    fetch_tokenizer,
    fetch_weights,
    tokenizer_file,
)
from .decision_model import DecisionModel, read_package
from .embedding import EmbeddingModel, read_recipe
from .encoder_input import TextKind, read_prompts
from .gguf import Gguf, open_source
from .local import ChatModel
from .model import Model
from .reranker import Reranker, read_score_recipe

log = logging.getLogger(__name__)

Purpose = Literal["chat", "embedding", "reranker", "decision"]
SAMPLING_KEYS = ("temperature", "top_p", "top_k")

_CAUSAL = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_CLASSIFIERS = ("Classification", "ForQuestionAnswering", "ForMultipleChoice", "ForRanking")

_Build = Callable[[Engine, ModelSpec, ModelInfo], Model]


class _Checkpoint(NamedTuple):
    """A checkpoint whose small files are read. `files` has its weights, unless they came too."""

    purpose: Purpose
    spec: ModelSpec
    build: _Build
    files: ModelFiles | None

    def fetch_weights(self) -> None:
        if self.files:
            fetch_weights(self.files, self.spec.folder.relative_to(self.files.folder).as_posix())


class LocalModels:
    """Each alias has its own name in the engine, which loads a checkpoint only once."""

    def __init__(self, settings: Settings, workers: Workers, engine: Engine | None = None) -> None:
        self.device: str | None = None
        self.engine = engine or Engine(settings.engine)
        self._limits, self._workers = settings.limits, workers
        self._tasks = Tasks()
        self._models = Once[Model](self._tasks)
        self._prompts = Once[dict[TextKind, str]](self._tasks)
        self._fingerprints = Once[str](self._tasks)
        self._chunkers = Once[Chunker](self._tasks)

    async def model(self, name: str, settings: ModelSettings) -> Model:
        return await self._models.get(name, lambda: self._load(name, settings))

    async def chunker(self, settings: ModelSettings) -> Chunker:
        """It needs no engine, and no weights unless they are in one file with the tokenizer."""

        def read() -> Chunker:
            own = settings.tokenizer is None
            source = open_source(
                settings.tokenizer or settings.source, settings.revision if own else None
            )
            folder = (
                source.unpack(None) if isinstance(source, Gguf) else tokenizer_file(source).parent
            )
            return Chunker(folder, self._workers)

        key = (settings.tokenizer or settings.source, settings.revision)
        return await self._chunkers.get(key, lambda: in_background(read))

    async def prompts(self, source: str) -> dict[TextKind, str]:
        """The prompts for queries and documents in the checkpoint that a remote embedder runs."""

        def read() -> dict[TextKind, str]:
            files = open_source(source)
            return {} if isinstance(files, Gguf) else read_prompts(files)

        return await self._prompts.get(source, lambda: in_background(read))

    async def fingerprint(self, name: str, settings: ModelSettings) -> str:
        def read() -> str:
            return self.fetch(name, settings)[0].fingerprint()

        return await self._fingerprints.get(name, lambda: in_background(read))

    def fetch(self, name: str, settings: ModelSettings) -> tuple[ModelSpec, Purpose]:
        """Puts a model on disk, without the engine. It blocks."""
        with _blamed_on(name, settings):
            checkpoint = self._read(name, settings)
            checkpoint.fetch_weights()
        return checkpoint.spec, checkpoint.purpose

    def reply_format(self, name: str, settings: ModelSettings, info: ModelInfo) -> str | None:
        """The name of a chat model's format. It blocks."""
        checkpoint = self._read(name, settings)
        model = checkpoint.build(self.engine, checkpoint.spec, info)
        return model.format.name if isinstance(model, ChatModel) else None

    async def close(self) -> None:
        await self._tasks.close()
        await self.engine.close()

    async def _load(self, name: str, settings: ModelSettings) -> Model:
        log.info("Loading model '%s' from %s", name, settings.source)
        # Its imports then run during the download.
        await self.engine.start()
        with _blamed_on(name, settings):
            checkpoint = await in_background(lambda: self._read(name, settings))
        if checkpoint.files:
            await self.engine.preflight(checkpoint.spec)
            with _blamed_on(name, settings):
                await in_background(checkpoint.fetch_weights)
        info = await self.engine.load(checkpoint.spec)
        self.device = info.device
        with _blamed_on(name, settings):
            model = await asyncio.to_thread(checkpoint.build, self.engine, checkpoint.spec, info)
        if checkpoint.purpose == "chat":
            warn_if_greedy(name, settings, checkpoint.spec.folder)
        log.info("Model '%s' is ready on %s (%s)", name, info.device, info.dtype)
        return model

    def _read(self, name: str, settings: ModelSettings) -> _Checkpoint:
        """Reads all but the weights, so that an unusable model is refused before the download."""
        files = open_source(settings.source, settings.revision)
        if settings.format:
            named_format(settings.format)
        chat = partial(
            ChatModel, limits=self._limits, format=settings.format, workers=self._workers
        )
        if isinstance(files, Gguf):
            spec = ModelSpec(name, files.unpack(settings.tokenizer), gguf=files.fetch())
            return _Checkpoint("chat", spec, chat, None)
        if settings.tokenizer:
            raise BadModel("`tokenizer` applies only to a remote model or a GGUF file.")
        kind = purpose(files)
        fetch_tokenizer(files)
        if kind == "chat":
            return _Checkpoint(kind, ModelSpec(name, files.folder), chat, files)
        return _Checkpoint(kind, *_READERS[kind](name, files), files)


def _embedding(name: str, files: ModelFiles) -> tuple[ModelSpec, _Build]:
    spec = ModelSpec(name, files.folder, "encoder")
    return spec, partial(EmbeddingModel, recipe=read_recipe(files))


def _reranker(name: str, files: ModelFiles) -> tuple[ModelSpec, _Build]:
    spec = ModelSpec(name, files.folder, "encoder", scores=True)
    return spec, partial(Reranker, recipe=read_score_recipe(files))


def _decision(name: str, files: ModelFiles) -> tuple[ModelSpec, _Build]:
    package, tokenizer = read_package(files), Tokenizer(files.folder)
    config = files.require(str(PurePosixPath(package.backbone, "config.json")))
    spec = ModelSpec(name, config.parent, "backbone")
    return spec, partial(DecisionModel, tokenizer=tokenizer, package=package)


# The kinds of model that write no text. Their own files say all about them.
_READERS = {"embedding": _embedding, "reranker": _reranker, "decision": _decision}


def purpose(files: ModelFiles) -> Purpose:
    _refuse_adapter(files)
    config = files.table("config.json")
    if "decision_format" in config:
        return "decision"
    usage = files.table("config_sentence_transformers.json", required=False)
    if usage.get("model_type") == "CrossEncoder":
        return "reranker"
    if files.has("modules.json"):
        return "embedding"
    if config.get("is_encoder_decoder"):
        raise BadModel(
            f"'{files.source}' is an encoder-decoder model. Only causal language models, "
            "embedding models and decision models can be served."
        )
    architectures = config.get("architectures") or _CAUSAL
    if any(name.endswith(_CAUSAL) for name in architectures):
        return "chat"
    if not (head := next((name for name in architectures if name.endswith(_CLASSIFIERS)), None)):
        return "embedding"
    if len(config.get("id2label") or ()) == 1 or config.get("num_labels") == 1:
        return "reranker"
    raise BadModel(
        f"'{files.source}' is a classifier ({head}), which is not served. "
        "To classify, ask a language model or a decision model with csi.decide."
    )


def _refuse_adapter(files: ModelFiles) -> None:
    """Its base model would answer as if it had never been tuned."""
    if files.has("adapter_config.json"):
        kind = files.table("adapter_config.json").get("peft_type") or "LORA"
        raise BadModel(
            f"'{files.source}' holds a {'LoRA' if kind == 'LORA' else kind} adapter "
            "(adapter_config.json), and adapters are not applied. Merge it into its base model "
            "with peft's merge_and_unload(), and save that to a folder of its own. If the weights "
            "are merged already, remove adapter_config.json."
        )


def warn_if_greedy(name: str, settings: ModelSettings, folder: Path) -> None:
    """Models that were tuned with sampling, and reasoning ones above all, may loop without it."""
    config = read_config(folder, "generation_config.json")
    asked = {key: config[key] for key in SAMPLING_KEYS if config.get(key) is not None}
    samples = config.get("do_sample", "temperature" in asked)
    greedy = asked.get("temperature") == 0 or asked.get("top_k") == 1
    if samples and not greedy and settings.temperature is None:
        wanted = {"temperature": 1.0} | asked
        log.warning(
            "Model '%s' asks for sampling, but is run greedily unless a request has a temperature, "
            "and may then repeat itself. To follow it, set %s in [models.%s]. "
            "With temperature = 0 it stays greedy, without this warning.",
            name,
            ", ".join(f"{key.replace('_', '-')} = {value}" for key, value in wanted.items()),
            name,
        )


@contextmanager
def _blamed_on(name: str, settings: ModelSettings) -> Iterator[None]:
    """Names the model in a failure to read its files. The engine names it in its own refusals."""
    try:
        yield
    except (HostError, OSError) as error:
        raise BadModel(f"Model '{name}' cannot be loaded: {error}") from error
    except (AttributeError, LookupError, TypeError) as error:
        raise BadModel(
            f"Model '{name}' cannot be loaded: the files of '{settings.source}' are "
            f"malformed ({type(error).__name__}: {error})."
        ) from error
