"""Pools one prompt's hidden states as they come.

Sums are float64, and take one row at a time in the order of positions, so no cut into chunks changes their bits.
"""

import math

import numpy as np

from batonserve.models.pooling import Mode


class Accumulator:
    def __init__(self, modes: tuple[Mode, ...], first: int, length: int) -> None:
        """It pools the positions from `first` up to `length`."""
        self.position = first
        """The next to be pooled."""
        self._modes = modes
        self._positions = range(first, length)
        self._totals: dict[Mode, np.ndarray] = {}  # made with the first row, so that a waiting prompt holds none

    @property
    def is_complete(self) -> bool:
        return self.position == self._positions.stop

    def add(self, start: int, rows: np.ndarray) -> None:
        """`rows` are float32, from the position `start`. After a preemption, some have been pooled already."""
        assert start <= self.position, "no position is left out"
        rows = rows[self.position - start :]
        if not len(rows):
            return
        with np.errstate(invalid="ignore"):  # a result that is not finite is reported
            for mode in set(self._modes):
                self._totals[mode] = self._fold(mode, rows)
        self.position += len(rows)

    def vector(self) -> np.ndarray:
        """In float64."""
        return np.concatenate([self._totals[mode] / self._divisor(mode) for mode in self._modes], dtype=np.float64)

    def _fold(self, mode: Mode, rows: np.ndarray) -> np.ndarray:
        total = self._totals.get(mode)
        if mode is Mode.LAST:
            return rows[-1].astype(np.float64)
        if mode is Mode.MAX:
            greatest: np.ndarray = rows.max(0).astype(np.float64) + 0.0  # so that -0 and 0 cannot tie
            return greatest if total is None else np.maximum(total, greatest)
        total = np.zeros(rows.shape[1]) if total is None else total
        for weight, row in enumerate(rows, self.position + 1):
            total += np.multiply(row, weight, dtype=np.float64) if mode is Mode.WEIGHTED_MEAN else row
        return total

    def _divisor(self, mode: Mode) -> float:
        count = len(self._positions)
        match mode:
            case Mode.MEAN:
                return count
            case Mode.MEAN_SQRT_LENGTH:
                return math.sqrt(count)
            case Mode.WEIGHTED_MEAN:
                return sum(self._positions) + count
        return 1
