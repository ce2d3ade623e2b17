"""llama.cpp does the forward pass, on whatever it was built for. The step loop keeps the rest."""

import contextlib
import ctypes
import os
import weakref
from pathlib import Path

import numpy as np
import psutil
import torch

from ....config.settings import EngineSettings
from ...device import ordinary_cache_size
from ...jobs import ModelInfo, gguf_parts
from ...pages import PAGE, pages_for
from ...scheduler import Budget, S, TokenChunk
from ...states import StateBudget
from ..network import CacheDropped, Outputs
from .cache import CELL_BLOCK, CellCache, cells_for
from .library import (
    MOST_SEQUENCES,
    BatchEntry,
    ContextShape,
    Handle,
    LlamaContext,
    api,
    device_name,
    free_memory,
    gpus,
    load_model,
    metadata,
)

FEWEST_CELLS = 1024

RECURRENT_SEQUENCES = 16
"""Each takes its whole state from the start, whether it runs or not."""


class GgmlNetwork:
    def __init__(self, file: Path, settings: EngineSettings) -> None:
        self._settings = settings
        self._gpus = _chosen_gpus(settings)
        # A mapped file would change the model when it is written to, and on a CPU it would lie
        # beside the rearranged weights. But nothing else serves a model that exceeds the memory.
        room = psutil.virtual_memory().available + sum(map(free_memory, self._gpus))
        mapped = sum(part.stat().st_size for part in gguf_parts(file)) > 0.8 * room
        self._mapped = {part: part.stat() for part in gguf_parts(file) if mapped}
        self._model = model = _load(file, self._gpus, settings.gpu_layers, mapped=mapped)
        weakref.finalize(self, api.llama_model_free, model)
        self.info = ModelInfo(
            api.llama_model_n_ctx_train(model),
            api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)),
            ", ".join(map(device_name, self._gpus)) or "cpu",
            api.llama_ftype_name(api.llama_model_ftype(model)).decode(),
        )
        self._cell_size, self._state_size, self._paged = self._measure()
        self._budget = Budget(0, 0, 0)
        self._cache: CellCache | None = None
        self._most_parked = 0
        self._flash_attention = bool(self._gpus)

    def _measure(self) -> tuple[int, int, bool]:
        """The bytes of a token and of a sequence, and whether tokens can be handled one by one."""
        context = LlamaContext(self._model, ContextShape(CELL_BLOCK, 1, 1), on_gpu=bool(self._gpus))
        sizes = []
        for position in range(2):
            context.decode([BatchEntry(0, position, 0, True)])
            sizes.append(context.state_size(0))
        cell, state = sizes[1] - sizes[0], 2 * sizes[0] - sizes[1]
        recurrent = api.llama_model_is_recurrent(self._model) or api.llama_model_is_hybrid(
            self._model
        )
        # A page must lie within the window, or llama.cpp would not save all of it.
        narrow = 0 < api.llama_model_n_swa(self._model) < PAGE
        paged = not (recurrent or narrow or state > 8 * cell) and context.cut(0, 1)
        context.close()
        return cell, state, paged

    def allocate(self, cache_size: int) -> Budget:
        self._drop_cache()
        settings, on_gpu = self._settings, bool(self._gpus)
        # Parked pages and saved states lie in ordinary memory, wherever the cells are.
        spare = cache_size
        if on_gpu:
            cache_size = min(cache_size, int(0.85 * sum(map(free_memory, self._gpus))))
            spare = min(cache_size, ordinary_cache_size())
        states = None
        if self._paged:
            # Ended sequences keep their numbers for a step, and one number is for parking.
            most = (MOST_SEQUENCES // (1 + self._twins) - 1) // 2
            sequences = min(settings.batch_size or 64, most)
        else:
            size = max(self._state_size, PAGE * self._cell_size)
            most = min(MOST_SEQUENCES, cache_size // 4 // size)
            sequences = max(1, min(settings.batch_size or RECURRENT_SEQUENCES, most))
            states = StateBudget(min(spare, cache_size // 4) // size, self._cell_size / size)
            cache_size = max(0, cache_size - (sequences + states.saved) * size)
        pages = sequences * pages_for(self.info.context_length)
        if self._cell_size:
            pages = cache_size // (PAGE * self._cell_size)
        step_tokens = settings.step_tokens or (2048 if on_gpu else 256)
        self._budget = Budget(sequences, step_tokens, pages, paged=self._paged, states=states)
        self._most_parked = spare // max(PAGE * self._cell_size, 1)
        return self._budget

    def arrange(self, chunks: list[TokenChunk[S]]) -> list[TokenChunk[S]]:
        return chunks

    def forward(self, chunks: list[TokenChunk[S]]) -> Outputs:
        if not self._flash_attention and self._cell_size and _crowded(chunks):
            # The two kinds of attention lay the cache out differently, so this happens only once.
            self._flash_attention = True
            self._drop_cache()
            raise CacheDropped
        cache = self._cache = self._cache or self._new_cache()
        try:
            self._check_file()
            logits = cache.compute(chunks)
            self._check_file()
        except Exception:
            self._drop_cache()  # The scheduler forgets what it held too.
            raise
        if len(logits) > 1:
            logits = [np.concatenate(logits)]
        return torch.empty(0), torch.from_numpy(logits[0]) if logits else None

    def describe(self) -> str:
        cells = (
            f"KV cache of up to {self._budget.pages * PAGE:,} tokens"
            if self._cell_size
            else "no KV cache"
        )
        reuse = "" if self._paged else ", and saved states for prefixes"
        return f"llama.cpp on {self.info.device}, {cells}{reuse}"

    def _check_file(self) -> None:
        for part, loaded in self._mapped.items():
            with contextlib.suppress(FileNotFoundError):
                now = part.stat()
                if os.path.samestat(now, loaded) and now.st_mtime_ns != loaded.st_mtime_ns:
                    raise RuntimeError(f"{part} was written to while in use. Restart the host.")

    @property
    def _twins(self) -> bool:
        return self._paged and api.llama_model_n_swa(self._model) > 0

    def _new_cache(self) -> CellCache:
        budget = self._budget
        most = budget.pages * PAGE if self._cell_size else FEWEST_CELLS
        fewest = min(max(FEWEST_CELLS, self._rotation_limit() + CELL_BLOCK), most)
        numbers = 2 * budget.sequences + 1 if self._paged else budget.sequences
        batch = min(512, budget.step_tokens + 2 * budget.sequences)
        shape = ContextShape(fewest, numbers, batch, self._flash_attention)
        context = LlamaContext(self._model, shape, on_gpu=bool(self._gpus), twins=self._twins)
        return CellCache(context, range(fewest, most), self._most_parked, paged=self._paged)

    def _rotation_limit(self) -> int:
        """LongRoPE rotates by other angles in a context above this size, so ours stays there."""
        prefix = f"{metadata(self._model, 'general.architecture')}.rope.scaling"
        if metadata(self._model, f"{prefix}.type") in ("yarn", "linear"):
            return 0
        return int(metadata(self._model, f"{prefix}.original_context_length") or 0)

    def _drop_cache(self) -> None:
        if self._cache:
            self._cache.context.close()
        self._cache = None


def _crowded(chunks: list[TokenChunk[S]]) -> bool:
    """On a CPU, flash attention takes about twice as long for a cell, but visits only those of a
    token's own sequence."""
    mean = sum(len(chunk.sequence.tokens) for chunk in chunks) / len(chunks)
    return cells_for([chunk.sequence for chunk in chunks]) > max(2 * CELL_BLOCK, 3 * mean)


def _chosen_gpus(settings: EngineSettings) -> list[Handle]:
    if settings.device == "cpu" or settings.gpu_layers == 0:
        return []
    if settings.device == "auto":
        return gpus()
    index = int(settings.device.partition(":")[2] or 0)
    if chosen := gpus()[index : index + 1]:
        return chosen
    raise ValueError(
        f"llama.cpp finds no device '{settings.device}'. Use --device cpu, or install "
        "llama-cpp-python for your GPU as the manual's page on models says."
    )


def _load(file: Path, devices: list[Handle], gpu_layers: int | None, *, mapped: bool) -> Handle:
    params = api.llama_model_default_params()
    listed = (ctypes.c_void_p * (len(devices) + 1))(*devices)
    params.devices = ctypes.cast(listed, ctypes.c_void_p)
    params.n_gpu_layers = 0 if not devices else gpu_layers or -1
    if not mapped:
        params.load_mode = api.LLAMA_LOAD_MODE_NONE
    params.use_extra_bufts = bool(devices) or not _faster_as_stored(file)
    return load_model(file, params)


def _faster_as_stored(file: Path) -> bool:
    """llama.cpp rearranges K-quants for a kernel that, with AVX-512, takes almost twice as long
    over a prompt as its kernel for the stored layout."""
    features = api.llama_print_system_info().decode()
    if "AVX512_VNNI" not in features or "AMX" in features:
        return False
    params = api.llama_model_default_params()
    params.vocab_only = True
    header = load_model(file, params)
    # Without its tensors, a model knows its type only from the header.
    file_type = int(metadata(header, "general.file_type") or 0)
    api.llama_model_free(header)
    return b"_K" in api.llama_ftype_name(file_type)
