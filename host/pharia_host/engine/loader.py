"""Loads models one at a time beside the step loop, and divides the KV cache among them."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

import torch

from ..config.settings import EngineSettings
from ..errors import HostError, Unavailable
from .device import Device, open_device
from .jobs import ModelInfo, ModelSpec, Preflight
from .model import LoadedModel
from .networks.registry import load_network, preflight
from .wire import Answer

log = logging.getLogger(__name__)

# A step gives up the GIL at each of its hundreds of operators. Beside an import, it would wait
# Python's usual 5 ms each time to get it back.
SWITCH_INTERVAL = 20e-6


class ModelLoader:
    """All its methods are for the loop's thread. `wake` is called when `advance` has work."""

    def __init__(
        self, settings: EngineSettings, device: Device | None, wake: Callable[[], None]
    ) -> None:
        # Aliases of one checkpoint share a model, which `models` has under the first of them.
        self.models: dict[str, LoadedModel] = {}
        self.aliases: dict[str, LoadedModel] = {}
        self._settings, self._device, self._wake = settings, device, wake
        self._queue: deque[tuple[int, ModelSpec | Preflight]] = deque()
        self._opening: Future[LoadedModel | None] | None = None
        self._room: int | None = None
        self._share: int | None = None

    @property
    def busy(self) -> bool:
        return self._opening is not None

    def submit(self, number: int, work: ModelSpec | Preflight) -> None:
        self._queue.append((number, work))

    def advance(self) -> list[tuple[int, Answer]]:
        """Does what can be done between two steps, and returns the answers that are ready."""
        answers: list[tuple[int, Answer]] = []
        while self._queue:
            number, work = self._queue[0]
            try:
                if not self._opened(work):
                    return answers
                answers.append((number, self._finish(work)))
            except HostError as error:
                answers.append((number, error))
            except Exception as error:
                log.exception("A model could not be loaded.")
                answers.append((number, Unavailable(f"The engine failed to load it: {error}")))
            self._queue.popleft()
            self._opening = self._room = None
        self._resize_idle()
        return answers

    def _opened(self, work: ModelSpec | Preflight) -> bool:
        if self._opening:
            return self._opening.done()
        if isinstance(work, Preflight):
            self._opening = self._on_thread(lambda: preflight(work.spec), None)
            return False
        if self._known(work):
            return True
        device = self._device = self._device or open_device(self._settings)
        if device.cuda and work.kind != "encoder" and not self._make_room(work, device):
            return False
        self._opening = self._on_thread(lambda: self._open(work, device), device)
        return False

    def _known(self, spec: ModelSpec) -> bool:
        for loaded in self.models.values():
            if replace(loaded.spec, name=spec.name) == spec:
                self.aliases.setdefault(spec.name, loaded)
        named = self.aliases.get(spec.name)
        if named and replace(named.spec, name=spec.name) != spec:
            raise Unavailable(f"The name '{spec.name}' already stands for another model.")
        return named is not None

    def _make_room(self, spec: ModelSpec, device: Device) -> bool:
        """A GPU's caches fill it, so they shrink first, each as soon as its jobs fit into less."""
        caching = self._caching()
        if self._room is None:
            held = sum(model.cache_size for model in caching)
            weights = sum(size for size, _ in spec.weights().values())
            total = max(device.cache_size(self._settings.cache_size, held - weights), held // 8)
            self._room = total // (len(caching) + 1)
        for model in caching:
            if model.cache_size > self._room and model.jobs_fit(self._room):
                model.resize(self._room)
        return all(model.cache_size <= self._room for model in caching)

    def _open(self, spec: ModelSpec, device: Device) -> LoadedModel:
        if device.cuda:
            torch.cuda.set_device(device.place)  # Each thread has its own.
        network = load_network(spec, device, self._settings)
        return LoadedModel(spec, network, device, self._settings, self._wake)

    def _on_thread(
        self, work: Callable[[], LoadedModel | None], device: Device | None
    ) -> Future[LoadedModel | None]:
        """A thread that ends takes its compute threads along, which would slow the loop's."""
        outcome: Future[LoadedModel | None] = Future()
        loading = device.loading if device else threading.Event()

        def run() -> None:
            usual = sys.getswitchinterval()
            sys.setswitchinterval(SWITCH_INTERVAL)
            try:
                with torch.inference_mode():
                    outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                sys.setswitchinterval(usual)
                self._wake()

        loading.set()
        threading.Thread(target=run, name="loader", daemon=True).start()
        return outcome

    def _finish(self, work: ModelSpec | Preflight) -> ModelInfo | None:
        if self._device:
            self._device.loading.clear()
        model = self._opening.result() if self._opening else None
        if isinstance(work, Preflight):
            return None
        if model and self._device:
            if work.kind == "encoder":
                model.resize(0)
            else:
                others = self._caching()
                held = sum(other.cache_size for other in others)
                total = self._device.cache_size(self._settings.cache_size, held)
                self._share = total // (len(others) + 1)
                self._resize_idle()
                model.resize(self._share)
            self.models[work.name] = self.aliases[work.name] = model
            log.info("Loaded model '%s': %s.", work.name, model.network.describe())
        return self.aliases[work.name].info

    def _resize_idle(self) -> None:
        """A busy model keeps its cache for now, since its jobs would have to start over."""
        for model in self._caching():
            if self._share is not None and model.cache_size != self._share and not model.tasks:
                model.resize(self._share)

    def _caching(self) -> list[LoadedModel]:
        return [model for model in self.models.values() if model.spec.kind != "encoder"]
