import numpy as np
import pytest
from rig import ALL_SETS, EXACT_SETS, Rig

from batonserve.kernels.experts import EMPTY, SWIGLU, Gating, GroupLimit, Groups, Routing

every_set = pytest.mark.parametrize("kind", ALL_SETS)


def floats(rig, array):
    return rig.backend.upload(np.asarray(array, np.float32))


def route(rig, logits, rule, bias=None, positions=None, scales=None):
    choices, weights = (rig.backend.zeros((len(logits), rule.slots), dtype) for dtype in ("int32", "float32"))
    given = None if bias is None else floats(rig, bias), None if positions is None else rig.ints(positions)
    rig.kernels.route(
        floats(rig, logits), *given, rule, choices, weights, None if scales is None else floats(rig, scales)
    )
    return rig.backend.download(choices), rig.backend.download(weights)


def through_experts(rig, x, matrices, choices, first=0, stride=1, gated=False, bias=None, gating=SWIGLU):
    count, matrix = (
        len(matrices),
        rig.kernels.matrix(rig.put(matrices), None if bias is None else rig.put(bias.ravel())),
    )
    groups = Groups(rig.ints(np.full(count, 9)), rig.ints(np.zeros((count, len(choices) + 3))), first, stride)
    out = rig.poison(*choices.shape, matrix.outputs // (1 + gated))
    rig.kernels.group(rig.ints(choices), groups)
    rig.backend.record().synchronize()
    rig.kernels.grouped_linear(rig.put(x), matrix, groups, out, gating)
    return rig.get(out)


def choose(rig, rows, experts, top_k):
    return np.argsort(rig.random.random((rows, experts)))[:, :top_k]


@every_set
@pytest.mark.parametrize("rule", [Routing(11, 3, None), Routing(16, 5, 1e-12, shared=2), Routing(3, 3, 2.0)], ids=str)
def test_routing(kind, rule):
    rig, k = Rig(kind), rule.top_k
    terms, bias = rig.values(4, 2, rule.experts), rig.values(rule.experts, scale=0.1)
    shares = np.exp(terms.sum(1)) / np.exp(terms.sum(1)).sum(1, keepdims=True)
    best = np.argsort(-(shares + bias))[:, :k]
    kept = np.take_along_axis(shares, best, 1)
    kept /= 1 if rule.floor is None else np.maximum(kept.sum(1, keepdims=True), rule.floor)
    choices, weights = route(rig, terms.reshape(4, -1), rule, bias, [5, 0, 9, -1])
    assert np.array_equal(choices[:3, :k], best[:3]) and (choices[3] == EMPTY).all()
    assert (choices[:3, k:] == rule.experts + np.arange(rule.shared)).all() and (weights[:, k:] == 1).all()
    np.testing.assert_allclose(weights[:, :k], kept, rtol=1e-5)


@every_set
@pytest.mark.parametrize("judged_by", [1, 2])
def test_sigmoid_routing_from_the_best_groups(kind, judged_by):
    rig = Rig(kind)
    logits, bias, scales = rig.values(9, 15), rig.values(15, scale=0.2), rig.values(15)
    shares = 1 / (1 + np.exp(-logits))
    merits = np.sort((shares + bias).reshape(9, 3, 5))[..., -judged_by:].sum(-1)
    allowed = np.repeat(merits > merits.min(1, keepdims=True), 5, 1)
    best = np.argsort(np.where(allowed, -(shares + bias), np.inf))[:, :4]
    kept = np.take_along_axis(shares, best, 1)
    rule = Routing(15, 4, 1e-20, shared=1, sigmoid=True, limit=GroupLimit(3, 2, judged_by))
    choices, weights = route(rig, logits, rule, bias, scales=scales)
    assert np.array_equal(choices[:, :4], best) and (weights[:, 4] == 1).all()
    np.testing.assert_allclose(weights[:, :4], kept / kept.sum(1, keepdims=True) * scales[best], rtol=1e-5)


@every_set
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", [Routing(6, 3, 0.0), Routing(6, 3, 0.0, sigmoid=True, limit=GroupLimit(3, 2, 2))])
def test_ties_and_nan_still_give_distinct_experts(kind, rule):
    choices, _ = route(Rig(kind), [[1.0] * 6, [np.nan] * 6, [0, np.inf, 0, 0, 0, 0]], rule)
    assert choices[0].tolist() == [0, 1, 2] and all(len({*row} & {*range(6)}) == 3 for row in choices.tolist())


@every_set
def test_biased_experts_with_a_clamped_swiglu(kind):
    rig = Rig(kind)
    x, matrices, bias = rig.values(5, 72), rig.values(4, 40, 72, scale=0.2), rig.values(4, 40)
    choices = choose(rig, 5, 4, 2)
    gate, up = np.split((matrices[choices] @ x[:, None, :, None])[..., 0] + bias[choices], 2, -1)
    gate = np.minimum(gate, 1.5)
    expected = gate / (1 + np.exp(-1.702 * gate)) * (np.clip(up, -1.5, 1.5) + 1)
    found = through_experts(rig, x, matrices, choices, gated=True, bias=bias, gating=Gating(limit=1.5, alpha=1.702))
    rig.assert_close(found, expected)


@every_set
@pytest.mark.parametrize(("rows", "first", "stride"), [(1, 0, 1), (37, 0, 1), (9, 1, 2)])
def test_grouped_products_skip_empty_slots_and_others_experts(kind, rows, first, stride):
    rig = Rig(kind)
    matrices, choices = rig.values(4, 40, 72, scale=0.1), choose(rig, rows, 4, 3)
    choices[0, 1] = EMPTY
    ours = (choices != EMPTY) & (choices % stride == first)
    for x, gated in ((rig.values(rows, 72), True), (rig.values(rows, 3, 72), False)):
        expected = (matrices[choices] @ x.reshape(rows, -1, 72, 1))[..., 0]
        if gated:
            expected = expected[..., :20] / (1 + np.exp(-expected[..., :20])) * expected[..., 20:]
        found = through_experts(rig, x, matrices[first::stride], choices, first, stride, gated)
        rig.assert_close(found[ours], expected[ours])
        assert np.isnan(found[~ours]).all()


@pytest.mark.parametrize("kind", EXACT_SETS)
@pytest.mark.parametrize("gated", [True, False])
def test_a_slot_has_the_same_bits_among_any_rows(kind, gated):
    rig = Rig(kind)
    x = rig.values(1024, *[] if gated else [2], 512)
    matrices = rig.values(8, 384, 512, scale=0.05)
    choices = choose(rig, 1024, 7, 2)
    options = {"gated": gated, "bias": rig.values(8, 384)}
    whole = through_experts(rig, x, matrices, choices, **options)
    for rows in (1, 2, 7, 17, 64, 300):
        assert np.array_equal(through_experts(rig, x[-rows:], matrices, choices[-rows:], **options), whole[-rows:])


@every_set
@pytest.mark.parametrize("rows", [1, 3])
def test_routing_lists_the_slots_of_a_ranks_experts(kind, rows):
    rig = Rig(kind)
    rule = Routing(11, 4, None, shared=2)
    groups = Groups(rig.ints(np.full(6, 9)), rig.ints(np.zeros((6, 4))), first=1, stride=2)
    choices, weights = (rig.backend.zeros((rows, rule.slots), dtype) for dtype in ("int32", "float32"))
    rig.kernels.route(floats(rig, rig.values(rows, 11)), None, None, rule, choices, weights, None, groups)
    choices, counts, order = map(rig.backend.download, (choices, groups.counts, groups.order))
    for index in range(6):
        assert order[index, : counts[index]].tolist() == np.flatnonzero(choices == 1 + 2 * index).tolist()


@every_set
@pytest.mark.parametrize("owners", [1, 3])
def test_combining_takes_each_slot_from_its_owner(kind, owners):
    rig = Rig(kind)
    results, weights, choices = rig.values(4, 5, 600), rig.values(4, 5), choose(rig, 4, 9, 5)
    choices[1, 2] = choices[3] = EMPTY
    parts = np.where((choices % owners == np.arange(owners)[:, None, None])[..., None], results, np.nan)
    parts[:, choices == EMPTY], out = np.nan, rig.poison(4, 600)
    rig.kernels.combine(rig.put(parts), rig.ints(choices), floats(rig, np.where(choices < 0, np.nan, weights)), out)
    rig.assert_close(rig.get(out), np.einsum("rs,rsw->rw", weights * (choices != EMPTY), results))


@every_set
@pytest.mark.parametrize(("codes", "width"), [(None, 1), ("int8", 2)])
def test_choices_are_stored_at_their_tokens_places(kind, codes, width):
    rig = Rig(kind, kv_codes=codes)
    cache = rig.backend.zeros((3, *rig.dimensions.block_shape), rig.dimensions.kv_dtype)
    choices = 1 + choose(rig, 6, 256**width - 1, 4)
    expected = rig.backend.download(cache).view(np.uint8)
    rig.kernels.store_choices(
        rig.ints(choices), 3, rig.batch([(14, 4, [2, 1])], 2), cache, expected.shape[-1] + 9, width
    )
    expected[[2, 2, 1, 1], 1, :, [14, 15, 0, 1], 9 : 9 + 3 * width] = (
        choices[:4, None, :3].astype(f"<u{width}").view(np.uint8)
    )
    assert np.array_equal(rig.backend.download(cache).view(np.uint8), expected)


@every_set
def test_joining_columns(kind):
    rig = Rig(kind)
    parts, out = rig.values(3, 5, 400), rig.poison(5, 1198)
    rig.kernels.join_columns(rig.put(parts), out)
    assert np.array_equal(rig.get(out), np.hstack(list(parts))[:, :1198])
