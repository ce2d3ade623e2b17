"""What a request demands of its reply, whichever backend writes it."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from pharia_skill.csi.inference import ChatParams, CompletionParams, Message, NamedToolChoice

from ..config.limits import Limits
from ..errors import InvalidRequest
from .json.quotes import QuoteSources
from .json.schema import Schema
from .lark import Check
from .recipe import (
    Constraint,
    Recipe,
    answer_recipe,
    argument_recipes,
    compile_here,
)
from .written.loosening import loosened, takes_values
from .written.source import Source

Recipes = Mapping[str | None, Recipe]
"""By the name of the tool, and under `None` for the answer."""


class Claim(NamedTuple):
    """That `text` passes `check`. It is the arguments of `tool`, or else the answer."""

    tool: str | None
    check: Check
    text: str


@dataclass(frozen=True)
class Contract:
    """`tools` are those of the `offered` that `tool_choice` lets the model call.

    Compiled constraints are cached, so requests that ask for the same have equal contracts.
    """

    answer: Constraint | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict, hash=False)
    offered: tuple[str, ...] = ()
    forced: bool = False
    parallel: bool = True
    recipes: Recipes = field(default_factory=dict, compare=False)
    source: Source | None = field(default=None, compare=False)
    """If it is set, a model may spell values as this does, and the reply has to be respelled."""

    @classmethod
    def of(
        cls, params: ChatParams | CompletionParams, limits: Limits, sources: Sequence[str] = ()
    ) -> Self:
        """Blocks. Raises `InvalidRequest` for a constraint that no reply could be held to."""
        return cls.assemble(params, recipes_of(params, limits, sources), compile_here)

    @classmethod
    def assemble(
        cls,
        params: ChatParams | CompletionParams,
        recipes: Recipes,
        compile: Callable[[Recipe], Constraint | None],
    ) -> Self:
        answer = compile(recipes[None]) if None in recipes else None
        closes = isinstance(params, ChatParams) and params.on_limit
        if closes and answer and not isinstance(answer, Schema):
            raise InvalidRequest(
                "`on_limit` can close JSON and tool calls, but not a regex or a grammar. "
                "Leave it out, and bound the repetitions instead."
            )
        if isinstance(params, CompletionParams) or not params.tools:
            return cls(answer, recipes=recipes)
        offered = tuple(tool.name for tool in params.tools)
        # A tool that needs a quote which the sources do not hold cannot be called, and is left out.
        compiled = {name: compile(recipes[name]) for name in offered}
        tools = {name: schema for name, schema in compiled.items() if isinstance(schema, Schema)}
        parallel = params.parallel_tool_calls is not False
        match params.tool_choice:
            case "none":
                return cls(answer, offered=offered, recipes=recipes)
            case NamedToolChoice(name):
                named = {key: schema for key, schema in tools.items() if key == name}
                parallel = params.parallel_tool_calls is True
                return cls(None, _callable(named), offered, True, parallel, recipes)
            case "required":
                return cls(None, _callable(tools), offered, True, parallel, recipes)
        return cls(answer, tools, offered, False, parallel, recipes)

    def loosened(self, source: Callable[[], Source], *, quoted: bool = False) -> Self:
        """It lets a model copy the amounts and dates of the source. It blocks."""
        every = [(None, self.answer), *self.tools.items()]
        strict = {name: s for name, s in every if isinstance(s, Schema) and takes_values(s)}
        if not strict:
            return self
        read = source()
        # The prompt shows such an answer's numbers as strings. A tool's stay as they are.
        loose = {
            name: loosened(schema, read, quoted=quoted or (not name and read.has_amounts_to_copy))
            for name, schema in strict.items()
        }
        if loose == strict:
            return self
        tools = {name: loose.get(name, schema) for name, schema in self.tools.items()}
        return replace(self, answer=loose.get(None, self.answer), tools=tools, source=read)

    @property
    def binds(self) -> bool:
        """Whether any reply could break it."""
        return bool(self.offered) or self.answer is not None

    @property
    def gaps(self) -> frozenset[str]:
        """The keywords that a grammar cannot enforce."""
        parts: list[Constraint | None] = [self.answer, *self.tools.values()]
        return frozenset(gap for part in parts if part for gap in part.gaps)

    def breach(self, message: Message, *, finished: bool) -> str | None:
        """What is wrong with a reply, apart from its `claims`."""
        calls = message.tool_calls or []
        for call in calls:
            if call.name not in self.tools:
                return f"it calls '{call.name}', which `tools` and `tool_choice` do not allow"
        if len(calls) > 1 and not self.parallel:
            return f"it makes {len(calls)} calls, though `parallel_tool_calls` is not on"
        if self.forced and finished and not calls:
            return "it calls no tool, though `tool_choice` demands it"
        return None

    def claims(self, message: Message, *, finished: bool) -> list[Claim]:
        """In a reply that was cut off, only the calls have to be right."""
        if calls := message.tool_calls:
            known = (call for call in calls if call.name in self.tools)
            return [Claim(c.name, self.tools[c.name].check, json.dumps(c.arguments)) for c in known]
        if self.answer and finished:
            return [Claim(None, self.answer.check, message.content or "")]
        return []


def recipes_of(
    params: ChatParams | CompletionParams, limits: Limits, sources: Sequence[str]
) -> Recipes:
    quotable = QuoteSources(tuple(sources))
    answer = answer_recipe(params.response_format, limits, quotable)
    recipes: dict[str | None, Recipe] = {None: answer} if answer else {}
    if isinstance(params, ChatParams) and params.tools:
        recipes.update(argument_recipes(params.tools, limits, quotable).items())
    return recipes


def first_fault(claims: Iterable[Claim]) -> str | None:
    for tool, check, text in claims:
        if fault := check.fault(text):
            return fault if tool is None else f"in the call to '{tool}', {fault}"
    return None


def _callable(tools: dict[str, Schema]) -> dict[str, Schema]:
    if not tools:
        raise InvalidRequest(
            "`tool_choice` demands a call that needs a quote, but the sources hold no text that "
            "fits it. Give other `sources`, or let the parameter be null."
        )
    return tools
