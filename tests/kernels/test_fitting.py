import itertools

import numpy as np
import pytest
from rig import ALL_SETS, Rig
from triton.runtime.errors import OutOfResources

from batonserve import BatonError
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu import packed_products
from batonserve.kernels.gpu.fitting import launch_fitted
from batonserve.kernels.gpu.paged import keys_per_tile
from batonserve.kernels.gpu.tiles import Tile
from batonserve.kernels.interface import Dimensions
from batonserve.models.loading.quantized.formats import FORMATS
from batonserve.models.loading.quantized.rounding import quantize


def keys_on(capability, head_size, block_size):
    dimensions = Dimensions("bfloat16", 16, 8, head_size, 100, block_size, 256, 8, 256)
    return keys_per_tile(Card("", capability, 1, 0), dimensions, 64)


def test_attention_takes_whole_blocks_unless_the_card_is_too_small():
    for head_size, block_size in itertools.product((16, 32, 64, 128, 256), (16, 32, 64, 128)):
        assert keys_on((9, 0), head_size, block_size) == block_size
    assert [keys_on(capability, 256, 64) for capability in ((8, 0), (8, 6), (8, 9), (12, 0))] == [64, 32, 32, 32]
    assert keys_on((8, 9), 128, 64) == 64


@pytest.mark.parametrize("resource", ["shared memory", "tensor memory"])
def test_a_card_that_no_tile_fits_is_named_as_the_cause(resource):
    tried = []

    def refuse(tile):
        tried.append(tile)
        raise OutOfResources(600, 512, resource)

    with pytest.raises(BatonError, match=f"too little {resource}"):
        launch_fitted(Tile(128, 256, 256, 8, 4, "persistent"), refuse)
    assert tried[-1] == Tile(16, 64, 128, 4, 1)


@pytest.mark.parametrize("kind", ALL_SETS[3:])
@pytest.mark.parametrize("format", ["w4a8", "block_wise_fp8"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_inputs_has_the_same_bits_when_it_is_rounded_in_parts(kind, format, monkeypatch):
    rig = Rig(kind)
    packed = quantize(rig.values(64, 600, scale=0.1).astype("float32"), FORMATS[format].dense)
    weight, x = rig.kernels.packed_matrix(packed, 1, rig.backend.upload), rig.put(rig.values(3, 600))
    whole, in_parts = rig.poison(3, 64), rig.poison(3, 64)
    rig.kernels.linear(x, weight, whole)
    rig.kernels.linear(rig.poison(3, 600), weight, in_parts)  # spoils the scratch memory
    monkeypatch.setattr(packed_products, "RowTile", lambda _, tile=packed_products.RowTile: tile(2))
    rig.kernels.linear(x, weight, in_parts)
    assert np.array_equal(rig.get(in_parts), rig.get(whole))


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "wint4", "block_wise_fp8"])
def test_a_tile_that_exceeds_the_card_gives_way_to_smaller_ones_with_the_same_bits(format):
    rig = Rig(("triton", "bfloat16"))
    kernels, values = rig.kernels, rig.values(512, 2048, scale=0.1)
    x, found, expected = rig.put(rig.values(200, 2048)), rig.poison(200, 512), rig.poison(200, 512)
    if format:
        weight = kernels.packed_matrix(quantize(values.astype("float32"), FORMATS[format].dense), 1, rig.backend.upload)
    else:
        weight = kernels.matrix(rig.put(values))

    def run(tile):
        if format:
            kernels.packed.run(x, weight, None, found, tile)
        else:
            kernels.products.run(x, weight, found, tile)

    kernels.linear(x, weight, expected)
    huge = Tile(128, 128, 256, 8, 6)
    assert launch_fitted(huge, run) != huge
    replay = rig.backend.capture(lambda: launch_fitted(huge, run))
    rig.backend.copy(found, rig.poison(200, 512))
    replay()
    assert kernels.products.equal(found, expected)

    tile = Tile(128, 128, 256, 8, 2)
    while tile := tile.smaller("tensor memory"):
        rig.backend.copy(found, rig.poison(200, 512))
        run(tile)
        assert kernels.products.equal(found, expected), tile
