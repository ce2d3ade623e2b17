"""Chat and completion on a model that the engine has loaded."""

import asyncio
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from pharia_skill.csi.inference import (
    ChatEvent,
    ChatParams,
    ChatRequest,
    CompletionAppend,
    CompletionEvent,
    CompletionParams,
    CompletionRequest,
    FinishReason,
    Message,
    MessageAppend,
    TokenUsage,
    TopLogprobs,
)
from pharia_skill.csi.quotes import sources_of

from ..caller import Caller
from ..config.limits import Limits
from ..constraints.compiler import Compiler
from ..constraints.contract import Contract
from ..engine.client import Engine
from ..engine.jobs import Generate, ModelInfo, ModelSpec, Sampling, ScoreTokens, TokenLogprobs
from ..errors import InvalidRequest
from ..formats.selection import select_dialect
from ..formats.template import ChatTemplate
from ..tasks import Shared
from ..text.tokenizer import Tokenizer
from ..workers.pool import Workers
from .decode import Detokenizer, StopFilter, distribution
from .generation import generate
from .plan import Plan, Planner
from .replier import Replier
from .siblings import Siblings
from .sight import SpelledImages, prompt_images, spell_images
from .transcript import Transcript
from .verify import Attempt, Verifier
from .window import Window
from .zones import without_unnamed_zones


