"""The gated delta rule and Mamba-2, against float64 formulas, and bit for bit however a sequence is cut."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
from rig import ALL_SETS, CPU_SETS, ON_GPU, TOLERANCE, Rig

from batonserve.errors import BatonError
from batonserve.kernels.interface import Dimensions
from batonserve.kernels.recurrence import RecurrenceWeights, StateShape
from batonserve.kernels.recurrence_sets import recurrence_kernels
from batonserve.kernels.state_table import MOST_DRAFTED, pack_state_table
from batonserve.kernels.tensor import as_bytes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DELTA = StateShape("delta", heads=4, key_heads=2, key_size=32, value_size=16, taps=4, kv_heads=2)
MAMBA = StateShape("mamba", heads=2, key_heads=1, key_size=16, value_size=48, taps=3, kv_heads=2)
BOTH = pytest.mark.parametrize("shape", [DELTA, MAMBA], ids=["delta", "mamba"])
PUBLISHED = {
    "Qwen3.5-9B": (StateShape("delta", 32, 16, 128, 128, 4, 4), 256),
    "Qwen3.5-27B": (StateShape("delta", 48, 16, 128, 128, 4, 4), 256),
    "Nemotron-3-Nano": (StateShape("mamba", 64, 8, 128, 64, 4, 2), 128),
    "Nemotron-Nano-9B": (StateShape("mamba", 128, 8, 128, 80, 4, 8), 128),
    "Granite-4-tiny": (StateShape("mamba", 48, 1, 128, 64, 4, 4), 128),
}
"""With the size of their attention's heads."""
STEP_LIMITS = 0.02, 1.5
STATES = 8
SLOWLY_INTERPRETED = pytest.param(("triton", "float16"), marks=pytest.mark.slow, id="triton-float16")
ONE_OF_EACH = [CPU_SETS[0], SLOWLY_INTERPRETED, ON_GPU]


def silu(x):
    return x / (1 + np.exp(-x))


def assert_close(kind, found, expected):
    """In a model of either 16-bit type, the Triton set multiplies in bfloat16."""
    tolerance = TOLERANCE["float32" if kind[1] == "float32" else "bfloat16"]
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


