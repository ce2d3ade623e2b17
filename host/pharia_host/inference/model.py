"""What a served model may be asked. Each kind overrides what it can do and refuses the rest."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Iterable
from typing import ClassVar, TypeVar

from pharia_skill.csi.decisions import Decision, DecisionRequest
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

from ..engine.jobs import Caller
from ..errors import InvalidRequest

Result = TypeVar("Result")


class Model:
    purpose: ClassVar[str]
    """Completes "It is ...", for whoever asks for something else."""

    def chat_stream(self, request: ChatRequest, caller: Caller) -> AsyncGenerator[ChatEvent, None]:
        raise self._cannot(request.model, "chat")

    def completion_stream(
        self, request: CompletionRequest, caller: Caller
    ) -> AsyncGenerator[CompletionEvent, None]:
        raise self._cannot(request.model, "complete text")

    async def explain(self, request: ExplanationRequest, caller: Caller) -> list[TextScore]:
        raise self._cannot(request.model, "explain")

    async def embed(self, request: EmbeddingRequest, caller: Caller) -> Embeddings:
        raise self._cannot(request.model, "embed")

    def embedding_window(self, name: str) -> int:
        raise self._cannot(name, "embed")

    async def decide(self, request: DecisionRequest, caller: Caller) -> Decision:
        raise self._cannot(request.model, "decide")

    def _cannot(self, name: str, action: str) -> InvalidRequest:
        return InvalidRequest(f"Model '{name}' cannot {action}. It is {self.purpose}.")


async def run_all(jobs: Iterable[Awaitable[Result]], at_once: int = 128) -> list[Result]:
    """The results in order. One failure cancels the rest, and is raised as it is.

    Jobs are taken from `jobs` only as they start, so a generator keeps their inputs out of memory.
    """
    pending = enumerate(jobs)
    results: dict[int, Result] = {}

    async def work() -> None:
        for number, job in pending:
            results[number] = await job

    workers = [asyncio.create_task(work()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[number] for number in range(len(results))]
