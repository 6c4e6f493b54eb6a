"""Turns each pool's target into decisions. It takes the Unix time as an argument, and sees only the past."""

import math
from typing import NamedTuple

from batonserve.messages import WorkerReport
from batonserve.router.control.autoscaler_demand import LOAD_SECONDS, DemandMeter
from batonserve.router.control.load_history import History, PoolHistory, StartTimer
from batonserve.router.control.pool_sizer import PoolSizer
from batonserve.router.control.pools import Pool, PoolName, autoscaling_pools
from batonserve.router.control.role_assignment import other
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.scaling import Counts, Scaling

_MARGIN = 1.25
"""A worker changes sides only for so many times the strain, or a load beyond the budget would send it to and fro."""


class Change(NamedTuple):
    wanted: Counts
    reason: str


class Autoscaler:
    def __init__(self, history: History | None = None) -> None:
        """`history` is what an earlier leader has seen."""
        self.history = history or History()
        self._starts = StartTimer(self.history.starts)
        self._meter = DemandMeter()
        self._sizers: dict[PoolName, PoolSizer] = {}
        self._looked_at = -math.inf
        self._turned_at = -math.inf  # when a worker last changed sides
        self._changed_at: dict[PoolName, float] = {}  # of those that have not said since why they keep their size

    def decide(
        self, now: float, scaling: Scaling, wanted: Counts, workers: list[WorkerReport], ingresses: list[IngressReport]
    ) -> Change | None:
        """It looks once a second, however often it is called. A change may keep the sizes, and only say why."""
        if 0 <= now - self._looked_at < 0.99:
            return None
        pools = autoscaling_pools(scaling)
        self._observe(now, scaling, pools, wanted, workers, ingresses)
        for pool in pools:
            change = self._grow(now, pool, wanted) or self._shrink(now, pool, wanted)
            if change:
                self._changed_at[pool.name] = now
                self._starts.want(now, _workers(change.wanted))
                return change
        return next(filter(None, (self._explain(now, pool, wanted) for pool in pools)), None)

    def _observe(
        self,
        now: float,
        scaling: Scaling,
        pools: list[Pool],
        wanted: Counts,
        workers: list[WorkerReport],
        ingresses: list[IngressReport],
    ) -> None:
        has_watched = 0 <= now - self._looked_at <= LOAD_SECONDS  # also false if the clock was set
        if not (has_watched and pools):
            self._meter = DemandMeter()
            self._sizers = {}
            self._turned_at = -math.inf
        self._looked_at = now
        self._starts.observe(now, _workers(wanted), {worker.id for worker in workers if not worker.rank})
        if pools:
            self._meter.observe(now, scaling, _workers(wanted), workers, ingresses)

        start_seconds = max([*self._starts.starts, *(worker.start_seconds for worker in workers)], default=0)
        self._sizers = {pool.name: self._sizer(now, pool, wanted) for pool in pools}
        for pool in pools:
            demand = self._meter.demand(pool, scaling)
            self._sizers[pool.name].observe(now, pool, pool.size(wanted), demand, start_seconds)
        self.history = History({name: sizer.history for name, sizer in self._sizers.items()}, self._starts.starts)

    def _sizer(self, now: float, pool: Pool, wanted: Counts) -> PoolSizer:
        if pool.name in self._sizers:
            return self._sizers[pool.name]
        self._changed_at[pool.name] = now
        return PoolSizer(now, self.history.pools.get(pool.name) or PoolHistory(now, pool.size(wanted)))

    def _grow(self, now: float, pool: Pool, wanted: Counts) -> Change | None:
        sizer = self._sizers[pool.name]
        size = pool.size(wanted)
        since = now - pool.upscale_delay
        count = min(int(sizer.targets.lowest(since)), pool.most)
        if count <= size or since < sizer.watching_since:
            return None
        if pool.roles:
            count = min(count, size + pool.scaling.most_workers - _workers(wanted))
        if count == size:
            return self._turn_workers(now, pool, wanted)
        return Change(pool.resized(wanted, count), f"Growing to {pool.spell(count)}, because {sizer.target.why}")

    def _turn_workers(self, now: float, pool: Pool, wanted: Counts) -> Change | None:
        """The budget is spent. A strict pool takes from the other while that would still be under less strain."""
        (taker,) = pool.roles
        giver = other(taker)
        ours = self._sizers[taker]
        if giver not in self._sizers or now - max(self._turned_at, ours.watching_since) < LOAD_SECONDS:
            return None
        theirs = self._sizers[giver]
        floor = max(pool.scaling.bounds(giver).min_replicas, theirs.scheduled)
        our_need = ours.needs.lowest(now - pool.upscale_delay)
        their_need = theirs.needs.highest(now - LOAD_SECONDS)
        turned = dict(wanted)
        while turned[taker] < pool.most and turned[giver] > floor:
            is_fairer = _MARGIN * their_need * turned[taker] < our_need * (turned[giver] - 1)
            if not (turned[taker] < ours.scheduled or (turned[taker] < our_need and is_fairer)):
                break
            turned[taker] += 1
            turned[giver] -= 1
        if turned == wanted:
            return None
        self._turned_at = now
        why = ours.target.why if wanted[taker] < ours.scheduled else ours.need.why
        return Change(turned, f"Turning {giver} workers to {taker}, within the budget, because {why}")

    def _shrink(self, now: float, pool: Pool, wanted: Counts) -> Change | None:
        sizer = self._sizers[pool.name]
        since = now - pool.downscale_delay
        count = max(int(sizer.targets.highest(since)), pool.least)
        if count >= pool.size(wanted) or since < sizer.watching_since + LOAD_SECONDS:
            return None
        reason = f"Shrinking to {pool.spell(count)}, because that has been enough for {pool.downscale_delay:g} s"
        return Change(pool.resized(wanted, count), reason)

    def _explain(self, now: float, pool: Pool, wanted: Counts) -> Change | None:
        """Say once why a pool keeps replicas that its load has had no use for."""
        sizer = self._sizers[pool.name]
        size = pool.size(wanted)
        since = now - pool.downscale_delay - LOAD_SECONDS
        has_spare = max(sizer.needs.highest(since), pool.least) <= size - 1
        if not has_spare or size > sizer.target.whole or since < self._changed_at.get(pool.name, math.inf):
            return None
        del self._changed_at[pool.name]
        return Change(wanted, f"Keeping {pool.spell(size)}, because {sizer.target.why}")


def _workers(counts: Counts) -> int:
    return counts["prefill"] + counts["decode"]
