"""From a request to a prompt, a grammar and a token budget that agree with one another."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from pharia_skill.csi.inference import (
    ChatParams,
    ChatRequest,
    CompletionParams,
    CompletionRequest,
    JsonSchema,
    Message,
    ReasoningEffort,
    ToolCall,
)
from pharia_skill.csi.wire import dumps

from ..config.limits import Limits
from ..constraints.compiler import loosened_for
from ..constraints.contract import Contract
from ..constraints.json.fillers import filler
from ..constraints.json.schema import Schema
from ..constraints.lark import GrammarError, may_start
from ..constraints.written.as_text import for_local_model
from ..engine.jobs import ModelInfo, ModelSpec, PromptImage
from ..errors import InvalidRequest, PromptTooLong
from ..files.pictures import pictures_of
from ..formats.format import CallIds, Format, Thinking
from ..formats.grammar import could_pass_for_call, reply_grammar
from ..formats.selection import select_dialect
from ..formats.template import ChatTemplate
from ..text.tokenizer import Tokenizer
from .model import changed
from .prompt import Prompt, Prompter

_REASONING_PERCENT = 60
"""Where a reply must end in an answer or a call, its reasoning gets this share of the tokens."""

_GRAMMARS_KEPT = 64


@dataclass(frozen=True)
class Plan:
    """All that is needed to generate a reply and to read it."""

    tokenizer: Tokenizer
    contract: Contract
    prompt: list[int]
    max_tokens: int
    grammar: str | None
    stop_tokens: frozenset[int]
    stop_strings: Sequence[str]
    hidden: frozenset[int]
    """The tokens that have no text in the reply."""
    held: bool
    """The grammar alone cannot vouch for the reply, so none of it goes out before its check."""

    format: Format | None = None
    """How the model marks reasoning and calls. A completion has none, nor any field below."""
    thinking: Thinking = Thinking.NO
    lead: str = ""
    reasoning_limit: int | None = None
    """Reasoning that is still open after this many tokens is closed."""
    past_call_ids: tuple[str, ...] = ()
    images: tuple[PromptImage, ...] = ()


class Planner:
    """Plans the requests of one model. Making one blocks, and so does each method."""

    def __init__(
        self, spec: ModelSpec, info: ModelInfo, limits: Limits, format_name: str | None
    ) -> None:
        self.tokenizer = tokenizer = Tokenizer(spec.folder)
        self.window = Window(spec.name, info.context_length, tokenizer, limits.default_max_tokens)
        template = ChatTemplate.find(spec.folder, tokenizer.named)
        dialect = select_dialect(
            spec.name, template, tokenizer.markers, tokenizer.stop_markers, format_name
        )
        self.format = format = dialect.format
        self._prompter = Prompter(template, dialect, tokenizer) if template else None
        self._image_marker = info.image_marker
        known = sorted(format.markers(tokenizer.markers))
        self._markers = {text: tokenizer.markers[text] for text in known}
        self._markers_without_calls = format.markers(known, calls=False)
        # A config may list the token that ends the reasoning, which must not end the reply.
        others = tokenizer.stop_tokens - self._ids(known)
        self._stop_tokens = others | self._ids(format.stop_markers)
        # A skill sends the same schemas with every call, and writing out their grammar is slow.
        self._enforcement = lru_cache(_GRAMMARS_KEPT)(self._find_enforcement)
        self._grammar = lru_cache(_GRAMMARS_KEPT)(self._build_grammar)

    def chat(self, request: ChatRequest, contract: Contract, image_texts: Sequence[str]) -> Plan:
        """`image_texts` has the placeholder tokens of each image, as text."""
        messages, params, window = request.messages, request.params, self.window
        window.refuse_long(messages, params)
        contract = loosened_for(contract, request)
        wanted = params.response_format
        if contract.source and isinstance(wanted, JsonSchema) and wanted.schema:
            shown = changed(wanted, schema=for_local_model(wanted.schema, contract.source))
            params = changed(params, response_format=shown)
        prompt, ids = self._render(messages, params, image_texts), None
        if isinstance(wanted, JsonSchema):
            ids = window.encode_if_roomy(prompt.text, params)
            if ids is None:
                # The grammar enforces the schema anyway, so it must not crowd out the conversation.
                prompt = self._render(messages, params, image_texts, show_schema=False)
        ids = ids or window.encode(prompt.text)
        thinking, grammar, held = self._enforcement(contract, prompt.thinking, prompt.lead)

        max_tokens, reasoning_limit = window.max_tokens(ids, params), None
        if contract.answer or contract.forced:
            shortest = (
                self._shortest_reply(contract, thinking, prompt.lead) if params.on_limit else 0
            )
            if shortest > max_tokens:
                raise InvalidRequest(
                    f"A valid reply takes at least {shortest:,} tokens, but there is room for only "
                    f"{max_tokens:,}. Raise max_tokens, or require less in the schema."
                )
            if thinking is not Thinking.NO:
                reasoning_limit = min(max_tokens * _REASONING_PERCENT // 100, max_tokens - shortest)
        # The parser needs to see the format's markers, but no other special token is text.
        markup = self._ids(self._markers if contract.tools else self._markers_without_calls)
        return Plan(
            self.tokenizer,
            contract,
            ids,
            max_tokens,
            grammar,
            self._stop_tokens,
            stop_strings=[] if contract.answer else params.stop,
            hidden=(self.tokenizer.special - markup) | self._stop_tokens,
            held=held,
            format=self.format,
            thinking=thinking,
            lead=prompt.lead,
            reasoning_limit=reasoning_limit,
            past_call_ids=tuple(call.id for m in messages for call in m.tool_calls or ()),
            images=tuple(PromptImage(p.data, p.width, p.height) for p in pictures_of(messages)),
        )

    def completion(self, request: CompletionRequest, contract: Contract) -> Plan:
        tokenizer, params = self.tokenizer, request.params
        if not (text := request.prompt or tokenizer.named.get("bos_token")):
            raise InvalidRequest(
                f"The prompt is empty, and model '{self.window.model}' has no BOS token."
            )
        ids = self.window.encode(text, framed=True)
        contract = loosened_for(contract, request)
        answer = contract.answer
        shows_special = params.return_special_tokens and not answer
        return Plan(
            tokenizer,
            contract,
            ids,
            self.window.max_tokens(ids, params),
            answer.grammar if answer else None,
            tokenizer.stop_tokens,
            stop_strings=[] if answer else params.stop,
            hidden=frozenset() if shows_special else tokenizer.special | tokenizer.stop_tokens,
            held=bool(contract.gaps),
        )

    def under(self, plan: Plan, contract: Contract) -> Plan:
        """The same prompt, with the grammar of a tighter contract."""
        if plan.format is None and contract.answer:
            return replace(plan, contract=contract, grammar=contract.answer.grammar)
        grammar = self._grammar(contract, plan.thinking, plan.lead)
        return replace(plan, contract=contract, grammar=grammar)

    def answer_prompt(self, messages: Sequence[Message]) -> list[int]:
        """The conversation with reasoning off, up to the answer's first token."""
        params = ChatParams(reasoning_effort=ReasoningEffort.MINIMAL)
        self.window.refuse_long(messages, params)
        prompt = self._render(messages, params, ())
        opener = prompt.lead + self.format.reply_open + self.format.answer_open
        return self.window.encode(prompt.text + opener)

    @property
    def answer_end(self) -> int:
        """A token that ends an answer, and is no part of one."""
        return min(self._ids(self.format.stop_markers[:1]) or self._stop_tokens)

    def grammar_after_reasoning(self, contract: Contract) -> str:
        """A grammar that closes the reasoning at once, and goes on to the answer."""
        return self._grammar(contract, Thinking.NO, self.format.thinking.end)

    def _render(
        self,
        messages: Sequence[Message],
        params: ChatParams,
        image_texts: Sequence[str],
        *,
        show_schema: bool = True,
    ) -> Prompt:
        if self._prompter is None:
            raise InvalidRequest(
                f"Model '{self.window.model}' has no chat template, so it cannot chat. "
                "Ask it for a completion, or put a chat_template.jinja in its folder."
            )
        prompt = self._prompter.render(messages, params, show_schema=show_schema)
        if image_texts and (marker := self._image_marker):
            return replace(prompt, text=self._with_images(prompt.text, marker, image_texts))
        return prompt

    def _with_images(self, prompt: str, marker: str, image_texts: Sequence[str]) -> str:
        """The template has written one `marker` for each image, which its placeholders replace."""
        # A user's own mention of the marker is quoted, and stays text.
        quoted = self.tokenizer.quote(marker)
        stretches = [stretch.split(marker) for stretch in prompt.split(quoted)]
        if (found := sum(len(pieces) - 1 for pieces in stretches)) != len(image_texts):
            raise InvalidRequest(
                f"The conversation has {len(image_texts)} images, but the chat template of "
                f"model '{self.window.model}' writes {marker} {found} times. It must write one "
                "for each image."
            )
        texts = iter(image_texts)
        return quoted.join(
            first + "".join(next(texts) + piece for piece in rest) for first, *rest in stretches
        )

    def _find_enforcement(
        self, contract: Contract, thinking: Thinking, lead: str
    ) -> tuple[Thinking, str | None, bool]:
        """A plan's `thinking`, `grammar` and `held`."""
        format, answer = self.format, contract.answer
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
        return reply_grammar(self.format, contract, self._markers, thinking, lead)

    def _shortest_reply(self, contract: Contract, thinking: Thinking, lead: str) -> int:
        """The tokens of the shortest valid answer or call, which `on_limit` must have room for."""
        format, tokenizer = self.format, self.tokenizer
        try:
            if isinstance(contract.answer, Schema):
                count = len(tokenizer.encode_onward(filler(contract.answer.shape)))
                opening = format.reply_open + format.answer_open
            else:
                count = min(self._shortest_call(*tool) for tool in contract.tools.items())
                opening = format.reply_open
        except GrammarError as error:
            raise InvalidRequest(f"`on_limit` cannot be met: the schema {error}.") from error
        if thinking is Thinking.NO:
            return count + len(tokenizer.encode(lead + opening))
        return count + len(tokenizer.encode(format.thinking.empty + opening)) + 1

    def _shortest_call(self, name: str, schema: Schema) -> int:
        call = ToolCall(CallIds(self.format.ids)(None), name, json.loads(filler(schema.shape)))
        return len(self.tokenizer.encode(self.format.spell([call])))

    def _ids(self, markers: Iterable[str]) -> frozenset[int]:
        return frozenset(self._markers[text] for text in markers if text in self._markers)


