"""From a conversation to the text of a prompt, through the model's own chat template.

Templates differ in the turns that they accept, so the conversation is reshaped to fit. What a
template cannot express, such as tools, is said in plain words.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import Any

from pharia_skill.csi.inference import (
    ChatParams,
    Message,
    NamedToolChoice,
    ReasoningEffort,
    Role,
    Tool,
    ToolCall,
)

from ..errors import InvalidRequest
from ..files.pictures import parts_of
from ..formats.format import CallIds, Format, Thinking, to_json
from ..formats.selection import Dialect
from ..formats.template import (
    IMAGE,
    REASONING_KEYS,
    ChatTemplate,
    Conventions,
    Turn,
    call_entry,
    tool_entry,
)
from ..text.tokenizer import Tokenizer
from .schema_hint import adds_to, schema_instruction, schema_text

_PROBE = "xyzzy"

REASONING_OFF = (ReasoningEffort.MINIMAL, ReasoningEffort.LOW)
_Options = dict[str, Any]


@dataclass(frozen=True)
class Prompt:
    """A reply without reasoning begins with the whitespace `lead`."""

    text: str
    thinking: Thinking
    lead: str


class Prompter:
    """Renders conversations. It finds out what its template can do by trying it."""

    def __init__(self, template: ChatTemplate, dialect: Dialect, tokenizer: Tokenizer) -> None:
        self._template = template
        self._format = format = dialect.format
        self._conventions = dialect.conventions
        self._tokenizer = tokenizer
        self._switch = _ReasoningSwitch(template, format, tokenizer.markers)

        user, assistant = Message.user("u"), Message.assistant("a")
        system = Message.system(_PROBE)
        call = Message.assistant(None, [ToolCall("1", "f", {_PROBE: 1})])
        called = [user, call, Message.tool("r", "1")]
        self._native = native = format.name != "fallback"
        self._has_system = _PROBE in self._try([system, user])
        # A later system turn must be framed as one, and must not replace the first.
        short = self._try([system, user, assistant, user])
        long = self._try([system, user, assistant, system, user])
        framed = len(long) - len(short) > len(f"\n\n{_PROBE}")
        self._has_later_system = framed and long.count(_PROBE) == 2
        answered = self._try([system, user, assistant])
        self._forgets_system = bool(answered) and _PROBE not in answered
        self._lists_tools = native and _PROBE in self._try([user], [Tool(_PROBE)])
        self._has_calls_with_tools = native and _PROBE in self._try(called, [Tool("f")])
        self._has_calls_alone = native and _PROBE in self._try(called)
        self._inline = _inline_markers(format, tokenizer.markers, short)

    def render(
        self, messages: Sequence[Message], params: ChatParams, *, show_schema: bool = True
    ) -> Prompt:
        turns = _to_turns(messages, self._conventions, self._quote, self._inline)
        options = self._switch.options(params.reasoning_effort)
        tools = params.tools or []
        entries = self._quote([tool_entry(tool) for tool in tools if self._lists_tools])
        had_system = any(turn["role"] == "system" for turn in turns)
        if tools and not self._lists_tools and params.tool_choice != "none":
            turns = self._teach(turns, tools, params)
        if show_schema and (schema := self._schema(params)):
            if "response_format" in self._template.source:
                options["response_format"] = schema
            elif adds_to(schema, "\n".join(message.content or "" for message in messages)):
                turns = _with_instruction(turns, schema_instruction(schema))
        if turns and turns[0]["role"] == "system" and not had_system:
            text = self._default_system(entries, options) + turns[0]["content"]
            turns = [turns[0] | {"content": text}, *turns[1:]]
        if not self._has_system:
            turns = _without_system_turn(turns)
        elif self._forgets_system and turns[-1]["role"] != "user":
            turns = _with_system_in_last_question(turns)
        elif not self._has_later_system:
            turns = _with_one_system_turn(turns)
        text = self._render(turns, entries, options)
        text, thinking = self._switch.apply(text, params.reasoning_effort)
        return Prompt(text, thinking, self._format.lead(text, thinking))

    def _render(self, turns: list[Turn], tools: list[Turn], options: dict[str, Any]) -> str:
        """The first form of the conversation that the template does not refuse."""
        plain = _spelled_out(turns, self._format)
        has_calls = self._has_calls_with_tools if tools else self._has_calls_alone
        refusals = []
        # Some templates insist on an order of turns that a result with no call breaks.
        for form in [turns, plain] if has_calls and plain != turns else [plain]:
            for alternates in (False, True):
                shown = _alternating(form, self._format) if alternates else form
                try:
                    return self._template.render(self._conventions.adapt(shown), tools, **options)
                except InvalidRequest as refusal:
                    refusals.append(refusal)
        raise refusals[0]

    def _default_system(self, tools: list[Turn], options: dict[str, Any]) -> str:
        """The text that the template would have used, had we not added a system turn."""
        # Without tools or reasoning, a default system text only gives the model a name.
        if not (self._native or self._format.thinks):
            return ""
        system, user = {"role": "system", "content": _PROBE}, {"role": "user", "content": "u"}
        with suppress(InvalidRequest):
            default = self._template.render([user], tools, **options)
            own = self._template.render([system, user], tools, **options)
            before, found, after = own.partition(_PROBE)
            fits = len(default) > len(before + after)
            if found and fits and default.startswith(before) and default.endswith(after):
                return default[len(before) : len(default) - len(after)] + "\n\n"
        return ""

    def _teach(self, turns: list[Turn], tools: list[Tool], params: ChatParams) -> list[Turn]:
        choice = params.tool_choice
        if isinstance(choice, NamedToolChoice):
            tools = [tool for tool in tools if tool.name == choice.name]
        listing = "\n".join(self._quote(to_json(tool_entry(tool)["function"])) for tool in tools)
        call = ToolCall(CallIds(self._format.ids)(None), "function_name", {"argument": "value"})
        example = self._format.spell([call])
        system, *rest = _with_instruction(
            turns,
            f"You can call these functions:\n<tools>\n{listing}\n</tools>\n\n"
            f"To call a function, answer in this form:\n{example}",
        )
        if self._has_calls_with_tools:
            return [system, *rest]
        # A small model copies what it has seen itself do. It rarely calls without having made a
        # call, and calls for ever without having answered from a result.
        lesson = [("user", "Show me how you call a function."), ("assistant", example)]
        if rest and rest[-1]["role"] == "tool":
            lesson += [("user", _spell_result("42")), ("assistant", "The result is 42.")]
        return [system, *({"role": role, "content": text} for role, text in lesson), *rest]

    def _schema(self, params: ChatParams) -> str | None:
        text = schema_text(params.response_format)
        return text and self._tokenizer.quote(text)

    def _try(self, messages: list[Message], tools: Sequence[Tool] = ()) -> str:
        turns = _to_turns(messages, self._conventions, self._quote, ())
        try:
            return self._template.render(
                self._conventions.adapt(turns), [tool_entry(tool) for tool in tools]
            )
        except InvalidRequest:
            return ""

    def _quote(self, value: Any, keep: Collection[str] = ()) -> Any:
        match value:
            case str():
                return self._tokenizer.quote(value, keep)
            case dict():
                return {self._quote(key): self._quote(item) for key, item in value.items()}
            case list():
                return [self._quote(item) for item in value]
        return value


def _inline_markers(format: Format, vocabulary: Collection[str], conversation: str) -> set[str]:
    """The markers that may stand inside an assistant's turn, as they frame no turn themselves."""
    thinking = format.thinking
    framing = "".join([conversation, *format.stop_markers, *format.noise])
    tags = () if thinking.after.strip() else (thinking.open, thinking.close)
    return {m for m in format.markers(vocabulary) if m not in framing or m in tags}


