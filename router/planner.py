"""Turns needs into decisions, slowly enough not to flap. It takes the time as an argument, and sees only the past."""

import math
from collections import deque

from batonserve.messages import Role, WorkerReport
from batonserve.router.demand import Demand, Need
from batonserve.router.readings import IngressReport
from batonserve.router.regrets import Regrets
from batonserve.router.roles import ROLES, Counts, other
from batonserve.scaling import DEPLOYMENTS, Deployment, Scaling

_SLACKS = (3, 0.25), (1, 1.0)
"""A pool shrinks to what it needed for so many of its delays, and so many times the root of that for fluctuations."""
_MARGIN = 0.25
"""A worker changes sides only for so much more strain, since neither pool's need shows in full while it is short."""
_SHIFT_SECONDS = 15
"""After a change of roles, the needs take so long to show its effect."""


class Planner:
    def __init__(self) -> None:
        self._demand = Demand()
        self._needs: deque[tuple[float, dict[Deployment, Need]]] = deque()
        self._sizes: dict[Deployment, tuple[float, int]] = {}  # when each last grew, and how many it has
        self._peaks: dict[Deployment, deque[tuple[float, float]]] = {}  # each later and lower than the one before
        self._taken_at = dict.fromkeys(ROLES, -math.inf)  # when each pool last took a worker from the other
        self._regrets = {name: Regrets() for name in DEPLOYMENTS}
        self._borrowed = False  # a prefill worker, which is yet to be replaced

    def plan(
        self, now: float, scaling: Scaling, wanted: Counts, workers: list[WorkerReport], ingresses: list[IngressReport]
    ) -> tuple[Counts, str] | None:
        """A change and its reason, if there is to be one. It looks once a second, however often it is called."""
        if self._needs and now - self._needs[-1][0] < 0.99:
            return None
        self._demand.observe(now, workers, ingresses)
        self._remember(now, scaling, wanted)
        borrowed, self._borrowed = self._borrowed, False
        if borrowed and _room(scaling, wanted) and wanted["prefill"] < scaling.prefill.max_replicas:
            return wanted | {"prefill": wanted["prefill"] + 1}, "More prefill: to replace the worker that turned"
        for name in DEPLOYMENTS:
            bounds = scaling.bounds(name)
            if bounds.min_replicas == bounds.max_replicas:
                continue
            if need := self._least(now, name, bounds.upscale_delay_s):
                count = bounds.clamp(math.ceil(need.replicas - 1e-6))
                if count > wanted[name] and (grown := self._grow(now, scaling, wanted, workers, name, count, need)):
                    self._regrets[name].grew(now, bounds.downscale_delay_s)
                    return grown
            if shrunk := self._shrink(now, scaling, wanted, name):
                return shrunk
        return None

    def _shrink(self, now: float, scaling: Scaling, wanted: Counts, name: Deployment) -> tuple[Counts, str] | None:
        delay, regrets = scaling.bounds(name).downscale_delay_s, self._regrets[name]
        for delays, slack in _SLACKS:
            if now - self._sizes[name][0] >= delay and (need := self._most(now, name, delays * delay)):
                ample = math.ceil(need.replicas + slack * need.replicas**0.5 - 0.05)
                if (count := max(ample, self._floor(scaling, name), regrets.floor(now, need.replicas))) < wanted[name]:
                    regrets.shrank(now, count, need.replicas)
                    return wanted | {name: count}, f"Less {name}: for {delays * delay:g} s at most {need.why}"
        return None

    def _grow(
        self,
        now: float,
        scaling: Scaling,
        wanted: Counts,
        workers: list[WorkerReport],
        name: Deployment,
        count: int,
        need: Need,
    ) -> tuple[Counts, str] | None:
        if name == "ingress":
            return wanted | {name: count}, f"More ingress: {need.why}"
        if room := _room(scaling, wanted):
            if not (name == "decode" and self._can_borrow(now, scaling, wanted, workers)):
                return wanted | {name: min(count, wanted[name] + room)}, f"More {name}: {need.why}"
            self._borrowed, why = True, f"rather than wait for a new one: {need.why}"
        elif theirs := self._can_take(now, scaling, wanted, name, need):
            why = f"within the budget: {need.why}, and {theirs.why}"
        else:
            return None
        self._taken_at[name], giver = now, other(name)
        turned = wanted | {name: wanted[name] + 1, giver: wanted[giver] - 1}
        return turned, f"A worker turns from {giver} to {name}, {why}"

    def _can_borrow(self, now: float, scaling: Scaling, wanted: Counts, workers: list[WorkerReport]) -> bool:
        """A prefill worker turns at once, and at no cost. A decode worker would have to move its answers."""
        ready = sum(worker.state == "ready" and worker.role == "prefill" and not worker.rank for worker in workers)
        loads = [need.replicas - need.for_bursts for need in self._past(now, "prefill", _SHIFT_SECONDS)]
        spare = max(loads, default=math.inf) <= wanted["prefill"] - 1
        rested = now - max(self._taken_at.values()) >= _SHIFT_SECONDS
        return spare and rested and ready >= wanted["prefill"] > scaling.prefill.min_replicas

    def _can_take(self, now: float, scaling: Scaling, wanted: Counts, role: Role, need: Need) -> Need | None:
        """The other pool's need, if with one worker less it would still be under less strain than this one is."""
        giver, bounds = other(role), scaling.bounds(other(role))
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
        return scaling.bounds(name).clamp(math.ceil(scaling.reserve * self._peaks[name][0][1] - 0.05))

    def _remember(self, now: float, scaling: Scaling, wanted: Counts) -> None:
        self._needs.append((now, needs := self._demand.needs(scaling)))
        longest = max(
            max(b.upscale_delay_s, _SLACKS[0][0] * b.downscale_delay_s) for b in map(scaling.bounds, DEPLOYMENTS)
        )
        while len(self._needs) > 1 and self._needs[1][0] <= now - longest:
            self._needs.popleft()
        for name in DEPLOYMENTS:
            grown_at, size = self._sizes.get(name, (now, wanted[name]))
            self._sizes[name] = now if wanted[name] > size else grown_at, wanted[name]
            peaks = self._peaks.setdefault(name, deque([(now, wanted[name])]))  # what it starts with was thought needed
            used = min(needs[name].replicas, wanted[name])
            while peaks and peaks[-1][1] <= used:
                peaks.pop()
            peaks.append((now, used))
            while peaks[0][0] < now - scaling.reserve_s:
                peaks.popleft()

    def _least(self, now: float, name: Deployment, seconds: float) -> Need | None:
        return min(self._past(now, name, seconds), key=lambda need: need.replicas, default=None)

    def _most(self, now: float, name: Deployment, seconds: float) -> Need | None:
        return max(self._past(now, name, seconds), key=lambda need: need.replicas, default=None)

    def _past(self, now: float, name: Deployment, seconds: float) -> list[Need]:
        """Nothing, unless it has watched for that long."""
        if self._needs[0][0] > now - seconds:
            return []
        return [needs[name] for time, needs in self._needs if time >= now - seconds]


def _room(scaling: Scaling, wanted: Counts) -> int:
    return scaling.most_workers - wanted["prefill"] - wanted["decode"]
