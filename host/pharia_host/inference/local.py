"""A causal model in the engine. It plans a request, generates its reply, and has that checked."""

import asyncio
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Self

from pharia_skill.csi.decisions import Decision, DecisionRequest
from pharia_skill.csi.inference import (
    ChatEvent,
    ChatParams,
    ChatRequest,
    CompletionAppend,
    CompletionEvent,
    CompletionParams,
    CompletionRequest,
    ExplanationRequest,
    Message,
    TextScore,
    TokenUsage,
)
from pharia_skill.csi.quotes import sources_of

from ..caller import Caller
from ..config.limits import Limits
from ..constraints.compiler import Compiler
from ..constraints.contract import Contract
from ..engine.client import Engine
from ..engine.jobs import (
    Adapter,
    Generate,
    ImageSize,
    ModelInfo,
    ModelSpec,
    Sampling,
    ScoreTokens,
    TokenLogprobs,
)
from ..errors import InvalidRequest
from ..files.pictures import pictures_of
from ..tasks import Shared
from ..workers.pool import Workers
from .attempts import note_local
from .decisions import Likelihoods, decide_each
from .explanation import Explainer
from .model import ChoicesKey, Model, changed, top_logprobs
from .plan import Plan, Planner
from .steering import Steering, steering_for
from .stream import Finish, Transcript, as_completion, distribution
from .verify import Verifier

_GATHERED_TOKENS = 64


