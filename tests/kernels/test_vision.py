import math

import numpy as np
import pytest
from rig import ALL_SETS, EXACT_SETS, Rig

from batonserve.kernels.vision_sets import vision_kernels

GELUS = {
    "erf": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "quick": lambda x: x / (1 + np.exp(-1.702 * x)),
}


@pytest.fixture(scope="module", params=ALL_SETS)
def rig(request):
    return Rig(request.param)


def attend(rig, qkv, heads, first, rows):
    out = rig.poison(rows + 1, qkv.shape[1] // 3)
    padded = rig.put(np.vstack([qkv, qkv[:3] * np.nan]))
    vision_kernels(rig.kernels).attention(padded[: len(qkv)], first, heads, out[:rows])
    assert np.isnan(rig.get(out)[rows]).all()
    return rig.get(out)[:rows]


def test_each_channel_has_its_own_shades(rig):
    patches, shades, out = rig.random.integers(256, size=(5, 3, 196)), rig.values(3, 256), rig.poison(5, 588)
    vision_kernels(rig.kernels).shade(rig.backend.upload(patches.astype(np.uint8).reshape(5, -1)), rig.put(shades), out)
    assert np.array_equal(rig.get(out), np.hstack([shades[channel][patches[:, channel]] for channel in range(3)]))


@pytest.mark.parametrize("terms", [1, 4])
def test_rows_of_a_table_are_added_by_weight(rig, terms):
    table, before = rig.values(7, 1100), rig.values(3, 1100)
    indices = rig.random.integers(7, size=(3, terms), dtype=np.int32)
    indices[1] = -1
    weights = rig.random.random((3, terms), np.float32) if terms > 1 else np.ones((3, 1))
    out, upload = rig.put(before), rig.backend.upload
    vision_kernels(rig.kernels).add_rows(rig.put(table), upload(indices), upload(weights) if terms > 1 else None, out)
    rig.assert_close(rig.get(out)[::2], (before + np.einsum("rt,rtc->rc", weights, table[indices]))[::2])
    assert np.array_equal(rig.get(out)[1], before[1])


@pytest.mark.parametrize("updated", [False, True])
def test_layer_norm(rig, updated):
    x, update, gain, bias = rig.values(3, 75), rig.values(3, 75), rig.values(75), rig.values(75)
    residual, out = rig.put(x + 2), rig.put(update)
    total = rig.get(residual) + update * updated
    vision_kernels(rig.kernels).layer_norm(residual, out if updated else None, rig.put(gain), rig.put(bias), 0.1, out)
    rig.assert_close(rig.get(residual), total)
    centred = total - total.mean(1, keepdims=True)
    rig.assert_close(rig.get(out), centred / np.sqrt(total.var(1, keepdims=True) + 0.1) * gain + bias)


@pytest.mark.parametrize("kind", GELUS)
def test_gelu(rig, kind):
    x = rig.values(2, 1100, scale=2)
    x[0, :2] = -64, 64
    vision_kernels(rig.kernels).activate(ours := rig.put(x), kind)
    rig.assert_close(rig.get(ours), GELUS[kind](x))


def test_rotation_leaves_the_values_alone(rig):
    qkv, angles = rig.values(4, 9, 80), rig.random.uniform(0, 7, (4, 40))
    rotations = rig.backend.upload(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32))
    vision_kernels(rig.kernels).rotate(ours := rig.put(qkv.reshape(4, -1)), rotations, 3)
    turned = (qkv[:, :6, :40] + 1j * qkv[:, :6, 40:]) * np.exp(1j * angles)[:, None]
    found = rig.get(ours).reshape(qkv.shape)
    rig.assert_close(found[:, :6], np.concatenate([turned.real, turned.imag], 2))
    assert np.array_equal(found[:, 6:], qkv[:, 6:])


@pytest.mark.parametrize(("size", "count", "first", "rows"), [(64, 4, 0, 4), (72, 100, 30, 70), (80, 200, 7, 17)])
def test_attention_sees_every_row(rig, size, count, first, rows):
    qkv = rig.values(count, 3, 2, size, scale=2)
    scores = np.einsum("qhd,khd->hqk", qkv[first : first + rows, 0], qkv[:, 1]) / size**0.5
    weights = np.exp(scores) / np.exp(scores).sum(2, keepdims=True)
    expected = np.einsum("hqk,khd->qhd", weights, qkv[:, 2]).reshape(rows, -1)
    rig.assert_close(attend(rig, qkv.reshape(count, -1), 2, first, rows), expected)


@pytest.mark.parametrize("kind", EXACT_SETS)
def test_attention_gives_the_same_bits_in_any_pieces(kind):
    rig = Rig(kind)
    qkv = rig.values(210, 3 * 3 * 72)
    pieces = [attend(rig, qkv, 3, first, rows) for first, rows in ((0, 1), (1, 70), (71, 139))]
    assert np.array_equal(np.vstack(pieces), attend(rig, qkv, 3, 0, 210))
