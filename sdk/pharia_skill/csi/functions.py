"""Plain typed Python functions as tools."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, create_model
from pydantic_core import PydanticSerializationError, to_json

from .errors import describe
from .inference.tool import Tool, ToolError, ToolOutput, ToolResult
from .numerals import dumps, exact
from .quotes import quoting
from .schemas import accepted_schema, readable


class FunctionTool:
    """A function with the schema of its signature and the description in its docstring."""

    def __init__(self, function: Callable[..., object]) -> None:
        plain = function.func if isinstance(function, functools.partial) else function
        name = getattr(plain, "__name__", "")
        if not name.isidentifier():
            raise TypeError(f"A tool needs a name: define {function!r} with `def`.")
        if inspect.iscoroutinefunction(plain) or inspect.isasyncgenfunction(plain):
            raise TypeError(f"Tool '{name}' is async. Skills have no event loop: use a plain def.")
        bound = function.keywords if isinstance(function, functools.partial) else {}
        self._function = function
        self._parameters = [
            parameter
            for parameter in signature_of(function).parameters.values()
            if parameter.name not in bound
        ]
        # Fields go by position, so that a parameter may be called `json` or `model_config`.
        fields: dict[str, Any] = {
            f"p{number}": _field(plain, parameter)
            for number, parameter in enumerate(self._parameters)
        }
        self._arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        schema = accepted_schema(TypeAdapter(self._arguments))
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        self.tool = Tool(name, inspect.getdoc(plain), schema)

    def __call__(
        self, arguments: dict[str, Any], sources: Sequence[str] | None = None
    ) -> ToolResult:
        """Run the function. Any exception becomes an error for the model to read.

        A `Quote` among the arguments is looked up in `sources`.
        """
        try:
            with quoting(sources):
                checked = self._arguments.model_validate_json(
                    exact(dumps(arguments), self._arguments)
                )
        except ValidationError as error:
            return ToolError(f"Invalid arguments: {describe(error)}")
        given = list(zip(self._parameters, dict(checked).values(), strict=True))
        try:
            result = self._function(
                *(value for p, value in given if p.kind is p.POSITIONAL_ONLY),
                **{p.name: value for p, value in given if p.kind is not p.POSITIONAL_ONLY},
            )
            # A generator's body runs only now.
            result = list(result) if isinstance(result, Iterator) else result
        except ToolError as error:
            return error
        except Exception as error:
            return ToolError(f"{type(error).__name__}: {error}")
        if isinstance(result, ToolOutput):
            return result
        return ToolOutput([result]) if isinstance(result, str) else self._as_json(result)

    def _as_json(self, result: object) -> ToolResult:
        opaque: list[type] = []

        def plain(value: Any) -> object:
            if hasattr(value, "keys") and hasattr(value, "__getitem__"):
                return dict(value)
            text = str(value)
            if text == repr(value) and isinstance(value, Iterable):
                return list(value)
            if " at 0x" in text:
                opaque.append(type(value))
            return text

        try:
            text = to_json(result, fallback=plain).decode()
        except PydanticSerializationError as error:
            return ToolError(str(error))
        if opaque:
            raise TypeError(
                f"Tool '{self.tool.name}' returned a value of type {opaque[0].__name__}, which "
                "a model cannot read. Return text, a dict, a dataclass or a pydantic model."
            )
        return ToolOutput([text])


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """It does not fail on an annotation whose name is imported only for a type checker."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _field(function: Callable[..., object], parameter: inspect.Parameter) -> tuple[Any, Any]:
    tool, name = function.__name__, parameter.name
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError(f"Tool '{tool}' takes {parameter}. Name each of its parameters.")
    if parameter.annotation is parameter.empty:
        raise TypeError(f"Parameter '{name}' of tool '{tool}' needs a type annotation.")
    # One at a time, since the return type and those of bound parameters need not exist.
    alone = SimpleNamespace(__annotations__={name: parameter.annotation})
    scope = getattr(inspect.unwrap(function), "__globals__", None)
    try:
        hints = get_type_hints(
            alone, scope or vars(sys.modules[function.__module__]), include_extras=True
        )
    except NameError as error:
        raise TypeError(
            f"The type of parameter '{name}' of tool '{tool}' cannot be found: {error}. "
            "Define or import it in the tool's module, outside `if TYPE_CHECKING`."
        ) from None
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[readable(hints[name]), Field(alias=name)], default
