"""Objectives decide when a token is computed, and never what it is."""

import msgspec
import pytest
from heads import headed
from input_cases import Case
from sequences import fix_costs
from tiny import alone, engine_for, prompt, record
from wire import Wire

from batonserve.messages import Objectives, Shed
from batonserve.step_costs import StepCosts

COSTS = StepCosts((1, 2), (0.01, 0.02), 0, 0)
TIGHT = Objectives(first_token=0.4, least_first_token=0.4, gap=0.08, defer=1.0)
"""A step has time for seven rows."""
RECORDS = [record(prompt(length, seed), 16, seed) for seed, length in enumerate([5, 90, 33, 1, 64, 17] * 2)]


def plain(checkpoints):
    return checkpoints.get(), {}, RECORDS, alone(engine_for(checkpoints.get()), RECORDS)


def recurrent_with_a_head(checkpoints):
    model = headed(checkpoints, "qwen3.5")
    settings = {"speculative_config": model.config | {"num_speculative_tokens": 2, "adaptive": False}}
    return model.folder, settings, RECORDS, alone(engine_for(model.folder), RECORDS)


def images_that_see_themselves(checkpoints):
    case = Case(checkpoints, "gemma3")
    return case.folder, case.settings, case.records, case.expected


def wire_with(costs, folder, **settings):
    wire = Wire(folder, **settings)
    for worker in wire.workers.values():
        fix_costs(worker._planner, costs)
    return wire


@pytest.mark.parametrize("model", [plain, recurrent_with_a_head, images_that_see_themselves])
def test_tight_objectives_change_no_bit_undivided_split_or_resumed(checkpoints, model):
    folder, settings, records, expected = model(checkpoints)
    wire = wire_with(COSTS, folder, **settings)
    known = [5 * (index % 3 == 2) for index in range(len(records))]
    for index, (each, answer) in enumerate(zip(records, expected, strict=True)):
        resumed = msgspec.structs.replace(each, tokens=each.tokens + [step[0] for step in answer[: known[index]]])
        wire.send(str(index), resumed, prefill="prefill" if index % 4 > 1 else None, objectives=TIGHT)
        wire.turn()
    while wire.turn():
        wire.now += 0.05
    assert [wire.answers[str(index)] for index in range(len(records))] == [
        answer[skipped:] for answer, skipped in zip(expected, known, strict=True)
    ]
    report = wire.decode.report()
    assert report.deferrals and report.prefill_tokens and report.kv_bytes_received and wire.clean()


def test_a_worker_asks_to_lose_a_stream_before_they_all_miss_the_gap(checkpoints):
    wire = wire_with(StepCosts((1, 2), (0.01, 0.011), 1e-3, 0), checkpoints.get())
    asked = []
    wire.lose = lambda message: isinstance(message, Shed) and asked.append(message.attempt)
    for name in ("first", "second"):
        wire.send(name, record(prompt(10), 40), prefill=None, objectives=TIGHT)
    wire.until(lambda: asked)
    keys = sum(10 + len(answer) for answer in wire.answers.values())
    assert asked == ["second"] and 0.011 + 1e-3 * keys == pytest.approx(TIGHT.gap, rel=0.06)
