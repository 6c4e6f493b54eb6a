"""Prefixes from host memory and from a peer's cache, and requests that leave a queue."""

import threading

import msgspec
import numpy as np
import pytest
from tiny import DEVICES, alone, engine_for, generate, prompt, record

from batonserve.kvtransfer import Receipt
from batonserve.messages import Donor, Offer, Prefill, Recall

B = 16
TIERED = {"max_model_len": 8 * B, "num_gpu_blocks_override": 8, "swap_space": 0.01}


def run(wire, attempt, request, **where):
    wire.send(attempt, request, **where)
    wire.settle()
    assert wire.clean()
    return wire.answers[attempt]


@pytest.fixture
def slow_to_compute(split):
    def make(**settings):
        wire = split(**settings)
        for worker in wire.workers.values():
            worker._imports._prompt_seconds = lambda start, end: end - start
        return wire

    return make


@pytest.mark.parametrize("device", DEVICES)
def test_evicted_prefixes_come_back_with_the_same_bits(checkpoints, device):
    records = [record(prompt(6 * B + 3, seed), B, seed) for seed in range(4)]
    engine = engine_for(checkpoints.get(), block_size=B, **TIERED, **device)
    expected = alone(engine, records)
    assert [generate(engine, [each])[0] for each in records] == expected
    computed, restored = engine.scheduler.prefill_tokens, engine.swap.restored_tokens
    assert generate(engine, records) == expected
    assert engine.scheduler.prefill_tokens - computed == 4 * 2 and engine.swap.restored_tokens - restored >= 18 * B
    assert engine.cache.swap_pool.held == 0


def test_steps_go_on_while_a_prefix_comes_back(checkpoints, undivided):
    engine, gate = engine_for(checkpoints.get(), **TIERED), threading.Event()
    back, other = record(prompt(4 * B + 1), seed=1), record(prompt(5), 30)
    generate(engine, [back])
    generate(engine, [record(prompt(8 * B - 2), 1)])
    for thread in (engine.swap._restorer, engine.swap._saver):
        thread.submit(gate.wait)
    outputs = engine.run([engine.prepare("back", back), engine.prepare("other", other)])
    assert {next(outputs).attempt for _ in range(30)} == {"other"} and engine.scheduler.restoring
    gate.set()
    late = list(outputs)
    assert [output.token for output in late] == [token for token, *_ in undivided(back)]
    assert late[0].prompt_report.cached_tokens == 4 * B


