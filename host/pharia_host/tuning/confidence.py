"""From a model's raw confidence to the chance of being right, and to `sure`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from .head import softmax

_EDGE = 1e-12
_INDEX = re.compile(r"/\d+(?=/|$)")


class Curve(BaseModel, frozen=True):
    """The calibration of one field, or of the whole answer. By default it changes nothing."""

    temperature: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    """Comes first, and only where all options have a probability: a question, or a head's field."""
    slope: FiniteFloat = 1.0
    intercept: FiniteFloat = 0.0
    """With `slope`, Platt's scaling of the confidence's `logit`."""
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    """The least calibrated confidence that is sure. Without one, nothing is."""

    def tempered(self, probabilities: Sequence[float]) -> list[float]:
        logits = np.log(np.maximum(probabilities, 1e-300)) / self.temperature
        return [float(share) for share in softmax(logits)]

    def calibrated(self, confidence: float) -> float:
        # 0 stands for a value that the model did not write, or gave no probability for.
        if not confidence or (self.slope, self.intercept) == (1, 0):
            return confidence
        return (1 + math.tanh((self.slope * logit(confidence) + self.intercept) / 2)) / 2

    def is_sure(self, calibrated: float) -> bool:
        return self.threshold is not None and calibrated > 0 and calibrated >= self.threshold


@dataclass(frozen=True)
class Verdict:
    confidence: dict[str, float]
    whole: float
    """The calibrated confidence in the whole answer."""
    sure: bool | None
    unsure: list[str]


class Calibration(BaseModel, frozen=True):
    """`fields` are those that had labels, by pointer, in which `*` may stand for any index."""

    fields: dict[str, Curve] = {}
    whole: Curve = Curve()
    """Of the product of the fields' calibrated confidences."""
    target: Annotated[float, Field(ge=0, le=1)] | None = None
    """Without one, `sure` is `None`."""

    def curve(self, pointer: str) -> Curve | None:
        return self.fields.get(pointer) or self.fields.get(_INDEX.sub("/*", pointer))

    def judge(self, raw: Mapping[str, float]) -> Verdict:
        """`raw` is each value's confidence by pointer: for a choice, its tempered probability."""
        curves = {pointer: curve for pointer in raw if (curve := self.curve(pointer))}
        judged = {pointer: curve.calibrated(raw[pointer]) for pointer, curve in curves.items()}
        whole = self.whole.calibrated(math.prod(judged.values()) if judged else 0.0)
        if self.target is None:
            return Verdict({**raw, **judged}, whole, None, [])
        unsure = [at for at, curve in curves.items() if not curve.is_sure(judged[at])]
        # The model left these out, or its server tells no probabilities.
        unsure += [at for at in self.fields if at and at not in raw and "*" not in at]
        return Verdict({**raw, **judged}, whole, self.whole.is_sure(whole), unsure)


def logit(probability: float) -> float:
    bounded = min(max(probability, _EDGE), 1 - _EDGE)
    return math.log(bounded / (1 - bounded))
