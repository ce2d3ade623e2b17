"""LoRA adapters on one copy of a model's weights. Each row of a step gets its own, or none.

An adapter is one safetensors file with peft's names. Its metadata has the format's version, the
factor of its updates, and a fingerprint of the weights that it was trained on.
"""

import json
import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ....errors import Overloaded
from ...device import Device, upload
from ...jobs import Adapter, AdapterMissing, AdapterRefused
from ...scheduler import S, TokenChunk
from .weights import Linear, linear

VERSION = 1

_LEFT_ALONE = re.compile(r"vision|visual|audio|projector|connector|\.(experts|router|gate)\b")


class Projection(NamedTuple):
    """One product of a network. It joins the checkpoint's matrices that `outputs` names, and
    `reorder` does to the rows of such a matrix what the network has done to them."""

    inputs: int
    outputs: dict[str, int]
    reorder: Callable[[str, Tensor], Tensor] = lambda name, matrix: matrix


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """The update of each of the network's projections, and the most bytes that they take."""

    updates: list[Linear]
    size: int


class Lora:
    """A network's projections, and the adapters of the step that is being computed."""

    def __init__(self, device: Device) -> None:
        self.projections: list[Projection] = []
        self._device = device
        self._modules: dict[int, nn.Module] = {}
        self._adapters: list[LoadedAdapter] = []
        self._sizes: list[int] = []
        self._rows: Tensor | None = None
        self._tokens = 0

    def wrap(self, plain: Linear, projection: Projection) -> Linear:
        number = len(self.projections)
        self.projections.append(projection)
        return lambda x: self._add(number, x, plain(x)) if self._adapters else plain(x)

    def watch(self, model: nn.Module) -> None:
        for name, module in adaptable(model).items():
            self._modules[len(self.projections)] = module
            self.projections.append(Projection(module.in_features, {name: module.out_features}))

    @contextmanager
    def applied(self, chunks: list[TokenChunk[S]]) -> Iterator[None]:
        rows: defaultdict[LoadedAdapter, list[int]] = defaultdict(list)
        self._tokens = 0
        for chunk in chunks:
            if isinstance(adapter := chunk.sequence.adapter, LoadedAdapter):
                rows[adapter] += range(self._tokens, self._tokens + chunk.size)
            self._tokens += chunk.size
        self._sizes = [len(own) for own in rows.values()]
        mixed = rows and self._sizes != [self._tokens]
        ordered = [row for own in rows.values() for row in own]
        self._rows = upload(ordered, self._device.place) if mixed else None
        with ExitStack() as hooks:
            # Only for this step, since torch calls a module with a hook more slowly.
            for number, module in self._modules.items() if rows else ():
                hooks.enter_context(module.register_forward_hook(partial(self._hook, number)))
            self._adapters = list(rows)
            try:
                yield
            finally:
                self._adapters = []

    def _hook(self, number: int, _: nn.Module, inputs: tuple[Tensor], result: Tensor) -> None:
        rows = inputs[0].reshape(self._tokens, self.projections[number].inputs)
        self._add(number, rows, result.view(self._tokens, -1))

    def _add(self, number: int, inputs: Tensor, result: Tensor) -> Tensor:
        if self._rows is None:
            return result.add_(self._adapters[0].updates[number](inputs))
        groups = inputs.index_select(0, self._rows).split_with_sizes(self._sizes)
        pairs = zip(self._adapters, groups, strict=True)
        updates = [adapter.updates[number](rows) for adapter, rows in pairs]
        return result.index_add_(0, self._rows, torch.cat(updates))

    def load(self, tensors: dict[str, Tensor], scale: float) -> LoadedAdapter:
        """Raises `ValueError` for tensors that are no adapter of this network."""
        if not tensors:
            raise ValueError("it has no tensors")
        factors = [self._factors(projection, tensors, scale) for projection in self.projections]
        if tensors:
            raise ValueError(f"the model has no place for its tensor {min(tensors)[:200]!r}")
        numbers = sum(down.numel() + up.numel() for down, up in factors)
        updates = [self._update(*pair) for pair in factors]
        return LoadedAdapter(updates, numbers * self._device.dtype.itemsize)

    def _update(self, *factors: Tensor) -> Linear:
        # Where 16 bits lose nothing, a CPU then reads half as much.
        narrow = (f.bfloat16() if f.bfloat16().float().equal(f) else f for f in factors)
        down, up = (linear(factor, None, self._device) for factor in narrow)
        return lambda inputs: up(down(inputs))

    def _factors(
        self, projection: Projection, tensors: dict[str, Tensor], scale: float
    ) -> tuple[Tensor, Tensor]:
        """The updates of joined matrices lie side by side, so that they too take two products."""
        downs, ups = [], []
        for name, outputs in projection.outputs.items():
            down, up = (tensors.pop(tensor_name(name, x), None) for x in "AB")
            if down is None and up is None:
                down, up = torch.zeros(1, projection.inputs), torch.zeros(outputs, 1)
            if down is None or up is None or down.dim() != 2:
                raise ValueError(f"it lacks one of the two matrices for {name}")
            rank = len(down)
            if (down.shape[1], *up.shape) != (projection.inputs, outputs, rank) or not rank:
                raise ValueError(f"its matrices for {name} do not have the model's shapes")
            if not (down.is_floating_point() and up.is_floating_point()):
                raise ValueError(f"its matrices for {name} do not hold floats")
            downs.append(down.float())
            ups.append(projection.reorder(name, up.float() * scale))
        down, up = torch.cat(downs), torch.block_diag(*ups)  # type: ignore[no-untyped-call]
        if not all(factor.to(self._device.dtype).isfinite().all() for factor in (down, up)):
            raise ValueError(f"its matrices for {name} hold values that are not finite")
        return down, up


