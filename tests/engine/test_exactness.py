"""Tokens and logprobs, greedy and seeded, are the same bits whatever else the engine does."""

import functools

import msgspec
import numpy as np
import pytest
import triton
from tiny import DEVICES, alone, engine_for, generate, prompt, record

from batonserve import BatonError
from batonserve.engine.probe import probe
from batonserve.kernels.tensor import Tensor, convert
from batonserve.messages import Record

LENGTHS = [1, 5, 63, 64, 65, 200, 505, 700]
RECORDS = [record(prompt(length), 20, seed) for length in LENGTHS for seed in (0, 1)]


@pytest.fixture(scope="module", params=DEVICES)
def build(request, checkpoints):
    return functools.partial(engine_for, checkpoints.get(), **request.param)


@pytest.fixture(scope="module")
def expected(build):
    return alone(build(max_num_batched_tokens=1024, pipelined=False), RECORDS)


@pytest.mark.parametrize("pipelined", [False, True], ids=["plain", "padded-and-overlapped"])
def test_in_a_crowd(build, expected, pipelined):
    assert generate(build(pipelined=pipelined, enable_prefix_caching=False), RECORDS[::-1]) == expected[::-1]


def test_behind_a_queue_that_halves_the_steps(build, expected):
    assert generate(build(max_num_seqs=4, pipelined=True), RECORDS) == expected


@pytest.mark.parametrize("chunk", [1, 7, 64, 333])
def test_at_any_chunk_size(build, expected, chunk):
    assert generate(build(max_num_batched_tokens=chunk, pipelined=True), RECORDS) == expected


def test_from_the_cache(build, expected):
    engine = build()
    generate(engine, RECORDS)
    engine.scheduler.prefill_tokens, size = 0, engine.scheduler.cache.layout.block_size
    assert generate(engine, RECORDS) == expected
    assert engine.scheduler.prefill_tokens == sum((len(each.tokens) - 1) % size for each in RECORDS)


def test_generated_tokens_are_cached_too(build):
    engine = build()
    first = record(prompt(10), 150, seed=1)
    follow_up = record(first.tokens + [token for token, *_ in generate(engine, [first])[0]] + prompt(3))
    engine.scheduler.prefill_tokens = 0
    warm = generate(engine, [follow_up])
    assert engine.scheduler.prefill_tokens < engine.scheduler.cache.layout.block_size + 3
    assert warm == alone(engine, [follow_up])


@pytest.mark.parametrize("caching", [False, True])
def test_after_preemption(build, caching):
    records = [record(prompt(30 + seed), 200, seed) for seed in range(6)]
    sizes = {"block_size": 64, "max_model_len": 256, "num_gpu_blocks_override": 7}
    engine = build(pipelined=True, enable_prefix_caching=caching, **sizes)
    crowded = generate(engine, records)
    assert engine.scheduler.preemptions >= 3
    assert crowded == alone(engine, records)


def test_resumed_from_its_record(build, expected):
    cut = [
        Record(each.tokens + [token for token, *_ in answer[:7]], each.prompt_length, each.params)
        for each, answer in zip(RECORDS, expected, strict=True)
    ]
    assert generate(build(), cut) == [answer[7:] for answer in expected]


def test_when_free_blocks_hold_nan(build, expected):
    engine = build()
    pool = engine.rank.memory.pool
    nan = convert(np.full(pool.shape, np.nan, np.float32), pool.dtype)
    engine.kernels.backend.copy(pool, Tensor.over(nan))
    assert generate(engine, RECORDS) == expected


def test_two_prompts_fill_the_pool_and_both_grow(build):
    records = [record(prompt(128, seed), 100, seed) for seed in (0, 1)]
    engine = build(pipelined=True, block_size=64, max_model_len=256, num_gpu_blocks_override=4)
    together = generate(engine, records)
    assert engine.scheduler.preemptions
    assert together == alone(engine, records)


def test_a_pool_that_could_never_hold_a_request_is_refused_at_start_up(build):
    with pytest.raises(
        BatonError, match=r"holds 192 tokens, and one context of 256 needs room for 256.*--max-model-len"
    ):
        build(block_size=64, max_model_len=256, num_gpu_blocks_override=3)


def test_the_probe_is_exact_and_ignores_batching(build):
    first, second = probe(build()), probe(build(max_num_batched_tokens=5, pipelined=True))
    assert first.exact and first.numerics == second.numerics


def test_seeds_differ_and_temperature_zero_is_the_argmax(build, expected):
    assert all(token == top[0][0] for answer in expected[::2] for token, _, top, *_ in answer)
    first, second = generate(build(), [record(prompt(5), seed=1), record(prompt(5), seed=3)])
    assert first != second


@pytest.mark.gpu
def test_a_full_size_model_on_graphs_and_the_vendors_product(monkeypatch):
    sizes = {"max_num_batched_tokens": 2048, "max_num_seqs": 256, "num_gpu_blocks_override": 512}
    engine = engine_for("qwen3-8b", load_format="dummy", device="cuda", max_model_len=4096, **sizes)
    grammar = msgspec.structs.replace(record(prompt(40), 20, 1, prompt_logprobs=2), grammar="start: /(<\\d+>,)*/")
    records = [*RECORDS, record(prompt(3000), 20, 1), grammar]
    records += [record(prompt(9, seed), 40, seed, repetition_penalty=1.2) for seed in range(230)]
    assert engine.runner.graphs
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("compiled while serving"))
    assert generate(engine, records)[:20] == alone(engine, records[:20])
