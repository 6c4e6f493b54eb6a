"""Moves requests between live workers: running ones with their KV, and queued ones to a shorter queue."""

import asyncio
import dataclasses
import enum
import itertools
from collections.abc import Mapping

from batonserve.messages import Pause, Recall, Role, Stay
from batonserve.router.background_tasks import BackgroundTasks
from batonserve.router.dispatch.attempt import Attempt, Ending
from batonserve.router.dispatch.fleet import Fleet
from batonserve.router.dispatch.ingress_state import IngressState
from batonserve.router.dispatch.placement import Needs, choose_moves
from batonserve.router.dispatch.worker_client import WorkerClient
from batonserve.router.dispatch.worker_selector import try_place

_MOVES_A_TICK = 8
"""From a worker that has turned to prefill. Reports lag, so more could all be sent to the same room."""
_PAUSE_SECONDS = 1.0
"""After so long a request leaves a worker that has not said that it has paused, and may have to be computed again."""


class Cause(enum.Enum):
    DRAIN = enum.auto()
    """Its worker takes no more requests, so any other will do."""
    LOAD = enum.auto()
    """It could stay. So it goes only to a worker with room, and only a few times."""


class Migrator:
    def __init__(self, fleet: Fleet, ingress: IngressState, tasks: BackgroundTasks) -> None:
        self._fleet = fleet
        self._ingress = ingress
        self._tasks = tasks
        self._seeking: set[Attempt] = set()  # those for which a place is being sought

    # Running requests

    def evacuate(self, client: WorkerClient) -> None:
        """Move the requests that a worker should not keep, going by its latest report."""
        attempts = client.attempts.values()
        if client.report.state != "ready":
            for attempt in attempts:
                self.migrate(client, attempt, Cause.DRAIN)
        elif client.report.role == "prefill" and self._ingress.scaling.strict_pools:
            for attempt in itertools.islice(filter(_may_leave_prefill, attempts), _MOVES_A_TICK):
                self.migrate(client, attempt, Cause.LOAD)
        else:
            for attempt in itertools.islice(filter(_has_scored, attempts), _MOVES_A_TICK):
                self.migrate(client, attempt, Cause.LOAD)

    def migrate(self, client: WorkerClient, attempt: Attempt, cause: Cause) -> None:
        """Its tokens flow on while a place is sought, and if there is none. So even its first may yet come."""
        if attempt in self._seeking or attempt.successor:
            return
        needs = attempt.request_state.needs(leaving=client.report.id, like=client.report)
        has_kv = attempt.received > 0
        needs = dataclasses.replace(
            needs, undivided=needs.undivided or has_kv, room=cause is Cause.LOAD, migrating=has_kv
        )
        self._seeking.add(attempt)
        self._tasks.start(self._move(client, attempt, needs, cause))

    async def _move(self, client: WorkerClient, attempt: Attempt, needs: Needs, cause: Cause) -> None:
        request_state = attempt.request_state
        allowed = cause is Cause.DRAIN or request_state.may_move
        successor = None
        if allowed and self._fleet.offers(needs):
            successor = await try_place(self._fleet, request_state, needs, predecessor=attempt)
        self._seeking.remove(attempt)
        if successor and not attempt.ending:
            if cause is Cause.LOAD:
                request_state.moves += 1
            attempt.successor = successor
            if self._fleet.policy.cache.state_groups:
                client.send(Pause(attempt.id))
                await asyncio.sleep(_PAUSE_SECONDS)  # the answer ends the attempt sooner
            client.end(attempt, Ending.MIGRATED)
        elif cause is Cause.LOAD:
            client.send(Stay(attempt.id))

    # Queued requests

    def rebalance(self, clients: Mapping[str, WorkerClient]) -> None:
        """Ask workers to give back the queued requests that should move. Call this once a heartbeat."""
        attempts: dict[str, Attempt] = {}
        for client in clients.values():
            attempts.update(reversed(client.attempts.items()))  # the newest first, since they would wait longest
        for attempt in attempts.values():
            attempt.silent_beats += 1
        for attempt_id, queue in self._choose_recalls(list(attempts.values())):
            attempt = attempts[attempt_id]
            attempt.recalled_from = attempt.placement.worker_for(queue)
            clients[attempt.worker.id].send(Recall(attempt_id, queue))

    def _choose_recalls(self, attempts: list[Attempt]) -> list[tuple[str, Role]]:
        """Those whose prefill worker has left, and those of the stalled for which another worker has no queue."""
        ready = self._fleet.ready_workers()
        recalls: list[tuple[str, Role]] = []
        stalled: list[Attempt] = []
        for attempt in attempts:
            prefill = attempt.placement.prefill
            if prefill and not attempt.received and prefill.member.report.id not in ready:
                recalls.append((attempt.id, "prefill"))
            elif attempt.request_state.may_move and attempt.silent_beats > 1:
                stalled.append(attempt)
        stalled.sort(key=lambda attempt: attempt.request_state.record.params.priority)
        placements = [(attempt.id, attempt.placement) for attempt in stalled]
        strict_pools = self._ingress.scaling.strict_pools
        return recalls + choose_moves(self._fleet.members, placements, self._fleet.policy, strict_pools)


def _may_leave_prefill(attempt: Attempt) -> bool:
    """Pooling and scoring belong there."""
    request_state = attempt.request_state
    belongs = request_state.record.pooling or request_state.only_scores or request_state.scores_prompt
    return request_state.may_move and not (request_state.deaths or belongs)


def _has_scored(attempt: Attempt) -> bool:
    """Whether all is done that its worker was chosen for."""
    return attempt.placement.moves_on and _may_leave_prefill(attempt)