@dataclass(frozen=True)
class Window:
    """A model's context, which the prompt and the reply share. A prompt is never shortened."""

    model: str
    length: int
    tokenizer: Tokenizer
    default_max_tokens: int

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        self._refuse_huge(text)
        ids = self.tokenizer.encode(text, framed=framed)
        if len(ids) > self.length:
            raise self._too_long(f"{len(ids):,} tokens")
        return ids

    def encode_if_roomy(self, text: str, params: ChatParams) -> list[int] | None:
        """`None` if the prompt would leave the reply too little room."""
        room = self.length - min(self._wanted(params), self.length // 4)
        if self.tokenizer.overflows(text, room):
            return None
        ids = self.tokenizer.encode(text)
        return ids if len(ids) <= room else None

    def refuse_long(self, messages: Sequence[Message], params: ChatParams) -> None:
        """Call it before a template runs, whose time may grow faster than what it is given."""
        calls = [call for message in messages for call in message.tool_calls or ()]
        if len(messages) + len(calls) > self.length:
            raise self._too_long(f"{len(messages) + len(calls):,} messages and tool calls")
        tools = [] if params.tool_choice == "none" else params.tools or []
        self._refuse_huge(
            "".join(message.content or "" for message in messages)
            + "".join(dumps(call.arguments) for call in calls)
            + "".join(tool.description or "" for tool in tools)
        )

    def max_tokens(self, prompt: list[int], params: ChatParams | CompletionParams) -> int:
        """What was asked for, or what the context has left."""
        wanted, room = self._wanted(params), self.length - len(prompt)
        if wanted and not room:
            raise self._too_long(f"{len(prompt):,} tokens")
        return min(wanted, room)

    def _refuse_huge(self, text: str) -> None:
        """Tokenizing all of many megabytes would take long, and only to refuse them."""
        if self.tokenizer.overflows(text, self.length):
            raise self._too_long(f"{len(text):,} characters")

    def _wanted(self, params: ChatParams | CompletionParams) -> int:
        newer = params.max_completion_tokens if isinstance(params, ChatParams) else None
        return next(n for n in (newer, params.max_tokens, self.default_max_tokens) if n is not None)

    def _too_long(self, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"The prompt is too long: it has {size}, and the context of model '{self.model}' holds "
            f"{self.length:,} tokens, the reply included. Shorten it."
        )