class ChatModel(Model):
    purpose = "a language model. Embeddings come from a model such as 'embedding'"

    def __init__(
        self,
        engine: Engine,
        spec: ModelSpec,
        info: ModelInfo,
        limits: Limits,
        format: str | None = None,
        workers: Workers | None = None,
    ) -> None:
        """Reads files, and so blocks. `format` overrides the one that the template speaks."""
        self._engine, self.spec, self.info = engine, spec, info
        self._compiler = Compiler(limits, workers)
        self.planner = planner = Planner(spec, info, limits, format)
        self.tokenizer, self.format = planner.tokenizer, planner.format
        self._chats = Shared[Plan]()
        self._completions = Shared[tuple[Plan, CompletionAppend | None]]()
        self._explainer = Explainer(engine, spec.name, info.context_length, self.tokenizer, limits)
        self.likelihoods = Likelihoods(engine, planner)
        self._adapter: Adapter | None = None

    def with_adapter(self, name: str, adapter: Adapter) -> Self:
        likelihoods = Likelihoods(self._engine, self.planner, adapter)
        return changed(self, _adapter=adapter, likelihoods=likelihoods)

    async def check_adapter(self, name: str, adapter: Adapter | None) -> None:
        await self._engine.check_adapter(self.spec.name, adapter)

    async def chat_stream(
        self, request: ChatRequest, caller: Caller, *, live: bool = True
    ) -> AsyncGenerator[ChatEvent, None]:
        plan = await self._chats.get(ChoicesKey(request), lambda: self.plan_chat(request, caller))
        return self._reply(plan, request, caller, live)

    async def completion_stream(
        self, request: CompletionRequest, caller: Caller, *, live: bool = True
    ) -> AsyncGenerator[CompletionEvent, None]:
        plan, echo = await self._completions.get(
            ChoicesKey(request), lambda: self._plan_completion(request, caller)
        )
        return as_completion(self._reply(plan, request, caller, live), echo)

    async def explain(self, request: ExplanationRequest, caller: Caller) -> list[TextScore]:
        return await self._explainer.explain(request, caller)

    async def decide(self, request: DecisionRequest, caller: Caller) -> Decision:
        return await decide_each(request, caller, self.likelihoods.rate_options)

    def require_vision(self, name: str) -> None:
        if self.info.image_marker is None:
            cause = self.info.image_refusal or (
                "a GGUF file is served for text only"
                if self.spec.gguf
                else "it is a model for text only"
            )
            raise InvalidRequest(
                f"Model '{name}' cannot see images: {cause}. Use a vision model such as "
                "HuggingFaceTB/SmolVLM-256M-Instruct, or give it a file's text from csi.read."
            )

    async def plan_chat(self, request: ChatRequest, caller: Caller) -> Plan:
        contract = Contract()
        if request.params.response_format or request.params.tools:
            sources = sources_of(request.messages, request.params)
            contract = await self._compiler.contract(request.params, sources, caller)
        image_texts = await self._image_texts(request.messages)
        return await asyncio.to_thread(self.planner.chat, request, contract, image_texts)

    async def _image_texts(self, messages: Sequence[Message]) -> list[str]:
        """The placeholders that the model's processor writes for each image."""
        name, length, pictures = self.spec.name, self.info.context_length, pictures_of(messages)
        texts: list[str] = []
        tokens = 0
        for picture in pictures:
            texts.append(
                await self._engine.placeholder(ImageSize(name, picture.width, picture.height))
            )
            if (tokens := tokens + len(self.tokenizer.encode(texts[-1]))) >= length:
                raise InvalidRequest(
                    f"{len(texts)} of the {len(pictures)} images and pages already take "
                    f"{tokens:,} tokens, and the context of model '{name}' holds {length:,}. "
                    "Show fewer at once; csi.render splits a PDF into its pages."
                )
        return texts

    async def _plan_completion(
        self, request: CompletionRequest, caller: Caller
    ) -> tuple[Plan, CompletionAppend | None]:
        """The plan, and the event that echoes the prompt if the request asks for that."""
        contract = await self._compiler.contract(request.params, [request.prompt], caller)
        plan = await asyncio.to_thread(self.planner.completion, request, contract)
        if not request.params.echo:
            return plan, None
        if (top := top_logprobs(request.params)) is None:
            return plan, CompletionAppend(request.prompt)
        scored = [TokenLogprobs(math.nan, [])]
        if len(plan.prompt) > 1:
            job = ScoreTokens(self.spec.name, plan.prompt, 1, top, caller=caller)
            scored += (await self._engine.score(job)).tokens
        pairs = zip(plan.prompt, scored, strict=True)
        rows = await asyncio.to_thread(lambda: [distribution(self.tokenizer, *p) for p in pairs])
        return plan, CompletionAppend(request.prompt, rows)

    async def _reply(
        self, plan: Plan, request: ChatRequest | CompletionRequest, caller: Caller, live: bool
    ) -> AsyncGenerator[ChatEvent, None]:
        """Generates until an attempt keeps the contract. The first one nearly always does."""
        verifier = Verifier(self._compiler, plan.contract, caller, hold=plan.held)
        for params in verifier.attempts(request.params):
            job, steering = self._job(plan, params, caller, live), None
            if isinstance(request, ChatRequest):
                steering = steering_for(self._engine, self.info, plan, request, job)
            if steering:
                job = replace(job, gather=1)  # What follows a revised token is thrown away.
            async with aclosing(verifier.check(self._generate(plan, job, steering))) as events:
                async for event in events:
                    yield event
            if tighter := await verifier.tighten():
                plan = await asyncio.to_thread(self.planner.under, plan, tighter)

    def _job(
        self, plan: Plan, params: ChatParams | CompletionParams, caller: Caller, live: bool
    ) -> Generate:
        sampling = Sampling(
            temperature=params.temperature or 0.0,
            top_k=params.top_k or None,
            top_p=1.0 if params.top_p is None else params.top_p,
            frequency_penalty=params.frequency_penalty or 0.0,
            presence_penalty=params.presence_penalty or 0.0,
            seed=params.seed,
        )
        return Generate(
            self.spec.name,
            plan.prompt,
            plan.max_tokens,
            plan.stop_tokens,
            sampling,
            plan.grammar,
            top_logprobs(params),
            caller,
            images=plan.images,
            # A stop string is looked for here, and the engine would write on past it.
            gather=1 if live or params.stop else _GATHERED_TOKENS,
            adapter=self._adapter,
        )

    async def _generate(
        self, plan: Plan, job: Generate, steering: Steering | None
    ) -> AsyncGenerator[ChatEvent, None]:
        """One attempt. No event goes out before the engine's first step, which may be a refusal."""
        transcript, limit = Transcript(plan), plan.reasoning_limit
        written = transcript.tokens
        note_local(self.tokenizer, plan.prompt, written)
        finish: Finish | None = None if plan.max_tokens else "length"
        while finish is None:
            async with aclosing((steering or self._engine).generate(job)) as steps:
                async for step in steps:
                    if finish := transcript.read(step, limit, merged=job.gather > 1):
                        break
                    for event in transcript.take():
                        yield event
            if finish == "reasoning_limit":
                grammar = await asyncio.to_thread(
                    self.planner.grammar_after_reasoning, plan.contract
                )
                # The engine finds all of this prompt in its cache.
                prompt, left = plan.prompt + written, plan.max_tokens - len(written)
                job = replace(job, prompt=prompt, max_tokens=left, grammar=grammar)
                finish = limit = None

        if steering and (closed := steering.closed):
            events, reason, count = [*transcript.take(), closed.rest], closed.reason, closed.tokens
        else:
            reason = transcript.finish(cut_off=finish == "length", masked=job.grammar is not None)
            events, count = transcript.take(), len(written)
        if steering and (assessment := steering.assessment()):
            events.append(assessment)
        for event in (*events, reason, TokenUsage(len(plan.prompt), count)):
            yield event
