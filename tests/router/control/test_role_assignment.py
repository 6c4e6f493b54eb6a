"""Roles and homes."""

import itertools
import random
from collections import Counter

import pytest
from reports import report

from batonserve.messages import ROLES
from batonserve.router.control.role_assignment import relabel, size_deployments


@pytest.mark.parametrize("seed", range(30))
def test_any_ratio_is_reached_and_only_the_difference_starts_or_stops(seed):
    pick, names, workers = random.Random(seed), itertools.count(), []
    replicas = {"prefill": 0, "decode": 0, "ingress": 1}
    for _ in range(12):
        wanted, before = {"prefill": pick.randint(0, 5), "decode": pick.randint(1, 5), "ingress": 1}, replicas
        replicas = size_deployments(before, workers, wanted, labels := relabel(workers, wanted, {}))
        changes = [replicas[home] - before[home] for home in ROLES]
        assert sum(map(abs, changes)) == abs(sum(wanted.values()) - sum(before.values()))
        for worker in workers:
            worker.role = labels[worker.id]
        pick.shuffle(workers)  # Serve stops any of a deployment's replicas, and any may be killed
        workers = workers[pick.random() < 0.5 :]
        for home in ROLES:
            housed = [worker for worker in workers if worker.home == home]
            workers = [worker for worker in workers if worker not in housed[replicas[home] :]]
            workers += [report(f"{home}-{next(names)}", home=home) for _ in range(replicas[home] - len(housed))]
        labels = relabel(workers, wanted, {})
        assert Counter(labels.values()) == Counter({role: wanted[role] for role in ROLES})
        assert (
            relabel(workers, wanted, labels) == labels
            and size_deployments(replicas, workers, wanted, labels) == replicas
        )
        for worker in workers:
            worker.role = labels[worker.id]
