"""Latent attention on the CPU. A key is [latent | the part that turns], and its latent is also its value."""

import numpy as np
from numba import prange

from batonserve.kernels.cpu.attention import weigh
from batonserve.kernels.cpu.lanes import compiled, compiled_parallel, dot, exp, get, put
from batonserve.kernels.cpu.packed import round_run
from batonserve.kernels.cpu.rowwise import inverse_rms


@compiled
def turn_pairs(source: np.ndarray, at: int, rotation: np.ndarray, target: np.ndarray, to: int) -> None:
    half = len(rotation) // 2
    for i in range(half):
        low, high = get(source, at + i), get(source, at + half + i)
        cosine, sine = rotation[i], rotation[half + i]
        put(target, to + i, low * cosine - high * sine)
        put(target, to + half + i, high * cosine + low * sine)


@compiled
def prepare(
    projected: np.ndarray,
    compressed: np.ndarray,
    gain: np.ndarray,
    epsilon: float,
    rotations: np.ndarray,
    queries: np.ndarray,
) -> None:
    """Turn the rows of `compressed` into keys in place, and end the `queries`. `rotations` has each row's own."""
    rows, heads, size = queries.shape
    latent, turning = len(gain), rotations.shape[1]
    for row in range(rows):
        at = row * size
        scale = inverse_rms(compressed, at, latent, epsilon)
        for i in range(latent):
            put(compressed, at + i, get(compressed, at + i) * scale * get(gain, i))
        turn_pairs(compressed, at + latent, rotations[row], compressed, at + latent)
        for head in range(row * heads, (row + 1) * heads):
            tail_at = (head + 1) * projected.shape[2] - turning
            turn_pairs(projected, tail_at, rotations[row], queries, head * size + latent)


@compiled
def store_codes(
    keys: np.ndarray,
    blocks: np.ndarray,
    offsets: np.ndarray,
    cache: np.ndarray,
    block_size: int,
    latent: int,
    is_float: bool,
) -> None:
    """`keys` is float32, and `cache` has a row of bytes for each block."""
    size = keys.shape[1]
    for row, offset in enumerate(offsets):
        stored = cache[blocks[row]]
        codes = stored[offset * size : (offset + 1) * size]
        scales = stored[block_size * size :].view(np.float32)
        scales[offset] = round_run(keys[row, :latent], codes[:latent], is_float)
        scales[block_size + offset] = round_run(keys[row, latent:], codes[latent:], is_float)


@compiled
def _attend(
    queries: np.ndarray,
    cache: np.ndarray,
    scales: np.ndarray,
    slots: np.ndarray,
    out: np.ndarray,
    block_size: int,
    scale: np.float32,
) -> None:
    """Some heads of one row, over the keys in these `slots`. A slot is a block times its height, plus the offset."""
    heads, latent = out.shape
    height, size = cache.shape[-2:]
    keys = len(slots)
    keys_at = np.empty(keys, np.int64)
    scales_at = np.empty(keys, np.int64)
    for key in range(keys):
        slot = np.int64(slots[key])
        keys_at[key] = slot * size
        scales_at[key] = (slot // height * height + block_size) * size // 4 + slot % height
    weights = np.empty(keys, np.float32)
    ones = np.ones(keys, np.float32)
    sums = np.empty(latent, np.float32)
    for head in range(heads):
        top = np.float32(-np.inf)
        for key in range(keys):
            content = dot(queries, head * size, cache, keys_at[key], latent)
            place = dot(queries, head * size + latent, cache, keys_at[key] + latent, size - latent)
            if scales.size:
                content *= scales[scales_at[key]]
                place *= scales[scales_at[key] + block_size]
            weights[key] = (content + place) * scale
            top = max(top, weights[key])
        for key in range(keys):
            put(weights, key, exp(get(weights, key) - top))
        mass = dot(weights, 0, ones, 0, keys)
        for key in range(keys if scales.size else 0):
            weights[key] *= scales[scales_at[key]]
        weigh(weights, keys_at, cache, 0, sums)
        for i in range(latent):
            put(out, head * latent + i, sums[i] / mass)


@compiled
def _share(
    queries: np.ndarray,
    cache: np.ndarray,
    scales: np.ndarray,
    positions: np.ndarray,
    tables: np.ndarray,
    words: np.ndarray,
    out: np.ndarray,
    block_size: int,
    scale: np.float32,
    chosen: np.ndarray | None,
    thread: int,
    threads: int,
) -> None:
    heads = out.shape[1]
    height = cache.shape[-2]
    for row, position in enumerate(positions):
        if position < 0:
            continue
        if chosen is None:
            slots = np.empty(position + 1, np.int32)
            for key in range(position + 1):
                slots[key] = words[tables[row] + key // block_size] * height + key % block_size
        else:
            slots = chosen[row, : position + 1]
        turn = (thread + row) % threads
        first = turn * heads // threads
        stop = (turn + 1) * heads // threads
        _attend(queries[row, first:stop], cache, scales, slots, out[row, first:stop], block_size, scale)


@compiled_parallel
def attention(
    queries: np.ndarray,
    cache: np.ndarray,
    scales: np.ndarray,
    positions: np.ndarray,
    tables: np.ndarray,
    words: np.ndarray,
    out: np.ndarray,
    block_size: int,
    scale: np.float32,
    threads: int,
    chosen: np.ndarray | None = None,
) -> None:
    """`scales` is a quantised cache read as flat float32, and else empty. `chosen` is as in `SparseKernels`."""
    for index in prange(threads):
        thread = np.int64(index)
        _share(queries, cache, scales, positions, tables, words, out, block_size, scale, chosen, thread, threads)
