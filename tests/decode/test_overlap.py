"""KV moves while its source still computes."""

import numpy as np
import pytest
from tiny import alone, engine_for, prompt, record
from wire import Wire

from batonserve.messages import Offer

B = 16
CHUNKED = {"max_num_batched_tokens": 40}


def offers_of(wire):
    offers = []
    wire.lose = lambda message: isinstance(message, Offer) and offers.append(message)
    return offers


@pytest.mark.parametrize("pipelined", [True, False])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_each_layer_of_each_block_moves_once_and_only_the_last_group_waits_for_the_end(
    checkpoints, transport, pipelined
):
    folder, request = checkpoints.get(num_hidden_layers=7), record(prompt(111), seed=1)
    wire = Wire(folder, pipelined=pipelined, kv_transport=transport, **CHUNKED)
    for worker in wire.workers.values():
        worker.engine.rank.memory.pool.array[...] = np.nan
    offers = offers_of(wire)
    wire.send("a", request)
    wire.settle()
    steps = [(0, 40), (40, 80), (80, 110)]
    expected = [offer for start, end in steps for offer in [*((start, end, n) for n in (2, 4, 6)), (end, 0, 0)]]
    assert [(offer.ready, offer.ahead, offer.levels) for offer in offers] == expected
    assert wire.link.asked[-1] == (2, range(6, 7))
    report = wire.decode.report()
    assert report.kv_bytes_received == 7 * wire.decode.engine.rank.memory.pool.nbytes // report.blocks_total
    assert (report.kv_transports, report.prefill_tokens) == ({wire.prefill.id: transport}, 0)
    assert wire.answers["a"] == alone(engine_for(folder), [request])[0] and wire.clean()


def test_blocks_arrive_before_the_prefill_ends(split, undivided):
    wire, request = split(**CHUNKED), record(prompt(300))
    wire.send("a", request)
    wire.until(lambda: wire.link.asked)
    assert wire.prefill.report().prefill_tokens < 150 and wire.decode.deadline
    wire.settle()
    assert wire.answers["a"] == undivided(request) and wire.decode.report().prefill_tokens == 0


def test_only_the_last_offer_matters(split, undivided):
    wire, request = split(**CHUNKED), record(prompt(300), seed=1)
    wire.lose = lambda message: isinstance(message, Offer) and message.ready % 80 == 0
    wire.send("a", request)
    wire.settle()
    assert wire.answers["a"] == undivided(request) and wire.decode.report().prefill_tokens == 0 and wire.clean()


def test_a_source_that_falls_silent_halfway(split, undivided):
    wire, request = split(**CHUNKED, handoff_timeout_seconds=7), record(prompt(300), seed=1)
    wire.lose = lambda message: isinstance(message, Offer) and message.ready > 100
    wire.send("a", request)
    wire.settle()
    assert wire.link.asked and not wire.answers
    wire.now += 7
    wire.settle()
    assert wire.answers["a"] == undivided(request) and wire.clean()


def test_a_source_that_is_preempted_after_its_first_offer(split, undivided, caplog):
    small = {"max_model_len": 12 * B, "num_gpu_blocks_override": 12, "max_num_batched_tokens": 16}
    wire, request, grower = split(**small), record(prompt(11 * B), seed=1), record(prompt(B - 6), 3 * B)
    wire.send("grower", grower, to="prefill", prefill=None)
    wire.send("a", request)
    wire.settle()
    assert wire.link.asked and "preempted" in caplog.text and not wire.decode.report().kv_bytes_received
    assert wire.answers == {"a": undivided(request), "grower": undivided(grower)} and wire.clean()


@pytest.mark.parametrize("stalled", [False, True])
def test_a_cancel_halfway_stops_both_sides(split, stalled):
    wire = split(**CHUNKED)
    wire.link.stalled = stalled
    wire.send("a", record(prompt(900)))
    wire.until(lambda: wire.link.asked)
    wire.cancel("a")
    wire.turn()
    wire.turn()
    assert wire.prefill.report().prefill_tokens < 300 and not wire.prefill.report().running
    assert bool(wire.decode.report().blocks_held) == stalled
    wire.link.stalled = False
    wire.settle()
    assert wire.clean()
