"""The registry in one process's memory, for a cluster without Redis."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from batonserve.messages import StartFailure, WorkerReport
from batonserve.router.registry.interface import (
    ATTENDANCE_SECONDS,
    CLAIM_SECONDS,
    RESPONSE_OVERHEAD_BYTES,
    Claim,
    Member,
)
from batonserve.router.registry.prefix_index import Changes, snapshot_entry

Value = TypeVar("Value")


@dataclass(frozen=True)
class _Expiring(Generic[Value]):
    value: Value
    expiry: float


def _unexpired(entries: dict[str, _Expiring[Value]], now: float) -> dict[str, _Expiring[Value]]:
    return {key: entry for key, entry in entries.items() if entry.expiry > now}


@dataclass
class _Entry:
    report: WorkerReport
    expiry: float = 0.0
    claims: dict[str, _Expiring[Claim]] = field(default_factory=dict)  # by attempt
    claims_made: int = 0
    keys: set[bytes] = field(default_factory=set)
    batches: int = 0


class MemoryRegistry:
    """For the few workers of one host, so its shortlist has them all."""

    kind = "memory"

    def __init__(self, ttl: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._ttl = ttl
        self._clock = clock
        self._entries: dict[str, _Entry] = {}
        self._ingresses: dict[str, _Expiring[bytes]] = {}  # their reports, the longest in attendance first
        self._documents: dict[str, tuple[int, bytes]] = {}  # each with its revision
        self._failures: dict[str, _Expiring[StartFailure]] = {}
        self._responses = OrderedDict[str, _Expiring[bytes]]()  # the oldest first
        self._response_bytes = 0

    async def publish(self, report: WorkerReport, arrivals: list[str], changes: Changes | None = None) -> bool:
        entry = self._entries.setdefault(report.id, _Entry(report))
        entry.report = report
        entry.expiry = self._clock() + self._ttl
        for attempt in arrivals:
            entry.claims.pop(attempt, None)
        if not changes:
            return True
        if changes.number not in (0, entry.batches):
            return False
        if changes.number == 0:
            entry.keys.clear()
        entry.keys.difference_update(changes.evicted)
        entry.keys.update(changes.stored)
        entry.batches = changes.number + 1
        return True

    async def withdraw(self, worker: str) -> None:
        self._entries.pop(worker, None)

    async def snapshot(self) -> list[Member]:
        return await self.shortlist([], 0)

    async def shortlist(self, keys: list[bytes], each: int, snapshots: bool = False) -> list[Member]:
        now = self._clock()
        members = []
        self._entries = {worker: entry for worker, entry in self._entries.items() if entry.expiry > now}
        for entry in self._entries.values():
            entry.claims = _unexpired(entry.claims, now)
            cached = len(list(itertools.takewhile(entry.keys.__contains__, keys)))
            claims = [claim.value for claim in entry.claims.values()]
            member = Member(entry.report, sum(claim.cost_ms for claim in claims), entry.claims_made, cached)
            member.claimed_streams = sum(claim.stream_tokens > 0 for claim in claims)
            member.claimed_tokens = sum(claim.stream_tokens for claim in claims)
            if snapshots:
                depths = range(cached, 0, -1)
                member.cached_blocks = next((at for at in depths if snapshot_entry(keys[at - 1]) in entry.keys), 0)
                member.seen_blocks = cached
            members.append(member)
        return members

    async def claim(self, attempt: str, claims: list[Claim]) -> bool:
        known = [(claim, self._entries[claim.worker]) for claim in claims if claim.worker in self._entries]
        if any(claim.claims_seen not in (None, entry.claims_made) for claim, entry in known):
            return False
        for claim, entry in known:
            entry.claims_made += 1
            entry.claims[attempt] = _Expiring(claim, self._clock() + CLAIM_SECONDS)
        return True

    async def attend(self, ingress: str, report: bytes) -> tuple[str, list[bytes]]:
        self._expire_responses()  # even if none is ever asked for again
        now = self._clock()
        self._ingresses = _unexpired(self._ingresses, now)
        self._ingresses[ingress] = _Expiring(report, now + ATTENDANCE_SECONDS)
        leader = next(iter(self._ingresses))
        return leader, [entry.value for entry in self._ingresses.values()]

    async def agree(self, name: str, revision: int, document: bytes) -> bytes:
        if name not in self._documents or self._documents[name][0] < revision:
            self._documents[name] = revision, document
        return self._documents[name][1]

    async def read(self, name: str) -> bytes | None:
        return self._documents[name][1] if name in self._documents else None

    async def set_failure(self, replica: str, failure: StartFailure | None, seconds: float) -> None:
        if failure:
            self._failures[replica] = _Expiring(failure, self._clock() + seconds)
        else:
            self._failures.pop(replica, None)

    async def failures(self) -> list[StartFailure]:
        self._failures = _unexpired(self._failures, self._clock())
        return [entry.value for entry in self._failures.values()]

    async def put_response(self, name: str, data: bytes, seconds: float, most_bytes: int) -> bool:
        self._drop_response(name)
        size = len(data) + RESPONSE_OVERHEAD_BYTES
        if size > most_bytes:
            return False
        while self._response_bytes + size > most_bytes:
            self._drop_response(next(iter(self._responses)))
        self._responses[name] = _Expiring(data, self._clock() + seconds)
        self._response_bytes += size
        return True

    async def get_response(self, name: str) -> bytes | None:
        entry = self._responses.get(name)
        return entry.value if entry and entry.expiry > self._clock() else None

    async def delete_response(self, name: str) -> bool:
        found = await self.get_response(name) is not None
        self._drop_response(name)
        return found

    def _expire_responses(self) -> None:
        now = self._clock()
        for name, _ in list(itertools.takewhile(lambda pair: pair[1].expiry <= now, self._responses.items())):
            self._drop_response(name)

    def _drop_response(self, name: str) -> None:
        if entry := self._responses.pop(name, None):
            self._response_bytes -= len(entry.value) + RESPONSE_OVERHEAD_BYTES
