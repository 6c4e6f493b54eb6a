"""How many replicas each deployment needs, going by the last moments' reports. A need is a real number."""

from collections import deque
from dataclasses import dataclass

from batonserve.messages import WorkerReport
from batonserve.router.readings import IngressReport
from batonserve.router.roles import ROLES
from batonserve.scaling import Deployment, Scaling

_SHORT, _LONG = 8.0, 40.0
"""Seconds of the past in which overload shows, and lateness."""
_BUSY = 0.85
"""The share of its time for which a prefill worker can be busy before bursts queue for long."""
_FULL = 0.95
_CATCH_UP_SECONDS = 120
_DECODE_GROWTH = 0.7
"""Decode's load grows more slowly than the prompts', because it is the long prompts that are deferred."""
_SURGE = 1.4
"""So many times the load that is served is no burst, but a change, and is answered at once."""
_LATE, _NEARLY_LATE = 0.15, 0.025
_STEP_SHARE = 0.7
"""Of the inter-token objective, which the mean step may take. The objective is for the longest."""


@dataclass(frozen=True)
class Need:
    replicas: float
    why: str
    for_bursts: float = 0.0
    """The part of it that only lateness asks for, and not the load."""


@dataclass
class _Sample:
    """What happened since the one before, and how things stood then."""

    time: float
    seconds: float
    prompt_seconds: float = 0.0
    queued_seconds: float = 0.0
    deferred_seconds: float = 0.0
    first_tokens: float = 0
    late: float = 0
    step_seconds: float = 0.0
    steps: float = 0
    full_caches: float = 0.0
    full_batches: float = 0.0
    streams: float = 0


