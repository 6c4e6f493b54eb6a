"""Sliding windows, caps, other norms and gated experts keep exactness."""

import pytest
from tiny import DEVICES, OTHERS, alone, engine_for, generate, prompt, record
from wire import Wire

from batonserve.messages import Record

RECORDS = [record(prompt(length), 20, seed) for seed, length in enumerate((1, 15, 47, 100))]


@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[2]])
@pytest.mark.parametrize("name", OTHERS)
def test_in_a_crowd_through_the_split_new_and_resumed(checkpoints, name, device):
    folder = checkpoints.mixture(name)
    expected = alone(engine := engine_for(folder, pipelined=False, **device), RECORDS)
    resumed = [
        Record(each.tokens + [step[0] for step in answer[:9]], each.prompt_length, each.params)
        for each, answer in zip(RECORDS, expected, strict=True)
    ]
    expected += [answer[9:] for answer in expected]
    assert generate(engine, RECORDS + resumed) == expected
    wire = Wire(folder, max_num_batched_tokens=19, enable_prefix_caching=False, **device)
    for index, request in enumerate(RECORDS + resumed):
        wire.send(str(index), request)
    wire.settle()
    assert [wire.answers[str(index)] for index in range(8)] == expected
    assert wire.clean() and not wire.decode.report().prefill_tokens
