import numpy as np
import pytest
from rig import ALL_SETS, ON_GPU, Rig

from batonserve.kernels import draws, scores
from batonserve.kernels.edits import Edits

VOCABULARY = 9001
OPTIONS = [  # temperature, top_k, top_p, min_p
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.7, 40, 1.0, 0.0),
    (1.5, 0, 0.3, 0.0),
    (2.0, 0, 1.0, 0.2),
    (1.3, 300, 0.5, 0.01),
    (3.0, 1, 1.0, 0.0),
    (1.0, 0, 1e-9, 0.0),
]


def mix(x):
    x = np.array(x, np.uint64) & 0xFFFFFFFF
    x = (x ^ x >> 16) * draws.MIX_FIRST & 0xFFFFFFFF
    x = (x ^ x >> 13) * draws.MIX_SECOND & 0xFFFFFFFF
    return x ^ x >> 16


def kept(logits, temperature, top_k, top_p, min_p):
    """The probabilities that the filters leave, found by sorting."""
    weights = np.exp((logits - logits.max()) / temperature)
    weights[weights < np.sort(weights)[-top_k]] = 0
    descending = np.sort(weights)[::-1]
    before = np.cumsum(descending) - descending
    weights[(weights < descending[before < top_p * weights.sum()].min()) | (weights < min_p)] = 0
    return weights / weights.sum()


def formula(logits, seed, position, options):
    if options[0] == 0:
        return logits.argmax()
    low, high = np.frombuffer(draws.noise_key(seed), np.uint32).astype(np.uint64)
    first = mix(low + mix(position))
    uniform = (mix(mix(np.arange(len(logits), dtype=np.uint64) + first) ^ mix(high ^ first)) + 0.5) / 2**32
    return (kept(logits, *options) / -np.log1p(-uniform)).argmax()


def sample(rig, logits, rows, logprobs=None):
    """`rows` has (seed, position, options)."""
    layout = rig.kernels.layout
    words = np.zeros(layout.words, np.int32)
    packed = [draws.pack_draw(draws.noise_key(seed), *options, logprobs) for seed, _, options in rows]
    layout.pack_draws(words, len(rows), packed, np.zeros(len(rows)), np.array([row[1] for row in rows]))
    results = rig.backend.zeros((len(rows), draws.RESULT_WORDS), "int32")
    rig.kernels.sample(rig.put(logits), layout.draws(rig.backend.upload(words), len(rows)), results)
    return rig.backend.download(results)


@pytest.mark.parametrize("kind", ALL_SETS)
def test_draws_match_the_sorted_formula(kind):
    rig = Rig(kind, vocabulary=VOCABULARY, max_seqs=32)
    rows = [(seed, 17 * seed, options) for seed, options in enumerate(OPTIONS * 3)]
    logits = rig.values(len(rows), VOCABULARY, scale=2)
    logits[8:16] = -np.abs(logits[8:16])
    expected = [formula(x, *row) for x, row in zip(logits, rows, strict=True)]
    assert sample(rig, logits, rows)[:, draws.TOKEN].tolist() == expected


@pytest.mark.parametrize("kind", ALL_SETS)
def test_logprobs_are_those_of_the_raw_logits_and_ties_go_to_the_lower_id(kind):
    rig = Rig(kind, vocabulary=VOCABULARY)
    logits = rig.values(2, VOCABULARY, scale=2)
    logits[:, [8500, 4100, 4200]] = 12
    results = sample(rig, logits, [(0, 5, OPTIONS[0]), (1, 5, OPTIONS[2])], logprobs=20)
    assert results[0, draws.TOKEN] == 4100
    for x, words, reals in zip(logits, results, results.view(np.float32), strict=True):
        expected, order = x - np.log(np.exp(x).sum()), np.argsort(-x, kind="stable")[:20]
        assert words[draws.TOP_TOKENS : draws.TOP_LOGPROBS].tolist() == order.tolist()
        np.testing.assert_allclose(reals[draws.TOP_LOGPROBS : draws.NOT_FINITE], expected[order], atol=1e-5)
        np.testing.assert_allclose(reals[draws.LOGPROB], expected[words[draws.TOKEN]], atol=1e-5)


