"""The CPU kernels that treat each row alone: norms, activations, and RoPE with the cache write."""

import math

import numpy as np

from batonserve.kernels.cpu.lanes import compiled, dot, exp, get, put


@compiled
def inverse_rms(x: np.ndarray, at: int, size: int, epsilon: float) -> np.float32:
    return np.float32(1) / np.sqrt(dot(x, at, x, at, size) / np.float32(size) + np.float32(epsilon))


@compiled
def add_norm(
    residual: np.ndarray,
    update: np.ndarray,
    gain: np.ndarray,
    epsilon: float,
    out: np.ndarray,
    share: float,
    centred: bool,
    sum_scale: float,
    bias: np.ndarray,
) -> None:
    """`update` has no rows where there is nothing to add, and `bias` is empty where there is none."""
    width = residual.shape[1]
    for i in range(update.size):
        put(residual, i, (get(residual, i) + np.float32(share) * get(update, i)) * np.float32(sum_scale))
    x, ones = np.empty(width, np.float32), np.ones(width, np.float32)
    for at in range(0, residual.size, width):
        mean = dot(residual, at, ones, 0, width) / np.float32(width) if centred else np.float32(0)
        for i in range(width):
            x[i] = get(residual, at + i) - mean
        scale = inverse_rms(x, 0, width, epsilon)
        for i in range(width):
            value = x[i] * scale * get(gain, i)
            put(out, at + i, value + get(bias, i) if bias.size else value)


@compiled
def norm_heads(rows: np.ndarray, gains: np.ndarray, epsilon: float, centred: bool) -> None:
    heads, size = gains.shape
    x, ones = np.empty(size, np.float32), np.ones(size, np.float32)
    for row in range(len(rows)):
        for head in range(heads):
            at = row * rows.shape[1] + head * size
            mean = dot(rows, at, ones, 0, size) / np.float32(size) if centred else np.float32(0)
            for i in range(size):
                x[i] = get(rows, at + i) - mean
            scale = inverse_rms(x, 0, size, epsilon)
            for i in range(size):
                put(rows, at + i, x[i] * scale * get(gains, head * size + i))


@compiled
def swiglu(gate_up: np.ndarray, out: np.ndarray, gelu: bool) -> None:
    """GELU's tanh form is SiLU with a cubic inside the sigmoid."""
    rows, width = out.shape
    for row in range(rows):
        for i in range(width):
            gate, up = get(gate_up, 2 * row * width + i), get(gate_up, (2 * row + 1) * width + i)
            inner = gate * (np.float32(1.5957691216) + np.float32(0.0713548163) * gate * gate) if gelu else gate
            put(out, row * width + i, gate / (np.float32(1) + exp(-inner)) * up)


@compiled
def _clipped(x: np.float32, low: np.float32, high: np.float32) -> np.float32:
    """Unlike `min` and `max`, this keeps NaN."""
    return high if x > high else low if x < low else x


@compiled
def clamped_swiglu(gate_up: np.ndarray, out: np.ndarray, limit: np.float32, alpha: np.float32) -> None:
    rows, width = out.shape
    one = np.float32(1)
    for row in range(rows):
        for i in range(width):
            gate = _clipped(get(gate_up, 2 * row * width + i), np.float32(-np.inf), limit)
            up = _clipped(get(gate_up, (2 * row + 1) * width + i), -limit, limit)
            put(out, row * width + i, gate / (one + exp(-alpha * gate)) * (up + one))


@compiled
def clip(x: np.ndarray, limit: np.float32) -> None:
    for i in range(x.size):
        put(x, i, _clipped(get(x, i), -limit, limit))


@compiled
def exact_gelu(x: np.ndarray) -> None:
    for i in range(x.size):
        value = get(x, i)
        put(x, i, value * 0.5 * (1 + math.erf(value * 0.5**0.5)))


@compiled
def squared_relu(x: np.ndarray) -> None:
    for i in range(x.size):
        value = _clipped(get(x, i), np.float32(0), np.float32(np.inf))
        put(x, i, value * value)


@compiled
def sigmoid_gate(x: np.ndarray, gates: np.ndarray, first: int) -> None:
    rows, width = x.shape
    for row in range(rows):
        for i in range(width):
            gate = get(gates, row * gates.shape[1] + first + i)
            put(x, row * width + i, get(x, row * width + i) / (np.float32(1) + exp(-gate)))


@compiled
def scale_by_position(x: np.ndarray, columns: int, scales: np.ndarray, positions: np.ndarray) -> None:
    for row, position in enumerate(positions):
        for i in range(row * x.shape[1], row * x.shape[1] + columns if position >= 0 else 0):
            put(x, i, get(x, i) * scales[position])


@compiled
def capped(x: np.float32, limit: np.float32) -> np.float32:
    return limit - (limit + limit) / (exp((x + x) / limit) + np.float32(1))


@compiled
def cap(x: np.ndarray, limit: float) -> None:
    for i in range(x.size):
        put(x, i, capped(get(x, i), np.float32(limit)))


@compiled
def rope_store(
    qkv: np.ndarray,
    gains: np.ndarray,
    epsilon: float,
    rotations: np.ndarray,
    positions: np.ndarray,
    tables: np.ndarray,
    words: np.ndarray,
    cache: np.ndarray,
    heads: int,
) -> None:
    """`gains` has no rows where heads are not normalised. A `cache` without blocks only gives the shape.

    `rotations` has each row's own. A row starts with so many `heads` of Q, and ends with K and V.
    """
    _, _, kv_heads, block_size, size = cache.shape
    width, half = qkv.shape[1], size // 2
    skipped = width - (heads + 2 * kv_heads) * size
    for row, position in enumerate(positions):
        if position < 0:
            continue
        block = words[tables[row] + position // block_size]
        for head in range(heads + 2 * kv_heads):
            at = row * width + head * size + (skipped if head >= heads else 0)
            if head < heads + kv_heads:
                scale = inverse_rms(qkv, at, size, epsilon) if gains.size else np.float32(1)
                gain_at = 0 if head < heads else size
                for i in range(half):
                    low, high = get(qkv, at + i), get(qkv, at + half + i)
                    if gains.size:
                        low, high = low * scale * get(gains, gain_at + i), high * scale * get(gains, gain_at + half + i)
                    cosine, sine = rotations[row, i], rotations[row, half + i]
                    put(qkv, at + i, low * cosine - high * sine)
                    put(qkv, at + half + i, high * cosine + low * sine)
            if head >= heads and len(cache):
                slot = ((block * 2 * kv_heads + head - heads) * block_size + position % block_size) * size
                for i in range(size):
                    put(cache, slot + i, get(qkv, at + i))
