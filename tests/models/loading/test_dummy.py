import numpy as np
import pytest
from rig import Rig

from batonserve.models.loading.quantized.formats import FORMATS
from batonserve.models.loading.weights import DummyWeights

PARTS = {f"mlp.experts.{index}.weight": (704, 128) for index in range(3)}


def outputs_of(name, rows):
    rig = Rig(("cpu", "float32"))
    matrix = DummyWeights(rig.kernels, 0, FORMATS[name]).read_matrix(PARTS, rows)
    rig.kernels.linear(rig.put(np.eye(128)), matrix, out := rig.poison(128, len(rows)))
    return rig.get(out)


@pytest.mark.parametrize("name", ["wint4", "block_wise_fp8", "mxfp4"])
def test_a_rank_has_its_own_rows_of_a_large_quantised_matrix(name):
    whole = outputs_of(name, np.arange(2112))
    some = np.arange(650, 1500)
    assert np.array_equal(outputs_of(name, some), whole[:, some])
    assert 0.018 < whole.std() < 0.022
    assert np.unique(whole, axis=1).shape[1] > 512


def test_just_the_rows_of_a_band_share_float8_scales():
    """The layout on a GPU depends on that, and real weights may later be read into this memory."""
    weights = DummyWeights(Rig(("cpu", "float32")).kernels, 0, FORMATS["block_wise_fp8"])
    scales = weights._packed(PARTS, np.arange(2112)).scales[:, 0]
    band_lengths = np.diff(np.sort(np.unique(scales, return_index=True)[1]), append=2112)
    assert band_lengths.tolist() == ([128] * 5 + [64]) * 3
