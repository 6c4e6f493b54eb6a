"""A cluster in simulated time: the real placement, autoscaler and schedulers, with no tensor and no socket.

Left out are failures, the swap space, and moves of requests for the sake of load or memory.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batonserve.bench.simulator.profile import Profile
from batonserve.bench.simulator.simulated_worker import Clock, Part, SimulatedWorker, Surroundings
from batonserve.bench.workloads.traces import Arrival
from batonserve.engine.sequence import Sequence, State
from batonserve.messages import ROLES, Donor, Role
from batonserve.router.control.autoscaler import Autoscaler
from batonserve.router.control.role_assignment import relabel, size_deployments
from batonserve.router.dispatch.admission import POLL_SECONDS, has_slack, in_time
from batonserve.router.dispatch.placement import HORIZON, Needs, Placement, Policy, place
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.router.registry.prefix_index import PREFIX_TOKENS
from batonserve.scaling import Counts, Scaling

_HOP_SECONDS = 0.002
"""Of a request's way through the network and the channels."""
_SPLIT, _UNDIVIDED = Needs(), Needs(undivided=True)


@dataclass(frozen=True)
class Conditions:
    profile: Profile
    link_rate: float = 40e9
    """Bytes a second into each worker."""
    start_seconds: float = 60
    window_seconds: float = 600
    share: float = 0.9
    """Of the requests that arrive in each window, which must meet the objectives."""
    request_seconds: float = 0.0034
    """Of an ingress's processor, for each request. There are taken to be enough ingresses for the streams."""


@dataclass
class Outcome:
    first_tokens: list[float] = field(default_factory=list)
    gaps: Counter[float] = field(default_factory=Counter)
    missed: Counter[int] = field(default_factory=Counter)
    """By window."""
    arrived: Counter[int] = field(default_factory=Counter)
    output_tokens: int = 0
    seconds: float = 0.0
    gpu_seconds: float = 0.0
    """From the first arrival until the last, with the workers that are starting."""
    decisions: list[tuple[float, Counts, str]] = field(default_factory=list)
    passed: bool = True
    whole: bool = True
    """False if it was given up at its first failing window."""

    @property
    def shares(self) -> list[float]:
        return [1 - self.missed[window] / count for window, count in sorted(self.arrived.items())]

    def gap(self, percentile: float) -> float:
        times = sorted(self.gaps) or [0.0]
        ranks = np.cumsum([self.gaps[time] for time in times])
        return times[int(np.searchsorted(ranks, ranks[-1] * percentile / 100))]


class _Request:
    """Its way through the workers. `known` and `keys` are all that a resume needs."""

    decoder: SimulatedWorker
    sequence: Sequence

    def __init__(self, cluster: Simulation, arrival: Arrival, keys: list[Any]) -> None:
        self.cluster, self.arrival, self.keys = cluster, arrival, keys
        self.known, self.limit = arrival.prompt, arrival.prompt + arrival.output
        self.first: float | None = None
        self.moved_at: float | None = None
        self.late = self.deferred = False

    def start(self, decoder: SimulatedWorker, source: SimulatedWorker | None, donor: Donor | None) -> None:
        self.decoder = decoder
        self.sequence = decoder.scheduler.sequence(self.known, self.limit, self.keys, self.known - self.arrival.prompt)
        if source:
            _Handoff(self, source, donor)
        else:
            self.cluster.borrow(decoder, self.sequence, Part(self.token, owner=self), donor)

    def token(self) -> None:
        cluster, decoder, now = self.cluster, self.decoder, self.cluster.clock.now
        if self.first is None:
            self.first = now - self.arrival.seconds + _HOP_SECONDS
            cluster.began(self)
        elif self.moved_at is not None and now - self.moved_at > cluster.around.gap_seconds:
            self.miss()
        self.moved_at = None
        if self.sequence.state is State.DONE:
            self.leave()
            cluster.ended(self)
        elif decoder.report.state != "ready":  # it began after the others had left
            decoder.ask(cluster.evacuate, decoder)

    def leave(self) -> None:
        part = self.decoder.parts[self.sequence]
        if part.last_step is not None and (self.decoder.slow_step > part.first_step or self.sequence.preemptions):
            self.miss()
        self.known = len(self.sequence.tokens)
        self.decoder.remove(self.sequence)

    def miss(self) -> None:
        if not self.late:
            self.late = True
            self.cluster.missed(self)


