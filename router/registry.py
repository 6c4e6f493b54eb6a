"""The registry: which workers exist, how loaded they are, and what has just been sent their way.

A worker's report lags behind the requests placed on it. So an ingress records a *claim* for each, which counts as load
until the worker reports its arrival. A claim succeeds only if no other was made on its workers since the ingress
last looked, which stops several ingresses from picking the same idle worker together.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from batonserve.messages import WorkerReport

HEARTBEAT_SECONDS = 1.0
WORKER_SECONDS = 10.0
"""A worker that has not reported for this long is gone."""
CLAIM_SECONDS = 3.0
"""A claim whose request never arrives stops counting after this long."""


class RegistryError(Exception):
    """The registry did not answer."""


@dataclass
class Member:
    report: WorkerReport
    claimed_ms: float = 0.0
    claims_made: int = 0

    @property
    def load(self) -> float:
        return self.report.load_score + self.claimed_ms


@dataclass(frozen=True)
class Claim:
    worker: str
    cost_ms: float
    claims_seen: int | None
    """None claims whatever has happened meanwhile."""


class Registry(Protocol):
    kind: str

    async def publish(self, report: WorkerReport, arrivals: list[str]) -> None:
        """Replace a worker's report, and drop the claims of the attempts that it now includes."""

    async def withdraw(self, worker: str) -> None: ...

    async def snapshot(self) -> list[Member]: ...

    async def claim(self, attempt: str, claims: list[Claim]) -> bool:
        """Make all of the claims, or none."""


class MemoryRegistry:
    kind = "memory"

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._reports: dict[str, tuple[WorkerReport, float]] = {}  # worker: (report, expiry)
        self._claims: dict[tuple[str, str], tuple[float, float]] = {}  # (worker, attempt): (cost, expiry)
        self._claims_made: dict[str, int] = {}

    async def publish(self, report: WorkerReport, arrivals: list[str]) -> None:
        self._reports[report.id] = report, self._clock() + WORKER_SECONDS
        for attempt in arrivals:
            self._claims.pop((report.id, attempt), None)

    async def withdraw(self, worker: str) -> None:
        self._reports.pop(worker, None)

    async def snapshot(self) -> list[Member]:
        now = self._clock()
        self._reports = {worker: entry for worker, entry in self._reports.items() if entry[1] > now}
        self._claims = {key: entry for key, entry in self._claims.items() if entry[1] > now and key[0] in self._reports}
        self._claims_made = {worker: self._claims_made.get(worker, 0) for worker in self._reports}
        members = {worker: Member(entry[0], 0.0, self._claims_made[worker]) for worker, entry in self._reports.items()}
        for (worker, _), (cost, _) in self._claims.items():
            members[worker].claimed_ms += cost
        return list(members.values())

    async def claim(self, attempt: str, claims: list[Claim]) -> bool:
        if any(claim.claims_seen not in (None, self._claims_made.get(claim.worker, 0)) for claim in claims):
            return False
        for claim in claims:
            self._claims_made[claim.worker] = self._claims_made.get(claim.worker, 0) + 1
            self._claims[claim.worker, attempt] = claim.cost_ms, self._clock() + CLAIM_SECONDS
        return True
