"""Questions that a model answers with a probability for each option, and no text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin, overload

from pydantic import BaseModel

from .inference.types import TokenUsage

Pick = TypeVar("Pick")
Member = TypeVar("Member", bound=Enum)

Wording = str | Mapping[str, Any] | Sequence[Any]
"""Text, or a JSON object or array."""

State = Wording | BaseModel

MAX_OPTIONS = 255
MAX_LEVELS = 10


@dataclass(frozen=True)
class ChoiceAnswer(Generic[Pick]):
    """`confidence` runs from 0, for even probabilities, to 1, for a certain pick.

    In a tuned skill it is the chance that the pick is right. `sure` says whether the pick can be
    trusted, and is `None` unless the skill is tuned with `--target`. So it is for all answers.
    """

    choice: Pick
    probabilities: dict[Pick, float]
    confidence: float
    sure: bool | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class YesNoAnswer:
    """`probability` is that of yes. The answer is truthy when yes is the likelier."""

    choice: bool
    probability: float
    probabilities: dict[bool, float]
    confidence: float
    sure: bool | None = field(default=None, kw_only=True)

    def __bool__(self) -> bool:
        return self.choice


@dataclass(frozen=True)
class ScoreAnswer:
    """`choice` is the likeliest level, counted from 0, and `score` the expected one."""

    choice: int
    score: float
    probabilities: dict[int, float]
    confidence: float
    sure: bool | None = field(default=None, kw_only=True)


@dataclass(init=False)
class Choice(Generic[Pick]):
    """Pick one option: from names, names with descriptions, an `Enum` or a `Literal`.

    The model sees an `Enum` member's value if that is text, and otherwise its name.
    """

    instructions: Wording
    criteria: dict[str, Wording | None]
    picks: list[Pick]

    @overload
    def __init__(self: "Choice[Member]", instructions: Wording, options: type[Member]) -> None: ...
    @overload
    def __init__(
        self, instructions: Wording, options: Mapping[Pick, Wording | None] | Sequence[Pick]
    ) -> None: ...
    @overload
    def __init__(self: "Choice[Any]", instructions: Wording, options: object) -> None: ...
    def __init__(self, instructions: Wording, options: Any) -> None:
        if isinstance(options, str):
            raise ValueError("a choice needs a list of options, not one string")
        self.instructions = _wording(instructions, "instructions")
        self.picks = list(get_args(options) if get_origin(options) is Literal else options)
        described = options if isinstance(options, Mapping) else {}
        self.criteria = {_key(pick): described.get(pick) for pick in self.picks}
        if not 2 <= len(self.picks) <= MAX_OPTIONS:
            raise ValueError(f"a choice needs 2 to {MAX_OPTIONS} options, not {len(self.picks)}")
        if len(self.criteria) < len(self.picks) or not all(map(str.strip, self.criteria)):
            raise ValueError("the options of a choice must be distinct and not empty")
        for key, description in self.criteria.items():
            if description is not None:
                _wording(description, f"the description of '{key}'")

    def answer(self, probabilities: Sequence[float]) -> ChoiceAnswer[Pick]:
        """The answer that these probabilities, in the order of `criteria`, stand for."""
        by_pick = dict(zip(self.picks, probabilities, strict=True))
        return ChoiceAnswer(_likeliest(by_pick), by_pick, _confidence(probabilities))


@dataclass
class YesNo:
    """A question with two answers, each of which may be described."""

    instructions: Wording
    yes: Wording = "Yes"
    no: Wording = "No"

    def __post_init__(self) -> None:
        _wording(self.instructions, "instructions")
        _wording(self.yes, "the description of yes")
        _wording(self.no, "the description of no")

    @property
    def criteria(self) -> dict[str, Wording | None]:
        return {"false": self.no, "true": self.yes}

    def answer(self, probabilities: Sequence[float]) -> YesNoAnswer:
        """The answer that these probabilities, no before yes, stand for."""
        no, yes = probabilities
        return YesNoAnswer(yes > no, yes, {False: no, True: yes}, _confidence(probabilities))


@dataclass
class Score:
    """Place the state on a scale of described levels, lowest first."""

    instructions: Wording
    levels: Sequence[Wording]

    def __post_init__(self) -> None:
        _wording(self.instructions, "instructions")
        if isinstance(self.levels, str) or not 2 <= len(self.levels) <= MAX_LEVELS:
            raise ValueError(f"a score needs a list of 2 to {MAX_LEVELS} levels")
        for number, level in enumerate(self.levels):
            _wording(level, f"level {number}")

    @property
    def criteria(self) -> dict[str, Wording | None]:
        return {str(number): level for number, level in enumerate(self.levels)}

    def answer(self, probabilities: Sequence[float]) -> ScoreAnswer:
        """The answer that these probabilities, lowest level first, stand for."""
        by_level = dict(zip(range(len(self.levels)), probabilities, strict=True))
        expected = sum(level * p for level, p in by_level.items())
        return ScoreAnswer(_likeliest(by_level), expected, by_level, _confidence(probabilities))


Question = Choice[Any] | YesNo | Score
Answer = ChoiceAnswer[Any] | YesNoAnswer | ScoreAnswer


@dataclass
class DecisionRequest:
    """Named questions about one state. A pydantic model as the state becomes its JSON."""

    model: str
    state: State
    questions: Mapping[str, Question]

    def __post_init__(self) -> None:
        if isinstance(self.state, BaseModel):
            self.state = self.state.model_dump(mode="json")
        if not isinstance(self.state, (str, Mapping, list, tuple)):
            raise ValueError("the state must be text, a JSON object or array, or a pydantic model")
        if not isinstance(self.questions, Mapping) or not self.questions:
            raise ValueError("a decision needs a mapping of at least one name to its question")


@dataclass(frozen=True)
class Decision(Mapping[str, Answer]):
    """The answers by the names of their questions, with a typed getter for each kind."""

    answers: dict[str, Answer]
    usage: TokenUsage
    sure: bool | None = field(default=None, kw_only=True)
    """Whether all answers together can be trusted, once the skill is tuned with `--target`."""

    @property
    def unsure(self) -> list[str]:
        """The names of the questions whose answers are below their thresholds."""
        return [name for name, answer in self.answers.items() if answer.sure is False]

    def __getitem__(self, name: str) -> Answer:
        return self.answers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.answers)

    def __len__(self) -> int:
        return len(self.answers)

    def choice(self, name: str) -> ChoiceAnswer[Any]:
        return self._typed(name, ChoiceAnswer)

    def yes_no(self, name: str) -> YesNoAnswer:
        return self._typed(name, YesNoAnswer)

    def score(self, name: str) -> ScoreAnswer:
        return self._typed(name, ScoreAnswer)

    def _typed(self, name: str, kind: type[Pick]) -> Pick:
        answer = self.answers[name]
        if not isinstance(answer, kind):
            raise TypeError(f"'{name}' has a {type(answer).__name__}, not a {kind.__name__}.")
        return answer


def _wording(value: Wording, what: str) -> Wording:
    given = value.strip() if isinstance(value, str) else value
    if not isinstance(value, (str, Mapping, list, tuple)) or not given:
        raise ValueError(f"{what} must be text, an object or an array, and not empty")
    return value


def _key(pick: object) -> str:
    if isinstance(pick, Enum):
        return pick.value if isinstance(pick.value, str) else pick.name
    return str(pick)


def _likeliest(probabilities: dict[Pick, float]) -> Pick:
    # `max` keeps the first of equals, so a tie goes to the earlier option.
    return max(probabilities, key=probabilities.__getitem__)


def _confidence(probabilities: Sequence[float]) -> float:
    entropy = -sum(p * math.log(p) for p in probabilities if p > 0)
    return min(1.0, max(0.0, 1 - entropy / math.log(len(probabilities))))
