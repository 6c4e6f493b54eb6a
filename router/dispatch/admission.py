"""In an overload, tells the requests that can still be on time from those that are to wait for slack.

In a first-come queue, a backlog makes every request late until it has gone. So it is kept at the ingress, where it
holds up nobody, and from where it can go to workers that have yet to start.
"""

import asyncio
from collections.abc import Awaitable, Callable

from batonserve.engine.cache.layout import CacheLayout
from batonserve.router.dispatch.attempt import Attempt
from batonserve.router.dispatch.ingress_state import IngressState
from batonserve.router.dispatch.placement import Placement, PlacementFilter
from batonserve.router.dispatch.request_state import RequestState
from batonserve.scaling import Scaling

POLL_SECONDS = 0.02
"""How often the longest waiter looks for slack."""
_USABLE = 0.78
"""The share of the first-token objective that the estimate may take."""
_SLACK = 0.07
"""The share of the first-token objective up to which a queue counts as none."""
_FULL = 0.96
"""How full a decode worker may be for a new request. The rest is for its sequences to grow into."""
_ROOMY = 0.88
"""How full it may be for a deferred one."""
_PROMPT_WEIGHT = 2
_BLOCK_WEIGHT = 4

TryPlace = Callable[[PlacementFilter], Awaitable[Attempt | None]]


def in_time(placement: Placement, blocks: int, scaling: Scaling, crowded: bool) -> bool:
    """While it is `crowded`, one large request would take the place of many small ones, so its size counts more."""
    prefill_seconds = placement.prompt_ms / 1e3
    if crowded:
        limit = scaling.first_token_limit(0)
        estimate = _queue_seconds(placement) + _PROMPT_WEIGHT * prefill_seconds
        fullness = _fullness(placement, _BLOCK_WEIGHT * blocks)
    else:
        limit = scaling.first_token_limit(prefill_seconds)
        estimate = _queue_seconds(placement) + prefill_seconds
        fullness = _fullness(placement, blocks)
    fits = estimate <= _USABLE * limit and fullness <= _FULL
    return fits or has_slack(placement, blocks, scaling)


def has_slack(placement: Placement, blocks: int, scaling: Scaling) -> bool:
    has_no_queue = _queue_seconds(placement) <= _SLACK * scaling.first_token_limit(0)
    return has_no_queue and _fullness(placement, blocks) <= _ROOMY


class AdmissionControl:
    """One ingress's queue of deferred requests."""

    def __init__(self, cache: CacheLayout, ingress: IngressState) -> None:
        self._cache = cache
        self._ingress = ingress
        self._queue = asyncio.Lock()  # first come, so nobody's time runs out before that of the one at the head

    async def admit(self, request_state: RequestState, place: TryPlace) -> Attempt | None:
        """None means that the request is to be placed like any other: it is exempt, or has waited long enough."""
        if not self._ingress.scaling.defer_s or request_state.record.params.priority < 0:
            return None
        arrived = asyncio.get_running_loop().time()
        tokens = len(request_state.record.tokens)
        blocks = self._cache.decoding_blocks(tokens + 1)
        attempt = await place(lambda placement: in_time(placement, blocks, self._ingress.scaling, self._queue.locked()))
        if attempt:
            return attempt
        request_state.deferred = True
        report = self._ingress.report
        report.deferrals += 1
        report.found_late += 1
        report.deferred_tokens += tokens
        try:
            async with self._queue:
                return await self._wait_for_slack(place, blocks, arrived)
        finally:
            report.deferred_tokens -= tokens

    async def _wait_for_slack(self, place: TryPlace, blocks: int, arrived: float) -> Attempt | None:
        loop = asyncio.get_running_loop()
        while loop.time() < arrived + self._ingress.scaling.defer_s:
            attempt = await place(lambda placement: has_slack(placement, blocks, self._ingress.scaling))
            if attempt:
                return attempt
            await asyncio.sleep(POLL_SECONDS)
        return None


def _queue_seconds(placement: Placement) -> float:
    """That the prompt would wait at the worker that is to compute it."""
    member = (placement.prefill or placement.decode).member
    queued_ms = member.report.queued_tokens * member.report.token_ms
    return (queued_ms + member.claimed_ms) / 1e3


def _fullness(placement: Placement, blocks: int) -> float:
    """Of the decode worker's cache or batch, once this request and those before it have begun."""
    report = placement.decode.member.report
    requests = report.running + report.waiting
    if placement.pooling or not requests:
        return 0.0
    cache_share = (report.blocks_held + report.blocks_wanted + blocks) / report.blocks_total
    batch_share = requests / report.seats
    return max(cache_share, batch_share)