class Model:
    """One layer's weights for all heads. A token is a row of [Q | K | V | z | b | a]."""

    def __init__(self, kind, shape):
        self.shape = shape
        self._rig = rig = Rig(kind)
        self.random = rig.random
        keys = shape.key_heads * shape.key_size
        values = shape.heads * shape.value_size
        self.widths = [keys, keys, values, values, *[shape.heads] * shape.gates]
        self.convolution = rig.values(shape.taps, 2 * keys + values, scale=0.5)
        self.bias = rig.values(2 * keys + values) * (shape.rule == "mamba")
        self.rates = np.geomspace(0.01, 4, shape.heads, dtype=np.float32)
        self.step_bias, self.skip = rig.values(2, shape.heads)
        self.gain = 1 + rig.values(shape.value_size, scale=0.25)

    def tokens(self, count):
        return self._rig.values(count, sum(self.widths))

    def formula(self, tokens):
        shape = self.shape
        count = len(tokens)
        channels = len(self.bias)
        padded = np.vstack([np.zeros((shape.taps - 1, channels)), tokens[:, :channels]])
        mixed = silu(self.bias + sum(padded[tap:][:count] * self.convolution[tap] for tap in range(shape.taps)))
        q, k, v, z, *gates = np.split(np.hstack([mixed, tokens[:, channels:]]), np.cumsum(self.widths[:-1]), axis=1)
        q, k = (x.reshape(count, -1, shape.key_size).repeat(shape.heads // shape.key_heads, 1) for x in (q, k))
        v = v.reshape(count, shape.heads, -1)
        steps = np.logaddexp(0, gates[-1] + self.step_bias)
        if shape.rule == "delta":
            q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        else:
            steps = steps.clip(*STEP_LIMITS)
        state = np.zeros((shape.heads, shape.key_size, shape.value_size))
        out = np.empty_like(v)
        for t in range(count):
            state *= np.exp(-self.rates * steps[t])[:, None, None]
            if shape.rule == "delta":
                news = (v[t] - np.einsum("hk,hkv->hv", k[t], state)) / (1 + np.exp(-gates[0][t, :, None]))
            else:
                news = v[t] * steps[t, :, None]
            state += k[t, :, :, None] * news[:, None, :]
            out[t] = np.einsum("hk,hkv->hv", q[t], state)
        if shape.rule == "delta":
            out *= shape.key_size**-0.5
            out *= self.gain / np.sqrt((out * out).mean(-1, keepdims=True) + 1e-6)
        else:
            out += self.skip[:, None] * v
        return out.reshape(count, -1) * silu(z)


class Run(NamedTuple):
    """A sequence's part in a step. States are given by their numbers."""

    own: int
    start: int
    tokens: np.ndarray
    drafted: int = 0
    source: int | None = None
    snapshot: int | None = None
    snapshot_position: int = 0


class Rank:
    """The layer on a rank with some of the KV heads. Its pool starts out full of NaN."""

    def __init__(self, kind, model, kv_heads=None, separate_gates=False, **sizes):
        shape = model.shape
        kv_heads = kv_heads or range(shape.kv_heads)
        sizes |= {"heads": len(kv_heads), "kv_heads": len(kv_heads), "max_seqs": 32}
        blocks = shape.blocks(Rig(kind, **sizes).dimensions)
        self.rig = rig = Rig(kind, state_blocks=blocks, **sizes)
        self.kernels = recurrence_kernels(rig.kernels, shape)
        self.states = rig.random.permutation(STATES * blocks).reshape(STATES, blocks)
        self.pool = rig.backend.empty((STATES * blocks, *rig.dimensions.block_shape), rig.dimensions.kv_dtype)
        self.write_pool(np.full(as_bytes(self.pool).shape, 255, np.uint8))

        heads = list(shape.heads_of(kv_heads))
        key_heads = shape.key_heads_of(kv_heads)
        q, k, *rest = np.split(np.arange(sum(model.widths)), np.cumsum(model.widths[:-1]))
        parts = [part.reshape(shape.key_heads, -1)[key_heads] for part in (q, k)]
        parts += [part.reshape(shape.heads, -1)[heads] for part in rest]
        self._columns = np.concatenate([part.ravel() for part in parts])
        self._gate_columns = shape.gates * len(heads) if separate_gates else 0
        self._width = len(heads) * shape.value_size
        channels = self._columns[: shape.channels(len(kv_heads))]

        def floats(array):
            return rig.backend.upload(np.float32(array))

        common = rig.put(model.convolution[:, channels]), None, floats(model.rates[heads])
        weights = RecurrenceWeights(*common, floats(model.step_bias[heads]))
        if shape.rule == "delta":
            self._weights = dataclasses.replace(weights, gain=floats(model.gain), epsilon=1e-6)
        else:
            bias = rig.put(model.bias[channels])
            skip = floats(model.skip[heads])
            self._weights = dataclasses.replace(weights, convolution_bias=bias, skip=skip, step_limits=STEP_LIMITS)

    def read_pool(self):
        return self.rig.backend.download(as_bytes(self.pool))

    def write_pool(self, array):
        self.rig.backend.copy(as_bytes(self.pool), self.rig.backend.upload(array))

    def move(self, own, to):
        pool = self.read_pool()
        pool[self.states[to]] = pool[self.states[own]]
        pool[self.states[own]] = 255
        self.write_pool(pool)

    def step(self, *runs, padding=2):
        """The outputs of each run."""
        rig = self.rig
        order = sorted(range(len(runs)), key=lambda index: len(runs[index].tokens) - runs[index].drafted > 1)
        chunks = [chunk for index in order for chunk in self._chunks(runs[index])]
        rows = np.vstack([runs[index].tokens[:, self._columns] for index in order])
        rows = np.vstack([rows, np.full((padding, rows.shape[1]), np.nan)])
        projected = gates = rig.put(rows)
        if self._gate_columns:
            projected, gates = map(rig.put, np.split(rows, [-self._gate_columns], axis=1))
        out = rig.put(np.full((len(rows), self._width), 7.0))
        self.kernels.mix(projected, gates, self._weights, rig.batch(chunks, padding), self.pool, out)
        *outputs, padded = np.split(rig.get(out), np.cumsum([len(runs[index].tokens) for index in order]))
        assert (padded == 7).all()
        return [outputs[order.index(index)] for index in range(len(runs))]

    def _chunks(self, run):
        lists = (() if state is None else self.states[state].tolist() for state in (run.own, run.source, run.snapshot))
        table = np.frombuffer(pack_state_table(*lists, run.snapshot_position), np.int32)
        if run.drafted:
            return [(run.start + offset, 1, table) for offset in range(len(run.tokens))]
        return [(run.start, len(run.tokens), table)]


def wander(rank, model, sequences, expected, longest_chunk):
    """Take sequences to their ends together, by random chunks, drafts, moves and returns to snapshots."""
    random = model.random
    block_size = rank.rig.dimensions.block_size
    positions = [0] * len(sequences)
    owns = list(range(len(sequences)))
    spare = len(sequences)
    snapshots = {}
    while live := [index for index, tokens in enumerate(sequences) if positions[index] < len(tokens)]:
        runs, kept = [], []
        for index in live:
            source = None
            snapshot = STATES - 1 - index
            if index in snapshots and random.random() < 0.15:
                source = snapshot
                positions[index] = snapshots.pop(index)
            elif random.random() < 0.2:
                rank.move(owns[index], spare)
                owns[index], spare = spare, owns[index]
            start = positions[index]
            tokens = sequences[index][start:][: random.integers(1, longest_chunk + 1)]
            drafted = random.integers(MOST_DRAFTED + 1) if random.random() < 0.7 else 0
            if drafted:
                tokens = tokens[: random.integers(1, drafted + 2)]
            kept.append(len(tokens))
            if drafted:
                tokens = np.vstack([tokens, model.tokens(1 + drafted - len(tokens))])
            run = Run(owns[index], start, tokens, drafted, source)
            settled = start + len(tokens) - drafted
            places = [at for at in range(max(start, 1), settled + 1) if at % block_size == 0]
            if places and source is None and random.random() < 0.7:
                snapshots[index] = int(random.choice(places))
                run = run._replace(snapshot=snapshot, snapshot_position=snapshots[index])
            runs.append(run)
        for index, run, count, found in zip(live, runs, kept, rank.step(*runs), strict=True):
            assert np.array_equal(found[:count], expected[index][run.start :][:count]), (index, run.start)
            positions[index] += count


@BOTH
@pytest.mark.parametrize("kind", ALL_SETS)
def test_a_prompt_matches_the_formula(kind, shape):
    model = Model(kind, shape)
    rank = Rank(kind, model)
    tokens = model.tokens(27)
    assert_close(kind, rank.step(Run(0, 0, tokens))[0], model.formula(tokens))


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_the_delta_rule_stays_accurate_when_a_token_repeats(kind):
    """Equal keys, strong writes and no fading are the worst case for solving a chunk at once."""
    model = Model(kind, StateShape("delta", 1, 1, 128, 128, 4, 1))
    rank = Rank(kind, model)
    tokens = model.tokens(1).repeat(32, 0)
    tokens[:, -2:] = 8, -8
    assert_close(kind, rank.step(Run(0, 0, tokens))[0], model.formula(tokens))


@BOTH
@pytest.mark.parametrize("kind", [*ONE_OF_EACH, CPU_SETS[1]])
def test_cuts_drafts_snapshots_and_moves_change_no_bits(kind, shape):
    is_slow = kind == ("triton", "float16")
    model = Model(kind, shape)
    rank = Rank(kind, model, range(1) if is_slow else None)
    sequences = [model.tokens(length) for length in ([50] if is_slow else [200, 150, 90])]
    expected = [rank.step(Run(0, 0, tokens))[0] for tokens in sequences]
    wander(rank, model, sequences, expected, longest_chunk=12 if is_slow else 40)


@pytest.mark.parametrize("kind", [CPU_SETS[0], ALL_SETS[3], ON_GPU])
def test_drafts_across_the_end_of_a_chunk_can_be_taken_or_left(kind):
    model = Model(kind, DELTA)
    rank = Rank(kind, model, range(1))
    tokens = model.tokens(34)
    [expected] = rank.step(Run(0, 0, tokens))
    rank.step(Run(0, 0, tokens[:14]))
    [found] = rank.step(Run(0, 14, tokens[14:23], drafted=MOST_DRAFTED))
    assert np.array_equal(found, expected[14:23])
    # One state goes back to its first drafted row, and a copy of it goes on from its last.
    [found] = rank.step(Run(1, 23, tokens[23:], source=0))
    assert np.array_equal(found, expected[23:])
    [found] = rank.step(Run(0, 15, tokens[15:16], snapshot=2, snapshot_position=16))
    assert np.array_equal(found, expected[15:16])
    before = rank.read_pool()[rank.states[2]]
    decoded, prefilled = rank.step(Run(0, 16, tokens[16:17]), Run(3, 16, tokens[16:20], source=2))
    assert np.array_equal(decoded, expected[16:17])
    assert np.array_equal(prefilled, expected[16:20])
    assert np.array_equal(rank.read_pool()[rank.states[2]], before)


@BOTH
@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_a_rank_goes_on_from_its_slice_of_a_state_in_an_8_bit_pool(kind, shape):
    model = Model(kind, shape)
    whole = Rank(kind, model, kv_codes="int8")
    half = Rank(kind, model, range(1, 2), separate_gates=True, kv_codes="int8")
    tokens = model.tokens(24)
    whole.step(Run(0, 0, tokens[:19]))
    half.write_pool(whole.read_pool()[:, :, 1:])
    [expected], [found] = (rank.step(Run(0, 19, tokens[19:])) for rank in (whole, half))
    assert np.array_equal(found, np.hsplit(expected, 2)[1])
    assert_close(kind, expected, model.formula(tokens)[19:])


@pytest.mark.parametrize("kind", ONE_OF_EACH)
@pytest.mark.parametrize(
    ("shape", "part", "value"),
    [(DELTA, 1, np.nan), (DELTA, 2, np.inf), (DELTA, 4, np.nan), (MAMBA, 1, np.inf), (MAMBA, 4, np.nan)],
    ids=["delta-K", "delta-V", "delta-b", "mamba-K", "mamba-a"],
)
def test_a_token_that_is_not_finite_spoils_the_rows_from_its_own_on(kind, shape, part, value):
    model = Model(kind, shape)
    model.convolution = abs(model.convolution)
    rank = Rank(kind, model, range(1))
    tokens = model.tokens(18)
    [clean] = rank.step(Run(0, 0, tokens[:7]))
    tokens[7, sum(model.widths[:part])] = value
    [found] = rank.step(Run(0, 0, tokens))
    assert np.array_equal(found[:7], clean)
    assert not np.isfinite(found[7:]).all(1).any()


@pytest.mark.parametrize("kind", ALL_SETS)
def test_groups_are_normalised_each_with_its_gains(kind):
    rig = Rig(kind)
    values, gains = rig.values(3, 2, 48), rig.values(2, 48)
    x = rig.put(values.reshape(3, -1))
    recurrence_kernels(rig.kernels, MAMBA).norm_groups(x, rig.backend.upload(np.float32(gains)), 0.1)
    expected = values / np.sqrt((values * values).mean(-1, keepdims=True) + 0.1) * gains
    rig.assert_close(rig.get(x), expected.reshape(3, -1))


@pytest.mark.parametrize("kind", [ON_GPU])
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_shapes(kind, name):
    shape, head_size = PUBLISHED[name]
    sizes = {"head_size": head_size, "block_size": 64, "max_rows": 512, "max_length": 512}
    model = Model(kind, shape)
    whole, last = (Rank(kind, model, part, **sizes) for part in (None, range(shape.kv_heads - 1, shape.kv_heads)))
    sequences = [model.tokens(length) for length in (300, 200, 100)]
    expected = [whole.step(Run(0, 0, tokens))[0] for tokens in sequences]
    assert_close(kind, expected[0], model.formula(sequences[0]))
    wander(whole, model, sequences, expected, longest_chunk=70)
    wander(last, model, sequences, [np.hsplit(out, shape.kv_heads)[-1] for out in expected], longest_chunk=70)


def test_a_state_takes_as_many_blocks_on_any_number_of_ranks():
    shape, head_size = PUBLISHED["Qwen3.5-9B"]
    ranks = (Dimensions("bfloat16", 4 * kv_heads, kv_heads, head_size, 100, 64, 64, 8, 64) for kv_heads in (4, 1))
    assert [shape.blocks(dimensions) for dimensions in ranks] == [10, 10]


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"key_size": 48}, "keys of 16, 32, 64, 128 or 256, not 48"),
        ({"value_size": 24}, "values of 16, 32, 48 up to 512, not 24"),
        ({"value_size": 512}, "larger --block-size"),
    ],
)
def test_sizes_that_the_triton_set_cannot_take_are_refused(sizes, cause):
    rig = Rig(("triton", "float16"), head_size=16)
    with pytest.raises(BatonError, match=cause):
        recurrence_kernels(rig.kernels, dataclasses.replace(DELTA, **sizes))


def test_heads_that_do_not_divide_among_the_kv_heads_are_refused():
    with pytest.raises(BatonError, match="6 recurrent heads with 3 key heads cannot be divided evenly"):
        dataclasses.replace(DELTA, heads=6, key_heads=3)
