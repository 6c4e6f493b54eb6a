"""The registry: which workers exist, how loaded they are, what they have cached, and what has just been sent their way.

A worker's report lags behind the requests placed on it. So an ingress records a *claim* for each, which counts as load
until the worker reports its arrival. A claim succeeds only if no other was made on its workers since the ingress
last looked, which stops several ingresses from picking the same idle worker together.
"""

from dataclasses import dataclass
from typing import Protocol

import msgspec

from batonserve.messages import StartFailure, WorkerReport
from batonserve.router.registry.prefix_index import Changes

HEARTBEAT_SECONDS = 1.0
CLAIM_SECONDS = 3.0
"""A claim whose request never arrives stops counting after this long."""
ATTENDANCE_SECONDS = 3.0
"""An ingress's report, and its lead, last so long."""
RESPONSE_OVERHEAD_BYTES = 512
"""What a stored response is taken to need for its name and accounts."""


class RegistryError(Exception):
    """The registry did not answer."""


class Member(msgspec.Struct, array_like=True):
    report: WorkerReport
    claimed_ms: float = 0.0
    claims_made: int = 0
    cached_blocks: int = 0
    """Of the prefix that was asked about."""
    seen_blocks: int = 0
    """Where a hit needs a snapshot, those that the attention layers have, with one or without."""
    claimed_streams: int = 0
    claimed_tokens: int = 0
    """The answers that its claims are to generate, and the sum of their contexts."""

    @property
    def load(self) -> float:
        return self.report.load_score + self.claimed_ms

    def add_claim(self, cost_ms: float, stream_tokens: int) -> None:
        self.claims_made += 1
        self.claimed_ms += cost_ms
        self.claimed_streams += stream_tokens > 0
        self.claimed_tokens += stream_tokens

    def forget_claims(self) -> None:
        self.claimed_ms = 0.0
        self.claimed_streams = 0
        self.claimed_tokens = 0


@dataclass(frozen=True)
class Claim:
    worker: str
    cost_ms: float
    claims_seen: int | None
    """None claims whatever has happened meanwhile."""
    stream_tokens: int = 0
    """The context of the answer, if this worker is to generate it."""


class Registry(Protocol):
    kind: str

    async def publish(self, report: WorkerReport, arrivals: list[str], changes: Changes | None = None) -> bool:
        """Replace a worker's report, and drop the claims of the attempts that it now includes.

        False if `changes` does not follow what the index has of this worker, and was left out.
        """

    async def withdraw(self, worker: str) -> None: ...

    async def snapshot(self) -> list[Member]: ...

    async def shortlist(self, keys: list[bytes], each: int, snapshots: bool = False) -> list[Member]:
        """At least the `each` least loaded of each kind, and those with the most of a prefix.

        Workers of a kind have one role, state and fingerprint, and either all hold streams or none does.
        With `snapshots`, a prefix counts only up to the worker's last snapshot in it.
        """

    async def claim(self, attempt: str, claims: list[Claim]) -> bool:
        """Make all of the claims, or none."""

    async def attend(self, ingress: str, report: bytes) -> tuple[str, list[bytes]]:
        """Replace an ingress's report. Gives the ingress that leads, which is this one if none did, and all reports."""

    async def agree(self, name: str, revision: int, document: bytes) -> bytes:
        """Store a document unless one of that revision or a later is there. Gives the one that is there now."""

    async def read(self, name: str) -> bytes | None:
        """A document, if it is there."""

    async def set_failure(self, replica: str, failure: StartFailure | None, seconds: float) -> None:
        """Keep for so long why a replica has not started. None takes it back."""

    async def failures(self) -> list[StartFailure]: ...

    async def put_response(self, name: str, data: bytes, seconds: float, most_bytes: int) -> bool:
        """Keep it for so long. The oldest go, so that all fit in `most_bytes`. False if there is no room for it."""

    async def get_response(self, name: str) -> bytes | None: ...

    async def delete_response(self, name: str) -> bool:
        """False if it was not there."""
