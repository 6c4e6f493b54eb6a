"""The size that one pool should have: for its load, for what may come sooner than a new replica, and by schedule."""

import bisect
import itertools
import math
from typing import NamedTuple

from batonserve.router.control.autoscaler_demand import LOAD_SECONDS, Demand
from batonserve.router.control.load_history import Period, PoolHistory
from batonserve.router.control.pools import Pool

_BUSY = 0.95
"""The share of a worker's time that the load may take. It is the busiest `LOAD_SECONDS` that decide, not the mean."""
_PEAK_SHARE = 0.9
"""A burst that takes so much of the first size is taken for the peak that it was chosen for."""
_WATCH_SECONDS = 86400
"""The first size is kept at least so long, unless a schedule explains it. Part of a day may hide the jumps."""
_BURST_RATIO = 2
"""A few seconds with less than so many times the load are taken for chance, and are no swing."""
_RISES = 3
"""A load is taken to go on rising once it has risen for so many lead times in a row, as a single step has not."""


class Need(NamedTuple):
    replicas: float
    why: str

    @property
    def whole(self) -> int:
        return math.ceil(self.replicas - 1e-6)


class _Series:
    """Gives the extremes of a number's recent values."""

    def __init__(self) -> None:
        # Times and values. Each is later than the one before, and less extreme.
        self._highs: list[tuple[float, float]] = []
        self._lows: list[tuple[float, float]] = []

    def add(self, now: float, value: float, kept_seconds: float) -> None:
        for extremes, sign in ((self._highs, 1), (self._lows, -1)):
            while extremes and sign * extremes[-1][1] <= sign * value:
                extremes.pop()
            extremes.append((now, value))
            del extremes[: _place(extremes, now - kept_seconds)]

    def highest(self, since: float) -> float:
        return self._highs[_place(self._highs, since)][1]

    def lowest(self, since: float) -> float:
        return self._lows[_place(self._lows, since)][1]


class PoolSizer:
    def __init__(self, now: float, history: PoolHistory) -> None:
        self.history = history
        self.watching_since = now
        self.scheduled = 0
        self.need = Need(0, "")
        """For the present load alone."""
        self.target = Need(0, "")
        """With the headroom and the schedule."""
        self.needs = _Series()
        self.targets = _Series()
        self._bursts = _Series()
        self._loads = _Series()
        self._all_loads: list[tuple[float, float]] = []  # each after its time

    def observe(self, now: float, pool: Pool, size: int, demand: Demand, start_seconds: float) -> None:
        lead = LOAD_SECONDS + pool.upscale_delay + start_seconds  # from a change of load until a new replica serves it
        for_lateness = size + max(int(size * demand.late), 1) if demand.late else 0
        if now - self.watching_since >= LOAD_SECONDS:
            self._remember(now, pool, demand, for_lateness, lead)

        late = Need(for_lateness, f"{demand.late:.0%} of first tokens are late behind other prompts")
        self.need = max(self._for_load(now, pool, demand, lead), late, key=_replicas)
        self.scheduled = pool.scheduled(now, now + lead + start_seconds)  # a start may take twice its usual time
        scheduled = Need(self.scheduled, "the schedule asks for that many")
        self.target = max(scheduled, self.need, self._with_headroom(now, pool, demand.load), key=_replicas)

        kept_seconds = max(pool.upscale_delay, pool.downscale_delay, LOAD_SECONDS)
        self.needs.add(now, self.need.replicas, kept_seconds)
        self.targets.add(now, self.target.whole, kept_seconds)

    def _remember(self, now: float, pool: Pool, demand: Demand, for_lateness: int, lead: float) -> None:
        """A load that has fallen fast can rise as fast, so swings count both ways. Those on schedule do not count."""
        if not self._all_loads and self.history.lately:
            low, high = self.history.lately
            self._loads.add(now, low, lead)
            self._bursts.add(now, high, lead)
        self._loads.add(now, demand.load, lead)
        low = self._loads.lowest(now - lead)
        level = demand.burst if demand.burst > _BURST_RATIO * low else demand.load
        self._bursts.add(now, max(level, for_lateness), lead)
        self._all_loads.append((now, demand.load))
        del self._all_loads[: _place(self._all_loads, now - (_RISES + 1) * lead)]

        foreseen = pool.scheduled(now - lead - LOAD_SECONDS, now + lead)
        high = self._bursts.highest(now - lead)
        swing = max(high - max(low, foreseen), 0)
        peak = max(_with_margin(pool, demand.load), for_lateness)
        seen = Period(now, peak, max(demand.burst, for_lateness), swing)
        self.history = self.history.add(seen, low, high, pool.scaling.reserve_s)

    def _for_load(self, now: float, pool: Pool, demand: Demand, lead: float) -> Need:
        """A backlog is to be worked off in one lead time. The margin is there for a small one, and for a small rise."""
        rise = self._steady_rise(now, lead)
        catching_up = demand.backlog_seconds / lead
        why = f"{demand.load:.1f} are needed {demand.purpose}"
        if rise >= 0.1:
            why += f", and {rise:.1f} more by the time that they have started"
        if catching_up >= 0.1:
            why += f", and {demand.backlog_seconds:.0f} s of prompts are queued"
        return Need(max(_with_margin(pool, demand.load), demand.load + rise + catching_up), why)

    def _steady_rise(self, now: float, lead: float) -> float:
        if not self._all_loads or self._all_loads[0][0] > now - _RISES * lead:
            return 0.0
        loads = [self._all_loads[_place(self._all_loads, now - ago * lead)][1] for ago in range(_RISES + 1)]
        return max(min(later - earlier for later, earlier in itertools.pairwise(loads)), 0)

    def _with_headroom(self, now: float, pool: Pool, load: float) -> Need:
        """The first size stands for a peak of which nothing else is known, so that may come at once."""
        highest = self.history.highest()
        first_size = self.history.first_size
        peak = max(highest.peak, first_size)
        reserve = pool.scaling.reserve
        if reserve is not None:
            return Need(reserve * peak, f"the reserve is {reserve:.0%} of a peak of {peak:.1f}")

        why = f"{load:.1f} are busy, and the load has jumped by {highest.swing:.1f} faster than new ones start"
        # What the first size had to spare at its peak may be what the SLOs need, so lower loads get it too.
        spare = max(first_size - max(highest.peak, pool.highest_scheduled), 0)
        for_swing = Need(min(load + highest.swing + spare, peak), why)
        if pool.highest_scheduled >= _PEAK_SHARE * first_size:
            return for_swing
        if highest.burst < _PEAK_SHARE * first_size:
            return Need(first_size, f"the starting size of {first_size} is kept until a peak has needed it")
        if for_swing.whole < first_size and now - self.history.began < _WATCH_SECONDS:
            return Need(first_size, f"the starting size of {first_size} is kept for the first day")
        return for_swing


def _with_margin(pool: Pool, load: float) -> float:
    return load / _BUSY if pool.roles else load


def _place(values: list[tuple[float, float]], time: float) -> int:
    """Of the first value at or after a time."""
    return bisect.bisect_left(values, (time,))


def _replicas(need: Need) -> float:
    return need.replicas
