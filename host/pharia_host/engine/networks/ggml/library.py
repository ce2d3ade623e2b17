"""llama.cpp's C interface: its models, devices and contexts."""

import ctypes
import os
import weakref
from collections import deque
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from llama_cpp import llama_cpp
from llama_cpp._ggml import libggml
from numpy.typing import NDArray

api: Any = llama_cpp

Handle = Any
"""A pointer to something that the library owns."""

MOST_SEQUENCES = 256

State = NDArray[np.uint8]

_ERROR, _DISCRETE, _INTEGRATED = 4, 1, 2
_errors: deque[str] = deque(maxlen=8)


class LibraryError(RuntimeError):
    """A call has failed. The library gives its reason only to its log, and the root cause first."""

    def __init__(self, fallback: str) -> None:
        super().__init__(_errors[0].split(": ", 1)[-1].strip() if _errors else fallback)
        _errors.clear()


def _keep_error(level: int, text: bytes, _: object) -> None:
    if level == _ERROR:
        _errors.append(text.decode(errors="replace"))


_callback = api.llama_log_callback(_keep_error)
api.llama_log_set(_callback, None)
api.llama_backend_init()


def bind(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, libggml))


def load_model(file: Path, params: Any) -> Handle:
    """Of a split model, `file` is the first part."""
    _errors.clear()
    if model := api.llama_model_load_from_file(os.fsencode(file), params):
        return model
    raise LibraryError("llama.cpp gives no reason")


def metadata(model: Handle, key: str) -> str | None:
    """A single value of the file's header, as text."""
    length = api.llama_model_meta_val_str(model, key.encode(), None, 0)
    if length < 0:
        return None
    buffer = ctypes.create_string_buffer(length + 1)
    api.llama_model_meta_val_str(model, key.encode(), buffer, length + 1)
    return buffer.value.decode(errors="replace")


def gpus() -> list[Handle]:
    """An integrated GPU would hold up a discrete one, so it counts only where there is no other."""
    get, kind = (
        bind("ggml_backend_dev_get", c_void_p, c_size_t),
        bind("ggml_backend_dev_type", c_int, c_void_p),
    )
    devices = list(map(get, range(bind("ggml_backend_dev_count", c_size_t)())))
    discrete = [device for device in devices if kind(device) == _DISCRETE]
    return discrete or [device for device in devices if kind(device) == _INTEGRATED]


def device_name(device: Handle) -> str:
    return str(bind("ggml_backend_dev_name", c_char_p, c_void_p)(device).decode())


def free_memory(device: Handle) -> int:
    free, total, size = c_size_t(), c_size_t(), POINTER(c_size_t)
    bind("ggml_backend_dev_memory", None, c_void_p, size, size)(device, free, total)
    return free.value


class BatchEntry(NamedTuple):
    sequence: int
    position: int
    token: int
    logits: bool


@dataclass(frozen=True)
class ContextShape:
    cells: int
    sequences: int
    batch: int
    flash_attention: bool = True


class LlamaContext:
    """One KV cache, in which a cell holds a token of some sequences.

    Under a sliding window, llama.cpp overwrites a cell that its only sequence has left behind,
    though a later request may want it. So with `twins`, each sequence has two numbers.
    """

    def __init__(
        self, model: Handle, shape: ContextShape, *, on_gpu: bool, twins: bool = False
    ) -> None:
        self._model = model
        self._on_gpu = on_gpu
        self._offsets = (0, shape.sequences) if twins else (0,)
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._open(shape)

    def _open(self, shape: ContextShape) -> None:
        params = api.llama_context_default_params()
        params.n_ctx, params.n_seq_max = shape.cells, shape.sequences * len(self._offsets)
        params.n_batch = params.n_ubatch = max(shape.batch, params.n_seq_max)
        params.kv_unified = params.swa_full = True  # Sharing a prefix then only marks its cells.
        params.op_offload = params.offload_kqv = self._on_gpu
        if not shape.flash_attention:
            params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if not (handle := api.llama_init_from_model(self._model, params)):
            raise LibraryError("llama.cpp cannot allocate memory for the KV cache")
        self.shape, self._handle = shape, handle
        self._memory, self._batch = api.llama_get_memory(handle), api.llama_batch_ext_init(handle)
        self.close = weakref.finalize(self, _free, handle, self._batch)

    def resize(self, cells: int) -> None:
        """Keeps what the cache holds, and moves it to the lowest cells."""
        state = np.empty(api.llama_state_get_size(self._handle), np.uint8)
        api.llama_state_get_data(self._handle, np.ctypeslib.as_ctypes(state), len(state))
        self.close()
        self._open(replace(self.shape, cells=cells))
        if not api.llama_state_set_data(self._handle, np.ctypeslib.as_ctypes(state), len(state)):
            raise LibraryError("llama.cpp lost its KV cache")

    def decode(self, entries: list[BatchEntry]) -> list[NDArray[np.float32]]:
        """Blocks of rows, one row for each entry that asks for logits."""
        threads = torch.get_num_threads()  # It follows the cores that others leave free.
        api.llama_set_n_threads(self._handle, threads, threads)
        most = api.llama_n_batch(self._handle)
        parts = (entries[start : start + most] for start in range(0, len(entries), most))
        return [rows for rows in map(self._decode, parts) if len(rows)]

    def _decode(self, entries: list[BatchEntry]) -> NDArray[np.float32]:
        batch, spans = self._batch, dict[int, int]()
        api.llama_batch_ext_clear(batch)
        for entry in entries:
            index = api.llama_batch_ext_add_token(batch, entry.sequence, entry.token)
            api.llama_batch_ext_set_pos(batch, index, api.llama_pos(entry.position))
            api.llama_batch_ext_set_output_logits(batch, index, entry.logits)
            spans.setdefault(entry.sequence, entry.position)
        if code := api.llama_process(self._handle, api.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise LibraryError(f"llama.cpp failed with code {code}")
        for offset in self._offsets[1:]:
            for sequence, start in spans.items():
                api.llama_memory_seq_cp(self._memory, sequence, sequence + offset, start, -1)
        shape = sum(entry.logits for entry in entries), self._vocab_size
        if not shape[0]:
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(api.llama_get_logits(self._handle), shape).copy()

    def share(self, source: int, target: int, start: int, end: int) -> None:
        for offset in self._offsets:
            api.llama_memory_seq_cp(self._memory, source, target + offset, start, end)

    def cut(self, sequence: int, length: int = 0) -> bool:
        """Whether it could. A recurrent state can only be dropped whole."""
        return all(
            api.llama_memory_seq_rm(self._memory, sequence + offset, length or -1, -1)
            for offset in self._offsets
        )

    def state_size(self, sequence: int) -> int:
        return int(api.llama_state_seq_get_size(self._handle, sequence))

    def save(self, sequence: int) -> State:
        state = np.empty(self.state_size(sequence), np.uint8)
        buffer = np.ctypeslib.as_ctypes(state)
        if not api.llama_state_seq_get_data(self._handle, buffer, len(state), sequence):
            raise LibraryError("llama.cpp cannot read its KV cache")
        return state

    def restore(self, sequence: int, state: State) -> None:
        buffer = np.ctypeslib.as_ctypes(state)
        if not api.llama_state_seq_set_data(self._handle, buffer, len(state), sequence):
            raise LibraryError("llama.cpp cannot write its KV cache")


def _free(context: Handle, batch: Handle) -> None:
    api.llama_batch_ext_free(batch)
    api.llama_free(context)
