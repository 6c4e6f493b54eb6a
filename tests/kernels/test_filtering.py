"""Top-a, tail-free, typical-p, smoothing and Mirostat's cut, against a formula that sorts the whole vocabulary."""

import numpy as np
import pytest
from rig import ON_GPU, Rig
from sampling_cases import filtered

from batonserve import SamplingParams
from batonserve.engine.sampling.logits_processors import SamplerFilters
from batonserve.kernels.edits import Edits
from batonserve.messages import Record

SETS = [pytest.param(("cpu", "bfloat16"), id="cpu"), pytest.param(("triton", "float32"), id="triton"), ON_GPU]
TOGETHER = {"top_k": 400, "top_p": 0.97, "top_a": 0.02, "min_p": 0.001, "tfs": 0.99, "typical_p": 0.9}
TOGETHER |= {"smoothing_factor": 0.4, "smoothing_curve": 1.5, "mirostat_mode": 2, "mirostat_tau": 2.5}
OPTIONS = [
    {"top_a": 0.3, "temperature": 0.8},
    {"tfs": 0.95, "temperature": 1.2},
    {"tfs": 0.9, "min_p": 0.02},
    {"typical_p": 0.3, "smoothing_factor": 0.5},
    {"smoothing_factor": 0.001, "temperature": 0.2},
    {"smoothing_factor": 0.3, "smoothing_curve": 6, "mirostat_mode": 2},
    {"mirostat_mode": 2, "temperature": 1.3},
    TOGETHER | {"temperature": 1.5},
]


def probabilities(rig, logits, options):
    """The last row of `logits` has no filters, and must come through as it is."""
    table = [(row, -1, 0, 0) for row in range(len(logits))]
    filters = b"".join(SamplerFilters(Record([], 0, SamplingParams(**each))).words for each in options)
    filters = np.frombuffer(filters, np.float32).reshape(len(options), -1)
    edits = Edits(rig.ints(table), rig.ints([[0]]), rig.ints([0, 0, 0]), rig.backend.upload(filters.copy()))
    rig.kernels.edit(rig.put(logits), edits, out := rig.backend.zeros(logits.shape, "float32"))
    found = rig.get(out)
    assert np.array_equal(found[-1], logits[-1])
    weights = np.exp(found[:-1] - found[:-1].max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def assert_follow_the_formula(rig, logits, options):
    for found, x, each in zip(probabilities(rig, logits, options), logits, options, strict=False):
        params = SamplingParams(**each)
        expected = filtered(x, params, 2 * params.mirostat_tau)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-12, err_msg=str(each))


@pytest.mark.parametrize("kind", SETS)
def test_each_sampler_and_all_together_match_the_formula(kind):
    rig = Rig(kind, vocabulary=9001)
    assert_follow_the_formula(rig, rig.values(len(OPTIONS) + 1, 9001, scale=2), OPTIONS)


@pytest.mark.parametrize("kind", SETS)
def test_ties_stay_together(kind):
    rig, options = Rig(kind), [{"tfs": 0.8}, {"typical_p": 0.5}, {"typical_p": 0}, {"top_k": 4, "top_a": 0.01}]
    assert_follow_the_formula(rig, rig.values(5, 100, scale=1.5).round(), options)


@pytest.mark.parametrize("kind", [SETS[0], pytest.param(*SETS[1].values, id="triton", marks=pytest.mark.slow), ON_GPU])
def test_extremes_leave_a_token_and_never_bring_back_a_forbidden_one(kind):
    harsh = {"top_a": 100, "tfs": 0, "typical_p": 0, "smoothing_factor": 100, "smoothing_curve": 100}
    harsh |= {"mirostat_mode": 2, "mirostat_tau": 0, "top_p": 1e-60}
    gentle = {"smoothing_factor": 1e-300, "temperature": 100, "mirostat_mode": 2, "mirostat_tau": 100}
    rig = Rig(kind)
    logits = rig.values(8, 100)
    logits[0, 7] = 9
    logits[1, :-1] = -np.inf
    logits[2, :50], logits[2, 50:] = -np.inf, -1e20  # a grammar allows nothing but banned tokens
    logits[3, :25], logits[3, 25:50] = -np.inf, -1e20
    logits[4], logits[5] = 3, np.nan
    logits[6, ::2], logits[6, 7] = np.nan, np.inf
    options = [TOGETHER | {"temperature": 1e-5}, harsh, harsh, gentle, harsh, {"tfs": 0.5}, {"top_a": 0.5}]
    left = [np.flatnonzero(row).tolist() for row in probabilities(rig, logits, options)]
    assert left == [[7], [99], [*range(50, 100)], [*range(50, 100)], [*range(100)], [*range(100)], [7]]
