"""A skill's definition: the rules for its signature, and how it is run on JSON."""

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ForwardRef, Literal, get_args

from pydantic import BaseModel, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from .csi.csi import Csi
from .csi.document_extraction import CiteRequest
from .csi.errors import CsiError, describe
from .csi.fields import leaves, pointer
from .csi.functions import signature_of
from .csi.numerals import exact
from .csi.quotes import Quote
from .csi.schemas import has_quotes
from .csi.skills import SkillError

Kind = Literal["function", "message_stream"]

HANDLER_NAMES: dict[Kind, str] = {"function": "SkillHandler", "message_stream": "MessageStream"}
"""The global that a decorator adds to the skill's module."""

STATUS_LINE = "Skill-Status: "
"""Begins the traceback of a `SkillError`, since the failures of our WIT package have no status."""

_LONGEST_MESSAGE = 4000
_EMPTY = inspect.Signature.empty
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_SHAPES: dict[Kind, tuple[int, str]] = {
    "function": (2, "(csi: Csi, input: Input) -> Output"),
    "message_stream": (3, "(csi: Csi, writer: MessageWriter[None], input: Input) -> None"),
}


class Failure(Exception):
    """Why a run ended without an answer. `message` is for the caller, `traceback` the author."""

    def __init__(
        self, kind: Literal["invalid_input", "raised", "csi"], message: str, error: BaseException
    ) -> None:
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[:_LONGEST_MESSAGE]}..."
        self.kind = kind
        self.status = error.status if isinstance(error, SkillError) else None
        self.message = _encodable(message)
        self.traceback = _encodable("".join(traceback.format_exception(error)))
        super().__init__(self.message)


def _encodable(text: str) -> str:
    # A lone surrogate cannot cross the component's boundary.
    return text.encode(errors="backslashreplace").decode()


def summary(error: BaseException) -> str:
    """An exception as `Type: message`."""
    try:
        text = describe(error) if isinstance(error, ValidationError) else str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


@dataclass(frozen=True)
class Definition:
    """`output` is the type of the result or, for a stream, of the payload if there is one."""

    kind: Kind
    function: Callable[..., Any]
    input: type[BaseModel]
    output: type[BaseModel] | None

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        return {
            "description": inspect.getdoc(self.function),
            "input_schema": self.input.model_json_schema(),
            "output_schema": self.output and _written_schema(self.output),
        }

    @functools.cached_property
    def has_quotes(self) -> bool:
        return has_quotes(self.metadata["output_schema"])

    def run(self, input: str | bytes, csi: Csi, *writer: object) -> str:
        """JSON in, JSON out. A stream takes its writer and returns no text. Raises `Failure`."""
        parsed = None
        try:
            parsed = self.input.model_validate_json(exact(input, self.input))
            result = self.function(csi, *writer, parsed)
            output = self._dump(result) if self.kind == "function" else ""
            if output and self.has_quotes:
                _cite(csi, result)
            return output
        except BaseException as error:
            # This frame is of no use to the author.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            if parsed is None and isinstance(error, ValidationError):
                raise Failure("invalid_input", summary(error), error) from None
            if isinstance(error, SkillError):
                raise Failure("raised", error.message, error) from None
            kind: Literal["csi", "raised"] = "csi" if isinstance(error, CsiError) else "raised"
            raise Failure(kind, summary(error), error) from None

    def _dump(self, result: object) -> str:
        if not isinstance(result, BaseModel):
            expected = self.output and self.output.__name__
            given = "None" if result is None else f"a {type(result).__name__}"
            raise TypeError(f"The skill must return an instance of {expected}, not {given}.")
        return result.model_dump_json()


def _cite(csi: Csi, output: BaseModel) -> None:
    values = leaves(output.model_dump(warnings=False))
    pages = {pointer(at): v.page for at, v, _ in values if isinstance(v, Quote) and v.page}
    # The output is as good on a host that takes no pages.
    with suppress(CsiError):
        if pages:
            csi._cite_concurrent([CiteRequest(pages)])


def _written_schema(model: type[BaseModel]) -> dict[str, Any]:
    """The schema of what `model_dump_json` writes, which may differ from what the model reads."""
    by_alias = model.model_config.get("serialize_by_alias", False)
    return model.model_json_schema(by_alias, mode="serialization", schema_generator=_WrittenSchema)


class _WrittenSchema(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        # Or nobody could tell an amount, in which 3.10 is 3.1, from a text such as a version.
        return super().decimal_schema(schema) | {"format": "decimal"}


class SignatureError(AssertionError):
    """A decorated function cannot be a skill. Upstream raises `AssertionError` for this."""


def define(kind: Kind, function: Callable[..., Any], scope: Mapping[str, Any]) -> Definition:
    """Check `function`. String annotations are looked up in `scope`, then in its module."""
    plain = inspect.unwrap(function) if callable(function) else function
    if not inspect.isfunction(plain):
        raise SignatureError(
            f"A skill must be a function, not {function!r}. "
            "Put the decorator, without brackets, directly above a `def`."
        )
    name = plain.__name__
    count, shape = _SHAPES[kind]

    def refusal(problem: str) -> SignatureError:
        return SignatureError(f"The skill '{name}' {problem}. Write: def {name}{shape}")

    def resolve(annotation: Any) -> Any:
        # Twice, for a quoted annotation in a module that postpones them all.
        for _ in range(2):
            if isinstance(annotation, ForwardRef):
                annotation = annotation.__forward_arg__
            if isinstance(annotation, str):
                annotation = eval(annotation, plain.__globals__, scope)
        return annotation

    def annotated(role: str, annotation: Any) -> Any:
        try:
            return resolve(annotation)
        except (NameError, AttributeError) as error:
            raise SignatureError(
                f"The {role} type of the skill '{name}' cannot be found: {error}. "
                "Define or import it above the skill, outside `if TYPE_CHECKING`."
            ) from None

    def model(role: str, annotation: Any) -> type[BaseModel]:
        if annotation is _EMPTY:
            raise refusal(f"needs a pydantic model as its {role} type, and has no annotation")
        if found := _model(annotation := annotated(role, annotation)):
            return found
        shown = inspect.formatannotation(annotation)
        raise SignatureError(
            f"The {role} type of the skill '{name}' must be a pydantic model, not {shown}. "
            f"Use a subclass of BaseModel, or RootModel[{shown}] for a bare value."
        )

    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise refusal("cannot be async, since a component has no event loop")
    if inspect.isgeneratorfunction(function):
        raise refusal("cannot yield: a @message_stream skill sends its pieces to the writer")
    signature = signature_of(function)
    parameters = list(signature.parameters.values())
    if len(parameters) != count or any(p.kind not in _POSITIONAL for p in parameters):
        has = ", ".join(str(p.replace(annotation=_EMPTY, default=_EMPTY)) for p in parameters)
        raise refusal(f"must take exactly {count} positional parameters, and takes ({has})")

    input = model("input", parameters[-1].annotation)
    if kind == "function":
        return Definition(kind, function, input, model("return", signature.return_annotation))
    if annotated("return", signature.return_annotation) not in (_EMPTY, None, type(None)):
        raise refusal("must return None: pass a result to writer.end_message")
    try:
        (payload,) = get_args(resolve(parameters[1].annotation))
        return Definition(kind, function, input, _model(resolve(payload)))
    except (NameError, AttributeError, ValueError):
        # The payload's type only adds to the metadata.
        return Definition(kind, function, input, None)


def _model(annotation: Any) -> type[BaseModel] | None:
    is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return annotation if is_model and annotation is not BaseModel else None
