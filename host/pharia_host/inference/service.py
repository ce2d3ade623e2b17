"""Where every request to a model begins: it is checked, and goes to the model that it names.

Only the operator's settings say what a name loads.
"""

import asyncio
import dataclasses
import shlex
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any, TypeVar, cast

from tokenizers import Tokenizer

from pharia_skill.csi import ChatResponse, Chunk, ChunkRequest, Completion
from pharia_skill.csi.decisions import Decision, DecisionRequest
from pharia_skill.csi.document_extraction import WindowRequest
from pharia_skill.csi.inference import (
    ChatEvent,
    ChatRequest,
    CompletionEvent,
    CompletionRequest,
    EmbeddingRequest,
    Embeddings,
    ExplanationRequest,
    TextScore,
)
from pharia_skill.csi.inference.streams import join_chat, join_completion
from pharia_skill.csi.inference.types import Reranking, RerankRequest

from ..caller import Caller
from ..calls.access import Grants
from ..calls.call import Call
from ..calls.operation import HostOperation
from ..config.limits import Limits
from ..config.models import (
    DEFAULT_EMBEDDING_MODEL,
    DEFAULT_MODEL,
    DOCUMENT_WINDOWS,
    ModelSettings,
    RemoteServer,
    embedding_alias,
)
from ..config.settings import EngineSettings, Settings
from ..constraints.compiler import Compiler
from ..engine.client import Engine
from ..engine.jobs import Adapter, EngineStats
from ..errors import InvalidRequest, NotFound
from ..files.pictures import Images
from ..tasks import Shared, in_background, run_all
from ..text.chunking import Chunker
from ..workers.pool import Workers
from . import validation
from .embedding import PROBES, fingerprint_of
from .encoder_input import TextKind
from .loading import SAMPLING_KEYS, LocalModels
from .local import ChatModel
from .model import ChoicesKey, Model, changed
from .plan import Window
from .remote.connection import Connection
from .remote.model import RemoteModel

Request = TypeVar("Request", ChatRequest, CompletionRequest)

# Another server may load other weights at any time.
_REMOTE_FINGERPRINT_SECONDS = 60


class UnknownModel(NotFound):
    def __init__(self, name: str, served: Iterable[str]) -> None:
        shown = name[:200].encode(errors="replace").decode()
        super().__init__(
            f"Model '{shown}' is not served here (served: {', '.join(sorted(served))}).\n"
            f"Add it with: pharia-host run --model {shlex.quote(shown)}=<model id or folder>"
        )


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """`source` is the hub id, the folder or the name on a remote server."""

    name: str
    source: str


