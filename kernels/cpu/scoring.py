"""The scores of `scores.py` on the CPU. The filters' sums are the draw's own, so both keep the same tokens."""

import bisect

import numpy as np

from batonserve.kernels import draws, scores
from batonserve.kernels.cpu.sampling import count_likelier, kth_largest, mass_from
from batonserve.kernels.tensor import convert


def score(logits: np.ndarray, options: np.ndarray, results: np.ndarray, requests: np.ndarray, out: np.ndarray) -> None:
    for (row, alternatives, processed, normalized), words in zip(requests.tolist(), out, strict=True):
        x = np.minimum(np.fmax(convert(logits[row], "float32"), -1e30), 1e30)  # NaN counts as -inf
        token = int(results[row, draws.TOKEN])
        top = float(x.max())
        floor = top - scores.BANNED_GAP
        heat = float(options[row].view(np.float32)[draws.TEMPERATURE]) if processed else 0.0
        if heat:
            floor = max(floor, _least_kept(x, top, heat, options[row]))
        if not options[row, draws.GIVEN]:
            floor = min(floor, float(x[token]))  # no rounding may drop a token that was drawn
        heat = heat or 1.0

        likeliest = _likeliest(x, alternatives)
        chosen = x[[token, *likeliest]].astype(np.float64)
        values = (chosen - top) / heat - np.log(mass_from(x, floor, top, heat)) if normalized else chosen / heat
        values[chosen < floor] = -np.inf
        words[draws.TOKEN] = token
        words[draws.RANK] = 1 + count_likelier(x, token)
        words[draws.TOP_TOKENS :][:alternatives] = likeliest
        reals = words.view(np.float32)
        reals[draws.LOGPROB] = values[0]
        reals[draws.TOP_LOGPROBS :][:alternatives] = values[1:]


def _least_kept(x: np.ndarray, top: float, heat: float, words: np.ndarray) -> float:
    """The logit below which top-k, top-p or min-p drops a token."""
    top_k = int(words[draws.TOP_K])
    top_p, min_p = words.view(np.float32)[[draws.TOP_P, draws.MIN_P]]
    floor = float(kth_largest(x, top_k)) if 0 < top_k < len(x) else -np.inf
    if top_p < 1:
        nucleus = float(top_p) * mass_from(x, floor, top, heat)
        descending = np.sort(x[x >= floor])[::-1]
        last = bisect.bisect_left(descending, True, key=lambda logit: mass_from(x, float(logit), top, heat) >= nucleus)
        floor = float(descending[min(last, len(descending) - 1)])
    return max(floor, top + heat * float(np.log(min_p))) if min_p else floor


def _likeliest(x: np.ndarray, count: int) -> list[int]:
    left = x.copy()
    tokens = []
    for _ in range(count):
        tokens.append(int(left.argmax()))
        left[tokens[-1]] = -np.inf
    return tokens
