"""Learns a worker's `StepCosts` from the steps that it runs, so that nothing needs a profile."""

import math
from collections import deque

import numpy as np

from batonserve.step_costs import StepCosts, Work

_STEPS_KEPT = 32
"""Of each size, so that a size which is rare is not forgotten."""
_REFIT_ERROR = 0.01
"""The sum of the squared relative errors at which the costs are fitted again. Good costs so take no time."""
_REFIT_SECONDS = 0.1
"""Of steps between two fits, each of which takes under a millisecond."""
_OUTLIER = 2.0
"""A step counts as at most so many times slower or faster than predicted, since a process can stall."""
_INERTIA = 0.03
"""The weight that holds each cost where it is. It decides only what the steps leave open."""
_SPREAD_STEPS = 64
_MOST_SPREAD = 0.2
"""A larger error counts as this much, so that one stall does not shorten the next steps."""


def curve_rows(most: int) -> tuple[int, ...]:
    """Where the curve may bend, for steps of up to so many rows."""
    return (*(rows for rows in (1, 4, 16, 64, 256, 2048) if rows < most), max(most, 2))


def timed_rows(most: int, on_gpu: bool) -> list[int]:
    """The steps that a worker times as it starts. On a CPU, large ones take long and hold no surprise."""
    return [rows for rows in curve_rows(most) if rows <= min(most, 2048 if on_gpu else 16)]


def terms(rows: tuple[int, ...], works: np.ndarray) -> np.ndarray:
    """For each step, how often it pays each cost: once, for its rows in each piece of the curve, its keys and pairs."""
    edges = np.array([*rows[:-1], math.inf])
    in_pieces = np.clip(works[:, :1] - edges[:-1], 0, np.diff(edges))
    return np.hstack([np.ones((len(works), 1)), in_pieces, works[:, 1:]])


def fit_costs(before: StepCosts, paid: np.ndarray, seconds: np.ndarray, inertia: float) -> StepCosts:
    """Least squares of the relative errors, with no cost below zero. `paid` has the `terms` of each time."""
    slopes = np.diff(before.seconds) / np.diff(before.rows)
    old = np.array([before.seconds[0], *slopes, before.key, before.pair])
    relative = paid / seconds[:, None]
    scale = np.linalg.norm(relative, axis=0)
    free = scale > 0
    scale[~free] = 1
    relative /= scale
    normal = relative.T @ relative + inertia**2 * np.eye(len(old))
    wanted = relative.sum(0) + inertia**2 * old * scale
    while True:
        found = np.where(relative.any(0), 0, old)
        found[free] = np.linalg.solve(normal[np.ix_(free, free)], wanted[free]) / scale[free]
        if found.min() >= 0:
            break
        free[(found * scale).argmin()] = False
    first = max(found[0], 1e-6)
    curve = first + np.cumsum([0, *(found[1:-2] * np.diff(before.rows))])
    return StepCosts(before.rows, tuple(curve.tolist()), float(found[-2]), float(found[-1]))


class StepPredictor:
    def __init__(self, most_rows: int, timed: dict[int, float]) -> None:
        """It starts from the seconds of a few steps, by their rows. Keys and pairs are free until they are seen."""
        rows = curve_rows(most_rows)
        sizes = sorted(timed)
        times = np.maximum.accumulate([timed[size] for size in sizes])
        curve = [float(np.interp(at, sizes, times)) * max(at / sizes[-1], 1) for at in rows]
        self.costs = StepCosts(rows, tuple(curve), 0.0, 0.0)
        self._steps: dict[int, deque[tuple[float, ...]]] = {}  # by the power of two of their rows
        self.spread = 0.0
        """The mean relative error of its latest predictions."""
        self._error = 0.0
        self._unfitted_seconds = _REFIT_SECONDS

    def observe(self, work: Work, seconds: float) -> None:
        predicted = self.costs.of(work)
        seconds = min(max(seconds, predicted / _OUTLIER), predicted * _OUTLIER)
        size = int(work.rows).bit_length()
        if size not in self._steps:
            self._steps[size] = deque(maxlen=_STEPS_KEPT)
        self._steps[size].append((*work, seconds))
        error = abs(seconds / predicted - 1)
        self.spread += (min(error, _MOST_SPREAD) - self.spread) / _SPREAD_STEPS
        self._error += error * error
        self._unfitted_seconds += seconds
        if self._error >= _REFIT_ERROR and self._unfitted_seconds >= _REFIT_SECONDS:
            self._refit()

    def _refit(self) -> None:
        steps = np.array([step for alike in self._steps.values() for step in alike])
        self.costs = fit_costs(self.costs, terms(self.costs.rows, steps[:, :3]), steps[:, 3], _INERTIA)
        self._error = 0.0
        self._unfitted_seconds = 0.0
