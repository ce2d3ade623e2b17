"""What a request's constraints are compiled from, and the cache of those compiled lately."""

import json
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from cachetools import LRUCache

from pharia_skill.csi.inference import (
    ChatParams,
    CompletionParams,
    Grammar,
    JsonSchema,
    Regex,
    ResponseFormat,
    Tool,
)

from ..config.limits import Limits
from ..errors import InvalidRequest
from .ebnf import Ebnf
from .json.check import QUOTE
from .json.quotes import NothingToQuote, QuoteSources
from .json.schema import Schema, plain_size
from .lark import Check, GrammarError, Rules
from .regex import WholeRegex, is_plain_regex

_LARGE = 32 << 10
_REGEX_SIZE = 20
_CACHED_CHARACTERS = 8_000_000
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_FEW_VALUES, _FEW_CHARACTERS = 500, 16 << 10


class Constraint(Protocol):
    @property
    def gaps(self) -> frozenset[str]:
        """The keywords that the grammar does not enforce, which only `check` can."""

    @property
    def grammar(self) -> str:
        """For a reply that holds nothing else."""

    @property
    def check(self) -> Check: ...

    def rule(self, rules: Rules) -> str:
        """Add the grammar to `rules`, and return its name there."""


@dataclass(frozen=True)
class Recipe:
    """`what` names the constraint in a refusal. `failed` are replies that broke it."""

    what: str = field(compare=False)
    kind: Literal["schema", "arguments", "regex", "grammar"]
    source: str
    sources: QuoteSources | None = None
    failed: tuple[str, ...] = ()

    @property
    def stages(self) -> list["Recipe"]:
        """A schema is first compiled without its sources, which change from request to request."""
        return [replace(self, sources=None), self] if self.sources else [self]

    def plain_size(self) -> int | None:
        """What it costs to compile, in parts of a schema. `None` if nobody can tell."""
        quoted = len(self.sources.joined) if self.sources else 0
        if self.kind == "grammar" or self.failed or len(self.source) + quoted > _LARGE:
            return None
        if self.kind == "regex":
            return _REGEX_SIZE if is_plain_regex(self.source) else None
        size = plain_size(json.loads(self.source))
        return size and size + quoted // 100

    def build(self) -> Constraint | None:
        """Blocks. `None` for a tool that needs a quote which the sources do not hold."""
        try:
            if self.kind in ("regex", "grammar"):
                return WholeRegex(self.source) if self.kind == "regex" else Ebnf(self.source)
            document, is_tool = json.loads(self.source), self.kind == "arguments"
            return Schema(
                _as_arguments(document) if is_tool else document,
                objects_only=is_tool,
                sources=self.sources,
                failed=self.failed,
            )
        except GrammarError as error:
            if isinstance(error, NothingToQuote) and self.kind == "arguments":
                return None
            raise InvalidRequest(f"{self.what} {error}.") from error
        except RecursionError as error:
            raise InvalidRequest(f"{self.what} is nested too deeply. Flatten it.") from error


def build_all(recipes: Iterable[Recipe]) -> list[Constraint | None]:
    return [recipe.build() for recipe in recipes]


def _cache(count: int) -> LRUCache[Recipe, tuple[Constraint, int]]:
    """Bounded by characters too, since a short source can have a long grammar."""
    least = _CACHED_CHARACTERS // count
    return LRUCache(_CACHED_CHARACTERS, lambda entry: max(least, entry[1]))


# Those with quotes are kept apart, since most sources come only once and would push the others out.
_PLAIN, _QUOTING, _LOCK = _cache(512), _cache(16), threading.Lock()


def cached(recipe: Recipe) -> Constraint | None:
    with _LOCK:
        entry = (_QUOTING if recipe.sources else _PLAIN).get(recipe)
    return entry[0] if entry else None


def remember(recipe: Recipe, constraint: Constraint | None) -> Constraint | None:
    if constraint:
        size = min(len(recipe.source) + len(constraint.grammar), _CACHED_CHARACTERS)
        with _LOCK:
            (_QUOTING if recipe.sources else _PLAIN)[recipe] = constraint, size
    return constraint


def compile_here(recipe: Recipe) -> Constraint | None:
    """Blocks, with no budget. The server asks a `Compiler` instead."""
    return [cached(stage) or remember(stage, stage.build()) for stage in recipe.stages][-1]


def _as_arguments(document: dict[str, Any]) -> dict[str, Any]:
    """A function that lists no parameters takes none."""
    bare = document.keys() <= {"type", "properties", "required", "title"}
    if bare and document.get("properties") == {}:
        return document | {"additionalProperties": bool(document.get("required"))}
    return document


def has_small_constraints(params: ChatParams | CompletionParams) -> bool:
    """Whether its schemas and tools are small enough to write out on the event loop."""
    tools = (params.tools or []) if isinstance(params, ChatParams) else []
    values: list[object] = [params.response_format, tools]
    characters = 0
    for value in values:
        if isinstance(value, JsonSchema | Tool | Regex | Grammar):
            value = vars(value)
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, dict | list | tuple):
            if len(values) + len(value) > _FEW_VALUES:
                return False
            values += (*value, *value.values()) if isinstance(value, dict) else value
        elif isinstance(value, int):
            characters += value.bit_length()
    return characters <= _FEW_CHARACTERS


def answer_recipe(
    format: ResponseFormat | None, limits: Limits, sources: QuoteSources | None = None
) -> Recipe | None:
    match format:
        case JsonSchema(schema=schema) if schema is not None:
            recipe = Recipe("The response schema", "schema", _source(schema))
        case "json_object" | JsonSchema():
            recipe = Recipe("The response schema", "schema", '{"type": "object"}')
        case Regex(pattern):
            recipe, sources = Recipe("The regex", "regex", pattern), None
        case Grammar(grammar):
            recipe, sources = Recipe("The grammar", "grammar", grammar), None
        case _:
            return None
    return _checked(recipe, sources, limits)


def argument_recipes(
    tools: list[Tool], limits: Limits, sources: QuoteSources | None = None
) -> dict[str, Recipe]:
    """Each tool's schema is compiled alone, so its references stay its own."""
    texts = {tool.name: _source(tool.input_schema or _NO_ARGUMENTS) for tool in tools}
    if len(texts) > 1:
        _check_size("The tools' schemas together", "are", "".join(texts.values()), limits)
    return {
        name: _checked(Recipe(f"The schema of tool '{name}'", "arguments", text), sources, limits)
        for name, text in texts.items()
    }


def _checked(recipe: Recipe, sources: QuoteSources | None, limits: Limits) -> Recipe:
    _check_size(recipe.what, "is", recipe.source, limits)
    if sources is None or f'"format":"{QUOTE}"' not in recipe.source:
        return recipe
    _check_size("The sources of the quotes", "are", "".join(sources.texts), limits)
    return replace(recipe, sources=sources)


def _source(schema: dict[str, Any]) -> str:
    """The cache's key. It keeps the order of properties, which is the order of the reply."""
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def _check_size(what: str, verb: str, source: str, limits: Limits) -> None:
    if (size := len(source.encode(errors="replace"))) > limits.constraint_size:
        raise InvalidRequest(
            f"{what} {verb} {size:,} bytes, over {limits.describe('constraint_size')}."
        )
