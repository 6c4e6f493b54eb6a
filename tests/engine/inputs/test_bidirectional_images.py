"""Gemma 3's image tokens see each other, so a step may begin among them and must take the rest."""

import pytest
from input_cases import PICTURES, case_of
from tiny import DEVICES, alone, engine_for, essence, generate, prompt, record
from wire import Wire

from batonserve.engine.cache.layout import CacheLayout
from batonserve.engine.cache.manager import KVCacheManager
from batonserve.engine.scheduler import Scheduler
from batonserve.engine.sequence import KVSequence
from batonserve.messages import Donor, Image
from batonserve.models.cache_spec import CacheSpec


@pytest.fixture(scope="module")
def case(checkpoints):
    return case_of(checkpoints, "gemma3")


def parting_after_an_image(case):
    """Two requests, and the end of the last block that they share."""
    request = case.records[0]
    (image,) = request.images
    shared = image.stop // 16 * 16
    assert image.start < shared < image.stop - 1
    other = case.chat(PICTURES[:1], max_tokens=1)
    other.tokens[image.stop] += 1
    return request, other, shared


@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[2]])
def test_a_prefix_hit_may_end_inside_an_image(case, device):
    request, other, inside = parting_after_an_image(case)
    engine = case.engine(max_num_batched_tokens=5, **device)
    (expected,) = alone(engine, [request])
    alone(engine, [other])
    sequence = engine.prepare("0", request)
    assert list(map(essence, engine.run([sequence]))) == expected
    assert sequence.stats.cached_tokens == inside


def test_a_loan_may_end_inside_an_image(case):
    request, other, inside = parting_after_an_image(case)
    wire = Wire(case.folder, pipelined=False, **case.settings)
    wire.send("other", other, to="prefill", prefill=None)
    wire.settle()
    wire.decode._imports._prompt_seconds = lambda start, end: 1e3  # so that borrowing pays on any machine
    wire.send("loan", request, prefill=None, donor=Donor("prefill", inside))
    wire.settle()
    assert wire.answers["loan"] == case.expected[0] and wire.clean()
    assert wire.decode.report().prefill_tokens == len(request.tokens) - inside - 1


def test_decoding_sequences_that_fill_the_budget_do_not_keep_an_image_out(case):
    engine = case.engine(max_num_batched_tokens=4)
    talkers = [engine.prepare("talker", record(prompt(1, seed), 200, ignore_eos=True)) for seed in range(3)]
    outputs = list(engine.run([*talkers, engine.prepare("image", case.records[0])]))
    assert [essence(output) for output in outputs if output.attempt == "image"] == case.expected[0]
    assert next(output.attempt for output in outputs if output.finish) == "image"


@pytest.mark.parametrize("budget", [1, 16])
def test_windows_and_a_crowded_pool_make_room_for_whole_images(case, budget):
    records = [case.chat([PICTURES[0], *PICTURES[first:]], first, max_tokens=3) for first in (0, 0, 1, 2)]
    longest = len(records[0].tokens) + 3
    sizes = {"block_size": 4, "max_model_len": longest, "max_num_batched_tokens": budget}
    engine = engine_for(case.folder, True, num_gpu_blocks_override=-(-longest // 4), **sizes)
    assert generate(engine, records) == alone(case.engine(), records)


def test_a_window_whose_blocks_end_inside_an_image_waits_for_more():
    """The blocks that it gives up are another's too, so it gets none for them."""
    layout = CacheLayout.of([CacheSpec.for_window(5)], block_size=4, max_length=100, lookahead=24)
    cache = KVCacheManager(layout, layout.most_blocks(100))
    scheduler = Scheduler(cache, max_rows=4, max_seqs=1)
    sequence = KVSequence("0", [0] * 40, 41, images=(Image(b"", b"", 27, 35, bidirectional=True),))
    ends = []

    def run(steps):
        for _ in range(steps):
            if step := scheduler.schedule(await_room=lambda: True):
                ends.append(step.starts[0] + step.counts[0])
                scheduler.complete(step, [])

    scheduler.add(sequence)
    run(1)
    shared = sequence.allocation.tables[0].held.tolist()
    cache.pool.share(shared)
    run(10)
    assert (sequence.computed, sequence.allocation.capacity) == (27, 32)
    cache.pool.release(shared)
    run(10)
    assert ends[-4:] == [27, 35, 39, 40]
