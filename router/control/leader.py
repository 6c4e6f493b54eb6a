"""The work of the ingress that leads: it decides the pools' sizes, and brings roles and replicas into line."""

import logging
import time
from typing import Protocol

from batonserve.messages import Assign, Role, WorkerReport
from batonserve.router.control.autoscaler import Autoscaler
from batonserve.router.control.desired_state import Decision, DesiredState, ReplicaTargets
from batonserve.router.control.role_assignment import Capacity, other, relabel, size_deployments
from batonserve.router.dispatch.worker_manager import WorkerManager
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.scaling import DEPLOYMENTS, Counts, Scaling

_DECISIONS_KEPT = 50
_log = logging.getLogger(__name__)


class Replicas(Protocol):
    """Each deployment's count, as Serve's policy is to give it."""

    async def read(self) -> Counts: ...

    async def write(self, counts: Counts) -> None: ...


class Leader:
    """One unbroken term of leading. What it remembers is stale once another ingress has led."""

    def __init__(self, manager: WorkerManager, replicas: Replicas, capacity: Capacity) -> None:
        self._manager = manager
        self._replicas = replicas
        self._capacity = capacity
        self._autoscaler: Autoscaler | None = None  # it begins with the history in the first targets that it sees
        self._roles: dict[str, Role] = {}  # as they were assigned, which reports may not show yet
        self._counts: Counts = {}  # as Serve has them, once it has been asked

    def decide(
        self,
        desired: DesiredState,
        targets: ReplicaTargets,
        scaling: Scaling,
        workers: list[WorkerReport],
        ingresses: list[IngressReport],
    ) -> ReplicaTargets | None:
        """The targets that follow these, if anything changes. An operator's edit goes before the autoscaler."""
        self._autoscaler = self._autoscaler or Autoscaler(targets.history)
        wanted = dict(targets.wanted)
        for role in desired.moves_after(targets.desired_revision).values():
            wanted[role] += 1
            wanted[other(role)] -= 1
        wanted = scaling.within(wanted)
        reason = desired.cause if desired.revision != targets.desired_revision else ""
        is_asleep = any(worker.state == "sleeping" for worker in workers)  # which says nothing of the load to come
        if not (reason or is_asleep):
            change = self._autoscaler.decide(time.time(), scaling, wanted, workers, ingresses)
            if change:
                wanted, reason = change
        decisions = targets.decisions
        if reason or wanted != targets.wanted:
            decision = Decision(time.time(), wanted, reason or "The sizes were brought within their bounds")
            counts = [wanted[name] for name in DEPLOYMENTS]
            _log.info("%s: %d prefill, %d decode, %d ingress", decision.reason, *counts)
            decisions = (*decisions, decision)[-_DECISIONS_KEPT:]
        elif self._autoscaler.history == targets.history:
            return None
        return ReplicaTargets(
            revision=targets.revision + 1,
            wanted=wanted,
            desired_revision=desired.revision,
            decisions=decisions,
            history=self._autoscaler.history,
        )

    def assign_roles(self, workers: list[WorkerReport], wanted: Counts, requested: dict[str, Role]) -> None:
        """`requested` are the roles that operators have just asked for. A worker is told until its report agrees."""
        self._roles = relabel(workers, wanted, self._roles | requested)
        for worker in workers:
            role = self._roles.get(worker.id, worker.role)
            if role != worker.role:
                self._manager.tell(worker, Assign(role))

    async def replica_counts(self) -> Counts:
        """Only the leader changes them, so it asks Serve once."""
        return self._counts or await self._replicas.read()

    async def scale(self, current: Counts, workers: list[WorkerReport], wanted: Counts) -> None:
        """Start or stop replicas for what a change of roles cannot give."""
        counts = size_deployments(current, workers, wanted, self._roles, self._capacity.homes)
        if counts != current:
            await self._replicas.write(counts)
        self._counts = counts
