"""Steps that are fitted to the latency objectives, on a clock that the costs drive."""

import itertools
import random
from collections import defaultdict

import pytest
from sequences import generating, kv_only, planner_of, scheduler_of

from batonserve.messages import Objectives
from batonserve.step_costs import StepCosts

GAP = 0.05
COSTS = StepCosts((1, 2048), (0.005, 0.21), 1e-6, 5e-9)
"""A row takes 0.1 ms."""


class Timeline:
    def __init__(self, costs=COSTS, padded_sizes=(), defer=5.0):
        self.scheduler = scheduler_of(2000, 64, 2048, 64)
        self.planner = planner_of(costs, GAP, padded_sizes)
        self.costs, self.defer, self.now = costs, defer, 0.0
        self.times, self.steps = defaultdict(list), []
        self.noise = lambda: 0.0

    def add(self, name, length, answer=1, first_token=None, **fields):
        sequence = generating(name, [1] * length, length + answer, **fields) if answer else kv_only(name, [1] * length)
        first_token = first_token or max(0.5, 3 * self.costs.prompt_seconds(0, length, 2048))
        sequence.aim_for(Objectives(first_token, 0.5, GAP, self.defer), self.now)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        step = self.scheduler.schedule(now=self.now, planner=self.planner)
        if step:
            self.now += self.costs.of(step.work()) + self.noise()
            self.planner.step_ended(step, self.now)
            self.steps.append(step)
            for output in self.scheduler.complete(step, [1] * len(step.drawing)):
                self.times[output.attempt].append(self.now)
        return step

    def run(self, until=float("inf")):
        while self.now < until and self.step():
            pass
        return self

    def on_time(self, sequence):
        return self.times[sequence.id][0] <= sequence.deadline

    def longest_gap(self, name):
        return max(later - earlier for earlier, later in itertools.pairwise(self.times[name]))


def test_a_prompt_gets_what_the_gap_objective_leaves_of_each_step():
    timeline = Timeline()
    timeline.add("stream", 100, 200)
    timeline.run(0.1)
    prompt = timeline.add("prompt", 20_000)
    timeline.run()
    chunks = [step.counts[-1] for step in timeline.steps if prompt in step.sequences][:-1]
    assert chunks == sorted(chunks, reverse=True) and chunks[0] > 1.5 * chunks[-1]  # later tokens cost more
    assert 0.95 * GAP < timeline.longest_gap("stream") <= GAP and timeline.on_time(prompt)


def test_steps_leave_room_for_their_usual_overruns_and_the_ingress_but_not_for_a_rare_stall():
    timeline, pick = Timeline(), random.Random(0)
    timeline.noise = lambda: 1.0 if len(timeline.steps) == 1100 else pick.choice([0.0] * 20 + [0.006])
    timeline.planner.delivery_jitter = 0.003
    timeline.add("warm-up", 10, 2000)
    timeline.run()
    timeline.add("stream", 100, 200)
    timeline.step()
    timeline.add("prompt", 20_000)
    assert 0.9 * GAP < timeline.run().longest_gap("stream") + 0.003 <= GAP


def test_a_chunk_is_cut_to_a_size_that_needs_no_padding():
    timeline = Timeline(padded_sizes=[1, 128, 256, 384, 512])
    timeline.add("stream", 100, 20)
    timeline.step()
    timeline.add("prompt", 2000)
    assert sum(timeline.step().counts) == 384


def test_without_streams_steps_are_short_only_where_that_costs_little():
    heavy_weights = StepCosts((1, 2048), (0.08, 0.21), 0, 0)
    rows = []
    for costs in (COSTS, heavy_weights):
        timeline = Timeline(costs)
        timeline.add("prompt", 5000, answer=0)
        rows.append(sum(timeline.step().counts))
    assert 800 < rows[0] < 1000 and rows[1] == 2048


def test_a_long_prompt_does_not_hold_up_short_ones():
    timeline = Timeline()
    long = timeline.add("long", 30_000)
    shorts = []
    for turn in range(1, 6):
        shorts.append(timeline.run(0.5 * turn).add(f"short {turn}", 300))
    timeline.run()
    assert all(map(timeline.on_time, [long, *shorts])) and timeline.times["short 5"] < timeline.times["long"]


def test_in_a_backlog_the_longest_give_way_so_that_the_most_are_on_time():
    timeline = Timeline()
    prompts = [timeline.add(str(n), length, first_token=0.5) for n, length in enumerate([3000, 2500, *[400] * 10])]
    timeline.run()
    assert list(map(timeline.on_time, prompts)) == [False, False, *[True] * 10]
    assert timeline.planner.deferrals == 2


@pytest.mark.parametrize(("defer", "fields"), [(2.0, {}), (0.0, {}), (60.0, {"priority": -1})], ids=str)
def test_a_prompt_gives_way_only_for_a_while(defer, fields):
    timeline = Timeline(defer=defer)
    late = timeline.add("late", 4000, first_token=0.3, **fields)
    names = itertools.count()
    while not timeline.times["late"]:
        while len(timeline.scheduler.waiting) < 3:
            timeline.add(str(next(names)), 1000)
        timeline.step()
    waited = timeline.times["late"][0] - late.deadline
    assert waited == pytest.approx(0 if fields else defer, abs=0.5)


def test_an_answer_waits_to_begin_while_it_would_make_every_stream_miss_the_gap():
    timeline = Timeline(StepCosts((1, 2048), (0.005, 0.025), 1e-5, 0))
    for name in "abcd":
        timeline.add(name, 1000, 40)
    timeline.run(0.3)
    timeline.add("fifth", 1000, 40)
    timeline.run()
    assert all(timeline.longest_gap(name) <= GAP for name in ["a", "b", "c", "d", "fifth"])
    assert timeline.times["fifth"][0] >= timeline.times["a"][-1]


def test_on_a_noisy_host_an_answer_is_held_back_for_only_half_of_the_margin():
    timeline = Timeline(StepCosts((1, 2), (0.02, 0.025), 0, 0))
    timeline.planner.delivery_jitter = 0.02
    for name in "abcde":
        timeline.add(name, 1, 10)
    assert timeline.planner.limit == pytest.approx(0.03) and len(timeline.step().counts) == 4


def test_streams_that_leave_no_room_do_not_starve_a_prompt():
    timeline = Timeline(StepCosts((1, 2, 2048), (0.048, 0.049, 0.25), 0, 0), defer=1.0)
    timeline.add("stream", 10, 1000)
    timeline.step()
    prompt = timeline.add("prompt", 3000, answer=2)
    timeline.run(10)
    assert timeline.times["prompt"][0] < prompt.deadline + 1.0 + 0.5


def test_an_objective_that_one_stream_misses_limits_nothing():
    timeline = Timeline(StepCosts((1, 2048), (0.08, 0.3), 0, 0))
    timeline.add("stream", 10, 20)
    timeline.step()
    timeline.add("prompt", 5000)
    assert timeline.step().counts == [1, 2047] and not timeline.planner.streams_at_risk


def test_streams_are_at_risk_before_their_growth_makes_them_miss_the_gap():
    timeline = Timeline(StepCosts((1, 2048), (0.005, 0.025), 1e-5, 0))
    for name in "ab":
        timeline.add(name, 2000, 500)
    while not timeline.planner.streams_at_risk:
        assert timeline.step()
    assert 0.95 * GAP < timeline.longest_gap("a") < GAP
