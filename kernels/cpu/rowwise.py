"""The CPU kernels that treat each row alone: RMSNorm, SwiGLU, and RoPE with the cache write."""

import numpy as np

from batonserve.kernels.cpu.lanes import compiled, dot, exp, get, put


@compiled
def _inverse_rms(x: np.ndarray, at: int, size: int, epsilon: float) -> np.float32:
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
) -> None:
    """`update` has no rows where there is nothing to add."""
    width = residual.shape[1]
    for i in range(update.size):
        put(residual, i, get(residual, i) + np.float32(share) * get(update, i))
    x, ones = np.empty(width, np.float32), np.ones(width, np.float32)
    for at in range(0, residual.size, width):
        mean = dot(residual, at, ones, 0, width) / np.float32(width) if centred else np.float32(0)
        for i in range(width):
            x[i] = get(residual, at + i) - mean
        scale = _inverse_rms(x, 0, width, epsilon)
        for i in range(width):
            put(out, at + i, x[i] * scale * get(gain, i))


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
) -> None:
    """`gains` has no rows where heads are not normalised. A `cache` without blocks only gives the shape.

    `rotations` has each row's own.
    """
    _, _, kv_heads, block_size, size = cache.shape
    width, half = qkv.shape[1], size // 2
    heads = width // size - 2 * kv_heads
    for row, position in enumerate(positions):
        if position < 0:
            continue
        block = words[tables[row] + position // block_size]
        for head in range(heads + 2 * kv_heads):
            at = row * width + head * size
            if head < heads + kv_heads:
                scale = _inverse_rms(qkv, at, size, epsilon) if gains.size else np.float32(1)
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
