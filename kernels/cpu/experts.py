"""The CPU kernels of a mixture-of-experts layer."""

import numpy as np
from numba import prange

from batonserve.kernels.cpu.lanes import compiled, compiled_parallel, exp, fma, get, put
from batonserve.kernels.cpu.matmul import product_share
from batonserve.kernels.experts import EMPTY


@compiled
def _keep_best_groups(scores: np.ndarray, groups: int, kept: int, judged_by: int) -> None:
    size = len(scores) // groups
    merits = np.empty(groups, np.float32)
    for group in range(groups):
        best = second = np.float32(-np.inf)
        for score in scores[group * size : (group + 1) * size]:
            best, second = max(best, score), max(second, min(best, score))
        merits[group] = best + second if judged_by == 2 else best
    for group in range(groups):
        ahead = 0
        for other in range(groups):
            ahead += merits[other] > merits[group] or (merits[other] == merits[group] and other < group)
        for expert in range(group * size, (group + 1) * size if ahead >= kept else 0):
            scores[expert] = -np.inf


@compiled
def route(
    logits: np.ndarray,
    bias: np.ndarray,
    scales: np.ndarray,
    positions: np.ndarray,
    experts: int,
    top_k: int,
    floor: float,
    gated: bool,
    sigmoid: bool,
    limit: tuple[int, int, int],
    choices: np.ndarray,
    weights: np.ndarray,
) -> None:
    """`bias`, `scales` and `positions` are empty where there are none, and `floor` is negative."""
    one = np.float32(1)
    shares, scores = np.empty(experts, np.float32), np.empty(experts, np.float32)
    for row in range(len(logits)):
        shares[:] = 0
        for column in range(logits.shape[1] - gated):
            shares[column % experts] += logits[row, column]
        peak, mass = shares.max(), np.float32(0)
        for expert in range(experts):
            shares[expert] = one / (one + exp(-shares[expert])) if sigmoid else exp(shares[expert] - peak)
            mass += shares[expert]
        for expert in range(experts):
            shares[expert] /= one if sigmoid else mass
            score = shares[expert] + bias[expert] if bias.size else shares[expert]
            scores[expert] = score if score > -1e30 else -1e30
        if limit[0] > 1:
            _keep_best_groups(scores, *limit)
        mass = np.float32(0)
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
            if slot < top_k and scales.size:
                weights[row, slot] *= scales[choices[row, slot]]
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
def grouped_linear(
    x: np.ndarray, panels: np.ndarray, bias: np.ndarray, counts: np.ndarray, out: np.ndarray, threads: int
) -> None:
    """`x` is float32, and has each expert's rows in turn. `bias` has a row for each expert, which may be empty."""
    pairs, ends = panels.shape[1] // 2, np.cumsum(counts)
    for thread in prange(threads):
        first, stop = np.int64(thread * pairs // threads), np.int64((thread + 1) * pairs // threads)
        for expert in range(len(counts)):
            start, end = ends[expert] - counts[expert], ends[expert]
            if start < end:
                product_share(x[start:end], panels[expert][2 * first : 2 * stop], bias[expert], out[start:end], first)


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
    """`choices` are bytes, and `cache` is [blocks, heads, block_size, as many bytes as a row has]."""
    live = positions >= 0
    block, offset = np.divmod(positions[live], cache.shape[2])
    cache[words[tables[live] + block], :, offset] = choices[live, None]
