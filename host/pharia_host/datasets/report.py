"""The JSON reports of `eval` and `tune`. Their keys may be added to, and are never renamed."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from pharia_skill.csi.errors import describe
from pharia_skill.tuning import Estimate

from ..errors import InvalidRequest

REPORT_VERSION = 1
WHOLE_CASE = "*"
"""Stands in the place of a field's name, for a confidence that speaks of all fields."""

FieldKind = Literal["value", "number", "list", "choice", "custom"]


def _optional() -> Any:
    """A key that only some kinds of field have."""
    return Field(default=None, exclude_if=lambda value: value is None)


class FieldVerdict(BaseModel):
    kind: FieldKind
    right: bool
    expected: Any = None
    got: Any = None
    shared: int | None = _optional()
    score: float | None = _optional()
    choices: list[str] = Field(default=[], exclude=True)


class CaseScore(BaseModel):
    row: int
    id: str
    right: bool
    input: Any
    expected: Any
    output: Any
    error: str | None
    fields: dict[str, FieldVerdict]
    confidence: dict[str, float]
    seconds: float | None
    tokens: dict[str, int] | None


class FieldScore(BaseModel):
    kind: FieldKind
    cases: int
    right: int
    accuracy: float
    interval: tuple[float, float]
    precision: float | None = _optional()
    recall: float | None = _optional()
    confusion: dict[str, dict[str, int]] | None = _optional()
    mean_error: float | None = _optional()
    mean: float | None = _optional()


class Threshold(BaseModel):
    """`accepted` is a share of all cases, and `right` a share of the `cases` accepted."""

    threshold: float
    cases: int
    accepted: float
    right: float | None


class Guarantee(BaseModel):
    """With this `confidence`, answers that reach `threshold` are right as often as `target`.

    Of the `cases` that tested it, it `accepted` some, and some of those were `right`. If no
    threshold passed, `needed` estimates how many cases there would have to be, if any would do.
    """

    target: float
    confidence: float
    cases: int
    threshold: float | None = None
    accepted: int = 0
    right: int = 0
    needed: int | None = None


class Times(BaseModel):
    total: float
    median: float
    p95: float
    longest: float


class Difference(BaseModel):
    """Of the `cases` that the baseline has too. `better` and `worse` are row numbers."""

    cases: int
    right_before: int
    better: list[int]
    worse: list[int]
    p_value: float


class EvalReport(BaseModel):
    version: int = REPORT_VERSION
    score: float
    interval: tuple[float, float]
    skill: str
    digest: str
    models: dict[str, Any]
    data: str
    scoring: dict[str, Any]
    fields: dict[str, FieldScore]
    thresholds: dict[str, list[Threshold]]
    guarantees: dict[str, Guarantee] = {}
    tokens: dict[str, int] | None
    seconds: Times
    baseline: Difference | None
    cases: list[CaseScore]


class Figures(BaseModel):
    before: Estimate | None
    after: Estimate | None
    guarantee: Guarantee | None


class CallReport(BaseModel):
    """`cases` and `model_labelled` count distinct cases. `curves` has `before` and `after`."""

    name: str
    method: str
    rival: str | None = None
    """Another method that won on one half of the cases, and so has a share in the figures."""
    cases: int
    model_labelled: int
    against_teacher: bool
    tried: dict[str, Estimate]
    whole: Figures
    fields: dict[str, Figures]
    curves: dict[str, list[Threshold]]

    @property
    def accuracy(self) -> Estimate:
        assert self.whole.after
        return self.whole.after


class TuneReport(BaseModel):
    version: int = REPORT_VERSION
    skill: str
    digest: str
    data: str
    tuning: str
    holds_cases: bool
    teacher: str | None
    seconds: float
    calls: list[CallReport]


class BaselineCase(BaseModel):
    id: str
    right: bool


class Baseline(BaseModel):
    """What a comparison needs of an earlier report."""

    scoring: dict[str, Any]
    cases: list[BaselineCase]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            report = json.loads(path.read_bytes())
            if (version := report["version"]) != REPORT_VERSION:
                raise InvalidRequest(
                    f"{path} is a report of version {version}, and this pharia-local reads "
                    f"version {REPORT_VERSION}. Upgrade it, or make the baseline again."
                )
            return cls.model_validate(report)
        except OSError as error:
            raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = f" ({describe(error)})" if isinstance(error, ValidationError) else ""
            raise InvalidRequest(f"{path} is no report that `--report` wrote{cause}.") from None
