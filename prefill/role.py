"""The source's side of a handoff. Leases are timed on this worker's clock alone."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from batonserve.engine.cache.copies import last_snapshot, make_spare
from batonserve.engine.cache.spill_policy import lacks_room
from batonserve.engine.core import Engine
from batonserve.engine.sequence import KVSequence, Sequence, State
from batonserve.engine.step import Step
from batonserve.messages import (
    Donor,
    Message,
    Offer,
    PoolDescriptor,
    Prefill,
    Refused,
    Release,
    Released,
    differing_fields,
)


@dataclass
class _Job:
    reader: str
    sequence: KVSequence
    asked: Prefill
    lease: int
    preemptions: int | None = None
    """The sequence's, at the first offer."""


class PrefillRole:
    def __init__(
        self,
        engine: Engine,
        fingerprint: Callable[[], dict[str, str]],
        pool: PoolDescriptor,
        post: Callable[[str, Message], None],
        admit: Callable[[Sequence, float, Donor | None], None],
        surrender: Callable[[str], Sequence | None],
        hand_on_snapshot: Callable[[str, Sequence], None],
        lease_seconds: float,
        patience: float,
    ) -> None:
        """`admit` brings a sequence to the scheduler. `surrender` takes an attempt's sequence from the decode role.

        `hand_on_snapshot` proposes a finished job's snapshot to its reader.
        `fingerprint` gives what a reader must match. `patience` is how long a reader waits for each offer.
        """
        self._engine = engine
        self._fingerprint = fingerprint
        self._pool = pool
        self._post = post
        self._admit = admit
        self._surrender = surrender
        self._hand_on_snapshot = hand_on_snapshot
        self._serials = itertools.count(1)
        self._lease_seconds = lease_seconds
        self._reminder_seconds = patience / 4
        self._next_reminder = 0.0
        self._jobs: dict[str, _Job] = {}
        self._leases: dict[str, float] = {}  # attempt: expiry, earliest first

    @property
    def requests(self) -> int:
        return len(self._jobs)

    @property
    def deadline(self) -> float | None:
        return next(iter(self._leases.values()), None)

    def start(self, reader: str, asked: Prefill, now: float) -> None:
        if asked.attempt in self._jobs:
            return
        sequence = KVSequence.of(asked)
        sequence.aim_for(asked.objectives, now)
        objection = self._engine.objection(sequence.tokens, sequence.limit, asked)
        if differing := differing_fields(self._fingerprint(), asked.fingerprint):
            objection = f"the workers differ in {differing}"
        if objection:
            self._post(reader, Refused(asked.attempt, objection))
            return
        self._jobs[asked.attempt] = _Job(reader, sequence, asked, next(self._serials))
        if asked.takes and (migrant := self._surrender(asked.takes)):
            self._engine.scheduler.bequeath(migrant, sequence)
        elif asked.cached_only:
            self._engine.scheduler.lend(sequence)
        else:
            self._admit(sequence, now, asked.donor)

    def release(self, reader: str, message: Release) -> None:
        """A lease that expired, or that the scheduler revoked to make room, did not hold."""
        attempt = message.attempt
        job = self._jobs[attempt] if attempt in self._leases else None
        held = bool(job and job.lease == message.lease and job.sequence.state is State.PINNED)
        self._end(attempt)
        self._post(reader, Released(attempt, held, message.ticket))
        if job and held and message.spare_from is not None:
            self._give_up_copy(job, message.spare_from)

    def abandon(self, reader: str) -> None:
        for attempt in [attempt for attempt, job in self._jobs.items() if job.reader == reader]:
            self._end(attempt)

    def evict(self, reason: str) -> None:
        for attempt in list(self._jobs):
            self.refuse(attempt, reason)

    def refuse(self, attempt: str, reason: str) -> None:
        if job := self._jobs.get(attempt):
            self._end(attempt)
            self._post(job.reader, Refused(attempt, reason))

    def advance(self, now: float) -> bool:
        """Offer what has been finished, before a step could revoke it. True if a lease has ended."""
        for sequence in [sequence for sequence in self._engine.scheduler.pinned if sequence.id not in self._leases]:
            self._leases[sequence.id] = now + self._lease_seconds
            self._offer(self._jobs[sequence.id], len(sequence.tokens))
        expired = list(itertools.takewhile(lambda attempt: self._leases[attempt] <= now, self._leases))
        for attempt in expired:
            self._end(attempt)
        spills = [attempt for attempt, job in self._jobs.items() if job.asked.spill]
        if spills and lacks_room(self._engine.scheduler):
            expired += spills
            for attempt in spills:
                self.refuse(attempt, "it needs the room")
        if now >= self._next_reminder:
            self._next_reminder = now + self._reminder_seconds
            self._remind()
        return bool(expired)

    def stored(self, step: Step, levels: int) -> None:
        """The step has written this many of the pool's levels."""
        if not self._jobs:
            return
        for sequence, start, count in zip(step.sequences, step.starts, step.counts, strict=True):
            if not (isinstance(sequence, KVSequence) and sequence.state is State.RUNNING):
                continue
            if levels < self._engine.cache.layout.depth:
                self._offer(self._jobs[sequence.id], start, start + count, levels)
            else:
                self._offer(self._jobs[sequence.id], start + count)

    def _give_up_copy(self, job: _Job, first: int) -> None:
        """The reader has the prefix now, and a second copy would crowd out another.

        Of a recurrent state it has only the last. The next turn may need an earlier snapshot, with its blocks.
        """
        cache = self._engine.cache
        keys = job.sequence.allocation.keys
        first = max(first, job.asked.shared // cache.layout.block_size)
        if not job.asked.cached_only and last_snapshot(cache, keys) > first:
            self._hand_on_snapshot(job.reader, job.sequence)
        else:
            make_spare(cache, keys, first)

    def _remind(self) -> None:
        """Images can take longer than a reader's patience, and no step brings an offer while they are encoded."""
        for job in list(self._jobs.values()):
            if job.sequence.images and job.sequence.state is State.RUNNING:
                self._offer(job, job.sequence.settled)

    def _offer(self, job: _Job, ready: int, ahead: int = 0, levels: int = 0) -> None:
        sequence = job.sequence
        if job.preemptions not in (None, sequence.preemptions):  # what has been read may have been another's
            return self.refuse(sequence.id, "its prefill was preempted")
        job.preemptions = sequence.preemptions
        offer = Offer(
            sequence.id,
            self._pool,
            self._engine.cache.live_blocks(sequence),
            len(sequence.tokens),
            ready,
            ahead,
            levels,
            cached_tokens=sequence.stats.cached_tokens or 0,
            lease=job.lease,
            queued=sequence.stats.spent.queue,
            state=self._engine.cache.state_blocks(sequence) if ready == len(sequence.tokens) else [],
        )
        self._post(job.reader, offer)

    def _end(self, attempt: str) -> None:
        self._leases.pop(attempt, None)
        if job := self._jobs.pop(attempt, None):
            self._engine.scheduler.remove(job.sequence)
