"""Splits a reply into reasoning, content and calls while it is being written."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from pharia_skill.csi.inference import (
    ChatEvent,
    FinishReason,
    Message,
    MessageAppend,
    Reasoning,
    ToolCallChunk,
    ToolCallEvent,
)
from pharia_skill.csi.inference.streams import join_message

from ..constraints.json.schema import Schema
from .calls import Calls, NoCall, read_calls
from .format import CallSyntax, Format, Thinking
from .reader import Content, Reader, Reading

Piece = Content | Reasoning | ToolCallChunk


def to_message(pieces: Iterable[Piece]) -> Message:
    """A call that never ended is left out."""
    events: list[ChatEvent] = [FinishReason.LENGTH]
    for piece in pieces:
        if isinstance(piece, Content):
            events.append(MessageAppend(piece.text))
        else:
            events.append(piece if isinstance(piece, Reasoning) else ToolCallEvent([piece]))
    return join_message(events)


class ReplyParser:
    """With no `tools`, call markup is text. A `verbatim` answer is one that a constraint shaped,
    so it may hold anything and loses nothing but its `lead`. The text may end in one of `stops`."""

    def __init__(
        self,
        format: Format,
        tools: Mapping[str, Schema | None],
        new_id: Callable[[str | None], str],
        thinking: Thinking = Thinking.MAYBE,
        *,
        verbatim: bool = False,
        lead: str = "",
        stops: Sequence[str] = (),
    ) -> None:
        self._format = format
        self._reader = Reader()
        self._found: list[Piece] = []
        self._calls = Calls(self._reader, tools, new_id, self._found.append)
        self._syntaxes = format.calls if tools else ()
        self._stops = stops
        self._closers = list(filter(None, [format.answer_close.strip(), *stops]))
        self._markers = [*format.noise, *self._closers, *(format.triggers if tools else ())]
        self._content = _Trimmed(self._found.append, holds=bool(self._markers) and not verbatim)
        self._verbatim = verbatim
        self._cut_off = False
        self.is_thinking = False
        self._reading = self._read(thinking, lead)

    @property
    def called(self) -> bool:
        return self._calls.finished > 0

    def feed(self, text: str) -> list[Piece]:
        self._reader.feed(text)
        with suppress(StopIteration):
            next(self._reading)
        found = list(self._found)
        self._found.clear()
        return found

    def finish(self, *, mid_markup: bool = False) -> list[Piece]:
        """With `mid_markup`, text that looks like the start of a marker is known to be one."""
        self._reader.ended = True
        self._cut_off = mid_markup
        return self.feed("")

    def _read(self, thinking: Thinking, lead: str) -> Reading[None]:
        reader, syntax = self._reader, self._format.thinking
        spaces = Content(0, "")
        if thinking in (Thinking.MAYBE, Thinking.MUST):
            if self._verbatim:
                opener, skipped = syntax.before + syntax.open, syntax.skipped
            else:
                spaces = yield from reader.spaces()
                opener, skipped = syntax.open, syntax.skipped.strip()
            if syntax.skips_in_its_own_way and (yield from reader.accept(skipped)):
                spaces, lead = Content(0, ""), ""
            elif (yield from reader.accept(opener)):
                thinking = Thinking.UNDER_WAY
            elif self._ends_in(opener):
                return
        if thinking is Thinking.UNDER_WAY:
            yield from self._read_thoughts()
            if not (yield from reader.accept(syntax.after)) and reader.is_cut_off(syntax.after):
                return
        else:
            self._content.hold(spaces)
            if (yield from reader.accept(lead)) or (lead and spaces.text):
                self._content.markup()
        if self._verbatim:
            yield from self._read_verbatim()
        else:
            yield from self._read_free()
        self._content.finish()

    def _read_thoughts(self) -> Reading[None]:
        thoughts = _Trimmed(lambda piece: self._found.append(Reasoning(piece.text)), holds=True)
        thoughts.markup()
        self.is_thinking = True
        ends = [self._format.thinking.close, *self._stops]
        yield from self._reader.accept((yield from self._reader.until(ends, thoughts.add)) or "")
        self.is_thinking = False
        if not self._verbatim:
            self._content.markup()

    def _read_verbatim(self) -> Reading[None]:
        reader, format = self._reader, self._format
        if not (yield from self._skip(format.reply_open)):
            return
        if (yield from self._read_opening_calls()):
            yield from self._read_prose()
            return
        if not (yield from self._skip(format.answer_open)):
            return
        closer = format.answer_close.rstrip()
        while (yield from reader.until([closer] if closer else [], self._content.add)):
            reader.record()
            yield from reader.accept(format.answer_close, closer)
            ends = yield from reader.at_end()
            spelled = reader.recorded()
            if not ends:
                self._content.add(spelled)

    def _read_free(self) -> Reading[None]:
        format = self._format
        if not (yield from self._open(format.reply_open)):
            return
        if (yield from self._read_opening_calls()) or (
            (yield from self._open(format.answer_open, format.preamble_open))
            and (yield from self._open(format.prose_prefix))
        ):
            yield from self._read_prose()

    def _read_opening_calls(self) -> Reading[bool]:
        return (yield from self._attempt(syntax for syntax in self._syntaxes if syntax.pads))

    def _read_prose(self) -> Reading[None]:
        reader, content = self._reader, self._content
        while marker := (yield from reader.until(self._markers, content.add)):
            if (yield from self._attempt(s for s in self._syntaxes if s.trigger == marker)):
                continue
            reader.record()
            yield from reader.accept(marker)
            # A closing tag is one only at the very end.
            if marker in self._closers and marker not in self._format.noise:
                while (yield from reader.token(*self._closers)):
                    pass
            closes = marker in self._closers and (yield from reader.at_end())
            if closes or marker in self._format.noise:
                reader.recorded()
                content.markup()
            else:
                content.add(reader.recorded())

    def _attempt(self, syntaxes: Iterable[CallSyntax]) -> Reading[bool]:
        """Read calls in the first syntax that fits. False, with nothing read, if none does.

        A call that is cut off is dropped. One that is malformed is shown as the text it is.
        """
        reader, calls = self._reader, self._calls
        cut_off = False
        for syntax in syntaxes:
            begun, finished, calls.named = calls.begun, calls.finished, False
            reader.record()
            triggered = False
            try:
                triggered = bool(syntax.trigger and (yield from reader.sees(syntax.trigger)))
                yield from read_calls(reader, calls, syntax)
            except NoCall as failure:
                surely_call = triggered or calls.named or self._cut_off or self.called
                ends = surely_call and (reader.ran_out or reader.is_cut_off(*failure.expected))
                cut_off |= ends
                if calls.begun == begun:
                    reader.rewind()
                    continue
                if ends:
                    break
                if calls.finished > finished:
                    self._content.markup()
                self._content.add(reader.recorded())
            else:
                reader.recorded()
                self._content.markup()
            return True
        if cut_off:
            yield from reader.until([], lambda _: None)
            self._content.markup()
        return cut_off

    def _open(self, *openers: str) -> Reading[bool]:
        """Pass over one of `openers` if it is there. False if the reply was cut off in it."""
        if not any(openers):
            return True
        self._content.hold((yield from self._reader.spaces()))
        if (yield from self._reader.accept(*map(str.strip, openers))) or not "".join(
            openers
        ).strip():
            self._content.markup()
            return True
        return not any(self._ends_in(opener.strip()) for opener in openers)

    def _skip(self, markup: str) -> Reading[bool]:
        """Pass over `markup` if it is there. False if the reply was cut off in it."""
        return bool((yield from self._reader.accept(markup))) or not self._ends_in(markup)

    def _ends_in(self, markup: str) -> bool:
        return self._cut_off and self._reader.is_cut_off(markup)


class _Trimmed:
    """Passes text on, but for the whitespace between markup and either end of the text."""

    def __init__(self, emit: Callable[[Content], object], *, holds: bool) -> None:
        """Whitespace `holds` back only where markup can follow it."""
        self._emit = emit
        self._holds = holds
        self._spaces: list[Content] = []
        self._started = False
        self._beside_markup = False

    def markup(self) -> None:
        self._beside_markup = True

    def hold(self, spaces: Content) -> None:
        if spaces.text:
            self._spaces.append(spaces)

    def add(self, piece: Content) -> None:
        if self._beside_markup and not self._started:
            self._spaces.clear()
            text = piece.text.lstrip()
            piece = Content(piece.end - len(text), text)
        visible = piece.text.rstrip() if self._holds else piece.text
        if visible:
            self._started, self._beside_markup = True, False
            self._release()
            self._emit(Content(piece.start, visible))
        self.hold(Content(piece.start + len(visible), piece.text[len(visible) :]))

    def finish(self) -> None:
        if not self._beside_markup:
            self._release()

    def _release(self) -> None:
        for spaces in self._spaces:
            self._emit(spaces)
        self._spaces.clear()
