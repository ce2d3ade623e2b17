"""A loaded model with its jobs: checks them, steps them and sees that each gets an answer."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..config.settings import EngineSettings
from ..errors import InvalidRequest, Overloaded, Unavailable
from .device import Device
from .grammars import Grammars
from .jobs import Adapter, AdapterRefused, Generate, ModelInfo, ModelSpec, Read, ScoreTokens, Step
from .masks import Masks
from .networks.network import CacheDropped, Network, SeesImages
from .networks.torch.lora import LoadedAdapters
from .pages import PAGE
from .runner import Answers, ModelRunner
from .scheduler import Budget, Scheduler, SequenceImages, TokenChunk
from .speculation import Speculator
from .tasks import Generating, Reading, Scoring, Task
from .wire import Job

log = logging.getLogger(__name__)

FEWEST_RUNNING = 65
"""Halves are then too large for speculative decoding, whose costs are learnt from whole steps."""

# In steps. A step of halves does half as much.
_WHOLE_TRIAL, _HALVES_TRIAL, _KEPT = 12, 24, 400
_LEAST_GAIN = 1.03


class _Launched(NamedTuple):
    chunks: list[TokenChunk[Task]]
    collect: Callable[[], Answers]


class LoadedModel:
    """A network with its scheduler and its jobs. It takes none before `resize` has given it a
    cache. `wake` is called from another thread when it `can_step` again."""

    def __init__(
        self,
        spec: ModelSpec,
        network: Network,
        device: Device,
        settings: EngineSettings,
        wake: Callable[[], None],
    ) -> None:
        self.spec = spec
        self.network = network
        self.info: ModelInfo = network.info
        self.scheduler = Scheduler[Task](Budget(device.batch_size, device.step_tokens, 0))
        self.grammars = Grammars(spec.folder, self.info.vocab_size)
        self.tasks: dict[int, Task] = {}
        self.cache_size = 0
        self._device = device
        self.steps = 0
        self.runner = ModelRunner(network, Masks(settings.mask_time, device.batch_size, wake))
        self._adapters = None
        if spec.kind == "causal" and (lora := getattr(network, "lora", None)) and lora.projections:
            self._adapters = LoadedAdapters(lora, spec.fingerprint(), settings.adapter_memory)
        self._stalled = False
        self._launched: _Launched | None = None
        # llama.cpp returns only when it has finished.
        self._overlap = Overlap() if device.asynchronous and not spec.gguf else None
        vocabulary, most = None, settings.guess_tokens
        if spec.kind == "causal" and most:
            # A model whose tokenizer the grammar library cannot read still writes free text.
            with contextlib.suppress(InvalidRequest, ValueError):
                vocabulary = self.grammars.vocabulary
        self._speculator = Speculator(vocabulary, most, precise=self.info.dtype == "float32")

    @property
    def capacity(self) -> int:
        return self.scheduler.budget.pages * PAGE

    @property
    def can_step(self) -> bool:
        """Whether it has work. It has none while all its running jobs wait for their masks."""
        if self._launched:
            return True
        return bool(self.tasks) and (not self._stalled or bool(self.runner.resumable()))

    def jobs_fit(self, cache_size: int) -> bool:
        """Whether each job could reach its end in a smaller cache. Two pages go to rounding."""
        capacity = self.capacity * cache_size // self.cache_size - 2 * PAGE
        if self.scheduler.budget.states:
            capacity //= 2  # Recurrent states may take up to half of it.
        return all(
            (task.longest if isinstance(task, Generating) else len(task.tokens)) <= capacity
            for task in self.tasks.values()
        )

    @torch.inference_mode()
    def resize(self, cache_size: int) -> None:
        """Replaces the cache. Jobs under way must fit, and are computed again."""
        self.cache_size = cache_size
        self.scheduler.reset(self.network.allocate(cache_size))

    def task(self, number: int, job: Job) -> Task:
        name, info = job.model, self.info
        tokens = job.prompt + job.begun if isinstance(job, Generate) else job.tokens
        if self.spec.kind != "causal" and not isinstance(job, Read):
            raise InvalidRequest(f"Model '{name}' has no language head, so it cannot write text.")
        if not tokens:
            raise InvalidRequest("The prompt is empty; give at least one token.")
        if len(tokens) > info.context_length:
            raise InvalidRequest(
                f"The prompt has {len(tokens):,} tokens, but the context of model '{name}' holds "
                f"{info.context_length:,}. Shorten the prompt."
            )
        if len(tokens) > self.capacity:
            raise self._too_long(name, len(tokens))
        # On a GPU, an index out of range would end the process.
        named = [*tokens, *job.candidates] if isinstance(job, ScoreTokens) else tokens
        if min(named) < 0 or max(named) >= info.vocab_size:
            stray = min(named) if min(named) < 0 else max(named)
            raise InvalidRequest(
                f"Model '{name}' has no token {stray}; its ids end at {info.vocab_size - 1}."
            )
        if isinstance(job, Read):
            return Reading(number, job)
        if ((job.top if isinstance(job, ScoreTokens) else job.logprobs) or 0) < 0:
            raise InvalidRequest("The number of top logprobs cannot be negative.")
        longest = min(info.context_length, self.capacity)
        task = (
            Scoring(number, job)
            if isinstance(job, ScoreTokens)
            else Generating(number, job, longest)
        )
        if job.images:
            task.attach(_locate_images(self.network, job))
        if job.adapter:
            task.adapt(job.adapter.digest, self._adapters_of(name).get(job.adapter.digest))
        return task

    @torch.inference_mode()
    def load_adapter(self, name: str, adapter: Adapter | None) -> None:
        adapters = self._adapters_of(name)
        if adapter:
            adapters.load(name, adapter, {task.adapter for task in self.tasks.values()})

    def _adapters_of(self, name: str) -> LoadedAdapters:
        if self._adapters is None:
            cause = (
                "it is a GGUF file. Serve the model from its safetensors"
                if self.spec.gguf
                else "it is quantised, or is computed one sequence at a time. Use another model"
            )
            raise AdapterRefused(
                f"Model '{name}' cannot take an adapter: {cause}, or tune without that method."
            )
        return self._adapters

    def add(self, task: Task) -> None:
        # The cache may have shrunk for another model while the task's grammar was compiled.
        if len(task.tokens) > self.capacity:
            raise self._too_long(task.job.model, len(task.tokens))
        if isinstance(task, Generating):
            task.longest = min(task.longest, self.capacity)
        self.tasks[task.number] = task
        self.scheduler.add(task)
        self._stalled = False

    def remove(self, number: int) -> None:
        if task := self.tasks.pop(number, None):
            self.scheduler.remove(task)
            self._speculator.forget(task)
            self.runner.forget(task)
            self._stalled = False

    def step(self) -> Answers:
        """Schedules, runs and answers. In halves, it launches one half and then collects the one
        that the last call launched."""
        began, running = time.perf_counter(), len(self.scheduler.running)
        halves = bool(self._overlap and self._overlap.in_halves(running))
        answers = [] if halves else self._collect(None)
        if resumable := self.runner.resumable():
            answers += self._attempt(resumable, lambda: self._settle(self.runner.resume(resumable)))
        chunks = self.scheduler.plan(self._other_half() if halves else ())
        self._stalled = not chunks and not self._launched
        if not chunks:
            return answers + self._collect(None)
        self.steps += 1

        def compute() -> Answers:
            chunks[:] = self._speculator.extend(chunks, self.scheduler)
            collect = self.runner.launch(chunks, behind=halves)
            if halves:
                return self._collect(_Launched(chunks, collect))
            computed = collect()
            size = sum(chunk.size for chunk in chunks)
            self._speculator.costs.observe(size, time.perf_counter() - began)
            return self._settle(computed)

        answers += self._attempt(chunks, compute)
        now = time.perf_counter()
        self.scheduler.time_share.charge(now - began)
        if self._overlap:
            self._overlap.observe(running, sum(bool(chunk.rows) for chunk in chunks), now)
        return answers

    def _other_half(self) -> set[Task]:
        """The jobs that are on the device, and the replies beyond half of those under way."""
        running = self.scheduler.running
        replies = [t for t in running if t.computed >= t.prompt_length and not t.paused]
        other = {chunk.sequence for chunk in self._launched.chunks} if self._launched else set()
        rest = [task for task in replies if task not in other]
        return other.union(rest[(len(replies) + 1) // 2 :])

    def _collect(self, following: _Launched | None) -> Answers:
        launched, self._launched = self._launched, following
        if launched is None:
            return []
        return self._attempt(launched.chunks, lambda: self._settle(launched.collect()))

    def _attempt(self, chunks: list[TokenChunk[Task]], work: Callable[[], Answers]) -> Answers:
        try:
            return work()
        except Exception as error:
            return self._settle(self._recover(chunks, error))

    def _settle(self, answers: Answers) -> Answers:
        """Ends the jobs that these answers finish. One that was cancelled meanwhile gets none."""
        answers = [(task, answer) for task, answer in answers if task.number in self.tasks]
        for task, answer in answers:
            if not isinstance(answer, Step) or answer.finish:
                self.remove(task.number)
        return answers

    def _recover(self, chunks: list[TokenChunk[Task]], error: Exception) -> Answers:
        self.scheduler.reset(self.scheduler.budget)
        for chunk in chunks:
            if isinstance(chunk.sequence, Generating) and not chunk.sequence.paused:
                chunk.sequence.drop_drafts()
        if isinstance(error, CacheDropped):
            return []
        if _out_of_memory(error):
            task = max(chunks, key=lambda chunk: chunk.size * chunk.end).sequence
            failure = Overloaded(
                f"Model '{task.job.model}' ran out of memory on this request. Send a shorter "
                "prompt, or lower engine.cache-size or engine.step-tokens."
            )
            log.warning("%s", failure)
            return [(task, failure)]
        log.error("A step of model '%s' failed.", self.spec.name, exc_info=error)
        if self._device.cuda:
            # After a device fault this raises too, and only a new process can go on.
            torch.cuda.synchronize()
        tasks = (chunk.sequence for chunk in chunks)
        return [(t, Unavailable(f"Model '{t.job.model}' failed: {error}")) for t in tasks]

    def _too_long(self, name: str, tokens: int) -> InvalidRequest:
        return InvalidRequest(
            f"The request has {tokens:,} tokens, but the KV cache of model '{name}' "
            f"holds {self.capacity:,}. Shorten the prompt, or raise engine.cache-size."
        )


def _out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
        error
    )


def seeing_network(network: Network, model: str) -> SeesImages:
    if not isinstance(network, SeesImages):
        raise InvalidRequest(f"Model '{model}' cannot see images.")
    return network


def _locate_images(network: Network, job: Generate | ScoreTokens) -> SequenceImages:
    seeing = seeing_network(network, job.model)
    prompt = job.prompt if isinstance(job, Generate) else job.tokens[: job.start]
    if seeing.image_token not in prompt or prompt[-1] == seeing.image_token:
        raise InvalidRequest("The prompt must hold its images' tokens, and end in text.")
    return SequenceImages(
        tuple(image.png for image in job.images),
        len(prompt) - prompt[::-1].index(seeing.image_token),
        sum(seeing.placeholder(image.width, image.height).shift for image in job.images),
    )


class Overlap:
    """Decides whether two halves of a batch take turns, so that a GPU computes one while the other
    is prepared.

    A whole batch cannot be planned ahead, since a step's tokens decide which are forced after them.
    But halves read the weights twice. Whether they pay depends on the model, the device and the
    grammars, so both ways are timed now and then, and the faster is kept.
    """

    def __init__(self) -> None:
        self._step = 0
        self._last: float | None = None
        self._tokens, self._seconds = [0, 0], [0.0, 0.0]

    def in_halves(self, running: int) -> bool:
        """Whether the next step is to take half of so many running jobs."""
        if running < FEWEST_RUNNING:
            self._last = None
            return False
        if self._step < _WHOLE_TRIAL + _HALVES_TRIAL:
            return self._step >= _WHOLE_TRIAL
        tokens, seconds = self._tokens, self._seconds
        return tokens[1] * seconds[0] > _LEAST_GAIN * tokens[0] * seconds[1]

    def observe(self, running: int, tokens: int, now: float) -> None:
        """Records that a step for so many running jobs, which samples `tokens`, is under way."""
        if running < FEWEST_RUNNING:
            return
        last, self._last = self._last, now
        if last is None:
            return
        if self._step < _WHOLE_TRIAL + _HALVES_TRIAL:
            halves = self._step >= _WHOLE_TRIAL
            self._tokens[halves] += tokens
            self._seconds[halves] += now - last
        self._step += 1
        if self._step == _WHOLE_TRIAL + _HALVES_TRIAL + _KEPT:
            self._step, self._tokens, self._seconds = 0, [0, 0], [0.0, 0.0]
