"""Turns needs into decisions, slowly enough not to flap. It takes the time as an argument, and sees only the past."""

import math
from collections import deque

from batonserve.messages import Role, WorkerReport
from batonserve.router.demand import Demand, Need
from batonserve.router.readings import IngressReport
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
        self._sizes: dict[Deployment, tuple[float, int]] = {}  # since when, and how many
        self._peaks: dict[Deployment, deque[tuple[float, float]]] = {}  # each later and lower than the one before
        self._taken_at = dict.fromkeys(ROLES, -math.inf)  # when each pool last took a worker from the other

    def plan(
        self, now: float, scaling: Scaling, wanted: Counts, workers: list[WorkerReport], ingresses: list[IngressReport]
    ) -> tuple[Counts, str] | None:
        """A change and its reason, if there is to be one. It looks once a second, however often it is called."""
        if self._needs and now - self._needs[-1][0] < 0.99:
            return None
        self._demand.observe(now, workers, ingresses)
        self._remember(now, scaling, wanted)
        for name in DEPLOYMENTS:
            bounds = scaling.bounds(name)
            if bounds.min_replicas == bounds.max_replicas:
                continue
            if need := self._least(now, name, bounds.upscale_delay_s):
                count = bounds.clamp(math.ceil(need.replicas - 1e-6))
                if count > wanted[name] and (grown := self._grow(now, scaling, wanted, name, count, need)):
                    return grown
            for delays, slack in _SLACKS:
                seconds = delays * bounds.downscale_delay_s
                if now - self._sizes[name][0] >= bounds.downscale_delay_s and (need := self._most(now, name, seconds)):
                    count = max(
                        self._floor(scaling, name), math.ceil(need.replicas + slack * need.replicas**0.5 - 0.05)
                    )
                    if count < wanted[name]:
                        return wanted | {name: count}, f"Less {name}: for {seconds:g} s at most {need.why}"
        return None

    def _grow(
        self, now: float, scaling: Scaling, wanted: Counts, name: Deployment, count: int, need: Need
    ) -> tuple[Counts, str] | None:
        if name == "ingress":
            return wanted | {name: count}, f"More ingress: {need.why}"
        if room := scaling.most_workers - wanted["prefill"] - wanted["decode"]:
            return wanted | {name: min(count, wanted[name] + room)}, f"More {name}: {need.why}"
        if not (theirs := self._can_take(now, scaling, wanted, name, need)):
            return None
        self._taken_at[name], giver = now, other(name)
        reason = f"A worker turns from {giver} to {name}, within the budget: {need.why}, and {theirs.why}"
        return wanted | {name: wanted[name] + 1, giver: wanted[giver] - 1}, reason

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
            if name not in self._sizes or self._sizes[name][1] != wanted[name]:
                self._sizes[name] = now, wanted[name]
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
