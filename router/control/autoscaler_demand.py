"""How many replicas each deployment needs, going by the last moments' reports. A need is a real number."""

from collections import deque
from dataclasses import dataclass

from batonserve.messages import ROLES, WorkerReport
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.scaling import Deployment, Scaling

_SHORT = 8.0
"""Seconds of the past in which overload shows."""
_LONG = 40.0
"""Seconds of the past in which lateness shows."""
_BUSY = 0.85
"""The share of its time for which a prefill worker can be busy before bursts queue for long."""
_FULL = 0.95
_CATCH_UP_SECONDS = 120
_DECODE_GROWTH = 0.7
"""Decode's load grows more slowly than the prompts', because it is the long prompts that are deferred."""
_SURGE = 1.4
"""So many times the load that is served is no burst, but a change, and is answered at once."""
_LATE = 0.15
"""With a greater share of first tokens late, a pool grows."""
_NEARLY_LATE = 0.025
"""With this share late, it does not shrink."""
_STEP_SHARE = 0.7
"""Of the inter-token objective, which the mean step may take. The objective is for the longest."""


@dataclass(frozen=True)
class Need:
    replicas: float
    why: str
    for_bursts: float = 0.0
    """The part of it that only lateness asks for, and not the load."""

    def divided_by(self, workers: int) -> "Need":
        return Need(self.replicas / workers, self.why, self.for_bursts / workers)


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

    def add_worker(self, worker: WorkerReport, busy_seconds: float, steps: float, prefill_tokens: float) -> None:
        self.queued_seconds += worker.queued_tokens * worker.token_ms / 1e3
        kv_usage = worker.blocks_held / worker.blocks_total
        if worker.role == "prefill":
            self.prompt_seconds += busy_seconds
            if kv_usage > 0.5:  # so much is finished prompts that wait for room
                self.full_caches += kv_usage
        else:
            self.prompt_seconds += min(prefill_tokens * worker.token_ms / 1e3, busy_seconds)
            self.step_seconds += busy_seconds
            self.steps += steps
            self.full_caches += kv_usage
            self.full_batches += worker.running / worker.seats

    def add_ingress(self, ingress: IngressReport, token_ms: float, first_tokens: float, late: float) -> None:
        self.first_tokens += first_tokens
        self.late += late
        self.streams += ingress.streams
        self.deferred_seconds += ingress.deferred_tokens * token_ms / 1e3


