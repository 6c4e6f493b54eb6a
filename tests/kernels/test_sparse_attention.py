"""Sparse attention: the indexer's choice of keys, and latent attention over those alone."""

from dataclasses import replace

import numpy as np
import pytest
from rig import ALL_SETS, Rig

from batonserve import BatonError
from batonserve.kernels.sparse_sets import sparse_kernels

SETS = [ALL_SETS[0], *ALL_SETS[3:]]
PUBLISHED = {"heads": 128, "latent": 512, "tail": 64, "index_heads": 64, "index_size": 128, "block_size": 64}
GLM_ON_8_RANKS = {"heads": 8, "index_heads": 32, "block_size": 16}
FP8 = {"kv_codes": "float8"}
BFLOAT16 = "triton", "bfloat16"


def turned(x, angles):
    """The start of the last axis."""
    half = angles.shape[-1]
    low, high, rest = np.split(x, [half, 2 * half], -1)
    cosine, sine = np.cos(angles), np.sin(angles)
    return np.concatenate([low * cosine - high * sine, high * cosine + low * sine, rest], -1)


def best(scores, top_k):
    return np.sort(np.argsort(-scores, kind="stable")[:top_k])


class Sparse:
    """Copies of one sequence, each in shuffled blocks of its own, in a cache that starts full of NaN."""

    def __init__(self, kind, length, top_k, copies=1, heads=3, latent=32, tail=16, index_heads=16, **sizes):
        sizes = {"index_size": 32, "heads": heads, "kv_heads": 1, "head_size": latent + tail, "latent": latent} | sizes
        self.rig = rig = Rig(kind, **sizes)
        self.kernels = sparse_kernels(rig.kernels, index_heads, top_k)
        dimensions = rig.dimensions
        count = -(-length // dimensions.block_size)
        self.tables = rig.random.permutation(copies * count).reshape(copies, count)
        cache = rig.backend.zeros((copies * count, *dimensions.block_shape), dimensions.kv_dtype)
        self.cache = rig.backend.upload(np.full(cache.nbytes, 255, np.uint8)).view(cache.shape, cache.dtype)
        self.scale = (latent + tail) ** -0.5
        self.keys = rig.values(length, latent + tail)
        self.angles = rig.random.uniform(0, 6, (length, tail // 2))
        self.index_keys = rig.values(length, dimensions.index_size)
        self.gain = 1 + rig.values(dimensions.index_size, scale=0.25)
        self.bias = rig.values(dimensions.index_size, scale=0.25)
        # Queries repeat, so that long sequences stay small.
        self.queries = rig.values(37, heads, latent + tail)
        self.index_queries = rig.values(37, index_heads, dimensions.index_size)
        self.weights = rig.values(length, index_heads)

    def store(self, chunks, padding=0):
        """`chunks` has (copy, start, count). Gives what `choose` needs."""
        rig, dimensions = self.rig, self.rig.dimensions
        batch = rig.batch([(start, count, self.tables[copy]) for copy, start, count in chunks], padding)
        positions = np.pad(np.concatenate([start + np.arange(count) for _, start, count in chunks]), (0, padding))
        self.rows = rig.ints(positions % 37)
        table = rig.backend.upload(np.hstack([np.cos(self.angles), np.sin(self.angles)]).astype(np.float32))
        keys = rig.put(self.keys[positions])
        absorber = rig.kernels.matrix(rig.put(np.zeros((1, dimensions.latent, 16))))
        unused = rig.backend.zeros((len(positions), 1, dimensions.head_size), rig.dtype)
        ones = rig.put(np.ones(dimensions.latent))
        rig.kernels.latent_store(keys, keys, ones, 1e-6, table, absorber, batch, self.cache, unused)
        queries = self.of_rows(self.index_queries)
        projected = rig.backend.upload(np.hstack([self.index_keys[positions], self.weights[positions]]).astype("f4"))
        self.kernels.store(queries, projected, rig.put(self.gain), rig.put(self.bias), 1e-6, table, batch, self.cache)
        return queries, projected, batch

    def of_rows(self, values):
        out = self.rig.backend.zeros((len(self.rows), values[0].size), self.rig.dtype)
        self.rig.kernels.gather(self.rig.put(values.reshape(len(values), -1)), self.rows, out)
        return out.view((len(out), *values.shape[1:]))

    def choose(self, chunks, padding=0):
        """The positions of each row's keys."""
        queries, projected, self.batch = self.store(chunks, padding)
        self.kernels.choose(queries, projected, self.batch, self.cache)
        slots = iter(self.rig.backend.download(self.kernels.chosen[: len(queries)]))
        places = np.argsort(self.tables, None) % self.tables.shape[1] * self.rig.dimensions.block_size
        chosen = []
        for copy, start, count in chunks:
            for position in range(start, start + count):
                blocks, offsets = np.divmod(next(slots)[: position + 1], self.cache.shape[3])
                assert np.isin(blocks, self.tables[copy]).all()
                chosen.append(places[blocks] + offsets)
        return chosen

    def attend(self):
        """With the last choice."""
        dimensions = self.rig.dimensions
        out = self.rig.backend.zeros((len(self.rows), dimensions.heads, dimensions.latent), self.rig.dtype)
        self.kernels.attention(self.of_rows(self.queries), self.cache, self.batch, out, self.scale)
        return out

    def scores_by_formula(self, position):
        keys = self.index_keys[: position + 1]
        keys = (keys - keys.mean(1, keepdims=True)) / np.sqrt(keys.var(1, keepdims=True) + 1e-6)
        keys = turned(keys * self.gain + self.bias, self.angles[: position + 1])
        queries = turned(self.index_queries[position % 37], self.angles[position])
        return np.maximum(keys @ queries.T, 0) @ self.weights[position]

    def attention_by_formula(self, position, chosen):
        latents, tails = np.split(self.keys[chosen], [self.rig.dimensions.latent], 1)
        latents = latents / np.sqrt(np.square(latents).mean(1, keepdims=True) + 1e-6)
        keys = np.hstack([latents, turned(tails, self.angles[chosen])])
        weights = np.exp(self.queries[position % 37] @ keys.T * self.scale)
        return weights / weights.sum(1, keepdims=True) @ latents

    def check(self, position, chosen, attended=None):
        """Rounding may swap keys whose scores are close."""
        error = 0.15 if self.rig.dimensions.kv_codes else {"float32": 1e-4, "float16": 0.005}.get(self.rig.dtype, 0.04)
        scores = self.scores_by_formula(position)
        assert len(chosen) == min(position + 1, self.kernels.top_k) and (np.diff(chosen) > 0).all()
        assert scores[chosen].min() >= np.delete(scores, chosen).max(initial=-np.inf) - 2 * error * scores.std()
        if attended is not None:
            expected = self.attention_by_formula(position, chosen)
            assert np.linalg.norm(attended - expected) < error / 2 * np.linalg.norm(expected)


def step(sequences, chunks, padding=0):
    """Each row's choice, and what attention gives."""
    chosen = sequences.choose(chunks, padding)
    return chosen, sequences.rig.get(sequences.attend())[: len(chosen)]


@pytest.mark.parametrize("kind", SETS)
@pytest.mark.parametrize("codes", [None, pytest.param("float8", marks=pytest.mark.slow)])
def test_chunks_and_decoded_tokens_match_the_formula(kind, codes):
    """The steps have few rows and many, one sequence and two, and lists of one run of keys and of two."""
    sequences = Sparse(kind, 44, top_k=35, copies=2, kv_codes=codes, block_size=64 if codes else 16)
    sequences.store([(0, 0, 39), (1, 0, 43)])
    sequences.kernels.spread_rows = 4
    for chunks in [(0, 0, 1), (1, 43, 1)], [(1, 40, 1), (0, 39, 5)]:
        positions = [start + offset for _, start, count in chunks for offset in range(count)]
        for row in zip(positions, *step(sequences, chunks, padding=1), strict=True):
            sequences.check(*row)


def with_few_scores(sequences, different):
    """Every key becomes one of a few, of which the best are the rarest. Gives their scores, which all rows share."""
    length = len(sequences.keys)
    sequences.angles[:] = 0
    sequences.index_queries[:] = sequences.index_queries[0]
    sequences.weights[:] = sequences.weights[0]
    scores = sequences.scores_by_formula(length - 1)
    ranks = np.linspace(0, length - 1, different).astype(int)
    shares = np.arange(different, 0, -1) ** 2.5
    kinds = sequences.rig.random.choice(np.argsort(scores)[ranks], length, p=shares / shares.sum())
    sequences.index_keys = sequences.index_keys[kinds]
    return scores[kinds]


@pytest.mark.parametrize(
    "kind", [SETS[0], pytest.param(*SETS[1].values, marks=pytest.mark.slow, id=SETS[1].id), SETS[2]]
)
@pytest.mark.parametrize("different", [1, 5])
def test_ties_go_to_the_earliest_keys(kind, different):
    """The rows from 96 on are chosen by groups, and the scratch memory has room for two rows at a time."""
    sequences = Sparse(kind, 140, top_k=5)
    sequences.kernels.rows_at_once = 2
    scores = with_few_scores(sequences, different)
    sequences.store([(0, 0, 140)])
    for position, chosen in zip((139, 95, 96), sequences.choose([(0, 139, 1), (0, 95, 2)]), strict=True):
        assert np.array_equal(chosen, best(scores[: position + 1], 5))


@pytest.mark.parametrize("kind", SETS)
@pytest.mark.parametrize("spread_rows", [0, 4])
def test_attention_reads_only_the_chosen_keys(kind, spread_rows):
    sequences = Sparse(kind, 20, top_k=7)
    sequences.kernels.spread_rows = spread_rows
    sequences.store([(0, 0, 19)])
    (chosen,), clean = step(sequences, [(0, 19, 1)])
    stored = sequences.rig.get(sequences.cache)
    kept = sequences.tables[0, chosen // 16], 0, 0, chosen % 16
    spoilt = np.full(stored.shape, np.nan)
    spoilt[kept] = stored[kept]
    sequences.cache = sequences.rig.put(spoilt)
    assert np.isfinite(clean).all() and np.array_equal(sequences.rig.get(sequences.attend()), clean)


@pytest.mark.parametrize("kind", SETS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_keys_that_are_not_finite_spoil_no_earlier_row(kind):
    sequences = Sparse(kind, 9, top_k=4)
    sequences.store([(0, 0, 5)])
    _, clean = step(sequences, [(0, 5, 4)])
    sequences.keys[7] = sequences.index_keys[7] = sequences.weights[7] = np.nan
    chosen, found = step(sequences, [(0, 5, 4)])
    assert np.array_equal(found[:2], clean[:2])
    assert all(len(set(keys)) == 4 and max(keys) <= position for position, keys in enumerate(chosen, 5))


@pytest.mark.parametrize(
    ("kind", "top_k", "sizes"),
    [
        pytest.param(("cpu", "float32"), 12, {}, id="cpu"),
        pytest.param(("cpu", "float32"), 12, FP8, id="cpu-fp8", marks=pytest.mark.slow),
        pytest.param(("triton", "float32"), 40, {}, id="float32", marks=pytest.mark.gpu),
        pytest.param(BFLOAT16, 2048, PUBLISHED, id="deepseek", marks=pytest.mark.gpu),
        pytest.param(BFLOAT16, 2048, PUBLISHED | FP8, id="deepseek-fp8", marks=pytest.mark.gpu),
        pytest.param(BFLOAT16, 2048, PUBLISHED | GLM_ON_8_RANKS, id="glm", marks=pytest.mark.gpu),
    ],
)
def test_a_token_has_the_same_keys_and_bits_prefilled_and_decoded(kind, top_k, sizes):
    length = top_k + 400
    sequences = Sparse(kind, length, top_k, max_rows=length, max_length=length, **sizes)
    keys, whole = step(sequences, [(0, 0, length)])
    for position in 0, 64, length - 1:
        sequences.check(position, keys[position], whole[position])
    late = top_k + 200
    steps = (0, 1, 0), (64, 1, 0), (length - 1, 1, 0), (late, 1, 7), (late, 1, 63), (late, 30, 0), (top_k - 9, 70, 2)
    for start, count, padding in steps:
        chosen, found = step(sequences, [(0, start, count)], padding)
        assert all(map(np.array_equal, chosen, keys[start:]))
        assert np.array_equal(found, whole[start : start + count])
    if kind == BFLOAT16:  # with the tiles of a rank that has few heads
        kernels = sequences.kernels
        kernels.score_tile = replace(kernels.score_tile, rows=16)
        kernels.attend_tile = replace(kernels.attend_tile, rows=16, warps=4)
        for count in 8, 40:
            assert np.array_equal(step(sequences, [(0, late, count)])[1], whole[late : late + count])


@pytest.mark.gpu
@pytest.mark.parametrize("different", [None, 6])
def test_the_longest_context_in_the_largest_step(different):
    length, rows = 163840, 8192
    sizes = PUBLISHED | {"heads": 16, "latent": 32, "max_rows": rows, "max_length": length}
    sequences = Sparse(BFLOAT16, length, 2048, **sizes)
    scores = with_few_scores(sequences, different) if different else None
    for start in range(0, length - rows, rows):
        sequences.store([(0, start, rows)])
    keys, whole = step(sequences, [(0, length - rows, rows)])
    for row in 0, 4097, rows - 1:
        position = length - rows + row
        (chosen,), (found,) = step(sequences, [(0, position, 1)])
        assert np.array_equal(chosen, keys[row]) and np.array_equal(found, whole[row])
        sequences.check(position, chosen, found)
        assert scores is None or np.array_equal(chosen, best(scores[: position + 1], 2048))


def test_triton_names_a_size_that_it_cannot_take():
    with pytest.raises(BatonError, match="index_n_heads of 16, 32, 64 or 128, not 24"):
        Sparse(("triton", "float16"), 1, 4, index_heads=24)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SETS[1:])
@pytest.mark.parametrize("length", [20, 250, 1100])
def test_the_choice_is_exact_whatever_the_scores(kind, length):
    """With the scores written in the scratch memory, they can be of any size, of one sign, or a bit apart."""
    sequences = Sparse(kind, length, top_k=19, max_length=2048)
    kernels, rig = sequences.kernels, sequences.rig
    batch = rig.batch([(length - 1, 1, sequences.tables[0])])
    infinite = 0x7F800000
    for low, high in (-infinite, infinite), (-infinite, 9 - infinite), (infinite - 3, infinite + 1), (-40, 40):
        scores = rig.random.integers(low, high, length, np.int32, endpoint=True)
        groups = np.pad(scores, (0, -length % 8), constant_values=-(2**31)).reshape(-1, 8)
        for scratch, values in zip(kernels._choice_scratch, (groups.ravel(), groups.max(1)), strict=False):
            rig.backend.copy(scratch[0][: len(values)], rig.ints(values))
        kernels.choose_keys(range(1), batch)
        blocks, offsets = np.divmod(best(scores, 19), 16)
        expected = sequences.tables[0, blocks] * sequences.cache.shape[3] + offsets
        assert np.array_equal(rig.backend.download(kernels.chosen[0]), expected)
