"""What the last moments' reports ask of each pool. Loads are in replicas, and are real numbers."""

import itertools
import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from batonserve.messages import Role, WorkerReport
from batonserve.router.control.pools import Pool
from batonserve.router.control.worker_time import Limit, Totals, seconds_needed
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.scaling import Scaling

LOAD_SECONDS = 30
"""Over which a load is averaged."""
_BURST_SECONDS = 5
"""Over which a burst is. A queue that lasts as long is a backlog."""
_LATE_SECONDS = 120
_CROWDED = 0.5
"""If a smaller share of the workers is busy, prompts that queue wait for a link or for room, and not for a worker."""
_LATE = 0.1
"""The share of first tokens that may be late."""


class Demand(NamedTuple):
    load: float
    """For the work that arrives, whether or not the pool keeps up with it."""
    burst: float
    purpose: str
    """What the load needs its replicas for."""
    backlog_seconds: float = 0.0
    late: float = 0.0
    """The share of first tokens that are late, if that is too many and more replicas would help."""


@dataclass
class _Sample:
    """What happened since the one before, and how things stood then."""

    time: float
    seconds: float
    work: defaultdict[Role, float] = field(default_factory=lambda: defaultdict(float))
    """In seconds of a replica."""
    limits: defaultdict[Role, list[Limit]] = field(default_factory=lambda: defaultdict(list))
    """Of each worker that did any."""
    prefill_tokens: float = 0
    queued_tokens: int = 0
    queued_seconds: float = 0.0
    decoding: float = 0
    """The streams that get tokens."""
    streams: int = 0
    first_tokens: int = 0
    late_first_tokens: int = 0
    crowded: bool = False
    """Whether prompts wait for each other."""


