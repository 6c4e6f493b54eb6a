"""Turns needs into decisions, slowly enough not to flap. It takes the time as an argument, and sees only the past."""

import math
from collections import deque
from typing import NamedTuple

from batonserve.messages import ROLES, Role, WorkerReport
from batonserve.router.control.autoscaler_demand import DemandEstimator, Need
from batonserve.router.control.role_assignment import other
from batonserve.router.control.scale_down_backoff import ScaleDownBackoff
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.scaling import DEPLOYMENTS, Counts, Deployment, Scaling

_SLACKS = (3, 0.25), (1, 1.0)
"""A pool shrinks to what it needed for so many of its delays, and so many times the root of that for fluctuations."""
_MARGIN = 0.25
"""A worker changes sides only for so much more strain, since neither pool's need shows in full while it is short."""
_SHIFT_SECONDS = 15
"""After a change of roles, the needs take so long to show its effect."""


class Change(NamedTuple):
    wanted: Counts
    reason: str


class _Peaks:
    """The most replicas that one deployment has had use for, over a sliding window."""

    def __init__(self, now: float, size: int) -> None:
        # Each is later and lower than the one before. What it starts with was thought needed.
        self._peaks: deque[tuple[float, float]] = deque([(now, size)])

    @property
    def highest(self) -> float:
        return self._peaks[0][1]

    def add(self, now: float, used: float, window: float) -> None:
        while self._peaks and self._peaks[-1][1] <= used:
            self._peaks.pop()
        self._peaks.append((now, used))
        while self._peaks[0][0] < now - window:
            self._peaks.popleft()


