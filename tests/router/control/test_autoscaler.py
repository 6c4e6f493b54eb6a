"""The autoscaler's rules, on a fleet that does its work as a fluid. `test_autoscaled_fleets.py` has the real policy."""

from datetime import UTC, datetime

import msgspec
import pytest
from reports import report

from batonserve.bench.workloads.patterns import bursts, steps, wave
from batonserve.router.control.autoscaler import Autoscaler
from batonserve.router.control.load_history import History, PoolHistory
from batonserve.router.registry.ingress_report import IngressReport
from batonserve.scaling import Scaling

TICK = 5
DAY = 86400
MONDAY = datetime(2026, 1, 5, tzinfo=UTC).timestamp()
FREE = {"decode.min_replicas": 1, "decode.max_replicas": 32}


class Fleet:
    """Its load is prompts alone, in seconds of a worker each second."""

    def __init__(self, size, changes=None, prefill=0, start_seconds=60, reported_start=60):
        self.wanted = {"prefill": prefill, "decode": size - prefill, "ingress": 1}
        self.scaling = Scaling.around(self.wanted, FREE | (changes or {}))
        self.autoscaler = Autoscaler()
        self.ingress = IngressReport("a", streams=1000)
        self.late_share = 0.0
        self.queued_tokens = 0
        self.now = 0
        self.sizes = {}
        self.reasons = []
        self.backlog = self.longest_wait = 0.0
        self._start_seconds = start_seconds
        self._reported_start = reported_start
        self._workers = [(0, self._worker(number)) for number in range(size)]  # each after the time that it is ready

    def _worker(self, number):
        return report(f"decode-{self.now}-{number}", start_seconds=self._reported_start)

    @property
    def size(self):
        return self.wanted["prefill"] + self.wanted["decode"]

    @property
    def ready(self):
        return [worker for ready_at, worker in self._workers if ready_at <= self.now]

    def run(self, load, until):
        while self.now < until:
            self._serve(load(self.now) if callable(load) else load)
            self.now += TICK
            change = self.autoscaler.decide(MONDAY + self.now, self.scaling, self.wanted, self.ready, [self.ingress])
            if change:
                self.wanted = change.wanted
                self.reasons.append(change.reason)
            for number in range(len(self._workers), self.size):
                self._workers.append((self.now + self._start_seconds, self._worker(number)))
            del self._workers[self.size :]
            self.sizes[self.now] = self.size
        return self

    def _serve(self, load):
        ready = self.ready
        done = min(self.backlog + load * TICK, len(ready) * TICK)
        self.backlog += load * TICK - done
        self.longest_wait = max(self.longest_wait, self.backlog / len(ready))
        self.ingress.first_tokens += 100
        self.ingress.late_first_tokens += round(100 * self.late_share)
        for worker in ready:
            worker.busy_seconds += done / len(ready)
            worker.prefill_tokens += 1e4 * done / len(ready)
            worker.queued_seconds = self.backlog / len(ready)
            worker.queued_tokens = 1e4 * worker.queued_seconds + self.queued_tokens

    def began_ago(self, seconds):
        self.autoscaler = Autoscaler(History({"workers": PoolHistory(MONDAY - seconds, self.size)}))
        return self

    def change_leader(self):
        stored = msgspec.json.encode(self.autoscaler.history)
        self.autoscaler = Autoscaler(msgspec.json.decode(stored, type=History))

    def edit(self, changes):
        self.scaling = self.scaling.edited(changes)
        self.wanted = self.scaling.within(self.wanted)
        return self


def test_the_first_size_is_kept_until_its_peak_has_come():
    fleet = Fleet(8).began_ago(DAY).run(wave(0.5, 4, 3000), 6000).run(7.5, 6600)
    assert set(fleet.sizes.values()) == {8} and not fleet.longest_wait
    assert fleet.reasons == ["Keeping 8 workers, because the starting size of 8 is kept until a peak has needed it"]


def test_the_first_size_is_kept_for_a_day_after_its_peak_too():
    fleet = Fleet(8).began_ago(DAY - 5000).run(wave(1, 7.5, 8000), 4000).run(1, 5500)
    assert set(fleet.sizes.values()) == {8} and "is kept for the first day" in fleet.reasons[0]
    assert fleet.run(1, 5700).size == 2


@pytest.mark.parametrize(
    "load", [steps((0, 7.5), (300, 1), (3000, 7.5)), lambda seconds: 1 + bursts(6.5, 10, 1500)(seconds)]
)
def test_a_load_that_has_come_or_gone_at_once_keeps_its_workers(load):
    fleet = Fleet(8).began_ago(DAY).run(load, 3300)
    assert set(fleet.sizes.values()) == {8} and not fleet.longest_wait
    assert "has jumped by 6.5 faster than new ones start" in fleet.reasons[0]


def test_a_slow_wave_is_followed_down_and_is_met_on_its_way_up():
    fleet = Fleet(8).began_ago(DAY).run(wave(1, 7.5, 14000), 14000)
    assert fleet.sizes[7500] == 2 and fleet.size == max(fleet.sizes.values()) == 8 and not fleet.longest_wait
    assert sum(fleet.sizes.values()) < 0.7 * 8 * len(fleet.sizes) and len(fleet.reasons) <= 14