class _Handoff:
    """The reader reserves blocks at the first offer, and reads beside the prefill. Then the source confirms.

    A worker acts only between its steps, so a busy reader spends one on each of these.
    """

    def __init__(self, request: _Request, source: SimulatedWorker, donor: Donor | None) -> None:
        self._request, self._source, self._decoder = request, source, request.decoder
        self._job = source.scheduler.sequence(request.known - 1, None, request.keys)
        self._offered = self._computed = False
        self._read_at: float | None = None
        self._hold(1)
        self._decoder.ask(request.cluster.borrow, source, self._job, Part(on_step=self._offer), donor)

    def _hold(self, sign: int) -> None:
        self._decoder.pending += sign
        self._decoder.pending_blocks += sign * self._decoder.scheduler.cache.layout.most_blocks(self._request.known)
        self._decoder.pending_tokens += sign * min(self._request.arrival.output, HORIZON)

    def _offer(self) -> None:
        request = self._request
        if not self._offered:
            self._offered, request.sequence.offered = True, request.known - 1
            self._hold(-1)
            reserved = functools.partial(self._decoder.ask, self._reserved)
            self._decoder.add(request.sequence, Part(self._token, on_blocks=reserved, owner=request))
        if self._job.state is State.PINNED:
            self._computed = True
            self._finish()

    def _reserved(self) -> None:
        sequence = self._request.sequence
        self._read_at = self._request.cluster.read(self._decoder, sequence.offered - sequence.computed)
        self._finish()

    def _finish(self) -> None:
        if self._computed and self._read_at is not None:
            cluster = self._request.cluster
            piece = min(self._request.known, cluster.conditions.profile.max_rows) / 4  # the last group of layers
            ended = max(self._read_at, cluster.clock.now + piece * cluster.token_seconds + cluster.state_seconds)
            cluster.clock.at(ended, self._decoder.ask, self._source.ask, self._release)

    def _release(self) -> None:
        held = self._job.state is State.PINNED
        self._source.remove(self._job)
        self._decoder.tell(self._decoder.scheduler.filled, self._request.sequence, held)

    def _token(self) -> None:
        if self._read_at is None:  # the reader's own cache came to have it all
            self._source.ask(self._source.remove, self._job)
        self._decoder.parts[self._request.sequence].on_token = self._request.token
        self._request.token()


