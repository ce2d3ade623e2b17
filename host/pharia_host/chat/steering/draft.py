"""A reply as far as the model has written it, with its JSON located among its tokens."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

from pharia_skill.csi.inference import MessageAppend, Reasoning, ToolCallChunk, ToolCallEvent

from ...constraints.contract import Contract
from ...constraints.json.cursor import JsonCursor, Value
from ...constraints.json.quotes import QuoteSources
from ...constraints.json.schema import Schema
from ...constraints.json.shapes import String
from ...engine.jobs import TokenLikelihood, TokenLogprobs
from ..confidence import confidences
from ..transcript import Transcript


@dataclass(frozen=True)
class ReplyToken:
    id: int
    logprobs: TokenLogprobs | None = None
    likelihood: TokenLikelihood = field(default_factory=TokenLikelihood)


def chosen_logprob(tokens: list[ReplyToken]) -> float:
    """That of the tokens which the grammar did not force."""
    return sum(token.likelihood.logprob for token in tokens if not token.likelihood.forced)


@dataclass(frozen=True)
class Revision:
    """The reply's text up to the offset `at`, and then `text`."""

    at: int
    text: str


@dataclass
class JsonPart:
    """One JSON text of a reply: its answer, or the arguments of the `call`.

    The markup before it began with the token at `markup`, and itself with that at `first`.
    `lengths` has its length after that token and each later one. `offset` is where it stands in
    the reply's text, unless the model spells it in another notation.
    """

    cursor: JsonCursor
    call: ToolCallChunk | None
    markup: int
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

    def quotes(self) -> Iterator[tuple[str, str, QuoteSources]]:
        """Each finished one, with its pointer before it and its sources after it."""
        for value in self.values:
            strings = (leaf for leaf in value.place.expected if isinstance(leaf, String))
            sources = next((leaf.sources for leaf in strings if leaf.sources), None)
            if sources and (text := self.cursor.text[value.start : value.end]).startswith('"'):
                yield self.pointer + value.place.pointer, json.loads(text), sources

    def length_after(self, tokens: int) -> int:
        count = min(tokens - self.first, len(self.lengths))
        return self.lengths[count - 1] if count > 0 else 0


@dataclass
class Increment:
    """What a token added. `prose` is text that no schema governs, and reasoning."""

    prose: bool = False
    json: bool = False
    calls: list[JsonPart] = field(default_factory=list)
    values: list[tuple[JsonPart, Value]] = field(default_factory=list)

    @property
    def shows(self) -> bool:
        """Markup alone does not."""
        return self.prose or self.json or bool(self.calls)


class ReplyDraft:
    """`transcript` is for its own use. With `json_calls`, arguments stand in the text as JSON."""

    def __init__(self, transcript: Transcript, contract: Contract, *, json_calls: bool) -> None:
        self.tokens: list[ReplyToken] = []
        self.text = ""
        self.parts: list[JsonPart] = []
        self._transcript = transcript
        self._contract = contract
        self._json_calls = json_calls
        self._shown = 0
        self._ends: list[int] = []
        self._mid_character: set[int] = set()

    def push(self, token: ReplyToken) -> Increment:
        self.text += self._transcript.push(token.id, None)
        self.tokens.append(token)
        self._ends.append(len(self.text))
        if self._transcript.decoder.is_mid_character:
            self._mid_character.add(len(self.tokens))
        parser, answer = self._transcript.parser, self._contract.answer
        added = Increment(
            prose=bool(parser and parser.is_thinking) or self._transcript.stops.stopped
        )
        for event in self._transcript.take():
            match event:
                case MessageAppend(text) if isinstance(answer, Schema):
                    if not self.parts:
                        self._begin(answer, None)
                    self._write(text, added)
                case ToolCallEvent([chunk]):
                    if schema := self._contract.tools.get(chunk.name or ""):
                        added.calls.append(self._begin(schema, chunk))
                    self._write(chunk.arguments or "", added)
                case MessageAppend() | Reasoning():
                    added.prose = True
        if self.parts:
            self.parts[-1].lengths.append(len(self.parts[-1].cursor.text))
        if added.shows:
            self._shown = len(self.tokens)
        return added

    def end_of(self, tokens: int) -> int:
        """The length of the text of so many tokens."""
        return self._ends[tokens - 1] if tokens else 0

    def before(self, at: int) -> int:
        """How many tokens, making whole characters, lie before the offset `at` in the text."""
        count = bisect_right(self._ends, at)
        while count in self._mid_character:
            count -= 1
        return count

    def before_json(self, part: JsonPart, at: int) -> int:
        """The same for an offset in a part."""
        if part.offset is not None:
            return self.before(part.offset + at)
        return part.first + bisect_right(part.lengths, at)

    def tokens_of(self, part: JsonPart, start: int, end: int) -> list[ReplyToken]:
        """Those that have a share in a stretch of a part."""
        if part.offset is not None:
            return self.tokens_between(part.offset + start, part.offset + end)
        # The parser may give a value only once all of it has been written.
        first = part.first + bisect_left(part.lengths, start) + 1
        first -= part.length_after(first) > start
        return self.tokens[first : part.first + bisect_left(part.lengths, end) + 1]

    def tokens_between(self, start: int, end: int) -> list[ReplyToken]:
        """The same for a stretch of the text."""
        return self.tokens[self.before(start) : bisect_left(self._ends, end) + 1]

    def confidence(
        self, part: JsonPart, length: int | None = None, ending: str = ""
    ) -> dict[str, float]:
        """For the values of a part, which may have been cut at `length` and given an `ending`."""

        def logprob(start: int, end: int) -> float:
            return chosen_logprob(self.tokens_of(part, start, end))

        text = part.cursor.text[:length]
        found = confidences(part.cursor.shape, text + ending, len(text), logprob)
        return {part.pointer + pointer: p for pointer, p in found.items()}

    def _begin(self, schema: Schema, call: ToolCallChunk | None) -> JsonPart:
        if self.parts:
            self.parts[-1].lengths.append(len(self.parts[-1].cursor.text))
        self.parts.append(
            JsonPart(JsonCursor(schema.shape), call, self._shown, len(self.tokens) - 1)
        )
        return self.parts[-1]

    def _write(self, text: str, added: Increment) -> None:
        if not text or not self.parts or (part := self.parts[-1]).is_finished:
            return
        spelled = self._json_calls or not part.call
        if spelled and not part.cursor.text and (found := self.text.rfind(text)) >= 0:
            part.offset = found
        values = part.cursor.feed(text)
        added.json = True
        part.values += values
        added.values += ((part, value) for value in values)
