"""Maps the tokens of a reply, as far as it is written, to the JSON values that they spell."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace

from pharia_skill.csi.inference import (
    ChatEvent,
    Distribution,
    MessageAppend,
    Reasoning,
    ToolCallChunk,
    ToolCallEvent,
)

from ..constraints.contract import Contract
from ..constraints.json.cursor import JsonCursor, Value
from ..constraints.json.schema import Schema


@dataclass(frozen=True)
class ReplyToken:
    """`text` has its markup too, and `events` are what a parser made of it. A remote model's
    token has no `id`."""

    text: str
    events: list[ChatEvent]
    logprobs: Distribution | None = None
    id: int = -1
    is_prose: bool = False
    ends_mid_character: bool = False


@dataclass(frozen=True)
class Revision:
    """Replaces the reply's text from the offset `at` on with `text`."""

    at: int
    text: str


@dataclass
class JsonPart:
    """One JSON text of a reply: its answer, or the arguments of the `call`.

    It began with the token at `first`, and `lengths` has its length after that token and each
    later one. `offset` is where it stands in the reply's text, unless the model spells it in
    another notation.
    """

    cursor: JsonCursor
    call: ToolCallChunk | None
    first: int
    lengths: list[int] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    offset: int | None = None

    @property
    def pointer(self) -> str:
        return f"/{self.call.index}" if self.call else ""

    @property
    def is_finished(self) -> bool:
        return bool(self.values) and self.values[-1].place.parent is None

    def length_after(self, tokens: int) -> int:
        count = min(tokens - self.first, len(self.lengths))
        return self.lengths[count - 1] if count > 0 else 0


@dataclass
class Increment:
    """What a token added. `prose` is text that no schema governs, and reasoning."""

    prose: bool = False
    values: list[tuple[JsonPart, Value]] = field(default_factory=list)


class ReplyDraft:
    """With `json_calls`, the arguments of a call stand in the text as JSON."""

    def __init__(self, contract: Contract, *, json_calls: bool) -> None:
        self.tokens: list[ReplyToken] = []
        self.text = ""
        self.parts: list[JsonPart] = []
        self._contract = contract
        self._json_calls = json_calls
        self._ends: list[int] = []

    def push(self, token: ReplyToken) -> Increment:
        self.text += token.text
        self.tokens.append(token)
        self._ends.append(len(self.text))
        answer, added = self._contract.answer, Increment(prose=token.is_prose)
        for event in token.events:
            match event:
                case MessageAppend(text) if isinstance(answer, Schema):
                    if not self.parts:
                        self._begin(answer, None)
                    self._write(text, added)
                case ToolCallEvent([chunk]):
                    if schema := self._contract.tools.get(chunk.name or ""):
                        self._begin(schema, chunk)
                    self._write(chunk.arguments or "", added)
                case MessageAppend() | Reasoning():
                    added.prose = True
        if self.parts:
            self.parts[-1].lengths.append(len(self.parts[-1].cursor.text))
        return added

    def end_of(self, tokens: int) -> int:
        """The length of the text of so many tokens."""
        return self._ends[tokens - 1] if tokens else 0

    def before(self, at: int) -> int:
        """How many tokens, making whole characters, lie before the offset `at` in the text."""
        count = bisect_right(self._ends, at)
        while count and self.tokens[count - 1].ends_mid_character:
            count -= 1
        return count

    def before_json(self, part: JsonPart, at: int) -> int:
        """How many tokens lie before the offset `at` in a part."""
        if part.offset is not None:
            return self.before(part.offset + at)
        return part.first + bisect_right(part.lengths, at)

    def tokens_of(self, part: JsonPart, start: int, end: int) -> range:
        """The numbers of the tokens that spell a stretch of a part."""
        if part.offset is not None:
            first = self.before(part.offset + start)
            last = bisect_left(self._ends, part.offset + end)
        else:
            # The parser may give a value only once all of it has been written.
            first = part.first + bisect_left(part.lengths, start) + 1
            first -= part.length_after(first) > start
            last = part.first + bisect_left(part.lengths, end)
        return range(first, min(last + 1, len(self.tokens)))

    def _begin(self, schema: Schema, call: ToolCallChunk | None) -> None:
        if self.parts:
            self.parts[-1].lengths.append(len(self.parts[-1].cursor.text))
        self.parts.append(JsonPart(JsonCursor(schema.shape), call, len(self.tokens) - 1))

    def _write(self, text: str, added: Increment) -> None:
        if not text or not self.parts or (part := self.parts[-1]).is_finished:
            return
        spelled = self._json_calls or not part.call
        if spelled and not part.cursor.text and (found := self.text.rfind(text)) >= 0:
            part.offset = found
        values = part.cursor.feed(text)
        part.values += values
        added.values += ((part, value) for value in values)


def json_event(call: ToolCallChunk | None, text: str, *, opens: bool = True) -> ChatEvent:
    """The event for text of the answer, or of a call. Only one that `opens` a call names it."""
    if not call:
        return MessageAppend(text)
    return ToolCallEvent([replace(call if opens else ToolCallChunk(call.index), arguments=text)])
