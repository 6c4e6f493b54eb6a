from dataclasses import replace

import numpy as np
import pytest
import torch
from codes import E2M1, HADAMARD, from_float8, product, rounded, untied, values_of
from rig import ALL_SETS, EXACT_SETS, HAS_GPU, TOLERANCE, Rig

from batonserve.kernels.cpu.packed import round_run
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.experts import EMPTY, Gating, Groups
from batonserve.kernels.gpu import packed_products
from batonserve.kernels.gpu.hopper import has_hopper_kernels, packed_tiles
from batonserve.kernels.gpu.tiles import Tile
from batonserve.kernels.interface import LaterExperts
from batonserve.kernels.packing import NVFP4, Packed, Scheme, padded
from batonserve.kernels.small_floats import E4M3, to_float4, to_float8
from batonserve.models.loading.quantized.formats import FORMATS, QUADS
from batonserve.models.loading.quantized.rounding import quantize

SCHEMES = {name: format.experts or format.dense for name, format in FORMATS.items()}
SCHEMES |= {"gptq4": Scheme("int4", 32), "gptq8": Scheme("int8", 64)}
SCHEMES |= {"gguf4": Scheme("int4", 16, fractional=True), "gguf8": Scheme("int8", 16), "nvfp4": NVFP4}
every_scheme = pytest.mark.parametrize("name", SCHEMES)
SETS = [kind for kind in ALL_SETS if kind.id != "cpu-bfloat16"]


