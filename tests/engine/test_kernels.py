"""The Triton kernels, run by Triton's interpreter on the CPU."""

import functools
import importlib
import itertools
import math
import mmap
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from pharia_host.caller import Caller
from pharia_host.config.settings import EngineSettings
from pharia_host.engine.device import open_device
from pharia_host.engine.jobs import ScoreTokens
from pharia_host.engine.networks.torch import operators
from pharia_host.engine.networks.torch.attention import Attention, AttentionLayer
from pharia_host.engine.networks.torch.graphs import GraphRecorder
from pharia_host.engine.networks.torch.tiles import Tiling
from pharia_host.engine.pages import PAGE, pages_for
from pharia_host.engine.scheduler import Sequence, TokenChunk
from tests.support.checkpoints import tiny_checkpoint

from .reference import GRANITE, Reference, engine_for, generate, tokens

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton exists only for Linux")

KERNELS = "pharia_host.engine.networks.torch.kernels"
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCE = {F32: 2e-5, F16: 4e-3, BF16: 4e-2}


@functools.cache
def interpreter():
    """Triton reads the variable as it is imported, which transformers may have done here."""
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _teach_bfloat16)
        pool.submit(int).result()
    return pool


def _teach_bfloat16():
    """The interpreter would multiply the bit patterns, as integers."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    dot = InterpreterBuilder.create_dot

    def widened(self, a, b, *rest):
        if a.dtype.scalar == tl.bfloat16:
            a, b = self.cast_impl(a, tl.float32), self.cast_impl(b, tl.float32)
        return dot(self, a, b, *rest)

    InterpreterBuilder.create_dot = widened


@pytest.fixture(scope="module", autouse=True)
def _ends_the_interpreter():
    yield
    if interpreter.cache_info().currsize:
        interpreter().shutdown()
    interpreter.cache_clear()


def interpreted(test):
    @functools.wraps(test)
    def run(**arguments):
        interpreter().submit(_run, test.__name__, arguments).result()

    return run


def _run(name, arguments):
    torch.manual_seed(0)
    globals()[name].__wrapped__(**arguments)


def kernel(name):
    return getattr(importlib.import_module(KERNELS), name)


def cpu(dtype=F32, **changes):
    return replace(open_device(EngineSettings(device="cpu")), dtype=dtype, **changes)


def close(found, expected, dtype):
    assert found.dtype == dtype
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(found.double(), expected.double(), atol=tolerance, rtol=tolerance)


def poisoned(like, *shape, dtype=None, **_):
    dtype = dtype or like.dtype
    return torch.full(shape, math.nan if dtype.is_floating_point else 0, dtype=dtype)


def padded(tensor):
    """The same numbers, with NaN on both sides of them in memory."""
    room = poisoned(tensor, len(tensor) + 2, *tensor.shape[1:])
    return room[1:-1].copy_(tensor)


def textbook_attention(queries, entries, layer):
    """For the last tokens of one sequence, in float64."""
    keys, values = entries.double().repeat_interleave(layer.repeats, 1).chunk(2, 1)
    scores = torch.einsum("qhw,khw->hqk", queries.double(), keys) * layer.scale
    if layer.cap:
        scores = layer.cap * torch.tanh(scores / layer.cap)
    behind = torch.arange(len(keys))[-len(queries) :, None] - torch.arange(len(keys))
    weights = scores.exp() * ((behind >= 0) & (behind < (layer.window or math.inf)))
    sinks = 0 if layer.sinks is None else layer.sinks.double().exp()[:, None, None]
    weights /= weights.sum(-1, keepdim=True) + sinks
    return torch.einsum("hqk,khw->qhw", weights, values).flatten(1)


def check_attention(layer, spans, device, cache=None, free=None):
    dtype = device.dtype
    if cache is None:
        free = list(range(sum(pages_for(end) for _, end in spans) + 2))
        cache = poisoned(None, len(free), *layer.page_shape, dtype=dtype)
    random.Random(0).shuffle(free)
    chunks, queries, expected = [], [], []
    for start, end in spans:
        sequence = Sequence([0] * end, Caller(), 0, logits=False)
        sequence.pages = [free.pop() for _ in range(pages_for(end))]
        chunks.append(TokenChunk(sequence, start, end, 0))
        entries = torch.randn(end, *layer.page_shape[1:]).to(dtype)
        for page, own in zip(sequence.pages, entries.split(PAGE), strict=True):
            cache[page, : len(own)] = own
        queries.append(torch.randn(end - start, layer.heads, layer.width).to(dtype))
        expected.append(textbook_attention(queries[-1], entries, layer))
    groups = Tiling(kernel("attend"), [layer], device).groups(chunks)
    # Whatever the kernel leaves unwritten and then reads shows too.
    with mock.patch.object(torch.Tensor, "new_empty", poisoned):
        found = Attention([cache], None, groups).read(0, padded(torch.cat(queries)), layer)
    close(found, torch.cat(expected), dtype)
    return groups


@pytest.mark.parametrize(
    ("dtype", "shape", "more"),
    [
        (F32, (2, 2, 8), {}),
        (F32, (7, 1, 80), {"window": 21}),
        (F32, (20, 1, 16), {"window": 1}),
        (F32, (2, 1, 256), {"cap": 1.5, "window": 70}),
        (F16, (6, 2, 32), {"sinks": [-1, 0, 1, 2, 3, 9], "window": 17}),
        (BF16, (2, 1, 128), {"sinks": [3, 0.5], "cap": 3.0}),
    ],
)
@interpreted
def test_attention_equals_the_textbook_and_reads_no_padding(dtype, shape, more):
    if "sinks" in more:
        more["sinks"] = torch.tensor(more["sinks"], dtype=dtype)
    layer = AttentionLayer(*shape, 1.3 * shape[2] ** -0.5, **more)
    # First and last slots of pages and of blocks, a few guesses, and a chunk of a prompt.
    check_attention(layer, [(0, 1), (63, 64), (128, 129), (62, 65), (47, 81)], cpu(dtype))


@pytest.mark.parametrize("window", [None, 300])
@interpreted
def test_a_long_context_is_split_among_programs(window):
    layer = AttentionLayer(2, 1, 16, 0.5, window, sinks=torch.tensor([4.0, 0.0]))
    [tiles] = check_attention(layer, [(2500, 2502)], cpu(processors=132))
    assert tiles.splits == 32


@interpreted
def test_pages_beyond_two_billion_numbers_are_found():
    layer = AttentionLayer(2, 1, 128, 0.1)
    first = 2**32 // math.prod(layer.page_shape)
    # Only the pages that are touched take memory.
    memory = mmap.mmap(-1, (first + 4) * math.prod(layer.page_shape) * 2, mmap.MAP_PRIVATE)
    cache = torch.frombuffer(memory, dtype=F16).view(-1, *layer.page_shape)
    check_attention(layer, [(39, 40)], cpu(F16), cache, [first // 2, first, first + 1])

    qkv, turns = torch.randn(1, 4, 128).half(), torch.ones(1, 1, 64, dtype=torch.complex64)
    kernel("rotate")(qkv, turns, None, 0.0, cache, torch.tensor([(first + 3) * PAGE]))
    assert torch.equal(cache[first + 3, 0], qkv[0, 2:])


@pytest.mark.parametrize(("dtype", "size"), [(F32, 64), (F16, 576), (BF16, 2880)])
@interpreted
def test_the_norm_and_the_gate_equal_torchs(dtype, size):
    stream, update = (padded(each) for each in torch.randn(2, 3, size).to(dtype))
    weight = torch.randn(size).to(dtype)
    expected = operators.add_norm(stream.double(), update.double(), weight.double(), 0.3)
    for pair in zip(kernel("add_norm")(stream, update, weight, 0.3), expected, strict=True):
        close(*pair, dtype)

    gate_up = padded(3 * torch.randn(3, 2 * size).to(dtype))
    gate_up[0, :2] = torch.tensor([-200.0, 200.0])
    close(kernel("gate")(gate_up), operators.gate(gate_up.double()), dtype)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "width", "normed"),
    [(F32, 4, 2, 16, True), (F32, 9, 3, 80, True), (F16, 3, 1, 64, False), (BF16, 8, 4, 128, True)],
)
@interpreted
def test_rotation_equals_torchs_and_writes_only_its_slots(dtype, heads, kv_heads, width, normed):
    qkv = padded(torch.randn(3, heads + 2 * kv_heads, width).to(dtype))
    turns = torch.polar(torch.tensor(1.2), 3 * torch.randn(3, 1, width // 2))
    norm = padded(torch.randn(heads + kv_heads, width).to(dtype)) if normed else None
    cache, slots = torch.randn(3, PAGE, 2 * kv_heads, width).to(dtype), torch.tensor([47, 0, 18])
    expected_cache = cache.float().clone()
    wide = qkv.float().clone(), turns, norm.float() if normed else None
    expected = operators.rotate(*wide, 0.3, expected_cache, slots)
    close(kernel("rotate")(qkv, turns, norm, 0.3, cache, slots), expected, dtype)
    close(cache, expected_cache, dtype)


def few_jobs():
    shared = tokens(33)
    return [
        generate([*shared, 5], 3, logprobs=1),
        generate([7], 3, logprobs=0),
        ScoreTokens("m", shared + tokens(2, 1), 33),
    ]


SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
ONE_HEAD = {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("architecture", "config", "used"),
    [
        ("qwen3", {}, "norm, rotation, gate, attention"),
        ("granite", GRANITE, "norm, rotation, gate, attention"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "norm, rotation, gate, attention"),
        ("gemma2", {"attn_logit_softcapping": 0.5, **SLIDING}, "attention"),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, **SLIDING}, "attention"),
    ],
)
@interpreted
def test_a_model_on_kernels_equals_transformers(tmp_path, architecture, config, used):
    engine = engine_for(tiny_checkpoint(tmp_path, architecture, **ONE_HEAD, **config))
    assert f"Triton kernels ({used})" in engine.loop.describe("m")
    Reference(tmp_path).check_all(engine, *few_jobs())


@interpreted
def test_one_graph_serves_a_request_at_every_length(tmp_path):
    tiny_checkpoint(tmp_path, num_hidden_layers=1, **ONE_HEAD)
    recorded = []

    def record(self, function):
        replay = mock.Mock(wraps=function)
        recorded.append(replay)
        return replay

    # Only attention decides a graph's shape, and the interpreter is slow.
    with (
        mock.patch.object(GraphRecorder, "record", record),
        mock.patch.object(operators.KernelSelection, "try_operators"),
    ):
        device = cpu(graphs=True, batch_size=4, step_tokens=512)
        engine, reference = engine_for(tmp_path, device=device, guess_tokens=0), Reference(tmp_path)
        before = len(recorded)
        for length in (15, 270):
            reference.check_all(engine, generate(tokens(length, length), 4, logprobs=0))
        assert [replay.call_count for replay in recorded[before:]] == [6]
        # Three rows are padded to four.
        reference.check_all(engine, *(generate([token], 2, logprobs=0) for token in (3, 4, 5)))
        assert [replay.call_count for replay in recorded[before:]] == [6, 2]


def _broken(*arguments):
    raise RuntimeError("at 3:4: some source\nout of resource: shared memory")


@pytest.mark.parametrize(
    ("name", "function", "spoil", "fault"),
    [
        (
            "attention",
            "attend",
            "lambda q, cache, layer, tiles: real(q, cache, replace(layer, window=None), tiles)",
            "its result is off by",
        ),
        (
            "rotation",
            "rotate",
            "lambda *given: real(*given[:4], given[4].clone(), given[5])",
            "its result is off by",
        ),
        ("norm", "add_norm", "lambda *given: real(*given[:3], math.nan)", "off by inf"),
        ("gate", "gate", "_broken", "(RuntimeError: out of resource: shared memory)"),
    ],
    ids=["ignores the window", "writes no cache", "gives NaN", "does not compile"],
)
@interpreted
def test_a_bad_kernel_alone_is_dropped_with_a_warning(tmp_path, name, function, spoil, fault):
    tiny_checkpoint(tmp_path, "mistral", sliding_window=2, num_hidden_layers=1, **ONE_HEAD)
    planted = eval(spoil, globals() | {"real": kernel(function)})
    with mock.patch(f"{KERNELS}.{function}", planted), mock.patch.object(operators, "log") as log:
        engine = engine_for(tmp_path)
    [((_, dropped, reason), _)] = log.warning.call_args_list
    assert dropped == name
    assert fault in reason
    others = [each for each in ("norm", "rotation", "gate", "attention") if each != name]
    assert f"Triton kernels ({', '.join(others)})" in engine.loop.describe("m")
    Reference(tmp_path).check_all(engine, generate(tokens(5), 2, logprobs=0))


@interpreted
def test_a_kernel_that_is_slower_than_torch_is_dropped(tmp_path):
    tiny_checkpoint(tmp_path, **ONE_HEAD)
    speeds = itertools.chain([0.5], itertools.repeat(3.0))
    with mock.patch.object(operators, "relative_speed", lambda *_: next(speeds)):
        assert "kernels (norm, rotation, gate)," in engine_for(tmp_path).loop.describe("m")


@pytest.mark.parametrize("graphs", [False, True])
def test_a_kernels_speed_is_torchs_time_over_its_own(graphs):
    clock = [0.0]

    def taking(seconds):
        return lambda: clock.append(clock[-1] + seconds)

    comparisons = [(taking(1), taking(2)), (taking(10), taking(80))]
    with mock.patch.object(operators, "time", mock.Mock(perf_counter=lambda: clock[-1])):
        assert operators.relative_speed(comparisons, cpu(graphs=graphs)) == pytest.approx(4)


@interpreted
def test_the_setting_turns_all_kernels_off(tmp_path):
    assert "Triton" not in engine_for(tiny_checkpoint(tmp_path), kernels=False).loop.describe("m")
