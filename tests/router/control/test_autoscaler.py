"""Roles, homes and the autoscaler. The autoscaler is driven through the simulator."""

import itertools
import random
from collections import Counter

import pytest
from reports import report

from batonserve.bench.simulator.profile import read_profile
from batonserve.bench.simulator.simulation import Conditions, Simulation
from batonserve.bench.workloads.traces import Arrival
from batonserve.messages import ROLES
from batonserve.router.control.autoscaler import Autoscaler
from batonserve.router.control.role_assignment import relabel, size_deployments
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.scaling import Scaling

ONE_EACH = {"prefill": 1, "decode": 1, "ingress": 1}
FREE = {"prefill.min_replicas": 1, "prefill.max_replicas": 8, "decode.min_replicas": 1, "decode.max_replicas": 8}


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


def steady(prompt, output, rate, start, seconds):
    return [Arrival(prompt, output, start + index / rate) for index in range(int(rate * seconds))]


def simulate(arrivals, changes, start=ONE_EACH):
    scaling = Scaling.around(start, FREE | changes)
    return Simulation(Conditions(read_profile("h100"), start_seconds=20), scaling, start).run(arrivals)


def decide(*arguments):
    return [(time, (want["prefill"], want["decode"]), why) for time, want, why in simulate(*arguments).decisions]


@pytest.mark.parametrize(
    ("load", "changes", "pool", "cause"),
    [
        ((8000, 2, 8), {}, 0, "prompts keep"),
        ((4000, 1500, 4), {"prefill.max_replicas": 1}, 1, "KV caches"),
        ((500, 500, 8), {"decode.inter_token_ms": 8}, 1, "a step takes"),
    ],
)
def test_each_pool_grows_for_its_own_cause_and_returns_to_its_minimum(load, changes, pool, cause):
    decisions = decide([*steady(*load, 0, 90), Arrival(1, 1, 700)], changes)
    assert cause in decisions[1][2] and decisions[-1][1] == (1, 1)
    assert max(sizes[pool] for _, sizes, _ in decisions) > 1 == max(sizes[1 - pool] for _, sizes, _ in decisions)


def test_deferring_keeps_most_of_a_surge_on_time_and_its_backlog_starts_workers():
    arrivals = sorted(steady(500, 20, 30, 0, 40) + steady(8000, 20, 6, 0, 40), key=lambda arrival: arrival.seconds)
    queued, deferring = (simulate(arrivals, {"defer_s": seconds}) for seconds in (0, 60))
    assert queued.shares[0] < 0.5 < 0.8 < deferring.shares[0] and max(deferring.first_tokens) < 60
    assert "are deferred" in deferring.decisions[1][2] and len(deferring.first_tokens) == len(arrivals)


def test_a_reserve_is_kept_for_a_time_and_no_longer():
    decisions = decide([Arrival(1, 1, 900)], {"reserve": 0.5, "reserve_s": 600}, ONE_EACH | {"decode": 6})
    assert [(round(time, -1), sizes) for time, sizes, _ in decisions] == [(0, (1, 6)), (60, (1, 3)), (600, (1, 1))]


@pytest.mark.slow
def test_within_a_budget_roles_follow_the_load_without_flapping():
    arrivals = steady(8000, 2, 11, 0, 200) + steady(4000, 1500, 8, 200, 320)  # the second is beyond the budget
    changes = {"gpu_budget": 4, "prefill.downscale_delay_s": 100, "decode.downscale_delay_s": 100}
    decisions = decide(arrivals, changes, ONE_EACH | {"prefill": 2, "decode": 2})
    assert [sizes for _, sizes, _ in decisions] == [(2, 2), (3, 1), (2, 2), (1, 3)]
    assert all("within the budget" in why for _, _, why in decisions[1:]) and decisions[2][0] > 200


def test_a_spare_prefill_worker_turns_to_decode_at_once_and_is_replaced():
    slow = {"prefill.downscale_delay_s": 600, "decode.max_replicas": 2}
    _, turned, replaced = decide(steady(4000, 1500, 4, 0, 90), slow, ONE_EACH | {"prefill": 3})
    assert (turned[1], replaced[1], replaced[0] - turned[0]) == ((2, 2), (3, 2), 1) and "rather than wait" in turned[2]


@pytest.mark.parametrize(
    ("changes", "prompts"),
    [({"prefill.min_replicas": 3}, []), ({"prefill.downscale_delay_s": 600}, steady(8000, 1, 7, 0, 90))],
)
def test_a_prefill_pool_at_its_bound_or_busy_lends_nothing(changes, prompts):
    arrivals = sorted(steady(4000, 1500, 4, 0, 90) + prompts, key=lambda arrival: arrival.seconds)
    sizes = [sizes for _, sizes, _ in decide(arrivals, changes, ONE_EACH | {"prefill": 3})]
    assert min(prefill for prefill, _ in sizes) == 3 and sizes[-1][1] > 1


def test_a_size_that_proved_too_small_is_avoided_until_the_load_falls_further_or_time_passes():
    def sizes(streams):
        autoscaler, wanted, seen = Autoscaler(), ONE_EACH | {"ingress": 3}, []
        scaling = Scaling.around(ONE_EACH, {"ingress": {"max_replicas": 9, "streams": 100, "downscale_delay_s": 10}})
        for now, count in enumerate(streams):
            if change := autoscaler.decide(now, scaling, wanted, [], [IngressReport("a", count)]):
                wanted = change[0]
                seen.append(wanted["ingress"])
        return seen

    wave = [100] * 30 + [280] * 30
    assert sizes(wave * 3) == [2, 3]
    assert sizes(wave + [60] * 25) == [2, 3, 2]
    assert sizes(wave + [100] * 250) == [2, 3, 2]


def test_ingresses_follow_the_streams_after_their_delay():
    autoscaler, scaling = Autoscaler(), Scaling.around(ONE_EACH, {"ingress": {"max_replicas": 9, "upscale_delay_s": 5}})
    decisions = [autoscaler.decide(now, scaling, ONE_EACH, [], [IngressReport("a", 1500)]) for now in range(6)]
    assert decisions == [None] * 5 + [(ONE_EACH | {"ingress": 3}, "More ingress: there are 1500 streams")]
