"""The source's side of a handoff. Leases are timed on this worker's clock alone."""

import itertools
from collections.abc import Callable

from batonserve.engine.core import Engine
from batonserve.engine.sequence import Sequence, State
from batonserve.messages import Message, Offer, PoolDescriptor, Prefill, Refused, Released


class PrefillRole:
    def __init__(
        self, engine: Engine, pool: PoolDescriptor, post: Callable[[str, Message], None], lease_seconds: float
    ) -> None:
        self._engine = engine
        self._pool = pool
        self._post = post
        self._lease_seconds = lease_seconds
        self._jobs: dict[str, tuple[str, Sequence]] = {}  # attempt: (reader, sequence)
        self._leases: dict[str, float] = {}  # attempt: expiry, earliest first

    @property
    def requests(self) -> int:
        return len(self._jobs)

    @property
    def deadline(self) -> float | None:
        return next(iter(self._leases.values()), None)

    def start(self, reader: str, job: Prefill) -> None:
        if job.attempt in self._jobs:
            return
        sequence, ours = (
            Sequence.kv_only(job.attempt, job.tokens, job.cache_salt, job.priority),
            self._engine.fingerprint,
        )
        differing = sorted(name for name in ours | job.fingerprint if ours.get(name) != job.fingerprint.get(name))
        objection = self._engine.objection(sequence.tokens, sequence.limit)
        if differing:
            objection = f"the workers differ in {', '.join(differing)}"
        if objection:
            self._post(reader, Refused(job.attempt, objection))
        else:
            self._jobs[job.attempt] = reader, sequence
            self._engine.scheduler.add(sequence)

    def release(self, reader: str, attempt: str) -> None:
        """A lease that expired, or that the scheduler revoked to make room, did not hold."""
        held = attempt in self._leases and self._jobs[attempt][1].state is State.PINNED
        self._end(attempt)
        self._post(reader, Released(attempt, held))

    def abandon(self, reader: str) -> None:
        for attempt in [attempt for attempt, job in self._jobs.items() if job[0] == reader]:
            self._end(attempt)

    def advance(self, now: float) -> bool:
        """Offer what the last step finished, before the next could revoke it. True if a lease expired."""
        for sequence in self._engine.scheduler.pinned:
            if sequence.id not in self._leases:
                self._leases[sequence.id] = now + self._lease_seconds
                offer = Offer(sequence.id, self._pool, sequence.blocks.tolist(), sequence.reused or 0)
                self._post(self._jobs[sequence.id][0], offer)
        expired = list(itertools.takewhile(lambda attempt: self._leases[attempt] <= now, self._leases))
        for attempt in expired:
            self._end(attempt)
        return bool(expired)

    def _end(self, attempt: str) -> None:
        self._leases.pop(attempt, None)
        if job := self._jobs.pop(attempt, None):
            self._engine.scheduler.remove(job[1])
