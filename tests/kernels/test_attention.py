from dataclasses import replace

import numpy as np
import pytest
from rig import ALL_SETS, EXACT_SETS, HAS_GPU, Rig

from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu.paged import QueryTile


@pytest.fixture
def plain_kernels(monkeypatch):
    """As on a card without kernels of its own."""
    monkeypatch.setattr("batonserve.kernels.gpu.paged.has_hopper_kernels", lambda _: False)


class Paged:
    """Sequences whose keys lie in shuffled blocks, with NaN in every other slot."""

    def __init__(self, rig, lengths, window=0, cap=0.0, sinks=False, images=(), scale=1.0):
        """In each sequence, the tokens in each of the ranges of `images` see each other."""
        self.horizons = np.full(max(lengths), -1, np.int32) if images else None
        for image in images:
            self.horizons[image] = image[-1]
        self.window, self.cap = window, cap
        self.rig, d = rig, rig.dimensions
        self.sinks = 3 + rig.values(d.heads) if sinks else None
        self.heads = [rig.values(length, d.heads + 2 * d.kv_heads, d.head_size, scale=scale) for length in lengths]
        counts = [-(-length // d.block_size) for length in lengths]
        self.blocks = sum(counts) + 1
        self.tables = np.split(rig.random.permutation(self.blocks), np.cumsum(counts))

    def attend(self, chunks, padding=0):
        """`chunks` has (sequence, start, count). Only keys up to each chunk's end are in the cache."""
        rig, d = self.rig, self.rig.dimensions
        cache = np.full((self.blocks, 2, d.kv_heads, d.block_size, d.head_size), np.nan, np.float32)
        for index, start, count in chunks:
            block, offset = np.divmod(np.arange(start + count), d.block_size)
            written = self.heads[index][: start + count, d.heads :]
            cache[self.tables[index][block], :, :, offset] = written.reshape(-1, 2, d.kv_heads, d.head_size)
        rows = np.concatenate([self.heads[index][start : start + count] for index, start, count in chunks])
        qkv = rig.put(np.pad(rows.reshape(len(rows), -1), ((0, padding), (0, 0))))
        out = rig.poison(len(qkv), d.heads * d.head_size)
        batch = rig.batch([(start, count, self.tables[index]) for index, start, count in chunks], padding)
        if self.horizons is not None:
            horizons = np.concatenate([self.horizons[start : start + count] for _, start, count in chunks])
            batch = replace(batch, horizons=rig.backend.upload(np.pad(horizons, (0, padding), constant_values=-1)))
        sinks = None if self.sinks is None else rig.backend.upload(self.sinks.astype(np.float32))
        rig.kernels.attention(qkv, rig.put(cache), batch, out, self.window, self.cap, sinks)
        return rig.get(out)[: len(rows)]

    def formula(self, index, start, count):
        d = self.rig.dimensions
        q, k, v = np.split(self.heads[index], [d.heads, d.heads + d.kv_heads], axis=1)
        k, v = (np.repeat(x, d.heads // d.kv_heads, axis=1) for x in (k, v))
        scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(d.head_size)
        scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
        seen = np.tri(len(q), dtype=bool)
        if self.horizons is not None:
            seen |= np.arange(len(q)) <= self.horizons[: len(q), None]
        weights = np.exp(scores) * (seen - np.tri(len(q), k=-(self.window or len(q))))
        mass = weights.sum(-1, keepdims=True) + (0 if self.sinks is None else np.exp(self.sinks)[:, None, None])
        out = np.einsum("hqk,khd->qhd", weights / mass, v)
        return out.reshape(len(q), -1)[start : start + count]


@pytest.mark.parametrize("kind", ALL_SETS)
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(6, 2, 32), (1, 1, 128)])
def test_mixed_steps_match_the_formula(kind, heads, kv_heads, head_size):
    rig = Rig(kind, segment=32, heads=heads, kv_heads=kv_heads, head_size=head_size)
    paged = Paged(rig, [1, 170, 32, 50, 101])
    chunks = [(0, 0, 1), (1, 169, 1), (2, 31, 1), (3, 0, 50), (4, 37, 64)]
    expected = np.concatenate([paged.formula(*chunk) for chunk in chunks])
    rig.assert_close(paged.attend(chunks, padding=3), expected)
    rig.assert_close(paged.attend(chunks[:3], padding=1), expected[:3])


@pytest.mark.parametrize("kind", [ALL_SETS[0], *ALL_SETS[3:]])
@pytest.mark.parametrize("rule", [(5, 0.0), (70, 1.5, True)])
def test_a_sliding_window_capped_scores_and_sinks(kind, rule):
    paged = Paged(Rig(kind, segment=32, heads=2, kv_heads=1), [170, 150, 20, 9], *rule)
    chunks = [(0, 169, 1), (3, 8, 1), (1, 101, 49), (2, 0, 20)]
    paged.rig.assert_close(paged.attend(chunks), np.concatenate([paged.formula(*chunk) for chunk in chunks]))


@pytest.mark.parametrize("window", [0, 5, 40, 160])
def test_hoppers_tiles_and_a_row_of_many_segments(window):
    rig = Rig(("triton", "float16"), segment=16, heads=2, kv_heads=1)
    if not HAS_GPU:
        rig.kernels.paged.decode_few = QueryTile(8, 2, 3, tma=True)
        rig.kernels.paged.prefill = QueryTile(64, 4, 3, tma=True)
    paged = Paged(rig, [250, 70], window)
    for chunks in ([(0, 249, 1)], [(0, 63, 1), (1, 20, 50)]):
        rig.assert_close(paged.attend(chunks), np.concatenate([paged.formula(*chunk) for chunk in chunks]))


@pytest.mark.parametrize("kind", ALL_SETS[3:])
@pytest.mark.parametrize("rule", [(), (70, 1.5)])
def test_wide_heads_over_several_segments(kind, rule):
    paged = Paged(Rig(kind, segment=32, heads=2, kv_heads=1, head_size=256), [150, 40], *rule)
    chunks = [(0, 101, 49), (1, 0, 40)]
    paged.rig.assert_close(paged.attend(chunks), np.concatenate([paged.formula(*chunk) for chunk in chunks]))


@pytest.mark.parametrize("kind", ALL_SETS[3:])
@pytest.mark.parametrize("rule", [(), (70, 1.5)])
def test_a_small_card_takes_a_block_in_parts(kind, rule):
    paged = Paged(Rig(kind, segment=64, heads=2, kv_heads=1, block_size=64), [170, 150], *rule)
    paged.rig.kernels.paged.keys = 16
    chunks = [(0, 169, 1), (1, 101, 49)]
    paged.rig.assert_close(paged.attend(chunks), np.concatenate([paged.formula(*chunk) for chunk in chunks]))


@pytest.mark.gpu
@pytest.mark.parametrize("rule", [(), (300, 2.0)])
def test_a_small_cards_tiles_give_the_same_bits_prefilled_and_decoded(rule, monkeypatch):
    monkeypatch.setattr("batonserve.kernels.gpu.kernel_set.card_of", lambda _: Card("L4", (8, 9), 58, 24 * 2**30))
    rig = Rig(("triton", "bfloat16"), heads=2, kv_heads=1, head_size=256, block_size=64, max_rows=1024, max_length=1024)
    assert rig.kernels.paged.keys == 32
    paged = Paged(rig, [700], *rule)
    whole = paged.attend([(0, 0, 700)])
    rig.assert_close(whole, paged.formula(0, 0, 700))
    for start, count in (0, 1), (31, 1), (32, 1), (512, 1), (699, 1), (333, 200):
        assert np.array_equal(paged.attend([(0, start, count)]), whole[start : start + count])


@pytest.mark.parametrize("kind", [ALL_SETS[0], *ALL_SETS[3:]])
@pytest.mark.parametrize("window", [0, 9, 70])
def test_an_images_tokens_see_each_other_within_the_window_behind(kind, window):
    rig = Rig(kind, segment=32, heads=2, kv_heads=1)
    paged = Paged(rig, [130, 50, 12], window, images=[range(3, 12), range(14, 45), range(60, 125)])
    chunks = [(2, 11, 1), (1, 0, 50), (0, 67, 63)]
    rig.assert_close(paged.attend(chunks, padding=2), np.concatenate([paged.formula(*chunk) for chunk in chunks]))


@pytest.mark.parametrize("kind", EXACT_SETS)
@pytest.mark.parametrize(("head_size", "window"), [(128, 0), (256, 0), (256, 300)])
def test_an_images_tokens_have_the_same_bits_wherever_their_chunk_starts(kind, head_size, window):
    block_size = 32 if kind == ("triton", "float32") else 64
    rig = Rig(kind, heads=4, kv_heads=2, head_size=head_size, block_size=block_size, max_rows=1024, max_length=1024)
    paged = Paged(rig, [800], window, images=[range(7, 263), range(400, 656)])
    whole = paged.attend([(0, 0, 800)])
    rig.assert_close(whole, paged.formula(0, 0, 800))
    for start, stop in (0, 7), (7, 263), (64, 270), (262, 263), (390, 656), (512, 800), (654, 656), (655, 656):
        assert np.array_equal(paged.attend([(0, start, stop - start)], padding=3), whole[start:stop])
    paged.horizons = None
    assert np.array_equal(paged.attend([(0, 263, 137)]), whole[263:400])


def test_the_cpu_takes_head_sizes_that_are_not_whole_vectors():
    paged = Paged(Rig(("cpu", "float32"), head_size=88, block_size=5), [23])
    paged.rig.assert_close(paged.attend([(0, 0, 23)]), paged.formula(0, 0, 23))


@pytest.mark.parametrize("kind", EXACT_SETS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size", "rule"),
    [
        (9, 3, 64, 64, ()),
        (9, 3, 64, 16, ()),
        (8, 2, 128, 64, ()),
        (7, 1, 128, 64, ()),
        (2, 1, 32, 64, ()),
        (8, 1, 32, 128, ()),
        (12, 1, 64, 32, ()),
        (2, 2, 256, 64, ()),
        (2, 1, 256, 64, (300, 2.0)),
        (4, 2, 256, 64, (512, 0.0)),
        (8, 1, 64, 64, (128, 0.0, True)),
    ],
)
def test_a_token_has_the_same_bits_prefilled_resumed_and_decoded(kind, heads, kv_heads, head_size, block_size, rule):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "block_size": block_size}
    if kind == ("triton", "float32"):
        sizes["block_size"] = min(block_size, 32)
    paged = Paged(Rig(kind, max_rows=2048, max_seqs=256, max_length=2048, **sizes), [1300, 90], *rule)
    whole = paged.attend([(0, 0, 1300)])
    for start, count in [(0, 2), (333, 700), (511, 2), (1023, 277)]:
        assert np.array_equal(paged.attend([(1, 89, 1), (0, start, count)])[1:], whole[start : start + count])
    for position in (0, 63, 64, 511, 512, 777, 1024, 1299):
        assert np.array_equal(paged.attend([(0, position, 1), (1, 5, 85)], padding=2)[0], whole[position])
        for padding in (0, 99, 198):
            assert np.array_equal(paged.attend([(0, position, 1)], padding)[0], whole[position])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_size", "rule"),
    [
        ("bfloat16", 32, 8, 128, {}),
        ("float16", 28, 4, 128, {"window": 700, "cap": 2.0}),
        ("bfloat16", 16, 4, 256, {}),
        ("bfloat16", 16, 8, 256, {"window": 1024, "images": [range(7, 263), range(1400, 1656)]}),
        ("bfloat16", 64, 8, 64, {"window": 128, "sinks": True}),
        ("bfloat16", 9, 3, 64, {}),
    ],
    ids=["qwen3", "odd-group", "qwen3.5", "gemma3", "gpt-oss", "smollm2"],
)
def test_hoppers_prefill_has_the_bits_of_the_plain_kernels(request, dtype, heads, kv_heads, head_size, rule):
    """The step has several items for each processor, and tiles that start and end on both sides of a segment's edge."""
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "block_size": 64}
    chunks = [(0, 600, 1), (1, 0, 2), (2, 511, 2), (3, 1021, 70), (4, 300, 2101)]

    def new_paged():
        rig = Rig(("triton", dtype), max_rows=4096, max_length=4096, **sizes)
        return Paged(rig, [start + count for _, start, count in chunks], **rule, scale=2.0)

    hoppers = new_paged()
    if not hoppers.rig.kernels.paged.hopper_prefill:
        pytest.skip("needs Hopper")
    found = hoppers.attend(chunks, padding=5)
    assert np.isfinite(found).all()
    for position in 300, 512, 1023, 2400:
        assert np.array_equal(hoppers.attend([(4, position, 1)])[0], found[position - 2401])
    request.getfixturevalue("plain_kernels")
    assert np.array_equal(found, new_paged().attend(chunks, padding=5))
