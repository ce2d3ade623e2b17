"""The step loop: take in what has arrived, step each model that has work, report."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NoReturn

import torch

from ..config.settings import EngineSettings
from ..errors import HostError, Unavailable
from .cores import ThreadCount, usable_cores
from .device import Device
from .grammars import Matcher
from .jobs import EngineStats, ImageSize, LoadAdapter, ModelSpec, Preflight, Step
from .loader import ModelLoader
from .model import LoadedModel, seeing_network
from .tasks import Generating, Task
from .wire import Answer, Cancel, Job, Report, Submit, Work

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.1
"""For so long, steps that have nothing to tell are not reported."""


@dataclass(frozen=True)
class CompiledGrammar:
    task: Generating
    matcher: Future[Matcher]


Event = Submit | Cancel | CompiledGrammar | None
"""`None` only wakes the loop."""


class Loop:
    def __init__(
        self,
        settings: EngineSettings,
        events: SimpleQueue[Event],
        send: Callable[[Report], None],
        device: Device | None = None,
    ) -> None:
        self._events = events
        self._send = send
        threads = settings.threads or min(torch.get_num_threads(), usable_cores())
        self._threads = ThreadCount(threads, torch.set_num_threads)
        self._loader = ModelLoader(settings, device, lambda: events.put(None))
        self._models, self._aliases = self._loader.models, self._loader.aliases
        self._compiling: dict[int, Future[Matcher]] = {}
        self._answers: list[tuple[int, Answer]] = []
        self._prompt_tokens = self._generated_tokens = 0
        self._reported = 0.0, EngineStats()

    def run(self) -> NoReturn:
        while True:
            self.turn()

    def turn(self) -> None:
        """Sleeps until something arrives if there is nothing to do."""
        if not any(model.can_step for model in self._models.values()):
            event = self._events.get()
            self._threads.adjust(rested=True)
            self._handle(event)
        for _ in range(self._events.qsize()):
            self._handle(self._events.get())
        self._answers += self._loader.advance()
        if self._answers or not any(model.can_step for model in self._models.values()):
            self._report()
        for model in self._models.values():
            if model.can_step:
                with torch.inference_mode():
                    self._answers += [(task.number, answer) for task, answer in model.step()]
                self._report(if_news=model.can_step)
                paused = any(each.runner.has_paused for each in self._models.values())
                self._threads.adjust(sharing=self._loader.busy or paused)
        # A model that has just finished its jobs may be the one that a load waits for.
        if answers := self._loader.advance():
            self._answers += answers
            self._report()

    def describe(self, name: str) -> str:
        return self.model(name).network.describe()

    def _handle(self, event: Event) -> None:
        if event is None:
            return
        number = event.task.number if isinstance(event, CompiledGrammar) else event.id
        try:
            match event:
                case Submit(work=ModelSpec() | Preflight() as work):
                    self._loader.submit(number, work)
                case Submit(work=ImageSize(name, width, height)):
                    seeing = seeing_network(self.model(name).network, name)
                    self._answers.append((number, seeing.placeholder(width, height).text))
                case Submit(work=LoadAdapter(name, adapter)):
                    self.model(name).load_adapter(name, adapter)
                    self._answers.append((number, None))
                case Submit(work=job) if isinstance(job, Job):
                    self._submit(number, job)
                case CompiledGrammar(task, matcher) if self._compiling.pop(number, None):
                    self._begin(task, matcher.result())
                case Cancel():
                    if compiling := self._compiling.pop(number, None):
                        compiling.cancel()
                    for model in self._models.values():
                        model.remove(number)
        except HostError as error:
            self._answers.append((number, error))
        except Exception as error:
            log.exception("A job could not be started.")
            self._answers.append((number, Unavailable(f"The engine failed on this job: {error}")))

    def model(self, name: str) -> LoadedModel:
        if name not in self._aliases:
            raise Unavailable(f"Model '{name}' is not loaded; the host's log says why.")
        return self._aliases[name]

    def _submit(self, number: int, job: Job) -> None:
        model = self.model(job.model)
        task = model.task(number, job)
        if isinstance(task, Generating) and task.job.grammar is not None:
            future = model.grammars.matcher(task.job.grammar, task.job.stop_tokens)
            self._compiling[number] = future
            future.add_done_callback(lambda done: self._events.put(CompiledGrammar(task, done)))
        else:
            self._begin(task, None)

    def _begin(self, task: Task, matcher: Matcher | None) -> None:
        self._prompt_tokens += task.prompt_length
        if isinstance(task, Generating) and (step := task.begin(matcher)):
            self._answers.append((task.number, step))
        else:
            self._aliases[task.job.model].add(task)

    def _report(self, *, if_news: bool = False) -> None:
        answers, self._answers = self._answers, []
        self._generated_tokens += sum(len(a.tokens) for _, a in answers if isinstance(a, Step))
        models = self._models.values()
        running = sum(len(model.scheduler.running) for model in models)
        stats = EngineStats(
            running=running,
            waiting=sum(len(model.tasks) for model in models) - running + len(self._compiling),
            prompt_tokens=self._prompt_tokens,
            cached_tokens=sum(model.scheduler.cached_tokens for model in models),
            generated_tokens=self._generated_tokens,
            steps=sum(model.steps for model in models),
        )
        now, (then, last) = time.monotonic(), self._reported
        is_news = answers or (stats.running, stats.waiting) != (last.running, last.waiting)
        if is_news or not if_news or now - then > _QUIET_SECONDS:
            self._reported = now, stats
            self._send(Report(answers, stats))


class InlineEngine:
    """The loop on the caller's own thread, for checks and profiles that need to see each step."""

    def __init__(self, settings: EngineSettings, device: Device | None = None) -> None:
        self.answers: defaultdict[int, list[Answer]] = defaultdict(list)
        self.stats = EngineStats()
        self._ids = itertools.count()
        self._events: SimpleQueue[Event] = SimpleQueue()
        self.loop = Loop(settings, self._events, self._receive, device)

    def submit(self, work: Work) -> int:
        number = next(self._ids)
        self._events.put(Submit(number, work))
        return number

    def cancel(self, number: int) -> None:
        self._events.put(Cancel(number))

    def done(self, number: int) -> bool:
        return any(not isinstance(a, Step) or a.finish for a in self.answers[number][-1:])

    def wait(self, *numbers: int) -> list[list[Answer]]:
        """All the answers to each submission. An error is one of them, and is not raised."""
        while not all(map(self.done, numbers)):
            self.loop.turn()
        return [self.answers.pop(number) for number in numbers]

    def run(self, *work: Work) -> list[list[Answer]]:
        return self.wait(*map(self.submit, work))

    def _receive(self, report: Report) -> None:
        self.stats = report.stats
        for number, answer in report.answers:
            self.answers[number].append(answer)
