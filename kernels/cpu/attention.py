"""Paged attention on the CPU. Each row and head is computed alone, so prefill and decode are the same loop."""

import numpy as np
from numba import prange

from batonserve.kernels.cpu.lanes import LANES, compiled, compiled_parallel, dot, exp, fma, get, load, put, splat, store
from batonserve.kernels.cpu.rowwise import capped


@compiled
def weigh(weights: np.ndarray, slots: np.ndarray, cache: np.ndarray, values_at: int, sums: np.ndarray) -> None:
    """Sum the values by weight, in the order of their positions."""
    size, i = len(sums), 0
    while i + 4 * LANES <= size:
        a = b = c = d = splat(0)
        for key in range(len(slots)):
            weight, at = splat(get(weights, key)), slots[key] + values_at + i
            a, b = fma(weight, load(cache, at), a), fma(weight, load(cache, at + LANES), b)
            c, d = fma(weight, load(cache, at + 2 * LANES), c), fma(weight, load(cache, at + 3 * LANES), d)
        store(sums, i, a)
        store(sums, i + LANES, b)
        store(sums, i + 2 * LANES, c)
        store(sums, i + 3 * LANES, d)
        i += 4 * LANES
    for rest in range(i, size):
        value = np.float32(0)
        for key in range(len(slots)):
            value = fma(get(weights, key), get(cache, slots[key] + values_at + rest), value)
        sums[rest] = value


@compiled
def _share(
    qkv: np.ndarray,
    cache: np.ndarray,
    scales: np.ndarray,
    positions: np.ndarray,
    last_seen: np.ndarray,
    tables: np.ndarray,
    words: np.ndarray,
    out: np.ndarray,
    block_size: int,
    window: int,
    cap: float,
    sinks: np.ndarray,
    thread: int,
    threads: int,
) -> None:
    _, _, kv_heads, height, size = cache.shape
    heads, head_span = out.shape[1] // size, height * size
    scale = np.float32(size**-0.5)
    longest = last_seen.max() + 1
    if window:
        longest = min(longest, window + (last_seen - positions).max())
    slots, weights = np.empty(longest, np.int64), np.empty(longest, np.float32)
    scale_slots = np.empty_like(slots)
    ones, sums = np.ones(longest, np.float32), np.empty(size, np.float32)
    for row, position in enumerate(positions):
        stop = last_seen[row] + 1
        oldest = max(position + 1 - window, 0) if window else 0
        keys = stop - oldest
        for index in range(oldest // block_size, -(-stop // block_size)):
            block_at = words[tables[row] + index] * 2 * kv_heads * head_span
            first = index * block_size
            for offset in range(max(oldest - first, 0), min(stop - first, block_size)):
                key = first + offset - oldest
                slots[key] = block_at + offset * size
                scale_slots[key] = (block_at + block_size * size) // 4 + offset
        turn = (thread + row) % threads
        for head in range(turn * heads // threads, (turn + 1) * heads // threads if keys else 0):
            query_at, keys_at = row * qkv.shape[1] + head * size, head // (heads // kv_heads) * head_span
            top = sinks[head] if sinks.size else np.float32(-np.inf)
            for key in range(keys):
                score = dot(qkv, query_at, cache, slots[key] + keys_at, size) * scale
                if scales.size:
                    score *= scales[scale_slots[key] + keys_at // 4]
                if cap:
                    score = capped(score, np.float32(cap))
                put(weights, key, score)
                top = max(top, score)
            for key in range(keys):
                put(weights, key, exp(get(weights, key) - top))
            mass = dot(weights, 0, ones, 0, keys)
            if sinks.size:
                mass += exp(sinks[head] - top)
            values_at = keys_at + kv_heads * head_span
            for key in range(keys if scales.size else 0):
                weights[key] *= scales[scale_slots[key] + values_at // 4]
            weigh(weights, slots[:keys], cache, values_at, sums)
            for i in range(size):
                put(out, (row * heads + head) * size + i, sums[i] / mass)


@compiled
def _last_seen(positions: np.ndarray, horizons: np.ndarray | None) -> np.ndarray:
    """A step of padding alone may find the horizons of the step before."""
    if horizons is None:
        return positions
    last_seen: np.ndarray = np.where(positions < 0, positions, np.maximum(positions, horizons))
    return last_seen


@compiled_parallel
def attention(
    qkv: np.ndarray,
    cache: np.ndarray,
    scales: np.ndarray,
    positions: np.ndarray,
    tables: np.ndarray,
    words: np.ndarray,
    out: np.ndarray,
    block_size: int,
    window: int,
    cap: float,
    sinks: np.ndarray,
    threads: int,
    horizons: np.ndarray | None = None,
) -> None:
    """`scales` is a quantised cache read as flat float32, and else empty. `sinks` may be empty too."""
    last_seen = _last_seen(positions, horizons)
    for thread in prange(threads):
        _share(
            qkv, cache, scales, positions, last_seen, tables, words, out,
            block_size, window, cap, sinks, np.int64(thread), threads,
        )  # fmt: skip
