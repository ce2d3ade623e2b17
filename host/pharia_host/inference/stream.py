"""From a reply's tokens to its events: whole characters, reasoning, calls and logprobs."""

import codecs
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import Literal

from pharia_skill.csi.inference import (
    ChatEvent,
    CompletionAppend,
    CompletionEvent,
    Distribution,
    FinishReason,
    Logprob,
    MessageAppend,
    MessageBegin,
    TokenUsage,
    ToolCallChunk,
    ToolCallEvent,
)

from ..engine.jobs import Step, TokenLogprobs
from ..formats.format import CallIds
from ..formats.parser import Piece, ReplyParser
from ..formats.reader import Content
from ..text.tokenizer import Tokenizer
from .plan import Plan

Finish = Literal["stop", "length", "reasoning_limit"]


class Transcript:
    """Takes the tokens of one reply, and collects its events until they are taken."""

    def __init__(self, plan: Plan) -> None:
        self.tokens: list[int] = []
        self._plan = plan
        verbatim = bool(plan.contract.answer)
        self._decoder = _Detokenizer(plan.tokenizer, starts_text=bool(plan.format) and not verbatim)
        self._stops = StopFilter(plan.stop_strings)
        self._events: list[ChatEvent] = [MessageBegin("assistant")]
        self._parser = None
        if format := plan.format:
            new_id = CallIds(format.ids, secrets.token_hex(8), plan.past_call_ids)
            self._parser = ReplyParser(
                format,
                plan.contract.tools,
                new_id,
                plan.thinking,
                verbatim=verbatim,
                lead=plan.lead,
            )

    @property
    def is_reasoning(self) -> bool:
        return bool(self._parser and self._parser.is_thinking)

    @property
    def is_stopped(self) -> bool:
        """Whether a stop string has ended the text."""
        return self._stops.stopped

    @property
    def is_mid_character(self) -> bool:
        return self._decoder.is_mid_character

    def read(self, step: Step, reasoning_limit: int | None, *, merged: bool) -> Finish | None:
        """Takes a step of the engine, and says why its job ends there, if it does.

        If it may be `merged`, the step's text makes as few events as it can.
        """
        plan, tokens = self._plan, step.tokens
        limit = plan.max_tokens if reasoning_limit is None else reasoning_limit
        is_near_limit = reasoning_limit is not None and len(self.tokens) + len(tokens) >= limit
        if merged and tokens and not (step.logprobs or is_near_limit):
            self.tokens += tokens
            pieces = [self._decoder.push(t, None, hidden=t in plan.hidden) for t in tokens]
            self._parse(Content(pieces[0].start, "".join(piece.text for piece in pieces)))
            return step.finish
        for at, token in enumerate(tokens):
            unseen = token in plan.stop_tokens and token in plan.hidden
            self.push(token, step.logprobs[at] if step.logprobs and not unseen else None)
            if self._stops.stopped:
                return "stop"
            if limit <= len(self.tokens) < plan.max_tokens and self.is_reasoning:
                self._decoder.drop_unfinished()
                return "reasoning_limit"
        return step.finish

    def push(self, token: int, logprobs: TokenLogprobs | None = None) -> str:
        """Takes one token, and gives its text with any markup."""
        self.tokens.append(token)
        content = self._decoder.push(token, logprobs, hidden=token in self._plan.hidden)
        self._parse(content)
        return content.text

    def finish(self, *, cut_off: bool, masked: bool) -> FinishReason:
        """Releases what was held back. A reply that is `masked` may be cut off inside markup."""
        self._parse(self._decoder.flush())
        if self._parser:
            self._add(self._parser.finish(mid_markup=cut_off and masked))
        self._show(self._stops.flush())
        if not self._stops.stopped and (logprobs := self._decoder.rest()):
            self._events.append(MessageAppend("", logprobs))
        if cut_off and not self._stops.stopped:
            return FinishReason.LENGTH
        return (
            FinishReason.TOOL_CALLS if self._parser and self._parser.called else FinishReason.STOP
        )

    def take(self) -> list[ChatEvent]:
        events, self._events = self._events, []
        return events

    def _parse(self, text: Content) -> None:
        self._add(self._parser.feed(text.text) if self._parser else [text])

    def _add(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if self._stops.stopped:
                return
            if isinstance(piece, Content):
                self._show(self._stops.push(piece))
            elif isinstance(piece, ToolCallChunk):
                self._show(self._stops.flush())
                self._events.append(ToolCallEvent([piece]))
            else:
                self._events.append(piece)

    def _show(self, pieces: Iterable[Content]) -> None:
        self._events += (MessageAppend(p.text, self._decoder.logprobs(p)) for p in pieces)


async def as_completion(
    events: AsyncGenerator[ChatEvent, None], echo: CompletionAppend | None
) -> AsyncGenerator[CompletionEvent, None]:
    """A reply as a completion. The `echo` waits for its first event, and so for any refusal."""
    async with aclosing(events):
        async for event in events:
            if not isinstance(event, MessageAppend | FinishReason | TokenUsage):
                continue
            if echo:
                yield echo
                echo = None
            if isinstance(event, MessageAppend):
                yield CompletionAppend(event.content, event.logprobs)
            else:
                yield event


class _Detokenizer:
    """Decodes token by token, and remembers which token made which characters."""

    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool = False) -> None:
        """If it `starts_text`, the space that sentencepiece puts before a first word is dropped."""
        self.tokenizer = tokenizer
        self._padding = b" " if starts_text and tokenizer.pads_first_word else b""
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0
        self._spans: deque[tuple[int, int, Distribution]] = deque()

    def push(self, token: int, logprobs: TokenLogprobs | None, *, hidden: bool = False) -> Content:
        start = self._length
        data = b"" if hidden else self.tokenizer.token_bytes(token)
        text = self._utf8.decode(data.removeprefix(self._padding))
        if data:
            self._padding = b""
        self._length += len(text)
        if logprobs:
            # A token with no text of its own counts towards the next character.
            end = max(self._length, start + 1)
            self._spans.append((start, end, distribution(self.tokenizer, token, logprobs)))
        return Content(start, text)

    @property
    def is_mid_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def flush(self) -> Content:
        """Gives U+FFFD for a character that was cut off."""
        rest = Content(self._length, self._utf8.decode(b"", final=True))
        self._length = rest.end
        return rest

    def drop_unfinished(self) -> None:
        self._utf8.reset()

    def rest(self) -> list[Distribution]:
        """The logprobs of the tokens at the very end that have no text."""
        return self.logprobs(Content(self._length, " "))

    def logprobs(self, shown: Content) -> list[Distribution]:
        """The logprobs of the tokens that spell `shown`. Each is given once, so ask in order."""
        found = []
        while self._spans and self._spans[0][0] < shown.end:
            _, end, entry = self._spans.popleft()
            if end > shown.start:
                found.append(entry)
        return found


