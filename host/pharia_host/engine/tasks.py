"""A job in progress: which outputs it still needs from the model, and its answer so far."""

import contextlib
import itertools
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ..errors import InvalidRequest
from .grammars import Matcher
from .jobs import Generate, Read, Scores, ScoreTokens, Step, TokenLogprobs
from .sampler import Draw
from .scheduler import Sequence


class Generating(Sequence):
    """A reply. During a step, `tokens` may end in drafts. Each has a row of logits, and the rows
    count up to the first that samples another token than its draft.

    `forced` holds the positions of the tokens that the grammar left no choice about. The
    task is `costly` while its masks take longer than a step waits, and `mask_time` is how much of
    its budget they have used.
    """

    def __init__(self, number: int, job: Generate, longest: int) -> None:
        given = job.prompt + job.begun
        super().__init__(given, job.caller, len(given) - 1, logits=True)
        self.number = number
        self.job = job
        self.longest = min(longest, len(job.prompt) + job.max_tokens)
        self.matcher: Matcher | None = None
        self.forced: set[int] = set()
        self.costly = False
        self.mask_time = 0.0
        self._counts: Counter[int] = Counter(job.begun)
        seed = job.sampling.seed
        self._seed = None if seed is None else np.random.SeedSequence(seed % 2**64)
        self._reported = len(given)
        self._logprobs: list[TokenLogprobs] = []
        self._stopped = False
        self._drafts: list[tuple[int, bool]] = []

    def begin(self, matcher: Matcher | None) -> Step | None:
        """Starts the reply. If it is complete without the model, gives its only step."""
        self.matcher = matcher
        if matcher:
            for token in self.job.begun:
                matcher.consume(token)
            self._stopped = matcher.finished
        self._fast_forward()
        return self._step() if self._finished else None

    def forced_ahead(self, most: int) -> list[int]:
        """Forced tokens that wait for their logprobs. The reply's last token needs no pass."""
        if self.matcher is None or self.job.logprobs is None:
            return []
        ahead, most = self.matcher.copy(), min(most, self.longest - len(self.tokens) - 1)
        with contextlib.suppress(InvalidRequest):
            tokens = ahead.fast_forward(most)
            ends = tokens and (tokens[-1] in self.job.stop_tokens or ahead.finished)
            return tokens[:-1] if ends else tokens
        return []

    def add_drafts(self, tokens: list[tuple[int, bool]]) -> None:
        """Each token comes with whether the grammar forces it, given those before."""
        self._drafts = tokens
        self.tokens += (token for token, _ in tokens)

    def drop_drafts(self) -> list[tuple[int, bool]]:
        drafts, self._drafts = self._drafts, []
        del self.tokens[len(self.tokens) - len(drafts) :]
        return drafts

    def draws(self) -> list[Draw]:
        """One for the next token, and one after each draft."""
        sampling, position = self.job.sampling, self.wanted + 1 - len(self.job.prompt)
        if not self._drafts:
            allowed = self.matcher.allowed() if self.matcher else None
            return [Draw(sampling, self._seed, position, self._counts, allowed)]
        counts, penalised = self._counts, sampling.frequency_penalty or sampling.presence_penalty
        draws = []
        for offset, allowed in enumerate(self._masks()):
            if offset and penalised:
                counts = counts + Counter([self._drafts[offset - 1][0]])
            draws.append(Draw(sampling, self._seed, position + offset, counts, allowed))
        return draws

    def accept(self, sampled: list[int], logprobs: list[TokenLogprobs]) -> Step | None:
        """Takes the sampled tokens. Gives `None` until there are enough to report."""
        rows = itertools.zip_longest(sampled, self.drop_drafts()[: len(sampled)])
        for row, (token, draft) in enumerate(rows):
            right = draft is not None and draft[0] == token
            if self.job.logprobs is not None:
                self._logprobs.append(logprobs[row])
            self._append(token, forced=right and draft[1])
            if self.matcher and not self._stopped:
                self.matcher.consume(token)
                self._stopped = self.matcher.finished
            if not right or self._finished:
                break
        # It may have lost its pages while it was paused.
        self.computed = min(self.computed, len(self.tokens) - 1)
        self._fast_forward()
        is_due = self._finished or len(self.tokens) - self._reported >= self.job.gather
        return self._step() if is_due else None

    def _masks(self) -> list[NDArray[np.uint8] | None]:
        """They end early where the grammar gives up on a draft, which the reply may never reach."""
        if self.matcher is None:
            return [None] * (len(self._drafts) + 1)
        # The first is the job's own matcher's, which keeps what it learns for the next step.
        first, forced = self._drafts[0]
        masks: list[NDArray[np.uint8] | None]
        masks = [self.matcher.only(first) if forced else self.matcher.allowed()]
        ahead = self.matcher.copy()
        with contextlib.suppress(InvalidRequest):
            ahead.consume(first)
            for token, forced in self._drafts[1:]:
                masks.append(ahead.only(token) if forced else ahead.allowed())
                ahead.consume(token)
            masks.append(ahead.allowed())
        return masks

    @property
    def _finished(self) -> bool:
        return self._stopped or len(self.tokens) >= self.longest

    def _append(self, token: int, *, forced: bool) -> None:
        self.wanted = len(self.tokens)
        if forced:
            self.forced.add(self.wanted)
        self.tokens.append(token)
        self._counts[token] += 1
        self._stopped = token in self.job.stop_tokens

    def _fast_forward(self) -> None:
        if self.matcher is None or self._finished:
            return
        # A logprob needs a row of logits, so then forced tokens wait for the next pass.
        if self.job.logprobs is None:
            for token in self.matcher.fast_forward(self.longest - len(self.tokens)):
                self._append(token, forced=True)
        self._stopped = self._stopped or self.matcher.finished

    def _step(self) -> Step:
        tokens, self._reported = self.tokens[self._reported :], len(self.tokens)
        reported, self._logprobs = None if self.job.logprobs is None else self._logprobs, []
        if not self._finished:
            return Step(tokens, reported)
        return Step(tokens, reported, "stop" if self._stopped else "length")


