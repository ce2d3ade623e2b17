"""One chat on another server, over all its attempts, with what a local model's reply would have:
stop strings, confidence, a valid end at its limit, and a check against the contract."""

import asyncio
import codecs
import itertools
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from pharia_skill.csi.inference import (
    Assessment,
    ChatEvent,
    ChatParams,
    Distribution,
    FinishReason,
    MessageAppend,
    MessageBegin,
    TokenUsage,
    ToolCallChunk,
    ToolCallEvent,
)

from ...caller import Caller
from ...constraints.compiler import Compiler
from ...constraints.contract import Contract
from ...constraints.json.check import SchemaCheck
from ...constraints.json.schema import Schema
from ...errors import PromptTooLong, Unsatisfied
from ...formats.reader import Content
from ..closing import ReplyCloser
from ..confidence import assess
from ..draft import ReplyDraft, ReplyToken, json_event
from ..model import top_logprobs
from ..stream import StopFilter
from ..verify import Verifier
from .openai import OpenAiApi
from .profiles import Negotiation, Refused

_BEGIN = MessageBegin("assistant")


class RemoteChat:
    def __init__(
        self,
        api: OpenAiApi,
        negotiation: Negotiation,
        compiler: Compiler,
        contract: Contract,
        params: ChatParams,
        caller: Caller,
    ) -> None:
        self._api, self._negotiation, self._compiler = api, negotiation, compiler
        self._contract, self._params, self._caller = contract, params, caller
        # On some servers a format rules out calls. Attempts then take turns: one is free to call,
        # and the next is held to the format.
        either = contract.tools and contract.answer and api.profile.format_bars_calls
        self._is_free = itertools.cycle([bool(either), False])

    async def reply(self) -> AsyncGenerator[ChatEvent, None]:
        """Text that no schema governs streams as it comes. All else waits until it is valid."""
        contract, started = self._contract, False
        if contract.binds and not (contract.forced or contract.answer):
            calls: list[ChatEvent] = []
            try:
                async with aclosing(self._checked(hold=False)) as events:
                    async for event in events:
                        if isinstance(event, ToolCallEvent | Assessment):
                            calls.append(event)
                            continue
                        if not started:
                            started = True
                            yield _BEGIN
                        for valid in (
                            (*calls, event) if isinstance(event, FinishReason) else [event]
                        ):
                            yield valid
                return
            except Unsatisfied:
                # An invalid call can be asked for again only while none of the reply has gone out.
                if started or not calls:
                    raise
        async with aclosing(self._checked(hold=True)) as events:
            async for event in events:
                if not started:
                    started = True
                    yield _BEGIN
                yield event

    async def _checked(self, *, hold: bool) -> AsyncGenerator[ChatEvent, None]:
        verifier = Verifier(self._compiler, self._contract, self._caller, hold=hold)
        for params in verifier.attempts(self._params):
            async with aclosing(verifier.check(self._attempt(params))) as events:
                async for event in events:
                    yield event

    def _attempt(self, params: ChatParams) -> AsyncGenerator[ChatEvent, None]:
        # The server would apply a stop string inside a call too.
        if stop := params.stop if self._contract.tools else []:
            params = replace(params, stop=[])
        if next(self._is_free):
            params = replace(params, response_format=None)
        events = self._send(params)
        if params.confidence or params.on_limit:
            events = _assessed(events, self._contract, params)
        return _cut_at(stop, events) if stop else events

    async def _send(self, params: ChatParams) -> AsyncGenerator[ChatEvent, None]:
        """Asks the server, and asks again for as long as the negotiation has a fallback."""
        api, negotiation, started = self._api, self._negotiation, False
        # Writing out a long conversation or a grammar takes a while.
        slow = negotiation.is_long or params.response_format or params.tools
        while True:
            given = negotiation.request(params)
            try:
                sent = await asyncio.to_thread(api.chat, *given) if slow else api.chat(*given)
                async with aclosing(sent) as events:
                    async for event in events:
                        started = True
                        yield event
                return
            except (Refused, PromptTooLong) as refusal:
                if started or not negotiation.fall_back(refusal):
                    raise


