"""The decorators that turn a typed function into a skill."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from pydantic import BaseModel

from .csi.csi import Csi
from .definition import HANDLER_NAMES, Definition, Kind, SignatureError, define
from .guest.handlers import MessageStream, SkillHandler
from .message_stream.writer import MessageWriter, Payload

Input = TypeVar("Input", bound=BaseModel)
Output = TypeVar("Output", bound=BaseModel)


def skill(function: Callable[[Csi, Input], Output]) -> Callable[[Csi, Input], Output]:
    """Make a skill that answers with one value. Its docstring is its description.

    The result is still a function, which a test can call with any `Csi`.
    """
    return _register("function", function)


def message_stream(
    function: Callable[[Csi, MessageWriter[Payload], Input], None],
) -> Callable[[Csi, MessageWriter[Payload], Input], None]:
    """Make a skill that streams its answer through a writer."""
    return _register("message_stream", function)


def agent(
    function: Callable[[Csi, MessageWriter[Payload], Input], None],
) -> Callable[[Csi, MessageWriter[Payload], Input], None]:
    """Make a streaming skill that continues a conversation, given as `AgentInput`."""
    return _register("message_stream", function)


def _register(kind: Kind, function: Callable[..., Any]) -> Callable[..., Any]:
    definition = define(kind, function, scope=sys._getframe(2).f_locals)
    plain = inspect.unwrap(function)
    module, name = plain.__globals__, HANDLER_NAMES[kind]
    if earlier := getattr(module.get(name), "definition", None):
        first = inspect.unwrap(earlier.function).__name__
        # The same name again is a reload, or a notebook's cell that runs twice.
        if first != plain.__name__:
            raise SignatureError(
                f"A module can hold only one skill, and this one has '{first}' and "
                f"'{plain.__name__}'. Move one of them to a module of its own."
            )
    handler = SkillHandler if kind == "function" else MessageStream
    module[name] = type(name, (handler,), {"definition": definition})
    if sys.platform == "wasi":
        return function

    traced = functools.partial(_traced, definition, plain.__name__)

    def call(*arguments: Any, **named: Any) -> Any:
        return traced(*arguments, **named)

    # Tests written for upstream find the handler in the `__globals__` of the decorated function.
    return functools.wraps(function)(FunctionType(call.__code__, module, closure=call.__closure__))


def _traced(definition: Definition, name: str, /, *arguments: Any, **named: Any) -> Any:
    # Imported late: a component has no OpenTelemetry, and its host traces it.
    from opentelemetry import trace

    with trace.get_tracer("pharia_skill").start_as_current_span(name) as span:
        if not span.is_recording():
            return definition.function(*arguments, **named)
        given = [*arguments, *named.values()]
        for input in (each for each in given if isinstance(each, BaseModel)):
            span.set_attribute("input", input.model_dump_json())
        result = definition.function(*arguments, **named)
        if isinstance(result, BaseModel):
            span.set_attribute("output", result.model_dump_json())
        elif recorder := next((each for each in given if hasattr(each, "skill_output")), None):
            span.set_attribute("output", recorder.skill_output())
        return result
