"""A probability for each option of a question, and how a chat model gives those."""

import asyncio
import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from cachetools import LRUCache

from pharia_skill.csi.decisions import Choice, Decision, DecisionRequest, Question, YesNo
from pharia_skill.csi.inference import Message, TokenUsage
from pharia_skill.csi.wire.decisions import as_text

from ..caller import Caller
from ..engine.client import Engine
from ..engine.jobs import Adapter, ScoreTokens
from ..errors import InvalidRequest, PromptTooLong, Unavailable
from ..tasks import Shared, run_after_first, run_all
from ..text.tokenizer import Tokenizer
from .attempts import note_local
from .plan import Planner

_QUESTIONS_AT_ONCE = 16

_NO_STATE = "This is some text."
_OPTIONS_AT_ONCE = 32
_USUAL_TOKENS = 50_000


@dataclass(frozen=True)
class QuestionRequest:
    model: str
    state: str
    question: Question
    caller: Caller

    def refuse_huge(self, text: str, tokenizer: Tokenizer, limit: int) -> None:
        """Tokenizing all of many megabytes would take long, and only to refuse them."""
        if tokenizer.overflows(text, limit):
            raise PromptTooLong(
                f"It has far more than the {limit:,} tokens that model '{self.model}' reads. "
                "Shorten the state and the options, or chunk the state."
            )

    def check_length(self, tokens: int, limit: int) -> None:
        if tokens > limit:
            raise PromptTooLong(
                f"With the state and the options it has {tokens:,} tokens, but model "
                f"'{self.model}' reads at most {limit:,}. Shorten the state, or chunk it."
            )


@dataclass(frozen=True)
class OptionProbabilities:
    """A probability for each option, in order, and the tokens that were read for it."""

    probabilities: list[float]
    tokens: int


async def decide_each(
    request: DecisionRequest,
    caller: Caller,
    rate_options: Callable[[QuestionRequest], Awaitable[OptionProbabilities]],
) -> Decision:
    state = as_text(request.state)

    async def ask(name: str) -> OptionProbabilities:
        try:
            return await rate_options(
                QuestionRequest(request.model, state, request.questions[name], caller)
            )
        except InvalidRequest as error:
            kind = PromptTooLong if isinstance(error, PromptTooLong) else InvalidRequest
            raise kind(f"Question '{name[:200]}' cannot be asked. {error}") from None

    results = await run_after_first(map(ask, request.questions), _QUESTIONS_AT_ONCE)
    if not all(math.isfinite(sum(result.probabilities)) for result in results):
        raise Unavailable(f"Model '{request.model}' gave scores that are not numbers.")
    answers = {
        name: question.answer(result.probabilities)
        for (name, question), result in zip(request.questions.items(), results, strict=True)
    }
    return Decision(answers, TokenUsage(sum(result.tokens for result in results), 0))


