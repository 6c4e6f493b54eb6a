"""A value that is not finite reaches every row that depends on it, and no other."""

import numpy as np
import pytest
from rig import ALL_SETS, Rig

from batonserve.models.loading.quantized.formats import FORMATS
from batonserve.models.loading.quantized.rounding import quantize

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SETS = [ALL_SETS[0], *ALL_SETS[3:]]


def finite_rows(array):
    return np.isfinite(array).all(1).tolist()


@pytest.mark.parametrize("kind", SETS)
@pytest.mark.parametrize("codes", [None, "int8", "float8"])
@pytest.mark.parametrize(("head", "value"), [(2, np.nan), (3, np.nan), (3, np.inf)], ids=["K", "V", "V-inf"])
def test_a_key_or_value_spoils_only_the_rows_that_see_it(kind, codes, head, value):
    """One tile has all these rows, and a weight of 0 would not keep the others clean."""
    rig = Rig(kind, heads=2, kv_heads=1, kv_codes=codes)
    heads, batch = rig.values(22, 4, 32), rig.batch([(0, 22, [1, 0])])
    unturned = rig.backend.upload(np.tile(np.repeat(np.float32([1, 0]), 16), (22, 1)))

    def attend():
        cache = rig.backend.zeros((2, *rig.dimensions.block_shape), rig.dimensions.kv_dtype)
        qkv, out = rig.put(heads.reshape(22, -1)), rig.poison(22, 64)
        rig.kernels.rope_store(qkv, None, 0.0, unturned, batch, cache)
        rig.kernels.attention(qkv, cache, batch, out, window=3, cap=5.0)
        return rig.get(out)

    clean = attend()
    heads[17, head, 20] = value
    found = attend()
    unseeing = [row not in (17, 18, 19) for row in range(22)]
    assert finite_rows(found) == unseeing
    assert np.array_equal(found[unseeing], clean[unseeing])


@pytest.mark.parametrize("kind", SETS)
def test_a_cap_keeps_nan(kind):
    rig = Rig(kind)
    x = rig.put(np.array([[1.0], [np.nan], [np.inf]]))
    rig.kernels.cap(x, 30.0)
    assert finite_rows(rig.get(x)) == [True, False, True]


@pytest.mark.parametrize("kind", SETS)
@pytest.mark.parametrize("format", ["w8a8", "block_wise_fp8"])
def test_rounded_activations_keep_nan_and_infinity(kind, format):
    rig = Rig(kind)
    packed = quantize(rig.values(64, 256).astype(np.float32), FORMATS[format].dense)
    x, out = rig.values(4, 256), rig.poison(4, 64)
    x[1, 200] = np.nan
    x[2, 7] = np.inf
    rig.kernels.linear(rig.put(x), rig.kernels.packed_matrix(packed, 1, rig.backend.upload), out)
    assert finite_rows(rig.get(out)) == [True, False, False, True]
