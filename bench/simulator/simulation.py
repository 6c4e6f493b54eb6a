"""A cluster in simulated time: the real placement, autoscaler and schedulers, with no tensor and no socket.

Left out are failures, the swap space and the disk.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batonserve.bench.simulator.profile import Profile
from batonserve.bench.simulator.simulated_request import SimulatedRequest
from batonserve.bench.simulator.simulated_worker import Clock, SimulatedWorker, Surroundings
from batonserve.bench.workloads.traces import Arrival
from batonserve.engine.cache.hits import snapshot_hit
from batonserve.engine.sequence import Sequence
from batonserve.messages import ROLES, Donor, Role
from batonserve.router.control.autoscaler import Autoscaler
from batonserve.router.control.role_assignment import relabel, size_deployments
from batonserve.router.dispatch.fleet import SHORTLISTED
from batonserve.router.dispatch.placement import Needs, Placement, Policy, choose_moves, place
from batonserve.router.dispatch.request_state import MAX_MOVES
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.router.registry.interface import HEARTBEAT_SECONDS, Member
from batonserve.router.registry.prefix_index import PREFIX_TOKENS
from batonserve.scaling import Counts, Scaling
from batonserve.settings import Settings

_MIN_LOAD_SCORE = Settings.model_fields["scheduler_min_load_score"].default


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
    begins: float = 0.0
    """The Unix time of the first arrival, for a schedule."""


@dataclass
class Outcome:
    first_tokens: list[float] = field(default_factory=list)
    gaps: Counter[float] = field(default_factory=Counter)
    missed: Counter[int] = field(default_factory=Counter)
    """By window."""
    arrived: Counter[int] = field(default_factory=Counter)
    splits: int = 0
    """The requests whose prompt and answer were given to different workers."""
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


def _shortlist(members: list[Member]) -> list[Member]:
    """As Redis gives it: the least loaded of each kind, and one with the most of the prompt."""
    if len(members) <= SHORTLISTED:
        return members
    most_cached = max(members, key=lambda member: member.cached_blocks)
    listed = []
    counts = Counter[tuple[object, ...]]()
    for member in sorted(members, key=lambda member: (member.load, member.claims_made)):
        kind = member.report.role, member.report.state, member.report.streams > 0
        counts[kind] += 1
        if counts[kind] <= SHORTLISTED or member is most_cached:
            listed.append(member)
    return listed


class Simulation:
    def __init__(self, conditions: Conditions, scaling: Scaling, start: Counts) -> None:
        profile = conditions.profile
        self.conditions, self.clock, self.outcome = conditions, Clock(), Outcome()
        self.around = Surroundings(
            self.clock,
            profile,
            scaling.decode.inter_token_ms / 1e3,
            conditions.start_seconds,
            conditions.link_rate,
            self._shed,
            self.outcome.gaps,
        )
        self._scaling, self._wanted, self._replicas = scaling, start, start
        self._autoscaler = Autoscaler()
        self._ingress = IngressReport("")
        self._names, self._fresh_keys = itertools.count(), 0
        self._workers: dict[str, SimulatedWorker] = {}
        self._starting: list[tuple[float, Role]] = []
        self._needs = Needs(scaling=scaling)
        self._unanswered: dict[SimulatedRequest, None] = {}
        self._allowed: dict[int, float] = {}
        for role in ROLES:
            for _ in range(start[role]):
                self._join(role)
        self._layout = next(iter(self._workers.values())).scheduler.cache.layout
        self._size = self._layout.block_size
        self._policy = Policy(self._layout, profile.block_size, _MIN_LOAD_SCORE)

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
                self._rebalance()
                self._autoscale(min(arrivals[-1].seconds - second, 1))
                second += 1
            self.clock.run(arrival.seconds)
            self._ingress.streams += 1
            ingresses = max(self._wanted["ingress"], math.ceil(self._ingress.streams / self._scaling.ingress.streams))
            read_at = max(read_at, arrival.seconds) + self.conditions.request_seconds / ingresses
            self.clock.at(read_at, self._arrive, SimulatedRequest(self, arrival, self._keys(arrival)))
            if give_up and not outcome.passed:
                outcome.whole = False
                return outcome
        while self._ingress.streams:
            self.clock.run(self.clock.now + 1)
            self._rebalance()
        return outcome

    def began(self, request: SimulatedRequest) -> None:
        assert request.first is not None
        limit = self._scaling.first_token_limit(self.conditions.profile.prefill_seconds(request.arrival.prompt))
        del self._unanswered[request]
        self.outcome.first_tokens.append(request.first)
        self._ingress.first_tokens += 1
        if request.first > limit:
            self._ingress.late_first_tokens += 1
            request.miss()

    def missed(self, request: SimulatedRequest) -> None:
        self.outcome.missed[window := self._window(request.arrival)] += 1
        self.outcome.passed &= self.outcome.missed[window] <= self._allowed[window]

    def ended(self, request: SimulatedRequest) -> None:
        self._ingress.streams -= 1
        self.outcome.output_tokens += request.arrival.output
        self.outcome.seconds = self.clock.now

    def evacuate(self, worker: SimulatedWorker) -> None:
        """Move the answers that are under way, with their KV."""
        if any(other.report.state == "ready" and other.report.role == "decode" for other in self._workers.values()):
            worker.scheduler.wake_all()
            for part in [part for part in worker.parts.values() if part.last_step is not None]:
                self._migrate(worker, part.owner, room=False)

    def _shed(self, worker: SimulatedWorker, sequence: Sequence) -> None:
        def move() -> None:
            part = worker.parts.get(sequence)
            request = part.owner if part and part.last_step is not None else None
            worker.scheduler.wake_all()
            if request and request.moves < MAX_MOVES and self._migrate(worker, request, room=True):
                request.moves += 1
            else:
                worker.shedding.refused(sequence.id)

        worker.ask(move)

    def _migrate(self, worker: SimulatedWorker, request: SimulatedRequest, room: bool) -> bool:
        """False if there is nowhere to go."""
        request.known = len(request.sequence.tokens)
        needs = dataclasses.replace(self._needs, avoid=[worker.report.id], undivided=True, room=room, migrating=True)
        placement = self._place(request, needs)
        if placement:
            request.leave()
            request.moved_at = self.clock.now
            self._start(request, placement, Donor("", request.known - 1, "moved"))
        return bool(placement)

    def _arrive(self, request: SimulatedRequest) -> None:
        placement = self._place(request, self._needs)
        assert placement, "some worker is always ready"
        self.outcome.splits += placement.prefill is not None
        self._unanswered[request] = None
        self._start(request, placement)

    def _rebalance(self) -> None:
        """Once a second, queued requests move to workers that have no queue."""
        long_ago = self.clock.now - HEARTBEAT_SECONDS
        stalled = [each for each in reversed(self._unanswered) if each.placed_at < long_ago and each.moves < MAX_MOVES]
        if not stalled:
            return
        members = [worker.refresh() for worker in self._workers.values()]
        placements = [(str(index), request.placement) for index, request in enumerate(stalled)]
        for index, queue in choose_moves(members, placements, self._policy, self._scaling.strict_pools):
            request = stalled[int(index)]
            needs = dataclasses.replace(self._needs, avoid=[request.placement.worker_for(queue)])
            placement = self._place(request, needs)
            if placement and request.recall(queue):
                request.moves += 1
                self._start(request, placement)

    def _place(self, request: SimulatedRequest, needs: Needs) -> Placement | None:
        members = [worker.refresh() for worker in self._workers.values()]
        shared = request.keys[: (request.known - 1) // self._size] if request.arrival.prefixes else []
        for worker in self._workers.values():
            cache = worker.scheduler.cache
            blocks = sum(1 for _ in itertools.takewhile(cache.pool.has, shared))
            worker.member.cached_blocks = snapshot_hit(shared, blocks, cache.pool.has) if cache.states else blocks
        return place(_shortlist(members), request.known, request.limit - request.known, self._policy, needs)

    def _start(self, request: SimulatedRequest, placement: Placement, giver: Donor | None = None) -> None:
        for share in placement.shares:
            share.member.add_claim(share.cost_ms, share.stream_tokens)
        decoder, *source = (self._workers[share.member.report.id] for share in placement.shares)
        request.start(placement, decoder, source[0] if source else None, giver or placement.donor)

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
        if change := self._autoscaler.decide(
            self.conditions.begins + now, self._scaling, self._wanted, reports, [self._ingress]
        ):
            self._wanted = change[0]
            self.outcome.decisions.append((now, *change))
        for name, role in relabel(reports, self._wanted, {}).items():
            worker, workers[name].report.role = workers[name], role
            if (
                role == "prefill"
                and self._scaling.strict_pools
                and any(part.last_step is not None for part in worker.parts.values())
            ):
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
