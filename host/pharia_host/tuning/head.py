"""A classifier on embeddings for one choice: a logistic regression, in numpy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .signature import Option

Floats = NDArray[np.float32]

_C = 30.0
"""The weight of the cases against that of the penalty, as in scikit-learn."""
_MOST_STEPS = 2000
_TOLERANCE = 1e-4
_SEAM = re.compile(r"[_\-\s]+|(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True, eq=False)
class Head:
    """`weights` has a row for each option, in the order of `Signature.choices`."""

    weights: Floats
    bias: Floats

    def predict(self, vectors: Floats) -> NDArray[np.float64]:
        """The probability of each option, for one vector or for each row."""
        return softmax(vectors.astype(float) @ self.weights.T + self.bias)


def option_texts(options: Sequence[Option]) -> list[str]:
    """Each option in words. Their vectors count as one more case each."""
    names = [_SEAM.sub(" ", str(option.value)).strip().lower() for option in options]
    return [
        f"{name}: {option.description}" if option.description else name
        for name, option in zip(names, options, strict=True)
    ]


def fit_head(vectors: Floats, labels: Sequence[int], option_vectors: Floats) -> Head:
    """`labels` are indexes of options, and `option_vectors` are those of `option_texts`.

    All options weigh the same, however many cases each has, so one without a case can win.
    """
    count = len(option_vectors)
    x = np.concatenate([vectors.reshape(-1, option_vectors.shape[1]), option_vectors])
    y = np.array([*labels, *range(count)])
    centre = x.mean(axis=0)
    scale = float(np.sqrt(((x - centre) ** 2).sum(axis=1).mean())) or 1.0
    weights = _minimize((x - centre) / scale, y, count) / scale
    weights, bias = weights[:, :-1], weights[:, -1] * scale
    return Head(np.ascontiguousarray(weights), bias - weights @ centre)


def _minimize(features: Floats, y: NDArray[np.int_], count: int) -> Floats:
    """Nesterov's gradient descent on the penalised cross-entropy. The last column is the bias."""
    # A small constant feature keeps the steps large: their size follows the widest direction.
    constant = 0.25
    x = np.pad(features, ((0, 0), (0, 1)), constant_values=constant).astype(np.float32)
    balance = (_C * len(y) / (count * np.bincount(y)))[y, None].astype(np.float32)
    wanted, weighted = np.eye(count, dtype=np.float32)[y], balance * x
    curvature = 1 + float(np.linalg.eigvalsh(x.T @ weighted)[-1]) / 2
    momentum = (curvature**0.5 - 1) / (curvature**0.5 + 1)
    weights: Floats = np.zeros((count, x.shape[1]), np.float32)
    ahead = weights
    for _ in range(_MOST_STEPS):
        gradient: Floats = (softmax(x @ ahead.T).astype(np.float32) - wanted).T @ weighted
        gradient[:, :-1] += ahead[:, :-1]
        before, weights = weights, ahead - gradient / np.float32(curvature)
        ahead = weights + np.float32(momentum) * (weights - before)
        if np.linalg.norm(gradient) <= _TOLERANCE * np.linalg.norm(weights):
            break
    weights[:, -1] *= constant
    return weights


def softmax(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    shares: NDArray[np.float64] = weights / weights.sum(axis=-1, keepdims=True)
    return shares
