"""The samplers of `filters.py` on the CPU. Each filter leaves a run of the sorted gaps."""

import numpy as np

from batonserve.kernels import filters


def apply_filters(x: np.ndarray, words: np.ndarray) -> None:
    """Change a row of float32 logits in place."""
    options = words.tolist()
    logits = np.minimum(np.fmax(x, -1e30), 1e30).astype(np.float64)  # NaN counts as -inf
    gaps = (logits - logits.max()) / options[filters.TEMPERATURE]
    kept = _filter(np.sort(gaps[gaps >= -options[filters.REACH]])[::-1], options, len(x))
    tokens = np.flatnonzero((gaps <= kept[0]) & (gaps >= kept[-1]))
    gaps = gaps[tokens] - kept[0]
    smooth = gaps * (options[filters.LINEAR] + gaps * (options[filters.SQUARE] + gaps * options[filters.CUBE]))
    if (mu := options[filters.MU]) < np.inf:
        best = smooth.max()
        smooth[smooth < best + min(np.log(np.exp(smooth - best).sum()) - mu * np.log(2), 0)] = -np.inf
    x[:] = -np.inf
    x[tokens] = smooth


def _filter(gaps: np.ndarray, options: list[float], vocabulary: int) -> np.ndarray:
    if 0 < (top_k := int(options[filters.TOP_K])) < len(gaps):
        gaps = gaps[gaps >= gaps[top_k - 1]]
    if (top_p := options[filters.TOP_P]) < 1:
        masses = np.exp(gaps).cumsum()
        gaps = gaps[gaps >= gaps[masses.searchsorted(top_p * masses[-1])]]
    if options[filters.TOP_A] or options[filters.MIN_P]:
        weights = np.exp(gaps)
        gaps = gaps[weights >= min(max(options[filters.TOP_A] / weights.sum(), options[filters.MIN_P]), 1)]
    if (tfs := options[filters.TFS]) < 1 and vocabulary > 2:
        bends = np.abs(np.diff(np.append(np.exp(gaps), [0, 0])[:vocabulary], 2)).cumsum()
        gaps = gaps[gaps >= gaps[min(bends.searchsorted(tfs * bends[-1], "right"), len(gaps) - 1)]]
    if (typical_p := options[filters.TYPICAL_P]) < 1:
        weights = np.exp(gaps)
        distances = np.abs(gaps - (weights * gaps).sum() / weights.sum())  # of a surprise from the entropy
        order = distances.argsort(kind="stable")
        masses = weights[order].cumsum()
        gaps = gaps[distances <= distances[order[max(masses.searchsorted(typical_p * masses[-1]) - 1, 0)]]]
    return gaps
