"""Gets a request its next attempt, and keeps it waiting while no worker can take it."""

import asyncio
import secrets
from functools import partial

from batonserve.router.dispatch.admission import Triage
from batonserve.router.dispatch.attempt import Attempt, Trial
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.placement import Needs, PlacementFilter, accept_any
from batonserve.router.dispatch.request_state import Journey
from batonserve.router.dispatch.worker_client import TICK_SECONDS


async def try_place(
    fleet: Fleet,
    journey: Journey,
    needs: Needs,
    accept: PlacementFilter = accept_any,
    trial: Trial | None = None,
    predecessor: Attempt | None = None,
) -> Attempt | None:
    """An attempt at the best place that there is now, if there is one. It has not started."""
    attempt_id = secrets.token_hex(8)
    placement = await fleet.place(attempt_id, journey.record, needs, accept)
    if not placement:
        return None
    attempt = Attempt(attempt_id, journey, placement, trial, predecessor)
    # Another answer of its reply may have begun on other weights meanwhile.
    return attempt if journey.pin.admits(attempt.worker) else None


class WorkerSelector:
    def __init__(self, fleet: Fleet, triage: Triage, max_wait_seconds: float) -> None:
        self._fleet = fleet
        self._triage = triage
        self._max_wait_seconds = max_wait_seconds
        self._trial_lock = asyncio.Lock()

    async def admit(self, journey: Journey) -> Attempt:
        """A request's first attempt. Only this one can be deferred in an overload."""
        place = partial(try_place, self._fleet, journey, journey.needs())
        attempt = await self._triage.admit(journey, place)
        return attempt or await self.wait_for_worker(journey)

    async def wait_for_worker(self, journey: Journey, leaving: str | None = None) -> Attempt:
        """The worker that it is `leaving` is taken only if there is no other."""
        waited = 0.0
        while True:
            preferences = [journey.needs(leaving), journey.needs()] if leaving else [journey.needs()]
            for needs in preferences:
                attempt = await self._try(journey, needs)
                if attempt:
                    return attempt
            waited = await self._wait_for_candidate(journey, waited)

    async def _wait_for_candidate(self, journey: Journey, waited: float) -> float:
        """Sleep until some worker might do. Gives the seconds that the request has then waited in all."""
        while True:
            if journey.refusals or waited >= self._max_wait_seconds:
                raise journey.unserved_error(self._max_wait_seconds)
            await asyncio.sleep(TICK_SECONDS)
            waited += TICK_SECONDS
            if self._fleet.offers(journey.needs()):
                return waited

    async def _try(self, journey: Journey, needs: Needs) -> Attempt | None:
        if journey.is_suspect:
            return await self._try_on_trial(journey, needs)
        return await try_place(self._fleet, journey, needs)

    async def _try_on_trial(self, journey: Journey, needs: Needs) -> Attempt | None:
        """Suspects take turns, so that a death during a trial has one suspect to blame."""
        trial = await Trial.begin(self._trial_lock)
        attempt = None
        try:
            attempt = await try_place(self._fleet, journey, needs, trial=trial)
        finally:
            if not attempt:
                trial.end()
        return attempt
