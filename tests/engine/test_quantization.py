"""Every format keeps exactness: in a crowd, in chunks, preempted, cached, resumed, and through the split."""

import functools

import pytest
from tiny import DEVICES, alone, engine_for, generate, prompt, record
from wire import Wire

from batonserve.messages import Record

RECORDS = [record(prompt(length), 20, seed) for seed, length in enumerate((1, 30, 46, 62, 150))]
FORMATS = [("wint8", "int8"), ("wint4", "auto"), ("block_wise_fp8", "fp8"), ("w8a8", "auto"), ("w4a8", "int8")]
FORMATS += [("wint2", "auto"), ("mxfp4", "auto")]


def resumed(expected):
    pairs = zip(RECORDS, expected, strict=True)
    return [Record(r.tokens + [step[0] for step in answer[:5]], r.prompt_length, r.params) for r, answer in pairs]


@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[2]])
@pytest.mark.parametrize(("name", "kv"), FORMATS)
def test_whatever_the_engine_does(checkpoints, device, name, kv):
    settings = {"quantization": name, "kv_cache_dtype": kv, "load_format": "dummy", "block_size": 16}
    build = functools.partial(engine_for, checkpoints.mixture(), **settings | device)
    expected = alone(warm := build(pipelined=False), RECORDS)
    crowded = build(pipelined=True, max_num_batched_tokens=53, max_model_len=170, num_gpu_blocks_override=11)
    assert generate(crowded, RECORDS) == expected and crowded.scheduler.preemptions
    assert generate(warm, RECORDS) == generate(warm, RECORDS) == expected
    assert generate(crowded, resumed(expected)) == [answer[5:] for answer in expected]


@pytest.mark.parametrize(("name", "kv"), FORMATS)
def test_through_the_split_new_and_resumed(checkpoints, name, kv):
    settings = {"quantization": name, "kv_cache_dtype": kv, "load_format": "dummy", "enable_prefix_caching": False}
    wire = Wire(checkpoints.mixture(), pipelined=False, **settings)
    expected = alone(engine_for(checkpoints.mixture(), **settings), RECORDS)
    for index, request in enumerate([*RECORDS, *resumed(expected)]):
        wire.send(str(index), request)
    wire.settle()
    assert [wire.answers[str(index)] for index in range(10)] == expected + [answer[5:] for answer in expected]
    assert wire.clean() and not wire.decode.report().prefill_tokens


def test_an_eight_bit_cache_moves_a_byte_for_each_value_and_a_scale_for_each_head(checkpoints):
    wire = Wire(checkpoints.get(), pipelined=False, kv_cache_dtype="FP8")
    wire.send("a", record(prompt(65)))
    wire.settle()
    assert wire.decode.report().kv_bytes_received == 64 * 2 * 2 * 2 * (64 + 4)  # tokens, layers, K and V, heads


def test_workers_of_different_formats_share_no_kv(checkpoints):
    for change in ({"quantization": "wint8"}, {"kv_cache_dtype": "int8"}):
        wire = Wire(checkpoints.get(), prefill=change, pipelined=False)
        wire.send("a", RECORDS[3])
        wire.settle()
        assert [wire.answers["a"]] == alone(engine_for(checkpoints.get()), RECORDS[3:4])
        assert not wire.decode.report().kv_bytes_received
