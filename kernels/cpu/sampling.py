"""Keyed sampling on the CPU, and the seeded normal values of dummy weights."""

import numpy as np

from batonserve.kernels import draws
from batonserve.kernels.cpu.lanes import compiled, exp, get, put

_HOPELESS = 27.0
"""The noise spans less than this, so a token this far below the best never wins."""


@compiled
def _mix(x: int) -> int:
    x &= 0xFFFFFFFF
    x = (x ^ x >> 16) * draws.MIX_FIRST & 0xFFFFFFFF
    x = (x ^ x >> 13) * draws.MIX_SECOND & 0xFFFFFFFF
    return x ^ x >> 16


@compiled
def _uniform(counter: int, first: int, second: int) -> float:
    return min((_mix(_mix(counter + first) ^ second) + 0.5) / 2**32, 1 - 2.0**-24)


@compiled
def _race(x: np.ndarray, floor: float, heat: float, first: int, second: int) -> int:
    """The token at or above `floor` with the best noisy score."""
    winner, best = 0, -np.inf
    for token, logit in enumerate(x):
        if logit >= floor:
            score = logit / heat - np.log(-np.log1p(-_uniform(token, first, second)))
            if score > best:
                winner, best = token, score
    return winner


@compiled
def mass_from(x: np.ndarray, floor: float, top: float, heat: float) -> float:
    mass = 0.0
    for logit in x:
        if logit >= floor:
            mass += exp(np.float32((logit - top) / heat))
    return mass


@compiled
def count_likelier(x: np.ndarray, token: int) -> int:
    """How many tokens come before this one."""
    count = 0
    for other, logit in enumerate(x):
        count += logit > x[token] or (logit == x[token] and other < token)
    return count


@compiled
def kth_largest(x: np.ndarray, k: int) -> float:
    """Keep the `k` largest in a heap whose root is the least of them."""
    heap = np.full(k, -np.inf, np.float32)
    for logit in x:
        if logit > heap[0]:
            at, child = 0, 1
            while child < k:
                child += child + 1 < k and heap[child + 1] < heap[child]
                if heap[child] >= logit:
                    break
                heap[at], at, child = heap[child], child, 2 * child + 1
            heap[at] = logit
    return heap[0]


@compiled
def _draw(x: np.ndarray, top: float, words: np.ndarray, position: int) -> int:
    reals = words.view(np.float32)
    heat, top_k, top_p = np.float64(reals[draws.TEMPERATURE]), words[draws.TOP_K], reals[draws.TOP_P]
    first = _mix(words[draws.KEY_LOW] + _mix(position))
    second = _mix(words[draws.KEY_HIGH] ^ first)
    kth = kth_largest(x, top_k) if 0 < top_k < len(x) else -np.inf
    token = _race(x, max(kth, top + heat * max(np.log(reals[draws.MIN_P]), -_HOPELESS)), heat, first, second)
    if top_p < 1:
        # A winner outside the nucleus rules out all that are no likelier, so the race is run again above it.
        nucleus = top_p * mass_from(x, kth, top, heat)
        while x[token] < top:
            floor = np.nextafter(np.float64(x[token]), np.inf)
            if mass_from(x, floor, top, heat) < nucleus:
                break
            token = _race(x, floor, heat, first, second)
    return token


@compiled
def sample(logits: np.ndarray, options: np.ndarray, positions: np.ndarray, results: np.ndarray) -> None:
    vocabulary = logits.shape[1]
    x = np.empty(vocabulary, np.float32)
    for row, words in enumerate(options):
        finite = True
        for i in range(vocabulary):
            logit = get(logits, row * vocabulary + i)
            x[i] = -np.inf if np.isnan(logit) else logit
            finite &= abs(logit) < np.inf
        results[row, draws.NOT_FINITE] = not finite
        token = np.argmax(x)
        top = np.float64(x[token])
        if words.view(np.float32)[draws.TEMPERATURE] > 0:
            token = _draw(x, top, words, np.int64(positions[row]))
        given = np.int64(words[draws.GIVEN])
        if given:
            token = given - 1 if given > 0 else np.int64(results[-1 - given, draws.TOKEN])
        results[row, draws.TOKEN] = token
        if words[draws.LOGPROBS] >= 0:
            reals, shift = results[row].view(np.float32), top + np.log(mass_from(x, -np.inf, top, 1.0))
            reals[draws.LOGPROB] = x[token] - shift
            results[row, draws.RANK] = 1 + count_likelier(x, token)
            for rank in range(words[draws.LOGPROBS]):
                best = np.argmax(x)
                results[row, draws.TOP_TOKENS + rank], reals[draws.TOP_LOGPROBS + rank] = best, x[best] - shift
                x[best] = -np.inf


@compiled
def normal(out: np.ndarray, key: int, deviation: float) -> None:
    first, second = _mix(key), _mix(key + 1)
    for i in range(out.size):
        radius = np.sqrt(-2 * np.log(_uniform(i, first, second)))
        put(out, i, deviation * radius * np.cos(2 * np.pi * _uniform(i, second, first)))
