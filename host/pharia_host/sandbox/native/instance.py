"""One fresh instance of a component, under the limits."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref
from dataclasses import dataclass
from typing import Any, Self

from wasmtime import _bindings
from wasmtime import component as wit

from pharia_skill.csi import Csi

from ...calls.call import Interrupted
from ...calls.held import HeldFiles
from ...calls.skill import Context, OutputItem, SkillAborted, SkillMisbehaved, SkillRaised
from ...errors import HostError
from .. import faults
from ..runtime import Runtime
from . import c_api
from .codec import Arena, Lift, Lower
from .handles import Handles
from .memory import Memories

# Several times what Python guests need. Together they bound what a guest holds outside its memory.
_TABLE_ELEMENTS, _CORE_INSTANCES, _TABLES = 250_000, 1_000, 16
_SURVEYED_MEMORIES = 16
_ERROR_TAIL = 2_000


@dataclass(frozen=True)
class Export:
    index: wit.ExportIndex
    lower: list[Lower]
    lift: Lift


@dataclass
class Linked:
    """A compiled component with its imports in place. Any number of threads may instantiate it."""

    runtime: Runtime
    component: wit.Component
    linker: wit.Linker
    exports: dict[tuple[str, str], Export]
    instances: dict[int, "Instance"]
    """By the address of their store, which wasmtime passes to every callback."""
    on_tick: object
    held: list[object]
    """The callbacks, of which wasmtime has only the addresses, and the shared modules."""
    memories: Memories | None = None


class Instance:
    """A store with one instance in it, from `with` to its end. One thread uses it at a time."""

    def __init__(self, linked: Linked, context: Context) -> None:
        self.context = context
        self.limits = linked.runtime.limits
        self.open_streams = 0
        self.held_files = HeldFiles(self.limits)
        self.describing = False
        """Whether the guest is being asked for its metadata."""
        self.failure: BaseException | None = None
        """What a host function raised. It cannot pass through the guest, so it waits here."""
        self.csi_failure: HostError | None = None
        """The last one that the guest was given, and its kind if the guest lets it through."""
        self._linked, self._runtime = linked, linked.runtime
        self._instance = _bindings.wasmtime_component_instance()
        self._memories: list[bytes] = []
        self._memory = self._held = self._written = 0
        self._error_tail = b""

    def __enter__(self) -> Self:
        self._store = c_api.store_new(self._runtime.engine.ptr(), None, None)
        self.handles = Handles(c_api.store_context(self._store))
        self._linked.instances[self.handles.store] = self
        try:
            self._instantiate()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        # First, since the next store may get the same address.
        del self._linked.instances[self.handles.store]
        c_api.store_delete(self._store)
        self._runtime.budget.give_back(self._memory + self._held)
        self.failure = None
        self.held_files.files.clear()
        self.handles.close()

    @property
    def csi(self) -> Csi:
        if self.describing:
            raise SkillMisbehaved("The skill used the CSI while it was asked for its metadata.")
        return self.context.csi

    def call(self, interface: str, name: str, *arguments: object) -> Any:
        """Run a function that the component exports."""
        export, store = self._linked.exports[interface, name], self.handles.store
        function, result = _bindings.wasmtime_component_func(), _bindings.wasmtime_component_val()
        c_api.get_function(byref(self._instance), store, export.index.ptr(), byref(function))
        arena = Arena()
        arena.handles = self.handles
        lowered = b"".join(f(a, arena) for f, a in zip(export.lower, arguments, strict=True))
        with self._running():
            count = len(arguments)
            c_api.check(c_api.call(byref(function), store, lowered, count, byref(result), 1))
        try:
            self._measure()
            return export.lift(ctypes.addressof(result), self.handles)
        finally:
            c_api.value_delete(byref(result))

    def check(self) -> None:
        """Raise if the guest has to stop. This runs on every tick and every host call."""
        self.context.call.check()
        if self._runtime.closed:
            raise Interrupted("The host is shutting down.")
        self._measure()

    def raised(self, message: str, traceback: str, of_input: bool) -> SkillRaised | SkillAborted:
        """The error for an exception that the guest reported."""
        return faults.raised(message, traceback, self._size(), self.limits, of_input)

    def hold(self, size: int) -> None:
        """Count host memory that this instance takes towards the limit on all guests."""
        self._runtime.budget.take(size)
        self._held += size

    def output(self, data: bytes) -> bytes:
        self._count(len(data))
        return data

    def write(self, item: OutputItem) -> None:
        text = item.text
        self._count(len(text) if text.isascii() else len(text.encode()))
        self.context.write(item)

    def print(self, data: bytes, error: bool) -> None:
        if error:
            self._error_tail = (self._error_tail + data)[-_ERROR_TAIL:]
        self.context.print(data)

    def _instantiate(self) -> None:
        linked, store, known = self._linked, self.handles.store, self._linked.memories
        if known:
            self._grow_to(known.initial_size)
        # A memory that the survey missed could not be counted, so there is no room for one.
        count = len(known.indices) if known else _SURVEYED_MEMORIES
        size = self.limits.skill_memory
        c_api.store_limiter(self._store, size, _TABLE_ELEMENTS, _CORE_INSTANCES, _TABLES, count)
        c_api.set_epoch_callback(self._store, linked.on_tick, None, None)
        with self._running():
            linker, component = linked.linker.ptr(), linked.component.ptr()
            c_api.check(c_api.instantiate(linker, store, component, byref(self._instance)))
        if known:
            self._memories = known.handles(bytes(self._instance)[:8])

    @contextmanager
    def _running(self) -> Iterator[None]:
        self.check()
        c_api.set_epoch_deadline(self.handles.store, 1)
        self._runtime.enter()
        try:
            yield
        except c_api.NativeError as trap:
            if self.failure is None:
                printed = self._error_tail.decode(errors="replace")
                self.failure = faults.trapped(str(trap), printed, self._size(), self.limits)
            raise self.failure from self.failure.__cause__
        finally:
            self._runtime.leave()

    def _size(self) -> int:
        size = 0
        for memory in self._memories:
            size += c_api.memory_size(self.handles.store, memory)
        return size

    def _measure(self) -> None:
        if (size := self._size()) > self._memory:
            self._grow_to(size)

    def _grow_to(self, size: int) -> None:
        # wasmtime holds each memory to the limit, but a component may have several.
        if size > self.limits.skill_memory:
            raise faults.out_of_memory(self.limits)
        self._runtime.budget.take(size - self._memory)
        self._memory = size

    def _count(self, size: int) -> None:
        self._written += size
        if self._written > self.limits.skill_output:
            limit = self.limits.describe("skill_output")
            raise SkillAborted(f"The skill's output is larger than {limit}.")