def test_a_reader_restores_its_part_and_is_sent_only_the_rest_also_on_a_resume(split, undivided):
    wire, shared = split(decode=TIERED), prompt(4 * B)
    run(wire, "first", record([*shared, 1], 2))
    run(wire, "evictor", record(prompt(8 * B - 2), 1), prefill=None)
    request, before = record(shared + prompt(B + 5), 20, seed=1), wire.decode.report().kv_bytes_received
    expected = undivided(request)
    resumed = msgspec.structs.replace(request, tokens=request.tokens + [token for token, *_ in expected[:5]])
    assert run(wire, "again", resumed) == expected[5:]
    report = wire.decode.report()
    assert (report.swap_restored_tokens, report.kv_bytes_received - before) == (4 * B, before // 2)


def test_a_prefix_is_borrowed_from_a_peer_even_from_its_host_memory(slow_to_compute, undivided):
    wire, shared = slow_to_compute(prefill=TIERED), prompt(5 * B)
    run(wire, "first", record([*shared, 1], 2), to="prefill", prefill=None)
    run(wire, "evictor", record(prompt(6 * B), 1), to="prefill", prefill=None)
    computed, request = wire.prefill.report().prefill_tokens, record(shared + prompt(B + 4), seed=1)
    assert run(wire, "a", request, prefill=None, donor=Donor("prefill", 5 * B)) == undivided(request)
    assert (wire.decode.report().prefill_tokens, wire.prefill.report().prefill_tokens) == (B + 3, computed)
    assert wire.prefill.report().swap_restored_tokens == 3 * B


def test_a_prefill_worker_borrows_the_last_turn_from_the_worker_that_generated_it(slow_to_compute, undivided):
    wire, first = slow_to_compute(), record(prompt(B), 4 * B + 1)
    answer = [token for token, *_ in run(wire, "first", first, prefill=None)]
    second = record(first.tokens + answer + prompt(2 * B), seed=1)
    assert run(wire, "second", second, donor=Donor("decode", 5 * B)) == undivided(second)
    source, reader = wire.prefill.report(), wire.decode.report()
    assert source.prefill_tokens == 2 * B and source.kv_bytes_received * 2 == reader.kv_bytes_received * 5


def test_a_donor_that_has_nothing_another_salt_or_no_answer(slow_to_compute, undivided):
    wire, requests = slow_to_compute(), [record(prompt(3 * B, seed), seed=seed) for seed in range(3)]
    run(wire, "salted", record(requests[1].tokens, cache_salt="theirs"), to="prefill", prefill=None)
    for seed in range(2):
        assert run(wire, str(seed), requests[seed], prefill=None, donor=Donor("prefill", B)) == undivided(
            requests[seed]
        )
    wire.lose = lambda message: isinstance(message, Prefill)
    wire.send("silent", requests[2], prefill=None, donor=Donor("prefill", B))
    wire.settle()
    assert wire.decode.deadline <= B  # it waits no longer than it would have computed
    wire.now = B
    wire.settle()
    assert wire.answers["silent"] == undivided(requests[2]) and not wire.decode.report().kv_bytes_received


def test_nothing_is_borrowed_over_a_link_that_was_slower_than_computing(slow_to_compute):
    wire, loans = slow_to_compute(), []
    wire.lose = lambda message: isinstance(message, Prefill) and message.cached_only and loans.append(message.attempt)
    run(wire, "measured", record(prompt(3 * B)))
    wire.decode._imports._speeds.note("prefill", [Receipt(10**9, 1e9, "tcp")], wire.now)
    for seed, wire.now in enumerate((0, 61)):
        run(wire, f"at {wire.now}", record(prompt(4 * B, seed)), prefill=None, donor=Donor("prefill", B))
    assert loans == ["at 61"]


def test_a_worker_tells_of_a_key_until_no_tier_has_it(split):
    wire, told = split(**TIERED | {"swap_space": 16 * 32768 / 2**30}), {}
    scheduler = wire.decode.engine.scheduler
    for seed in range(12):
        run(wire, str(seed), record(prompt(np.random.default_rng(seed).integers(B, 7 * B), seed)), prefill=None)
        told |= wire.decode.engine.cache.take_changes()
        assert {key for key in told if told[key]} == {*scheduler.cache.pool._by_key, *scheduler.cache.swap_pool._by_key}
    assert scheduler.cache.swap_pool.total == 16 and 16 <= sum(told.values()) < len(told)


def test_only_a_request_that_still_waits_in_the_named_queue_is_given_back(split, undivided):
    wire, running = split(max_num_seqs=1), record(prompt(9), 60)
    wire.lose = lambda message: isinstance(message, Offer)
    wire.send("running", running, prefill=None)
    wire.send("at decode", record(prompt(9)), prefill=None)
    wire.send("at prefill", record(prompt(50)))
    wire.until(lambda: wire.answers)
    wrong = [("running", "decode"), ("at decode", "prefill"), ("at prefill", "decode"), ("unknown", "decode")]
    right = [("at decode", "decode"), ("at prefill", "prefill")]
    for recalls, expected in ((wrong, []), (right, ["at decode", "at prefill"])):
        for attempt, queue in recalls:
            wire.post("ingress", "decode", Recall(attempt, queue))
        wire.turn()
        assert wire.recalled == expected
    wire.settle()
    assert wire.answers == {"running": undivided(running)} and wire.clean()
