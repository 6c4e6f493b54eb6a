"""Paged attention in Triton, with the same bits for a token whether it is prefilled or decoded.

Keys are taken a block at a time, always from the cache, by one routine. Blocks form segments at absolute positions.
Each segment starts a fresh softmax, and segments are folded left to right by one function. Prefill walks a tile's
segments in turn; decode computes them side by side and folds them afterwards. A masked key changes nothing.

A row's sum must stay within one warp, or its order would differ: a tile has at least 16 rows for each warp.
"""

import triton
import triton.language as tl

from batonserve.kernels import batch
from batonserve.kernels.gpu.launch import await_inputs

_TILE_COUNT, _TILES_AT = tl.constexpr(batch.TILE_COUNT), tl.constexpr(batch.TILES_AT)
_SEGMENT_COUNT, _SEGMENTS_AT = tl.constexpr(batch.SEGMENT_COUNT), tl.constexpr(batch.SEGMENTS_AT)
_DECODE_COUNT = tl.constexpr(batch.DECODE_COUNT)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row with no key yet rescales by 1 and not by NaN


@triton.jit
def _walk(
    query: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    sums: tl.tensor,
    head_cache: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    positions: tl.tensor,
    length: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add blocks `first` to `stop` to a running softmax. Without `MASKED`, every row must see all their keys."""
    scale: tl.constexpr = 1.4426950408889634 / SIZE**0.5
    offsets = tl.arange(0, BLOCK)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    for index in range(first, stop):
        keys_at = head_cache + tl.load(table + index).to(tl.int64) * (2 * KV_HEADS * BLOCK * SIZE) + offsets
        if MASKED:
            key_positions = index * BLOCK + tl.arange(0, BLOCK)
            written = key_positions[:, None] < length  # later slots may hold NaN, which a weight of 0 does not remove
            keys = tl.load(keys_at, written, other=0.0)
            values = tl.load(keys_at + KV_HEADS * BLOCK * SIZE, written, other=0.0)
        else:
            keys = tl.load(keys_at)
            values = tl.load(keys_at + KV_HEADS * BLOCK * SIZE)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if MASKED:
            scores = tl.where(key_positions[None, :] <= positions[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, tl.full(scores.shape, scale, tl.float32), -new_peak[:, None]))
        shrink = tl.exp2(peak - new_peak)
        mass = tl.fma(mass, shrink, tl.sum(weights, 1))
        sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee")
        peak = new_peak
    return peak, mass, sums


@triton.jit
def _fresh(ROWS: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, SIZE), tl.float32)


@triton.jit
def _fold(
    peak: tl.tensor, mass: tl.tensor, sums: tl.tensor, next_peak: tl.tensor, next_mass: tl.tensor, next_sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    return new_peak, tl.fma(next_mass, new, mass * old), tl.fma(next_sums, new[:, None], sums * old[:, None])


@triton.jit
def _finish(mass: tl.tensor, sums: tl.tensor) -> tl.tensor:
    return sums * tl.div_rn(tl.full(mass.shape, 1.0, tl.float32), mass)[:, None]


@triton.jit
def prefill(
    qkv: tl.tensor,
    cache: tl.tensor,
    words: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A tile's rows are consecutive tokens times the query heads that share one KV head."""
    group: tl.constexpr = HEADS // KV_HEADS
    span: tl.constexpr = SEGMENT // BLOCK
    kv_head = tl.program_id(0)
    token, head = tl.arange(0, ROWS) // group, kv_head * group + tl.arange(0, ROWS) % group
    element = tl.arange(0, SIZE)[None, :]
    head_cache = cache + kv_head * BLOCK * SIZE
    tiles, tile_count = words + tl.load(words + _TILES_AT), tl.load(words + _TILE_COUNT)
    await_inputs(CHAINED)
    for tile in range(tl.program_id(1), tile_count, tl.num_programs(1)):
        first_row, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
        start, table = tl.load(positions + first_row), words + tl.load(tables + first_row)
        offset = tl.minimum(token, count - 1)
        row = (first_row + offset).to(tl.int64)
        query = tl.load(qkv + (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * SIZE + element)
        whole, blocks = (start + 1) // BLOCK, tl.cdiv(start + count, BLOCK)
        peak, mass, sums = _fresh(ROWS, SIZE)
        for first in range(0, blocks, span):
            stop = tl.minimum(first + span, blocks)
            edge = tl.maximum(first, tl.minimum(whole, stop))
            p, m, s = _fresh(ROWS, SIZE)
            at, length = start + offset, start + count
            p, m, s = _walk(query, p, m, s, head_cache, table, first, edge, at, length, KV_HEADS, SIZE, BLOCK, False)
            p, m, s = _walk(query, p, m, s, head_cache, table, edge, stop, at, length, KV_HEADS, SIZE, BLOCK, True)
            peak, mass, sums = _fold(peak, mass, sums, p, m, s)
        tl.store(out + (row * HEADS + head)[:, None] * SIZE + element, _finish(mass, sums), token[:, None] < count)


@triton.jit
def decode(
    qkv: tl.tensor,
    cache: tl.tensor,
    words: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    partials: tl.tensor,
    partial_sums: tl.tensor,
    partial_scales: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One segment of one token, for the query heads that share one KV head."""
    group: tl.constexpr = HEADS // KV_HEADS
    span: tl.constexpr = SEGMENT // BLOCK
    kv_head = tl.program_id(0)
    head, real = kv_head * group + tl.arange(0, ROWS), tl.arange(0, ROWS) < group
    element = tl.arange(0, SIZE)[None, :]
    head_cache = cache + kv_head * BLOCK * SIZE
    items, item_count = words + tl.load(words + _SEGMENTS_AT), tl.load(words + _SEGMENT_COUNT)
    await_inputs(CHAINED)
    for item in range(tl.program_id(1), item_count, tl.num_programs(1)):
        row, segment = tl.load(items + 2 * item), tl.load(items + 2 * item + 1)
        position, table = tl.load(positions + row), words + tl.load(tables + row)
        query = tl.load(qkv + (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * SIZE + element, real[:, None], other=0.0)
        first = segment * span
        stop, at = tl.minimum(first + span, position // BLOCK + 1), tl.full((ROWS,), position, tl.int32)
        p, m, s = _fresh(ROWS, SIZE)
        p, m, s = _walk(query, p, m, s, head_cache, table, first, stop, at, position + 1, KV_HEADS, SIZE, BLOCK, True)
        slot = (tl.load(partials + row) + segment).to(tl.int64) * HEADS + head
        tl.store(partial_scales + 2 * slot, p, real)
        tl.store(partial_scales + 2 * slot + 1, m, real)
        tl.store(partial_sums + slot[:, None] * SIZE + element, s, real[:, None])


@triton.jit
def fold_segments(
    words: tl.tensor,
    positions: tl.tensor,
    partials: tl.tensor,
    partial_sums: tl.tensor,
    partial_scales: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    head, element = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, SIZE)[None, :]
    decoding = row < tl.load(words + _DECODE_COUNT)
    first, segments = tl.load(partials + row).to(tl.int64), tl.load(positions + row) // SEGMENT + 1
    await_inputs(CHAINED)
    if decoding:
        peak, mass, sums = _fresh(ROWS, SIZE)
        for batch_start in range(0, segments, 4):
            for step in tl.static_range(4):  # four segments' loads are in flight together
                present = head < tl.where(batch_start + step < segments, HEADS, 0)
                slot = (first + batch_start + step) * HEADS + head
                p = tl.load(partial_scales + 2 * slot, present, other=_NO_PEAK)
                m = tl.load(partial_scales + 2 * slot + 1, present, other=0.0)
                s = tl.load(partial_sums + slot[:, None] * SIZE + element, present[:, None], other=0.0)
                peak, mass, sums = _fold(peak, mass, sums, p, m, s)
        mass = tl.where(head < HEADS, mass, 1.0)
        tl.store(out + (row * HEADS + head)[:, None] * SIZE + element, _finish(mass, sums), head[:, None] < HEADS)