def test_the_headroom_is_for_the_start_time_that_was_measured():
    def smallest(start_seconds):
        fleet = Fleet(1, {"decode.downscale_delay_s": 60}, start_seconds=start_seconds, reported_start=5)
        fleet.run(wave(0.5, 8, 6000, peak_at=3000), 9000)
        assert fleet.autoscaler.history.starts[-1] == start_seconds
        return fleet.sizes[6100]

    assert (smallest(20), smallest(600)) == (1, 3)


def test_a_steady_rise_beyond_every_peak_is_met_in_time():
    fleet = Fleet(4).run(lambda seconds: 1 + seconds / 120, 1200)
    assert fleet.longest_wait < 0.5 and fleet.size <= 14 and "by the time that they have started" in fleet.reasons[-1]


def test_an_overload_is_answered_by_the_load_that_arrives_and_its_backlog_is_no_peak():
    fleet = Fleet(2).run(1, 100).run(7, 135)
    assert fleet.size >= 8 and "s of prompts are queued" in fleet.reasons[-1]
    assert fleet.run(7, 1200).size == 8 < max(fleet.sizes.values()) <= 14


def test_peaks_and_the_first_size_are_forgotten_in_the_end():
    fleet = Fleet(4, {"reserve_s": 2000}).run(steps((0, 0.5), (1000, 3.8), (1200, 0.5)), 4200)
    assert (fleet.sizes[3200], fleet.size) == (4, 1)
    assert fleet.reasons[-1] == "Shrinking to 1 worker, because that has been enough for 600 s"
    assert Fleet(4, {"reserve_s": 1000}).run(0.5, 1700).size == 1


@pytest.mark.parametrize(("reserve", "size"), [(0, 1), (0.5, 3), (1, 6)])
def test_a_reserve_takes_the_place_of_the_headroom(reserve, size):
    fleet = Fleet(6, {"reserve": reserve, "reserve_s": 600, "decode.downscale_delay_s": 60}).run(0.5, 700)
    assert [fleet.sizes[time] for time in (60, 100, 600, 700)] == [6, size, size, 1]


def test_fixing_a_pool_makes_it_begin_anew():
    fleet = Fleet(8).run(7.5, 100).run(1, 200)
    fleet.edit({"decode.min_replicas": 2, "decode.max_replicas": 2}).run(1, 210).edit(FREE).run(0.5, 1000)
    assert fleet.size == 2 and "the starting size of 2" in fleet.reasons[-1]


@pytest.mark.parametrize("changed_at", [50, 295, 300, 305, 320, 340, 900])
def test_a_new_leader_forgets_no_peak_and_no_fall(changed_at):
    load = steps((0, 7.5), (300, 1))
    fleet = Fleet(8).began_ago(DAY).run(load, changed_at)
    fleet.change_leader()
    assert fleet.run(load, 2000).size == 8


def test_a_new_leader_or_a_clock_that_is_set_shrinks_nothing_before_a_whole_delay():
    fleet = Fleet(4, {"reserve": 0}).run(0.5, 500)
    fleet.change_leader()
    fleet.run(0.5, 1000)
    fleet.now += 5000
    fleet.run(0.5, 6500)
    fleet.now -= 3000
    assert fleet.run(0.5, 4000).size == 4 and fleet.run(0.5, 4200).size == 1


@pytest.mark.parametrize(("queued_tokens", "streams", "size"), [(100, 1000, 5), (0, 1000, 4), (100, 3, 4)])
def test_lateness_adds_workers_only_if_prompts_wait_for_each_other(queued_tokens, streams, size):
    fleet = Fleet(4).run(2.5, 100)
    fleet.late_share = 1
    fleet.queued_tokens = queued_tokens
    fleet.ingress.streams = streams
    while fleet.size == 4 and fleet.now < 400:
        fleet.run(2.5, fleet.now + TICK)
    fleet.late_share = 0
    assert fleet.run(2.5, 1500).size == size


def test_workers_are_ready_when_a_scheduled_peak_begins_and_it_leaves_no_headroom_behind():
    changes = {"decode.schedule": "mon 10:00-10:30 8", "time_zone": "Asia/Tokyo"}  # from 3,600 s until 5,400 s
    fleet = Fleet(8, changes, start_seconds=110)
    load = steps((0, 0.5), (3600, 7), (5400, 0.5))
    assert len(fleet.run(load, 3595).ready) == 8 and fleet.sizes[3400] == 1
    assert fleet.run(load, 6200).size == 1 and not fleet.longest_wait
    assert "Growing to 8 workers, because the schedule asks for that many" in fleet.reasons


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (1, 7)),
        ({"prefill.max_replicas": 32, "decode.max_replicas": 3}, (5, 3)),
        ({"prefill.max_replicas": 32, "gpu_budget": 5}, (1, 4)),
    ],
)
def test_new_workers_go_where_the_bounds_allow(changes, expected):
    fleet = Fleet(4, changes, prefill=1)
    fleet.run(7, 1000)
    assert (fleet.wanted["prefill"], fleet.wanted["decode"]) == expected


def test_ingresses_follow_the_streams_after_their_delay():
    wanted = {"prefill": 1, "decode": 1, "ingress": 1}
    scaling = Scaling.around(wanted, {"ingress": {"max_replicas": 9, "upscale_delay_s": 20}})
    autoscaler = Autoscaler()
    changes = [autoscaler.decide(now, scaling, wanted, [], [IngressReport("a", 1500)]) for now in range(26)]
    assert changes[:20] == [None] * 20
    assert changes[-1] == (
        wanted | {"ingress": 3},
        "Growing to 3 ingress replicas, because 2.9 are needed for 1500 streams",
    )
