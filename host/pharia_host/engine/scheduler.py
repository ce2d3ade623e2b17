"""Decides which tokens of which sequences the next forward pass computes. Touches no tensor."""

import hashlib
import heapq
import itertools
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from ..caller import Caller, Party
from .pages import PAGE, PagePool, common_length, page_key, pages_for
from .states import LEAST_GAIN, Forks, Prefix, SavedState, SavedStates, StateBudget

DRAFT_ROWS = 64
"""The rows of logits that draft tokens may add to a step. Each is as wide as the vocabulary."""

# Beside another party's replies, a prompt gets this part of a step, so that they pause briefly.
_PART = 4
# Steps stay short for so many seconds after those, or its next request would wait for a long one.
_LINGER = 2.0
_DEBT = 1.5


@dataclass(frozen=True)
class SequenceImages:
    """The last of them ends at the token `end`. The positions after it are off by `shift`."""

    pngs: tuple[bytes, ...] = field(default=(), repr=False)
    end: int = 0
    shift: int = 0


class Sequence:
    """Tokens on their way through a model.

    The first `computed` are in the cache. `wanted` is the first position whose output is still
    needed, so no cached page may stand in for it. The first `settled` pages are full and hold no
    draft. `state` is for a model that keeps its own cache. While it is `paused`, it gets no chunk.

    No other running sequence has its `slot`. Its last chunk ended at `stepped`, and `fork` is where
    it is to save its recurrent state next.
    """

    def __init__(self, tokens: list[int], caller: Caller, wanted: int, *, logits: bool) -> None:
        self.tokens = list(tokens)
        self.caller = caller
        self.wanted = wanted
        self.logits = logits
        self.prompt_length = len(tokens)
        self.computed = 0
        self.reached = 0
        self.settled = 0
        self.pages: list[int] = []
        self.state: object = None
        self.slot = 0
        self.stepped = 0
        self.fork: Prefix | None = None
        self.paused = False
        self._keys = [hashlib.sha256(caller.namespace.encode(errors="surrogatepass")).digest()]
        self.images = SequenceImages()
        self.adapter: object = None

    def adapt(self, digest: str, adapter: object) -> None:
        """An adapter changes all that is cached, so every key starts from its digest."""
        self.adapter = adapter
        self._keys = [hashlib.sha256(b"\xffadapter" + self._keys[0] + digest.encode()).digest()]

    def attach(self, images: SequenceImages) -> None:
        """All images of one size have the same tokens, so every key starts from their bytes."""
        self.images = images
        digests = b"".join(hashlib.sha256(png).digest() for png in images.pngs)
        self._keys = [hashlib.sha256(b"\xffimages" + self._keys[0] + digests).digest()]

    def key(self, index: int) -> bytes:
        for i in range(len(self._keys) - 1, index + 1):
            self._keys.append(page_key(self._keys[-1], self.tokens[i * PAGE : (i + 1) * PAGE]))
        return self._keys[index + 1]

    @property
    def missing_pages(self) -> int:
        return pages_for(len(self.tokens)) - len(self.pages)


S = TypeVar("S", bound=Sequence)
S_co = TypeVar("S_co", bound=Sequence, covariant=True)


@dataclass(frozen=True)
class TokenChunk(Generic[S_co]):
    """Positions `start` to `end` of a sequence. The last `rows` of them need logits.

    A `twin` is a cached page that begins as the one in which this chunk starts. The positions of
    that page before `start` have not been computed, and are to be taken from the twin.

    On a model with a recurrent state, the chunk starts from the state to `restore`, if there is
    one, and the state at its end goes into `save`.
    """

    sequence: S_co
    start: int
    end: int
    rows: int
    twin: int | None = None
    restore: SavedState | None = None
    save: SavedState | None = None

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def tokens(self) -> list[int]:
        return self.sequence.tokens[self.start : self.end]


@dataclass(frozen=True)
class Budget:
    """Without `paged`, no page is shared, and pages only count the tokens. Without `chunked`, a
    prompt goes through whole. With `states`, a prefix is reused only up to a saved state."""

    sequences: int
    step_tokens: int
    pages: int
    paged: bool = True
    chunked: bool = True
    states: StateBudget | None = None

    @property
    def rewinds(self) -> bool:
        """Whether a computed token can be taken back."""
        return self.paged and self.states is None


@dataclass
class _Share(Generic[S]):
    """One caller's sequences, oldest first, and when it was last admitted and last served."""

    admitted: int
    served: int
    running: list[S] = field(default_factory=list)
    waiting: list[S] = field(default_factory=list)


