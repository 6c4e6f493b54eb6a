import json
import random
from pathlib import Path

import msgspec
import pytest
from served import baton
from tiny import config_for

from batonserve import BatonError
from batonserve.bench.simulator.capacity_plan import Fleet, Study, sped_up
from batonserve.bench.simulator.fast_forward import FastForwardScheduler, simulated_layout
from batonserve.bench.simulator.profile import fit, measure, read_profile, write_profile
from batonserve.bench.simulator.simulation import Conditions, Simulation
from batonserve.bench.workloads.shift import shift
from batonserve.bench.workloads.traces import Arrival
from batonserve.engine.cache.manager import KVCacheManager
from batonserve.router.control.autoscaler import Autoscaler
from batonserve.scaling import Scaling
from batonserve.step_costs import StepCosts, Work

H100 = read_profile("H100")
STRICT = {"strict_pools": True}


def simulate(arrivals, prefill, decode, profile=H100, changes=None, **conditions):
    start = {"prefill": prefill, "decode": decode, "ingress": 1}
    simulation = Simulation(
        Conditions(profile, **{"request_seconds": 0} | conditions), Scaling.around(start, changes or {}), start
    )
    return simulation, simulation.run(arrivals)


@pytest.mark.parametrize("seed", range(10))
def test_fast_forwarding_takes_the_steps_that_the_scheduler_would(seed, monkeypatch):
    def totals():
        pick, scheduler, sums = (
            random.Random(seed),
            FastForwardScheduler(KVCacheManager(simulated_layout(8, 0), 40), 32, 6),
            [0, 0, 0],
        )
        for known in (pick.randint(1, 90) for _ in range(30)):
            scheduler.add(scheduler.sequence(known, known + pick.randint(1, 150), []))
        while stretch := scheduler.next_stretch():
            sums = [total + stretch[0] * part for total, part in zip(sums, stretch[1], strict=True)]
            scheduler.run(stretch[0])
        assert scheduler.preemptions and not scheduler.cache.pool.held
        return scheduler.steps, scheduler.generated_tokens, scheduler.preemptions, sums

    coasted = totals()
    monkeypatch.setattr(FastForwardScheduler, "_park", lambda *_: None)
    assert totals() == coasted


@pytest.mark.parametrize("seed", range(12))
def test_every_request_ends_and_no_block_leaks_while_workers_come_and_go(seed, monkeypatch):
    pick, arrivals, now = random.Random(seed), [], 0.0
    for _ in range(400):
        now += pick.choice([0, 0, 0.02, 0.3, 3])
        shared = tuple(range(first := 100 * pick.randrange(4), first + pick.randrange(9)))
        arrivals.append(Arrival(pick.randint(1, 6000), pick.choice([1, 30, 900]), now, shared))

    def restless(*_):
        wanted = {"prefill": pick.randint(seed % 2, 2), "decode": pick.randint(1, 3), "ingress": 1}
        return (wanted, "A whim") if pick.random() < 0.1 else None

    monkeypatch.setattr(Autoscaler, "decide", restless)
    changes = {"strict_pools": seed % 4 < 2}
    small = msgspec.structs.replace(H100, blocks=200, max_seqs=8, pipelined=bool(seed % 3))
    small = msgspec.structs.replace(small, state_blocks=30 if seed % 4 == 3 else 0)
    simulation, outcome = simulate(arrivals, 1, 1, small, changes, start_seconds=2)
    assert len(outcome.first_tokens) == 400 and len(outcome.decisions) > 5
    assert not any(worker.parts or worker.scheduler.cache.pool.held for worker in simulation._workers.values())


def test_one_request_takes_what_its_steps_cost():
    flat = msgspec.structs.replace(H100, costs=StepCosts((1, 2), (0.01, 0.01), 0, 0))
    _, outcome = simulate([Arrival(5000, 101)], 0, 1, flat)
    assert (outcome.seconds, outcome.gap(50)) == (pytest.approx(1.03), 0.01)
    _, slow = simulate([Arrival(5000, 2)], 1, 1, flat, STRICT, link_rate=H100.token_bytes * 4999)
    assert slow.first_tokens == [pytest.approx(1.022)] and not slow.passed
    _, cached = simulate([Arrival(5000, 2, seconds, tuple(range(10))) for seconds in (0, 9)], 0, 2, flat)
    assert cached.first_tokens == pytest.approx([0.032, 0.012])
    _, burst = simulate([Arrival(9, 1)] * 3, 0, 1, flat, request_seconds=0.1)
    assert burst.first_tokens == pytest.approx([0.112, 0.212, 0.312])