class LoadedAdapters:
    """One model's adapters, in at most `room` bytes. The least recently used make way."""

    def __init__(self, lora: Lora, base: str, room: int) -> None:
        self._lora, self._base, self._room = lora, base, room
        self._loaded: dict[str, LoadedAdapter] = {}

    def get(self, digest: str) -> LoadedAdapter:
        if digest not in self._loaded:
            raise AdapterMissing("The engine has too many adapters in use. Try again shortly.")
        self._loaded[digest] = self._loaded.pop(digest)
        return self._loaded[digest]

    def load(self, model: str, adapter: Adapter, in_use: Container[object]) -> None:
        if adapter.digest in self._loaded or not adapter.weights:
            self.get(adapter.digest)
            return
        try:
            tensors, base, scale = decode(adapter.weights)
            if base != self._base:
                raise ValueError("it was trained on other weights")
            loaded = self._lora.load(tensors, scale)
        except ValueError as error:
            raise AdapterRefused(
                f"Model '{model}' cannot take the adapter: {error}. Serve the model that the "
                "skill was tuned on, or run pharia-host tune again."
            ) from None
        if loaded.size > self._room:
            raise AdapterRefused(
                f"The adapter takes {loaded.size:,} bytes, but engine.adapter-memory is "
                f"{self._room:,}. Raise that setting."
            )
        idle = [digest for digest, each in self._loaded.items() if each not in in_use]
        while sum(each.size for each in self._loaded.values()) + loaded.size > self._room:
            if not idle:
                raise Overloaded(
                    f"The adapters in use on model '{model}' fill engine.adapter-memory. "
                    "Try again shortly, or raise that setting."
                )
            del self._loaded[idle.pop(0)]
        self._loaded[adapter.digest] = loaded


def adaptable(model: nn.Module) -> dict[str, nn.Linear]:
    """The matrices of the language layers that take every token of a step, in its order. Those of
    experts and of recurrent mixers do not."""
    mixers = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if any(isinstance(part, nn.Conv1d) for part in module.children())
    )
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) is nn.Linear
        and re.search(r"\.\d+\.", name)
        and not name.startswith(mixers)
        and not _LEFT_ALONE.search(name)
    }


def tensor_name(module: str, part: str) -> str:
    return f"base_model.model.{module}.lora_{part}.weight"


def encode(tensors: Mapping[str, Tensor], base: str, scale: float) -> bytes:
    # Under one key, as several would be written in a random order.
    about = json.dumps({"version": VERSION, "base": base, "scale": scale})
    return safetensors.torch.save(dict(tensors), {"adapter": about})


def decode(weights: bytes) -> tuple[dict[str, Tensor], object, float]:
    """The tensors, the base's fingerprint and the scale. Raises `ValueError`."""
    try:
        tensors = safetensors.torch.load(weights)
        (length,) = struct.unpack_from("<Q", weights)
        about = json.loads(json.loads(weights[8 : 8 + length])["__metadata__"]["adapter"])
        if about["version"] != VERSION:
            raise ValueError(f"its format is not version {VERSION}, which this host reads")
        if not math.isfinite(about["scale"]):
            raise ValueError("its scale is not finite")
        return tensors, about["base"], about["scale"]
    except (SafetensorError, KeyError, TypeError, OverflowError, json.JSONDecodeError):
        raise ValueError("its file is damaged") from None