class _ReasoningSwitch:
    """Turns a model's reasoning on and off, in its template's own way where there is one."""

    def __init__(self, template: ChatTemplate, format: Format, markers: Collection[str]) -> None:
        self._template = template
        self._syntax = format.thinking
        self._thinks = format.thinks
        self._may_think = format.thinks or format.thinking.open in markers
        self._setting = cache(self._find_setting)

    def options(self, effort: ReasoningEffort | None) -> _Options:
        """The template's variables for `effort`."""
        return dict(self._setting(effort)[0]) if effort else {}

    def apply(self, prompt: str, effort: ReasoningEffort | None) -> tuple[str, Thinking]:
        """The prompt, with the reasoning closed if it is to be off, and how the reply begins."""
        syntax = self._syntax
        state = syntax.at_end_of(prompt) if self._may_think else Thinking.NO
        if effort not in REASONING_OFF:
            must = state is Thinking.MAYBE and effort and self._thinks
            return prompt, Thinking.MUST if must else state
        if state is Thinking.UNDER_WAY:
            return prompt + syntax.end, Thinking.NO
        if state is Thinking.NO or not self._thinks:
            return prompt, Thinking.NO
        if self._setting(effort)[1] is Thinking.NO:
            # It closes the reasoning elsewhere, so it means not to here, as after a tool's result.
            return prompt, Thinking.MAYBE
        opens_when_on = self._setting(ReasoningEffort.HIGH)[1] is Thinking.UNDER_WAY
        return prompt if opens_when_on else prompt + syntax.empty, Thinking.NO

    def _find_setting(self, effort: ReasoningEffort) -> tuple[_Options, Thinking | None]:
        """Templates know different words, so try them and see how the prompt ends."""
        on = effort not in REASONING_OFF
        level = effort if on or f"{effort}" in self._template.source else ReasoningEffort.LOW
        switch: _Options = {"enable_thinking": on}
        levels = (str(level), "high") if on else (str(level), "none", "no_think")
        candidates = [switch | {"reasoning_effort": word} for word in levels]
        candidates += [switch, switch | {"thinking": on}]
        # Reasoning that is known to be open can at least be closed.
        best_first = [Thinking.UNDER_WAY, Thinking.MAYBE, None]
        best_first.insert(2 if on else 0, Thinking.NO)
        tried = ((options, self._state(options)) for options in candidates)
        return min(tried, key=lambda setting: best_first.index(setting[1]))

    def _state(self, options: _Options) -> Thinking | None:
        try:
            prompt = self._template.render([{"role": "user", "content": "u"}], None, **options)
        except InvalidRequest:
            return None
        return self._syntax.at_end_of(prompt)