def softmax(logits: list[float]) -> list[float]:
    highest = max(logits)
    weights = [math.exp(logit - highest) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


@dataclass(frozen=True)
class Likelihood:
    """The logprobs of an answer's tokens after the state, and after a text that says nothing."""

    given_state: list[float]
    usual: list[float]

    @property
    def gain(self) -> float:
        """The log of the mean likelihood ratio over all beginnings of the answer.

        For a state that says nothing, each ratio is 1 on average, and so is their mean at any
        length. Unlike the ratio of the whole, it does not lose a telling word among idle ones.
        """
        log_ratios = np.cumsum(np.subtract(self.given_state, self.usual))
        return float(np.logaddexp.reduce(log_ratios)) - math.log(len(log_ratios))


async def _score_answers(
    engine: Engine,
    model: str,
    prompt: list[int],
    answers: list[list[int]],
    caller: Caller,
    adapter: Adapter | None = None,
) -> list[list[float]]:
    """The logprobs of each answer's tokens. Answers that differ only in the last share a pass."""
    endings: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for *stem, last in sorted(answers):
        endings[tuple(stem)].append(last)
    found: dict[tuple[int, ...], list[float]] = {}

    async def score(stem: tuple[int, ...], lasts: list[int]) -> None:
        job = ScoreTokens(model, [*prompt, *stem], len(prompt), 0, lasts, caller, adapter=adapter)
        scores = await engine.score(job)
        for last, logprob in zip(lasts, scores.candidates, strict=True):
            found[*stem, last] = [*(token.logprob for token in scores.tokens), logprob]

    await run_after_first((score(*group) for group in endings.items()), _OPTIONS_AT_ONCE)
    return [found[tuple(answer)] for answer in answers]


def wordings(question: Question) -> list[str]:
    """Each option as the model would say it."""
    described = {key: given and as_text(given) for key, given in question.criteria.items()}
    if isinstance(question, YesNo):
        described = dict(zip(("No", "Yes"), described.values(), strict=True))
    elif not isinstance(question, Choice):
        return [str(level) for level in described.values()]
    # A model does not answer in snake case, so its odds for `card_arrival` say little.
    spoken = [key.replace("_", " ").strip() for key in described]
    names = spoken if all(spoken) and len(set(spoken)) == len(spoken) else described
    pairs = zip(names, described.items(), strict=True)
    return [
        name if text in (None, key, name) else f"{name} ({text})" for name, (key, text) in pairs
    ]


class Likelihoods:
    """Decisions by any chat model, from how likely it finds each option as its answer.

    The options are not listed in the prompt, so their order cannot matter. A long or rare wording
    is unlikely whatever the state, so an option counts by how much the state raises its likelihood.
    An adapter has learnt the wordings, so with one the likelihood itself counts.
    """

    def __init__(self, engine: Engine, planner: Planner, adapter: Adapter | None = None) -> None:
        self._adapter = adapter
        self.engine, self.planner, self.tokenizer = engine, planner, planner.tokenizer
        self.model, self.context_length = planner.window.model, planner.window.length
        self._usual = LRUCache[bytes, list[list[float]]](
            _USUAL_TOKENS, lambda answers: sum(map(len, answers))
        )
        self._scoring = Shared[list[list[float]]]()

    async def rate_options(self, asked: QuestionRequest) -> OptionProbabilities:
        if self._adapter:
            return await self._rate_as_learnt(asked)
        options, prompt_tokens = await self.measure(asked)
        tokens = prompt_tokens + sum(len(option.usual) for option in options)
        return OptionProbabilities(softmax([option.gain for option in options]), tokens)

    async def measure(self, asked: QuestionRequest) -> tuple[list[Likelihood], int]:
        """The options' likelihoods, and the length of the prompt."""
        prompt, blank, answers = await asyncio.to_thread(self._tokenize, asked)
        longest = max(len(prompt), len(blank)) + max(map(len, answers))
        asked.check_length(longest, self.context_length)
        note_local(self.tokenizer, prompt)
        score = partial(
            _score_answers, self.engine, self.model, answers=answers, caller=asked.caller
        )
        # Half of the work is the same for every state. Like a prefix, it stays in its namespace.
        key = hashlib.sha256(repr((asked.caller.namespace, blank, answers)).encode()).digest()

        async def score_blank() -> list[list[float]]:
            found = self._usual.get(key) or await self._scoring.get(key, partial(score, blank))
            if sum(map(len, found)) <= _USUAL_TOKENS and math.isfinite(sum(map(sum, found))):
                self._usual[key] = found
            return found

        given, usual = await run_all([score(prompt), score_blank()])
        return list(map(Likelihood, given, usual)), len(prompt)

    async def _rate_as_learnt(self, asked: QuestionRequest) -> OptionProbabilities:
        prompt, answers = await asyncio.to_thread(self.shortest_answers, asked)
        note_local(self.tokenizer, prompt)
        scored = await _score_answers(
            self.engine, self.model, prompt, answers, asked.caller, self._adapter
        )
        tokens = len(prompt) + sum(map(len, answers))
        return OptionProbabilities(softmax([sum(logprobs) for logprobs in scored]), tokens)

    def shortest_answers(self, asked: QuestionRequest) -> tuple[list[int], list[list[int]]]:
        """The prompt, and each option up to the token that tells it from all others.

        No answer then begins another, so their probabilities can be compared as they are."""
        prompt, _, whole = self._tokenize(asked)
        ended = [(*answer, self.planner.answer_end) for answer in whole]
        answers, open_ = [list(answer) for answer in ended], set(range(len(ended)))
        for size in range(1, max(map(len, ended)) + 1):
            counts = Counter(ended[option][:size] for option in open_)
            for option in [option for option in open_ if counts[ended[option][:size]] == 1]:
                del answers[option][size:]
                open_.remove(option)
        asked.check_length(len(prompt) + max(map(len, answers)), self.context_length)
        return prompt, answers

    def _tokenize(self, asked: QuestionRequest) -> tuple[list[int], list[int], list[list[int]]]:
        """The prompt with the state and without it, and what follows for each option."""
        answers = []
        for wording in wordings(asked.question):
            asked.refuse_huge(wording, self.tokenizer, self.context_length)
            answers.append(self.tokenizer.encode_plain(f"Answer: {wording}"))
            asked.check_length(len(answers[-1]), self.context_length)
        shared = 0
        while all(len(a) > shared + 1 and a[shared] == answers[0][shared] for a in answers):
            shared += 1

        def prompt(state: str) -> list[int]:
            # The state comes first, so that all questions about it share a prefix.
            text = f"Text:\n{state}\n\nQuestion: {as_text(asked.question.instructions)}"
            return self.planner.answer_prompt([Message.user(text)]) + answers[0][:shared]

        return prompt(asked.state), prompt(_NO_STATE), [answer[shared:] for answer in answers]