class StopFilter:
    """Holds back what may be the start of a stop string, and ends the text at a whole one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held: list[Content] = []
        self.stopped = False

    def push(self, piece: Content) -> list[Content]:
        if self.stopped:
            return []
        if not self._stops:
            return [piece] if piece.text else []
        self._held.append(piece)
        text = "".join(held.text for held in self._held)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            released = self._release(min(found))
            self._held.clear()
            return released
        return self._release(min((_open_from(text, s) for s in self._stops), default=len(text)))

    def flush(self) -> list[Content]:
        return self._release(sum(len(held.text) for held in self._held))

    def _release(self, count: int) -> list[Content]:
        released, kept = [], []
        for piece in self._held:
            cut = min(count, len(piece.text))
            count -= cut
            released.append(Content(piece.start, piece.text[:cut]))
            kept.append(Content(piece.start + cut, piece.text[cut:]))
        self._held = [piece for piece in kept if piece.text]
        return [piece for piece in released if piece.text]


def _open_from(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


def distribution(tokenizer: Tokenizer, token: int, logprobs: TokenLogprobs) -> Distribution:
    top = [Logprob(tokenizer.token_bytes(id), logprob) for id, logprob in logprobs.top]
    return Distribution(Logprob(tokenizer.token_bytes(token), logprobs.logprob), top)
