"""What the autoscaler remembers for days. It is stored with the orders, so that the next leader knows it too."""

import math
from collections import deque

import msgspec

from batonserve.router.control.pools import PoolName

_PERIODS = 32
"""Into which the remembered time is cut. The oldest is forgotten whole."""
_STARTS_KEPT = 5
_LONGEST_START = 3600
"""A worker that takes longer was waiting for a card."""


class Period(msgspec.Struct, frozen=True):
    """The highest figures of a stretch of time, in replicas."""

    began: float
    peak: float
    """The replicas that were needed."""
    burst: float
    """The load of a few seconds."""
    swing: float
    """How far the load rose or fell in less time than it takes to get a new replica."""


class PoolHistory(msgspec.Struct, frozen=True):
    began: float
    """When the pool began to autoscale, as Unix time."""
    first_size: int
    """Its size then, or 0 once that is forgotten."""
    lately: tuple[float, float] | None = None
    """The lowest and the highest load, so that a swing is seen even if the leader changes in the middle of it."""
    periods: tuple[Period, ...] = ()

    def highest(self) -> Period:
        return _highest(Period(self.began, 0, 0, 0), *self.periods)

    def add(self, seen: Period, low: float, high: float, memory_seconds: float) -> "PoolHistory":
        now = seen.began
        length = memory_seconds / _PERIODS
        periods = [period for period in self.periods if now - period.began < memory_seconds + length]
        if periods and now - periods[-1].began < length:
            seen = _highest(periods.pop(), seen)
        periods.append(_highest(seen))
        first_size = self.first_size if now - self.began < memory_seconds else 0
        return PoolHistory(self.began, first_size, (round(low, 1), round(high, 1)), tuple(periods[-_PERIODS - 1 :]))


def _highest(*periods: Period) -> Period:
    peak = max(period.peak for period in periods)
    burst = max(period.burst for period in periods)
    swing = max(period.swing for period in periods)
    return Period(periods[0].began, round(peak, 2), round(burst, 2), round(swing, 2))


class History(msgspec.Struct, frozen=True):
    pools: dict[PoolName, PoolHistory] = {}
    starts: tuple[float, ...] = ()
    """The seconds from the order of each of the last few workers until its first report."""


class StartTimer:
    def __init__(self, starts: tuple[float, ...]) -> None:
        self.starts = starts
        self._ordered_at: deque[float] = deque()
        self._wanted = math.inf
        self._known: set[str] = set()

    def observe(self, now: float, wanted: int, workers: set[str]) -> None:
        for _ in workers - self._known:
            seconds = now - self._ordered_at.popleft() if self._ordered_at else math.inf
            if 0 <= seconds <= _LONGEST_START:
                self.starts = (*self.starts, round(seconds, 1))[-_STARTS_KEPT:]
        self._known = workers
        self.want(now, wanted)

    def want(self, now: float, wanted: int) -> None:
        if wanted > self._wanted:
            self._ordered_at.extend([now] * int(wanted - self._wanted))
        while len(self._ordered_at) > max(wanted - len(self._known), 0):  # it was called off, or is there already
            self._ordered_at.pop()
        self._wanted = wanted
