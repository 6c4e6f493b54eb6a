"""Two workers keep one copy of each prefix between them, and moving one changes no bit."""

import msgspec
import pytest
from tiny import alone, engine_for, prompt, record
from wire import Wire

from batonserve.engine.sequence import KVSequence
from batonserve.kvtransfer import Receipt
from batonserve.messages import Donor, Offer, Prefill, Release, Released, Spill

B = 16
SMALL = {"block_size": B, "max_model_len": 8 * B, "num_gpu_blocks_override": 20}


def pair(folder, **settings):
    wire = Wire(folder, **SMALL | settings)
    for worker in wire.workers.values():
        worker._imports._prompt_seconds = lambda start, end: end - start  # so that borrowing pays on any machine
    return wire


def talk(wire, seed, **where):
    """Gives a conversation after its first turn: three blocks of prompt, and one of answer."""
    wire.now += 1
    request = record(prompt(3 * B, seed), B + 1, seed)
    wire.send(f"first {seed}", request, **where)
    wire.settle()
    assert wire.clean()
    return request.tokens + [token for token, *_ in wire.answers[f"first {seed}"]]


def cached(worker, tokens):
    return worker.engine.cache.cached_tokens(KVSequence.of(Prefill("", tokens, {})))


def listed(worker):
    """The keys that the prefix index gains, less those that it loses."""
    return sum(1 if kept else -1 for kept in worker.engine.cache.take_changes().values())


def test_copies_that_were_handed_over_crowd_out_nothing_and_leave_the_index(checkpoints):
    wire = pair(checkpoints.get(), decode={"num_gpu_blocks_override": 100})
    own = talk(wire, 0, to="prefill", prefill=None)
    assert listed(wire.prefill) == 4
    for seed in range(1, 13):
        talk(wire, seed)
        assert listed(wire.prefill) == 0
    assert cached(wire.prefill, own) == 4 * B and not wire.prefill.report().kv_bytes_received


def test_with_windows_alone_the_source_keeps_the_only_copy_that_the_index_can_find(checkpoints):
    wire = pair(checkpoints.mixture("mistral"))
    talk(wire, 0)
    assert listed(wire.prefill) == 2


def test_a_spare_copy_that_is_used_again_becomes_the_one_that_is_kept(checkpoints, undivided):
    wire = pair(checkpoints.get())
    tokens = talk(wire, 0, prefill=None)
    second, third = (record(tokens + prompt(3, seed), 2, seed) for seed in range(2))
    assert listed(wire.decode) == 4
    wire.send("second", second, to="prefill", prefill=None, donor=Donor("decode", 4 * B))
    wire.settle()
    assert (listed(wire.prefill), listed(wire.decode)) == (4, -4)
    wire.send("third", third, prefill=None, donor=Donor("prefill", 4 * B))
    wire.settle()
    assert (listed(wire.prefill), listed(wire.decode)) == (-4, 4) and not wire.decode.report().kv_bytes_received
    assert [wire.answers["second"], wire.answers["third"]] == [undivided(second), undivided(third)] and wire.clean()


@pytest.mark.parametrize("known", [0, 5], ids=["new", "resumed"])
@pytest.mark.parametrize("model", ["attention", "hybrid"])
def test_the_next_turn_finds_a_spilled_conversation_with_its_answer(checkpoints, model, known):
    folder = checkpoints.get() if model == "attention" else checkpoints.mixture("qwen3.5-moe")
    wire = pair(folder, prefill={"num_gpu_blocks_override": 200})
    first = talk(wire, 0)
    for seed in range(1, 30):
        if cached(wire.decode, first):
            talk(wire, seed)
    assert (cached(wire.decode, first), cached(wire.prefill, first)) == (0, 4 * B)

    request = record(first + prompt(B), seed=1)
    (expected,) = alone(engine_for(folder, block_size=B), [request])
    resumed = msgspec.structs.replace(request, tokens=request.tokens + [token for token, *_ in expected[:known]])
    before = wire.prefill.report().prefill_tokens
    wire.send("next", resumed)
    wire.settle()
    assert wire.answers["next"] == expected[known:] and wire.clean()
    assert wire.prefill.report().prefill_tokens - before == B + known


def test_two_caches_hold_more_conversations_than_either_could(checkpoints):
    wire = pair(checkpoints.get())
    conversations = [talk(wire, seed) for seed in range(8)]
    assert [max(cached(worker, each) for worker in wire.workers.values()) for each in conversations] == [4 * B] * 8


def test_nothing_is_spilled_over_a_link_that_is_slower_than_computing(checkpoints):
    wire = pair(checkpoints.get())
    wire.prefill._imports._speeds.note("decode", [Receipt(10**9, 1e9, "tcp")], wire.now)
    for seed in range(8):
        talk(wire, seed)
    assert not wire.prefill.report().kv_bytes_received


@pytest.mark.parametrize("lost", [Spill, Prefill, Offer, Release, Released])
def test_a_spill_that_loses_a_message_keeps_nothing_and_holds_nothing(checkpoints, lost):
    wire, losses = pair(checkpoints.get()), []

    def lose(message):
        if isinstance(message, lost) and (lost is Spill or message.attempt.endswith("/spill")):
            losses.append(message)
            return True
        return False

    wire.lose = lose
    for seed in range(6):
        wire.send(str(seed), record(prompt(3 * B, seed), B + 1))
        wire.settle()
        wire.now += 1000
        wire.settle()
    assert losses and wire.clean() and not wire.prefill.report().kv_bytes_received


def test_an_offer_that_came_during_a_long_step_of_the_reader_is_in_time(split, undivided):
    wire, request = split(), record(prompt(3 * B))
    wire.send("a", request)
    wire.turn()
    wire.now = 1000.0
    while wire.prefill.step(lambda: wire.now):
        pass
    step_start = iter([0.0])
    wire.decode.step(lambda: next(step_start, wire.now))
    wire.settle()
    assert wire.answers["a"] == undivided(request) and wire.decode.report().prefill_tokens == 0
