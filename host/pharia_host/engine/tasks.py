"""A job in progress: what it still needs from the model, and what it makes of it."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ..errors import InvalidRequest
from .grammars import Matcher
from .jobs import Generate, Read, Score, Scores, Step, TokenLogprobs
from .pages import PAGE
from .sampling import Draw
from .scheduler import Sequence


class Generating(Sequence):
    """Under a grammar, `tokens` may end in a guess. The step then samples both in its place and
    after it, and keeps the second token only if the first is the guess. That changes no text."""

    def __init__(self, number: int, job: Generate, longest: int, *, guessing: bool) -> None:
        super().__init__(job.prompt, job.caller, len(job.prompt) - 1, logits=True)
        self.number = number
        self.job = job
        self.longest = min(longest, len(job.prompt) + job.max_tokens)
        self.matcher: Matcher | None = None
        self._counts: Counter[int] = Counter()
        seed = job.sampling.seed
        self._seed = np.random.SeedSequence(None if seed is None else seed % 2**64)
        self._reported = len(job.prompt)
        self._stopped = False
        self._guessing = guessing and job.logprobs is None
        self._after_guess: NDArray[np.uint8] | None = None

    def begin(self, matcher: Matcher | None) -> Step | None:
        """The only step, if the reply is complete without the model."""
        self.matcher = matcher
        self._fast_forward()
        if self._finished:
            return self._step(None)
        self._guess()
        return None

    def draws(self, rows: int) -> list[Draw]:
        sampling, position = self.job.sampling, self.wanted + 1 - self.prompt_length
        allowed = self.matcher.allowed() if self.matcher else None
        draws = [Draw(sampling, self._seed, position, self._counts, allowed)]
        if rows > 1:
            counts = self._counts + Counter(self.tokens[-1:])
            draws.append(Draw(sampling, self._seed, position + 1, counts, self._after_guess))
        return draws

    def accept(self, sampled: list[int], logprobs: TokenLogprobs | None) -> Step:
        if self._after_guess is not None:
            self._after_guess = None
            if self.tokens.pop() != sampled[0]:
                sampled, self.computed = sampled[:1], len(self.tokens)
        for token in sampled:
            self._append(token)
        self._fast_forward()
        step = self._step(None if logprobs is None else [logprobs])
        if not step.finish:
            self._guess()
        return step

    def _guess(self) -> None:
        length = len(self.tokens) + 1
        # A guess must not complete a page, since that page would be published for others.
        possible = self._guessing and length < self.longest and length % PAGE
        if possible and self.matcher and (guess := self.matcher.guess()):
            token, self._after_guess = guess
            self.tokens.append(token)

    @property
    def _finished(self) -> bool:
        return self._stopped or len(self.tokens) >= self.longest

    def _append(self, token: int) -> None:
        self.wanted = len(self.tokens)
        self.tokens.append(token)
        self._counts[token] += 1
        if token in self.job.stop_tokens:
            self._stopped = True
        elif self.matcher:
            self.matcher.consume(token)
            self._stopped = self.matcher.finished

    def _fast_forward(self) -> None:
        if self.matcher is None or self._finished:
            return
        self._stopped = self.matcher.finished
        # A logprob takes a row of logits for each token. The mask then forces the same tokens.
        if self.job.logprobs is not None:
            return
        while not self._finished and (forced := self.matcher.forced()):
            for token in forced:
                if not self._finished:
                    self._append(token)

    def _step(self, logprobs: list[TokenLogprobs] | None) -> Step:
        tokens, self._reported = self.tokens[self._reported :], len(self.tokens)
        if self.job.logprobs is not None:
            logprobs = logprobs or []
        if not self._finished:
            return Step(tokens, logprobs)
        return Step(tokens, logprobs, "stop" if self._stopped else "length")


class Scoring(Sequence):
    def __init__(self, number: int, job: Score) -> None:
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