class Autoscaler:
    def __init__(self) -> None:
        self._demand = DemandEstimator()
        self._needs: deque[tuple[float, dict[Deployment, Need]]] = deque()  # each with its time
        self._sizes: Counts = {}
        self._grown_at: dict[Deployment, float] = {}
        self._peaks: dict[Deployment, _Peaks] = {}
        self._taken_at = dict.fromkeys(ROLES, -math.inf)  # when each pool last took a worker from the other
        self._backoff = {name: ScaleDownBackoff() for name in DEPLOYMENTS}
        self._borrowed = False  # a prefill worker, which is yet to be replaced

    def decide(
        self, now: float, scaling: Scaling, wanted: Counts, workers: list[WorkerReport], ingresses: list[IngressReport]
    ) -> Change | None:
        """It looks once a second, however often it is called, and makes at most one change."""
        if self._needs and now - self._needs[-1][0] < 0.99:
            return None
        self._demand.observe(now, workers, ingresses)
        self._record_needs(now, scaling)
        self._record_sizes(now, scaling, wanted)
        if self._borrowed:
            self._borrowed = False
            if _room(scaling, wanted) and wanted["prefill"] < scaling.prefill.max_replicas:
                replaced: Counts = wanted | {"prefill": wanted["prefill"] + 1}
                return Change(replaced, "More prefill: to replace the worker that turned")
        for name in DEPLOYMENTS:
            bounds = scaling.bounds(name)
            if bounds.min_replicas == bounds.max_replicas:
                continue
            change = self._scale_up(now, scaling, wanted, workers, name)
            if change:
                self._backoff[name].grew(now, bounds.downscale_delay_s)
                return change
            change = self._scale_down(now, scaling, wanted, name)
            if change:
                return change
        return None

    def _scale_up(
        self, now: float, scaling: Scaling, wanted: Counts, workers: list[WorkerReport], name: Deployment
    ) -> Change | None:
        """To what it has needed throughout its delay: by new replicas, or by a worker of the other pool."""
        bounds = scaling.bounds(name)
        need = self._least(now, name, bounds.upscale_delay_s)
        if not need:
            return None
        count = bounds.clamp(math.ceil(need.replicas - 1e-6))
        if count <= wanted[name]:
            return None
        if name == "ingress":
            return Change(wanted | {name: count}, f"More ingress: {need.why}")
        room = _room(scaling, wanted)
        if not room:
            theirs = self._can_take(now, scaling, wanted, name, need)
            if not theirs:
                return None
            return self._take_worker(now, wanted, name, f"within the budget: {need.why}, and {theirs.why}")
        if name == "decode" and self._can_borrow(now, scaling, wanted, workers):
            self._borrowed = True
            return self._take_worker(now, wanted, name, f"rather than wait for a new one: {need.why}")
        return Change(wanted | {name: min(count, wanted[name] + room)}, f"More {name}: {need.why}")

    def _scale_down(self, now: float, scaling: Scaling, wanted: Counts, name: Deployment) -> Change | None:
        delay = scaling.bounds(name).downscale_delay_s
        if now - self._grown_at[name] < delay:
            return None
        backoff = self._backoff[name]
        for delays, slack in _SLACKS:
            need = self._most(now, name, delays * delay)
            if not need:
                continue
            ample = math.ceil(need.replicas + slack * need.replicas**0.5 - 0.05)
            count = max(ample, self._floor(scaling, name), backoff.floor(now, need.replicas))
            if count < wanted[name]:
                backoff.shrank(now, count, need.replicas)
                return Change(wanted | {name: count}, f"Less {name}: for {delays * delay:g} s at most {need.why}")
        return None

    def _take_worker(self, now: float, wanted: Counts, role: Role, why: str) -> Change:
        giver = other(role)
        self._taken_at[role] = now
        turned = wanted | {role: wanted[role] + 1, giver: wanted[giver] - 1}
        return Change(turned, f"A worker turns from {giver} to {role}, {why}")

    def _can_borrow(self, now: float, scaling: Scaling, wanted: Counts, workers: list[WorkerReport]) -> bool:
        """A prefill worker turns at once, and at no cost. A decode worker would have to move its answers."""
        ready = sum(worker.state == "ready" and worker.role == "prefill" and not worker.rank for worker in workers)
        loads = [need.replicas - need.for_bursts for need in self._past(now, "prefill", _SHIFT_SECONDS)]
        spare = max(loads, default=math.inf) <= wanted["prefill"] - 1
        rested = now - max(self._taken_at.values()) >= _SHIFT_SECONDS
        return spare and rested and ready >= wanted["prefill"] > scaling.prefill.min_replicas

    def _can_take(self, now: float, scaling: Scaling, wanted: Counts, role: Role, need: Need) -> Need | None:
        """The other pool's need, if with one worker less it would still be under less strain than this one is."""
        giver = other(role)
        bounds = scaling.bounds(giver)
        rested = now - self._taken_at[role] >= _SHIFT_SECONDS
        rested &= now - self._taken_at[giver] >= max(bounds.downscale_delay_s, _SHIFT_SECONDS)
        theirs = self._most(now, giver, min(_SHIFT_SECONDS, bounds.downscale_delay_s))
        if not (rested and theirs and wanted[giver] > bounds.min_replicas):
            return None
        if self._taken_at[giver] > self._taken_at[role] and theirs.replicas > wanted[giver] - 1:
            return None  # or a load beyond the budget would send a worker to and fro
        fairer = theirs.replicas * (1 + _MARGIN) * wanted[role] <= need.replicas * (wanted[giver] - 1)
        return theirs if fairer else None

    def _floor(self, scaling: Scaling, name: Deployment) -> int:
        """A load that has been seen may come back faster than workers start, so a share of the peak is kept."""
        return scaling.bounds(name).clamp(math.ceil(scaling.reserve * self._peaks[name].highest - 0.05))

    def _record_needs(self, now: float, scaling: Scaling) -> None:
        self._needs.append((now, self._demand.needs(scaling)))
        forgotten = now - _longest_delay(scaling)
        while len(self._needs) > 1 and self._needs[1][0] <= forgotten:
            self._needs.popleft()

    def _record_sizes(self, now: float, scaling: Scaling, wanted: Counts) -> None:
        _, needs = self._needs[-1]
        for name in DEPLOYMENTS:
            size = wanted[name]
            if name not in self._sizes:
                self._peaks[name] = _Peaks(now, size)
                self._grown_at[name] = now
            elif size > self._sizes[name]:
                self._grown_at[name] = now
            self._sizes[name] = size
            self._peaks[name].add(now, min(needs[name].replicas, size), scaling.reserve_s)

    def _least(self, now: float, name: Deployment, seconds: float) -> Need | None:
        return min(self._past(now, name, seconds), key=lambda need: need.replicas, default=None)

    def _most(self, now: float, name: Deployment, seconds: float) -> Need | None:
        return max(self._past(now, name, seconds), key=lambda need: need.replicas, default=None)

    def _past(self, now: float, name: Deployment, seconds: float) -> list[Need]:
        """Nothing, unless it has watched for that long."""
        if self._needs[0][0] > now - seconds:
            return []
        return [needs[name] for time, needs in self._needs if time >= now - seconds]


def _longest_delay(scaling: Scaling) -> float:
    """How far back any decision looks."""
    most_delays = max(delays for delays, _ in _SLACKS)
    all_bounds = [scaling.bounds(name) for name in DEPLOYMENTS]
    return max(max(bounds.upscale_delay_s, most_delays * bounds.downscale_delay_s) for bounds in all_bounds)


def _room(scaling: Scaling, wanted: Counts) -> int:
    return scaling.most_workers - wanted["prefill"] - wanted["decode"]
