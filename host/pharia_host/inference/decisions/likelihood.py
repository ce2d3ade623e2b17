"""Decisions by any chat model, from how likely it finds each option as its answer.

The options are not listed in the prompt, so their order cannot matter. A long or rare wording is
unlikely whatever the state, so an option counts by how much the state raises its logprob.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pharia_skill.csi.decisions import Choice, Question, YesNo
from pharia_skill.csi.inference import Message
from pharia_skill.csi.wire.decisions import as_text

from ...engine.client import Engine
from ...engine.jobs import Caller, Score
from ..fan_out import run_after_first, run_all
from ..tokenizer import Tokenizer
from .questions import Asked, Weighed, softmax

_NO_STATE = "This is some text."
_AT_ONCE = 32


def wordings(question: Question) -> list[str]:
    """Each option as the model would say it."""
    described = {key: given and as_text(given) for key, given in question.criteria.items()}
    if isinstance(question, YesNo):
        described = dict(zip(("No", "Yes"), described.values(), strict=True))
    elif not isinstance(question, Choice):
        return [str(level) for level in described.values()]
    return [key if text in (None, key) else f"{key} ({text})" for key, text in described.items()]


@dataclass(frozen=True)
class Likelihood:
    """An answer's logprob after the state, and after a text that says nothing."""

    given_state: float
    usual: float
    tokens: int

    @property
    def gain(self) -> float:
        # A plain sum makes long options erratic, and a mean waters down their telling words.
        return (self.given_state - self.usual) / math.sqrt(self.tokens)


@dataclass(frozen=True)
class Likelihoods:
    engine: Engine
    model: str
    context_length: int
    tokenizer: Tokenizer
    answer_prompt: Callable[[Sequence[Message]], list[int]]

    async def weigh(self, asked: Asked) -> Weighed:
        options, prompt_tokens = await self.measure(asked)
        gains = [option.gain for option in options]
        return Weighed(softmax(gains), prompt_tokens + sum(option.tokens for option in options))

    async def measure(self, asked: Asked) -> tuple[list[Likelihood], int]:
        """The options' likelihoods, and the length of the prompt."""
        prompt, blank, answers = await asyncio.to_thread(self._tokenize, asked)
        lengths = list(map(len, answers))
        asked.check_length(max(len(prompt), len(blank)) + max(lengths), self.context_length)
        given, usual = await run_all(
            self._logprobs(tokens, answers, asked.caller) for tokens in (prompt, blank)
        )
        return list(map(Likelihood, given, usual, lengths)), len(prompt)

    def _tokenize(self, asked: Asked) -> tuple[list[int], list[int], list[list[int]]]:
        """The prompt with the state and without it, and what follows for each option."""
        answers = [self.tokenizer.encode_plain(f"Answer: {w}") for w in wordings(asked.question)]
        shared = 0
        while all(len(a) > shared + 1 and a[shared] == answers[0][shared] for a in answers):
            shared += 1

        def prompt(state: str) -> list[int]:
            # The state comes first, so that all questions about it share a prefix.
            text = f"Text:\n{state}\n\nQuestion: {as_text(asked.question.instructions)}"
            return self.answer_prompt([Message.user(text)]) + answers[0][:shared]

        return prompt(asked.state), prompt(_NO_STATE), [answer[shared:] for answer in answers]

    async def _logprobs(
        self, prompt: list[int], answers: list[list[int]], caller: Caller
    ) -> list[float]:
        """Answers that differ only in their last token need a single pass."""
        endings: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *stem, last in sorted(answers):
            endings[tuple(stem)].append(last)

        async def score(stem: tuple[int, ...], lasts: list[int]) -> dict[tuple[int, ...], float]:
            job = Score(self.model, [*prompt, *stem], len(prompt), candidates=lasts, caller=caller)
            scores = await self.engine.score(job)
            so_far = sum(token.logprob for token in scores.tokens)
            return {(*stem, t): so_far + p for t, p in zip(lasts, scores.candidates, strict=True)}

        groups = await run_after_first((score(*group) for group in endings.items()), _AT_ONCE)
        found = {answer: logprob for group in groups for answer, logprob in group.items()}
        return [found[tuple(answer)] for answer in answers]
