import pytest
from rig import HAS_GPU
from tiny import config_for

from batonserve.bench.kernels import experts
from batonserve.bench.kernels.limits import Ceilings, least_seconds
from batonserve.kernels.gpu.kernel_set import TritonKernels
from batonserve.kernels.torch_backend import TorchBackend


@pytest.mark.slow
def test_both_layers_compute_the_same_and_a_step_counts_the_experts_that_it_reads(checkpoints, monkeypatch):
    monkeypatch.setattr(experts, "graph_seconds", lambda _, work: work() or 1.0)
    monkeypatch.setattr(experts, "_LAYERS", 1)
    folder, device = checkpoints.mixture(num_hidden_layers=2, moe_intermediate_size=16), "cuda" if HAS_GPU else "cpu"
    engine_config = config_for(
        folder, device=device, dtype="bfloat16" if HAS_GPU else "float32", block_size=16, max_model_len=32
    )
    kernels = TritonKernels(TorchBackend(device), engine_config.dimensions)
    assert experts.time_layers(engine_config, kernels, [3])[0]["median_difference"] < 0.02
    assert experts.time_steps(engine_config, kernels, [1], 16)[0]["experts_read"] == 2 + 2


@pytest.mark.parametrize(("shape", "active"), [("qwen3-30b-a3b", 3.04e9), ("ernie-4.5-21b-a3b", 3.35e9)])
def test_one_request_is_limited_by_its_active_weights(shape, active):
    engine_config = config_for(shape, load_format="dummy", dtype="bfloat16", max_model_len=2048)
    least = least_seconds(engine_config.source.config, engine_config.dimensions, [(1, 100)], Ceilings(1e12, 1e15))
    assert least == pytest.approx(100 * 2 * active / 1e12, rel=1e-2)