class LocalBackend:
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
        self._engine = engine
        self._name = spec.name
        self.info = info
        self._compiler = Compiler(limits, workers)
        self._chats = Shared[tuple[Plan, int]]()
        self._completions = Shared[tuple[Contract, list[int], list[CompletionEvent]]]()
        self.tokenizer = tokenizer = Tokenizer(spec.folder)
        template = ChatTemplate.find(spec.folder, tokenizer.named)
        dialect = select_dialect(
            spec.name, template, tokenizer.markers, tokenizer.stop_markers, format
        )
        self.format = dialect.format
        self._window = Window(spec.name, info.context_length, tokenizer, limits.default_max_tokens)
        self._planner = Planner(self._window, template, dialect)
        self._replier = Replier(engine, info, self._planner, tokenizer, self.format)

    def answer_prompt(self, messages: Sequence[Message]) -> list[int]:
        """The conversation with reasoning off, up to the answer's first token. It blocks."""
        return self._planner.answer_prompt(messages)

    async def chat_stream(
        self, request: ChatRequest, caller: Caller
    ) -> AsyncGenerator[ChatEvent, None]:
        plan, shortest = await self._chats.get(
            Siblings(request), lambda: self._prepare_chat(request, caller)
        )

        def under(contract: Contract) -> Attempt[ChatParams, ChatEvent]:
            return partial(
                self._chat, *self._plan_chat(plan.request, contract, plan.images), caller
            )

        attempt = partial(self._chat, plan, shortest, caller)
        verifier = Verifier(self._compiler, plan.contract, caller)
        return verifier.enforce(request.params, attempt, hold=plan.held, under=under)

    async def completion_stream(
        self, request: CompletionRequest, caller: Caller
    ) -> AsyncGenerator[CompletionEvent, None]:
        contract, prompt, echo = await self._completions.get(
            Siblings(request), lambda: self._prepare_completion(request, caller)
        )

        def under(contract: Contract) -> Attempt[CompletionParams, CompletionEvent]:
            return partial(self._complete, contract, prompt, caller)

        return Verifier(self._compiler, contract, caller).enforce(
            request.params, under(contract), hold=bool(contract.gaps), opening=echo, under=under
        )

    async def _prepare_chat(self, request: ChatRequest, caller: Caller) -> tuple[Plan, int]:
        contract = Contract()
        if request.params.response_format or request.params.tools:
            request = await asyncio.to_thread(without_unnamed_zones, request)
            sources = sources_of(request.messages, request.params)
            contract = await self._compiler.contract(request.params, sources, caller)
        images = await spell_images(self._engine, self.info, self._window, request.messages)
        return await asyncio.to_thread(self._plan_chat, request, contract, images)

    def _plan_chat(
        self, request: ChatRequest, contract: Contract, images: SpelledImages | None
    ) -> tuple[Plan, int]:
        plan = self._planner.plan(request, contract, images)
        max_tokens = self._window.max_tokens(plan.prompt, request.params)
        return plan, self._replier.shortest_reply(plan, max_tokens)

    def _chat(
        self, plan: Plan, shortest: int, caller: Caller, params: ChatParams
    ) -> AsyncGenerator[ChatEvent, None]:
        job = self._job(plan.prompt, params, self._planner.stop_tokens, plan.grammar, caller)
        job = replace(job, images=prompt_images(plan.request.messages))
        return self._replier.reply(plan, job, shortest)

    async def _prepare_completion(
        self, request: CompletionRequest, caller: Caller
    ) -> tuple[Contract, list[int], list[CompletionEvent]]:
        """Its contract, its prompt, and the events that echo that."""
        contract = await self._compiler.contract(request.params, [request.prompt], caller)
        text = request.prompt or self.tokenizer.named.get("bos_token")
        if not text:
            raise InvalidRequest(f"The prompt is empty, and model '{self._name}' has no BOS token.")
        prompt = await asyncio.to_thread(self._window.encode, text, framed=True)
        echoes = request.params.echo
        return contract, prompt, [await self._echo(request, prompt, caller)] if echoes else []

    async def _complete(
        self, contract: Contract, prompt: list[int], caller: Caller, params: CompletionParams
    ) -> AsyncGenerator[CompletionEvent, None]:
        answer, stops = contract.answer, self.tokenizer.stop_tokens
        job = self._job(prompt, params, stops, answer.grammar if answer else None, caller)
        shows_special = params.return_special_tokens and not answer
        transcript = Transcript(
            Detokenizer(self.tokenizer),
            StopFilter([] if answer else params.stop),
            frozenset() if shows_special else self.tokenizer.special | stops,
        )
        async with aclosing(generate(self._engine, job, transcript)) as events:
            async for event in events:
                if isinstance(event, MessageAppend):
                    yield CompletionAppend(event.content, event.logprobs)
                elif isinstance(event, FinishReason | TokenUsage):
                    yield event

    async def _echo(
        self, request: CompletionRequest, prompt: list[int], caller: Caller
    ) -> CompletionAppend:
        if (top := _top_logprobs(request.params)) is None:
            return CompletionAppend(request.prompt)
        scored = [TokenLogprobs(math.nan, [])]
        if len(prompt) > 1:
            scores = await self._engine.score(
                ScoreTokens(self._name, prompt, 1, top, caller=caller)
            )
            scored += scores.tokens
        pairs = zip(prompt, scored, strict=True)
        logprobs = await asyncio.to_thread(
            lambda: [distribution(self.tokenizer, *p) for p in pairs]
        )
        return CompletionAppend(request.prompt, logprobs)

    def _job(
        self,
        prompt: list[int],
        params: ChatParams | CompletionParams,
        stops: frozenset[int],
        grammar: str | None,
        caller: Caller,
    ) -> Generate:
        sampling = Sampling(
            temperature=params.temperature or 0.0,
            top_k=params.top_k or None,
            top_p=1.0 if params.top_p is None else params.top_p,
            frequency_penalty=params.frequency_penalty or 0.0,
            presence_penalty=params.presence_penalty or 0.0,
            seed=params.seed,
        )
        max_tokens = self._window.max_tokens(prompt, params)
        top = _top_logprobs(params)
        return Generate(self._name, prompt, max_tokens, stops, sampling, grammar, top, caller)


def _top_logprobs(params: ChatParams | CompletionParams) -> int | None:
    if isinstance(params.logprobs, TopLogprobs):
        return params.logprobs.top
    return None if params.logprobs == "no" else 0
