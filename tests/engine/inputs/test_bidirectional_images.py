"""Gemma 3's image tokens see each other, so a step may begin among them and must take the rest."""

import msgspec
import pytest
from input_cases import PICTURES, case_of
from tiny import DEVICES, alone, engine_for, essence, generate, prompt, record


@pytest.fixture(scope="module")
def case(checkpoints):
    return case_of(checkpoints, "gemma3")


@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[2]])
def test_a_prefix_hit_may_end_inside_an_image(case, device):
    request = case.records[0]
    (image,) = request.images
    engine = case.engine(max_num_batched_tokens=5, **device)
    expected = alone(engine, [request])
    inside = image.stop // 16 * 16
    assert image.start < inside < image.stop - 1
    shorter = msgspec.structs.replace(request, tokens=request.tokens[: image.stop], prompt_length=image.stop)
    alone(engine, [msgspec.structs.replace(shorter, params=msgspec.structs.replace(request.params, max_tokens=1))])
    sequence = engine.prepare("0", request)
    assert [list(map(essence, engine.run([sequence])))] == expected
    assert sequence.stats.cached_tokens == inside


def test_decoding_sequences_that_fill_the_budget_do_not_keep_an_image_out(case):
    engine = case.engine(max_num_batched_tokens=4)
    talkers = [engine.prepare("talker", record(prompt(1, seed), 200, ignore_eos=True)) for seed in range(3)]
    outputs = list(engine.run([*talkers, engine.prepare("image", case.records[0])]))
    assert [essence(output) for output in outputs if output.attempt == "image"] == case.expected[0]
    assert next(output.attempt for output in outputs if output.finish) == "image"


@pytest.mark.parametrize("budget", [1, 3, 16])
def test_windows_and_a_crowded_pool_make_room_for_whole_images(case, budget):
    """The requests share their windows' blocks, so one that gives a block up may find none free."""
    records = [case.chat([PICTURES[0], *PICTURES[first:]], first, max_tokens=3) for first in (0, 0, 1, 2)]
    longest = len(records[0].tokens) + 3
    sizes = {"block_size": 4, "max_model_len": longest, "max_num_batched_tokens": budget}
    engine = engine_for(case.folder, True, num_gpu_blocks_override=-(-longest // 4), **sizes)
    assert generate(engine, records) == alone(case.engine(), records)
