"""In an overload, tells the requests that can still be on time from those that are to wait for slack.

In a first-come queue, a backlog makes every request late until it has gone. So it is kept at the ingress, where it
holds up nobody, and from where it can go to workers that have yet to start.
"""

import asyncio
from collections.abc import Awaitable, Callable

from batonserve.engine.cache.layout import CacheLayout
from batonserve.router.attempt import Attempt
from batonserve.router.journey import Journey
from batonserve.router.placement import Placement
from batonserve.router.readings import IngressReport
from batonserve.scaling import Scaling

POLL_SECONDS = 0.02
"""How often the longest waiter looks for slack."""
_USABLE, _SLACK = 0.78, 0.07
"""Shares of the first-token objective: what the estimate may take, and the queue that counts as none."""
_FULL, _ROOMY = 0.96, 0.88
"""Of a decode worker. The rest is for its sequences to grow into."""
_PROMPT_WEIGHT, _BLOCK_WEIGHT = 2, 4
Test = Callable[[Placement], bool]


def in_time(placement: Placement, blocks: int, scaling: Scaling, crowded: bool) -> bool:
    """While it is `crowded`, one large request would take the place of many small ones, so its size counts more."""
    wait, own = _seconds(placement)
    if not crowded:
        fits = wait + own <= _USABLE * scaling.first_token_limit(own) and _fullness(placement, blocks) <= _FULL
    else:
        fits = wait + _PROMPT_WEIGHT * own <= _USABLE * scaling.first_token_limit(0)
        fits &= _fullness(placement, _BLOCK_WEIGHT * blocks) <= _FULL
    return fits or has_slack(placement, blocks, scaling)


def has_slack(placement: Placement, blocks: int, scaling: Scaling) -> bool:
    return _seconds(placement)[0] <= _SLACK * scaling.first_token_limit(0) and _fullness(placement, blocks) <= _ROOMY


class Triage:
    """One ingress's line of deferred requests. Whoever steers the ingress sets its `scaling` and `report`."""

    def __init__(self, cache: CacheLayout) -> None:
        self.scaling, self.report = Scaling(), IngressReport("")
        self._cache = cache
        self._line = asyncio.Lock()

    async def admit(self, journey: Journey, place: Callable[[Test], Awaitable[Attempt | None]]) -> Attempt | None:
        """None means that the request is to be placed like any other: it is exempt, or has waited long enough."""
        if not self.scaling.defer_s or journey.record.params.priority < 0:
            return None
        tokens, clock = len(journey.record.tokens), asyncio.get_running_loop().time
        blocks, arrived = self._cache.decoding_blocks(tokens + 1), clock()
        if attempt := await place(lambda placement: in_time(placement, blocks, self.scaling, self._line.locked())):
            return attempt
        journey.deferred = True
        self.report.deferrals += 1
        self.report.found_late += 1
        self.report.deferred_tokens += tokens
        try:
            async with self._line:  # first come, so nobody's time runs out before that of the one at the head
                while clock() < arrived + self.scaling.defer_s:
                    if attempt := await place(lambda placement: has_slack(placement, blocks, self.scaling)):
                        break
                    await asyncio.sleep(POLL_SECONDS)
                return attempt
        finally:
            self.report.deferred_tokens -= tokens


def _seconds(placement: Placement) -> tuple[float, float]:
    """That the prompt would wait, and take."""
    member = (placement.prefill or placement.decode).member
    return (member.report.queued_tokens * member.report.token_ms + member.claimed_ms) / 1e3, placement.prompt_ms / 1e3


def _fullness(placement: Placement, blocks: int) -> float:
    """Of the decode worker's cache or batch, once this request and those before it have begun."""
    report = placement.decode.member.report
    if not (requests := report.running + report.waiting):
        return 0.0
    return max((report.blocks_held + report.blocks_wanted + blocks) / report.blocks_total, requests / report.seats)
