"""Latent attention on the CPU. A key is [latent | the part that turns], and its latent is also its value."""

import numpy as np
from numba import prange

from batonserve.kernels.cpu.attention import weigh
from batonserve.kernels.cpu.lanes import compiled, compiled_parallel, dot, exp, get, put
from batonserve.kernels.cpu.packed import round_run
from batonserve.kernels.cpu.rowwise import inverse_rms


@compiled
def _turn(source: np.ndarray, at: int, rotation: np.ndarray, target: np.ndarray, to: int) -> None:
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
        _turn(compressed, at + latent, rotations[row], compressed, at + latent)
        for head in range(row * heads, (row + 1) * heads):
            _turn(projected, (head + 1) * projected.shape[2] - turning, rotations[row], queries, head * size + latent)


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
    thread: int,
    threads: int,
) -> None:
    _, heads, latent = out.shape
    height, size = cache.shape[-2:]
    longest = positions.max() + 1
    slots, scale_slots = np.empty(longest, np.int64), np.empty(longest, np.int64)
    weights, ones = np.empty(longest, np.float32), np.ones(longest, np.float32)
    sums = np.empty(latent, np.float32)
    for row, position in enumerate(positions):
        keys = position + 1
        for key in range(keys):
            block_at = np.int64(words[tables[row] + key // block_size]) * height * size
            slots[key] = block_at + key % block_size * size
            scale_slots[key] = (block_at + block_size * size) // 4 + key % block_size
        turn = (thread + row) % threads
        for head in range(turn * heads // threads, (turn + 1) * heads // threads if keys else 0):
            query_at = (row * heads + head) * size
            top = np.float32(-np.inf)
            for key in range(keys):
                content = dot(queries, query_at, cache, slots[key], latent)
                place = dot(queries, query_at + latent, cache, slots[key] + latent, size - latent)
                if scales.size:
                    content *= scales[scale_slots[key]]
                    place *= scales[scale_slots[key] + block_size]
                weights[key] = (content + place) * scale
                top = max(top, weights[key])
            for key in range(keys):
                put(weights, key, exp(get(weights, key) - top))
            mass = dot(weights, 0, ones, 0, keys)
            for key in range(keys if scales.size else 0):
                weights[key] *= scales[scale_slots[key]]
            weigh(weights, slots[:keys], cache, 0, sums)
            for i in range(latent):
                put(out, (row * heads + head) * latent + i, sums[i] / mass)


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
) -> None:
    """`scales` is a quantised cache read as flat float32, and else empty."""
    for thread in prange(threads):
        _share(queries, cache, scales, positions, tables, words, out, block_size, scale, np.int64(thread), threads)