class Simulation:
    def __init__(self, conditions: Conditions, scaling: Scaling, start: Counts) -> None:
        profile = conditions.profile
        self.conditions, self.clock, self.outcome = conditions, Clock(), Outcome()
        self.around = Surroundings(self.clock, profile, scaling.decode.inter_token_ms / 1e3, self.outcome.gaps)
        self.token_seconds = profile.token_bytes / conditions.link_rate
        self._scaling, self._wanted, self._replicas = scaling, start, start
        self._autoscaler = Autoscaler()
        self._ingress = IngressReport("")
        self._names, self._fresh_keys = itertools.count(), 0
        self._workers: dict[str, SimulatedWorker] = {}
        self._starting: list[tuple[float, Role]] = []
        self._deferred: deque[_Request] = deque()
        self._allowed: dict[int, float] = {}
        for role in ROLES:
            for _ in range(start[role]):
                self._join(role)
        self._layout = next(iter(self._workers.values())).scheduler.cache.layout
        self._size = self._layout.block_size
        self._policy = Policy(self._layout, profile.block_size, 0)
        self.state_seconds = profile.state_blocks * profile.block_size * self.token_seconds

    def run(self, arrivals: list[Arrival], give_up: bool = False) -> Outcome:
        """`arrivals` are in order, and fit the context. With `give_up`, it ends as soon as it cannot pass."""
        outcome, second, read_at = self.outcome, 0, 0.0
        outcome.arrived.update(map(self._window, arrivals))
        self._allowed = {
            window: (1 - self.conditions.share) * count + 1e-9 for window, count in outcome.arrived.items()
        }
        outcome.decisions.append((0.0, self._wanted, "The start"))
        for arrival in arrivals:
            while second < arrival.seconds:
                self.clock.run(second)
                self._autoscale(min(arrivals[-1].seconds - second, 1))
                second += 1
            self.clock.run(arrival.seconds)
            self._ingress.streams += 1
            ingresses = max(self._wanted["ingress"], math.ceil(self._ingress.streams / self._scaling.ingress.streams))
            read_at = max(read_at, arrival.seconds) + self.conditions.request_seconds / ingresses
            self.clock.at(read_at, self._arrive, _Request(self, arrival, self._keys(arrival)))
            if give_up and not outcome.passed:
                outcome.whole = False
                return outcome
        while self._ingress.streams:
            self.clock.run(self.clock.now + 1)
        return outcome

    def borrow(self, worker: SimulatedWorker, sequence: Sequence, part: Part, donor: Donor | None) -> None:
        def read() -> None:
            ended = self.read(worker, sequence.offered - sequence.computed)
            self.clock.at(ended, worker.tell, worker.scheduler.filled, sequence, True)

        if donor and (donor.attempt or self.token_seconds < worker.report.token_ms / 1e3):
            sequence.offered, part.on_blocks = donor.tokens, read
        worker.add(sequence, part)

    def read(self, worker: SimulatedWorker, tokens: int) -> float:
        """Gives when it ends."""
        seconds = tokens * self.token_seconds + self.state_seconds
        worker.link_free_at = max(worker.link_free_at, self.clock.now) + seconds
        return worker.link_free_at

    def began(self, request: _Request) -> None:
        assert request.first is not None
        limit = self._scaling.first_token_limit(self.conditions.profile.prefill_seconds(request.arrival.prompt))
        self.outcome.first_tokens.append(request.first)
        self._ingress.first_tokens += 1
        if request.first > limit:
            self._ingress.found_late += not request.deferred
            request.miss()

    def missed(self, request: _Request) -> None:
        self.outcome.missed[window := self._window(request.arrival)] += 1
        self.outcome.passed &= self.outcome.missed[window] <= self._allowed[window]

    def ended(self, request: _Request) -> None:
        self._ingress.streams -= 1
        self.outcome.output_tokens += request.arrival.output
        self.outcome.seconds = self.clock.now

    def evacuate(self, worker: SimulatedWorker) -> None:
        """Move the answers that are under way, with their KV."""
        if any(other.report.state == "ready" and other.report.role == "decode" for other in self._workers.values()):
            worker.scheduler.wake_all()
            for part in [part for part in worker.parts.values() if part.last_step is not None]:
                part.owner.leave()
                part.owner.moved_at = self.clock.now
                self._start(part.owner, self._place(part.owner, _UNDIVIDED), Donor("", part.owner.known - 1, "moved"))

    def _arrive(self, request: _Request) -> None:
        placement, blocks = self._place(request, _SPLIT), self._layout.decoding_blocks(request.known + 1)
        if not self._scaling.defer_s or in_time(placement, blocks, self._scaling, bool(self._deferred)):
            return self._start(request, placement)
        if not self._deferred:
            self.clock.at(self.clock.now + POLL_SECONDS, self._release)
        self._deferred.append(request)
        request.deferred = True
        self._ingress.found_late += 1
        self._ingress.deferred_tokens += request.known

    def _release(self) -> None:
        while self._deferred:
            placement = self._place(request := self._deferred[0], _SPLIT)
            overdue = self.clock.now >= request.arrival.seconds + self._scaling.defer_s
            if not (overdue or has_slack(placement, self._layout.decoding_blocks(request.known + 1), self._scaling)):
                return self.clock.at(self.clock.now + POLL_SECONDS, self._release)
            self._ingress.deferred_tokens -= self._deferred.popleft().known
            self._start(request, placement)

    def _place(self, request: _Request, needs: Needs) -> Placement:
        members = [worker.refresh() for worker in self._workers.values()]
        shared = request.keys[: (request.known - 1) // self._size] if request.arrival.prefixes else []
        for worker in self._workers.values():
            cache = worker.scheduler.cache
            blocks = sum(1 for _ in itertools.takewhile(cache.pool.has, shared))
            worker.member.cached_blocks = (
                cache.states.latest(shared, blocks, cache.pool.has) if cache.states else blocks
            )
        placement = place(members, request.known, request.limit - request.known, self._policy, needs)
        assert placement, "some worker is always ready"
        return placement

    def _start(self, request: _Request, placement: Placement, giver: Donor | None = None) -> None:
        for share in placement.shares:
            share.member.claimed_ms += share.cost_ms
            share.member.claims_made += 1
        decoder, *source = (self._workers[share.member.report.id] for share in placement.shares)
        request.start(decoder, source[0] if source else None, giver or placement.donor)

    def _keys(self, arrival: Arrival) -> list[Any]:
        """A block of a shared prefix is named by the trace's id for its last token. Others are below 0."""
        size, covered = self._size, min(arrival.prompt, len(arrival.prefixes) * PREFIX_TOKENS)
        ends = (divmod(end, PREFIX_TOKENS) for end in range(size - 1, covered, size))
        keys = [arrival.prefixes[run] * PREFIX_TOKENS + rest for run, rest in ends]
        first = self._fresh_keys = self._fresh_keys - ((arrival.prompt + arrival.output) // size - len(keys))
        keys += range(first, first + (arrival.prompt + arrival.output) // size - len(keys))
        return [b"%d" % key for key in keys] if self._layout.state_groups else keys  # a snapshot's key is made of bytes

    def _window(self, arrival: Arrival) -> int:
        return int(arrival.seconds // self.conditions.window_seconds)

    def _join(self, role: Role) -> None:
        name = f"{role}-{next(self._names)}"
        self._workers[name] = SimulatedWorker(name, role, self.around)

    def _autoscale(self, seconds: float) -> None:
        """What the leading ingress and Serve do in a second."""
        now, workers = self.clock.now, self._workers
        while self._starting and self._starting[0][0] <= now:
            self._join(self._starting.pop(0)[1])
        for name in [name for name, w in workers.items() if w.report.state != "ready" and not (w.parts or w.pending)]:
            del workers[name]
        reports = [worker.refresh().report for worker in workers.values()]
        if change := self._autoscaler.decide(now, self._scaling, self._wanted, reports, [self._ingress]):
            self._wanted = change[0]
            self.outcome.decisions.append((now, *change))
        for name, role in relabel(reports, self._wanted, {}).items():
            worker, workers[name].report.role = workers[name], role
            if role == "prefill" and any(part.last_step is not None for part in worker.parts.values()):
                worker.ask(self.evacuate, worker)
        before, self._replicas = self._replicas, size_deployments(self._replicas, reports, self._wanted, {})
        for home in ROLES:
            self._starting += [(now + self.conditions.start_seconds, home)] * (self._replicas[home] - before[home])
            for _ in range(before[home] - self._replicas[home]):
                self._stop(home)
        self.outcome.gpu_seconds += seconds * (len(workers) + len(self._starting))

    def _stop(self, home: Role) -> None:
        """Serve stops a replica that is starting, or else the newest."""
        if starting := [entry for entry in self._starting if entry[1] == home]:
            return self._starting.remove(starting[-1])
        worker = next(w for w in reversed(self._workers.values()) if (w.report.home, w.report.state) == (home, "ready"))
        worker.report.state = "draining"
        worker.ask(self.evacuate, worker)