def random_nvfp4(random, outputs, inputs):
    """With every code, and scales from the least to the greatest."""
    codes = random.integers(16, size=(outputs, padded(inputs)), dtype=np.uint8)
    scales = from_float8(random.integers(127, size=(outputs, padded(inputs) // 16), dtype=np.uint8))
    global_scales = random.uniform(2e-4, 8e-4, outputs).astype(np.float32)
    return Packed(NVFP4, inputs, codes, scales.astype(np.float32), global_scales=global_scales)


def matrix_of(rig, name, outputs, inputs, experts=1):
    """With all that a matrix of its format can have."""
    if name == "nvfp4":
        packed = random_nvfp4(rig.random, experts * outputs, inputs)
    else:
        packed = quantize(rig.values(experts * outputs, inputs, scale=0.1).astype(np.float32), SCHEMES[name])
    packed = replace(packed, bias=rig.values(len(packed)).astype(np.float32))
    if name.startswith("gptq"):
        zeros = packed.zeros if name == "gptq4" else rig.random.integers(-9, 9, packed.scales.shape).astype(np.float32)
        packed = replace(packed, zeros=zeros, order=rig.random.permutation(inputs).astype(np.int32))
    elif name == "gguf4":
        packed = replace(packed, zeros=rig.values(*packed.scales.shape, scale=4).astype(np.float32))
    elif name in FORMATS and FORMATS[name].smoothed:
        packed = replace(packed, smoothing=rig.random.uniform(0.5, 2, (2, inputs)).astype(np.float32))
    return packed, rig.kernels.packed_matrix(packed, experts, rig.backend.upload)


def swiglu(x):
    gate, up = np.split(x, 2, -1)
    return gate / (1 + np.exp(-gate)) * up


def assert_close(rig, name, found, expected):
    """An activation at a tie may round either way, and Triton's interpreter rounds float8 in a way of its own."""
    rough = {None: 0, "int8": 2e-3, "float8": 0.1 if rig.name == "triton" and not HAS_GPU else 5e-3}
    bound = 2 * TOLERANCE[rig.dtype] + rough[SCHEMES[name].activations]
    assert np.linalg.norm(found - expected) <= bound * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", SETS)
@every_scheme
def test_dense_and_gated_products(kind, name):
    rig = Rig(kind)
    (packed, matrix), x = matrix_of(rig, name, 88, 200), rig.values(9, 200)
    whole, half = rig.poison(9, 88), rig.poison(9, 44)
    rig.kernels.linear(rig.put(x), matrix, whole)
    assert_close(rig, name, rig.get(whole), product(x, packed))
    rig.kernels.gated_linear(rig.put(x), matrix, whole, half)
    assert_close(rig, name, rig.get(half), swiglu(product(x, packed)))


@pytest.mark.parametrize("kind", [kind for kind in SETS if kind.id != "triton-float32"])
@every_scheme
def test_grouped_products(kind, name):
    rig, choices = Rig(kind), np.array([[2, 0], [0, EMPTY], [0, 2]])
    packed, matrix = matrix_of(rig, name, 24, 256, experts=3)
    groups = Groups(rig.ints(np.zeros(3)), rig.ints(np.zeros((3, 4))))
    rig.kernels.group(rig.ints(choices), groups)
    for x, finish in ((untied(rig.values(3, 256)), swiglu), (untied(rig.values(3, 2, 256)), lambda y: y)):
        by_slot = np.broadcast_to(x.reshape(3, -1, 256), (3, 2, 256)).reshape(6, 256)
        expected = finish(product(by_slot, packed).reshape(6, 3, 24)[np.arange(6), choices.ravel()])
        rig.kernels.grouped_linear(rig.put(x), matrix, groups, out := rig.poison(3, 2, expected.shape[1]))
        found, used = rig.get(out).reshape(6, -1), choices.ravel() != EMPTY
        assert np.isnan(found[~used]).all()
        assert_close(rig, name, found[used], expected[used])


@pytest.mark.parametrize("kind", EXACT_SETS)
@every_scheme
def test_a_row_has_the_same_bits_among_any_others(kind, name):
    rig = Rig(kind)
    (_, matrix), x = matrix_of(rig, name, 200, 1024), rig.values(300, 1024) * np.logspace(-2, 1, 300)[:, None]

    def through(rows):
        rig.kernels.linear(rig.put(rows), matrix, out := rig.poison(len(rows), 200))
        return rig.get(out)

    whole = through(x)
    for first, count in ((0, 1), (7, 5), (100, 16), (33, 70)):
        assert np.array_equal(through(x[first : first + count]), whole[first : first + count])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ["wint8", "wint4", "gguf4", "mxfp4", "nvfp4"])
def test_pieces_side_by_side(name, gated):
    rig = Rig(("triton", "float16"))
    (packed, matrix), x = matrix_of(rig, name, 24 * (1 + gated), 512), rig.values(3, 512)
    rig.kernels.packed.run(rig.put(x), matrix, None, out := rig.poison(3, 24), Tile(2, 16, 128, 4, 3, "pieces"))
    assert_close(rig, name, rig.get(out), swiglu(product(x, packed)) if gated else product(x, packed))


@pytest.mark.parametrize("kind", SETS)
@pytest.mark.parametrize("name", ["gptq4", "gptq8"])
def test_a_weight_is_exact_where_its_type_can_hold_it(kind, name):
    rig = Rig(kind)
    packed = replace(matrix_of(rig, name, 16, 128)[0], bias=None)
    packed.scales[:] = 2.0 ** rig.random.integers(-9, 0, packed.scales.shape)
    matrix = rig.kernels.packed_matrix(packed, 1, rig.backend.upload)
    rig.kernels.linear(rig.put(np.eye(128)), matrix, out := rig.poison(128, 16))
    assert np.array_equal(rig.get(out), product(np.eye(128), packed))


@pytest.mark.parametrize("kind", SETS)
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_a_float4_weight_is_widened_exactly_and_stays_four_bits(kind, name):
    rig = Rig(kind)
    packed = replace(matrix_of(rig, name, 16, 96)[0], bias=None, global_scales=None)
    if name == "mxfp4":
        packed.scales[:] = 2.0 ** rig.random.integers(-22, 14, packed.scales.shape)
    matrix = rig.kernels.packed_matrix(packed, 1, rig.backend.upload)
    rig.kernels.linear(rig.put(np.eye(96)), matrix, out := rig.poison(96, 16))
    assert np.array_equal(rig.get(out), product(np.eye(96), packed))
    if rig.name == "triton":
        assert matrix.nbytes == 16 * (128 // 2 + 128 // packed.scheme.group)


@pytest.mark.parametrize(("dtype", "inputs"), [("float16", 512), ("float32", 200)])
def test_a_card_without_float8_widens_the_weights_and_leaves_the_activations(monkeypatch, dtype, inputs):
    monkeypatch.setattr(packed_products, "has_float8", lambda _: False)
    rig = Rig(("triton", dtype))
    packed, matrix = matrix_of(rig, "block_wise_fp8", 24, inputs)
    x = rig.values(3, inputs)
    rig.kernels.linear(rig.put(x), matrix, out := rig.poison(3, 24))
    rig.assert_close(rig.get(out), product(x, replace(packed, scheme=Scheme("float8", 128))))
    assert matrix.data.nbytes == packed.codes.size


@pytest.mark.parametrize("kind", [kind for kind in SETS if kind.id != "triton-float32"])
def test_a_stack_of_experts_whose_last_is_not_quantised(kind):
    rig = Rig(kind)
    packed, matrix = matrix_of(rig, "mxfp4", 24, 64, experts=2)
    plain = rig.values(1, 24, 64)
    matrix = replace(matrix, later=LaterExperts(2, rig.kernels.matrix(rig.put(plain))))
    groups = Groups(rig.ints(np.zeros(3)), rig.ints(np.zeros((3, 4))))
    rig.kernels.group(rig.ints([[1, 2], [0, 2]]), groups)
    x = rig.values(2, 64)
    rig.kernels.grouped_linear(rig.put(x), matrix, groups, out := rig.poison(2, 2, 24))
    routed = product(x, packed).reshape(2, 2, 24)[[0, 1], [1, 0]]
    rig.assert_close(rig.get(out), np.stack([routed, x @ plain[0].T], 1))


def test_large_tiles():
    rig = Rig(("triton", "float16"))
    (packed, matrix), x, out = matrix_of(rig, "wint4", 136, 512), rig.values(140, 512), rig.poison(140, 136)
    rig.kernels.packed.run(rig.put(x), matrix, None, out, Tile(128, 128, 256, 8, 2))
    assert_close(rig, "wint4", rig.get(out), product(x, packed))


@pytest.mark.slow
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("height", "warps"), [(128, 4), (128, 8)])
def test_float8_through_the_copy_engine_has_the_bits_of_small_tiles(height, warps, gated):
    rig = Rig(("triton", "float16"))
    if HAS_GPU and rig.backend.card().capability[0] != 9:
        pytest.skip("needs Hopper's copy engine")
    (_, matrix), x = matrix_of(rig, "block_wise_fp8", 192 * (1 + gated), 200), rig.put(rig.values(140, 200))
    found, expected = rig.poison(141, 192), rig.poison(140, 192)
    rig.kernels.packed.run(x, matrix, None, found[:140], Tile(height, 128, 128, warps, 3, "tma"))
    rig.kernels.packed.run(x, matrix, None, expected, Tile(64, 64, 128, 4, 3))
    assert np.array_equal(rig.get(found)[:140], rig.get(expected)) and np.isnan(rig.get(found)[140]).all()


@pytest.mark.parametrize("name", ["wint4", "block_wise_fp8"])
@pytest.mark.parametrize("processors", [66, 132])
def test_hoppers_tiles_keep_most_processors_busy_and_grow_with_the_step(name, processors):
    rig = Rig(("triton", "float16"))
    matrix = matrix_of(rig, name, 4096, 512)[1]
    card = Card("Hopper", (9, 0), processors, 0)
    areas = []
    for rows in 128, 256, 512, 2048:
        tile = packed_tiles.ranked(card, matrix, None, rig.backend.empty((rows, 4096), "float16"))[0]
        areas.append(tile.m * tile.n)
        assert rows * 4096 / areas[-1] > 0.9 * processors
    assert areas == sorted(areas) and areas[0] < areas[-1]


def hopper_rig(dtype):
    rig = Rig(("triton", dtype))
    if not has_hopper_kernels(rig.backend.card()):
        pytest.skip("needs Hopper")
    return rig


def varied_matrix(rig, name, outputs, inputs, experts=1):
    """In FP8, each row has scales of its own, or each band has, and each row a global scale."""
    if not name.startswith("fp8"):
        return matrix_of(rig, name, outputs, inputs, experts)[1]
    packed = matrix_of(rig, "block_wise_fp8", outputs, inputs, experts)[0]
    sharing = 64 if name == "fp8 in bands" else 1
    packed.scales[:] *= rig.random.uniform(0.5, 2, packed.scales[::sharing].shape).repeat(sharing, 0)
    if sharing > 1:
        packed = replace(packed, global_scales=rig.random.uniform(0.5, 2, len(packed)).astype(np.float32))
    return rig.kernels.packed_matrix(packed, experts, rig.backend.upload)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "inputs", "halves", "tokens", "breadth"),
    [
        ("wint4", "bfloat16", 1024, 2, 128, 128),
        ("wint4", "float16", 200, 1, 32, 192),
        ("wint8", "bfloat16", 512, 1, 64, 192),
        ("gptq4", "bfloat16", 1024, 1, 16, 128),
        ("gptq8", "float16", 1024, 2, 64, 64),
        ("gguf4", "bfloat16", 640, 2, 128, 64),
        ("gguf8", "bfloat16", 1024, 2, 32, 128),
        ("mxfp4", "float16", 1024, 1, 128, 128),
        ("nvfp4", "bfloat16", 1024, 2, 64, 128),
        ("fp8 in bands", "bfloat16", 1024, 2, 128, 256),
        ("fp8 in bands", "float16", 200, 1, 64, 64),
        ("fp8 by row", "bfloat16", 640, 1, 128, 128),
    ],
)
def test_hoppers_dense_tiles_have_the_bits_of_small_ones(name, dtype, inputs, halves, tokens, breadth):
    """Some tiles reach past each edge, and there are enough of them that a program takes several."""
    rig = hopper_rig(dtype)
    rows = 4100
    outputs = 1088 if name == "fp8 in bands" else 1096
    matrix = varied_matrix(rig, name, halves * outputs, inputs)
    x = rig.put(rig.values(rows, inputs))
    found = rig.poison(rows + 1, outputs)
    expected = rig.poison(rows, outputs)
    rig.kernels.packed.run(x, matrix, None, found[:rows], Tile(tokens, breadth, 128, 4, 3, "persistent"))
    rig.kernels.packed.run(x, matrix, None, expected, Tile(16, 64, 128, 4, 3))
    assert np.array_equal(rig.get(found)[:rows], rig.get(expected))
    assert np.isnan(rig.get(found)[rows]).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "inputs", "halves", "tokens", "breadth"),
    [
        ("mxfp4", 320, 2, 128, 192),
        ("mxfp4", 320, 1, 64, 192),
        ("wint4", 512, 2, 32, 128),
        ("wint8", 256, 1, 128, 128),
        ("fp8 in bands", 512, 1, 128, 256),
        ("fp8 by row", 320, 2, 64, 128),
    ],
)
def test_hoppers_grouped_tiles_have_the_bits_of_small_ones(name, inputs, halves, tokens, breadth):
    """Experts have from no rows to many tiles of them, and some slots are empty."""
    rig = hopper_rig("bfloat16")
    rows = 2000
    outputs = 1088
    matrix = varied_matrix(rig, name, halves * outputs, inputs, experts=7)
    firsts = rig.random.choice([0, 2, 3], rows, p=[0.9, 0.098, 0.002])
    seconds = rig.random.choice([4, 5, EMPTY], rows, p=[0.03, 0.57, 0.4])
    choices = np.stack([firsts, seconds], 1)
    groups = Groups(rig.ints(np.zeros(7)), rig.ints(np.zeros((7, rows))))
    rig.kernels.group(rig.ints(choices), groups)
    x = rig.put(rig.values(rows, inputs) if halves == 2 else rig.values(rows, 2, inputs))
    results = []
    for tile in Tile(tokens, breadth, 128, 4, 3, "persistent"), Tile(16, 64, 128, 4, 3):
        out = rig.poison(rows, 2, outputs)
        rig.kernels.packed.run(x, matrix, groups, out, tile, Gating(limit=7.0, alpha=1.702))
        results.append(rig.get(out))
    assert np.array_equal(*results, equal_nan=True)
    assert np.array_equal(np.isnan(results[0]).any(2), choices == EMPTY)


