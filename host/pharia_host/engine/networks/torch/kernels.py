"""The Triton kernels. `operators` has the same in torch, and decides which are used.

Attention reads the cache in place. A program takes one tile (see `tiles`) and one head of keys,
with all the query heads that share it. It goes through the keys block by block, with a running
softmax in powers of two. Where a context is split, a second kernel merges the parts.

The others work row by row, in float32. None of them writes over its input: several threads may load
one element, and the first of them could otherwise store before the last has loaded.
"""

import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...pages import PAGE
from .attention import AttentionLayer
from .tiles import MOST_SPLITS, Tiles, block_length

LOG2_E = tl.constexpr(math.log2(math.e))
NOTHING = tl.constexpr(-1e30)
"""The peak of no scores. Minus infinity would give NaN when it is taken from itself."""

NO_WINDOW = 1 << 30

BLOCK = 1024
"""The numbers that a program takes, where it need not see a whole row."""


def _count(start: tl.tensor, end: tl.tensor, step: int) -> Iterator[tl.tensor]:
    while start < end:
        yield start
        start += step


# Only a `for` loop has its loads run ahead, but Triton 3.6 cannot interpret one with NumPy 2.4.
_range = _count if triton.knobs.runtime.interpret else tl.range


# The tables start anywhere in a step's inputs, which must not cause further compilations.
@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["tiles", "pages"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    masses: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    REPEATS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """`sinks`, `cap` and `masses` may be `None`. With `masses`, it writes parts to be merged."""
    tile, kv_head, split = tiles + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(tile + 1).to(tl.int32)
    if count == 0:
        return
    # These two stay 64 bits wide, as do the pages' numbers, and so all offsets made from them.
    first_token, table = tl.load(tile), pages + tl.load(tile + 3)
    first_position = tl.load(tile + 2).to(tl.int32)

    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)
    real, within = rows // REPEATS < count, dims[None, :] < WIDTH
    positions, heads = first_position + rows // REPEATS, kv_head * REPEATS + rows % REPEATS
    places = (first_token + rows // REPEATS) * (KV_HEADS * REPEATS) + heads
    q = tl.load(queries + places[:, None] * WIDTH + dims[None, :], real[:, None] & within, 0.0)

    low, high = tl.maximum(first_position - window + 1, 0), first_position + count
    splits = tl.num_programs(2)
    share = ((high - low - 1) // (splits * KEYS) + 1) * KEYS
    low += split * share
    high = tl.minimum(high, low + share)

    peak, total = tl.full([ROWS], NOTHING, tl.float32), tl.full([ROWS], 0.0, tl.float32)
    if sinks is not None:
        # A sink is a key with a fixed score and a value of zero. The first part has it.
        peak = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32) * LOG2_E, peak)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.full([ROWS, DIMS], 0.0, tl.float32)
    for start in _range(low, high, KEYS):
        keys = start + tl.arange(0, KEYS)
        written = keys < high
        slots = tl.load(table + keys // PAGE, written, 0) * PAGE + keys % PAGE
        entries = cache + (slots[:, None] * (2 * KV_HEADS) + kv_head) * WIDTH + dims[None, :]
        k = tl.load(entries, written[:, None] & within, 0.0)
        v = tl.load(entries + KV_HEADS * WIDTH, written[:, None] & within, 0.0)
        # In float32 the default would round the factors to ten bits.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if cap is not None:
            # cap * tanh(scores / cap), in a form that cannot overflow.
            decay = tl.exp(-2 * tl.abs(scores) / cap)
            scores = tl.where(scores < 0, -cap, cap) * (1 - decay) / (1 + decay)
        behind = positions[:, None] - keys[None, :]
        visible = written[None, :] & (behind >= 0) & (behind < window)
        scores = tl.where(visible, scores * LOG2_E, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(weights, 1)

    filled = real & (total > 0)
    total = tl.where(filled, total, 1.0)
    if masses is not None:
        places = places * splits + split
        tl.store(masses + places, peak + tl.log2(total), real)
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + places[:, None] * WIDTH + dims[None, :], result, filled[:, None] & within)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Averages one head's parts by their `masses`, the logarithms of their softmaxes' sums."""
    place, split, dims = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, DIMS)
    mass = tl.load(masses + place * splits + split, split < splits, NOTHING)
    weights = tl.exp2(mass - tl.max(mass, 0))
    # A part without keys was never written.
    written = (mass > NOTHING / 2)[:, None] & (dims[None, :] < WIDTH)
    part = tl.load(parts + (place * splits + split[:, None]) * WIDTH + dims[None, :], written, 0.0)
    result = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + place * WIDTH + dims, result.to(out.dtype.element_ty), dims < WIDTH)


def attend(queries: Tensor, cache: Tensor, layer: AttentionLayer, tiles: Tiles) -> Tensor:
    queries = queries.contiguous()
    tokens, heads, width = queries.shape
    dims, splits = max(16, triton.next_power_of_2(width)), tiles.splits
    out = parts = queries.new_empty(tokens, heads * width)
    masses = None
    if splits > 1:
        parts = queries.new_empty(tokens, heads, splits, width, dtype=torch.float32)
        masses = queries.new_empty(tokens, heads, splits, dtype=torch.float32)
    _attend[len(tiles.table), layer.kv_heads, splits](
        queries,
        cache,
        tiles.table,
        tiles.pages,
        layer.sinks,
        parts,
        masses,
        float(layer.scale),
        float(layer.cap) if layer.cap else None,
        min(layer.window or NO_WINDOW, NO_WINDOW),
        KV_HEADS=layer.kv_heads,
        REPEATS=layer.repeats,
        WIDTH=width,
        PAGE=PAGE,
        ROWS=max(16, triton.next_power_of_2(tiles.tokens * layer.repeats)),
        KEYS=block_length(width, queries.dtype),
        DIMS=dims,
        num_warps=4,
        num_stages=3,
    )
    if splits > 1:
        _merge[(tokens * heads,)](
            parts, masses, out, splits, WIDTH=width, SPLITS=MOST_SPLITS, DIMS=dims
        )
    return out


@triton.jit
def _add_norm(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, real = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    values = tl.load(stream + at, real, 0.0).to(tl.float32)
    values += tl.load(update + at, real, 0.0).to(tl.float32)
    rounded = values.to(summed.dtype.element_ty)
    tl.store(summed + at, rounded, real)
    values = rounded.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 0) / SIZE + epsilon)
    values *= tl.load(weight + columns, real, 0.0).to(tl.float32)
    tl.store(normed + at, values.to(normed.dtype.element_ty), real)


def add_norm(
    stream: Tensor, update: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    stream, (tokens, size) = stream.contiguous(), stream.shape
    summed, normed = torch.empty_like(stream), torch.empty_like(stream)
    block = triton.next_power_of_2(size)
    _add_norm[(tokens,)](
        stream,
        update.contiguous(),
        weight,
        summed,
        normed,
        float(epsilon),
        SIZE=size,
        BLOCK=block,
        num_warps=min(16, max(4, block // 512)),
    )
    return summed, normed


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rotate(
    qkv: tl.tensor,
    turns: tl.tensor,
    norm: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """A program takes `ROWS` of a token's heads, be they queries, keys or values."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, DIMS)[None, :]
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    within, at = dims < WIDTH, heads * WIDTH + dims
    real, rotated = (heads < HEADS + 2 * KV_HEADS) & within, (heads < HEADS + KV_HEADS) & within
    given = tl.load(qkv + token * ((HEADS + 2 * KV_HEADS) * WIDTH) + at, real, 0.0).to(tl.float32)
    values = given
    if norm is not None:
        values *= tl.rsqrt(tl.sum(given * given, 1) / WIDTH + epsilon)[:, None]
        values *= tl.load(norm + at, rotated, 0.0).to(tl.float32)
    turn = tl.load(turns + token * WIDTH + dims, within, 0.0)
    cos, sin = tl.split(tl.reshape(turn, [1, DIMS // 2, 2]))
    x, y = tl.split(tl.reshape(values, [ROWS, DIMS // 2, 2]))
    values = tl.reshape(tl.join(x * cos - y * sin, x * sin + y * cos), [ROWS, DIMS])
    result = tl.where(rotated, values, given).to(queries.dtype.element_ty)
    tl.store(queries + token * (HEADS * WIDTH) + at, result, real & (heads < HEADS))
    entry = cache + (tl.load(slots + token) * (2 * KV_HEADS) - HEADS) * WIDTH
    tl.store(entry + at, result, real & (heads >= HEADS))


def rotate(
    qkv: Tensor, turns: Tensor, norm: Tensor | None, epsilon: float, cache: Tensor, slots: Tensor
) -> Tensor:
    (tokens, all_heads, width), kv_heads = qkv.shape, cache.shape[2] // 2
    queries = qkv.new_empty(tokens, all_heads - 2 * kv_heads, width)
    dims = triton.next_power_of_2(width)
    rows = min(max(1, BLOCK // dims), triton.next_power_of_2(all_heads))
    _rotate[tokens, triton.cdiv(all_heads, rows)](
        qkv.contiguous(),
        torch.view_as_real(turns).contiguous(),
        norm,
        slots.contiguous(),
        queries,
        cache,
        float(epsilon),
        HEADS=queries.shape[1],
        KV_HEADS=kv_heads,
        WIDTH=width,
        ROWS=rows,
        DIMS=dims,
    )
    return queries


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    given, real = gate_up + token * (2 * SIZE) + columns, columns < SIZE
    x, up = tl.load(given, real, 0.0).to(tl.float32), tl.load(given + SIZE, real, 0.0)
    # The sigmoid, in a form that cannot overflow.
    decay = tl.exp(-tl.abs(x))
    result = x * tl.where(x < 0, decay, 1.0) / (1 + decay) * up.to(tl.float32)
    tl.store(out + token * SIZE + columns, result.to(out.dtype.element_ty), real)


def gate(gate_up: Tensor) -> Tensor:
    tokens, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, size)
    _gate[tokens, triton.cdiv(size, BLOCK)](gate_up.contiguous(), out, SIZE=size, BLOCK=BLOCK)
    return out