def _to_turns(
    messages: Sequence[Message],
    conventions: Conventions,
    quote: Callable[..., Any],
    inline: Collection[str],
) -> list[Turn]:
    """Each result is paired with its call, under an id that the template accepts.

    No text may spell a marker, as even a system message often holds a user's document. The
    assistant keeps just those that stand `inline` in its reasoning and its calls.
    """
    new_id = CallIds(conventions.ids)
    unanswered: list[tuple[str, ToolCall]] = []
    turns = []
    for message in messages:
        role = Role.System if message.role == Role.Developer else message.role
        turn: Turn = {"role": str(role), "content": message.content or ""}
        if message.role != Role.Assistant:
            parts = parts_of(message)
            turn["content"] = "".join(quote(p) if isinstance(p, str) else IMAGE for p in parts)
        if message.role == Role.Assistant:
            turn["content"] = quote(turn["content"], inline)
            unanswered = [
                (call.id, replace(call, id=new_id(call.id))) for call in message.tool_calls or ()
            ]
            if unanswered:
                turn["tool_calls"] = [quote(call_entry(call)) for _, call in unanswered]
            if message.reasoning_content:
                turn |= dict.fromkeys(REASONING_KEYS, quote(message.reasoning_content))
        elif message.role == Role.Tool:
            # A result with no id answers the first call that is still open.
            pair = next((p for p in unanswered if (message.tool_call_id or p[0]) == p[0]), None)
            if pair:
                unanswered.remove(pair)
                turn |= quote({"tool_call_id": pair[1].id, "name": pair[1].name})
            else:
                turn["tool_call_id"] = quote(new_id(message.tool_call_id))
        turns.append(turn)
    return _one_call_each(turns) if conventions.one_call_per_turn else turns


