"""Does what a mask cannot, since that sees one token at a time: it judges a quote as a whole,
closes a reply at its limit, and keeps the logprobs that confidence needs.

It stands between the engine and a reply's transcript, and may revise what it has not passed on.
A revision is a new job that begins with the revised reply. The engine has nearly all of it cached.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from itertools import zip_longest
from typing import Literal, NamedTuple

from pharia_skill.csi.inference import Assessment, ChatEvent, ChatParams, ChatRequest, FinishReason

from ..constraints.json.schema import Schema
from ..engine.client import Engine
from ..engine.jobs import Generate, ModelInfo, ScoreTokens, Step, TokenLogprobs
from ..formats.format import JSON
from .closing import Point, ReplyCloser
from .confidence import ALTERNATIVES, assess
from .draft import Increment, ReplyDraft, ReplyToken, Revision
from .plan import Plan
from .quotes import SpanSearch, question_in
from .stream import Transcript, distribution

_Token = tuple[int, TokenLogprobs | None]


def steering_for(
    engine: Engine, info: ModelInfo, plan: Plan, request: ChatRequest, job: Generate
) -> "Steering | None":
    """`None` if the job can go straight to the engine."""
    contract, params = plan.contract, request.params
    schemas = [contract.answer, *(contract.tools.values() if _has_json_calls(plan) else ())]
    has_quotes = any(isinstance(schema, Schema) and schema.has_quotes for schema in schemas)
    # With a temperature, a revision would bend the distribution that is sampled. Without its
    # prefix in the cache, each span that is tried would cost the whole prompt. An adapter has
    # learnt which span is wanted.
    is_free = not job.sampling.temperature and not job.adapter
    may_search = has_quotes and is_free and info.reuses_prefixes
    question = may_search and params.sources and question_in(request.messages, params.sources)
    search = SpanSearch(engine, plan.tokenizer, job, question) if question else None
    if search or params.confidence or params.on_limit:
        return Steering(engine, plan, params, search)
    return None


def _has_json_calls(plan: Plan) -> bool:
    """Whether the model writes the arguments of a call as JSON."""
    calls = plan.format.calls if plan.format else ()
    return all(not syntax.entries and syntax.notation == JSON for syntax in calls)


class Closed(NamedTuple):
    """The `rest` that completes a reply which ran out of tokens, and the `tokens` of the whole."""

    rest: ChatEvent
    reason: FinishReason
    tokens: int


class Steering:
    """Steers one attempt. Its `generate` takes the place of the engine's."""

    def __init__(
        self, engine: Engine, plan: Plan, params: ChatParams, search: SpanSearch | None
    ) -> None:
        self.closed: Closed | None = None
        self._engine, self._plan, self._search = engine, plan, search
        self._closer = ReplyCloser(plan.max_tokens, plan.tokenizer) if params.on_limit else None
        self._wants_confidence = params.confidence
        self._passed = self._decided = 0
        self._end: Point | None = None
        self._begin()

    async def generate(self, job: Generate) -> AsyncGenerator[Step, None]:
        """A second job may go on from a prefix of the first one's reply, given in its prompt."""
        shown = job.logprobs
        if self._search or self._wants_confidence:
            job = replace(job, logprobs=max(shown or 0, ALTERNATIVES))
        if earlier := len(job.prompt) - len(self._plan.prompt):
            await asyncio.to_thread(self._rewind, earlier)
        inserted: list[_Token] = []
        while True:
            finish = None
            if not (revision := await self._read(inserted)):
                begun = [token for token, _ in self._tokens[earlier:]]
                async with aclosing(self._engine.generate(replace(job, begun=begun))) as steps:
                    async for step in steps:
                        finish = step.finish
                        tokens = list(zip_longest(step.tokens, step.logprobs or ()))
                        if (revision := await self._read(tokens)) or finish:
                            break
                        yield self._pass(self._settled, shown, None)
            if not revision and finish == "length" and self._closer:
                revision = await asyncio.to_thread(self._closer.cut, self._draft)
                if not self._may_apply(revision):
                    revision = None
                    await asyncio.to_thread(self._close, self._closer)
            if not revision:
                yield self._pass(self._end.kept if self._end else len(self._tokens), shown, finish)
                return
            inserted = await self._revise(revision, job, earlier)

    def assessment(self) -> Assessment | None:
        if not (self._closer or self._wants_confidence):
            return None
        return assess(self._draft, self._closer, self._end, confidence=self._wants_confidence)

    @property
    def _settled(self) -> int:
        """How many tokens can no longer be revised, and so may be passed on."""
        return min(self._decided, self._closer.settled) if self._closer else self._decided

    def _begin(self) -> None:
        self._tokens: list[_Token] = []
        self._transcript = Transcript(self._plan)
        self._draft = ReplyDraft(self._plan.contract, json_calls=_has_json_calls(self._plan))

    async def _read(self, tokens: list[_Token]) -> Revision | None:
        """Reviews token by token, so it cannot matter how the engine groups them into steps."""
        draft, search = self._draft, self._search
        for token in tokens:
            added = self._push(*token)
            if search and self._may_apply(revision := await search.review(draft, added)):
                return revision
            if self._closer:
                await asyncio.to_thread(self._closer.note, draft, added)
            if not (search and search.may_revise(draft)):
                self._decided = len(self._tokens)
        return None

    def _push(self, token: int, logprobs: TokenLogprobs | None) -> Increment:
        self._tokens.append((token, logprobs))
        transcript = self._transcript
        text = transcript.push(token)
        return self._draft.push(
            ReplyToken(
                text,
                transcript.take(),
                distribution(self._plan.tokenizer, token, logprobs) if logprobs else None,
                token,
                is_prose=transcript.is_reasoning or transcript.is_stopped,
                ends_mid_character=transcript.is_mid_character,
            )
        )

    def _may_apply(self, revision: Revision | None) -> bool:
        return revision is not None and revision.at >= self._draft.end_of(self._passed)

    async def _revise(self, revision: Revision, job: Generate, earlier: int) -> list[_Token]:
        """Goes back to where the revision begins, and gives its tokens."""
        draft, tokenizer = self._draft, self._plan.tokenizer
        kept = max(draft.before(revision.at), self._passed)
        text = draft.text[draft.end_of(kept) : revision.at] + revision.text
        ids = tokenizer.encode_onward(text)[: earlier + job.max_tokens - kept] if text else []
        if kept < len(self._tokens):
            await asyncio.to_thread(self._rewind, kept)
        if job.logprobs is None or not ids:
            return [(token, None) for token in ids]
        before = job.prompt + [token for token, _ in self._tokens[earlier:]]
        score = ScoreTokens(
            job.model,
            before + ids,
            len(before),
            job.logprobs,
            [],
            job.caller,
            job.images,
            job.adapter,
        )
        return list(zip(ids, (await self._engine.score(score)).tokens, strict=True))

    def _rewind(self, count: int) -> None:
        """Keeps the first `count` tokens. A parser cannot go back, so they are read anew."""
        kept = self._tokens[:count]
        self._begin()
        self._passed, self._decided = min(self._passed, count), min(self._decided, count)
        if self._closer:
            self._closer.restart()
        for token in kept:
            added = self._push(*token)
            if self._closer:
                self._closer.note(self._draft, added)

    def _pass(self, count: int, top: int | None, finish: Literal["stop", "length"] | None) -> Step:
        """The tokens up to `count` that have not gone out, each with its `top` logprobs."""
        tokens = self._tokens[self._passed : count]
        self._passed += len(tokens)
        rows = (row for _, row in tokens if row and top is not None)
        logprobs = [replace(row, top=row.top[:top]) for row in rows]
        return Step([token for token, _ in tokens], logprobs or None, finish)

    def _close(self, closer: ReplyCloser) -> None:
        if end := closer.last_point():
            kept, self._end = max(end.kept, self._passed), end
            rest, reason = end.close(self._draft, kept)
            self.closed = Closed(rest, reason, max(kept, end.used + end.cost))