class Demand:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque()
        self._totals: dict[str, tuple[float, ...]] = {}
        self._ready = {"prefill": 0, "decode": 0}
        self._steady_since = 0.0
        self._gang = 1  # workers in a replica

    def observe(self, now: float, workers: list[WorkerReport], ingresses: list[IngressReport]) -> None:
        sample = _Sample(now, now - self._samples[-1].time if self._samples else 0.0)
        before, self._totals, ready = self._totals, {}, {"prefill": 0, "decode": 0}

        def growth(name: str, *totals: float) -> list[float]:
            self._totals[name] = totals
            return [max(new - old, 0) for new, old in zip(totals, before.get(name, totals), strict=True)]

        for worker in workers:
            busy, steps, prefilled = growth(worker.id, worker.busy_seconds, worker.steps, worker.prefill_tokens)
            self._gang = worker.ranks if worker.data_parallel else 1
            ready[worker.role] += worker.state == "ready"
            sample.queued_seconds += worker.queued_tokens * worker.token_ms / 1e3
            pressure = worker.blocks_held / worker.blocks_total
            if worker.role == "prefill":
                sample.prompt_seconds += busy
                sample.full_caches += pressure * (pressure > 0.5)  # so much is finished prompts that wait for room
                continue
            sample.prompt_seconds += min(prefilled * worker.token_ms / 1e3, busy)
            sample.step_seconds += busy
            sample.steps += steps
            sample.full_caches += pressure
            sample.full_batches += worker.running / worker.seats
        token_ms = min((worker.token_ms for worker in workers), default=0)
        for ingress in ingresses:
            began, late = growth(ingress.id, ingress.first_tokens, ingress.found_late)
            sample.first_tokens += began
            sample.late += late
            sample.streams += ingress.streams
            sample.deferred_seconds += ingress.deferred_tokens * token_ms / 1e3
        if ready != self._ready:
            self._ready, self._steady_since = ready, now
        self._samples.append(sample)
        while self._samples[0].time < now - _LONG:
            self._samples.popleft()

    def needs(self, scaling: Scaling) -> dict[Deployment, Need]:
        streams = self._mean("streams", _SHORT)
        ingress = Need(streams / scaling.ingress.streams, f"there are {streams:.0f} streams")
        pool: Deployment = "prefill" if scaling.prefill.max_replicas else "decode"
        needs: dict[Deployment, Need] = {"prefill": Need(0, ""), "decode": self._answers(scaling), "ingress": ingress}
        prompts = self._prompts()
        if backlog := min(sample.deferred_seconds for sample in self._window(2)):
            served, arriving = self._arriving(_SHORT)
            if arriving < _SURGE * served:
                served, arriving = self._arriving(_LONG)
            # Deferred prompts fill the gaps between bursts, so they need no room for bursts of their own.
            offered = max(arriving, _BUSY * (arriving + backlog / max(scaling.defer_s, _SHORT)))
            why = (
                f"{backlog:.1f} s of prompts are deferred, and the load is {offered / served:.1f} times what is served"
            )
            prompts = Need(offered / _BUSY, why)
            needs["decode"] = Need(needs["decode"].replicas * max(offered / served, 1) ** _DECODE_GROWTH, why)
        needs[pool] = load = max(needs[pool], prompts, key=_replicas)
        if (late := self._lateness(scaling, pool)).replicas > load.replicas:
            needs[pool] = Need(late.replicas, late.why, late.replicas - load.replicas)
        for role in ROLES:
            needs[role] = Need(needs[role].replicas / self._gang, needs[role].why, needs[role].for_bursts / self._gang)
        return needs

    def _arriving(self, seconds: float) -> tuple[float, float]:
        """The workers that prompts keep busy, and that they would if none were deferred."""
        window = self._window(seconds)
        seconds = max(window[-1].time - window[0].time, 1)
        served = max(sum(sample.prompt_seconds for sample in window[1:]) / seconds, 0.1)
        grown = (window[-1].deferred_seconds - window[0].deferred_seconds) / seconds
        return served, served + grown

    def _prompts(self) -> Need:
        """The work that arrives is what was done and what the queue grew by. The queue is to be worked off too."""
        window = self._window(_LONG)
        seconds = max(sum(sample.seconds for sample in window), _SHORT)
        done, lately = self._sum("prompt_seconds", _LONG) / seconds, self._sum("prompt_seconds", _SHORT) / _SHORT
        standing = min(sample.queued_seconds for sample in self._window(3))  # which a burst alone does not raise
        if self._blocked(_SHORT) or lately < _BUSY * self._ready["prefill"]:  # it is not for want of workers
            standing = 0.0
        grown = max(standing - max(sample.queued_seconds for sample in window[:3]), 0) if len(window) > 3 else standing
        if lately > max(done + grown / seconds, _FULL * self._ready["prefill"]):  # an overload has just begun
            done, seconds = lately, _SHORT
        load = done + grown / seconds + standing / _CATCH_UP_SECONDS
        return Need(load / _BUSY, f"prompts keep {load:.1f} workers busy, with {standing:.1f} s of them queued")

    def _blocked(self, seconds: float) -> bool:
        """Prompts also queue when the decode pool has no room for them, and then more prefill workers do not help."""
        fullest = max(max(sample.full_caches, sample.full_batches) for sample in self._window(seconds))
        return fullest > _FULL * max(self._ready["decode"], 1)

    def _lateness(self, scaling: Scaling, pool: str) -> Need:
        """Bursts need more room than the mean load shows. Only what has happened on the present workers counts."""
        seconds, ready = min(self._samples[-1].time - self._steady_since, _LONG), self._ready[pool]
        late = self._sum("late", seconds)
        share = late / max(self._sum("first_tokens", seconds), 1)
        wait = 1e3 * max(s.queued_seconds + s.deferred_seconds for s in self._window(seconds)) / max(ready, 1)
        why = f"{share:.0%} of first tokens are late, behind up to {wait:.0f} ms of queued tokens"
        if share < _NEARLY_LATE or wait < scaling.prefill.first_token_ms / 4 or self._blocked(seconds):
            return Need(0, why)
        worse = share > _LATE and late >= 5 and seconds >= _LONG / 2
        worse &= not self._samples[-1].deferred_seconds  # a backlog tells more exactly what is needed
        return Need(ready + 0.1 * worse, why)  # which asks for one more, but does not outweigh the other pool's load

    def _answers(self, scaling: Scaling) -> Need:
        ready, goal = max(self._ready["decode"], 1), scaling.decode
        caches, batches = self._mean("full_caches", _SHORT), self._mean("full_batches", _SHORT)
        step_ms = 1e3 * self._sum("step_seconds", _SHORT) / max(self._sum("steps", _SHORT), 1)
        stepping = self._sum("step_seconds", _SHORT) / _SHORT
        slow = step_ms / (_STEP_SHARE * goal.inter_token_ms)
        needs = (
            Need(caches / goal.kv_pressure, f"the KV caches are {min(caches / ready, 1):.0%} full"),
            Need(batches / goal.kv_pressure, f"the batches are {batches / ready:.0%} full"),
            # A step for one sequence is no quicker with more workers.
            Need(min(stepping * slow, self._mean("streams", _SHORT)), f"a step takes {step_ms:.0f} ms"),
        )
        return max(needs, key=_replicas)

    def _window(self, seconds: float) -> list[_Sample]:
        start = self._samples[-1].time - max(seconds, 0.5)
        return [sample for sample in self._samples if sample.time > start]

    def _sum(self, name: str, seconds: float) -> float:
        return float(sum(getattr(sample, name) for sample in self._window(seconds)))

    def _mean(self, name: str, seconds: float) -> float:
        return self._sum(name, seconds) / len(self._window(seconds))


def _replicas(need: Need) -> float:
    return need.replicas
