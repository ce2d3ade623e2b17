"""A model on another server. Its replies are held to the same contract as a local model's."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np

from pharia_skill.csi.decisions import Decision, DecisionRequest
from pharia_skill.csi.inference import (
    ChatEvent,
    ChatRequest,
    CompletionAppend,
    CompletionEvent,
    CompletionParams,
    CompletionRequest,
    EmbeddingRequest,
    Embeddings,
    Grammar,
    Regex,
    TokenUsage,
)
from pharia_skill.csi.inference.types import Reranking, RerankRequest
from pharia_skill.csi.quotes import sources_of
from pharia_skill.csi.wire import dumps
from pharia_skill.csi.wire.decisions import decode_decision, encode_request

from ...caller import Caller
from ...constraints.compiler import Compiler
from ...constraints.contract import Contract
from ...errors import InvalidRequest, PromptTooLong
from ...tasks import run_all
from ..embedding import unit_length
from ..encoder_input import TextKind, split
from ..model import Model, Params
from ..schema_hint import schema_text
from ..stream import as_completion
from ..verify import Verifier
from .chat import RemoteChat
from .connection import Connection, Json
from .escaping import Escaper, unusual_tags
from .ollama import OllamaApi
from .openai import OpenAiApi, function_tool
from .profiles import Negotiation
from .schemas import with_standard_schemas

# By the name that a server's profile gives.
_APIS = {"openai": OpenAiApi, "ollama": OllamaApi}
# A reply is parsed on the event loop, and has thousands of numbers for each text.
_TEXTS_AT_ONCE, _BATCHES_AT_ONCE = 32, 4
# No model's window is this small, so a refusal of such a text has another cause.
_SHORT_TEXT = 64


@dataclass(frozen=True)
class RemoteModel(Model):
    """`name` is the model's name on the server. A `bare` request gets none of our defaults.

    Its `special_tokens` and `prompts` are known only if the alias names a tokenizer.
    """

    purpose = "a remote model, and this needs a local one"

    connection: Connection
    name: str
    compiler: Compiler
    bare: bool
    special_tokens: frozenset[str] | None
    prompts: Mapping[TextKind, str]

    async def chat_stream(
        self, request: ChatRequest, caller: Caller, *, live: bool = True
    ) -> AsyncGenerator[ChatEvent, None]:
        messages, sources = request.messages, sources_of(request.messages, request.params)
        contract, params, api = await self._prepare(request, request.params, sources, caller)
        if contract.forced:
            params = replace(params, response_format=None, parallel_tool_calls=contract.parallel)
        if (most := params.max_completion_tokens) and not self.bare:
            params = replace(params, max_tokens=most, max_completion_tokens=None)
        api = replace(api, special_tokens=await self._special_among(_texts(request)))
        if any(message.images for message in messages):
            await api.require_vision(request.model)
        asked = replace(params, temperature=request.params.temperature)
        negotiation = await asyncio.to_thread(Negotiation, api.profile, messages, asked, self.bare)
        return RemoteChat(api, negotiation, self.compiler, contract, params, caller).reply()

    async def completion_stream(
        self, request: CompletionRequest, caller: Caller, *, live: bool = True
    ) -> AsyncGenerator[CompletionEvent, None]:
        prompt, echo = request.prompt, None
        contract, params, api = await self._prepare(request, request.params, [prompt], caller)
        # Not every server echoes, so it is asked to only when its logprobs are wanted.
        if params.echo and params.logprobs == "no":
            params, echo = replace(params, echo=False), CompletionAppend(prompt)
        elif params.echo and (contract.binds or not api.profile.scores_echo):
            raise InvalidRequest(
                f"Model '{request.model}' is remote, and cannot give the logprobs of an echoed "
                "prompt under a constraint, or from llama-server or Ollama."
            )
        verifier = Verifier(self.compiler, contract, caller, hold=True)
        return as_completion(_complete(api, verifier, prompt, params), echo)

    async def embed(
        self, request: EmbeddingRequest, caller: Caller, kind: TextKind = None
    ) -> Embeddings:
        starts = range(0, len(request.texts), _TEXTS_AT_ONCE)
        batches = (request.texts[start : start + _TEXTS_AT_ONCE] for start in starts)
        # The server cannot know what a text is for.
        prompt = self.prompts.get(kind, "") if kind else ""
        parts = await run_all((self._embed(prompt, texts) for texts in batches), _BATCHES_AT_ONCE)
        tokens = sum(part.usage.prompt for part in parts)
        return Embeddings([row for part in parts for row in part.vectors], TokenUsage(tokens, 0))

    async def rerank(self, request: RerankRequest, caller: Caller) -> Reranking:
        if not request.texts:
            return Reranking([], TokenUsage(0, 0))
        query, *texts = await self._escaped([request.query, *request.texts])
        return await (await self._api()).rerank(query, texts)

    async def decide(self, request: DecisionRequest, caller: Caller) -> Decision:
        def read(reply: Json) -> Decision:
            for name, question in asked.items():
                if question["type"] == "choice":
                    # Its options come back under their escaped names.
                    given = (answer := reply["answers"][name])["probabilities"]
                    names = zip(request.questions[name].criteria, question["criteria"], strict=True)
                    answer["probabilities"] = {own: given[escaped] for own, escaped in names}
            return decode_decision(request, reply)

        body = encode_request(request)
        state, *questions = await self._escaped([body["state"], *body["questions"].values()])
        asked = dict(zip(request.questions, questions, strict=True))
        body |= {"model": self.name, "state": state, "questions": asked}
        return await self.connection.ask("systemone", body, read)

    def require_vision(self, name: str) -> None:
        """Only the server knows."""

    def embedding_window(self, name: str, kind: TextKind = None) -> int:
        """No bound is known, since servers do not tell."""
        return sys.maxsize

    async def _api(self) -> OpenAiApi:
        profile = await self.connection.profile()
        return _APIS[profile.api](self.connection, profile, self.name, self.bare)

    async def _prepare(
        self,
        request: ChatRequest | CompletionRequest,
        params: Params,
        sources: list[str],
        caller: Caller,
    ) -> tuple[Contract, Params, OpenAiApi]:
        """The request's contract, and its parameters as the server is to get them."""
        contract = await self.compiler.contract(params, sources, caller)
        contract = await self.compiler.loosened(contract, request, quoted=True)
        if contract.binds:
            params = await asyncio.to_thread(with_standard_schemas, params, contract.source)
        if contract.forced or contract.answer:
            params = replace(params, stop=[])
        if not self.bare:
            params = _with_defaults(params, self.compiler.limits.default_max_tokens)
        api = await self._api()
        is_grammar = contract.answer and isinstance(params.response_format, Regex | Grammar)
        if is_grammar and not api.profile.enforces_grammars:
            raise InvalidRequest(
                f"Model '{request.model}' is served by {api.profile.name}, which enforces no regex "
                "or grammar. Ask for a JSON Schema, or serve the model's GGUF file here or with "
                "llama-server."
            )
        return contract, params, api

    async def _embed(self, prompt: str, texts: list[str]) -> Embeddings:
        """A text that the server finds too long gets the mean of its halves."""
        try:
            escaped = await self._escaped([prompt + text for text in texts])
            return await (await self._api()).embed(escaped)
        except PromptTooLong:
            if len(texts) == 1 and len(texts[0]) < _SHORT_TEXT:
                raise
        smaller = texts if len(texts) > 1 else list(split(texts[0], 2))
        parts = [await self._embed(prompt, [text]) for text in smaller]
        vectors = [part.vectors[0] for part in parts]
        if len(texts) == 1:
            mean = np.average(np.array(vectors), axis=0, weights=list(map(len, smaller)))
            vectors = [unit_length(mean).tolist()]
        return Embeddings(vectors, TokenUsage(sum(part.usage.prompt for part in parts), 0))

    async def _escaped(self, texts: Json) -> Json:
        if not (await self.connection.profile()).parses_special_tokens:
            return texts
        special = await self._special_among(map(dumps, [texts]))
        return await asyncio.to_thread(Escaper(special).escape, texts)

    async def _special_among(self, texts: Iterable[str]) -> frozenset[str]:
        """The model's special tokens, or at least those of unusual shape that `texts` spell."""
        if self.special_tokens is not None:
            return self.special_tokens
        if not (await self.connection.profile()).tokenize_route:
            return frozenset()
        tags = await asyncio.to_thread(unusual_tags, texts)
        return await self.connection.single_tokens(self.name, tags)