class Scoring(Sequence):
    def __init__(self, number: int, job: ScoreTokens) -> None:
        if not 1 <= job.start <= len(job.tokens):
            raise InvalidRequest(f"Scoring cannot start at token {job.start} of {len(job.tokens)}.")
        super().__init__(job.tokens, job.caller, job.start - 1, logits=True)
        self.number = number
        self.job = job
        self._scores: list[TokenLogprobs] = []

    def accept(self, scores: list[TokenLogprobs], candidates: list[float]) -> Scores | None:
        self._scores += scores
        self.wanted += len(scores)
        if self.wanted < len(self.tokens):
            return None
        # The last row is about what follows the tokens, so it serves only the candidates.
        return Scores(self._scores[:-1], candidates)


class Reading(Sequence):
    def __init__(self, number: int, job: Read) -> None:
        if job.positions is not None and not (
            job.positions and all(0 <= position < len(job.tokens) for position in job.positions)
        ):
            raise InvalidRequest(f"Give positions to read from 0 to {len(job.tokens) - 1}.")
        super().__init__(job.tokens, job.caller, min(job.positions or [0]), logits=False)
        self.number = number
        self.job = job
        self._parts: list[NDArray[np.float32]] = []
        self._positions = sorted(set(job.positions or range(len(job.tokens))))

    def positions(self, end: int) -> list[int]:
        """Those before `end` that have not been read yet."""
        return [position for position in self._positions if self.wanted <= position < end]

    def accept(self, end: int, states: NDArray[np.float32]) -> NDArray[np.float32] | None:
        """`states` are those at `positions(end)`; for a mean, one row with their sum."""
        self._parts.append(states)
        self.wanted = max(self.wanted, end)
        if end <= self._positions[-1]:
            return None
        states = np.concatenate(self._parts)
        if self.job.positions is None:
            return np.asarray(states.sum(0) / len(self.tokens), np.float32)
        return states[np.searchsorted(self._positions, self.job.positions)]


Task = Generating | Scoring | Reading
