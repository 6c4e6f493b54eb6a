import dataclasses

import numpy as np
import pytest
from rig import HAS_GPU
from tiny import config_for

from batonserve.bench.kernels import tune, tune_bursts
from batonserve.bench.kernels.inputs import gpu_kernels, scattered_batch
from batonserve.kernels.batch import LayerCache
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.gpu.launch import Launcher, card_of
from batonserve.kernels.gpu.tiles import Tile, read_tiles, user_file, write_tiles
from batonserve.kernels.torch_backend import TorchBackend
from batonserve.models.decoder import Decoder
from batonserve.models.loading.weights import DummyWeights


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "products"), [(None, 2), ("wint4", 6)])
def test_a_model_runs_the_tiles_that_won(checkpoints, monkeypatch, tmp_path, quantization, products):
    """The clock is replaced by one on which two stages are fastest."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    launched, launch = [], Launcher.__call__

    def watched(self, kernel, grid, *args, **options):
        if kernel.fn.__name__ in ("packed_linear", "grouped_linear"):
            launched.append(options.get("num_stages") or args[-2])
        return launch(self, kernel, grid, *args, **options)

    monkeypatch.setattr(Launcher, "__call__", watched)
    monkeypatch.setattr(tune_bursts, "graph_seconds", lambda _, work: work() or (1 if launched[-1] == 2 else 9))
    monkeypatch.setattr(tune_bursts, "candidates", lambda *_: [Tile(16, 64, 128, 4, 2)])
    monkeypatch.setattr(tune_bursts, "ROWS", (1,))
    monkeypatch.setattr(tune_bursts, "COLD_BYTES", 1)
    folder, backend = checkpoints.mixture(num_hidden_layers=2), TorchBackend("cuda" if HAS_GPU else "cpu")
    engine_config = config_for(
        folder, device=backend.device, block_size=16, max_model_len=32, quantization=quantization
    )
    dimensions = dataclasses.replace(engine_config.dimensions, dtype="float16")

    found = tune_bursts.run(engine_config, TritonKernels(backend, dimensions), print)
    write_tiles(user_file(card_of(backend)), card_of(backend), found)
    kernels = TritonKernels(backend, dimensions)
    model, batch = (
        Decoder(engine_config.source.config, kernels, DummyWeights(kernels, 0, engine_config.format)),
        scattered_batch(kernels, 1, 16, 1),
    )
    launched.clear()
    model.trunk(batch, batch.words, [LayerCache(backend.zeros((1, *engine_config.block_shape), "float16"), 0)] * 2)
    model.head(backend.zeros((1,), "int32"))
    assert len(found) == products and set(launched) == {2}


@pytest.mark.parametrize("quantised", [False, True])
def test_there_are_candidates_for_every_size(quantised):
    for rows in np.geomspace(0.05, 8192, 30):
        assert len({*tune_bursts.candidates(rows, quantised, True, None)}) >= 4


@pytest.mark.gpu
def test_a_search_on_a_card_stores_a_choice_for_each_product_and_size(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tune, "ROWS", (16, 256))
    monkeypatch.setattr(tune.tiles, "candidates", lambda *_: [Tile(16, 32, 128, 4, 3), Tile(64, 64, 64, 4, 3)])
    engine_config = config_for("qwen3-0.6b", device="cuda", load_format="dummy", max_model_len=128, max_num_seqs=256)
    found = read_tiles(tune.run(engine_config, print))
    assert [[choice.rows for choice in choices] for choices in found.values()] == [[16, 256]] * 5


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "format"), [("qwen3-8b", "wint4"), ("qwen3-8b", "wint8"), ("qwen3-30b-a3b", None)])
def test_stored_tiles_for_codes_and_experts_give_the_bits_of_the_plain_ones(shape, format):
    engine_config = config_for(shape, device="cuda", load_format="dummy", max_model_len=128, quantization=format)
    kernels = gpu_kernels(engine_config)
    for product in tune_bursts.products(engine_config, kernels):
        for choice in kernels.products.tiles.tuned.get(product.name, []):
            assert choice.tile in product.timings(choice.rows, [choice.tile]), (product.name, choice)
