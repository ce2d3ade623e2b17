"""Picks the next token of every row of a batch, on the device and without waiting for it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .device import upload
from .jobs import Sampling

COLDEST = 1e-5
"""Below this temperature, sampling is greedy."""

_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)
"""For each value of a mask's byte, what to add to its eight logits."""


class Draw(NamedTuple):
    """With a `seed`, the randomness depends on it and `position` alone, never on the batch."""

    sampling: Sampling
    seed: np.random.SeedSequence | None
    position: int
    counts: Mapping[int, int]
    allowed: NDArray[np.uint8] | None = None


def sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    """`logits` has a float32 row for each draw, and is overwritten."""
    _penalise(logits, draws)
    _mask(logits, draws)
    warm = [row for row, draw in enumerate(draws) if draw.sampling.temperature >= COLDEST]
    if len(warm) == len(draws):
        return _sample_warm(logits, draws)
    tokens = _argmax(logits)
    if warm:
        rows = upload(warm, logits.device)
        drawn = _sample_warm(logits.index_select(0, rows), [draws[row] for row in warm])
        tokens.index_copy_(0, rows, drawn)
    return tokens


def _sample_warm(logits: Tensor, draws: list[Draw]) -> Tensor:
    heat = upload([[min(d.sampling.temperature, 1e30)] for d in draws], logits.device, np.float32)
    return _race(_truncate(logits.div_(heat).softmax(-1), draws), draws)


def _penalise(logits: Tensor, draws: list[Draw]) -> None:
    places, penalties = [], []
    for row, draw in enumerate(draws):
        each, once = draw.sampling.frequency_penalty, draw.sampling.presence_penalty
        if each or once:
            places += [row * logits.shape[1] + token for token in draw.counts]
            penalties += [-once - each * count for count in draw.counts.values()]
    if places:
        amounts = upload(np.clip(penalties, -1e30, 1e30), logits.device, np.float32)
        logits.view(-1).index_add_(0, upload(places, logits.device), amounts)


def _mask(logits: Tensor, draws: list[Draw]) -> None:
    if all(draw.allowed is None for draw in draws):
        return
    (rows, width), device = logits.shape, logits.device
    masks, choices = stack_masks(draws, width)
    bits = upload(masks, device, np.uint8).index_select(0, upload(choices, device)).view(-1).int()
    logits += upload(_BIASES, device, np.float32).index_select(0, bits).view(rows, -1)[:, :width]


def stack_masks(draws: list[Draw], width: int) -> tuple[NDArray[np.uint8], list[int]]:
    """The distinct masks, and which of them each draw has. A batch has few."""
    anything = np.full(-(-width // 8), 255, np.uint8)
    distinct = {id(draw.allowed): draw.allowed for draw in draws}
    places = {key: place for place, key in enumerate(distinct)}
    masks = [anything if mask is None else mask for mask in distinct.values()]
    return np.stack(masks), [places[id(draw.allowed)] for draw in draws]


def _truncate(probabilities: Tensor, draws: list[Draw]) -> Tensor:
    """Keeps the `top_k` likeliest tokens, and of those the fewest that make up `top_p`."""
    width, device = probabilities.shape[1], probabilities.device
    ks = [min(draw.sampling.top_k or width, width) for draw in draws]
    ks = [k if k > 0 else width for k in ks]
    ps = [draw.sampling.top_p if draw.sampling.top_p < 1 else 2.0 for draw in draws]
    if min(ks) == width and min(ps) > 1:
        return probabilities
    ranked = _largest(probabilities, max(ks))
    mass = ranked.cumsum(-1)
    last = upload(ks, device)[:, None] - 1
    enough = mass.gather(1, last) * upload(ps, device, np.float32)[:, None]
    last = torch.minimum(last, torch.searchsorted(mass, enough))
    return probabilities.mul_(probabilities >= ranked.gather(1, last))


def _race(weights: Tensor, draws: list[Draw]) -> Tensor:
    """The largest weight over exponential noise wins, first among blocks and then within one.

    Unlike a walk along the cumulative sum, a race is almost never swayed by the rounding that
    differs between batches. Two rounds need only twice the vocabulary's square root in noise.
    """
    rows, width = weights.shape
    side = math.isqrt(width - 1) + 1
    blocks = functional.pad(weights, (0, side * side - width)).view(rows, side, side)
    noise = upload(race_noise(draws, side), weights.device, np.float32)
    block = (blocks.sum(-1) / noise[:, 0]).argmax(-1)
    inside = blocks.gather(1, block[:, None, None].expand(rows, 1, side))[:, 0]
    return block * side + (inside / noise[:, 1]).argmax(-1)


def race_noise(draws: list[Draw], side: int) -> NDArray[np.float32]:
    times = np.random.default_rng().standard_exponential((len(draws), 2, side), np.float32)
    for row, draw in enumerate(draws):
        if draw.seed is not None:
            generator = np.random.default_rng([*draw.seed.generate_state(4), draw.position])
            times[row] = generator.standard_exponential((2, side))
    return times.clip(min=1e-30, out=times)


# On a CPU, numpy's vectorised versions of these two are many times faster than torch's.


def _argmax(values: Tensor) -> Tensor:
    return torch.from_numpy(values.numpy().argmax(-1)) if values.is_cpu else values.argmax(-1)


def _largest(values: Tensor, count: int) -> Tensor:
    if values.is_cpu:
        return torch.from_numpy(-np.sort(-values.numpy()))[:, :count]
    # Sorting whole rows would take longer than a small model's forward pass.
    return (values.topk(count) if count < values.shape[1] else values.sort(descending=True)).values
