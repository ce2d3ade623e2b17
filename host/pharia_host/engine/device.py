"""The device that models run on, and the defaults that follow from it."""

import gc
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..config.settings import CPU_BATCH_SIZE, GPU_BATCH_SIZE, EngineSettings
from ..errors import Unavailable
from .jobs import ModelInfo

GIB = 1 << 30


@dataclass(frozen=True)
class Device:
    """`dtype` is that of activations and the KV cache. `kernels` says whether to try Triton's,
    and `processors` is the number of a GPU's multiprocessors."""

    place: torch.device
    dtype: torch.dtype
    batch_size: int
    step_tokens: int
    graphs: bool
    kernels: bool = False
    processors: int = 1
    loading: threading.Event = field(default_factory=threading.Event, compare=False)
    """Set while another thread loads a model, which would wreck the recording of a graph."""

    @property
    def cuda(self) -> bool:
        return self.place.type == "cuda"

    @property
    def asynchronous(self) -> bool:
        """Whether it goes on computing after torch's operators have returned."""
        return self.cuda

    @property
    def interpreted(self) -> bool:
        """Whether kernels run in Triton's interpreter, which takes milliseconds for each token."""
        return self.kernels and not self.cuda

    def info(self, context_length: int, vocab_size: int) -> ModelInfo:
        dtype = str(self.dtype).removeprefix("torch.")
        return ModelInfo(context_length, vocab_size, str(self.place), dtype)

    def synchronise(self) -> None:
        if self.cuda:
            torch.cuda.synchronize(self.place)

    def cache_size(self, wanted: int | None, released: int = 0) -> int:
        """For all models together, once so many more bytes of the device are `released`."""
        if not self.cuda:
            return wanted or ordinary_cache_size()
        gc.collect()
        torch.cuda.empty_cache()
        free = max(torch.cuda.mem_get_info(self.place)[0] + released, 0)
        # The rest is for activations, gathered pages, logits and graphs.
        room = max(free // 4, min(int(free * 0.85), free - 4 * GIB))
        return min(wanted, int(free * 0.95)) if wanted else room


def ordinary_cache_size() -> int:
    """How much of the machine's own memory a cache takes by default."""
    return min(4 * GIB, psutil.virtual_memory().total // 4)


def open_device(settings: EngineSettings) -> Device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        device, dtype = torch.device("cpu"), torch.float32
        batch_size, step_tokens = CPU_BATCH_SIZE, 256
    else:
        index, found = int(settings.device.partition(":")[2] or 0), torch.cuda.device_count()
        if index >= found:
            raise Unavailable(
                f"The device '{settings.device}' is not there: torch {torch.__version__} finds "
                f"{found} CUDA devices. Use --device cpu, or install a CUDA build of torch."
            )
        torch.cuda.set_device(index)
        # cuDNN's attention builds a plan for each new shape, and ours change with every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if native else torch.float16
        device, batch_size, step_tokens = torch.device("cuda", index), GPU_BATCH_SIZE, 2048
    cuda = device.type == "cuda"
    return Device(
        device,
        dtype if settings.dtype == "auto" else getattr(torch, settings.dtype),
        settings.batch_size or batch_size,
        settings.step_tokens or step_tokens,
        graphs=settings.cuda_graphs and cuda,
        # Triton's interpreter runs kernels on a CPU, very slowly.
        kernels=settings.kernels and (cuda or os.environ.get("TRITON_INTERPRET") == "1"),
        processors=torch.cuda.get_device_properties(device).multi_processor_count if cuda else 1,
    )


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> torch.Tensor:
    """Copies without waiting for the device."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensors: list[torch.Tensor], device: torch.device) -> list[NDArray[Any]]:
    """Waits for the device, which a step does only once."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return [copy.numpy() for copy in copies]


def download_later(
    tensors: list[torch.Tensor], device: torch.device
) -> Callable[[], list[NDArray[Any]]]:
    """The result waits for these tensors alone, and not for work that was queued after them."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def arrays() -> list[NDArray[Any]]:
        if copied is not None:
            copied.synchronize()
        return [copy.numpy() for copy in copies]

    return arrays
