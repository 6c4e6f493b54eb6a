"""Brings the workers to the ratio that is wanted: by relabelling first, and by starts and stops for the difference.

A worker's *home* is the deployment that started it, and never changes. Its role is a label.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from batonserve.errors import BatonError
from batonserve.messages import ROLES, Role, WorkerReport
from batonserve.scaling import Counts, Scaling


@dataclass(frozen=True)
class Capacity:
    """What a cluster on one host has made room for at its start."""

    workers: int | None = None
    ingresses: int | None = None
    homes: Mapping[Role, int] | None = None
    """The most replicas of each deployment, where their workers differ in size and cannot take each other's cards."""

    def check(self, scaling: Scaling) -> Scaling:
        remedy = "Start it with those bounds in --scaling."
        if self.workers and scaling.most_workers > self.workers:
            raise BatonError(f"This cluster has divided its cards among at most {self.workers} workers. {remedy}")
        if self.ingresses and scaling.ingress.max_replicas > self.ingresses:
            raise BatonError(f"This cluster's port belongs to its one ingress. {remedy}")
        return scaling


def other(role: Role) -> Role:
    return "decode" if role == "prefill" else "prefill"


def relabel(workers: Iterable[WorkerReport], wanted: Counts, labels: Mapping[str, Role]) -> dict[str, Role]:
    """The role of each ready worker. `labels` are those given before, which its report may not show yet.

    Only a pool with too many gives to one with too few. So nothing is undone when a worker that is starting arrives.
    """
    ready = [worker for worker in workers if worker.state == "ready"]
    roles = {worker.id: labels.get(worker.id, worker.role) for worker in ready}
    have = Counter(roles.values())
    for role in ROLES:
        surplus = have[other(role)] - wanted[other(role)]
        shortfall = wanted[role] - have[role]
        count = max(min(surplus, shortfall), 0)
        givers = [worker for worker in ready if roles[worker.id] != role]
        givers.sort(key=lambda worker: (worker.role != role, worker.load_score))  # first those yet to turn away
        for worker in givers[:count]:
            roles[worker.id] = role
    return roles


def size_deployments(
    replicas: Counts,
    workers: Iterable[WorkerReport],
    wanted: Counts,
    labels: Mapping[str, Role],
    room: Mapping[Role, int] | None = None,
) -> Counts:
    """Each deployment's replicas, changed as little as will make the total right. They start where there is `room`."""
    replicas = replicas | {"ingress": wanted["ingress"]}
    moved = Counter[Role]()
    for worker in workers:
        if worker.state == "ready" and worker.home:
            moved[labels.get(worker.id, worker.role)] += 1
            moved[worker.home] -= 1

    def shortfall(role: Role) -> int:
        return wanted[role] - replicas[role] - moved[role]

    def urgency(role: Role) -> tuple[bool, int]:
        has_room = room is None or replicas[role] < room[role]
        return has_room, shortfall(role)

    missing = sum(shortfall(role) for role in ROLES)
    for _ in range(missing):
        replicas[max(ROLES, key=urgency)] += 1
    for _ in range(-missing):
        homes = [role for role in ROLES if replicas[role]]
        replicas[min(homes, key=shortfall)] -= 1
    return replicas
