"""The CPU's kernels for an image encoder.

In attention each lane is a query, so K and V are read as they lie, and a head may have any size.
"""

import math

import numpy as np
from numba import prange

from batonserve.kernels.cpu.lanes import LANES, compiled, compiled_parallel, dot, exp, fma, get, load, put, splat, store
from batonserve.kernels.cpu.rowwise import exact_gelu
from batonserve.kernels.tensor import Tensor
from batonserve.kernels.vision import Activation, VisionKernels

_KEYS = 96
"""Taken at a time: their K and V stay in the first-level cache while every query passes by."""
_TANH = 2 * math.sqrt(2 / math.pi)
_SIGMOIDS = {"tanh": (_TANH, 0.044715 * _TANH), "quick": (1.702, 0.0)}
"""Both approximations are `x * sigmoid(a * x + b * x ** 3)`."""


class CpuVision(VisionKernels):
    turn = 3 * 10**9
    rows = 384
    granule = LANES

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def shade(self, patches: Tensor, shades: Tensor, out: Tensor) -> None:
        by_channel = len(out), 3, -1
        out.array.reshape(by_channel)[...] = shades.array[np.arange(3)[:, None], patches.array.reshape(by_channel)]

    def add_rows(self, table: Tensor, indices: Tensor, weights: Tensor | None, out: Tensor) -> None:
        shares = np.ones(indices.shape, np.float32) if weights is None else weights.array
        _add_rows(table.array, indices.array, shares, out.array)

    def layer_norm(
        self, residual: Tensor, update: Tensor | None, gain: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None:
        added = residual.array[:0] if update is None else update.array
        _layer_norm(residual.array, added, gain.array, bias.array, epsilon, out.array)

    def activate(self, x: Tensor, kind: Activation) -> None:
        if kind == "erf":
            exact_gelu(x.array)
        else:
            _sigmoid_gate(x.array, *map(np.float32, _SIGMOIDS[kind]))

    def rotate(self, qkv: Tensor, rotations: Tensor, heads: int) -> None:
        _rotate(qkv.array, rotations.array, heads)

    def attention(self, qkv: Tensor, first: int, heads: int, out: Tensor) -> None:
        _attention(qkv.array, first, heads, out.array, self._threads)


@compiled
def _add_rows(table: np.ndarray, indices: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    rows, width = out.shape
    for row in range(rows):
        for i in range(width if indices[row, 0] >= 0 else 0):
            total = get(out, row * width + i)
            for term in range(indices.shape[1]):
                total += weights[row, term] * get(table, indices[row, term] * width + i)
            put(out, row * width + i, total)


@compiled
def _layer_norm(
    residual: np.ndarray, update: np.ndarray, gain: np.ndarray, bias: np.ndarray, epsilon: float, out: np.ndarray
) -> None:
    rows, width = residual.shape
    ones, centred = np.ones(width, np.float32), np.empty(width, np.float32)
    for row in range(rows):
        at = row * width
        for i in range(width if update.size else 0):
            put(residual, at + i, get(residual, at + i) + get(update, at + i))
        mean = dot(residual, at, ones, 0, width) / np.float32(width)
        for i in range(width):
            put(centred, i, get(residual, at + i) - mean)
        scale = np.float32(1 / math.sqrt(dot(centred, 0, centred, 0, width) / width + epsilon))
        for i in range(width):
            put(out, at + i, get(centred, i) * scale * get(gain, i) + get(bias, i))


@compiled
def _sigmoid_gate(x: np.ndarray, linear: np.float32, cubic: np.float32) -> None:
    for i in range(x.size):
        value = get(x, i)
        put(x, i, value / (np.float32(1) + exp(-value * (linear + cubic * value * value))))


@compiled
def _rotate(qkv: np.ndarray, rotations: np.ndarray, heads: int) -> None:
    size = rotations.shape[1]
    half = size // 2
    for row in range(len(qkv)):
        for head in range(2 * heads):
            at = row * qkv.shape[1] + head * size
            for i in range(half):
                cos, sin = get(rotations, row * size + i), get(rotations, row * size + half + i)
                low, high = get(qkv, at + i), get(qkv, at + half + i)
                put(qkv, at + i, low * cos - high * sin)
                put(qkv, at + half + i, high * cos + low * sin)


@compiled
def _add_product(x: np.ndarray, step: int, stride: int, depth: int, lanes: np.ndarray, sums: np.ndarray) -> None:
    """`sums[i] += x[i * step + k * stride] * lanes[k]` for each `k` in turn, six rows of `sums` at a time."""
    for row in range(0, len(sums), 6):
        to = row * LANES
        s0, s1, s2 = load(sums, to), load(sums, to + LANES), load(sums, to + 2 * LANES)
        s3, s4, s5 = load(sums, to + 3 * LANES), load(sums, to + 4 * LANES), load(sums, to + 5 * LANES)
        for k in range(depth):
            at, factor = row * step + k * stride, load(lanes, k * LANES)
            s0 = fma(splat(get(x, at)), factor, s0)
            s1 = fma(splat(get(x, at + step)), factor, s1)
            s2 = fma(splat(get(x, at + 2 * step)), factor, s2)
            s3 = fma(splat(get(x, at + 3 * step)), factor, s3)
            s4 = fma(splat(get(x, at + 4 * step)), factor, s4)
            s5 = fma(splat(get(x, at + 5 * step)), factor, s5)
        store(sums, to, s0)
        store(sums, to + LANES, s1)
        store(sums, to + 2 * LANES, s2)
        store(sums, to + 3 * LANES, s3)
        store(sums, to + 4 * LANES, s4)
        store(sums, to + 5 * LANES, s5)


@compiled
def _weigh(scores: np.ndarray, keys: int, tops: np.ndarray, fades: np.ndarray, sums: np.ndarray) -> None:
    """Turn scores into weights under each lane's greatest so far, and bring the earlier sums under it too."""
    for lane in range(LANES):
        put(fades, lane, get(tops, lane))
    for key in range(keys):
        for lane in range(LANES):
            put(tops, lane, max(get(tops, lane), get(scores, key * LANES + lane)))
    for lane in range(LANES):
        put(fades, lane, exp(get(fades, lane) - get(tops, lane)))
    top, fade = load(tops, 0), load(fades, 0)
    for key in range(keys):
        store(scores, key * LANES, fma(top, splat(-1), load(scores, key * LANES)))
    for i in range(keys * LANES):
        # Weights far below any that counts would make subnormal products, which are slow.
        put(scores, i, exp(max(get(scores, i), np.float32(-60))))
    for row in range(len(sums)):
        store(sums, row * LANES, fma(load(sums, row * LANES), fade, splat(0)))


@compiled
def _attend(qkv: np.ndarray, first: int, head: int, size: int, out: np.ndarray) -> None:
    """V gets a further column of ones, whose weighted sum is the softmax's denominator."""
    (rows, hidden), scale = out.shape, np.float32(size**-0.5)
    groups, padded = -(-rows // LANES), (size + 6) // 6 * 6
    queries, sums = np.zeros((groups, size, LANES), np.float32), np.zeros((groups, padded, LANES), np.float32)
    tops, fades = np.full((groups, LANES), -np.inf, np.float32), np.empty(LANES, np.float32)
    keys, values = np.zeros((_KEYS, size), np.float32), np.ones((_KEYS, padded), np.float32)
    scores = np.empty((_KEYS, LANES), np.float32)
    for row in range(rows):
        for i in range(size):
            queries[row // LANES, i, row % LANES] = get(qkv, (first + row) * 3 * hidden + head * size + i) * scale
    for start in range(0, len(qkv), _KEYS):
        count = min(_KEYS, len(qkv) - start)
        for key in range(count):
            at = ((start + key) * 3 + 1) * hidden + head * size
            for i in range(size):
                put(keys, key * size + i, get(qkv, at + i))
                put(values, key * padded + i, get(qkv, at + hidden + i))
        for group in range(groups):
            for key in range(_KEYS):
                store(scores, key * LANES, splat(0))
            _add_product(keys, size, np.int64(1), size, queries[group], scores)
            _weigh(scores, count, tops[group], fades, sums[group])
            _add_product(values, np.int64(1), padded, count, scores, sums[group])
    for row in range(rows):
        group, lane = row // LANES, row % LANES
        for i in range(size):
            put(out, row * hidden + head * size + i, sums[group, i, lane] / sums[group, size, lane])


@compiled_parallel
def _attention(qkv: np.ndarray, first: int, heads: int, out: np.ndarray, threads: int) -> None:
    for thread in prange(threads):
        for head in range(np.int64(thread), heads, threads):
            _attend(qkv, first, head, out.shape[1] // heads, out)
