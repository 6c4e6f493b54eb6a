"""Quantised products and the quantised cache on the CPU.

Weights stay packed, and two panels at a time are unpacked for the usual product. Activations are rounded as on a GPU,
and then multiplied as float32.
"""

import numpy as np
from numba import prange

from batonserve.kernels.cpu.lanes import LANES, compiled, compiled_parallel, field, fma, get, load, splat, store
from batonserve.kernels.cpu.matmul import product_share
from batonserve.kernels.packing import GREATEST, QUAD_MASK, QUAD_SHIFTS, QUAD_ZERO, SPAN
from batonserve.kernels.small_floats import E2M1

_INT8, _FLOAT8 = GREATEST["int8"], GREATEST["float8"]


@compiled
def _float8(value: np.float32) -> int:
    """The bits of the nearest float8, for a value in its range."""
    size = np.float32(abs(value))
    if size < 2.0**-6:
        code = int(np.rint(size * 512))
    else:
        bits = int(np.float32(size).view(np.int32))
        code = min((bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3), 0x7E)
    return code + 0x80 if value < 0 else code


@compiled
def round_run(values: np.ndarray, codes: np.ndarray, is_float: bool) -> np.float32:
    """Fill `codes`, which are bytes, and give their scale. Codes cannot hold NaN, so the scale does."""
    peak = np.float32(1e-30)
    for value in values:
        peak = np.maximum(peak, abs(value))
    scale = peak / np.float32(_FLOAT8 if is_float else _INT8)
    for i, value in enumerate(values):
        codes[i] = _float8(value / scale) if is_float else np.int64(np.floor(value / scale + np.float32(0.5)))
    return scale


@compiled
def rotate(x: np.ndarray) -> None:
    """The orthonormal Hadamard transform of each span of a float32 vector, in place."""
    step = 1
    while step < SPAN:
        for start in range(0, len(x), 2 * step):
            for i in range(start, start + step):
                x[i], x[i + step] = x[i] + x[i + step], x[i] - x[i + step]
        step *= 2
    for i in range(len(x)):
        x[i] *= np.float32(SPAN**-0.5)


@compiled
def round_in_place(x: np.ndarray, is_float: bool) -> None:
    """Each row of `x` has a scale of its own."""
    codes = np.empty(x.shape[1], np.uint8)
    whole = codes.view(np.int8)
    for row in x:
        scale = round_run(row, codes, is_float)
        for i in range(len(row)):
            row[i] = (get(codes, i) if is_float else get(whole, i)) * scale


@compiled
def _unpack(
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    lines: np.ndarray,
    is_float: bool,
    group: int,
    out: np.ndarray,
) -> None:
    """One panel. `zeros` and `lines` are empty where there are none."""
    inputs, signed, nothing = len(out), codes.view(np.int8), splat(0)
    for first in range(0, inputs, group):
        scale, stop = load(scales, first // group * LANES), min(first + group, inputs)
        zero = load(zeros, first // group * LANES) if zeros.size else splat(QUAD_ZERO if lines.size else 0)
        base = fma(fma(zero, scale, nothing), splat(-1), nothing)
        if lines.size:
            slope, offset = load(lines, 0), load(lines, LANES)
            for k in range(first, stop, 4):
                word = fma(splat(1), fma(field(load(signed, k // 4 * LANES), 0, 255), slope, offset), splat(0.5))
                for i, shift in enumerate(QUAD_SHIFTS):
                    store(out, (k + i) * LANES, fma(field(word, shift, QUAD_MASK), scale, base))
        elif len(codes) < inputs and is_float:
            for k in range(first, stop):
                pairs, shift = codes[(k >> 7 << 6) + (k & 63)], k >> 4 & 4
                for lane in range(LANES):
                    out[k, lane] = E2M1[pairs[lane] >> shift & 15] * scales[first // group, lane]
        elif len(codes) < inputs:
            for k in range(first, stop):
                pair = load(signed, ((k >> 7 << 6) + (k & 63)) * LANES)
                store(out, k * LANES, fma(field(pair, k >> 4 & 4, 15), scale, base))
        elif is_float:
            for k in range(first, stop):
                store(out, k * LANES, fma(load(codes, k * LANES), scale, base))
        else:
            for k in range(first, stop):
                store(out, k * LANES, fma(load(signed, k * LANES), scale, base))


@compiled
def _share(
    x: np.ndarray, weight: tuple, is_float: bool, group: int, counts: np.ndarray, out: np.ndarray, first: int, stop: int
) -> None:
    codes, scales, zeros, lines, bias = weight
    panels, end = np.empty((2, x.shape[1], LANES), np.float32), 0
    for expert, count in enumerate(counts):
        start, end = end, end + count
        for pair in range(first, stop if count else first):
            for half in range(2):
                at = expert, 2 * pair + half
                _unpack(codes[at], scales[at], zeros[at], lines[at], is_float, group, panels[half])
            product_share(x[start:end], panels, bias[expert], out[start:end], pair)


@compiled_parallel
def linear(
    x: np.ndarray, weight: tuple, is_float: bool, group: int, counts: np.ndarray, out: np.ndarray, threads: int
) -> None:
    """`x` is float32, and has each expert's rows in turn. The weight's arrays start with an axis of experts."""
    codes, scales, zeros, lines, bias = weight
    pairs = codes.shape[1] // 2
    for thread in prange(threads):
        first, stop = np.int64(thread * pairs // threads), np.int64((thread + 1) * pairs // threads)
        _share(x, (codes, scales, zeros, lines, bias), is_float, group, counts, out, first, stop)


@compiled
def store_codes(
    heads: np.ndarray,
    positions: np.ndarray,
    tables: np.ndarray,
    words: np.ndarray,
    cache: np.ndarray,
    block_size: int,
    is_float: bool,
) -> None:
    """`heads` is float32, [rows, K's and V's heads, size], and `cache` bytes, [blocks, those heads, a head's bytes]."""
    size = heads.shape[2]
    for row, position in enumerate(positions):
        if position >= 0:
            block, offset = words[tables[row] + position // block_size], position % block_size
            for head in range(heads.shape[1]):
                stored = cache[block, head]
                scale = round_run(heads[row, head], stored[offset * size : (offset + 1) * size], is_float)
                stored[block_size * size :].view(np.float32)[offset] = scale