class Scheduler(Generic[S]):
    """Plans each step. A sequence that fits into the pool by itself is sure to finish."""

    def __init__(self, budget: Budget) -> None:
        self.running: list[S] = []
        self.cached_tokens = 0
        self._forks = Forks()
        self.reset(budget)
        self._shares: dict[Caller, _Share[S]] = {}
        self._by_party: Counter[Party] = Counter()
        self._served: Counter[Party] = Counter()
        self._clock = itertools.count()
        self._next_alone: S | None = None
        self.time_share = TimeShare()

    def add(self, sequence: S) -> None:
        if self.budget.states:
            self._forks.note(sequence)
        now = next(self._clock)
        self._shares.setdefault(sequence.caller, _Share(now, now)).waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        share = self._shares[sequence.caller]
        if sequence in share.running:
            self._preempt(sequence)
        share.waiting.remove(sequence)
        if not share.running and not share.waiting:
            del self._shares[sequence.caller]

    def reset(self, budget: Budget) -> None:
        """Forgets all that is cached. Running sequences will be computed again."""
        while self.running:
            self._preempt(self.running[-1])
        self.budget = budget
        self._pool = PagePool(budget.pages)
        self._saved = SavedStates(budget.states or StateBudget(0))
        self._free_slots = list(range(budget.sequences))

    def plan(self, absent: Container[S] = ()) -> list[TokenChunk[S]]:
        """The next step, which is taken as done: if it fails, call `reset`. The `absent` sequences
        sit this one out."""
        rewinds = self.budget.rewinds
        for sequence in self.running:
            if not rewinds and sequence.computed < sequence.stepped:
                self._release(sequence)  # Its state holds tokens that were taken back.
            if sequence.missing_pages < 0:  # Rejected drafts had taken them.
                self._pool.release(sequence.pages[sequence.missing_pages :])
                del sequence.pages[sequence.missing_pages :]
        while self._spare_pages() < 0:
            self._preempt(self._victim())
        self._admit()
        chunks: list[TokenChunk[S]] = []
        tokens, rows = self.budget.step_tokens, self.budget.sequences
        unwritten: set[int] = set()
        self._saved.begin_step()
        leaders = self._leaders()
        ordered, self._next_alone = self._by_urgency(), None
        self.time_share.begin({s.caller.party for s in ordered if s.computed >= s.prompt_length})
        for sequence in ordered:
            if sequence in absent:
                continue
            end, twin, party = len(sequence.tokens), None, sequence.caller.party
            restore = None
            # One decoded token always goes in. All else draws on the step's budget.
            if end - sequence.computed > 1:
                room, is_prompt = tokens, sequence.computed < sequence.prompt_length
                if is_prompt:
                    room = min(room, self.time_share.allowance(party, self.budget.step_tokens))
                if room <= 0:
                    continue
                self._reuse(sequence)
                twin = self._reuse_part(sequence, unwritten)
                if self.budget.states:
                    saved = self._deepest_state(sequence)
                    if not self._head_for_fork(sequence, saved, leaders):
                        continue
                    restore = self._restore(sequence, saved)
                    end = sequence.fork.length if sequence.fork else end
                if self.budget.paged and sequence.computed < sequence.images.end:
                    # Images are computed whole, in a step of their own.
                    sequence.computed -= sequence.computed % PAGE
                    if not chunks:
                        return [self._through_images(sequence)]
                    self._next_alone = self._next_alone or sequence
                    continue
                if self.budget.chunked:
                    end = min(end, sequence.computed + room)
                    if sequence.logits:  # A row of logits is as wide as the vocabulary.
                        end = min(end, max(sequence.computed, sequence.wanted) + max(rows, 1))
                tokens -= end - sequence.computed
                if is_prompt:
                    self.time_share.take(party, end - sequence.computed)
                now = self._served[party] = next(self._clock)
                self._shares[sequence.caller].served = now
            chunks.append(self._advance(sequence, end, twin, restore))
            unwritten.update(sequence.pages[chunks[-1].start // PAGE :])
            rows -= chunks[-1].rows
        return chunks

    def lengthen(self, chunk: TokenChunk[S], count: int) -> TokenChunk[S]:
        """Makes room after a planned chunk for up to `count` drafts, from spare pages only."""
        if chunk.save:
            return chunk
        sequence, end = chunk.sequence, chunk.end + count
        if (missing := pages_for(end) - len(sequence.pages)) > 0:
            sequence.pages += [self._pool.take() for _ in range(min(missing, self._spare_pages()))]
            end = min(end, len(sequence.pages) * PAGE)
        sequence.computed = sequence.stepped = end
        sequence.reached = max(end, sequence.reached)
        return replace(chunk, end=end, rows=chunk.rows + end - chunk.end)

    def _by_urgency(self) -> list[S]:
        """Streams under way come before prompts, and callers take turns."""
        return sorted(
            (sequence for sequence in self.running if not sequence.paused),
            key=lambda s: (
                s is not self._next_alone,
                s.computed < s.prompt_length,
                self._served[s.caller.party],
                self._shares[s.caller].served,
            ),
        )

    def _admit(self) -> None:
        spare = self._spare_pages()
        while queued := [share for share in self._shares.values() if share.waiting]:
            share = min(queued, key=lambda s: (self._load(s.waiting[0].caller), s.admitted))
            sequence = share.waiting[0]
            if len(self.running) < self.budget.sequences:
                before = self._pool.available
                self._reuse(sequence)
                cost = before - self._pool.available + sequence.missing_pages
                if cost <= spare:
                    spare -= cost
                    share.running.append(share.waiting.pop(0))
                    share.admitted = next(self._clock)
                    self.running.append(sequence)
                    sequence.slot = heapq.heappop(self._free_slots)
                    self._by_party[sequence.caller.party] += 1
                    continue
                self._release(sequence)
            victim = self._victim()
            # With a lead of only one, the two callers would swap places for ever.
            level = victim.caller.party == sequence.caller.party
            if self._load(victim.caller)[level] < self._load(sequence.caller)[level] + 2:
                return
            self._preempt(victim)
            spare = self._spare_pages()

    def _spare_pages(self) -> int:
        return self._pool.available - sum(max(s.missing_pages, 0) for s in self.running)

    def _victim(self) -> S:
        """The youngest sequence of the caller that runs the most."""
        return max(reversed(self.running), key=lambda s: self._load(s.caller))

    def _load(self, caller: Caller) -> tuple[int, int]:
        """How many sequences run for the caller's party, and how many for the caller itself."""
        return self._by_party[caller.party], len(self._shares[caller].running)

    def _preempt(self, sequence: S) -> None:
        share = self._shares[sequence.caller]
        self.running.remove(sequence)
        share.running.remove(sequence)
        heapq.heappush(self._free_slots, sequence.slot)
        self._by_party[sequence.caller.party] -= 1
        share.waiting.insert(0, sequence)
        self._release(sequence)

    def _release(self, sequence: S) -> None:
        self._pool.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.settled, sequence.state = [], 0, 0, None
        sequence.stepped, sequence.fork = 0, None

    def _reuse(self, sequence: S) -> None:
        """Skips over the pages that are cached, or that this very step is about to fill."""
        if self.budget.rewinds:
            self._share_pages(sequence, sequence.wanted)

    def _share_pages(self, sequence: S, end: int) -> None:
        for index in range(sequence.computed // PAGE, end // PAGE):
            page = self._pool.share(sequence.key(index))
            if page is None:
                return
            self._pool.release(sequence.pages[index:])
            sequence.pages[index:] = [page]
            sequence.computed = (index + 1) * PAGE

    def _reuse_part(self, sequence: S, unwritten: set[int]) -> int | None:
        """A shared prefix seldom ends with a page, and a short request's rest is worth saving."""
        start = sequence.computed
        if not self.budget.rewinds or start % PAGE or start >= sequence.wanted:
            return None
        twin, tokens = self._pool.follower(sequence.key(start // PAGE - 1))
        own = sequence.tokens[start : min(start + PAGE - 1, sequence.wanted)]
        if twin in unwritten or not (common := common_length(own, tokens)):
            return None
        sequence.computed += common
        return twin

    def _deepest_state(self, sequence: S) -> Prefix | None:
        def has_pages(prefix: Prefix) -> bool:
            needed = range(sequence.computed // PAGE, prefix.length // PAGE)
            return not self.budget.paged or all(sequence.key(i) in self._pool for i in needed)

        return self._saved.deepest(sequence, has_pages)

    def _leaders(self) -> dict[Prefix, S]:
        """For each fork, the sequence that is furthest on its way there."""
        heading = sorted((s for s in self.running if s.fork), key=lambda s: s.computed)
        return {sequence.fork: sequence for sequence in heading if sequence.fork}

    def _head_for_fork(self, sequence: S, saved: Prefix | None, leaders: dict[Prefix, S]) -> bool:
        """False if another sequence will get to its next fork first, so that it should wait."""
        base = saved.length if saved else 0
        start = max(sequence.computed, base)
        if sequence.fork and leaders.get(sequence.fork) is sequence:
            del leaders[sequence.fork]
        sequence.fork = None
        # A reply never waits: the prompt ahead of it may in turn be held back for that reply.
        if not sequence.images.end <= start < sequence.prompt_length:
            return True
        fork = self._forks.first(sequence, max(start + 1, base + LEAST_GAIN))
        if fork is None or not self._saved.fits(fork):
            return True
        if fork in leaders and leaders[fork].computed >= start:
            return False
        sequence.fork, leaders[fork] = fork, sequence
        return True

    def _restore(self, sequence: S, saved: Prefix | None) -> SavedState | None:
        if saved is None or saved.length <= sequence.computed:
            return None
        if self.budget.paged:
            self._share_pages(sequence, saved.length)
        sequence.computed = saved.length
        return self._saved.use(saved)

    def _save(self, sequence: S, start: int, end: int) -> SavedState | None:
        """At a fork, and after images. Also near the end of a prompt, since the next may be a
        further turn, or another question about the same text."""
        proven = end in (sequence.images.end, sequence.fork and sequence.fork.length)
        if proven:
            sequence.fork = None
        near_end = 0 <= sequence.prompt_length - end < 2 * self.budget.step_tokens
        if proven or (near_end and end - start >= PAGE):
            return self._saved.reserve(Prefix.of(sequence, end), proven=proven)
        return None

    def _through_images(self, sequence: S) -> TokenChunk[S]:
        """Their last page is published before it is full, or the next prompt would redo them."""
        end = sequence.images.end
        chunk = self._advance(sequence, end)
        if tokens := sequence.tokens[end - end % PAGE : end]:
            previous = sequence.key(end // PAGE - 1)
            self._pool.publish(sequence.pages[-1], page_key(previous, tokens), previous, tokens)
        return chunk

    def _advance(
        self, sequence: S, end: int, twin: int | None = None, restore: SavedState | None = None
    ) -> TokenChunk[S]:
        start = sequence.computed
        sequence.pages += [self._pool.take() for _ in range(pages_for(end) - len(sequence.pages))]
        if self.budget.paged:
            # Already now: each layer writes all of a step's keys before it reads any.
            for index in range(sequence.settled, end // PAGE):
                keys = sequence.key(index), sequence.key(index - 1)
                tokens = sequence.tokens[index * PAGE : (index + 1) * PAGE]
                self._pool.publish(sequence.pages[index], *keys, tokens)
            sequence.settled = end // PAGE
        self.cached_tokens += max(0, start - sequence.reached)
        sequence.computed = sequence.stepped = end
        sequence.reached = max(end, sequence.reached)
        rows = max(0, end - max(start, sequence.wanted)) if sequence.logits else 0
        save = self._save(sequence, start, end) if self.budget.states else None
        return TokenChunk(sequence, start, end, rows, twin, restore, save)


class TimeShare:
    """Keeps one party's prompts from slowing the replies of another to a crawl.

    A step with a long prompt takes many times as long as one that only decodes. So after it, the
    replies of other parties get `_DEBT` times as long without that party's prompts.
    """

    def __init__(self) -> None:
        self._recent: dict[Party, float] = {}
        self._taken: Counter[Party] = Counter()
        self._debts: dict[Party, float] = {}

    def begin(self, streaming: set[Party]) -> None:
        """Records which parties are decoding in the step that is being planned."""
        self._taken = Counter()
        self._recent |= dict.fromkeys(streaming, _LINGER)
        self._debts = {party: debt for party, debt in self._debts.items() if streaming - {party}}

    def allowance(self, party: Party, step_tokens: int) -> int:
        """How many more tokens of the party's prompts the step may take."""
        if not self._recent.keys() - {party}:
            return step_tokens
        return 0 if party in self._debts else max(1, step_tokens // _PART) - self._taken[party]

    def take(self, party: Party, tokens: int) -> None:
        self._taken[party] += tokens

    def charge(self, seconds: float) -> None:
        """Records how long the step took."""
        self._recent, self._debts = _less(self._recent, seconds), _less(self._debts, seconds)
        self._debts |= dict.fromkeys(self._taken, _DEBT * seconds)


def _less(times: dict[Party, float], seconds: float) -> dict[Party, float]:
    return {party: left - seconds for party, left in times.items() if left > seconds}
