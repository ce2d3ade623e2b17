"""From a conversation to an instance of a type."""

import dataclasses
import functools
import json
import re
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, Generic, Literal, Self, TypeVar, get_origin

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from .errors import CsiError, describe
from .inference.streams import ChatStreamResponse, join_chat
from .inference.types import (
    ChatParams,
    ChatResponse,
    FinishReason,
    JsonSchema,
    Message,
    MessageAppend,
    Role,
    TokenUsage,
)
from .numerals import exact
from .quotes import quoting, sources_of
from .schemas import accepted_schema, has_quotes, readable

Output = TypeVar("Output")
Value = TypeVar("Value", covariant=True)
Source = str | Sequence[str] | None
Examples = Sequence[tuple[str, Any]]
OnLimit = Literal["close"] | None
REJECTED = "That answer was rejected: "
"""Begins the message that asks for another attempt."""
PART = "-part"
"""Ends the schema's name where a long document is asked in parts. No class gives such a name."""
_UNSETTLED = re.compile(r"(\d[.eE+-]*|\\|\\u\w{0,4})\Z")


class OutputType(Generic[Output]):
    """Anything that pydantic can validate: a model, a dataclass, a `TypedDict`, a list of those."""

    def __init__(self, kind: type[Output]) -> None:
        self.kind = kind  # Held, so that no other class gets its id.
        self.name: str = getattr(kind, "__name__", "answer")
        try:
            if kind is BaseModel or not (
                isinstance(kind, type) or get_origin(kind) or hasattr(kind, "__name__")
            ):
                raise TypeError(f"{kind!r} is not one")
            self.adapter: TypeAdapter[Output] = TypeAdapter(readable(kind))
            schema = accepted_schema(self.adapter)
        except (PydanticUserError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise TypeError(
                "extract needs a type that pydantic can read from JSON, such as a subclass of "
                f"BaseModel, a dataclass, a TypedDict or a list of those: {cause}"
            ) from None
        name = "".join(c if c.isascii() and c.isalnum() else "_" for c in self.name)
        self.format = JsonSchema(name, schema=schema, strict=True)

    def spell(self, example: object) -> str:
        """As the model would have to write it, down to the spaces."""
        try:
            value = self.adapter.validate_python(example)
        except ValidationError as error:
            raise ValueError(f"An example is no valid {self.name}: {describe(error)}") from None
        dump = functools.partial(self.adapter.dump_python, value, mode="json", round_trip=True)
        # A class may write its fields under other names than it reads them by.
        spellings = [dump(by_alias=True), dump(by_alias=False), example]
        for data in spellings:
            with suppress(TypeError, ValueError):
                if (
                    self.adapter.validate_json(text := json.dumps(data, ensure_ascii=False))
                    == value
                ):
                    return text
        return json.dumps(spellings[0], ensure_ascii=False)


_prepared: dict[int, OutputType[Any]] = {}


def prepare_output(kind: type) -> None:
    """Keeps the schema and the validator of a class whose schema will not change.

    A component does that while it is built, since making them takes longer than the rest of a call.
    """
    _prepared[id(kind)] = OutputType(kind)


@dataclasses.dataclass(frozen=True)
class Extraction(Generic[Value]):
    """`confidence` and `closed` name values by their JSON pointers, such as `/items/0/name`."""

    value: Value
    confidence: dict[str, float]
    """How sure the model was of each value, from 0 to 1."""
    closed: list[str]
    """The values that `on_limit="close"` shortened or filled in."""
    usage: TokenUsage
    """The tokens of all attempts."""
    _: dataclasses.KW_ONLY
    sure: bool | None = None
    """Whether the whole answer can be trusted, once the skill is tuned with `--target`."""
    unsure: list[str] = dataclasses.field(default_factory=list)
    """The values that are below their field's threshold."""


class Extractor(Generic[Output]):
    """The attempts of one extraction. The host enforces the schema, so few replies are rejected."""

    def __init__(
        self,
        messages: Sequence[Message],
        output: type[Output],
        params: ChatParams | None,
        max_attempts: int,
        source: Source,
        examples: Examples,
        on_limit: OnLimit,
        locale: str | None = None,
    ) -> None:
        self._output: OutputType[Output] = _prepared.get(id(output)) or OutputType(output)
        if max_attempts < 1:
            raise ValueError(f"max_attempts must be at least 1, not {max_attempts}.")
        if on_limit not in (None, "close"):
            raise ValueError(f"on_limit must be 'close' or None, not {on_limit!r}.")
        params = params or ChatParams()
        sources = [source] if isinstance(source, str) else source
        # Fixed now, so that neither an example nor an objection can be quoted.
        if sources is None and has_quotes(self._output.format.schema or {}):
            sources = sources_of(messages, params)
        self._params = dataclasses.replace(
            params,
            response_format=self._output.format,
            sources=params.sources if sources is None else list(sources),
            on_limit=on_limit or params.on_limit,
            locale=locale or params.locale,
        )
        # After the instructions and before all that varies, so that the host has them cached.
        opening = list(takewhile(lambda m: m.role in (Role.System, Role.Developer), messages))
        self._messages = [*opening, *self._turns(examples), *messages[len(opening) :]]
        self._max_attempts = max_attempts
        self._attempts = 0
        self._usage = TokenUsage(0, 0)

    def run(self, chat: Callable[[list[Message], ChatParams], ChatResponse]) -> Extraction[Output]:
        while (result := self.judge(chat(*self.request()))) is None:
            pass
        return result

    def request(self) -> tuple[list[Message], ChatParams]:
        return list(self._messages), self._params

    def judge(self, reply: ChatResponse) -> Extraction[Output] | None:
        """The result, or `None` if the model is to be asked again."""
        name = self._output.name
        self._attempts += 1
        self._usage += reply.usage
        if reply.finish_reason != FinishReason.STOP:
            raise CsiError(
                f"The {name} was not finished after {reply.usage.completion} tokens "
                f"({reply.finish_reason}). Raise max_tokens, bound its strings and lists, "
                'or pass on_limit="close".'
            )
        try:
            adapter = self._output.adapter
            with quoting(self._params.sources):
                value = adapter.validate_json(exact(reply.message.content or "", adapter))
            confidence, closed, usage = reply.confidence, reply.closed, self._usage
            return Extraction(
                value, confidence, closed, usage, sure=reply.sure, unsure=reply.unsure
            )
        except ValidationError as error:
            objection = describe(error)
        if self._attempts == self._max_attempts:
            raise CsiError(f"No valid {name} in {self._attempts} attempts. Last: {objection}")
        retry = f"{REJECTED}{objection}\nCorrect it, and answer in JSON again."
        self._messages += [Message.assistant(reply.message.content), Message.user(retry)]
        return None

    def _turns(self, examples: Examples) -> Iterator[Message]:
        for example in examples:
            match example:
                case (str(text), value):
                    yield Message.user(text)
                    yield Message.assistant(self._output.spell(value))
                case _:
                    raise TypeError(f"An example is a pair of a text and its answer: {example!r}.")


class ExtractionStream(Generic[Value]):
    """Iterate over it for the answer so far, as plain dicts and lists that nothing has validated.

    If a validator rejects the finished answer, the model is asked again and the object starts over.
    """

    def __init__(
        self,
        extractor: Extractor[Value],
        chat: Callable[[list[Message], ChatParams], ChatStreamResponse],
    ) -> None:
        self._result: Extraction[Value] | None = None
        self._pieces = self._read(extractor, chat)

    def __iter__(self) -> Iterator[Any]:
        text, shown = "", None
        for piece in self._pieces:
            text = "" if piece is None else text + piece
            # A number or an escape that may still go on would be shown wrong, or not at all.
            if _UNSETTLED.search(text[-12:]):
                continue
            try:
                partial = from_json(text, allow_partial="trailing-strings")
            except ValueError:
                continue
            # Compared as text, since the caller may change what it is given.
            if (now := to_json(partial)) != shown:
                shown = now
                yield partial

    def pieces(self) -> Iterator[str | None]:
        """The JSON text as it comes. `None` means that the answer starts over."""
        return self._pieces

    @property
    def result(self) -> Extraction[Value]:
        """Reads and drops what is left of the stream."""
        deque(self._pieces, maxlen=0)
        if self._result is None:
            raise CsiError("The stream was closed, or failed, before the answer was finished.")
        return self._result

    @property
    def value(self) -> Value:
        """The validated instance. Reads and drops what is left of the stream."""
        return self.result.value

    def close(self) -> None:
        """Stop the generation, if it is still running."""
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(
        self,
        extractor: Extractor[Value],
        chat: Callable[[list[Message], ChatParams], ChatStreamResponse],
    ) -> Generator[str | None, None, None]:
        while True:
            events = []
            with chat(*extractor.request()) as response:
                for event in iter(response.next, None):
                    events.append(event)
                    if isinstance(event, MessageAppend):
                        yield event.content
            self._result = extractor.judge(join_chat(events))
            if self._result:
                return
            yield None