async def _complete(
    api: OpenAiApi, verifier: Verifier, prompt: str, params: CompletionParams
) -> AsyncGenerator[ChatEvent, None]:
    for attempt in verifier.attempts(params):
        async with aclosing(verifier.check(api.complete(prompt, attempt))) as events:
            async for event in events:
                yield event


def _texts(request: ChatRequest) -> Iterator[str]:
    """All that the server's chat template puts into the prompt."""
    for message in request.messages:
        yield from (message.content or "", message.reasoning_content or "")
        yield from (dumps([call.name, call.arguments]) for call in message.tool_calls or ())
    yield from (dumps(function_tool(tool)) for tool in request.params.tools or ())
    yield schema_text(request.params.response_format) or ""


def _with_defaults(params: Params, max_tokens: int) -> Params:
    """A server's own defaults would sample, and write 16 tokens or without end."""
    most = max_tokens if params.max_tokens is None else params.max_tokens
    if params.top_p == 0:
        params = replace(params, top_p=None, temperature=0.0)  # The same, and no server refuses it.
    if params.seed is not None:
        # Some hold only 32 bits, and take the highest of those to mean a random seed.
        params = replace(params, seed=params.seed % (2**32 - 1))
    return replace(params, max_tokens=most, temperature=params.temperature or 0.0)
