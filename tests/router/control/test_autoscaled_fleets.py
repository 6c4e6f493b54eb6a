"""The autoscaler with the real placement and schedulers, on seeded traces. A slow made-up model keeps them short."""

import msgspec
import numpy as np
import pytest

from batonserve.bench.simulator.profile import read_profile
from batonserve.bench.simulator.simulation import Conditions, Simulation
from batonserve.bench.workloads.patterns import bursts, draw, steps, wave
from batonserve.bench.workloads.traces import Arrival
from batonserve.router.control import pool_sizer
from batonserve.scaling import Scaling
from batonserve.step_costs import StepCosts

COSTS = StepCosts((1, 64, 512), (0.022, 0.03, 0.21), key=2e-6, pair=2e-8)
SIZES = {"blocks": 500, "max_rows": 512, "prompt_rows": 512, "max_seqs": 64, "max_length": 8192}
SLOW = msgspec.structs.replace(read_profile("h100"), costs=COSTS, **SIZES)
OBJECTIVES = {"decode.inter_token_ms": 200, "prefill.first_token_ms": 1000}
FREE = {"decode.min_replicas": 1, "decode.max_replicas": 16, "decode.downscale_delay_s": 60}
STRICT = FREE | {"strict_pools": True, "prefill.min_replicas": 1, "prefill.max_replicas": 16}
STRICT |= {"prefill.downscale_delay_s": 60}


def simulate(arrivals, prefill, decode, changes, **conditions):
    start = {"prefill": prefill, "decode": decode, "ingress": 1}
    scaling = Scaling.around(start, OBJECTIVES | changes)
    return Simulation(Conditions(SLOW, window_seconds=120, **conditions), scaling, start).run(arrivals)


def sizes(outcome):
    return [(wanted["prefill"], wanted["decode"]) for _, wanted, _ in outcome.decisions]


@pytest.fixture
def after_the_first_day(monkeypatch):
    monkeypatch.setattr(pool_sizer, "_WATCH_SECONDS", 0)


PATTERNS = {
    "a step after quiet": steps((0, 0.5), (300, 6)),
    "a peak that returns": steps((0, 6), (60, 0.5), (330, 6)),
    "bursts": lambda seconds: 0.5 + bursts(5, 10, 200)(seconds),
}


@pytest.mark.usefixtures("after_the_first_day")
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(
    ("fleet", "changes"),
    [
        pytest.param((0, 3), FREE, id="flexible"),
        pytest.param((0, 3), FREE | {"strict_pools": True}, id="undivided", marks=pytest.mark.slow),
        pytest.param((3, 1), STRICT, id="strict", marks=pytest.mark.slow),
    ],
)
def test_it_passes_where_the_fleet_that_it_starts_from_does(pattern, fleet, changes):
    outcome = simulate(draw(PATTERNS[pattern], 400, prompt=700, output=40), *fleet, changes)
    assert outcome.passed and np.percentile(outcome.first_tokens, 99) < 10
    assert outcome.gpu_seconds < 400 * (sum(fleet) + 1)


@pytest.mark.slow
@pytest.mark.usefixtures("after_the_first_day")
def test_it_follows_a_slow_wave_down():
    arrivals = draw(wave(0.2, 12, 2400), 1500, prompt=700, output=10, spread=0.1)
    outcome = simulate(arrivals, 0, 4, FREE, start_seconds=20)
    assert outcome.passed and sum(sizes(outcome)[-1]) < 4 and outcome.gpu_seconds < 4 * 1500


@pytest.mark.parametrize(
    ("prompt", "output", "rate", "changes", "grown", "purpose"),
    [
        (2000, 2, 2.5, {}, "prefill", "to compute the requests that arrive"),
        (1000, 600, 1, {"decode.kv_pressure": 0.2}, "decode", "to keep the KV caches within"),
        (100, 300, 3, {"decode.inter_token_ms": 32}, "decode", "to keep steps within"),
    ],
)
def test_a_strict_pool_grows_for_its_own_cause_and_returns(prompt, output, rate, changes, grown, purpose):
    arrivals = [*draw(steps((0, rate)), 80, prompt, output, spread=0.1), Arrival(1, 1, 300)]
    outcome = simulate(arrivals, 1, 1, STRICT | changes | {"reserve": 0}, start_seconds=10)
    reasons = [reason for _, _, reason in outcome.decisions[1:]]
    assert purpose in reasons[0] and all(f" {grown} worker" in reason for reason in reasons)
    assert sizes(outcome)[-1] == (1, 1)


def test_within_a_budget_roles_follow_the_load_without_flapping():
    prompts = draw(steps((0, 3)), 150, prompt=2000, output=2, spread=0.1)
    answers = draw(steps((150, 2)), 400, prompt=500, output=400, spread=0.1)  # which are beyond the budget
    outcome = simulate(prompts + answers, 2, 2, STRICT | {"gpu_budget": 4, "decode.inter_token_ms": 35})
    changes = [decision for decision in outcome.decisions[1:] if not decision[2].startswith("Keeping")]
    ratios = [(wanted["prefill"], wanted["decode"]) for _, wanted, _ in changes]
    assert ratios in ([(3, 1), (1, 3)], [(3, 1), (2, 2), (1, 3)])
    assert all("within the budget" in reason for _, _, reason in changes)


def test_a_schedule_takes_its_workers_from_the_other_pools_headroom():
    changes = STRICT | {"gpu_budget": 5, "decode.schedule": "thu 00:05-00:10 4"}
    outcome = simulate([Arrival(1, 1, 0), Arrival(1, 1, 300)], 4, 1, changes)
    assert sizes(outcome)[-1] == (1, 4) and "because the schedule asks" in outcome.decisions[-1][2]


@pytest.mark.parametrize(
    ("changes", "conditions"),
    [({"decode.inter_token_ms": 1, "prefill.first_token_ms": 1}, {}), (STRICT, {"link_rate": 5e7})],
    ids=["a slow model", "a slow link"],
)
def test_objectives_that_no_fleet_meets_do_not_take_it_to_its_maximum(changes, conditions):
    arrivals = draw(steps((0, 1)), 600, prompt=400, output=40)
    outcome = simulate(arrivals, 1, 1, FREE | changes, start_seconds=5, **conditions)
    assert not outcome.passed and max(map(sum, sizes(outcome))) <= 3