@pytest.mark.parametrize("by_row", [False, True])
def test_float8_scales_are_shared_only_by_rows_that_have_the_same(by_row):
    rig = Rig(("triton", "float16"))
    packed, x = quantize(rig.values(256, 256).astype(np.float32), SCHEMES["block_wise_fp8"]), rig.values(3, 256)
    packed.scales[128:] *= 4
    packed.scales[70] *= 1 + 15 * by_row
    matrix = rig.kernels.packed_matrix(packed, 1, rig.backend.upload)
    rig.kernels.linear(rig.put(x), matrix, out := rig.poison(3, 256))
    assert_close(rig, "block_wise_fp8", rig.get(out), product(x, packed))
    assert matrix.packing.scales.shape[1] == (256 if by_row else 4)


def test_float8_is_rounded_as_torch_rounds_it():
    exact = from_float8(np.arange(127, dtype=np.uint8))
    values = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, np.geomspace(1e-4, 448, 999)]).astype(np.float32)
    values = np.concatenate([values, -values[1:]])
    theirs = torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    assert round_run(values, ours := np.empty(len(values), np.uint8), True) == 1
    assert np.array_equal(to_float8(values), theirs) and np.array_equal(ours, theirs)
    assert np.array_equal(E4M3, from_float8(np.arange(256, dtype=np.uint8)), equal_nan=True)


