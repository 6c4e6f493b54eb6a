"""Has one worker compute a sampled answer again. The answer is its prediction, so that takes one prefill."""

import asyncio
import contextlib
import secrets

from msgspec.structs import replace

from batonserve.messages import MISPREDICTED, Cancel, Owner, Record, Resume
from batonserve.router.dispatch.attempt import Attempt, Ending
from batonserve.router.dispatch.audit.sample import Bits, Sample
from batonserve.router.dispatch.ingress_state import IngressState
from batonserve.router.dispatch.placement import Placement, Share
from batonserve.router.dispatch.request_state import MAX_MOVES, RequestState
from batonserve.router.dispatch.weights_binding import WeightsBinding
from batonserve.router.dispatch.worker_manager import WorkerManager
from batonserve.router.registry.interface import Member
from batonserve.sampling_params import LAST_PRIORITY

_PATIENCE_SECONDS = 600
_BACKGROUND = Owner("(audit)", weight=0)
"""No API key can have this name."""
Rescored = tuple[Bits, ...]
"""Up to the answer's end, or to an error at the first token that the worker would not have given."""


class Rescorer:
    def __init__(self, workers: WorkerManager, ingress: IngressState) -> None:
        self._workers = workers
        self._ingress = ingress

    async def in_slack(self, sample: Sample, member: Member) -> Rescored | None:
        """Without its cache, and behind all its other work."""
        params = replace(sample.record.params, priority=LAST_PRIORITY)
        return await self._run(sample, member, replace(sample.record, params=params, owner=_BACKGROUND), False)

    async def at_once(self, sample: Sample, member: Member, uses_cache: bool = False) -> Rescored | None:
        return await self._run(sample, member, sample.record, uses_cache)

    async def _run(self, sample: Sample, member: Member, record: Record, uses_cache: bool) -> Rescored | None:
        """None if the worker has refused, dropped it, died or taken too long. It is not tried again."""
        prediction = tuple(bits.token for bits in sample.bits[:-1])
        record = replace(record, prediction=prediction, uses_cache=uses_cache)
        request_state = RequestState(record, WeightsBinding(), self._ingress, moves=MAX_MOVES)
        attempt = Attempt(secrets.token_hex(8), request_state, Placement(Share(member, 0), None, None))
        client = self._workers.connect(member.report)
        client.start(attempt, Resume(attempt.id, record, weights=member.report.model_fingerprint))
        found: list[Bits] = []
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    while len(found) < len(sample.bits) and (outputs := await attempt.take()):
                        found += map(Bits.of, outputs)
        finally:
            client.end(attempt, Ending.DROPPED)
            if attempt.ending is Ending.MIGRATED:  # its worker is draining, and keeps it for a successor
                client.send(Cancel(attempt.id))
        if attempt.ending is Ending.MISPREDICTED:
            found.append(Bits.of_failure(MISPREDICTED))
        is_whole = len(found) >= len(sample.bits) or attempt.ending in (Ending.FINISHED, Ending.MISPREDICTED)
        return tuple(found[: len(sample.bits)]) if is_whole else None
