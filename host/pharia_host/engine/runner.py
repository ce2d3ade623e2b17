"""Runs one step: a forward pass over the planned chunks, masks, sampling, and each job's share."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import HostError
from .device import download, download_later, upload
from .jobs import TokenLogprobs
from .masks import Masks, PendingMasks
from .networks.network import Network
from .sampler import Draw, sample
from .scheduler import TokenChunk
from .tasks import Generating, Reading, Scoring, Task
from .wire import Answer

Answers = list[tuple[Task, Answer]]
Draws = dict[Task, list[Draw]]

LEAST_PATIENCE = 0.005
"""Seconds that a step waits for a mask. A slow step waits a quarter of its own time."""


class ModelRunner:
    """Runs one model's steps. A task whose masks are late is paused, and keeps its logits."""

    def __init__(self, network: Network, masks: Masks) -> None:
        self._network = network
        self._masks = masks
        self._paused: dict[Task, tuple[PendingMasks, TokenChunk[Task], Tensor]] = {}

    @property
    def has_paused(self) -> bool:
        return bool(self._paused)

    def resumable(self) -> list[TokenChunk[Task]]:
        return [chunk for pending, chunk, _ in self._paused.values() if pending.result is not None]

    def forget(self, task: Task) -> None:
        self._paused.pop(task, None)

    def launch(self, chunks: list[TokenChunk[Task]], *, behind: bool) -> Callable[[], Answers]:
        """Gives the device all of a step's work. The result waits for it, and gives the answers.
        With `behind`, another step may be launched before that."""
        began = time.perf_counter()
        chunks = self._network.arrange(chunks)
        hidden, logits = self._network.forward(chunks)
        # A GPU is still computing here, so the masks are made in its shadow.
        predicting = [chunk for chunk in chunks if chunk.rows]
        replies = [c.sequence for c in predicting if isinstance(c.sequence, Generating)]
        batch = self._masks.compute(replies, max(LEAST_PATIENCE, (time.perf_counter() - began) / 4))
        if late := {pending.task: pending for pending in batch if pending.late}:
            assert logits is not None
            rows = logits.split_with_sizes([chunk.rows for chunk in predicting])
            for chunk, own in zip(predicting, rows, strict=True):
                if isinstance(task := chunk.sequence, Generating) and task in late:
                    task.paused = True
                    self._paused[task] = late[task], chunk, own.clone()
        draws, answers = _outcomes(pending for pending in batch if not pending.late)
        reading = list(_read(chunks, hidden))
        wanted = [states for _, _, states in reading]
        if logits is not None:
            wanted += _predict(predicting, logits.float(), draws)
        arrival = download_later(wanted, hidden.device) if behind else None

        def collect() -> Answers:
            arrays = iter(arrival() if arrival else download(wanted, hidden.device))
            for reader, end, _ in reading:
                if (states := reader.accept(end, next(arrays).copy())) is not None:
                    answers.append((reader, states))
            return answers + _deliver(predicting, draws, arrays) if predicting else answers

        return collect

    def resume(self, chunks: list[TokenChunk[Task]]) -> Answers:
        batch, _, rows = zip(*(self._paused.pop(c.sequence) for c in chunks), strict=True)
        for chunk in chunks:
            chunk.sequence.paused = False
        draws, answers = _outcomes(batch)
        logits = torch.cat(rows).float()
        arrays = download(_predict(chunks, logits, draws), logits.device)
        return answers + _deliver(chunks, draws, iter(arrays))


def _outcomes(batch: Iterable[PendingMasks]) -> tuple[Draws, Answers]:
    """The draws of each task that samples now, and the errors of those whose grammar gave up."""
    draws: Draws = {}
    failures: Answers = []
    for pending in batch:
        if isinstance(pending.result, list):
            draws[pending.task] = pending.result
        else:
            failures.append((pending.task, pending.result))
    return draws, failures


def _read(chunks: list[TokenChunk[Task]], hidden: Tensor) -> Iterator[tuple[Reading, int, Tensor]]:
    offset = 0
    for chunk in chunks:
        if isinstance(task := chunk.sequence, Reading):
            rows = [offset + position - chunk.start for position in task.positions(chunk.end)]
            states = hidden.index_select(0, upload(rows, hidden.device)).float()
            yield task, chunk.end, states if task.job.positions else states.sum(0, keepdim=True)
        offset += chunk.size


def _top(task: Task) -> int | None:
    if isinstance(task, Generating):
        return task.job.logprobs
    return task.job.top if isinstance(task, Scoring) else None


def _predict(chunks: list[TokenChunk[Task]], logits: Tensor, draws: Draws) -> list[Tensor]:
    """The next token of each row, sampled or given. Then, if any task asks for logprobs: that
    token's, the top ones with their tokens, and the candidates'."""
    device, width = logits.device, logits.shape[1]
    given: list[int] = []
    sampled: list[int] = []
    candidates: list[int] = []
    for chunk in chunks:
        task = chunk.sequence
        if task in draws:
            sampled += range(len(given), len(given) + len(draws[task]))
        given += task.tokens[chunk.end - chunk.rows + 1 : chunk.end + 1]
        if chunk.end == len(task.tokens):
            if isinstance(task, Scoring):
                candidates += [len(given) * width + token for token in task.job.candidates]
            given.append(0)

    tops = [top for chunk in chunks if (top := _top(chunk.sequence)) is not None]
    # Before sampling, which overwrites the logits.
    logprobs = logits.log_softmax(-1) if tops else None
    every = list(itertools.chain(*draws.values()))
    if len(sampled) == len(given):
        tokens = sample(logits.contiguous(), every)
    else:
        tokens = upload(given, device)
        if sampled:
            rows = upload(sampled, device)
            tokens.index_copy_(0, rows, sample(logits.index_select(0, rows), every))
    if logprobs is None:
        return [tokens]
    return [
        tokens,
        logprobs.gather(1, tokens[:, None])[:, 0],
        *logprobs.topk(min(max(tops), width)),
        logprobs.view(-1).index_select(0, upload(candidates, device)),
    ]


def _deliver(
    chunks: list[TokenChunk[Task]], draws: Draws, arrays: Iterator[NDArray[Any]]
) -> Answers:
    tokens, *rest = (array.tolist() for array in arrays)
    logprobs, top_logprobs, top_tokens, listed = rest or [[]] * 4
    candidates = iter(listed)

    def report(row: int, top: int) -> TokenLogprobs:
        pairs = zip(top_tokens[row][:top], top_logprobs[row], strict=False)
        return TokenLogprobs(logprobs[row], list(pairs))

    answers: Answers = []
    row = 0
    for chunk in chunks:
        task = chunk.sequence
        if isinstance(task, Scoring):
            count = len(task.job.candidates) if chunk.end == len(task.tokens) else 0
            own = list(itertools.islice(candidates, count))
            rows = [report(row + i, task.job.top) for i in range(chunk.rows)]
            if scores := task.accept(rows, own):
                answers.append((task, scores))
        elif isinstance(task, Generating) and task in draws:
            top, drawn = _top(task), range(row, row + len(draws[task]))
            reports = [] if top is None else [report(at, top) for at in drawn]
            try:
                if step := task.accept(tokens[row : drawn.stop], reports):
                    answers.append((task, step))
            except HostError as error:
                answers.append((task, error))
        row += chunk.rows
    return answers