class DemandEstimator:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque()
        self._counters: dict[str, tuple[float, ...]] = {}  # of each worker and ingress, at the last sample
        self._ready = {"prefill": 0, "decode": 0}
        self._steady_since = 0.0  # when the number of ready workers last changed
        self._workers_per_replica = 1

    def observe(self, now: float, workers: list[WorkerReport], ingresses: list[IngressReport]) -> None:
        sample = _Sample(now, now - self._samples[-1].time if self._samples else 0.0)
        growth = self._counter_growth(workers, ingresses)
        ready = {"prefill": 0, "decode": 0}
        for worker in workers:
            sample.add_worker(worker, *growth[worker.id])
            self._workers_per_replica = worker.ranks if worker.data_parallel else 1
            if worker.state == "ready":
                ready[worker.role] += 1
        token_ms = min((worker.token_ms for worker in workers), default=0)
        for ingress in ingresses:
            sample.add_ingress(ingress, token_ms, *growth[ingress.id])
        if ready != self._ready:
            self._ready = ready
            self._steady_since = now
        self._samples.append(sample)
        while self._samples[0].time < now - _LONG:
            self._samples.popleft()

    def needs(self, scaling: Scaling) -> dict[Deployment, Need]:
        streams = self._mean("streams", _SHORT)
        needs: dict[Deployment, Need] = {
            "prefill": Need(0, ""),
            "decode": self._decode_need(scaling),
            "ingress": Need(streams / scaling.ingress.streams, f"there are {streams:.0f} streams"),
        }
        backlog = min(sample.deferred_seconds for sample in self._window(2))
        if backlog:
            prompts, needs["decode"] = self._overload_needs(scaling, backlog, needs["decode"])
        else:
            prompts = self._prompt_need()

        prompt_pool: Deployment = "prefill" if scaling.prefill.max_replicas else "decode"
        load = max(needs[prompt_pool], prompts, key=_replicas)
        late = self._lateness_need(scaling, prompt_pool)
        if late.replicas > load.replicas:
            needs[prompt_pool] = Need(late.replicas, late.why, for_bursts=late.replicas - load.replicas)
        else:
            needs[prompt_pool] = load

        for role in ROLES:
            needs[role] = needs[role].divided_by(self._workers_per_replica)
        return needs

    def _counter_growth(self, workers: list[WorkerReport], ingresses: list[IngressReport]) -> dict[str, list[float]]:
        """What each one's counters have gained since the last sample, which is nothing for a newcomer."""
        counters: dict[str, tuple[float, ...]] = {}
        for worker in workers:
            counters[worker.id] = (worker.busy_seconds, worker.steps, worker.prefill_tokens)
        for ingress in ingresses:
            counters[ingress.id] = (ingress.first_tokens, ingress.found_late)
        growth = {}
        for name, current in counters.items():
            previous = self._counters.get(name, current)
            growth[name] = [max(new - old, 0) for new, old in zip(current, previous, strict=True)]
        self._counters = counters
        return growth

    def _overload_needs(self, scaling: Scaling, backlog: float, decode: Need) -> tuple[Need, Need]:
        """For prompts and for decoding, while `backlog` seconds of prompts are deferred."""
        served, arriving = self._prompt_rates(_SHORT)
        if arriving < _SURGE * served:
            served, arriving = self._prompt_rates(_LONG)
        # Deferred prompts fill the gaps between bursts, so they need no room for bursts of their own.
        offered = max(arriving, _BUSY * (arriving + backlog / max(scaling.defer_s, _SHORT)))
        overload = offered / served
        why = f"{backlog:.1f} s of prompts are deferred, and the load is {overload:.1f} times what is served"
        return Need(offered / _BUSY, why), Need(decode.replicas * max(overload, 1) ** _DECODE_GROWTH, why)

    def _prompt_rates(self, seconds: float) -> tuple[float, float]:
        """The workers that prompts keep busy, and that they would if none were deferred."""
        window = self._window(seconds)
        seconds = max(window[-1].time - window[0].time, 1)
        served = max(sum(sample.prompt_seconds for sample in window[1:]) / seconds, 0.1)
        grown = (window[-1].deferred_seconds - window[0].deferred_seconds) / seconds
        return served, served + grown

    def _prompt_need(self) -> Need:
        """The work that arrives is what was done and what the queue grew by. The queue is to be worked off too."""
        window = self._window(_LONG)
        seconds = max(sum(sample.seconds for sample in window), _SHORT)
        done = self._sum("prompt_seconds", _LONG) / seconds
        lately = self._sum("prompt_seconds", _SHORT) / _SHORT
        standing = min(sample.queued_seconds for sample in self._window(3))  # which a burst alone does not raise
        if self._blocked(_SHORT) or lately < _BUSY * self._ready["prefill"]:  # it is not for want of workers
            standing = 0.0
        queued_at_first = max(sample.queued_seconds for sample in window[:3]) if len(window) > 3 else 0.0
        grown = max(standing - queued_at_first, 0)
        if lately > max(done + grown / seconds, _FULL * self._ready["prefill"]):  # an overload has just begun
            done = lately
            seconds = _SHORT
        load = done + grown / seconds + standing / _CATCH_UP_SECONDS
        return Need(load / _BUSY, f"prompts keep {load:.1f} workers busy, with {standing:.1f} s of them queued")

    def _blocked(self, seconds: float) -> bool:
        """Prompts also queue when the decode pool has no room for them, and then more prefill workers do not help."""
        fullest = max(max(sample.full_caches, sample.full_batches) for sample in self._window(seconds))
        return fullest > _FULL * max(self._ready["decode"], 1)

    def _lateness_need(self, scaling: Scaling, pool: str) -> Need:
        """Bursts need more room than the mean load shows. Only what has happened on the present workers counts."""
        seconds = min(self._samples[-1].time - self._steady_since, _LONG)
        ready = self._ready[pool]
        late = self._sum("late", seconds)
        share = late / max(self._sum("first_tokens", seconds), 1)
        longest_queue = max(sample.queued_seconds + sample.deferred_seconds for sample in self._window(seconds))
        wait_ms = 1e3 * longest_queue / max(ready, 1)
        why = f"{share:.0%} of first tokens are late, behind up to {wait_ms:.0f} ms of queued tokens"
        if share < _NEARLY_LATE or wait_ms < scaling.prefill.first_token_ms / 4 or self._blocked(seconds):
            return Need(0, why)
        is_too_late = share > _LATE and late >= 5 and seconds >= _LONG / 2
        if is_too_late and not self._samples[-1].deferred_seconds:  # a backlog tells more exactly what is needed
            return Need(ready + 0.1, why)  # which asks for one more, but does not outweigh the other pool's load
        return Need(ready, why)

    def _decode_need(self, scaling: Scaling) -> Need:
        ready = max(self._ready["decode"], 1)
        target = scaling.decode
        caches = self._mean("full_caches", _SHORT)
        batches = self._mean("full_batches", _SHORT)
        step_ms = 1e3 * self._sum("step_seconds", _SHORT) / max(self._sum("steps", _SHORT), 1)
        stepping = self._sum("step_seconds", _SHORT) / _SHORT
        slow = step_ms / (_STEP_SHARE * target.inter_token_ms)
        needs = (
            Need(caches / target.kv_pressure, f"the KV caches are {min(caches / ready, 1):.0%} full"),
            Need(batches / target.kv_pressure, f"the batches are {batches / ready:.0%} full"),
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