@pytest.mark.parametrize("kind", ALL_SETS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("broken", [np.nan, np.inf, -np.inf])
def test_broken_logits_still_give_a_token_of_the_vocabulary(kind, broken):
    rig = Rig(kind, max_seqs=16)
    logits = rig.values(16, 100)
    logits[:8], logits[8:, ::3] = broken, broken
    results = sample(rig, logits, [(0, 0, options) for options in OPTIONS * 2], logprobs=2)
    tokens = results[:, [draws.TOKEN, draws.TOP_TOKENS, draws.TOP_TOKENS + 1]]
    assert ((tokens >= 0) & (tokens < 100)).all()
    assert results[:, draws.NOT_FINITE].all()


@pytest.mark.parametrize("kind", ALL_SETS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_one_logit_that_is_not_finite_marks_its_row_alone(kind):
    rig = Rig(kind, vocabulary=VOCABULARY)
    logits = rig.values(6, VOCABULARY)
    logits[0, 0] = np.nan
    logits[2, 5000] = np.inf
    logits[3, -1] = np.nan
    results = sample(rig, logits, [(0, 0, options) for options in OPTIONS[:2] * 3])
    assert results[:, draws.NOT_FINITE].tolist() == [1, 0, 1, 1, 0, 0]


@pytest.mark.parametrize("kind", ALL_SETS)
def test_given_tokens_are_scored_and_ranked(kind):
    rig, given = Rig(kind, vocabulary=VOCABULARY), [0, 4100, 9000, 4200]
    logits, layout = rig.values(4, VOCABULARY, scale=2), rig.kernels.layout
    logits[:, [8500, 4100, 4200]] = 3
    words, results = np.zeros(layout.words, np.int32), np.zeros((6, draws.RESULT_WORDS), np.int32)
    results[5, draws.TOKEN] = given[3]
    packed = [*(draws.pack_given(1 + token, 0) for token in given[:3]), draws.pack_given(-1 - 5, 0)]
    layout.pack_draws(words, 4, packed, np.zeros(4), np.zeros(4))
    rig.kernels.sample(rig.put(logits), layout.draws(rig.ints(words), 4), out := rig.ints(results))
    for x, token, found in zip(logits, given, rig.backend.download(out), strict=False):
        assert found[[draws.TOKEN, draws.RANK]].tolist() == [
            token,
            1 + list(np.argsort(-x, kind="stable")).index(token),
        ]
        np.testing.assert_allclose(found.view(np.float32)[draws.LOGPROB], x[token] - np.log(np.exp(x).sum()), atol=1e-5)


@pytest.mark.parametrize("kind", ALL_SETS)
def test_scores_are_those_of_the_distribution_that_is_drawn_from(kind):
    vocabulary = 4200
    rig = Rig(kind, vocabulary=vocabulary)
    layout = rig.kernels.layout
    logits = rig.values(len(OPTIONS), vocabulary, scale=2)
    logits[0, 3:] = -np.inf
    logits[3] = -np.abs(logits[3])
    words = np.zeros(layout.words, np.int32)
    packed = [draws.pack_draw(draws.noise_key(seed), *options, None) for seed, options in enumerate(OPTIONS)]
    layout.pack_draws(words, len(packed), packed, np.zeros(len(packed)), np.zeros(len(packed)))
    drawn = rig.put(logits), layout.draws(rig.ints(words), len(packed)), rig.ints(np.zeros((8, draws.RESULT_WORDS)))
    rig.kernels.sample(*drawn)
    requests = [*((row, 5, True, True) for row in range(len(OPTIONS))), (4, 5, True, False), (6, 5, False, False)]
    assert len(requests[0]) == scores.SCORE_WORDS
    out = rig.ints(np.zeros((len(requests), draws.RESULT_WORDS)))
    rig.kernels.score(*drawn, rig.ints(requests), out)

    tokens = rig.backend.download(drawn[2])[:, draws.TOKEN]
    for (row, count, processed, normalized), found in zip(requests, rig.backend.download(out), strict=True):
        x = logits[row]
        options = OPTIONS[row] if processed and OPTIONS[row][0] else (1.0, 0, 1.0, 0.0)
        probabilities = kept(x, *options)
        with np.errstate(divide="ignore"):
            expected = np.log(probabilities) if normalized else np.where(probabilities, x / options[0], -np.inf)
        order = np.argsort(-x, kind="stable").tolist()
        assert found[[draws.TOKEN, draws.RANK]].tolist() == [tokens[row], 1 + order.index(tokens[row])]
        assert found[draws.TOP_TOKENS :][:count].tolist() == order[:count]
        reals = found.view(np.float32)
        np.testing.assert_allclose(reals[draws.TOP_LOGPROBS :][:count], expected[order[:count]], atol=1e-5)
        np.testing.assert_allclose(reals[draws.LOGPROB], expected[tokens[row]], atol=1e-5)
        assert np.isfinite(reals[draws.LOGPROB])


@pytest.mark.parametrize("kind", ALL_SETS)
def test_edits_match_the_formula(kind):
    rig = Rig(kind, vocabulary=VOCABULARY)
    logits, allowed = rig.values(3, VOCABULARY, scale=2), rig.random.random((2, -(-VOCABULARY // 32) * 32)) < 0.5
    tokens, shifts = rig.random.permutation(VOCABULARY)[:1300], rig.random.normal(size=1300).astype(np.float32)
    penalties = rig.random.choice(np.float32([1, 1.5, 0.5]), 1300)
    table = [(2, 1, 0, 1200), (0, -1, 1200, 100), (2, 0, 0, 0)]
    masks = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
    entries = np.stack([tokens, penalties.view(np.int32), shifts.view(np.int32)], 1)
    out = rig.backend.zeros((3, VOCABULARY), "float32")
    rig.kernels.edit(rig.put(logits), Edits(rig.ints(table), rig.ints(masks), rig.ints(entries)), out)
    for found, (row, mask, first, count) in zip(rig.get(out), table, strict=True):
        x = np.where(allowed[mask, :VOCABULARY] | (mask < 0), logits[row], -np.inf)
        for at in range(first, first + count):
            factor = 1 / penalties[at] if x[tokens[at]] > 0 else penalties[at]
            x[tokens[at]] = x[tokens[at]] * factor + shifts[at]
        np.testing.assert_allclose(found, x, atol=1e-5)


@pytest.mark.parametrize("kind", [("cpu", "float32"), ON_GPU])
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_frequencies_follow_the_probabilities(kind, varying):
    rig, options, count = Rig(kind, max_seqs=20000), (0.8, 30, 0.95, 0.0), 20000
    logits = rig.values(100)
    rows = [(i, 3, options) if varying == "seed" else (3, i, options) for i in range(count)]
    seen = np.bincount(sample(rig, np.tile(logits, (count, 1)), rows)[:, draws.TOKEN], minlength=100)
    expected = kept(logits, *options) * count
    assert not seen[expected == 0].any()
    assert ((seen - expected)[expected > 0] ** 2 / expected[expected > 0]).sum() < 59  # chi-square, 29 df, p = 0.001
