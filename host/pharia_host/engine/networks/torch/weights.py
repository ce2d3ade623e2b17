"""Reads a checkpoint one tensor at a time, and makes matrices ready to multiply by."""

import contextlib
import functools
import json
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

from ...device import Device

Linear = Callable[[Tensor], Tensor]


class Weights:
    """Names are without the `model.` that a checkpoint with a language head puts in front."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        if (folder / "model.safetensors").is_file() or not index.is_file():
            files = {"model.safetensors"}
        else:
            files = set(json.loads(index.read_text())["weight_map"].values())
        self.unread: dict[str, tuple[Path, str]] = {}
        for file in files:
            with safe_open(folder / file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118
                    self.unread[name.removeprefix("model.")] = (folder / file, name)

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self.unread:
            raise ValueError(f"its weights lack {name}.")
        file, stored = self.unread.pop(name)
        # Opened anew each time, or the mapped file would come to count as our memory.
        with safe_open(file, "pt") as opened:
            tensor: Tensor = opened.get_tensor(stored).clone()
        if tensor.shape != shape:
            raise ValueError(
                f"its tensor {stored} has the shape {list(tensor.shape)}, not {list(shape)}."
            )
        if not tensor.is_floating_point():
            raise ValueError(f"its tensor {stored} is {tensor.dtype}, yet it is not quantised.")
        return tensor


class StoredRows:
    """Looks up embeddings in a file. A step needs only a few of the rows, and for a small model
    the table would be a fifth of its memory. The file is a copy, which nobody can write over."""

    def __init__(self, table: Tensor) -> None:
        with tempfile.TemporaryFile() as file:
            file.write(table.view(torch.uint8).numpy().data)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._size, self._dtype = table[0].nbytes, table.dtype

    def __call__(self, tokens: Tensor) -> Tensor:
        places = (token * self._size for token in tokens.tolist())
        rows = bytearray().join(os.pread(self._descriptor, self._size, at) for at in places)
        return torch.frombuffer(rows, dtype=self._dtype).view(len(tokens), -1)


def linear(weight: Tensor, bias: Tensor | None, device: Device) -> Linear:
    """On a CPU, weights that were stored at half width stay so, while sums are in float32.
    That halves what each step reads from memory and leaves the results as they are."""
    half = weight.dtype in (torch.float16, torch.bfloat16)
    if half and _packs(device):
        wide = weight.float()
        if max(wide.max(), -wide.min()) <= torch.finfo(torch.float16).max:
            return _packed(wide, None if bias is None else bias.float())
    weight = weight.to(device.place, device.dtype)
    bias = None if bias is None else bias.to(device.place, device.dtype)
    return lambda inputs: functional.linear(inputs, weight, bias)


def pack_linears(model: nn.Module, device: Device, agrees: Callable[[], bool]) -> None:
    """Does the same for the modules of transformers that `agrees` runs. Their wide weights are
    freed, unless the model then no longer agrees with itself, because it reads them elsewhere."""
    if not _packs(device):
        return
    used: set[nn.Linear] = set()
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if type(module) is nn.Linear:
                hooks.enter_context(module.register_forward_pre_hook(lambda m, _: used.add(m)))
        agrees()
    halves: dict[nn.Linear, Tensor] = {}
    for module in used:
        narrowed = (module.weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
        if (
            half := next((w for w in narrowed if w.float().equal(module.weight)), None)
        ) is not None:
            halves[module], vars(module)["forward"] = half, linear(half, module.bias, device)
            # It keeps the shape and type that a model may ask for, and takes no memory.
            module.weight = nn.Parameter(torch.tensor(torch.nan).expand(half.shape), False)
    with contextlib.suppress(RuntimeError):
        if not halves or agrees():
            return
    for module, half in halves.items():
        module.weight = nn.Parameter(half.float(), False)


def _packs(device: Device) -> bool:
    return not device.cuda and device.dtype == torch.float32 and _can_pack()


def _packed(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda inputs: multiply(inputs, packed)


@functools.cache
def _can_pack() -> bool:
    """The operator is not public, and not every build or processor has it."""
    try:
        return bool(_packed(torch.ones(2, 3), None)(torch.ones(1, 3)).eq(3).all())
    except (AttributeError, RuntimeError):
        return False
