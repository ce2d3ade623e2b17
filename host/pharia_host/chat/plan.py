"""From a chat request to a prompt, a grammar and a parser that agree with one another."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from pharia_skill.csi.inference import ChatParams, ChatRequest, JsonSchema, Message, ReasoningEffort

from ..constraints.contract import Contract
from ..constraints.matching import may_start
from ..errors import InvalidRequest
from ..formats.format import Thinking
from ..formats.grammar import could_pass_for_call, reply_grammar
from ..formats.ids import CallIds
from ..formats.parser import ReplyParser
from ..formats.selection import Dialect
from ..formats.template import ChatTemplate
from .decode import Detokenizer, StopFilter
from .generation import ThinkingLimit
from .prompt import Prompt, Prompter
from .sight import SpelledImages
from .transcript import Transcript
from .window import Window

THINKING_PERCENT = 60
_GRAMMARS_KEPT = 64


@dataclass(frozen=True)
class Plan:
    """A reply that the grammar alone cannot vouch for is `held` until it has been checked."""

    request: ChatRequest
    contract: Contract
    prompt: list[int]
    lead: str
    thinking: Thinking
    grammar: str | None
    held: bool
    images: SpelledImages | None = None


class Planner:
    """`plan` and `answer_prompt` block."""

    def __init__(self, window: Window, template: ChatTemplate | None, dialect: Dialect) -> None:
        self._window = window
        self._tokenizer = tokenizer = window.tokenizer
        self._format = format = dialect.format
        self._prompter = Prompter(template, dialect, tokenizer) if template else None
        known = sorted(format.markers(tokenizer.markers))
        self._markers = {text: tokenizer.markers[text] for text in known}
        # A config may list the token that ends the reasoning, which must not end the reply.
        others = tokenizer.stop_tokens - self._ids(known)
        self.stop_tokens = others | self._ids(format.stop_markers)
        self._markers_without_calls = format.markers(known, calls=False)
        # A skill sends the same schemas with every call, and writing out their grammar is slow.
        self._enforcement = lru_cache(_GRAMMARS_KEPT)(self._find_enforcement)
        self._grammar = lru_cache(_GRAMMARS_KEPT)(self._build_grammar)

    def plan(self, request: ChatRequest, contract: Contract, images: SpelledImages | None) -> Plan:
        messages, params = request.messages, request.params
        prompt, ids = self._render(messages, params, images), None
        if isinstance(params.response_format, JsonSchema):
            ids = self._window.encode_if_roomy(prompt.text, params)
            if ids is None:
                # The grammar enforces the schema anyway, so it must not crowd out the conversation.
                prompt = self._render(messages, params, images, show_schema=False)
        ids = ids or self._window.encode(prompt.text)
        enforcement = self._enforcement(contract, prompt.thinking, prompt.lead)
        return Plan(request, contract, ids, prompt.lead, *enforcement, images)

    def answer_prompt(self, messages: Sequence[Message]) -> list[int]:
        prompt = self._render(messages, ChatParams(reasoning_effort=ReasoningEffort.MINIMAL))
        opener = prompt.lead + self._format.reply_open + self._format.answer_open
        return self._window.encode(prompt.text + opener)

    def transcript(self, plan: Plan) -> Transcript:
        format, tools, verbatim = self._format, plan.contract.tools, bool(plan.contract.answer)
        past = (call.id for message in plan.request.messages for call in message.tool_calls or ())
        new_id = CallIds(format.ids, secrets.token_hex(8), past)
        # The parser needs to see the format's markers, but no other special token is text.
        structure = self._ids(self._markers if tools else self._markers_without_calls)
        return Transcript(
            Detokenizer(self._tokenizer, starts_text=not verbatim),
            StopFilter([] if verbatim else plan.request.params.stop),
            (self._tokenizer.special - structure) | self.stop_tokens,
            ReplyParser(format, tools, new_id, plan.thinking, verbatim=verbatim, lead=plan.lead),
        )

    def thinking_limit(self, plan: Plan, max_tokens: int) -> ThinkingLimit | None:
        if not (plan.contract.answer or plan.contract.forced):
            return None
        closing = partial(self._grammar, plan.contract, Thinking.NO, self._format.thinking.end)
        return ThinkingLimit(max_tokens * THINKING_PERCENT // 100, closing)

    def _render(
        self,
        messages: Sequence[Message],
        params: ChatParams,
        images: SpelledImages | None = None,
        *,
        show_schema: bool = True,
    ) -> Prompt:
        if self._prompter is None:
            raise InvalidRequest(
                f"Model '{self._window.model}' has no chat template, so it cannot chat. "
                "Ask it for a completion, or put a chat_template.jinja in its folder."
            )
        self._window.refuse_long(messages, params)
        prompt = self._prompter.render(messages, params, show_schema=show_schema)
        return replace(prompt, text=images.put_into(prompt.text)) if images else prompt

    def _find_enforcement(
        self, contract: Contract, thinking: Thinking, lead: str
    ) -> tuple[Thinking, str | None, bool]:
        """A plan's `thinking`, `grammar` and `held`."""
        format, answer = self._format, contract.answer
        # If an answer could open like reasoning, only real reasoning in front tells them apart.
        if (thinking is Thinking.MAYBE and contract.binds) and (
            format.always_thinks or (answer and may_start(answer.grammar, format.thinking.open))
        ):
            thinking = Thinking.MUST
        needs_grammar = contract.binds or thinking is Thinking.MUST
        unclear = answer and contract.tools and could_pass_for_call(format, answer.grammar)
        grammar = self._grammar(contract, thinking, lead) if needs_grammar else None
        return thinking, grammar, bool(unclear or contract.gaps)

    def _build_grammar(self, contract: Contract, thinking: Thinking, lead: str) -> str:
        return reply_grammar(self._format, contract, self._markers, thinking, lead)

    def _ids(self, markers: Iterable[str]) -> frozenset[int]:
        return frozenset(self._markers[text] for text in markers if text in self._markers)
