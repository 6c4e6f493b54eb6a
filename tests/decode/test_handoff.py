"""Whatever happens to a handoff, the answer is that of one undivided worker, and no block is left held."""

import dataclasses

import msgspec
import numpy as np
import pytest
from sampling_cases import processed_records
from tiny import alone, engine_for, prompt, record
from wire import Wire

from batonserve.messages import Offer, Prefill, Record, Release, Released

B = 16
SMALL = {"max_model_len": 8 * B, "num_gpu_blocks_override": 8}


def received(wire):
    return wire.decode.report().kv_bytes_received


def test_prefill_computes_all_but_the_last_token_and_never_samples(split, undivided):
    wire, request = split(), record(prompt(100), seed=1)
    wire.send("a", request)
    wire.settle()
    source, reader = wire.prefill.report(), wire.decode.report()
    assert (source.prefill_tokens, source.generated_tokens) == (99, 0)
    assert (reader.prefill_tokens, reader.generated_tokens) == (0, 12)
    assert received(wire) == 7 * wire.decode.engine.rank.memory.pool.nbytes // reader.blocks_total
    assert wire.answers["a"] == undivided(request) and wire.clean()


@pytest.mark.parametrize("length", [1, 2, B - 1, B, B + 1, 2 * B, 2 * B + 1])
def test_prompts_around_a_blocks_length_three_times_each_with_nan_in_free_blocks(split, undivided, length):
    wire = split()
    for worker in wire.workers.values():
        worker.engine.rank.memory.pool.array[...] = np.nan
    for seed in range(3):
        wire.send(str(seed), request := record(prompt(length), 2 * B, seed))
        wire.settle()
        assert wire.answers[str(seed)] == undivided(request)
    assert wire.clean() and bool(received(wire)) == (length > 1)


@pytest.mark.parametrize("known", [0, 5])
def test_processed_requests_through_the_split_new_and_resumed(checkpoints, known):
    wire, records = Wire(checkpoints.chatty()), processed_records(checkpoints.chatty())
    expected = alone(engine_for(checkpoints.chatty()), records)
    for index, (each, answer) in enumerate(zip(records, expected, strict=True)):
        wire.send(str(index), msgspec.structs.replace(each, tokens=each.tokens + [t for t, *_ in answer[:known]]))
    wire.settle()
    assert [wire.answers[str(index)] for index in range(len(records))] == [answer[known:] for answer in expected]
    assert received(wire) and wire.clean()


def test_a_grammar_that_is_cancelled_or_broken_leaves_nothing(split):
    wire = split()
    wire.send("a", msgspec.structs.replace(record(prompt(40)), grammar='start: "a"'))
    wire.cancel("a")
    wire.send("b", msgspec.structs.replace(record(prompt(40)), grammar="start: missing"))
    wire.settle()
    assert "missing" in wire.refusals["b"] and not wire.answers and wire.clean()


def test_a_request_that_has_generated_tokens_resumes_through_the_split(split, undivided):
    wire, request = split(), record(prompt(40), 30, seed=1)
    expected = undivided(request)
    wire.send("a", Record(request.tokens + [token for token, *_ in expected[:11]], 40, request.params))
    wire.settle()
    assert wire.answers["a"] == expected[11:] and wire.prefill.report().prefill_tokens == 50