def _spelled_out(turns: list[Turn], format: Format) -> list[Turn]:
    """Calls as the assistant's text and results as the user's, for a template without either."""
    plain: list[Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            results = (_spell_result(turn["content"]) for turn in group)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for turn in group:
            calls = [ToolCall(c["id"], **c["function"]) for c in turn.get("tool_calls", ())]
            content = [turn["content"], format.spell(calls) if calls else ""]
            kept = {key: value for key, value in turn.items() if key != "tool_calls"}
            plain.append(kept | {"content": "\n".join(filter(None, content))})
    return plain


def _spell_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


def _with_one_system_turn(turns: list[Turn]) -> list[Turn]:
    texts = [turn["content"] for turn in turns if turn["role"] == "system"]
    others = [turn for turn in turns if turn["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others] if texts else others


def _without_system_turn(turns: list[Turn]) -> list[Turn]:
    """What the system says goes in front of what the user says first."""
    first, *rest = _with_one_system_turn(turns)
    if first["role"] != "system":
        return turns
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [first | {"role": "user"}, *rest]


def _with_system_in_last_question(turns: list[Turn]) -> list[Turn]:
    """For a template that puts the system text there itself, but drops it once a turn follows."""
    first, *rest = _with_one_system_turn(turns)
    asked = [at for at, turn in enumerate(rest) if turn["role"] == "user"]
    if first["role"] != "system" or not asked:
        return turns
    return [*rest[: asked[-1]], *_without_system_turn([first, *rest[asked[-1] :]])]


def _alternating(turns: list[Turn], format: Format) -> list[Turn]:
    """For a template that wants the user and the assistant to speak in turn, the user first.

    Results that the user speaks after, with no answer between, become part of the user's turn.
    """
    spoken: list[Turn] = []
    for in_round, group in groupby(turns[::-1], lambda t: t["role"] == "tool" or "tool_calls" in t):
        part = list(group)[::-1]
        interrupted = in_round and spoken and spoken[-1]["role"] == "user"
        spoken += (_spelled_out(part, format) if interrupted else part)[::-1]
    merged: list[Turn] = []
    for turn in spoken[::-1]:
        last = merged[-1] if merged else {"role": "system"}
        if last["role"] == "system" and turn["role"] == "assistant" and len(merged) < 2:
            merged.append({"role": "user", "content": ""})
        if merged and last["role"] == turn["role"] != "tool" and "tool_calls" not in last:
            text = "\n\n".join(filter(None, [last["content"], turn["content"]]))
            merged[-1] = last | turn | {"content": text}
        else:
            merged.append(turn)
    return merged


def _with_instruction(turns: list[Turn], text: str) -> list[Turn]:
    if turns and turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _one_call_each(turns: list[Turn]) -> list[Turn]:
    """Parallel calls become a turn each, followed by its result."""
    results = {turn["tool_call_id"]: turn for turn in turns if turn["role"] == "tool"}
    split: list[Turn] = []
    for turn in turns:
        for number, call in enumerate(turn.get("tool_calls", ())):
            said = {"role": "assistant", "content": ""} if number else turn
            split.append(said | {"tool_calls": [call]})
            split += [results.pop(call["id"])] if call["id"] in results else []
        if "tool_calls" not in turn and (turn["role"] != "tool" or turn["tool_call_id"] in results):
            split.append(turn)
    return split
