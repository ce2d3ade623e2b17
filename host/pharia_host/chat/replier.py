"""Which steering a chat request needs. One that needs none goes straight to the engine."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from pharia_skill.csi.inference import ChatEvent, Role, Tool, ToolCall

from ..constraints.json.fillers import filler
from ..constraints.json.schema import Schema
from ..constraints.matching import GrammarError
from ..engine.client import Engine
from ..engine.jobs import Generate, ModelInfo
from ..errors import InvalidRequest
from ..formats.arguments import JSON
from ..formats.format import ARGUMENTS, NAME, Format, Thinking
from ..formats.ids import CallIds
from ..text.tokenizer import Tokenizer
from .generation import generate
from .plan import Plan, Planner
from .steering.arguments import Completer, optional_members
from .steering.calling import weigh_calling
from .steering.choices import Chooser
from .steering.closing import ReplyCloser
from .steering.declining import Decliner
from .steering.draft import ReplyDraft
from .steering.loop import Reviser, Steering
from .steering.options import has_choices
from .steering.quoting import Quoter
from .steering.weighing import Baselines, OptionScorer


class Replier:
    def __init__(
        self,
        engine: Engine,
        info: ModelInfo,
        planner: Planner,
        tokenizer: Tokenizer,
        format: Format,
    ) -> None:
        self._reuses_prefixes = info.reuses_prefixes
        self._engine = engine
        self._planner = planner
        self._tokenizer = tokenizer
        self._format = format
        self._json_calls = all(not s.entries and s.notation == JSON for s in format.calls)
        self._name_first = all(NAME in s.call.partition(ARGUMENTS)[0] for s in format.calls)
        # A vocabulary that has a token for the opening tag has been trained on it.
        self._untrained = format.name == "fallback" and not format.markers(tokenizer.markers) & {
            *format.triggers
        }
        self._baselines = Baselines()

    def shortest_reply(self, plan: Plan, max_tokens: int) -> int:
        """The tokens that closing a reply may take. It blocks, and refuses too low a limit."""
        contract, format = plan.contract, self._format
        if not plan.request.params.on_limit or not (contract.answer or contract.forced):
            return 0
        try:
            if isinstance(contract.answer, Schema):
                count = self._count(filler(contract.answer.shape))
                opening = format.reply_open + format.answer_open
            else:
                count = min(self._shortest_call(*tool) for tool in contract.tools.items())
                opening = format.reply_open
        except GrammarError as error:
            raise InvalidRequest(f"`on_limit` cannot be met: the schema {error}.") from error
        if plan.thinking is Thinking.NO:
            count += len(self._tokenizer.encode(plan.lead + opening))
        else:
            count += len(self._tokenizer.encode(format.thinking.empty + opening)) + 1
        if count > max_tokens:
            raise InvalidRequest(
                f"A valid reply takes at least {count:,} tokens, but there is room for only "
                f"{max_tokens:,}. Raise max_tokens, or require less in the schema."
            )
        return count

    def reply(self, plan: Plan, job: Generate, shortest: int) -> AsyncGenerator[ChatEvent, None]:
        contract = plan.contract
        is_open = contract.tools and not (contract.answer or contract.forced)
        is_asked = plan.request.messages[-1].role == Role.User and plan.thinking is Thinking.NO
        if self._untrained and is_open and is_asked:
            return self._reply_or_call(plan, job)
        return self._reply(plan, job, shortest)

    async def _reply_or_call(self, plan: Plan, job: Generate) -> AsyncGenerator[ChatEvent, None]:
        verdict = await weigh_calling(self._scorer(plan, job), self._format, _callable(plan))
        if verdict.tempted:
            params = replace(plan.request.params, tool_choice="none")
            request = replace(plan.request, params=params)
            contract = replace(plan.contract, tools={})
            plan = await asyncio.to_thread(self._planner.plan, request, contract, plan.images)
            job = replace(job, prompt=plan.prompt, grammar=plan.grammar)
        opening = verdict.opening and plan.lead + verdict.opening
        async with aclosing(self._reply(plan, job, 0, opening)) as events:
            async for event in events:
                yield event

    def _reply(
        self, plan: Plan, job: Generate, shortest: int, opening: str = ""
    ) -> AsyncGenerator[ChatEvent, None]:
        params, planner = plan.request.params, self._planner
        if limit := planner.thinking_limit(plan, job.max_tokens):
            limit = replace(limit, tokens=min(limit.tokens, job.max_tokens - shortest))
        revisers, steering = self._revisers(plan, job), None
        if revisers or opening or params.confidence or params.on_limit:
            if revisers or params.confidence:
                job = replace(job, measure="words" if revisers else "sampled")
            steering = Steering(
                self._engine,
                self._tokenizer,
                partial(self._draft, plan),
                revisers,
                ReplyCloser(job.max_tokens, self._count) if params.on_limit else None,
                confidence=params.confidence,
                opening=opening,
            )
        return generate(self._engine, job, planner.transcript(plan), limit, steering)

    def _revisers(self, plan: Plan, job: Generate) -> list[Reviser]:
        contract, scorer = plan.contract, self._scorer(plan, job)
        tools = _callable(plan) if self._name_first else []
        schemas = [contract.answer, *(contract.tools.values() if self._json_calls else ())]
        revisers: list[Reviser] = []
        if len(tools) > 1 or any(isinstance(s, Schema) and has_choices(s.shape) for s in schemas):
            revisers.append(Chooser(scorer, tools))
        if any(isinstance(schema, Schema) and schema.has_quotes for schema in schemas):
            revisers.append(Decliner(job.max_tokens))
            if self._reuses_prefixes:  # Or each span that is tried would cost the whole prompt.
                revisers.append(Quoter(scorer))
        if self._untrained and any(map(optional_members, contract.tools.values())):
            revisers.append(Completer(scorer, contract.tools))
        return revisers

    def _scorer(self, plan: Plan, job: Generate) -> OptionScorer:
        prompt, messages = self._planner.answer_prompt, plan.request.messages
        return OptionScorer(self._engine, self._tokenizer, prompt, self._baselines, job, messages)

    def _draft(self, plan: Plan) -> ReplyDraft:
        return ReplyDraft(
            self._planner.transcript(plan), plan.contract, json_calls=self._json_calls
        )

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode_onward(text))

    def _shortest_call(self, name: str, schema: Schema) -> int:
        call = ToolCall(CallIds(self._format.ids)(None), name, json.loads(filler(schema.shape)))
        return len(self._tokenizer.encode(self._format.spell([call])))


def _callable(plan: Plan) -> list[Tool]:
    return [tool for tool in plan.request.params.tools or () if tool.name in plan.contract.tools]