def test_cached_blocks_are_not_read_and_a_mostly_cached_prompt_stays_local(split, undivided):
    wire, shared = split(min_remote_prefill_tokens=B), prompt(4 * B)
    sizes = []
    for attempt, tail in (("a", 1), ("b", 2 * B + 1), ("c", 5)):
        wire.send(attempt, request := record(shared + prompt(tail)))
        wire.settle()
        sizes.append(received(wire) - sum(sizes))
        assert wire.answers[attempt] == undivided(request)
    assert sizes == [sizes[0], sizes[0] // 2, 0]


def test_cancel_mid_transfer_and_send_another_at_once(split, undivided):
    wire, second = split(**SMALL), record(prompt(6 * B), seed=1)
    wire.link.stalled = True
    wire.send("long", record(prompt(7 * B)))
    wire.until(lambda: wire.link.reads)
    wire.cancel("long")
    wire.send("next", second, prefill=None)
    wire.settle()
    assert wire.decode.report().blocks_held == 7 and not wire.answers  # the read still aims at them
    wire.link.stalled = False
    wire.settle()
    assert wire.answers == {"next": undivided(second)} and wire.clean()


def test_the_lease_expires_while_the_reader_is_full_and_its_blocks_are_reused(split, undivided):
    wire, late = split(**SMALL, kv_lease_seconds=5), record(prompt(6 * B), seed=1)
    wire.send("hog", record(prompt(5 * B), 3 * B), prefill=None)
    wire.send("late", late)
    wire.until(lambda: wire.prefill.deadline)
    wire.now = 5
    wire.send("reuser", record(prompt(7 * B + 5), 1), to="prefill", prefill=None)
    wire.until(lambda: wire.answers["reuser"])
    assert not wire.answers["late"]
    wire.settle()
    assert wire.answers["late"] == undivided(late) and received(wire) == 0 and wire.clean()


def test_a_lease_is_revoked_for_a_sequence_that_must_grow(split, undivided):
    wire, leased, local = split(**SMALL), record(prompt(5 * B), seed=1), record(prompt(2 * B), 5 * B)
    wire.link.stalled = True
    wire.send("leased", leased)
    wire.until(lambda: wire.link.reads)
    wire.send("local", local, to="prefill", prefill=None)
    wire.settle()
    assert wire.answers["local"] == undivided(local)
    wire.link.stalled = False
    wire.settle()
    assert wire.answers["leased"] == undivided(leased) and received(wire) == 0 and wire.clean()


@pytest.mark.parametrize("lost", [Prefill, Offer, Release, Released])
def test_a_handoff_lost_again_and_again_is_clean_by_its_deadline(split, undivided, lost):
    wire = split(**SMALL, kv_lease_seconds=5, handoff_timeout_seconds=7)
    wire.lose = lambda message: isinstance(message, lost)
    for seed in range(4):
        wire.send(str(seed), request := record(prompt(6 * B, seed), seed=seed))
        wire.settle()
        assert not wire.answers[str(seed)] and wire.decode.deadline == wire.now + 7
        wire.now += 7
        wire.settle()
        assert wire.answers[str(seed)] == undivided(request) and wire.clean()


@pytest.mark.parametrize(
    "damage",
    [
        lambda offer: {"blocks": [offer.blocks[0][:-1]]},
        lambda offer: {"blocks": [[10**6] * len(offer.blocks[0])]},
        lambda offer: {"pool": msgspec.structs.replace(offer.pool, name="prefill-before")},
    ],
    ids=["too few blocks", "blocks out of range", "a pool that is gone"],
)
def test_an_offer_that_cannot_be_read_is_recomputed(split, undivided, damage):
    wire, request = split(), record(prompt(50))

    def tamper(message):
        for name, value in damage(message).items() if isinstance(message, Offer) else ():
            setattr(message, name, value)

    wire.lose = tamper
    wire.send("a", request)
    wire.settle()
    assert wire.answers["a"] == undivided(request) and received(wire) == 0 and wire.clean()


def test_a_prompt_that_fits_one_pool_and_not_the_other(split, undivided):
    request = record(prompt(10 * B))
    wire = split(prefill=SMALL)
    wire.send("a", request)
    wire.settle()
    assert wire.answers["a"] == undivided(request) and wire.clean()
    wire = split(decode=SMALL)
    wire.send("a", request)
    wire.settle()
    assert "context of 128" in wire.refusals["a"] and wire.prefill.report().prefill_tokens == 0 and wire.clean()


def test_workers_with_another_kv_type_share_nothing(split, undivided, caplog):
    wire, request = split(prefill={"dtype": "bfloat16"}), record(prompt(50))
    wire.send("a", request)
    wire.settle()
    assert wire.answers["a"] == undivided(request) and received(wire) == 0
    assert "differ in dtype" in caplog.text


def test_workers_with_other_arithmetic_share_nothing(split, undivided, caplog):
    wire, request = split(), record(prompt(50))
    wire.prefill.probe = dataclasses.replace(wire.prefill.probe, numerics="of another card")
    wire.send("a", request)
    wire.settle()
    assert wire.answers["a"] == undivided(request) and received(wire) == 0
    assert "differ in numerics" in caplog.text


def test_200_cancels_spread_over_every_phase_stop_the_work_within_a_step(split):
    wire = split(max_model_len=16 * B, num_gpu_blocks_override=48, max_num_batched_tokens=64)
    for index in range(200):
        wire.send(str(index), record(prompt(60, index), 150))
    wire.until(lambda: len(wire.answers) >= 3)
    wire.link.stalled = True
    wire.until(lambda: wire.decode.engine.scheduler.waiting and wire.prefill.engine.scheduler.running)
    schedulers = [worker.engine.scheduler for worker in wire.workers.values()]
    assert wire.link.reads and all(scheduler.running and scheduler.waiting for scheduler in schedulers)

    for index in range(200):
        wire.cancel(str(index))
    wire.turn()  # the decode worker hears now, and the prefill worker a step later
    generated = schedulers[1].generated_tokens
    work = [scheduler.prefill_tokens for scheduler in schedulers]
    wire.link.stalled = False
    wire.settle()
    assert work == [scheduler.prefill_tokens for scheduler in schedulers]
    assert generated == schedulers[1].generated_tokens and wire.clean()


def test_a_crowd_through_small_pools(split, undivided):
    wire = split(**SMALL, max_num_batched_tokens=23)
    requests = [record(prompt(3 + 5 * seed), 40, seed) for seed in range(16)]
    for seed, request in enumerate(requests):
        wire.send(str(seed), request)
    wire.settle()
    assert wire.decode.engine.scheduler.preemptions and received(wire) and wire.clean()
    assert [wire.answers[str(seed)] for seed in range(16)] == [undivided(request) for request in requests]


@pytest.mark.parametrize("tokens", [[], [-1], [10**6]])
def test_a_bad_record_is_refused_and_costs_no_other(split, undivided, tokens):
    wire, good = split(), record(prompt(20))
    wire.send("bad", record(tokens))
    wire.send("good", good)
    wire.settle()
    assert set(wire.refusals) == {"bad"} and wire.answers == {"good": undivided(good)}
