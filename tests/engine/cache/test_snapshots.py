"""Where snapshots of a recurrent state are taken and kept, over the make-believe device."""

import random

import pytest
from sequences import RECURRENT
from sim_device import Device, engine_over, right_answer

from batonserve.engine.cache.block_pool import BlockPool
from batonserve.engine.cache.keys import is_snapshot_key, snapshot_key
from batonserve.engine.cache.layout import CacheLayout, Place
from batonserve.engine.sequence import KVSequence
from batonserve.messages import Adapter, Image, Record
from batonserve.models.cache_spec import FULL
from batonserve.sampling_params import SamplingParams

LAYERS = [RECURRENT, RECURRENT, FULL]
LAYOUT = CacheLayout.of(LAYERS, 4, 256, 256, state_blocks=3)


def engine_of(blocks=400, overlap=True):
    engine = engine_over(Device(0, LAYERS, LAYOUT, blocks), rows=128, seats=8, caching=True, overlap=overlap)
    engine.kernels.dimensions.max_length = 256
    return engine


def text(length, seed=0):
    return random.Random(seed).choices(range(49), k=length)


def ask(engine, *prompts, tokens=1):
    """Gives the sequences, once they have their right answers."""
    records = [Record(prompt, len(prompt), SamplingParams(seed=0, max_tokens=tokens)) for prompt in prompts]
    sequences = [engine.prepare("", record) for record in records]
    list(engine.run(sequences))
    assert [s.tokens[s.prompt_length :] for s in sequences] == [right_answer(r, 0, LAYERS) for r in records]
    assert not engine.cache.pool.held
    return sequences


def hit(engine, prompt):
    return ask(engine, prompt)[0].stats.cached_tokens


def snapshots(engine, sequence):
    keys = enumerate(sequence.allocation.keys, 1)
    return [4 * blocks for blocks, key in keys if engine.cache.pool.has(snapshot_key(key))]


def crowd_out(engine, blocks):
    """Evict so many of the cached blocks."""
    pool = engine.cache.pool
    pool.release(pool.take(len(pool._free) + blocks))


@pytest.mark.parametrize(("recurrent", "attention", "groups"), [(24, 8, 3), (23, 6, 4), (36, 4, 9), (27, 4, 7)])
def test_few_attention_layers_fill_the_pools_depth(recurrent, attention, groups):
    layout = CacheLayout.of([RECURRENT] * recurrent + [FULL] * attention, 64, 4096, 4096, state_blocks=10)
    assert (layout.groups, layout.depth, layout.state_groups) == ((FULL,), attention, groups)
    assert (layout.places[0], layout.places[-1]) == (Place(1, 0), Place(0, attention - 1))
    assert layout.most_blocks(128) == layout.decoding_blocks(128) == 2 + 10 * groups


@pytest.mark.parametrize("overlap", [False, True])
def test_the_next_turn_goes_on_from_the_last_block_of_the_answer(overlap):
    engine = engine_of(overlap=overlap)
    (first,) = ask(engine, text(30), tokens=60)
    assert snapshots(engine, first) == [20, 80, 88]  # near the prompt's end, the last milestone, and the latest
    assert hit(engine, first.tokens + text(20, 1)) == 88
    assert hit(engine, first.tokens[:-3] + text(20, 2)) == 80  # as after a stop string
    assert hit(engine, text(30)[:-5] + text(40, 3)) == 20  # as with a template that drops the reasoning


def test_a_shared_system_prompt_hits_from_its_third_use():
    engine = engine_of()
    assert [hit(engine, text(41) + text(30, seed)) for seed in range(1, 5)] == [0, 0, 40, 40]


def test_a_snapshot_is_of_one_model_adapter_salt_and_image():
    def cached(**inputs):
        return engine.cache.cached_tokens(KVSequence("", text(30), 31, **inputs))

    engine = engine_of()
    ask(engine, text(30))
    adapter = Adapter("", "digest")
    early, late = ((Image(b"", b"digest", start, start + 2),) for start in (18, 22))
    assert (cached(), cached(images=late)) == (20, 20)
    assert (cached(adapter=adapter), cached(cache_salt="salt"), cached(images=early)) == (0, 0, 0)
    engine.adopt({"weights": "other"})
    assert cached() == 0 and len(set(engine.cache.pool.take(400))) == 400


def test_a_snapshot_takes_no_step_of_its_own():
    engine = engine_of()
    ask(engine, text(100), tokens=30)
    assert engine.steps == 30


def test_a_snapshot_without_the_blocks_before_it_is_a_miss():
    engine = engine_of()
    (first,) = ask(engine, text(30), tokens=60)
    pool = engine.cache.pool
    pool.release([pool.seize(first.allocation.keys[20])])
    assert hit(engine, first.tokens) == 80


