"""Asks a model for some fields of a part of a document, and finds where it has read them."""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from .errors import BAD_REPLY, CsiError
from .extraction import PART, OutputType
from .fields import Field, Fields, Path, leaves, pointer, value_at
from .inference.types import (
    ChatParams,
    ChatRequest,
    ChatResponse,
    FinishReason,
    JsonSchema,
    Message,
    TokenUsage,
)
from .numerals import loads
from .parts import Anchor, Concordance, PagedText, Span

Chat = Callable[[Sequence[ChatRequest]], list[ChatResponse]]

AT_ONCE = 16
SMALLEST = 500
"""A text of so few characters is not to blame for a failure, and is split no further."""
_FORCED = 0.001
"""With less confidence, the model wanted to write something that its text does not hold."""


@dataclasses.dataclass(frozen=True)
class Found:
    """A value, or an item of a list. `confidence` has pointers from it downwards."""

    value: Any
    confidence: dict[str, float]
    spans: list[Span]
    anchor: Anchor | None

    @property
    def line(self) -> int:
        return self.anchor.line if self.anchor else -1


@dataclasses.dataclass(frozen=True)
class Question:
    part: range
    fields: list[Field]
    is_pointed: bool = False
    """Whether the field is named after the text, which makes the host search for a quote."""
    is_probe: bool = False
    """Whether it asks only for a first item, of a text for which the model may write nonsense."""


Findings = dict[Path, list[Found]]


@dataclasses.dataclass
class PartReader:
    chat: Chat
    model: str
    document: PagedText
    fields: Fields
    output: OutputType[Any]
    params: ChatParams
    instructions: str
    query: str
    """What is asked for where a field has no name."""
    examples: list[tuple[str, Any]]
    is_small: bool = False
    """Whether the model has a window. Its known mistakes are then made up for."""
    usage: TokenUsage = dataclasses.field(default_factory=lambda: TokenUsage(0, 0))
    failed: list[tuple[Question, CsiError]] = dataclasses.field(default_factory=list)
    """The questions for single values that got no answer."""

    def read(self, questions: Sequence[Question]) -> Iterator[tuple[range, Findings]]:
        for start in range(0, len(questions), AT_ONCE):
            batch = questions[start : start + AT_ONCE]
            replies: Sequence[ChatResponse | None] = [None] * len(batch)
            # A batch fails as a whole, and then each part is read alone.
            with suppress(CsiError):
                replies = self.send(list(map(self._request, batch))) if batch[1:] else replies
            for question, reply in zip(batch, replies, strict=True):
                yield from self._read_one(question, reply)

    def _read_one(
        self, asked: Question, reply: ChatResponse | None
    ) -> Iterator[tuple[range, Findings]]:
        """A part that is too much for the context, or for one reply, is read in halves."""
        part, middle = asked.part, len(asked.part) // 2
        try:
            reply = reply or self.send([self._request(asked)])[0]
            findings = self.values(asked, reply)
        except CsiError as error:
            is_list = asked.fields[0].is_list
            is_runaway = reply and reply.finish_reason != FinishReason.STOP and not is_list
            if middle and self.document.size(part) > SMALLEST and not is_runaway:
                for half in (part[:middle], part[middle:]):
                    yield from self._read_one(dataclasses.replace(asked, part=half), None)
            elif is_list and not (asked.is_probe and (reply or BAD_REPLY in str(error))):
                raise
            elif not is_list:
                # A small model may write nonsense for a passage that does not say.
                self.failed.append((asked, error))
        else:
            yield part, findings

    def _request(self, asked: Question) -> ChatRequest:
        document, fields = self.document, asked.fields
        sources = list(map(document.text, document.spans(document.shown(asked.part))))
        text = "\n".join(sources)
        task = f"\n\nExtract {fields[0].about or self.query}" if asked.is_pointed else ""
        messages = [Message.system(self.instructions)]
        for example, answer in self.examples:
            shown = json.dumps(self.fields.narrowed(answer, fields), ensure_ascii=False)
            messages += [Message.user(example + task), Message.assistant(shown)]
        if not self.params.locale and any(field.has_numerals for field in fields):
            others = [sample for sample in document.spellings if sample not in text]
            sources = ["\n".join(others), *sources] if others else sources
        # Under its own name, so that what was tuned for whole documents is not applied to it.
        params = self.asking(fields, self.params, self.output.format.name + PART, asked.is_probe)
        params = dataclasses.replace(params, sources=sources)
        return ChatRequest(self.model, [*messages, Message.user(text + task)], params)

    def asking(
        self, fields: Sequence[Field], params: ChatParams, name: str, is_probe: bool = False
    ) -> ChatParams:
        format = JsonSchema(name, schema=self.fields.schema(fields, is_probe), strict=True)
        return dataclasses.replace(params, response_format=format)

    def send(self, requests: Sequence[ChatRequest]) -> list[ChatResponse]:
        replies = self.chat(requests)
        self.usage = sum((reply.usage for reply in replies), self.usage)
        return replies

    def _answer(self, reply: ChatResponse) -> Any:
        name = self.output.name
        if reply.finish_reason != FinishReason.STOP:
            raise CsiError(
                f"The {name} was not finished after {reply.usage.completion} tokens "
                f"({reply.finish_reason}), even for a few lines. Raise max_tokens in `params` or "
                "limits.default-max-tokens, or bound its strings."
            )
        try:
            return loads(reply.message.content or "")
        except ValueError as error:
            raise CsiError(f"No valid {name}: the reply is no JSON ({error}).") from None

    def values(self, asked: Question, reply: ChatResponse) -> Findings:
        """Each field's value or items, with their places, and without what was made up."""
        answer, lines = self._answer(reply), self.document.shown(asked.part)
        spans, concordance = self.document.spans(lines), Concordance(self.document, lines)
        findings = Findings()
        doubts_zero = self.is_small and len(asked.part) < len(self.document.lines)
        for field in asked.fields:
            given = value_at(answer, field.path)
            values = {} if given in (None, "") else field.items(given, pointer(field.path))
            confidence = defaultdict[str, dict[str, float]](dict)
            for name, number in reply.confidence.items():
                own = "/".join(name.split("/")[: len(field.path) + field.is_list + 1])
                confidence[own][name.removeprefix(own)] = number
            label = "" if field.is_list else field.about
            anchors = concordance.anchors(map(_text_of, values.values()), label)
            findings[field.path] = [
                Found(value, confidence[name], spans, anchor)
                for (name, value), anchor in zip(values.items(), anchors, strict=True)
                if not _is_made_up(field, confidence[name].get("", 1.0), anchor)
                and (anchor or not (doubts_zero and _is_zero(field, value)))
            ]
        return findings


def _is_made_up(field: Field, confidence: float, anchor: Anchor | None) -> bool:
    if field.place.takes("quote"):
        return confidence < _FORCED
    # What the text has no word of may be worked out, if the model is sure. An option always is.
    is_copied = field.has_numerals or (field.place.takes("string") and not _is_option(field))
    return is_copied and not anchor and confidence < 0.5


def _is_option(field: Field) -> bool:
    return any(part.keys() & {"enum", "const"} for part in field.place.parts)


def _is_zero(field: Field, value: Any) -> bool:
    """It is how a small model says that a passage does not give a number."""
    return not _is_option(field) and bool(re.fullmatch(r"0(\.0+)?", str(value)))


def _text_of(value: Any) -> str:
    return " ".join(str(leaf) for _, leaf, _ in leaves(value) if not isinstance(leaf, bool))
