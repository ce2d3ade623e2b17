"""The kernels compile for real GPUs, with the arguments that their launchers give them."""

import functools
import math
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from pharia_host.caller import Caller
from pharia_host.engine.device import Device
from pharia_host.engine.networks.torch.attention import AttentionLayer
from pharia_host.engine.networks.torch.tiles import Tiling
from pharia_host.engine.scheduler import Sequence, TokenChunk

triton = pytest.importorskip("triton", reason="Triton exists only for Linux")

from triton.backends.compiler import GPUTarget  # noqa: E402

from pharia_host.engine.networks.torch import kernels  # noqa: E402

SHARED_MEMORY = 99 * 1024
"""What a block may use on sm_86, sm_89 and sm_120. The large GPUs have more."""

BF16 = torch.bfloat16


@pytest.fixture
def compiled(monkeypatch, architecture):
    """Launches only compile, and list the results."""
    results = []
    gpu = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=gpu))

    def run(real, *arguments, warmup, **options):
        results.append(real(*arguments, warmup=True, **options))

    for function in vars(kernels).values():
        if isinstance(function, triton.JITFunction) and function.__module__.startswith("pharia"):
            monkeypatch.setattr(function, "device_caches", defaultdict(function.create_binder))
            monkeypatch.setattr(function, "run", functools.partial(run, function.run))
    return results


def attend(layer, dtype, size):
    sequence = Sequence([0] * size, Caller(), 0, logits=False)
    sequence.pages = list(range(math.ceil(size / 16)))
    device = Device(torch.device("cpu"), dtype, 256, 2048, graphs=False, processors=132)
    tiling = Tiling(kernels.attend, [layer], device)
    [tiles] = tiling.groups([TokenChunk(sequence, 0, size, 0)])
    queries = torch.zeros(size, layer.heads, layer.width, dtype=dtype)
    tiles.attend(queries, torch.zeros(8, *layer.page_shape, dtype=dtype), layer)


@pytest.mark.parametrize("architecture", [80, 90])
def test_each_kernel_compiles_for_qwen3(compiled):
    layer, rows = AttentionLayer(16, 8, 128, 0.1), torch.zeros(2, 2048, dtype=BF16)
    for size in (1, 100):
        attend(layer, BF16, size)
    kernels.add_norm(rows, rows, rows[0], 1e-6)
    kernels.gate(torch.zeros(2, 2 * 6144, dtype=BF16))
    qkv, cache = torch.zeros(2, 32, 128, dtype=BF16), torch.zeros(1, 16, 16, 128, dtype=BF16)
    turns = torch.zeros(2, 1, 64, dtype=torch.complex64)
    kernels.rotate(qkv, turns, qkv[0, :24], 1e-6, cache, torch.arange(2))

    names = ["_attend", "_merge", "_attend", "_add_norm", "_gate", "_rotate"]
    assert [each.name for each in compiled] == names
    assert all(each.asm["cubin"] and each.metadata.shared <= SHARED_MEMORY for each in compiled)
    for each in compiled[0], compiled[2]:
        # On tensor cores, with keys that are loaded ahead, 16 bytes at a time.
        assert "mma" in each.asm["ptx"]
        assert "cp.async.cg" in each.asm["ptx"]


@pytest.mark.parametrize(
    ("architecture", "layer", "dtype"),
    [
        (89, AttentionLayer(16, 8, 256, 0.1, 4096, cap=50.0), BF16),
        (90, AttentionLayer(64, 8, 64, 0.1, 128, sinks=torch.zeros(64, dtype=BF16)), BF16),
        (80, AttentionLayer(28, 4, 96, 0.1), torch.float16),
    ],
    ids=["Gemma 2", "gpt-oss", "no powers of two"],
)
def test_attention_compiles_for_other_shapes(compiled, layer, dtype):
    attend(layer, dtype, 100)
    [kernel] = compiled
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= SHARED_MEMORY
