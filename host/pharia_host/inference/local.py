"""Chat and completion on a model that the engine has loaded."""

import asyncio
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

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
    MessageBegin,
    TokenUsage,
    TopLogprobs,
)

from ..config.limits import Limits
from ..engine.client import Engine
from ..engine.jobs import Caller, Generate, ModelInfo, ModelSpec, Sampling, Score, TokenLogprobs
from ..errors import InvalidRequest
from .template import ChatTemplate
from .text import Detokenizer, StopFilter, distribution
from .tokenizer import Tokenizer


class LocalBackend:
    def __init__(
        self,
        engine: Engine,
        spec: ModelSpec,
        info: ModelInfo,
        limits: Limits,
        format: str | None = None,
    ) -> None:
        self._engine = engine
        self._name = spec.name
        self._info = info
        self._limits = limits
        self.tokenizer = Tokenizer(spec.folder)
        self._template = ChatTemplate.find(spec.folder, self.tokenizer.named)

    def answer_prompt(self, messages: Sequence[Message]) -> list[int]:
        """The conversation with reasoning off, up to the answer's first token. It blocks."""
        if self._template is None:
            raise InvalidRequest(f"Model '{self._name}' has no chat template. Use a completion.")
        turns = [
            {"role": str(m.role), "content": self.tokenizer.quote(m.content or "")}
            for m in messages
        ]
        return self.tokenizer.encode(self._template.render(turns))

    async def chat_stream(
        self, request: ChatRequest, caller: Caller
    ) -> AsyncGenerator[ChatEvent, None]:
        params = request.params
        prompt = await asyncio.to_thread(self.answer_prompt, request.messages)
        job = self._job(prompt, params, params.max_completion_tokens or params.max_tokens, caller)
        yield MessageBegin("assistant")
        async with aclosing(self._text(job, params.stop, False)) as events:
            async for event in events:
                yield (
                    MessageAppend(event.text, event.logprobs)
                    if isinstance(event, CompletionAppend)
                    else event
                )

    async def completion_stream(
        self, request: CompletionRequest, caller: Caller
    ) -> AsyncGenerator[CompletionEvent, None]:
        params = request.params
        prompt = await asyncio.to_thread(self.tokenizer.encode, request.prompt, framed=True)
        job = self._job(prompt, params, params.max_tokens, caller)
        if params.echo:
            scores = []
            if job.logprobs is not None:
                scored = await self._engine.score(
                    Score(self._name, prompt, 1, job.logprobs, caller=caller)
                )
                scores = [TokenLogprobs(math.nan, []), *scored.tokens]
            yield CompletionAppend(
                request.prompt,
                [distribution(self.tokenizer, *pair) for pair in zip(prompt, scores, strict=False)],
            )
        async with aclosing(self._text(job, params.stop, params.return_special_tokens)) as events:
            async for event in events:
                yield event

    def _job(
        self,
        prompt: list[int],
        params: ChatParams | CompletionParams,
        max_tokens: int | None,
        caller: Caller,
    ) -> Generate:
        room = self._info.context_length - len(prompt)
        if room < 1:
            raise InvalidRequest(
                f"The prompt has {len(prompt):,} tokens, but the context of model "
                f"'{self._name}' holds {self._info.context_length:,}."
            )
        sampling = Sampling(
            params.temperature or 0.0,
            params.top_k,
            1.0 if params.top_p is None else params.top_p,
            params.frequency_penalty or 0.0,
            params.presence_penalty or 0.0,
            params.seed,
        )
        top = (
            params.logprobs.top
            if isinstance(params.logprobs, TopLogprobs)
            else None
            if params.logprobs == "no"
            else 0
        )
        return Generate(
            self._name,
            prompt,
            min(room, max_tokens or self._limits.default_max_tokens),
            self.tokenizer.stop_tokens,
            sampling,
            None,
            top,
            caller,
        )

    async def _text(
        self, job: Generate, stop: list[str], special: bool
    ) -> AsyncGenerator[CompletionEvent, None]:
        decoder, stops, count, reason = (
            Detokenizer(self.tokenizer),
            StopFilter(stop),
            0,
            FinishReason.STOP,
        )
        async with aclosing(self._engine.generate(job)) as steps:
            async for step in steps:
                for at, token in enumerate(step.tokens):
                    count += not stops.stopped
                    hidden = not special and (
                        token in self.tokenizer.special or token in job.stop_tokens
                    )
                    for piece in stops.push(
                        decoder.push(
                            token, step.logprobs[at] if step.logprobs else None, hidden=hidden
                        )
                    ):
                        yield CompletionAppend(piece.text, decoder.logprobs(piece))
                if stops.stopped:
                    break
                if step.finish:
                    reason = FinishReason(step.finish)
        for piece in stops.push(decoder.flush()) + stops.flush():
            yield CompletionAppend(piece.text, decoder.logprobs(piece))
        yield reason
        yield TokenUsage(len(job.prompt), count)
