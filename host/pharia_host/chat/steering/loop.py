"""Stands between the engine and a reply's transcript, and may take back what it has not passed on.

A revision is a new job that begins with the revised reply. The engine has nearly all of it cached.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Literal, Protocol

from pharia_skill.csi.inference import (
    Assessment,
    ChatEvent,
    FinishReason,
    MessageAppend,
    ToolCallChunk,
    ToolCallEvent,
)

from ...engine.client import Engine
from ...engine.jobs import Generate, ScoreTokens, Step, TokenLikelihood
from ...text.tokenizer import Tokenizer
from ..confidence import with_closed, with_rivals
from .closing import Point, ReplyCloser
from .draft import Increment, ReplyDraft, ReplyToken, Revision


class Reviser(Protocol):
    """It sees the tokens of a revision too, so it has to remember what it has decided."""

    confidence: dict[str, float]
    """For the values that it has chosen, which their tokens do not speak for."""

    async def review(self, draft: ReplyDraft, added: Increment) -> Revision | None: ...

    def holds(self, draft: ReplyDraft) -> bool:
        """Whether it may yet revise the last token."""


@dataclass(frozen=True)
class Remainder:
    """What completes a reply that ran out of tokens, and the `tokens` of the whole."""

    events: list[ChatEvent]
    reason: FinishReason
    tokens: int
    changed: list[str]


class Steering:
    """`generate` is the engine's. A second job may go on from a prefix of the first one's reply."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        new_draft: Callable[[], ReplyDraft],
        revisers: Sequence[Reviser],
        closer: ReplyCloser | None,
        *,
        confidence: bool,
        opening: str = "",
    ) -> None:
        """The reply begins with the text `opening`."""
        self._opening = opening
        self.ending: Remainder | None = None
        self._engine = engine
        self._tokenizer = tokenizer
        self._new_draft = new_draft
        self._revisers = revisers
        self._closer = closer
        self._tells_confidence = confidence
        self._draft = new_draft()
        self._prompt: list[int] | None = None
        self._passed = self._decided = 0
        self._end: Point | None = None

    async def generate(self, job: Generate) -> AsyncGenerator[Step, None]:
        self._prompt = self._prompt or job.prompt
        if earlier := len(job.prompt) - len(self._prompt):
            await self._rewind(earlier)
        inserted = [] if earlier else await self._revise(Revision(0, self._opening), job, 0)
        while True:
            finish = None
            if not (revision := await self._read(inserted)):
                begun = [token.id for token in self._draft.tokens[earlier:]]
                async with aclosing(self._engine.generate(replace(job, begun=begun))) as steps:
                    async for step in steps:
                        finish = step.finish
                        if (revision := await self._read(_tokens(step))) or finish:
                            break
                        yield self._pass(self._settled, None)
            if not revision and finish == "length" and self._closer:
                revision = await asyncio.to_thread(self._closer.cut, self._draft)
                if not self._may_apply(revision):
                    revision = None
                    await asyncio.to_thread(self._close, self._closer)
            if not revision:
                yield self._pass(self._end.kept if self._end else len(self._draft.tokens), finish)
                return
            inserted = await self._revise(revision, job, earlier)

    def assessment(self) -> list[Assessment]:
        if not (self._closer or self._tells_confidence):
            return []
        closed = self._closer.shortened(self._end) if self._closer else []
        closed += self.ending.changed if self.ending else []
        found: dict[str, float] = {}
        for number, part in enumerate(self._draft.parts if self._tells_confidence else ()):
            if not self._end or number < self._end.part:
                found |= self._draft.confidence(part)
            elif number == self._end.part:
                found |= self._draft.confidence(part, self._end.length, self._end.ending)
        for reviser in reversed(self._revisers):
            found |= {at: p for at, p in reviser.confidence.items() if found.get(at)}
        for part in self._draft.parts if found else ():
            if quotes := list(part.quotes()):
                found = with_rivals(found, {at: text for at, text, _ in quotes}, quotes[0][2])
        return [Assessment(with_closed(found, closed), list(dict.fromkeys(closed)))]

    @property
    def _settled(self) -> int:
        return min(self._decided, self._closer.settled) if self._closer else self._decided

    async def _read(self, tokens: list[ReplyToken]) -> Revision | None:
        """Token by token, so that it cannot matter how the engine groups them into steps."""
        for token in tokens:
            added = self._draft.push(token)
            for reviser in self._revisers:
                if self._may_apply(revision := await reviser.review(self._draft, added)):
                    return revision
            if self._closer:
                await asyncio.to_thread(self._closer.note, self._draft, added)
            # Markup waits too, since a tool's name stands in it.
            if added.shows and not any(reviser.holds(self._draft) for reviser in self._revisers):
                self._decided = len(self._draft.tokens)
        return None

    def _may_apply(self, revision: Revision | None) -> bool:
        return revision is not None and revision.at >= self._draft.end_of(self._passed)

    async def _revise(self, revision: Revision, job: Generate, earlier: int) -> list[ReplyToken]:
        """Goes back to the revision, and gives its tokens."""
        draft = self._draft
        kept = max(draft.before(revision.at), self._passed)
        text = draft.text[draft.end_of(kept) : revision.at] + revision.text
        ids = (self._tokenizer.encode_onward(text) if text else [])[
            : earlier + job.max_tokens - kept
        ]
        if kept < len(draft.tokens):
            await self._rewind(kept)
        if job.logprobs is None or not ids:
            return [ReplyToken(id) for id in ids]
        before = job.prompt + [token.id for token in draft.tokens[earlier:kept]]
        score = ScoreTokens(
            job.model, before + ids, len(before), job.logprobs, [], job.caller, job.images
        )
        return list(map(ReplyToken, ids, (await self._engine.score(score)).tokens))

    async def _rewind(self, count: int) -> None:
        def replay(tokens: list[ReplyToken]) -> ReplyDraft:
            draft = self._new_draft()
            if self._closer:
                self._closer.restart()
            for token in tokens:
                added = draft.push(token)
                if self._closer:
                    self._closer.note(draft, added)
            return draft

        self._draft = await asyncio.to_thread(replay, self._draft.tokens[:count])
        self._passed, self._decided = min(self._passed, count), min(self._decided, count)

    def _pass(self, count: int, finish: Literal["stop", "length"] | None) -> Step:
        tokens = self._draft.tokens[self._passed : count]
        self._passed += len(tokens)
        logprobs = [token.logprobs for token in tokens if token.logprobs]
        return Step([token.id for token in tokens], logprobs or None, finish)

    def _close(self, closer: ReplyCloser) -> None:
        if not (point := closer.last_point()):
            return
        part, kept = self._draft.parts[point.part], max(point.kept, self._passed)
        whole = part.cursor.text[: point.length] + point.ending
        rest = whole[part.length_after(kept) :]
        changed = [part.pointer + pointer for pointer in point.changed]
        events: list[ChatEvent] = [MessageAppend(rest, [])]
        if part.call:
            opening = [] if kept > part.first else [part.call]
            chunks = [*opening, ToolCallChunk(part.call.index, arguments=rest)]
            events = [ToolCallEvent([chunk]) for chunk in chunks]
            # With the last call whole, it is the list of calls that was cut short.
            changed = changed if point.ending else [""]
        reason = FinishReason.TOOL_CALLS if part.call else FinishReason.STOP
        self._end = point
        self.ending = Remainder(events, reason, max(kept, point.used + point.cost), changed)


def _tokens(step: Step) -> list[ReplyToken]:
    columns = zip_longest(step.tokens, step.logprobs or (), step.likelihoods or ())
    return [ReplyToken(id, logprobs, own or TokenLikelihood()) for id, logprobs, own in columns]
