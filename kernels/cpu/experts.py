"""The CPU kernels of a mixture-of-experts layer."""

import numpy as np
from numba import prange

from batonserve.kernels.cpu.lanes import compiled, compiled_parallel, exp, fma, get, put
from batonserve.kernels.cpu.matmul import product_share
from batonserve.kernels.experts import EMPTY


@compiled
def route(
    logits: np.ndarray,
    bias: np.ndarray,
    positions: np.ndarray,
    experts: int,
    top_k: int,
    floor: float,
    gated: bool,
    choices: np.ndarray,
    weights: np.ndarray,
) -> None:
    """`bias` and `positions` are empty where there are none, and `floor` is negative."""
    shares, scores = np.empty(experts, np.float32), np.empty(experts, np.float32)
    for row in range(len(logits)):
        shares[:] = 0
        for column in range(logits.shape[1] - gated):
            shares[column % experts] += logits[row, column]
        peak, mass = shares.max(), np.float32(0)
        for expert in range(experts):
            shares[expert] = exp(shares[expert] - peak)
            mass += shares[expert]
        for expert in range(experts):
            shares[expert] /= mass
            score = shares[expert] + bias[expert] if bias.size else shares[expert]
            scores[expert] = score if score > -1e30 else -1e30
        mass, one = np.float32(0), np.float32(1)
        common = one / (one + exp(-logits[row, -1])) if gated else one
        for slot in range(top_k):
            best = scores.argmax()
            choices[row, slot], weights[row, slot], scores[best] = best, shares[best], -np.inf
            mass += shares[best]
        for slot in range(choices.shape[1]):
            if slot >= top_k:
                choices[row, slot], weights[row, slot] = experts + slot - top_k, common
            elif floor >= 0:
                weights[row, slot] /= max(mass, np.float32(floor))
            if positions.size and positions[row] < 0:
                choices[row, slot] = EMPTY


@compiled
def group(choices: np.ndarray, first: int, stride: int, counts: np.ndarray, order: np.ndarray) -> None:
    counts[:] = 0
    for slot, expert in enumerate(choices):
        if expert != EMPTY and expert % stride == first:
            order[expert // stride, counts[expert // stride]] = slot
            counts[expert // stride] += 1


@compiled_parallel
def grouped_linear(x: np.ndarray, panels: np.ndarray, counts: np.ndarray, out: np.ndarray, threads: int) -> None:
    """`x` is float32, and has each expert's rows in turn."""
    pairs, ends, no_bias = panels.shape[1] // 2, np.cumsum(counts), np.empty(0, out.dtype)
    for thread in prange(threads):
        first, stop = np.int64(thread * pairs // threads), np.int64((thread + 1) * pairs // threads)
        for expert in range(len(counts)):
            start, end = ends[expert] - counts[expert], ends[expert]
            if start < end:
                product_share(x[start:end], panels[expert][2 * first : 2 * stop], no_bias, out[start:end], first)


@compiled
def combine(parts: np.ndarray, choices: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    (rows, slots), width = choices.shape, out.shape[1]
    sums = np.empty(width, np.float32)
    for row in range(rows):
        sums[:] = 0
        for slot in range(slots):
            if choices[row, slot] != EMPTY:
                at = ((choices[row, slot] % len(parts) * rows + row) * slots + slot) * width
                for i in range(width):
                    sums[i] = fma(weights[row, slot], get(parts, at + i), sums[i])
        for i in range(width):
            put(out, row * width + i, sums[i])


def store_choices(
    choices: np.ndarray, positions: np.ndarray, tables: np.ndarray, words: np.ndarray, cache: np.ndarray
) -> None:
    """`cache` is [blocks, heads, block_size, as many bytes as a row has choices]."""
    live = positions >= 0
    block, offset = np.divmod(positions[live], cache.shape[2])
    cache[words[tables[live] + block], :, offset] = choices[live, None]
