import numpy as np
import pytest
from rig import ALL_SETS, EXACT_SETS, Rig

from batonserve.kernels.batch import Turns
from batonserve.kernels.draws import RESULT_WORDS
from batonserve.kernels.gpu.blocks import BlockCopier
from batonserve.kernels.interface import UpdateNorm

every_set = pytest.mark.parametrize("kind", ALL_SETS)


def rms_norm(x, gain):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain


def swiglu(gate_up):
    gate, up = np.split(gate_up, 2, axis=1)
    return gate / (1 + np.exp(-gate)) * up


def geglu(gate_up):
    gate, up = np.split(gate_up, 2, axis=1)
    return gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up


def product(rig, x, weight):
    out = rig.poison(len(x), weight.outputs)
    rig.kernels.linear(rig.put(x), weight, out)
    return rig.get(out)


def gated_product(rig, x, weight, gelu=False):
    out = rig.poison(len(x), weight.outputs // 2)
    rig.kernels.gated_linear(rig.put(x), weight, rig.poison(len(x), weight.outputs), out, gelu)
    return rig.get(out)


@every_set
@pytest.mark.parametrize(("rows", "biased"), [(1, False), (9, True), (131, False)])
def test_linear(kind, rows, biased):
    rig = Rig(kind)
    x, weight, bias = rig.values(rows, 200), rig.values(150, 200, scale=0.1), rig.values(150) * biased
    matrix = rig.kernels.matrix(rig.put(weight), rig.put(bias) if biased else None)
    rig.assert_close(product(rig, x, matrix), x @ weight.T + bias)
    rig.assert_close(gated_product(rig, x, matrix), swiglu(x @ weight.T + bias))
    rig.assert_close(gated_product(rig, x, matrix, gelu=True), geglu(x @ weight.T + bias))


@pytest.mark.parametrize("kind", EXACT_SETS)
@pytest.mark.parametrize("gelu", [False, True])
def test_a_row_of_a_product_has_the_same_bits_among_any_rows(kind, gelu):
    rig = Rig(kind)
    outputs, inputs = (2048, 4096) if rig.name == "triton" else (96, 333)
    x, matrix = rig.values(1024, inputs), rig.kernels.matrix(rig.put(rig.values(outputs, inputs, scale=0.03)))
    whole, unfused = product(rig, x, matrix), rig.poison(1024, outputs // 2)
    rig.kernels.swiglu(rig.put(whole), unfused, gelu)
    for rows in (1, 2, 3, 7, 16, 17, 64, 65, 128, 256, 1000):
        assert np.array_equal(product(rig, x[-rows:], matrix), whole[-rows:]), rows
        assert np.array_equal(gated_product(rig, x[-rows:], matrix, gelu), rig.get(unfused)[-rows:]), rows


@every_set
@pytest.mark.parametrize("adding", [False, True])
def test_add_norm(kind, adding):
    rig = Rig(kind)
    x, update, gain = rig.values(3, 200), rig.values(3, 200) * adding, rig.values(200)
    residual, out = rig.put(x), rig.poison(3, 200)
    rig.kernels.add_norm(residual, rig.put(update) if adding else None, rig.put(gain), 1e-5, out)
    rig.assert_close(rig.get(residual), x + update)
    rig.assert_close(rig.get(out), rms_norm(x + update, gain))


@every_set
@pytest.mark.parametrize("centred", [False, True])
def test_add_norm_normalises_the_update_as_a_call_of_its_own_would(kind, centred):
    rig = Rig(kind)
    x, update, gain, update_gain = rig.values(3, 200), rig.values(3, 200) + 1, *map(rig.put, rig.values(2, 200))
    residual, normalised, out = rig.put(x), rig.put(update), rig.poison(3, 200)
    rig.kernels.add_norm(normalised, None, update_gain, 1e-2, normalised, centred=centred)
    rig.kernels.add_norm(residual, normalised, gain, 1e-5, out, 0.25)

    fused_residual, fused_out = rig.put(x), rig.poison(3, 200)
    norm = UpdateNorm(update_gain, 1e-2, centred)
    rig.kernels.add_norm(fused_residual, rig.put(update), gain, 1e-5, fused_out, 0.25, update_norm=norm)
    assert np.array_equal(rig.get(fused_residual), rig.get(residual))
    assert np.array_equal(rig.get(fused_out), rig.get(out))


@every_set
def test_swiglu(kind):
    rig = Rig(kind)
    gate_up, out = rig.values(3, 2 * 2100, scale=4), rig.poison(3, 2100)
    rig.kernels.swiglu(rig.put(gate_up), out)
    rig.assert_close(rig.get(out), swiglu(gate_up))


@every_set
def test_layer_norm_gelu_cap_and_overlay(kind):
    rig = Rig(kind)
    x, gain, out = rig.values(3, 200, scale=3) + 2, rig.values(200), rig.poison(3, 200)
    x = rig.get(rig.put(x))
    rig.kernels.add_norm(rig.put(x), None, rig.backend.upload(gain.astype(np.float32)), 1e-5, out, centred=True)
    rig.assert_close(rig.get(out), rms_norm(x - x.mean(1, keepdims=True), gain))

    rig.kernels.swiglu(rig.put(x), gated := rig.poison(3, 100), gelu=True)
    rig.assert_close(rig.get(gated), geglu(x))

    rig.kernels.cap(capped := rig.put(x * [[1], [64], [-64]]), 3.0)
    rig.assert_close(rig.get(capped), 3 * np.tanh(x * [[1], [64], [-64]] / 3))

    rig.kernels.overlay(rig.put(2 * x), rig.ints([2, -1, 0]), out := rig.put(x))
    assert np.array_equal(rig.get(out), [2 * x[2], x[1], 2 * x[0]])


@every_set
def test_squared_relu_and_the_sigmoid_gate(kind):
    rig = Rig(kind)
    x, gates = rig.values(3, 100), rig.values(3, 170, scale=4)
    rig.kernels.squared_relu(squared := rig.put(x))
    rig.assert_close(rig.get(squared), np.maximum(x, 0) ** 2)

    rig.kernels.sigmoid_gate(gated := rig.put(x), rig.put(gates), 50)
    rig.assert_close(rig.get(gated), x / (1 + np.exp(-gates[:, 50:150])))

    rig.kernels.squared_relu(spoilt := rig.poison(1, 100))
    assert np.isnan(rig.get(spoilt)).all()


@every_set
def test_heads_between_q_and_k_are_left_alone(kind):
    rig = Rig(kind)
    heads, gates, gains = rig.values(4, 10, 32), rig.values(4, 6, 32), rig.put(rig.values(2, 32))
    rotations = rig.backend.upload(rig.values(64, 32).astype(np.float32))
    batch = rig.batch([(0, 1, [3]), (0, 3, [2])])

    def attend(rows):
        qkv, cache, out = rig.put(rows.reshape(4, -1)), rig.poison(4, 2, 2, 16, 32), rig.poison(4, 6 * 32)
        rig.kernels.rope_store(qkv, gains, 1e-5, rotations, batch, cache)
        rig.kernels.attention(qkv, cache, batch, out)
        return rig.get(qkv).reshape(rows.shape), rig.get(out)

    rotated, attended = attend(np.concatenate([heads[:, :6], gates, heads[:, 6:]], axis=1))
    assert np.array_equal(rotated[:, 6:12], gates)
    assert np.array_equal(attended, attend(heads)[1])


@every_set
@pytest.mark.parametrize("normed", [False, True])
def test_rope_turns_q_in_place_and_writes_only_its_slots(kind, normed):
    """The normed case also has three axes."""
    rig = Rig(kind)
    heads, gains = rig.values(5, 10, 32), rig.values(2, 32)
    angles = rig.random.uniform(0, 6, (64, 16))
    rotations = rig.backend.upload(np.concatenate([np.cos(angles), np.sin(angles)], 1).astype(np.float32))
    batch = rig.batch([(40, 1, [0, 0, 3]), (14, 3, [2, 1])], padding=1)
    qkv, cache = rig.put(heads.reshape(5, -1)), rig.poison(4, 2, 2, 16, 32)
    places, axes = rig.random.integers(64, size=(3, 8)), rig.random.integers(3, size=16)
    turns = Turns(rig.ints(places), rig.ints(axes)) if normed else None
    rig.kernels.rope_store(qkv, rig.put(gains) if normed else None, 1e-5, rotations, batch, cache, turns)
    angles = np.take_along_axis(angles, places[axes, :4].T, 0) if normed else angles[[40, 14, 15, 16]]

    turning = rms_norm(heads[:4, :8], np.repeat(gains, [6, 2], 0)) if normed else heads[:4, :8]
    turned = (turning[..., :16] + 1j * turning[..., 16:]) * np.exp(1j * angles[:, None])
    turned = np.concatenate([turned.real, turned.imag], -1)
    rig.assert_close(rig.get(qkv).reshape(heads.shape)[:4, :6], turned[:, :6])
    slots = rig.get(cache)[[3, 2, 2, 1], :, :, [8, 14, 15, 0]]
    rig.assert_close(slots[:, 0], turned[:, 6:])
    assert np.array_equal(slots[:, 1], heads[:4, 8:])
    assert np.isfinite(rig.get(cache)).sum() == slots.size


@every_set
def test_embed_takes_ids_and_the_last_steps_results(kind):
    rig = Rig(kind)
    table, results, out = rig.values(100, 40), np.zeros((8, RESULT_WORDS)), rig.poison(3, 40)
    results[2, 0] = 77
    batch = rig.batch([(0, 3, [0])], tokens=[99, -3, 0])
    rig.kernels.embed(batch, rig.ints(results), rig.kernels.matrix(rig.put(table)), out)
    assert np.array_equal(rig.get(out), table[[99, 77, 0]])
    rig.kernels.gather(rig.put(table), rig.ints([5, 5, 1]), out)
    assert np.array_equal(rig.get(out), table[[5, 5, 1]])


def test_copy_blocks_of_some_layers():
    rig = Rig(("triton", "float32"))
    source, before = rig.random.integers(-(2**31), 2**31, (3, 5, 4100)), np.zeros((3, 3, 4100), np.int32)
    target = rig.ints(before)
    BlockCopier(rig.backend).copy(target[1:], rig.ints(source)[1:], rig.ints([[2, 4], [0, 1]]))
    before[1:, [2, 0]] = source[1:, [4, 1]]
    assert np.array_equal(rig.backend.download(target), before)


@every_set
def test_normal_values_follow_their_key(kind):
    rig = Rig(kind)
    first, again, other = (rig.get(rig.kernels.normal((200, 200), key, 0.02)) for key in (2**32 - 1, 2**32 - 1, 1))
    assert np.array_equal(first, again)
    assert abs(first.mean()) < 5e-4 and abs(first.std() - 0.02) < 5e-4
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02
