"""A request's way through the workers of a simulated cluster."""

from __future__ import annotations

import functools
from typing import Any, Protocol

from batonserve.bench.simulator.simulated_worker import Part, SimulatedWorker, Surroundings
from batonserve.bench.workloads.traces import Arrival
from batonserve.engine.sequence import Sequence, State
from batonserve.messages import Donor, Role
from batonserve.router.dispatch.placement import Placement

_HOP_SECONDS = 0.002
"""Of a request's way through the network and the channels."""


class Cluster(Protocol):
    around: Surroundings

    def began(self, request: SimulatedRequest) -> None: ...

    def missed(self, request: SimulatedRequest) -> None: ...

    def ended(self, request: SimulatedRequest) -> None: ...

    def evacuate(self, worker: SimulatedWorker) -> None: ...


class SimulatedRequest:
    """Its way through the workers. `known` and `keys` are all that a resume needs."""

    decoder: SimulatedWorker
    sequence: Sequence
    placement: Placement
    placed_at: float

    def __init__(self, cluster: Cluster, arrival: Arrival, keys: list[Any]) -> None:
        self.cluster, self.arrival, self.keys = cluster, arrival, keys
        self.known, self.limit = arrival.prompt, arrival.prompt + arrival.output
        self.first: float | None = None
        self.moved_at: float | None = None
        self.late = False
        self.moves = 0
        self._handoff: _Handoff | None = None

    def start(
        self, placement: Placement, decoder: SimulatedWorker, source: SimulatedWorker | None, donor: Donor | None
    ) -> None:
        now = self.cluster.around.clock.now
        self.placement = placement
        self.placed_at = now
        self.decoder = decoder
        self.sequence = decoder.scheduler.sequence(self.known, self.limit, self.keys, self.known - self.arrival.prompt)
        self.sequence.aim_for(placement.objectives, self.arrival.seconds if self.first is None else now)
        self._handoff = _Handoff(self, source, donor) if source else None
        if not source:
            decoder.borrow(self.sequence, Part(self.token, owner=self), donor)

    def recall(self, queue: Role) -> bool:
        """Take it back, if it still waits for a worker of that role."""
        if self._handoff:
            return queue == "prefill" and self._handoff.cancel()
        if self.sequence.state is not State.WAITING:
            return False
        self.decoder.remove(self.sequence)
        return True

    def token(self) -> None:
        cluster, decoder, now = self.cluster, self.decoder, self.cluster.around.clock.now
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
        if part.last_step is not None:
            sat_out = self.decoder.scheduler.steps + self.limit - len(self.sequence.tokens) > part.last_step
            if sat_out or self.decoder.slow_step > part.first_step or self.sequence.preemptions:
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

    def __init__(self, request: SimulatedRequest, source: SimulatedWorker, donor: Donor | None) -> None:
        self._request, self._source, self._decoder = request, source, request.decoder
        self._job = source.scheduler.sequence(request.known - 1, None, request.keys)
        self._offered = self._computed = False
        self._read_at: float | None = None
        objectives = request.sequence.objectives
        self._job.aim_for(objectives and objectives.for_source(), request.arrival.seconds)
        self._decoder.pending[request.sequence] = None
        self._decoder.ask(source.borrow, self._job, Part(on_step=self._offer), donor)

    def cancel(self) -> bool:
        """Unless the source has begun."""
        if self._offered or self._job.state is not State.WAITING or self._job not in self._source.parts:
            return False
        self._source.remove(self._job)
        del self._decoder.pending[self._request.sequence]
        return True

    def _offer(self) -> None:
        request = self._request
        if not self._offered:
            self._offered, request.sequence.offered = True, request.known - 1
            del self._decoder.pending[request.sequence]
            reserved = functools.partial(self._decoder.ask, self._reserved)
            self._decoder.add(request.sequence, Part(self._token, on_blocks=reserved, owner=request))
        if self._job.state is State.PINNED:
            self._computed = True
            self._finish()

    def _reserved(self) -> None:
        sequence = self._request.sequence
        self._read_at = self._decoder.read(sequence.offered - sequence.computed)
        self._finish()

    def _finish(self) -> None:
        if self._computed and self._read_at is not None:
            around = self._request.cluster.around
            piece = min(self._request.known, around.profile.max_rows) / 4  # the last group of layers
            ended = max(self._read_at, around.clock.now + around.read_seconds(piece))
            around.clock.at(ended, self._decoder.ask, self._source.ask, self._release)

    def _release(self) -> None:
        held = self._job.state is State.PINNED
        self._source.remove(self._job)
        self._decoder.tell(self._decoder.scheduler.filled, self._request.sequence, held)

    def _token(self) -> None:
        if self._read_at is None:  # the reader's own cache came to have it all
            self._source.ask(self._source.remove, self._job)
        self._decoder.parts[self._request.sequence].on_token = self._request.token
        self._request.token()