def test_float4_is_rounded_to_the_nearest_and_a_tie_to_the_even_code():
    assert to_float4(E2M1.astype(np.float32)).tolist() == list(range(16))
    ties = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert to_float4(ties).tolist() == [0, 2, 2, 4, 4, 6, 6]
    assert to_float4(np.concatenate([ties * 0.99, -ties * 1.01, [7.9]])).tolist() == [*range(7), *range(9, 16), 7]


@pytest.mark.parametrize(
    ("name", "error"),
    [("wint8", 0.01), ("block_wise_fp8", 0.03), ("wint4", 0.11), ("w4a8", 0.11), ("wint2", 0.34), ("mxfp4", 0.12)],
)
def test_rounding_loses_no_more_than_its_bits_must(name, error):
    weight = np.random.default_rng(0).normal(0, 0.02, (150, 384)).astype(np.float32)
    weight[7] = 0
    found = values_of(quantize(weight, SCHEMES[name]))
    found = (found.reshape(-1, 128) @ HADAMARD).reshape(weight.shape) if SCHEMES[name].rotated else found
    assert np.linalg.norm(found - weight) < error * np.linalg.norm(weight) and np.abs(found[7]).max() < 1e-20


@pytest.mark.parametrize("scheme", [SCHEMES["wint4"], QUADS])
def test_calibration_spares_the_inputs_that_matter(scheme):
    random = np.random.default_rng(0)
    weight, importance = random.normal(0, 0.02, (64, 256)).astype(np.float32), random.lognormal(0, 2, 256)
    blind, told = (
        ((values_of(quantize(weight, scheme, i)) - weight) ** 2 @ importance).sum() for i in (None, importance)
    )
    assert told < 0.9 * blind


