"""An ingress's view of the workers: the latest snapshot, and placement against it."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable

from batonserve.messages import Record, WorkerReport
from batonserve.router.placement import Placement, place
from batonserve.router.registry import HEARTBEAT_SECONDS, Claim, Member, Registry, RegistryError

_FRESH_SECONDS = 0.02
_CLAIM_TRIES = 3
_log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, registry: Registry, min_remote_tokens: int) -> None:
        self.registry = registry
        self.members: list[Member] = []
        self._min_remote_tokens = min_remote_tokens
        self._refreshed = 0.0
        self._reachable = True
        self._placing = asyncio.Lock()

    def fingerprint(self) -> str:
        """Changes with whatever could change an answer: the weights, or the workers' arithmetic."""
        kinds = sorted(
            {member.report.model_fingerprint + member.report.numerics_fingerprint for member in self.members}
        )
        return f"fp_{hashlib.sha256(''.join(kinds).encode()).hexdigest()[:16]}"

    async def refresh(self) -> None:
        """If the registry does not answer, the last snapshot stands."""
        try:
            self.members = await self.registry.snapshot()
            self._reachable = True
        except RegistryError as error:
            self._lost_registry(error)
        self._refreshed = time.monotonic()

    async def watch(self, on_departure: Callable[[str], None]) -> None:
        """Keep the snapshot current. A worker has left once it is missing for longer than a restarted Redis needs."""
        missing: dict[str, int] = {}
        while True:
            missing |= dict.fromkeys((member.report.id for member in self.members), 0)
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self.refresh()
            for worker in missing.keys() - {member.report.id for member in self.members}:
                missing[worker] += 1
                if missing[worker] > 2:
                    del missing[worker]
                    on_departure(worker)

    async def place(self, attempt: str, record: Record, eligible: Callable[[WorkerReport], bool]) -> Placement | None:
        known = len(record.tokens)
        to_generate = record.prompt_length + (record.params.max_tokens or 0) - known
        async with self._placing:
            for tried in range(1, _CLAIM_TRIES + 1):
                if self._reachable and (tried > 1 or time.monotonic() - self._refreshed > _FRESH_SECONDS):
                    await self.refresh()
                candidates = (member for member in self.members if eligible(member.report))
                placement = place(candidates, known, to_generate, self._min_remote_tokens)
                if placement is None or await self._claim(attempt, placement, insist=tried == _CLAIM_TRIES):
                    break
            return placement

    async def _claim(self, attempt: str, placement: Placement, insist: bool) -> bool:
        claims = [
            Claim(s.member.report.id, s.cost_ms, None if insist else s.member.claims_made) for s in placement.shares
        ]
        try:
            if self._reachable and not await self.registry.claim(attempt, claims):
                return False
        except RegistryError as error:
            self._lost_registry(error)
        for share in placement.shares:
            share.member.claimed_ms += share.cost_ms
            share.member.claims_made += 1
        return True

    def _lost_registry(self, error: RegistryError) -> None:
        if self._reachable:
            _log.warning("The registry does not answer, so placement uses its last snapshot: %s", error)
        self._reachable = False
