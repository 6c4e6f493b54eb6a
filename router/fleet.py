"""An ingress's view of the workers, and placement. A request costs two calls to the registry, whatever their number."""

import asyncio
import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Collection

from batonserve.engine.blocks import extend_keys, root_key, salted_key
from batonserve.messages import Record
from batonserve.router.placement import Placement, Policy, place
from batonserve.router.prefixes import KEY_BYTES
from batonserve.router.registry import HEARTBEAT_SECONDS, Claim, Member, Registry, RegistryError

_CLAIM_TRIES = 3
_log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, registry: Registry, policy: Policy) -> None:
        self.registry = registry
        self.policy = policy
        self.members: list[Member] = []
        """The latest snapshot."""
        self._weights = ""  # the commonest model fingerprint
        self._kinds: list[str] = []
        self._absences: dict[str, int] = {}  # worker: heartbeats since it was last seen
        self._reachable = True
        self._placing = asyncio.Lock()

    def fingerprint(self) -> str:
        """Changes with whatever could change an answer: the weights, or the workers' arithmetic."""
        return f"fp_{hashlib.sha256(''.join(self._kinds).encode()).hexdigest()[:16]}"

    async def refresh(self) -> None:
        """If the registry does not answer, the last snapshot stands."""
        try:
            self.members = await self.registry.snapshot()
            self._reachable = True
        except RegistryError as error:
            self._lost_registry(error)
        if reports := [member.report for member in self.members]:
            self._weights = Counter(report.model_fingerprint for report in reports).most_common(1)[0][0]
            self._kinds = sorted({report.model_fingerprint + report.numerics_fingerprint for report in reports})

    async def watch(self, on_departure: Callable[[str], None], on_refresh: Callable[[], None]) -> None:
        """Keep the snapshot current. A worker has left once it is missing for longer than a restarted Redis needs."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self.refresh()
            self._absences = {worker: count + 1 for worker, count in self._absences.items()}
            self._absences |= dict.fromkeys((member.report.id for member in self.members), 0)
            for worker in [worker for worker, count in self._absences.items() if count > 2]:
                del self._absences[worker]
                on_departure(worker)
            if self._reachable:
                on_refresh()

    async def place(
        self, attempt: str, record: Record, avoid: Collection[str] = (), weights: str | None = None
    ) -> Placement | None:
        """`weights` is the model fingerprint that the workers must have, if any."""
        known = len(record.tokens)
        to_generate = record.prompt_length + (record.params.max_tokens or 0) - known
        if self._reachable and not self.members:
            await self.refresh()
        keys = self._keys(record, weights or self._weights)
        async with self._placing:
            for tried in range(1, _CLAIM_TRIES + 1):
                listed = await self._shortlist(keys, 1 + len(avoid))
                eligible = (member for member in listed if weights in (None, member.report.model_fingerprint))
                placement = place(eligible, known, to_generate, self.policy, avoid)
                if placement is None or await self._claim(attempt, placement, insist=tried == _CLAIM_TRIES):
                    break
            return placement

    def _keys(self, record: Record, weights: str) -> list[bytes]:
        keys: list[bytes] = []
        if record.params.prompt_logprobs is None or len(record.tokens) > record.prompt_length:  # else none is reused
            root = salted_key(root_key(weights), record.params.cache_salt)
            extend_keys(keys, root, record.tokens, len(record.tokens) - 1, self.policy.block_size)
        return [key[:KEY_BYTES] for key in keys]

    async def _shortlist(self, keys: list[bytes], each: int) -> list[Member]:
        try:
            if self._reachable:
                return await self.registry.shortlist(keys, each)
        except RegistryError as error:
            self._lost_registry(error)
        return self.members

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
            self._absences.setdefault(share.member.report.id, 0)  # it may come and go between two snapshots
        return True

    def _lost_registry(self, error: RegistryError) -> None:
        if self._reachable:
            _log.warning("The registry does not answer, so placement uses its last snapshot: %s", error)
        self._reachable = False