def test_blocks_that_were_computed_twice_count_as_used():
    """Or the end of a system prompt would be evicted before the snapshot that needs it."""
    engine = engine_of()
    ask(engine, text(41) + text(30, 1))
    (other,) = ask(engine, text(60, 2))
    ask(engine, text(41) + text(30, 3))
    pool, taken = engine.cache.pool, []
    while pool.has(other.allocation.keys[0]):
        taken += pool.take(1)
    pool.release(taken)
    assert hit(engine, text(41) + text(30, 4)) == 40


def test_a_block_that_was_computed_twice_replaces_one_that_is_evicted_meanwhile():
    engine = engine_of()
    ask(engine, text(41) + text(30, 1))
    launch = engine.runner.launch

    def launch_and_evict(step, *rest):
        if step.starts == [75]:
            pool = engine.cache.pool
            pool.release([pool.seize(step.sequences[0].allocation.keys[5])])
        return launch(step, *rest)

    engine.runner.launch = launch_and_evict
    (second,) = ask(engine, text(41) + text(30, 2), tokens=12)
    assert hit(engine, second.tokens + text(9, 3)) == 80


def test_a_turn_makes_the_snapshots_before_its_hit_the_next_to_go():
    engine = engine_of()
    (other,) = ask(engine, text(41) + text(30, 1))
    (first,) = ask(engine, text(41) + text(30, 2), tokens=20)
    assert snapshots(engine, first) == [40, 60, 80, 88]
    (second,) = ask(engine, first.tokens + text(20, 3))
    crowd_out(engine, 2 * LAYOUT.blocks_a_state)
    assert snapshots(engine, second) == [40, 88, 100]  # the system prompt's, one for an edit of this turn, and its own
    assert snapshots(engine, other) == [40, 60]


def test_a_snapshot_at_which_prompts_part_is_not_superseded():
    engine = engine_of()
    ask(engine, text(20))
    for seed in (1, 2):
        (first,) = ask(engine, text(41) + text(30, seed), tokens=20)
    (second,) = ask(engine, first.tokens + text(20, 3))
    crowd_out(engine, 3 * LAYOUT.blocks_a_state)
    assert snapshots(engine, second) == [12, 40, 88, 100]


def test_a_lender_evicts_the_snapshots_with_the_blocks_that_it_lent():
    engine = engine_of()
    (other,) = ask(engine, text(30, 1))
    (lent,) = ask(engine, text(30), tokens=20)
    cache = engine.cache
    cache.demote([[cache.pool.find(key) for key in lent.allocation.keys]])
    crowd_out(engine, len(lent.allocation.keys) + 2 * LAYOUT.blocks_a_state)
    assert (snapshots(engine, lent), snapshots(engine, other)) == ([], [20])


def test_a_pool_for_one_sequence_queues_and_takes_no_snapshot():
    engine = engine_of(LAYOUT.most_blocks(40))
    ask(engine, *(text(30, seed) for seed in range(5)), tokens=10)
    assert not engine.scheduler.preemptions and not any(map(is_snapshot_key, engine.cache.take_changes()))


def test_with_no_room_for_both_a_sequence_takes_the_snapshot_for_its_own():
    engine = engine_of(LAYOUT.most_blocks(30) + LAYOUT.blocks_a_state)
    (first,) = ask(engine, text(30))
    assert snapshots(engine, first) == [20]
    assert hit(engine, text(30) + text(20, 1)) == 20 and not snapshots(engine, first)


def test_a_decoding_sequence_packs_a_table_only_at_the_end_of_a_block():
    engine, packed = engine_of(), []
    launch = engine.runner.launch
    engine.runner.launch = lambda step, *rest: packed.append(len(step.states)) or launch(step, *rest)
    ask(engine, text(13), tokens=40)
    assert packed[2:] == [0, 1, 0, 0] * 9 + [0, 1]


def test_a_bundle_is_evicted_whole_and_a_provisional_one_is_not_saved():
    pool = BlockPool(7)
    for key in (b"provisional", b"lasting"):
        pool.publish(bundle := pool.take_bundle(3), key)
        if key == b"provisional":
            pool.make_provisional(bundle)
        pool.release([bundle])
    assert pool.cool(reserve=7, most=16) == [(bundle, b"lasting")]
    pool.take(2)
    assert (pool.has(b"provisional"), pool.has(b"lasting"), pool.available) == (False, True, 5)
    assert len({*pool.members(pool.hold(b"lasting")), *pool.take(2)}) == 5 and not pool.available