class Inference:
    """Every model loads on first use. `start` only brings that forward."""

    def __init__(
        self, settings: Settings, workers: Workers | None = None, engine: Engine | None = None
    ) -> None:
        """Without the host's `workers` or `engine`, it keeps its own."""
        pool = workers or Workers(settings.limits)
        self._own_workers = None if workers else pool
        self.images = Images(pool, settings.limits)
        self._settings = settings
        self._compiler = Compiler(settings.limits, pool)
        self._checks = Shared[None]()
        self._aliases = {
            "default": ModelSettings(source=DEFAULT_MODEL),
            "embedding": ModelSettings(source=DEFAULT_EMBEDDING_MODEL),
            **settings.models,
        }
        self._local = LocalModels(settings, pool, engine)
        self._fingerprints: dict[str, tuple[str, float]] = {}
        self._connections: dict[RemoteServer, Connection] = {}

    async def start(self) -> None:
        await run_all(self._model(name) for name in self._loaded_at_start())

    def needed(self) -> list[str]:
        """The aliases that a host without a network should have on disk."""
        return sorted({*self._loaded_at_start(), "embedding"})

    async def download(self, name: str) -> None:
        """Put a model's files on disk without loading it. A remote one may have a tokenizer."""
        settings = self._resolve(name)
        if settings.server is None:
            await in_background(lambda: self._local.fetch(name, settings))
        elif settings.tokenizer:
            await self._local.chunker(settings)
            await self._local.prompts(settings.tokenizer)

    def _loaded_at_start(self) -> list[str]:
        """What the operator named, and `default` if nothing named can take its place."""
        names = list(self._settings.models)
        if set(names) <= {"embedding"} and not self._settings.openai_inference:
            names.append("default")
        return names

    async def close(self) -> None:
        await self._local.close()
        if self._own_workers:
            await self._own_workers.close()
        for connection in self._connections.values():
            await connection.close()

    @property
    def stats(self) -> EngineStats:
        return self._local.engine.stats

    @property
    def fault(self) -> str | None:
        """Why a local model that was loaded cannot answer now."""
        return self._local.engine.fault

    @property
    def device(self) -> str | None:
        """Where the engine runs, once it has a model."""
        return self._local.device

    @property
    def engine_settings(self) -> EngineSettings:
        return self._settings.engine

    def models(self) -> list[ModelCard]:
        return [ModelCard(name, self.source(name)) for name in sorted(self._aliases)]

    def source(self, model: str) -> str:
        """The hub id, folder or remote name that an alias stands for."""
        return self._resolve(model).source

    def document_window(self, model: str) -> int:
        """How many characters `extract_document` shows the model at once, or 0 for all that fit."""
        settings = self._resolve(model)
        if settings.document_window is None:
            return DOCUMENT_WINDOWS.get(settings.source, 0)
        return settings.document_window

    async def chat_stream(
        self,
        request: ChatRequest,
        caller: Caller,
        *,
        live: bool = True,
        adapter: Adapter | None = None,
    ) -> AsyncGenerator[ChatEvent, None]:
        await self._check(validation.check_chat, request)
        request = self._with_alias_sampling(request)
        model = await self._model(request.model)
        if adapter:
            model = model.with_adapter(request.model, adapter)
        if any(message.images for message in request.messages):
            model.require_vision(request.model)
            remote = isinstance(model, RemoteModel)
            request = await self.images.prepare(request, caller, remote=remote)
        return await model.chat_stream(request, caller, live=live)

    async def completion_stream(
        self, request: CompletionRequest, caller: Caller, *, live: bool = True
    ) -> AsyncGenerator[CompletionEvent, None]:
        await self._check(validation.check_completion, request)
        request = self._with_alias_sampling(request)
        model = await self._model(request.model)
        return await model.completion_stream(request, caller, live=live)

    async def explain(self, request: ExplanationRequest, caller: Caller) -> list[TextScore]:
        validation.check_explanation(request)
        return await (await self._model(request.model)).explain(request, caller)

    async def embed(
        self, request: EmbeddingRequest, caller: Caller, kind: TextKind = None
    ) -> Embeddings:
        """With a `kind`, the texts get the checkpoint's prompt for queries or for documents."""
        validation.check_embedding(request, kind)
        request = changed(request, model=embedding_alias(request.model))
        return await (await self._model(request.model)).embed(request, caller, kind)

    async def embedding_window(self, model: str, kind: TextKind = None) -> int:
        """How many of a text's own tokens the model reads at once."""
        name = embedding_alias(model)
        return (await self._model(name)).embedding_window(name, kind)

    async def embedding_fingerprint(self, model: str) -> str:
        """Compare two with `same_embedder`, since devices round differently."""
        name, now = embedding_alias(model), time.monotonic()
        known, since = self._fingerprints.get(name, ("", now))
        if not known or (self._resolve(name).url and now - since > _REMOTE_FINGERPRINT_SECONDS):
            results = await run_all(
                self.embed(EmbeddingRequest(name, [text]), Caller(), kind)
                for kind, text in PROBES.items()
            )
            known = fingerprint_of([result.vectors[0] for result in results])
            self._fingerprints[name] = known, now
        return known

    async def fingerprint(self, model: str) -> str:
        """Of a local model's weights, wherever they lie. A remote model's is empty."""
        settings = self._resolve(model)
        return "" if settings.url else await self._local.fingerprint(model, settings)

    async def window(self, model: str) -> Window | None:
        """Only the context of a local language model is known."""
        found = await self._model(model)
        return found.planner.window if isinstance(found, ChatModel) else None

    async def rerank(self, request: RerankRequest, caller: Caller) -> Reranking:
        validation.check_reranking(request)
        return await (await self._model(request.model)).rerank(request, caller)

    async def decide(
        self, request: DecisionRequest, caller: Caller, *, adapter: Adapter | None = None
    ) -> Decision:
        validation.check_decision(request, self._settings.limits)
        model = await self._model(request.model)
        if adapter:
            model = model.with_adapter(request.model, adapter)
        return await model.decide(request, caller)

    async def check_adapter(self, model: str, adapter: Adapter | None = None) -> None:
        """Raises `AdapterRefused` unless the model takes this adapter, or with `None`, any."""
        await (await self._model(model)).check_adapter(model, adapter)

    async def trainable(self, model: str) -> ChatModel:
        await self.check_adapter(model)
        return cast(ChatModel, await self._model(model))

    async def tokenizer(self, model: str) -> Tokenizer:
        """Without truncation or padding. It is shared, so leave it as it is."""
        return (await self.chunker(model)).tokenizer

    async def chunker(self, model: str) -> Chunker:
        settings = self._resolve(model)
        if settings.url and settings.tokenizer is None:
            raise InvalidRequest(
                f"Model '{model}' is remote, and its tokenizer is not known here. "
                f"Set `tokenizer` in [models.{model}] to its hub id or folder."
            )
        return await self._local.chunker(settings)

    async def _check(self, check: Callable[[Request, Limits], None], request: Request) -> None:
        limits = self._settings.limits
        validation.check_seed(request.params)
        if validation.is_small(request):
            check(request, limits)
        else:
            await self._checks.get(
                ChoicesKey(request), lambda: asyncio.to_thread(check, request, limits)
            )

    def _with_alias_sampling(self, request: Request) -> Request:
        """The alias says how to sample where the request does not."""
        params, alias = request.params, self._resolve(request.model)
        unset = {key: getattr(alias, key) for key in SAMPLING_KEYS if getattr(params, key) is None}
        return changed(request, params=changed(params, **unset))

    async def _model(self, name: str) -> Model:
        settings = self._resolve(name)
        if (server := settings.server) is None:
            return await self._local.model(name, settings)
        if server not in self._connections:
            self._connections[server] = Connection(server)
        # PhariaEngine forwards a request as it is, and some hosted models refuse a temperature.
        bare = name not in self._aliases
        special, prompts = None, {}
        if settings.tokenizer:
            special = (await self._local.chunker(settings)).special_tokens
            prompts = await self._local.prompts(settings.tokenizer)
        connection = self._connections[server]
        return RemoteModel(connection, settings.source, self._compiler, bare, special, prompts)

    def _resolve(self, name: str) -> ModelSettings:
        if settings := self._aliases.get(name):
            return settings
        server = self._settings.openai_inference
        if server is None or not name or not name.isprintable():
            raise UnknownModel(name, self._aliases)
        return ModelSettings.model_construct(source=name, **dict(server))