def test_the_search_finds_what_trying_every_fleet_does():
    arrivals = [Arrival(4000, 600, index / 16) for index in range(300)]
    fleets = [(prefill, decode) for prefill in range(1, 4) for decode in range(1, 4)]
    study = Study(arrivals, Conditions(H100), {}, 16, print)
    flexible, pools, undivided = study.cheapest()
    assert [fleet.kind for fleet in (flexible, pools, undivided)] == ["flexible", "strict pools", "undivided"]
    assert sum(pools[:2]) == min(sum(fleet) for fleet in fleets if study.fixed(Fleet(*fleet, True), True)["passed"]) > 2
    assert not study.fixed(flexible._replace(decode=flexible.decode - 1), True)["passed"]
    assert flexible.decode <= min(sum(pools[:2]), undivided.decode)


def test_the_highest_speed_passes_and_the_next_does_not():
    arrivals = [Arrival(4000, 20, index) for index in range(100)]
    speed = Study(arrivals, Conditions(H100), {}, 16, print).at_highest_speed(Fleet(0, 1, False))["speed"]
    faster = [Study(sped_up(arrivals, speed * more), Conditions(H100), {}, 16, print) for more in (1, 1.03)]
    assert [study.fixed(Fleet(0, 1, False))["passed"] for study in faster] == [True, False]


@pytest.mark.parametrize("name", ["h100", "h200"])
def test_a_shipped_profile_is_the_fit_of_its_runs(name):
    assert fit(read_profile(name)) == read_profile(name)


def test_a_profile_is_measured_stored_and_read_by_its_version(checkpoints, tmp_path):
    profile, path = measure(config_for(checkpoints.get(), max_num_batched_tokens=64)), tmp_path / "profile.json"
    write_profile(profile, path)
    assert read_profile(str(path)) == profile and len(profile.runs) == 7 and profile.prefill_seconds(100) > 0
    wrong = [({"version": 3}, "has version 3"), ({"blocks": 0}, "blocks"), ({"blocks": 1}, "no whole")]
    wrong += [({"costs": StepCosts(rows, (1, 2), 0, 0)}, "rising rows") for rows in [(1, 1), (1, 2, 3), (2, 3)]]
    for change, message in wrong:
        write_profile(msgspec.structs.replace(profile, **change), path)
        with pytest.raises(BatonError, match=message):
            read_profile(str(path))


def test_a_profile_of_version_1_gives_the_times_that_it_did():
    profile = read_profile(str(Path(__file__).with_name("version-1-profile.json")))
    assert (profile.blocks, profile.prompt_rows, len(profile.runs)) == (6102, 2048, 5)
    for rows in (1, 100, 256, 257, 2048):
        then = 0.00555 + 7.631e-6 * min(rows, 256) + 2.097e-5 * max(rows - 256, 0) + 5.271e-8 * 900 + 1.256e-9 * 7000
        assert profile.costs.of(Work(rows, 900, 7000)) == pytest.approx(then, rel=1e-12)


def test_the_shift_workload_has_its_phases_and_new_prefixes_in_each_round():
    arrivals = shift([Arrival(9, 9, 10 * n) for n in range(10)], [Arrival(50000, 9, 300 * n, (7,)) for n in range(3)])
    counts = [sum(600 * phase <= a.seconds < 600 * phase + 600 for a in arrivals) for phase in range(4)]
    long = [arrival for arrival in arrivals if arrival.prefixes]
    assert (
        counts == [1200, 6, 300, 904] and {a.prompt for a in long} == {32768} and len({a.prefixes for a in long}) == 4
    )


@pytest.mark.slow
def test_the_command(tmp_path):
    trace, picture = tmp_path / "trace.csv", tmp_path / "plan.png"
    rows = (f"2024-01-01 00:00:{index / 5:09.6f},{99999 if index == 7 else 2000},100\n" for index in range(200))
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(rows))
    report = json.loads(baton("plan", trace, "--json", "--plot", picture).stdout)
    assert [(row["kind"], "autoscaled" in row["fleet"]) for row in report["fleets"]] == [
        (kind, autoscaled) for autoscaled in (False, True) for kind in ("flexible", "strict pools", "undivided")
    ]
    assert report["requests_cut_to_the_context"] == 1 and picture.read_bytes().startswith(b"\x89PNG")
    assert "fails" in baton("plan", trace, "--fleet", "1+1", "--set", "decode.inter_token_ms=1").stdout
    for flags, message in {("--fleet", "2+0"): "like 3+2", ("--set", "speed=1"): "no live setting"}.items():
        assert message in baton("plan", trace, *flags).stderr
