"""The CPU's matrix product. Each output is one chain of fused multiply-adds, up K, however the rows are grouped.

Weights are stored in panels of `LANES` outputs, [outputs / LANES, inputs, LANES], so that a panel streams from memory.
"""

import numpy as np
from numba import prange

from batonserve.kernels.cpu.lanes import LANES, compiled, compiled_parallel, fma, get, load, put, splat, store

_ROW_GROUP = 96
"""Rows that stay in the second-level cache while every panel passes by."""


def to_panels(weight: np.ndarray) -> np.ndarray:
    """Lay out a weight. float32 values that are all bfloat16 values are stored as such: half the bytes, same sums."""
    if weight.dtype == np.float32 and not weight.view(np.uint16)[..., ::2].any():
        weight = weight.view(np.uint16)[..., 1::2]
    return in_panels(weight)


def in_panels(weight: np.ndarray) -> np.ndarray:
    *experts, outputs, inputs = weight.shape
    if padding := -outputs % (2 * LANES):
        weight = np.pad(weight, [*[(0, 0)] * len(experts), (0, padding), (0, 0)])
    return np.ascontiguousarray(weight.reshape(*experts, (outputs + padding) // LANES, LANES, inputs).swapaxes(-1, -2))


@compiled
def _six_rows(x: np.ndarray, row: int, panels: np.ndarray, panel: int, sums: np.ndarray, at: int) -> None:
    """Six rows by one panel, which fills AVX2's registers. Rows past the end repeat the last one."""
    inputs, last = x.shape[1], len(x) - 1
    r0, r1, r2 = row * inputs, min(row + 1, last) * inputs, min(row + 2, last) * inputs
    r3, r4, r5 = min(row + 3, last) * inputs, min(row + 4, last) * inputs, min(row + 5, last) * inputs
    s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
    for k in range(inputs):
        weights = load(panels, (panel * inputs + k) * LANES)
        s0 = fma(splat(get(x, r0 + k)), weights, s0)
        s1 = fma(splat(get(x, r1 + k)), weights, s1)
        s2 = fma(splat(get(x, r2 + k)), weights, s2)
        s3 = fma(splat(get(x, r3 + k)), weights, s3)
        s4 = fma(splat(get(x, r4 + k)), weights, s4)
        s5 = fma(splat(get(x, r5 + k)), weights, s5)
    store(sums, at, s0)
    store(sums, at + 2 * LANES, s1)
    store(sums, at + 4 * LANES, s2)
    store(sums, at + 6 * LANES, s3)
    store(sums, at + 8 * LANES, s4)
    store(sums, at + 10 * LANES, s5)


@compiled
def _one_row(x: np.ndarray, row: int, panels: np.ndarray, panel: int, sums: np.ndarray) -> None:
    """One row by two panels, so that two chains hide each other's latency."""
    inputs = x.shape[1]
    left = right = splat(0)
    for k in range(inputs):
        value = splat(get(x, row * inputs + k))
        left = fma(value, load(panels, (panel * inputs + k) * LANES), left)
        right = fma(value, load(panels, ((panel + 1) * inputs + k) * LANES), right)
    store(sums, 0, left)
    store(sums, LANES, right)


@compiled
def product_share(x: np.ndarray, panels: np.ndarray, bias: np.ndarray, out: np.ndarray, first: int) -> None:
    """Compute the outputs of some pairs of panels, which are the matrix's from its pair `first` on."""
    rows, outputs = out.shape
    sums = np.empty(12 * LANES, np.float32)
    for group in range(0, rows, _ROW_GROUP):
        end = min(group + _ROW_GROUP, rows)
        for pair in range(len(panels) // 2):
            column, row = (first + pair) * 2 * LANES, group
            while row < end:
                done = min(6, end - row) if end - row > 2 else 1
                if done == 1:
                    _one_row(x, row, panels, 2 * pair, sums)
                else:
                    _six_rows(x, row, panels, 2 * pair, sums, 0)
                    _six_rows(x, row, panels, 2 * pair + 1, sums, LANES)
                for i in range(done):
                    for j in range(min(2 * LANES, outputs - column)):
                        value = get(sums, i * 2 * LANES + j)
                        if bias.size:
                            value += get(bias, column + j)
                        put(out, (row + i) * outputs + column + j, value)
                row += done


@compiled_parallel
def linear(x: np.ndarray, panels: np.ndarray, bias: np.ndarray, out: np.ndarray, threads: int) -> None:
    """`x` is float32, and `bias` is empty where there is none."""
    pairs = len(panels) // 2
    for thread in prange(threads):
        first, stop = np.int64(thread * pairs // threads), np.int64((thread + 1) * pairs // threads)
        product_share(x, panels[2 * first : 2 * stop], bias, out, first)


@compiled
def embed(tokens: np.ndarray, drawn: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    width = out.shape[1]
    for row in range(len(tokens)):
        token = tokens[row] if tokens[row] >= 0 else drawn[-1 - tokens[row], 0]
        at = token // LANES * width * LANES + token % LANES
        for i in range(width):
            put(out, row * width + i, get(panels, at + i * LANES))
