"""What steps cost, and how a worker learns it."""

import math
import random

import pytest

from batonserve.engine.step_predictor import StepPredictor, timed_rows
from batonserve.step_costs import StepCosts, Work

DENSE = StepCosts((1, 256, 2048), (0.005, 0.01, 0.046), 4e-8, 1.3e-9)
MIXTURE = StepCosts((1, 4, 16, 64, 256, 2048), (0.003, 0.005, 0.011, 0.015, 0.018, 0.03), 3e-8, 1.4e-9)
both = pytest.mark.parametrize("costs", [DENSE, MIXTURE], ids=["dense", "mixture"])


def random_work(pick):
    streams = int(2 ** pick.uniform(0, 8))
    work = Work(streams, streams * pick.uniform(100, 3000))
    return work.with_chunk(pick.uniform(0, 20_000), int(2 ** pick.uniform(0, 10.5))) if pick.random() < 0.5 else work


def started(costs):
    return StepPredictor(2048, {rows: costs.of(Work().with_chunk(0, rows)) for rows in timed_rows(2048, on_gpu=True)})


def train(predictor, costs, pick, steps, slowdown=1.0):
    for _ in range(steps):
        work = random_work(pick)
        predictor.observe(work, slowdown * costs.of(work) * pick.uniform(0.97, 1.03))


def worst_error(predictor, costs, slowdown=1.0):
    pick = random.Random(99)
    works = [random_work(pick) for _ in range(200)]
    return max(abs(predictor.costs.of(work) / (slowdown * costs.of(work)) - 1) for work in works)


@both
def test_a_chunk_fills_its_step_to_the_limit(costs):
    pick, cut = random.Random(0), 0
    for _ in range(500):
        beside, start, limit, most = random_work(pick), pick.uniform(0, 30_000), pick.uniform(0.005, 0.1), 4096
        chunk = costs.chunk_within(limit, beside, start, most)
        seconds = costs.of(beside.with_chunk(start, chunk))
        if 0 < chunk < most:
            assert seconds == pytest.approx(limit)
            cut += 1
        else:
            assert seconds <= limit if chunk else seconds >= limit
    assert cut > 100


@both
def test_a_prompt_takes_the_sum_of_its_steps(costs):
    chunks = [(100, 2048), (2148, 2048), (4196, 300)]
    steps = sum(costs.of(Work().with_chunk(*chunk)) for chunk in chunks)
    assert costs.prompt_seconds(100, 4496, 2048) == pytest.approx(steps)
    streams = Work(100, 100_000)
    assert steps < costs.prompt_seconds_beside(streams, 100, 4496, 2048, 0.025) < math.inf
    assert costs.prompt_seconds_beside(streams, 100, 4496, 2048, costs.of(streams)) == math.inf


@both
def test_the_costs_are_learned_from_noisy_steps(costs):
    predictor = started(costs)
    assert worst_error(predictor, costs) > 0.3
    train(predictor, costs, random.Random(0), 300)
    assert worst_error(predictor, costs) < 0.05 and predictor.spread < 0.03


def test_a_stall_changes_little_and_a_slower_card_is_followed():
    predictor, pick = started(DENSE), random.Random(0)
    train(predictor, DENSE, pick, 1000)
    predictor.observe(Work(64, 64_000), 30.0)
    assert worst_error(predictor, DENSE) < 0.1
    train(predictor, DENSE, pick, 3000, slowdown=1.5)
    assert worst_error(predictor, DENSE, slowdown=1.5) < 0.05


def test_steps_of_one_kind_leave_the_costs_of_others_alone():
    predictor = started(DENSE)
    large = Work().with_chunk(0, 2048)
    for context in range(1000, 3000):
        predictor.observe(work := Work(8, 8 * context), DENSE.of(work))
    assert predictor.costs.of(large) == pytest.approx(DENSE.of(large), rel=0.05)
