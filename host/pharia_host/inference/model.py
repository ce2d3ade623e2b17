"""What a served model may be asked, and what all kinds of model read from a request alike."""

import copy
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

from pharia_skill.csi.decisions import Decision, DecisionRequest
from pharia_skill.csi.inference import (
    ChatEvent,
    ChatParams,
    ChatRequest,
    CompletionEvent,
    CompletionParams,
    CompletionRequest,
    EmbeddingRequest,
    Embeddings,
    ExplanationRequest,
    TextScore,
    TopLogprobs,
)
from pharia_skill.csi.inference.types import Reranking, RerankRequest

from ..caller import Caller
from ..engine.jobs import Adapter, AdapterRefused
from ..errors import InvalidRequest
from .encoder_input import TextKind

Params = TypeVar("Params", bound=ChatParams | CompletionParams)
Value = TypeVar("Value")


class Model:
    """Each kind of model overrides what it can do, and refuses the rest.

    A method for a stream prepares the request and returns the stream, so that no token passes
    through it. A bad request raises a `HostError` before the first event, and closing a stream
    cancels it. Unless it is `live`, only the whole reply is wanted, so events may be merged.
    """

    purpose: ClassVar[str]
    """Completes "It is ...", for whoever asks for something else."""

    async def chat_stream(
        self, request: ChatRequest, caller: Caller, *, live: bool = True
    ) -> AsyncGenerator[ChatEvent, None]:
        raise self._cannot(request.model, "chat")

    async def completion_stream(
        self, request: CompletionRequest, caller: Caller, *, live: bool = True
    ) -> AsyncGenerator[CompletionEvent, None]:
        raise self._cannot(request.model, "complete text")

    async def explain(self, request: ExplanationRequest, caller: Caller) -> list[TextScore]:
        raise self._cannot(request.model, "explain")

    async def embed(
        self, request: EmbeddingRequest, caller: Caller, kind: TextKind = None
    ) -> Embeddings:
        raise self._cannot(request.model, "embed")

    def require_vision(self, name: str) -> None:
        raise self._cannot(name, "see images")

    def embedding_window(self, name: str, kind: TextKind = None) -> int:
        raise self._cannot(name, "embed")

    async def rerank(self, request: RerankRequest, caller: Caller) -> Reranking:
        raise self._cannot(request.model, "rerank")

    async def decide(self, request: DecisionRequest, caller: Caller) -> Decision:
        raise self._cannot(request.model, "decide")

    def with_adapter(self, name: str, adapter: Adapter) -> Self:
        """The same model, whose chats and decisions go through the adapter."""
        raise self._takes_no_adapter(name)

    async def check_adapter(self, name: str, adapter: Adapter | None) -> None:
        raise self._takes_no_adapter(name)

    def _takes_no_adapter(self, name: str) -> AdapterRefused:
        return AdapterRefused(
            f"Model '{name}' cannot take an adapter: only a language model that this host "
            "computes itself can, and no remote one. Serve such a model under that name, or tune "
            "without that method."
        )

    def _cannot(self, name: str, action: str) -> InvalidRequest:
        return InvalidRequest(f"Model '{name}' cannot {action}. It is {self.purpose}.")


def top_logprobs(params: ChatParams | CompletionParams) -> int | None:
    """0 asks for the sampled token's logprob alone, and `None` for no logprobs at all."""
    if isinstance(params.logprobs, TopLogprobs):
        return params.logprobs.top
    return None if params.logprobs == "no" else 0


def changed(value: Value, **fields: object) -> Value:
    """Like `dataclasses.replace`, but pydantic does not check and copy every list again."""
    twin = copy.copy(value)
    vars(twin).update(fields)
    return twin


@dataclass(frozen=True, eq=False)
class ChoicesKey:
    """A key that is equal for the `n` choices of one request, which differ only in their seeds.

    They are then checked and tokenized once. Their large parts must be the very same objects, so
    that comparing them takes no time.
    """

    request: ChatRequest | CompletionRequest

    def __hash__(self) -> int:
        return hash(self._identities())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ChoicesKey) or self._identities() != other._identities():
            return False
        mine, theirs = self.request, other.request
        same_params = changed(mine.params, seed=None) == changed(theirs.params, seed=None)
        return mine.model == theirs.model and same_params

    def _identities(self) -> tuple[int, ...]:
        request = self.request
        if isinstance(request, ChatRequest):
            parts = (request.messages, request.params.response_format, request.params.tools)
            return tuple(map(id, parts))
        return id(request.prompt), id(request.params.response_format)
