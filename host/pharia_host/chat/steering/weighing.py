"""Evidence for and against the options of a choice, beyond their first tokens.

There are two kinds. One is how likely the model is to write an option where it stands. The other
is its *gain*, as in `decide`: how much the request raises the option's likelihood as the answer to
a plain question. That prompt lists no options, so neither their order nor their wording counts.
"""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pharia_skill.csi.inference import Message, Role

from ...engine.client import Engine
from ...engine.jobs import Generate, ScoreTokens, TokenLogprobs
from ...errors import InvalidRequest
from ...tasks import run_all
from ...text.tokenizer import Tokenizer
from ..scoring import NO_STATE, Likelihood, score_answers

_LONGEST_STATE = 4_000
"""In characters. The state is read a second time, which a long document is not worth."""

_LONGEST_WORDING = 48
_BASELINES_KEPT = 4_096

Baselines = OrderedDict[tuple[str, str, str], list[float]]
"""By namespace, question and wording: the logprobs after a text that says nothing."""


@dataclass(frozen=True)
class OptionScorer:
    """Weighs options for one `job`, which answers `messages`."""

    engine: Engine
    tokenizer: Tokenizer
    answer_prompt: Callable[[Sequence[Message]], list[int]]
    baselines: Baselines
    job: Generate
    messages: Sequence[Message]

    @property
    def state(self) -> str:
        """The user's last message, and the results of tools since. Earlier ones may be examples."""
        asked = [at for at, message in enumerate(self.messages) if message.role == Role.User]
        since = self.messages[max(asked, default=0) :]
        return "\n".join(m.content or "" for m in since if m.role in (Role.User, Role.Tool))

    async def logprobs(self, reply: list[int], answers: list[list[int]]) -> list[list[float]]:
        """Those of each answer's tokens, if it followed the tokens of the `reply` so far."""
        return await self._score(self.job.prompt + reply, answers)

    async def distributions(
        self, reply: list[int], tokens: list[int], top: int
    ) -> list[TokenLogprobs]:
        """For each of the `tokens` after `reply`: its logprob, and the likeliest in its place."""
        job, before = self.job, self.job.prompt + reply
        score = ScoreTokens(
            job.model, before + tokens, len(before), top, [], job.caller, job.images
        )
        return (await self.engine.score(score)).tokens

    async def gains(self, question: str, wordings: list[str]) -> list[float] | None:
        """`None` if the state is too long for it, or is more than text."""
        if self.job.images or len(self.state) > _LONGEST_STATE:
            return None
        keys = [(self.job.caller.namespace, question, wording) for wording in wordings]
        usual = {key: self.baselines[key] for key in keys if key in self.baselines}
        new = [at for at, key in enumerate(keys) if key not in usual]
        try:
            prompt, blank, answers = await asyncio.to_thread(self._tokenize, question, wordings)
            given, measured = await run_all(
                [self._score(prompt, answers), self._score(blank, [answers[at] for at in new])]
            )
        except InvalidRequest:  # It is longer than the model's context.
            return None
        usual |= {keys[at]: logprobs for at, logprobs in zip(new, measured, strict=True)}
        self.baselines.update(usual)
        while len(self.baselines) > _BASELINES_KEPT:
            self.baselines.popitem(last=False)
        return [Likelihood(own, usual[key]).gain for own, key in zip(given, keys, strict=True)]

    def pick(self, weights: Sequence[float], position: int) -> tuple[int, float]:
        """Samples from log weights as the job does from logits. Gives the pick and its share."""
        sampling, logits = self.job.sampling, np.array(weights) - max(weights)
        ranked = np.argsort(-logits, kind="stable")[: sampling.top_k]
        picked = ranked[0]
        if sampling.temperature:
            odds = np.exp(logits[ranked] / sampling.temperature)
            odds = odds[: np.searchsorted(odds.cumsum(), sampling.top_p * odds.sum()) + 1]
            seed = None if sampling.seed is None else [sampling.seed % 2**64, position]
            picked = np.random.default_rng(seed).choice(ranked[: len(odds)], p=odds / odds.sum())
        return int(picked), float(np.exp(logits[picked]) / np.exp(logits).sum())

    async def _score(self, prompt: list[int], answers: list[list[int]]) -> list[list[float]]:
        if not answers:
            return []
        return await score_answers(
            self.engine, self.job.model, prompt, answers, self.job.caller, self.job.images
        )

    def _tokenize(
        self, question: str, wordings: list[str]
    ) -> tuple[list[int], list[int], list[list[int]]]:
        opening = self.tokenizer.encode_onward("Answer:")

        def prompt(state: str) -> list[int]:
            text = f"Text:\n{state}\n\nQuestion: {question}"
            return self.answer_prompt([Message.user(text)]) + opening

        answers = [self.tokenizer.encode_onward(f" {w}")[:_LONGEST_WORDING] for w in wordings]
        return prompt(self.state), prompt(NO_STATE), answers


def in_words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[_.]+", " ", name).strip()


def mentions(text: str, words: str) -> bool:
    """Whether they stand in `text` as whole words or a whole number, in any case."""
    pattern = rf"(?<!\w)(?<!\d\.){re.escape(words.casefold())}(?!\w|\.\d)"
    return bool(words.strip() and re.search(pattern, text.casefold()))


def best(weights: Sequence[float], count: int) -> list[int]:
    """The positions of the highest."""
    return sorted(range(len(weights)), key=lambda at: -weights[at])[:count]
