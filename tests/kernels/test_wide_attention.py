"""Latent attention, and layers whose heads are larger than the model's usual ones."""

import numpy as np
import pytest
from rig import ALL_SETS, EXACT_SETS, ON_GPU, Rig

SETS = [ALL_SETS[0], *ALL_SETS[3:]]


def softmax_of(queries, keys, values, scale):
    weights = np.exp(queries.swapaxes(0, 1) @ keys.transpose(1, 2, 0) * scale) * np.tri(len(keys))
    return (weights / weights.sum(-1, keepdims=True) @ values.swapaxes(0, 1)).swapaxes(0, 1)


def turned(x, angles):
    low, high = np.split(x, 2, -1)
    return np.concatenate(
        [low * np.cos(angles) - high * np.sin(angles), high * np.cos(angles) + low * np.sin(angles)], -1
    )


class Sequences:
    """Copies of one sequence, each in shuffled blocks of its own, in a cache that starts full of NaN."""

    def __init__(self, rig, length, copies=1):
        self.rig = rig
        count = -(-length // rig.dimensions.block_size)
        self.tables = rig.random.permutation(copies * count).reshape(copies, count)
        cache = rig.backend.zeros((copies * count, *rig.dimensions.block_shape), rig.dimensions.kv_dtype)
        self.cache = rig.backend.upload(np.full(cache.nbytes, 255, np.uint8)).view(cache.shape, cache.dtype)

    def attend(self, chunks, padding=0):
        """`chunks` has (copy, start, count)."""
        batch = self.rig.batch([(start, count, self.tables[copy]) for copy, start, count in chunks], padding)
        positions = np.concatenate([np.arange(start, start + count) for _, start, count in chunks])
        return self.rig.get(self.step(np.pad(positions, (0, padding)), batch))[: len(positions)]

    def table(self, angles):
        return self.rig.backend.upload(np.concatenate([np.cos(angles), np.sin(angles)], -1).astype(np.float32))


class Latent(Sequences):
    def __init__(self, kind, length, copies=1, heads=5, latent=32, tail=16, **sizes):
        rig = Rig(kind, heads=heads, kv_heads=1, head_size=latent + tail, latent=latent, **sizes)
        super().__init__(rig, length, copies)
        self.size = latent
        self.scale = (latent + tail) ** -0.5
        self.projected = rig.values(length, heads, 8 + tail)
        self.compressed = rig.values(length, latent + tail)
        self.gain = 1 + rig.values(latent, scale=0.25)
        self.absorber = rig.values(heads, latent, 8, scale=0.4)
        self.angles = rig.random.uniform(0, 6, (length, tail // 2))

    def step(self, positions, batch):
        rig, heads = self.rig, len(self.absorber)
        joined = rig.put(np.hstack([self.projected.reshape(len(self.projected), -1), self.compressed])[positions])
        queries, out = (rig.poison(len(positions), heads, size) for size in (rig.dimensions.head_size, self.size))
        weights = rig.put(self.gain), 1e-6, self.table(self.angles), rig.kernels.matrix(rig.put(self.absorber))
        rig.kernels.latent_store(joined, joined, *weights, batch, self.cache, queries)
        rig.kernels.latent_attention(queries, self.cache, batch, out, self.scale)
        return out

    def formula(self):
        latents, tails = np.split(self.compressed[:, None], [self.size], -1)
        latents = latents / np.sqrt(np.square(latents).mean(-1, keepdims=True) + 1e-6) * self.gain
        absorbed = np.einsum("thn,hln->thl", self.projected[..., :8], self.absorber)
        queries = np.concatenate([absorbed, turned(self.projected[..., 8:], self.angles[:, None])], -1)
        keys = np.concatenate([latents, turned(tails, self.angles[:, None])], -1)
        return softmax_of(queries, keys, latents, self.scale)


class Wide(Sequences):
    """Two KV heads, each cached twice, in blocks that are shaped for eight heads of half the size."""

    def __init__(self, kind, length, copies=1, size=64, **sizes):
        super().__init__(Rig(kind, heads=8, kv_heads=8, head_size=size // 2, **sizes), length, copies)
        self.queries, self.keys, self.values = (self.rig.values(length, heads, size) for heads in (8, 2, 2))
        self.cache = self.cache.view((len(self.cache), 2, 4, self.cache.shape[3], size))

    def step(self, positions, batch):
        rig, (length, _, size) = self.rig, self.keys.shape
        heads = np.concatenate([self.queries, *(np.repeat(each, 2, 1) for each in (self.keys, self.values))], 1)
        qkv, out = rig.put(heads[positions].reshape(len(positions), -1)), rig.poison(len(positions), 8 * size)
        rig.kernels.rope_store(qkv, None, 0.0, self.table(np.zeros((length, size // 2))), batch, self.cache)
        rig.kernels.attention(qkv, self.cache, batch, out, copies=2)
        return out.view((len(out), 8, size))

    def formula(self):
        keys, values = (np.repeat(each, 4, 1) for each in (self.keys, self.values))
        return softmax_of(self.queries, keys, values, self.keys.shape[2] ** -0.5)


@pytest.mark.parametrize("kind", SETS)
@pytest.mark.parametrize(("layer", "codes"), [(Latent, None), (Latent, "float8"), (Wide, "float8")])
def test_chunks_and_decoded_tokens_match_the_formula(kind, layer, codes):
    sequences = layer(kind, 36, segment=16, kv_codes=codes)
    chunks = (0, 1), (1, 21), (22, 1), (23, 12), (35, 1)
    found = np.concatenate([sequences.attend([(0, *chunk)], padding=1) for chunk in chunks])
    expected = sequences.formula()
    if codes:
        assert np.linalg.norm(found - expected) < 0.06 * np.linalg.norm(expected)
    else:
        sequences.rig.assert_close(found, expected)


@pytest.mark.parametrize("kind", SETS[1:])
def test_rows_without_room_for_their_partial_results(kind):
    sequences = Latent(kind, 34, copies=3, heads=2, segment=16)
    sequences.attend([(0, 0, 33), (1, 0, 20), (2, 0, 9)])
    sequences.rig.kernels.wide(32).capacity = 4
    found = sequences.attend([(0, 33, 1), (1, 20, 1), (2, 9, 1)])
    sequences.rig.assert_close(found, sequences.formula()[[33, 20, 9]])


@pytest.mark.parametrize("kind", SETS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("codes", [None, "float8"])
def test_a_latent_that_is_not_finite_spoils_only_the_rows_that_see_it(kind, codes):
    sequences = Latent(kind, 9, heads=2, kv_codes=codes)
    clean = sequences.attend([(0, 0, 9)])
    sequences.compressed[6, 3] = np.inf
    found = sequences.attend([(0, 0, 9)])
    assert np.array_equal(found[:6], clean[:6]) and not np.isfinite(found[6:]).all((1, 2)).any()


@pytest.mark.parametrize("kind", [EXACT_SETS[0], *EXACT_SETS[2:]])
@pytest.mark.parametrize("codes", [None, "float8"])
@pytest.mark.parametrize("layer", [Latent, Wide])
def test_a_token_has_the_same_bits_prefilled_and_decoded(kind, codes, layer):
    published = {"latent": 512, "tail": 64, "heads": 20} if layer is Latent else {"size": 512}
    sizes = {"max_rows": 1024, "max_length": 1024, "block_size": 64} | (published if kind[0] == "triton" else {})
    sequences = layer(kind, 600, kv_codes=codes, **sizes)
    whole = sequences.attend([(0, 0, 600)])
    for start, count in (0, 1), (63, 1), (512, 1), (599, 1), (333, 200):
        assert np.array_equal(sequences.attend([(0, start, count)], padding=start % 99), whole[start : start + count])
    if kind[0] == "triton":
        sequences.rig.kernels.wide(512).capacity = 1
        assert np.array_equal(sequences.attend([(0, 599, 1)]), whole[599:])


@pytest.mark.parametrize("kind", [ON_GPU])
@pytest.mark.parametrize(("heads", "latent", "block_size"), [(3, 512, 64), (72, 256, 128)])
def test_prompts_beside_decoding_rows_at_published_sizes(kind, heads, latent, block_size):
    sizes = {"max_rows": 2048, "max_length": 2048, "block_size": block_size}
    sequences = Latent(kind, 1100, copies=3, heads=heads, latent=latent, tail=64, **sizes)
    whole = sequences.attend([(0, 0, 1100)])
    sequences.rig.assert_close(whole, sequences.formula())
    sequences.attend([(1, 0, 70), (2, 0, 500)])
    found = sequences.attend([(0, 1099, 1), (1, 70, 1), (2, 500, 555)], padding=3)
    assert np.array_equal(found, whole[[1099, 70, *range(500, 1055)]])