class DemandMeter:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque()
        self._totals: dict[str, Totals] = {}  # of each worker, at the last sample
        self._first_tokens: dict[str, tuple[int, int]] = {}  # all and the late ones, of each ingress
        self._ready: Counter[Role] = Counter()
        self._settled_at = math.inf  # since when the same workers have served, with no backlog from before

    def observe(
        self, now: float, scaling: Scaling, wanted: int, workers: list[WorkerReport], ingresses: list[IngressReport]
    ) -> None:
        """`wanted` is the number of workers that have been asked for."""
        sample = _Sample(now, now - self._samples[-1].time if self._samples else 0.0)
        self._add_workers(sample, scaling, workers)
        self._add_ingresses(sample, ingresses)
        self._samples.append(sample)
        while self._samples[0].time < now - _LATE_SECONDS:
            self._samples.popleft()

        replicas = [worker for worker in workers if not worker.rank]
        ready = Counter(worker.role for worker in replicas if worker.state == "ready")
        if ready != self._ready or len(replicas) < wanted:
            self._ready = ready
            self._settled_at = math.inf
        elif self._backlog_seconds() < ready.total() * scaling.first_token_limit(0):
            self._settled_at = min(self._settled_at, now)

    def demand(self, pool: Pool, scaling: Scaling) -> Demand:
        if pool.name == "ingress":
            streams = sum(sample.streams * sample.seconds for sample in self._last(_BURST_SECONDS)) / _BURST_SECONDS
            load = streams / scaling.ingress.streams
            return Demand(load, load, f"for {streams:.0f} streams")

        load = self._load(pool.roles)
        burst = self._busy(pool.roles, _BURST_SECONDS)
        purpose = self._purpose(pool.roles)
        if "prefill" not in pool.roles:
            return Demand(load, max(burst, load), purpose)
        if not load and any(sample.prefill_tokens for sample in self._last(LOAD_SECONDS)):
            load = 0.1  # an empty prefill pool leaves its prompts to the other, and should have one worker

        backlog = 0.0
        if burst >= _CROWDED * sum(self._ready[role] for role in pool.roles):
            backlog = self._backlog_seconds()
            recent = self._last(_BURST_SECONDS + 1)
            burst += (recent[0].queued_seconds - recent[-1].queued_seconds) / _BURST_SECONDS
        return Demand(load, max(burst, load), purpose, backlog, self._late_share())

    def _add_workers(self, sample: _Sample, scaling: Scaling, workers: list[WorkerReport]) -> None:
        totals = {worker.id: Totals.of(worker) for worker in workers}
        work = {}
        for worker in workers:
            done = totals[worker.id].since(self._totals.get(worker.id, totals[worker.id]))
            seconds, limit = seconds_needed(worker, done, scaling.decode)
            work[worker.id] = seconds
            ranks = worker.ranks if worker.data_parallel else 1  # each of which reports
            sample.work[worker.role] += seconds / ranks
            if seconds:
                sample.limits[worker.role].append(limit)
            sample.prefill_tokens += done.prefill_tokens
            sample.queued_tokens += worker.queued_tokens
            sample.queued_seconds += (worker.queued_seconds + worker.deferred_seconds) / ranks
            sample.decoding += done.generated_tokens / max(done.steps, 1)
        self._totals = totals
        prefillers = [worker for worker in workers if worker.role == "prefill" and scaling.strict_pools] or workers
        queues = sum(worker.queued_tokens > 0 for worker in prefillers)
        busy = sum(work[worker.id] for worker in prefillers) / max(sample.seconds, 1)
        sample.crowded = min(queues, busy) >= _CROWDED * len(prefillers)

    def _add_ingresses(self, sample: _Sample, ingresses: list[IngressReport]) -> None:
        counts = {ingress.id: (ingress.first_tokens, ingress.late_first_tokens) for ingress in ingresses}
        for ingress in ingresses:
            first_tokens, late = self._first_tokens.get(ingress.id, counts[ingress.id])
            sample.first_tokens += ingress.first_tokens - first_tokens
            sample.late_first_tokens += ingress.late_first_tokens - late
            sample.streams += ingress.streams
        self._first_tokens = counts

    def _load(self, roles: tuple[Role, ...]) -> float:
        most_streams = max(sample.streams for sample in self._last(LOAD_SECONDS))  # one stream uses one worker
        return min(self._busy(roles, LOAD_SECONDS) * self._arriving_share(), max(most_streams, 1))

    def _busy(self, roles: tuple[Role, ...], seconds: float) -> float:
        """The replicas that the work which was done needs. Time before the first sample counts as idle."""
        window = self._last(seconds)
        seconds = max(sum(sample.seconds for sample in window), seconds)
        return sum(sample.work[role] for sample in window for role in roles) / seconds

    def _purpose(self, roles: tuple[Role, ...]) -> str:
        limits = Counter(
            limit for sample in self._last(_BURST_SECONDS) for role in roles for limit in sample.limits[role]
        )
        return max(limits, key=limits.__getitem__, default=Limit.COMPUTE).value

    def _arriving_share(self) -> float:
        """The work that arrives, over the work that is done. It is above 1 while a backlog grows."""
        window = self._last(LOAD_SECONDS)
        before = self._last(LOAD_SECONDS + _BURST_SECONDS)[len(window) :]
        backlog = min(sample.queued_tokens for sample in self._last(_BURST_SECONDS))
        earlier = min(sample.queued_tokens for sample in before or window[-1:])
        served = sum(sample.prefill_tokens for sample in window)
        share = max(1 + (backlog - earlier) / max(served, 1), 0)
        # Where long answers hold all the room, no prompt is served, and yet only so many wait.
        all_at_once = window[0].streams / max(window[0].decoding, 1)
        return min(share, max(all_at_once, 1))

    def _backlog_seconds(self) -> float:
        return min(sample.queued_seconds for sample in self._last(_BURST_SECONDS))

    def _late_share(self) -> float:
        """Lateness without queues has another cause, such as a slow link or a busy ingress."""
        watched = self._samples[-1].time - self._settled_at
        if watched < LOAD_SECONDS:
            return 0.0
        window = self._last(min(watched, _LATE_SECONDS))
        if not any(sample.crowded and sample.streams > self._ready.total() for sample in window):
            return 0.0
        late = sum(sample.late_first_tokens for sample in window)
        first_tokens = sum(sample.first_tokens for sample in window)
        beyond_chance = late - 2 * math.sqrt(late) > _LATE * first_tokens
        return late / first_tokens if beyond_chance else 0.0

    def _last(self, seconds: float) -> list[_Sample]:
        """The latest comes first."""
        since = self._samples[-1].time - seconds
        return list(itertools.takewhile(lambda sample: sample.time > since, reversed(self._samples)))