async def _chat(inference: Inference, call: Call, request: ChatRequest) -> ChatResponse:
    events = await inference.chat_stream(request, call.caller, live=False)
    return join_chat([event async for event in events])


async def _complete(inference: Inference, call: Call, request: CompletionRequest) -> Completion:
    events = await inference.completion_stream(request, call.caller, live=False)
    return join_completion([event async for event in events])


async def _chunk(inference: Inference, call: Call, request: ChunkRequest) -> list[Chunk]:
    size, overlap = request.params.max_tokens, request.params.overlap
    chunker = await inference.chunker(request.params.model)
    return await chunker.chunk(request.text, size, overlap, call.caller)


async def _document_window(inference: Inference, call: Call, request: WindowRequest) -> int:
    return inference.document_window(request.model)


def _model_grant(grants: Grants, request: Any) -> None:
    grants.require_model(request.model)


OPERATIONS: list[HostOperation[Inference]] = [
    HostOperation("chat", _chat, "models", _model_grant),
    HostOperation("complete", _complete, "models", _model_grant),
    HostOperation(
        "chat_stream", lambda s, call, r: s.chat_stream(r, call.caller), "models", _model_grant
    ),
    HostOperation(
        "completion_stream",
        lambda s, call, r: s.completion_stream(r, call.caller),
        "models",
        _model_grant,
    ),
    HostOperation("document_window", _document_window, "models", _model_grant),
    HostOperation("explain", lambda s, call, r: s.explain(r, call.caller), "models", _model_grant),
    HostOperation(
        "embed",
        lambda s, call, r: s.embed(r, call.caller),
        "models",
        lambda grants, r: grants.require_model(embedding_alias(r.model)),
        parts="texts",
    ),
    HostOperation(
        "rerank", lambda s, call, r: s.rerank(r, call.caller), "models", _model_grant, parts="texts"
    ),
    HostOperation(
        "decide",
        lambda s, call, r: s.decide(r, call.caller),
        "models",
        _model_grant,
        parts="questions",
    ),
    HostOperation(
        "chunk", _chunk, "models", lambda grants, r: _model_grant(grants, r.params), in_turn=True
    ),
]
