import numpy as np
import pytest
from rig import HAS_GPU, Rig

from batonserve import BatonError
from batonserve.kernels.cuda_driver import Card
from batonserve.kernels.gpu import tiles
from batonserve.kernels.gpu.tiles import Choice, Tile, Tiles

HOPPER = Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 0)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("style", "width"), [("pointers", 64), ("tma", 96), ("swapped", 64), ("persistent", 48)])
def test_each_style_of_product_with_ragged_edges(style, width, gated):
    rig = Rig(("triton", "float16"))
    if HAS_GPU and style != "pointers" and rig.backend.card().capability < (9, 0):
        pytest.skip("needs Hopper's copy engine")
    x, weight, bias = rig.values(70, 200), rig.values(176, 200, scale=0.1), rig.values(176)
    out, expected = rig.poison(71, 88 if gated else 176), x @ weight.T + bias
    matrix = rig.kernels.matrix(rig.put(weight), rig.put(bias))
    rig.kernels.products.run(rig.put(x), matrix, out[:70], Tile(64, width, 64, 4, 3, style, ahead=256))
    gate, up = np.split(expected, 2, axis=1)
    rig.assert_close(rig.get(out)[:70], gate / (1 + np.exp(-gate)) * up if gated else expected)
    assert np.isnan(rig.get(out)[70]).all()


@pytest.mark.gpu
def test_every_stored_tile_gives_the_bits_of_the_plain_one():
    rig = Rig(("triton", "bfloat16"))
    kernels, products = rig.kernels, rig.kernels.products
    for name, choices in products.tiles.tuned.items():
        if "," in name:  # quantised or grouped, which are tested with their tuner
            continue
        outputs, inputs = map(int, name.split()[0].split("x"))
        gated = name.endswith("gated")
        weight = kernels.matrix(kernels.normal((outputs * (1 + gated), inputs), 0, 0.02))
        for choice in choices:
            rows = max(choice.rows - 3, 1)
            x, found, expected = (
                kernels.normal((rows, width), key, 1.0) for key, width in enumerate([inputs, outputs, outputs])
            )
            products.run(x, weight, found, choice.tile)
            products.run(x, weight, expected, products.tiles.plain(rows, outputs, gated))
            assert products.equal(found, expected), (name, choice)


def test_a_users_tiles_override_the_shipped_ones_product_by_product():
    shipped = Tiles(HOPPER, "bfloat16")
    mine = [Choice(16, Tile(16, 32, 64, 4, 3), False), Choice(64, Tile(64, 32, 64, 4, 3, "tma", 256), True)]
    tiles.write_tiles(tiles.user_file(HOPPER), HOPPER, {"4096x4096": mine})
    merged = Tiles(HOPPER, "bfloat16")
    assert [merged.choose(rows, 4096, 4096, False) for rows in (1, 16, 17, 64)] == [mine[0], mine[0], mine[1], mine[1]]
    assert merged.choose(65, 4096, 4096, False) == shipped.choose(65, 4096, 4104, False)  # by the rule
    assert merged.choose(1, 6144, 4096, False) == shipped.tuned["6144x4096"][0]


@pytest.mark.parametrize(("outputs", "gated"), [(2560, False), (3584, False), (4608, False), (2816, True)])
def test_a_shape_without_tuned_tiles_takes_one_wave_of_the_card(outputs, gated):
    chooser = Tiles(HOPPER, "bfloat16")
    for rows in 1, 16, 32, 64, 128, 256:
        tile = chooser.choose(rows, outputs, 1000, gated).tile
        assert tile.style in ("tma", "swapped")
        assert -(-rows // tile.m) * -(-outputs // tile.n) <= HOPPER.processors
    assert chooser.choose(1, outputs, 1001, gated).tile.style == "pointers"  # the copy engine needs aligned rows


def test_a_cards_own_shipped_tiles_override_those_of_its_family():
    family, own = (Tiles(card, "bfloat16").tuned for card in (HOPPER, Card("NVIDIA H200", (9, 0), 132, 0)))
    assert own.keys() == family.keys()
    assert 0 < sum(own[name] != family[name] for name in own) < len(own)


@pytest.mark.parametrize(
    ("text", "message"), [("{", "Cannot read"), ('{"version": 2, "card": "", "products": {}}', "version 2")]
)
def test_a_tile_file_that_cannot_be_read_is_named(text, message):
    path = tiles.user_file(HOPPER)
    path.parent.mkdir(parents=True)
    path.write_text(text)
    with pytest.raises(BatonError, match=message):
        Tiles(HOPPER, "bfloat16")


@pytest.mark.parametrize("card", [HOPPER, Card("NVIDIA A10", (8, 6), 72, 0)])
def test_there_are_candidates_for_every_size(card):
    for rows, gated in ((rows, gated) for rows in (16, 32, 64, 128, 256, 512, 8192) for gated in (False, True)):
        styles = {tile.style for tile in tiles.candidates(card, rows, gated)}
        assert styles and (card is HOPPER or styles == {"pointers"})