class QuantisedCache:
    """Keys and values go in through `rope_store`, unturned, into blocks that hold the bits of NaN."""

    def __init__(self, rig, length):
        self.rig, d = rig, rig.dimensions
        self.heads = rig.values(length, d.heads + 2 * d.kv_heads, d.head_size)
        self.heads[:, -d.kv_heads :] *= 2.0 ** rig.random.integers(-3, 3, (length, d.kv_heads, 1))
        self.table = rig.random.permutation(-(-length // d.block_size))
        poison = np.full((len(self.table), *d.block_shape), 255, np.uint8)
        self.cache = (stored := rig.backend.upload(poison)).view(stored.shape, d.kv_dtype)
        self.still = rig.backend.upload(np.tile(np.repeat(np.float32([1, 0]), d.head_size // 2), (length, 1)))

    def attend(self, start, count):
        rig, batch = self.rig, self.rig.batch([(start, count, self.table)])
        qkv = rig.put(self.heads[start : start + count].reshape(count, -1))
        rig.kernels.rope_store(qkv, None, 0.0, self.still, batch, self.cache)
        rig.kernels.attention(qkv, self.cache, batch, out := rig.poison(count, 6 * rig.dimensions.head_size))
        return rig.get(out)


@pytest.mark.parametrize("kind", SETS)
@pytest.mark.parametrize("codes", ["int8", "float8"])
@pytest.mark.parametrize(("head_size", "block_size"), [(32, 16), (16, 32)])
def test_attention_over_a_quantised_cache(kind, codes, head_size, block_size):
    rig = Rig(kind, segment=32, kv_codes=codes, head_size=head_size, block_size=block_size)
    if rig.name == "triton":
        rig.kernels.paged.keys = 16  # as a small card takes a block in parts
    stored = QuantisedCache(rig, 42)
    found = np.concatenate([stored.attend(*chunk) for chunk in ((0, 21), (21, 20), (41, 1))])
    q, (k, v) = stored.heads[:, :6], np.split(np.repeat(rounded(stored.heads[:, 6:], codes), 3, 1), 2, 1)
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(head_size)) * np.tri(42)
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(42, -1)
    assert_close(rig, "w8a8" if codes == "int8" else "block_wise_fp8", found, expected)


@pytest.mark.parametrize("kind", [kind for kind in EXACT_SETS if kind in SETS])
@pytest.mark.parametrize("codes", ["int8", "float8"])
@pytest.mark.parametrize("head_size", [16, 128])
def test_a_quantised_cache_gives_the_same_bits_prefilled_and_decoded(kind, codes, head_size):
    sizes = {"head_size": head_size, "block_size": 32 if kind == ("triton", "float32") else 64}
    stored = QuantisedCache(Rig(kind, kv_codes=codes, max_rows=1024, max_length=1024, **sizes), 600)
    whole = stored.attend(0, 600)
    for start, count in ((0, 1), (63, 1), (512, 1), (599, 1), (333, 200)):
        assert np.array_equal(stored.attend(start, count), whole[start : start + count])
