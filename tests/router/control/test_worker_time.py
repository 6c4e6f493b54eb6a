"""The price of a worker's work. A step here takes 10 ms, 0.1 ms for each further row, and 1 µs for each key."""

import pytest
from reports import report

from batonserve.router.control.worker_time import Limit, Totals, seconds_needed
from batonserve.scaling import DecodeScaling
from batonserve.step_costs import StepCosts, Work

COSTS = StepCosts((1, 1001), (0.01, 0.11), key=1e-6, pair=0)


def workers_needed(streams, context=900, blocks_held=1, seats=1000, slowdown=1, **objectives):
    """For what a worker with these streams decodes in a second."""
    steps = 1 / (slowdown * COSTS.of(Work(streams, streams * context)))
    done = Totals(steps, 1, 0, steps * streams, steps * streams, steps * streams * context, 0)
    fields = {"running": streams, "seats": seats, "blocks_held": blocks_held, "blocks_total": 1000}
    worker = report("decode-1", costs=COSTS, step_rows=1001, step_share=1.0, **fields)
    return seconds_needed(worker, done, DecodeScaling(**objectives))


@pytest.mark.parametrize("streams", [1, 10, 40, 100])
def test_the_price_of_a_token_does_not_depend_on_how_busy_its_worker_was(streams):
    seconds, limit = workers_needed(streams, inter_token_ms=49.9)
    tokens = streams / COSTS.of(Work(streams, streams * 900))
    assert (seconds / tokens, limit) == (pytest.approx(0.0499 / 40, rel=0.01), Limit.GAP)  # 40 streams fill a step


@pytest.mark.parametrize(("room", "limit"), [({"blocks_held": 800}, Limit.CACHE), ({"seats": 25}, Limit.SEATS)])
def test_a_worker_that_is_as_full_as_it_may_be_is_needed_whole(room, limit):
    assert workers_needed(20, kv_pressure=0.8, **room) == (pytest.approx(1), limit)
    assert workers_needed(20, kv_pressure=0.4, **room)[0] > 1.3


def test_a_worker_beyond_a_limit_is_priced_by_its_clock_if_it_is_slower_than_its_costs():
    assert workers_needed(20, blocks_held=800, kv_pressure=0.4, slowdown=10) == (
        pytest.approx(workers_needed(20, blocks_held=800, kv_pressure=0.4)[0]),
        Limit.CACHE,
    )


def test_an_objective_that_one_stream_alone_misses_asks_for_no_worker_for_each():
    assert workers_needed(8, inter_token_ms=1) == workers_needed(8, inter_token_ms=10)
    assert workers_needed(8, inter_token_ms=1)[0] < 1 < workers_needed(8, inter_token_ms=12)[0] <= 8