async def _cut_at(
    stop: list[str], events: AsyncGenerator[ChatEvent, None]
) -> AsyncGenerator[ChatEvent, None]:
    """Ends the reply at a stop string in its text. The rest is read only for the usage."""
    stops, called = StopFilter(stop), False
    async with aclosing(events):
        async for event in events:
            if isinstance(event, FinishReason):
                if rest := "".join(piece.text for piece in stops.flush()):
                    yield MessageAppend(rest)
                early = FinishReason.TOOL_CALLS if called else FinishReason.STOP
                yield early if stops.stopped else event
            elif stops.stopped and not isinstance(event, TokenUsage):
                continue
            elif isinstance(event, MessageAppend):
                text = "".join(piece.text for piece in stops.push(Content(0, event.content)))
                if text or event.logprobs:
                    yield MessageAppend(text, event.logprobs)
            else:
                called = called or isinstance(event, ToolCallEvent)
                yield event


@dataclass
class _ReceivedJson:
    """The answer, or the arguments of `call`."""

    schema: Schema | None
    call: ToolCallChunk | None = None
    text: str = ""

    def tokens(self, logprobs: list[Distribution]) -> Iterator[ReplyToken]:
        """A server's logprobs may leave out a call. The text is then one token, without any."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = [(decoder.decode(e.sampled.token), bool(decoder.getstate()[0])) for e in logprobs]
        offset = "".join(piece for piece, _ in pieces).rfind(self.text)
        if offset < 0 or not self.text:
            yield ReplyToken(self.text, [json_event(self.call, self.text)])
            return
        end = -offset
        for (piece, is_unfinished), entry in zip(pieces, logprobs, strict=True):
            start, end = end, end + len(piece)
            if end > 0 and start < len(self.text):
                event = json_event(self.call, self.text[max(start, 0) : end], opens=start <= 0)
                yield ReplyToken(piece, [event], entry, ends_mid_character=is_unfinished)

    def is_valid(self, text: str) -> bool:
        """A costly schema is left to the final check, which runs where it can be stopped."""
        if self.schema and self.schema.check.is_cheap:
            return not self.schema.check.fault(text)
        return not SchemaCheck({}, None, is_cheap=True).fault(text)


async def _assessed(
    events: AsyncGenerator[ChatEvent, None], contract: Contract, params: ChatParams
) -> AsyncGenerator[ChatEvent, None]:
    """Holds back a reply's JSON until its end, to close it and to add an `Assessment`."""
    answer = _ReceivedJson(contract.answer) if isinstance(contract.answer, Schema) else None
    calls: dict[int, _ReceivedJson] = {}
    logprobs: list[Distribution] = []
    top = top_logprobs(params)
    async with aclosing(events):
        async for event in events:
            match event:
                case MessageAppend(text, own):
                    logprobs += own
                    if answer:
                        answer.text, text = answer.text + text, ""
                    shown = [] if top is None else [replace(e, top=e.top[:top]) for e in own]
                    if text or shown:
                        yield MessageAppend(text, shown)
                case ToolCallEvent(chunks):
                    for chunk in chunks:
                        part = calls.setdefault(chunk.index, _ReceivedJson(None))
                        call = part.call or replace(chunk, name=None)
                        name = (call.name or "") + (chunk.name or "")
                        part.call, part.schema = replace(call, name=name), contract.tools.get(name)
                        part.text += chunk.arguments or ""
                case FinishReason():
                    if calls and answer and answer.text:
                        yield MessageAppend(answer.text)
                    parts = list(calls.values()) or ([answer] if answer else [])
                    given = (parts, logprobs, contract, params, event)
                    for last in await asyncio.to_thread(_last_events, *given):
                        yield last
                case _:
                    yield event


def _last_events(
    parts: list[_ReceivedJson],
    logprobs: list[Distribution],
    contract: Contract,
    params: ChatParams,
    reason: FinishReason,
) -> list[ChatEvent]:
    """A reply that has left its schema stays as it is, for the final check to refuse."""
    events, assessment = [json_event(part.call, part.text) for part in parts], Assessment({}, [])
    draft = ReplyDraft(contract, json_calls=True)
    closer = ReplyCloser() if params.on_limit and reason == FinishReason.LENGTH else None
    known = itertools.takewhile(lambda part: part.schema, parts)
    with suppress(ValueError, RecursionError):
        for token in (token for part in known for token in part.tokens(logprobs)):
            added = draft.push(token)
            if closer:
                closer.note(draft, added)
        end = closer.last_point() if closer else None
        if end and not parts[end.part].is_valid(end.text(draft)):
            end = None
        if end:
            rest, reason = end.close(draft, 0)
            events[end.part :] = [rest]
        assessment = assess(draft, closer, end, confidence=params.confidence)
    return [*events, assessment, reason]
