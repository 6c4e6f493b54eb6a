import dataclasses

import numpy as np
import pytest
from rig import HAS_GPU
from tiny import plan_for

from batonserve.bench import tune_bursts
from batonserve.bench.inputs import scattered_batch
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.gpu.launch import Launcher, card_of
from batonserve.kernels.gpu.tiles import Tile, user_file, write_tiles
from batonserve.kernels.torch_backend import TorchBackend
from batonserve.models.decoder import Decoder
from batonserve.models.weights import DummyWeights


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
    plan = plan_for(folder, device=backend.device, block_size=16, max_model_len=32, quantization=quantization)
    dimensions = dataclasses.replace(plan.dimensions, dtype="float16")

    found = tune_bursts.run(plan, TritonKernels(backend, dimensions), print)
    write_tiles(user_file(card_of(backend)), card_of(backend), found)
    kernels = TritonKernels(backend, dimensions)
    model, batch = (
        Decoder(plan.source.config, kernels, DummyWeights(kernels, 0, plan.format)),
        scattered_batch(kernels, 1, 16, 1),
    )
    launched.clear()
    model.trunk(batch, batch.words, [backend.zeros((1, *plan.block_shape), "float16")] * 2)
    model.head(backend.zeros((1,), "int32"))
    assert len(found) == products and set(launched) == {2}


@pytest.mark.parametrize("quantised", [False, True])
def test_there_are_candidates_for_every_size(quantised):
    for rows in np.geomspace(0.05, 8192, 30):
        assert len({*tune_bursts.candidates(rows, quantised, True, False)}) >= 4
