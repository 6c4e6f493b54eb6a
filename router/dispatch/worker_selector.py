"""Gets a request its next attempt, and keeps it waiting while no worker can take it."""

import asyncio
import secrets

from batonserve.errors import RequestError
from batonserve.router.dispatch.attempt import Attempt, Trial
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.placement import Needs
from batonserve.router.dispatch.request_state import RequestState
from batonserve.router.dispatch.weights_binding import Aborted, WeightsBinding
from batonserve.router.dispatch.worker_client import TICK_SECONDS


async def try_place(
    fleet: Fleet,
    request_state: RequestState,
    needs: Needs,
    trial: Trial | None = None,
    predecessor: Attempt | None = None,
) -> Attempt | None:
    """An attempt at the best place that there is now, if there is one. It has not started."""
    attempt_id = secrets.token_hex(8)
    placement = await fleet.place(attempt_id, request_state.record, needs)
    if not placement:
        return None
    attempt = Attempt(attempt_id, request_state, placement, trial, predecessor)
    # Another answer of its reply may have begun on other weights meanwhile.
    return attempt if request_state.binding.admits(attempt.worker) else None


class WorkerSelector:
    def __init__(self, fleet: Fleet, max_wait_seconds: float) -> None:
        self._fleet = fleet
        self._max_wait_seconds = max_wait_seconds
        self._trial_lock = asyncio.Lock()

    async def wait_for_worker(self, request_state: RequestState, leaving: str | None = None) -> Attempt:
        """The worker that it is `leaving` is taken only if there is no other."""
        waited = 0.0
        while True:
            self._check_waiting(request_state.binding)
            preferences = [request_state.needs(leaving), request_state.needs()] if leaving else [request_state.needs()]
            for needs in preferences:
                attempt = await self._try(request_state, needs)
                if attempt:
                    return attempt
            waited = await self._wait_for_candidate(request_state, waited)

    async def _wait_for_candidate(self, request_state: RequestState, waited: float) -> float:
        """Sleep until some worker might do. Gives the seconds that the request has then waited in all."""
        while True:
            if request_state.refusals or waited >= self._max_wait_seconds:
                raise request_state.unserved_error(self._max_wait_seconds)
            await asyncio.sleep(TICK_SECONDS)
            self._check_waiting(request_state.binding)
            waited += 0 if self._fleet.is_asleep else TICK_SECONDS
            if self._fleet.offers(request_state.needs()):
                return waited

    def _check_waiting(self, binding: WeightsBinding) -> None:
        """A reply that was kept waits through a sleep of any length."""
        if binding.interruption == "abort":
            raise Aborted
        if self._fleet.is_asleep and not (binding.worker or binding.interruption):
            raise RequestError("The cluster is asleep. POST /wake_up wakes it.", status=503, code="sleeping")

    async def _try(self, request_state: RequestState, needs: Needs) -> Attempt | None:
        if request_state.is_suspect:
            return await self._try_on_trial(request_state, needs)
        return await try_place(self._fleet, request_state, needs)

    async def _try_on_trial(self, request_state: RequestState, needs: Needs) -> Attempt | None:
        """Suspects take turns, so that a death during a trial has one suspect to blame."""
        trial = await Trial.begin(self._trial_lock)
        attempt = None
        try:
            attempt = await try_place(self._fleet, request_state, needs, trial=trial)
        finally:
            if not attempt:
                trial.end()
        return attempt
